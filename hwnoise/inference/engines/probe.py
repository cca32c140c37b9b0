"""Runs small batches through the entire model in ONNX Runtime, for tensor shapes and reference scores."""

import math

import numpy as np
from onnx import helper

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.inference.engines.chain_plan import POOL_OPS, RESHAPE_OPS
from hwnoise.inference.graph import Graph, Session, Tensors
from hwnoise.inference.layers import Layer
from hwnoise.inference.weight_uses import get_first_output

_LABEL_DTYPES = ("int64", "int32", "object")


def build_feed(graph: Graph, images: Array, batch_size: int) -> Tensors:
    """Return the graph's input with exactly `batch_size` images, repeating `images` if there are fewer."""
    padded = images if len(images) == batch_size else np.resize(images, (batch_size, *images.shape[1:]))
    if padded.dtype.names is None:
        return {graph.input_name: graph.cast_precision(np.ascontiguousarray(padded, graph.input_dtype))}
    fields = {name: graph.cast_precision(np.ascontiguousarray(padded[name])) for name in graph.inputs}
    # An input that is declared as a scalar has the same value in every record.
    return {
        name: values[0, ...] if name in graph.scalar_inputs else values for name, values in fields.items()
    }


def _extract_class_scores(graph: Graph, tensors: Tensors, batch_size: int) -> Array:
    """Return a batch's scores as [image, class]. A single score is paired with the model's threshold."""
    shape = np.shape(output := tensors[graph.score_name])
    image_shape = shape[1:] if shape[:1] == (batch_size,) else shape
    if (batch_size > 1 and shape[:1] != (batch_size,)) or sum(size > 1 for size in image_shape) > 1:
        raise InputError(f"The model is not a classifier: {batch_size} images give scores of shape {shape}.")
    scores = np.reshape(output, (batch_size, -1))
    return np.hstack([np.full(scores.shape, graph.threshold), scores]) if scores.shape[1] == 1 else scores


class Probe:
    def __init__(self, graph: Graph, layers: list[Layer], images: Array, is_classifier: bool) -> None:
        self._graph, self._is_classifier = graph, is_classifier
        uses = [tied.use for layer in layers for tied in layer.uses]
        tensors = {name for use in uses for name in (use.input_name, get_first_output(use.node))}
        tensors |= {node.output[0] for node in graph.nodes if node.op_type in RESHAPE_OPS + POOL_OPS}
        self._queries = {name: f"{name}/probed_shape" for name in {graph.input_name, *tensors}}
        declared = next((shape[0] for _, shape in graph.inputs.values() if shape and shape[0]), None)
        try:
            self._infer_shapes(images, declared or 2)
        except InputError:
            if declared:
                raise
            self._infer_shapes(images, 1)  # some exporters declare a dynamic batch axis but hard-code 1
        self.has_static_batch = bool(declared) or self.batch_size == 1
        """Whether the graph's constants may contain the batch size."""

    def _infer_shapes(self, images: Array, batch_size: int) -> None:
        graph, self.batch_size = self._graph, batch_size
        queries = [helper.make_node("Shape", [name], [query]) for name, query in self._queries.items()]
        output_names = [graph.score_name, *self._queries.values()]
        self._session = Session(graph, graph.nodes + queries, output_names, optimize=False)
        outputs = self._session.run(build_feed(graph, images[:batch_size], batch_size))
        self.shapes = {name: tuple(outputs[query].tolist()) for name, query in self._queries.items()}
        self.max_feature_count = max(batch_size, *map(math.prod, self.shapes.values())) // batch_size
        """The maximum element count per image among the tensors in `shapes`."""
        scores = np.asarray(outputs[graph.score_name])
        self.outputs_labels = scores.size == batch_size and scores.dtype.name in _LABEL_DTYPES
        """Whether the model outputs one class label per image, and no scores."""
        self.first_scores = scores if self.outputs_labels else self.extract_scores(outputs, batch_size)[:1]

    def count_multiplications(self, layers: list[Layer]) -> list[int]:
        """Return each layer's number of multiplications per image."""
        return [
            sum(math.prod(self.shapes[get_first_output(use.node)]) * use.shape[1] for use, *_ in layer.uses)
            // self.batch_size
            for layer in layers
        ]

    def extract_scores(self, tensors: Tensors, batch_size: int) -> Array:
        """Return a classifier's scores as [image, class], and any other output with its shape unchanged."""
        if self._is_classifier:
            return _extract_class_scores(self._graph, tensors, batch_size)
        output = np.asarray(tensors[self._graph.score_name])
        if output.shape[:1] != (batch_size,) and batch_size > 1:
            raise InputError(
                f"The model's output must have the samples along its first axis, but {batch_size} samples "
                f"give the shape {output.shape}."
            )
        output = output if output.shape[:1] == (batch_size,) else output[None]
        return output - self._graph.threshold if self._graph.threshold else output

    def matches_scores(self, images: Array, scores: Array) -> bool:
        """Return whether `scores` matches ONNX Runtime on the first and last image, to 0.1% of the peak."""
        for index in {0, len(images) - 1}:
            outputs = self._session.run(build_feed(self._graph, images[index : index + 1], self.batch_size))
            expected = self.extract_scores(outputs, self.batch_size)[0]
            actual, tolerance = scores[index], 1e-3 * float(np.abs(expected).max())
            if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=0, atol=tolerance):
                return False
        return True
