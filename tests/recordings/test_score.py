"""`score_states`, against scikit-learn, SciPy, exhaustive search and the reference recordings."""

import itertools

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.optimize import lsq_linear
from scipy.signal import lfilter
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hwnoise as hw
from hwnoise.experiments.esn.tasks import series
from hwnoise.experiments.recordings.bootstrap import compute_bootstrap_scores
from hwnoise.experiments.recordings.targets import build_targets

SPLIT = {"washout": 20, "train": 100, "test": 80}


@given(node_count=st.sampled_from([1, 7, 150]), repeat_count=st.integers(1, 2), log_ridge=st.integers(-6, 1))
def test_a_fixed_ridge_equals_scikit_learn(node_count, repeat_count, log_ridge):
    rng = np.random.default_rng(node_count)
    states = (rng.normal(size=(repeat_count, 200, node_count)) + 1e4) * np.geomspace(1e-9, 1, node_count)
    targets = rng.normal(size=(200, 2))
    score = hw.score_states(hw.Recording(targets[:, 0], states), targets, ridge=10.0**log_ridge, **SPLIT)
    peer = make_pipeline(StandardScaler(), Ridge(10.0**log_ridge * 100 * repeat_count))
    peer.fit(states[:, 20:120].reshape(-1, node_count), np.tile(targets[20:120], (repeat_count, 1)))
    expected = np.array([peer.predict(rows[120:]) for rows in states])
    np.testing.assert_allclose(score.predictions, expected.squeeze(), atol=1e-6)
    assert score.nmse.value == pytest.approx(np.mean((expected - targets[120:]) ** 2 / targets[120:].var(0)))
    np.testing.assert_allclose(score.predict_targets(states[:, 120:]), expected, atol=1e-6)


def test_far_more_nodes_than_steps(rng):
    states, targets = rng.normal(size=(200, 6000)), rng.normal(size=200)
    score = hw.score_states(hw.Recording(targets, states), targets, ridge=0.1, **SPLIT)
    peer = make_pipeline(StandardScaler(), Ridge(10.0)).fit(states[20:120], targets[20:120])
    np.testing.assert_allclose(score.predictions, peer.predict(states[120:]), atol=1e-9)


def test_validation_nears_the_best_ridge_without_reading_the_test_steps(rng):
    """Validation on 120 rows misses the best ridge's error by 0% to 6%, so the bound is on a mean."""
    split, errors = {"washout": 0, "train": 120, "baselines": False}, []
    for _ in range(6):
        states = rng.normal(size=(1200, 80))
        targets = states @ rng.normal(size=80) + rng.normal(0, 9, 1200)
        recording = hw.Recording(targets, states)
        score = hw.score_states(recording, targets, **split)
        fixed = [
            hw.score_states(recording, targets, ridge=r, **split).nmse.value for r in np.logspace(-6, 2, 9)
        ]
        errors.append(np.array([score.nmse.value, fixed[0]]) / min(fixed))
    validated, unregularised = np.mean(errors, axis=0)
    assert validated < 1.05 < 0.9 * unregularised
    states[120:], targets[120:] = states[120:] * 5, -targets[120:]
    np.testing.assert_array_equal(hw.score_states(recording, targets, **split).weights, score.weights)


def test_the_nonnegative_readout_equals_bounded_least_squares(rng):
    states = rng.normal(size=(200, 8)) @ rng.normal(size=(8, 8))
    targets = states @ rng.normal(size=8) + rng.normal(size=200)
    score = hw.score_states(hw.Recording(targets, states), targets, readout="nonnegative", ridge=0, **SPLIT)
    design, bounds = np.c_[states[20:120], np.ones(100)], ([0] * 8 + [-np.inf], np.inf)
    expected = lsq_linear(design, targets[20:120], bounds, method="bvls").x
    assert 0 < np.count_nonzero(score.weights) < 8
    np.testing.assert_allclose([*score.weights, score.intercept], expected, atol=1e-7)


@given(seed=st.integers(0, 1000))
def test_the_boolean_readout_nears_the_exhaustive_optimum(seed):
    rng = np.random.default_rng(seed)
    states = rng.normal(size=(200, 8)) @ rng.normal(size=(8, 8))
    targets = states @ rng.normal(size=8)
    score = hw.score_states(hw.Recording(targets, states), targets, readout="boolean", ridge=0, **SPLIT)
    assert len(set(score.weights) - {0}) == 1
    outputs = np.array([score.weights, *itertools.product((0, 1), repeat=8)]) @ states[20:120].T
    explained = np.corrcoef(targets[20:120], np.delete(outputs, 1, axis=0))[0, 1:] ** 2
    assert explained[0] > 0.9 * explained.max()


def test_baselines_match_their_theory(rng):
    inputs = rng.normal(size=5000)
    score = hw.score_states(hw.Recording(inputs, rng.normal(size=(5000, 3))), inputs + np.roll(inputs, 9))
    assert score.nmse.value > 0.99
    assert score.input_nmse.low < 0.5 < score.input_nmse.high
    assert score.filter_nmse.value < 1e-12


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_intervals_cover_the_true_nmse(rng, correlation):
    trials = lfilter([1], [1, -correlation], rng.normal(size=(200, 2, 1100)))[..., 100:, None]
    bounds = np.array([compute_bootstrap_scores(y[None] + e / 2, y)[0, 1:3] for y, e in trials])
    assert 0.89 < np.mean((bounds[:, 0] < 0.25) & (bounds[:, 1] > 0.25)) < 0.99


