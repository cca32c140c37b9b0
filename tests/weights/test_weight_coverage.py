"""Tied, recurrent, broadcast and optimised weights, compared with ONNX Runtime on edited initializers."""

from copy import deepcopy
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

import hwnoise as hw
from hwnoise.inference.layers import replace_matrix
from hwnoise.inference.network import Network


def build_recurrent(model_builder, op_type, direction="forward", has_options=False, **attributes):
    directions, rows = 1 + (direction == "bidirectional"), 5 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type]
    net = model_builder((6, 3), batch=4 if has_options else "n").append_node("Transpose", perm=[1, 0, 2])
    inputs = [net.add_weights(directions, rows, size, scale=0.5) for size in (3, 5)]
    inputs.append(net.add_weights(directions, 2 * rows, scale=0.2))
    if has_options:
        inputs += [net.add_constant(np.int32([6, 2, 5, 1])), net.add_weights(directions, 4, 5)]
        inputs += [net.add_weights(directions, 4, 5), net.add_weights(directions, 15)] * (op_type == "LSTM")
    net.append_node(op_type, *inputs, hidden_size=5, direction=direction, **attributes)
    if direction == "reverse":
        net.nodes[-1].output.insert(0, "")
        return net.append_node("Transpose", perm=[1, 0, 2]).append_node("Flatten").append_dense(4, 5)
    return (
        net.append_node("Transpose", perm=[2, 0, 1, 3])
        .append_node("Flatten")
        .append_dense(4, 30 * directions)
    )


def build_conv_transpose(model_builder, group=1, **attributes):
    net = model_builder((4, 3, 4))
    weights, bias = net.add_weights(4, 2, 3, 2), net.add_weights(2 * group, scale=0.1)
    net.append_node("ConvTranspose", weights, bias, group=group, **attributes)
    return net.append_node("Tanh").append_node("Flatten")


def build_einsum(model_builder, equation, shape, is_first=False):
    net = model_builder((3, 4))
    operands = [net.last, net.add_weights(*shape)]
    net.last = net.add_node("Einsum", *operands[:: -1 if is_first else 1], equation=equation)
    return net.append_node("Flatten")


def build_stacked_matmul(model_builder):
    net = model_builder((2, 3, 4))
    return net.append_node("MatMul", net.add_weights(2, 4, 5)).append_node("Flatten")


def build_expanded(model_builder, batch="n", is_transposed=False):
    net = model_builder((3, 4), batch=batch)
    size = net.add_node("Shape", net.last, end=1) if batch == "n" else net.add_constant([batch])
    shape = net.add_node("Concat", size, net.add_constant([1, 1]), axis=0)
    weights = net.add_node("Expand", net.add_weights(4, 4), shape)
    weights = net.add_node("Transpose", weights, perm=[0, 2, 1]) if is_transposed else weights
    return net.append_node("MatMul", weights).append_node("Flatten")


def build_tied_embedding(model_builder):
    net = model_builder((3,), dtype=np.uint8).append_node("Cast", to=TensorProto.INT64)
    table = net.add_weights(256, 6)
    net.last = net.add_node("Gather", table, net.last)
    return net.append_node("ReduceMean", axes=[1], keepdims=0).append_node("Gemm", table, transB=1)


def build_tied_views(model_builder):
    net = model_builder((6,))
    weights = net.add_weights(6, 8)
    net.append_node("MatMul", weights).append_node("Tanh")
    transposed = net.add_node("Mul", net.add_constant(np.float32(-0.5)), net.add_node("Transpose", weights))
    columns = net.add_node("Slice", weights, *(net.add_constant([value]) for value in (2, 7, 1)))
    return net.append_node("MatMul", transposed).append_node("Tanh").append_node("MatMul", columns)


def build_tied_autoencoder(model_builder):
    net = model_builder((2, 5, 5))
    weights = net.add_weights(3, 2, 3, 3)
    net.append_node("Conv", weights).append_node("Tanh").append_node("ConvTranspose", weights)
    return net.append_node("Flatten")


def build_unrolled_recurrence(model_builder):
    net = model_builder((6,))
    weights, drive = net.add_weights(6, 6), net.append_dense(6, 6).last
    for _ in range(4):
        net.append_node("Gemm", weights, drive, beta=0.5).append_node("Tanh")
    return net


