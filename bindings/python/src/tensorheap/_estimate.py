"""Whether a step fits a GPU, and the largest batch that does. The `tensorheap` command does the sums."""

import functools
import json
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from ._batches import Report, largest_batch
from ._errors import RecordingError
from ._recorder import Kernels, has_no_memory, recording


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The memory that a step needs."""

    peak_bytes: int
    """The most that its tensors hold at once. The next four are its parts."""
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    pytorch_reserved_bytes: int
    """What PyTorch's CUDA allocator would reserve for them."""
    pytorch_expandable_bytes: int
    """The same with expandable segments."""
    allowance_bytes: int
    """For the CUDA context and the libraries' workspaces."""
    fits: bool | None
    """Whether the GPU holds what PyTorch reserves, and the allowance. None if no GPU was named."""
    largest_batch: int | None
    """The largest that fits, which may be 0. None without a GPU, a batch and a model that takes no memory."""


def find_command() -> str:
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    if not (command := shutil.which("tensorheap", path=os.pathsep.join(folders))):
        raise FileNotFoundError("the tensorheap command is neither beside this Python nor on the PATH")
    return command


def judge(trace: str, command: str, gpu: int | str | None, allowance: int | str | None) -> Report:
    flags = [f"--{name}={value}" for name, value in [("gpu", gpu), ("allowance", allowance)] if value is not None]
    arguments = [command, "estimate", "--json", *flags]
    done = subprocess.run(arguments, input=trace, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.partition("\n")[0].removeprefix("error: ")
        raise ValueError(cause) if done.returncode == 2 else RecordingError(cause)
    report: Report = json.loads(done.stdout)
    return report


def estimate(
    step: Callable[..., object],
    model: nn.Module | None = None,
    *,
    batch: int | None = None,
    gpu: int | str | None = None,
    allowance: int | str | None = None,
    kernels: Kernels | None = None,
) -> Estimate:
    """Records `step()`, or `step(batch)` if a batch is given, and says what it needs.

    The step first runs once more, so that what it keeps from run to run, such as an optimizer's state, exists.
    `gpu` and `allowance` are bytes, or sizes such as "24GiB". Other batches of a weightless model are run to find the
    largest that fits. `kernels` is as for `record`, but by default CUDA's if `model` is weightless.
    """
    if batch is not None and batch < 1:
        raise ValueError(f"batch must be at least 1, not {batch}")
    verdict = functools.partial(judge, command=find_command(), gpu=gpu, allowance=allowance)

    def record(size: int | None) -> str:
        with recording(model, kernels or ("cuda" if has_no_memory(model) else "cpu")) as trace:
            step() if size is None else step(size)
        return trace.text()

    record(batch)
    report: Report = verdict(trace := record(batch)) | {"largest_batch": None}
    # Larger batches of real tensors would take the very memory that is in question.
    if batch and gpu is not None and has_no_memory(model):
        report["largest_batch"] = largest_batch(batch, trace, record, verdict)
    return Estimate(**{name: report[name] for name in Estimate.__dataclass_fields__})
