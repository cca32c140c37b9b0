"""Any source with any meter; slots, delay, splitting and flags."""

import math
import tomllib
from importlib import metadata

import numpy as np
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.device.keys import KeySource
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import Flag, Scale
from hwnoise.drivers.bench.builder import open_bench
from hwnoise.drivers.bench.template import render_bench_file
from hwnoise.drivers.bench_file import NeuronSettings
from hwnoise.drivers.roles import Samples
from hwnoise.drivers.slots import MarkerFrame, average_slots, build_marker, find_marker
from hwnoise.virtual.circuit import Circuit, SignalChain
from hwnoise.virtual.instruments.board import VirtualBoard
from hwnoise.virtual.instruments.keithley_2400 import Virtual2400
from hwnoise.virtual.instruments.keithley_2450 import Virtual2450
from hwnoise.virtual.instruments.keysight_3446x import Virtual34461
from hwnoise.virtual.instruments.keysight_33500 import Virtual33500
from hwnoise.virtual.instruments.keysight_infiniivision import VirtualInfiniiVision
from hwnoise.virtual.instruments.rigol_ds1000z import VirtualDs1000z
from hwnoise.virtual.instruments.thorlabs_pm100 import VirtualPm100
from hwnoise.virtual.server.loopback import Server

SOURCES = {
    "keysight_33500": Virtual33500,
    "keithley_2400": Virtual2400,
    "keithley_2450": Virtual2450,
    "board": VirtualBoard,
    "scpi": Virtual33500,
}
METERS = {
    "keysight_infiniivision": VirtualInfiniiVision,
    "rigol_ds1000z": VirtualDs1000z,
    "keysight_3446x": Virtual34461,
    "thorlabs_pm100": VirtualPm100,
    "keithley_2400": lambda circuit: Virtual2400(circuit, meter_only=True),
    "keithley_2450": lambda circuit: Virtual2450(circuit, meter_only=True),
    "board": lambda circuit: VirtualBoard(circuit, meter_only=True),
    "scpi": Virtual34461,
}
TEMPLATES = {
    "source": {
        "model": "33522B",
        "setup": ["OUTP:LOAD INF", "FUNC DC"],
        "set": "VOLT:OFFS {level}",
        "get": "VOLT:OFFS?",
    },
    "meter": {"model": "34461A", "setup": ["CONF:VOLT:DC 1"], "read_back": ["VOLT:RANG?"]},
}
PAIRS = [(source, meter) for source in SOURCES for meter in METERS if "board" not in (source, meter)]
PAIRS += [("board", "keysight_3446x"), ("keysight_33500", "board"), ("board", None), ("keithley_2400", None)]


def compute_modulator_response(drive):
    return np.sin(np.pi / 4 * (drive + 1)) ** 2


@pytest.fixture
def open_pair(stack):
    """A function that opens the file of `hwnoise bench init` for a pair, wired to a linear element."""

    def connect_pair(source, meter):
        file = tomllib.loads(render_bench_file(source, meter))
        (low, high), (_, one) = file["neurons"]["drive"], file["neurons"]["response"]
        scales = Scale(gain=(high - low) / 2, offset=(high + low) / 2), Scale(gain=one)
        circuit = Circuit(NeuronModel(gain=0.4, bias=1.25), SignalChain(), *scales, KeySource(0))
        instruments = {"source": SOURCES[source](circuit)} | (
            {"meter": METERS[meter](circuit)} if meter else {}
        )
        for role, endpoint in stack.enter_context(Server(instruments)).endpoints.items():
            file[role]["address"] = endpoint.url if file[role]["driver"] == "board" else endpoint.resource
            file[role] |= TEMPLATES[role] if file[role]["driver"] == "scpi" else {}
        return stack.enter_context(open_bench("pair", file, KeySource(0), {}, circuit.clock)), instruments

    return connect_pair


