"""Watching and steering the heap in a program that was started with `tensorheap run -- python ...`, and
estimating the memory of a PyTorch step.

Importing this changes nothing. `record`, `estimate` and `weightless` import PyTorch when they are first used.
"""

import ctypes
import enum
import functools
import importlib
import math
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ._errors import RecordingError, needing_torch

__all__ = ["NotActiveError", "RecordingError", "Settings", "Stats", "active", "configure", "reset_peak", "stats", "trim"]
__version__ = "0.2.0"

_UNSET = 2**64 - 1

if TYPE_CHECKING:
    from ._estimate import Estimate as Estimate
    from ._estimate import estimate as estimate
    from ._recorder import record as record
    from ._weightless import weightless as weightless
else:

    def __getattr__(name: str) -> object:
        homes = {"Estimate": "_estimate", "estimate": "_estimate", "record": "_recorder", "weightless": "_weightless"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needing_torch():
            return getattr(importlib.import_module(f".{homes[name]}", __name__), name)


class NotActiveError(RuntimeError):
    """This process's memory does not come from the heap."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The heap's figures. Python keeps its own small objects elsewhere."""

    live_bytes: int
    """In blocks that the program holds."""
    cached_bytes: int
    """Free, but kept for reuse."""
    mapped_bytes: int
    """Reserved addresses. What is neither live nor cached takes no memory."""
    peak_bytes: int
    """The most that was live at once since `reset_peak`."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How the heap trades memory for speed."""

    limit_bytes: int | None
    """Allocation fails beyond this."""
    cache_cap_bytes: int | None
    """Free pages beyond this go back at once. None is half of the machine's or container's memory."""
    delay: float
    """Free pages go back when they have not been needed for so many seconds."""
    huge_pages: bool
    background_thread: bool


class _Keep(enum.Enum):
    KEEP = enum.auto()


@functools.cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def active() -> bool:
    """Whether this process's memory comes from the heap."""
    return hasattr(_process(), "tensorheap_is_active") and bool(_process().tensorheap_is_active())


def _heap() -> ctypes.CDLL:
    if not active():
        raise NotActiveError("the heap is not active: start the program with `tensorheap run -- python ...`")
    return _process()


def stats() -> Stats:
    """The heap's figures now."""
    fields = (ctypes.c_size_t * 4)()
    _heap().tensorheap_get_stats(fields, ctypes.c_size_t(ctypes.sizeof(fields)))
    live, cached, mapped, peak = fields
    return Stats(live_bytes=live, cached_bytes=cached, mapped_bytes=mapped, peak_bytes=peak)


def reset_peak() -> None:
    """Lowers `Stats.peak_bytes` to what is live now."""
    _heap().tensorheap_reset_peak()


def trim() -> None:
    """Gives all free pages back to the kernel now."""
    _heap().tensorheap_trim()


def configure(
    *,
    limit_bytes: int | None | _Keep = _Keep.KEEP,
    cache_cap_bytes: int | None | _Keep = _Keep.KEEP,
    delay: float | _Keep = _Keep.KEEP,
    huge_pages: bool | _Keep = _Keep.KEEP,
    background_thread: bool | _Keep = _Keep.KEEP,
) -> Settings:
    """Changes the `Settings` that are named, for all threads, and returns all that are then in force."""
    heap = _heap()
    # In the order of `enum tensorheap_setting`, and all checked before any is set.
    values = [
        _size("limit_bytes", limit_bytes),
        _size("cache_cap_bytes", cache_cap_bytes),
        _milliseconds(delay),
        _switch("huge_pages", huge_pages),
        _switch("background_thread", background_thread),
    ]
    found = []
    for setting, value in enumerate(values):
        word = ctypes.c_uint64()
        if value is not None:
            heap.tensorheap_set(setting, ctypes.c_uint64(min(value, _UNSET)))
        heap.tensorheap_get(setting, ctypes.byref(word))
        found.append(word.value)
    limit, cap, milliseconds, huge, thread = found
    return Settings(
        limit_bytes=None if limit == _UNSET else limit,
        cache_cap_bytes=None if cap == _UNSET else cap,
        delay=math.inf if milliseconds == _UNSET else milliseconds / 1000,
        huge_pages=bool(huge),
        background_thread=bool(thread),
    )


def _size(name: str, size: int | None | _Keep) -> int | None:
    if size is _Keep.KEEP:
        return None
    if size is None:
        return _UNSET
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"{name} must be a whole number of bytes or None, not {size!r}")
    if size < 0:
        raise ValueError(f"{name} must not be negative, but is {size}")
    return operator.index(size)


def _milliseconds(delay: float | _Keep) -> int | None:
    if delay is _Keep.KEEP:
        return None
    if not delay >= 0:
        raise ValueError(f"delay must be zero or more seconds, not {delay!r}")
    return round(min(delay * 1000, _UNSET))


def _switch(name: str, is_on: bool | _Keep) -> int | None:
    if is_on is _Keep.KEEP:
        return None
    if is_on not in (True, False):
        raise TypeError(f"{name} must be True or False, not {is_on!r}")
    return int(is_on)
