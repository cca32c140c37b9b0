"""The selection of the layers to keep digital."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import hwnoise as hw
from hwnoise.experiments.weights.digital_layers import count_steps, search_digital_layers


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 99), st.integers(0, 20)), min_size=1, max_size=12), st.integers(0, 60)
)
def test_the_search_meets_the_limit_with_no_spare_layer(layers, limit):
    (sizes, losses), calls = zip(*layers, strict=True), []

    def is_acceptable(digital):
        calls.append(digital)
        return sum(loss for index, loss in enumerate(losses) if index not in digital) <= limit

    digital = search_digital_layers(sizes, is_acceptable, lambda index: calls.append(index) or losses[index])
    assert len(calls) <= count_steps(len(layers))
    assert is_acceptable(digital)
    assert not any(is_acceptable(digital - {index}) for index in digital)


@pytest.fixture(scope="module")
def problem(model_builder, run_onnx_runtime):
    """Three layers. One outlier sets the full scale of the second, so its other weights round to zero."""
    net = model_builder((8,)).append_dense(8, 8)
    weights = net.random.normal(0, 0.3, (9, 8)).astype(np.float32)
    weights[8, 0] = 500
    net.append_node("Gemm", net.add_constant(weights), transB=1)
    head = net.random.normal(0, 0.3, (4, 9)).astype(np.float32) * (np.arange(9) < 8)
    model, inputs = (
        net.append_node("Gemm", net.add_constant(head), transB=1).build_model(),
        net.draw_images(50),
    )
    return model, inputs, run_onnx_runtime(model, inputs)


def select_layers(problem, loss):
    device = hw.open_device("generic", weight_bits=8, seed=1)
    return hw.select_digital_layers(device, *problem, metric="mse", loss=loss, trials=2)


def test_only_the_sensitive_layer_stays_digital(problem):
    selection = select_layers(problem, 0.01)
    assert (selection.digital_layers, selection.analog_layers) == (["gemm1"], ["gemm0", "gemm2"])
    assert selection.analog_fraction == pytest.approx(100 / 172) == selection.weight_coverage
    assert selection.exact_weights == ["gemm1"]
    device = hw.open_device("generic", weight_bits=8, seed=2)
    check = hw.analog_inference(device, *problem, metric="mse", layers=selection.analog_layers, times=0)
    assert selection.score.value == pytest.approx(check.scores.mean(), rel=1e-3)
    assert selection.score.value < 0.01 < selection.scores[0, 0]


def test_a_loose_limit_keeps_no_layer_digital_and_a_strict_one_all(problem):
    assert select_layers(problem, 1e6).digital_layers == []
    selection = select_layers(problem, 1e-11)
    assert selection.analog_layers == []
    assert "No analog layer" in selection.notes[-1]


def test_the_selection_can_be_swept_and_has_a_command(problem, cli, tmp_path):
    fixed = dict(zip(("model", "inputs", "targets"), problem, strict=True)) | {"metric": "mse", "loss": 0.01}
    sweep = hw.sweep("select_digital_layers", "generic", {"weight_bits": [8, 20]}, settings=fixed, workers=1)
    assert sweep.analog_fraction.tolist() == pytest.approx([100 / 172, 1])
    model, data = tmp_path / "model.onnx", tmp_path / "data.npz"
    model.write_bytes(problem[0].SerializeToString())
    np.savez(data, inputs=problem[1], targets=problem[2])
    options = ["--metric=mse", "--loss=0.01", "--device=generic", "--set=weight_bits=8", "--json"]
    assert json.loads(cli("digital", model, "--data", data, *options).stdout)["digital_layers"] == ["gemm1"]


def test_a_stored_selection_for_a_module_loads():
    selection = hw.load_run(Path(__file__).parent / "stored" / "select_digital_layers.h5")
    assert (selection.metric, selection.digital_layers) == ("mse", ["1.weight"])
    assert "1.weight" in str(selection)


def test_a_bench_is_refused(problem, interruptible_device):
    with pytest.raises(hw.InputError, match="needs an emulator or a twin"):
        hw.select_digital_layers(interruptible_device, *problem, metric="mse")