@pytest.mark.parametrize("readout", ["ridge", "nonnegative", "boolean"])
def test_a_constant_node_changes_nothing(network_recording, readout):
    states = np.c_[network_recording.states[0], np.full(1000, 0.1)]
    score = hw.score_states(hw.Recording(network_recording.inputs, states), "narma2", readout=readout)
    expected = hw.score_states(network_recording, "narma2", readout=readout)
    assert score.nmse.value == pytest.approx(expected.nmse.value, rel=1e-5)
    assert score.weights[-1] == 0
    assert "'node 10'" in score.notes[0]


def test_built_in_targets():
    inputs = np.sin(2 * np.pi * (np.arange(32) + 0.5) / 8)
    recording = hw.Recording(inputs, inputs, period=8)
    np.testing.assert_array_equal(build_targets(recording, "square"), np.sign(inputs))
    np.testing.assert_allclose(build_targets(recording, "harmonic1"), inputs, atol=1e-9)
    np.testing.assert_allclose(build_targets(recording, "sawtooth")[:8], (np.arange(8) - 3.5) / 4, atol=1e-5)
    np.testing.assert_array_equal(build_targets(recording, "parity2")[1:], np.sign(inputs[1:] * inputs[:-1]))
    np.testing.assert_array_equal(build_targets(recording, "forecast3"), [*inputs[3:], *[np.nan] * 3])
    np.testing.assert_array_equal(build_targets(recording, "memory2")[5], inputs[[4, 3]])


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ("narma2", {"train": 900, "test": 100}, "require 1,100 steps"),
        ("narma2", {"washout": 990}, "at least 10"),
        ("narma", {}, "Unknown task"),
        ("square", {}, "set period"),
        ("narma2", {"readout": "lasso"}, "Unknown readout"),
        ("narma2", {"ridge": -1}, "ridge must be at least 0"),
        (np.arange(999), {}, "each of the 1,000 steps"),
        (np.ones(1000), {}, "constant over the training steps"),
        (np.where(np.arange(1000) == 500, np.nan, np.arange(1000)), {}, "NaN or infinite at step 500"),
    ],
)
def test_invalid_requests_are_rejected(network_recording, targets, options, message):
    with pytest.raises(hw.InputError, match=message):
        hw.score_states(network_recording, targets, **options)


def test_a_diverging_narma_target_is_rejected():
    inputs = np.r_[0, np.ones(199)]
    with pytest.raises(hw.InputError, match="NARMA10 diverges at step"):
        hw.score_states(hw.Recording(inputs, inputs), "narma10")


REFERENCE_SCORES = {
    "nanowire_011_random.txt": {"memory10": 2.291, "narma2": 0.168, "narma10": 0.7032},
    "skyrmion_mackey_glass.npz": {
        "memory10": 9.481,
        "narma2": 0.01895,
        "forecast5": 0.06421,
        "forecast10": 0.1577,
    },
    "spinice_ms_mackey_glass.npz": {
        "memory10": 3.08,
        "narma2": 0.1943,
        "forecast5": 1.091,
        "forecast10": 0.2768,
    },
    "spinice_pw_mackey_glass.npz": {
        "memory10": 6.487,
        "narma2": 0.05414,
        "forecast5": 0.5288,
        "forecast10": 0.1394,
    },
}


@pytest.mark.parametrize("name", REFERENCE_SCORES)
def test_reference_scores_are_reproduced(load_reference, name):
    recording = load_reference(name)
    washout, ridge = (300, 1e-6) if name.startswith("nanowire") else (30, 1e-2)
    train = int(0.6 * (step_count := recording.step_count - washout - 10))
    for task, expected in REFERENCE_SCORES[name].items():
        options = {"washout": washout, "train": train, "test": step_count - train, "ridge": ridge}
        score = hw.score_states(recording, task, baselines=False, **options)
        assert getattr(score, score.metric).value == pytest.approx(expected, rel=5e-4)


def test_one_divergence_does_not_prevent_a_narma_score(rng):
    inputs = rng.uniform(0, 0.5, 3000)
    inputs[1500:1530], inputs[0] = 0.5, 0
    expected = np.zeros(3001)
    for t in range(9, 3000):
        feedback = expected[t] * (0.3 + 0.05 * expected[t - 9 : t + 1].sum())
        expected[t + 1] = min(1, feedback + 1.5 * inputs[t - 9] * inputs[t] + 0.1)
    score = hw.score_states(hw.Recording(inputs, expected[1:]), "narma10")
    assert score.nmse.value < 1e-9
    assert f"limited to 1 at {np.sum(expected == 1)} steps" in score.notes[0]


def test_a_generated_narma_series_is_finite_if_every_attempt_diverges(monkeypatch):
    monkeypatch.setattr(series, "_MAX_NARMA_ATTEMPTS", 1)
    task = series.generate_narma(1_000_000, 10, seed=0)
    assert np.isinf(series.compute_narma_targets(task.inputs, 10)[-1])
    assert 0 < np.mean(task.targets == 1) < 1e-3
