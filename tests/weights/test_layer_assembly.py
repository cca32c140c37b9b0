"""The layer kernels' hot loops, cross-compiled for each instruction set, are vectorised and do not spill."""

import json
import subprocess
import sys
from collections import defaultdict

import pytest

# The processor, and the number of vector registers in a row of a tile.
TARGETS = {"avx2": ("haswell", 2), "avx512": ("skylake-avx512", 4), "neon": ("neoverse-n1", 4)}
TILE_ROWS = {"direct": 5, "winograd": 5, "crossbar": 5, "optics": 5, "map_direct": 6, "map_winograd": 6}
PASSES = "epilogue", "apply_breakpoints", "map_activation"


@pytest.mark.parametrize("target", TARGETS)
def test_hot_loops_are_vectorised_without_spills(target, repository):
    cpu, vector_count = TARGETS[target]
    script = repository / "scripts" / "inspect_layer_assembly.py"
    loops = defaultdict(list)
    for loop in json.loads(subprocess.check_output([sys.executable, script, target, "--json", "--cpu", cpu])):
        loops[loop["routine"]].append(loop)
    for routine, row_count in TILE_ROWS.items():
        # LLVM may unroll a tile's loop. A transform's loop has over three instructions per multiply-add.
        products = [loop for loop in loops[routine] if loop["instructions"] < 3 * loop["multiply_adds"]]
        assert any(loop["multiply_adds"] % (row_count * vector_count) == 0 for loop in products), routine
        for loop in products:
            assert loop["stack_stores"] == loop["scalar_operations"] == loop["calls"] == 0, loop
    for routine in PASSES:
        passes = [loop for loop in loops[routine] if loop["multiply_adds"]]
        assert passes, routine
        assert not any(loop["stack_stores"] for loop in passes), routine
    if target != "neon":  # which has no 16-bit path
        pairs = [loop for loop in loops["crossbar"] if loop["pair_products"]]
        assert [(loop["pair_products"], loop["stack_stores"]) for loop in pairs] == [(5 * vector_count, 0)]
