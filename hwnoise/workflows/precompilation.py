"""Compilation of the layer and loop kernels in a second process, which shares Numba's disk cache."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hwnoise.experiments.esn.tasks.task import esn_task
from hwnoise.experiments.weights.sweep import weight_sweep
from hwnoise.inference.datasets import black_on_white, bundled_lenet, load_images
from hwnoise.workflows.devices import open_device


@contextlib.contextmanager
def precompile_kernels() -> Iterator[subprocess.Popen[bytes]]:
    """Compile during the block, and wait at its end. A kernel that fails to compile fails again on use."""
    # In this directory, `-m` imports this copy of the package, and none of the user's modules.
    command, directory = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        except BaseException:
            process.kill()
            raise


def _run_small_jobs() -> None:
    digits, labels = load_images(None)
    images, factors = black_on_white(digits[:64]), np.linspace(0, 1, 50)
    weight_sweep(open_device("gaussian"), bundled_lenet(), images, labels[:64], factors=factors, trials=1)
    esn_task(open_device("delay_loop", node_count=5), "narma10", seeds=1, train=200)


if __name__ == "__main__":
    _run_small_jobs()
