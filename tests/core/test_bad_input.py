"""Bad input gets one sentence that names the cause, and nothing is lost."""

import numpy as np
import pytest
from scipy import sparse

import hwnoise as hw

VALID_MATRICES = {"w_in": np.ones(3), "w_res": np.eye(3)}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("tahn", {}, "Unknown device 'tahn' .did you mean 'tanh'"),
        ("missing.toml", {}, "Cannot read missing.toml"),
        ("linear", {"da": 1}, "did you mean 'd_a'"),
        ("linear", {"d_a": -1}, "d_a must be greater than or equal to 0, not -1"),
        ("linear", {"d_m": float("nan")}, "d_m must be a finite number"),
        ("linear", {"d_a": "loud"}, "d_a must be a valid number"),
        ("linear", {"d_a": True}, "d_a: true and false are not values"),
        ("linear", {"d_a": np.True_}, "d_a: true and false are not values"),
        ("linear", {"adc_range": "0,1"}, "adc_range must be a list in square brackets"),
        ("memristive", {"alpha": 100}, "at most 40"),
        ("optical", {"rin": 150}, "rin must be less than 0"),
        (None, {}, "must be a string or a path"),
        ("linear", {"seed": -1}, "seed must be at least 0"),
        ("linear", {"adc_bits": 0}, "adc_bits must be greater than or equal to 1"),
        ("linear", {"v_pi": 3}, "A linear neuron has no setting v_pi"),
        ("linear", {"guard_slots": 3}, "guard_slots needs layout=multiplexed"),
        ("linear", {"drive_range": (1, -1)}, "from low to high"),
        ("linear", {"transfer": "table", "table_drive": [1, 0], "table_response": [0, 1]}, "must rise"),
        ("linear", {"power": 1e-3}, "Unknown setting of linear 'power'"),
        ("optical", {"power": 1e-3, "d_a": 1e-3}, "d_a is derived from power"),
        ("gaussian", {"d_a": 1e-3}, "Unknown setting of gaussian 'd_a'"),
        ("gaussian", {"averaging": 2}, "has no neurons"),
        ("linear", {"pooling": 0}, "pooling must be greater"),
    ],
)
def test_device(name, settings, message):
    with pytest.raises(hw.InputError, match=message):
        hw.open_device(name, **settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w_in": np.ones(4)}, r"w_in must have shape \(3,\)"),
        ({"w_out": np.ones((2, 3))}, r"w_out must have shape \(3,\)"),
        ({"w_res": np.ones((3, 2))}, "square"),
        ({"w_res": [[1, 2], [3]]}, "rows differ in length"),
        ({"w_res": np.eye(3) * 1j}, "real numbers"),
        ({"w_res": sparse.eye_array(3) * np.nan}, "w_res must be finite"),
        ({"gamma": np.inf}, "gamma must be finite"),
        ({"bias": [1, 2]}, "bias must be a number or"),
        ({"leak": 0}, "leak must be above 0"),
    ],
)
def test_reservoir(changes, message):
    with pytest.raises(hw.InputError, match=message):
        hw.Reservoir(**VALID_MATRICES | changes)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([0, np.nan], {}, "inputs must be finite, but holds NaN at index 1"),
        ([], {}, "inputs is empty"),
        ([0, 9.9e37], {}, "inputs must be below"),
        (np.ma.masked_equal([0, -999], -999), {}, "masked entries"),
        (np.ones((4, 2)), {}, r"inputs must have shape \(steps,\)"),
        ([0], {"repeats": 0}, "repeats must be at least 1"),
        ([0], {"repeats": 2.5}, "repeats must be a valid integer"),
    ],
)
def test_esn_noise_leaves_no_file(inputs, options, message, tmp_path):
    with pytest.raises(hw.InputError, match=message):
        hw.esn_noise(
            hw.open_device("tanh"), hw.Reservoir(**VALID_MATRICES), inputs, out=tmp_path / "run.h5", **options
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "drive", "message"),
    [
        ("optical", [0, 1.2], "1.2 is outside the range -1 to 1"),
        ("tanh", [np.nan], "NaN"),
        ("linear", [1e300], "large"),
    ],
)
def test_drive(name, drive, message):
    with pytest.raises(hw.InputError, match=message):
        hw.open_device(name).neurons.respond(drive)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("esn noise --device nothing", "Unknown device"),
        ("esn noise --device linear --set d_a", "KEY=VALUE"),
        ("esn noise --device linear --set d_a=-1", "d_a must be"),
        ("esn noise --device linear --gamma 1.5", "diverged"),
        ("esn noise --device linear --gamma nan", "gamma must be a finite number"),
        ("esn noise --device linear --neurons 0", "neurons must be at least 1"),
        ("esn noise --device linear --zeta 4", "zeta belongs to the band matrix"),
        ("esn noise --device linear --matrix random --neurons 100000", "exceeds the limit"),
        ("esn noise --device linear --repeats 100000000 --steps 1000000 --record-states", "of memory"),
        ("esn noise --device pcm", "has no neurons"),
        ("esn task narma --device tanh", "did you mean 'narma10'"),
        ("esn task narma10 --device tanh --snr 3", "snr belongs to the channel task"),
        ("esn task santafe --device tanh --train 20000", "too few"),
        ("esn task narma10 --device linear --spectral-radius 3", "diverged"),
        ("esn budget narma10 --device tanh", "no noise to budget"),
        ("esn tolerance narma10 --device sim:optical --limit 1", "use its twin"),
    ],
)
def test_command_line(arguments, message, cli):
    process = cli(*arguments.split())
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr.splitlines()[-1]


def test_an_existing_file_is_not_overwritten(cli, tmp_path):
    (tmp_path / "run.h5").write_text("earlier data")
    process = cli("esn", "noise", "--device", "linear", "--out", tmp_path / "run.h5")
    assert process.returncode == 2
    assert "already exists" in process.stderr
    assert (tmp_path / "run.h5").read_text() == "earlier data"


def test_unknown_experiment_lists_only_runnable_names():
    with pytest.raises(hw.InputError, match=r"choose from analog_inference, .*calibrate") as error:
        hw.sweep("comparison", "linear", {"d_a": [0]})
    assert "calibration_file" not in str(error.value)
