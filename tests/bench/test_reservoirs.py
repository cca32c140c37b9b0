import itertools
import logging
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings, strategies as st

import hwnoise as hw
from hwnoise.device.keys import KeySource, generator
from hwnoise.device.loop_model import LoopModel
from hwnoise.drivers.bench.parser import parse_bench
from hwnoise.drivers.reservoirs.resampling import compute_read_offsets, interpolate_with_constant_noise
from hwnoise.runfile.progress import watch_progress
from hwnoise.virtual.benches import connect_bench
from hwnoise.virtual.memristive_network import advance_network, build_network

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "drivers"
INPUTS = generator(0).uniform(-1, 1, 1200)
NOISE_FREE_LOOP = {"d_a": 0, "d_m": 0, "d_floor": 0, "dark": 0, "jitter": 0, "adc_bits": 16}
SMALL_BENCHES = {"sim:delay_loop": {"node_count": 12, "washout": 60}, "sim:electrodes": {"node_count": 6}}
TASK = {"seeds": 1, "washout": 30, "train": 300, "validation": 100, "test": 100}


def simulate_loop(inputs, node_count):
    """The default loop, at 8 samples per slot after settling at rest, as [step, node, sample]."""
    mask = LoopModel(node_count=node_count).build_mask()[0]
    drive = np.outer(np.pad(inputs, (200, 0)), mask).repeat(8)
    delay, rate = 8 * (node_count + 1), 1 - np.exp(-2 * np.pi * 0.8 / 8)
    line = [0.0] * delay
    for level in drive.tolist():
        output = np.sin(np.pi / 4 * (1.25 * line[-delay] + 0.25 * level + 1.8)) ** 2
        line.append(line[-1] + rate * (output - line[-1]))
    return np.reshape(line[delay:], (-1, node_count, 8))[200:]


def fit_read_time(states, samples):
    """Return the samples by which `states` precede the sixth, and the relative residuals."""
    slope, errors = samples[..., 4] - samples[..., 5], states - samples[..., 5]
    lead = np.sum(errors * slope) / np.sum(slope**2)
    return lead, (errors - lead * slope) / states.std()


@pytest.mark.parametrize(
    ("meter", "clock_error_ppm"),
    [("keysight_infiniivision", 15), ("keysight_infiniivision", -700), ("rigol_ds1000z", 300)],
)
def test_loop_nodes_match_an_independent_loop_despite_the_clock_error(meter, clock_error_ppm):
    options = {"meter": meter, "clock_error_ppm": clock_error_ppm, "node_count": 10, **NOISE_FREE_LOOP}
    with hw.open_device("sim:delay_loop", **options) as bench:
        states = hw.record_states(bench, INPUTS).states[0]
    lead, residuals = fit_read_time(states, simulate_loop(INPUTS, 10))
    assert abs(lead) < 1
    # The first steps follow the leading marker, and the last have the largest clock offset.
    for steps in (slice(10), slice(None), slice(-50, None)):
        assert np.sqrt(np.mean(residuals[steps] ** 2)) < 0.025


def test_read_time_does_not_follow_the_sampling_grid():
    samples, leads = simulate_loop(INPUTS[:100], 50), []
    for delay in 2.3e-6 + np.arange(4) * 1.25e-7 / 4:
        with hw.open_device("sim:delay_loop", delay=delay, washout=50, **NOISE_FREE_LOOP) as bench:
            leads.append(fit_read_time(hw.record_states(bench, INPUTS[:100]).states[0], samples)[0])
    assert np.ptp(leads) < 0.35  # whole samples would give 0.75


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.floats(2, 6))
def test_interpolation_is_unbiased_and_passes_half_of_the_noise(position):
    weights = np.ravel([interpolate_with_constant_noise(unit, np.array([position])) for unit in np.eye(9)])
    assert (weights.sum(), weights @ np.arange(9), weights @ weights) == pytest.approx((1, position, 0.5))