def test_every_driver_is_paired():
    entry_points = metadata.distribution("hwnoise").entry_points.select(group="hwnoise.drivers")
    drivers = {entry_point.name: entry_point.load() for entry_point in entry_points}
    assert {
        (name, role)
        for name, driver in drivers.items()
        for role in ("source", "meter")
        if getattr(driver, role) and name != "nidaqmx"  # it transfers frames; see tests/parallel
    } == {
        *((name, "source") for name in SOURCES),
        *((name, "meter") for name in METERS),
    }


@pytest.mark.parametrize(("source", "meter"), PAIRS)
def test_any_source_pairs_with_any_meter_in_their_fastest_mode(open_pair, source, meter):
    device, instruments = open_pair(source, meter)
    drive = np.array([[1, -1, 0.3, -0.6]])
    readings = device.neurons.start(0, 1, 4).step(drive)
    np.testing.assert_allclose(readings.values, 0.5 + 0.4 * drive, atol=0.005)
    assert not readings.flags.any()
    scope = source == "keysight_33500" and meter in ("keysight_infiniivision", "rigol_ds1000z")
    assert device.details["mode"] == ("waveform" if scope else "point" if meter else "list")
    assert "not on this model" not in str(device.details["read_back"])
    device.close()
    for instrument in instruments.values():
        assert not getattr(instrument, "errors", None)
        assert not ("output" in getattr(instrument, "settings", ()) and instrument["output", 1])


def test_source_in_compliance_flags_another_meters_reading(open_pair):
    device, instruments = open_pair("keithley_2450", "keysight_3446x")
    instruments["source"].tripped = True
    assert device.neurons.start(0, 1, 1).step([[0.0]]).flags.item() == Flag.COMPLIANCE


def test_ammeter_holds_its_bias_in_the_dark(open_pair):
    device, instruments = open_pair("keysight_33500", "keithley_2400")
    device.neurons.station.read_dark(3)
    assert (instruments["source"]["output", 1], instruments["meter"]["output", 1]) == (False, True)


@given(
    delay=st.floats(0, 7.5),
    time_constant=st.floats(0.01, 0.8),
    curve=st.sampled_from([np.square, np.negative, np.tanh, np.abs, np.exp]),
    seed=st.integers(0, 1000),
)
def test_marker_is_found_at_its_onset_whatever_the_curve_and_bandwidth(delay, time_constant, curve, seed):
    timing, random = NeuronSettings(drive=(-1, 1), slot_time=1), np.random.default_rng(seed)
    slots = curve(np.concatenate([np.zeros(4), build_marker(32), np.zeros(4), random.uniform(-1, 1, 30)]))
    times = np.arange(480) / 8 - delay
    since_edges = np.maximum(times[:, None] - np.arange(1, len(slots)), 0)
    trace = slots[0] + (1 - np.exp(-since_edges / time_constant)) @ np.diff(slots)
    start = find_marker(trace + random.normal(0, 0.003, len(trace)), 96, timing)
    assert -0.5 < start - 8 * (4 + delay) < 1.75


def test_noise_alone_is_not_detected_as_a_marker():
    timing, random = NeuronSettings(drive=(-1, 1), slot_time=1), np.random.default_rng(0)
    assert find_marker(np.ones(400), 96, timing) is None
    starts = [find_marker(random.normal(size=400), 96, timing) for _ in range(300)]
    assert starts.count(None) >= 297


@pytest.mark.parametrize("meter", ["keysight_infiniivision", "rigol_ds1000z"])
def test_delay_is_estimated_on_every_capture(noise_free, meter):
    random, delays = np.random.default_rng(0), []
    with hw.open_device(
        "sim:optical", seed=0, meter=meter, **noise_free, delay=3e-6, jitter=1.2e-6
    ) as device:
        for _ in range(20):
            drive = random.uniform(-1, 1, 50)
            np.testing.assert_allclose(
                device.neurons.respond(drive), compute_modulator_response(drive), atol=0.004
            )
            delays.append(device.neurons.station.mode.delay)
    assert np.ptp(delays) > 2e-6


