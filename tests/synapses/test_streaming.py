"""The fast programming for one read time equals the generic one, draw for draw."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.core.errors import InputError
from hwnoise.device.mapping.tile_states import StateValues

CELLS = [
    ("generic", {"d_write_a": 1e-3, "d_write_m": 1e-2, "d_read_m": 1e-2, "off_level": 0.1}),
    ("pcm", {"drift_compensation": True, "read_noise": "per_read"}),
    ("pcm", {"clip_sigma": 2.0, "weight_bits": 5}),
    ("rram", {"drift_compensation": True}),
]


@given(
    st.sampled_from(CELLS),
    st.sampled_from([(1, 1), (7, 9), (150, 301), (3, 40_000)]),
    st.sampled_from(["differential", "offset"]),
    st.sampled_from(["tile", "channel"]),
    st.sampled_from([{}, {"tile_inputs": 64, "tile_outputs": 5}]),
    st.sampled_from([0.0, 3600.0]),
)
def test_streamed_layer_equals_the_programmed_one(cell, shape, mapping, scaling, tiles, time):
    synapses = hw.open_device(cell[0], mapping=mapping, scaling=scaling, **cell[1], **tiles).synapses
    weights = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    weights[5:10] = 0  # a scale group of zeros
    streamed, expected = synapses.program_for_time(weights, 5, time), synapses.program(weights, 5)
    assert isinstance(streamed, StateValues)
    for name in ("values", "read_variance", "full_scale", "compute_offset"):
        actual, reference = getattr(streamed, name)(time), getattr(expected, name)(time)
        assert (actual is None) == (reference is None)
        if actual is not None:
            np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=2e-5)


def test_streamed_layer_without_errors_is_exact():
    weights = np.random.default_rng(0).normal(size=(40, 900)).astype(np.float32)
    synapses = hw.open_device("generic", off_level=0.2).synapses
    np.testing.assert_array_equal(synapses.program_for_time(weights, 1, 0.0).values(), weights)


def test_streamed_layer_refuses_nan():
    with pytest.raises(InputError, match="holds NaN at index 0, 1"):
        hw.open_device("pcm").synapses.program_for_time(np.array([[1, np.nan]], np.float32), 1, 0.0)
