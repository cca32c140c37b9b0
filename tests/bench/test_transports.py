"""Every SCPI driver over HiSLIP and VXI-11, through pyvisa-py's own clients."""

import runpy
import socket

import numpy as np
import pytest
import pyvisa

import hwnoise as hw
from hwnoise.drivers.transport import discovery

PAIRINGS = [
    ("sim:optical", {"meter": "keysight_infiniivision"}),
    ("sim:optical", {"meter": "rigol_ds1000z"}),
    ("sim:optical", {"meter": "keysight_34461a"}),
    ("sim:optical", {"meter": "keysight_34465a"}),
    ("sim:optical", {"meter": "thorlabs_pm100"}),
    ("sim:memristor", {"source": "keithley_2450"}),
    ("sim:memristor", {"source": "keithley_2400"}),
]
on_message_transports = pytest.mark.parametrize("transport", ["hislip", "vxi11"])


@on_message_transports
@pytest.mark.parametrize(("name", "settings"), PAIRINGS, ids=str)
def test_readings_equal_those_over_a_raw_socket(name, settings, transport):
    def acquire_readings(transport):
        with hw.open_device(name, seed=1, transport=transport, **settings) as device:
            mode = device.neurons.station.mode
            sizes = (3, 5) if mode.name == "point" else (3, mode.capacity + 1)
            return np.concatenate([device.neurons.respond(np.linspace(-1, 1, size)) for size in sizes])

    np.testing.assert_array_equal(acquire_readings(transport), acquire_readings("socket"))


@on_message_transports
def test_command_templates_run(start_virtual_bench, open_device, noise_free, transport):
    settings = {"meter": "keysight_34461a", "transport": transport, "transfer": "linear"}
    bench = start_virtual_bench("sim:optical", has_stale_settings=False, **settings, **noise_free)
    source = {"model": "33522B", "setup": ["OUTP:LOAD INF", "FUNC DC"], "set": "VOLT:OFFS {level}"}
    source |= {"on": "OUTP ON", "off": "OUTP OFF"}
    meter = {"model": "34461A", "setup": ["CONF:VOLT:DC 1"], "read": "READ?", "range": [-1.2, 1.2]}
    for role, table in (("source", source), ("meter", meter)):
        bench.file[role] = {"driver": "scpi", "address": bench.file[role]["address"], **table}
    np.testing.assert_allclose(open_device(bench).neurons.respond([0.5, -1]), [0.5, -1], atol=1e-4)


@pytest.fixture
def open_fetching_meter(start_virtual_bench, open_device, noise_free):
    def open_bench(**entries):
        settings = {"meter": "keysight_34461a", "transfer": "linear", **noise_free}
        bench = start_virtual_bench("sim:optical", has_stale_settings=False, **settings)
        table = {"driver": "scpi", "address": bench.file["meter"]["address"], "model": "34461A"}
        table |= {"setup": ["CONF:VOLT:DC 1", "INIT"], "read": "FETC?", "range": [-1.2, 1.2]}
        bench.file["meter"] = table | entries
        return bench, open_device(bench)

    return open_bench


@pytest.mark.parametrize("entries", [{}, {"trigger": ":INITiate"}, {"read": ":fetch?"}])
def test_fetch_query_returns_a_new_reading(open_fetching_meter, entries):
    device = open_fetching_meter(**entries)[1]
    np.testing.assert_allclose(device.neurons.respond([0.5, -1]), [0.5, -1], atol=1e-4)


def test_free_running_meter_gets_two_intervals_and_no_trigger(open_fetching_meter):
    bench, device = open_fetching_meter(read_interval=100)
    start_time = bench.circuit.clock.get_time()
    device.neurons.respond([0.5, -1])
    assert bench.circuit.clock.get_time() - start_time >= 2 * 2 * 100
    assert list(bench.endpoints["meter"].instrument.history).count(":INIT") == 1  # that of `setup`


@pytest.mark.parametrize(
    ("transport", "read_count", "code"),
    [("hislip", 0, -410), ("hislip", 2, 0), ("vxi11", 0, -410), ("vxi11", 1, -410), ("vxi11", 2, 0)],
)
def test_unread_reply_interrupts_the_query(start_virtual_bench, transport, read_count, code):
    address = start_virtual_bench("sim:optical").endpoints["meter"].get_resource(transport)
    with pyvisa.ResourceManager("@py").open_resource(address, timeout=5000) as scope:
        scope.write("*CLS;*OPC?")
        assert scope.read_bytes(read_count) == b"1\n"[:read_count]
        assert int(scope.query(":SYST:ERR?").split(",")[0]) == code


@on_message_transports
@pytest.mark.parametrize("bench", ["33500B, InfiniiVision", "2450"])
def test_every_kind_of_fault_ends_in_correct_data_or_a_clear_error(repository, bench, transport):
    script = runpy.run_path(str(repository / "scripts/bench_faults.py"))
    outcomes = dict(script["run_trials"](bench, len(script["FAULTS"]), 100, transport))
    assert set(outcomes.values()) <= {"right", "flagged", "clear error"}, outcomes


@on_message_transports
def test_message_that_ends_before_its_block_is_an_error(
    start_virtual_bench, open_device, short_timeout, transport
):
    bench = start_virtual_bench("sim:optical", transport=transport)
    scope, endpoint = open_device(bench).neurons.station.meter, bench.endpoints["meter"]
    endpoint.schedule_reply = lambda reply: [(0, b"#3100abc\n" if reply == b"0\n" else reply)]
    with short_timeout(scope), pytest.raises(hw.InstrumentError, match="no complete reply"):
        scope.query_block("*TST?")
    assert scope.query("*IDN?") == scope.identity


@pytest.mark.parametrize(
    "request_bytes", [b"HS\0\0" + b"\xff" * 12, b"\x80\0\0\x10" + bytes(12) + b"\0\x06\x07\xaf"]
)
def test_malformed_request_ends_only_its_session(start_virtual_bench, open_device, request_bytes):
    bench = start_virtual_bench("sim:memristor")
    with socket.create_connection(bench.endpoints["source"].listener.getsockname(), 20) as client:
        client.sendall(request_bytes)
        assert client.recv(100) == b""
    assert open_device(bench).neurons.respond([1.0])[0] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("name", "transport"), [("sim:serial", "hislip"), ("sim:optical", "usb")])
def test_unsupported_transport_is_rejected(name, transport):
    with pytest.raises(hw.InputError, match=f"transport of {name}"):
        hw.open_device(name, transport=transport)


def test_unavailable_transports_are_named_with_their_cause(monkeypatch):
    from pyvisa_py.sessions import Session

    issues = [
        ((pyvisa.constants.InterfaceType.usb, "INSTR"), "Please install PyUSB\nto use this resource type.")
    ]
    monkeypatch.setattr(Session, "iter_session_classes_issues", lambda: issues)
    assert discovery.list_unavailable_transports("pyvisa-py") == {
        "USB": "Please install PyUSB to use this resource type."
    }
    assert discovery.list_unavailable_transports("vendor") == {}
