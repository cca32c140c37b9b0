"""A source-measure unit and a switch matrix, against the state of the virtual array behind them."""

import signal
from pathlib import Path

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.emulator.crossbars.nodal import solve_effective_conductances

EXAMPLE = Path(__file__).parents[2] / "drivers" / "crossbar_2450_34980a.toml"
EXACT_READINGS = {"d_read_a": 0.0, "d_read_m": 0.0, "alpha": 0.0}
LEVELS = np.random.default_rng(0).uniform(0, 0.9, (3, 4))
INPUTS = np.random.default_rng(1).integers(0, 8, (5, 4)) / 7


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"source": "keithley_2400"},
        {"readout": "line", "input_bits": 3},
        {"selectors": False},
        {"line_resistance": 20.0},
    ],
    ids=str,
)
def test_products_come_from_the_programmed_cells(open_array, settings):
    device, bench = open_array(**EXACT_READINGS, **settings)
    tile = device.crossbar.program_tile(LEVELS, 0)
    levels = bench.circuit.levels
    if resistance := settings.get("line_resistance"):
        levels = (solve_effective_conductances(1e-5 + 9e-5 * levels, resistance) - 1e-5) / 9e-5
    assert np.abs(levels - LEVELS).max() < 0.045
    np.testing.assert_allclose(tile.multiply_inputs(INPUTS, 1).values, INPUTS @ levels.T, atol=2e-3)
    assert tile.pulse_count == bench.circuit.pulse_counts.sum() == hw.read_array_log(device).write_count
    assert (bench.matrix.hot_switch_count, bench.circuit.closed_channels) == (0, set())
    assert not bench.circuit.is_enabled
    assert bench.circuit.max_voltage <= 1.9


def test_example_file_runs_and_opens_latched_relays(open_array, tmp_path):
    device, bench = open_array(shape=(8, 8))
    device.close()
    text = EXAMPLE.read_text()
    for table in (bench.file["source"], bench.file["instruments"]["matrix"]):
        text = text.replace('address = ""', f'address = "{table["address"]}"', 1)
    (path := tmp_path / "bench.toml").write_text(text.replace("[limits]", "guard = false\n[limits]"))
    bench.circuit.closed_channels |= {1108, 1216}
    with hw.open_device(path, mapping="offset") as device:
        outputs = hw.program_matrix(device, [[1.0, -0.5]]).multiply_inputs([[-1.0, 0.0]])
    assert outputs == pytest.approx(-1, abs=0.2)
    assert np.argwhere(bench.circuit.pulse_counts).tolist() == [[0, 0], [0, 1]]


def test_source_that_was_switched_on_manually_is_off_before_switching(open_array):
    device, bench = open_array()
    device.prepare()
    device.crossbar.station.source.switch_on(0.1)
    device.crossbar.program_tile(LEVELS[:1, :1], 0)
    assert bench.matrix.hot_switch_count == 0


def test_relay_that_does_not_close_stops_the_run_before_any_pulse(open_array):
    device, bench = open_array()
    bench.matrix.switch_channels = lambda is_closed, *arguments: None
    with pytest.raises(hw.InstrumentError, match="did not close channel 1101"):
        hw.program_matrix(device, LEVELS).multiply_inputs(INPUTS)
    assert not bench.circuit.pulse_counts.any()
    assert not bench.circuit.is_enabled


def test_faulty_cells_are_logged_and_the_run_completes(open_array, build_network, tmp_path):
    device, bench = open_array(max_pulses=12, mapping="offset")
    bench.circuit.is_stuck[0, :3], bench.circuit.levels[0, :3] = True, [-0.1, 50.0, -1.0]
    run = hw.analog_inference(device, *build_network((4, 3)), trials=1, out=tmp_path / "run.h5")
    faults = hw.read_array_log(run.path).tabulate_faults().set_index(["output", "input"])["cause"]
    assert faults[0].tolist() == ["missed its level", "is shorted", "reads a negative resistance"]
    assert bench.circuit.pulse_counts[0, :3].tolist() == [12, 1, 1]
    assert run.complete
    assert run.clipped.max() > 0
    assert "[0, 1] is shorted" in " ".join(hw.load_run(run.path).notes)


@pytest.mark.parametrize("sweep_index", [9, 70, 150])
def test_resume_sends_no_pulse_twice(build_network, tmp_path, monkeypatch, sweep_index):
    from hwnoise.drivers.arrays.station import ArrayStation

    sweeps, sweep_lines = [], ArrayStation.sweep_lines

    def record_sweep(station, output, inputs, volts, is_guarded):
        samples = sweep_lines(station, output, inputs, volts, is_guarded)
        sweeps.append(None if is_guarded else (output, *inputs, volts[0]))
        if len(sweeps) == sweep_index:
            signal.raise_signal(signal.SIGINT)
        return samples

    def start_run(path):
        with hw.open_device("sim:crossbar", seed=1, shape=(3, 3), mapping="offset") as device:
            return hw.analog_inference(device, *build_network((4, 3, 2)), trials=2, out=path)

    monkeypatch.setattr(ArrayStation, "sweep_lines", record_sweep)
    with pytest.raises(KeyboardInterrupt):
        start_run(tmp_path / "run.h5")
    resumed = hw.resume(tmp_path / "run.h5")
    pulses = [sweep for sweep in sweeps if sweep]
    sweeps[:] = [None] * sweep_index
    expected = start_run(None)
    assert pulses == [sweep for sweep in sweeps if sweep]
    assert hw.read_array_log(resumed.path).write_count == len(pulses) == expected.pulse_counts.sum()
    np.testing.assert_array_equal(resumed.pulse_counts, expected.pulse_counts)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tile_outputs": 9}, "tile_outputs=9 is too large"),
        ({"line_resistance": -2.5}, "line_resistance must be greater than or equal to 0, not -2.5"),
        ({"conductance": [-1e-5, 1e-4]}, "must not be negative"),
        ({"set_voltage": [0.7, 2.5]}, "array.set_voltage reaches 2.5"),
        ({"conductance": [1e-5, 1e-2]}, "limits.compliance"),
        ({"stuck_of": 0.1}, "stuck_off"),
    ],
)
def test_invalid_setting_is_refused(settings, message):
    with pytest.raises(hw.InputError, match=message):
        hw.open_device("sim:crossbar", **settings)


def test_invalid_tile_is_refused_before_any_pulse(open_array):
    device, bench = open_array()
    for levels, message in ((np.ones((4, 4)), "too large"), (-LEVELS, "between 0 and 1")):
        with pytest.raises(hw.InputError, match=message):
            device.crossbar.program_tile(levels, 0)
    assert not bench.circuit.pulse_counts.any()
