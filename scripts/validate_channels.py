"""Compare the twin of a 32 by 32 camera with that camera, which the tests write in plain NumPy.

Run: python scripts/validate_channels.py
"""

import runpy
import tempfile
from pathlib import Path

import numpy as np

import hwnoise as hw

Camera = runpy.run_path(str(Path(__file__).parents[1] / "tests/parallel/conftest.py"))["Camera"]
TASK = {"seeds": 1, "input_scale": 0.2, "noise_free": False, "train": 4000, "validation": 500, "test": 3000}


def main():
    print(
        "| Camera | Verdict | Median variance error | Neurons | NARMA10 NMSE | Twin | Difference |\n"
        + "|---" * 7
        + "|"
    )
    for seed, neuron_count in enumerate((50, 200, 1024)):
        camera = Camera(32, seed=seed)
        with camera.open_bench(seed=seed) as bench, tempfile.TemporaryDirectory() as directory:
            fit = hw.calibrate(bench)
            twin = hw.open_device(fit.save(Path(directory) / "twin.toml"), seed=seed)
            measured, predicted = (
                hw.esn_task(x, neurons=neuron_count, **TASK).nmse.value for x in (bench, twin)
            )
        drive = camera.rng.uniform(-1, 1, 1024)
        variance = twin.neurons.respond(np.tile(drive, (10_000, 1))).var(axis=0)
        error = np.median(np.abs(variance / camera.compute_variance(drive) - 1))
        scores = f"{measured:.4f} | {predicted:.4f} | {predicted / measured - 1:+.1%}"
        print(f"| {seed + 1} | {fit.verdict} | {error:.1%} | {neuron_count:,} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
