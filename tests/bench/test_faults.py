import runpy
import socket
import time

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.device.neurons import Flag
from hwnoise.virtual.server.scpi_syntax import ScpiError


@pytest.mark.parametrize("bench", ["33500B, InfiniiVision", "33500B, DS1000Z", "2450", "2400", "board"])
def test_every_kind_of_fault_ends_in_correct_data_or_a_clear_error(repository, bench):
    script = runpy.run_path(str(repository / "scripts/bench_faults.py"))
    outcomes = dict(script["run_trials"](bench, len(script["FAULTS"]), seed=100))
    assert set(outcomes.values()) <= {"right", "flagged", "clear error"}, outcomes
    assert outcomes["dropped connection"] == outcomes["wrong instrument"] == "clear error"


def inject_fault(endpoint, predicate, fault):
    """Apply `fault` to the next reply for which `predicate` is true."""
    deliver_normally = endpoint.schedule_reply

    def deliver(reply):
        if not predicate(reply):
            return deliver_normally(reply)
        endpoint.schedule_reply = deliver_normally
        return fault(reply)

    endpoint.schedule_reply = deliver


@pytest.mark.parametrize("terminator", [b"\n", b"\r\n"])
@pytest.mark.parametrize("size", [3, 64, 4096, 20_480, 250_000])
def test_block_with_line_feeds_arrives_intact_and_the_link_stays_synced(
    start_virtual_bench, open_device, size, terminator
):
    bench = start_virtual_bench("sim:optical")
    scope = open_device(bench).neurons.station.meter
    for last in (b"\r", b"#", b"\n"):
        payload = (b"\n#\r" * size)[: size - 1] + last
        block = b"#8%08d" % size + payload + terminator
        inject_fault(
            bench.endpoints["meter"],
            bool,
            lambda _, block=block: [(0, block[:1]), (0.002, block[1:12]), (0.002, block[12:])],
        )
        assert scope.query_block("*OPC?") == payload
        assert scope.query("*IDN?") == scope.identity


def test_block_one_byte_short_is_an_error(start_virtual_bench, open_device, short_timeout):
    bench = start_virtual_bench("sim:optical")
    device = open_device(bench)
    inject_fault(
        bench.endpoints["meter"],
        lambda reply: reply.startswith(b"#"),
        lambda reply: [(0, reply[:-2] + b"\n")],
    )
    with (
        short_timeout(device.neurons.station.meter),
        pytest.raises(
            hw.InstrumentError, match=r"meter \(keysight_infiniivision at .*no complete reply to :WAV:DATA"
        ),
    ):
        device.neurons.respond([0.0])


def test_endless_slow_reply_times_out(start_virtual_bench, open_device, short_timeout):
    bench = start_virtual_bench("sim:memristor")
    unit = open_device(bench).neurons.station.source
    inject_fault(bench.endpoints["source"], bool, lambda _: [(0.01, b"1")] * 1000 + [(0, b"\n")])
    with short_timeout(unit), pytest.raises(hw.InstrumentError, match="no complete reply"):
        unit.query("*OPC?")
    assert unit.query("*IDN?") == unit.identity


def test_upload_to_a_stalled_instrument_times_out(start_virtual_bench, open_device, short_timeout):
    bench = start_virtual_bench("sim:optical")
    generator = open_device(bench).neurons.station.source
    instrument, stalled = bench.endpoints["source"].instrument, [True]

    def stall_receive(data):
        while stalled:
            time.sleep(0.01)
        return []

    instrument.receive_bytes = stall_receive
    try:
        with short_timeout(generator), pytest.raises(hw.InstrumentError, match="no complete reply"):
            generator.write(bytes(2**26))
    finally:
        stalled.clear()


def test_nagle_is_off_also_after_a_reconnect(start_virtual_bench, open_device, short_timeout):
    bench = start_virtual_bench("sim:memristor")
    unit = open_device(bench).neurons.station.source
    first = unit.port.socket
    assert first.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    inject_fault(bench.endpoints["source"], bool, lambda reply: [(0.3, reply)])
    with short_timeout(unit), pytest.raises(hw.InstrumentError):
        unit.query("*OPC?")
    assert unit.query("*IDN?") == unit.identity
    assert unit.port.socket is not first
    assert unit.port.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize("code", [b"+9.9E+37", b"-9.9E+37", b"+9.91E+37"])
def test_overload_is_flagged_and_finite(start_virtual_bench, open_device, code):
    bench = start_virtual_bench("sim:memristor", guard_slots=0)
    device = open_device(bench)
    inject_fault(
        bench.endpoints["source"],
        lambda reply: reply.count(b",") == 11,
        lambda reply: [(0, code + reply[reply.index(b",") :])],
    )
    readings = device.neurons.start(0, 1, 3).step(np.zeros((1, 3)))
    assert readings.flags.tolist() == [[Flag.OVERLOAD, 0, 0]]
    assert readings.values[0, 0] == pytest.approx(np.sign(float(code)) * 2)


