import concurrent.futures
import gc
import threading

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.device.keys import KeySource
from hwnoise.virtual.benches import connect_bench
from hwnoise.virtual.server.scpi_syntax import ScpiError

SOURCES = {
    "33500B": ("sim:optical", {}),
    "2450": ("sim:memristor", {}),
    "2400": ("sim:memristor", {"source": "keithley_2400"}),
    "board": ("sim:serial", {}),
}


def get_source(bench):
    return bench.endpoints["source"].instrument


def is_on(bench):
    source = get_source(bench)
    return (
        source.on
        if hasattr(source, "on")
        else any(source["output", k + 1] for k in range(source.channel_count))
    )


@pytest.mark.parametrize("source", SOURCES)
def test_output_is_on_only_between_first_use_and_close(
    record_levels, start_virtual_bench, open_device, source
):
    bench = start_virtual_bench(SOURCES[source][0], **SOURCES[source][1])
    levels = record_levels(bench)
    device = open_device(bench)
    device.describe()
    assert levels == [0]
    assert not is_on(bench)
    assert not any("READ?" in message or "MEAS" in message for message in map(str, get_source(bench).history))
    device.neurons.respond([0.5])
    assert is_on(bench) or source == "2450"  # whose sweep ends with the output off
    device.close()
    assert not is_on(bench)
    assert not getattr(get_source(bench), "errors", None)
    with pytest.raises(hw.InputError, match="closed"):
        device.neurons.respond([0.5])


@pytest.mark.parametrize("source", ["33500B", "2400", "board"])
def test_output_ramps_up_and_down(record_levels, start_virtual_bench, open_device, source):
    bench = start_virtual_bench(SOURCES[source][0], **SOURCES[source][1])
    levels = record_levels(bench)
    device = open_device(bench, neurons={"drive": [0.5, 1.5]}, limits={"ramp_step": 0.1})
    device.neurons.respond([0.0])
    with pytest.raises(KeyError), device:
        raise KeyError
    assert max(levels) == pytest.approx(1, abs=0.002)
    assert levels[-1] == 0
    assert np.abs(np.diff(levels)).max() < 0.102


def test_2450_whose_sweeps_end_with_the_output_off_ramps_within_each(
    record_levels, start_virtual_bench, open_device, noise_free
):
    bench = start_virtual_bench("sim:memristor", **noise_free)
    bursts, observe = [], bench.circuit.sample_burst
    bench.circuit.sample_burst = lambda burst, times: bursts.append(burst) or observe(burst, times)
    levels = record_levels(bench)
    device = open_device(bench, neurons={"drive": [0.39, 0.41]}, limits={"ramp_step": 0.05})
    for _ in range(2):
        response = device.neurons.respond([-1.0, 0.0, 1.0])
        np.testing.assert_allclose(response, np.sinh([0.975, 1, 1.025]) / np.sinh(1), atol=1e-3)
        assert np.abs(np.diff([0, *bursts[-1].levels, 0])).max() <= 0.0501
    assert levels == [0]
    device.close()
    with pytest.raises(hw.InputError, match=r"fill all \d+ slots"):
        open_device(bench, neurons={"slot_time": 1.0})


@pytest.mark.parametrize("source", ["33500B", "2450", "2400"])
def test_output_found_on_is_unchanged_until_a_run_ramps_it_down(
    record_levels, start_virtual_bench, open_device, source, caplog
):
    bench = start_virtual_bench(SOURCES[source][0], has_stale_settings=False, **SOURCES[source][1])
    instrument = get_source(bench)
    instrument["output", 1] = True
    if source != "33500B":
        instrument["function"], instrument["level"] = "VOLT", 5.0
    instrument.update_outputs()
    levels = record_levels(bench)
    device = open_device(bench)
    assert levels == [5.0]
    assert all(message.endswith("?") for message in instrument.history)
    assert "is on" in caplog.text
    device.neurons.respond([0.0])
    descent = levels[: levels.index(0) + 1]
    assert np.abs(np.diff(descent)).max() <= 0.41