def build_sequence_of_steps(model_builder):
    net = model_builder((3, 5))
    steps, weights = net.add_node("SplitToSequence", net.last, axis=1, keepdims=0), net.add_weights(5, 5)
    net.append_node("SequenceAt", net.add_constant(0), source=steps)
    for step in (1, 2):
        net.append_node("MatMul", weights).append_node("Tanh")
        net.append_node("Add", net.add_node("SequenceAt", steps, net.add_constant(step)))
    return net


HARD_GATES = {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]}
MODELS = {
    "lstm": (partial(build_recurrent, op_type="LSTM"), 3),
    "lstm_reverse": (partial(build_recurrent, op_type="LSTM", direction="reverse", input_forget=1), 3),
    "lstm_options": (
        partial(build_recurrent, op_type="LSTM", direction="bidirectional", has_options=True, clip=1.5),
        3,
    ),
    "gru": (partial(build_recurrent, op_type="GRU", **HARD_GATES), 3),
    "gru_options": (
        partial(
            build_recurrent, op_type="GRU", direction="bidirectional", has_options=True, linear_before_reset=1
        ),
        3,
    ),
    "rnn": (
        partial(build_recurrent, op_type="RNN", direction="bidirectional", activations=["Relu", "Tanh"]),
        3,
    ),
    "conv_transpose": (
        partial(build_conv_transpose, strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 0]),
        1,
    ),
    "conv_transpose_groups": (partial(build_conv_transpose, group=2, dilations=[2, 1]), 1),
    "conv_transpose_same": (partial(build_conv_transpose, strides=[2, 1], auto_pad="SAME_UPPER"), 1),
    "conv_transpose_shape": (partial(build_conv_transpose, strides=[2, 2], output_shape=[6, 7]), 1),
    "einsum": (partial(build_einsum, equation="bij,jki->bk", shape=(4, 5, 3)), 1),
    "einsum_heads": (partial(build_einsum, equation="khj,bhj->bkh", shape=(5, 3, 4), is_first=True), 1),
    "einsum_implicit": (partial(build_einsum, equation="...j,kj", shape=(5, 4)), 1),
    "stacked_matmul": (build_stacked_matmul, 1),
    "expanded": (build_expanded, 1),
    "expanded_transposed": (partial(build_expanded, is_transposed=True), 1),
    "expanded_static": (partial(build_expanded, batch=3), 1),
    "tied_embedding": (build_tied_embedding, 1),
    "sequence_of_steps": (build_sequence_of_steps, 1),
    "tied_views": (build_tied_views, 1),
    "tied_autoencoder": (build_tied_autoencoder, 1),
    "unrolled_recurrence": (build_unrolled_recurrence, 2),
}


def assert_same_scores(scores, expected):
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def distort_weights(weights):
    """An elementwise error, so that it does not depend on the layout."""
    return weights + np.float32(0.2) * np.sin(7 * weights)


def assert_sweep_matches_onnx_runtime(model, images, run_onnx_runtime):
    labels = run_onnx_runtime(model, images).argmax(axis=1)
    sweep = hw.weight_sweep(
        hw.open_device("gaussian", seed=1), model, images, labels, factors=[0, 2], trials=1
    )
    assert (sweep.accuracy[:, 0] == 1).all()
    assert sweep.accuracy.min() < 1
    for row in range(len(sweep.layers)):
        predictions = run_onnx_runtime(sweep.perturbed_model(row, 1, 0), images).argmax(axis=1)
        assert sweep.accuracy[row, 1, 0] == np.mean(predictions == labels)
    return sweep


@pytest.mark.parametrize("name", MODELS)
def test_sweep_accuracy_is_that_of_the_perturbed_model(name, model_builder, run_onnx_runtime):
    net = MODELS[name][0](model_builder)
    sweep = assert_sweep_matches_onnx_runtime(net.build_model(), net.draw_images(48), run_onnx_runtime)
    assert len(sweep.layers) == MODELS[name][1]
    assert sweep.exact_weights == ["c6"] * (name == "lstm_options")  # the peepholes
    assert (sweep.weight_coverage == 1) == (name != "lstm_options")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_fused", [True, False])
