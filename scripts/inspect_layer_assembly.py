"""Cross-compile the layer kernels, and count the spills and scalar arithmetic in their loops.

Usage: python scripts/inspect_layer_assembly.py {avx2,avx512,neon} [--cpu NAME ...] [--json] [--out DIRECTORY]

Any host can inspect any instruction set, because nothing is run. `--out` saves the assembly, for llvm-mca.
"""

import numba
import numpy as np
from inspect_esn_assembly import main


def lower_kernels() -> dict[str, str]:
    """Return the LLVM IR of each kernel with its callees."""
    from hwnoise.kernels.feature_maps import pointwise, product, winograd as map_winograd
    from hwnoise.kernels.jit import compile_routine
    from hwnoise.kernels.layers import breakpoints, crossbar, direct, epilogue, optics, winograd
    from hwnoise.physics.readout import Readout

    vector, matrix, panels, tiles = (np.zeros((1,) * rank, np.float32) for rank in range(1, 5))
    indices, table, heads = np.zeros(1, np.int64), np.zeros((1, 1), np.int64), np.zeros((1, 1), np.int32)
    activation, key, changes = (0.0,) * 3, np.uint64(0), np.zeros(1, breakpoints.BREAKPOINT)
    weights = tiles, 0.0, tiles, matrix, matrix, None
    examples = {
        "direct": (direct.convolve_direct, panels, indices, table, panels, vector, matrix, indices, panels),
        "winograd": (winograd.convolve_patches, panels, indices, table, tiles, vector, 0, 0, matrix, panels),
        "epilogue": (epilogue.apply_epilogue, panels, panels, vector, activation, table, matrix, tiles),
        "crossbar": (
            crossbar.read_crossbar,
            panels,
            heads[None],
            *weights,
            matrix,
            Readout(),
            key,
            0,
            matrix,
            panels,
            matrix,
        ),
        "optics": (
            optics.read_optics,
            optics.Optics(tiles, tiles, matrix, 0, 0.0, False),
            0,
            matrix,
            0.0,
            (key, 0, 0),
            matrix,
            matrix,
        ),
        "find_breakpoints": (
            breakpoints.find_breakpoints,
            matrix,
            matrix,
            vector,
            activation,
            table,
            panels,
            matrix,
            heads,
            changes,
        ),
        "apply_breakpoints": (
            breakpoints.apply_breakpoints,
            panels,
            indices,
            0,
            heads,
            changes,
            indices,
            table,
            matrix,
            vector,
            activation,
            table,
            0,
            tiles,
            vector,
        ),
        "map_direct": (product.convolve_windows, vector, indices, indices, panels, matrix),
        "map_winograd": (
            map_winograd.convolve_patches,
            matrix,
            table,
            table,
            indices,
            indices,
            tiles,
            vector,
            vector,
            matrix,
        ),
        "map_activation": (pointwise.activate_maps, matrix, matrix, matrix, activation, matrix),
    }
    sources = {}
    for name, (kernel, *arguments) in examples.items():
        # A routine is never cached, so code for another instruction set cannot replace the host's.
        routine, signature = compile_routine(kernel.py_func), tuple(map(numba.typeof, arguments))
        routine.compile(signature)
        sources[name] = routine.inspect_llvm(signature)
    return sources


if __name__ == "__main__":
    main(lower_kernels, __doc__)
