"""Models in the styles of different exporters, compared with ONNX Runtime on the unmodified file."""

import numpy as np
import onnx
import pytest
from hypothesis import given, strategies as st
from onnx import TensorProto, helper, numpy_helper

import hwnoise as hw
from hwnoise.inference.datasets import load_images
from hwnoise.inference.engines import split
from hwnoise.inference.engines.chain import ChainEngine
from hwnoise.inference.engines.products import WinogradProduct
from hwnoise.inference.engines.split import SplitEngine
from hwnoise.inference.images import prepare_images
from hwnoise.inference.layers import list_layers
from hwnoise.inference.network import Network, classify


def build_odd_sizes(model_builder):
    net = (
        model_builder((3, 13, 11))
        .append_conv(17, 3, 3, 2)
        .append_node("Relu")
        .append_node("MaxPool", kernel_shape=[3, 2], pads=[1, 0, 1, 1])
    )
    return (
        net.append_conv(19, 17, 5, 3, pads=[2, 0, 1, 2])
        .append_node("LeakyRelu", alpha=0.1)
        .append_node("Flatten")
        .append_dense(7, 1900)
    )


def build_strides_and_dilation(model_builder):
    net = model_builder((2, 16, 15)).append_conv(6, 2, 4, 4, strides=[2, 2], auto_pad="SAME_LOWER")
    net.append_node("MaxPool", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1).append_node("Relu")
    return net.append_conv(4, 6, 2, 2, dilations=[2, 1]).append_node("Flatten").append_dense(5, 24)


def build_batch_fixed_at_one(model_builder):
    net = model_builder((1, 8, 8), batch=1).append_conv(4, 1, 3, 3).append_node("Relu")
    return net.append_node("Reshape", net.add_constant([1, 144])).append_dense(6, 144)


def build_nhwc(model_builder):
    net = model_builder((8, 9, 3)).append_node("Transpose", perm=[0, 3, 1, 2])
    filters = net.add_node("Transpose", net.add_weights(3, 3, 3, 6), perm=[3, 2, 0, 1])
    net.append_node("Conv", filters, auto_pad="SAME_UPPER").append_node("Transpose", perm=[0, 2, 3, 1])
    net.append_node("Add", net.add_weights(6, scale=0.2)).append_node("Relu").append_node(
        "Reshape", net.add_constant([-1, 432])
    )
    return net.append_node("MatMul", net.add_weights(432, 5)).append_node(
        "Add", net.add_weights(5, scale=0.1)
    )


def build_float64_input(model_builder):
    net = model_builder((1, 7, 7), dtype=np.float64).append_node("Cast", to=TensorProto.FLOAT)
    net.weight_dtype = np.float32
    return net.append_conv(3, 1, 3, 3).append_node("Relu").append_node("Flatten").append_dense(4, 75)


def build_uint8_input(model_builder):
    net = model_builder((3, 6, 6), dtype=np.uint8).append_node("Cast", to=TensorProto.FLOAT)
    net.append_node("Sub", net.add_constant(np.float32([120, 130, 125]).reshape(3, 1, 1)))
    return (
        net.append_node("Div", net.add_constant(np.float32(60)))
        .append_conv(4, 3, 3, 3, pads=[1] * 4)
        .append_node("Flatten")
        .append_dense(4, 144)
    )


def build_batch_norm_and_averages(model_builder):
    net = model_builder((3, 10, 10)).append_conv(8, 3, 3, 3).append_batch_norm(8)
    net.append_node("Clip", net.add_constant(np.float32(0)), net.add_constant(np.float32(3)))
    net.append_node("AveragePool", kernel_shape=[3, 3], pads=[1] * 4).append_conv(9, 8, 1, 1).append_node(
        "Relu"
    )
    return net.append_node("GlobalAveragePool").append_node("Flatten").append_dense(5, 9).append_batch_norm(5)


def build_gemm_options(model_builder):
    net = model_builder((12,))
    values = numpy_helper.from_array(net.random.normal(0, 0.3, (9, 3, 4)).astype(np.float32))
    weights = net.add_node("Reshape", net.add_node("Constant", value=values), net.add_constant([12, 9]))
    net.append_node("Gemm", weights, net.add_weights(1, 9), alpha=-0.7, beta=2.0).append_node(
        "Relu"
    ).append_node("Dropout")
    return net.append_node("MatMul", net.add_weights(9, 4))


