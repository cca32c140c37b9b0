"""`record_states`, `analyze_recording` and their commands."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hwnoise as hw
from hwnoise.plotting.saving import build_figure
from hwnoise.runfile.progress import watch_progress

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
STORED_DIRECTORY = Path(__file__).parent / "stored"


def test_a_reservoir_is_recorded_as_its_equation_states(rng):
    inputs, weights, matrix = rng.uniform(-1, 1, 50), rng.normal(size=4), rng.normal(0, 0.3, (4, 4))
    reservoir = hw.Reservoir(w_in=weights, w_res=matrix, gamma=1, beta=1)
    recording = hw.record_states(hw.open_device("tanh"), inputs, reservoir=reservoir)
    states = recording.states[0]
    np.testing.assert_allclose(
        states[1:], np.tanh(inputs[1:, None] * weights + states[:-1] @ matrix), atol=1e-5
    )
    assert recording.origin == "emulator"


def test_recorded_repeats_return_the_noise_of_the_device(rng):
    device = hw.open_device("tanh", d_a=1e-4, seed=1)
    recording = hw.record_states(device, rng.uniform(-1, 1, 2000), 4, node_count=5, spectral_radius=0)
    np.testing.assert_allclose(hw.measure_noise(recording).variance, 1e-4, rtol=0.08)


@pytest.mark.parametrize("name", ["delay_loop", "sim:optical"])
def test_a_state_source_and_a_bench_are_recorded(rng, name):
    inputs, options = rng.uniform(-0.5, 0.5, 40), {"node_count": 4} if name == "sim:optical" else {}
    with hw.open_device(name, seed=1) as device:
        recording = hw.record_states(device, inputs, 2, **options)
    assert recording.states.shape[:2] == (2, 40)
    assert hw.measure_consistency(recording).pooled > 0.5


def test_an_interrupted_recording_keeps_its_repeats_and_resumes(rng, tmp_path):
    def record_repeats(out):
        return hw.record_states(hw.open_device("tanh", d_a=1e-3, seed=1), inputs, 600, node_count=2, out=out)

    def interrupt_run(kind, done_count, total_count):
        if done_count == 2:
            raise KeyboardInterrupt

    inputs, path = rng.uniform(-1, 1, 10), tmp_path / "run.h5"
    expected = record_repeats(None).states
    with pytest.raises(KeyboardInterrupt), watch_progress(interrupt_run):
        record_repeats(path)
    np.testing.assert_array_equal((partial := hw.load_recording(path)).states, expected[:256])
    assert "partial" in partial.notes[0]
    np.testing.assert_array_equal(hw.resume(path).recording.states, expected)


def test_invalid_recording_requests_leave_no_file(tmp_path):
    with pytest.raises(hw.InputError, match="node_count does not apply"):
        hw.record_states(hw.open_device("delay_loop"), np.zeros(9), node_count=3, out=tmp_path / "run.h5")
    with pytest.raises(hw.InputError, match="no neurons"):
        hw.record_states(hw.open_device("pcm"), np.zeros(9), out=tmp_path / "run.h5")
    assert not list(tmp_path.iterdir())


def test_a_recording_is_swept(rng):
    settings = {"inputs": rng.uniform(-1, 1, 50), "node_count": 3}
    sweep = hw.sweep("record_states", "tanh", {"input_scale": [0.01, 0.02]}, settings=settings, workers=1)
    assert sweep["state_std"][1] > sweep["state_std"][0] > 0


def test_the_analysis_equals_its_parts_after_loading(network_recording, tmp_path):
    analysis = hw.load_run(hw.analyze_recording(network_recording, out=tmp_path / "run.h5").path)
    assert list(analysis.scores) == ["memory10", "narma2", "narma10"]
    assert analysis.scores["narma2"].nmse == hw.score_states(network_recording, "narma2").nmse
    assert analysis.capacity.by_degree == hw.measure_capacity(network_recording).by_degree
    np.testing.assert_array_equal(analysis.noise.d_a, hw.measure_noise(network_recording).d_a)
    assert analysis.consistency is None
    assert "Not measured (consistency)" in str(analysis)


@pytest.mark.parametrize(
    ("inputs", "tasks"),
    [
        (np.sin(np.pi * np.arange(300) / 10), ["square", "sawtooth", "harmonic2"]),
        (np.random.default_rng(0).integers(0, 2, 300), ["memory10", "parity2", "parity3"]),
        (np.random.default_rng(0).normal(size=(300, 2)).cumsum(0), ["memory10", "forecast5", "forecast10"]),
        (np.ones(300), []),
    ],
)
def test_tasks_suit_the_inputs(simulate_network, rng, inputs, tasks):
    states = simulate_network(inputs.reshape(300, -1)[:, 0]) + rng.normal(0, 0.01, (300, 10))
    analysis = hw.analyze_recording(hw.Recording(inputs, np.c_[states, np.zeros(300)]))
    assert list(analysis.scores) == tasks
    assert "'node 10'" in str(analysis)
    assert build_figure(analysis.draw).axes
    json.dumps(analysis.to_json(), allow_nan=False)


@pytest.mark.parametrize("step_count", [1, 2, 9, 21])
def test_too_few_steps_are_rejected(rng, step_count):
    with pytest.raises(hw.InputError, match=r"steps|constant"):
        hw.analyze_recording(hw.Recording(rng.normal(size=step_count), rng.normal(size=(step_count, 3))))


def test_the_memory_of_an_analysis_is_below_twice_the_states(rng):
    """A small analysis first imports the libraries. `scripts/benchmark_recordings.py` has the full size."""
    states = rng.standard_normal((200_000, 100), np.float32)
    inputs = states[:, 0].astype(float)
    hw.analyze_recording(hw.Recording(inputs[:200], states[:200, :3]))
    tracemalloc.start()
    try:
        hw.analyze_recording(hw.Recording(inputs, states), tasks="narma2", max_degree=1)
        assert tracemalloc.get_traced_memory()[1] < 2 * states.nbytes
    finally:
        tracemalloc.stop()


def test_the_commands_record_and_analyze(cli, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("inputs.npy", rng.uniform(-1, 1, 300))
    options = ["--set", "d_a=1e-5", "--node-count", "6", "--repeat-count", "3", "--out", "run.h5"]
    assert cli("record", "inputs.npy", "--device", "tanh", *options).returncode == 0
    process = cli("analyze", "run.h5", "--task", "narma2", "--json")
    summary = json.loads(process.stdout)
    assert (summary["origin"], summary["consistency"]["repeat_count"]) == ("emulator", 3)
    assert summary["scores"]["narma2"]["nmse"]["value"] < summary["scores"]["narma2"]["input_nmse"]["value"]
    assert "data:image/png" in Path("run-analysis.html").read_text()
    assert "already exists" in cli("analyze", "run.h5", "--report", "run-analysis.html").stderr


def test_column_names_remain_text_in_the_report(cli, network_recording, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs, states = network_recording.inputs[:, 0], network_recording.states[0]
    columns = {"laser": inputs, "<b>$x^$": states[:, 0], "_b": states[:, 1], "goal $^$": states[:, 1] * 2}
    pd.DataFrame(columns).to_csv("run.csv", index=False)
    Path("run-analysis.html").write_text("earlier")
    assert "'laser'" in cli("analyze", "run.csv").stderr
    assert cli("analyze", "run.csv", "--input", "laser", "--target", "goal $^$").returncode == 0
    assert Path("run-analysis.html").read_text() == "earlier"
    assert "&lt;b&gt;$x^$" in Path("run-analysis-2.html").read_text()


@pytest.mark.parametrize("kind", ["analysis", "capacity", "consistency", "noise", "rank", "score"])
def test_a_stored_result_opens(kind):
    """The files hold the measurements of the resumed `recording-partial.h5`, and are never regenerated."""
    result = hw.load_run(STORED_DIRECTORY / f"recording_{kind}.h5")
    expected = json.loads((STORED_DIRECTORY / "expected.json").read_text())[kind]
    assert [table.title for table in result.tables()]
    actual = result.to_json()
    for key in expected["keys"]:
        actual = actual[key]
    assert actual == pytest.approx(expected["value"])


def test_a_stored_partial_recording_resumes(tmp_path):
    recording = hw.resume(shutil.copy(STORED_DIRECTORY / "recording-partial.h5", tmp_path)).recording
    expected = hw.load_run(STORED_DIRECTORY / "recording_consistency.h5").snr
    np.testing.assert_allclose(hw.measure_consistency(recording).snr, expected, rtol=1e-3)


def test_analyze_saves_a_twin_whose_caveats_reach_every_result(cli, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = rng.uniform(-1, 1, 200)
    np.savez("run.npz", input=inputs, states=rng.normal(size=(200, 3)))
    summary = json.loads(cli("analyze", "run.npz", "--twin", "twin.toml", "--json").stdout)
    assert (summary["kind"], summary["twin"]["verdict"]) == ("recording_analysis", "no-fit")
    assert "Twin of the recording" in Path("run-analysis.html").read_text(encoding="utf-8")
    twin, settings = (
        hw.open_device("twin.toml", seed=1),
        {"task": "narma2", "seeds": 1, "train": 200, "test": 50},
    )
    results = [
        hw.load_run(hw.esn_task(twin, **settings, out="task.h5").path),
        hw.noise_budget(twin, **settings),
        hw.measure_rank(hw.record_states(twin, inputs)),
        hw.sweep("esn_task", "twin.toml", {"averaging": [2]}, settings=settings, workers=1),
        hw.compare(twin, "twin.toml", "esn_task", runs=2, **settings),
    ]
    for result in results:
        text = " ".join(result.notes)
        assert (text.count("twin.toml has the verdict 'no-fit'"), text.count("upper bounds")) == (1, 1)
