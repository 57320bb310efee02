"""Tensors that take no memory: PyTorch's fake ones, which behave as the CPU's do."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from ._shapes import Shapes, tensors_in

aten = torch.ops.aten

# Masks, positions and counters up to this size keep their values, so that the model takes its true branches.
MAX_REAL_BYTES = 32 << 20


class Shared(FakeTensorMode):  # type: ignore[misc, no-untyped-call, unused-ignore]
    """Fake tensors work together only within one mode, so the copy of a module must stay in it."""

    def __deepcopy__(self, memo: object) -> "Shared":
        return self


FAKE = Shared(allow_non_fake_inputs=True)


def written_by(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that an operator changes."""
    if not func._schema.is_mutable:
        return []
    schema = func._schema.arguments
    passed = dict(zip((argument.name for argument in schema), args)) | kwargs
    return [*tensors_in([passed.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])]


def is_weightless(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def has_values(tensor: Tensor) -> bool:
    if is_weightless(tensor):
        return False
    return tensor.layout != torch.strided or not hasattr(tensor.untyped_storage(), "is_stale")


def reads_values(func: Any) -> bool:
    """Whether an operator's result, or its shape, depends on what its inputs hold."""
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def stays_real(result: object, args: Any, is_factory: bool) -> bool:
    """Whether a result is small, and is not of a factory such as `empty` or `randn`, which make weights and data."""
    results = [*tensors_in(result)]
    if is_factory and any(isinstance(shape, list) and shape for shape in args) and results[0].is_floating_point():
        return False
    return sum(x.numel() * x.element_size() for x in results) <= MAX_REAL_BYTES


def unmasked(index: Tensor | None) -> list[Tensor | None]:
    """The positions that a mask stands for, if it has values."""
    if index is None or index.dtype != torch.bool or not has_values(index):
        return [index]
    return [*index.nonzero(as_tuple=True)]


class Weightless(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Runs for real only the operators whose inputs have values and whose results are small."""

    supports_higher_order_operators = True

    def __init__(self, fake: FakeTensorMode) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.shapes = Shapes(fake)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload) or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # The subclass comes back with its plain tensors.
        inputs = [*tensors_in([args, *kwargs.values()])]
        if any(x.is_meta for x in inputs) or func.is_view and not isinstance(inputs[0], FakeTensor):
            return func(*args, **kwargs)
        written = written_by(func, args, kwargs)
        is_known = all(map(has_values, inputs))
        if is_known and (written or reads_values(func)):
            return func(*args, **kwargs)
        # An optimizer's update in place changes no shape, and is slow to fake for hundreds of weights.
        is_update = written and func.__name__.startswith("_foreach_") and "out" not in kwargs
        if is_update and all(map(is_weightless, written)):
            return None
        if func is aten.index.Tensor:
            args = (args[0], [part for index in args[1] for part in unmasked(index)])
            inputs = [*tensors_in(args)]
        elif reads_values(func) and not any(map(is_weightless, inputs)):
            raise RuntimeError(f"{func} reads a tensor that weightless ones were written to")

        result = self.shapes.run(func, args, kwargs, inputs)
        if is_known and stays_real(result, args, is_factory=not inputs):
            return func(*args, **kwargs)
        for tensor in written:
            if not is_weightless(tensor):
                tensor.untyped_storage().is_stale = True  # type: ignore[attr-defined, unused-ignore]
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


def is_active() -> bool:
    """Whether new tensors are fake already."""
    is_ours = any(isinstance(mode, Weightless) for mode in _get_current_dispatch_mode_stack())
    return is_ours or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextmanager
def weightless() -> Iterator[None]:
    """Tensors that are made in this block have shapes but take no memory, so a model of any size can be recorded.

    They say that they are on the CPU. Masks, indices and scalars keep their values.
    """
    # This one draws until its values are in range.
    truncated_normal = patch.object(nn.init, "_no_grad_trunc_normal_", lambda tensor, *_, **__: tensor)
    with nullcontext() if is_active() else Weightless(FAKE), truncated_normal:
        yield


def like(model: nn.Module | None) -> AbstractContextManager[object]:
    """Makes a step's new tensors weightless if its model is."""
    parameters = model.parameters() if model is not None else []
    fake = next((parameter.fake_mode for parameter in parameters if isinstance(parameter, FakeTensor)), None)
    return nullcontext() if fake is None or is_active() else Weightless(fake)
