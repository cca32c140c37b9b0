"""Progress reporting through a context variable, so that experiments need no callback parameter."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

type ProgressCallback = Callable[[str, int, int], None]
"""Receives the run's kind, the number of finished blocks and the total number of blocks."""

_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)


def watch_progress(callback: ProgressCallback | None) -> AbstractContextManager[object]:
    """Send progress to `callback` until the end of the `with` block. None disables reporting."""
    return _callback.set(callback)


def report_progress(kind: str, done_count: int, total_count: int) -> None:
    if callback := _callback.get():
        callback(kind, done_count, total_count)
