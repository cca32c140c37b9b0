import json

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import integrate

import hwnoise as hw
from hwnoise.experiments.esn.tasks import series
from hwnoise.experiments.esn.tasks.readout import Split, compute_median_interval, compute_nmse, fit_readout

SMALL_TASK = {"neurons": 30, "train": 600, "validation": 200, "test": 400}


def test_narma10_follows_its_definition_and_matches_reservoirpy_statistics():
    from reservoirpy.datasets import narma

    task = series.generate_narma(3000, 10, seed=1)
    u, y = task.inputs[:, 0], np.r_[0, task.targets[:, 0]]
    t = np.arange(20, 3000)
    window = sum(y[t - i] for i in range(10))
    np.testing.assert_allclose(y[t + 1], 0.3 * y[t] + 0.05 * y[t] * window + 1.5 * u[t - 9] * u[t] + 0.1)
    reference = narma(3000, order=10, a1=0.3, a2=0.05, b=1.5, c=0.1, seed=1)[1]
    assert (y[50:].mean(), y[50:].std()) == pytest.approx(
        (reference[50:].mean(), reference[50:].std()), rel=0.1
    )


def test_diverging_narma10_series_are_resampled():
    assert max(series.generate_narma(7200, 10, seed).targets.max() for seed in range(100)) < 2


def test_santafe_is_the_series_that_reservoirpy_ships():
    from reservoirpy.datasets import santafe_laser

    task, reference = series.load_santafe(1), santafe_laser()
    assert np.array_equal(task.inputs, reference[:-1])
    assert np.array_equal(task.targets, reference[1:])


def test_mackey_glass_solves_its_equation():
    x = series.integrate_mackey_glass(np.full(171, 0.6), 35)
    fixed_point = 2 * 0.6 / (1 + 0.6**10)

    def compute_first_segment(t):
        return fixed_point + (0.6 - fixed_point) * np.exp(-0.1 * t)

    def compute_derivative(t, value):
        delayed = compute_first_segment(t - 17)
        return 0.2 * delayed / (1 + delayed**10) - 0.1 * value

    initial = [compute_first_segment(17)]
    solution = integrate.solve_ivp(
        compute_derivative, (17, 34), initial, t_eval=np.arange(17, 35), rtol=1e-9, atol=1e-12
    )
    np.testing.assert_allclose(x, np.r_[compute_first_segment(np.arange(17)), solution.y[0]], atol=2e-5)


def test_channel_follows_its_definition():
    clean, noisy = series.generate_channel(20_000, 200, seed=0), series.generate_channel(20_000, 28, seed=0)
    d = np.r_[clean.targets[2:, 0], 0, 0]
    n = np.arange(10, 19_000)
    taps = (0.08, -0.12, 1, 0.18, -0.1, 0.091, -0.05, 0.04, 0.03, 0.01)
    q = sum(tap * d[n + 2 - i] for i, tap in enumerate(taps))
    np.testing.assert_allclose(clean.inputs[n, 0], q + 0.036 * q**2 - 0.011 * q**3, atol=1e-7)
    assert 10 * np.log10(clean.inputs.var() / np.var(noisy.inputs - clean.inputs)) == pytest.approx(
        28, abs=0.2
    )


@given(st.integers(1, 8), st.integers(1, 3), st.floats(1e-6, 1))
def test_readout_is_the_least_squares_solution(features, outputs, ridge):
    rng, split = np.random.default_rng(features), Split(5, 60, 30, 20)
    states = rng.normal(3, 2, (115, features))
    targets = states @ rng.normal(size=(features, outputs)) + rng.normal(5, 1, (115, outputs))
    readout = fit_readout(states, targets, split, ridge)
    penalty = np.sqrt(ridge * 60 * states[5:65].var(axis=0).mean()) * np.eye(features, features + 1)
    design = np.r_[np.c_[states[5:65], np.ones(60)], penalty]
    solution = np.linalg.lstsq(design, np.r_[targets[5:65], np.zeros((features, outputs))])[0]
    np.testing.assert_allclose(np.r_[readout.weights, [readout.intercept]], solution, atol=1e-8)
    assert readout.validation_nmse == pytest.approx(
        compute_nmse(readout.predict(states[65:95]), targets[65:95])
    )


