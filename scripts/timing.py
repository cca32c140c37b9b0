"""Interleaved timing of a job and its peers, printed as a table of ratios."""

import time
from collections.abc import Callable, Mapping

Job = Callable[[], object]
_BURST_SECONDS = 0.4


def measure_best_times(jobs: Mapping[str, Job], rounds: int = 5) -> dict[str, float]:
    """Return each job's best time in seconds after a warm-up. Interleaving spreads host load over all.

    In each round, a job repeats for `_BURST_SECONDS`.
    """
    best = dict.fromkeys(jobs, float("inf"))
    for round_number in range(rounds + 1):
        for name, job in jobs.items():
            time.sleep(0.2)  # lets the last job's threads stop spinning
            end = time.perf_counter() + _BURST_SECONDS
            while (start_time := time.perf_counter()) < end:
                job()
                if round_number:
                    best[name] = min(best[name], time.perf_counter() - start_time)
    return best


def compare_timings(
    case: str, job: Job, peers: Mapping[str, Job], target: float | None = None, rounds: int = 5
) -> float:
    """Time `job` against `peers`, print a Markdown table row, and return the ratio to the fastest peer."""
    times = measure_best_times({"hwnoise": job, **peers}, rounds)
    job_time = times.pop("hwnoise")
    ratio = min(times.values()) / job_time
    others = ", ".join(f"{name} {seconds * 1e3:,.1f}" for name, seconds in times.items())
    goal = "" if target is None else f"{target:g}x" + ("" if ratio >= target else ", missed")
    print(
        f"| {case} | {job_time * 1e3:,.1f} | {others} | {ratio:.{1 if ratio > 1 else 2}f}x | {goal} |",
        flush=True,
    )
    return ratio


def print_header() -> None:
    print("| Case | hwnoise, ms | Peers, ms | Ratio | Target |\n|---|---|---|---|---|")
