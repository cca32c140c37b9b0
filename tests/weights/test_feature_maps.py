"""The feature map kernels, compared with ONNX Runtime on the unmodified model."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from hwnoise.inference.engines import map_kernels
from hwnoise.inference.engines.base import Perturbation
from hwnoise.inference.engines.map_convolutions import DirectConvolution, WinogradConvolution
from hwnoise.inference.engines.products import Scratch
from hwnoise.inference.engines.windows import Windows
from hwnoise.inference.graph import get_attributes
from hwnoise.inference.layers import replace_matrix
from hwnoise.inference.network import Network
from hwnoise.kernels.feature_maps.product import BLOCK_WIDTH as WIDTH

PADS = [1] * 4


class OutputRecorder:
    def measure_batch(self, scores, targets):
        return scores.copy()


@pytest.fixture
def always_use_kernels(monkeypatch):
    monkeypatch.setattr(map_kernels, "_MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(map_kernels, "_MAX_COST_RATIO", np.inf)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-5 * np.abs(expected).max())


def check_convolution(algorithm, net, image_count, run_onnx_runtime):
    model, images = net.build_model(), net.draw_images(image_count)
    network = Network(model, images, is_classifier=False)
    (layer,), counts = network.layers, network.first_scores.shape[2:]
    windows = Windows.from_node(get_attributes(layer.node), images.shape[2:], layer.weights.shape[2:], counts)
    convolution = algorithm(windows, layer.weights.shape, image_count)
    maps, weights = images.transpose(0, 2, 3, 1).copy(), convolution.pack_filters(layer.weights)
    actual = convolution.convolve_maps(maps, weights, Scratch()) + layer.bias
    assert_close(actual.transpose(0, 3, 1, 2).reshape(image_count, -1), run_onnx_runtime(model, images))


def draw_integers(low, high, count=2):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


@given(
    draw_integers(7, 15),
    draw_integers(1, 4),
    draw_integers(1, 3),
    draw_integers(1, 2),
    draw_integers(0, 3, 4),
    draw_integers(1, 3, 3),
)
def test_direct_convolution_matches_onnx_runtime(
    model_builder, run_onnx_runtime, size, taps, strides, dilations, pads, counts
):
    image_count, channel_count, block_count = counts
    net = model_builder((channel_count, *size))
    net.append_conv(
        block_count * WIDTH, channel_count, *taps, strides=strides, dilations=dilations, pads=pads
    )
    check_convolution(DirectConvolution, net, image_count, run_onnx_runtime)


@given(draw_integers(3, 21), draw_integers(0, 2, 4), draw_integers(1, 3, 3))
def test_winograd_convolution_matches_onnx_runtime(model_builder, run_onnx_runtime, size, pads, counts):
    image_count, channel_count, block_count = counts[0], 16 * counts[1], counts[2]
    net = model_builder((channel_count, *size)).append_conv(
        block_count * WIDTH, channel_count, 3, 3, pads=pads
    )
    check_convolution(WinogradConvolution, net, image_count, run_onnx_runtime)


def build_residual_network(model_builder, batch="n"):
    net = model_builder((3, 23, 26), batch=batch).append_conv(WIDTH, 3, 5, 5, auto_pad="SAME_LOWER")
    net.append_batch_norm(WIDTH).append_node("Relu")
    trunk = net.append_node(
        "MaxPool", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=0
    ).last
    net.append_conv(WIDTH, WIDTH, 3, 3, pads=PADS).append_node("LeakyRelu", alpha=0.2)
    net.append_conv(WIDTH, WIDTH, 3, 3, pads=PADS).append_batch_norm(WIDTH).append_node("Add", trunk)
    trunk = net.append_node("Relu").last
    branch = (
        net.append_conv(2 * WIDTH, WIDTH, 3, 3, pads=PADS, strides=[2, 2]).append_batch_norm(2 * WIDTH).last
    )
    net.append_conv(2 * WIDTH, WIDTH, 1, 1, strides=[2, 2], source=trunk).append_node("Add", branch)
    net.append_node("Relu").append_node("GlobalAveragePool")
    net.append_node("Reshape", net.add_constant([-1 if batch == "n" else batch, 2 * WIDTH]))
    return net.append_dense(7, 2 * WIDTH)


def build_fixed_batch_network(model_builder):
    return build_residual_network(model_builder, batch=1)


def build_mixed_network(model_builder):
    """Alternate between supported and unsupported nodes, and between orders that can and cannot be fused."""
    net = model_builder((5, 12, 11))
    net.append_node("Conv", net.add_weights(WIDTH, 5, 3, 3), pads=PADS)
    first = net.append_node("Add", net.add_weights(WIDTH, 1, 1)).last
    net.append_node("Add", first).append_batch_norm(WIDTH).append_node("Add", first).append_node("Add", first)
    net.append_node("Clip", "", net.add_constant(np.float32(3))).append_batch_norm(WIDTH)
    net.append_node("Mul", net.add_weights(WIDTH, 12, 11, scale=1)).append_node("Tanh")
    net.append_conv(WIDTH, 1, 3, 3, pads=PADS, group=WIDTH)
    tied = net.add_weights(WIDTH, WIDTH, 1, 1)
    net.append_node("Conv", tied).append_node("Relu").append_node("Conv", tied)
    second = (
        net.append_conv(WIDTH, WIDTH, 3, 3, pads=PADS)
        .append_node("Div", net.add_constant(np.float32(2)))
        .last
    )
    net.append_node("GlobalMaxPool").append_conv(WIDTH, WIDTH, 1, 1).append_node("Add", second)
    net.append_node("Concat", first, axis=1).append_conv(7, 2 * WIDTH, 3, 3)
    return net.append_node("GlobalAveragePool").append_node("Flatten")


@pytest.mark.parametrize(
    "build_net", [build_residual_network, build_fixed_batch_network, build_mixed_network]
)
def test_sweep_outputs_match_onnx_runtime_on_modified_models(
    build_net, model_builder, run_onnx_runtime, always_use_kernels, monkeypatch
):
    monkeypatch.setattr(map_kernels, "_MAX_BATCH_SIZE", 4)
    net = build_net(model_builder)
    model, images, factors = net.build_model(), net.draw_images(11), np.array([0.5, 2.0])
    network = Network(model, images)
    engine = network.build_engine(range(len(network.layers)))
    assert WinogradConvolution in set(map(type, engine._kernels.convolutions.values()))
    perturbations = [
        Perturbation(index, net.random.normal(0, 0.05, layer.shape).astype(np.float32), factors)
        for index, layer in enumerate(network.layers)
    ]
    results = []
    for thread_count in ("1", "2"):
        monkeypatch.setenv("HWNOISE_THREADS", thread_count)
        blocks = engine.measure_perturbations(images, None, perturbations, OutputRecorder())
        results.append(np.concatenate(blocks, axis=1))
    np.testing.assert_array_equal(*results)
    variants = [
        replace_matrix(model, layer, layer.matrix + factor * item.error)
        for layer, item in zip(network.layers, perturbations, strict=True)
        for factor in factors
    ]
    for actual, variant in zip(results[0], [model, *variants], strict=True):
        assert_close(actual, run_onnx_runtime(variant, images))


def test_read_noise_does_not_depend_on_the_kernels(model_builder, build_analog_layer, request):
    net = build_residual_network(model_builder)
    network = Network(net.build_model(), images := net.draw_images(9))
    layers = {1: build_analog_layer(network.layers[1].matrix, output_variance=0.01)}
    expected, _ = network.build_engine([1]).compute_analog_scores(images, layers)
    request.getfixturevalue("always_use_kernels")
    np.testing.assert_array_equal(
        network.build_engine([1]).compute_analog_scores(images, layers)[0], expected
    )


@pytest.mark.parametrize(("taps", "is_selected"), [(3, True), (1, False)])
def test_kernels_are_selected_only_if_they_save_work(model_builder, taps, is_selected):
    net = model_builder((64, 16, 16))
    net.append_conv(64, 64, taps, taps, auto_pad="SAME_UPPER").append_node("Relu").append_node(
        "Add", "images"
    )
    net.append_node("GlobalAveragePool").append_node("Flatten")
    images = np.broadcast_to(net.draw_images(1), (2000, 64, 16, 16))
    assert (Network(net.build_model(), images).build_engine()._kernels is not None) == is_selected
