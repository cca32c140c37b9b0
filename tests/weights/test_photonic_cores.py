"""The presets mzi_mesh and microring, against a peer, closed forms, photon statistics and measurements."""

import interferometer
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import constants
from scipy.optimize import least_squares
from scipy.stats import skellam, unitary_group

import hwnoise as hw
from hwnoise.core.errors import InputError
from hwnoise.emulator.crossbars.clements import MeshAngles, compute_mesh_matrix, decompose_unitary
from hwnoise.emulator.crossbars.mzi_mesh import MeshSettings, program_mesh

CORES = ("mzi_mesh", "microring")
PHOTON_ENERGY = constants.h * constants.c / 1.55e-6


def program_core(preset, weights, seed=1, **device_settings):
    return hw.program_matrix(hw.open_device(preset, seed=seed, **device_settings), np.array(weights, float))


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compute_mesh_error(size, trial_count, **errors):
    unitaries = unitary_group.rvs(size, trial_count, random_state=size)
    meshes = [program_mesh(unitary, MeshSettings(**errors), key) for key, unitary in enumerate(unitaries)]
    return compute_relative_error(np.array(meshes), unitaries)


@pytest.mark.parametrize("size", [2, 3, 8, 13])
def test_a_mesh_has_the_angles_and_the_matrix_of_interferometer(size):
    unitary, random = unitary_group.rvs(size, random_state=size), np.random.default_rng(0)
    peer, angles = interferometer.square_decomposition(unitary), decompose_unitary(unitary)
    assert np.exp(1j * angles.output_phases) == pytest.approx(np.exp(1j * np.array(peer.output_phases)))
    theta_errors, phi_errors = random.normal(0, 0.1, (2, *angles.theta.shape))
    next_columns = np.arange(size - 1) % 2
    for splitter in peer.BS_list:
        index = next_columns[splitter.mode1 - 1], splitter.mode1 - 1
        next_columns[index[1]] += 2
        assert angles.theta[index] == pytest.approx(splitter.theta, abs=1e-10)
        assert np.exp(1j * angles.phi[index]) == pytest.approx(np.exp(1j * splitter.phi), abs=1e-10)
        splitter.theta += theta_errors[index]
        splitter.phi += phi_errors[index]
    perturbed = MeshAngles(angles.theta + theta_errors, angles.phi + phi_errors, angles.output_phases)
    assert compute_mesh_matrix(perturbed) == pytest.approx(peer.calculate_transformation(), abs=1e-10)


@pytest.mark.parametrize(("size", "expected"), [(8, 0.0323), (32, 0.0685)])
def test_phase_noise_gives_the_reference_error(size, expected):
    assert compute_mesh_error(size, 100, d_phase=0.01**2) == pytest.approx(expected, rel=0.1)


def test_splitter_errors_add_in_quadrature():
    assert compute_mesh_error(16, 50, d_splitter=0.01**2) == pytest.approx(0.01 * np.sqrt(2 * 15), rel=0.03)


def test_an_interferometer_is_two_couplers_around_a_push_pull_phase():
    def build_coupler(angle):
        return np.array([[np.cos(angle), 1j * np.sin(angle)], [1j * np.sin(angle), np.cos(angle)]])

    theta, phi, first, second = 0.7, 2.0, 0.11, -0.23
    arms, shifter = np.diag(np.exp([-1j * theta, 1j * theta])), np.diag([np.exp(1j * phi), 1])
    expected = 0.9 * build_coupler(second + np.pi / 4) @ arms @ build_coupler(first - np.pi / 4) @ shifter
    angles = MeshAngles(np.full((2, 1), theta), np.full((2, 1), phi), np.zeros(2))
    splitters = np.array([first, second]).repeat(2).reshape(2, 2, 1)
    assert compute_mesh_matrix(angles, splitters, 0.9) == pytest.approx(expected)


def test_heat_reaches_only_the_adjacent_interferometers_of_a_column():
    unitary = unitary_group.rvs(6, random_state=0)
    angles = decompose_unitary(unitary)

    def build_leak_matrix(size, distance):
        return np.eye(size) + 0.01 * (np.abs(np.subtract.outer(range(size), range(size))) == distance)

    leak = build_leak_matrix(5, 2)
    heated = MeshAngles(
        angles.theta @ leak, angles.phi @ leak, angles.output_phases @ build_leak_matrix(6, 1)
    )
    actual = program_mesh(unitary, MeshSettings(thermal_crosstalk=0.01), 0)
    assert actual == pytest.approx(compute_mesh_matrix(heated))
    assert compute_relative_error(actual, unitary) > 0.01