def test_analog_scores_equal_those_of_edited_initializers(
    name, is_fused, model_builder, run_onnx_runtime, build_analog_layer
):
    net = MODELS[name][0](model_builder)
    model, images = net.build_model(), net.draw_images(24)
    network = Network(model, images)
    for indices in ([0], range(len(network.layers))):
        layers = {index: network.layers[index] for index in indices}
        tensors = {layer.tensor if layer.tensor[0] == "c" else "c2" for layer in layers.values()}
        edited, replaced = deepcopy(model), model
        for tensor in edited.graph.initializer:
            if tensor.name in tensors:
                tensor.CopyFrom(
                    numpy_helper.from_array(distort_weights(numpy_helper.to_array(tensor)), tensor.name)
                )
        expected = run_onnx_runtime(edited, images)
        assert np.abs(expected - run_onnx_runtime(model, images)).max() > 0.01
        analog = {
            index: build_analog_layer(distort_weights(layer.matrix), 4, is_fused=is_fused)
            for index, layer in layers.items()
        }
        assert_same_scores(network.build_engine(indices).compute_analog_scores(images, analog)[0], expected)
        for layer in layers.values():
            replaced = replace_matrix(replaced, layer, distort_weights(layer.matrix))
        assert_same_scores(run_onnx_runtime(replaced, images), expected)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_copies_share_a_programming_and_not_the_read_noise(is_transposed, model_builder, build_analog_layer):
    net = model_builder((5,))
    weights = net.random.normal(size=(5, 4)).astype(np.float32)
    first = net.add_node("MatMul", "images", net.add_constant(weights))
    copy = net.add_constant(weights.T if is_transposed else weights)
    net.last = net.add_node(
        "Concat", first, net.add_node("Gemm", "images", copy, transB=int(is_transposed)), axis=1
    )
    model, images = net.build_model(), net.draw_images(400)
    sweep = hw.weight_sweep(
        hw.open_device("gaussian"), model, images, hw.classify(model, images), factors=[1], trials=1
    )
    stored = [numpy_helper.to_array(tensor) for tensor in sweep.perturbed_model(0, 0, 0).graph.initializer]
    assert len(sweep.layers) == 1
    assert not np.array_equal(stored[0], weights)
    assert np.array_equal(stored[0], stored[1].T if is_transposed else stored[1])
    analog = {0: build_analog_layer(weights.T, neuron_noise=(1.0, 0.0, 0.0))}
    scores, _ = Network(model, images).build_engine([0]).compute_analog_scores(images, analog)
    assert np.var(scores[:, :4] - scores[:, 4:]) == pytest.approx(2, rel=0.15)


def test_each_recurrent_step_has_independent_read_noise(model_builder, build_analog_layer):
    net = model_builder((8, 1)).append_node("Transpose", perm=[1, 0, 2])
    zeros = [net.add_constant(np.zeros((1, 1, 1), np.float32)) for _ in range(2)]
    net.append_node("RNN", *zeros, hidden_size=1).append_node("Transpose", perm=[2, 0, 1, 3]).append_node(
        "Flatten"
    )
    images = net.draw_images(2000)
    analog = {1: build_analog_layer(np.zeros((1, 1), np.float32), neuron_noise=(1e-4, 0.0, 0.0))}
    scores, _ = Network(net.build_model(), images).build_engine([1]).compute_analog_scores(images, analog)
    np.testing.assert_allclose(np.cov(scores.T) / 1e-4, np.eye(8), atol=0.15)
    assert len(np.unique(scores)) > 0.9 * scores.size


