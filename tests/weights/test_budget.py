"""The noise budget of analog inference."""

import contextlib
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.core.settings import Settings
from hwnoise.device.crossbar import Crossbar, ProductReadings, ProgrammedTile
from hwnoise.device.device import Device
from hwnoise.device.effects import Effect, collect_active_effects, disable_effects
from hwnoise.device.keys import KeySource, generator
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.emulator.synapses.build import build_synapses

MILD_DEVICE, MILD_OPTIONS = {"line_resistance": 0.1, "d_write_a": 1e-5}, {"adc_bits": 10}


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({"line_resistance": 3000}, {}, "line_resistance"),
        ({"d_write_a": 0.5}, {}, "d_write_a"),
        ({}, {"adc_bits": 2}, "adc"),
    ],
)
def test_the_dominant_effect_is_the_costliest(settings, options, expected, lenet):
    device = hw.open_device("generic", seed=1, **MILD_DEVICE | settings)
    budget = hw.inference_budget(device, *lenet, layers=0, trials=2, **MILD_OPTIONS | options)
    assert budget.effects == ["d_write_a", "line_resistance", "adc"]
    assert budget.costliest == expected
    assert budget.gains[expected].value > 0.1
    assert all(abs(budget.losses[name].value) < 0.02 for name in budget.ranking[1:])
    assert (budget.accuracy[-1] == budget.clean_accuracy).all()


def test_the_first_variant_is_analog_inference(lenet):
    options = {"layers": [0, 3], "trials": 2, "output_noise": 0.5, "adc_bits": 4, "adc_bound": "calibrate"}
    neurons = hw.open_device("linear", d_a=0.01)
    budget = hw.inference_budget(hw.open_device("pcm", seed=1), *lenet, time=1e6, neurons=neurons, **options)
    run = hw.analog_inference(hw.open_device("pcm", seed=1), *lenet, times=1e6, neurons=neurons, **options)
    assert budget.accuracy[0].tolist() == run.accuracy[0].tolist()
    assert budget.effects == ["write_noise", "drift", "read_noise", "adc", "output_noise", "neuron_d_a"]
    assert min(budget.score_errors.values()) > 1e-4 > budget.record.arrays["score_error"][-1].max()


class DetectorModel(Settings):
    detector_sigma: Annotated[float, Effect("detector")] = 0.0


class DetectorCrossbar(Crossbar):
    max_shape, repeatable = (64, 64), True

    def __init__(self, model):
        self.model = model

    def replace_model(self, model):
        return DetectorCrossbar(model)

    def program_tile(self, levels, key):
        return DetectorTile(levels, self.model.detector_sigma)


class DetectorTile(ProgrammedTile):
    def __init__(self, levels, sigma):
        self.levels, self.sigma = levels, sigma

    def multiply_inputs(self, inputs, key, time=0.0):
        return ProductReadings(generator(key).normal(inputs @ self.levels.T, self.sigma))


def test_a_crossbar_declares_its_own_effects(lenet):
    crossbar, mapping = DetectorCrossbar(DetectorModel(detector_sigma=5)), MappingSettings(weight_bits=8)
    device = Device("detector", "emulator", KeySource(1), crossbar=crossbar, mapping=mapping)
    assert hw.inference_budget(device, *lenet, layers=3, trials=1).ranking == ["detector", "weight_bits"]


@pytest.mark.parametrize("cell", ["generic", "transmission", "pcm", "rram"])
def test_every_source_of_error_is_declared(cell):
    candidates = {
        "clip_sigma": 1,
        "weight_bits": 4,
        "weight_slices": 2,
        "cell_levels": 3,
        "line_resistance": 9,
    }
    candidates |= dict.fromkeys(["stuck_on", "stuck_off", "off_level"], 0.1)
    candidates |= {name: 0.1 for name in SynapseModel.model_fields if name.startswith("d_")}
    model = SynapseModel(cell=cell)
    for name, value in candidates.items():
        with contextlib.suppress(hw.InputError):
            model = model.replace(**{name: value})
    weights = np.random.default_rng(0).normal(size=(6, 9))
    stored = build_synapses(disable_effects(model, collect_active_effects(model))).program(weights, 1)
    np.testing.assert_allclose(stored.values(1e4), weights, atol=1e-5)
    assert stored.read_variance(1e4) is None


def test_a_bench_and_a_device_without_effects_are_rejected(lenet, interruptible_device):
    with pytest.raises(hw.InputError, match="calibrate fragile and use its twin"):
        hw.inference_budget(interruptible_device, *lenet)
    with pytest.raises(hw.InputError, match="generic has no effect to budget"):
        hw.inference_budget(hw.open_device("generic"), *lenet)


def test_a_stored_budget_loads():
    budget = hw.load_run(Path(__file__).parent / "stored" / "inference_budget.h5")
    assert budget.ranking == ["d_write_a", "line_resistance"]
    assert budget.accuracy.shape == (6, 2)
