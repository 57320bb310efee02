"""The errors of recording. They need no PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager


class RecordingError(RuntimeError):
    """The step does something whose memory cannot be recorded. The message names it."""


@contextmanager
def needing_torch() -> Iterator[None]:
    """Says how to install what the imports in this block lack."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers"):
            raise
        message = f"{error.name} is not installed; run pip install 'tensorheap[torch]'"
        raise ModuleNotFoundError(message, name=error.name) from None
