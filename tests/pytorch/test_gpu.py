"""Modules on a GPU give what they give on the CPU. These tests are skipped without a GPU."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import hwnoise as hw
from hwnoise.pytorch import convert_to_analog

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
CONVERTERS = {"dac_bits": 10, "adc_bits": 12, "adc_bound": 12.0}


class SequenceModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(4, 8, 3, groups=2), nn.BatchNorm1d(8), nn.ReLU())
        self.lstm, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, signal):
        return self.head(self.lstm(self.features(signal).mT)[0][:, -1])


@pytest.fixture
def modules():
    """One module on the CPU and on the GPU, without TF32."""
    module = SequenceModel().eval()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield module, copy.deepcopy(module).cuda()


def test_a_weight_sweep_agrees(modules):
    inputs, targets = torch.randn(50, 4, 9), torch.randn(50, 3)
    expected, actual = (
        hw.weight_sweep(hw.open_device("pcm", seed=1), module, *data, metric="mse", trials=1).scores
        for module, data in zip(modules, ((inputs, targets), (inputs.cuda(), targets.cuda())), strict=True)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("converters", [{}, CONVERTERS, CONVERTERS | {"adc_bound": "calibrate"}])
def test_analog_inference_agrees(modules, converters):
    inputs = torch.randn(200, 4, 9)
    targets = modules[0](inputs).detach()
    expected, actual = (
        hw.analog_inference(
            hw.open_device("generic", seed=1, d_write_a=1e-2),
            module,
            inputs,
            targets,
            metric="mse",
            **converters,
        ).scores
        for module in modules
    )
    assert expected.min() > 1e-6
    np.testing.assert_allclose(actual, expected, rtol=0.02)


def test_read_noise_has_the_variance_that_it_has_on_the_cpu():
    module, inputs, options = (
        nn.Linear(64, 32),
        torch.randn(1, 64).expand(4000, -1),
        {"time": 100, "output_noise": 0.05},
    )
    expected, actual = (
        convert_to_analog(module.to(name), hw.open_device("pcm", seed=1), **options)
        .eval()(inputs.to(name))
        .var(0)
        .mean()
        .item()
        for name in ("cpu", "cuda")
    )
    assert actual == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("converters", [{}, CONVERTERS])
def test_a_converted_module_has_the_same_outputs_and_gradients(modules, converters):
    inputs, results = torch.randn(30, 4, 9), []
    for module in modules:
        analog = convert_to_analog(
            module, hw.open_device("generic", seed=1, d_write_a=1e-3), **converters
        ).train()
        outputs = analog(inputs.to(module.head.weight.device))
        outputs.square().sum().backward()
        results.append(
            torch.cat([outputs.ravel(), *(item.grad.ravel() for item in analog.parameters())]).cpu()
        )
    assert (results[1] - results[0]).norm() < 0.01 * results[0].norm()
