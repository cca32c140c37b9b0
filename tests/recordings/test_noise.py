"""Consistency and noise, against generated noise with known parameters and the reference recordings."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.signal import lfilter

import hwnoise as hw


@given(repeat_count=st.integers(2, 6), is_periodic=st.booleans(), snr=st.floats(0.5, 1000))
def test_the_snr_has_no_bias_from_few_repeats(repeat_count, is_periodic, snr):
    rng = np.random.default_rng(repeat_count)
    inputs = np.sqrt(2) * np.sin(2 * np.pi * np.arange(1000) / 1000)
    states = inputs[:, None] + rng.normal(0, snr**-0.5, (repeat_count, 1000, 20))
    recording = hw.Recording(inputs, states)
    if is_periodic:
        recording = hw.Recording(np.tile(inputs, repeat_count), states.reshape(-1, 20), period=1000)
    consistency = hw.measure_consistency(recording, washout=0)
    assert consistency.snr.mean() == pytest.approx(snr, rel=0.08)
    assert consistency.pooled == pytest.approx(snr / (1 + snr), abs=0.02)


def test_constant_and_noise_free_nodes(rng):
    inputs = rng.normal(size=200)
    states = np.tile(np.c_[inputs, np.full(200, 0.1), inputs], (3, 1, 1))
    states[..., 2] += rng.normal(size=(3, 200))
    consistency, noise = (f(hw.Recording(inputs, states)) for f in (hw.measure_consistency, hw.measure_noise))
    np.testing.assert_array_equal(consistency.consistency[:2], [1, np.nan])
    np.testing.assert_array_equal(consistency.snr[:2], [np.inf, np.nan])
    assert "'node 1'" in str(consistency)
    assert not (noise.d_a + noise.d_s + noise.d_m)[:2].any()
    assert noise.variance[2] == pytest.approx(1, rel=0.2)
    assert "node 2" in str(noise)


@pytest.mark.parametrize("repeat_count", [2, 10])
def test_each_node_gets_its_variance_law(rng, repeat_count):
    laws = np.array([[1e-4, 0, 0], [1e-5, 4e-4, 0], [1e-5, 0, 1e-3], [1e-4, 5e-4, 1e-3]])
    inputs = rng.uniform(0, 1, 100_000 // repeat_count)
    deviations = np.sqrt(inputs[:, None] ** np.arange(3) @ laws.T)
    states = 3 + inputs[:, None] + deviations * rng.normal(size=(repeat_count, *deviations.shape))
    noise = hw.measure_noise(hw.Recording(inputs, states), dark=3)
    assert not noise.is_upper_bound
    # Four standard errors of a variance that rests on a third of the degrees of freedom.
    powers, tolerance = (
        np.linspace(0.1, 0.9, 5) ** np.c_[:3],
        4 * np.sqrt(6 / len(inputs) / (repeat_count - 1)),
    )
    np.testing.assert_allclose(np.c_[noise.d_a, noise.d_s, noise.d_m] @ powers, laws @ powers, rtol=tolerance)
    intervals = [interval for node in range(4) for interval in noise.compute_intervals(node).values()]
    assert sum(i.low <= value <= i.high for i, value in zip(intervals, laws.flat, strict=True)) >= 10


@pytest.mark.parametrize("is_periodic", [False, True])
def test_covariance_and_correlation_time(rng, is_periodic):
    inputs, covariance = np.sin(np.pi * np.arange(20_000) / 25), np.array([[1, 0.6], [0.6, 2]])
    shape, decay = (1 if is_periodic else 3, 20_000), np.exp(-1 / 4)
    slow = lfilter(
        [np.sqrt(1 - decay**2)], [1, -decay], rng.multivariate_normal([0, 0], covariance, shape), 1
    )
    states = inputs[:, None] + np.concatenate([slow, rng.normal(size=(*shape, 1))], axis=2)
    noise = hw.measure_noise(hw.Recording(inputs, states))
    np.testing.assert_allclose(noise.covariance[:2, :2], covariance, rtol=0.08)
    np.testing.assert_allclose(noise.correlation_time, [4, 4, 0], atol=0.35)


def test_without_repeats_the_noise_is_a_declared_upper_bound(network_recording):
    noise = hw.measure_noise(network_recording)
    assert noise.is_upper_bound
    assert "upper bounds" in noise.notes[-1]
    assert (noise.variance > 0.85e-6).all()  # the true 1e-6, less its sampling error
    assert (noise.variance < 0.01 * network_recording.states[0].var(axis=0)).all()
    with pytest.raises(hw.InputError, match="2 or more repeats"):
        hw.measure_consistency(network_recording)


@pytest.mark.parametrize(
    ("name", "washout", "expected"),
    [
        ("skyrmion_sine.npz", 20, (8, 0.00184, 0.9903, 0.91, 0.83)),
        ("spinice_pw_sine.npz", 30, (10, 0.001269, 0.9922, 0.02, 0.24)),
        ("nanowire_837_sine.txt", 300, (24, 5.408e-05, 0.9909, -0.04, 0.45)),
    ],
)
def test_reference_noise_is_reproduced(load_reference, name, washout, expected):
    recording = load_reference(name)
    consistency, noise = (f(recording, washout=washout) for f in (hw.measure_consistency, hw.measure_noise))
    assert (consistency.repeat_count, noise.variance.mean()) == pytest.approx(expected[:2], rel=5e-4)
    assert consistency.pooled == pytest.approx(expected[2], abs=2e-4)
    actual = np.median(noise.autocorrelation[1]), noise.first_component_fraction
    assert actual == pytest.approx(expected[3:], abs=0.015)


@pytest.mark.parametrize(("period", "is_upper_bound"), [(25, False), (25.003, True)])
def test_cycles_whose_inputs_differ_give_an_upper_bound(rng, period, is_upper_bound):
    inputs = np.sin(2 * np.pi * np.arange(1500) / period)
    recording = hw.Recording(inputs, inputs + rng.normal(0, 1e-3, 1500), period=25)
    noise = hw.measure_noise(recording)
    assert noise.is_upper_bound == (noise.variance[0] > 2e-6) == is_upper_bound
    assert ("lower bound" in str(hw.measure_consistency(recording))) == is_upper_bound


@pytest.mark.parametrize("distribution", ["uniform", "signed", "discrete"])
def test_noise_in_the_means_does_not_flatten_the_variance_law(rng, distribution):
    """The mean of 2 repeats scatters by several bins. Uncorrected, the law is wrong by 14% or more."""
    inputs = rng.uniform(-1 if distribution == "signed" else 0, 1, 20_000)
    inputs = np.ceil(4 * inputs) / 5 if distribution == "discrete" else inputs
    law, levels = np.array([3e-3, 0.015, 0.03]), np.linspace(0.2, 0.8, 4) ** np.c_[:3]
    deviations = np.sqrt(np.abs(inputs[:, None]) ** np.arange(3) @ law)[:, None]
    noise = hw.measure_noise(
        hw.Recording(inputs, inputs[:, None] + deviations * rng.normal(size=(2, 20_000, 8)))
    )
    # One node's law has a standard error below 2.5%, so 4% is over four of those of the mean of 8 nodes.
    np.testing.assert_allclose(
        np.c_[noise.d_a, noise.d_s, noise.d_m].mean(axis=0) @ levels, law @ levels, rtol=0.04
    )
