"""Validate calibration against simulated ground truth, third-party data and the virtual benches.

    python scripts/validate_calibration.py [coverage] [data] [benches] [--count 1000]

`data` needs HWNOISE_REFERENCE_DATA. The exit status is 1 if a check fails.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

import hwnoise as hw

LEVELS = np.linspace(0, 1, 21)
TERMS = ("d_a", "d_s", "d_m")
ALLAN_SPANS = (1, 10, 100, 1000)
RELAXATION_TIMES = (0.01, 1.0, 1e5)
RELAXATION_BINS = (0, 4, 8, 16, 24, 31)
"""Indices among the 32 target bins of 1.25 uS."""


class Check(NamedTuple):
    name: str
    value: float
    minimum: float = -np.inf
    maximum: float = np.inf

    @property
    def passed(self) -> bool:
        return self.minimum <= self.value <= self.maximum


def simulate_responses(
    seed: int, readings: int, correlation: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return random true terms, each level's variance, and a linear neuron's responses[level, reading]."""
    rng = np.random.default_rng(seed)
    true_terms = 10 ** rng.uniform(-6, -1, 3) * [1, seed % 2, 1]
    innovations = rng.standard_normal((len(LEVELS), readings))
    innovations[:, 1:] *= np.sqrt(1 - correlation**2)
    noise = lfilter([1], [1, -correlation], innovations)
    variance = np.vander(LEVELS, 3, increasing=True) @ true_terms
    return true_terms, variance, LEVELS[:, None] + np.sqrt(variance)[:, None] * noise


def check_coverage(count: int, readings: int, correlation: float, minimum: float) -> Iterator[Check]:
    covered, widths, no_fit_count = [], [], 0
    for seed in range(count):
        true_terms, variance, responses = simulate_responses(seed, readings, correlation)
        try:
            fit = hw.fit_noise(LEVELS.repeat(readings), responses.ravel())
        except hw.InputError:
            no_fit_count += 1
            continue
        estimates = [getattr(fit, name) for name in TERMS]
        covered.append(
            [term.low <= true <= term.high for term, true in zip(estimates, true_terms, strict=True)]
        )
        no_fit_count += fit.verdict != "fits"
        # Weighted least squares with the true variances.
        design = np.vander(LEVELS, 3, increasing=True) / (variance * np.sqrt(2 / (readings - 1)))[:, None]
        errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
        widths.append([term.high - term.low for term in estimates] / (2 * 1.96 * errors))
    case = f"{readings:,} readings per level" + (f", AR(1) at {correlation}" if correlation else "")
    for index, name in enumerate(TERMS):
        yield Check(f"coverage of {name}, {case}", np.mean(covered, axis=0)[index], minimum=minimum)
    for index, name in enumerate(() if correlation else TERMS):
        yield Check(f"median width over WLS of {name}, {case}", np.median(widths, axis=0)[index], maximum=1.3)
    yield Check(f"rate of no-fit or refusal, {case}", no_fit_count / count, maximum=0.03)