@pytest.mark.parametrize("seeds", [6, 9, 20])
def test_median_interval_has_95_percent_coverage(seeds):
    bounds = np.array(
        [compute_median_interval(row) for row in np.random.default_rng(0).exponential(size=(3000, seeds))]
    )
    assert 0.945 < np.mean((bounds[:, 1] < np.log(2)) & (np.log(2) < bounds[:, 2])) < 0.985


@pytest.mark.parametrize(
    ("task", "max_nmse", "filter_nmse"), [("narma10", 0.025, 0.147), ("santafe", 0.005, 0.169)]
)
def test_noise_free_scores(task, max_nmse, filter_nmse):
    run = hw.esn_task(hw.open_device("tanh"), task, neurons=300, noise_free=False)
    assert run.nmse.value <= max_nmse
    assert run.linear_filter.value == pytest.approx(filter_nmse, rel=0.2)


def test_capacity_of_a_linear_ring_equals_its_neuron_count():
    run = hw.esn_task(hw.open_device("linear"), "memory", neurons=20, matrix="ring", seeds=2, input_scale=1)
    # The current input occupies one of the 20 neurons, and the delays start at 1.
    assert run.capacity.value == pytest.approx(19, abs=0.3)


def test_channel_outperforms_the_linear_filter_and_bounds_a_zero_error_rate():
    run = hw.esn_task(hw.open_device("tanh"), "channel", seeds=3, input_scale=0.2, noise_free=False)
    assert run.ser.value < run.linear_filter.value == pytest.approx(2.5e-3, rel=0.5)
    perfect = hw.esn_task(hw.open_device("tanh"), "channel", seeds=1, snr=60, test=1000, input_scale=0.2)
    assert (perfect.ser.value, perfect.ser.high) == (0, 3 / 1000)
    assert not hasattr(run, "nmse")


def test_noise_raises_the_error_and_the_best_input_scale():
    run = hw.esn_task(hw.open_device("tanh", seed=1, d_a=1e-3), "mackey-glass", **SMALL_TASK)
    assert run.nmse.low > run.noise_free.high
    assert run.input_scales[0] > run.input_scales[1]


def test_model_selection_ignores_the_test_steps():
    task = series.generate_narma(1400, 10, seed=0)
    corrupted = task.targets.copy()
    corrupted[1000:] = np.random.default_rng(0).normal(size=(400, 1))
    runs = [
        hw.esn_task(
            hw.open_device("tanh", seed=1, d_a=1e-4),
            hw.Series(task.inputs, targets),
            washout=200,
            **SMALL_TASK,
        )
        for targets in (task.targets, corrupted)
    ]
    for name in ("validation_nmse", "trial_ridge"):
        assert np.array_equal(runs[0].record.arrays[name], runs[1].record.arrays[name])
    assert runs[0].nmse.high < 0.9 < runs[1].nmse.low


def test_scores_do_not_depend_on_threads(monkeypatch):
    scores = []
    for threads in "13":
        monkeypatch.setenv("HWNOISE_THREADS", threads)
        scores.append(hw.esn_task(hw.open_device("optical", seed=1), **SMALL_TASK).seed_scores)
    assert np.array_equal(*scores)


def test_a_task_runs_on_a_bench_and_records_its_states():
    split = {"washout": 20, "train": 300, "validation": 60, "test": 150}
    with hw.open_device("sim:optical", seed=1) as bench:
        run = hw.esn_task(bench, "mackey-glass", horizon=1, neurons=12, seeds=1, input_scale=0.5, **split)
    assert run.noise_free.value < run.nmse.value < 0.2
    assert run.working_point == pytest.approx({"rest_output": 0.5, "slope": np.pi / 4}, rel=0.06)
    assert np.isfinite(run.record.arrays["states"]).all()


@pytest.mark.parametrize("settings", [{"alpha": 4, "drive_range": (-1, 1)}, {"alpha": 20}])
def test_slope_of_a_steep_transfer_curve_is_resolved(settings):
    run = hw.esn_task(hw.open_device("tanh", **settings), seeds=1, input_scale=0.1, **SMALL_TASK)
    assert run.working_point["slope"] == pytest.approx(settings["alpha"], rel=0.1)


