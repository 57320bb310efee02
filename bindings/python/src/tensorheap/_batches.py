"""Finding the largest batch that fits, in few recordings."""

import re
from collections.abc import Callable
from typing import Any

Report = dict[str, Any]
"""What `tensorheap estimate --json` prints."""

# A step whose memory does not grow with its batch would be searched for ever.
MAX_BATCH = 1 << 24
# A slope from two small batches says little about one that is this many times larger.
MAX_LEAP = 16
SHAPES = re.compile(r'(?<="shape":\[)([\d,]+)')


def search(reports: dict[int, Report], measure: Callable[[int], Report]) -> int:
    """A batch that fits while the next does not. It adds to `reports`, which has at least one."""
    while True:
        high = min((batch for batch in reports if not reports[batch]["fits"]), default=MAX_BATCH + 1)
        low = max((batch for batch in reports if reports[batch]["fits"] and batch < high), default=0)
        if high == low + 1:
            return low
        # Memory is the greatest of several lines, so secants find the place. Halving bounds their bad luck.
        (a, earlier), (b, latest) = [(0, {"peak_bytes": 0}), *reports.items()][-2:]
        slope = (latest["peak_bytes"] - earlier["peak_bytes"]) / (b - a)
        spare = latest["gpu_bytes"] - latest["allowance_bytes"] - latest["pytorch_reserved_bytes"]
        guess = int(b + spare / slope) if slope > 0 and len(reports) % 4 else (low + high) // 2
        batch = min(max(guess, low + 1), high - 1, MAX_LEAP * max(low, 1))
        reports[batch] = measure(batch)


def extrapolator(batch: int, trace: str, following: str) -> Callable[[int], str] | None:
    """Makes the trace of any batch from those of two in a row, if they differ only in their shapes."""
    pieces, others = SHAPES.split(trace), SHAPES.split(following)
    if pieces[::2] != others[::2]:
        return None
    pairs = [*zip(pieces[1::2], others[1::2])]

    def shape(pair: tuple[str, str], steps: int) -> str:
        extents = zip(*(map(int, text.split(",")) for text in pair))
        return ",".join(str(max(x + (y - x) * steps, 0)) for x, y in extents)

    def extrapolate(size: int) -> str:
        shapes = {pair: shape(pair, size - batch) for pair in {*pairs}}
        pieces[1::2] = map(shapes.__getitem__, pairs)
        return "".join(pieces)

    return extrapolate


def largest_batch(batch: int, trace: str, record: Callable[[int], str], judge: Callable[[str], Report]) -> int:
    """`trace` is what `record(batch)` gave. Recording is slow, so the search runs on extrapolated traces first."""
    reports = {batch: judge(trace)}
    if reports[batch]["weights_bytes"] > reports[batch]["gpu_bytes"] - reports[batch]["allowance_bytes"]:
        return 0

    def measure(size: int) -> Report:
        return judge(record(size))

    # A batch of one takes shortcuts that others do not, so it may take a second pair.
    extrapolate = None
    for size in (batch, batch + 1):
        if extrapolate or size <= 2 and not reports[size]["fits"]:
            break
        following = record(size + 1)
        reports[size + 1], extrapolate, trace = judge(following), extrapolator(size, trace, following), following
    if extrapolate:
        guesses = dict(reports)
        guess = search(guesses, lambda size: judge(extrapolate(size)))
        # One recording shows whether the sizes are linear in the batch so far out.
        for size in [size for size in (guess, guess + 1) if size in guesses and size not in reports][:1]:
            reports[size] = measure(size)
            if reports[size]["pytorch_reserved_bytes"] == guesses[size]["pytorch_reserved_bytes"]:
                return guess
    return search(reports, measure)
