"""PyTorch on the heap."""

import subprocess
import sys

from tensorheap._estimate import find_command


def test_under_a_limit_pytorch_raises_and_the_program_goes_on():
    source = """
import pytest, torch
pytest.raises(RuntimeError, torch.ones, 1 << 29)
assert torch.ones(1 << 20).sum() == 1 << 20
"""
    command = [find_command(), "run", "--limit", "1GiB", "--", sys.executable, "-W", "error", "-c", source]
    subprocess.run(command, timeout=300, check=True)
