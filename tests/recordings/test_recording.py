"""`Recording`, and its loading from files and directories."""

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from scipy.io import savemat

import hwnoise as hw
from hwnoise.experiments.recordings.input_structure import find_period

INPUTS = np.random.default_rng(2).uniform(-1, 1, 12).round(4)
STATES = np.random.default_rng(3).normal(size=(12, 3)).round(4)


def write_table(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def assert_content(recording, inputs=INPUTS, states=STATES):
    np.testing.assert_allclose(recording.inputs, inputs[:, None])
    np.testing.assert_allclose(recording.states, states.reshape(-1, *states.shape[-2:]))


def test_states_are_a_read_only_view():
    states = STATES.astype(np.float32)
    recording = hw.Recording(INPUTS, states)
    assert recording.states.shape == (1, 12, 3)
    assert np.shares_memory(recording.states, states)
    assert states.flags.writeable
    assert not recording.states.flags.writeable


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"states": STATES[1:]}, "inputs has 12 steps, but states has 11"),
        ({"states": STATES.T}, "node axis must be last"),
        ({"states": np.where(np.eye(12, 3, -4), np.nan, STATES)}, "NaN at index 4, 0"),
        ({"states": np.ma.masked_greater(STATES, 1)}, "masked"),
        ({"states": [[1, 2], [3]]}, "differ in length"),
        ({"states": np.where(np.eye(12, 3, -4), 9.9e37, STATES)}, r"overload value .* \(4, 0\)"),
        ({"period": 5}, "do not repeat with period=5"),
        ({"period": 7}, "requires 14 steps"),
        ({"node_names": ["a"]}, "node_names must have 3 entries"),
    ],
)
def test_invalid_content_is_rejected(arguments, message):
    with pytest.raises(hw.InputError, match=message):
        hw.Recording(**{"inputs": INPUTS, "states": STATES} | arguments)


@given(period=st.integers(3, 40), cycle_count=st.integers(4, 9), repeat_count=st.integers(1, 3))
def test_a_period_is_detected_and_folded(period, cycle_count, repeat_count):
    steps = np.arange(period * cycle_count + 2)
    states = np.broadcast_to(steps[:, None], (repeat_count, len(steps), 2))
    recording = hw.Recording(np.sin(2 * np.pi * steps / period), states)
    assert find_period(recording) == period
    folded = recording.assign_period(period).fold_periods(washout=1)
    assert folded.states.shape == (repeat_count * cycle_count, period, 2)
    assert folded.states[1, 2, 0] == 1 + period + 2


@pytest.mark.parametrize("inputs", [np.arange(500.0), np.ones(500), np.sin(np.arange(500) ** 1.1 / 10)])
def test_aperiodic_inputs_have_no_period(inputs):
    assert find_period(hw.Recording(inputs, inputs)) is None


def test_a_table_with_conventional_names_needs_no_options(tmp_path):
    nodes = {f"x{index} (mV)": column for index, column in enumerate(STATES.T)}
    path = write_table(tmp_path / "run.csv", time=np.arange(12) / 4, input=INPUTS, target=-INPUTS, **nodes)
    assert_content(recording := hw.load_recording(path))
    assert (recording.state_unit, recording.step_time, list(recording.targets)) == ("mV", 0.25, ["target"])


def test_ambiguous_columns_are_named_and_a_pattern_selects_them(tmp_path):
    columns = {f"{n}_V[V]": column for n, column in enumerate([INPUTS, *STATES.T])}
    path = write_table(tmp_path / "run.csv", **columns, **{f"{n}_I[A]": INPUTS**2 for n in range(3)})
    with pytest.raises(hw.InputError, match=r"Set inputs.*'0_V\[V\]'.*'2_I\[A\]'"):
        hw.load_recording(path)
    with pytest.raises(hw.InputError, match=r"Set states.*'1_V\[V\]'.*'2_I\[A\]'"):
        hw.load_recording(path, inputs="0_V[V]")
    assert_content(hw.load_recording(path, inputs="0_V[V]", states="*_V[V]"))


@pytest.mark.parametrize("cell", ["", "nan", "9.9e37", "1.2x"])
def test_a_defective_cell_is_located(tmp_path, cell):
    lines = ["input,a,b,c", *(",".join(map(str, row)) for row in np.c_[INPUTS, STATES])]
    lines[6] = f"0.1,0.2,{cell},0.3"
    (path := tmp_path / "run.csv").write_text("\n".join(lines))
    with pytest.raises(hw.InputError, match="line 7"):
        hw.load_recording(path)


