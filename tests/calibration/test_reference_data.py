"""Third-party measurements and instrument exports."""

import pytest

import hwnoise as hw


@pytest.mark.parametrize(
    ("name", "row_count", "column", "first", "last"),
    [
        ("rigol_ds1054z.csv", 1200, "CH1", 3.28, 4.08),
        ("rigol_ds1102e.csv", 600, "CH1", 4.4, -1.36),
        ("keysight_infiniivision.csv", 2000, "1", -4.0201005e-4, -2.0100502e-4),
        ("kickstart_vo2_sweep.csv", 419, "SMU-1 Current (A)", 2.01e-05, 2.00e-05),
        ("thorlabs_opm_semicolon.csv", 345, "Irradiance (W/cm²)", 3.4753e-07, 3.4603e-07),
        ("labview_decimal_comma.lvm", 10, "Excitation (Trigger)", 0.914018, 0.680572),
        ("labview_comments_latin1.lvm", 9, "Pressão ABS. (MPa)", 1.833787, 1.717152),
    ],
)
def test_instrument_export_is_parsed(reference_data, name, row_count, column, first, last):
    table = hw.read_table(reference_data / "exports" / name)
    assert (len(table), table.attrs["remarks"]) == (row_count, [])
    assert table[column].iloc[[0, -1]].tolist() == pytest.approx([first, last], rel=1e-9)


def test_ccd_matches_emva_reference_values(validation_script, reference_data):
    assert [check for check in validation_script.check_ccd(reference_data) if not check.passed] == []


def test_ccd_without_dark_row_requires_dark_level(reference_data, tmp_path):
    header, _, *illuminated = (reference_data / "noise" / "ccd_levels.csv").read_text().splitlines()
    (tmp_path / "no_dark.csv").write_text("\n".join([header, *illuminated]))
    with pytest.raises(hw.InputError, match="--dark"):
        hw.calibrate_file(tmp_path / "no_dark.csv")
    assert hw.calibrate_file(tmp_path / "no_dark.csv", dark=14.715).d_a.value == pytest.approx(9.45, rel=0.05)


def test_twins_reproduce_rram_traces(validation_script, reference_data, tmp_path):
    # One trace's variance has a relative error near 100%, so fewer traces cannot test it to 15%.
    checks = validation_script.check_rram_traces(reference_data, tmp_path, trace_count=400)
    assert [check for check in checks if not check.passed] == []


def test_twin_reproduces_rram_relaxation(validation_script, reference_data, tmp_path):
    assert [
        check
        for check in validation_script.check_rram_relaxation(reference_data, tmp_path)
        if not check.passed
    ] == []
