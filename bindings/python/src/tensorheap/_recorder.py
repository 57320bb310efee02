"""Recording the operators of a PyTorch step."""

import functools
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage, nn
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import profiler_legacy
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, is_traceable_wrapper_subclass

from . import _kernels, _limits, _weightless
from ._shapes import tensors_in
from ._trace import Json, Trace
from ._weightless import aten, is_weightless, written_by

Kernels = Literal["cpu", "cuda"]

PROFILE = profiler_legacy.profile(profile_memory=True).config()  # type: ignore[no-untyped-call, unused-ignore]
DEVICE = torch.ops.prim.device.default
SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def parts(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The plain tensors that hold these tensors' memory."""
    for x in tensors:
        if is_traceable_wrapper_subclass(x):
            yield from parts(getattr(x, name) for name in x.__tensor_flatten__()[0])
        elif x.layout == torch.strided:
            yield x
        elif x.layout in SPARSE_PARTS:
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                found = [getattr(x, part)() for part in SPARSE_PARTS[x.layout]]
            yield from found
        else:
            _limits.refuse(f"a tensor of the layout {x.layout}", "its memory is hidden")


@functools.cache
def is_composite(func: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"))


def measured(func: Any, args: Any, kwargs: Any) -> tuple[Any, int, int]:
    """Runs an operator on the CPU. Returns its result, its nanoseconds, and the most that it allocated at once."""
    torch._C._autograd._enable_profiler_legacy(PROFILE)
    try:
        start = time.perf_counter_ns()
        result = func(*args, **kwargs)
        elapsed = time.perf_counter_ns() - start
    finally:
        threads = torch._C._autograd._disable_profiler_legacy()
    changes = (event.cpu_memory_usage() for events in threads for event in events)
    return result, elapsed, max(accumulate(changes, initial=0))


class Recorder(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Writes each operator into a trace, and follows modules and optimizers to know what its results are for."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module | None, as_on_cuda: bool, cleanup: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.as_on_cuda, self.cleanup = as_on_cuda, cleanup
        self.trace = Trace("cuda:0" if as_on_cuda else None)
        self.kernels = cleanup.enter_context(_kernels.chosen(as_on_cuda))
        self.paths = {id(module): path for path, module in model.named_modules()} if model is not None else {}
        self.outer_scopes: list[str] = []
        self.thread = threading.current_thread()
        cleanup.callback(self.trace.close)
        for name, tensor in [*model.named_parameters(), *model.named_buffers()] if model is not None else []:
            self.add_weight(tensor, name)

    def mark(self, tensor: Tensor, role: str, name: str = "") -> None:
        for number, part in enumerate(parts([tensor])):
            self.trace.storage(part, f"{name}#{number}" if name and number else name).output["role"] = role

    def add_weight(self, weight: Tensor, name: str = "") -> None:
        def mark_gradient(weight: Tensor) -> None:
            if weight.grad is not None:
                self.mark(weight.grad, "gradient", name and f"{name}.grad")

        self.mark(weight, "weight", name)
        if weight.is_leaf and weight.requires_grad:
            mark_gradient(weight)
            hook = weight.register_post_accumulate_grad_hook(mark_gradient)  # type: ignore[no-untyped-call, unused-ignore]
            self.cleanup.enter_context(hook)

    def is_watching(self) -> bool:
        """Hooks run on all threads, but only this one and autograd's bring their operators here."""
        return threading.current_thread() is self.thread or _get_current_dispatch_mode() is not None

    def enter_module(self, module: nn.Module, *_: object) -> None:
        if not self.is_watching():
            if id(module) in self.paths:
                _limits.refuse(f"{type(module).__name__} on another thread", "run the model on the one that records")
            return
        self.outer_scopes.append(self.trace.scope)
        self.trace.scope = self.paths.get(id(module), self.trace.scope)
        _limits.check_module(module)

    def leave_module(self, *_: object) -> None:
        if self.is_watching():
            self.trace.scope = self.outer_scopes.pop()

    def enter_optimizer(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        # A closure would run the model in here.
        self.trace.role = None if any(map(callable, [*args[1:], *kwargs.values()])) else "optimizer"
        for group in optimizer.param_groups if self.as_on_cuda else []:
            takes_lists = not isinstance(optimizer, torch.optim.Adafactor)
            if takes_lists and group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True
                self.cleanup.callback(group.update, foreach=None)

    def leave_optimizer(self, *_: object) -> None:
        self.trace.role = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Most calls are this one.
        if func is DEVICE and isinstance(args[0], FakeTensor):
            return args[0].fake_device
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):
            _limits.refuse(f"the higher-order operator {func.__name__}", "it hides the operators that it runs")
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # The subclass comes back with its plain tensors.
        # Only inference mode lets composite operators come this far, and they would hide what they allocate.
        if is_composite(func):
            with self:
                if func in self.kernels and (args[0].is_meta or self.as_on_cuda):
                    return self.kernels[func](*args, **kwargs)
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        # An optimizer reads numbers to scale its update, and no size depends on them.
        if func is aten._local_scalar_dense.default and self.trace.role and not _weightless.has_values(args[0]):
            return 1.0
        return self.run(func, args, kwargs)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        trace, given = self.trace, [*tensors_in([args, *kwargs.values()])]
        for x in given:
            if isinstance(x, nn.Parameter) and not all(map(trace.find, parts([x]))):
                self.add_weight(x)
        inputs = [*parts(given)]
        # `torch.tensor(...)` makes its storage first, and announces it by `lift_fresh`.
        names = [trace.storage(x, is_fresh=func is aten.lift_fresh.default).names[0] for x in inputs]
        line: Json = {"op": str(func.overloadpacket), "inputs": names}
        # `set_` lets go of a storage, whose `del` must not come before the line that reads it.
        _held = [x.untyped_storage() for x in inputs]

        # Weightless tensors compute nothing, and a GPU returns before its work is done.
        is_measured = all(x.is_cpu and not is_weightless(x) for x in inputs) and not _weightless.is_active()
        try:
            result, elapsed, inner_peak = measured(func, args, kwargs) if is_measured else (func(*args, **kwargs), 0, 0)
        except Exception:
            _limits.check_failure(func, given)
            raise
        results, written = [*tensors_in(result)], [*parts(written_by(func, args, kwargs))]
        _limits.check_operator(func, given + results)

        made = {id(x): x for x in [*parts(results), *written]}.values()
        line["outputs"], after, new_bytes = self.define(made, written)
        if is_measured and all(x.is_cpu for x in made):
            line["cost_ns"] = elapsed
            if inner_peak > new_bytes:
                line["outputs"].append(scratch := trace.scratch(inner_peak - new_bytes, "cpu"))
                after.append({"op": "del", "inputs": [scratch["name"]]})
        trace.lines += [line, *after]
        return result

    def define(self, made: Iterable[Tensor], written: list[Tensor]) -> tuple[list[Json], list[Json], int]:
        """An operator's outputs, the lines that free the storages which it resized, and the bytes that are new."""
        outputs, replaced, new_bytes = [], [], 0
        changed = {*map(id, written)}
        for tensor in made:
            memory = tensor.untyped_storage()
            if (known := self.trace.find(tensor)) and known.size != memory.nbytes():
                replaced += self.trace.free(id(memory))
            outputs.append(output := self.trace.define(tensor))
            if "alias_of" not in output:
                new_bytes += memory.nbytes()
            elif id(tensor) in changed:
                output["mutates"] = True
        return outputs, replaced, new_bytes


def has_no_memory(model: nn.Module | None) -> bool:
    return _weightless.is_active() or model is not None and any(map(is_weightless, model.parameters()))


@contextmanager
def record(path: str | Path, model: nn.Module | None = None, *, kernels: Kernels = "cpu") -> Iterator[None]:
    """Writes the operators that this thread runs inside the block to `path`, for `tensorheap estimate`.

    `model` names tensors after its modules. `kernels` says whose kernels weightless and meta tensors should
    behave like; real tensors run their own. What cannot be recorded raises `RecordingError`.
    """
    with recording(model, kernels) as trace:
        yield
    Path(path).write_text(trace.text(), encoding="utf-8")


@contextmanager
def recording(model: nn.Module | None, kernels: Kernels) -> Iterator[Trace]:
    if kernels not in ("cpu", "cuda"):
        raise ValueError(f"kernels must be 'cpu' or 'cuda', not {kernels!r}")
    if kernels == "cuda" and not has_no_memory(model):
        _limits.refuse("CUDA's kernels for real tensors", "pass a model that was made within tensorheap.weightless()")
    resize = UntypedStorage.resize_

    # Sharded training frees and restores storages so, with no operator.
    def resize_(memory: UntypedStorage, size: int) -> Any:
        old_size = memory.nbytes()
        result = resize(memory, size)
        recorder.trace.resized(memory, old_size)
        return result

    with ExitStack() as stack:
        recorder = Recorder(model, kernels == "cuda", stack)
        stack.enter_context(_limits.enforced())
        stack.enter_context(patch.object(UntypedStorage, "resize_", resize_))
        stack.enter_context(register_module_forward_pre_hook(recorder.enter_module))
        stack.enter_context(register_module_forward_hook(recorder.leave_module, always_call=True))
        stack.enter_context(register_optimizer_step_pre_hook(recorder.enter_optimizer))
        stack.enter_context(register_optimizer_step_post_hook(recorder.leave_optimizer))
        with _weightless.like(model), recorder:
            yield recorder.trace
