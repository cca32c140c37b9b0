import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource, generator
from hwnoise.device.mapping.stored_tiles import StateCache, build_tiled_matrix
from hwnoise.device.synapses import StoredValues, Synapses
from hwnoise.inference.datasets import black_on_white, bundled_lenet, load_images
from hwnoise.inference.engines.base import AnalogLayer
from hwnoise.inference.engines.synapse_crossbar import SynapseTile
from hwnoise.physics.readout import Readout


class ModelBuilder:
    """Builds an ONNX graph node by node. A node's input is `source`, or else the previous node's output."""

    def __init__(self, shape, batch="n", dtype=np.float32, opset=17, seed=0):
        self.random = np.random.default_rng(seed)
        self.shape, self.batch, self.dtype, self.opset = shape, batch, np.dtype(dtype), opset
        self.weight_dtype = self.dtype if self.dtype.kind == "f" else np.float32
        self.nodes, self.constants, self.last = [], [], "images"

    def add_constant(self, values):
        self.constants.append(numpy_helper.from_array(np.asarray(values), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add_weights(self, *shape, scale=None):
        scale = scale or (2 / np.prod(shape[1:])) ** 0.5
        return self.add_constant(self.random.normal(0, scale, shape).astype(self.weight_dtype))

    def add_node(self, op_type, *inputs, **attributes):
        name = f"{op_type.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def append_node(self, op_type, *inputs, source=None, **attributes):
        self.last = self.add_node(op_type, source or self.last, *inputs, **attributes)
        return self

    def append_conv(self, *shape, **attributes):
        return self.append_node(
            "Conv", self.add_weights(*shape), self.add_weights(shape[0], scale=0.1), **attributes
        )

    def append_dense(self, outputs, inputs):
        return self.append_node(
            "Gemm", self.add_weights(outputs, inputs), self.add_weights(outputs, scale=0.1), transB=1
        )

    def append_batch_norm(self, channels):
        gain, offset, mean = (self.add_weights(channels, scale=scale) for scale in (1, 0.1, 0.1))
        variance = self.add_constant(self.random.uniform(0.5, 2, channels).astype(self.weight_dtype))
        return self.append_node("BatchNormalization", gain, offset, mean, variance)

    def build_model(self):
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        model_input = helper.make_tensor_value_info("images", element, [self.batch, *self.shape])
        output = helper.make_empty_tensor_value_info(self.last)
        graph = helper.make_graph(self.nodes, "test", [model_input], [output], self.constants)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", self.opset)])

    def draw_images(self, count):
        if self.dtype.kind != "f":
            return self.random.integers(0, 256, (count, *self.shape)).astype(self.dtype)
        # A random offset per image and channel spreads the images over different classes.
        offsets = self.random.normal(0, 2, (count, self.shape[0], *[1] * (len(self.shape) - 1)))
        return (offsets + self.random.normal(0, 1, (count, *self.shape))).astype(self.dtype)


@pytest.fixture(scope="session")
def model_builder():
    return ModelBuilder


@pytest.fixture(scope="session")
def run_onnx_runtime():
    """Return a function that computes a model's first output in ONNX Runtime alone, as [image, class]."""

    def run_model(model, images):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        content = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
        session = onnxruntime.InferenceSession(content.SerializeToString(), options)
        model_input = session.get_inputs()[0]
        batch = model_input.shape[0] if isinstance(model_input.shape[0], int) else len(images)
        padded = np.resize(images, (-(-len(images) // batch), batch, *images.shape[1:]))
        outputs = [
            session.run(None, {model_input.name: images_batch})[0].reshape(batch, -1)
            for images_batch in padded
        ]
        return np.concatenate(outputs)[: len(images)]

    return run_model


@pytest.fixture(scope="session")
def lenet():
    """The bundled LeNet, 200 digits and their labels."""
    digits, labels = load_images(None)
    return bundled_lenet(), black_on_white(digits[:200]), labels[:200]


class InterruptibleSynapses(Synapses):
    """Non-repeatable, like a bench. They record each write, and can raise KeyboardInterrupt."""

    def __init__(self):
        self.written, self.estimated_shapes, self.stop_after = [], [], None

    def log_write_estimate(self, shapes):
        self.estimated_shapes.append(shapes)

    def program(self, weights, key):
        if len(self.written) == self.stop_after:
            raise KeyboardInterrupt
        error = generator(len(self.written)).normal(0, weights.std(), weights.shape)
        self.written.append(weights + error.astype(np.float32))
        return _FixedWeights(self.written[-1])


class _FixedWeights(StoredValues):
    note = "Read back once."

    def __init__(self, values, variances=None):
        self._values, self._variances = values, variances

    def read_variance(self, time=0.0):
        return self._variances

    def values(self, time=0.0):
        return self._values


@pytest.fixture
def interruptible_device():
    return Device("fragile", "virtual bench", KeySource(1), synapses=InterruptibleSynapses())


@pytest.fixture(scope="session")
def build_analog_layer():
    """Return a factory of `AnalogLayer`s that are ideal except for the specified `Readout` fields.

    With `is_fused=False`, the engines call `multiply_inputs`, which multiplies in NumPy.
    """

    def build_layer(
        weights, tile_inputs=None, variances=None, neuron_noise=(0.0,) * 3, is_fused=True, **fields
    ):
        stored, readout = _FixedWeights(weights, variances), Readout(**fields)
        matrix = build_tiled_matrix(stored, weights, tile_inputs, readout)
        if is_fused:
            matrix = SynapseTile(StateCache(stored, weights), tile_inputs, readout)
        return AnalogLayer(matrix, 1, neuron_noise=neuron_noise)

    return build_layer
