"""Twins of recordings, against reservoirs that are simulated here without the emulator."""

import runpy

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.signal import lfilter

import hwnoise as hw
from hwnoise.experiments.recordings.cross_validation import BlockedRidge

NODE_COUNT, NOISE_DEVIATION, COMMON_CORRELATION = 8, 0.03, 0.8
STATE_GAIN, STATE_OFFSET = 2e-3, 5e-3


def draw_inputs(step_count, seed):
    return np.random.default_rng(seed).uniform(70, 150, step_count)


def simulate_states(inputs, seed, noise_scale=1.0):
    """A leaky tanh network in amperes, read with white noise and with slow noise common to all nodes."""
    design, random = np.random.default_rng(0), np.random.default_rng(seed)
    coupling = design.normal(0, 0.6 / NODE_COUNT**0.5, (NODE_COUNT, NODE_COUNT))
    gains, biases = design.uniform(-1, 1, (2, NODE_COUNT))
    state, states = np.zeros(NODE_COUNT), []
    for value in (inputs - 110) / 40:
        state = 0.3 * state + 0.7 * np.tanh(coupling @ state + gains * value + 0.4 * biases)
        states.append(state)
    coefficients = [(1 - COMMON_CORRELATION**2) ** 0.5], [1, -COMMON_CORRELATION]
    common = lfilter(*coefficients, random.normal(size=len(inputs)))
    noise = NOISE_DEVIATION * (random.normal(size=(len(inputs), NODE_COUNT)) + common[:, None])
    return STATE_OFFSET + STATE_GAIN * (np.array(states) + noise_scale * noise)


def acquire_states(path, inputs, repeat_count=1, key=1, **settings):
    with hw.open_device(path, seed=1, **settings) as twin:
        return twin.state_source.start_sequence(key, repeat_count).acquire_states(inputs).values


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    inputs = draw_inputs(1500, 1)
    recording = hw.Recording(inputs, [simulate_states(inputs, seed) for seed in range(3)], node_units="A")
    return hw.calibrate_recording(recording, washout=50, out=tmp_path_factory.mktemp("fit") / "fit.h5")


@pytest.fixture(scope="module")
def twin_path(fit):
    return fit.save(fit.path.with_name("twin.toml"))


def test_noise_free_twin_follows_the_device_on_new_inputs(fit, twin_path):
    inputs = draw_inputs(500, 2)
    expected = simulate_states(inputs, 0, noise_scale=0)[50:]
    predicted = acquire_states(twin_path, inputs, noise_scale=0, model_error_scale=0)[0, 50:]
    assert fit.verdict == "fits"
    assert np.mean((predicted - expected) ** 2 / expected.var(axis=0)) < 0.005


def test_twin_has_the_covariance_and_correlation_of_the_noise(twin_path):
    states = acquire_states(twin_path, draw_inputs(2000, 3), 8) / STATE_GAIN
    noise = (states - states.mean(axis=0)) * (8 / 7) ** 0.5
    expected = NOISE_DEVIATION**2 * (np.eye(NODE_COUNT) + 1)
    np.testing.assert_allclose(np.cov(noise.reshape(-1, NODE_COUNT).T), expected, rtol=0.2)
    common = noise.mean(axis=2)
    correlation = np.mean(common[:, 1:] * common[:, :-1]) / np.mean(common**2)
    assert correlation == pytest.approx(COMMON_CORRELATION / (1 + 1 / NODE_COUNT), abs=0.05)


@pytest.mark.parametrize(
    ("settings", "noise_scale"), [({}, 1.0), ({"noise_scale": 0.5}, 0.5), ({"averaging": 4}, 0.5)]
)
def test_twin_predicts_the_scores_at_another_noise_level(twin_path, settings, noise_scale):
    inputs = draw_inputs(4000, 4)
    real = hw.Recording(inputs, simulate_states(inputs, 9, noise_scale))
    simulated = hw.Recording(inputs, acquire_states(twin_path, inputs, **settings))
    for task, metric in (("memory10", "capacity"), ("narma2", "nmse")):
        expected, predicted = (getattr(hw.score_states(r, task), metric).value for r in (real, simulated))
        assert predicted == pytest.approx(expected, rel=0.15)


def test_single_run_counts_the_residual_as_noise_and_says_so(tmp_path):
    inputs = draw_inputs(1000, 5)
    states = np.column_stack([simulate_states(inputs, 1), np.full(len(inputs), 7.0)])
    fit = hw.calibrate_recording(hw.Recording(inputs, states))
    simulated = acquire_states(fit.save(tmp_path / "twin.toml"), inputs, 4)
    variance = simulated[..., :-1].var(axis=0, ddof=1).mean() / STATE_GAIN**2
    assert fit.verdict == "fits"
    assert "upper bounds" in str(fit)
    assert variance == pytest.approx(2 * NOISE_DEVIATION**2, rel=0.3)
    assert (simulated[..., -1] == 7).all()


@pytest.mark.parametrize(
    ("fault", "cause"), [("wrong input", "does not predict"), ("switch", "drifted or switched")]
)
def test_unpredictable_states_give_no_fit(fault, cause):
    inputs = draw_inputs(400, 6)
    states = simulate_states(draw_inputs(400, 7) if fault == "wrong input" else inputs, 1)
    if fault == "switch":
        states[340:] *= 1.1
    fit = hw.calibrate_recording(hw.Recording(inputs, states))
    assert fit.verdict == fit.build_twin().source["verdict"] == "no-fit"
    assert cause in fit.notes[0]


