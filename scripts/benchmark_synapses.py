"""Times programming a layer and reading it a day later, against aihwkit's noise models and NumPy.

    python scripts/benchmark_synapses.py

Needs torch and aihwkit.
"""

import numpy as np
import torch
from aihwkit.inference import PCMLikeNoiseModel, ReRamWan2022NoiseModel
from timing import compare_timings, print_header

import hwnoise as hw

DAY = 86_400.0


def benchmark_layer(weights: np.ndarray) -> None:
    size, tensor = " by ".join(f"{side:,}" for side in weights.shape), torch.from_numpy(weights)
    random = np.random.default_rng(0)

    def make_job(name: str, **settings: object):
        synapses = hw.open_device(name, **settings).synapses
        return lambda: synapses.program(weights, 1).values(DAY)

    def add_gaussian_noise() -> np.ndarray:
        return weights + (weights.mean() + weights.std() * random.standard_normal(weights.shape, np.float32))

    def add_uniform_noise() -> np.ndarray:
        first, third = np.quantile(weights, (0.25, 0.75)).astype(np.float32)
        return weights + (first + (third - first) * random.random(weights.shape, np.float32))

    pcm, rram = PCMLikeNoiseModel(), ReRamWan2022NoiseModel(g_max=40.0)
    compare_timings(
        f"pcm, {size}",
        make_job("pcm", drift_compensation=False),
        {"aihwkit": lambda: pcm.apply_noise(tensor, DAY)},
    )
    compare_timings(f"rram, {size}", make_job("rram"), {"aihwkit": lambda: rram.apply_noise(tensor, DAY)})
    compare_timings(f"gaussian, {size}", make_job("gaussian"), {"NumPy": add_gaussian_noise})
    compare_timings(f"uniform, {size}", make_job("uniform"), {"NumPy": add_uniform_noise})


if __name__ == "__main__":
    print_header()
    for shape in ((20, 25), (500, 800), (512, 4608)):
        benchmark_layer(np.random.default_rng(1).standard_normal(shape, np.float32))
