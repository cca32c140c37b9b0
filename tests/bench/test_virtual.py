"""The virtual instruments validate commands like the real ones, and their signal chain matches theory."""

import socket

import numpy as np
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.virtual.server.scpi_syntax import split_message


@pytest.fixture
def make_sender(start_virtual_bench):
    """Return a factory of senders. Each sends to a new instrument, and returns the reply and error codes."""

    def make_instrument_sender(name, role, **settings):
        instrument = start_virtual_bench(name, **settings).endpoints[role].instrument
        instrument.receive_bytes(b"*RST\n*CLS\n")

        def send_message(message):
            replies = instrument.receive_bytes(
                (message.encode() if isinstance(message, str) else message) + b"\n"
            )
            codes = [error.code for error in instrument.errors]
            instrument.errors.clear()
            return b"".join(replies).strip(), codes

        return send_message

    return make_instrument_sender


@pytest.mark.parametrize(
    "spelling",
    [
        ":SOUR:VOLT 1.5",
        "source1:voltage:level:immediate:amplitude 15e-1;",
        " :Sour:Volt:Lev  +1.5 ",
        ":SOUR:VOLT:RANG 2;LEV 1.5",
    ],
)
def test_long_and_short_forms_are_equivalent(make_sender, spelling):
    send_message = make_sender("sim:memristor", "source")
    assert send_message(spelling) == (b"", [])
    assert send_message("SOUR:VOLT?;*OPC?") == (b"+1.500000000E+00;1", [])


INVALID_MESSAGES = [
    ("2450", ":SOURC:VOLT 1", -113),
    ("2450", ":SOUR2:VOLT 1", -114),
    ("2450", ":SOUR:VOLT 211", -222),
    ("2450", ":SOUR:VOLT", -109),
    ("2450", ":SOUR:VOLT 1,2", -108),
    ("2450", ":SOUR:VOLT nan", -104),
    ("2450", ":SOUR:VOLT 1;OUTP ON", -113),
    ("2450", ":SENS:FUNC CURR", -224),
    ("2450", ":TRAC:FEED SENS", -113),
    ("2450", ":SENS:CURR:PROT 1e-3", -113),
    ("2450", ":SOUR:VOLT:RANG 2;:SOUR:VOLT 3", -221),
    ("2450", ":SOUR:LIST:VOLT " + "0," * 100 + "0", -223),
    ("2450", (":SOUR:LIST:VOLT:APP " + "0," * 99 + "0;") * 25, -223),
    ("2400", ":SOUR:VOLT:ILIM 1e-3", -113),
    ("2400", ":READ?", 803),
    ("2400", ":SENS:CURR:RANG 0.1", 824),
    ("2400", ":ARM:COUN 2;:TRIG:COUN 1251", -221),
    ("33500", "DATA:ARB a,0,0,0", -222),
    ("33500", "DATA:ARB a,0,0,0,0,0,0,0,2", -222),
    ("33500", "DATA:ARB a,0,0,0,0,0,0,0,1;ARB a,0,0,0,0,0,0,0,1", 786),
    ("33500", b"DATA:ARB:DAC a,#72000002" + bytes(2_000_002), 781),
    ("33500", "VOLT 11", -222),
    ("33500", "*TRG", -211),
    ("scope", ":TRIG:SWE NORM;:WAV:DATA?", 109),
    ("scope", ":CHAN5:DISP 1", -114),
    ("rigol", ":ACQ:MDEP 5000", -222),
    ("34461", ":SAMP:SOUR TIM", -113),
    ("34461", ":FETC?", -230),
    ("34461", ":VOLT:RANG 1001", -222),
    ("pm100", "SENS:CORR:WAV 1550", -222),
]
INSTRUMENTS = {
    "2450": ("sim:memristor", "source", {}),
    "2400": ("sim:memristor", "source", {"source": "keithley_2400"}),
    "33500": ("sim:optical", "source", {}),
    "scope": ("sim:optical", "meter", {}),
    "rigol": ("sim:optical", "meter", {"meter": "rigol_ds1000z"}),
    "34461": ("sim:optical", "meter", {"meter": "keysight_34461a"}),
    "pm100": ("sim:optical", "meter", {"meter": "thorlabs_pm100"}),
}


@pytest.mark.parametrize(
    ("instrument", "message", "code"), INVALID_MESSAGES, ids=lambda value: str(value)[:24]
)
def test_invalid_message_gets_no_reply_and_queues_its_error(make_sender, instrument, message, code):
    name, role, settings = INSTRUMENTS[instrument]
    assert make_sender(name, role, **settings)(message) == (b"", [code])


