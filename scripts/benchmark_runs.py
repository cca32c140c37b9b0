"""Measures the cost of logging and the throughput of a sweep.

    python scripts/benchmark_runs.py [POINTS]

POINTS, 10,000 by default, is the size of the sweep whose memory is monitored.
"""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
from timing import compare_timings, print_header

import hwnoise as hw
from hwnoise.kernels.pool import get_thread_count
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Output, Plan
from hwnoise.runfile.writer import RunFile

SWEEP = """\
experiment = "esn_noise"
device = "tanh"
seed = 1
settings = {{ neurons = 10, steps = 100, repeats = 8 }}
grid.gamma = {{ start = 0, stop = 0.9, count = 100 }}
grid.d_a = {{ start = 1e-5, stop = 0.1, count = {count}, scale = "log" }}
"""


def build_cases():
    digits, labels = hw.load_images(None)
    classifier_inputs = hw.bundled_lenet(), hw.black_on_white(np.tile(digits, (5, 1, 1))), np.tile(labels, 5)
    grid = {"gamma": np.linspace(0, 0.9, 40), "d_a": np.geomspace(1e-4, 0.1, 50)}

    def build_case(name, experiment, *arguments, **settings):
        def run_case(out):
            with hw.open_device(name, seed=1) as device:
                experiment(device, *arguments, **settings, out=out)

        return run_case

    return {
        "ESN noise, N = 100, 2,000 steps, 12,000 repeats": build_case(
            "optical", hw.esn_noise_study, steps=2000, repeats=12_000
        ),
        "ESN noise, 2,000 repeats, keeping all 160 MB of states": build_case(
            "optical", hw.esn_noise_study, repeats=2000, record_states=True
        ),
        "ESN noise on sim:optical, every reading": build_case("sim:optical", hw.esn_noise_study, steps=400),
        "LeNet sweep, 10,000 images, 1 trial": build_case(
            "gaussian", hw.weight_sweep, *classifier_inputs, trials=1
        ),
        "Sweep of 2,000 small points": lambda out: hw.sweep(
            "esn_noise", "tanh", grid, settings={"neurons": 10, "repeats": 8}, out=out, workers=1
        ),
    }


def measure_logging_cost(paths):
    """Sum the time in `RunFile` methods, because it is smaller than the variation between complete runs."""
    durations = []

    def wrap_with_timer(method):
        def call_method(*arguments):
            start_time = time.perf_counter()
            try:
                return method(*arguments)
            finally:
                durations.append(time.perf_counter() - start_time)

        return call_method

    names = ("create", "write", "mark_done", "add_event", "set_status", "close")
    originals = {name: vars(RunFile)[name] for name in names}
    for name in names:
        setattr(RunFile, name, wrap_with_timer(getattr(RunFile, name)))
    print("| Run | Seconds | Logging, ms | Fraction | Target, above 2 s |\n" + "|---" * 5 + "|")
    for case, run in build_cases().items():
        run(None)  # compiles
        durations.clear()
        start_time = time.perf_counter()
        run(next(paths))
        seconds = time.perf_counter() - start_time
        fraction = sum(durations) / seconds
        target = "under 5%" + (", missed" if fraction >= 0.05 else "")
        print(
            f"| {case} | {seconds:.2f} | {sum(durations) * 1e3:.0f} | {fraction:.1%} | {target} |", flush=True
        )
    for name, method in originals.items():
        setattr(RunFile, name, method)


def measure_block_rate(paths, blocks=5000):
    row = np.arange(100.0)

    def write_with_run_log():
        plan = Plan({}, {}, {"x": Output((blocks, 100), ("block", "n"))}, blocks)
        with RunLog.create("benchmark", plan, 0, {"origin": "emulator"}, next(paths)) as log:
            for block in range(blocks):
                log.write("x", block, row)
                log.finish(block)

    def write_with_h5py():
        with h5py.File(next(paths), "x") as file:
            values = file.create_dataset("x", data=np.full((blocks, 100), np.nan))
            done = file.create_dataset("done", data=np.zeros(blocks, np.uint8))
            for block in range(blocks):
                values[block] = row
                file.flush()
                done[block] = 1
                file.flush()

    print_header()
    compare_timings(
        f"{blocks:,} blocks, each safe from a kill", write_with_run_log, {"h5py": write_with_h5py}, rounds=3
    )


def measure_sweep_throughput(directory, point_count):
    """Run sweeps through the command line, and sum the memory of the command and its workers."""
    print("| Points | Seconds | Points per second | File, MB | Peak memory, MB |\n|---|---|---|---|---|")
    for count in (point_count // 500, point_count // 100):
        file = directory / f"grid-{count}.toml"
        file.write_text(SWEEP.format(count=count))
        start_time, peak_bytes = time.perf_counter(), 0
        command = [sys.executable, "-m", "hwnoise", "sweep", file, "--workers", str(get_thread_count())]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak_bytes = max(
                    peak_bytes, sum(task.memory_info().rss for task in (process, *process.children()))
                )
            time.sleep(0.1)
        seconds, size = time.perf_counter() - start_time, file.with_suffix(".h5").stat().st_size
        assert hw.load_run(file.with_suffix(".h5")).complete
        rate = 100 * count / seconds
        print(
            f"| {100 * count:,} | {seconds:.1f} | {rate:,.0f} | {size / 1e6:.0f} | {peak_bytes / 1e6:.0f} |"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        names = (Path(directory) / f"run-{number}.h5" for number in itertools.count())
        measure_logging_cost(names)
        print()
        measure_block_rate(names)
        print()
        measure_sweep_throughput(Path(directory), int(sys.argv[1]) if sys.argv[1:] else 10_000)
