"""`esn_noise` against the paper's exact values."""

import json

import numpy as np
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.experiments.esn import ensemble
from hwnoise.experiments.esn.moments import compute_block_moments, merge_blocks


def test_one_neuron_follows_the_variance_law():
    device, inputs = hw.open_device("linear", seed=1, d_a=1e-2, d_m=1e-2), np.linspace(-2, 2, 9)
    run = hw.esn_noise(device, hw.Reservoir(w_in=[1], w_res=[[0]], gamma=0), inputs, repeats=600_000)
    assert run.settings["repeats_per_sequence"] < run.repeats
    np.testing.assert_allclose(run.variance, 1e-2 + 1e-2 * inputs**2, rtol=4.5 * np.sqrt(2 / run.repeats))
    np.testing.assert_allclose(run.snr, abs(inputs) / np.sqrt(1e-2 + 1e-2 * inputs**2), atol=0.05)
    np.testing.assert_allclose(run.paper_snr, run.mean / run.variance)


@pytest.mark.parametrize(("gamma", "expected"), [(0, 1e-4), (0.9, 5.263e-4)])
def test_uniform_reservoir_reaches_its_steady_state_variance(gamma, expected):
    run = hw.esn_noise_study(hw.open_device("linear", seed=1, d_a=1e-2), gamma=gamma, steps=550)
    independent_steps = 500 * (1 - gamma**2) / (1 + gamma**2)
    assert run.variance[50:].mean() == pytest.approx(expected, rel=4 * np.sqrt(2 / 999 / independent_steps))


def test_variance_is_zero_without_noise():
    run = hw.esn_noise_study(hw.open_device("tanh"), matrix="random", neurons=33, repeats=77)
    assert not run.variance.any()


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.floats(-1e3, 1e3))
def test_merged_blocks_equal_one_pass(sizes, offset):
    outputs = np.float32(offset + np.random.default_rng(0).normal(size=(4, sum(sizes) + 1, 2)))
    blocks = np.split(outputs, np.cumsum(sizes), axis=1)
    means, squares, _ = zip(*map(compute_block_moments, blocks), strict=True)
    counts = np.array([block.shape[1] for block in blocks])[:, None, None]
    merged = merge_blocks(counts, np.array(means), np.array(squares))
    np.testing.assert_allclose(merged.mean, outputs.mean(axis=1, dtype=float), atol=1e-9)
    np.testing.assert_allclose(merged.variance, outputs.var(axis=1, ddof=1, dtype=float), rtol=1e-9)


def test_intervals_cover_the_exact_variance(monkeypatch):
    monkeypatch.setattr(ensemble, "_OUTPUTS_PER_BLOCK", 500)
    device, inputs = hw.open_device("linear", seed=1, d_a=1e-2, d_m=1e-2), np.sin(np.arange(40) / 5)
    reservoir = hw.Reservoir(w_in=np.ones(5), w_res=hw.uniform_matrix(5), gamma=0.9)
    exact = hw.predict_noise(device, reservoir, inputs).variance
    runs = [hw.esn_noise(device, reservoir, inputs, repeats=50) for _ in range(400)]
    intervals = [run.mean_variance_interval() for run in runs]
    assert 0.91 < np.mean([interval.low < exact.mean() < interval.high for interval in intervals]) < 0.985
    per_step = np.array([run.variance_interval() for run in runs])
    assert 0.93 < np.mean((per_step[:, 0] < exact) & (exact < per_step[:, 1])) < 0.97


@pytest.mark.parametrize("w_res", [hw.random_matrix(12), hw.band_matrix(12, 2), hw.uniform_matrix(12)])
def test_run_file_restores_the_result_and_reservoir(w_res, tmp_path):
    reservoir = hw.Reservoir(w_in=np.ones((2, 12)), w_res=w_res, w_out=np.eye(12)[:, :3], leak=0.5, bias=0.1)
    device = hw.open_device("tanh", seed=1, d_a=1e-3)
    run = hw.esn_noise(device, reservoir, np.ones((7, 2)), repeats=20, out=tmp_path / "run.h5")
    loaded = hw.load_run(tmp_path / "run.h5")
    assert loaded.variance.shape == (7, 3)
    assert np.array_equal(loaded.variance, run.variance)
    assert np.array_equal(loaded.reservoir.to_dense_coupling(), reservoir.to_dense_coupling())
    assert loaded.states is None