def test_error_queue_is_first_in_first_out_and_overflows(start_virtual_bench):
    smu = start_virtual_bench("sim:memristor", source="keithley_2400").endpoints["source"].instrument
    smu.receive_bytes(b"*CLS\n:READ?;:SOUR:CLE:AUTO 0\n*CLS\n:READ?\n" + b":NOPE\n" * 20 + b"*RST\n")
    codes = [int(reply.split(b",")[0]) for reply in smu.receive_bytes(b":SYST:ERR?\n" * 11)]
    assert codes == [803] + [-113] * 8 + [-350, 0]


def test_multimeter_memory_overflow_discards_readings_without_error(make_sender):
    reply, codes = make_sender("sim:optical", "meter", meter="keysight_34461a")(":SAMP:COUN 10001;:READ?")
    assert (reply.count(b",") + 1, codes) == (10_000, [])


def test_keithley_binary_reply_has_no_length(make_sender, noise_free):
    send_message = make_sender("sim:memristor", "source", source="keithley_2400", **noise_free)
    reply, _ = send_message(":FORM:DATA SRE;:FORM:ELEM VOLT;:SOUR:VOLT 0.25;:OUTP ON;:READ?")
    assert reply == b"#0" + np.array([0.25], ">f4").tobytes()


@given(st.binary(max_size=300), st.data())
def test_block_is_parsed_for_any_payload_and_incomplete_for_any_prefix(payload, data):
    message = b":DATA name,#3%03d" % len(payload) + payload + b";*WAI\n"
    assert split_message(message[: data.draw(st.integers(0, len(message) - 1))]) is None
    assert split_message(message + b"*IDN") == ([(":DATA", ["name", payload]), ("*WAI", [])], len(message))


def test_instrument_still_responds_after_random_commands(start_virtual_bench):
    rng = np.random.default_rng(0)
    arguments = [b"", b"0", b"1", b"MAX", b"-1e99", b"ON", b'"', b"#12ab", b"1,2", b"\xff", b"MIN"]
    for name, role, settings in INSTRUMENTS.values():
        instrument = start_virtual_bench(name, **settings).endpoints[role].instrument
        headers = [notation.encode().translate(None, b"[]#") for notation, _ in instrument.iterate_commands()]
        for _ in range(1200):
            header, argument = headers[rng.integers(len(headers))], arguments[rng.integers(len(arguments))]
            instrument.receive_bytes(b"%s %s\n" % (header, argument))
        assert instrument.receive_bytes(b"*IDN?\n") == [instrument.identity.encode() + b"\n"]


def test_servers_bind_loopback_only_and_stop_with_the_device(start_virtual_bench):
    listener = start_virtual_bench("sim:serial").endpoints["source"].listener
    assert listener.getsockname()[0] == "127.0.0.1"
    with hw.open_device("sim:memristor") as device:
        address = device.neurons.station.source.port.socket.getpeername()
    with socket.socket() as new_listener:
        new_listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        new_listener.bind(address)
        new_listener.listen()


def test_step_response_matches_a_delayed_one_pole_filter(noise_free):
    settings = noise_free | {"bandwidth": 200.0, "delay": 2e-4, "transfer": "linear"}
    with hw.open_device("sim:memristor", **settings) as device:
        response = device.neurons.respond(np.ones(4))
    expected = 1 - np.exp(-2 * np.pi * 200 * (np.arange(1, 5) * 1e-3 - 2e-4))
    np.testing.assert_allclose(response, expected, atol=1e-4)


def test_drift_has_the_configured_variance_and_correlation_time(noise_free):
    settings = noise_free | {"d_drift": 1e-3, "drift_time": 0.02}
    with hw.open_device("sim:memristor", seed=0, **settings) as device:
        trace = device.neurons.respond(np.zeros(40_000))
    assert trace.var() == pytest.approx(1e-3, rel=0.12)
    assert np.corrcoef(trace[:-20], trace[20:])[0, 1] == pytest.approx(np.exp(-1), abs=0.06)


def test_dark_readings_have_the_noise_floor_and_the_adc_step():
    with hw.open_device("sim:serial", seed=0, d_floor=4e-4, adc_bits=8, adc_range=(-1.275, 1.275)) as device:
        dark = device.neurons.read_dark(0, 5000).values
    assert np.diff(np.unique(dark)).min() == pytest.approx(0.01)
    assert dark.var() == pytest.approx(4e-4 + 0.01**2 / 12, rel=0.08)


def test_sequence_key_determines_the_noise():
    with hw.open_device("sim:serial", seed=0, d_drift=0) as device:
        first, other_key, same_key = (
            device.neurons.start(key, 1, 50).step(np.zeros((1, 50))).values for key in (1, 2, 1)
        )
    np.testing.assert_array_equal(first, same_key)
    assert (first != other_key).mean() > 0.5
