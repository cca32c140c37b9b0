import numpy as np
import pytest
from scipy.ndimage import convolve

import hwnoise as hw


class Camera:
    """An SLM and a camera in plain NumPy, which shares no code with the emulator."""

    def __init__(self, side=8, *, seed=0, crosstalk=0.02, laser_noise=0.005, read_noise=0.003, photons=5000):
        self.rng, self.shape = np.random.default_rng(seed), (side, side)
        self.phases = 0.25 * self.rng.standard_normal(side**2)
        self.gains = 1 + 0.1 * self.rng.standard_normal(side**2)
        self.kernel = np.array(
            [[0, crosstalk, 0], [crosstalk, 1 - 4 * crosstalk, crosstalk], [0, crosstalk, 0]]
        )
        self.laser_noise, self.read_noise, self.photons = laser_noise, read_noise, photons
        self.levels, self.frame_count, self.is_lit = np.zeros(side**2), 0, False

    def write_frame(self, levels):
        self.levels = levels

    def compute_light(self, levels):
        light = self.gains * np.sin(np.pi / 4 * (levels + 1) + self.phases) ** 2
        return convolve(light.reshape(self.shape), self.kernel, mode="constant").ravel()

    def compute_variance(self, levels):
        light = self.compute_light(levels)
        return self.read_noise**2 + light / self.photons + (self.laser_noise * light) ** 2

    def detect_light(self, light):
        self.frame_count += 1
        counts = self.rng.poisson(self.photons * light * (1 + self.laser_noise * self.rng.standard_normal()))
        return counts / self.photons + self.read_noise * self.rng.standard_normal(len(light))

    def read_frame(self):
        return self.detect_light(self.compute_light(self.levels))

    def switch_light(self, on):
        self.is_lit = on

    def open_bench(self, read_frame=None, **settings):
        defaults = {"limits": (-1, 1), "drive": (-1, 1), "slot_time": 1e-9, "ramp_wait": 0, "seed": 1}
        defaults |= {"channel_count": len(self.gains), "switch": self.switch_light, "origin": "virtual bench"}
        return hw.bench_from_arrays(self.write_frame, read_frame or self.read_frame, **defaults | settings)


@pytest.fixture(scope="session")
def create_camera():
    return Camera
