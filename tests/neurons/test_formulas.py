"""The formulas in `hwnoise.physics` give the same values for every operand type."""

import numba
import numpy as np
import pytest

from hwnoise.kernels.vector import GROUP_SIZE, compile_elementwise
from hwnoise.physics import cells, converters, memristor, pcm, white_noise

VALUES = np.linspace(-0.9, 0.9, GROUP_SIZE, dtype=np.float32)
FORMULAS = {
    "white noise": lambda x: white_noise.add_white_noise(x, x * 2, 0.1, 0.2, 0.3),
    "memristor": lambda x: memristor.compute_state_factor(memristor.compute_steady_state(x), 0.4),
    "converter": lambda x: converters.quantise_value(x, *converters.make_converter(3, (-0.5, 0.7))),
    "cell variance": lambda x: cells.compute_cell_variance(x, 0.1, 0.2),
    "pcm programming": lambda x: pcm.add_programming_noise(x, abs(x), 0.04),
    "pcm drift": lambda x: pcm.apply_drift(abs(x), abs(x), x, 8.0),
    "pcm read noise": lambda x: pcm.add_read_noise(abs(x), pcm.compute_relative_read_sigma(abs(x), 4.0), x),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_floats_arrays_and_llvm_vectors_agree(name):
    formula, actual = FORMULAS[name], VALUES.copy()
    apply_pass = compile_elementwise(formula)
    numba.njit(lambda values: apply_pass(len(values), values))(actual)
    expected = [formula(value) for value in VALUES.tolist()]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    np.testing.assert_allclose(formula(VALUES), expected, atol=1e-6)
