"""An operator trace in the making: a name for each storage, and a line when PyTorch frees it."""

import itertools
import json
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage

Json = dict[str, Any]

# Others are written as bytes. PyTorch keeps an `int4` in a whole byte, for one.
DTYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "bfloat16", "float16", "float32", "float64"}
DTYPES |= {"complex64", "complex128", "float8_e4m3fn", "float8_e5m2"}


@dataclass
class Storage:
    size: int
    is_argument: bool
    output: Json
    """The one that defines it."""
    names: list[str]
    """Its owner's first. They are all deleted when PyTorch frees it."""


class Trace:
    def __init__(self, device: str | None) -> None:
        """`device` replaces that of every tensor."""
        self.device = device
        # Tensors from before the step were there all along, however late it first uses them.
        self.arguments: list[Json] = []
        self.lines: list[Json] = []
        self.storages: dict[int, Storage] = {}
        self.finalizers: list[Any] = []
        self.numbers = itertools.count()
        self.scope = ""
        """The innermost module whose `forward` is running."""
        self.role: str | None = None
        """What new storages are for."""

    def new_name(self) -> str:
        return f"{self.scope}%{next(self.numbers)}"

    def scratch(self, size: int, device: object) -> Json:
        """An output of so many bytes."""
        output = {"name": self.new_name(), "shape": [size], "dtype": "uint8", "device": self.device or str(device)}
        return output | {"role": self.role} if self.role else output

    def find(self, tensor: Tensor) -> Storage | None:
        return self.storages.get(id(tensor.untyped_storage()))

    def adopt(self, memory: UntypedStorage, output: Json, is_argument: bool = False) -> None:
        self.storages[id(memory)] = Storage(memory.nbytes(), is_argument, output, [output["name"]])
        self.finalizers.append(weakref.finalize(memory, lambda key: self.lines.extend(self.free(key)), id(memory)))

    def define(self, tensor: Tensor, name: str = "", is_argument: bool = False) -> Json:
        """Describes a tensor as an output: new storage, or an alias if its storage is known."""
        memory, dtype = tensor.untyped_storage(), str(tensor.dtype).removeprefix("torch.")
        has_shape = dtype in DTYPES and not tensor.is_nested
        form = {"shape": [*tensor.shape], "dtype": dtype} if has_shape else {"shape": [0], "dtype": "uint8"}
        if storage := self.storages.get(id(memory)):
            storage.names.append(self.new_name())
            return {"name": storage.names[-1], **form, "alias_of": storage.names[0]}
        output = self.scratch(memory.nbytes(), tensor.device)
        # Otherwise it is a part of its storage, or a broadcast of it.
        if has_shape and memory.nbytes() == tensor.numel() * tensor.element_size():
            output |= form
        output["name"] = name or output["name"]
        self.adopt(memory, output, is_argument)
        return output

    def storage(self, tensor: Tensor, name: str = "", is_fresh: bool = False) -> Storage:
        """A tensor's storage. One that no operator made is an argument: from the start, or from now if it is fresh."""
        if not self.find(tensor):
            line = {"op": "argument", "outputs": [self.define(tensor, name, is_argument=True)]}
            (self.lines if is_fresh else self.arguments).append(line)
        return self.storages[id(tensor.untyped_storage())]

    def free(self, key: int) -> list[Json]:
        if not (storage := self.storages.pop(key, None)):
            return []
        cleared = [{"op": "clear", "inputs": storage.names[:1]}] if storage.is_argument else []
        return [*cleared, {"op": "del", "inputs": storage.names}]

    def resized(self, memory: UntypedStorage, old_size: int) -> None:
        """Notes a change of size that no operator made."""
        if id(memory) not in self.storages:
            output = self.scratch(old_size, memory.device)
            self.arguments.append({"op": "argument", "outputs": [output]})
            self.adopt(memory, output, is_argument=True)
        old = self.storages[id(memory)].output
        output = self.scratch(memory.nbytes(), old["device"]) | {"role": old.get("role")}
        self.lines += [{"op": "resize_", "outputs": [output]}, *self.free(id(memory))]
        self.adopt(memory, output)

    def close(self) -> None:
        for finalizer in self.finalizers:
            finalizer.detach()

    def text(self) -> str:
        encode = json.JSONEncoder(separators=(",", ":")).encode
        return "".join(encode(line) + "\n" for line in self.arguments + self.lines)
