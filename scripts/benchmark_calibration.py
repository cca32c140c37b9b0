"""Benchmark reading and fitting against idiomatic pandas and SciPy.

The baseline only fits the three terms by reweighted least squares: no intervals, no dark level, and no
detection of clipping, mixing or correlation. The targets are for ten million rows: 5 s, 1 GB, and 1.5
times the baseline's time.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from scipy.optimize import nnls
from timing import compare_timings, measure_best_times, print_header

import hwnoise as hw


def make_readings(count: int) -> pd.DataFrame:
    rng = np.random.default_rng(count)
    drive = rng.integers(0, 26, count) / 25
    noise = np.sqrt(2e-4 + 3e-3 * drive**2) * rng.standard_normal(count)
    return pd.DataFrame({"drive": drive, "response": np.tanh(drive) + noise})


def write_csv(table: pd.DataFrame, path: Path) -> Path:
    with path.open("w") as file:
        file.write("drive,response\n")
        file.writelines(
            map("{},{:.9e}\n".format, table["drive"].tolist(), table["response"].tolist(), strict=False)
        )
    return path


def fit_baseline(table: pd.DataFrame) -> np.ndarray:
    levels = table.groupby("drive")["response"].agg(["mean", "var"])
    design, fitted = np.vander(abs(levels["mean"]), 3, increasing=True), levels["var"].to_numpy()
    for _ in range(3):
        terms = nnls(design / fitted[:, None], levels["var"] / fitted)[0]
        fitted = design @ terms
    return terms


def measure_command(*arguments: object) -> tuple[float, float]:
    """Return the wall time in seconds and the peak memory in GB of `hwnoise ARGUMENTS`."""
    start_time, peak = time.perf_counter(), 0
    argv = [sys.executable, "-m", "hwnoise", *map(str, arguments)]
    with psutil.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        if process.returncode:
            raise SystemExit(f"{' '.join(argv)} failed.")
    return time.perf_counter() - start_time, peak / 1e9


def benchmark_size(count: int, directory: Path) -> Path:
    table, rounds = make_readings(count), 5 if count < 10**6 else 2
    path, arrays = write_csv(table, directory / f"{count}.csv"), table.to_numpy().T.copy()
    compare_timings(
        f"read {count:,} rows",
        lambda: hw.read_table(path),
        {"pandas": lambda: pd.read_csv(path)},
        rounds=rounds,
    )
    compare_timings(
        f"fit {count:,} readings",
        lambda: hw.fit_noise(*arrays).d_a,
        {"pandas and SciPy, terms only": lambda: fit_baseline(table)},
        rounds=rounds,
    )
    compare_timings(
        f"read and fit {count:,} rows",
        lambda: hw.calibrate_file(path).d_a,
        {"pandas and SciPy, terms only": lambda: fit_baseline(pd.read_csv(path))},
        target=round(1 / 1.5, 3) if count >= 10**7 else None,
        rounds=rounds,
    )
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        print_header()
        small, large = (benchmark_size(count, Path(directory)) for count in (5_000, 10_000_000))
        print("\n| Command | Seconds | Peak GB | Target |\n|---|---|---|---|")
        for case, arguments, has_target in (
            ("calibrate 5,000 rows of CSV", [small], False),
            ("calibrate 10,000,000 rows of CSV", [large], True),
            ("calibrate --device sim:optical", ["--device", "sim:optical"], False),
        ):
            seconds, peak = min(measure_command("calibrate", *arguments) for _ in range(2))
            target = "5 s and 1 GB" + ("" if seconds < 5 and peak < 1 else ", missed")
            print(f"| {case} | {seconds:.2f} | {peak:.2f} | {target * has_target} |", flush=True)
    with hw.open_device("sim:optical", seed=0) as bench:
        seconds = measure_best_times({"calibrate": lambda: hw.calibrate(bench).build_twin()}, rounds=2)[
            "calibrate"
        ]
    print(f"| `hw.calibrate` on sim:optical, in a running process | {seconds:.2f} | | |")


if __name__ == "__main__":
    main()
