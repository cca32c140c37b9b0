"""Time noisy reservoirs against JAX, PyTorch, NumPy and ReservoirPy, and check that the results agree.

Usage: python scripts/benchmark_esn.py [CASE ...]

A case takes 10 to 40 s. Compilation is not timed. The last column has the largest difference between a peer's
noise-free output and ours, and the range of the peers' noise power relative to ours.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from esn_peers import build_peer_jobs
from timing import Job, measure_best_times

import hwnoise as hw
from hwnoise.experiments.esn import reservoirs

VARIANCE = 1e-2
GAMMA = 0.9
ALL_TERMS = {
    **dict.fromkeys(("d_a", "d_s", "d_m", "d_a_common", "d_m_common", "d_drive", "d_floor", "d_gain"), 1e-3),
    **dict.fromkeys(("d_flicker", "d_telegraph", "d_drift", "d_offset", "dead_fraction"), 1e-3),
    **{"bandwidth": 0.3, "dac_bits": 8, "adc_bits": 8},
}
MAX_OUTPUT_ERROR = 1e-5
CORRELATION_STEPS = (1 + GAMMA**2) / (1 - GAMMA**2)
"""The number of steps per independent sample of the output's noise power, at most."""
MAX_SIGMAS = 5
FINALIST_RATIO = 1.5


def print_comparison(case: str, job: Job, peers: Mapping[str, Job], agreement: str = "") -> None:
    """Print a table row. Peers near the fastest in a first round are timed again, in turns with `job`."""
    times = measure_best_times(peers, rounds=1)
    finalists = {name: peers[name] for name in times if times[name] < FINALIST_RATIO * min(times.values())}
    final_times = measure_best_times({"hwnoise": job, **finalists}, rounds=3)
    job_time = final_times.pop("hwnoise")
    times |= {name: min(times[name], seconds) for name, seconds in final_times.items()}
    peer_times = ", ".join(
        f"{name} {times[name] * 1e3:,.1f}" for name in sorted(times, key=times.__getitem__)
    )
    ratio = min(times.values()) / job_time
    print(f"| {case} | {job_time * 1e3:,.1f} | {peer_times} | {ratio:.2f} | {agreement} |", flush=True)


def build_problem(w_res: Any, steps: int) -> tuple[hw.Reservoir, np.ndarray]:
    w_in = np.random.default_rng(0).uniform(-1, 1, w_res.shape[0])
    return hw.Reservoir(w_in=w_in, w_res=w_res, gamma=GAMMA), np.sin(np.arange(steps) / 16)


def build_dense_matrix(n: int) -> np.ndarray:
    """Return a Gaussian matrix whose spectral radius is about 1, by the circular law."""
    return np.random.default_rng(n).standard_normal((n, n)) / n**0.5


def check_outputs(clean: np.ndarray, peers: Mapping[str, Job]) -> float:
    """Return the largest difference of the noise-free `peers` from our output `clean`."""
    errors = {name: np.abs(np.asarray(job()[0]) - clean).max() for name, job in peers.items()}
    if not all(error < MAX_OUTPUT_ERROR for error in errors.values()):
        raise SystemExit(f"The noise-free outputs differ from hwnoise's by {errors}.")
    return float(max(errors.values()))


def check_noise_power(run: Any, clean: np.ndarray, peers: Mapping[str, Job]) -> list[float]:
    """Return each noisy peer's mean squared deviation from `clean`, relative to that of our `run`."""

    def compute_power(mean: Any, variance: Any) -> float:
        return float(np.mean((np.asarray(mean) - clean) ** 2 + np.asarray(variance)))

    power = compute_power(run.mean, np.nan_to_num(run.variance) * (1 - 1 / run.repeats))
    ratios = {name: compute_power(*job()) / power for name, job in peers.items() if name != "ReservoirPy"}
    tolerance = MAX_SIGMAS * 2 * (CORRELATION_STEPS / (len(clean) * run.repeats)) ** 0.5
    if not all(abs(np.log(ratio)) < tolerance for ratio in ratios.values()):
        raise SystemExit(
            f"The noise powers relative to hwnoise's are {ratios}, with tolerance {tolerance:.3f}."
        )
    return list(ratios.values())


