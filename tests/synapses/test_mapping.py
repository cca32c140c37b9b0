import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from hwnoise.core.errors import InputError

DAY = 86_400
matrices = arrays(
    st.sampled_from([np.float32, np.float64]),
    array_shapes(min_dims=2, max_dims=2, max_side=9),
    elements=st.floats(-8, 8, width=16),
)
layouts = st.fixed_dictionaries(
    {
        "mapping": st.sampled_from(["differential", "offset"]),
        "scaling": st.sampled_from(["tile", "channel"]),
        "tile_inputs": st.none() | st.integers(1, 10),
        "tile_outputs": st.none() | st.integers(1, 10),
    }
)


def compute_rms(array):
    return np.sqrt(np.mean(np.square(array, dtype=np.float64)))


@given(matrices, layouts)
def test_error_free_cells_return_the_exact_weights(synapses, matrix, layout):
    stored = synapses("generic", **layout).program(matrix, 1)
    assert stored.values(DAY).dtype == matrix.dtype
    np.testing.assert_array_equal(stored.values(DAY), matrix)
    assert stored.read_variance() is None
    assert stored.note == ""


@given(matrices, layouts)
def test_full_scale_is_per_tile_or_channel(synapses, matrix, layout):
    tile_rows = 1 if layout["scaling"] == "channel" else layout["tile_outputs"] or 99
    tile_columns = layout["tile_inputs"] or 99
    expected = np.empty_like(matrix)
    for first_row in range(0, matrix.shape[0], tile_rows):
        for first_column in range(0, matrix.shape[1], tile_columns):
            tile = np.s_[first_row : first_row + tile_rows, first_column : first_column + tile_columns]
            expected[tile] = np.abs(matrix[tile]).max() * (2 if layout["mapping"] == "offset" else 1)
    full_scale = synapses("generic", **layout).program(matrix, 1).full_scale()
    np.testing.assert_array_equal(np.broadcast_to(full_scale, matrix.shape), expected)


@given(matrices, layouts, st.integers(2, 8))
def test_rounding_error_is_at_most_half_a_step(synapses, matrix, layout, bits):
    error = synapses("generic", weight_bits=bits, **layout).program(matrix, 1).values() - matrix
    assert np.abs(error).max() <= np.abs(matrix).max() / (2**bits - 2) * (1 + 1e-4)


def test_tile_count(synapses, weights):
    stored = synapses("generic", tile_inputs=128, tile_outputs=100).program(weights, 1)
    assert len(np.unique(stored.full_scale())) == 5 * 3


@pytest.mark.parametrize("copies", [1, 4])
@pytest.mark.parametrize(("mapping", "gain"), [("differential", np.sqrt(2)), ("offset", 2)])
def test_state_independent_error_of_each_mapping(synapses, weights, mapping, gain, copies):
    noise = {"off_level": 0.1, "d_write_a": 1e-4, "d_read_a": 4e-4}
    stored = synapses("generic", mapping=mapping, cells_per_weight=copies, **noise).program(weights, 1)
    expected = gain * 0.01 / 0.9 * np.abs(weights).max() / np.sqrt(copies)
    assert compute_rms(stored.values() - weights) == pytest.approx(expected, rel=0.01)
    np.testing.assert_allclose(stored.read_variance(), (2 * expected) ** 2, rtol=1e-5)


def test_proportional_error_preserves_zero_weights_only_in_a_pair(synapses):
    matrix = np.array([[0.0, 1.0, 0.0, -1.0]])
    pair = synapses("generic", d_write_m=0.01).program(matrix, 1).values()
    offset = synapses("generic", d_write_m=0.01, mapping="offset").program(matrix, 1).values()
    np.testing.assert_array_equal(pair == matrix, matrix == 0)
    assert offset[matrix == 0].all()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"weight_bits": 2}, [-1, 0, 1]),
        ({"weight_bits": 4}, np.arange(-7, 8) / 7),
        ({"cell_levels": 4}, np.arange(-3, 4) / 3),
        ({"cell_levels": 4, "mapping": "offset"}, [-1, -1 / 3, 1 / 3, 1]),
    ],
)
def test_level_counts_are_exact(synapses, settings, expected):
    values = synapses("generic", **settings).program(np.linspace(-1, 1, 10_000)[None], 1).values()
    np.testing.assert_allclose(np.unique(values.round(4)), expected, atol=2e-4)


def test_clipping_is_reported_and_narrows_the_full_scale(synapses, weights):
    stored = synapses("generic", clip_sigma=2).program(weights, 1)
    limit = 2 * compute_rms(weights)
    np.testing.assert_allclose(stored.values(), weights.clip(-limit, limit), rtol=1e-5)
    np.testing.assert_allclose(stored.full_scale(), limit, rtol=1e-5)
    assert f"{np.mean(np.abs(weights) > limit):.2%}" in stored.note


@pytest.mark.parametrize("mapping", ["differential", "offset"])
def test_compensation_cancels_common_drift_in_every_tile(synapses, weights, mapping):
    common_drift = {
        "error_levels": [0, 1],
        "error_times": [0, DAY],
        "error_mean": [[0, 0], [0, -0.4]],
        "read_variance": [1e-4, 1e-4],
    }
    settings = {"mapping": mapping, "tile_inputs": 100, "tile_outputs": 64, **common_drift}
    uncompensated = synapses("table", **settings).program(weights, 1)
    compensated = synapses("table", drift_compensation=True, **settings).program(weights, 1)
    assert compute_rms(uncompensated.values(DAY) - weights) > 0.39 * compute_rms(weights)
    np.testing.assert_allclose(compensated.values(DAY), weights, atol=1e-6)
    np.testing.assert_allclose(compensated.full_scale(DAY), uncompensated.full_scale(DAY) / 0.6, rtol=1e-5)
    np.testing.assert_allclose(
        compensated.read_variance(DAY), uncompensated.read_variance(DAY) / 0.36, rtol=1e-5
    )


def test_compensation_preserves_programming_noise(synapses, weights):
    uncompensated, compensated = (
        synapses("pcm", drift_compensation=flag).program(weights, 1) for flag in (False, True)
    )
    np.testing.assert_array_equal(uncompensated.values(), compensated.values())
    assert np.abs(compensated.values(DAY)).mean() == pytest.approx(
        np.abs(uncompensated.values()).mean(), rel=1e-5
    )
    assert np.abs(uncompensated.values(DAY)).mean() < 0.7 * np.abs(uncompensated.values()).mean()


@pytest.mark.parametrize("cell", ["gaussian", "pcm"])
def test_stored_weights_do_not_alias_caller_arrays(synapses, weights, cell):
    caller_weights = weights.copy()
    stored = synapses(cell).program(caller_weights, 1)
    caller_weights[:] = 0
    stored.values(DAY)[:] = 0
    np.testing.assert_array_equal(stored.values(DAY), synapses(cell).program(weights, 1).values(DAY))


@pytest.mark.parametrize(
    ("matrix", "message"),
    [([[1, np.nan]], "NaN at index 0, 1"), ([1, 2], "must be a matrix"), ([[]], "empty")],
)
def test_invalid_weights_raise(synapses, matrix, message):
    with pytest.raises(InputError, match=message):
        synapses("pcm").program(matrix, 1)
