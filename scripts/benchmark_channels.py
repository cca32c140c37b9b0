"""Time the calibration of 1,024 channels against that of one, and the twin's kernel against plain neurons.

Run: python scripts/benchmark_channels.py
"""

import tempfile
from pathlib import Path

import numpy as np
from timing import measure_best_times

import hwnoise as hw


def calibrate_camera(side):
    with hw.open_device("sim:camera", seed=1, rows=side, columns=side) as bench:
        fit = hw.calibrate(bench, synapses=False, repeats=32)  # the default for 1,024 channels
    fit.build_twin()
    return fit


def build_refit(fit):
    return lambda: type(fit)(fit.record).build_twin()


def print_ratio(case, job, reference_name, reference):
    times = measure_best_times({"job": job, "reference": reference}, rounds=3)
    cells = case, f"{1e3 * times['job']:,.0f}", f"{reference_name}: {1e3 * times['reference']:,.0f}"
    print("|", " | ".join(cells), f"| {times['job'] / times['reference']:.1f} |", flush=True)


def main():
    one, many = calibrate_camera(1), calibrate_camera(32)
    with hw.open_device("sim:optical", seed=1) as bench:
        element = hw.calibrate(bench, synapses=False)
    print("| Case | ms | Reference, ms | Ratio |\n|---|---|---|---|")
    print_ratio(
        "Acquire and fit 1,024 channels",
        lambda: calibrate_camera(32),
        "one channel",
        lambda: calibrate_camera(1),
    )
    print_ratio("Fit 1,024 channels", build_refit(many), "one channel", build_refit(one))
    print_ratio(
        "Fit 1,024 channels", build_refit(many), "one element's default calibration", build_refit(element)
    )
    with tempfile.TemporaryDirectory() as directory:
        twin = hw.open_device(many.save(Path(directory) / "twin.toml"), seed=1)
    reservoir, inputs = hw.Reservoir(w_in=np.ones(256), w_res=hw.random_matrix(256)), np.sin(np.arange(100))

    def build_run(device):
        return lambda: device.neurons.start(1, 256, 256).run(reservoir, inputs)

    preset = hw.open_device("optical", seed=1)
    print_ratio(
        "256 neurons, 256 repeats, 100 steps", build_run(twin), "the optical preset", build_run(preset)
    )


if __name__ == "__main__":
    main()
