"""The guard process switches outputs off after its parent has died, and only those that are still its own."""

import contextlib
import json
import os
import signal
import sys
import threading

import numpy as np
import psutil
import pytest
import tomli_w

import hwnoise as hw
from hwnoise.drivers.bench.recovery import _build_instrument_keys
from hwnoise.drivers.guard.ownership import Claim

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

PROGRAM = """
import os, sys, threading, time, hwnoise as hw
def run_experiment():
    with hw.open_device("bench.toml") as device:
        device.neurons.respond([0.5])
        print("on")
        if sys.argv[1] == "crash":
            sys.stdin.readline()
            os._exit(1)
        if sys.argv[1] == "idle":
            time.sleep(600)
        while True:
            hw.esn_noise_study(device, neurons=10, steps=20000, repeats=10)
if sys.argv[1] == "thread":
    thread = threading.Thread(target=run_experiment)
    thread.start()
    thread.join()
else:
    run_experiment()
"""


@pytest.fixture
def find_guard(guard_directory):
    """A function that returns the guard process of the only claim."""

    def read_claim():
        (path,) = guard_directory.glob("*.json")
        return psutil.Process(json.loads(path.read_text())["guard_pid"])

    return read_claim


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_killed_run_is_ramped_down_in_reverse_order(
    start_virtual_bench,
    start_program,
    record_levels,
    list_live_outputs,
    wait_until,
    find_guard,
    guard_directory,
):
    bench = start_virtual_bench("sim:optical")
    bench.file["neurons"] |= {"drive": [0.0, 2.0]}
    bench.file["limits"] |= {"ramp_step": 0.1}
    levels, program = record_levels(bench), start_program(PROGRAM, "loop", bench=bench)
    guard, laser = find_guard(), bench.control_endpoints["laser"].instrument
    assert list_live_outputs(bench) == ["source", "bias_supply", "laser"]
    laser.history.clear()
    for process in [*psutil.Process(program.pid).children(recursive=True), program]:
        process.kill()
    wait_until(lambda: has_ended(guard))
    assert list_live_outputs(bench) == []
    np.testing.assert_allclose(levels[-11:], np.linspace(1, 0, 11), atol=1e-6)
    powers = [float(command.split()[1]) for command in laser.history if command.startswith(":POW ")]
    np.testing.assert_allclose(powers, np.linspace(0.009, 0, 10), atol=1e-12)
    outputs = [line.split()[4] for line in (guard_directory / "guard.log").read_text().splitlines()]
    assert outputs == ["source", "controls.laser_power", "controls.bias_voltage"]


@pytest.mark.parametrize(
    ("name", "settings", "scenario"),
    [
        ("sim:memristor", {"source": "keithley_2400"}, "crash"),
        ("sim:serial", {}, "idle"),
        ("sim:optical", {}, "thread"),
        pytest.param("sim:optical", {"transport": "vxi11"}, "group", marks=posix_only),
    ],
)
def test_outputs_go_off_however_the_program_ends(
    start_virtual_bench, start_program, list_live_outputs, wait_until, find_guard, name, settings, scenario
):
    bench = start_virtual_bench(name, **settings)
    program = start_program(PROGRAM, scenario, bench=bench)
    guard = find_guard()
    assert "source" in list_live_outputs(bench)
    if scenario == "crash":
        program.stdin.close()
    elif scenario == "group":
        os.killpg(program.pid, signal.SIGKILL)
    else:
        program.terminate() if scenario == "thread" else program.kill()
    wait_until(lambda: has_ended(guard))
    assert list_live_outputs(bench) == []


def test_guard_never_touches_an_instrument_that_another_run_has_taken(
    start_virtual_bench, start_program, list_live_outputs, wait_until, find_guard
):
    bench = start_virtual_bench("sim:optical")
    program = start_program(PROGRAM, "idle", bench=bench)
    guard, laser = find_guard(), bench.control_endpoints["laser"].instrument
    with Claim() as claim:
        claim.take_instruments(_build_instrument_keys(bench.file["instruments"]["laser"]))
        laser.history.clear()
        program.kill()
        wait_until(lambda: has_ended(guard))
    assert (list_live_outputs(bench), list(laser.history)) == (["laser"], [])


def test_next_run_waits_for_the_guard_and_is_not_switched_off(
    start_virtual_bench, start_program, list_live_outputs, find_guard, tmp_path, caplog
):
    bench = start_virtual_bench("sim:optical")
    bench.file["limits"]["ramp_wait"] = 0.1
    program = start_program(PROGRAM, "idle", bench=bench)
    guard = find_guard()
    program.kill()
    program.wait()
    with hw.open_device(tmp_path / "bench.toml") as device:
        assert has_ended(guard)
        assert list_live_outputs(bench) == []
        assert device.neurons.respond([1.0])[0] == pytest.approx(1, abs=0.2)
    assert "is on" not in caplog.text


