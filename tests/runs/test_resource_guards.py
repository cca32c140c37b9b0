import subprocess
import sys

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.cli import app
from hwnoise.core.errors import RunFileError
from hwnoise.report.export import check_export_path, write_csv


def write_readings(path, seed, header="drive,response"):
    drive = np.linspace(0, 1, 9).repeat(50)
    columns = np.c_[drive, drive + 0.01 * np.random.default_rng(seed).normal(size=len(drive))]
    np.savetxt(
        path, np.c_[columns, drive * 0][:, : header.count(",") + 1], "%.5f", ",", header=header, comments=""
    )
    return path


def test_export_never_overwrites_an_input(tmp_path, monkeypatch, capsys):
    paths = [write_readings(tmp_path / name, seed) for seed, name in enumerate(["scope.csv", "second.csv"])]
    contents = [path.read_bytes() for path in paths]
    hw.calibrate_file(paths, out=tmp_path / "scope.h5")
    for options in ([], ["--out", str(paths[1])]):
        monkeypatch.setattr(
            sys, "argv", ["hwnoise", "export", str(tmp_path / "scope.h5"), "--force", *options]
        )
        with pytest.raises(SystemExit, match="2"):
            app.main()
        assert "never overwritten" in " ".join(capsys.readouterr().err.split())
    assert [path.read_bytes() for path in paths] == contents


def test_an_earlier_export_is_replaced_unless_it_is_the_input(tmp_path):
    input_path = write_readings(tmp_path / "readings.csv", 0, "drive,response,origin")
    result = hw.calibrate_file(input_path)
    with (tmp_path / "export.csv").open("w", encoding="utf-8") as stream:
        write_csv(result, stream)
    check_export_path(result, tmp_path / "export.csv")
    with pytest.raises(RunFileError, match="may be an input"):
        check_export_path(result, input_path)


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
def test_a_job_above_the_address_space_limit_is_rejected_with_its_size():
    code = (
        "import psutil, resource; from hwnoise.runfile.storage import check_memory\n"
        "limit = psutil.Process().memory_info().vms + 100_000_000\n"
        "resource.setrlimit(resource.RLIMIT_AS, (limit, limit))\n"
        "check_memory(70_000_000, 'The small job'); check_memory(200_000_000, 'The large job')"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InputError: The large job needs 200 MB of memory" in process.stderr


def test_an_unchecked_allocation_failure_is_one_error_line(monkeypatch, capsys):
    monkeypatch.setattr(app, "app", lambda: np.empty(2**60, np.uint8))
    with pytest.raises(SystemExit, match="2"):
        app.main()
    assert "out of memory; reduce its size. Unable to allocate" in capsys.readouterr().err
