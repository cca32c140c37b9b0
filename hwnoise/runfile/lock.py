"""The exclusive write lock of a run file. It is taken on a sibling file, so readers are never blocked."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from hwnoise.core.errors import RunFileError

# Longer than `is_being_written` holds the lock.
_TIMEOUT_SECONDS = 0.25


def _create_lock(path: Path) -> filelock.BaseFileLock:
    resolved_path = path.resolve()
    return filelock.FileLock(resolved_path.with_name(f".{resolved_path.name}.lock"), thread_local=False)


@contextlib.contextmanager
def acquire_write_lock(path: Path) -> Iterator[None]:
    """Hold the write lock of `path`. The operating system releases it if this process is killed."""
    lock = _create_lock(path)
    try:
        try:
            lock.acquire(_TIMEOUT_SECONDS)
        except OSError as error:
            if error.errno != errno.ENOLCK:
                raise
            if os.environ.get("HDF5_USE_FILE_LOCKING") not in ("FALSE", "0"):
                hint = "use a local disk, or set HDF5_USE_FILE_LOCKING=FALSE"
                raise RunFileError(f"The file system of {path} does not support locks; {hint}.") from None
            lock = filelock.SoftFileLock(Path(lock.lock_file).with_suffix(".owner"), thread_local=False)
            lock.acquire(_TIMEOUT_SECONDS)
    except filelock.Timeout:
        raise RunFileError(f"{path} is locked by a run that is in progress.") from None
    try:
        yield
    finally:
        # Unlink before releasing, so that no other process holds the lock of a deleted file.
        # Windows does not allow that, and there `release` removes the file.
        if not isinstance(lock, filelock.SoftFileLock):
            with contextlib.suppress(OSError):
                Path(lock.lock_file).unlink()
        lock.release()


def is_being_written(path: Path) -> bool:
    lock = _create_lock(path)
    if not Path(lock.lock_file).exists():
        return False
    try:
        with lock.acquire(blocking=False):
            return False
    except OSError as error:
        return isinstance(error, filelock.Timeout)
