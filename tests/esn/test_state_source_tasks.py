"""Tasks, studies, sweeps and comparisons on state sources and on explicit reservoirs."""

from pathlib import Path

import numpy as np
import pytest
from scipy import integrate

import hwnoise as hw
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.device.state_source import StateReadings, StateSequence, StateSource
from hwnoise.experiments.esn.tasks import series
from hwnoise.plotting.saving import build_figure
from hwnoise.runfile.progress import watch_progress

SPLIT = {"washout": 50, "train": 600, "validation": 200, "test": 300}
SMALL = {"seeds": 2, **SPLIT}
STORED = Path(__file__).parent / "stored"


class ShiftRegister(StateSource):
    """Hardware without a model: it takes 73 to 147, cannot pause, and holds the last five inputs."""

    node_count, input_range, can_continue, scarce_readings = 5, (73, 147), False, True

    def __init__(self):
        self.uploads = []

    def start_sequence(self, key, repeat_count):
        return ShiftSequence(self, repeat_count)


class ShiftSequence(StateSequence):
    def __init__(self, source, repeat_count):
        self.source, self.repeat_count, self.is_used = source, repeat_count, False

    def acquire_states(self, inputs):
        assert not self.is_used
        self.is_used, values = True, self.source.validate_inputs(inputs)[:, 0]
        self.source.uploads.append(values)
        states = np.stack([np.r_[np.zeros(delay), values][: len(values)] for delay in range(5)], axis=1)
        return StateReadings(
            np.tile(states, (self.repeat_count, 1, 1)), np.zeros((self.repeat_count, len(values)), int)
        )


@pytest.fixture
def register():
    return Device("register", "bench", KeySource(1), state_source=ShiftRegister())


def open_loop(**settings):
    return hw.open_device("delay_loop", seed=1, **settings)


@pytest.mark.parametrize(
    ("order", "compute_next"),
    [
        (2, lambda y, u, t: 0.4 * y[t - 1] + 0.4 * y[t - 1] * y[t - 2] + 0.6 * u[t] ** 3 + 0.1),
        (5, lambda y, u, t: y[t - 1] * (0.3 + 0.05 * y[t - 5 : t].sum()) + 1.5 * u[t - 4] * u[t] + 0.1),
        (
            20,
            lambda y, u, t: np.tanh(
                y[t - 1] * (0.3 + 0.05 * y[t - 20 : t].sum()) + 1.5 * u[t - 19] * u[t] + 0.01
            ),
        ),
        (30, lambda y, u, t: y[t - 1] * (0.2 + 0.04 * y[t - 30 : t].sum()) + 1.5 * u[t - 29] * u[t] + 0.001),
        (50, lambda y, u, t: y[t - 1] * (0.3 + 0.01 * y[t - 50 : t].sum()) + 1.5 * u[t - 49] * u[t] + 0.1),
    ],
)
def test_narma_of_any_order_follows_its_definition(order, compute_next):
    arrays = hw.esn_task(open_loop(node_count=5), f"narma{order}", noise_free=False, **SMALL).record.arrays
    u, y = arrays["inputs"][0, :, 0], arrays["targets"][0, :, 0]
    np.testing.assert_allclose([compute_next(y, u, t) for t in range(order, len(u))], y[order:], rtol=1e-12)


def test_lorenz_agrees_with_scipy():
    samples = series.generate_lorenz(50, 1, 3, seed=0).inputs

    def compute_slope(_, state):
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    times = 0.02 * np.arange(50)
    expected = integrate.solve_ivp(
        compute_slope, (0, 1), samples[0], t_eval=times, rtol=1e-10, atol=1e-10
    ).y.T
    np.testing.assert_allclose(samples, expected, atol=1e-3)


def test_loops_reach_the_published_narma10_error_and_outperform_the_linear_filter():
    assert hw.esn_task(open_loop(), noise_free=False).nmse.value < 0.168
    assert hw.esn_task(open_loop(node_count=400), noise_free=False).nmse.value < 0.05