def test_a_one_sided_drive_range_rests_at_its_midpoint():
    centred, shifted = (
        hw.esn_task(
            hw.open_device("tanh", drive_range=(centre - 1, centre + 1), bias=-centre), seeds=2, **SMALL_TASK
        )
        for centre in (0, 1)
    )
    assert shifted.nmse.value == pytest.approx(centred.nmse.value, rel=0.01)


@pytest.fixture
def signal_columns():
    u = np.random.default_rng(0).uniform(-1, 1, 800).round(4)
    return u, np.r_[0, u[:-1]]


def test_csv_dialect_does_not_change_the_score(signal_columns, cli, tmp_path):
    rows = list(zip(range(800), *signal_columns, strict=True))
    clean = "time,input,target\n" + "".join(f"{t},{u},{y}\n" for t, u, y in rows)
    saved = "\ufeffMy run\r\n\r\nTime (s);Input (V);TARGET\r\n"
    saved += "".join(f"{t};{u};{y}\r\n".replace(".", ",") for t, u, y in rows) + ";;\r\n"
    scores = []
    for name, text in (("clean.csv", clean), ("saved.csv", saved)):
        (tmp_path / name).write_bytes(text.encode())
        process = cli("esn", "task", tmp_path / name, "--device", "tanh", "--neurons", 20, "--json")
        scores.append(json.loads(process.stdout)["nmse"])
    assert scores[0] == scores[1]
    assert scores[0]["high"] < 1e-3


@pytest.mark.parametrize(
    "text", ["input,target\n1,2\n2,3\n\n3,4\n", "v\n1\n\n2\n\n3\n\n4\n", "t,v\n0,1\n1,2\nnote\n2,3\n3,4\n"]
)
def test_lines_that_replace_no_step_are_skipped(text, tmp_path):
    (tmp_path / "task.csv").write_text(text)
    task = hw.load_task(tmp_path / "task.csv")
    assert (task.inputs.ravel().tolist(), task.targets.ravel().tolist()) == ([1, 2, 3], [2, 3, 4])


def test_a_single_signal_is_forecast(signal_columns, tmp_path):
    (tmp_path / "signal.csv").write_text(
        "time,volts\n" + "".join(f"{t},{u}\n" for t, u in enumerate(signal_columns[0]))
    )
    task = hw.load_task(tmp_path / "signal.csv", horizon=3)
    assert np.array_equal(task.inputs[:, 0], signal_columns[0][:-3])
    assert np.array_equal(task.targets[:, 0], signal_columns[0][3:])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input,target\n1,2\n3,\n5,6\n", "line 3 has no number for 'target'"),
        (
            "input,target\n" + "1,2\n" * 600 + "lost,step\n" + "3,4\n" * 600,
            "line 602 is not a row of numbers",
        ),
        ("volts\n1\n2\nNaN\n3\n", "line 4 is not a row of numbers"),
        ("volts\n1\n2\n\n3\n", "line 4 is not a row of numbers"),
        ("input,target\n1,2\n,\n5,6\n", "line 3 is not a row of numbers"),
        ("volts\n1\n9.9e37\n3\n", "line 3 has no number"),
        ("time,volts\n3,1\n2,5\n1,2\n", "'time' runs backwards at line 3"),
        ("day,price\n2024-01-03,1\n2024-01-02,5\n2024-01-01,2\n", "'day' runs backwards"),
        ("t,volts\n" + "".join(f"{t},{t % 7}\n" for t in range(99) if t != 50), "'t' skips steps at line 52"),
        ("input,target\n1,\n3,\n", "has no target values"),
        ("a,b\n1,2\n3,4\n", "Name the input and target columns"),
        ("input,target\n1,2\n3,4\n", "has 2 steps, too few"),
        ("input,target\n" + "".join(f"{i},1\n" for i in range(200)), "constant"),
    ],
    ids=lambda value: value[:30],
)
def test_an_invalid_file_is_rejected_with_the_cause(text, message, cli, tmp_path):
    (tmp_path / "task.csv").write_text(text)
    process = cli("esn", "task", tmp_path / "task.csv", "--device", "tanh")
    assert process.returncode == 2
    assert message in process.stderr