def run_ensemble(case: str, w_res: Any, steps: int, repeats: int, linear: bool = False) -> None:
    reservoir, inputs = build_problem(w_res, steps)
    transfer, clean_repeats = "linear" if linear else "tanh", min(repeats, 8)
    clean = hw.esn_noise(hw.open_device(transfer), reservoir, inputs, repeats=clean_repeats).mean
    error = check_outputs(clean, build_peer_jobs(reservoir, inputs, clean_repeats, linear, 0.0))
    peers = build_peer_jobs(reservoir, inputs, repeats, linear, VARIANCE)
    with hw.open_device(transfer, seed=1, d_a=VARIANCE, d_m=VARIANCE) as device:
        run_study = functools.partial(hw.esn_noise, device, reservoir, inputs, repeats=repeats)
        ratios = check_noise_power(run_study(), clean, peers)
        print_comparison(
            f"{case}, N = {reservoir.n:,}, {steps:,} steps x {repeats:,}",
            lambda: run_study().variance,
            peers,
            f"{error:.0e}; {min(ratios):.2f} to {max(ratios):.2f}",
        )


def benchmark_all_terms() -> None:
    reservoir, inputs = build_problem(reservoirs.random_matrix(100), 200)

    def build_job(**settings: Any) -> Job:
        return lambda: hw.esn_noise(hw.open_device("tanh", seed=1, **settings), reservoir, inputs).variance

    print_comparison(
        "Every noise term, dense, N = 100",
        build_job(**ALL_TERMS),
        {"white noise alone": build_job(d_a=VARIANCE, d_m=VARIANCE)},
    )


def benchmark_settings() -> None:
    """Print the time of each transfer curve and each term, relative to tanh neurons with white noise."""
    reservoir, inputs = build_problem(reservoirs.random_matrix(123), 97)
    knots = np.linspace(-3, 3, 33)
    curve, table = np.tanh(knots).tolist(), {"noise_table_variance": (1e-3 + 1e-3 * knots**2).tolist()}
    multiplexed = {"layout": "multiplexed", "guard_slots": 4}
    changes: dict[str, dict[str, Any]] = {
        **{name: {"transfer": name} for name in ("tanh", "linear", "sigmoid", "relu", "mach_zehnder")},
        **{name: {"transfer": name, "drive_range": (-1, 1)} for name in ("sinh", "memristor")},
        "table": {"transfer": "table", "table_drive": knots.tolist(), "table_response": curve},
        **{name: {name: value} for name, value in ALL_TERMS.items() if name not in ("d_a", "d_m")},
        "noise_table": {"noise_table_output": knots.tolist(), **table},
        "correlation_shares": {"correlation_shares": [1] * 12},
        "multiplexed": multiplexed,
        "multiplexed, bandwidth": multiplexed | {"bandwidth": 0.3},
        "multiplexed, d_flicker": multiplexed | {"d_flicker": 1e-3},
    }

    def build_job(settings: dict[str, Any]) -> Job:
        device = hw.open_device("tanh", seed=1, d_a=VARIANCE, d_m=VARIANCE, **settings)
        return lambda: hw.esn_noise(device, reservoir.replace(gamma=0.5), inputs, repeats=999)

    times = measure_best_times({name: build_job(settings) for name, settings in changes.items()}, rounds=2)
    print("\n" + ", ".join(f"{name} {seconds / times['tanh']:.1f}" for name, seconds in times.items()))