def test_twin_takes_several_inputs(tmp_path):
    inputs = np.random.default_rng(1).uniform(-1, 1, (600, 2))
    expected = np.column_stack([inputs[:, 0] * np.roll(inputs[:, 1], 1), np.roll(inputs[:, 0], 3)])
    states = expected + np.random.default_rng(2).normal(0, 0.02, expected.shape)
    path = hw.calibrate_recording(hw.Recording(inputs[:400], states[:400])).save(tmp_path / "twin.toml")
    predicted = acquire_states(path, inputs, noise_scale=0)[0]
    assert (np.mean((predicted - expected)[400:] ** 2, axis=0) < 0.1 * expected.var(axis=0)).all()


def test_twin_rejects_inputs_far_outside_the_recording(twin_path, tmp_path):
    with pytest.raises(hw.InputError, match=r"= 0\.5 is outside the device's input range, 70"):
        acquire_states(twin_path, np.full(5, 0.5))
    assert np.isfinite(acquire_states(twin_path, np.full(5, 0.5), extrapolate=True)).all()
    slow = 110 + 40 * np.sin(np.arange(200) / 7) * np.cos(np.arange(200) / 23)
    path = hw.calibrate_recording(hw.Recording(slow, simulate_states(slow, 1))).save(tmp_path / "slow.toml")
    with pytest.raises(hw.InputError, match="per step"):
        acquire_states(path, draw_inputs(100, 1))


@given(st.integers(1, 299))
def test_splitting_a_sequence_changes_no_state(twin_path, split_index):
    inputs = draw_inputs(300, 8)
    with hw.open_device(twin_path) as twin:
        unsplit, split = (twin.state_source.start_sequence(5, 2) for _ in range(2))
    parts = [split.acquire_states(part).values for part in np.split(inputs, [split_index])]
    np.testing.assert_allclose(
        np.concatenate(parts, axis=1), unsplit.acquire_states(inputs).values, atol=1e-10
    )


@given(st.integers(0, 2**32), st.floats(1e-4, 10))
def test_blocked_ridge_equals_a_direct_solve_without_the_block(seed, penalty):
    random = np.random.default_rng(seed)
    features, targets = random.normal(3, 1, (40, 6)), random.normal(-2, 1, (40, 2))
    design = np.vstack([np.c_[features[10:], np.ones(30)], (30 * penalty) ** 0.5 * np.eye(6, 7)])
    weights = np.linalg.lstsq(design, np.vstack([targets[10:], np.zeros((6, 2))]))[0]
    expected = targets[:10] - np.c_[features[:10], np.ones(10)] @ weights
    np.testing.assert_allclose(next(BlockedRidge(features, targets, 4).iterate_residuals(penalty)), expected)


@pytest.mark.parametrize(
    ("inputs", "states", "message"),
    [
        (np.arange(50.0), np.eye(50), "needs 60 steps after washout=5, not 45"),
        (np.ones(100), np.eye(100), "is constant"),
        (np.arange(100.0), np.ones((100, 3)), "All nodes are constant"),
        (np.arange(100.0), np.ones((100, 5000)), "limited to 4,096 nodes"),
    ],
)
def test_unusable_recording_is_rejected(inputs, states, message):
    with pytest.raises(hw.InputError, match=message):
        hw.calibrate_recording(hw.Recording(inputs, states))


def test_run_file_holds_the_twin_and_is_reported(fit, twin_path, cli, tmp_path):
    loaded, inputs = hw.load_run(fit.path), draw_inputs(20, 1)
    assert str(loaded) == str(fit)
    path = loaded.save(tmp_path / "again.toml")
    np.testing.assert_array_equal(acquire_states(path, inputs), acquire_states(twin_path, inputs))
    assert cli("report", fit.path, "--out", tmp_path / "report.html").returncode == 0
    assert "held-out steps" in (tmp_path / "report.html").read_text("utf-8")


def test_readout_trained_on_the_twin_works_on_the_real_nanowire(reference_data, repository, tmp_path):
    score_case = runpy.run_path(repository / "scripts/validate_recording_twins.py")["score_case"]
    fit, rows = score_case(reference_data / "recordings/nanowire_011_random.txt", tmp_path)
    assert fit.verdict == "fits"
    for measured, _, predicted, transfer_ratio in rows.values():
        assert predicted == pytest.approx(measured, rel=0.2)
        assert transfer_ratio < 1.1


def test_twin_runs_tasks_budgets_and_tolerances(twin_path):
    options = {"seeds": 2, "train": 600, "test": 400}
    with hw.open_device(twin_path, seed=1) as twin:
        scores = hw.noise_budget(twin, "narma2", **options).scores
        limit = (scores["as it is"].value * scores["noise-free"].value) ** 0.5
        tolerance = hw.noise_tolerance(twin, "narma2", limit=limit, **options)
    assert scores["noise-free"].value < scores["without white_noise_scale"].value < scores["as it is"].value
    assert "noise_scale" in str(tolerance)
    assert 0.01 < tolerance.level < 1


def test_command_fits_a_table(cli, tmp_path):
    inputs = draw_inputs(200, 1)
    header = ",".join(["field", *(f"node {index}" for index in range(NODE_COUNT))])
    np.savetxt(
        tmp_path / "run.csv",
        np.c_[inputs, simulate_states(inputs, 1)],
        delimiter=",",
        header=header,
        comments="",
    )
    process = cli(
        "calibrate-recording", tmp_path / "run.csv", "--input", "field", "--twin", tmp_path / "twin.toml"
    )
    assert "held-out steps: fits" in process.stdout
    assert acquire_states(tmp_path / "twin.toml", inputs).shape == (1, 200, NODE_COUNT)
