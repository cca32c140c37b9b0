"""An ONNX graph with validated images, and the choice of its engine."""

from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.inference.engines.base import Engine, split_range
from hwnoise.inference.engines.chain import MAX_FEATURE_COUNT, ChainEngine
from hwnoise.inference.engines.chain_plan import plan_chain
from hwnoise.inference.engines.map_kernels import select_map_kernels
from hwnoise.inference.engines.probe import Probe, build_feed
from hwnoise.inference.engines.split import SplitEngine
from hwnoise.inference.graph import Graph, ModelSource, Session, load_model
from hwnoise.inference.images import validate_images
from hwnoise.inference.layers import Layer, find_layers
from hwnoise.inference.metrics import predict_classes

_LABEL_BATCH_SIZE = 256


def classify(model: ModelSource, images: ArrayLike) -> Array:
    """Return the class that the exact model gives each image, computed as in the experiments.

    The model needs no layer that could be perturbed. A model whose only output is a label, or that ends in a
    classifier of the ai.onnx.ml domain, returns its labels.

    Parameters
    ----------
    model : str, path-like or onnx.ModelProto
        A classifier with one input.
    images : array_like
        The model's input, with the images along the first axis. `prepare_images` can scale them.

    Returns
    -------
    numpy.ndarray
        One class for each image.

    Raises
    ------
    InputError
        If the model cannot be read or is not a classifier, or the images do not fit it.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> digits, labels = hw.load_images(None)
    >>> images, labels = hw.black_on_white(digits[::20]), labels[::20]
    >>> bool(np.mean(hw.classify(hw.bundled_lenet(), images) == labels) > 0.9)
    True
    """
    graph = Graph(load_model(model))
    network = Network(graph, images)
    if network.outputs_labels:
        return _compute_labels(graph, network.images)
    return predict_classes(network.build_engine().compute_scores(network.images))


def _compute_labels(graph: Graph, images: Array) -> Array:
    session = Session(graph, graph.nodes, [graph.score_name])
    batch_size = next(iter(graph.input_shape), None) or min(len(images), _LABEL_BATCH_SIZE)
    feeds = (build_feed(graph, images[block], batch_size) for block in split_range(len(images), batch_size))
    labels = [np.ravel(session.run(feed)[graph.score_name]) for feed in feeds]
    if len(labels[0]) != batch_size:
        raise InputError(f"The model is not a classifier: {batch_size} images give {len(labels[0])} labels.")
    return np.concatenate(labels)[: len(images)]


class Network:
    """With `layers`, `images` are already validated, and are records if the graph has several inputs."""

    def __init__(
        self,
        model: onnx.ModelProto | Graph,
        images: ArrayLike,
        layers: list[Layer] | None = None,
        is_classifier: bool = True,
    ) -> None:
        self.graph = model if isinstance(model, Graph) else Graph(model)
        self.layers = find_layers(self.graph) if layers is None else layers
        self.images = validate_images(self.graph, images) if layers is None else np.asarray(images)
        self._probe = Probe(self.graph, self.layers, self.images, is_classifier)
        self._supports_chain = is_classifier and len(self.graph.inputs) == 1
        self.first_scores, self.outputs_labels = self._probe.first_scores, self._probe.outputs_labels

    def count_multiplications(self) -> list[int]:
        """Return each layer's number of multiplications per image."""
        return self._probe.count_multiplications(self.layers)

    def build_engine(self, modified_indices: Sequence[int] = (), image_count: int | None = None) -> Engine:
        """Return the fastest engine that supports modifying the layers at `modified_indices`."""
        probe = self._probe
        fits_cache = probe.max_feature_count <= MAX_FEATURE_COUNT
        if (
            self._supports_chain
            and fits_cache
            and (plan := plan_chain(self.graph, self.layers, probe.shapes))
        ):
            chain = ChainEngine(plan)
            # This rejects a model with a single score, or with values that float32 cannot represent.
            if probe.matches_scores(self.images[:2], chain.compute_scores(self.images[:2])):
                return chain
        images = self.images[:image_count]
        kernels = select_map_kernels(self.graph, self.layers, probe, len(images), 1 + len(modified_indices))
        return SplitEngine(self.graph, self.layers, modified_indices, probe, images, kernels)