def test_wrong_instrument_is_named_and_sent_nothing_else(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:optical")
    source, meter = bench.file["source"], bench.file["meter"]
    source["address"], meter["address"] = meter["address"], source["address"]
    with pytest.raises(
        hw.InstrumentError, match=r"source \(keysight_33500 at .*another instrument.*DSOX1204G"
    ):
        open_device(bench)
    assert list(bench.endpoints["meter"].instrument.history) == ["*IDN?"]


def test_second_client_fails_clearly_and_the_first_continues(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:memristor")
    device = open_device(bench)
    with pytest.raises(hw.InstrumentError, match="keithley_2450"):
        open_device(bench, source={"timeout": 0.2})
    assert device.neurons.respond([1.0])[0] == pytest.approx(1, abs=0.2)


def test_closed_port_is_a_clear_error(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:memristor")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(hw.InstrumentError, match=r"keithley_2450 at .* cannot be reached"):
            open_device(bench, source={"address": f"TCPIP0::127.0.0.1::{unused.getsockname()[1]}::SOCKET"})


def test_missing_trigger_ends_with_the_output_off(start_virtual_bench, open_device, short_timeout):
    bench = start_virtual_bench("sim:optical")
    device = open_device(bench)
    bench.circuit.trigger_inputs.clear()
    with (
        short_timeout(device.neurons.station.meter),
        pytest.raises(hw.InstrumentError, match="received no trigger"),
    ):
        device.neurons.respond([0.0])
    generator = bench.endpoints["source"].instrument
    assert (generator["output", 1], generator["output", 2]) == (False, False)


def test_rigol_that_misreports_its_record_is_detected(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:optical", meter="rigol_ds1000z")
    bench.endpoints["meter"].instrument.misreports_points = True
    with pytest.raises(hw.InstrumentError, match="1,200 points"):
        open_device(bench).neurons.respond([0.0])


def test_sweep_that_starts_at_the_wrong_list_index_is_detected(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:memristor", source="keithley_2400")
    unit = bench.endpoints["source"].instrument
    parse = unit._parse_list
    unit._parse_list = lambda *arguments: np.roll(parse(*arguments), -1)
    with pytest.raises(hw.InstrumentError, match="levels that differ"):
        open_device(bench).neurons.respond([0.3, 0.6])


def test_2450_with_another_command_set_is_rejected(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:memristor")
    bench.endpoints["source"].instrument["language"] = "TSP"
    with pytest.raises(hw.InstrumentError, match="command set TSP"):
        open_device(bench)


def test_power_meter_without_a_sensor_is_rejected(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:optical", meter="thorlabs_pm100")
    bench.endpoints["meter"].instrument.sensor = "no sensor,no sensor,no sensor,0,0,0"
    with pytest.raises(hw.InstrumentError, match="no power sensor"):
        open_device(bench)


def test_board_that_boots_slowly_is_waited_for(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:serial")
    bench.endpoints["source"].instrument.boot_time = 0.6
    assert open_device(bench).neurons.respond([1.0])[0] == pytest.approx(np.tanh(1.2), abs=0.15)


def test_board_that_rebooted_gives_an_error_and_no_readings(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:serial")
    device = open_device(bench)
    device.neurons.respond([0.0])
    bench.endpoints["source"].instrument.on = False
    with pytest.raises(hw.InstrumentError, match="its output is off"):
        device.neurons.respond([0.0])


def reject_header(instrument, suffix, error):
    """Make `instrument` raise `error` for every header that ends with `suffix`."""
    find = instrument._find_handler

    def find_or_reject(header):
        if header.endswith(suffix):
            raise error
        return find(header)

    instrument._find_handler = find_or_reject


def test_model_may_lack_an_option_that_is_only_switched_off(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:optical", has_stale_settings=False)
    reject_header(bench.endpoints["source"].instrument, "COMB:FEED", ScpiError(-241, "Hardware missing"))
    device = open_device(bench)
    assert device.details["read_back"]["source"][":SOUR1:COMB:FEED"] == "not on this model"
    assert device.neurons.respond([1.0])[0] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("suffix", "code"), [("COMB:FEED", -221), ("ARB:SRAT", -113)])
def test_any_other_error_names_its_command(start_virtual_bench, open_device, suffix, code):
    bench = start_virtual_bench("sim:optical")
    reject_header(bench.endpoints["source"].instrument, suffix, ScpiError(code, "No"))
    with pytest.raises(hw.InstrumentError, match=f"{code}.* after .*{suffix}"):
        open_device(bench)


def test_2400_that_has_been_on_for_hours_still_times_its_points(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:memristor", source="keithley_2400")
    times = open_device(bench).neurons.start(0, 1, 5).step(np.zeros((1, 5))).times
    np.testing.assert_allclose(np.diff(times), 1e-3, rtol=1e-3)
