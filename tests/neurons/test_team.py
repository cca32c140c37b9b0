"""Products that several threads share within a step."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import hwnoise as hw
from hwnoise.emulator.neurons import sequence, team
from hwnoise.kernels.pool import map_blocks

MULTIPLEXED = {"layout": "multiplexed", "guard_slots": 3, "bandwidth": 0.2}


def compute_states(thread_count, n, repeats, step_count=30, reads=1, zeta=None, **device_settings):
    random = np.random.default_rng(n)
    w_res = hw.band_matrix(n, zeta) if zeta else random.normal(size=(n, n)) / n**0.5
    reservoir = hw.Reservoir(w_in=random.uniform(-1, 1, n), w_res=w_res, gamma=0.9, leak=0.7)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HWNOISE_THREADS", str(thread_count))
        patch.setattr(sequence, "_MIN_PRODUCTS_PER_TEAM", 0)
        patch.setattr(team, "_MIN_WEIGHTS_PER_THREAD", 1)
        run = hw.open_device("tanh", seed=1, d_a=1e-3, **device_settings).neurons.start(1, repeats, n)
        run.reads = reads
        return run.run(reservoir, np.sin(np.arange(step_count)), record_states=True).states


@settings(max_examples=40)
@given(
    thread_count=st.sampled_from([2, 3, 7]),
    n=st.integers(1, 700),
    repeats=st.sampled_from([1, 2, 3, 5, 8, 21]),
    reads=st.sampled_from([1, 2]),
    zeta=st.sampled_from([None, 2, 40]),
    device_settings=st.sampled_from([{}, MULTIPLEXED]),
)
def test_bits_do_not_depend_on_the_thread_count(thread_count, n, repeats, reads, zeta, device_settings):
    options = {"reads": reads, "zeta": zeta, **device_settings}
    expected = compute_states(1, n, repeats, **options)
    assert np.array_equal(compute_states(thread_count, n, repeats, **options), expected)


def test_long_trajectory_with_active_workers_equals_one_thread():
    expected = compute_states(1, 611, 1, step_count=3000)
    for thread_count in (2, 5):
        assert np.array_equal(compute_states(thread_count, 611, 1, step_count=3000), expected)


@pytest.mark.parametrize("repeats", [1, 3, 8])
@pytest.mark.parametrize("is_corrupted", [False, True])
def test_finished_results_of_workers_are_used(repeats, is_corrupted, monkeypatch):
    """The workers finish the only step before the reservoir's thread starts, whatever the scheduling."""

    def run_workers_first(run_reservoir, shared, operands):
        shared.flags[0] = 1
        for thread in range(shared.worker_count):
            team._compute_worker_panels(operands, shared, thread, 0)
        operands.results[:] += is_corrupted
        return run_reservoir()

    expected = compute_states(1, 300, repeats, step_count=1)  # the first input is 0, as the workers' base is
    monkeypatch.setattr(sequence, "run_with_workers", run_workers_first)
    assert np.array_equal(compute_states(3, 300, repeats, step_count=1), expected) != is_corrupted


def test_a_stalled_worker_does_not_block_a_step(monkeypatch):
    def start_panels_and_stall(run_reservoir, shared, operands):
        shared.flags[8::8] = -1
        return run_reservoir()

    expected = compute_states(1, 300, 1)
    monkeypatch.setattr(sequence, "run_with_workers", start_panels_and_stall)
    assert np.array_equal(compute_states(2, 300, 1), expected)


def test_nested_and_concurrent_calls_finish(monkeypatch):
    monkeypatch.setenv("HWNOISE_THREADS", "2")
    reservoir = hw.Reservoir(w_in=np.ones(400), w_res=np.random.default_rng(0).normal(size=(400, 400)) / 20)

    def compute_outputs(_=None):
        return hw.open_device("tanh", d_a=1e-3).neurons.start(1, 1, 400).run(reservoir, np.ones(200)).outputs

    results = map_blocks(compute_outputs, range(2))
    threads = [threading.Thread(target=lambda: results.append(compute_outputs())) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [np.array_equal(outputs, results[0]) for outputs in results] == [True] * 5


def test_divergence_stops_the_workers(monkeypatch):
    monkeypatch.setenv("HWNOISE_THREADS", "3")
    monkeypatch.setattr(team, "_IDLE_TIMEOUT", 1e9)
    reservoir = hw.Reservoir(w_in=np.ones(400), w_res=np.random.default_rng(0).random((400, 400)))
    with pytest.raises(hw.DivergenceError):
        hw.open_device("linear").neurons.start(1, 1, 400).run(reservoir, np.ones(500))