def test_generator_set_for_50_ohm_does_not_double_the_drive(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:optical")
    assert get_source(bench)["load", 1] == 50
    bursts = []
    bench.circuit.trigger_inputs.append(bursts.append)
    open_device(bench).neurons.respond([1.0, -1.0])
    assert (bursts[0].levels.min(), bursts[0].levels.max()) == pytest.approx((-1.75, 1.75))


@pytest.mark.parametrize("source", SOURCES)
def test_level_beyond_the_limits_is_rejected_before_anything_is_sent(
    start_virtual_bench, open_device, source
):
    bench = start_virtual_bench(SOURCES[source][0], **SOURCES[source][1])
    device = open_device(bench)
    message_count, station = len(get_source(bench).history), device.neurons.station
    attempts = [
        lambda: device.neurons.respond([0.0, 1.5]),
        lambda: station.play_levels(np.array([0.0, 5.01])),
        lambda: station.source.set_level(np.nan),
        lambda: station.source.switch_on(-2.01),
    ]
    for attempt in attempts:
        with pytest.raises(hw.InputError):
            attempt()
    assert len(get_source(bench).history) == message_count


def test_rounding_to_a_dac_code_stays_within_the_limits(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:serial")
    bursts, observe = [], bench.circuit.sample_burst
    bench.circuit.sample_burst = lambda burst, times: bursts.append(burst) or observe(burst, times)
    open_device(bench, limits={"output": [0, 4.5]}).neurons.respond([1.0])
    assert 4.498 < bursts[0].levels.max() <= 4.5


@pytest.mark.parametrize("source", ["2450", "2400"])
def test_compliance_that_does_not_read_back_keeps_the_output_off(start_virtual_bench, open_device, source):
    bench = start_virtual_bench(SOURCES[source][0], **SOURCES[source][1])
    device = open_device(bench)
    unit = get_source(bench)
    unit["compliance"] = 0.5
    with pytest.raises(hw.InstrumentError, match=r"at \+5\.0+E-01, expected 0.001"):
        device.neurons.respond([0.0])
    assert not any(message in (":OUTP ON", ":INIT") for message in unit.history)


def test_source_that_was_switched_to_current_manually_stays_off(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:memristor")
    device = open_device(bench)
    get_source(bench)["function"] = "CURR"
    with pytest.raises(hw.InstrumentError, match="SOUR:FUNC at CURR"):
        device.neurons.respond([0.0])
    assert not {":OUTP ON", ":INIT"} & set(get_source(bench).history)  # a sweep also enables the output


@pytest.mark.parametrize("level", [1e-9, np.float32(1.25e-7), np.float64(-0.123456789), 1.9])
def test_small_setpoints_keep_their_digits(start_virtual_bench, open_device, level):
    bench = start_virtual_bench("sim:memristor")
    open_device(bench).neurons.station.source.set_level(level)
    assert get_source(bench)["level"] == pytest.approx(level, rel=1e-8, abs=0)


def test_unresponsive_meter_does_not_keep_the_source_on(start_virtual_bench, open_device, short_timeout):
    bench = start_virtual_bench("sim:optical")
    device = open_device(bench)
    device.neurons.respond([0.0])
    bench.endpoints["meter"].schedule_reply = lambda reply: []
    with short_timeout(device.neurons.station.meter), pytest.raises(hw.InstrumentError, match="meter"):
        device.neurons.respond([0.0])
    assert not is_on(bench)


def test_unresponsive_source_is_still_sent_off_and_the_user_is_warned(
    start_virtual_bench, open_device, short_timeout, caplog
):
    bench = start_virtual_bench("sim:optical")
    device = open_device(bench)
    device.neurons.respond([0.0])
    bench.endpoints["source"].schedule_reply = lambda reply: []
    with short_timeout(device.neurons.station.source), pytest.raises(hw.InstrumentError, match="source"):
        device.neurons.respond([0.0])
    with (
        short_timeout(device.neurons.station.source),
        pytest.raises(hw.InstrumentError, match="switch it off manually"),
    ):
        device.close()
    assert not is_on(bench)
    assert "switch it off manually" in caplog.text


def test_lost_reply_never_repeats_a_write_pulse(start_virtual_bench, open_device, short_timeout):
    bench = start_virtual_bench("sim:memristor")
    device, cell = open_device(bench), get_source(bench).cell
    deliver_normally = bench.endpoints["source"].schedule_reply
    dropped_replies = []

    def drop_second_pulse_reply(reply):
        if len(cell.pulses) == 2 and not dropped_replies:
            dropped_replies.append(reply)
            return []
        return deliver_normally(reply)

    bench.endpoints["source"].schedule_reply = drop_second_pulse_reply
    with short_timeout(device.neurons.station.source), pytest.raises(hw.InstrumentError):
        device.synapses.cells.write(np.array([0.9]), 0)
    assert len(cell.pulses) == 2
    assert not is_on(bench)


@pytest.mark.parametrize("source", ["2450", "2400"])
def test_rejected_list_does_not_replay_the_last_pulse(start_virtual_bench, open_device, source):
    bench = start_virtual_bench(SOURCES[source][0], **SOURCES[source][1])
    device, unit = open_device(bench), get_source(bench)
    device.synapses.cells.write(np.array([0.5]), 0)
    pulses = len(unit.cell.pulses)

    def raise_error(*arguments):
        raise ScpiError(-223, "Too much data")

    unit._parse_list = raise_error
    with pytest.raises(hw.InstrumentError, match="-223"):
        device.synapses.cells.write(np.array([0.5]), 0)
    assert len(unit.cell.pulses) == pulses


def test_pulses_are_capped_and_the_miss_is_reported(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:memristor")
    device = open_device(bench, synapses={"set_voltage": [0.71, 0.8], "max_pulses": 9})
    stored = device.synapses.cells.write(np.array([1.0]), 0)
    pulses = get_source(bench).cell.pulses
    assert len(pulses) == 9
    assert max(pulses) <= 0.8
    assert stored.values()[0] < 0.4
    assert "1 of 1 writes missed" in stored.note


def test_unreferenced_device_is_switched_off_once_nothing_can_drive_it(start_virtual_bench):
    bench = start_virtual_bench("sim:memristor", source="keithley_2400")
    cells = connect_bench("bench", bench, KeySource(0)).synapses.cells
    gc.collect()
    cells.write(np.array([0.5]), 0)
    assert is_on(bench)
    del cells
    assert not is_on(bench)


def test_closing_ends_another_threads_step_at_its_next_point():
    levels, started = [], threading.Event()
    options = {"limits": (0, 1), "drive": (0, 1), "slot_time": 1e-3, "ramp_wait": 0}
    device = hw.bench_from_callables(levels.append, lambda: started.set() or 0.0, **options)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        step = pool.submit(device.neurons.respond, np.ones(20_000))
        started.wait()
        device.close()
    assert isinstance(step.exception(), hw.InputError)
    assert levels[-1] == 0


@pytest.mark.parametrize("source", ["2450", "2400"])
def test_opening_neither_connects_the_device_nor_clears_the_buffer(start_virtual_bench, open_device, source):
    bench = start_virtual_bench(SOURCES[source][0], **SOURCES[source][1])
    unit = get_source(bench)
    unit["off_state"] = "HIMP"
    open_device(bench).close()
    assert (unit["off_state"], unit["terminals"]) == ("HIMP", "REAR")
    assert not any("TRAC" in message for message in unit.history)


def test_spurious_trigger_during_a_ramp_stays_within_the_limits(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:optical")
    generator, lows = get_source(bench), []
    device = open_device(bench, limits={"output": [0, 2]}, neurons={"drive": [0, 2]})
    set_offset = generator.set_offset

    def record_low_level(volts):
        set_offset(volts)
        lows.append(float(generator.query_low_level()))

    generator.set_offset = record_low_level
    device.neurons.respond([0.0])
    device.close()
    assert len(lows) > 20
    assert min(lows) >= -0.001


def test_interrupt_between_steps_switches_off_an_open_device(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:optical")
    device, reservoir = open_device(bench), hw.Reservoir(w_in=[1.0], w_res=[[0.0]])
    sequence = device.neurons.start(0, 1, 1)
    step = sequence.step

    def step_and_interrupt(drive):
        step(drive)
        assert is_on(bench)
        raise KeyboardInterrupt

    sequence.step = step_and_interrupt
    with pytest.raises(KeyboardInterrupt):
        sequence.run(reservoir, [0.0])
    assert not is_on(bench)
    assert device.neurons.respond([1.0])[0] == pytest.approx(1, abs=0.2)


def test_guard_switches_off_an_open_device_after_a_failure_outside_the_drivers(
    start_virtual_bench, open_device
):
    bench = start_virtual_bench("sim:optical")
    device = open_device(bench)
    with device.guard():
        device.neurons.respond([0.0])
    assert is_on(bench)
    with pytest.raises(OSError, match="No space"), device.guard():
        raise OSError("No space left on device")
    assert not is_on(bench)


@pytest.mark.parametrize("name", ["sim:memristor", "sim:serial"])
def test_no_sweep_keeps_an_interrupt_waiting_for_over_ten_seconds(start_virtual_bench, open_device, name):
    bench = start_virtual_bench(name, slot_time=0.5)
    bursts, observe = [], bench.circuit.sample_burst
    bench.circuit.sample_burst = lambda burst, times: bursts.append(burst) or observe(burst, times)
    open_device(bench).neurons.respond(np.zeros(100))
    assert max(len(burst.levels) * burst.dwell for burst in bursts) <= 10
