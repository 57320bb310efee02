"""What cannot be recorded. Each would give a wrong figure, so each is refused by name."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import enable_reentrant_dispatch

from ._errors import RecordingError
from ._weightless import has_values, is_weightless, reads_values

USE_REAL = "record it on real tensors"
USE_CPU_AUTOCAST = "use torch.autocast('cpu'), which kernels='cuda' makes cast as CUDA's does"


def refuse(what: str, advice: str) -> NoReturn:
    raise RecordingError(f"cannot record {what}: {advice}")


def check_module(module: nn.Module) -> None:
    """Before a module runs. Some choose a fused kernel whose buffers only real tensors show."""
    is_recurrent = isinstance(module, nn.RNNBase)
    is_attention = isinstance(module, (nn.TransformerEncoderLayer, nn.MultiheadAttention))
    if not (is_recurrent or is_attention) or not any(map(is_weightless, module.parameters())):
        return
    name = type(module).__name__
    if is_recurrent:
        refuse(f"the buffers of {name} on weightless or meta tensors", USE_REAL)
    is_frozen = not torch.is_grad_enabled() or not any(parameter.requires_grad for parameter in module.parameters())
    is_batch_first = getattr(module, "self_attn", module).batch_first
    if is_frozen and is_batch_first and not module.training and torch.backends.mha.get_fastpath_enabled():
        advice = f"{USE_REAL}, or call torch.backends.mha.set_fastpath_enabled(False)"
        refuse(f"the fused inference kernel of {name} on weightless or meta tensors", advice)


def check_operator(func: Any, tensors: list[Tensor]) -> None:
    """After an operator has run, with its inputs and results."""
    if func.namespace == "quantized":
        refuse(f"the packed weights of {func}", "record the model before it is quantized")
    if not any(map(is_weightless, tensors)):
        return
    if any(x.layout != torch.strided for x in tensors):
        refuse(f"{func} on sparse weightless or meta tensors, whose size depends on their values", USE_REAL)
    if any(isinstance(x, FakeTensor) and x.device.type != "cpu" for x in tensors):
        refuse(f"{func} on weightless tensors that were moved to a GPU", "leave them on the CPU, with kernels='cuda'")
    # Within the dispatcher, autocast is off.
    with enable_reentrant_dispatch():
        on_cpu, on_cuda = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    if (on_cpu or on_cuda) and any(x.is_meta for x in tensors):
        refuse("autocast on meta tensors, which it leaves alone", "make the model within tensorheap.weightless()")
    if on_cuda:
        refuse("CUDA's autocast on weightless tensors", USE_CPU_AUTOCAST)


def check_failure(func: Any, inputs: list[Tensor]) -> None:
    """After an operator has raised. Returns if the fault is the step's own."""
    if reads_values(func) and not all(map(has_values, inputs)):
        advice = f"leave that out of the step, or {USE_REAL}"
        if any(x.is_meta for x in inputs):
            advice = "within tensorheap.weightless(), masks and indices keep their values"
        refuse(f"{func}, which reads the values of a weightless or meta tensor", advice)


@contextmanager
def enforced() -> Iterator[None]:
    """Refuses what PyTorch would otherwise leave out with a warning, or with none."""
    if torch._C._autograd._profiler_enabled():
        refuse("while the profiler runs", "the recorder needs it to see inside kernels")
    may_compile = "torch._dynamo" in sys.modules
    with warnings.catch_warnings(), torch.compiler.set_stance("fail_on_recompile") if may_compile else nullcontext():
        warnings.filterwarnings("error", ".*CUDA is not available.*Disabling", UserWarning)
        try:
            yield
        except (RuntimeError, UserWarning) as error:
            message = str(error)
            if "fail_on_recompile" in message:
                name = message.partition("function name: ")[2].partition(",")[0]
                refuse(f"the compiled function {name}", "torch.compile and flex_attention hide their memory")
            if "Disabling" in message and isinstance(error, UserWarning):
                refuse("CUDA's autocast without a GPU", USE_CPU_AUTOCAST)
            raise
