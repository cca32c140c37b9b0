import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import stats

from hwnoise.emulator.synapses.weight_noise import compute_quartiles


def draw_noise(synapses, weights, cell, **settings):
    return synapses(cell, **settings).program(weights, 1).values().astype(np.float64) - weights


def test_quartiles_match_the_wolfram_language():
    rows = np.array([[43.0, 7, 15, 36, 39, 40, 41, 42, 6, 47, 49]])
    assert [quartile.item() for quartile in compute_quartiles(rows)] == [20.25, 42.75]
    assert rows[0, 0] == 43


@given(arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=st.floats(-9, 9)))
def test_quartiles_follow_the_hazen_definition(rows):
    expected = np.quantile(rows, (0.25, 0.75), axis=1, method="hazen", keepdims=True)
    np.testing.assert_allclose(compute_quartiles(rows), expected, atol=1e-12)


def test_uniform_noise_fills_the_quartile_range(synapses, weights):
    first, third = np.percentile(weights, [25, 75])
    noise = draw_noise(synapses, weights, "uniform").ravel()
    assert stats.kstest(noise, stats.uniform(first, third - first).cdf).pvalue > 1e-3


def test_gaussian_noise_has_the_mean_and_sd_of_the_weights(synapses, weights):
    noise = draw_noise(synapses, weights, "gaussian").ravel()
    assert stats.kstest(noise, stats.norm(weights.mean(), weights.std()).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(noise, weights.ravel())[0, 1]) < 0.012


@pytest.mark.parametrize(
    ("cell", "distribution"),
    [("uniform", stats.uniform(-np.sqrt(3), np.sqrt(12))), ("gaussian", stats.norm())],
)
def test_equal_variance_noises_differ_in_shape_alone(synapses, weights, cell, distribution):
    noise = draw_noise(synapses, weights, cell, equal_variance=True).ravel()
    assert stats.kstest(noise / weights.std(), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize("cell", ["uniform", "gaussian"])
def test_copies_average_the_spread_but_not_the_mean(synapses, weights, cell):
    single, averaged = (draw_noise(synapses, weights, cell, cells_per_weight=count) for count in (1, 9))
    assert averaged.std() == pytest.approx(single.std() / 3, rel=0.015)
    assert averaged.mean() == pytest.approx(single.mean(), abs=0.015 * single.std())


def test_channel_scaling_uses_per_row_statistics(synapses, weights):
    noise = draw_noise(synapses, weights, "gaussian", scaling="channel")
    np.testing.assert_allclose(noise.std(axis=1), weights.std(axis=1), rtol=0.15)


@pytest.mark.parametrize("cell", ["uniform", "gaussian"])
def test_a_layer_of_one_weight_has_no_spread(synapses, cell):
    assert synapses(cell).program(np.array([[0.5]]), 1).values().tolist() == [[1.0]]