@pytest.mark.parametrize(("pitch", "settle"), [(4, 0.5), (4, 0.75), (8, 0.1), (8, 0.5), (8, 0.75), (20, 0.9)])
def test_no_reading_includes_a_sample_of_an_adjacent_slot(pitch, settle):
    levels, offsets = np.arange(40) % 2, compute_read_offsets(pitch, settle)
    # Alignment determines a sharp edge only to the interval between two samples.
    for start, edge_lead in itertools.product(20 + np.arange(8) / 8, (0.01, 0.5, 0.99)):
        slot_indices = ((np.arange(30 * pitch) - start + edge_lead) // pitch).astype(int)
        positions = start + pitch * np.arange(10)[:, None] + offsets
        readings = interpolate_with_constant_noise(levels[slot_indices].astype(float), positions)
        assert readings.mean(axis=1) == pytest.approx(levels[:10], abs=1e-12)


def test_meter_noise_does_not_depend_on_the_cable_delay():
    options = NOISE_FREE_LOOP | {"d_floor": 1e-5, "node_count": 20, "washout": 50, "clock_error_ppm": 0}
    for delay in 2.3e-6 + np.arange(4) * 1.25e-7 / 4:
        with hw.open_device("sim:delay_loop", seed=1, **options, delay=delay) as bench:
            states = hw.record_states(bench, np.zeros(200)).states
        assert states.var() == pytest.approx(0.5e-5, rel=0.1)  # linear interpolation gives 0.5e-5 to 1e-5


def test_sequence_is_one_upload_and_one_capture(start_virtual_bench):
    bench = start_virtual_bench("sim:delay_loop")
    instruments = {name: endpoint.instrument for name, endpoint in bench.control_endpoints.items()}
    with connect_bench("loop", bench, KeySource(0)) as device:
        sequence = device.state_source.start_sequence(0, 1)
        assert sequence.acquire_states(INPUTS).values.shape == (1, 1200, 50)
        assert instruments["meter"].capture_count == 1
        assert instruments["source"].peak_volts <= 0.51
        with pytest.raises(hw.InputError, match="cannot pause"):
            sequence.acquire_states(INPUTS)
        with pytest.raises(hw.InputError, match=r"inputs\[0, 0\] = 1.5 is outside"):
            hw.record_states(device, [1.5, 0])
    assert not instruments["source"]["output", 1]


def test_long_sequence_is_overlapped_or_refused():
    options = {"meter": "rigol_ds1000z", "node_count": 30, **NOISE_FREE_LOOP}
    with hw.open_device("sim:delay_loop", **options) as bench:
        assert len(bench.state_source.list_captures(len(INPUTS))) > 1
        states, limit = hw.record_states(bench, INPUTS).states[0], bench.state_source.max_steps
    _, residuals = fit_read_time(states, simulate_loop(INPUTS, 30))
    assert np.sqrt(np.mean(residuals**2, axis=1)).max() < 0.05
    with (
        hw.open_device("sim:delay_loop", overlap=False, **options) as bench,
        pytest.raises(hw.InputError, match=f"1,200 steps, but one capture holds at most {limit};"),
    ):
        hw.record_states(bench, INPUTS)


def test_network_obeys_kirchhoff_and_its_state_equation():
    network = build_network(20, seed=3)
    states = generator(1).uniform(0, 1, len(network.junctions))
    conductances, initial_states = network.off_conductances * (1 + 29 * states), states.copy()
    voltages = advance_network(network, states, np.array([1.5]), 1e-9, np.ones((1, len(states))))[0]
    incidence = np.eye(20)[network.junctions[:, 0]] - np.eye(20)[network.junctions[:, 1]]
    currents = incidence.T @ (conductances * (incidence @ voltages))
    assert voltages[-2:].tolist() == [1.5, 0]
    assert np.abs(currents[:-2]).max() < 1e-12 < currents[-2]
    volts = np.abs(incidence @ voltages)
    growth = network.potentiation_rates * np.exp(volts / 0.16) * (1 - initial_states)
    decay = network.depression_rates * np.exp(-volts / 2) * initial_states
    assert (states - initial_states) / 1e-9 == pytest.approx(growth - decay, rel=1e-3)


def test_oscilloscopes_and_scanner_read_the_same_electrodes():
    states = []
    for meter in ("keysight_infiniivision", "scanner"):
        options = {"meter": meter, "node_count": 7, "d_floor": 0, "d_conductance": 0, "adc_bits": 16}
        with hw.open_device("sim:electrodes", **options) as bench:
            states.append(hw.record_states(bench, INPUTS[:100]).states[0])
    assert np.abs(states[0] - states[1]).max() < 1e-3
    assert np.linalg.matrix_rank(states[0], 1e-3) >= 5


def test_slow_instruments_stop_a_scanned_sequence(start_virtual_bench, tmp_path):
    bench = start_virtual_bench("sim:electrodes", meter="scanner", slot_time=1e-6)
    (path := tmp_path / "bench.toml").write_text(tomli_w.dumps(bench.file | {"guard": False}))
    with hw.open_device(path) as device:
        with pytest.raises(hw.InstrumentError, match="increase slot_time"):
            hw.record_states(device, INPUTS)
        assert not bench.control_endpoints["source"].instrument["output", 1]


@pytest.mark.parametrize("name", SMALL_BENCHES)
def test_sweep_and_remedies_run_and_studies_of_a_twin_are_refused(name):
    with hw.open_device(name, seed=1, **SMALL_BENCHES[name]) as bench:
        assert hw.compare_remedies(bench, **TASK).complete
        for study, options in ((hw.noise_budget, {}), (hw.noise_tolerance, {"limit": 0.9})):
            with pytest.raises(hw.InputError, match="needs an emulator or a twin"):
                study(bench, **options, **TASK)
    grid = {"d_floor": [1e-4, 1e-3], "washout": [30]}
    sweep = hw.sweep("esn_noise", name, grid, settings={"steps": 10, "repeats": 5}, seed=1)
    low, high = sweep.to_xarray()["mean_variance"].values.ravel()
    assert 5 < high / low < 20


@pytest.mark.parametrize(("kind", "node_count"), [("delay_loop", 50), ("electrodes", 8)])
def test_example_file_runs(kind, node_count, start_virtual_bench, tmp_path, cli):
    bench = start_virtual_bench(f"sim:{kind}", node_count=node_count)
    content = tomllib.loads((EXAMPLE_DIRECTORY / f"{kind}_33500b_infiniivision.toml").read_text())
    for name, table in bench.file["instruments"].items():
        content.get("instruments", content)[name]["address"] = table["address"]
    content[kind]["washout"] = 60
    (path := tmp_path / "bench.toml").write_text(tomli_w.dumps(content | {"guard": False}))
    assert "waveform mode" in cli("bench", "check", path).stdout
    with hw.open_device(path) as device:
        recording = hw.record_states(device, INPUTS[:200], repeat_count=2)
    assert recording.states.shape == (2, 200, node_count)
    assert not recording.notes
    assert np.corrcoef(recording.states.reshape(2, -1))[0, 1] > 0.99


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("delay_loop", {"drive": [-2, 2]}, "drive reaches -2"),
        ("delay_loop", {"guard_slots": 2}, "cannot pause"),
        ("delay_loop", {"mask": [1, -1]}, r"node_count=50, but mask has shape \(2,\)"),
        ("delay_loop", {"washout": 0}, "washout"),
        ("electrodes", {"meters": ["scope_1", "scope_1"]}, "must not repeat"),
        ("electrodes", {"meters": ["scope_3"]}, "scope_3 is missing"),
        ("electrodes", {"meters": ["scope_1", "scope_2", "source"]}, "does not measure"),
    ],
)
def test_invalid_table_is_refused_before_connecting(kind, changes, message):
    content = tomllib.loads((EXAMPLE_DIRECTORY / f"{kind}_33500b_infiniivision.toml").read_text())
    tables = (
        content["instruments"].values() if kind == "electrodes" else (content["source"], content["meter"])
    )
    for index, table in enumerate(tables):
        table["address"] = f"ASRL{index + 1}::INSTR"
    content[kind] |= changes
    with pytest.raises(hw.InputError, match=message):
        parse_bench("bench.toml", content, {})