def build_computed_reshape(model_builder):
    net = model_builder((2, 20)).append_conv(5, 2, 4, strides=[2]).append_node("Relu")
    batch = net.add_node("Gather", net.add_node("Shape", net.last), net.add_constant([0]))
    net.append_node("Transpose", perm=[0, 2, 1]).append_node("MatMul", net.add_weights(5, 3))
    return net.append_node(
        "Reshape", net.add_node("Concat", batch, net.add_constant([-1]), axis=0)
    ).append_dense(4, 27)


def build_dequantised_weights(model_builder):
    net = model_builder((1, 6, 6))
    steps = net.add_constant(net.random.integers(-100, 100, (4, 1, 3, 3), np.int8))
    net.append_node("Conv", net.add_node("DequantizeLinear", steps, net.add_constant(np.float32(0.01))))
    return net.append_node("Flatten").append_dense(5, 64)


def build_tied_weights(model_builder):
    net = model_builder((6,))
    weights = net.add_weights(6, 6)
    return net.append_node("MatMul", weights).append_node("Relu").append_node("MatMul", weights)


def build_residual(model_builder, batch="n"):
    net = (
        model_builder((3, 8, 8), batch=batch)
        .append_conv(8, 3, 3, 3, pads=[1] * 4)
        .append_batch_norm(8)
        .append_node("Relu")
    )
    trunk = net.last
    branch = net.append_conv(12, 8, 3, 3, pads=[1] * 4, strides=[2, 2]).append_batch_norm(12).last
    net.append_conv(12, 8, 1, 1, strides=[2, 2], source=trunk).append_node("Add", branch).append_node("Relu")
    return net.append_node("Reshape", net.add_constant([-1 if batch == "n" else batch, 192])).append_dense(
        6, 192
    )


def build_residual_batch_one(model_builder):
    return build_residual(model_builder, batch=1)


def build_residual_batch_three(model_builder):
    return build_residual(model_builder, batch=3)


def build_groups_and_tanh(model_builder):
    net = (
        model_builder((4, 7, 7))
        .append_conv(6, 2, 3, 3, group=2)
        .append_node("Tanh")
        .append_conv(6, 1, 2, 2, group=6)
    )
    return net.append_node("Sigmoid").append_node("Flatten").append_dense(5, 96)


def build_float64_throughout(model_builder):
    return model_builder((10,), dtype=np.float64).append_dense(8, 10).append_node("Tanh").append_dense(4, 8)


def build_left_multiplication(model_builder):
    net = model_builder((5, 3))
    net.last = net.add_node("MatMul", net.add_weights(7, 5), net.last)
    net.append_node("Add", net.add_weights(7, 1)).append_node("Relu").append_node("Flatten")
    net.last = net.add_node(
        "Gemm", net.add_weights(21, 4), net.last, net.add_weights(4, 1), transA=1, transB=1
    )
    return net.append_node("Transpose", perm=[1, 0])


def build_batch_dependent_mean(model_builder):
    """This model runs with a larger batch, but its mean then mixes the images."""
    net = model_builder((9,), batch=1).append_dense(8, 9)
    return net.append_node("Sub", net.add_node("ReduceMean", net.last)).append_node("Relu").append_dense(4, 8)


def build_if_subgraphs(model_builder):
    net = model_builder((6,)).append_dense(7, 6)
    bodies = {
        f"{name}_branch": helper.make_graph(
            [helper.make_node(kind, [net.last], [name])],
            name,
            [],
            [helper.make_empty_tensor_value_info(name)],
        )
        for name, kind in (("then", "Relu"), ("else", "Tanh"))
    }
    net.last = net.add_node("If", net.add_constant(True), **bodies)
    return net.append_dense(4, 7)


CHAINS = [
    *(
        build_odd_sizes,
        build_strides_and_dilation,
        build_batch_fixed_at_one,
        build_nhwc,
        build_float64_input,
        build_uint8_input,
    ),
    *(
        build_batch_norm_and_averages,
        build_gemm_options,
        build_computed_reshape,
        build_dequantised_weights,
    ),
]
GRAPHS = [
    *(
        build_residual,
        build_residual_batch_one,
        build_residual_batch_three,
        build_groups_and_tanh,
        build_float64_throughout,
    ),
    *(build_left_multiplication, build_batch_dependent_mean, build_if_subgraphs, build_tied_weights),
]
parametrize_models = pytest.mark.parametrize(
    "build_net", CHAINS + GRAPHS, ids=lambda build_net: build_net.__name__
)


