"""Numba's private API is confined to one module, and the kernel cache covers all that a kernel calls."""

import logging
import re
import runpy
from pathlib import Path

import numpy as np

import hwnoise
from hwnoise.kernels import jit
from hwnoise.kernels.random import fill_words

PACKAGE_DIRECTORY = Path(hwnoise.__file__).parent
PRIVATE_API = re.compile(
    r"\bnumba\.(core|cpython|np|misc|_\w+)\b|\bfrom numba import .*\b(core|cpython|misc)\b"
    r"|\b(_nrt|no_cpython_wrapper|no_cfunc_wrapper)\b|(?<!self)\._cache\b"
)


def test_only_numba_compat_uses_the_private_api():
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if PRIVATE_API.search(path.read_text("utf-8"))]
    assert paths == [PACKAGE_DIRECTORY / "kernels" / "numba_compat.py"]


def test_cache_stamp_depends_on_the_physics_sources(monkeypatch, tmp_path):
    original_stamp, read_bytes = jit._hash_sources.__wrapped__(tmp_path), Path.read_bytes
    edited_path = PACKAGE_DIRECTORY / "physics" / "white_noise.py"
    monkeypatch.setattr(Path, "read_bytes", lambda path: b"" if path == edited_path else read_bytes(path))
    assert jit._hash_sources.__wrapped__(tmp_path) != original_stamp


def test_a_compilation_is_announced_and_a_cache_hit_is_not(tmp_path, caplog):
    path = tmp_path / "kernel.py"
    path.write_text("def add_one(value):\n    return value + 1\n")
    caplog.set_level(logging.INFO, "hwnoise")
    for _ in range(2):
        assert jit.compile_kernel(runpy.run_path(path, run_name="__main__")["add_one"])(1) == 2
        assert caplog.text.count("Compiling the kernel add_one") == 1


def test_a_kernel_does_not_export_its_specialised_routines():
    """Another compiled function would bind to such a symbol, and call it with the wrong arguments."""

    def draw_first_group(out):
        fill_words(out, 32, np.uint64(0), 0, 0, 0)

    kernel = jit.compile_nonallocating_kernel(draw_first_group)
    kernel._cache.disable()
    words = np.zeros(32, np.uint32)
    kernel(words)
    assert words[0] == 0x5F6FB709
    (assembly,) = kernel.inspect_asm().values()
    assert "fill_words" in assembly
    assert not re.search(r"^_?_ZN7hwnoise\w*fill_words\w*:", assembly, re.MULTILINE)
