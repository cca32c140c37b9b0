"""Tuned baselines for the weight experiments: ONNX Runtime and aihwkit."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from hwnoise.inference.layers import Layer, list_layers, replace_matrix
from hwnoise.kernels.pool import get_thread_count

# aihwkit's default converters and output noise. Its torch tile would halve a whole batch for one saturated
# reading, so bound management is off on both sides.
PERIPHERY = {"dac_bits": 7, "adc_bits": 9, "adc_bound": 12.0, "output_noise": 0.06, "bound_management": False}


def classify_in_batches(
    classify: Callable[[np.ndarray], np.ndarray], images: np.ndarray, batch_size: int, worker_count: int
) -> np.ndarray:
    batches = np.split(images, range(batch_size, len(images), batch_size))
    with ThreadPoolExecutor(worker_count) as pool:
        return np.concatenate(list(pool.map(classify, batches)))


class OnnxSession:
    """ONNX Runtime with intra-op threads, or a thread per batch. It repacks all weights that are not fed."""

    def __init__(self, model: onnx.ModelProto, batch_size: int, use_intra_op: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = get_thread_count() if use_intra_op else 1
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        self._batch_size, self._worker_count = batch_size, 1 if use_intra_op else get_thread_count()

    def classify(self, images: np.ndarray, **fed_inputs: np.ndarray) -> np.ndarray:
        name = self._session.get_inputs()[0].name

        def classify_batch(batch_images: np.ndarray) -> np.ndarray:
            return self._session.run(None, {name: batch_images, **fed_inputs})[0].argmax(axis=1)

        return classify_in_batches(classify_batch, images, self._batch_size, self._worker_count)


def set_batch_size(model: onnx.ModelProto, batch_size: int) -> onnx.ModelProto:
    """Return a copy of `model` with `batch_size`, if the exporter fixed the size at 1."""
    modified = copy.deepcopy(model)
    graph = modified.graph
    if graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1:
        del graph.value_info[:]
        for value in (graph.input[0], graph.output[0]):
            value.type.tensor_type.shape.dim[0].dim_value = batch_size
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        tensors |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
        for tensor in (tensors.get(node.input[1]) for node in graph.node if node.op_type == "Reshape"):
            if tensor and (shape := numpy_helper.to_array(tensor))[0] == 1:
                tensor.CopyFrom(numpy_helper.from_array(np.r_[batch_size, shape[1:]], tensor.name))
    return modified


def _expose_weights_as_input(model: onnx.ModelProto, layer: Layer) -> onnx.ModelProto:
    modified = copy.deepcopy(model)
    node = next(node for node in modified.graph.node if node.output == layer.node.output)
    node.input[layer.weight_index] = "fed"
    modified.graph.input.append(
        onnx.helper.make_tensor_value_info("fed", onnx.TensorProto.FLOAT, layer.weights.shape)
    )
    return modified


def run_runtime_sweep(
    model: onnx.ModelProto,
    images: np.ndarray,
    labels: np.ndarray,
    layers: Sequence[Layer],
    factors: Sequence[float],
    batch_size: int,
    feeds_weights: bool,
) -> list[float]:
    """Run the Gaussian sweep with one session per point, or with `feeds_weights` one per layer."""
    random, accuracy = np.random.default_rng(0), []
    for layer in layers:
        weights = layer.weights
        error = weights.mean() + weights.std() * random.standard_normal(weights.shape, np.float32)
        layer_session = (
            OnnxSession(_expose_weights_as_input(model, layer), batch_size) if feeds_weights else None
        )
        for perturbed in (weights + factor * error for factor in factors):
            if layer_session:
                classes = layer_session.classify(images, fed=perturbed)
            else:
                modified = replace_matrix(model, layer, layer.layout.to_matrix(perturbed))
                classes = OnnxSession(modified, batch_size).classify(images)
            accuracy.append(float(np.mean(classes == labels)))
    return accuracy


def build_pcm_config(periphery: dict[str, float] = PERIPHERY) -> Any:
    """Return aihwkit's torch tiles, one per layer, with its PCM model and global drift compensation."""
    from aihwkit.inference import GlobalDriftCompensation, PCMLikeNoiseModel
    from aihwkit.simulator.configs import TorchInferenceRPUConfig
    from aihwkit.simulator.parameters.enums import BoundManagementType

    config = TorchInferenceRPUConfig()
    config.noise_model, config.drift_compensation = PCMLikeNoiseModel(), GlobalDriftCompensation()
    config.mapping.weight_scaling_omega, config.mapping.max_input_size = 1.0, 0
    config.mapping.max_output_size = 0
    forward = config.forward
    forward.inp_res, forward.out_res = (1 / (2 ** periphery[name] - 2) for name in ("dac_bits", "adc_bits"))
    forward.out_bound, forward.out_noise = periphery["adc_bound"], periphery["output_noise"]
    forward.bound_management = BoundManagementType.NONE
    return config


