"""Scheduling of a sweep's points in this process or in local worker processes."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait

import psutil

from hwnoise.core.errors import HwnoiseError
from hwnoise.core.types import Array
from hwnoise.kernels.pool import get_thread_count
from hwnoise.workflows.sweeps.points import Batch, Job

_TARGET_BATCH_SECONDS = 0.2
_MAX_BATCH_BYTES = 2**21
_WORKER_STARTUP_SECONDS = 2.0
_MIN_PROFILING_SECONDS = 0.3

_worker_job: Job
"""Set only in a worker process."""


class PointQueue:
    """Issues the unfinished points as consecutive ranges that each take about _TARGET_BATCH_SECONDS."""

    def __init__(self, done: Array, point_bytes: int) -> None:
        self._done, self._next_point = done, 0
        self._batch_size, self._max_batch_size = 1, max(1, _MAX_BATCH_BYTES // point_bytes)
        self.pending_count = len(done) - int(done.sum())

    def take_points(self) -> range:
        start = self._next_point + int(self._done[self._next_point :].argmin())
        window = self._done[start : start + self._batch_size]
        self._next_point = start + (int(window.argmax()) if window.any() else len(window))
        self.pending_count -= self._next_point - start
        return range(start, self._next_point)

    def adjust_batch_size(self, batch: Batch) -> Batch:
        """Update the batch size from the duration of `batch`, and return `batch`."""
        target_size = _TARGET_BATCH_SECONDS * len(batch.points) / max(batch.seconds, 1e-6)
        # Growth is limited, because the next points may be much slower than the last.
        self._batch_size = max(1, int(min(target_size, 4 * len(batch.points), self._max_batch_size)))
        return batch


def run_on_bench(job: Job, queue: PointQueue) -> Generator[Batch]:
    """Run one point at a time in this process."""
    if job.points_directory:
        job.points_directory.mkdir(exist_ok=True)
    while queue.pending_count:
        yield job.run_batch(queue.take_points())


def run_locally(job: Job, queue: PointQueue, worker_count: int | None) -> Generator[Batch]:
    """Run in `worker_count` processes. If None, start them once the idle CPU time exceeds their startup."""
    if worker_count is None and queue.pending_count:
        # The first point loads libraries and compiled code, so its duration is not representative.
        yield job.run_batch(queue.take_points())
    core_count = get_thread_count()
    wall_time = idle_time = point_count = 0.0
    while queue.pending_count and worker_count in (None, 1):
        start_cpu_time = time.process_time()
        batch = job.run_batch(queue.take_points())
        wall_time, point_count = wall_time + batch.seconds, point_count + len(batch.points)
        idle_time += batch.seconds - (time.process_time() - start_cpu_time) / core_count
        yield queue.adjust_batch_size(batch)
        # The kernels of a large point already use every core.
        has_idle_cores = idle_time > wall_time / 4 and min(core_count, queue.pending_count) > 1
        is_faster = has_idle_cores and idle_time / point_count * queue.pending_count > _WORKER_STARTUP_SECONDS
        if worker_count is None and wall_time > _MIN_PROFILING_SECONDS and is_faster:
            worker_bytes = psutil.Process().memory_info().rss + job.max_run_bytes
            worker_count = min(core_count, max(1, psutil.virtual_memory().available // worker_bytes))
    if queue.pending_count and worker_count:
        yield from _run_in_processes(job, queue, min(worker_count, queue.pending_count))


def _run_in_processes(job: Job, queue: PointQueue, worker_count: int) -> Iterator[Batch]:
    # Unlike multiprocessing's workers, loky's do not re-execute the user's script.
    from loky import ProcessPoolExecutor

    env = {"HWNOISE_THREADS": str(max(1, get_thread_count() // worker_count))}
    pool = ProcessPoolExecutor(worker_count, initializer=_init_worker, initargs=(job, os.getpid()), env=env)
    futures: set[Future[Batch]] = set()
    try:
        while queue.pending_count or futures:
            while queue.pending_count and len(futures) < 2 * worker_count:
                futures.add(pool.submit(_run_batch, queue.take_points()))
            finished, futures = wait(futures, return_when=FIRST_COMPLETED)
            for future in sorted(finished, key=lambda future: future.exception() is not None):
                yield queue.adjust_batch_size(future.result())
    except BrokenExecutor as error:
        raise HwnoiseError("A worker process died, probably out of memory; use fewer workers.") from error
    finally:
        pool.shutdown(kill_workers=True)


def _init_worker(job: Job, parent_pid: int) -> None:
    global _worker_job
    _worker_job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when the parent has ended, because a killed parent cannot stop its workers."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        # `wait` would deadlock: a reader of the parent's output reaps it only once workers close that pipe.
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def _run_batch(points: range) -> Batch:
    return _worker_job.run_batch(points)
