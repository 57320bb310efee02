"""What `tensorheap estimate --model` runs. It takes a request as JSON, and leaves a trace and an answer in a folder."""

import functools
import gc
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from ._batches import largest_batch
from ._errors import RecordingError, needing_torch


def serve(
    folder: Path, command: str, batch: int, kernels: Any, gpu: int | None, allowance: int, **job: Any
) -> dict[str, Any]:
    # Collecting would only walk the libraries again and again.
    gc.disable()
    with needing_torch():
        from . import _estimate, _models, _recorder, _weightless

    with _weightless.weightless():
        workload = _models.Workload(_models.Job(**job))
    gc.freeze()
    gc.enable()

    def record(size: int) -> str:
        with _weightless.weightless():
            inputs = workload.inputs(size)
        with _recorder.recording(workload.model, kernels) as trace:
            workload.step(inputs)
        return trace.text()

    with _recorder.recording(workload.model, kernels):
        workload.start_optimizer()
    (folder / "step.jsonl").write_text(trace := record(batch), encoding="utf-8")
    judge = functools.partial(_estimate.judge, command=command, gpu=gpu, allowance=allowance)
    return {
        "architecture": type(workload.model).__name__,
        "parameters": workload.parameters,
        "dtype": workload.dtype,
        "seq": workload.seq,
        "image_size": workload.image_size,
        "largest_batch": None if gpu is None else largest_batch(batch, trace, record, judge),
    }


def main() -> None:
    folder, command, request = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
    warnings.simplefilter("ignore")
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    # With this package, transformers fetches kernels from the hub and runs them.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        answer = {"Ok": serve(folder, command, **request)}
    except Exception as error:  # noqa: BLE001
        cause = " ".join(str(error).split())
        is_ours = isinstance(error, (RecordingError, ImportError))
        answer = {"Err": cause if is_ours else f"its step failed: {type(error).__name__}: {cause}"}  # type: ignore[dict-item]
    (folder / "answer.json").write_text(json.dumps(answer), encoding="utf-8")
    # Taking PyTorch apart would add a second.
    os._exit(0)