def test_an_explicit_reservoir_is_used_unchanged_and_the_readout_reproduces_the_predictions():
    rng = np.random.default_rng(0)
    w_in, w_res = rng.uniform(-1, 1, 20), rng.normal(0, 0.2, (20, 20))
    reservoir = hw.Reservoir(w_in=w_in, w_res=w_res, gamma=0.8, beta=0.5, bias=0.1)
    run = hw.esn_task(hw.open_device("tanh"), "narma2", reservoir=reservoir, ridge=1e-6, **SMALL)
    states = [np.zeros(20)]
    for u in run.record.arrays["inputs"][1, :, 0]:
        states.append(np.tanh(0.5 * u * w_in + 0.8 * states[-1] @ w_res + 0.1))
    np.testing.assert_allclose(
        np.array(states[-300:]) @ run.weights[1] + run.intercept[1], run.predictions[1], atol=1e-4
    )
    errors = np.mean((run.predictions - run.targets) ** 2, axis=(1, 2)) / run.targets.var(axis=(1, 2))
    np.testing.assert_allclose(errors, run.seed_scores[0])
    remedies = hw.compare_remedies(
        hw.open_device("tanh", seed=1, d_a=1e-3), "narma2", reservoir=reservoir, **SMALL
    )
    assert remedies.variants == ["plain, 20 neurons", "averaging 4 reads", "pooling by 4"]


def test_a_series_is_mapped_onto_the_range_of_hardware_and_uploaded_once(register):
    run = hw.esn_task(register, "memory", seeds=1, **SPLIT)
    (upload,) = register.state_source.uploads
    assert (upload.min(), upload.max()) == pytest.approx((73, 147))
    np.testing.assert_allclose(run.memory_curve, [1] * 4 + [0] * 6, atol=0.03)
    assert run.memory_curve.sum() == pytest.approx(run.capacity.value)
    # All delays share one ridge, which shrinks the predictions by a few percent.
    np.testing.assert_allclose(run.predictions[..., :4], run.targets[..., :4], atol=0.05)
    assert run.variants == ["device"]
    np.testing.assert_allclose(run.record.arrays["states"][0, 0, :, 0], upload, rtol=1e-6)


@pytest.mark.parametrize(
    ("run_experiment", "message"),
    [
        (lambda device: hw.esn_task(device, input_scale=2), "outside the device's input range, 73 to 147"),
        (lambda device: hw.esn_task(device, input_mapping="none"), "outside the device's input range"),
        (lambda device: hw.esn_task(device, leak=0.5), "leak=0.5 does not apply"),
        (lambda device: hw.esn_task(device, neurons=30), "neurons=30 does not apply"),
        (lambda device: hw.esn_task(device, "narma1"), "NARMA order must be at least 2"),
        (lambda device: hw.esn_task(device, hw.Series(np.eye(300)[:, :2], np.arange(300))), "has 2 channels"),
        (lambda device: hw.esn_noise_study(device, gamma=0.9), "gamma=0.9 does not apply"),
        (hw.noise_budget, "needs an emulator or a twin"),
        (lambda device: hw.generate_series(device, levels=[1e-3]), "needs an emulator or a twin"),
        (lambda device: hw.generate_series(device, "narma10"), "Unknown series"),
        (lambda device: hw.generate_series(device, steps=500, test=100), "need more than test=100"),
        (lambda device: hw.compare(device, "tanh", "task"), "tanh has only neurons"),
        (lambda device: hw.compare(device, "delay_loop", "task"), "has 5 nodes"),
        (lambda device: hw.classify_sequences(device, [[1.0], []], [0, 1]), r"sequences\[1\] is empty"),
        (lambda device: hw.classify_sequences(device, [[1.0], [np.nan]], [0, 1]), "holds NaN"),
        (lambda device: hw.classify_sequences(device, [[1.0]] * 8, [0, 1]), r"shape \(8,\)"),
        (lambda device: hw.classify_sequences(device, [[1.0]] * 8, [0] * 8), "distinct values, not 1"),
        (lambda device: hw.classify_sequences(device, [[1.0]] * 8, [0] * 7 + [1]), "label 1 has no sequence"),
        (lambda device: hw.classify_sequences(device, [[1.0]] * 8, [0, np.nan] * 4), r"labels\[1\]"),
        (
            lambda device: hw.classify_sequences(device, [[1.0]] * 8, [0, 1] * 4, test_indices=[8]),
            "test_indices",
        ),
    ],
)
def test_invalid_requests_are_rejected_before_any_upload(register, run_experiment, message):
    with pytest.raises(hw.InputError, match=message):
        run_experiment(register)
    assert not register.state_source.uploads


