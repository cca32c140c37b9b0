"""The reservoir's hot loops, cross-compiled for each instruction set, are vectorised and do not spill."""

import json
import subprocess
import sys
from collections import defaultdict

import pytest

# Multiply-adds per iteration of the grouped register tiles, and integer multiplies per iteration of Philox.
CASES = {
    "avx2": (("znver3", "haswell"), {8, 12}, 24),
    "avx512": (("znver4", "skylake-avx512"), {8, 16, 24}, 48),
    "neon": (("apple-m1", "neoverse-n1"), {8, 16, 24}, 48),
}
PRODUCTS = "multiply_panels", "multiply_uniform", "store_state_and_outputs"
PASSES = "apply_curve", "fill_normal", "add_law_noise"


@pytest.mark.parametrize("target", CASES)
def test_hot_loops_are_vectorised_without_spills(target, repository):
    cpus, tile_sizes, philox_multiplies = CASES[target]
    script = repository / "scripts" / "inspect_esn_assembly.py"
    output = subprocess.check_output([sys.executable, script, target, "--json", "--cpu", *cpus])
    loops = defaultdict(list)
    for loop in json.loads(output):
        if loop["multiply_adds"] or loop["integer_multiplies"]:
            loops[loop["cpu"], loop["routine"]].append(loop)
    for cpu in cpus:
        assert {loop["multiply_adds"] for loop in loops[cpu, "multiply_panels"]} >= tile_sizes | {7, 13}
        assert max(loop["integer_multiplies"] for loop in loops[cpu, "fill_normal"]) == philox_multiplies
        for routine in PRODUCTS + PASSES:
            assert loops[cpu, routine], (cpu, routine)
            for loop in loops[cpu, routine]:
                # A pass may spill a temporary, but a spilled sum is on a product's critical path.
                max_stack_stores = loop["instructions"] // 16 if routine in PASSES else 0
                assert loop["stack_stores"] <= max_stack_stores, loop
                assert loop["scalar_operations"] == loop["calls"] == 0, loop
                if routine in PASSES:  # a product may multiply to compute an address
                    assert loop["scalar_integer_multiplies"] == 0, loop