def test_guard_skips_a_replaced_instrument_and_continues_after_an_unreachable_one(
    start_virtual_bench, start_program, list_live_outputs, wait_until, find_guard
):
    bench = start_virtual_bench("sim:optical")
    program = start_program(PROGRAM, "idle", bench=bench)
    guard, source = find_guard(), bench.endpoints["source"]
    schedule_reply, source.schedule_reply = source.schedule_reply, lambda reply: [(0.0, None)]
    bench.control_endpoints["bias_supply"].instrument.identity = "hwnoise,Bias supply,2,1"
    program.kill()
    wait_until(lambda: list_live_outputs(bench) == ["source", "bias_supply"])
    source.schedule_reply = schedule_reply
    wait_until(lambda: has_ended(guard))
    assert list_live_outputs(bench) == ["bias_supply"]


def test_closing_ends_the_guard_and_releases_the_claim(
    start_virtual_bench, wait_until, find_guard, guard_directory, tmp_path
):
    bench, path = start_virtual_bench("sim:serial"), tmp_path / "bench.toml"
    path.write_text(tomli_w.dumps(bench.file))
    with hw.open_device(path):
        guard = find_guard()
        assert not has_ended(guard)
    wait_until(lambda: has_ended(guard))
    assert not list(guard_directory.glob("*.json"))
    assert (guard_directory / "guard.log").read_text() == ""


def test_run_continues_with_a_warning_if_its_guard_has_ended(
    start_virtual_bench, wait_until, find_guard, tmp_path, caplog
):
    bench, path = start_virtual_bench("sim:serial"), tmp_path / "bench.toml"
    path.write_text(tomli_w.dumps(bench.file))
    with hw.open_device(path) as device:
        device.prepare()
        (guard := find_guard()).kill()
        wait_until(lambda: has_ended(guard))
        device.neurons.respond([0.0])
    assert "outputs will stay on if this program is killed" in caplog.text


def test_no_output_goes_on_if_the_guard_cannot_load_the_drivers(
    start_virtual_bench, list_live_outputs, tmp_path, monkeypatch
):
    bench, path = start_virtual_bench("sim:serial"), tmp_path / "bench.toml"
    path.write_text(tomli_w.dumps(bench.file))
    (tmp_path / "numpy.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    with hw.open_device(path) as device:
        with pytest.raises(hw.InstrumentError, match=r"guard process did not start \(see .*guard\.log"):
            device.neurons.respond([0.0])
        assert list_live_outputs(bench) == []


def test_bench_does_not_open_if_its_guard_cannot_start(start_virtual_bench, tmp_path, monkeypatch):
    bench, path = start_virtual_bench("sim:serial"), tmp_path / "bench.toml"
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    path.write_text(tomli_w.dumps(bench.file))
    with pytest.raises(hw.InstrumentError, match="guard = false"):
        hw.open_device(path)
    path.write_text(tomli_w.dumps(bench.file | {"guard": False}))
    hw.open_device(path).close()


def test_emergency_stop_of_callables_runs_after_a_kill_even_if_a_forked_child_lives(
    start_program, wait_until, tmp_path
):
    program = start_program("""
import os, pathlib, sys, hwnoise as hw
def stop_outputs():
    pathlib.Path("stopped").touch()
options = {"limits": (0, 1), "drive": (0, 1), "slot_time": 1e-4}
device = hw.bench_from_callables(float, float, emergency_stop=stop_outputs, **options)
device.neurons.respond([0.0])
if not hasattr(os, "fork") or os.fork():
    print("on")
sys.stdin.read()
os._exit(0)
""")
    assert not (tmp_path / "stopped").exists()
    program.kill()
    wait_until((tmp_path / "stopped").exists)


def test_emergency_stop_that_holds_a_connection_is_rejected():
    lock, options = threading.Lock(), {"limits": (0, 1), "drive": (0, 1), "slot_time": 1e-4}
    with pytest.raises(hw.InputError, match="emergency_stop cannot be pickled"):
        hw.bench_from_callables(float, float, emergency_stop=lambda: lock.release(), **options)


@pytest.mark.parametrize(
    ("first", "second", "identity", "is_same"),
    [
        ("TCPIP::localhost::5025::SOCKET", "tcpip0::127.0.0.1::5025::SOCKET ", "", True),
        ("GPIB::24", "GPIB0::24::INSTR", "", True),
        ("GPIB0::24::INSTR", "GPIB1::24::INSTR", "", False),
        ("GPIB0::24::INSTR", "ASRL3::INSTR", "KEITHLEY,MODEL 2400,1234567,C30", True),
        ("GPIB0::24::INSTR", "GPIB0::25::INSTR", "HEWLETT-PACKARD,E3631A,0,2.1", False),
    ],
)
def test_instrument_is_recognised_by_its_address_or_its_serial_number(first, second, identity, is_same):
    keys = [set(_build_instrument_keys({"address": address}, identity)) for address in (first, second)]
    assert bool(keys[0] & keys[1]) == is_same
