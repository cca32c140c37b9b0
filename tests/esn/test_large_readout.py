"""The readout of many nodes, which reduces the Gram matrix to a band, and the shared cross-validation."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import hwnoise as hw
from hwnoise.device.keys import generator
from hwnoise.experiments.esn import reservoirs
from hwnoise.experiments.esn.tasks import readout
from hwnoise.experiments.esn.tasks.readout import Split, compute_squared_correlations, fit_readout
from hwnoise.experiments.esn.tasks.ridge import BandedGram
from hwnoise.experiments.recordings.cross_validation import BlockedRidge


@settings(max_examples=25)
@given(st.integers(1, 70) | st.sampled_from([128, 129, 161, 545]), st.floats(1e-3, 10))
def test_the_banded_solution_equals_a_direct_solve(size, penalty):
    random = np.random.default_rng(size)
    features, columns = random.normal(size=(size // 2 + 1, size)), random.normal(size=(size, 2))
    banded = BandedGram(features.T @ features)
    solution = banded.solve_band(penalty, banded.transform_columns(columns, to_band=True))
    expected = np.linalg.solve(features.T @ features + penalty * np.eye(size), columns)
    np.testing.assert_allclose(
        banded.transform_columns(solution, to_band=False), expected, atol=1e-8 / penalty
    )


@pytest.mark.parametrize(("task", "d_a"), [("narma10", 0), ("narma10", 1e-6), ("lorenz", 1e-6)])
def test_both_factorisations_give_the_same_task_result(task, d_a, monkeypatch):
    def run_task():
        options = {"neurons": 430, "seeds": 1, "train": 1500, "input_scale": 0.05, "noise_free": False}
        return hw.esn_task(hw.open_device("tanh", seed=1, d_a=d_a), task, **options)

    banded = run_task()
    monkeypatch.setenv("HWNOISE_THREADS", "1")
    np.testing.assert_array_equal(run_task().weights, banded.weights)
    monkeypatch.setattr(readout, "_MIN_BANDED_NODES", np.inf)
    expected = run_task()
    assert banded.nmse.value == pytest.approx(expected.nmse.value, rel=1e-3)
    np.testing.assert_allclose(banded.memory_curve, expected.memory_curve, atol=2e-3)


@pytest.mark.parametrize("ridge", [None, 1e-300])
@pytest.mark.parametrize("rank", [0, 3])
def test_rank_deficient_states_are_fitted(ridge, rank):
    random = np.random.default_rng(0)
    latent = random.normal(size=(120, 3))
    states, targets = latent[:, :rank] @ random.normal(size=(rank, 410)), latent[:, :1]
    fit = fit_readout(states, targets, Split(0, 60, 30, 30), ridge)
    np.testing.assert_allclose(
        fit.predict(states[90:]), targets[90:] if rank else targets[:60].mean(), atol=1e-6
    )


@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 1000))
def test_sources_equal_those_of_choice(n, fan_in, seed):
    """Stored runs rebuild their reservoirs from seeds."""
    vectorised, serial, fan_in = generator(seed), generator(seed), min(n, fan_in)
    expected = [np.sort(serial.choice(n, fan_in, replace=False)) for _ in range(n)]
    np.testing.assert_array_equal(np.sort(reservoirs._draw_sources(vectorised, n, fan_in)), expected)
    assert vectorised.standard_normal() == serial.standard_normal()


@given(st.integers(0, 1000), st.sampled_from([0, 1e-7, 1]), st.booleans())
def test_held_out_errors_equal_those_of_the_residuals(seed, noise, standardise):
    random, penalties = np.random.default_rng(seed), np.array([1e-9, 1e-3, 1])
    features = np.tile(random.normal(3, 2, (43, 5)), (2, 1, 1))
    targets = features[0] @ random.normal(size=(5, 2)) + noise * random.normal(size=(43, 2))
    ridge = BlockedRidge(features, targets, 4, standardise=standardise)
    expected = [[np.mean(fold**2, axis=0) for fold in ridge.iterate_residuals(value)] for value in penalties]
    np.testing.assert_allclose(ridge.compute_errors(penalties), expected, rtol=1e-3)


def test_squared_correlations_equal_numpy_and_are_zero_for_a_constant():
    first, second = np.random.default_rng(0).normal(2, 1, (2, 30, 2))
    first[:, 1] = 1
    expected = [np.corrcoef(first[:, 0], second[:, 0])[0, 1] ** 2, 0]
    np.testing.assert_allclose(compute_squared_correlations(first, second), expected)
