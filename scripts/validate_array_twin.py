"""Compare a small network on `sim:crossbar` with its twin. Arguments are device settings as KEY=VALUE."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import hwnoise as hw
from hwnoise.cli.options import parse_settings

SIZES, INPUT_COUNT, RUN_COUNT = (6, 4, 3), 64, 12


def main() -> None:
    random = np.random.default_rng(0)
    inputs, first, second = (
        random.normal(size=shape).astype(np.float32)
        for shape in ((INPUT_COUNT, SIZES[0]), SIZES[:2], SIZES[1:])
    )
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "first"], ["sums"], "hidden"),
            helper.make_node("Relu", ["sums"], ["activations"]),
            helper.make_node("MatMul", ["activations", "second"], ["y"], "output"),
        ],
        "dense",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", SIZES[0]])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", SIZES[-1]])],
        [numpy_helper.from_array(first, "first"), numpy_helper.from_array(second, "second")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    labels = ((inputs @ first).clip(0) @ second).argmax(axis=1)
    with (
        hw.open_device(
            "sim:crossbar", **{"seed": 1, "shape": (3, 4)} | parse_settings(sys.argv[1:])
        ) as bench,
        tempfile.TemporaryDirectory() as directory,
    ):
        twin_path = hw.calibrate(bench).save(Path(directory) / "twin.toml")
        print(
            hw.compare(
                bench,
                twin_path,
                "analog_inference",
                model=model,
                inputs=inputs,
                targets=labels,
                runs=RUN_COUNT,
            )
        )


if __name__ == "__main__":
    main()
