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
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean, median

from programs import PROGRAMS

HERE = Path(__file__).resolve().parent
TUNED = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"
ALLOCATORS = {
    "tensorheap": {"LD_PRELOAD": str(HERE.parent.parent / "target/release/libtensorheap_malloc.so")},
    "glibc": {},
    "glibc-tuned": {"GLIBC_TUNABLES": TUNED},
    "tcmalloc": {"LD_PRELOAD": "libtcmalloc_minimal.so.4"},
    "jemalloc": {"LD_PRELOAD": "libjemalloc.so.2"},
    "mimalloc": {"LD_PRELOAD": "libmimalloc.so.3"},
}
QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error", "PYTHONHASHSEED": "0"}
IDLE_SECONDS = 3
SPIN_SECONDS = 0.05  # Thread pools spin for a moment after a step, which the next process should not pay for.

Figures = dict[str, float]
Worker = subprocess.Popen[str]


def answer(worker: Worker) -> Figures:
    assert worker.stdout
    figures: Figures = json.loads(worker.stdout.readline() or sys.exit(f"{worker.args!r} failed"))
    return figures


@contextmanager
def started(program: str, allocator: str) -> Iterator[Worker]:
    command, environment = [sys.executable, "-B", str(HERE / "worker.py"), program], ALLOCATORS[allocator]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | QUIET | environment, stdin=pipe, stdout=pipe, text=True) as worker:
        yield worker


def step(worker: Worker) -> Figures:
    print(file=worker.stdin, flush=True)
    return answer(worker)


def in_turns(program: str, allocators: list[str], steps: int) -> dict[str, Figures]:
    """A process for each allocator. All take a step before any takes the next, so that they meet the same noise."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    with ExitStack() as stack:
        workers = {allocator: stack.enter_context(started(program, allocator)) for allocator in allocators}
        for worker in workers.values():
            answer(worker)
        for _ in range(steps):
            checksums = {}
            for allocator in random.sample(allocators, len(allocators)):
                time.sleep(SPIN_SECONDS)
                cost = step(workers[allocator])
                checksums[allocator] = cost.pop("checksum")
                totals[allocator].update(cost)
            if len(set(checksums.values())) > 1:
                sys.exit(f"{program} has different results: {checksums}")
    return {allocator: dict(total) for allocator, total in totals.items()}


def alone(program: str, allocator: str, steps: int) -> Figures:
    """Without the pauses between turns, in which an allocator may give memory back or learn to keep it."""
    with started(program, allocator) as worker:
        answer(worker)
        seconds = sum(step(worker)["seconds"] for _ in range(steps))
        time.sleep(IDLE_SECONDS)
        kib = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{worker.pid}/status").read_text()))
        return {"alone": seconds, "peak": int(kib["VmHWM"]) / 1024, "idle": int(kib["VmRSS"]) / 1024}


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|")


def report(results: dict[str, dict[str, list[Figures]]], allocators: list[str]) -> None:
    def table(title: str, cell: Callable[[Figures], str]) -> None:
        print()
        print_row(title, *allocators)
        print("|---" + "|--:" * len(allocators) + "|")
        for program, rounds in results.items():
            print_row(program, *(cell(medians(rounds[allocator])) for allocator in allocators))

    def medians(rounds: list[Figures]) -> Figures:
        return {name: median(figures[name] for figures in rounds) for name in rounds[0]}

    def mean_ratios(name: str) -> Iterable[str]:
        for allocator in allocators:
            pairs = (zip(rounds[allocator], rounds[allocators[0]], strict=True) for rounds in results.values())
            yield f"{geometric_mean(median(its[name] / ours[name] for its, ours in pair) for pair in pairs):.2f}"

    table("seconds, in turns / alone", lambda figures: f"{figures['seconds']:.2f} / {figures['alone']:.2f}")
    means = zip(mean_ratios("seconds"), mean_ratios("alone"), strict=True)
    print_row(f"**over {allocators[0]}, geometric mean**", *map(" / ".join, means))
    table("MiB, at the peak / idle", lambda figures: f"{figures['peak']:.0f} / {figures['idle']:.0f}")
    table(
        "thousand faults / system seconds", lambda figures: f"{figures['faults'] / 1e3:.0f} / {figures['system']:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-p", "--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("-a", "--allocators", nargs="+", choices=ALLOCATORS, default=list(ALLOCATORS))
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("-s", "--steps", type=int, default=12)
    options = parser.parse_args()

    results: dict[str, dict[str, list[Figures]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.rounds):
        for program in options.programs:
            for allocator, figures in in_turns(program, options.allocators, options.steps).items():
                figures |= alone(program, allocator, options.steps)
                results[program][allocator].append(figures)
                print(program, allocator, json.dumps(figures), file=sys.stderr)
    report(results, options.allocators)


if __name__ == "__main__":
    main()
