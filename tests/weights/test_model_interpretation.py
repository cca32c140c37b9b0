"""Interpretation of a model's outputs, mode and layer names."""

import numpy as np
import pytest
from onnx import helper

import hwnoise as hw
from hwnoise.inference.layers import choose_layers, list_layers
from hwnoise.inference.network import classify


@pytest.mark.parametrize(("final_op", "threshold"), [("Sigmoid", 0.5), ("Identity", 0)])
def test_one_score_is_a_binary_classifier(final_op, threshold, model_builder, run_onnx_runtime):
    net = model_builder((5,)).append_dense(1, 5).append_node(final_op)
    images = net.draw_images(40)
    assert (
        classify(net.build_model(), images) == (run_onnx_runtime(net.build_model(), images)[:, 0] > threshold)
    ).all()


def test_a_model_that_ends_in_argmax(model_builder, run_onnx_runtime):
    net = model_builder((5,)).append_dense(4, 5).append_node("ArgMax", axis=1, keepdims=0)
    images = net.draw_images(40)
    assert (classify(net.build_model(), images) == run_onnx_runtime(net.build_model(), images)[:, 0]).all()


@pytest.mark.parametrize("kind", ["Dropout", "BatchNormalization", "RandomNormalLike"])
def test_a_model_in_training_mode_is_rejected(kind, model_builder):
    net = model_builder((5,)).append_dense(4, 5)
    if kind == "BatchNormalization":
        net.append_batch_norm(4).nodes[-1].output.extend(["mean", "variance"])
        net.nodes[-1].attribute.append(helper.make_attribute("training_mode", 1))
    else:
        net.append_node(
            kind, *[net.add_constant(np.float32(0.5)), net.add_constant(True)] * (kind == "Dropout")
        )
    with pytest.raises(hw.InputError, match=f"{kind} node is in training mode"):
        classify(net.build_model(), net.draw_images(3))


@pytest.mark.parametrize("output_index", [0, 1])
def test_a_feature_output_is_not_selected_as_the_scores(output_index, model_builder, run_onnx_runtime):
    net = model_builder((5,)).append_dense(9, 5).append_node("Relu")
    features = net.add_node("LpNormalization", net.last)
    model, images = net.append_dense(4, 9).build_model(), net.draw_images(30)
    expected = run_onnx_runtime(model, images).argmax(axis=1)
    model.graph.output.insert(output_index, helper.make_empty_tensor_value_info(features))
    assert np.array_equal(classify(model, images), expected)


def test_layers_from_pytorch_are_named_as_its_parameters(model_builder):
    net = model_builder((4,)).append_dense(4, 4).append_dense(4, 4).append_dense(4, 4)
    net.constants[0].name = net.nodes[0].input[1] = "conv1.weight"
    for node, scopes in zip(
        net.nodes, (["", "bn1", "batch_norm"], ["", "mlp", "mlp.fc", "linear"]), strict=False
    ):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(scopes))
    layers = list_layers(net.build_model())
    assert [layer.name for layer in layers] == ["conv1.weight", "mlp.fc.weight", "gemm2"]
    assert choose_layers(layers, ["gemm1", layers[2], "conv1.weight"]) == [1, 2, 0]
