"""Each term, enabled alone, against its predicted variance, correlation or spectrum."""

import numpy as np
import pytest
from scipy import signal

import hwnoise as hw
from hwnoise.device.neurons import Flag

LAYOUTS = ["parallel", "multiplexed"]


def open_neurons(**settings):
    return hw.open_device("linear", seed=1, **settings).neurons


def record_traces(layout, ticks, count, drive=0.0, **settings):
    """Return [trace, tick]: successive steps of parallel neurons, or slots of a multiplexed one."""
    device = hw.open_device("linear", seed=1, layout=layout, **settings)
    if layout == "multiplexed":
        return np.array([device.neurons.respond(np.full(ticks, drive)) for _ in range(count)])
    reservoir = hw.Reservoir(w_in=[1.0], w_res=[[0.0]], gamma=0)
    run = device.neurons.start(5, count, 1).run(reservoir, np.full(ticks, drive), record_states=True)
    return run.states[..., 0].T.astype(float)


def compute_autocovariance(values, lags):
    return np.array([np.mean(values[:, lag:] * values[:, : values.shape[1] - lag]) for lag in lags])


@pytest.mark.parametrize("law", [(0.01, 0, 0), (0, 0.02, 0), (0, 0, 0.03), (0.01, 0.02, 0.03)])
def test_variance_law(law):
    x = np.array([-2, -0.5, 0.1, 1, 3])
    y = open_neurons(**dict(zip(("d_a", "d_s", "d_m"), law, strict=True)), dark=5).respond(
        np.tile(x, (200_000, 1))
    )
    variance = law[0] + law[1] * abs(x) + law[2] * x**2
    np.testing.assert_allclose(y.var(axis=0), variance, rtol=4.5 * np.sqrt(2 / len(y)))
    assert np.all(abs(y.mean(axis=0) - 5 - x) < 4.5 * np.sqrt(variance / len(y)))


def test_noise_table_is_interpolated():
    table = {"noise_table_output": [0, 1], "noise_table_variance": [0.01, 0.05]}
    y = open_neurons(**table).respond(np.tile([-1, 0.25, 2], (200_000, 1)))
    np.testing.assert_allclose(y.var(axis=0), [0.01, 0.02, 0.05], rtol=0.015)


def test_common_terms_correlate_the_neurons_of_one_repeat():
    x = np.array([0.5, 1, -2])
    for setting, covariance in (("d_a_common", np.ones((3, 3))), ("d_m_common", np.outer(x, x))):
        y = open_neurons(**{setting: 0.01}).respond(np.tile(x, (200_000, 1)))
        np.testing.assert_allclose(np.cov(y.T), 0.01 * covariance, rtol=0.015)
        assert abs(np.corrcoef(y[1:, 0], y[:-1, 0])[0, 1]) < 0.01


def test_drive_noise_follows_the_slope_squared():
    drive = np.array([0, 0.7, 1.5])
    y = open_neurons(transfer="tanh", d_drive=1e-5).respond(np.tile(drive, (200_000, 1)))
    np.testing.assert_allclose(y.var(axis=0), 1e-5 / np.cosh(drive) ** 4, rtol=0.015)


def test_bias_drift_shifts_the_whole_curve_along_the_drive():
    neurons = open_neurons(transfer="tanh", layout="multiplexed", d_bias_drift=0.04, bias_drift_time=1e12)
    drive = np.linspace(-1, 1, 5)
    shifts = np.array([np.arctanh(neurons.respond(drive)) - drive for _ in range(400)])
    assert np.ptp(shifts, axis=1).max() < 1e-4
    assert shifts[:, 0].var() == pytest.approx(0.04, rel=4 * np.sqrt(2 / 400))


def test_floor_follows_the_low_pass_and_is_the_only_dark_noise():
    settings = {"d_floor": 0.01, "dark": 0.3, "bandwidth": 0.01, "layout": "multiplexed"}
    y = open_neurons(**settings).respond(np.zeros(200_000))
    assert y.var() == pytest.approx(0.01, rel=0.015)
    dark = open_neurons(**settings, d_a=1.0).read_dark(1, 200_000).values
    assert (dark.mean(), dark.var()) == pytest.approx((0.3, 0.01), rel=0.015)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("term", ["drift", "bias_drift", "telegraph"])
