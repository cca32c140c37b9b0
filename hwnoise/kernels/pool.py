"""The package's only thread pool. Kernels are serial and release the GIL; their blocks run here."""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from hwnoise.core.errors import InputError

_thread_state = threading.local()


def get_thread_count() -> int:
    """Return HWNOISE_THREADS, or else the number of cores in this process's affinity mask."""
    if setting := os.environ.get("HWNOISE_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise InputError(f"HWNOISE_THREADS must be a positive integer, not {setting!r}.")
        return int(setting)
    return os.process_cpu_count() or 1


@functools.cache
def _get_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return one pool per `process_id`, because a forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(thread_count, "hwnoise", setattr, (_thread_state, "in_pool", True))


def map_blocks[Block, Result](function: Callable[[Block], Result], blocks: Iterable[Block]) -> list[Result]:
    """Apply `function` to `blocks` in parallel, and return the results in order. Nested calls are serial."""
    pending, thread_count = list(blocks), get_thread_count()
    if thread_count == 1 or len(pending) < 2 or getattr(_thread_state, "in_pool", False):
        return [function(block) for block in pending]
    futures = [_get_pool(thread_count - 1, os.getpid()).submit(function, block) for block in pending]
    _thread_state.in_pool = True
    try:
        # The calling thread takes over blocks that have not started: it is already running on a core.
        results = {i: function(pending[i]) for i, future in enumerate(futures) if future.cancel()}
        return [results[i] if i in results else future.result() for i, future in enumerate(futures)]
    finally:
        _thread_state.in_pool = False
        # After an error or Ctrl-C, no block may still be writing to the caller's arrays.
        wait([future for future in futures if not future.cancel()])


@functools.cache
def _get_blas_controller() -> Any:
    import scipy.linalg  # noqa: F401  (loads SciPy's bundled BLAS, so that the controller detects it)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class _SerialBlas:
    """Limits BLAS to one thread: results do not depend on the core count, and the pool is not oversubscribed.

    The limit is process-wide, so it is restored only when the last thread exits the context.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._limit = _get_blas_controller().limit(limits=1, user_api="blas")
            self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                self._limit.restore_original_limits()


serial_blas = _SerialBlas()
