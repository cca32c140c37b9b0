"""Files that the first release wrote. They are never regenerated: every later release must read them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hwnoise as hw

FIXTURE_DIRECTORY = Path(__file__).parent / "format-1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_file_loads_with_its_original_metric(name):
    run, expected = hw.load_run(FIXTURE_DIRECTORY / name), EXPECTED[name]
    assert (run.kind, run.origin) == (Path(name).stem.removesuffix("-partial"), expected["origin"])
    assert run.complete == ("partial" not in name)
    metric = run.to_json()[expected["figure"]]
    first_value = metric["value"] if isinstance(metric, dict) else np.ravel(metric)[0]
    # A calibration is refitted from its readings on loading, and a later release may fit better.
    assert first_value == pytest.approx(expected["first"], rel=0.1 if "calibration" in name else 1e-6)
    assert run.tables()
    assert run.data_table().rows


def test_a_stored_partial_sweep_resumes_to_the_stored_complete_sweep(tmp_path):
    resumed = hw.resume(shutil.copy(FIXTURE_DIRECTORY / "sweep-partial.h5", tmp_path))
    np.testing.assert_allclose(
        resumed.variance, hw.load_run(FIXTURE_DIRECTORY / "sweep.h5").variance, rtol=1e-3
    )


def test_a_stored_partial_run_of_a_virtual_bench_resumes(tmp_path):
    resumed = hw.resume(shutil.copy(FIXTURE_DIRECTORY / "esn_noise-partial.h5", tmp_path))
    assert np.isfinite(resumed.variance).all()