def test_a_bench_logs_every_slot(tmp_path):
    with hw.open_device("sim:optical", seed=1) as bench:
        hw.esn_noise_study(bench, neurons=6, steps=5, repeats=9, out=tmp_path / "run.h5")
    run = hw.load_run(tmp_path / "run.h5")
    assert run.origin == "virtual bench"
    np.testing.assert_allclose(run.states.mean(axis=2).var(axis=1, ddof=1), run.variance, rtol=1e-3)


def test_command_prints_the_python_result(cli):
    process = cli(
        "esn", "noise", "--device", "tanh", "--set", "d_a=1e-3", "--seed", 4, "--steps", 9, "--json"
    )
    run = hw.esn_noise_study(hw.open_device("tanh", seed=4, d_a=1e-3), steps=9)
    output = json.loads(process.stdout)
    assert output["origin"] == "emulator"
    assert (output["variance"], output["snr"]) == (list(run.variance), list(run.snr))


@pytest.mark.parametrize(("gamma", "diverges"), [(1.05, True), (-1.05, True), (1.0, False), (0.999, False)])
def test_slow_divergence_is_reported(gamma, diverges):
    run = hw.esn_noise_study(hw.open_device("linear", seed=1, d_a=1e-2), gamma=gamma, neurons=5, repeats=50)
    assert any("diverge" in note for note in run.notes) == diverges


def test_an_output_that_grows_with_its_input_has_not_diverged():
    reservoir = hw.Reservoir(w_in=[1], w_res=[[1]])
    assert not hw.esn_noise(hw.open_device("linear"), reservoir, np.geomspace(1e-6, 1, 90), repeats=2).notes


@pytest.mark.parametrize("d_a", [1e-9, 1e-14])
def test_variance_is_accurate_or_has_a_rounding_note(d_a):
    run = hw.esn_noise_study(hw.open_device("linear", seed=1, d_a=d_a), gamma=0)
    assert (run.mean_variance / d_a == pytest.approx(0.01, rel=0.02)) != ("rounding" in str(run))


def test_block_size_does_not_change_the_result(monkeypatch):
    def run_study():
        device = hw.open_device("tanh", seed=1, d_a=1e-3)
        return hw.esn_noise_study(device, matrix="random", neurons=40, steps=50, repeats=16)

    single_block = run_study()
    monkeypatch.setattr(ensemble, "_PRODUCTS_PER_BLOCK", 10**6)
    multiple_blocks = run_study()
    assert len(single_block.record.done) == 1 < len(multiple_blocks.record.done)
    assert np.array_equal(single_block.variance, multiple_blocks.variance)


@pytest.mark.parametrize("repeats", [1, 3])
def test_the_table_has_a_row_for_each_step_and_output(repeats):
    reservoir = hw.Reservoir(w_in=[1, 2], w_res=np.eye(2), w_out=np.eye(2), gamma=0)
    rows = hw.esn_noise(hw.open_device("linear"), reservoir, [3, 5], repeats=repeats).data_table().rows
    assert [row[:3] for row in rows] == [(0, 0, 3), (0, 1, 6), (1, 0, 5), (1, 1, 10)]


def test_beta_follows_a_new_gamma_unless_it_is_explicit():
    matrices = {"w_in": [1], "w_res": [[1]]}
    assert hw.Reservoir(**matrices).replace(gamma=0.75).beta == 0.25
    assert hw.Reservoir(**matrices, beta=0.5).replace(gamma=0.75).beta == 0.5


def test_study_accepts_one_bias_per_neuron():
    run = hw.esn_noise_study(hw.open_device("linear"), neurons=3, steps=1, repeats=1, bias=[0, 0.1, 0.5])
    assert run.mean == pytest.approx([0.2])
