"""Count the verdicts of `compare` over seeds, for devices whose difference from their twin is known.

Usage: python scripts/validate_comparison.py [--count N] [PART ...], with the parts known, slow and benches.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import hwnoise as hw

NEURON_NOISE = {"d_a": 1e-4, "d_m": 1e-3}
SLOW_NOISES = {
    "white": {},
    "drift": {"d_drift": 1e-4, "drift_time": 3000.0},
    "flicker": {"d_flicker": 1e-4},
    "telegraph": {"d_telegraph": 1e-4, "telegraph_time": 300.0},
}
SMALL_TASK = {"neurons": 20, "train": 600, "validation": 100, "test": 400}
SMALL_NOISE = {"neurons": 4, "steps": 10, "repeats": 20, "runs": 3}


def print_counts(label: str, comparisons: list) -> None:
    verdicts = Counter(comparison.verdict for comparison in comparisons)
    differences = [comparison.difference for comparison in comparisons]
    counts = ", ".join(f"{verdicts[name]} {name}" for name in ("agree", "inconclusive", "disagree"))
    zero_count = sum(difference.low <= 0 <= difference.high for difference in differences)
    mean = sum(difference.value for difference in differences) / len(differences)
    run_count = sum(len(comparison.bench_runs) for comparison in comparisons) / len(comparisons)
    print(f"{label}: {counts}; {zero_count} cover 0; mean {mean:+.1%} in {run_count:.1f} runs", flush=True)


def check_known_differences(count: int) -> None:
    """The twin's noise variance is `ratio` times the device's."""

    def open_emulator(experiment: str, ratio: float, seed: int) -> hw.Device:
        if experiment == "weights":
            return hw.open_device("rram", seed=seed, write_noise_scale=ratio**0.5)
        return hw.open_device("tanh", seed=seed, **{name: ratio * d for name, d in NEURON_NOISE.items()})

    for label, experiment, settings, ratios in [
        ("noise", "noise", {}, (1, 1.05, 1.2)),
        ("small noise", "noise", SMALL_NOISE, (1, 1.05, 0.5)),
        ("small task", "task", SMALL_TASK, (1, 4)),
        ("weights", "weights", {"factors": [1]}, (1, 1.21, 2)),
    ]:
        for ratio in ratios:
            pairs = (
                (open_emulator(experiment, 1, s), open_emulator(experiment, ratio, s)) for s in range(count)
            )
            print_counts(f"{label}, ratio {ratio}", [hw.compare(*x, experiment, **settings) for x in pairs])


def check_calibrated_twins(name: str, label: str, experiments: list[str], count: int, **settings) -> None:
    comparisons: dict[str, list] = {experiment: [] for experiment in experiments}
    for seed in range(100, 100 + count):
        with (
            tempfile.TemporaryDirectory() as directory,
            hw.open_device(name, seed=seed, **settings) as device,
        ):
            path = hw.calibrate(device).save(Path(directory, "twin.toml"))
            for experiment in experiments:
                comparisons[experiment].append(hw.compare(device, path, experiment))
    for experiment, results in comparisons.items():
        print_counts(f"{label}, {experiment}", results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["known", "slow", "benches"])
    parser.add_argument("--count", type=int, default=20)
    arguments = parser.parse_args()
    if "known" in arguments.parts:
        check_known_differences(arguments.count)
    if "slow" in arguments.parts:
        for label, noise in SLOW_NOISES.items():
            check_calibrated_twins(
                "optical", label, ["noise"], arguments.count, layout="multiplexed", **noise
            )
    if "benches" in arguments.parts:
        for bench in ("sim:optical", "sim:memristor", "sim:serial"):
            check_calibrated_twins(bench, bench, ["noise", "task", "weights"], arguments.count)
