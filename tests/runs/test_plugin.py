"""Sweeps, comparisons and reports of experiments that another package registers."""

import os
import subprocess
import sys

import numpy as np
import pytest
from random_samples import RandomSamples

import hwnoise as hw
from hwnoise.plotting.saving import build_figure
from hwnoise.report.page import write_report

GRID = {"scale": [1, 2, 3], "d_a": [0, 0.1]}


def test_a_sweep_stores_the_outputs_of_an_experiment_without_metrics():
    sweep = hw.sweep(RandomSamples, "linear", GRID, settings={"channels": ["a"]}, seed=1)
    assert sweep.figures == ["samples"]
    np.testing.assert_array_equal(sweep.samples[2, 1], sweep.point(2, 1).summary()["samples"])
    # The dimension "x" has the name of a parameter of `plot`.
    titles = [ax.get_title() for ax in build_figure(sweep.draw).axes]
    assert titles == [f"channel = a, x = {index}" for index in range(3)]


def test_headline_metrics_may_differ_in_dimensions_and_type(tmp_path):
    sweep = hw.sweep("sample_statistics", "linear", GRID, seed=1)
    np.testing.assert_allclose(sweep.mean, sweep.samples.mean(axis=(2, 3)))
    assert sweep.tables()[1].columns == ["scale", "d_a (normalised²)", "mean", "distribution"]
    assert [ax.get_ylabel() for ax in build_figure(sweep.draw).axes] == ["mean", "samples (V)"]
    assert "Sweep of sample_statistics" in write_report(sweep, tmp_path / "sweep.html").read_text("utf-8")


def test_a_sweep_resumes_in_worker_processes(interrupt_after, assert_same_bits, tmp_path):
    with interrupt_after(1):
        hw.sweep("sample_statistics", "linear", GRID, seed=1, out=tmp_path / "run.h5")
    resumed = hw.resume(tmp_path / "run.h5", workers=2)
    assert_same_bits(resumed, hw.sweep("sample_statistics", "linear", GRID, seed=1))


def test_without_the_plugin_a_sweep_loads_but_does_not_resume(interrupt_after, repository, tmp_path):
    path = tmp_path / "run.h5"
    with interrupt_after(1):
        hw.sweep("sample_statistics", "linear", GRID, seed=1, out=path)
    environment = os.environ | {"PYTHONPATH": str(repository)}
    show, resume = (
        subprocess.run([sys.executable, "-m", "hwnoise", name, path], capture_output=True, env=environment)
        for name in ("show", "resume")
    )
    assert (show.returncode, resume.returncode) == (0, 2)
    assert b"Unknown experiment 'sample_statistics'" in resume.stderr
    assert hw.load_run(path).record.done.sum() == 1


def test_a_comparison_uses_the_first_headline_metric(cli, tmp_path):
    device = hw.open_device("linear", seed=1)
    comparison = hw.compare(device, "linear", "sample_statistics", sample_count=1000, out=tmp_path / "run.h5")
    assert comparison.sentence.startswith("mean: predicted")
    assert comparison.agrees
    assert comparison.measured.value == pytest.approx(0.5, abs=0.02)
    assert cli("report", comparison.path).returncode == 0


def test_a_comparison_without_a_scalar_metric_fails_before_the_device_runs():
    device = hw.open_device("linear", seed=1)
    device.prepare = lambda: pytest.fail("the device was used")
    with pytest.raises(hw.InputError, match="cannot be compared"):
        hw.compare(device, "linear", "random_samples")
