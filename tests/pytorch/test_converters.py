"""A converted layer computes what `program_matrix` does, in the fused kernel and in PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn
from torch.nn import functional

import hwnoise as hw
from hwnoise.pytorch import convert_to_analog, get_analog_layers

# float32 runs in the fused kernel, and float64 in the PyTorch operations that a GPU uses.
DTYPES = [torch.float32, torch.float64]
MAPPINGS = [
    {},
    {"mapping": "offset", "off_level": 0.1, "tile_inputs": 16},
    {"weight_slices": 2, "tile_inputs": 16, "tile_outputs": 8},
    {"line_resistance": 20.0, "stuck_on": 0.02, "scaling": "channel"},
]
CONVERTERS = [
    {"dac_bits": 5},
    {"adc_bits": 6, "adc_bound": 3.0},
    {"dac_bits": 7, "adc_bits": 8, "adc_bound": 1.0, "bound_management": False},
    {"dac_bits": 6, "input_slices": 3, "adc_bits": 7, "adc_bound": 4.0},
]


def program_reference(analog, device, **converters):
    (layer,) = get_analog_layers(analog).values()
    weights = layer.layer.layout.to_matrix(layer.parameter.detach()).numpy()
    return layer, hw.program_matrix(device, weights, key=layer.key, **converters)


def convert_like_reference(module, device, **converters):
    analog = convert_to_analog(module, device, **converters).eval()
    layer, matrix = program_reference(analog, device, **converters)
    layer.program_weights(layer.key, matrix.stored)
    return analog, layer, matrix


def assert_equal_up_to_ties(actual, expected):
    """A reading on the boundary between two ADC levels may round either way."""
    errors = np.abs(actual.detach().numpy() - expected)
    assert np.mean(errors > 1e-3 * expected.std()) < 0.01


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("converters", CONVERTERS)
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_linear_layer_equals_program_matrix(mapping, converters, dtype):
    device = hw.open_device("generic", seed=1, d_write_a=1e-3, **mapping)
    analog, layer, matrix = convert_like_reference(
        nn.Linear(43, 21, False, dtype=dtype), device, **converters
    )
    inputs = torch.randn(70, 43, dtype=dtype)
    inputs[3] = 0
    assert_equal_up_to_ties(analog(inputs), matrix.multiply_inputs(inputs.numpy()))
    assert layer.clipped_fraction == pytest.approx(matrix.clipped_fraction, abs=0.01)


@given(st.sampled_from(DTYPES), st.integers(1, 2), st.integers(0, 2), st.sampled_from([5, 16, 37]))
def test_each_window_of_a_convolution_is_one_input_vector(dtype, stride, padding, width):
    module = nn.Conv2d(3, 7, 3, stride, padding, bias=False, dtype=dtype)
    analog, _, matrix = convert_like_reference(module, hw.open_device("pcm", seed=1), dac_bits=4, adc_bits=7)
    inputs = torch.randn(3, 3, 6, width, dtype=dtype)
    windows = functional.unfold(inputs, 3, padding=padding, stride=stride).mT
    assert_equal_up_to_ties(analog(inputs).flatten(2).mT, matrix.multiply_inputs(windows.numpy()))


@pytest.mark.parametrize("dtype", DTYPES)
def test_read_and_output_noise_have_the_variance_of_program_matrix(dtype):
    device = hw.open_device("generic", seed=1, d_read_a=1e-3, d_read_m=1e-2, tile_inputs=16)
    analog, _, matrix = convert_like_reference(nn.Linear(40, 9, False, dtype=dtype), device, output_noise=0.1)
    inputs = torch.randn(40, dtype=dtype).expand(20_000, 40)
    first, second = analog(inputs).detach(), analog(inputs).detach()
    np.testing.assert_allclose(first.var(0), matrix.multiply_inputs(inputs.numpy()).var(0), rtol=0.07)
    assert abs(np.corrcoef(first[:, 0], second[:, 0])[0, 1]) < 0.04


@pytest.mark.parametrize("dtype", DTYPES)
def test_input_that_is_not_finite_reaches_the_outputs(dtype):
    inputs = torch.randn(3, 8, dtype=dtype)
    inputs[1, 2] = torch.nan
    outputs = convert_to_analog(nn.Linear(8, 4, dtype=dtype), hw.open_device("pcm"), dac_bits=8)(inputs)
    assert outputs.isnan().all(1).tolist() == [False, True, False]


def test_calibrated_bound_beats_the_default():
    module, inputs, errors = nn.Linear(16, 30).eval(), torch.randn(200, 16), []
    for bound in (None, "calibrate"):
        analog = convert_to_analog(module, hw.open_device("generic"), adc_bits=4, adc_bound=bound)
        errors.append((analog(inputs) - module(inputs)).std())
    assert 1 < get_analog_layers(analog)["weight"].adc_bound < 6
    assert errors[1] < errors[0] / 2


def test_neuron_noise_follows_the_variance_law():
    module, inputs = nn.Linear(4, 3).eval(), torch.randn(4).expand(20_000, 4)
    analog = convert_to_analog(module, hw.open_device("linear", seed=1, d_a=0.01, d_m=0.2), neuron_scale=2)
    expected = 0.04 + 0.2 * module(inputs[0]) ** 2
    torch.testing.assert_close(analog(inputs).var(0), expected, rtol=0.05, atol=0)