def test_the_mean_loss_is_calibrated_out_and_its_imbalance_remains():
    weights = np.random.default_rng(0).normal(size=(32, 32))
    stored = program_core("mzi_mesh", weights, insertion_loss=0.2).read_weights()
    assert np.sum(stored * weights) / np.sum(weights**2) == pytest.approx(1, abs=0.02)
    assert 0.01 < compute_relative_error(stored, weights) < 0.15


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(CORES), st.integers(1, 20), st.integers(1, 20), st.integers(1, 24), st.floats(0, 1))
def test_a_core_without_errors_multiplies_exactly(preset, output_count, input_count, tile_size, density):
    random = np.random.default_rng(output_count * input_count)
    weights = random.integers(-3, 4, (output_count, input_count)) * 1.0
    weights *= random.random(weights.shape) < density
    inputs = random.normal(size=(5, input_count))
    matrix = program_core(preset, weights, tile_inputs=tile_size, tile_outputs=25 - tile_size)
    assert matrix.multiply_inputs(inputs) == pytest.approx(inputs @ weights.T, abs=1e-6)


def test_a_bank_has_the_product_of_its_lorentzians():
    weights = np.random.default_rng(1).uniform(-1, 1, (3, 5))
    weights /= np.abs(weights).max()
    drop, max_through = 10**-0.05, 16 / 17
    full_scale = min(drop, max_through - drop * (1 - max_through))
    dropped = (1 + weights * full_scale) / (1 + drop)
    detunings = 0.5 * np.sqrt((1 / dropped - 1).clip(0))
    detunings = detunings @ (np.eye(5) + 0.02 * (np.eye(5, k=1) + np.eye(5, k=-1)))
    channels = 6.0 * np.arange(5)
    through = np.prod(1 - 1 / (1 + 4 * ((channels + detunings)[..., None] - channels) ** 2), axis=1)
    matrix = program_core("microring", weights, channel_spacing=6, thermal_crosstalk=0.02, drop_loss=0.5)
    assert matrix.read_weights() == pytest.approx((drop * (1 - through) - through) / full_scale)


def test_a_tuning_error_follows_the_slope_of_the_resonance():
    weights = np.zeros((64, 64))
    weights[0, 0] = 1
    # A weight of 0 is at half maximum, where it changes by 2 per linewidth. The full scale is 15 / 17.
    errors = program_core("microring", weights, d_tuning=1e-4).read_weights() - weights
    assert errors.std() == pytest.approx(0.02 * 17 / 15, rel=0.04)


def test_compensation_cancels_crosstalk_or_says_that_it_cannot():
    weights = np.random.default_rng(2).uniform(-1, 1, (16, 16))
    crosstalk = {"channel_spacing": 8, "thermal_crosstalk": 0.02}
    uncompensated, compensated = (
        program_core("microring", weights, crosstalk_compensation=x, **crosstalk) for x in (False, True)
    )
    assert compute_relative_error(uncompensated.read_weights(), weights) > 0.03
    assert compute_relative_error(compensated.read_weights(), weights) < 1e-4
    assert not compensated.note
    assert (
        "tuning_range"
        in program_core("microring", weights, channel_spacing=2.1, crosstalk_compensation=True).note
    )


@pytest.mark.parametrize("photon_count", [0.5, 100])
def test_a_bank_has_the_moments_of_the_difference_of_two_poisson_counts(photon_count):
    weights, inputs, full_scale = np.array([1, -0.5, 0.2]), np.array([1, 0.3, 0.6]), 15 / 17
    noise = {"photons_per_multiplication": photon_count, "thermal_noise": False, "quantum_efficiency": 0.7}
    outputs = program_core("microring", [weights], **noise).multiply_inputs(np.tile(inputs, (100_000, 1)))
    drop, through = (0.7 * photon_count * inputs @ (1 + sign * full_scale * weights) / 2 for sign in (1, -1))
    counts, expected = outputs * full_scale * 0.7 * photon_count, skellam(drop, through)
    assert counts.var() == pytest.approx(expected.var(), rel=0.015)
    assert counts.mean() == pytest.approx(expected.mean(), abs=0.012 * expected.std())


def test_a_mesh_has_the_noise_of_homodyne_photon_counts():
    random, photon_count, oscillator_count = np.random.default_rng(3), 20, 50
    weights, inputs = random.uniform(-1, 1, (3, 4)), np.array([1, -0.5, 0.8, 0.1])
    noise = {"photons_per_multiplication": photon_count, "thermal_noise": False, "quantum_efficiency": 1}
    matrix = program_core(
        "mzi_mesh", weights, local_oscillator_power=oscillator_count * PHOTON_ENERGY * 2e9, **noise
    )
    gain = np.sqrt(3 * photon_count) / np.linalg.norm(weights, 2)
    fields, oscillator = gain * weights @ inputs, np.sqrt(oscillator_count)
    plus, minus = (random.poisson((oscillator + sign * fields) ** 2 / 2, (100_000, 3)) for sign in (1, -1))
    expected, outputs = (
        (plus - minus) / (2 * oscillator * gain),
        matrix.multiply_inputs(np.tile(inputs, (100_000, 1))),
    )
    assert outputs.var(axis=0) == pytest.approx(expected.var(axis=0), rel=0.02)
    assert outputs.mean(axis=0) == pytest.approx(expected.mean(axis=0), abs=0.003)


