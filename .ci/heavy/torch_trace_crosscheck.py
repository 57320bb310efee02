"""Checks examples/record_trace.py and the estimator against PyTorch's own profiler. Takes the command's path."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from record_trace import record, transformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# The profiler also sees what kernels use inside, which no trace of operators can.
PEAK_TOLERANCE = 0.001

Case = tuple[nn.Module, Callable[[], object]]


def mlp() -> Case:
    model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(inplace=True), nn.Linear(1024, 512), nn.GELU(), nn.Linear(512, 10))
    x, y = torch.randn(2048, 784), torch.randint(10, (2048,))
    return model, lambda: torch.autograd.backward(nn.functional.cross_entropy(model(x), y))


def training(foreach: bool) -> Case:
    model, tokens = transformer(layers=2, width=128, vocabulary=4000), torch.randint(4000, (4, 128))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()))
        optimizer.step()

    return model, step


def checkpointed_convolutions() -> Case:
    # oneDNN copies operands into its own layout inside the operator. With it, the profiler sees 4 MiB more.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment, unused-ignore]
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for _ in range(12)]
    model, x = nn.Sequential(*blocks), torch.randn(16, 8, 64, 64)

    def step() -> None:
        hidden = checkpoint(model[:6], x, use_reentrant=False)
        torch.autograd.backward(checkpoint(model[6:], hidden, use_reentrant=False).sum())

    return model, step


def sparse_gradients() -> Case:
    model, tokens = nn.Embedding(50_000, 256, sparse=True), torch.randint(50_000, (4096,))
    kept: list[Tensor] = []
    return model, lambda: kept.extend(torch.autograd.grad(model(tokens).square().sum(), model.weight))


def views_and_resizes() -> Case:
    x = torch.randn(512, 1024)
    kept: list[Tensor] = []

    def step() -> None:
        out = torch.empty(0)
        torch.add(x, x, out=out)
        left, right = out.t().contiguous().chunk(2)
        kept.append(left.mul_(right)[::2])
        out.set_(x)  # type: ignore[call-overload, unused-ignore]

    return nn.Identity(), step


def profiled(case: Case, around: AbstractContextManager[None]) -> tuple[int, int]:
    """The peak and final bytes of a step, beyond those from before it."""
    with torch.profiler.profile(profile_memory=True) as profile, around:
        case[1]()
    results: Any = profile.profiler
    events = sorted((e for e in results.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    levels = list(accumulate(event.nbytes() for event in events))
    return max(levels), levels[-1]


def estimated(path: Path) -> tuple[int, int]:
    """The same by `tensorheap estimate`."""
    command = [sys.argv[1], "estimate", str(path), "--json", "--changes"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    first = next(change for change in report["changes"] if change["op"] != "argument")
    before = first["live_bytes"] - first["change_bytes"]
    return report["peak_bytes"] - before, report["final_bytes"] - before


def main(path: Path) -> None:
    # Each case, and whether meta tensors run the same operators. For attention they do not.
    cases: dict[str, tuple[Callable[[], Case], bool]] = {
        "mlp": (mlp, True),
        "transformer, AdamW": (lambda: training(foreach=False), False),
        "transformer, foreach AdamW": (lambda: training(foreach=True), False),
        "checkpointed convolutions": (checkpointed_convolutions, False),
        "sparse gradients": (sparse_gradients, False),
        "views and resizes": (views_and_resizes, True),
    }
    for name, (make, same_on_meta) in cases.items():
        peak, final = profiled(make(), nullcontext())
        model, step = make()
        with record(path, model):
            step()
        ours = estimated(path)
        print(f"{name}: profiler {peak} peak, {final} final; estimate {ours[0]} peak, {ours[1]} final")
        if abs(ours[0] - peak) > PEAK_TOLERANCE * peak or ours[1] != final:
            sys.exit("the estimate differs from the profiler")
        if same_on_meta:
            with torch.device("meta"):
                model, step = make()
                with record(path, model):
                    step()
            if (meta := estimated(path)) != ours:
                sys.exit(f"meta tensors give {meta} instead")

    # 6.9 billion parameters, with gradients and two moments each, on a machine that cannot hold them.
    subprocess.run([sys.executable, "examples/record_trace.py", path, "--layers", "32", "--width", "4096"], check=True)
    if (peak := estimated(path)[0]) < 4 * 6_800_000_000:
        sys.exit(f"a large model on meta tensors adds {peak} bytes, less than its gradients")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "step.jsonl")
