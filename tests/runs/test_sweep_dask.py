"""A real scheduler and two workers. Every address is explicit, so that only loopback is used."""

import contextlib
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.runfile.progress import watch_progress
from hwnoise.workflows.sweeps.points import Job

distributed = pytest.importorskip("distributed")

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
GRID = {"gamma": np.linspace(0, 0.9, 20), "d_a": np.geomspace(1e-4, 1e-1, 8)}
SETTINGS = {"neurons": 6, "steps": 10, "repeats": 8}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A client of the scheduler, and the processes of its workers."""
    directory = tmp_path_factory.mktemp("dask")
    with contextlib.ExitStack() as stack:

        def start_process(*arguments):
            environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(directory)}
            process = stack.enter_context(subprocess.Popen([*DASK, *arguments, *LOOPBACK], env=environment))
            stack.callback(process.kill)
            return process

        scheduler = start_process(
            "scheduler", "--port", "0", "--scheduler-file", directory / "scheduler.json"
        )
        address = None
        while address is None:
            assert scheduler.poll() is None
            time.sleep(0.1)
            with contextlib.suppress(OSError, ValueError):
                address = json.loads((directory / "scheduler.json").read_text())["address"]
        assert address.startswith("tcp://127.0.0.1:")
        workers = [start_process("worker", address, "--no-nanny", "--nthreads", "1") for _ in range(2)]
        client = stack.enter_context(distributed.Client(address, set_as_default=False))
        client.wait_for_workers(2, timeout=120)
        yield client, workers


def test_the_model_and_the_data_are_serialised_once(cluster, assert_same_bits, monkeypatch):
    client, _ = cluster
    pickled_jobs = []
    monkeypatch.setattr(Job, "__getstate__", lambda job: pickled_jobs.append(job) or vars(job), raising=False)
    request = {
        "grid": {"time": [0, 10, 1e3, 1e5]},
        "settings": {"limit": 20, "trials": 1, "factors": [1]},
        "seed": 1,
    }
    remote = hw.sweep("weight_sweep", "pcm", **request, scheduler=client)
    assert len(pickled_jobs) == 1
    assert_same_bits(remote, hw.sweep("weight_sweep", "pcm", **request, workers=1))
    remaining_plugins = client.run(
        lambda dask_worker: [name for name in dask_worker.plugins if "hwnoise" in name]
    )
    assert list(remaining_plugins.values()) == [[], []]


def test_an_interrupted_local_sweep_resumes_on_the_cluster(
    cluster, cli, interrupt_after, assert_same_bits, tmp_path
):
    client, _ = cluster
    with interrupt_after(5):
        hw.sweep("esn_noise", "tanh", GRID, settings=SETTINGS, seed=2, out=tmp_path / "run.h5", workers=1)
    process = cli("resume", tmp_path / "run.h5", "--scheduler", client.scheduler.address)
    assert process.returncode == 0, process.stderr
    local = hw.sweep("esn_noise", "tanh", GRID, settings=SETTINGS, seed=2, workers=1)
    assert_same_bits(hw.load_run(tmp_path / "run.h5"), local)


def test_a_worker_killed_midway_changes_no_bit(cluster, assert_same_bits, tmp_path):
    client, workers = cluster
    done_counts_at_kill = []

    def kill_first_worker(kind, done_count, total_count):
        if done_count >= 10 and not done_counts_at_kill:
            workers[0].kill()
            done_counts_at_kill.append(done_count)

    with watch_progress(kill_first_worker):
        address = client.scheduler.address
        hw.sweep(
            "esn_noise", "tanh", GRID, settings=SETTINGS, seed=3, out=tmp_path / "run.h5", scheduler=address
        )
    assert done_counts_at_kill[0] < 80
    assert len(client.nthreads()) == 1
    local = hw.sweep("esn_noise", "tanh", GRID, settings=SETTINGS, seed=3, workers=1)
    assert_same_bits(hw.load_run(tmp_path / "run.h5"), local)
