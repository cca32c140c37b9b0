"""Each kind of device and experiment gives the same bits on Dask workers as in one process."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import hwnoise as hw

distributed = pytest.importorskip("distributed")

INPUTS = np.random.default_rng(0).uniform(0, 0.5, 200)
TASK = {"seeds": 1, "washout": 20, "train": 100, "validation": 40, "test": 40, "input_scale": 0.3}
LENET = {"limit": 10, "trials": 2, "layers": [3]}
ANALOG = LENET | {"times": [0], "measure_error": True}
TILES = {"tile_inputs": 16, "tile_outputs": 8}
WIRES = {"max_conductance": 1e-4, "tile_inputs": 32}
CHANNEL_PLAN = {"levels": 5, "passes": 4, "repeats": 8, "synapses": False}
# An accuracy on a few samples would hide a difference in the last bits.
CONTINUOUS_METRICS = {"analog_inference": ["output_error"], "classify_sequences": ["test_predictions"]}

# The experiment, device, grid and settings. File names are relative to the fixture `input_directory`.
SWEEPS = {
    "delay loop": ("esn_task", "delay_loop", {"d_a": [1e-6, 1e-4]}, TASK | {"node_count": 7}),
    "loop twin": ("noise_budget", "loop.toml", {"feedback_gain": [0.3, 0.6]}, TASK),
    "recording twin": ("record_states", "recording.toml", {"seed": [1, 2]}, {"inputs": "inputs.csv"}),
    "task on a recording twin": ("esn_task", "recording.toml", {"ridge": [1e-6, 1e-2]}, TASK),
    "channel twin": ("esn_task", "channels.toml", {"neurons": [4, 6]}, TASK),
    "array twin": ("analog_inference", "array.toml", {"seed": [1, 2]}, ANALOG),
    "multiplier twin": ("analog_inference", "multiplier.toml", {"dac_bits": [3, 8]}, ANALOG),
    "MZI mesh": ("analog_inference", "mzi_mesh", {"photons_per_multiplication": [1, 100]}, ANALOG),
    "microring": ("analog_inference", "microring", {"photons_per_multiplication": [1, 100]}, ANALOG),
    "line resistance": ("inference_budget", "rram", {"line_resistance": [1, 30]}, LENET | WIRES),
    "digital layers": (
        "select_digital_layers",
        "gaussian",
        {"loss": [0.01, 0.3]},
        LENET | {"layers": [2, 3]},
    ),
    "coupling": ("esn_task", "tanh", {"coupling": ["rram", "array.toml"]}, TASK | {"neurons": 6}),
    "fixed coupling": (
        "esn_noise",
        "tanh",
        {"gamma": [0.2, 0.8]},
        {"coupling": "array.toml", "neurons": 6, "steps": 9},
    ),
    "generation": (
        "generate_series",
        "tanh",
        {"d_a": [1e-8, 1e-3]},
        TASK | {"neurons": 9, "steps": 10, "starts": 2},
    ),
    "classification": (
        "classify_sequences",
        "delay_loop",
        {"input_gain": [0.1, 5]},
        {"sequences": "sequences.csv", "seeds": 1},
    ),
    "element calibration": ("calibrate", "tanh", {"d_a": [1e-4, 1e-3]}, {"levels": 7, "passes": 4}),
    "loop calibration": ("calibrate", "loop.toml", {"d_a": [1e-6, 1e-5]}, {"plan": "loop_plan.toml"}),
    "channel calibration": ("calibrate", "channels.toml", {"seed": [1, 2]}, CHANNEL_PLAN),
    "array calibration": ("calibrate", "array.toml", {"programmings": [8, 12]}, {}),
    "mesh calibration": ("calibrate", "mzi_mesh", {"photons_per_multiplication": [1e2, 1e4]}, TILES),
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Twins and data files, which the workers cannot find from their working directory."""
    directory, random = tmp_path_factory.mktemp("inputs"), np.random.default_rng(1)
    with contextlib.chdir(directory):
        loop = hw.open_device("delay_loop", node_count=7, d_a=1e-6, seed=1)
        hw.calibrate(loop, steps=200).save("loop.toml")
        Path("loop_plan.toml").write_text("steps = 200")
        recording = hw.record_states(hw.open_device("tanh", d_a=1e-6, seed=1), INPUTS, 2, node_count=3)
        hw.calibrate_recording(recording).save("recording.toml")
        drives = np.tile(np.linspace(0, 1, 8), 50)
        frames = random.normal(drives[:, None], 0.01, (400, 6))
        hw.calibrate_frames(frames, drives, dark=0).save("channels.toml")
        inputs, weights, tiles = random.uniform(-1, 1, (300, 12)), random.uniform(-1, 1, (10, 12)), []
        hw.calibrate_multiplier(inputs, random.normal(inputs @ weights.T, 0.01), weights).save(
            "multiplier.toml"
        )

        def multiply_inputs(inputs):
            return random.normal(inputs @ tiles[-1].T, 0.01)

        with hw.crossbar_from_callables(tiles.append, multiply_inputs, (10, 12)) as array:
            hw.calibrate(array, programmings=12).save("array.toml")
        np.savetxt("inputs.csv", INPUTS, header="input", comments="")
        index = np.arange(480) // 4
        rows = np.column_stack([index, index % 2, random.normal(0.2 * (index % 2))])
        np.savetxt("sequences.csv", rows, delimiter=",", header="sequence,label,input", comments="")
    return directory


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One worker process, whose two threads run points concurrently."""
    directory = tmp_path_factory.mktemp("worker")
    with (
        contextlib.chdir(directory),
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None, memory_limit=None,
            worker_dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):  # fmt: skip
        yield client


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_has_the_same_bits_on_dask(name, client, input_directory, assert_same_bits):
    experiment, device, grid, settings = SWEEPS[name]
    options = {"settings": settings, "keep": CONTINUOUS_METRICS.get(experiment), "seed": 1}
    with contextlib.chdir(input_directory):
        remote = hw.sweep(experiment, device, grid, **options, scheduler=client)
        local = hw.sweep(experiment, device, grid, **options, workers=1)
    assert set(local.outcome) <= {1, 2}, local.notes
    assert set(remote.outcome) <= {1, 2}, remote.notes
    assert_same_bits(remote, local)
    metrics = [local.record.arrays[metric] for metric in local.figures]
    assert any(values[0].tobytes() != values[1].tobytes() for values in metrics)


@pytest.mark.parametrize(
    ("device", "settings"),
    [("loop.toml", {"plan": "loop_plan.toml"}), ("array.toml", {}), ("channels.toml", CHANNEL_PLAN)],
)
def test_a_sweep_of_calibrate_runs_what_calibrate_runs(device, settings, input_directory):
    with contextlib.chdir(input_directory):
        sweep = hw.sweep("calibrate", device, {"seed": [5]}, settings=settings, workers=1)
        expected = hw.calibrate(hw.open_device(device, seed=5), **settings)
    assert sweep.settings["experiment"] == expected.kind != "calibration"
    metric = expected.headline_metrics[0]
    assert sweep.record.arrays[metric][0] == expected.summary()[metric].value


def test_a_sweep_of_calibrate_rejects_devices_that_need_different_calibrations():
    with pytest.raises(hw.InputError, match="calibration on tanh and loop_calibration on delay_loop"):
        hw.sweep("calibrate", grid={"device": ["tanh", "delay_loop"]})


def test_a_sweep_does_not_depend_on_the_blas_thread_count(assert_same_bits):
    """Dask starts its workers with one BLAS thread, whereas the calling process has one per core."""
    settings, sweeps = {"tile_inputs": 67, "tile_outputs": 7}, []
    for thread_count in (1, 3):
        with threadpool_limits(thread_count, "blas"):
            sweeps.append(hw.sweep("calibrate", "microring", {"seed": [1]}, settings=settings, workers=1))
    assert_same_bits(*sweeps)
