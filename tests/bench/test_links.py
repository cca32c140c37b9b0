"""Prologix adapters and serial lines, on which reconnecting does not discard a late reply."""

import contextlib
import os
import select
import socket
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.drivers.transport import board_protocol as protocol, visa
from hwnoise.virtual.server.rs232 import VirtualRs232


@pytest.fixture
def attach_pty(stack):
    """A function that bridges an endpoint to a pseudo-terminal, and returns its path and a disconnector."""
    if sys.platform == "win32":
        pytest.skip("needs a POSIX pseudo-terminal")
    import tty

    def connect(endpoint):
        master, slave = os.openpty()
        tty.setraw(slave)
        link, stop = socket.create_connection(endpoint.listener.getsockname()), threading.Event()
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def relay_bytes():
            with link, contextlib.suppress(OSError):
                while not stop.is_set():
                    ready = select.select([master, link], [], [], 0.02)[0]
                    if master in ready:
                        link.sendall(os.read(master, 4096))
                    if link in ready:
                        os.write(master, link.recv(1024))
            os.close(master)
            os.close(slave)

        def disconnect():
            stop.set()
            thread.join()

        thread = threading.Thread(target=relay_bytes)
        thread.start()
        stack.callback(disconnect)
        return os.ttyname(slave), disconnect

    return connect


def delay_next_reply(endpoint, seconds):
    deliver_normally = endpoint.schedule_reply

    def deliver_late(reply):
        endpoint.schedule_reply = deliver_normally
        return [(seconds, reply)]

    endpoint.schedule_reply = deliver_late


def test_two_instruments_use_one_adapter_and_binary_data_is_escaped(
    start_virtual_bench, open_device, attach_prologix, noise_free
):
    bench = start_virtual_bench("sim:optical", **noise_free)
    adapter = attach_prologix(bench, source=10, meter=7)
    # The DAC codes of these drives contain every byte that the adapter reserves.
    drive = np.array([0x0A0A, 0x0D0D, 0x1B1B, 0x2B2B, 0x2B0A, 0x0A0D]) / 32767
    np.testing.assert_allclose(
        open_device(bench).neurons.respond(drive), np.sin(np.pi / 4 * (drive + 1)) ** 2, atol=0.003
    )
    assert adapter.instrument.options["savecfg"] == 0


def test_sweep_behind_an_adapter_ends_before_the_adapter_stops_listening(
    start_virtual_bench, open_device, attach_prologix
):
    bench = start_virtual_bench("sim:memristor", source="keithley_2400", slot_time=0.1)
    attach_prologix(bench, source=24)
    open_device(bench).neurons.respond(np.zeros(100))
    counts = [
        int(message.split()[1])
        for message in bench.endpoints["source"].instrument.history
        if "TRIG:COUN " in message
    ]
    assert sum(counts) > 100
    assert max(counts) * 0.1 < 3


def test_late_reply_does_not_reach_the_adapters_other_instrument(
    start_virtual_bench, open_device, attach_prologix, short_timeout
):
    bench = start_virtual_bench("sim:optical")
    adapter = attach_prologix(bench, source=10, meter=7)
    station = open_device(bench).neurons.station
    delay_next_reply(adapter, 0.4)
    with short_timeout(station.meter), pytest.raises(hw.InstrumentError, match="meter"):
        station.meter.query("*IDN?")
    assert station.source.query("*IDN?") == station.source.identity
    assert station.meter.query("*OPC?") == "1"


@pytest.fixture
def attach_rs232(attach_pty):
    """A function that moves a bench's source to a serial port, which ends replies with `terminator`."""

    def move_source(bench, terminator=b"\r"):
        endpoint = bench.endpoints["source"]
        endpoint.instrument = VirtualRs232(endpoint.instrument, terminator)
        bench.file["source"]["address"] = f"ASRL{attach_pty(endpoint)[0]}::INSTR"
        return endpoint.instrument

    return move_source


@pytest.mark.parametrize("terminator", [b"\r", b"\n", b"\r\n", b"\n\r"])
def test_2400_on_rs232_works_with_any_panel_terminator_and_after_an_incomplete_command(
    start_virtual_bench, open_device, attach_rs232, noise_free, terminator
):
    bench = start_virtual_bench("sim:memristor", source="keithley_2400", **noise_free)
    attach_rs232(bench, terminator).receive_bytes(b":SOUR:LIST:VOLT 0.1,")
    device = open_device(bench)
    np.testing.assert_allclose(device.neurons.respond([1.0, -1.0] * 60), [1, -1] * 60, atol=1e-3)
    assert device.neurons.station.source.port._resource.flow_control.name == "xon_xoff"


