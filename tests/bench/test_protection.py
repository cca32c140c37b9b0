"""The instruments' own limits, the generator's memory, autozero, and the board's watchdog."""

import time

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.drivers.transport import board_protocol as protocol


def wait_until(predicate, timeout=30):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("drive_range", [[-1.75, 1.75], [0.0, 2.0]])
def test_generator_memory_is_cleared_only_with_the_output_off(
    start_virtual_bench, open_device, noise_free, drive_range
):
    bench = start_virtual_bench("sim:optical", **noise_free, transfer="linear", adc_range=(-1.3, 1.3))
    generator = bench.endpoints["source"].instrument
    generator.memory_depth = 2000
    limits = {"output": [min(drive_range[0], 0), 2.0]}
    device = open_device(bench, limits=limits, neurons={"drive": drive_range})
    for seed in range(12):
        drive = np.random.default_rng(seed).uniform(-1, 1, 400)
        expected = np.interp(drive, (-1, 1), drive_range) / 1.75
        np.testing.assert_allclose(device.neurons.respond(drive), expected, atol=0.007)
    assert 2 < sum("VOL:CLE" in message for message in generator.history) < 8
    assert generator.peak_volts == pytest.approx(drive_range[1], abs=0.002)
    assert not any(":OUTP2 OFF" in message for message in generator.history)


def test_generator_enforces_the_limits_itself(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:optical")
    generator = bench.endpoints["source"].instrument
    generator.receive_bytes(b"FUNC DC;:VOLT:OFFS 0;LIM:HIGH 0.1;LOW -0.1;STAT ON\n")
    device = open_device(bench)
    read_back = device.details["read_back"]["source"]
    assert [float(read_back[f":SOUR1:VOLT:LIM:{name}"]) for name in ("LOW", "HIGH", "STAT")] == [-2, 2, 1]
    assert float(read_back[":SOUR2:VOLT:LIM:HIGH"]) == pytest.approx(3.3, abs=0.01)
    device.neurons.respond([1.0])
    with pytest.raises(hw.InstrumentError, match="-221"):
        device.neurons.station.source.set_value(":SOUR1:VOLT", 10)
    device.neurons.station.source.check_errors()  # the *CLS after an error is not acknowledged
    assert generator.peak_volts == pytest.approx(2)


def test_generator_that_a_killed_program_left_on_ramps_down_within_its_limits(
    start_virtual_bench, open_device
):
    bench = start_virtual_bench("sim:optical", has_stale_settings=False)
    generator = bench.endpoints["source"].instrument
    generator.receive_bytes(
        b"*RST;:OUTP:LOAD INF;:FUNC ARB;:VOLT 2;:VOLT:OFFS 1;LIM:HIGH 2;LOW -0.01;STAT ON\n"
    )
    generator.receive_bytes(b"OUTP ON\n")
    assert generator["limited", 1]
    open_device(bench).close()
    assert (generator["output", 1], generator["offset", 1], list(generator.errors)) == (False, 0, [])


@pytest.mark.parametrize(
    ("source", "max_level", "expected"),
    [
        ("keithley_2450", 1.9, 2),
        ("keithley_2450", 2.0, 5),
        ("keithley_2450", 200.0, np.inf),
        ("keithley_2400", 2.0, 20),
        ("keithley_2400", 50.0, 60),
        ("keithley_2400", 200.0, np.inf),
    ],
)
def test_keithley_gets_the_lowest_overvoltage_protection_that_cannot_clip(
    start_virtual_bench, open_device, source, max_level, expected
):
    bench = start_virtual_bench("sim:memristor", source=source)
    device = open_device(bench, limits={"output": [-1.6, max_level]})
    assert bench.endpoints["source"].instrument.get_protection_level() == expected
    assert ":SOUR:VOLT:PROT" in device.details["read_back"]["source"]


@pytest.mark.parametrize("source", ["keithley_2450", "keithley_2400"])
def test_keithley_refreshes_its_zero_at_the_new_aperture(
    start_virtual_bench, open_device, noise_free, source
):
    bench = start_virtual_bench("sim:memristor", source=source, **noise_free)
    device = open_device(bench)
    assert device.neurons.respond([0.0])[0] == pytest.approx(0, abs=1e-4)
    bench.endpoints["source"].instrument["nplc"] = 0.02
    assert abs(device.neurons.respond([0.0])[0]) > 1e-3


def test_2450_reads_dark_in_an_off_state_that_can_measure(start_virtual_bench, open_device):
    dark = open_device(start_virtual_bench("sim:memristor")).neurons.read_dark(0, 200)
    assert not dark.flags.any()
    assert dark.values.mean() == pytest.approx(0.002, abs=5e-4)


def test_idle_program_keeps_its_board_and_a_silent_one_loses_it(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:serial")
    board, device = bench.endpoints["source"].instrument, open_device(bench, source={"watchdog_timeout": 1.5})
    device.neurons.respond([0.0])
    time.sleep(2)
    assert board.on
    with device.neurons.station.source._lock:  # suspends the keepalive, as a debugger would
        board.history.clear()
        wait_until(lambda: not board.on)
    levels = [int.from_bytes(payload, "little") for code, payload in board.history if code == protocol.LEVEL]
    assert levels[-1] == 0
    assert 0 < -np.diff([2048, *levels]).min() <= 4095 / 20
    with pytest.raises(hw.InstrumentError, match="watchdog"):
        device.neurons.station.source.set_level(1.0)
    with pytest.raises(hw.InstrumentError, match="output is off"):
        device.neurons.respond([1.0])
    assert device.neurons.respond([1.0])[0] == pytest.approx(np.tanh(1.2), abs=0.15)


def test_board_enforces_the_limits_itself(start_virtual_bench, open_device):
    device = open_device(start_virtual_bench("sim:serial"), limits={"output": [0.0, 4.5]})
    assert device.details["read_back"]["source"]["max_code"] == 3685
    with pytest.raises(hw.InstrumentError, match="out of range"):
        device.neurons.station.source._send_request(protocol.LEVEL, (3686).to_bytes(2, "little"))


def test_board_with_an_earlier_sketch_still_runs(start_virtual_bench, open_device, caplog):
    bench = start_virtual_bench("sim:serial")
    board = bench.endpoints["source"].instrument
    execute_request = board._execute_request
    board._execute_request = lambda code, data: execute_request(code.replace(protocol.PROTECT, b"Z"), data)
    assert open_device(bench).neurons.respond([1.0])[0] == pytest.approx(np.tanh(1.2), abs=0.15)
    assert "no watchdog" in caplog.text
