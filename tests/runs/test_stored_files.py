"""Run files and twins that a release wrote. They are never regenerated: every later release reads them."""

import io
import shutil
import tomllib
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.core.entry_points import list_entry_points
from hwnoise.core.settings import Settings
from hwnoise.device.twin import Twin
from hwnoise.experiments.registry import find_result_type
from hwnoise.report.describe import describe_run
from hwnoise.report.export import write_csv

TESTS_DIRECTORY = Path(__file__).parents[1]
TWIN_PATHS = sorted(TESTS_DIRECTORY.glob("*/stored/*twin*.toml"))


def test_every_registered_kind_has_a_complete_stored_run(stored_runs):
    result_types = map(find_result_type, list_entry_points("experiment"))
    kinds = {item.kind for item in result_types if item.__module__.startswith("hwnoise.")}
    assert {run.kind for run in stored_runs.values() if run.complete} == kinds


def test_a_stored_run_is_tabulated_and_exported(stored_run):
    write_csv(stored_run, stream := io.StringIO())
    assert describe_run(stored_run)
    assert stored_run.origin in stored_run._repr_html_()
    if stored_run.complete:
        assert any(table.rows for table in stored_run.tables())
        assert len(stream.getvalue().splitlines()) > 1


def test_every_model_table_is_in_a_stored_twin():
    tables = {
        name
        for name, field in Twin.model_fields.items()
        if any(isinstance(item, type) and issubclass(item, Settings) for item in get_args(field.annotation))
    }
    stored_tables = {name for path in TWIN_PATHS for name in tomllib.loads(path.read_text("utf-8"))}
    assert {"neurons", "array"} <= tables <= stored_tables


@pytest.mark.parametrize("path", TWIN_PATHS, ids=lambda path: path.stem)
def test_a_stored_twin_opens_and_is_written_back_unchanged(path):
    twin = Twin.parse(tomllib.loads(path.read_text("utf-8")))
    assert Twin.parse(tomllib.loads(twin.to_toml())).to_dict() == twin.to_dict()
    with hw.open_device(path, seed=1) as device:
        assert device.origin == "emulator"


def test_a_stored_array_run_resumes_with_its_sqlite_log(tmp_path):
    for source_path in TESTS_DIRECTORY.glob("arrays/stored/array_calibration-partial.h5*"):
        shutil.copy(source_path, tmp_path)
    path = tmp_path / "array_calibration-partial.h5"
    stored_writes = [item.arrays["volts"] for item in hw.read_array_log(path).iterate_operations("write")]
    assert stored_writes

    assert hw.resume(path).complete
    writes = [item.arrays["volts"] for item in hw.read_array_log(path).iterate_operations("write")]
    assert len(writes) > len(stored_writes)
    np.testing.assert_array_equal(np.hstack(writes[: len(stored_writes)]), np.hstack(stored_writes))
