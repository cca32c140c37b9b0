"""Every kind of run, complete and interrupted, through every output format."""

import csv
import json
import shutil

import numpy as np
import pytest
import xarray

import hwnoise as hw
from hwnoise.core.entry_points import list_entry_points
from hwnoise.experiments.recordings.result import RecordingResult
from hwnoise.experiments.registry import find_result_type
from hwnoise.plotting.saving import build_figure
from hwnoise.report.describe import describe_run
from hwnoise.workflows.sweeps.points import extract_scalar_metrics

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def test_every_kind_has_an_example(example_names):
    kinds = {
        result_type.kind
        for result_type in map(find_result_type, list_entry_points("experiment"))
        if result_type.__module__.startswith("hwnoise.")
    }
    # In-situ training needs PyTorch and resumes only with its module; tests/pytorch covers it.
    assert kinds - {"in_situ_training"} == {name.partition("@")[0] for name in example_names}


def check_outputs(cli, path):
    process = cli("export", path)
    assert process.returncode == 0, process.stderr
    result = hw.load_run(path)
    assert json.loads(cli("show", path, "--json").stdout)["status"] == result.status
    assert result.origin in result._repr_html_()
    assert result.origin in str(result)
    assert describe_run(result)
    assert build_figure(result.draw).axes or not result.complete
    with path.with_suffix(".csv").open(newline="", encoding="utf-8") as stream:
        header, *rows = csv.reader(stream)
    assert all(len(row) == len(header) for row in rows)
    assert rows or not result.complete
    assert result.to_xarray().status == result.status
    return result


def test_a_run_loads_unchanged_and_resumes(run_example, cli, interrupt_after, assert_same_bits, tmp_path):
    original = run_example(tmp_path / "run.h5")
    loaded = check_outputs(cli, original.path)
    assert type(loaded) is type(original)
    assert loaded.to_json() == original.to_json()
    assert_same_bits(loaded, original)
    assert cli("report", original.path).returncode == 0
    assert "complete" in cli("show", original.path).stdout
    with xarray.open_dataset(original.path, engine="h5netcdf") as dataset:
        for name, variable in original.to_xarray().items():
            if name in dataset and name not in original.compute_derived_arrays():
                assert dataset[name].dims == variable.dims
    if original.kind in ("calibration_file", "comparison") or isinstance(original, RecordingResult):
        return  # These are logged as one block, after the measurement.

    path = tmp_path / "interrupted.h5"
    with interrupt_after(0):
        run_example(path)
    assert check_outputs(cli, path).status == "partial"
    with interrupt_after(original.record.done.size // 2):
        hw.resume(path)
    check_outputs(cli, shutil.copy(path, tmp_path / "half.h5"))
    assert cli("resume", path).returncode == 0
    resumed = hw.load_run(path)
    assert resumed.complete
    if original.origin == "emulator":
        assert_same_bits(resumed, original)


@pytest.mark.parametrize(
    "experiment",
    [
        "esn_noise",
        "esn_task",
        "noise_budget",
        "noise_tolerance",
        "compare_remedies",
        "weight_sweep",
        "analog_inference",
        "calibrate",
    ],
)
def test_every_experiment_can_be_swept(experiment, small_sweeps, cli, tmp_path):
    device, grid, settings = small_sweeps[experiment]
    result = hw.sweep(experiment, device, grid, settings=settings, seed=1, out=tmp_path / "run.h5", workers=1)
    assert set(result.outcome.tolist()) <= {1, 2}
    assert "does not fit" not in " ".join(result.notes)
    assert extract_scalar_metrics(result.point(1).summary()).keys() <= set(
        result.settings["figures"].values()
    )
    first, second = result[result._list_headlines()[0]]
    assert np.isfinite(first).all()
    assert not np.array_equal(first, second)
    check_outputs(cli, tmp_path / "run.h5")
