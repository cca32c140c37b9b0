"""A reservoir's coupling matrix on synapses or on a crossbar."""

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.device.crossbar import Crossbar, ProductReadings, ProgrammedTile
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.runfile.progress import watch_progress

RANDOM = np.random.default_rng(0)
W_RES, W_IN, INPUTS = RANDOM.normal(0, 0.3, (12, 12)), RANDOM.normal(size=12), RANDOM.normal(size=20)
RESERVOIR = hw.Reservoir(w_in=W_IN, w_res=W_RES, gamma=0.7)
TASK = {
    "neurons": 20,
    "seeds": 2,
    "washout": 20,
    "train": 150,
    "validation": 40,
    "test": 60,
    "input_scale": 0.2,
}


def run_states(device, repeats=1):
    return device.neurons.start(1, repeats, 12).run(RESERVOIR, INPUTS, record_states=True).states


def simulate_states(multiply):
    states = [np.zeros(12)]
    for sample in INPUTS:
        states.append(np.tanh(0.3 * sample * W_IN + 0.7 * multiply(states[-1])))
    return np.array(states[1:])


@pytest.mark.parametrize("converters", [{}, {"dac_bits": 3}], ids=["fused", "stepwise"])
def test_the_feedback_is_the_programmed_product(converters):
    settings = {f"coupling_{name}": value for name, value in converters.items()}
    states = run_states(hw.open_device("tanh", coupling="generic", coupling_line_resistance=100, **settings))
    matrix = hw.program_matrix(hw.open_device("generic", line_resistance=100), W_RES.T, **converters)
    np.testing.assert_allclose(states[:, 0], simulate_states(matrix.multiply_inputs), atol=1e-5)
    assert np.abs(states[:, 0] - simulate_states(lambda state: state @ W_RES)).max() > 0.02


def test_read_noise_of_the_coupling_has_its_variance():
    states = run_states(hw.open_device("linear", seed=1, coupling="generic", coupling_d_read_a=1e-3), 2000)
    expected = 0.7**2 * 2e-3 * np.abs(W_RES).max() ** 2 * np.sum(states[0, 0] ** 2)
    assert states[1].var(axis=0).mean() == pytest.approx(expected, rel=0.04)


def test_a_calibrated_adc_resolves_the_feedback():
    exact = simulate_states(lambda state: state @ W_RES)
    devices = [
        hw.open_device("tanh", seed=1, coupling="generic", coupling_adc_bits=5, coupling_adc_bound=bound)
        for bound in (None, "calibrate")
    ]
    fixed_error, calibrated_error = (np.std(run_states(device)[:, 0] - exact) for device in devices)
    assert calibrated_error < 0.4 * fixed_error


class HalvingTile(ProgrammedTile):
    def __init__(self, levels):
        self.levels = levels

    def multiply_inputs(self, inputs, key, time=0.0):
        return ProductReadings(inputs @ self.levels.T / 2)


class HalvingCrossbar(Crossbar):
    max_shape, write_count = (8, 8), 0

    def program_tile(self, levels, key):
        self.write_count += 1
        return HalvingTile(levels)


def test_a_bench_holds_the_matrix_and_closes_with_the_neurons():
    bench, closed = Device("array", "bench", KeySource(1), crossbar=HalvingCrossbar()), []
    bench.cleanup.callback(closed.append, True)
    with hw.open_device("tanh") as device:
        hw.attach_coupling(device, bench)
        for _ in range(2):
            expected = simulate_states(lambda state: state @ W_RES / 2)
            np.testing.assert_allclose(run_states(device)[:, 0], expected, atol=1e-5)
    assert (device.origin, bench.crossbar.write_count, closed) == ("bench", 4, [True])


def test_a_task_resumes_without_its_twin_file(tmp_path):
    def interrupt_run(kind, done, total):
        if done >= 2:
            raise KeyboardInterrupt

    twin = tmp_path / "twin.toml"
    twin.write_text('format = "hwnoise-twin"\nversion = 1\n[synapses]\ncell = "rram"\nd_read_a = 1e-3\n')
    expected = hw.esn_task(hw.open_device("tanh", seed=1, coupling=twin), **TASK)
    assert expected.noise_free.value == hw.esn_task(hw.open_device("tanh"), **TASK).nmse.value
    assert expected.nmse.value > expected.noise_free.value
    with pytest.raises(KeyboardInterrupt), watch_progress(interrupt_run):
        hw.esn_task(hw.open_device("tanh", seed=1, coupling=twin), out=tmp_path / "run.h5", **TASK)
    twin.unlink()
    assert hw.resume(tmp_path / "run.h5").to_json() == expected.to_json()


def test_a_coupling_setting_is_a_sweep_axis():
    grid, settings = {"coupling_line_resistance": [0, 1e6]}, TASK | {"coupling": "generic"}
    capacity = hw.sweep("esn_task", "tanh", grid, settings=settings | {"task": "memory"}, seed=1).capacity
    assert capacity[0] > 1.5 * capacity[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"coupling_line_resistance": 1}, "Unknown setting of tanh 'coupling_line_resistance'"),
        ({"coupling": "tanh"}, "tanh has no synapses and no crossbar"),
        ({"coupling": "sim:optical"}, "must be a preset or a twin, not 'sim:optical'"),
        ({"coupling": "rram", "coupling_time": 1e7}, "data end"),
        ({"coupling": "pcm", "coupling_line_resistance": -1}, "coupling: line_resistance must be greater"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(hw.InputError, match=message):
        hw.open_device("tanh", **settings)