def test_studies_on_a_loop_equal_separate_tasks():
    def compute_nmse(**settings):
        return hw.esn_task(open_loop(bandwidth=0.3, **settings), noise_free=False, **SMALL).nmse.value

    noise = {"d_a": 1e-4, "d_floor": 1e-8}
    budget = hw.noise_budget(open_loop(bandwidth=0.3, **noise), **SMALL)
    assert (budget.costliest, budget.scores["noise-free"].value) == ("d_a", compute_nmse())
    assert budget.scores["without d_a"].value == compute_nmse(d_floor=1e-8)
    search = hw.noise_tolerance(open_loop(bandwidth=0.3), limit=0.5, **SMALL)
    assert compute_nmse(d_a=search.level) <= 0.5 < compute_nmse(d_a=search.fails_at)
    scores = hw.compare_remedies(open_loop(bandwidth=0.3, **noise), **SMALL).scores
    assert list(scores) == ["plain, 50 nodes", "larger, 200 nodes", "averaging 4 runs"]
    assert scores["averaging 4 runs"].value == compute_nmse(averaging=4, **noise) < compute_nmse(**noise)
    with pytest.raises(hw.InputError, match="pooling needs a recurrence in software"):
        open_loop(pooling=2)


@pytest.mark.parametrize("averaging", [1, 4])
def test_noise_study_gives_the_variance_of_the_node_mean(averaging):
    run = hw.esn_noise_study(
        open_loop(node_count=10, feedback_gain=0, d_a=1e-3, averaging=averaging), steps=50
    )
    assert run.mean_variance == pytest.approx(1e-4 / averaging, rel=0.03)
    assert "10 nodes" in str(run)


def test_noise_study_uploads_once_to_hardware_that_cannot_pause(register):
    assert hw.esn_noise_study(register, steps=400, repeats=3).states.shape == (400, 3, 5)
    (upload,) = register.state_source.uploads
    assert (upload.min(), upload.max()) == pytest.approx((73, 147))
    assert hw.esn_noise(register, None, [80, 90], repeats=2).mean.tolist() == pytest.approx([16, 34])


def test_compare_detects_a_loop_with_other_noise():
    options = {"steps": 20, "repeats": 100}
    assert hw.compare(open_loop(d_a=1e-4), open_loop(d_a=1e-4), **options).verdict != "disagree"
    assert hw.compare(open_loop(d_a=2e-4), open_loop(d_a=1e-4), **options).verdict == "disagree"
    assert hw.compare(open_loop(d_a=1e-6), open_loop(d_a=1e-6), "task", **SPLIT).verdict == "agree"


def test_a_task_on_a_loop_resumes_to_the_same_result(tmp_path):
    def interrupt_run(kind, done_count, total_count):
        if done_count >= 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), watch_progress(interrupt_run):
        hw.esn_task(open_loop(d_a=1e-5), "lorenz", out=tmp_path / "run.h5", **SMALL)
    assert build_figure(hw.load_run(tmp_path / "run.h5").draw).axes
    resumed, expected = hw.resume(tmp_path / "run.h5"), hw.esn_task(open_loop(d_a=1e-5), "lorenz", **SMALL)
    assert expected.predictions.shape == (2, 300, 3)
    assert resumed.to_json() == expected.to_json()
    np.testing.assert_array_equal(resumed.predictions, expected.predictions)


def sweep_metric(experiment, device, grid, metric, **settings):
    return (
        hw.sweep(experiment, device, grid, settings=SMALL | settings, seed=1, workers=1)
        .to_xarray()[metric]
        .values
    )


@pytest.mark.parametrize("name", ["gain", "alpha"])
def test_a_sweep_over_a_device_setting_keeps_one_working_point(name):
    options = {"task": "memory", "neurons": 20, "input_scale": 0.1, "noise_free": False}
    capacities = sweep_metric("esn_task", "tanh", {name: [0.3, 1]}, "capacity", **options)
    slope = hw.esn_task(hw.open_device("tanh"), **SMALL, **options).working_point["slope"]
    expected = hw.esn_task(hw.open_device("tanh", **{name: 0.3}), slope=slope, **SMALL, **options)
    assert capacities[0] == pytest.approx(expected.capacity.value)
    assert capacities[0] < 0.9 * capacities[1]


