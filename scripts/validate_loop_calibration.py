"""Measure the accuracy of a delay loop's calibration, and of its twin's NARMA10 prediction."""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np

import hwnoise as hw
from hwnoise.calibration.loops.result import LoopCalibration

BENCH_CASES = {
    "default": {},
    "Rigol, -200 ppm": {"meter": "rigol_ds1000z", "clock_error_ppm": -200},
    "delay of 51.4 slots": {"delay_nodes": 51.4},
    "bandwidth of 300 kHz": {"bandwidth": 3e5},
    "100 times the loop's noise": {"d_a": 2e-5, "d_m": 2e-4},
    "100 nodes": {"node_count": 100, "washout": 60},
}
TASK = {"seeds": 3, "train": 3000, "validation": 500, "test": 2000, "noise_free": False}


def report_random_loops(loop_count: int) -> None:
    rng, verdicts = np.random.default_rng(2), []
    results: dict[str, list[tuple[float, bool]]] = {}
    for seed in range(loop_count):
        node_count = int(rng.integers(10, 60))
        settings = {
            "node_count": node_count,
            "delay_nodes": int(rng.integers(node_count // 2, 3 * node_count)),
            "samples_per_node": int(rng.choice([1, 4])),
            "feedback_gain": rng.uniform(0.3, 1.2) * rng.choice([-1, 1]),
            "input_gain": rng.uniform(0.2, 1.5),
            "bias": rng.uniform(0, 4),
            "bandwidth": 10 ** rng.uniform(-1.3, -0.3),
            "d_a": 10 ** rng.uniform(-6, -4),
            "d_floor": 10 ** rng.uniform(-6, -4),
        }
        device = hw.open_device("delay_loop", seed=seed, **settings)
        fit = LoopCalibration.start(device, {"input_range": (-1, 1), "steps": 1000})
        verdicts.append(fit.verdict)
        if fit.verdict != "fits":
            print("no-fit:", settings, fit.notes)
            continue
        expected = settings | {"phase": settings["bias"] * math.pi / 2, "loop_noise": settings["d_a"]}
        for name in ("delay_nodes", "feedback_gain", "phase", "bandwidth", "loop_noise", "d_floor"):
            estimate, value = fit.estimates[name], float(expected[name])  # type: ignore[arg-type]
            if name == "phase":
                value += 2 * math.pi * round((estimate.value - value) / (2 * math.pi))
            error = abs(estimate.value - value) / (1 if name in ("phase", "delay_nodes") else abs(value))
            results.setdefault(name, []).append((error, estimate.low <= value <= estimate.high))
    print(f"{verdicts.count('fits')} of {loop_count} loops fit")
    for name, rows in results.items():
        errors, is_covered = np.array(rows).T
        print(f"{name}: median {np.median(errors):.2g}, max {errors.max():.2g}, hit {is_covered.mean():.0%}")


def report_predictions(directory: Path) -> None:
    for index, (label, settings) in enumerate(BENCH_CASES.items()):
        with hw.open_device("sim:delay_loop", seed=index, **settings) as bench:
            fit = hw.calibrate(bench)
            twin = hw.open_device(fit.save(directory / f"{index}.toml"), seed=100 + index)
            predicted, measured = (hw.esn_task(item, "narma10", **TASK).score.value for item in (twin, bench))
        print(
            f"{label}: {fit.verdict}, bench {measured:.4f}, twin {predicted:.4f}, "
            f"difference {predicted / measured - 1:+.1%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", type=int, default=60, help="The number of random emulated loops.")
    report_random_loops(parser.parse_args().loops)
    with tempfile.TemporaryDirectory() as temporary_directory:
        report_predictions(Path(temporary_directory))