def test_thermal_and_intensity_noise_are_those_of_the_optical_preset():
    link = {"load": 2e4, "temperature": 250.0, "rin": -130.0, "bandwidth": 1e8}
    responsivity = 0.8 * constants.e / PHOTON_ENERGY
    neuron = hw.open_device("optical", power=1e5 * PHOTON_ENERGY * 2e8, responsivity=responsivity, **link)
    model = neuron.neurons.model
    matrix = program_core("microring", [[1]], photons_per_multiplication=1e5, tuning_range=1000, **link)
    variance = matrix.multiply_inputs(np.ones((100_000, 1))).var()
    assert min(model.d_a, model.d_s, model.d_m) > 0.1 * variance
    assert variance == pytest.approx(model.d_a + model.d_s + model.d_m, rel=0.015)


@pytest.mark.parametrize("name", ["apd", "thorlabs"])
def test_the_detector_law_describes_the_netcast_measurements(reference_data, name):
    rows = np.loadtxt(reference_data / "recordings" / f"netcast_{name}.csv", delimiter=",", skiprows=1)
    # Above this error, which is that of a guess, the normalisation of the recorded products breaks down.
    photon_counts, deviations = (rows[rows[:, 3] < 0.3][:, [0, 3]] / [PHOTON_ENERGY, 1]).T
    design = photon_counts[:, None] ** -np.arange(3.0)
    initial = np.log(np.median(deviations) ** 2 / np.median(design, axis=0))
    fit = least_squares(
        lambda logs: np.log(design[::2] @ np.exp(logs) / deviations[::2] ** 2),
        initial,
        loss="soft_l1",
        f_scale=0.3,
    )
    d_m, d_s, d_a = np.exp(fit.x)
    efficiency = min(1.0, 1 / d_s)
    load = constants.k * 295 / (d_a * 1e9 * (efficiency * constants.e) ** 2)
    detector = {"rin": 10 * np.log10(d_m / 1e9), "quantum_efficiency": efficiency, "load": load}
    predicted = [
        program_core("microring", [[1]], photons_per_multiplication=count, tuning_range=1000, **detector)
        .multiply_inputs(np.ones((2000, 1)))
        .std()
        for count in photon_counts[1::2]
    ]
    error = np.median(np.abs(predicted / deviations[1::2] - 1))
    assert error < 0.25


@pytest.mark.parametrize("preset", CORES)
def test_accuracy_against_photons_is_one_sweep(preset):
    grid = {"photons_per_multiplication": [1e-3, 1e7]}
    sweep = hw.sweep("analog_inference", preset, grid, settings={"limit": 20, "trials": 1}, seed=1, workers=1)
    starved, bright = np.ravel(sweep["accuracy"])
    assert starved < 0.5
    assert bright > 0.9


def test_a_core_works_in_weight_sweeps_budgets_and_run_files(model_builder, run_onnx_runtime, tmp_path):
    builder = model_builder((20,))
    builder.append_dense(10, 20)
    model, images = builder.build_model(), builder.draw_images(200)
    labels = run_onnx_runtime(model, images).argmax(axis=1)
    errors = {"d_phase": 0.02, "insertion_loss": 0.01, "photons_per_multiplication": 1e4}
    with hw.open_device("mzi_mesh", seed=1, **errors) as device:
        budget = hw.inference_budget(device, model, images, labels, trials=1)
        run = hw.weight_sweep(
            device, model, images, labels, factors=[0, 1], trials=1, out=tmp_path / "run.h5"
        )
    assert set(budget.costs) == {"d_phase", "insertion_loss", "shot_noise", "thermal_noise"}
    assert budget.costliest == "d_phase"
    assert (run.rms_error > 0).all()
    assert np.array_equal(hw.load_run(tmp_path / "run.h5").accuracy, run.accuracy)


@pytest.mark.parametrize("preset", CORES)
def test_a_core_is_a_reservoirs_coupling(preset):
    def compute_variance(**coupling):
        device = hw.open_device("tanh", seed=1, coupling=preset, **coupling)
        return hw.esn_noise_study(device, neurons=12, steps=20, repeats=20).mean_variance

    assert compute_variance() < 1e-12
    assert compute_variance(coupling_photons_per_multiplication=100) > 1e-8


@pytest.mark.parametrize(
    ("preset", "invalid"),
    [
        ("mzi_mesh", {"tile_inputs": 5000}),
        ("mzi_mesh", {"photons_per_multiplication": 0}),
        ("mzi_mesh", {"d_tuning": 1e-4}),
        ("microring", {"channel_spacing": 1.5}),
        ("microring", {"d_tuning": -1}),
    ],
)
def test_an_invalid_setting_is_named(preset, invalid):
    with pytest.raises(InputError, match=next(iter(invalid))):
        hw.open_device(preset, **invalid)