def assert_same_scores(scores, expected):
    np.testing.assert_allclose(scores, expected, rtol=0, atol=3e-5 * np.abs(expected).max())


@parametrize_models
def test_clean_scores_match_onnx_runtime(build_net, model_builder, run_onnx_runtime):
    net = build_net(model_builder)
    model, images = net.build_model(), net.draw_images(37)
    network = Network(model, images)
    engine = network.build_engine(range(len(network.layers)))
    assert isinstance(engine, ChainEngine if build_net in CHAINS else SplitEngine)
    use_count = sum(len(layer.uses) for layer in network.layers)
    assert use_count == sum(node.op_type in ("Conv", "Gemm", "MatMul") for node in net.nodes)
    assert_same_scores(engine.compute_scores(images), run_onnx_runtime(model, images))


@parametrize_models
def test_perturbed_model_has_the_reported_accuracy(build_net, model_builder, run_onnx_runtime):
    net = build_net(model_builder)
    model, images = net.append_node("Softmax", axis=-1).build_model(), net.draw_images(53)
    labels = run_onnx_runtime(model, images).argmax(axis=1)
    sweep = hw.weight_sweep(
        hw.open_device("gaussian", seed=1), model, images, labels, factors=[0, 0.5, 2], trials=1
    )
    assert sweep.clean_accuracy == 1
    assert (sweep.accuracy[:, 0] == 1).all()
    assert sweep.accuracy.min() < 0.8
    for index in np.ndindex(sweep.accuracy.shape):
        assert sweep.accuracy[index] == np.mean(
            run_onnx_runtime(sweep.perturbed_model(*index), images).argmax(axis=1) == labels
        )


def test_reusing_sessions_between_layers_preserves_accuracy(model_builder, monkeypatch):
    net = model_builder((6,))
    for _ in range(5):
        trunk = net.last
        net.append_dense(6, 6).append_node("Tanh").append_dense(6, 6).append_node("Add", trunk)
    model, images = net.build_model(), net.draw_images(200)
    arguments = model, images, classify(model, images)
    expected = hw.weight_sweep(hw.open_device("gaussian", seed=1), *arguments, factors=[1], trials=1)
    monkeypatch.setattr(split, "_MAX_RESIDENT_WEIGHTS", 0)
    actual = hw.weight_sweep(hw.open_device("gaussian", seed=1), *arguments, factors=[1], trials=1)
    assert expected.accuracy.max() < 1
    assert np.array_equal(actual.accuracy, expected.accuracy)


@parametrize_models
@pytest.mark.parametrize("is_fused", [True, False])
def test_ideal_tiles_give_the_digital_scores(
    build_net, is_fused, model_builder, run_onnx_runtime, build_analog_layer
):
    net = build_net(model_builder)
    model, images = net.build_model(), net.draw_images(21)
    network = Network(model, images)
    layers = {
        index: build_analog_layer(layer.matrix, tile_inputs=4, is_fused=is_fused)
        for index, layer in enumerate(network.layers)
    }
    scores, clipped = network.build_engine(list(layers)).compute_analog_scores(images, layers)
    assert_same_scores(scores, run_onnx_runtime(model, images))
    assert not any(clipped.values())


@given(data=st.data())
def test_random_convolutions_match_onnx_runtime(data, model_builder, run_onnx_runtime):
    def draw_pair(minimum, maximum):
        return [data.draw(st.integers(minimum, maximum)) for _ in range(2)]

    (channels, outputs), taps = draw_pair(1, 24), draw_pair(1, 7)
    strides = data.draw(st.sampled_from([[1, 1], [1, 1], [2, 3]]))
    net = model_builder((channels, *draw_pair(7, 15))).append_conv(
        outputs + 1, channels, *taps, pads=draw_pair(0, 2) * 2, strides=strides
    )
    net.append_node("Flatten").append_node("Relu")
    model, images = net.build_model(), net.draw_images(data.draw(st.integers(1, 70)))
    engine = Network(model, images).build_engine()
    assert isinstance(engine, ChainEngine)
    assert_same_scores(engine.compute_scores(images), run_onnx_runtime(model, images))


@pytest.mark.parametrize("taps", [(3, 3), (5, 5), (7, 4), (6, 3)])
def test_winograd_is_selected_and_matches_onnx_runtime(taps, model_builder, run_onnx_runtime):
    net = (
        model_builder((31, 14, 17))
        .append_conv(33, 31, *taps, pads=[1, 2, 0, 1])
        .append_node("Flatten")
        .append_node("Relu")
    )
    model, images = net.build_model(), net.draw_images(19)
    engine = Network(model, images).build_engine()
    assert isinstance(engine._stages[0].product, WinogradProduct)
    assert_same_scores(engine.compute_scores(images), run_onnx_runtime(model, images))


