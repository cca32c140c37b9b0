"""Noise ablation, tolerance search and mitigation comparison."""

import json

import pytest

import hwnoise as hw

SMALL_TASK = {"neurons": 30, "train": 800, "validation": 200, "test": 500}
SMALL_TASK_ARGUMENTS = [part for name, value in SMALL_TASK.items() for part in (f"--{name}", value)]


def compute_nmse(**settings):
    return hw.esn_task(hw.open_device("tanh", seed=1, **settings), noise_free=False, **SMALL_TASK).nmse.value


@pytest.mark.parametrize(("dominant", "minor"), [("d_a", "d_drive"), ("d_drive", "d_a")])
def test_budget_finds_the_costliest_term(dominant, minor):
    budget = hw.noise_budget(hw.open_device("tanh", seed=1, **{dominant: 1e-3, minor: 1e-7}), **SMALL_TASK)
    assert budget.costliest == dominant
    assert budget.scores[f"without {dominant}"].value == compute_nmse(**{minor: 1e-7})
    assert budget.scores["noise-free"].value == compute_nmse()


@pytest.mark.parametrize("term", ["d_a", "adc_bits"])
def test_tolerance_brackets_the_limit(term):
    search = hw.noise_tolerance(hw.open_device("tanh", seed=1), limit=0.55, term=term, **SMALL_TASK)
    assert compute_nmse(**{term: search.level}) <= 0.55 < compute_nmse(**{term: search.fails_at})
    assert (
        search.level - search.fails_at == 1
        if term == "adc_bits"
        else 1 < search.fails_at / search.level < 1.1
    )


@pytest.mark.parametrize(
    ("limit", "bracket", "phrase"), [(1e-6, (None, 1e-10), "violated even"), (5, (1, None), "met even")]
)
def test_tolerance_reports_the_absence_of_a_crossing(limit, bracket, phrase):
    search = hw.noise_tolerance(
        hw.open_device("tanh", seed=1), limit=limit, input_scale=0.1, seeds=1, **SMALL_TASK
    )
    assert (search.level, search.fails_at) == bracket
    assert phrase in search.notes[0]


@pytest.mark.parametrize(("task", "limit"), [("memory", 5), ("narma10", 0.6)])
def test_a_probe_that_diverges_violates_the_limit(task, limit):
    device = hw.open_device("linear", seed=1)
    options = {"spectral_radius": 0.99, "seeds": 2, "input_scale": 1}
    search = hw.noise_tolerance(device, task, limit=limit, term="d_m", **options, **SMALL_TASK)
    assert search.scores["probe 2"].value in (0, float("inf"))
    assert 1 < search.fails_at / search.level < 1.1
    assert search.plot().lines


def test_mitigations_reduce_the_noise_that_they_target():
    def compute_scores(**noise):
        comparison = hw.compare_remedies(
            hw.open_device("tanh", seed=1, **noise), input_scale=0.2, **SMALL_TASK
        )
        return [interval.value for interval in comparison.scores.values()]

    baseline, _, averaging, pooling, _ = compute_scores(d_a=1e-3)
    assert averaging == pytest.approx(pooling, rel=0.05)
    assert max(averaging, pooling) < baseline
    baseline, _, _, pooling, ghost = compute_scores(d_a_common=1e-2)
    assert pooling == pytest.approx(baseline, rel=1e-3)
    assert ghost < baseline / 2


@pytest.mark.parametrize(
    ("command", "key"),
    [(["budget"], "costliest"), (["tolerance", "--limit", 0.55], "level"), (["remedies"], "best")],
)
def test_commands_log_and_load(command, key, cli, tmp_path):
    path = tmp_path / "run.h5"
    options = "--device", "optical", "--seeds", 2, "--input-scale", 0.3, "--out", path, "--json"
    output = json.loads(cli("esn", *command, "santafe", *SMALL_TASK_ARGUMENTS, *options).stdout)
    assert output[key] == getattr(hw.load_run(path), key) is not None
