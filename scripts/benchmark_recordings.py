"""Time `measure_capacity` against RCbench, and measure the memory of a long analysis.

python scripts/benchmark_recordings.py [speed | memory]
"""

import logging
import sys
import time
import tracemalloc

import numpy as np
from timing import compare_timings, print_header

import hwnoise as hw


def record_network(step_count: int, node_count: int) -> hw.Recording:
    inputs = np.random.default_rng(0).uniform(-1, 1, step_count)
    return hw.record_states(hw.open_device("tanh", d_a=1e-6, seed=0), inputs, node_count=node_count)


def benchmark_capacity(step_count: int, node_count: int, max_delay: int) -> None:
    """RCbench omits delay 0 and products of three delays, so hwnoise evaluates more targets."""
    from rcbench.tasks.ipc import IPCEvaluator

    recording = record_network(step_count, node_count)
    inputs, states = recording.inputs[:, 0], recording.states[0]

    def run_peer() -> object:
        evaluator = IPCEvaluator(inputs, states, max_delay=max_delay, max_degree=3)
        return evaluator.calculate_total_capacity("kbest")

    compare_timings(
        f"Capacity to degree 3 and delay {max_delay}, {step_count:,} steps of {node_count} nodes",
        lambda: hw.measure_capacity(hw.Recording(inputs, states), max_delay=max_delay, washout=0),
        {"RCbench": run_peer},
        target=20,
        rounds=2,
    )


def measure_memory(step_count: int = 1_000_000, node_count: int = 100) -> None:
    """Float32 states are the harder case, because the analysis takes the same memory for either type."""
    recording = record_network(step_count, node_count)
    recording = hw.Recording(recording.inputs, recording.states.astype(np.float32))
    hw.analyze_recording(recording.select_steps(stop=300))  # imports and compiles
    tracemalloc.start()
    start_time = time.perf_counter()
    hw.analyze_recording(recording)
    seconds, size = time.perf_counter() - start_time, recording.states.nbytes
    ratio = (tracemalloc.get_traced_memory()[1] + size) / size
    print(
        f"{step_count:,} steps of {node_count} nodes ({size / 1e6:.0f} MB): {seconds:.0f} s, and a peak of "
        f"{ratio:.2f} times the states, which it includes. The target is below 3."
    )


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    if "memory" not in sys.argv:
        print_header()
        benchmark_capacity(3000, 14, 10)
        benchmark_capacity(10_000, 50, 10)
    if "speed" not in sys.argv:
        measure_memory()
