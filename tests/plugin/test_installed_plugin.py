"""A package built and installed by pip extends hwnoise through entry points. Each step is a new process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hwnoise as hw

INTERRUPTED_RUN = """
import hwnoise as hw
from hwnoise.runfile.progress import watch_progress
from lab_plugin.experiment import MeanCurve

def interrupt(kind, done, total):
    if done == 2:
        raise KeyboardInterrupt

MeanCurve.start(hw.open_device("amplifier", seed=1, d_a=1e-4), {}, "complete.h5")
with watch_progress(interrupt):
    MeanCurve.start(hw.open_device("amplifier", seed=1, d_a=1e-4), {}, "partial.h5")
"""


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site-packages")
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", directory]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, Path(__file__).with_name("package")], check=True
    )
    return directory


@pytest.fixture
def run_python(plugin_directory, tmp_path):
    environment = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{plugin_directory}"}

    def run_process(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run_process


@pytest.fixture
def run_hwnoise(run_python):
    def run_command(arguments):
        process = run_python("-m", "hwnoise", *arguments.split())
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_command


def test_experiment_loads_resumes_and_appears_in_a_report(run_python, run_hwnoise, tmp_path):
    assert "KeyboardInterrupt" in run_python("-c", INTERRUPTED_RUN).stderr
    assert json.loads(run_hwnoise("show partial.h5 --json"))["blocks_done"] == 2
    resumed = json.loads(run_hwnoise("resume partial.h5 --json"))
    assert resumed["mean"] == json.loads(run_hwnoise("show complete.h5 --json"))["mean"]
    np.testing.assert_allclose(resumed["mean"], np.linspace(0, 3, 5), atol=0.02)
    run_hwnoise("report partial.h5")
    assert "Mean transfer curve" in (tmp_path / "partial.html").read_text("utf-8")
    with pytest.raises(hw.RunFileError, match="unknown kind 'mean_curve'"):
        hw.load_run(tmp_path / "partial.h5")


def test_experiment_sweeps_in_worker_processes(run_hwnoise, tmp_path):
    grid = "[grid]\namplitude = [0.5, 1.0]\ngain = [2, 4]"
    (tmp_path / "grid.toml").write_text(f'experiment = "mean_curve"\ndevice = "amplifier"\n{grid}')
    run_hwnoise("sweep grid.toml --workers 2")
    # A sweep file opens without the package that defines its experiment.
    np.testing.assert_allclose(hw.load_run(tmp_path / "grid.h5").peak, [[1, 2], [2, 4]])


def test_experiment_sweeps_a_bench_with_the_plugin_driver(run_hwnoise, tmp_path):
    run_hwnoise("bench init bench.toml --source square_law")
    grid = "[grid]\namplitude = [0.5, 1.0]"
    (tmp_path / "grid.toml").write_text(f'experiment = "mean_curve"\ndevice = "bench.toml"\n{grid}')
    # The template maps a drive of 1 to a level of 0.5.
    assert json.loads(run_hwnoise("sweep grid.toml --json"))["peak"] == [0.25**2, 0.5**2]


def test_experiment_is_compared_by_its_headline_metric(run_python):
    code = """
import hwnoise as hw
device = hw.open_device("amplifier", seed=1, d_a=1e-4)
print(*(hw.compare(device, hw.open_device("amplifier", gain=gain), "mean_curve").verdict for gain in (3, 2)))
"""
    assert run_python("-c", code).stdout.split() == ["agree", "disagree"]


def test_broken_entry_point_is_named(run_python):
    process = run_python("-c", "import hwnoise as hw; hw.sweep('missing_module', 'linear', {'gain': [1]})")
    assert "Cannot load the experiment 'missing_module' from lab_plugin.missing" in process.stderr
