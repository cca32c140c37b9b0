"""Kills bench runs at random times, and checks that the guard switches the outputs off and the run resumes.

    python scripts/kill_benches.py [KILLS [SEED]]

This process serves the virtual instruments, and a forked child runs an experiment on them through a bench
file. Only kills with an output on count towards KILLS. The time from the kill until the last output is off
includes the ramps. Each run is then resumed to its end, and must match an uninterrupted run within 6 sigma.
"""

import contextlib
import logging
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import tomli_w

import hwnoise as hw
from hwnoise.device.keys import KeySource

BENCHES = [("sim:optical", {}), ("sim:memristor", {"source": "keithley_2400"}), ("sim:serial", {})]
REPEATS = 32
MAX_SECONDS = 2.0
TIMEOUT_SECONDS = 60.0
# A fork server imports the libraries once, where spawning would do so before every kill.
PROCESSES = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
PROCESSES.set_forkserver_preload(
    [
        *("__main__", "hwnoise.workflows.devices", "hwnoise.drivers.bench.builder", "pyvisa_py"),
        *("hwnoise.experiments.esn.noise", "hwnoise.drivers.instruments.command_templates", "h5py"),
    ]
)


def run_experiment(bench_path, run_path):
    logging.getLogger("hwnoise").setLevel(logging.ERROR)
    with hw.open_device(bench_path, seed=1) as device:
        return hw.esn_noise_study(device, neurons=32, steps=48, repeats=REPEATS, out=run_path)


def is_any_output_on(bench):
    instruments = [item.instrument for item in (bench.endpoints["source"], *bench.control_endpoints.values())]
    return any(
        item.on if hasattr(item, "on") else any(item["output", k + 1] for k in range(item.channel_count))
        for item in instruments
    )


def measure_wait(predicate):
    """Return the seconds until `predicate()` is true, or infinity after TIMEOUT_SECONDS."""
    start_time = time.monotonic()
    while not predicate():
        if time.monotonic() - start_time > TIMEOUT_SECONDS:
            return np.inf
        time.sleep(0.005)
    return time.monotonic() - start_time


def start_run(bench, bench_path, run_path):
    """Return the child once it has switched an output on."""
    child = PROCESSES.Process(target=run_experiment, args=(bench_path, run_path))
    child.start()
    measure_wait(lambda: is_any_output_on(bench) or not child.is_alive())
    return child


def resume_run(bench, run_path, expected):
    """Resume a killed run, and return the outcome's description."""
    if not run_path.exists():
        return "killed before the run file existed"
    if hw.load_run(run_path).complete:
        return "killed after the last block"
    result = hw.resume(run_path)
    is_close = np.abs(result.mean - expected.mean).max() < 6 * np.sqrt(2 * expected.variance.max() / REPEATS)
    if not (result.complete and np.isfinite(result.states).all() and is_close) or is_any_output_on(bench):
        return "FAILED to resume"
    return "resumed"


def main():
    from hwnoise.virtual.benches import serve

    kill_count, rng = int(sys.argv[1]) if sys.argv[1:] else 200, random.Random(int((sys.argv[2:] or [0])[0]))
    off_seconds, outcomes, setups = [], Counter(), []
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for index, (name, settings) in enumerate(BENCHES):
            bench = stack.enter_context(serve(name, KeySource(index), settings | {"step_time": None}))
            (bench_path := directory / f"bench-{index}.toml").write_text(tomli_w.dumps(bench.file))
            expected = run_experiment(bench_path, None)  # also compiles the kernels, and switches off
            child, start_time = (
                start_run(bench, bench_path, directory / f"whole-{index}.h5"),
                time.monotonic(),
            )
            child.join()
            setups.append((bench, bench_path, expected, time.monotonic() - start_time))
        while len(off_seconds) < kill_count:
            bench, bench_path, expected, duration = setups[len(off_seconds) % len(setups)]
            child = start_run(bench, bench_path, run_path := directory / f"run-{rng.getrandbits(64)}.h5")
            time.sleep(rng.uniform(0, duration))
            was_on = is_any_output_on(bench)
            child.kill()
            seconds = measure_wait(lambda bench=bench: not is_any_output_on(bench))
            child.join()
            if child.exitcode > 0 and sys.platform != "win32":
                sys.exit(f"The run on {bench_path.name} failed before its kill.")
            if was_on:
                off_seconds.append(seconds)
                outcomes[resume_run(bench, run_path, expected)] += 1
            run_path.unlink(missing_ok=True)
            if seconds == np.inf:
                break
    late_count = sum(seconds > MAX_SECONDS for seconds in off_seconds)
    print(f"{len(off_seconds)} kills; outputs off, ramps included, after a median of", end=" ")
    print(f"{np.median(off_seconds):.2f} s and at most {max(off_seconds):.2f} s.")
    print(f"{late_count:5} took longer than {MAX_SECONDS:g} s")
    for outcome, count in outcomes.most_common():
        print(f"{count:5} {outcome}")
    return int(late_count > 0 or "FAILED to resume" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
