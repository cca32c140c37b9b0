"""`crossbar_from_callables`, against an array that is written in this file."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import hwnoise as hw


class FakeArray:
    def __init__(self, fail_at=None, distort=lambda levels: levels):
        self.writes, self.read_count, self.switch_states = [], 0, []
        self.fail_at, self.distort, self.levels = fail_at, distort, np.zeros((3, 4))

    def program_levels(self, levels):
        self.writes.append(levels.tobytes())
        self.levels = self.distort(levels)

    def multiply_inputs(self, inputs):
        self.read_count += 1
        if self.read_count == self.fail_at:
            raise KeyboardInterrupt
        return inputs @ self.levels.T

    def open_device(self, **options):
        options = {"shape": (3, 4), "seed": 1, "switch": self.switch_states.append, **options}
        return hw.crossbar_from_callables(self.program_levels, self.multiply_inputs, **options)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 8), st.integers(1, 10), st.booleans(), st.booleans(), st.integers(1, 6))
def test_product_of_any_shape_is_exact(output_count, input_count, signed_weights, signed_inputs, batch_size):
    random, array = np.random.default_rng(input_count), FakeArray()
    weights, inputs = random.normal(size=(output_count, input_count)), random.normal(size=(5, input_count))
    with array.open_device(
        signed_weights=signed_weights, signed_inputs=signed_inputs, batch_size=batch_size
    ) as device:
        np.testing.assert_allclose(
            hw.program_matrix(device, weights).multiply_inputs(inputs), inputs @ weights.T, atol=1e-12
        )
    assert len(array.writes) == -(-output_count // 3) * -(-input_count // 4) * (1 if signed_weights else 2)
    assert signed_weights or np.frombuffer(b"".join(array.writes)).min() >= 0
    assert array.switch_states[-2:] == [True, False]


def test_estimate_precedes_the_writes_and_every_reading_is_logged(build_network, tmp_path, caplog):
    array, messages = FakeArray(), []
    array.distort = lambda levels: messages.append(caplog.text) or levels
    with array.open_device(write_time=2.0) as device:
        run = hw.analog_inference(device, *build_network(), trials=2, out=tmp_path / "run.h5")
    assert "10 tile writes (72 cells), about 20 s" in messages[0]
    assert run.accuracy.min() == 1
    log = hw.read_array_log(run.path)
    assert log.write_count == len(array.writes) == 10
    assert len(list(log.iterate_operations("read"))) == array.read_count


@pytest.mark.parametrize("fail_at", [1, 2, 5, 10, 13, 20])
def test_resume_writes_nothing_twice(build_network, tmp_path, fail_at):
    array, path = FakeArray(fail_at), tmp_path / "run.h5"
    with array.open_device() as device:
        with pytest.raises(KeyboardInterrupt):
            hw.analog_inference(device, *build_network(), trials=2, out=path)
        assert array.switch_states[-1] is False
    with array.open_device(seed=2) as device:
        assert hw.resume(path, device).accuracy.min() == 1
    assert len(array.writes) == 10


@pytest.mark.parametrize("fail_at", [1, 2])
def test_resume_rewrites_only_a_tile_that_the_array_lost(build_network, tmp_path, fail_at):
    array, path = FakeArray(fail_at), tmp_path / "run.h5"
    with array.open_device() as device, pytest.raises(KeyboardInterrupt):
        hw.analog_inference(device, *build_network(), trials=1, out=path)
    array.levels = np.zeros((3, 4))
    with array.open_device() as device:
        run = hw.resume(path, device)
    assert (len(array.writes), run.accuracy.min(), run.notes) == (6, 1, [])
    assert any("written again" in text for _, text in run.record.events)


def test_new_run_does_not_replay_the_log_of_a_deleted_run(build_network, tmp_path):
    array, path = FakeArray(), tmp_path / "run.h5"
    for _ in range(2):
        with array.open_device() as device:
            hw.analog_inference(device, *build_network(), trials=1, out=path)
        path.unlink()
    assert (len(array.writes), hw.read_array_log(path).write_count) == (10, 5)


def test_write_verify_corrects_a_gain_error_and_a_stuck_cell_is_logged():
    is_stuck = np.arange(12).reshape(3, 4) == 6
    weights = np.linspace(-0.6, 0.8, 12).reshape(3, 4)
    weights[1, 2] = 1.0
    for options in ({}, {"verify_tolerance": 0.01}):
        with FakeArray(distort=lambda levels: np.where(is_stuck, 0, 0.9 * levels)).open_device(
            **options
        ) as device:
            matrix = hw.program_matrix(device, weights)
            errors = np.abs(matrix.read_weights() - weights)[~is_stuck]
        assert errors.max() <= 0.01 if options else errors.max() == pytest.approx(0.08)
        assert "[1, 2] missed its level" in matrix.note
        assert hw.read_array_log(device).tabulate_faults()[["output", "input"]].to_numpy().tolist() == [
            [1, 2]
        ]


@pytest.mark.parametrize(
    ("result", "message"),
    [(np.zeros(3), r"shape \(3,\)"), (np.full((4, 3), np.nan), "NaN"), (None, "real numbers")],
)
def test_invalid_result_of_multiply_is_an_error_and_switches_off(result, message):
    states = []
    device = hw.crossbar_from_callables(len, lambda inputs: result, (3, 4), switch=states.append)
    with device, pytest.raises(hw.InstrumentError, match=message):
        hw.program_matrix(device, np.ones((3, 4))).multiply_inputs(np.ones(4))
    assert states[-2:] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile_inputs": 5}, "tile_inputs=5 is too large"),
        ({"shape": (0, 4)}, "shape"),
        ({"batchsize": 3}, "batch_size"),
    ],
)
def test_invalid_setting_is_refused(options, message):
    with pytest.raises(hw.InputError, match=message):
        FakeArray().open_device(**options)
