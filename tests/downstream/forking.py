"""Forks workers, as a data loader does, while threads allocate in an extension that is on the heap."""

import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import extension

FORKS = 200
THREADS = 3
DEADLOCK_SECONDS = 120
SIZES = [24, 1000, 50_000, 300_000, 5 << 20]

done = threading.Event()
inherited = [extension.Buffer(size, 7) for size in SIZES]


def allocate_until_done() -> int:
    rounds = 0
    while not done.is_set():
        buffer = extension.Buffer(SIZES[rounds % len(SIZES)], rounds % 256)
        extension.churn(200)
        assert buffer.is_intact()
        rounds += 1
    return rounds


def worker() -> None:
    signal.alarm(DEADLOCK_SECONDS)
    own = [extension.Buffer(size, 9) for size in SIZES]
    with ThreadPoolExecutor() as pool:
        pool.submit(extension.churn, 5).result()
    assert all(buffer.is_intact() for buffer in own + inherited)
    inherited.clear()


def main() -> None:
    assert extension.live_bytes() >= sum(SIZES), "the extension is not on the heap"
    threads = ThreadPoolExecutor(THREADS)
    rounds = [threads.submit(allocate_until_done) for _ in range(THREADS)]
    try:
        for _ in range(FORKS):
            child = multiprocessing.get_context("fork").Process(target=worker)
            child.start()
            child.join()
            assert child.exitcode == 0, f"a worker ended with {child.exitcode}"
    finally:
        done.set()
    assert all(count.result() > 0 for count in rounds)
    assert all(buffer.is_intact() for buffer in inherited)
    print(f"{FORKS} forks beside {THREADS} allocating threads")


if __name__ == "__main__":
    main()
