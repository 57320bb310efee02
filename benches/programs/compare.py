"""Runs unmodified Python programs on tensorheap and its peers, and prints Markdown tables. See README.md."""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean, median

from programs import PROGRAMS

HERE = Path(__file__).resolve().parent
TUNED = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"
BUILT = HERE.parent.parent / "target/release"
ALLOCATORS = {
    "tensorheap": {"LD_PRELOAD": str(BUILT / "libtensorheap_malloc.so")},
    "glibc": {},
    "glibc-tuned": {"GLIBC_TUNABLES": TUNED},
    "tcmalloc": {"LD_PRELOAD": "libtcmalloc_minimal.so.4"},
    "jemalloc": {"LD_PRELOAD": "libjemalloc.so.2"},
    "mimalloc": {"LD_PRELOAD": "libmimalloc.so.3"},
}
PROFILED = "profiled"  # tensorheap again, under its profiler.
QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error", "PYTHONHASHSEED": "0"}
STEPS_ALONE = 6
IDLE_SECONDS = 3
SPIN_SECONDS = 0.05  # Thread pools spin for a moment after a step, which the next process should not pay for.

Figures = dict[str, float]
Round = dict[str, Figures]
Worker = subprocess.Popen[str]


def answer(worker: Worker) -> Figures:
    assert worker.stdout
    figures: Figures = json.loads(worker.stdout.readline() or sys.exit(f"{worker.args!r} failed"))
    return figures


@contextmanager
def started(program: str, allocator: str) -> Iterator[Worker]:
    command = [sys.executable, str(HERE / "worker.py"), program]
    if allocator == PROFILED:
        command = [str(BUILT / "tensorheap"), "run", "--profile", str(BUILT / f"{program}.svg"), "--", *command]
    environment = ALLOCATORS["tensorheap" if allocator == PROFILED else allocator]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | QUIET | environment, stdin=pipe, stdout=pipe, text=True) as worker:
        yield worker


def step(worker: Worker) -> Figures:
    print(file=worker.stdin, flush=True)
    return answer(worker)


def in_turns(program: str, allocators: list[str], steps: int) -> Round:
    """A process for each allocator. All take a step before any takes the next, so that they meet the same noise."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    with ExitStack() as stack:
        workers = {allocator: stack.enter_context(started(program, allocator)) for allocator in allocators}
        for worker in workers.values():
            answer(worker)
        for turn in range(1 + steps):
            checksums = {}
            for allocator in random.sample(allocators, len(allocators)):
                time.sleep(SPIN_SECONDS)
                cost = step(workers[allocator])
                checksums[allocator] = cost.pop("checksum")
                totals[allocator].update(cost if turn else {})
            if len(set(checksums.values())) > 1:
                sys.exit(f"{program} has different results: {checksums}")
    return {allocator: dict(total) for allocator, total in totals.items()}


def alone(program: str, allocator: str) -> Figures:
    """Memory, without the pauses between turns, from which an allocator may learn to keep it."""
    with started(program, allocator) as worker:
        process = answer(worker)["pid"]
        for _ in range(STEPS_ALONE):
            step(worker)
        time.sleep(IDLE_SECONDS)
        kib = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{process}/status").read_text()))
        return {"peak": int(kib["VmHWM"]) / 1024, "idle": int(kib["VmRSS"]) / 1024}


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|")


def report(rounds: dict[str, list[Round]], memory: dict[str, Round], allocators: list[str]) -> None:
    def table(title: str, cell: Callable[[str, str], str]) -> None:
        print()
        print_row(title, *allocators)
        print("|---" + "|--:" * len(allocators) + "|")
        for program in rounds:
            print_row(program, *(cell(program, allocator) for allocator in allocators))

    def middle(name: str, program: str, allocator: str) -> float:
        return median(figures[allocator][name] for figures in rounds[program])

    def ratio(program: str, allocator: str) -> float:
        return median(figures[allocators[0]]["seconds"] / figures[allocator]["seconds"] for figures in rounds[program])

    table(f"seconds ({allocators[0]}'s over them)", lambda *key: f"{middle('seconds', *key):.2f} ({ratio(*key):.2f})")
    means = (geometric_mean(ratio(program, allocator) for program in rounds) for allocator in allocators)
    print_row("**geometric mean**", *(f"({mean:.2f})" for mean in means))
    table("MiB at the peak / idle", lambda program, it: "{peak:.0f} / {idle:.0f}".format_map(memory[program][it]))
    table(
        "thousand faults / system seconds",
        lambda *key: f"{middle('faults', *key) / 1000:.0f} / {middle('system', *key):.1f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-p", "--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("-a", "--allocators", nargs="+", choices=[*ALLOCATORS, PROFILED], default=list(ALLOCATORS))
    parser.add_argument("-r", "--rounds", type=int, default=1)
    parser.add_argument("-s", "--steps", type=int, default=12)
    options = parser.parse_args()

    rounds, memory = {}, {}
    for program in options.programs:
        rounds[program] = [in_turns(program, options.allocators, options.steps) for _ in range(options.rounds)]
        memory[program] = {allocator: alone(program, allocator) for allocator in options.allocators}
        print(program, json.dumps([rounds[program], memory[program]]), file=sys.stderr)
    report(rounds, memory, options.allocators)


if __name__ == "__main__":
    main()