@pytest.mark.parametrize("delay", [8.4e-6, 9e-6, 12e-6, 20e-6, 33e-6, 60e-6, 2e-4])
def test_delay_beyond_the_search_range_is_correct_or_an_error_and_max_delay_fixes_it(noise_free, delay):
    drive = np.random.default_rng(0).uniform(-1, 1, 50)
    with hw.open_device("sim:optical", **noise_free, delay=delay) as device:
        try:
            np.testing.assert_allclose(
                device.neurons.respond(drive), compute_modulator_response(drive), atol=0.004
            )
        except hw.InstrumentError as error:
            assert "max_delay" in str(error)  # noqa: PT017
    with hw.open_device("sim:optical", **noise_free, delay=delay, max_delay=delay) as device:
        np.testing.assert_allclose(
            device.neurons.respond(drive), compute_modulator_response(drive), atol=0.004
        )


def test_a_step_is_one_capture_with_six_awaited_replies(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:optical")
    sequence = open_device(bench).neurons.start(0, 100, 100)
    sequence.step(np.zeros((100, 100)))
    instruments = [endpoint.instrument for endpoint in bench.endpoints.values()]
    for instrument in instruments:
        instrument.history.clear()
    captures = instruments[1].capture_count
    sequence.step(np.ones((100, 100)))
    queries = [{message for message in instrument.history if "?" in message} for instrument in instruments]
    repeated = [
        message for item in instruments for message in set(item.history) if item.history.count(message) > 1
    ]
    assert instruments[1].capture_count == captures + 1
    assert sum(map(len, queries)) <= 6
    assert set(repeated) <= {":OPER:COND?", ":AER?"}  # one message holds both :AER? queries


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("sim:optical", {}, (1300, 100)),
        ("sim:optical", {"meter": "rigol_ds1000z"}, (1, 60_000)),
        ("sim:optical", {"meter": "keysight_34465a"}, (3, 3000)),
        ("sim:memristor", {}, (1, 5001)),
        ("sim:memristor", {"source": "keithley_2400"}, (30, 100)),
        ("sim:serial", {}, (2, 300)),
    ],
)
def test_step_that_exceeds_the_memory_is_split_without_artefacts(noise_free, name, settings, shape):
    drive = np.random.default_rng(0).uniform(-1, 1, shape)
    with hw.open_device(name, **noise_free | settings, transfer="linear") as device:
        assert drive.size > device.neurons.station.mode.capacity
        readings = device.neurons.start(0, *shape).step(drive)
    np.testing.assert_allclose(readings.values, drive, atol=0.007)
    assert (np.diff(readings.times.ravel()) > 0).all()


def test_overlap_after_a_split_preserves_the_preceding_levels(noise_free):
    with hw.open_device("sim:serial", **noise_free | {"bandwidth": 500.0}) as device:
        responses = device.neurons.respond(np.ones(800))[6:]
    assert np.ptp(responses) < 0.005


@pytest.mark.parametrize(
    ("name", "settings", "flag"),
    [
        ("sim:optical", {}, Flag.CLIPPED),
        ("sim:optical", {"meter": "rigol_ds1000z"}, Flag.CLIPPED),
        ("sim:optical", {"meter": "keysight_34461a", "adc_range": (0, 0.1)}, Flag.OVERLOAD),
        ("sim:optical", {"meter": "thorlabs_pm100", "adc_range": (0, 0.1)}, Flag.OVERLOAD),
        ("sim:serial", {}, Flag.CLIPPED),
        ("sim:memristor", {"adc_range": (0, 0.1)}, Flag.OVERLOAD),
        ("sim:memristor", {"adc_range": (0, 0.1), "source": "keithley_2400"}, Flag.COMPLIANCE),
        ("sim:memristor", {"gain": 30}, Flag.COMPLIANCE),
    ],
)
def test_reading_at_a_rail_is_flagged_and_finite(noise_free, name, settings, flag):
    adc_settings = {} if "gain" in settings else {"adc_range": (-0.3, 0.3)}
    with hw.open_device(name, **noise_free | {"transfer": "linear"} | adc_settings | settings) as device:
        readings = device.neurons.start(0, 1, 3).step([[0.05, 1.0, 0.1]])
    assert readings.flags.tolist() == [[0, flag, 0]]
    assert 0.1 < readings.values[0, 1] < 21


