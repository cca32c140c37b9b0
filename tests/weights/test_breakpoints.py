"""Sweeps through the breakpoints of a layer's inputs, compared with ONNX Runtime at every factor."""

import numpy as np
import pytest
from hypothesis import assume, given, strategies as st

import hwnoise as hw
from hwnoise.inference.engines import chain, chain_breakpoints
from hwnoise.inference.engines.base import Perturbation
from hwnoise.inference.layers import replace_matrix
from hwnoise.inference.metrics import Accuracy
from hwnoise.inference.network import Network

ACTIVATIONS = {
    "none": lambda net: net,
    "relu": lambda net: net.append_node("Relu"),
    "leaky": lambda net: net.append_node("LeakyRelu", alpha=0.2),
    "lower limit": lambda net: net.append_node("Clip", net.add_constant(np.float32(-0.4))),
}
POOLS = {
    "none": lambda net: net,
    "halving": lambda net: net.append_node("MaxPool", kernel_shape=[2, 2], strides=[2, 2]),
    "overlapping": lambda net: net.append_node("MaxPool", kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
}
CONVOLUTIONS = [
    ((3, 3), {"pads": [1] * 4}),
    ((1, 1), {}),
    ((2, 3), {"strides": [2, 2]}),
    ((2, 2), {"dilations": [1, 2], "pads": [0, 1, 2, 0]}),
]


def force_breakpoints(patch):
    """Remove only the cost model's objections."""
    patch.setattr(chain_breakpoints, "_BREAKPOINT_COST", -1e9)


@given(
    st.lists(st.sampled_from(list(ACTIVATIONS)), min_size=2, max_size=2),
    st.lists(st.sampled_from(list(POOLS)), min_size=2, max_size=2),
    st.sampled_from(CONVOLUTIONS),
    st.integers(1, 19),
    st.lists(st.sampled_from([0, 1e-3, 0.3, 0.31, 1, 2.5, 7, 40]), min_size=1, max_size=7),
)
def test_features_match_onnx_runtime(
    model_builder, run_onnx_runtime, activations, pools, convolution, output_count, factors
):
    net = model_builder((2, 11, 12)).append_conv(7, 2, 3, 3)
    POOLS[pools[0]](ACTIVATIONS[activations[0]](net))
    net.append_conv(output_count, 7, *convolution[0], **convolution[1]).append_batch_norm(output_count)
    POOLS[pools[1]](ACTIVATIONS[activations[1]](net)).append_node("Flatten")
    model, images = net.build_model(), net.draw_images(5)
    images[0] = 1  # all taps of a pool have the same line
    network = Network(model, images)
    layer, engine = network.layers[0], network.build_engine()
    error = net.random.normal(0, 0.3, layer.shape).astype(np.float32)
    assume(network.first_scores.shape[1] > 2)  # a single score is not a chain
    first, second = engine._stages
    source, factors = engine._load_panels(images), np.sort(np.float32(factors))[::-1].copy()
    clean = first.multiply_panels(source, "clean")
    delta = first.multiply_panels(source, "delta", first.pack_weights(error))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chain_breakpoints, "_MAX_BREAKPOINTS_PER_FEATURE", 13)
        patch.setattr(chain_breakpoints, "_MAX_OUTPUT_ELEMENTS", 3 * len(factors) * second.row_count)
        stage = chain_breakpoints.BreakpointStage(first, second, engine._scratch)
        chunks = [chunk.copy() for chunk in stage.compute_features(clean[0], delta[0], factors)]
    actual = np.concatenate(chunks)[:, engine._class_rows].reshape(-1, len(factors), len(engine._class_rows))
    for index, factor in enumerate(factors):
        expected = run_onnx_runtime(replace_matrix(model, layer, layer.matrix + factor * error), images)
        tolerance = 3e-5 * max(1, np.abs(expected).max())
        np.testing.assert_allclose(actual[: len(images), index], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("activation", "limits"),
    [
        ("Relu", {}),
        ("Relu", {"MAX_FACTOR_COUNT": 4}),
        ("Relu", {"_MAX_BREAKPOINTS_PER_FEATURE": 0}),
        ("Clip", {}),
    ],
)
def test_match_counts_equal_those_of_onnx_runtime(
    model_builder, run_onnx_runtime, monkeypatch, activation, limits
):
    force_breakpoints(monkeypatch)
    for name, value in limits.items():
        monkeypatch.setattr(chain if hasattr(chain, name) else chain_breakpoints, name, value)
    net = model_builder((2, 8, 8)).append_conv(6, 2, 3, 3)
    bounds = [net.add_constant(np.float32(bound)) for bound in (0, 2)] if activation == "Clip" else []
    POOLS["halving"](net.append_node(activation, *bounds)).append_node("Flatten")
    net.append_dense(23, 54).append_node("Relu").append_dense(6, 23)
    model, images = net.build_model(), net.draw_images(150)
    labels, network = run_onnx_runtime(model, images).argmax(axis=1), Network(model, images)
    factors = net.random.permutation([0, 0.1, 0.5, 0.5, 1, 2, 3, 5, 9])
    perturbations = [
        Perturbation(index, net.random.normal(0, 0.2, layer.shape).astype(np.float32), factors)
        for index, layer in enumerate(network.layers)
    ]
    engine = network.build_engine()
    ((_, *actual),) = engine.measure_perturbations(images, labels, perturbations, Accuracy())
    assert set(engine._breakpoint_stages) == ({1} if activation == "Clip" else {0, 1})
    variants = [
        replace_matrix(model, layer, layer.matrix + factor * item.error)
        for layer, item in zip(network.layers, perturbations, strict=True)
        for factor in factors
    ]
    assert actual == [
        ((run_onnx_runtime(item, images).argmax(axis=1) == labels).sum(), 150) for item in variants
    ]


def test_the_default_sweep_is_unchanged_by_breakpoints(lenet, monkeypatch):
    def run_sweep():
        return hw.weight_sweep(hw.open_device("gaussian", seed=1), *lenet, trials=1).accuracy

    with monkeypatch.context() as patch:
        patch.setattr(chain, "is_worthwhile", lambda *arguments: False)
        expected = run_sweep()
    calls, find_breakpoints = [], chain_breakpoints.find_breakpoints
    monkeypatch.setattr(
        chain_breakpoints,
        "find_breakpoints",
        lambda *items: calls.append(find_breakpoints(*items)) or calls[-1],
    )
    # Rounding may reverse a tie for one of the 200 images.
    np.testing.assert_allclose(run_sweep(), expected, rtol=0, atol=0.0051)
    assert set(calls) == {True}
