import csv
import os
from pathlib import Path

import pytest

import hwnoise as hw

DIRECTORY = Path(os.environ.get("HWNOISE_REFERENCE_DATA", "missing"), "lab-files")
pytestmark = pytest.mark.skipif(not DIRECTORY.is_dir(), reason="HWNOISE_REFERENCE_DATA has no lab-files")
LINES = (DIRECTORY / "expected.tsv").read_text("utf-8").splitlines() if DIRECTORY.is_dir() else []


@pytest.mark.parametrize("expected", list(csv.DictReader(LINES, delimiter="\t")), ids=lambda row: row["name"])
def test_lab_file_has_the_expected_rows_mean_and_unit(expected):
    table = hw.read_table(DIRECTORY / expected["name"])
    aliases = {"first channel": table.columns[1], "all pixels": "intensity"}
    column = aliases.get(expected["column"], expected["column"])
    assert len(table) == int(expected["row_count"])
    assert table[column].mean() == pytest.approx(float(expected["mean"]), rel=1e-6)
    if expected["unit"]:
        assert table.attrs["units"][column] == expected["unit"]
