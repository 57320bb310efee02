#!/usr/bin/env python3
"""Records one PyTorch step as an operator trace for `tensorheap estimate`.

Copy this file beside your own code:

    from record_trace import record

    with torch.device("meta"):  # optional: shapes without memory
        model, batch = make_model(), make_batch()
    with record("step.jsonl", model):
        model(batch).sum().backward()

Run as a script, it records a training step of a transformer of any size.
"""

import argparse
import itertools
import json
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Json = dict[str, Any]


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in nested containers. A sparse one stands for its indices and values."""
    tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    return [part for x in tensors for part in ((x._indices(), x._values()) if x.is_sparse else (x,))]


class Storage:
    """The names of one storage, its owner's first. They are all deleted when PyTorch frees it."""

    def __init__(self, size: int, is_argument: bool) -> None:
        self.size = size
        self.is_argument = is_argument
        self.names: list[str] = []


class Recorder(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        # Tensors from before the step were there all along, however late it first uses them.
        self.arguments: list[Json] = []
        self.lines: list[Json] = []
        self.storages: dict[int, Storage] = {}
        self.finalizers: list[Any] = []
        self.numbers = itertools.count()
        # The modules whose `forward` is running, innermost last.
        self.scopes = [""]

    def define(self, tensor: Tensor, name: str = "", is_argument: bool = False) -> Json:
        """Describes a tensor as an output: new storage, or an alias if its storage is known."""
        memory = tensor.untyped_storage()
        dtype = str(tensor.dtype).removeprefix("torch.")
        name = name or f"{self.scopes[-1]}%{next(self.numbers)}"
        output: Json = {"name": name, "shape": list(tensor.shape), "dtype": dtype}
        if storage := self.storages.get(id(memory)):
            output["alias_of"] = storage.names[0]
        else:
            storage = self.storages[id(memory)] = Storage(memory.nbytes(), is_argument)
            self.finalizers.append(weakref.finalize(memory, lambda key: self.lines.extend(self.free(key)), id(memory)))
            output["device"] = str(tensor.device)
            if storage.size != tensor.nbytes:  # a part of its storage, or a broadcast of it
                output |= {"shape": [storage.size], "dtype": "uint8"}
        storage.names.append(output["name"])
        return output

    def free(self, key: int) -> list[Json]:
        if not (storage := self.storages.pop(key, None)):
            return []
        cleared = [{"op": "clear", "inputs": storage.names[:1]}] if storage.is_argument else []
        return [*cleared, {"op": "del", "inputs": storage.names}]

    def name(self, tensor: Tensor, lines: list[Json], wanted: str = "") -> str:
        """The name of a tensor's storage. One that no operator made becomes an argument in `lines`."""
        key = id(tensor.untyped_storage())
        if key not in self.storages:
            lines.append({"op": "argument", "outputs": [self.define(tensor, wanted, is_argument=True)]})
        return self.storages[key].names[0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = str(func.overloadpacket)
        inputs = tensors_in((args, kwargs))
        # `torch.tensor(...)` makes its storage first, and announces it by `lift_fresh`.
        names = [self.name(x, self.lines if op == "aten.lift_fresh" else self.arguments) for x in inputs]
        schema = func._schema.arguments
        passed = dict(zip((argument.name for argument in schema), args)) | kwargs
        written = tensors_in([passed.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])

        # `set_` lets go of a storage, whose `del` must not come before the line that reads it.
        _held = [x.untyped_storage() for x in inputs]
        start = time.perf_counter_ns()
        result = func(*args, **kwargs)
        elapsed = time.perf_counter_ns() - start

        outputs: list[Json] = []
        replaced: list[Json] = []
        made = {id(x): x for x in tensors_in(result) + written}.values()
        for tensor in made:
            memory = tensor.untyped_storage()
            if (known := self.storages.get(id(memory))) and known.size != memory.nbytes():  # resized
                replaced += self.free(id(memory))
            outputs.append(self.define(tensor))
            if "alias_of" in outputs[-1] and any(tensor is x for x in written):
                outputs[-1]["mutates"] = True
        line: Json = {"op": op, "inputs": names, "outputs": outputs}
        # Meta tensors compute nothing, and a GPU returns before its work is done.
        if all(x.device.type == "cpu" for x in [*inputs, *made]):
            line["cost_ns"] = elapsed
        self.lines += [line, *replaced]
        return result


@contextmanager
def record(path: str | Path, model: nn.Module | None = None) -> Iterator[None]:
    """Writes the operators run inside the block to `path`. `model` names tensors after its modules."""
    recorder = Recorder()
    for name, tensor in [*model.named_parameters(), *model.named_buffers()] if model is not None else []:
        recorder.name(tensor, recorder.arguments, name)
        if tensor.is_leaf and tensor.grad is not None and not tensor.grad.is_sparse:
            recorder.name(tensor.grad, recorder.arguments, f"{name}.grad")
    paths = {id(module): path for path, module in model.named_modules()} if model is not None else {}

    def enter(module: nn.Module, *_: object) -> None:
        recorder.scopes.append(paths.get(id(module), recorder.scopes[-1]))

    def leave(*_: object) -> None:
        recorder.scopes.pop()

    try:
        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True), recorder:
            yield
    finally:
        for finalizer in recorder.finalizers:
            finalizer.detach()
    with open(path, "w", encoding="utf-8") as file:
        for line in recorder.arguments + recorder.lines:
            print(json.dumps(line, separators=(",", ":")), file=file)


def transformer(layers: int, width: int, vocabulary: int) -> nn.Module:
    def block() -> nn.Module:
        heads = max(width // 64, 1)
        return nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)

    model = nn.Sequential()
    model.add_module("embedding", nn.Embedding(vocabulary, width))
    model.add_module("blocks", nn.Sequential(*(block() for _ in range(layers))))
    model.add_module("head", nn.Linear(width, vocabulary, bias=False))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Record a training step of a transformer, with AdamW.")
    parser.add_argument("output", help="the trace to write, such as step.jsonl")
    parser.add_argument("--device", default="meta", help="default: meta, which takes no memory")
    for size, default in {"layers": 12, "width": 768, "vocabulary": 50257, "batch": 8, "tokens": 1024}.items():
        parser.add_argument(f"--{size}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()

    with torch.device(options.device):
        model = transformer(options.layers, options.width, options.vocabulary)
        tokens = torch.randint(options.vocabulary, (options.batch, options.tokens))
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    step()  # The first step makes the optimizer's state, which every later step holds throughout.
    with record(options.output, model):
        step()


if __name__ == "__main__":
    main()