def test_a_sweep_can_measure_the_working_point_at_each_point():
    options = {"task": "memory", "neurons": 20, "input_scale": 0.1, "slope": None}
    capacities = sweep_metric("esn_task", "tanh", {"gain": [0.3, 1]}, "capacity", **options)
    assert capacities[0] == pytest.approx(capacities[1], rel=0.01)


def test_every_task_experiment_shares_the_working_point():
    options = {"neurons": 10, "input_scale": 0.1, "d_a": 1e-4}
    slopes = sweep_metric("noise_budget", "tanh", {"gain": [0.5, 1]}, "working_point_slope", **options)
    assert slopes[0] == slopes[1] == pytest.approx(1, rel=0.03)


def test_loop_settings_are_sweep_axes():
    errors = sweep_metric(
        "esn_task", "delay_loop", {"feedback_gain": [0, 1.25], "node_count": [30, 50]}, "nmse"
    )
    assert errors[0].min() > 2 * errors[1].max()


def test_the_noise_free_reference_keeps_the_bandwidth():
    options = {"neurons": 20, "input_scale": 0.1, **SMALL}
    expected = hw.esn_task(hw.open_device("tanh", bandwidth=0.05), **options).nmse
    device = hw.open_device("tanh", bandwidth=0.05, d_a=1e-4)
    assert hw.esn_task(device, **options).noise_free == expected
    assert hw.noise_budget(device, **options).scores["noise-free"] == expected


def test_clipping_notes_count_every_variant():
    device = hw.open_device("tanh", seed=1, drive_range=(-1, 1))
    search = hw.noise_tolerance(device, limit=0.9, neurons=10, input_scale=0.05, **SMALL)
    (note,) = [note for note in search.notes if "clipped to the drive range" in note]
    assert "'probe 2'" in note
    assert "'probe 1'" not in note


def test_generation_follows_lorenz_for_less_time_under_noise():
    options = {"seeds": 2, "starts": 2, "steps": 400, "input_scale": 0.1, "ridge": 1e-9, "noise_free": False}
    run = hw.generate_series(hw.open_device("tanh", seed=1), levels=[1e-3], **options)
    assert run.valid_time.value > max(2, 2 * run.level_times[1e-3].value, 2 * run.linear_filter.value)
    assert run.valid_time.value == pytest.approx(run.valid_steps.value * 0.02 * 0.9056)
    spread = np.sqrt(run.record.arrays["inputs"][0, 200:4200].var(axis=0).sum())
    errors = np.linalg.norm(run.predictions[0] - run.targets[0], axis=1) / spread
    assert np.argmax(np.r_[errors, 1] > 0.4) == run.get_trial_array("forecast_steps")[0, 0]


def test_generation_replays_the_history_on_hardware_that_cannot_pause(register):
    run = hw.generate_series(register, np.sin(np.arange(600) / 3), seeds=1, steps=30, washout=10)
    assert run.valid_steps.value == 30
    np.testing.assert_allclose(run.predictions, run.targets, atol=1e-3)
    assert [len(upload) for upload in register.state_source.uploads[1:]] == [11] * 30
    assert "lower bound" in " ".join(run.notes)


@pytest.mark.parametrize(
    ("task", "last_label"), [("narma10", "NMSE (median over seeds)"), ("channel", "predicted symbol")]
)
def test_the_task_figure_shows_predictions_memory_and_states(task, last_label):
    run = hw.esn_task(open_loop(), task, **SMALL)
    figure = build_figure(run.draw)
    labels = [ax.get_xlabel() for ax in figure.axes if ax.get_xlabel()]
    assert (labels[:3], labels[-1]) == (["test step", "delay (steps)", "step after the washout"], last_label)
    np.testing.assert_array_equal(figure.axes[0].lines[1].get_ydata(), run.predictions[0, :200, 0])
    if task == "channel":
        assert 1 - np.trace(run.confusion_matrix) / 600 == pytest.approx(run.seed_scores[0].mean())


def test_stored_files_open():
    assert hw.load_run(STORED / "esn_generate.h5").valid_time.value == 6
    assert hw.load_run(STORED / "esn_classify.h5").classes.tolist() == ["high", "low", "mid"]
    source = hw.open_device(STORED / "delay_loop_twin.toml").state_source
    assert (source.node_count, source.delay_nodes, source.neuron.d_a) == (3, 4, 1e-6)