def test_clipped_transmission_is_not_stored():
    with (
        hw.open_device("sim:optical", adc_range=(-0.1, 0.8)) as device,
        pytest.raises(hw.InstrumentError, match="clipped"),
    ):
        device.synapses.program(np.ones((2, 2)), 0)


def test_write_and_verify_converges_within_its_tolerance(start_virtual_bench, open_device, noise_free):
    bench = start_virtual_bench("sim:memristor", **noise_free, tolerance=0.03)
    cells, cell = open_device(bench).synapses.cells, bench.endpoints["source"].instrument.cell
    for key, target in enumerate(np.linspace(0, 1, 21)):
        stored = cells.write(np.array([target]), key).values().item()
        assert stored == pytest.approx(cell.level, abs=1e-3)
        assert cell.level == pytest.approx(target, abs=0.031)
    assert cells.pulse_count >= len(cell.pulses) > 21


def test_writing_the_cell_does_not_change_the_neuron(noise_free):
    with hw.open_device("sim:memristor", **noise_free) as device:
        before = device.neurons.respond([0.7])
        stored = device.synapses.cells.write(np.array([0.9]), 0)
        assert device.neurons.respond([0.7]) == before
    with pytest.raises(hw.InputError, match="unknown"):
        stored.values(60.0)


@pytest.mark.parametrize("clock_error_ppm", [-50, 50])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sim:optical", {"meter": "keysight_infiniivision"}),
        ("sim:optical", {"meter": "keysight_infiniivision", "samples_per_slot": 4}),
        ("sim:optical", {"meter": "rigol_ds1000z"}),
        ("sim:optical", {"meter": "rigol_ds1000z", "slot_time": 1.3e-6, "samples_per_slot": 4}),
        ("sim:optical", {"meter": "rigol_ds1000z", "settle": 0}),
        ("sim:optical", {"meter": "keysight_34465a"}),
        ("sim:optical", {"meter": "keysight_34465a", "slot_time": 4.1e-3}),
        ("sim:optical", {"meter": "keysight_34465a", "slot_time": 3.21e-4}),
        ("sim:optical", {"meter": "keysight_34461a"}),
        ("sim:optical", {"meter": "thorlabs_pm100"}),
        ("sim:memristor", {"source": "keithley_2450"}),
        ("sim:memristor", {"source": "keithley_2400"}),
        ("sim:serial", {}),
    ],
    ids=str,
)
def test_no_reading_comes_from_another_slot_in_the_longest_record(
    noise_free, name, settings, clock_error_ppm
):
    settings = noise_free | settings | {"clock_error_ppm": clock_error_ppm, "transfer": "linear", "gain": 0.9}
    with hw.open_device(name, seed=0, **settings, guard_slots=0) as device:
        mode = device.neurons.station.mode
        slot_count = 100 if mode.name == "point" else mode.capacity
        # Neighbours differ by at least 0.5, so one sample from another slot would exceed the tolerance.
        drive = np.random.default_rng(0).uniform(0.25, 1, slot_count) * (-1) ** np.arange(slot_count)
        np.testing.assert_allclose(device.neurons.respond(drive), 0.9 * drive, atol=0.008)


