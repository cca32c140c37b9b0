"""Checks of memory, disk space and output paths, and atomic file creation."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from hwnoise.core.errors import HwnoiseError, InputError, RunFileError

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
METADATA_BYTES = 2**18
"""An upper bound on the size of a run file without its arrays."""
_MAX_UNCHECKED_BYTES = 64 * 2**20


def format_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within the limits of `ulimit` and its cgroup."""
    import psutil

    free_bytes = [int(psutil.virtual_memory().available)]
    if sys.platform == "linux":
        import resource

        usage = psutil.Process().memory_info()
        for name, used_bytes in ((resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, usage.data)):
            if (limit := resource.getrlimit(name)[0]) != resource.RLIM_INFINITY:
                free_bytes.append(limit - used_bytes)
        free_bytes += [limit - usage.rss for limit in _read_cgroup_limits()]
    return max(0, min(free_bytes))


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits that a container or a job scheduler sets through cgroup v2, in bytes."""
    limits = []
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for directory in (group, *group.parents):
            # The root has no such file, and an unlimited group has the value "max".
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(Path("/sys/fs/cgroup", directory, "memory.max").read_text()))
    return limits


def check_memory(size: int, description: str, hint: str = "reduce its size") -> None:
    """Raise `InputError`, naming `description`, if `size` bytes exceed the available memory."""
    if size > _MAX_UNCHECKED_BYTES and size > (free_bytes := get_available_memory()):
        required, free = format_size(size), format_size(free_bytes)
        raise InputError(f"{description} needs {required} of memory, but {free} is free; {hint}.")


def check_disk(size: int, path: Path) -> None:
    if size > (free := shutil.disk_usage(path.parent).free):
        raise RunFileError(f"{path} needs {format_size(size)}, but its disk has {format_size(free)} free.")


def check_new_file(path: Path) -> None:
    """Raise `RunFileError` if `path` exists, or if its parent directory is missing or read-only."""
    if path.is_dir():
        raise RunFileError(f"{path} is a directory; pass the path of a new file.")
    if os.path.lexists(path):
        raise RunFileError(f"{path} already exists, and is never overwritten; choose another name.")
    if not path.parent.is_dir():
        raise RunFileError(f"Cannot create {path}: the directory {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise RunFileError(f"Cannot create {path}: the directory {path.parent} is read-only.")


def validate_suffix(path: str | os.PathLike[str], *suffixes: str) -> Path:
    """Return the expanded `path`, or raise `InputError` unless it has one of `suffixes` (without a dot)."""
    if Path(path).suffix[1:].lower() not in suffixes:
        raise InputError(f"The path {path} must end in .{' or .'.join(suffixes)}.")
    return Path(path).expanduser()


@contextlib.contextmanager
def translate_write_errors(path: Path, consequence: str) -> Iterator[None]:
    """Convert an `OSError` to a `RunFileError` that states its cause and its `consequence` for the file."""
    try:
        yield
    except HwnoiseError:
        raise
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else " ".join(str(error).split())
        if error.errno == errno.ENOSPC:
            cause = "the disk is full"
        raise RunFileError(f"Cannot write {path}: {cause}; {consequence}.") from error


@contextlib.contextmanager
def create_file_atomically(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` on success. An HDF5 file is never overwritten."""
    if overwrite and path.is_file():
        with path.open("rb") as stream:
            if stream.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE:
                raise RunFileError(f"{path} is an HDF5 file, and is never overwritten; choose another name.")
    else:
        check_new_file(path)
    temporary_path = path.with_name(f".{path.name}.new")
    try:
        with translate_write_errors(path, "nothing was saved"):
            yield temporary_path
        if not overwrite:
            check_new_file(path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
