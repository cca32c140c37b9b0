"""Sequence classification: its readout, its files and its command."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import hwnoise as hw
from hwnoise.experiments.esn.tasks.classification import fit_leave_one_out_readout


def build_tones(count=60, channel_count=1):
    rng = np.random.default_rng(0)
    phases = [(0.4 + 0.4 * (index % 3)) * np.arange(rng.integers(15, 60)) for index in range(count)]
    sequences = [np.sin(phase[:, None] + rng.uniform(0, 2 * np.pi, channel_count)) for phase in phases]
    return sequences, np.array(["low", "mid", "high"])[np.arange(count) % 3]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(count=st.integers(4, 20), feature_count=st.integers(1, 30), ridge=st.sampled_from([1e-6, 1e-2, 10]))
def test_leave_one_out_error_equals_refitting(count, feature_count, ridge):
    rng = np.random.default_rng(count)
    features, targets = rng.normal(size=(count, feature_count)), rng.normal(size=(count, 2))
    design = np.c_[np.ones(count), features / features.std(axis=0)]
    penalty = np.diag([0] + [ridge * count] * feature_count)

    def predict_without(index):
        x, y = np.delete(design, index, 0), np.delete(targets, index, 0)
        return design[index] @ np.linalg.solve(x.T @ x + penalty, x.T @ y)

    expected = (
        np.sum((list(map(predict_without, range(count))) - targets) ** 2) / targets.var(axis=0).sum() / count
    )
    assert fit_leave_one_out_readout(features, targets, ridge).validation_nmse == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("channel_count", [1, 2])
def test_classification_separates_tones_of_unequal_length(channel_count):
    run = hw.classify_sequences(
        hw.open_device("delay_loop", seed=1, d_a=1e-8), *build_tones(channel_count=channel_count), seeds=2
    )
    assert run.accuracy.value > 0.9 > run.accuracy.low
    assert run.linear_filter.value < 0.8
    assert run.confusion_matrix.sum(axis=1).tolist() == [12, 12, 12]
    np.testing.assert_allclose((run.predictions == run.targets).mean(axis=1), run.seed_scores[0])


def test_classification_never_trains_on_the_test_labels():
    (sequences, labels), test_indices = build_tones(30), np.arange(21, 30)
    shifted = np.r_[labels[:21], np.roll(labels[21:], 1)]
    runs = [
        hw.classify_sequences(
            hw.open_device("tanh"),
            sequences,
            values,
            test_indices=test_indices,
            neurons=30,
            seeds=1,
            noise_free=False,
        )
        for values in (labels, shifted)
    ]
    np.testing.assert_array_equal(runs[0].weights, runs[1].weights)
    assert runs[0].accuracy.value > 0.8 > 0.2 > runs[1].accuracy.value


def test_commands_and_sweeps_read_files(cli, tmp_path):
    sequences, labels = build_tones(30)
    rows = [
        f"{i},{t},{u:.5f},{labels[i]}\n"
        for i, values in enumerate(sequences)
        for t, u in enumerate(values[:, 0])
    ]
    (path := tmp_path / "tones.csv").write_text("sequence,time,volts,label\n" + "".join(rows))
    assert cli("esn", "classify", path, "--device", "delay_loop", "--out", tmp_path / "a.h5").returncode == 0
    run = hw.load_run(tmp_path / "a.h5")
    assert run.record.arrays["length"].tolist() == list(map(len, sequences))
    assert run.classes.tolist() == ["high", "low", "mid"]
    swept = hw.sweep(
        "classify_sequences", "delay_loop", {"d_a": [0, 1]}, settings={"sequences": path}, workers=1, seed=1
    )
    assert swept.to_xarray().accuracy[0] == run.accuracy.value > swept.to_xarray().accuracy[1]

    np.savetxt(path := tmp_path / "sine.csv", np.sin(np.arange(500) / 3), header="input", comments="")
    options = (
        "--device",
        "delay_loop",
        "--seeds",
        1,
        "--steps",
        20,
        "--level",
        0.1,
        "--out",
        tmp_path / "b.h5",
    )
    assert cli("esn", "generate", path, *options).returncode == 0
    run = hw.load_run(tmp_path / "b.h5")
    assert run.valid_time.value == 20 > run.level_times[0.1].value


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,0,5,a\n1,1,6,b\n2,0,7,b\n", "line 3 changes 'label'"),
        ("1,0,5,a\n2,0,6,b\n1,1,7,a\n", "line 4 returns to an earlier 'sequence'"),
        ("1,1,5,a\n1,0,6,a\n2,0,7,b\n", "line 3 runs backwards"),
        ("1,0,5,a\n1,1,,a\n2,0,7,b\n", "line 3 has no number"),
        ("1,0,5,a\n1,1,6,\n2,0,7,b\n", "line 3 has no 'label'"),
    ],
)
def test_an_invalid_sequence_file_is_rejected_with_the_line(rows, message, tmp_path):
    (path := tmp_path / "sequences.csv").write_text("sequence,time,volts,label\n" + rows)
    with pytest.raises(hw.InputError, match=message):
        hw.load_sequences(path)
