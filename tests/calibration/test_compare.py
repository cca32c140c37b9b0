import numpy as np
import pytest

import hwnoise as hw
from hwnoise.plotting.saving import build_figure
from hwnoise.workflows.comparison.equivalence import Estimates, choose_verdict

CHAIN_SETTINGS = {"layout": "multiplexed", "guard_slots": 2, "bandwidth": 0.3, "d_floor": 3e-5, "dark": 0.02}
TASK_SETTINGS = {"neurons": 30, "train": 1500, "validation": 200, "test": 1000}


@pytest.fixture(scope="module")
def bench():
    with hw.open_device("sim:optical", seed=0) as device:
        yield device


@pytest.fixture(scope="module")
def twin(bench, tmp_path_factory):
    return hw.calibrate(bench).save(tmp_path_factory.mktemp("twin") / "twin.toml")


def test_twin_predicts_bench_variance_and_runs_are_saved(bench, twin, tmp_path):
    comparison = hw.compare(bench, twin, folder=tmp_path / "runs")
    assert comparison.agrees
    assert abs(comparison.difference.value) < 0.05
    assert comparison.settings["calibration_error"] / comparison.predicted.value == pytest.approx(
        0.008, abs=0.005
    )
    assert "predicted" in comparison.sentence
    loaded = {path.stem: hw.load_run(path) for path in (tmp_path / "runs").iterdir()}
    assert len(loaded) == 7
    assert (loaded["noise_bench_5"].origin, loaded["noise_twin"].origin) == ("virtual bench", "emulator")
    assert loaded["noise_bench_1"].mean_variance == comparison.record.arrays["measured"][0]
    assert loaded["noise_comparison"].to_json() == comparison.to_json()
    assert len(build_figure(loaded["noise_comparison"].draw).axes[0].lines) == 2


def test_twin_with_doubled_d_m_disagrees(bench, twin):
    with (
        hw.open_device(twin) as original,
        hw.open_device(twin, d_m=2 * original.neurons.model.d_m) as doubled,
    ):
        comparison = hw.compare(bench, doubled, runs=3)
    assert (comparison.agrees, comparison.verdict) == (False, "disagree")
    assert comparison.difference.low > 0.2


def test_twin_predicts_bench_weight_error(bench, twin, caplog):
    with caplog.at_level("INFO", "hwnoise"):
        comparison = hw.compare(bench, twin, "weights", runs=3, factors=[1])
    assert (caplog.text.count("writes"), caplog.text.count("experiment 3 times")) == (1, 1)
    assert comparison.agrees
    assert abs(comparison.difference.value) < 0.1
    assert comparison.settings["calibration_error"] > 0


def test_twin_predicts_task_score_on_the_same_reservoir(tmp_path):
    with hw.open_device("optical", seed=0, **CHAIN_SETTINGS) as device:
        path = hw.calibrate(device, synapses=False).save(tmp_path / "twin.toml")
        comparison = hw.compare(device, path, "task", **TASK_SETTINGS)
    assert abs(comparison.difference.value) < 0.1
    assert comparison.bench_runs[0].working_point == comparison.twin_run.working_point
    assert build_figure(comparison.draw).axes[0].get_ylabel() == "NARMA10 NMSE"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"experiment": "esn"}, "Unknown experiment"),
        ({"runs": 1}, "runs must be at least 2"),
        ({"tolerance": 5}, "tolerance must be a fraction"),
        ({"neuron": 5}, "did you mean 'neurons'"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"repeats": 1}, "repeats must be at least 2"),
        ({"twin": "pcm"}, "has no neurons"),
        ({"twin": "sim:optical"}, "must be a twin file or an emulator"),
        ({"out": __file__}, "already exists"),
    ],
)
def test_invalid_arguments_raise_before_the_bench_is_driven(bench, twin, monkeypatch, arguments, message):
    monkeypatch.setattr(bench.neurons, "start", lambda *_: pytest.fail("the bench was used"))
    with pytest.raises(hw.HwnoiseError, match=message):
        hw.compare(bench, **{"twin": twin} | arguments)


def test_a_small_comparison_never_agrees_with_half_the_variance():
    twin, sizes = hw.open_device("optical"), {"neurons": 4, "steps": 10, "repeats": 20, "runs": 3}
    for seed in range(4):
        device = hw.open_device("optical", seed=seed, d_a=2e-4, d_m=2e-3)
        assert hw.compare(device, twin, **sizes).verdict in ("inconclusive", "disagree")
    comparison = hw.compare(hw.open_device("optical", seed=1), twin, **sizes)
    assert (comparison.verdict, comparison.agrees, len(comparison.bench_runs)) == ("inconclusive", False, 3)
    assert "increase runs" in comparison.notes[-1]
    assert "inconclusive" in comparison.sentence


def test_the_default_run_count_doubles_while_the_verdict_is_inconclusive(tmp_path):
    device = hw.open_device("optical", seed=1)
    comparison = hw.compare(device, "optical", neurons=4, steps=10, repeats=20, tolerance=0, folder=tmp_path)
    assert len(comparison.bench_runs) == 20
    assert len(comparison.settings["run_files"]) == len(list(tmp_path.iterdir())) - 1 == 21


@pytest.mark.parametrize("seed", [0, 1])
def test_the_interval_includes_the_calibration_error_of_drift(seed, tmp_path):
    with hw.open_device(
        "optical", seed=seed, layout="multiplexed", d_drift=1e-4, drift_time=3000.0
    ) as device:
        comparison = hw.compare(device, hw.calibrate(device, synapses=False).save(tmp_path / "twin.toml"))
    assert comparison.difference.low < 0 < comparison.difference.high
    assert comparison.verdict == "inconclusive"


@pytest.mark.parametrize("run_count", [3, 5])
@pytest.mark.parametrize("scatter", [0.01, 0.05, 0.2])
def test_false_verdict_rates_at_the_tolerance(run_count, scatter):
    random, verdicts = np.random.default_rng(0), []
    for _ in range(2000):
        predicted = random.normal(1.1 + random.normal(0, 0.01), scatter, 16)
        estimates = Estimates.from_runs(predicted, random.normal(1, scatter, run_count), 0.01)
        verdicts.append(choose_verdict(estimates.compute_difference(), 0.1))
    assert max(verdicts.count("agree"), verdicts.count("disagree")) < 0.05 * len(verdicts)
