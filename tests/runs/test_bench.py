"""Resumes and sweeps on a virtual bench, through the real drivers."""

import numpy as np
import pytest
import tomli_w

import hwnoise as hw
from hwnoise.device.keys import KeySource
from hwnoise.runfile.log import RunLog
from hwnoise.virtual.benches import serve

SETTINGS = {"neurons": 32, "steps": 12, "repeats": 32}


def run_noise_study(path, name="sim:optical"):
    with hw.open_device(name, seed=1) as device:
        return hw.esn_noise_study(device, **SETTINGS, out=path)


def test_resume_logs_the_gap_and_restarts_the_interrupted_sequence(interrupt_after, tmp_path):
    with interrupt_after(2):
        run_noise_study(tmp_path / "run.h5")
    resumed = hw.resume(tmp_path / "run.h5")
    stop_event, resume_event, restart_event = (text for _, text in resumed.record.events)
    assert "Ctrl-C" in stop_event
    assert "gap" in resume_event
    assert "starts again" in restart_event
    assert np.isfinite(resumed.states).all()


def test_a_different_instrument_is_rejected_before_any_write(interrupt_after, cli, tmp_path):
    with interrupt_after(2):
        run_noise_study(tmp_path / "run.h5")
    original_bytes = (tmp_path / "run.h5").read_bytes()
    process = cli("resume", tmp_path / "run.h5", "--device", "sim:optical", "--set", "meter=rigol_ds1000z")
    assert process.returncode == 2
    assert "as its meter, but that is now RIGOL" in process.stderr
    assert (tmp_path / "run.h5").read_bytes() == original_bytes


def run_gamma_sweep(path, name):
    return hw.sweep("esn_noise", name, {"gamma": [0.2, 0.8]}, settings=SETTINGS | {"steps": 2}, out=path)


@pytest.mark.parametrize("start_run", [run_noise_study, run_gamma_sweep])
def test_the_same_instruments_at_new_addresses_finish_the_run(start_run, interrupt_after, cli, tmp_path):
    bench_file = tmp_path / "bench.toml"
    with serve("sim:optical", KeySource(1), {}) as bench:
        bench_file.write_text(tomli_w.dumps(bench.file))
        with interrupt_after(1):
            start_run(tmp_path / "run.h5", bench_file)
    with serve("sim:optical", KeySource(2), {}) as bench:
        bench_file.write_text(tomli_w.dumps(bench.file))
        process = cli("resume", tmp_path / "run.h5", "--device", bench_file)
    assert process.returncode == 0, process.stderr
    assert hw.load_run(tmp_path / "run.h5").complete


def run_mixed_sweep(**options):
    grid = {"device": ["sim:optical", "optical"], "gamma": [0.2, 0.8]}
    return hw.sweep("esn_noise", grid=grid, settings=SETTINGS, seed=1, **options)


@pytest.mark.parametrize("parallel_options", [{"workers": 2}, {"scheduler": object()}])
def test_a_bench_sweep_rejects_workers_and_schedulers(parallel_options):
    with pytest.raises(hw.InputError, match="never shared"):
        run_mixed_sweep(**parallel_options)


def test_a_sweep_stores_the_raw_readings_of_an_interrupted_point(cli, tmp_path, monkeypatch):
    finish = RunLog.finish

    def finish_then_disconnect(log, *blocks):
        finish(log, *blocks)
        if log.record.path.name == "point-000001.h5":
            raise hw.InstrumentError("The scope is disconnected.")

    with monkeypatch.context() as patch:
        patch.setattr(RunLog, "finish", finish_then_disconnect)
        with pytest.raises(hw.InstrumentError):
            run_mixed_sweep(out=tmp_path / "run.h5")
    partial = hw.load_run(tmp_path / "run.h5")
    assert partial.record.done.tolist() == [True, False, False, False]
    assert partial.point(0, 1).record.done.sum() == 1

    result = hw.resume(tmp_path / "run.h5")
    assert np.isfinite(result.point(0, 1).states).all()
    assert result.point(0, 1).mean_variance == result.mean_variance[0, 1]
    csv_lines = cli("export", tmp_path / "run.h5", "--out", "-").stdout.splitlines()
    assert [row.rpartition(",")[2] for row in csv_lines[1:]] == ["virtual bench"] * 2 + ["emulator"] * 2
