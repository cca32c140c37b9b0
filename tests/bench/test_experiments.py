"""Both experiments run unchanged on every virtual bench."""

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.inference import datasets as data

BENCHES = ["sim:optical", "sim:memristor", "sim:serial"]
EMULATED = {
    "sim:optical": {"transfer": "mach_zehnder", "bias": 1.0, "dark": 0.02},
    "sim:memristor": {"transfer": "sinh", "gain": 1 / np.sinh(1), "dark": 0.002},
    "sim:serial": {"transfer": "tanh", "alpha": 1.2, "dark": 0.005},
}


@pytest.mark.parametrize("name", BENCHES)
def test_esn_noise_matches_the_emulator_and_logs_the_instruments(name, tmp_path):
    random = np.random.default_rng(0)
    reservoir = hw.Reservoir(w_in=random.uniform(-1, 1, 10), w_res=random.normal(0, 0.3, (10, 10)))
    inputs = np.sin(np.arange(40) / 3)
    with hw.open_device(name, seed=1) as device:
        run = hw.esn_noise(device, reservoir, inputs, repeats=100, out=tmp_path / "run.h5")
    with hw.open_device(
        "linear", seed=1, d_a=1e-4, d_m=1e-3, drive_range=(-1, 1), **EMULATED[name]
    ) as emulator:
        expected = hw.esn_noise(emulator, reservoir, inputs, repeats=4000)
    np.testing.assert_allclose(run.mean, expected.mean, atol=0.01)
    assert run.variance.mean() == pytest.approx(expected.variance.mean(), rel=0.1)
    logged = hw.load_run(tmp_path / "run.h5")
    assert logged.origin == "virtual bench"
    assert "HWNOISE-VIRTUAL" in logged.record.device["instruments"]["meter"]
    assert logged.record.device["read_back"]["source"]


@pytest.mark.parametrize("name", BENCHES)
def test_weight_sweep_preserves_lenet_accuracy(name):
    digits, labels = data.load_images(None)
    images = data.black_on_white(digits)
    with hw.open_device(name, seed=1, capacity=128) as device:
        sweep = hw.weight_sweep(
            device, data.bundled_lenet(), images[::10], labels[::10], factors=[1, 100], trials=1, layers=0
        )
    assert sweep.accuracy[0, 0, 0] > sweep.clean_accuracy - 0.03
    assert sweep.accuracy[0, 1, 0] < sweep.clean_accuracy - 0.03
