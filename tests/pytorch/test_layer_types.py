"""Every supported layer equals PyTorch's on an error-free device, and gets the errors of any other."""

import logging

import pytest
import torch
from hypothesis import assume, given, strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_leaves

import hwnoise as hw
from hwnoise.pytorch import convert_to_analog, get_analog_layers, get_weight_coverage, list_module_layers


class DirectReader(nn.Module):
    """Reads the weights of a child that it never calls."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(6, 8)

    def forward(self, inputs):
        weight = self.dense.weight
        first, second = weight.to(inputs.dtype).chunk(2)
        transposed = (weight @ inputs.T).T
        return inputs @ weight.T, functional.linear(inputs, second), inputs @ first.t(), transposed


def draw(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


CASES = {
    "linear": (lambda: nn.Linear(50, 7), [draw(3, 4, 50)]),
    "unbatched linear": (lambda: nn.Linear(50, 7, bias=False), [draw(50)]),
    "conv1d": (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=3), [draw(2, 4, 19)]),
    "conv2d": (lambda: nn.Conv2d(4, 6, 3, 2, 1), [draw(33, 4, 9, 8)]),
    "reflected conv2d": (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), [draw(4, 9, 8)]),
    "depthwise": (lambda: nn.Conv2d(4, 8, 3, groups=4), [draw(2, 4, 9, 8)]),
    "conv3d": (lambda: nn.Conv3d(2, 3, (1, 2, 3), (1, 2, 1)), [draw(2, 2, 3, 5, 4)]),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 3, 1, groups=2, dilation=2), [draw(2, 4, 5, 6)]),
    "lstm": (lambda: nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True, proj_size=3), [draw(2, 7, 5)]),
    "packed lstm": (
        lambda: nn.LSTM(5, 6, bidirectional=True),
        [pack_sequence([draw(2, 5), draw(6, 5), draw(4, 5)], enforce_sorted=False)],
    ),
    "gru": (lambda: nn.GRU(5, 6, 2), [draw(7, 2, 5), draw(2, 2, 6)]),
    "rnn": (lambda: nn.RNN(5, 6, nonlinearity="relu", bias=False), [draw(7, 5)]),
    "lstm cell": (lambda: nn.LSTMCell(5, 6), [draw(2, 5), (draw(2, 6), draw(2, 6))]),
    "gru cell": (lambda: nn.GRUCell(5, 6, bias=False), [draw(2, 5), draw(2, 6)]),
    "rnn cell": (lambda: nn.RNNCell(5, 6), [draw(5), draw(6)]),
    "self-attention": (lambda: nn.MultiheadAttention(8, 2, batch_first=True), [draw(2, 5, 8)] * 3),
    "cross-attention": (lambda: nn.MultiheadAttention(8, 2), [draw(5, 2, 8), *[draw(4, 2, 8)] * 2]),
    "separate projections": (
        lambda: nn.MultiheadAttention(8, 2, kdim=3, vdim=4),
        [draw(5, 2, 8), draw(4, 2, 3), draw(4, 2, 4)],
    ),
    "encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2),
        [draw(2, 5, 8)],
    ),
    "direct reader": (DirectReader, [draw(3, 6)]),
}


def flatten_outputs(outputs):
    tensors = [leaf for leaf in tree_leaves(outputs) if leaf is not None and leaf.is_floating_point()]
    return torch.cat([tensor.flatten() for tensor in tensors])


def assert_same_outputs_and_gradients(module, analog, arguments):
    expected, actual = (flatten_outputs(model(*arguments)) for model in (module, analog))
    torch.testing.assert_close(actual, expected)
    for outputs in (expected, actual):
        (outputs * draw(len(outputs))).sum().backward()
    for original, converted in zip(module.parameters(), analog.parameters(), strict=True):
        torch.testing.assert_close(converted.grad, original.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_error_free_layer_has_the_original_outputs_and_gradients(case, convert_without_errors, caplog):
    build_module, arguments = CASES[case]
    module = build_module()
    analog = convert_without_errors(module)
    assert_same_outputs_and_gradients(module, analog, arguments)
    assert get_weight_coverage(analog).fraction == 1
    assert not caplog.records


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("settings", "converters"), [({"d_write_a": 0.01}, {}), ({}, {"output_noise": 0.1})])
def test_no_layer_bypasses_its_errors_in_inference(case, settings, converters):
    build_module, arguments = CASES[case]
    module = build_module().eval()
    with torch.no_grad():
        expected = flatten_outputs(module(*arguments))
        for layer in list_module_layers(module):
            device = hw.open_device("generic", seed=1, **settings)
            analog = convert_to_analog(module, device, layers=layer, **converters)
            assert (flatten_outputs(analog(*arguments)) - expected).abs().max() > 1e-3, layer


@given(st.booleans(), *[st.integers(1, 3)] * 5, st.integers(0, 3), st.sampled_from([1, 40]))
def test_any_convolution_geometry_equals_pytorch(
    is_transposed, rank, taps, stride, dilation, groups, padding, batch_size
):
    assume(rank < 3 or batch_size == 1)
    layer_type = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    module = layer_type(2 * groups, 3 * groups, taps, stride, padding, groups=groups, dilation=dilation)
    analog = convert_to_analog(module, hw.open_device("generic", tile_inputs=5), adc_bound=1e9)
    inputs = draw(batch_size, 2 * groups, *[9, 7, 8][:rank])
    torch.testing.assert_close(analog(inputs), module(inputs))


def test_tied_weights_are_programmed_once():
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    module[1].weight = module[0].weight
    analog = convert_to_analog(module, hw.open_device("pcm", seed=1))
    assert list(get_analog_layers(analog)) == ["0.weight"]
    assert get_weight_coverage(analog).perturbed_count == 16
    identity = torch.eye(4)
    stored = analog.eval()[0](identity)
    assert not torch.allclose(stored, module[0](identity))
    torch.testing.assert_close(analog[1](identity), stored)
    torch.testing.assert_close(analog(identity), stored @ stored)


def test_exact_matrices_are_named_with_a_reason():
    module = nn.ModuleDict(
        {
            "table": nn.Embedding(5, 4),
            "pair": nn.Bilinear(2, 3, 4),
            "a": nn.Linear(4, 4),
            "b": nn.Linear(4, 2),
        }
    )
    coverage = get_weight_coverage(convert_to_analog(module, hw.open_device("pcm"), digital_layers="b"))
    assert coverage.perturbed_count == 16
    assert coverage.exact == (
        ("table.weight", 20, "embedding"),
        ("pair.weight", 24, "not the weight of a supported layer"),
        ("b.weight", 8, "not in layers"),
    )


def test_other_operation_gets_the_stored_weights_and_a_warning(caplog):
    class Einsum(nn.Linear):
        def forward(self, inputs):
            return torch.einsum("bi,oi->bo", inputs, self.weight)

    analog = convert_to_analog(Einsum(4, 3), hw.open_device("pcm", seed=1), adc_bits=4).eval()
    with caplog.at_level(logging.WARNING):
        outputs = analog(torch.eye(4))
    torch.testing.assert_close(outputs.T, get_analog_layers(analog)["weight"].read_weights())
    assert "weight is read by einsum" in caplog.text


def test_constraint_in_forward_changes_the_parameter():
    class MaxNorm(nn.Linear):
        def forward(self, inputs):
            self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.1)
            return super().forward(inputs)

    analog = convert_to_analog(MaxNorm(4, 3), hw.open_device("pcm"), adc_bits=8)
    analog(torch.eye(4))
    assert analog.weight.norm(dim=1).max() <= 0.1001
