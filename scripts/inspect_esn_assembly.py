"""Cross-compile the reservoir's hot routines, and count the spills and scalar arithmetic in their loops.

Usage: python scripts/inspect_esn_assembly.py {avx2,avx512,neon} [--cpu NAME ...] [--json] [--out DIRECTORY]

Any host can inspect any instruction set, because nothing is run. `--out` saves the assembly, for llvm-mca.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
import numpy as np

from hwnoise.kernels import numba_compat


class Target(NamedTuple):
    feature: str
    triple: str
    cpus: tuple[str, ...]


TARGETS = {
    "avx2": Target(
        "+avx", "x86_64-unknown-linux-gnu", ("znver3", "haswell", "skylake", "alderlake", "znver2")
    ),
    "avx512": Target("+avx512f", "x86_64-unknown-linux-gnu", ("znver4", "skylake-avx512", "znver5")),
    "neon": Target("+neon", "aarch64-unknown-linux-gnu", ("apple-m1", "neoverse-n1")),
}
# A basic block that branches to its own label.
LOOP = re.compile(
    r"^(\.LBB\d+_\d+):.*\n((?:(?!\t(?:j|b\.|cb))(?:\t| ).*\n)*)\t(?:j\w+|b\.\w+|cbn?z)\t.*\1\n", re.M
)
PATTERNS = {
    "multiply_adds": r"vfn?m(add|sub)\d+ps|fml[as]\tv",
    "integer_multiplies": r"vpmul|umull2?\tv",
    "pair_products": r"vpmaddwd|vpdpwssd",
    "scalar_operations": r"v(f\w+|add|mul|div|sqrt)ss|f(m?add|mul|div|sqrt)\ts",
    "scalar_integer_multiplies": r"imulq|\t(mul|umull)\tx",
    "calls": r"\t(callq|blr?)\t",
    "stack_stores": r"mm\d+, -?\d*\(%r[sb]p\)|st[rp]\t[qds]\d.*\[(sp|x29)",
}


def lower_routines() -> dict[str, str]:
    """Return the LLVM IR of each hot routine with its callees."""
    from hwnoise.device.neuron_model import NeuronModel
    from hwnoise.emulator.neurons import coupling, data, physics, product, respond, team, transfer
    from hwnoise.kernels.jit import compile_routine
    from hwnoise.kernels.random import fill_normal

    @compile_routine
    def add_law_noise(values: Any, polar: Any, count: int, d_a: float, d_s: float, d_m: float) -> None:
        respond.add_law_noise(count, values, polar, d_a, d_s, d_m)

    array, matrix, model = np.zeros(1, np.float32), np.zeros((1, 1), np.float32), NeuronModel()
    packed, grid, tile = coupling.NO_COUPLING, physics.make_grid(model, 0, 1, 1), data.Tile(0, 0, 0, 0, 0)
    examples = {
        team.multiply_panels: (*[array] * 4, tile, grid, packed, team.build_team(packed, 1)),
        product.multiply_sparse: (*[array] * 4, 0, 0, packed),
        product.multiply_uniform: (*[array] * 4, 0, 0),
        product.store_state_and_outputs: (array, matrix, array, matrix, 0, 0),
        transfer.apply_curve: (array, 0, physics.make_curve(model)),
        fill_normal: (array, 0, np.uint64(0), 0, 0, 0),
        add_law_noise: (array, array, 0, 0.0, 0.0, 0.0),
    }
    sources = {}
    for routine, arguments in examples.items():
        signature = tuple(map(numba.typeof, arguments))
        routine.compile(signature)
        sources[routine.__name__] = routine.inspect_llvm(signature)
    return sources


def compile_assembly(source: str, triple: str, cpu: str) -> str:
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, opt=3)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = triple, str(machine.target_data)
    pass_builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    pass_builder.getModulePassManager().run(module, pass_builder)
    return str(machine.emit_assembly(module))


def count_loop_instructions(assembly: str) -> Iterator[dict[str, int]]:
    for _, body in LOOP.findall(assembly):
        counts = {name: len(re.findall(pattern, body)) for name, pattern in PATTERNS.items()}
        yield {"instructions": len(re.findall(r"^\t[a-z]", body, re.M)), **counts}


def main(lower_sources: Callable[[], dict[str, str]] = lower_routines, usage: str | None = __doc__) -> None:
    parser = argparse.ArgumentParser(description=usage)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--cpu", nargs="+")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    target = TARGETS[options.target]
    # The kernels select their vector width and register tiles when they are first imported.
    numba_compat.get_cpu_features = lambda: [target.feature]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    loops = []
    for name, source in lower_sources().items():
        for cpu in options.cpu or target.cpus:
            assembly = compile_assembly(source, target.triple, cpu)
            if options.out:
                (options.out / f"{name}.{cpu}.s").write_text(assembly, "utf-8")
            loops += [{"routine": name, "cpu": cpu, **counts} for counts in count_loop_instructions(assembly)]
    if options.json:
        print(json.dumps(loops))
        return
    for row in (loops[0].keys(), ["---"] * len(loops[0]), *(loop.values() for loop in loops)):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