def test_exponentially_correlated_terms(layout, term):
    tick = {"step_time" if layout == "parallel" else "slot_time": 0.5}
    y = record_traces(layout, 4000, 400, **{f"d_{term}": 0.04, f"{term}_time": 5.0}, **tick)
    lags = np.array([0, 1, 5, 10, 30])
    np.testing.assert_allclose(compute_autocovariance(y, lags) / 0.04, np.exp(-lags / 10), atol=0.02)
    kurtosis = np.mean(y**4) / np.mean(y**2) ** 2
    assert kurtosis == pytest.approx(1 if term == "telegraph" else 3, abs=0.1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("exponent", [0.6, 1.0, 1.4])
def test_flicker_spectrum(layout, exponent):
    y = record_traces(layout, 4096, 200, d_flicker=0.04, flicker_exponent=exponent, flicker_octaves=16)
    frequency, power = signal.welch(y, nperseg=2048)
    band = (frequency > 4e-3) & (frequency < 0.06)
    slope = np.polyfit(np.log(frequency[band]), np.log(power.mean(axis=0)[band]), 1)[0]
    assert slope == pytest.approx(-exponent, abs=0.06)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_correlation_shares_colour_the_law_noise(layout):
    y = record_traces(layout, 2000, 500, drive=2.0, d_m=0.01, correlation_shares=[2, 0, 3, 0, 0, 5]) - 2
    lags = np.array([0, 1, 3, 8, 20, 40])
    expected = 0.2 * (lags == 0) + 0.3 * np.clip(1 - lags / 4, 0, 1) + 0.5 * np.clip(1 - lags / 32, 0, 1)
    np.testing.assert_allclose(compute_autocovariance(y, lags) / 0.04, expected, atol=0.02)


@pytest.mark.parametrize("term", ["d_drift", "d_telegraph", "d_flicker"])
def test_parallel_repeats_start_stationary_and_are_independent(term):
    y = record_traces("parallel", 70, 40_000, **{term: 0.04})
    np.testing.assert_allclose(np.mean(y**2, axis=0), 0.04, rtol=0.035)
    assert abs(y[:, 0].mean()) < 0.005
    assert abs(np.corrcoef(y[1:, 0], y[:-1, 0])[0, 1]) < 0.025
    # Stationary: the increments have the same variance at every step.
    changes = np.mean(np.diff(y) ** 2, axis=0)
    np.testing.assert_allclose(changes, changes.mean(), rtol=0.12)


@pytest.mark.parametrize(
    ("settings", "correlation"),
    [
        ({"d_drift": 1, "drift_time": 100}, np.exp(-1)),
        ({"d_telegraph": 1, "telegraph_time": 100}, np.exp(-1)),
        ({"d_a": 1, "correlation_shares": [0] * 8 + [1]}, 1 - 100 / 256),
    ],
)
def test_slow_noise_evolves_in_the_gap_between_multiplexed_steps(settings, correlation):
    sequence = open_neurons(layout="multiplexed", step_time=100, guard_slots=2, **settings).start(1, 1, 1)
    run = sequence.run(hw.Reservoir(w_in=[1.0], w_res=[[0.0]]), np.zeros(100_000))
    assert compute_autocovariance(run.outputs.reshape(1, -1), [0, 1]) == pytest.approx(
        [1, correlation], abs=0.035
    )
    assert sequence.step([[0]]).times.item() == 100 * 100_000 + 2


def test_spread_is_fixed_by_the_device_seed():
    for settings, variance in (({"d_gain": 0.01}, 0.04), ({"d_offset": 0.01}, 0.01)):
        neurons = open_neurons(**settings)
        y = neurons.respond(np.full((2, 100_000), 2.0))
        assert y[0].var() == pytest.approx(variance, rel=0.02)
        assert np.array_equal(y[0], y[1])
        assert np.array_equal(y[0, :7], neurons.respond(np.full(7, 2.0)))
    y = open_neurons(dead_fraction=0.2).respond(np.ones(100_000))
    assert set(y) == {0, 1}
    assert np.mean(y == 0) == pytest.approx(0.2, abs=0.006)


def test_bandwidth_and_impulse_response_mix_neighbouring_slots():
    drive = np.random.default_rng(0).uniform(-1, 1, (2, 70, 13))
    settings = {
        "bandwidth": 5e4,
        "slot_time": 1e-6,
        "step_time": 1e-3,
        "impulse_response": [0.7, 0.2, 0, 0.1],
    }
    sequence = open_neurons(layout="multiplexed", guard_slots=1, **settings).start(0, 70, 13)
    slots = np.pad(np.pad(drive, ((0, 0), (0, 0), (1, 0))).reshape(2, -1), ((0, 0), (0, 20)))
    decay = np.exp(-2 * np.pi * 0.05)
    low_passed = signal.lfilter([1 - decay], [1, -decay], slots.ravel()).reshape(2, -1)
    low_passed[:, 980:] = 0  # the taps read the rest output during the idle gap
    mixed = signal.lfilter(settings["impulse_response"], 1, low_passed.ravel()).reshape(2, -1)
    expected = mixed[:, :980].reshape(2, 70, 14)[..., 1:]
    np.testing.assert_allclose([sequence.step(step).values for step in drive], expected, atol=1e-6)


def test_bandwidth_of_parallel_neurons_acts_over_steps():
    y = record_traces("parallel", 20, 1, drive=1.0, bandwidth=50, step_time=1e-3)
    np.testing.assert_allclose(y[0], 1 - np.exp(-2 * np.pi * 0.05 * np.arange(1, 21)), atol=1e-6)


@pytest.mark.parametrize("converter", ["dac_bits", "adc_bits"])
@pytest.mark.parametrize("bits", [1, 3, 8])
def test_converters_have_exact_levels(converter, bits):
    drive = np.linspace(-1, 1, 100_000)
    y = open_neurons(**{converter: bits}).respond(drive)
    np.testing.assert_allclose(np.unique(y), np.linspace(-1, 1, 2**bits), atol=1e-6)
    assert np.mean((y - drive) ** 2) == pytest.approx((2 / (2**bits - 1)) ** 2 / 12, rel=0.01)


def test_adc_flags_readings_at_its_limits():
    readings = open_neurons(adc_bits=6, adc_range=(0.1, 0.7)).start(0, 1, 3).step([[-1, 0.4, 5]])
    assert readings.flags.tolist() == [[Flag.CLIPPED, 0, Flag.CLIPPED]]
    assert readings.values[0, [0, 2]] == pytest.approx([0.1, 0.7])


@pytest.mark.parametrize("name", ["optical", "memristive"])
def test_automatic_adc_range_rarely_clips(name):
    drive = np.tile([-1.0, 1.0], (20_000, 1))
    analog, converted = (
        hw.open_device(name, seed=1, adc_bits=bits).neurons.start(1, *drive.shape).step(drive)
        for bits in (None, 10)
    )
    assert converted.flags.mean() < 1e-3
    assert converted.values.var(axis=0) == pytest.approx(analog.values.var(axis=0), rel=0.02)