def compute_trace_statistics(traces: np.ndarray) -> np.ndarray:
    """Return the mean variance, lag-1 correlation and Allan deviations of traces[trace, reading]."""
    centred = traces - traces.mean(axis=1, keepdims=True)
    variance = np.mean(centred**2, axis=1)
    statistics = [variance, np.mean(centred[:, 1:] * centred[:, :-1], axis=1) / variance]
    for span in ALLAN_SPANS:
        means = centred[:, : centred.shape[1] // span * span].reshape(len(traces), -1, span).mean(axis=2)
        statistics.append(np.sqrt(np.mean(np.diff(means) ** 2, axis=1) / 2))
    return np.mean(statistics, axis=1)


def check_rram_traces(data: Path, directory: Path, trace_count: int) -> Iterator[Check]:
    path = data / "noise" / "rram_read_traces.csv.gz"
    yield Check("RRAM traces are no-fit", hw.calibrate_file(path).verdict == "no-fit", minimum=1)
    for cell, rows in hw.read_table(path).groupby("cell"):
        trace = rows["conductance"].to_numpy()
        fit = hw.fit_noise(np.zeros(len(trace)), trace, layout="multiplexed")
        with hw.open_device(fit.save(directory / f"cell_{cell:g}.toml"), seed=int(cell)) as twin:
            gain, drive = twin.neurons.response_scale.gain, np.zeros(len(trace))
            traces = (gain * twin.neurons.respond(drive[None]).astype(float) for _ in range(trace_count))
            emulated = np.mean(list(map(compute_trace_statistics, traces)), axis=0)
        measured = compute_trace_statistics(trace[None])
        relative_errors, label = abs(emulated / measured - 1), f"cell {cell:g}"
        yield Check(f"{label}: error in variance", relative_errors[0], maximum=0.15)
        yield Check(f"{label}: error in lag-1 correlation", abs(emulated[1] - measured[1]), maximum=0.05)
        yield Check(f"{label}: maximum error in Allan deviation", relative_errors[2:].max(), maximum=0.3)


def check_rram_relaxation(data: Path, directory: Path) -> Iterator[Check]:
    path = data / "noise" / "rram_relaxation.csv.gz"
    fit, rows, rng = hw.calibrate_file(path), hw.read_table(path), np.random.default_rng(0)
    full_scale, relative_errors, sigmas = fit.build_twin().level_scale.gain, [], []
    with hw.open_device(fit.save(directory / "relaxation.toml"), seed=0) as twin:
        for bin_index in RELAXATION_BINS:
            for time in RELAXATION_TIMES:
                selected = rows[(rows["time"] == time) & (rows["target"] // 1.25e-6 == bin_index)]
                errors = (selected["conductance"] - selected["target"]).to_numpy()
                levels = np.full(100_000, selected["target"].mean() / full_scale)
                stored = twin.synapses.cells.write(levels, twin.keys.fresh()).values(time)
                emulated = full_scale**2 * stored.var()
                relative_errors.append(abs(emulated / errors.var() - 1))
                bootstrap_error = rng.choice(errors, (300, len(errors))).var(axis=1).std()
                sigmas.append(abs(emulated - errors.var()) / bootstrap_error)
    yield Check("relaxation: maximum error in bootstrap standard errors", max(sigmas), maximum=3)
    yield Check("relaxation: median relative error", np.median(relative_errors), maximum=0.15)


def check_ccd(data: Path) -> Iterator[Check]:
    fit = hw.calibrate_file(data / "noise" / "ccd_levels.csv")
    yield Check("CCD: error in D_S", abs(fit.d_s.value / 0.2808 - 1), maximum=0.02)
    yield Check("CCD: error in D_A", abs(fit.d_a.value / 9.45 - 1), maximum=0.05)
    yield Check("CCD: lower bound of D_M", fit.d_m.low, maximum=0)
    yield Check("CCD: levels used among the last 12 rows", fit.neurons.levels.used[-12:].sum(), maximum=0)
    yield Check("CCD fits", fit.verdict == "fits", minimum=1)


def check_bench(name: str, directory: Path, experiments: tuple[str, ...]) -> Iterator[Check]:
    with hw.open_device(name, seed=1) as device:
        fit = hw.calibrate(device)
        path = fit.save(directory / f"{name.removeprefix('sim:')}.toml")
        for experiment in experiments:
            if experiment != "weights" or device.has_synapses:
                comparison = hw.compare(device, path, experiment)
                error, tolerance = abs(comparison.difference.value), comparison.settings["tolerance"]
                yield Check(f"{name}: error in {comparison.settings['figure']}", error, maximum=tolerance)
        with hw.open_device(path, d_m=2 * fit.d_m.value) as doubled:
            yield Check(
                f"{name}: D_M doubled disagrees", hw.compare(device, doubled).verdict == "disagree", minimum=1
            )


def run_checks(parts: list[str], count: int, directory: Path) -> Iterator[Check]:
    if "coverage" in parts:
        yield from check_coverage(count, 30, 0.0, minimum=0.93)
        yield from check_coverage(count, 1000, 0.0, minimum=0.93)
        yield from check_coverage(count, 1000, 0.9, minimum=0.90)
    if "data" in parts:
        data = Path(os.environ["HWNOISE_REFERENCE_DATA"])
        yield from check_ccd(data)
        yield from check_rram_traces(data, directory, trace_count=400)
        yield from check_rram_relaxation(data, directory)
    if "benches" in parts:
        for name in ("sim:optical", "sim:memristor", "sim:serial"):
            yield from check_bench(name, directory, ("noise", "weights", "task"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["coverage", "data", "benches"])
    parser.add_argument("--count", type=int, default=1000, help="calibrations per coverage study")
    options, has_failed = parser.parse_args(), False
    print("| Check | Value | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for check in run_checks(options.parts, options.count, Path(directory)):
            target = (
                f"at least {check.minimum:g}" if check.minimum > -np.inf else f"at most {check.maximum:g}"
            )
            print(
                f"| {check.name} | {check.value:.3g} | {target}{'' if check.passed else ', missed'} |",
                flush=True,
            )
            has_failed |= not check.passed
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
