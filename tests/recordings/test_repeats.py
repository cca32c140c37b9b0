import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from scipy.signal import lfilter

import hwnoise as hw
from hwnoise.experiments.recordings.shifts import find_shift


@pytest.fixture
def tables(simulate_network):
    """Two runs of one input sequence, with independent noise."""
    rng = np.random.default_rng(0)
    states = simulate_network(inputs := rng.uniform(0, 0.5, 600), node_count=3)
    columns = ["input", "a (V)", "b (V)", "c (V)"]
    rows = (np.column_stack([inputs, states + rng.normal(0, 1e-3, states.shape)]) for _ in range(2))
    return [pd.DataFrame(values, columns=columns) for values in rows]


def write_tables(directory, *tables):
    paths = [directory / f"run{index}.csv" for index in range(len(tables))]
    for path, table in zip(paths, tables, strict=True):
        table.to_csv(path, index=False)
    return paths


def test_files_become_repeats_with_nodes_matched_by_name(tmp_path, tables):
    recording = hw.load_recording(write_tables(tmp_path, tables[0], tables[1].iloc[:, [2, 0, 3, 1]]))
    np.testing.assert_allclose(recording.states, [table.iloc[:, 1:] for table in tables], atol=1e-12)
    np.testing.assert_allclose(recording.inputs[:, 0], tables[0]["input"], atol=1e-12)
    assert repr(recording) == "<Recording from file (run0.csv, run1.csv): 2 repeats, 600 steps, 3 nodes>"
    assert (recording.state_unit, recording.notes) == ("V", ())
    assert "1 repeat, 600 steps, 1 node>" in repr(hw.load_recording([tmp_path / "run0.csv"], states="a"))


def test_measured_inputs_are_averaged(tmp_path, tables):
    tables[1]["input"] += np.random.default_rng(1).normal(0, 0.01, 600)
    recording = hw.load_recording(write_tables(tmp_path, *tables))
    np.testing.assert_allclose(recording.inputs[:, 0], (tables[0]["input"] + tables[1]["input"]) / 2)
    assert "of the input's variance differs" in recording.notes[0]


@pytest.mark.parametrize(
    ("corrupt_table", "message"),
    [
        (lambda table: table[1:], "its inputs occur 1 step earlier"),
        (lambda table: table.shift(3, fill_value=0.0), "its inputs occur 3 steps later"),
        (
            lambda table: table.shift(1, fill_value=0.0).assign(input=table["input"]),
            "its states occur 1 step later",
        ),
        (lambda table: table[:-1], "599 steps, not 600"),
        (lambda table: table.assign(input=table["input"].mask(table.index >= 550, 2.0)), "step index 550"),
        (lambda table: table.assign(input=1000 * table["input"]), "input 'input' differs"),
        (lambda table: table.drop(columns="b (V)"), r"lacks .?b \(V\)"),
        (lambda table: table.rename(columns=lambda name: name.replace("V", "mV")), r"adds .?a \(mV\)"),
        (lambda table: table.assign(target=1.0), "its targets"),
    ],
)
def test_a_file_that_is_no_repeat_is_rejected(tmp_path, tables, corrupt_table, message):
    with pytest.raises(hw.InputError, match=f"run1.csv is not a repeat of .*run0.csv: .*{message}"):
        hw.load_recording(write_tables(tmp_path, tables[0], corrupt_table(tables[1])))


@pytest.mark.parametrize(
    ("path", "message"),
    [([], "non-empty"), (None, "not None"), ([1], r"not \[1\]"), (["a", "./a"], "2 times")],
)
def test_invalid_paths_are_rejected(path, message):
    with pytest.raises(hw.InputError, match=message):
        hw.load_recording(path)


def test_shifted_arrays_get_a_note_in_every_result(tables):
    inputs, (first, second) = tables[0]["input"], (table.iloc[:, 1:].to_numpy() for table in tables)
    assert not hw.Recording(inputs, [first, second]).notes
    consistency = hw.measure_consistency(hw.Recording(inputs, [first, np.roll(second, 1, axis=0)]))
    assert "repeat index 1 occur 1 step later" in " ".join(consistency.notes)


@given(st.integers(-60, 60), st.sampled_from([0.0, 0.9, 1.0]), st.integers(1, 40), st.integers(0, 999))
def test_a_shift_is_recovered_and_unrelated_series_have_none(shift, correlation, column_count, seed):
    rng = np.random.default_rng(seed)
    series, unrelated = lfilter([1], [1, -correlation], rng.normal(size=(2, 520, column_count)), axis=1)
    repeat = 5 + series[60 - shift : 460 - shift] + rng.normal(0, 0.2, (400, column_count))
    assert find_shift(series[60:460], repeat) == shift
    assert find_shift(series, unrelated) == 0


def test_periodic_and_constant_repeats_have_no_spurious_shift():
    rng = np.random.default_rng(0)
    series = np.tile(rng.normal(size=(20, 2)), (30, 1))
    repeat = series + rng.normal(0, 0.01, series.shape)
    repeat[440] += 3
    assert find_shift(series, repeat) == 0
    assert find_shift(series, np.roll(series, 2, axis=0)) == 2
    assert find_shift(0 * series, 0 * series) == 0


def test_commands_take_several_files(cli, tmp_path, tables):
    paths = write_tables(tmp_path, *tables)
    analysis = cli("analyze", *paths, "--max-degree", 1, "--task", "memory2", "--no-report", "--json")
    assert json.loads(analysis.stdout)["consistency"]["repeat_count"] == 2
    assert "Noise between repeats" in cli("calibrate-recording", *paths).stdout


@pytest.mark.parametrize("suffix", [".csv", ".npz"])
def test_a_name_without_its_unit_precedes_a_substring(tmp_path, suffix):
    columns = dict(zip(["18_V[V]", "8_V[V]", "8_I[A]"], np.random.default_rng(0).random((3, 9)), strict=True))
    pd.DataFrame(columns).to_csv(tmp_path / "run.csv", index=False)
    np.savez(tmp_path / "run.npz", **columns)
    recording = hw.load_recording(tmp_path / f"run{suffix}", inputs="8_V", states="*_V*")
    assert (recording.input_names, recording.node_names) == (("8_V[V]",), ("18_V[V]",))
