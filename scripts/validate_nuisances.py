"""Calibrate simulated records with random nuisances, and count the confident wrong results.

    python scripts/validate_nuisances.py [--count 1000] [--clean-count 400] [--seed 1] [--verbose]

The records come from NumPy alone. A result is wrong if its verdict is `fits` and the 95% interval of D_A or
D_M misses the truth by over 20%, or that of D_S by over 20% of the larger of D_S and sqrt(D_A D_M). The exit
status is 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import hwnoise as hw

ORDERS = ("staircase", "repeated staircase", "up and down", "random", "ramp", "triangle", "sine")
NUISANCES = ("delay", "gain drift", "offset drift", "hysteresis", "hum", "spikes", "zero fill", "echo")
TRANSFERS = (np.positive, lambda u: np.tanh(1.5 * u), lambda u: np.sin(np.pi / 2 * u) ** 2)
INTERVAL = 1e-3
TOLERANCE = 0.2


@dataclass(frozen=True)
class SimulatedRecord:
    drive: np.ndarray
    response: np.ndarray
    terms: np.ndarray
    """The true D_A, D_S and D_M."""
    dark: float | None


class Outcome(NamedTuple):
    verdict: str
    is_wrong: bool = False
    is_covered: tuple[bool, ...] = ()
    detail: str = ""


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def make_drive(rng: np.random.Generator, order: str) -> np.ndarray:
    levels, size = np.linspace(0, 1, rng.integers(9, 34)), int(draw_log_uniform(rng, 4000, 30_000))
    repeats, passes = size // len(levels), int(rng.integers(2, 9))
    phase = np.arange(size) / size * rng.uniform(2, 20)
    return {
        "staircase": levels.repeat(repeats),
        "repeated staircase": np.tile(levels.repeat(repeats // passes), passes),
        "up and down": np.tile(np.r_[levels, levels[::-1]].repeat(repeats // (passes // 2 * 2)), passes // 2),
        "random": rng.permutation(levels.repeat(repeats)),
        "ramp": np.linspace(0, 1, size) if passes < 5 else phase % 1,
        "triangle": 1 - abs(2 * (phase % 1) - 1),
        "sine": 0.5 - 0.5 * np.cos(2 * np.pi * phase),
    }[order]


def make_drift(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return a line, a warm-up, a slow oscillation, a random walk or a step, from 0 and with a range of 1."""
    time = np.linspace(0, 1, size)
    shape = (
        time,
        -np.exp(-time / rng.uniform(0.1, 0.5)),
        np.sin(2 * np.pi * rng.uniform(0.5, 3) * time),
        np.cumsum(rng.normal(size=size)),
        1.0 * (time > rng.uniform(0.2, 0.8)),
    )[rng.choice(5, p=(0.4, 0.2, 0.2, 0.1, 0.1))]
    return rng.choice([-1, 1]) * (shape - shape[0]) / np.ptp(shape)


def simulate_record(rng: np.random.Generator, order: str, nuisances: Sequence[str]) -> SimulatedRecord:
    drive, transfer = make_drive(rng, order), TRANSFERS[rng.integers(len(TRANSFERS))]
    d_a, d_m = draw_log_uniform(rng, 1e-5, 1e-3), draw_log_uniform(rng, 1e-4, 1e-2)
    terms = np.array([d_a, rng.integers(2) * draw_log_uniform(rng, 1e-4, 3e-3), d_m])
    size, time, applied = len(drive), np.arange(len(drive)), drive
    if "delay" in nuisances:
        delay = rng.choice([-1, 1]) * draw_log_uniform(rng, 0.6, 200)
        applied = np.interp(time - (delay if rng.random() < 0.4 else round(delay)), time, drive)
    x = transfer(applied)
    if "echo" in nuisances:
        x = x + draw_log_uniform(rng, 0.02, 0.3) * np.roll(x, rng.integers(3, 120))
    if "gain drift" in nuisances:
        x = x * (1 + draw_log_uniform(rng, 0.02, 0.3) * make_drift(rng, size))
    response = x + np.sqrt(np.polyval(terms[::-1], abs(x))) * rng.normal(size=size)
    if "hysteresis" in nuisances:
        steps = np.sign(np.diff(applied, prepend=applied[0] - 1))
        direction = steps[np.maximum.accumulate(np.where(steps, time, 0))]
        response -= (
            draw_log_uniform(rng, 0.005, 0.06)
            * direction
            * rng.choice([np.ones(size), 4 * drive * (1 - drive)])
        )
    if "offset drift" in nuisances:
        response += draw_log_uniform(rng, 0.01, 0.1) * make_drift(rng, size)
    if "hum" in nuisances:
        frequency = rng.choice([50, 60, draw_log_uniform(rng, 3, 160)]) * rng.uniform(0.998, 1.002)
        phase = 2 * np.pi * (frequency * INTERVAL * time + rng.random())
        response += draw_log_uniform(rng, 0.005, 0.1) * (
            np.sin(phase) + rng.choice([0, 0.3]) * np.sin(3 * phase)
        )
    if "spikes" in nuisances:
        amplitudes = draw_log_uniform(rng, 0.1, 1) * rng.normal(size=size)
        is_spike = rng.random(size) < draw_log_uniform(rng, 0.001, 0.03)
        response += is_spike * (abs(amplitudes) if rng.random() < 0.5 else amplitudes)
    if "zero fill" in nuisances:
        response[-int(size * draw_log_uniform(rng, 0.005, 0.2)) :] = 0
    return SimulatedRecord(drive, response, terms, 0.0 if rng.random() < 0.5 else None)


