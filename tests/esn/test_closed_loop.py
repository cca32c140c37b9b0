"""The shortcuts of closed-loop generation, and its figure."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import hwnoise as hw
from hwnoise.emulator.neurons import sequence
from hwnoise.experiments.esn.tasks import reference

OPTIONS = {"seeds": 3, "starts": 2, "steps": 120, "train": 600, "validation": 200}


def build_reservoir(w_res):
    return hw.Reservoir(w_in=np.linspace(-1, 1, w_res.shape[0]), w_res=w_res, gamma=0.8, leak=0.7)


@pytest.mark.parametrize("w_res", [hw.random_matrix(37), hw.ring_matrix(90), hw.uniform_matrix(5)])
def test_a_constant_reservoir_is_packed_once_and_gives_the_same_bits(w_res, monkeypatch):
    neurons, inputs = hw.open_device("tanh", seed=1, d_a=1e-3, d_drift=1e-3).neurons, np.sin(np.arange(9))
    expected = neurons.start(5, 1, w_res.shape[0]).run(build_reservoir(w_res), inputs).outputs
    calls, pack_coupling = [], sequence.pack_coupling
    monkeypatch.setattr(sequence, "pack_coupling", lambda *args: calls.append(1) or pack_coupling(*args))
    stepped, reservoir = neurons.start(5, 1, w_res.shape[0]), build_reservoir(w_res).mark_constant()
    np.testing.assert_array_equal([stepped.run(reservoir, [value]).outputs[0] for value in inputs], expected)
    assert len(calls) == 1


def test_an_ordinary_reservoir_may_change_between_calls():
    stepped, reservoir = hw.open_device("linear").neurons.start(0, 1, 4), build_reservoir(np.eye(4))
    states = stepped.run(reservoir, [1.0], record_states=True).states
    reservoir.w_res[:] = 0
    np.testing.assert_allclose(
        stepped.run(reservoir, [0.0], record_states=True).states, 0.3 * states, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("name", "options"), [("tanh", {"neurons": 30, "input_scale": 0.1}), ("delay_loop", {})]
)
def test_the_copied_reference_of_a_noise_free_device_equals_a_computed_one(
    name, options, monkeypatch, tmp_path
):
    assert reference.is_noise_free(hw.open_device(name))
    assert not reference.is_noise_free(hw.open_device(name, d_a=1e-12))
    hw.generate_series(hw.open_device(name, seed=1), out=tmp_path / "run.h5", **OPTIONS, **options)
    monkeypatch.setattr(reference, "is_noise_free", lambda device: False)
    expected = hw.generate_series(hw.open_device(name, seed=1), **OPTIONS, **options)
    np.testing.assert_equal(dict(hw.load_run(tmp_path / "run.h5").record.arrays), expected.record.arrays)


def test_the_figure_shows_the_forecast_closest_to_the_median():
    run = hw.generate_series(hw.open_device("tanh", seed=1), neurons=50, input_scale=0.1, **OPTIONS)
    _, prediction, forecast_mark, median_mark = run.plot_predictions(Figure().subplots()).lines
    times = run.get_trial_array("forecast_steps")[:, 0] * run.settings["time_per_step"]
    index = np.abs(times - run.valid_time.value).argmin()
    assert [forecast_mark.get_xdata()[0], median_mark.get_xdata()[0]] == pytest.approx(
        [times[index], run.valid_time.value]
    )
    np.testing.assert_array_equal(prediction.get_ydata()[:100], run.predictions[index, :100, 0])
