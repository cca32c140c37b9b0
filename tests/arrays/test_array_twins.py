"""`calibrate` on arrays whose errors are written in this file, and on `sim:crossbar`."""

from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

import hwnoise as hw

STORED = Path(__file__).parent / "stored"
SHAPE = (8, 12)


class SyntheticArray:
    def __init__(self, write=0.0, read=0.0, gain=0.0, crosstalk=0.0, saturation=0.0, stuck=(), common=0.0):
        self.random, self.errors = np.random.default_rng(0), locals()
        self.gains = 1 + gain * self.random.normal(size=SHAPE)

    def program_levels(self, levels):
        errors, noise = self.errors, self.random.uniform(-1.7, 1.7, SHAPE)
        self.levels = self.gains * levels + errors["write"] * noise * (0.5 + np.abs(levels))
        self.levels += errors["common"] * self.random.normal()
        self.levels[1:] += errors["crosstalk"] * levels[:-1]
        for cell in errors["stuck"]:
            self.levels[cell] = 1.0

    def multiply_inputs(self, inputs):
        outputs = inputs @ self.levels.T
        outputs -= self.errors["saturation"] * outputs**3
        return outputs + self.errors["read"] * self.random.normal(size=outputs.shape) * (
            0.5 + np.abs(outputs)
        )

    def open_device(self, **settings):
        return hw.crossbar_from_callables(
            self.program_levels, self.multiply_inputs, SHAPE, seed=1, **settings
        )


def measure_product_error(device, count):
    random, squares = np.random.default_rng(1), []
    for _ in range(count):
        weights, inputs = random.normal(size=(15, 30)), random.normal(size=(20, 30))
        squares.append(
            np.mean((hw.program_matrix(device, weights).multiply_inputs(inputs) - inputs @ weights.T) ** 2)
        )
    return np.sqrt(np.mean(squares))


@pytest.mark.parametrize("signed_weights", [True, False])
@pytest.mark.parametrize(
    "errors",
    [
        {"write": 0.03},
        {"read": 0.05},
        {"gain": 0.1, "write": 0.01},
        {"crosstalk": 0.05, "read": 0.005},
        {"saturation": 0.01, "read": 0.002},
        {"stuck": [(1, 2), (7, 0)], "write": 0.02, "read": 0.02},
    ],
    ids=str,
)
def test_twin_predicts_the_error_of_other_weights(tmp_path, errors, signed_weights):
    with SyntheticArray(**errors).open_device(signed_weights=signed_weights) as device:
        calibration = hw.calibrate(device, programmings=48)
        twin = hw.open_device(calibration.save(tmp_path / "twin.toml"), seed=1)
        assert measure_product_error(twin, 12) == pytest.approx(measure_product_error(device, 12), rel=0.05)
    assert calibration.stuck_cells == errors.get("stuck", [])
    assert calibration.verdict == "fits"


def test_exact_array_has_an_exact_twin(tmp_path):
    with SyntheticArray().open_device(mapping="offset", signed_weights=False, signed_inputs=False) as device:
        twin = hw.open_device(hw.calibrate(device).save(tmp_path / "twin.toml"))
    assert twin.mapping.mapping == "offset"
    assert measure_product_error(twin, 1) < 1e-6


def test_correlated_write_errors_are_not_a_fit():
    with SyntheticArray(common=0.03, write=0.005).open_device() as device:
        calibration = hw.calibrate(device)
    assert calibration.verdict == "no-fit"
    assert "correlated" in calibration.notes[0]


def test_array_that_ignores_its_levels_has_no_twin(tmp_path):
    random = np.random.default_rng(0)
    with hw.crossbar_from_callables(len, lambda inputs: random.normal(size=inputs.shape), (4, 4)) as device:
        calibration = hw.calibrate(device, out=tmp_path / "run.h5")
    assert calibration.complete
    with pytest.raises(hw.InputError, match="do not follow the programmed levels"):
        calibration.save(tmp_path / "twin.toml")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"vectors": 10}, "at least 26"), ({"dark": 0.1}, "dark"), ({"levels": 9}, "programmings")],
)
def test_invalid_plan_is_refused(settings, message):
    with SyntheticArray().open_device() as device, pytest.raises(hw.InputError, match=message):
        hw.calibrate(device, **settings)


def test_stored_files_open():
    twin = hw.open_device(STORED / "array_twin.toml", seed=1)
    assert twin.crossbar.max_shape == (2, 2)
    assert hw.program_matrix(twin, [[1.0, -0.5]]).multiply_inputs([1.0, 1.0], time=10) == pytest.approx(
        0.5, abs=0.15
    )
    assert twin.pulse_model.create_cells([0.2]).apply_pulses(20) > 0.25
    assert hw.load_run(STORED / "array_calibration.h5").verdict == "fits"
    assert hw.load_run(STORED / "cell_characterisation.h5").model.iv.set_voltage > 0.7
    with pytest.raises(hw.InputError, match="tile_inputs=3 is too large"):
        hw.open_device(STORED / "array_twin.toml", tile_inputs=3)


def test_compare_finds_the_twin_within_five_percent_in_rms_output_error(build_network, tmp_path):
    model, inputs, labels = build_network((12, 8, 4), 64)
    with SyntheticArray(write=0.01, read=0.02, gain=0.03).open_device() as device:
        twin_path = hw.calibrate(device, programmings=48).save(tmp_path / "twin.toml")
        comparison = hw.compare(
            device, twin_path, "analog_inference", model=model, inputs=inputs, targets=labels, runs=5
        )
    assert comparison.settings["figure"] == "rms output error"
    assert comparison.measured.value > 0.01
    assert abs(comparison.difference.value) < 0.05


def test_output_error_is_relative_to_the_spread_of_the_exact_outputs(build_network):
    array = SyntheticArray()
    array.gains *= 0.9
    model, inputs, labels = build_network((6, 3))
    exact = inputs @ numpy_helper.to_array(model.graph.initializer[0])
    with array.open_device() as device:
        run = hw.analog_inference(device, model, inputs, labels, trials=1, measure_error=True)
    assert run.output_error == pytest.approx(0.1 * np.sqrt(np.mean(exact**2)) / exact.std(), rel=1e-4)