@pytest.mark.parametrize("level", ["ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"])
def test_an_optimized_model_has_the_original_layers(
    level, model_builder, run_onnx_runtime, build_analog_layer, tmp_path
):
    net = model_builder((3, 10, 10)).append_conv(20, 3, 3, 3).append_node("LeakyRelu", alpha=0.2)
    net.append_conv(20, 1, 3, 3, group=20, pads=[1] * 4).append_conv(32, 20, 3, 3, pads=[1] * 4)
    trunk = net.append_node("Clip", net.add_constant(np.float32(-1)), net.add_constant(np.float32(3))).last
    net.append_conv(32, 16, 1, 1, group=2).append_node("Add", trunk).append_node("Relu").append_batch_norm(32)
    trunk = net.append_node("MaxPool", kernel_shape=[2, 2], strides=[2, 2]).last
    net.append_node("GlobalAveragePool").append_conv(32, 32, 1, 1).append_node("Sigmoid").append_node(
        "Mul", trunk
    )
    net.append_node(
        "Resize",
        "",
        net.add_constant(np.float32([1, 1, 2, 2])),
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )
    net.append_conv(5, 32, 8, 8).append_node("Flatten").append_dense(9, 5).append_node("Elu", alpha=0.7)
    net.append_node("MatMul", net.add_weights(9, 4)).append_node("Mul", net.add_constant(np.float32(0.5)))
    options, path = onnxruntime.SessionOptions(), tmp_path / "optimized.onnx"
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(net.build_model().SerializeToString(), options)
    assert {"FusedGemm", "FusedMatMul"} <= {node.op_type for node in onnx.load(path).graph.node}
    for actual, expected in zip(hw.list_layers(path), hw.list_layers(net.build_model()), strict=True):
        assert np.array_equal(actual.matrix, expected.matrix)
    images = net.draw_images(40)
    sweep = assert_sweep_matches_onnx_runtime(path, images, run_onnx_runtime)
    assert sweep.weight_coverage == 1
    network = Network(sweep.model, images)
    analog = {index: build_analog_layer(layer.matrix) for index, layer in enumerate(network.layers)}
    scores, _ = network.build_engine(list(analog)).compute_analog_scores(images, analog)
    assert_same_scores(scores, run_onnx_runtime(path, images))


def test_the_projection_of_a_fused_attention_is_a_layer(model_builder, run_onnx_runtime):
    net = model_builder((3, 8))
    net.append_node(
        "Attention",
        net.add_weights(8, 24),
        net.add_weights(24, scale=0.1),
        num_heads=2,
        domain="com.microsoft",
    )
    model = net.append_node("Flatten").build_model()
    model.opset_import.add(domain="com.microsoft", version=1)
    sweep = assert_sweep_matches_onnx_runtime(model, net.draw_images(40), run_onnx_runtime)
    assert (len(sweep.layers), sweep.weight_coverage) == (1, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cell_name", ["LSTM", "GRUCell"])
def test_pytorch_exports_are_covered(cell_name, run_onnx_runtime, build_analog_layer):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")

    class TokenClassifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = torch.nn.Embedding(12, 6), torch.nn.Linear(6, 12)
            self.cell, self.head.weight = getattr(torch.nn, cell_name)(6, 6), self.embedding.weight

        def forward(self, tokens):
            steps, state = self.embedding(tokens).transpose(0, 1), torch.zeros(len(tokens), 6)
            if cell_name == "LSTM":
                return self.head(self.cell(steps)[0][-1])
            for step in steps:
                state = self.cell(step, state)
            return self.head(state)

    torch.manual_seed(0)
    module, tokens = TokenClassifier().eval(), torch.randint(12, (32, 4))
    model = torch.onnx.export(module, (tokens[:8],), verbose=False).model_proto
    sweep = assert_sweep_matches_onnx_runtime(model, tokens.numpy(), run_onnx_runtime)
    assert (len(sweep.layers), sweep.weight_coverage) == (3, 1)
    network = Network(model, tokens.numpy())
    analog = {
        index: build_analog_layer(distort_weights(layer.matrix)) for index, layer in enumerate(network.layers)
    }
    with torch.no_grad():
        for parameter in (parameter for parameter in module.parameters() if parameter.ndim == 2):
            parameter.copy_(torch.from_numpy(distort_weights(parameter.numpy())))
        expected = module(tokens).numpy()
    assert_same_scores(
        network.build_engine(list(analog)).compute_analog_scores(network.images, analog)[0], expected
    )


@pytest.mark.parametrize("name", ["gru", "tied_embedding", "tied_views", "expanded_static"])
@pytest.mark.parametrize("settings", [{}, {"mapping": "offset", "weight_bits": 16, "weight_slices": 2}])
def test_analog_inference_perturbs_every_kind_of_layer(name, settings, model_builder):
    net = MODELS[name][0](model_builder)
    model, images = net.build_model(), net.draw_images(48)
    arguments, options = (model, images, hw.classify(model, images)), {"trials": 1, "times": [0]}
    precise = hw.analog_inference(hw.open_device("generic", **settings), *arguments, adc_bits=20, **options)
    coarse = hw.analog_inference(hw.open_device("generic", weight_bits=2), *arguments, layers=0, **options)
    assert (precise.accuracy.item(), precise.weight_coverage) == (1, 1)
    assert coarse.accuracy.item() < 1
