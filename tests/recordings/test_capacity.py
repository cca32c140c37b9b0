"""Capacity and rank, against constructions whose answer is exact, and against RCbench."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.signal import lfilter

import hwnoise as hw

DISTRIBUTIONS = {
    "uniform": lambda rng, count: rng.uniform(-1, 1, count),
    "normal": lambda rng, count: rng.normal(0, 0.5, count),
    "binary": lambda rng, count: rng.choice([-1.0, 1.0], count),
    "exponential": lambda rng, count: rng.exponential(0.4, count),
    "autocorrelated": lambda rng, count: lfilter([0.4], [1, -0.9], rng.uniform(-1, 1, count)),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_a_noise_free_network_has_its_node_count(simulate_network, rng, distribution):
    inputs = DISTRIBUTIONS[distribution](rng, 5000)
    capacity = hw.measure_capacity(hw.Recording(inputs, simulate_network(inputs)))
    assert capacity.total == pytest.approx(10, rel=0.05)
    assert any("not independent" in note for note in capacity.notes) == (distribution == "autocorrelated")


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_bias_of_nodes_without_signal_is_removed(rng, distribution):
    """Four delays, among 46 nodes of slow noise. The bound of 50 is far away, so it hides no excess."""
    inputs = DISTRIBUTIONS[distribution](rng, 3000)
    noise = lfilter([1], [1, -0.8], rng.normal(size=(3000, 46)), axis=0)
    states = np.column_stack([*(np.roll(inputs, delay) for delay in range(4)), noise])
    capacity = hw.measure_capacity(hw.Recording(inputs, states))
    assert capacity.by_degree[1] == pytest.approx(4, abs=0.2)
    assert capacity.total == pytest.approx(4, abs=0.4)


@settings(max_examples=8)
@given(delay=st.integers(2, 30), fraction=st.floats(0.2, 0.9))
def test_a_noisy_product_is_found_at_its_delays(delay, fraction):
    rng = np.random.default_rng(delay)
    inputs = rng.uniform(0, 5, 5000)
    standardised = (inputs - 2.5) / np.sqrt(25 / 12)
    product = np.roll(standardised, 1) * np.roll(standardised, delay)
    states = np.c_[np.sqrt(fraction) * product + rng.normal(0, np.sqrt(1 - fraction), 5000), inputs]
    capacity = hw.measure_capacity(hw.Recording(inputs, states))
    assert capacity.by_target[f"P1(u[t-1]) P1(u[t-{delay}])"] == pytest.approx(fraction, abs=0.04)
    assert capacity.by_degree == pytest.approx({1: 1, 2: fraction, 3: 0}, abs=0.06)


def test_the_memory_curve_of_a_leaky_integrator(rng):
    inputs = rng.normal(size=50_000)
    capacity = hw.measure_capacity(hw.Recording(inputs, lfilter([1], [1, -0.8], inputs)), max_degree=1)
    np.testing.assert_allclose(capacity.memory_curve[:30], 0.36 * 0.64 ** np.arange(30), atol=0.008)


def test_two_inputs(rng):
    inputs = rng.uniform(-1, 1, (4000, 2))
    states = np.c_[
        inputs[:, 0], np.roll(inputs[:, 1], 2), inputs[:, 0] * np.roll(inputs[:, 1], 1), np.ones(4000)
    ]
    capacity = hw.measure_capacity(hw.Recording(inputs, states))
    assert capacity.by_degree == pytest.approx({1: 2, 2: 1, 3: 0}, abs=0.02)
    assert capacity.by_target["P1(u0[t-0]) P1(u1[t-1])"] == pytest.approx(1, abs=0.01)


def test_a_truncated_memory_is_declared(rng):
    inputs = rng.normal(size=3000)
    capacity = hw.measure_capacity(hw.Recording(inputs, lfilter([1], [1, -0.9], inputs)), max_delay=4)
    assert "degree 1 is a lower bound" in capacity.notes[0]


def test_a_repeated_random_sequence_counts_once(rng):
    inputs, noise = np.tile(rng.uniform(-1, 1, 400), 10), np.tile(rng.normal(size=(400, 20)), (10, 1))
    assert hw.measure_capacity(hw.Recording(inputs, np.c_[inputs, noise])).total == pytest.approx(1, abs=0.3)


def test_capacities_agree_with_rcbench(simulate_network, rng):
    ipc = pytest.importorskip("rcbench.tasks.ipc")
    inputs = rng.uniform(-1, 1, 20_000)
    states = simulate_network(inputs, input_scale=1.0)
    evaluator = ipc.IPCEvaluator(inputs, states, max_delay=5, max_degree=3)
    # On its default of 4,000 test steps, RCbench's sum has a sampling error of 1.1%.
    results = evaluator.calculate_total_capacity("kbest", modeltype="Linear", train_ratio=0.25)["all_results"]
    capacities = hw.measure_capacity(hw.Recording(inputs, states), max_delay=5).by_target
    names = [" ".join(f"P{degree}(u[t-{delay}])" for delay, degree in key) for key in results]
    actual, expected = [capacities.get(name, 0) for name in names], [r["capacity"] for r in results.values()]
    np.testing.assert_allclose(actual, expected, atol=0.03)
    assert sum(actual) == pytest.approx(sum(expected), rel=0.02)


@pytest.mark.parametrize(
    ("inputs", "is_constant", "message"),
    [
        (np.sin(np.pi * np.arange(300) / 10), False, "period=20"),
        (np.ones(300), False, "inputs are constant"),
        (np.arange(25.0), False, "At least 30 steps"),
        (np.arange(300.0), True, "All 2 nodes are constant"),
    ],
)
def test_an_undefined_capacity_is_rejected(rng, inputs, is_constant, message):
    states = np.full((len(inputs), 2), 0.1) if is_constant else rng.normal(size=(len(inputs), 2))
    with pytest.raises(hw.InputError, match=message):
        hw.measure_capacity(hw.Recording(inputs, states))


@given(tap_count=st.integers(1, 8), recent_steps=st.integers(1, 4))
def test_ranks_of_a_mixed_delay_line(tap_count, recent_steps):
    rng = np.random.default_rng(tap_count)
    inputs = rng.uniform(-1, 1, 600)
    taps = np.column_stack([np.roll(inputs, delay) for delay in range(tap_count)])
    states = np.c_[taps @ rng.normal(size=(tap_count, 20)) + rng.normal(0, 1e-5, (600, 20)), np.ones(600)]
    rank = hw.measure_rank(hw.Recording(inputs, states), recent_steps=recent_steps)
    assert (rank.kernel_rank, rank.generalisation_rank) == (tap_count, max(0, tap_count - recent_steps))
    assert 0.7 * tap_count < rank.effective_rank < 1.05 * tap_count
