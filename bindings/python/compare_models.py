"""Compares `tensorheap estimate --model --kernels cpu` with real CPU tensors, MemTracker and accelerate.

Prints the table of docs/benchmarks.md, and fails if an estimate is more than 2% off. Takes models' names to run only
those. The real step is written apart from the package's, and is measured by PyTorch's profiler.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate.commands.estimate import estimate_training_usage
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

TOLERANCE = 0.02
BATCH, TOKENS, IMAGES = 4, 256, 8
MODELS = {
    "GPT-2": "openai-community/gpt2",
    "BERT": "google-bert/bert-base-uncased",
    "T5": "google-t5/t5-small",
    "Llama": "",
    "ResNet-50": "microsoft/resnet-50",
    "ViT": "google/vit-base-patch16-224",
}
LLAMA = transformers.LlamaConfig(
    architectures=["LlamaForCausalLM"],
    hidden_size=512,
    intermediate_size=1376,
    num_hidden_layers=8,
    num_attention_heads=8,
    num_key_value_heads=2,
)
MODES = {"training": ["--train"], "autocast": ["--train", "--autocast", "bf16"], "inference": []}


def build(config: Any) -> Any:
    return getattr(transformers, config.architectures[0])._from_config(config, dtype=torch.float32)


def prepare(model: Any, mode: str) -> tuple[Callable[[], None], list[Any]]:
    """A step, and the optimizer and tensors that exist before it."""
    trains = mode != "inference"
    if model.main_input_name == "pixel_values":
        inputs, labels = {"pixel_values": torch.randn(IMAGES, 3, 224, 224)}, torch.zeros(IMAGES, dtype=torch.long)
    else:
        labels = torch.randint(1000, (BATCH, TOKENS))
        inputs = {"input_ids": labels, "attention_mask": torch.ones_like(labels)}
    if trains or model.config.is_encoder_decoder:
        inputs["labels"] = labels
    optimizer = torch.optim.AdamW(model.train(trains).parameters())
    if trains:
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        optimizer.zero_grad()

    def step() -> None:
        with torch.inference_mode(not trains), torch.autocast("cpu", torch.bfloat16, mode == "autocast"):
            result = model(**inputs)[0]
        if trains:
            result.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step, [optimizer, *inputs.values()]


def real_peak(model: Any, mode: str) -> int:
    step, (optimizer, *inputs) = prepare(model, mode)
    state = [tensor for state in optimizer.state.values() for tensor in state.values()]
    held = {x.data_ptr(): x.untyped_storage().nbytes() for x in [*model.parameters(), *model.buffers(), *inputs, *state]}
    profile: Any = torch.profiler.profile(profile_memory=True)
    with profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(max(accumulate(changes, initial=sum(held.values()))))


def tracked_peak(config: Any, mode: str) -> int:
    tracker: Any = MemTracker()
    # ViT's initialisation reads its own values, which fake tensors lack.
    with FakeTensorMode(allow_non_fake_inputs=True), patch("torch.nn.init._no_grad_trunc_normal_"):
        step, held = prepare(model := build(config), mode)
        tracker.track_external(model, *held)
        with tracker:
            step()
    return int(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])


def estimated_peak(folder: str, batch: int, mode: str) -> int:
    sizes = ["--batch", str(batch)] + (["--seq", str(TOKENS)] if batch == BATCH else [])
    command = ["tensorheap", "estimate", "--model", folder, "--kernels", "cpu", "--json", *sizes, *MODES[mode]]
    return int(json.loads(subprocess.check_output(command))["peak_bytes"])


def main() -> None:
    print("| model | step | real MiB | tensorheap | MemTracker | accelerate |\n|---|---|--:|--:|--:|--:|")
    worst = 0.0
    for name in sys.argv[1:] or MODELS:
        config = transformers.AutoConfig.from_pretrained(MODELS[name]) if MODELS[name] else LLAMA
        model = build(config)
        weights = sum(weight.nbytes for weight in model.parameters())
        batch = IMAGES if model.main_input_name == "pixel_values" else BATCH
        for mode in MODES:
            if mode == "autocast" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
                print(f"{name}: autocast is skipped, as this processor is too slow in bf16", file=sys.stderr)
                continue
            with tempfile.TemporaryDirectory() as folder:
                config.save_pretrained(folder)
                ours, real = estimated_peak(folder, batch, mode), real_peak(model, mode)
            # What `accelerate estimate-memory` prints for float32. It has no batch, and no row for autocast.
            theirs = weights if mode == "inference" else max(estimate_training_usage(weights, "float32").values())
            errors = [f"{round(peak / real, 3) - 1:+.1%}" for peak in (ours, tracked_peak(config, mode), theirs)]
            print(f"| {name} | {mode} | {real >> 20} | {' | '.join(errors)} |", flush=True)
            worst = max(worst, abs(ours / real - 1))
    sys.exit(f"an estimate is {worst:.1%} off" if worst > TOLERANCE else 0)


if __name__ == "__main__":
    main()