@pytest.mark.parametrize("line_end", ["LF", "CR"])
@pytest.mark.parametrize("late_query", ["*IDN?", "*OPC?", ":SYST:ERR?"])
def test_late_reply_on_rs232_is_skipped(
    start_virtual_bench, open_device, attach_rs232, short_timeout, noise_free, line_end, late_query
):
    bench = start_virtual_bench("sim:memristor", source="keithley_2400", **noise_free)
    attach_rs232(bench, b"\n" if line_end == "LF" else b"\r")
    device = open_device(bench, source={"line_end": line_end, "flow_control": "none"})
    unit = device.neurons.station.source
    delay_next_reply(bench.endpoints["source"], 0.45)
    with short_timeout(unit), pytest.raises(hw.InstrumentError, match="no complete reply"):
        unit.query(late_query)
    assert unit.query(":SYST:LFR?") == "50"
    assert unit.sweep_memory * 56 * 10 / 9600 < 10  # Ctrl-C waits until a sweep's readings have arrived
    np.testing.assert_allclose(device.neurons.respond([1.0, -1.0]), [1, -1], atol=1e-3)


def test_board_on_a_serial_port(start_virtual_bench, open_device, attach_pty, short_timeout, noise_free):
    bench = start_virtual_bench("sim:serial", **noise_free)
    path, disconnect = attach_pty(bench.endpoints["source"])
    device = open_device(bench, source={"address": path})
    with pytest.raises(hw.InstrumentError, match="exclusively"):
        open_device(bench)
    device.neurons.respond([0.0])
    delay_next_reply(bench.endpoints["source"], 0.4)
    with short_timeout(device.neurons.station.source), pytest.raises(hw.InstrumentError, match="board"):
        device.neurons.respond([1.0, 1.0])
    np.testing.assert_allclose(device.neurons.respond([-1.0, 0.5]), np.tanh([-1.2, 0.6]), atol=0.003)
    disconnect()
    with pytest.raises(hw.InstrumentError, match="cannot be reached"):
        device.neurons.respond([0.0])
    with pytest.raises(hw.InstrumentError, match="manually"):
        device.close()


def test_checksum_is_crc_16_ccitt_false():
    assert protocol._compute_checksum(b"\xa5123456789") == (0x29B1).to_bytes(2, "little")


@given(st.binary(max_size=40), st.binary(max_size=600), st.integers(0, 2**16 - 1), st.data())
def test_frame_is_found_in_noise_and_never_when_a_bit_is_flipped(noise, payload, sequence, data):
    frame = protocol.Frame(sequence, protocol.SWEEP, payload)
    message = protocol.encode_frame(frame)
    assert protocol.find_frame(noise + message[:5] + message + noise, message[:3])[0] == frame
    corrupted = bytearray(message)
    corrupted[data.draw(st.integers(0, len(message) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert protocol.find_frame(bytes(corrupted), message[:3]) is None


def test_vendor_visa_is_selected_and_a_bus_gets_a_device_clear(start_virtual_bench, open_device, monkeypatch):
    bench, real_manager, libraries, clears = (
        start_virtual_bench("sim:memristor"),
        visa.pyvisa.ResourceManager,
        [],
        [],
    )
    address = bench.file["source"]["address"]

    class Manager:
        """A mock of a vendor's VISA, whose only GPIB resource is the virtual instrument."""

        def __init__(self, library):
            libraries.append(library)

        def open_resource(self, name, **options):
            resource = real_manager("@py").open_resource(address)
            members = {"resource_class": "INSTR", "clear": lambda self: clears.append(name)}
            resource.__class__ = type("Bus", (type(resource),), members)
            return resource

    monkeypatch.setattr(visa.pyvisa, "ResourceManager", Manager)
    open_device(bench, source={"address": "GPIB0::18::INSTR", "visa": "vendor"})
    assert (libraries, clears) == (["@ivi"], ["GPIB0::18::INSTR"])


def test_write_pulse_that_would_outlast_the_adapter_is_rejected(
    start_virtual_bench, open_device, attach_prologix
):
    bench = start_virtual_bench("sim:memristor", source="keithley_2400", slot_time=0.3)
    attach_prologix(bench, source=24)
    with pytest.raises(hw.InputError, match=r"11 slots takes 3\.32 s"):
        open_device(bench)
