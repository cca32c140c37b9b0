"""Decorators for compiled code, with a disk cache that is invalidated by a hash of the sources.

Numba's cache checks only a kernel's file, so it becomes stale when a function in another file changes. This
stamp covers all that a kernel may call: its directory, `kernels/*.py` and `physics/*.py`.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numba.extending

from hwnoise.kernels.numba_compat import compile_cached, compile_without_wrappers

_COMMON_DIRECTORIES = Path(__file__).parent, Path(__file__).parents[1] / "physics"


@functools.cache
def _hash_sources(*directories: Path) -> str:
    paths = sorted({path for parent in (*directories, *_COMMON_DIRECTORIES) for path in parent.glob("*.py")})
    return hashlib.blake2b(b"".join(path.read_bytes() for path in paths), digest_size=16).hexdigest()


def compile_kernel[Function: Callable[..., Any]](
    function: Function, *, allocates: bool = True, dependencies: Sequence[ModuleType] = ()
) -> Function:
    """Compile a function that Python calls: serial, without the GIL, cached on disk.

    The kernel may also call into the directories of the modules in `dependencies`.
    """
    paths = inspect.getfile(function), *map(inspect.getfile, dependencies)
    stamp = _hash_sources(*(Path(path).parent for path in paths))
    return cast(Function, compile_cached(function, stamp, allocates=allocates))


def compile_nonallocating_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that cannot allocate, which avoids contention between threads on reference counts."""
    return compile_kernel(function, allocates=False)


def compile_routine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call. It cannot allocate."""
    return cast(Function, compile_without_wrappers(function, inlined=False))


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a routine that is always inlined."""
    return cast(Function, compile_without_wrappers(function, inlined=True))


def compile_intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Apply `numba.extending.intrinsic`, with type annotations."""
    return cast(Callable[..., Any], numba.extending.intrinsic(typer))
