"""Runs the candle example with and without a budget, and has transformers confirm its losses.

Usage: candle_readback.py EXAMPLE MODEL_FOLDER TEXT_FILE
"""

import filecmp
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH_SIZE, CONTEXT = 2, 128


def figure(pattern: str, report: str) -> float:
    found = re.search(pattern, report)
    assert found, f"no {pattern!r} in:\n{report}"
    return float(found[1])


def opening_loss(folder: Path, text: Path) -> float:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    loaded: Any = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    model, loading = loaded
    assert not loading["missing_keys"], loading
    tokens = [token for line in text.read_text().rstrip().split("\n") for token in tokenizer.encode(line + "\n")]
    passages = torch.tensor([tokens[index * CONTEXT :][: CONTEXT + 1] for index in range(BATCH_SIZE)])
    with torch.no_grad():
        return float(model(passages, labels=passages).loss)


def main(example: Path, model: Path, text: Path, scratch: Path) -> None:
    def finetune(output: str, *options: str) -> subprocess.CompletedProcess[str]:
        sizes = ["--steps=2", "--micro-batches=2", f"--batch-size={BATCH_SIZE}", f"--context={CONTEXT}"]
        command = [str(example), str(model), str(text), f"--output={scratch / output}", *sizes, *options]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        print(run.stdout, run.stderr, sep="")
        return run

    free = finetune("free").stdout
    least = figure(r"smallest budget would be (\d+)", free)
    tight = finetune("tight", f"--budget={least}MiB").stdout
    assert figure(r"recomputed (\d+)", free) == 0 < figure(r"recomputed (\d+)", tight)
    assert figure(r"peak was (\d+)", tight) <= least + 32 < figure(r"peak was (\d+)", free)
    assert re.findall("loss.*", free) == re.findall("loss.*", tight)
    assert filecmp.cmp(scratch / "free/model.safetensors", scratch / "tight/model.safetensors", shallow=False)

    refused = finetune("refused", "--budget=100MiB")
    assert refused.returncode == 1 and "needs a budget of at least" in refused.stderr

    before, after = figure(r"before: (\S+)", tight), figure(r"after: (\S+)", tight)
    assert after < before
    for ours, folder in [(before, model), (after, scratch / "tight")]:
        theirs = opening_loss(folder, text)
        print(f"transformers' loss is {theirs:.6f}, and ours {ours:.6f}")
        assert abs(theirs - ours) < 1e-3


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), Path(folder))