def test_rows_in_reverse_order_are_rejected(tmp_path):
    path = write_table(tmp_path / "run.csv", time=np.arange(12.0)[::-1], input=INPUTS, a=STATES[:, 0])
    with pytest.raises(hw.InputError, match="runs backwards at line 3"):
        hw.load_recording(path)


@pytest.mark.parametrize("suffix", ["npz", "mat", "h5"])
@pytest.mark.parametrize("layout", ["standard", "transposed", "repeats"])
def test_arrays_are_oriented_by_their_lengths(tmp_path, suffix, layout):
    states = np.array([STATES, 2 * STATES]) if layout == "repeats" else STATES
    arrays = {"u": INPUTS, "response": states.T if layout == "transposed" else states, "axis": np.arange(3.0)}
    path = tmp_path / f"run.{suffix}"
    if suffix == "h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    else:
        np.savez(path, **arrays) if suffix == "npz" else savemat(path, arrays)
    assert_content(hw.load_recording(path), states=states)


def test_unequal_array_lengths_are_reported(tmp_path):
    np.savez(path := tmp_path / "run.npz", input=INPUTS[1:], states=STATES)
    with pytest.raises(hw.InputError, match=r"shape \(12, 3\), but the inputs have 11 steps"):
        hw.load_recording(path)


def test_inputs_come_from_values_a_second_file_or_a_matrix_column(tmp_path):
    np.save(path := tmp_path / "states.npy", STATES)
    assert_content(hw.load_recording(path, inputs=INPUTS))
    assert_content(hw.load_recording(path, inputs=write_table(tmp_path / "drive.csv", voltage=INPUTS)))
    np.save(path, np.c_[INPUTS, STATES])
    assert_content(hw.load_recording(path, inputs=1))


@pytest.fixture
def scan_directory(tmp_path):
    for step, (field, spectrum) in enumerate(zip(INPUTS, STATES, strict=True), 1):
        write_table(tmp_path / f"scan{step}.txt", Field=field, Frequency=[1.0, 2.0, 3.5], Spectra=spectrum)
    (tmp_path / "README.txt").write_text("Sample 4")
    return tmp_path


def test_scans_are_read_in_natural_order(scan_directory):
    assert_content(recording := hw.load_recording(scan_directory))
    assert recording.node_names[2] == "Spectra at Frequency = 3.5"


def test_a_missing_or_short_scan_is_rejected(scan_directory):
    write_table(scan_directory / "scan4.txt", Field=0.5, Frequency=[1.0, 2.0], Spectra=[0.1, 0.2])
    with pytest.raises(hw.InputError, match=r"shape \(2,\) in scan4.txt"):
        hw.load_recording(scan_directory)
    (scan_directory / "scan4.txt").unlink()
    with pytest.raises(hw.InputError, match=r"missing between scan3.txt and scan5.txt"):
        hw.load_recording(scan_directory)


def test_a_pattern_selects_one_series_of_frames(tmp_path):
    for step, frame in enumerate(STATES):
        np.save(tmp_path / f"frame_{step}.npy", frame[None])
        np.save(tmp_path / f"dark_{step}.npy", 0 * frame[None])
    with pytest.raises(hw.InputError, match="set pattern"):
        hw.load_recording(tmp_path, inputs=INPUTS)
    assert_content(hw.load_recording(tmp_path, inputs=INPUTS, pattern="frame*"))
    with pytest.raises(hw.InputError, match="inputs has 11 steps, but states has 12"):
        hw.load_recording(tmp_path, inputs=INPUTS[1:], pattern="frame*")


@pytest.mark.parametrize("negative", ["{}-", "({})"])
def test_a_pattern_does_not_skip_a_column_of_unreadable_negative_numbers(negative, tmp_path):
    rows = [
        f"{row[0]},{row[1]},{negative.format(row[2])}" for row in np.random.default_rng(0).random((80, 3))
    ]
    (tmp_path / "run.csv").write_text("\n".join(["input,ch1,ch2", *rows]))
    with pytest.raises(hw.InputError, match="ch2"):
        hw.load_recording(tmp_path / "run.csv", states="ch*")
