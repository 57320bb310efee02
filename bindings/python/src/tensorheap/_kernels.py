"""A device's choice of kernels, for tensors that are not on it.

The choices are made at the dispatcher, so that calls from C++ and recomputed checkpoints get them too.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._pytree import tree_map_only

from ._shapes import tensors_in
from ._weightless import aten

Kernel = Callable[..., Any]

# Of the operators that autocast handles only on CUDA, these run in the low precision, these in that of their widest
# argument, and all others in float32.
LOWERED = {
    *("_convolution", "convolution", "_scaled_dot_product_flash_attention"),
    *("addmv", "addr", "mv", "einsum", "chain_matmul", "linalg_multi_dot"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
PROMOTED = {"addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "index_put", "tensordot", "scatter_add"}
MAX_FLASH_HEAD = 256


def additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, torch.zeros((), dtype=dtype, device=mask.device), -torch.inf)


def can_fuse(*operands: Tensor) -> bool:
    return all(x.dim() == 4 and x.stride(-1) == 1 for x in operands)


def cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, dropout_p: float = 0, is_causal: bool = False, **rest: Any
) -> Any:
    """Flash attention unless there is dropout. Meta tensors would always keep the whole matrix."""
    mask = additive(attn_mask, q.dtype)
    if can_fuse(q, k, v) and q.size(-1) == v.size(-1) and not dropout_p and (mask is None or not mask.requires_grad):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(q, k, v, 0.0, is_causal, attn_mask=mask, scale=rest.get("scale"))[0]
    return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, **rest)[0]


def cuda_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, dropout_p: float = 0, is_causal: bool = False, **rest: Any
) -> Any:
    """Flash attention where it can run, else the memory-efficient kernel. Neither keeps the matrix."""
    mask, scale = additive(attn_mask, q.dtype), rest.get("scale")
    backends: Any = torch.backends.cuda
    if can_fuse(q, k, v) and q.dtype != torch.float64:
        suits_flash = mask is None and q.element_size() == 2 and q.size(-1) == v.size(-1) <= MAX_FLASH_HEAD
        if suits_flash and backends.flash_sdp_enabled():
            return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
        if q.size(1) == k.size(1) and backends.mem_efficient_sdp_enabled():
            bias = None if mask is None else mask.expand(*q.shape[:3], k.size(2))
            keeps = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
            efficient = aten._scaled_dot_product_efficient_attention
            return efficient(q, k, v, bias, keeps, dropout_p, is_causal, scale=scale)[0]
    return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, **rest)[0]


def cuda_dropout(x: Tensor, p: float, train: bool) -> Any:
    """One byte of mask for each element, where the CPU keeps a float."""
    if not train or p == 0:
        return x
    return aten.native_dropout(x, p, train)[0]


def cuda_autocast(op: Any) -> Kernel:
    name, takes_dtype = op.overloadpacket.__name__, any(argument.name == "dtype" for argument in op._schema.arguments)

    def is_cast(x: Tensor) -> bool:
        return bool(x.is_floating_point() and x.dtype != torch.float64)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        low = torch.get_autocast_dtype("cpu")
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(DispatchKey.AutocastCPU)):
            if takes_dtype:
                is_given = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
                return op(*args, **kwargs | ({"dtype": torch.float32} if is_cast(args[0]) and not is_given else {}))
            widest = reduce(torch.promote_types, (x.dtype for x in tensors_in(args) if is_cast(x)), low)
            dtype = low if name in LOWERED else widest if name in PROMOTED else torch.float32
            return op(*tree_map_only(Tensor, lambda x: x.to(dtype) if is_cast(x) else x, args), **kwargs)

    return kernel


def autocast_on(device: str) -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device}")
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


@contextmanager
def chosen(as_on_cuda: bool) -> Iterator[dict[Any, Kernel]]:
    """Yields the kernels that are replaced, by operator, since inference mode goes past the replacements."""
    attention = aten.scaled_dot_product_attention.default
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not as_on_cuda:
            library.impl(attention, cpu_attention, "AutogradMeta")
            yield {attention: cpu_attention}
            return

        kernels: dict[Any, Kernel] = {attention: cuda_attention, aten.dropout.default: cuda_dropout}
        on_cpu, on_cuda = autocast_on("CPU"), autocast_on("CUDA")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for op, kernel in kernels.items():
                library.impl(op, kernel, "AutogradCPU")
                library.impl(op, kernel, "AutogradMeta")
            for name in on_cpu - on_cuda:
                library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
            for name in on_cuda - on_cpu:
                packet, _, overload = name.partition(".")
                library.impl(name, cuda_autocast(getattr(getattr(aten, packet), overload or "default")), "AutocastCPU")
        yield kernels
