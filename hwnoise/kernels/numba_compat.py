"""The only module that uses Numba's private API: `numba.core`, private options and private attributes."""

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite.binding import get_process_triple
from numba.core import cgutils as cgutils
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler
from numba.core.runtime import rtsys

# Fused multiply-adds and reordered sums let loops vectorise; NaN and infinity keep their semantics.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}


class _StampedCache(FunctionCache):  # type: ignore[misc]
    """A disk cache that `stamp` invalidates, instead of the modification time of the function's file."""

    def __init__(self, function: Callable[..., Any], stamp: str) -> None:
        super().__init__(function)
        self._cache_file = IndexDataCacheFile(self._cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load without the base method's import of the compiler, which takes 0.3 s."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            if (overload := self._load_overload(signature, context)) is not None:
                return overload
        message = "Compiling the kernel %s for this processor. Later runs load it from the cache."
        logging.getLogger(__name__).info(message, self._py_func.__name__.lstrip("_"))
        return None


class _RoutineLibrary(JITCodeLibrary):  # type: ignore[misc]
    """LLVM code that is only linked into kernels.

    Numba's own library optimises a function with all its callees and generates their machine code, which
    repeats that work at every level of calls. This one leaves both to the kernel.
    """

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    """A kernel whose routines are private, so that LLVM can drop the unused fields of their arguments.

    An array is passed as seven fields. Routines stay separate functions, each with all the registers.
    """

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr" and function.name.startswith("_ZN7hwnoise"):
                # An internal symbol would still replace the same routine in code that is compiled later.
                function.linkage = "private"
                if not any(b"alwaysinline" in attribute for attribute in function.attributes):
                    function.add_function_attribute("noinline")
        super()._optimize_final_module()


class _RoutineCompiler(Compiler):  # type: ignore[misc]
    library_type: Any = _RoutineLibrary

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = self.library_type(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().define_pipelines()


class _KernelCompiler(_RoutineCompiler):
    library_type = _KernelLibrary


def compile_cached(function: Callable[..., Any], stamp: str, *, allocates: bool) -> Any:
    """Return a dispatcher cached on disk under `stamp`. `allocates=False` disables Numba's runtime."""
    dispatcher = numba.njit(
        **_OPTIONS, _nrt=allocates, no_cfunc_wrapper=True, pipeline_class=_KernelCompiler
    )(function)
    dispatcher._cache = _StampedCache(function, stamp)
    return dispatcher


def compile_without_wrappers(function: Callable[..., Any], *, inlined: bool) -> Any:
    """Return a dispatcher that only compiled code can call, with Numba's runtime disabled."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": inlined}
    return numba.njit(**_OPTIONS, **options, pipeline_class=_RoutineCompiler)(function)


def get_cpu_features() -> list[str]:
    """Return the LLVM feature flags, such as `+avx`, of the CPU that Numba compiles for."""
    features = numba.config.CPU_FEATURES
    flags = str(get_host_cpu_features() if features is None else features).split(",")
    # Every 64-bit Arm processor has NEON, but not every operating system lists it.
    return [*flags, "+neon"] if get_process_triple().startswith(("aarch64", "arm64")) else flags