def calibrate_record(record: SimulatedRecord) -> Outcome:
    try:
        fit = hw.fit_noise(record.drive, record.response, dark=record.dark, interval=INTERVAL)
    except hw.InputError as error:
        return Outcome("refused", detail=str(error))
    estimates, (d_a, d_s, d_m) = (fit.d_a, fit.d_s, fit.d_m), record.terms
    misses = [max(x.low - true, true - x.high, 0) for x, true in zip(estimates, record.terms, strict=True)]
    is_missed = (misses > TOLERANCE * np.array([d_a, max(d_s, np.sqrt(d_a * d_m)), d_m])).any()
    detail = f"{record.terms} as {', '.join(map(str, estimates))}; dark={record.dark}; "
    detail += ", ".join(f"{nuisance.cause} {nuisance.size:.3g}" for nuisance in fit.nuisances)
    return Outcome(fit.verdict, fit.verdict == "fits" and is_missed, tuple(x == 0 for x in misses), detail)


def run_cases(seed: int, count: int, is_clean: bool, verbose: bool) -> list[tuple[str, list[str], Outcome]]:
    """Return the order, the nuisances and the outcome of each case. Every second case has two nuisances."""
    cases = []
    for index in range(count):
        rng, order = np.random.default_rng([seed, is_clean, index]), ORDERS[index % len(ORDERS)]
        # A drive that only rises has one branch, so it cannot show hysteresis.
        choices = [name for name in NUISANCES if name != "hysteresis" or order not in ("staircase", "ramp")]
        nuisances = rng.choice(choices, 0 if is_clean else 1 + index % 2, replace=False).tolist()
        outcome = calibrate_record(simulate_record(rng, order, nuisances))
        cases.append((order, nuisances, outcome))
        if verbose and (outcome.is_wrong or outcome.verdict != "fits"):
            print(index, order, nuisances, "WRONG" if outcome.is_wrong else outcome.verdict, outcome.detail)
    return cases


def print_row(label: str, outcomes: list[Outcome]) -> float:
    """Print the counts of `outcomes`, and return the fraction that is wrong."""
    wrong = sum(outcome.is_wrong for outcome in outcomes)
    fits, refused = (
        sum(outcome.verdict == verdict for outcome in outcomes) for verdict in ("fits", "refused")
    )
    counts = len(outcomes), fits - wrong, len(outcomes) - fits - refused, refused, wrong
    print(f"| {label} | {' | '.join(map(str, counts))} |", flush=True)
    return wrong / max(len(outcomes), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="records with nuisances")
    parser.add_argument("--clean-count", type=int, default=400, help="records without any")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="print each case that is not a correct fit")
    options = parser.parse_args()
    cases = run_cases(options.seed, options.count, False, options.verbose)
    clean = [outcome for *_, outcome in run_cases(options.seed, options.clean_count, True, options.verbose)]
    print("| Records | Count | `fits`, correct | `no-fit` | Refused | `fits`, wrong |")
    print("|---|---|---|---|---|---|")
    for name in NUISANCES:
        print_row(f"With {name}", [outcome for _, nuisances, outcome in cases if name in nuisances])
    wrong_rate = print_row("All with nuisances", [outcome for *_, outcome in cases])
    print_row("Clean", clean)
    fit_rate = np.mean([outcome.verdict == "fits" for outcome in clean])
    coverage = np.mean([outcome.is_covered for outcome in clean if outcome.is_covered], axis=0)
    print(f"\nWrong: {wrong_rate:.1%} (target: under 2%). Clean `fits`: {fit_rate:.1%} (target: 95%).")
    print(f"Clean coverage of D_A, D_S and D_M: {', '.join(f'{x:.1%}' for x in coverage)} (target: 93%).")
    sys.exit(int(wrong_rate >= 0.02 or fit_rate < 0.95 or coverage.min() < 0.93))


if __name__ == "__main__":
    main()
