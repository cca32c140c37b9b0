"""Twins of multipliers, against products that are generated here without the emulator."""

import json
import runpy

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import hwnoise as hw

SHAPE, CROSSTALK, STATIC_DEVIATION = (8, 24), 0.06, 0.02
DESIGN = np.random.default_rng(0)
WEIGHTS, STATIC_ERROR = DESIGN.uniform(0, 1, SHAPE), DESIGN.normal(0, STATIC_DEVIATION, SHAPE)
GAINS = DESIGN.uniform(90, 110, (SHAPE[0], 1))
NOISE_COVARIANCE = 4 * (np.eye(SHAPE[0]) + 1)


def draw_inputs(sample_count, seed):
    return np.random.default_rng(seed).uniform(0, 1, (sample_count, SHAPE[1]))


def compute_products(inputs, weights=WEIGHTS, seed=None, curvature=0.3):
    """Compressive modulators, light that leaks from the next output, a dark level and common noise."""
    matrix = GAINS * (weights + CROSSTALK * np.vstack([weights[1:], np.zeros(SHAPE[1])]) + STATIC_ERROR)
    outputs = (inputs - curvature * inputs**2) @ matrix.T + 50
    if seed is None:
        return outputs
    return outputs + np.random.default_rng(seed).multivariate_normal([0] * 8, NOISE_COVARIANCE, len(inputs))


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    inputs = draw_inputs(3000, 1)
    path = tmp_path_factory.mktemp("fit") / "fit.h5"
    return hw.calibrate_multiplier(inputs, compute_products(inputs, seed=2), 255 * WEIGHTS, out=path)


def test_fit_separates_each_cause_from_the_noise(fit):
    assert fit.verdict == "fits"
    assert fit.crosstalk == {"output +1": pytest.approx(CROSSTALK, abs=0.015)}
    assert np.corrcoef(fit.model.static_error.ravel(), STATIC_ERROR.ravel())[0, 1] > 0.95
    np.testing.assert_allclose(fit.noise_covariance, NOISE_COVARIANCE, rtol=0.15)
    inputs = draw_inputs(3000, 3)
    # The best line through u - 0.3 u^2 on [0, 1] is 0.7 u + 0.05.
    nonlinearity = compute_products(inputs) - compute_products(0.7 * inputs + 0.05, curvature=0)
    assert fit.errors["nonlinearity"] == pytest.approx(compute_rms(nonlinearity), rel=0.1)
    assert compute_rms(fit.predict_outputs(inputs) - compute_products(inputs)) < 0.5


def test_simulation_has_the_covariance_and_follows_its_seed(fit):
    inputs = draw_inputs(5000, 4)
    simulated = fit.simulate_outputs(inputs, seed=1)
    np.testing.assert_allclose(np.cov((simulated - compute_products(inputs)).T), NOISE_COVARIANCE, rtol=0.2)
    np.testing.assert_array_equal(simulated, fit.simulate_outputs(inputs, seed=1))
    assert (simulated != fit.simulate_outputs(inputs, seed=2)).all()


def test_twin_predicts_the_products_of_other_weights(fit, tmp_path):
    weights, inputs = np.random.default_rng(5).uniform(0, 1, SHAPE), draw_inputs(500, 6)
    weights[0, 0] = inputs[:, 0] = 1
    expected = (compute_products(inputs, weights) - 50) / (0.7 * GAINS.T)
    with hw.open_device(hw.load_run(fit.path).save(tmp_path / "twin.toml"), noise_scale=0) as twin:
        outputs = hw.program_matrix(twin, weights).multiply_inputs(inputs)
    assert compute_rms(outputs - expected) < 0.1 * compute_rms(inputs @ weights.T - expected)


def test_repeats_give_the_noise_law_of_a_saturating_detector():
    random = np.random.default_rng(7)
    inputs, weights = random.uniform(-1, 1, (1500, 6)), random.normal(0, 0.6, (4, 6))
    means = np.tanh(inputs @ weights.T)
    outputs = means + random.normal(size=(4, *means.shape)) * np.sqrt(1e-4 + 1e-3 * means**2)
    fit = hw.calibrate_multiplier(inputs, outputs)
    assert fit.verdict == "fits"
    assert fit.d_a.value == pytest.approx(1e-4, rel=0.2)
    assert fit.d_m.value == pytest.approx(1e-3, rel=0.2)
    assert fit.errors["model error"] < 0.5 * fit.errors["noise"]


def test_input_gains_are_separated_from_the_additive_error():
    inputs, input_gains = draw_inputs(1000, 8), np.random.default_rng(1).uniform(0.7, 1.3, SHAPE[1])
    model = hw.calibrate_multiplier(
        inputs, compute_products(inputs * input_gains, seed=1, curvature=0), WEIGHTS
    ).model
    np.testing.assert_allclose(1 + model.input_gain_errors, input_gains / np.median(input_gains), atol=0.05)
    assert compute_rms(model.static_error) < 1.2 * STATIC_DEVIATION


def test_outliers_are_excluded_and_named():
    inputs = draw_inputs(600, 8)
    outputs = compute_products(inputs, seed=9)
    outputs[[17, 400]] /= 10
    fit = hw.calibrate_multiplier(inputs, outputs, WEIGHTS)
    assert "index 17, 400" in fit.notes[0]
    assert fit.errors["noise"] == pytest.approx(8**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("fault", "cause"), [("shuffled", "unexplained"), ("drift", "drifted"), ("echo", "repeat")]
)
def test_residuals_that_are_not_noise_give_no_fit(fault, cause):
    inputs = draw_inputs(400, 10)
    outputs = np.array([compute_products(inputs, seed=seed) for seed in range(2)])
    if fault == "shuffled":
        outputs = outputs[0, ::-1]
    elif fault == "drift":
        outputs = outputs[0] * np.linspace(1, 1.03, 400)[:, None]
    else:
        outputs += 0.3 * np.roll(compute_products(inputs), 1, axis=0)
    fit = hw.calibrate_multiplier(inputs, outputs)
    assert fit.verdict == "no-fit"
    assert cause in fit.notes[0]


