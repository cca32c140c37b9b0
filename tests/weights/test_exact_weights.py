"""Weights that are not perturbed: their names in results, and models without any layer."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import hwnoise as hw
from hwnoise.inference.graph import Graph
from hwnoise.inference.layers import compute_layer_coverage, find_layers


def build_unsupported_weights(model_builder):
    net = model_builder((6,))
    bodies = {}
    for branch in ("then", "else"):
        weights = numpy_helper.from_array(
            net.random.normal(size=(6, 6)).astype(np.float32), f"{branch}_weights"
        )
        nodes, output = (
            [helper.make_node("MatMul", ["images", weights.name], [branch])],
            helper.make_empty_tensor_value_info(branch),
        )
        bodies[f"{branch}_branch"] = helper.make_graph(nodes, branch, [], [output], [weights])
    net.last = net.add_node("If", net.add_constant(True), **bodies)
    net.append_node("QuantizeLinear", net.add_constant(np.float32(0.2)), net.add_constant(np.int8(0)))
    net.append_node("MatMulInteger", net.add_constant(net.random.integers(-9, 9, (6, 4), np.int8)))
    return net.append_node("Cast", to=TensorProto.FLOAT)


def test_results_and_the_command_name_each_exact_matrix(model_builder, cli, tmp_path):
    net = build_unsupported_weights(model_builder).append_dense(4, 4).append_dense(2, 4)
    model, images, names = net.build_model(), net.draw_images(20), {"then_weights", "else_weights", "c3"}
    onnx.save(model, tmp_path / "model.onnx")
    listing = json.loads(cli("layers", tmp_path / "model.onnx", "--json").stdout)
    assert (listing["weight_coverage"], set(listing["exact_weights"])) == (24 / 120, names)
    assert "c3 (MatMulInteger is not supported)" in cli("layers", tmp_path / "model.onnx").stdout
    for experiment in (hw.weight_sweep, hw.analog_inference):
        path, device = tmp_path / f"{experiment.__name__}.h5", hw.open_device("gaussian")
        experiment(device, model, images, hw.classify(model, images), trials=1, layers=[0], out=path)
        summary = hw.load_run(path).to_json()
        assert (summary["weight_coverage"], set(summary["exact_weights"])) == (16 / 120, {*names, "gemm5"})
        assert "then_weights (inside If)" in str(hw.load_run(path))


def test_classify_needs_no_layer(model_builder, run_onnx_runtime):
    net = build_unsupported_weights(model_builder)
    model, images = net.build_model(), net.draw_images(30)
    assert np.array_equal(hw.classify(model, images), run_onnx_runtime(model, images).argmax(axis=1))
    with pytest.raises(hw.InputError, match=r"no layer.*then_weights"):
        hw.list_layers(model)


def test_classify_returns_the_labels_of_a_linear_classifier(model_builder, run_onnx_runtime):
    net = model_builder((4,))
    coefficients = net.random.normal(size=12).tolist()
    net.append_node(
        "LinearClassifier",
        domain="ai.onnx.ml",
        coefficients=coefficients,
        intercepts=[0.0] * 3,
        classlabels_ints=[3, 7, 9],
    )
    net.nodes[-1].output.append("scores")
    model, images = net.build_model(), net.draw_images(300)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    assert np.array_equal(hw.classify(model, images), run_onnx_runtime(model, images).ravel())


@pytest.mark.parametrize(
    ("state", "is_reused", "expected"), [(0.0, True, []), (0.5, True, [0]), (0.5, False, [25])]
)
def test_folded_product_with_an_initial_state_is_named(model_builder, state, is_reused, expected):
    net = model_builder((3,)).append_dense(5, 3)
    weights = net.add_weights(5, 5)
    feedback = net.add_node("MatMul", net.add_constant(np.full((1, 5), state, np.float32)), weights)
    net.append_node("Add", feedback).append_node("Tanh")
    if is_reused:
        net.append_node("MatMul", weights)
    graph = Graph(net.build_model())
    exact = compute_layer_coverage(graph, find_layers(graph)).exact
    assert [(matrix.name, matrix.weight_count) for matrix in exact] == [(weights, n) for n in expected]
