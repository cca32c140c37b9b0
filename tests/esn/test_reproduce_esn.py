"""The reproduction of Moskvitin and Semenova's study."""

import csv
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.core.intervals import Interval
from hwnoise.workflows.studies.esn import measurements, reproduce
from hwnoise.workflows.studies.esn.claims import judge_claims


def test_command_reproduces_the_paper(cli, tmp_path):
    process = cli("reproduce", "esn", "--out", tmp_path, "--seed", 1, "--json")
    verdicts = {claim["claim"]: claim["verdict"] for claim in json.loads(process.stdout)["claims"]}
    failed = [claim for claim, verdict in verdicts.items() if verdict != "holds"]
    expected = [
        "halves",
        "is constant",
        "on the SNR",
        "accumulates",
        "peak",
        "exponentially",
        "all sum to one",
    ]
    assert len(failed) == len(expected)
    assert all(phrase in claim for phrase, claim in zip(expected, failed, strict=True))
    assert len(list(csv.reader((tmp_path / "claims.csv").read_text().splitlines()))) == len(verdicts) + 1
    assert sorted(path.name for path in tmp_path.glob("*.png")) == [
        f"figure{number}.png" for number in range(2, 7)
    ]
    run = hw.load_run(tmp_path / "runs" / "wide-additive-gamma0.9-alpha1-sine.h5")
    assert run.variance[100:].mean() == pytest.approx(3.631e-4, rel=0.05)
    assert "already exists" in cli("reproduce", "esn", "--out", tmp_path).stderr


def test_sampling_error_refutes_no_claim_on_a_device(monkeypatch):
    monkeypatch.setattr(
        measurements, "esn_noise", lambda *args, repeats, out: hw.esn_noise(*args, repeats=repeats)
    )
    monkeypatch.setattr(measurements, "predict_noise", lambda *_, **__: None)
    verdicts = []
    for seed in range(20):
        study = measurements.run_study(Path(), seed, hw.open_device("linear", seed=seed, d_a=1), None)
        verdicts += [claim.verdict for claim in judge_claims(study) if "positive matrix" in claim.claim]
    assert "does not hold" not in verdicts


def judge_exact_study(error, scales):
    """Judge exact variances of 1 / n, multiplied by `scales` by case, with a relative 95% `error`."""
    runs = {}
    for case in measurements.SMALL.list_cases():
        variance = scales.get((case.matrix, case.gamma), 1) / (1 if case.matrix == "neuron" else 30)
        interval = Interval(variance, variance * (1 - error), variance * (1 + error))
        runs[case] = SimpleNamespace(
            variance=np.full(100, variance),
            mean_variance=variance,
            mean_variance_interval=lambda x=interval: x,
        )
    return judge_claims(measurements.EsnStudy(measurements.SMALL, 0, runs, {}))


GROWTH = {("uniform", gamma): np.exp(gamma) for gamma in (0.5, 0.8, 0.9)}


@pytest.mark.parametrize(
    ("phrase", "scales", "precise_verdict"),
    [
        ("divide", {("neuron", 0): 1.08}, "holds"),
        ("divide", {("neuron", 0): 0.88}, "does not hold"),
        ("exponentially", {("uniform", 0.9): 1.03}, "holds"),
        ("exponentially", {("uniform", 0.9): 0.97}, "does not hold"),
        ("exponentially", GROWTH | {("uniform", 0.5): 1.25 * np.exp(0.5)}, "does not hold"),
        ("positive", {("positive", 0.9): 0.92}, "holds"),
        ("narrow", {("narrow", 0.9): 1.12}, "does not hold"),
        ("cut", {("wide", 0.9): 0.88}, "holds"),
        ("cut", {("wide", 0.9): 0.92}, "does not hold"),
        ("sum to one", {("wrapped", 0.9): 0.94}, "does not hold"),
    ],
)
def test_an_interval_that_spans_the_threshold_is_not_shown(phrase, scales, precise_verdict):
    for error, expected in ((0.001, precise_verdict), (0.03, "not shown")):
        (claim,) = (claim for claim in judge_exact_study(error, scales) if phrase in claim.claim)
        assert claim.verdict == expected


def test_a_smaller_study_runs_on_a_bench(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "hwnoise")
    reduced_size = replace(measurements.SMALL, n=10, steps=8, repeats=200)
    monkeypatch.setattr(measurements, "SMALL", reduced_size)
    monkeypatch.setattr(reproduce, "SMALL", reduced_size)
    with hw.open_device("sim:optical", seed=1) as bench:
        study = hw.reproduce_esn(tmp_path, device=bench, twin="optical")
    assert f"The study takes {(3 + 18 * 10) * 8 * 200:,} readings" in caplog.text
    with (tmp_path / "claims.csv").open(encoding="utf-8-sig") as file:
        expected = [f"{row['verdict'].upper()}: {row['claim']}" for row in csv.DictReader(file)]
    assert [line for line in str(study).splitlines() if not line.startswith(" ")] == expected
    assert len(repr(study)) < 100
    for case, run in study.runs.items():
        assert run.origin == "virtual bench"
        assert run.mean_variance == pytest.approx(study.theory[case].variance.mean(), rel=0.25)