@settings(max_examples=10)
@given(st.integers(1, 5), st.integers(1, 5), st.integers(-9, 9), st.integers(0, 1000))
def test_exact_products_have_no_error_at_any_scale(output_count, input_count, exponent, seed):
    random, scale = np.random.default_rng(seed), 10.0**exponent
    inputs, weights = random.normal(size=(60, input_count)), random.normal(size=(output_count, input_count))
    fit = hw.calibrate_multiplier(inputs, scale * inputs @ weights.T, weights)
    assert fit.verdict == "fits"
    np.testing.assert_allclose(fit.matrix, scale * weights, atol=1e-6 * scale)
    assert max(fit.errors.values()) < 1e-6 * scale


@pytest.mark.parametrize(
    ("sample_count", "output_rows", "weights", "message"),
    [
        (100, 99, None, r"shapes \(100, 24\) and \(99, 8\)"),
        (100, 100, WEIGHTS.T, r"weights must have shape \(8, 24\)"),
        (40, 40, None, "24 inputs need at least 48 samples, not 40"),
        (100, 100, STATIC_ERROR, "correlates with inputs @ weights.T at only"),
    ],
)
def test_inconsistent_arguments_are_rejected(sample_count, output_rows, weights, message):
    inputs = draw_inputs(sample_count, 1)
    with pytest.raises(hw.InputError, match=message):
        hw.calibrate_multiplier(inputs, compute_products(inputs, seed=1)[:output_rows], weights)


def test_twin_predicts_the_real_optical_network(reference_data, repository):
    compare_stage = runpy.run_path(repository / "scripts/validate_multiplier_twin.py")["compare_stage"]
    fit, (measured_accuracy, accuracy), (measured_error, error) = compare_stage(
        reference_data / "recordings", "multiplier"
    )
    assert fit.verdict == "fits"
    assert measured_accuracy == pytest.approx(75.84, abs=0.01)
    assert accuracy == pytest.approx(measured_accuracy, abs=2)
    assert error == pytest.approx(measured_error, rel=0.2)


@pytest.mark.parametrize("weights", ["matrix", "weights.csv", "weights.npy"])
def test_command_reads_the_weights_and_saves_a_twin(cli, tmp_path, monkeypatch, weights):
    monkeypatch.chdir(tmp_path)
    inputs = draw_inputs(300, 1)
    np.savez("run.npz", x=inputs, y=compute_products(inputs, seed=1), matrix=WEIGHTS)
    np.savetxt("weights.csv", WEIGHTS, delimiter=",")
    np.save("weights.npy", WEIGHTS)
    options = ["--weights", weights, "--twin", "twin.toml", "--json"]
    process = cli("calibrate-multiplier", "run.npz", "--input", "x", "--output", "y", *options)
    assert json.loads(process.stdout)["crosstalk"] == {"output +1": pytest.approx(CROSSTALK, abs=0.015)}
    with hw.open_device("twin.toml") as twin:
        assert twin.crossbar.max_shape == SHAPE


@pytest.mark.parametrize("dead_deviation", [0, 2])
def test_a_dead_output_is_named_and_leaves_the_others_unchanged(dead_deviation, tmp_path):
    inputs = draw_inputs(1000, 1)
    outputs = compute_products(inputs, seed=2, curvature=0)
    outputs[:, 2] = 50 + dead_deviation * np.random.default_rng(3).normal(size=1000)
    fit = hw.calibrate_multiplier(inputs, outputs, WEIGHTS)
    assert "do not respond to the inputs: 'node 2'" in " ".join(fit.notes)
    assert list(fit.crosstalk.values()) == pytest.approx([CROSSTALK], abs=0.02)
    twin = hw.open_device(fit.save(tmp_path / "twin.toml"), noise_scale=0)
    for weights in (WEIGHTS, WEIGHTS[::-1] - 0.3):
        actual = hw.program_matrix(twin, weights).multiply_inputs(inputs)
        assert compute_rms(actual[:, 2]) < 1e-9
        assert compute_rms(np.delete(actual - inputs @ weights.T, 2, axis=1)) < 0.1 * compute_rms(actual)


def test_one_input_needs_no_input_axis():
    inputs = np.linspace(-1, 1, 100)
    simulated = hw.calibrate_multiplier(inputs, 2 * inputs).simulate_outputs(inputs, seed=1)
    np.testing.assert_allclose(simulated[:, 0], 2 * inputs, atol=1e-6)


def test_the_twin_has_the_recorded_static_error_and_noise_at_the_recorded_weights(fit, tmp_path):
    inputs = draw_inputs(2000, 6)
    inputs[:, 0] = 1
    matrix = hw.program_matrix(hw.open_device(fit.save(tmp_path / "twin.toml"), seed=1), WEIGHTS)
    first, second = (matrix.multiply_inputs(inputs) * 0.7 * GAINS.T for _ in range(2))
    assert compute_rms(first - second) == pytest.approx(np.sqrt(2 * NOISE_COVARIANCE[0, 0]), rel=0.1)
    assert np.corrcoef((matrix.read_weights() - WEIGHTS).ravel(), STATIC_ERROR.ravel())[0, 1] > 0.6