def test_a_float64_convolution_runs_in_float32(model_builder, run_onnx_runtime):
    single, double = (
        build_groups_and_tanh(lambda shape, kind=kind: model_builder(shape, dtype=kind))
        for kind in ("f4", "f8")
    )
    images = double.draw_images(9)
    scores = Network(double.build_model(), images).build_engine().compute_scores(images)
    assert_same_scores(scores, run_onnx_runtime(single.build_model(), images.astype(np.float32)))


def test_only_the_selected_weights_change(lenet):
    sweep = hw.weight_sweep(hw.open_device("uniform"), *lenet, factors=[1], trials=1, layers="layer4")
    before, after = onnx.load(lenet[0]).graph, sweep.perturbed_model(0, 0, 0).graph
    changed = [
        model_builder.name
        for old, model_builder in zip(before.initializer, after.initializer, strict=True)
        if old != model_builder
    ]
    assert changed == [list_layers(lenet[0])[1].node.input[1]]
    assert before.node == after.node


def test_external_data(model_builder, run_onnx_runtime, tmp_path):
    net = build_residual(model_builder)
    images, path = net.draw_images(20), tmp_path / "model.onnx"
    labels = run_onnx_runtime(net.build_model(), images).argmax(axis=1)
    onnx.save(net.build_model(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    sweep = hw.weight_sweep(hw.open_device("gaussian"), path, images, labels, factors=[0], trials=1)
    (tmp_path / "weights.bin").unlink()
    assert (run_onnx_runtime(sweep.perturbed_model(0, 0, 0), images).argmax(axis=1) == labels).all()
    with pytest.raises(hw.InputError, match=r"weights\.bin"):
        list_layers(path)


@pytest.mark.parametrize(
    ("name", "scaling", "accuracy"),
    [("cntk_mnist8", {}, 0.9890), ("pytorch_lenet", {"mean": 0.1307, "std": 0.3081}, 0.9813)],
)
def test_third_party_models(name, scaling, accuracy, reference_data, run_onnx_runtime):
    path = reference_data / "onnx" / f"{name}.onnx"
    digits, labels = load_images(reference_data / "mnist")
    images = prepare_images(path, digits, **scaling)
    assert np.mean(classify(path, images) == labels) == accuracy
    images, labels = images[:1000], labels[:1000]
    sweep = hw.weight_sweep(hw.open_device("gaussian", seed=1), path, images, labels, factors=[1.5], trials=1)
    for layer in range(len(sweep.layers)):
        model = sweep.perturbed_model(layer, 0, 0)
        onnx.checker.check_model(model)
        actual_accuracy = np.mean(run_onnx_runtime(model, images).argmax(axis=1) == labels)
        assert actual_accuracy == pytest.approx(sweep.accuracy[layer, 0, 0], abs=0.0011)


def test_invalid_models_are_rejected(model_builder, tmp_path):
    with pytest.raises(hw.InputError, match="weights of matmul0 must be finite"):
        list_layers(
            (net := model_builder((1,)))
            .append_node("MatMul", net.add_constant(np.float32([[1, np.nan]])))
            .build_model()
        )
    with pytest.raises(hw.InputError, match="not a classifier"):
        classify((net := model_builder((1, 6, 6))).append_conv(3, 1, 3, 3).build_model(), net.draw_images(2))
    with pytest.raises(hw.InputError, match="ONNX Runtime cannot run the model"):
        classify((net := model_builder((5,))).append_dense(3, 4).build_model(), net.draw_images(2))
    with pytest.raises(hw.InputError, match="export it to ONNX"):
        list_layers(object())
    (tmp_path / "model.onnx").write_bytes(
        build_residual(model_builder).build_model().SerializeToString().replace(b"conv0", b"conv\xe9")
    )
    with pytest.raises(hw.InputError, match="not UTF-8"):
        list_layers(tmp_path / "model.onnx")
    for content in (
        b"",
        b"PK\3\4 a PyTorch checkpoint",
        build_residual(model_builder).build_model().SerializeToString()[:-900],
    ):
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(hw.InputError, match="not an ONNX model"):
            list_layers(tmp_path / "model.onnx")