def benchmark_narma10(n: int) -> None:
    """Time one generation of series and reservoir, run, fit and test. hwnoise also selects its ridge."""
    from reservoirpy import datasets, nodes

    def run_reservoirpy() -> float:
        u, y = datasets.narma(7200, order=10, a1=0.3, a2=0.05, b=1.5, c=0.1, seed=1)
        reservoir = nodes.Reservoir(n, sr=0.9, rc_connectivity=10 / n, input_scaling=0.1, bias=0.2, seed=1)
        states = reservoir.run(u[-7200:])
        readout = nodes.Ridge(ridge=1e-8).fit(states[200:4200], y[200:4200])
        return float(np.mean((readout.run(states[-2000:]) - y[-2000:]) ** 2) / np.var(y[-2000:]))

    def run_hwnoise() -> float:
        options = {"neurons": n, "seeds": 1, "train": 4000, "input_scale": 0.02, "noise_free": False}
        return hw.esn_task(hw.open_device("tanh", seed=1), "narma10", **options).nmse.value

    # Each library draws its own reservoir and series, so the errors agree only in magnitude.
    errors = f"NMSE {run_hwnoise():.3f}, and ReservoirPy's {run_reservoirpy():.3f}"
    print_comparison(
        f"NARMA10 fit and test, N = {n:,}", run_hwnoise, {"ReservoirPy": run_reservoirpy}, errors
    )


def benchmark_theory() -> None:
    reservoir, inputs = build_problem(reservoirs.random_matrix(100), 200)
    for name in ("linear", "tanh"):
        device = hw.open_device(name, seed=1, d_a=1e-3, d_m=1e-3)
        sampled = functools.partial(hw.esn_noise, device, reservoir, inputs, repeats=20_000)
        predicted = functools.partial(hw.predict_noise, device, reservoir, inputs)
        print_comparison(
            f"Theory, {name}, N = 100, 200 steps",
            predicted,
            {"our 20,000 repeats (1% error)": sampled},
        )


CASES: dict[str, Callable[[], None]] = {
    "dense": lambda: run_ensemble("Dense", reservoirs.random_matrix(100), 200, 1000),
    "dense500": lambda: run_ensemble("Dense", build_dense_matrix(500), 200, 256),
    "dense1000": lambda: run_ensemble("Dense", build_dense_matrix(1000), 100, 256),
    "dense2000": lambda: run_ensemble("Dense", build_dense_matrix(2000), 40, 256),
    "uniform": lambda: run_ensemble("Uniform", reservoirs.uniform_matrix(100), 200, 1000, linear=True),
    "band2": lambda: run_ensemble("Band 2", reservoirs.band_matrix(100, 2), 200, 1000, linear=True),
    "band20": lambda: run_ensemble("Band 20", reservoirs.band_matrix(100, 20), 200, 1000, linear=True),
    "trajectory": lambda: run_ensemble("Dense", reservoirs.random_matrix(100), 20_000, 1),
    "wide": lambda: run_ensemble("Dense", build_dense_matrix(3001), 100, 1),
    "wide-long": lambda: run_ensemble("Dense", build_dense_matrix(3001), 1000, 1),
    "narma-large": lambda: benchmark_narma10(1300),
    "narma": lambda: benchmark_narma10(300),
    "narma-small": lambda: benchmark_narma10(47),
    "sparse": lambda: run_ensemble("Sparse 10%", reservoirs.random_matrix(1000, density=0.1), 200, 256),
    "sparser": lambda: run_ensemble("Sparse 1%", reservoirs.random_matrix(1000, density=0.01), 200, 256),
    "terms": benchmark_all_terms,
    "theory": benchmark_theory,
    "tiny": lambda: run_ensemble("Dense", reservoirs.random_matrix(10), 50, 100_000),
    "odd": lambda: run_ensemble("Dense", reservoirs.random_matrix(237), 331, 77),
    "odd-band": lambda: run_ensemble("Band 7", reservoirs.band_matrix(437, 7), 150, 333, linear=True),
    "odd-trajectory": lambda: run_ensemble("Dense", build_dense_matrix(731), 3000, 1),
    "ring": lambda: run_ensemble("Ring", reservoirs.ring_matrix(613), 3000, 3),
    "huge": lambda: run_ensemble("Sparse 0.2%", reservoirs.random_matrix(5000, density=0.002), 30, 37),
    "settings": benchmark_settings,
}

if __name__ == "__main__":
    print("| Case | hwnoise, ms | Peers, ms | Ratio | Agreement |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or CASES:
        CASES[name]()
