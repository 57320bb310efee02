"""Running operators on fake tensors, and remembering the forms of their results.

A model's layers repeat the same calls. Remembering them is what makes a large one take seconds.
"""

from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

CPU = torch.device("cpu")


class Input(NamedTuple):
    """A result that is the input at this position."""

    position: int


class Form(NamedTuple):
    """A result in the storage of an input, or in a new one of so many bytes."""

    storage: Input | int
    dtype: torch.dtype
    layout: tuple[Any, ...]


def tensors_in(value: object) -> Iterator[Tensor]:
    """The tensors among an operator's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def key(value: Any) -> tuple[Any, ...]:
    """All of an argument but its tensors' values."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride(), value.storage_offset()
    if isinstance(value, (list, tuple)):
        return tuple(map(key, value))
    return type(value), value


def is_ordinary(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and not x.is_complex() and x.device == CPU


class Shapes:
    def __init__(self, mode: FakeTensorMode) -> None:
        self.mode = mode
        self.known: dict[Hashable, Any] = {}

    def run(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        def describe() -> Hashable:
            return func, key(args), key([*kwargs.items()]), torch.get_default_dtype()

        call = describe() if all(map(is_ordinary, inputs)) else None
        if call in self.known:
            return self.make(self.known[call], inputs)
        with self.mode:
            result = func(*args, **kwargs)
        # Inputs that share a storage would leave it open which of them a view is of.
        storages = [x.untyped_storage() for x in inputs] if call else []
        is_plain = len({*map(id, storages)}) == len(inputs) and torch.Tag.inplace_view not in func.tags
        if call and is_plain and call == describe() and self.can_remember(func, result, inputs):
            self.known[call] = self.form(result, inputs)
            # The mode's own result has weak references, so a module could not convert it with `to`.
            return self.make(self.known[call], inputs)
        return result

    def can_remember(self, func: Any, result: object, inputs: list[Tensor]) -> bool:
        results = [*tensors_in(result)]
        if not results and result is not None or not all(map(is_ordinary, results)):
            return False
        # What is written to a real tensor comes back as its fake copy.
        if func._schema.is_mutable and not all(isinstance(x, FakeTensor) for x in inputs):
            return False
        old = {id(x.untyped_storage()) for x in inputs}
        new = [id(x.untyped_storage()) for x in results if id(x.untyped_storage()) not in old]
        return len(new) == len({*new})

    def form(self, result: Any, inputs: list[Tensor]) -> Any:
        if isinstance(result, (list, tuple)):
            return type(result)(self.form(item, inputs) for item in result)
        if not isinstance(result, Tensor):
            return result
        storage = result.untyped_storage()
        source = next((Input(at) for at, x in enumerate(inputs) if x.untyped_storage() is storage), None)
        if source and inputs[source.position] is result:
            return source
        return Form(source or storage.nbytes(), result.dtype, (result.storage_offset(), result.shape, result.stride()))

    def make(self, form: Any, inputs: list[Tensor]) -> Any:
        if isinstance(form, Input):
            return inputs[form.position]
        if not isinstance(form, Form):
            return type(form)(self.make(item, inputs) for item in form) if isinstance(form, (list, tuple)) else form
        if isinstance(form.storage, int):
            storage = torch.UntypedStorage(form.storage, device="meta")  # type: ignore[no-untyped-call, unused-ignore]
            return self.tensor(storage, form)
        base = inputs[form.storage.position]
        # A view is an inference tensor only if its base is.
        is_inference = base.is_inference()
        with nullcontext() if is_inference == torch.is_inference_mode_enabled() else torch.inference_mode(is_inference):
            return self.tensor(base.untyped_storage(), form)

    def tensor(self, storage: torch.UntypedStorage, form: Form) -> Tensor:
        with torch._C._DisableTorchDispatch():
            plain = torch.empty(0, dtype=form.dtype, device="meta").set_(storage, *form.layout)
        return FakeTensor(self.mode, plain, CPU)