@pytest.mark.parametrize("clock_error_ppm", [-900, -25, 25, 900])
def test_fitted_rate_is_the_clock_error(start_virtual_bench, open_device, clock_error_ppm):
    bench = start_virtual_bench("sim:optical", meter="rigol_ds1000z", clock_error_ppm=clock_error_ppm)
    station = open_device(bench).neurons.station
    with station.enable_source("source"):
        levels = np.random.default_rng(0).uniform(-1.75, 1.75, station.mode.capacity)
        alignment = station.mode.capture_levels(levels)[1]
    # One sample is 5 ppm of this record.
    assert (alignment.pitch / alignment.nominal_pitch - 1) * 1e6 == pytest.approx(clock_error_ppm, abs=7.5)


@pytest.mark.parametrize("clock_error_ppm", [-5000, 1500])
def test_clock_error_beyond_the_search_range_is_an_error(clock_error_ppm):
    with hw.open_device(
        "sim:optical", seed=0, meter="rigol_ds1000z", clock_error_ppm=clock_error_ppm
    ) as device:
        for seed in range(5):
            with pytest.raises(hw.InstrumentError, match="trailing marker"):
                device.neurons.respond(np.random.default_rng(seed).uniform(-1, 1, 20_000))


@given(
    pitch=st.floats(4, 20),
    clock_error=st.floats(-1e-3, 1e-3),
    delay=st.floats(0, 7.5),
    slot_count=st.integers(1, 3000),
    settle=st.floats(0, 0.8),
)
def test_markers_locate_every_slot_at_any_sample_rate(pitch, clock_error, delay, slot_count, settle):
    timing = NeuronSettings(drive=(-1, 1), slot_time=1, samples_per_slot=math.ceil(pitch), settle=settle)
    frame, rng = MarkerFrame(timing), np.random.default_rng(slot_count)
    levels = rng.uniform(-1, 1, slot_count)
    waveform, times = frame.wrap_levels(levels), np.arange(frame.count_samples(slot_count)) / pitch
    values = waveform.take(np.floor(times / (1 + clock_error) - delay).astype(int), mode="clip")
    record = Samples(values + rng.normal(0, 1e-4, len(values)), np.zeros(len(values), np.uint8), times)
    readings = average_slots(record, frame.align_record(record, slot_count), slot_count, timing)
    np.testing.assert_allclose(readings.values, levels, atol=1e-3)


def test_oscilloscope_that_records_at_half_the_rate_is_aligned(start_virtual_bench, open_device, noise_free):
    bench = start_virtual_bench("sim:optical", **noise_free, transfer="linear", clock_error_ppm=-50)
    scope = bench.endpoints["meter"].instrument
    get_timebase = scope._get_timebase
    scope._get_timebase = lambda: (get_timebase()[0] // 2, *get_timebase()[1:])
    drive = np.random.default_rng(0).uniform(-1, 1, 20_000)
    np.testing.assert_allclose(open_device(bench).neurons.respond(drive), drive, atol=0.008)


@pytest.mark.parametrize("source", ["keithley_2400", "keithley_2450"])
def test_keithley_timing_follows_its_line_frequency(start_virtual_bench, open_device, source):
    settings = {"source": source, "slot_time": 0.018}
    device = open_device(
        start_virtual_bench("sim:memristor", **settings, line_frequency=60), source={"nplc": 1}
    )
    times = device.neurons.start(0, 1, 5).step(np.zeros((1, 5))).times
    np.testing.assert_allclose(np.diff(times), 0.018, atol=1e-4)
    with pytest.raises(hw.InputError, match=r"nplc=1 takes 0\.02 s at 50 Hz"):
        open_device(start_virtual_bench("sim:memristor", **settings), source={"nplc": 1})


def test_stale_arm_event_does_not_start_the_waveform_early(start_virtual_bench, open_device):
    bench = start_virtual_bench("sim:optical")
    scope, device = bench.endpoints["meter"].instrument, open_device(bench)
    scope.arming_queries = 3
    scope.receive_bytes(b":RUN\n")
    assert device.neurons.respond([1.0])[0] == pytest.approx(1, abs=0.2)
