"""The delay loop against a NumPy implementation of its documented equation."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import hwnoise as hw
from hwnoise.device.neuron_model import NOISE_TERMS
from hwnoise.device.twin import FORMAT, FORMAT_VERSION, Twin

INPUTS = np.random.default_rng(0).uniform(-1, 1, 60)


def simulate_loop(inputs, mask, *, repeat_count=1, rng=None, **options):
    """Return [repeat, step, node], computed one sample at a time in float64."""
    get, oversampling = options.get, options.get("samples_per_node", 1)
    delay = get("delay_nodes", len(mask) + 1) * oversampling
    low_rate = -np.expm1(-2 * np.pi * get("bandwidth", np.inf) * get("slot_time", 1) / oversampling)
    high_rate = -np.expm1(-2 * np.pi * get("highpass_frequency", 0) * get("slot_time", 1) / oversampling)
    masked = options["input_gain"] * np.outer(inputs, mask).ravel().repeat(oversampling)
    x, low, mean = np.zeros((delay + len(masked), repeat_count)), 0, 0
    for k, sample in enumerate(masked):
        drive = options["feedback_gain"] * x[k] + sample
        if rng:
            drive = drive + rng.normal(0, get("d_drive", 0) ** 0.5, repeat_count)
        output = np.sin(np.pi / 4 * (drive + options["bias"])) ** 2
        if "spread" in options:
            gain, offset = options["spread"][:, k // oversampling % len(mask)]
            output = gain * output + offset
        if rng:
            output = output + rng.normal(0, np.sqrt(get("d_a", 0) + get("d_m", 0) * output**2))
        low = low + low_rate * (output - low)
        mean = mean + high_rate * (low - mean)
        x[delay + k] = low - mean
    return x[delay + oversampling - 1 :: oversampling].T.reshape(repeat_count, len(inputs), -1)


def acquire(inputs=INPUTS, repeat_count=1, key=1, device="delay_loop", **options):
    source = hw.open_device(device, **options).state_source
    return source.start_sequence(key, repeat_count).acquire_states(inputs)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    node_count=st.integers(1, 40),
    delay_nodes=st.integers(1, 90),
    samples_per_node=st.integers(1, 5),
    bandwidth=st.floats(0.005, 30),
    highpass_frequency=st.sampled_from([None, 1e-5, 0.01]),
    feedback_gain=st.floats(-1.1, 1.1),
)
def test_noise_free_loop_equals_the_equation(node_count, **options):
    options = {name: value for name, value in options.items() if value is not None}
    mask = np.random.default_rng(node_count).uniform(-1, 1, node_count)
    options |= {"input_gain": 0.7, "bias": 0.6}
    expected = simulate_loop(INPUTS, mask, **options)
    np.testing.assert_allclose(acquire(mask=mask, **options).values, expected, atol=5e-6)


@pytest.mark.parametrize("delay_nodes", [3, 11])
def test_noise_variance_equals_that_of_the_equation(delay_nodes):
    mask = np.linspace(-1, 1, 10)
    options = {"input_gain": 0.5, "feedback_gain": 0.9, "bias": 0.5, "delay_nodes": delay_nodes}
    options |= {"samples_per_node": 4, "slot_time": 1e-6, "bandwidth": 3e5}
    options |= {"d_a": 1e-4, "d_m": 1e-3, "d_drive": 2e-4}
    expected = simulate_loop(INPUTS, mask, repeat_count=2000, rng=np.random.default_rng(1), **options)
    actual = acquire(repeat_count=2000, mask=mask, **options).values
    np.testing.assert_allclose(actual.var(axis=0).mean(axis=0), expected.var(axis=0).mean(axis=0), rtol=0.03)


@pytest.mark.parametrize("delay_nodes", [3, 21])
def test_each_virtual_node_has_the_spread_of_a_parallel_neuron(delay_nodes):
    spread_settings, mask = {"d_gain": 0.04, "d_offset": 0.01, "dead_fraction": 0.3}, np.linspace(-1, 1, 20)
    spread = np.array(hw.open_device("linear", seed=3, **spread_settings).neurons.draw_frozen_spread(20))
    options = {"input_gain": 0.5, "feedback_gain": 0.7, "bias": 0.5, "delay_nodes": delay_nodes}
    options |= {"samples_per_node": 3, "bandwidth": 0.4}
    expected = simulate_loop(INPUTS, mask, spread=spread, repeat_count=2, **options)
    source = hw.open_device("delay_loop", seed=3, mask=mask, **options, **spread_settings).state_source
    assert set(source.list_active_terms()) == set(spread_settings)
    actual = source.disable_terms("d_a").start_sequence(1, 2).acquire_states(INPUTS).values
    np.testing.assert_allclose(actual, expected, atol=5e-6)


TERM_SETTINGS = {
    "noise_table": {"noise_table_output": [0, 1], "noise_table_variance": [1e-3, 1e-3]},
    "bandwidth": {"bandwidth": 0.2, "impulse_response": [0.7, 0.3]},
    "correlation_shares": {"d_a": 1e-3, "correlation_shares": [1, 1, 1, 1]},
    "dac_bits": {"dac_bits": 4},
    "adc_bits": {"adc_bits": 4},
    "memristor": {"transfer": "memristor", "bias": 0.1, "feedback_gain": 0.5},
}
TERM_SETTINGS |= {term: {term: 1e-3} for term in NOISE_TERMS if term.startswith("d_")}


@pytest.mark.parametrize("delay_nodes", [4, 12])
@pytest.mark.parametrize("term", TERM_SETTINGS)
def test_each_term_acts_and_does_not_depend_on_the_split_into_calls(term, delay_nodes):
    options = {"node_count": 11, "samples_per_node": 3, "delay_nodes": delay_nodes}
    source = hw.open_device("delay_loop", **options, **TERM_SETTINGS[term]).state_source
    unsplit = source.start_sequence(5, 3).acquire_states(INPUTS).values
    sequence = source.start_sequence(5, 2)
    parts = [sequence.acquire_states(part).values for part in np.split(INPUTS, [1, 17])]
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), unsplit[:2])
    assert np.abs(unsplit - acquire(**options).values).max() > 1e-3


@pytest.mark.parametrize("delay_nodes", [4, 12])
@pytest.mark.parametrize("term", ["d_a", "d_a_common", "d_floor", "d_flicker", "d_telegraph", "d_drift"])
def test_an_open_loop_has_the_variance_of_each_additive_term(term, delay_nodes):
    options = {"node_count": 11, "delay_nodes": delay_nodes, "feedback_gain": 0, term: 1e-3}
    values = acquire(INPUTS[:20], 8000, **options).values
    assert values.var(axis=0).mean() == pytest.approx(1e-3, rel=0.05)


def test_slow_noise_has_its_correlation_time_in_seconds():
    options = {"node_count": 10, "samples_per_node": 4, "slot_time": 1e-3, "feedback_gain": 0}
    values = acquire(INPUTS[:4], 8000, d_drift=1e-3, drift_time=0.02, **options).values
    assert np.corrcoef(values[:, 1, 0], values[:, 3, 0])[0, 1] == pytest.approx(np.exp(-1), abs=0.04)


def test_the_meter_is_outside_the_loop():
    clean = acquire().values
    np.testing.assert_allclose(acquire(dark=0.3).values, clean + 0.3, atol=1e-6)
    readings = acquire(adc_bits=12, adc_range=(0, 0.6))
    np.testing.assert_allclose(readings.values, clean.clip(0, 0.6), atol=1e-4)
    assert readings.flagged_counts.sum() == (clean > 0.6 - 0.3 / 4095).sum() > 0


def test_guard_and_idle_slots_are_nodes_without_input():
    mask = np.linspace(-1, 1, 5)
    padded = acquire(mask=np.pad(mask, (2, 3)), bandwidth=0.1).values
    actual = acquire(mask=mask, guard_slots=2, step_time=10, bandwidth=0.1).values
    np.testing.assert_array_equal(actual, padded[..., 2:7])


def test_each_input_has_a_row_of_the_mask():
    mask = np.linspace(-1, 1, 5)
    actual = acquire(np.c_[INPUTS, 2 * INPUTS], mask=[mask, -0.25 * mask]).values
    np.testing.assert_allclose(actual, acquire(mask=0.5 * mask).values, atol=1e-5)


def test_threads_do_not_change_the_noise(monkeypatch):
    results = []
    for thread_count in "13":
        monkeypatch.setenv("HWNOISE_THREADS", thread_count)
        results.append(acquire(repeat_count=1500, d_drift=1e-4, d_flicker=1e-4).values)
    np.testing.assert_array_equal(*results)


def test_saturated_drives_are_counted_and_divergence_is_an_error():
    options = {"transfer": "linear", "bias": 0, "mask": [1.0, 1.0], "input_gain": 1}
    assert acquire([0.1, 2], feedback_gain=0, drive_range=(-1, 1), **options).saturated_count == 2
    with pytest.raises(hw.DivergenceError):
        acquire(np.ones(500), feedback_gain=3, **options)


def test_a_twin_file_holds_a_loop(tmp_path):
    source = hw.open_device("delay_loop", mask=[0.5, -1, 1], d_a=1e-4, highpass_frequency=0.01).state_source
    twin = Twin(format=FORMAT, version=FORMAT_VERSION, neurons=source.neuron, loop=source.model)
    (path := tmp_path / "twin.toml").write_text(twin.to_toml())
    expected = source.start_sequence(1, 1).acquire_states(INPUTS).values
    np.testing.assert_array_equal(acquire(device=path).values, expected)
    restored = pickle.loads(pickle.dumps(source))
    np.testing.assert_array_equal(restored.start_sequence(1, 1).acquire_states(INPUTS).values, expected)
    assert not np.array_equal(acquire(device=path, feedback_gain=0.5).values, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": [1, 2], "node_count": 3}, r"node_count=3, but mask has shape \(2,\)"),
        ({"mask": "binry"}, "did you mean 'binary'"),
        ({"mask": [1, np.nan]}, "mask must be finite"),
        ({"delay_nodes": 0}, "delay_nodes must be greater than or equal to 1"),
        ({"layout": "parallel"}, "layout must be multiplexed"),
        ({"feedback": 1}, "did you mean 'feedback_gain'"),
        ({"node_count": 100_000, "samples_per_node": 1024}, "the limit is 16,777,216"),
        ({"inputs": np.ones((5, 2))}, r"shape \(steps,\)"),
    ],
)
def test_invalid_settings_are_named(options, message):
    with pytest.raises(hw.InputError, match=message):
        acquire(**options)
