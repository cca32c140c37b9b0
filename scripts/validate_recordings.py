"""Print the validation results for recordings that need no reference data, and draw their guide's figure.

python scripts/validate_recordings.py [FIGURE.png]
"""

import logging
import sys
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

import hwnoise as hw
from hwnoise.experiments.recordings.bootstrap import compute_bootstrap_scores
from hwnoise.plotting.saving import build_figure

STEP_COUNT, SEED_COUNT = 5000, 5


def draw_inputs(seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {
        "uniform": rng.uniform(-1, 1, STEP_COUNT),
        "Gaussian": rng.normal(0, 0.5, STEP_COUNT),
        "binary": rng.choice([-1.0, 1.0], STEP_COUNT),
        "exponential": rng.exponential(0.4, STEP_COUNT),
        "autocorrelated": lfilter([0.4], [1, -0.9], rng.uniform(-1, 1, STEP_COUNT)),
    }


def print_capacities() -> None:
    totals: dict[str, list[list[float]]] = {}
    for seed in range(SEED_COUNT):
        noise = lfilter([1], [1, -0.8], np.random.default_rng(100 + seed).normal(size=(STEP_COUNT, 46)), 0)
        for name, inputs in draw_inputs(seed).items():
            options = {"node_count": 10, "network_seed": seed, "input_scale": 0.3, "spectral_radius": 0.8}
            network = hw.record_states(hw.open_device("tanh"), inputs, **options)
            delays = hw.Recording(inputs, np.column_stack([*(np.roll(inputs, k) for k in range(4)), noise]))
            totals.setdefault(name, []).append([hw.measure_capacity(r).total for r in (network, delays)])
    print("| Inputs | Noise-free network of 10 nodes | 4 delays among 46 noise nodes |\n|---|---|---|")
    for name, values in totals.items():
        print(f"| {name} |", " | ".join(f"{min(v):.2f} to {max(v):.2f}" for v in np.transpose(values)), "|")


def print_peer_agreement() -> None:
    from rcbench.tasks.ipc import IPCEvaluator

    inputs = np.random.default_rng(0).uniform(-1, 1, 20_000)
    recording = hw.record_states(hw.open_device("tanh"), inputs, node_count=10)
    evaluator = IPCEvaluator(inputs, recording.states[0], max_delay=5)
    results = evaluator.calculate_total_capacity("kbest", modeltype="Linear")["all_results"]
    capacities = hw.measure_capacity(recording, max_delay=5).by_target
    names = [" ".join(f"P{degree}(u[t-{delay}])" for delay, degree in key) for key in results]
    pairs = np.array([[capacities.get(name, 0) for name in names], [r["capacity"] for r in results.values()]])
    totals, difference = pairs.sum(axis=1), np.ptp(pairs, axis=0).max()
    print(f"{len(names)} targets: hwnoise and RCbench {totals}; the largest difference is {difference:.3f}")


def print_coverage() -> None:
    for correlation in (0, 0.9):
        series = lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=(1000, 2, 1100)))
        bounds = np.array(
            [compute_bootstrap_scores(y[None] + e / 2, y)[0, 1:3] for y, e in series[..., 100:, None]]
        )
        coverage = np.mean((bounds[:, 0] < 0.25) & (bounds[:, 1] > 0.25))
        print(f"Coverage at correlation {correlation}: {coverage:.1%}")


def save_example_figure(path: Path) -> None:
    device, inputs = hw.open_device("tanh", d_a=1e-5, seed=1), np.random.default_rng(0).uniform(-1, 1, 2000)
    analysis = hw.analyze_recording(hw.record_states(device, inputs, node_count=8))
    build_figure(analysis.draw).savefig(path, dpi=72)


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    print_capacities()
    print_peer_agreement()
    print_coverage()
    if len(sys.argv) > 1:
        save_example_figure(Path(sys.argv[1]))