@pytest.mark.parametrize("name", SMALL_BENCHES)
def test_tasks_run_on_the_bench(name):
    labels = np.arange(24) % 2
    sequences = [generator(index).normal(label, 0.2, 6 + index % 5) for index, label in enumerate(labels)]
    with hw.open_device(name, seed=1, **SMALL_BENCHES[name]) as bench:
        assert hw.esn_task(bench, "narma2", **TASK).score.value < 0.6
        assert hw.esn_task(bench, "lorenz", **TASK).score.value < 0.3
        assert hw.generate_series(bench, "mackey-glass", steps=4, **TASK).complete
        assert hw.classify_sequences(bench, sequences, labels, seeds=1).score.value > 0.8


@pytest.mark.parametrize("name", SMALL_BENCHES)
def test_recorded_twin_predicts_the_bench_and_a_run_resumes(name, tmp_path):
    def interrupt_run(kind, done_count, total_count):
        if done_count == 2:
            raise KeyboardInterrupt

    with (
        hw.open_device(name, seed=1, **SMALL_BENCHES[name]) as bench,
        pytest.raises(KeyboardInterrupt),
        watch_progress(interrupt_run),
    ):
        hw.record_states(bench, INPUTS, repeat_count=2, out=tmp_path / "run.h5")
    recording = hw.resume(tmp_path / "run.h5").recording
    assert 0 < np.std(np.diff(recording.states, axis=0)) < 0.05 * recording.states.std()
    twin_path = hw.calibrate_recording(recording).save(tmp_path / "twin.toml")
    with hw.open_device(name, seed=2, **SMALL_BENCHES[name]) as bench:
        comparison = hw.compare(bench, twin_path, "task", runs=2, task="narma10", **TASK)
    assert abs(comparison.difference.value) < 0.15


