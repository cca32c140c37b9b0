import contextlib
import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from hwnoise.device.keys import KeySource
from hwnoise.virtual.crossbar import connect_array, serve_array


@pytest.fixture
def open_array():
    """Return a function that serves a virtual array, and returns its device and its instruments."""
    with contextlib.ExitStack() as stack:

        def connect_virtual_array(seed=1, **settings):
            bench = stack.enter_context(
                serve_array("sim:crossbar", KeySource(seed), {"shape": (3, 4), **settings})
            )
            return stack.enter_context(connect_array("sim:crossbar", bench, KeySource(seed))), bench

        yield connect_virtual_array


@pytest.fixture(scope="session")
def build_network():
    """Return a function that builds a dense ReLU network, its inputs, and its own predictions as labels."""

    def build_dense_network(sizes=(6, 4, 3), image_count=12):
        random, nodes, weights = np.random.default_rng(0), [], []
        images = random.normal(size=(image_count, sizes[0])).astype(np.float32)
        values, name = images, "x"
        for index, shape in enumerate(itertools.pairwise(sizes)):
            if index:
                nodes.append(helper.make_node("Relu", [name], [name := f"relu{index}"]))
                values = values.clip(0)
            matrix = random.normal(size=shape).astype(np.float32)
            weights.append(numpy_helper.from_array(matrix, f"w{index}"))
            nodes.append(
                helper.make_node("MatMul", [name, f"w{index}"], [name := f"y{index}"], f"dense{index}")
            )
            values = values @ matrix
        ports = [
            [helper.make_tensor_value_info(port, TensorProto.FLOAT, ["n", size])]
            for port, size in (("x", sizes[0]), (name, sizes[-1]))
        ]
        graph = helper.make_graph(nodes, "dense", *ports, weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        return model, images, values.argmax(axis=1)

    return build_dense_network
