"""A message's advice works when it is followed."""

import numpy as np
import pytest

import hwnoise as hw


def score_top_class(outputs, targets):
    return float(np.mean(np.argmax(outputs, axis=1) == targets))


def test_a_run_that_its_file_describes_fully_advises_the_command(interrupt_after, caplog, tmp_path):
    with interrupt_after(0):
        hw.esn_noise_study(hw.open_device("linear"), neurons=2, steps=3, out=tmp_path / "run.h5")
    assert caplog.messages[-1].endswith("`hwnoise resume` finishes it.")


def test_a_bench_of_functions_advises_passing_the_device(interrupt_after, caplog, tmp_path):
    def open_bench():
        state = {}
        return hw.bench_from_callables(
            lambda level: state.update(level=level),
            lambda: state["level"],
            limits=(-1, 1),
            drive=(-1, 1),
            slot_time=1e-4,
        )

    with open_bench() as bench, interrupt_after(0):
        hw.esn_noise_study(bench, neurons=2, steps=3, repeats=2, out=tmp_path / "run.h5")
    assert caplog.messages[-1].endswith("hwnoise.resume(path, device=...) in Python finishes it.")
    with open_bench() as bench:
        assert hw.resume(tmp_path / "run.h5", device=bench).complete


def test_a_metric_function_advises_passing_it_again(interrupt_after, caplog, tmp_path):
    images, labels = hw.load_images(None)
    options = {
        "metric": score_top_class,
        "factors": [1],
        "trials": 2,
        "layers": 0,
        "out": tmp_path / "run.h5",
    }
    with interrupt_after(1):
        hw.weight_sweep(
            hw.open_device("gaussian"),
            hw.bundled_lenet(),
            hw.black_on_white(images[:4]),
            labels[:4],
            **options,
        )
    assert caplog.messages[-1].endswith("hwnoise.resume(path, metric=...) in Python finishes it.")
    assert hw.resume(tmp_path / "run.h5", metric=score_top_class).complete


def test_the_node_count_of_a_virtual_bench_is_swept_as_a_device_setting():
    settings = {"inputs": np.linspace(0, 1, 10)}
    with pytest.raises(hw.InputError, match=r"but it is 3; .* swept as device\.node_count"):
        hw.sweep("record_states", "sim:electrodes", {"node_count": [3, 5]}, settings=settings)
    # Five nodes need a second oscilloscope.
    sweep = hw.sweep("record_states", "sim:electrodes", {"device.node_count": [3, 5]}, settings=settings)
    assert sweep.nodes.tolist() == [3, 5]
