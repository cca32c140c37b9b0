"""Theory against tabulated values, and Monte Carlo against theory."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.experiments.esn.reservoirs import (
    build_paper_reservoir,
    build_positive_matrix,
    estimate_spectral_radius,
)
from hwnoise.experiments.esn.theory.first_order import compute_first_order_moments

SINE = np.sin(2 * np.pi * np.arange(300) / 100)
EXACT_TERMS = ["d_a", "d_m", "d_a_common", "d_m_common", "d_drive", "d_floor", "d_gain", "d_offset"]


def predict_steady_variances(w_res, gamma):
    """Return the steady additive variance and the peak multiplicative variance, in units of 1e-4."""
    devices = (hw.open_device("linear", **{term: 1e-2}) for term in ("d_a", "d_m"))
    return [
        1e4 * hw.predict_noise(device, build_paper_reservoir(w_res, gamma), SINE).variance[200:].max()
        for device in devices
    ]


@pytest.mark.parametrize(
    ("w_res", "gamma", "expected"),
    [
        (hw.uniform_matrix(100), 0.5, (1.333, 1.320)),
        (hw.uniform_matrix(100), 0.9, (5.263, 3.612)),
        (hw.band_matrix(100, 2), 0.8, (2.725, 2.421)),
        (hw.band_matrix(100, 20), 0.9, (3.631, 1.574)),
        (hw.band_matrix(100, 20, "wrapped"), 0.9, (5.263, 3.613)),
    ],
)
def test_known_steady_variances(w_res, gamma, expected):
    assert predict_steady_variances(w_res, gamma) == pytest.approx(expected, abs=1e-3)


def test_a_positive_matrix_behaves_like_the_uniform_one():
    assert predict_steady_variances(build_positive_matrix(100), 0.9) == pytest.approx(
        [5.263, 3.612], rel=0.02
    )


def make_reservoir(n, seed, gamma=0.6, leak=1.0):
    random = np.random.default_rng(seed)
    w_in, w_out = random.uniform(-1, 1, (2, n)), random.normal(0.5, 1, (n, 2))
    w_res = hw.random_matrix(n, seed=seed)
    return hw.Reservoir(w_in=w_in, w_res=w_res, w_out=w_out, gamma=gamma, leak=leak, bias=0.1)


def make_inputs(steps):
    return np.random.default_rng(0).uniform(-1, 1, (steps, 2))


@given(
    n=st.integers(1, 12),
    seed=st.integers(0, 1000),
    gamma=st.floats(-0.8, 0.8),
    leak=st.sampled_from([1.0, 0.4]),
    terms=st.dictionaries(st.sampled_from(EXACT_TERMS), st.floats(1e-3, 0.05)),
)
def test_monte_carlo_agrees_with_exact_theory(n, seed, gamma, leak, terms):
    device = hw.open_device("linear", seed=seed, alpha=0.9, bias=0.2, dark=0.1, **{"d_m": 1e-3} | terms)
    reservoir, repeats = make_reservoir(n, seed, gamma, leak), 60_000
    theory = hw.predict_noise(device, reservoir, make_inputs(8))
    run = hw.esn_noise(device, reservoir, make_inputs(8), repeats=repeats)
    assert theory.exact
    assert np.all(abs(run.mean - theory.mean) < 5 * np.sqrt(theory.variance / repeats) + 1e-5)
    # Products of noises have heavier tails than a Gaussian: the variance's error allows a kurtosis of 4.
    np.testing.assert_allclose(run.variance, theory.variance, rtol=5 * np.sqrt(3 / repeats))


def test_both_theories_agree_where_both_are_valid():
    device = hw.open_device(
        "linear", seed=1, d_a=1e-2, d_a_common=1e-3, d_drive=1e-2, d_floor=1e-3, d_gain=0.01
    )
    reservoir = make_reservoir(9, 1, leak=0.5)
    exact = hw.predict_noise(device, reservoir, make_inputs(150))
    mean, variance, _ = compute_first_order_moments(device.neurons, reservoir, make_inputs(150), 1)
    np.testing.assert_allclose(mean, exact.mean, atol=1e-5)
    np.testing.assert_allclose(variance, exact.variance, rtol=1e-4)


NO_LAW_NOISE = {"d_a": 0, "d_m": 0}
MULTIPLEXED = {"layout": "multiplexed", "guard_slots": 12}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("linear", {"d_s": 1e-3}),
        ("tanh", {"d_a": 1e-4, "d_m_common": 1e-4, "d_drive": 1e-4}),
        ("tanh", {"d_drift": 1e-4, "drift_time": 5}),
        ("tanh", {"d_telegraph": 1e-4, "bandwidth": 0.1}),
        ("tanh", {"d_flicker": 1e-4}),
        ("tanh", {"d_bias_drift": 1e-4, "bias_drift_time": 5}),
        ("tanh", MULTIPLEXED | {"d_bias_drift": 1e-4, "bias_drift_time": 6}),
        ("tanh", {"d_m": 1e-4, "correlation_shares": [1, 0, 2, 1]}),
        ("tanh", {"d_a": 1e-4, "adc_bits": 7}),
        ("optical", {"d_m": 1e-4, "noise_table_output": [0, 1], "noise_table_variance": [0, 1e-4]}),
        ("memristive", NO_LAW_NOISE | {"d_drive": 1e-4}),
        ("memristive", NO_LAW_NOISE | MULTIPLEXED | {"d_drive": 1e-4, "memory_time": 2}),
        ("optical", MULTIPLEXED | {"bandwidth": 0.15, "impulse_response": [0.7, 0.3], "d_floor": 1e-4}),
        ("tanh", MULTIPLEXED | {"d_drift": 1e-4, "drift_time": 6}),
    ],
)
def test_monte_carlo_agrees_with_first_order_theory(name, settings):
    device, reservoir, repeats = (
        hw.open_device(name, seed=1, **settings),
        make_reservoir(7, 2, leak=0.8),
        30_000,
    )
    theory = hw.predict_noise(device, reservoir, make_inputs(25), repeats=repeats)
    run = hw.esn_noise(device, reservoir, make_inputs(25), repeats=repeats)
    assert theory.method == "first-order"
    np.testing.assert_allclose(run.mean, theory.mean, atol=3e-3)
    np.testing.assert_allclose(run.variance, theory.variance, rtol=5 * np.sqrt(2 / repeats))


def test_a_dac_counts_as_white_noise_once_feedback_dithers_it():
    device = hw.open_device("linear", seed=1, d_a=1e-4, dac_bits=8, alpha=4)
    reservoir = hw.Reservoir(w_in=[0.05, -0.03], w_res=[[0, 0.6], [0, 0]], w_out=[0, 1], gamma=1, beta=1)
    inputs = make_inputs(25)[:, 0]
    theory, run = (
        hw.predict_noise(device, reservoir, inputs),
        hw.esn_noise(device, reservoir, inputs, repeats=30_000),
    )
    undithered_first_neuron = (4 * 0.6 * 4) ** 2 * (2 / 255) ** 2 / 12
    expected = theory.variance[1:] - undithered_first_neuron
    np.testing.assert_allclose(run.variance[1:], expected, rtol=5 * np.sqrt(2 / 30_000))


@pytest.mark.parametrize(("n", "density"), [(1, 1), (7, 1), (150, 1), (150, 0.01), (700, 0.01), (700, 1)])
def test_spectral_radius(n, density):
    matrix = hw.random_matrix(n, density=density, spectral_radius=0.8, seed=3)
    dense = hw.Reservoir(w_in=np.ones(n), w_res=matrix).to_dense_coupling()
    assert abs(np.linalg.eigvals(dense)).max() == pytest.approx(0.8, rel=2e-3)
    assert estimate_spectral_radius(matrix) == estimate_spectral_radius(matrix)


@given(st.integers(1, 60), st.integers(1, 40))
def test_a_wrapped_band_has_unit_row_and_column_sums(n, zeta):
    matrix = hw.band_matrix(n, zeta, "wrapped").toarray()
    np.testing.assert_allclose([matrix.sum(axis=0), matrix.sum(axis=1)], 1)


@pytest.mark.parametrize("settings", [{}, {"d_drift": 1e-3}])
def test_theory_reports_divergence(settings):
    with pytest.raises(hw.DivergenceError):
        hw.predict_noise(
            hw.open_device("linear", **settings), build_paper_reservoir(hw.uniform_matrix(5), 2), SINE
        )
