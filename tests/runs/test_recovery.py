"""Recovery from Ctrl-C, kills and full disks, and exclusion of concurrent writers."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys

import filelock
import h5py
import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_name

import hwnoise as hw
from hwnoise.runfile import writer
from hwnoise.runfile.progress import watch_progress


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


@pytest.mark.parametrize(
    ("error", "reason"),
    [(KeyboardInterrupt(), "Ctrl-C"), (hw.InstrumentError("Scope timeout."), "Scope timeout.")],
)
def test_an_interrupted_run_stores_the_reason_and_resumes_to_the_same_bits(
    run_samples, interrupt_after, assert_same_bits, path, error, reason
):
    with interrupt_after(2, error):
        run_samples(path)
    with h5py.File(path) as file:
        assert file["status"][()] == b"partial"
        assert reason in file["log/stop_reason"][()].decode()
        assert np.isfinite(file["samples"]).all(axis=1).tolist() == [True, True, False, False]
    assert "partial: 2 of 4 blocks" in hw.load_run(path).caveats[0]
    resumed = hw.resume(path)
    assert_same_bits(resumed, run_samples())
    assert (resumed.status, resumed.record.stop_reason) == ("complete", "")
    assert "gap of 0:00:0" in resumed.record.events[-1][1]


def test_kills_at_random_times_lose_no_finished_block(repository):
    script = repository / "scripts" / "kill_runs.py"
    process = subprocess.run([sys.executable, script, "2", "sweep"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "2 kills" in process.stdout


def test_a_kill_during_creation_leaves_no_run_file_and_does_not_block_the_next(run_samples, path):
    code = """if True:
        import os, sys
        from hwnoise.runfile import log, record, writer
        writer._write_bytes = lambda *arguments: os._exit(9)
        log.RunLog.create("test", record.Plan({}, {}, {}, 1), 0, {"origin": "emulator"}, sys.argv[1])
    """
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == 9
    assert not path.exists()
    assert run_samples(path).complete
    assert list(path.parent.iterdir()) == [path]


def test_resuming_a_complete_run_changes_no_byte(run_samples, path):
    run_samples(path)
    original_bytes = path.read_bytes()
    assert hw.resume(path).complete
    assert path.read_bytes() == original_bytes


def test_a_live_run_can_be_read_but_not_written_by_another_process(run_samples, cli, path):
    code = """if True:
        import sys, h5py
        from pathlib import Path
        from hwnoise.runfile.log import RunLog
        print(h5py.File(sys.argv[1])["log/done"][()].sum())
        RunLog.reopen(Path(sys.argv[1]))
    """
    processes = []

    def access_live_file(kind, done_count, total_count):
        if done_count == 2:
            processes.append(
                subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
            )
            processes.extend([cli("show", path), cli("resume", path)])

    with watch_progress(access_live_file):
        assert run_samples(path).complete
    second_writer, show, resume = processes
    assert second_writer.stdout == "2\n"
    assert "in progress" in second_writer.stderr
    assert "running: 2 of 4 blocks" in show.stdout
    assert (resume.returncode, "in progress" in resume.stderr) == (2, True)


def test_an_open_reader_does_not_block_resumption(run_samples, interrupt_after, path):
    with interrupt_after(1):
        run_samples(path)
    with h5py.File(path):
        assert hw.resume(path).complete


def test_an_existing_file_is_never_overwritten(run_samples, path):
    path.write_text("user data")
    with pytest.raises(hw.RunFileError, match="already exists"):
        run_samples(path)
    assert path.read_text() == "user data"


def test_the_error_names_a_missing_directory(run_samples, tmp_path):
    with pytest.raises(hw.RunFileError, match=r"directory .*nowhere does not exist"):
        run_samples(tmp_path / "nowhere" / "run.h5")


def test_a_rejected_request_leaves_no_file(run_samples, interrupt_after, path):
    with interrupt_after(0, hw.InputError("No.")):
        run_samples(path)
    assert not list(path.parent.iterdir())


def test_an_oversized_run_is_rejected_with_its_size(run_samples, path):
    with pytest.raises(hw.InputError, match="needs 32 PB of memory"):
        run_samples(sample_count=10**15)
    with pytest.raises(hw.RunFileError, match="needs 32 PB, but its disk has"):
        run_samples(path, sample_count=10**15)
    assert not list(path.parent.iterdir())


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_is_detected_before_the_run_starts(run_samples, path, monkeypatch):
    monkeypatch.setattr(writer, "_write_bytes", raise_disk_full)
    progress_reports = []
    with (
        pytest.raises(hw.RunFileError, match="disk is full"),
        watch_progress(lambda *state: progress_reports.append(state)),
    ):
        run_samples(path)
    assert not progress_reports
    assert not list(path.parent.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may compress or not count blocks")
def test_the_file_is_fully_allocated_before_the_first_block(run_samples, interrupt_after, path):
    with interrupt_after(0):
        run_samples(path, sample_count=100_000)
    assert path.stat().st_blocks * 512 >= 4 * 100_000 * 8


def test_a_disk_that_fills_midway_stops_the_run_and_keeps_its_blocks(
    run_samples, assert_same_bits, path, monkeypatch
):
    device, shutdown_calls = hw.open_device("linear", seed=1), []
    device.cleanup.callback(shutdown_calls.append, True)

    def fill_disk(kind, done_count, total_count):
        if done_count == 2:
            patch.setattr(writer, "_write_bytes", raise_disk_full)
            patch.setattr(os, "fsync", raise_disk_full)

    with monkeypatch.context() as patch, pytest.raises(hw.RunFileError, match="disk is full"):  # noqa: SIM117
        with device, watch_progress(fill_disk):
            run_samples(path, device=device)
    assert shutdown_calls
    assert hw.load_run(path).record.done.tolist() == [True, True, False, False]
    assert_same_bits(hw.resume(path), run_samples())


@pytest.mark.skipif(filelock.FileLock is filelock.SoftFileLock, reason="this system has no native locks")
def test_a_file_system_without_locks_requires_the_fallback_setting(run_samples, path, monkeypatch):
    def raise_no_locks(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "_acquire", raise_no_locks)
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    with pytest.raises(hw.RunFileError, match="HDF5_USE_FILE_LOCKING"):
        run_samples(path)
    monkeypatch.setenv("HDF5_USE_FILE_LOCKING", "FALSE")

    def resume_concurrently(kind, done_count, total_count):
        if done_count == 1:
            with pytest.raises(hw.RunFileError, match="in progress"):
                hw.resume(path)

    with watch_progress(resume_concurrently):
        assert run_samples(path).complete


def test_a_bench_block_is_synced_before_it_is_marked_done(run_samples, path, monkeypatch):
    device, done_counts_at_sync = hw.open_device("linear"), []
    device.origin = "bench"
    monkeypatch.setattr(writer, "_MAX_SYNC_FRACTION", 1.0)
    monkeypatch.setattr(
        os, "fsync", lambda _: done_counts_at_sync.append(hw.load_run(path).record.done.sum())
    )
    run_samples(path, device=device)
    assert done_counts_at_sync == [0, 1, 2, 3, 4]


def test_an_interruption_disables_outputs_even_if_the_device_stays_open(run_samples, interrupt_after, path):
    device, shutdown_calls = hw.open_device("linear"), []

    @contextlib.contextmanager
    def record_error():
        try:
            yield
        except BaseException:
            shutdown_calls.append(True)
            raise

    device.guard = record_error
    with interrupt_after(1):
        run_samples(path, device=device)
    with interrupt_after(2):
        hw.resume(path, device)
    assert shutdown_calls == [True, True]


def test_the_log_stores_read_back_values_and_a_rejected_run_skips_preparation(run_samples, path):
    device = hw.open_device("linear")
    device.prepare = lambda: device.details.update(read_back="2 V")
    with pytest.raises(hw.RunFileError):
        run_samples(path.parent, device=device)
    assert "read_back" not in device.details
    assert run_samples(path, device=device).record.device["read_back"] == "2 V"


def test_a_different_device_is_rejected_and_the_file_is_unchanged(run_samples, interrupt_after, path):
    with interrupt_after(1):
        run_samples(path)
    original_bytes = path.read_bytes()
    with pytest.raises(hw.InputError, match=r"differs .* neurons"):
        hw.resume(path, hw.open_device("linear", d_a=0.5))
    assert path.read_bytes() == original_bytes


def test_resumption_on_a_different_processor_is_logged(run_samples, interrupt_after, path, caplog):
    with interrupt_after(1):
        run_samples(path)
    with h5py.File(path, "r+") as file:
        file.attrs["versions"] = file.attrs["versions"].replace(get_host_cpu_name(), "pentium")
    assert "pentium to " in hw.resume(path).record.events[-1][1]
    assert "last digits may differ" in caplog.text


def test_a_repacked_file_loads_but_is_not_written_to(run_samples, interrupt_after, path):
    with interrupt_after(1):
        run_samples(path)
    with h5py.File(shutil.copy(path, path.with_name("packed.h5")), "r+") as file:
        done = file["log"].pop("done")[()]
        file.create_dataset("log/done", data=done, compression="gzip")
    assert hw.load_run(path.with_name("packed.h5")).status == "partial"
    with pytest.raises(hw.RunFileError, match="repacked"):
        hw.resume(path.with_name("packed.h5"))