def apply_moving_sum(inputs):
    return np.column_stack([inputs, np.convolve(inputs, np.ones(4))[: len(inputs)]])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(step_count=st.integers(1, 80), washout=st.integers(4, 10), extra_steps=st.integers(0, 20))
def test_overlapped_calls_equal_one_call(step_count, washout, extra_steps):
    lengths, max_steps = [], 2 * washout + extra_steps

    def acquire_states(inputs):
        lengths.append(len(inputs))
        return apply_moving_sum(inputs)

    options = {"node_count": 2, "limits": (-1, 1), "max_steps": max_steps, "washout": washout}
    with hw.reservoir_from_callable(acquire_states, **options) as device:
        states = device.state_source.start_sequence(0, 1).acquire_states(INPUTS[:step_count]).values[0]
    assert states == pytest.approx(apply_moving_sum(INPUTS[:step_count]))
    assert max(lengths) <= max_steps


def test_short_washout_is_reported(caplog):
    options = {"node_count": 1, "limits": (0, 1), "max_steps": 20, "washout": 8}
    with hw.reservoir_from_callable(np.cumsum, **options) as device, caplog.at_level(logging.WARNING):
        hw.record_states(device, np.ones(30))
    assert "increase washout" in caplog.text


def test_callable_is_limited_logged_and_switched_off(tmp_path):
    calls = []
    options = {"node_count": 2, "limits": (0, 1), "switch": calls.append, "state_range": (-1, 3.5)}
    with hw.reservoir_from_callable(apply_moving_sum, max_steps=50, **options) as device:
        with pytest.raises(hw.InputError, match="outside"):
            hw.record_states(device, [0, 2])
        with pytest.raises(hw.InputError, match="at most 50"):
            hw.record_states(device, np.zeros(51))
        assert not calls
        hw.record_states(device, np.ones(10), out=tmp_path / "run.h5")
        assert calls == [True]
    assert calls == [True, False]
    run = hw.load_run(tmp_path / "run.h5")
    assert (run.origin, run.record.device["input_range"]) == ("bench", [[0], [1]])
    assert run.record.arrays["limit_counts"].tolist() == [[0, 7]]


@pytest.mark.parametrize(
    ("acquire", "message"),
    [
        (lambda inputs: 1 / 0, "failed in acquire: ZeroDivisionError"),
        (lambda inputs: np.zeros((2, 5)), r"shape \(2, 5\), expected \(5, 2\)"),
        (lambda inputs: np.full((5, 2), np.nan), "invalid states"),
        (lambda inputs: None, "invalid states"),
    ],
)
def test_failing_callable_switches_the_reservoir_off(acquire, message):
    calls = []
    with hw.reservoir_from_callable(acquire, node_count=2, limits=(0, 1), switch=calls.append) as device:
        with pytest.raises(hw.InstrumentError, match=message):
            hw.record_states(device, np.zeros(5))
        assert calls == [True, False]
