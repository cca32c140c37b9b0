"""Kills runs at random times, and checks that no finished block is lost.

    python scripts/kill_runs.py [KILLS [EXPERIMENT...]]

After each kill the file must open with h5py, have the status partial, retain every block that the run had
reported, and hold no wrong value. It is then resumed and killed repeatedly, until it equals an uninterrupted
run's. Only kills that leave a partial file count towards KILLS; kills during file creation are additional.
"""

import contextlib
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import h5py
import numpy as np

import hwnoise as hw
from hwnoise.experiments.esn.noise import esn_noise_study
from hwnoise.inference.datasets import black_on_white, bundled_lenet, load_images
from hwnoise.runfile.progress import watch_progress
from hwnoise.runfile.writer import RunFile


def run_esn_noise(out):
    with hw.open_device("tanh", seed=1, d_a=1e-2, d_m=1e-2) as device:
        esn_noise_study(device, neurons=2000, steps=10, repeats=8000, out=out)


def run_weight_sweep(out):
    digits, labels = load_images(None)
    with hw.open_device("pcm", seed=2) as device:
        images = black_on_white(digits[:100])
        hw.weight_sweep(device, bundled_lenet(), images, labels[:100], factors=[1, 4], trials=4, out=out)


def run_sweep(out):
    grid = {"gamma": np.linspace(0, 0.9, 20), "d_a": np.geomspace(1e-4, 1e-2, 20)}
    settings = {"neurons": 8, "steps": 20, "repeats": 8}
    hw.sweep("esn_noise", "tanh", grid, settings=settings, seed=3, out=out, workers=1)


EXPERIMENTS = {"esn_noise": run_esn_noise, "weight_sweep": run_weight_sweep, "sweep": run_sweep}
OPENING_SECONDS = 0.04
# A fork server imports the libraries once, where spawning would do so before every kill.
PROCESSES = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
PROCESSES.set_forkserver_preload(
    ["hwnoise.workflows.sweeps.run", "hwnoise.experiments.weights.sweep", "h5py"]
)


def run_child(experiment, path, connection):
    """Start or resume a run, and send its counts of finished blocks. A first 0 signals the file's opening."""

    def wrap_opener(opener):
        def open_file(*arguments):
            connection.send(0)
            return opener(*arguments)

        return open_file

    RunFile.create, RunFile.reopen = wrap_opener(RunFile.create), wrap_opener(RunFile.reopen)
    with watch_progress(lambda kind, done_count, total_count: connection.send(done_count)):
        hw.resume(path) if path.exists() else experiment(path)


def run_until_killed(experiment, path, block_count, phase):
    """Kill the run `phase` mean report intervals after `block_count` blocks, and return its last report."""
    reader, writer = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=run_child, args=(experiment, path, writer))
    process.start()
    writer.close()
    reported, times = reader.recv(), [time.monotonic()]
    with contextlib.suppress(EOFError, OSError):
        while reported < block_count:
            reported = reader.recv()
            times.append(time.monotonic())
        time.sleep(phase * (np.diff(times).mean() if block_count else OPENING_SECONDS))
        process.kill()
        while True:
            reported = reader.recv()
    process.join()
    assert process.exitcode != 1, "the run failed"
    return reported


def read_state(path):
    with h5py.File(path) as file:
        outputs = {name: item[()] for name, item in file.items() if item.attrs.get("role") == "output"}
        return outputs, file["log/done"][()].astype(bool), file["status"][()]


def check_file(path, reference, reported, done_before):
    outputs, done, status = read_state(path)
    assert status == b"partial" or done.all(), "a partial file has the status complete"
    assert done.sum() >= reported, "a reported block was lost"
    assert done[done_before].all(), "a block from before the resume was lost"
    for name, values in outputs.items():
        unwritten = np.isnan(values) if values.dtype.kind == "f" else values == np.zeros((), values.dtype)
        assert (unwritten | (values == reference[name])).all(), f"{name} holds a wrong value"
        assert not done.all() or values.tobytes() == reference[name].tobytes(), f"{name} differs at the end"
    return done


def kill_repeatedly(experiment, kill_count, path, rng):
    """Return the counts of kills during file creation, of kills while partial, and of completed runs."""
    experiment(path)
    reference, done, _ = read_state(path)
    path.unlink()
    done[:], counts = False, Counter()
    while counts["while partial"] < kill_count:
        if done.all():
            path.unlink()
            done[:] = False
        # Some kills target the few milliseconds in which the file is created or reopened.
        is_early = rng.random() < (0.1 if done.any() else 0.4)
        block_count = 0 if is_early else int(done.sum()) + rng.randint(1, 1 + len(done) // 8)
        reported = run_until_killed(experiment, path, block_count, rng.random())
        if path.exists():
            done = check_file(path, reference, reported, done)
            counts["runs completed" if done.all() else "while partial"] += 1
        else:
            assert reported + done.sum() == 0, "the file is missing"
            counts["during creation"] += 1
    hw.resume(path) if path.exists() else experiment(path)
    assert check_file(path, reference, 0, done).all()
    return counts + Counter({"runs completed": 1})


def main(kill_count, names):
    names, rng = [name for name in EXPERIMENTS if name in names] or list(EXPERIMENTS), random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        for index, name in enumerate(names):
            quota = len(range(index, kill_count, len(names)))
            counts = kill_repeatedly(EXPERIMENTS[name], quota, Path(directory, f"{name}.h5"), rng)
            print(name, dict(counts), flush=True)
    print(f"{kill_count} kills: no finished block was lost, and every run matched an uninterrupted one.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200, sys.argv[2:])