class Aihwkit:
    """The bundled LeNet on aihwkit's torch tiles, with its PCM model and global drift compensation."""

    def __init__(self, model: onnx.ModelProto, periphery: dict[str, float] = PERIPHERY) -> None:
        import torch
        from aihwkit.nn.conversion import convert_to_analog
        from torch import nn

        self._config, self._convert = build_pcm_config(periphery), convert_to_analog
        self._digital = nn.Sequential(
            *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
        )
        modules = [module for module in self._digital if hasattr(module, "weight")]
        for module, layer in zip(modules, list_layers(model), strict=True):
            module.weight.data = torch.tensor(layer.matrix).reshape(module.weight.shape)
            module.bias.data = torch.tensor(layer.bias, dtype=torch.float32)

    def program_network(self) -> Any:
        network = self._convert(self._digital, self._config).eval()
        network.program_analog_weights()
        return network

    @staticmethod
    def classify(
        network: Any, images: np.ndarray, time: float, batch_size: int = 32, use_intra_op: bool = False
    ) -> np.ndarray:
        """Classify `time` seconds after programming, with intra-op threads or one thread per batch."""
        import torch

        def classify_batch(batch_images: np.ndarray) -> np.ndarray:
            torch.set_num_threads(get_thread_count() if use_intra_op else 1)
            with torch.inference_mode():
                return network(torch.from_numpy(batch_images)).argmax(1).numpy()

        network.drift_analog_weights(time)
        worker_count = 1 if use_intra_op else get_thread_count()
        return classify_in_batches(classify_batch, images, batch_size, worker_count)

    def measure_accuracy(self, images: np.ndarray, labels: np.ndarray, time: float) -> float:
        """Measure one new programming. Batches run serially, so that PyTorch's seed fixes the noise."""
        classes = self.classify(self.program_network(), images, time, 64, use_intra_op=True)
        return float(np.mean(classes == labels))


def build_resnet18() -> onnx.ModelProto:
    """Build timm's resnet18.a1_in1k from Hugging Face, with its batch norms as nodes."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    tensors = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes = []

    def add_node(kind: str, name: str, *inputs: str, **attributes: object) -> str:
        nodes.append(onnx.helper.make_node(kind, inputs, [f"{name}.output"], name, **attributes))
        return f"{name}.output"

    def add_convolution(source: str, name: str, norm: str, stride: int = 1) -> str:
        pads = [tensors[f"{name}.weight"].shape[-1] // 2] * 4
        product = add_node("Conv", name, source, f"{name}.weight", pads=pads, strides=[stride] * 2)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add_node("BatchNormalization", norm, product, *(f"{norm}.{part}" for part in parts))

    stem = add_node("Relu", "act1", add_convolution("images", "conv1", "bn1", 2))
    trunk = add_node("MaxPool", "maxpool", stem, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        has_downsample = f"{block}.downsample.0.weight" in tensors
        product = add_convolution(trunk, f"{block}.conv1", f"{block}.bn1", 1 + has_downsample)
        inner = add_node("Relu", f"{block}.act1", product)
        branch = add_convolution(inner, f"{block}.conv2", f"{block}.bn2")
        shortcut = (
            add_convolution(trunk, f"{block}.downsample.0", f"{block}.downsample.1", 2)
            if has_downsample
            else trunk
        )
        trunk = add_node("Relu", f"{block}.act2", add_node("Add", f"{block}.add", branch, shortcut))
    features = add_node("Flatten", "flatten", add_node("GlobalAveragePool", "pool", trunk))
    scores = add_node("Gemm", "fc", features, "fc.weight", "fc.bias", transB=1)
    graph = onnx.helper.make_graph(
        nodes,
        "resnet18",
        [onnx.helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [onnx.helper.make_tensor_value_info(scores, onnx.TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in tensors.items() if array.ndim],
    )
    return onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)])
