import contextlib
import copy
from pathlib import Path

import numpy as np
import pytest
from random_samples import RandomSamples

import hwnoise as hw
from hwnoise.device.keys import generator
from hwnoise.experiments.recordings.acquisition import StateRun
from hwnoise.runfile.progress import watch_progress


@pytest.fixture
def run_samples():
    """Run the plugin's `RandomSamples`. `extra_settings` are stored without validation."""

    def run_experiment(out=None, device=None, extra_settings=None, **settings):
        device = device or hw.open_device("linear", seed=1)
        plan = RandomSamples.build_plan(device, RandomSamples.parse_settings(settings))
        plan = copy.replace(plan, settings=plan.settings | (extra_settings or {}))
        return RandomSamples.run(device, plan, out)

    return run_experiment


@pytest.fixture(scope="session")
def interrupt_after():
    """`with interrupt_after(2):` raises `error` in a run that has finished 2 blocks, and expects it."""

    @contextlib.contextmanager
    def interrupt_run(block_count, error=KeyboardInterrupt):
        def raise_error(kind, done_count, total_count):
            if done_count >= block_count:
                raise error

        with pytest.raises(error if isinstance(error, type) else type(error)), watch_progress(raise_error):
            yield

    return interrupt_run


@pytest.fixture(scope="session")
def assert_same_bits():
    def compare_arrays(actual, expected):
        assert actual.record.arrays.keys() == expected.record.arrays.keys()
        for name, array in actual.record.arrays.items():
            expected_array = expected.record.arrays[name]
            assert (array.shape, array.dtype) == (expected_array.shape, expected_array.dtype), name
            assert array.tobytes() == expected_array.tobytes(), name

    return compare_arrays


TASK = {"neurons": 10, "seeds": 2, "washout": 20, "train": 100, "validation": 50, "test": 50}
PLAN = {
    "levels": 7,
    "repeats": 32,
    "passes": 4,
    "trace_readings": 256,
    "synapse_levels": 3,
    "synapse_writes": 8,
}


def load_classifier_inputs(image_count=12):
    images, labels = hw.load_images(None)
    return hw.bundled_lenet(), hw.black_on_white(images[:image_count]), labels[:image_count]


def build_labelled_sequences():
    return [np.sin(np.arange(10 + index) * (1 + index % 2)) for index in range(10)], ["slow", "fast"] * 5


def build_example(device_name, function_name, load_inputs=tuple, noise=None, **settings):
    def run_example(out):
        with hw.open_device(device_name, seed=1, **noise or {}) as device:
            return getattr(hw, function_name)(device, *load_inputs(), **settings, out=out)

    return run_example


def fit_synthetic_readings(out):
    drive = np.linspace(0, 1, 6).repeat(60)
    return hw.fit_noise(drive, drive + generator(1).normal(0, np.sqrt(1e-4 + 1e-3 * drive**2)), out=out)


def run_comparison(out):
    with hw.open_device("tanh", seed=1, d_a=1e-3) as device:
        return hw.compare(device, hw.open_device("tanh", d_a=1e-3), neurons=4, steps=8, repeats=50, out=out)


def run_noise_sweep(out):
    grid = {"gamma": [0, 0.5, 0.9], "d_a": [1e-3, 1e-2]}
    settings = {"neurons": 4, "steps": 8, "repeats": 50}
    return hw.sweep("esn_noise", "tanh", grid, settings=settings, seed=1, out=out)


def record_example(out):
    inputs = generator(1).uniform(-1, 1, 200)
    device = hw.open_device("tanh", seed=1, d_a=1e-4)
    return StateRun.start(device, {"inputs": inputs, "repeat_count": 3, "node_count": 4}, out)


def build_recording_example(function_name, *arguments):
    return lambda out: getattr(hw, function_name)(record_example(None).recording, *arguments, out=out)


NOISE = {"d_a": 1e-3, "d_m": 1e-3}
EXAMPLES = {
    "esn_noise": build_example("tanh", "esn_noise_study", noise=NOISE, neurons=2048, steps=6, repeats=600),
    "esn_noise@bench": build_example("sim:optical", "esn_noise_study", neurons=32, steps=12, repeats=32),
    "esn_task": build_example("tanh", "esn_task", noise=NOISE, **TASK),
    "esn_generate": build_example("tanh", "generate_series", noise=NOISE, steps=10, levels=[1e-6], **TASK),
    "esn_classify": build_example(
        "tanh", "classify_sequences", build_labelled_sequences, NOISE, neurons=10, seeds=2
    ),
    "esn_budget": build_example("tanh", "noise_budget", noise=NOISE, **TASK),
    "esn_tolerance": build_example("tanh", "noise_tolerance", limit=0.9, **TASK),
    "esn_remedies": build_example("tanh", "compare_remedies", noise=NOISE, **TASK),
    "weight_sweep": build_example(
        "gaussian", "weight_sweep", load_classifier_inputs, factors=[0.5, 1, 4], trials=2
    ),
    "weight_sweep@bench": build_example(
        "sim:optical", "weight_sweep", load_classifier_inputs, factors=[1, 4], trials=2, layers=[0]
    ),
    "analog_inference": build_example(
        "pcm", "analog_inference", load_classifier_inputs, times=[0, 3600], trials=2, adc_bits=6
    ),
    "select_digital_layers": build_example(
        "gaussian", "select_digital_layers", load_classifier_inputs, trials=2, layers=[0, 3], loss=0.01
    ),
    "inference_budget": build_example("rram", "inference_budget", load_classifier_inputs, trials=2, layers=0),
    "calibration": build_example("optical", "calibrate", parallel_neurons=4, **PLAN),
    "calibration@bench": build_example("sim:optical", "calibrate", **PLAN),
    "loop_calibration": build_example(
        "delay_loop", "calibrate", noise={"d_a": 1e-6, "node_count": 8, "input_gain": 1.0}, steps=200
    ),
    "array_calibration": build_example("sim:crossbar", "calibrate", noise={"shape": (2, 2)}, programmings=8),
    "cell_characterisation": build_example(
        "sim:crossbar", "characterise_cells", cells=[(0, 0)], pulses=12, cycles=10
    ),
    "channel_calibration": build_example("sim:camera", "calibrate", noise={"rows": 3, "columns": 4}, **PLAN),
    "calibration_file": fit_synthetic_readings,
    "recording": record_example,
    "recording_analysis": build_recording_example("analyze_recording"),
    "recording_calibration": build_recording_example("calibrate_recording"),
    "multiplier_calibration": build_recording_example("calibrate_multiplier"),
    "recording_capacity": build_recording_example("measure_capacity"),
    "recording_consistency": build_recording_example("measure_consistency"),
    "recording_noise": build_recording_example("measure_noise"),
    "recording_rank": build_recording_example("measure_rank"),
    "recording_score": build_recording_example("score_states", "narma2"),
    "comparison": run_comparison,
    "sweep": run_noise_sweep,
}
"""A small run of each built-in kind, keyed by the kind."""


@pytest.fixture(params=EXAMPLES)
def run_example(request):
    return EXAMPLES[request.param]


@pytest.fixture
def example_names():
    return list(EXAMPLES)


@pytest.fixture
def small_sweeps():
    """For each built-in experiment: a device, a grid with one axis, and settings that make it fast."""
    noise = {"d_a": [1e-4, 1e-2]}
    return {
        "esn_noise": ("tanh", noise, {"neurons": 4, "steps": 8, "repeats": 8}),
        "esn_task": ("tanh", noise, TASK),
        "noise_budget": ("tanh", noise, TASK),
        "noise_tolerance": ("tanh", {"limit": [1.2, 1.6]}, TASK),
        "compare_remedies": ("tanh", noise, TASK),
        "weight_sweep": ("gaussian", {"factors": [[0], [30]]}, {"limit": 12, "trials": 1}),
        "analog_inference": ("pcm", {"output_noise": [0, 30]}, {"limit": 12, "trials": 1, "times": [0]}),
        "inference_budget": ("rram", {"output_noise": [0.1, 30]}, {"limit": 12, "trials": 1, "layers": 0}),
        "calibrate": ("optical", noise, PLAN),
    }


STORED_RUN_PATHS = {
    path.stem: path
    for pattern in ("runs/format-1/*.h5", "*/stored/*.h5")
    for path in sorted(Path(__file__).parents[1].glob(pattern))
}


@pytest.fixture(scope="session")
def stored_runs():
    """Every stored run file's result, by the file's stem."""
    return {name: hw.load_run(path) for name, path in STORED_RUN_PATHS.items()}


@pytest.fixture(params=STORED_RUN_PATHS)
def stored_run(request, stored_runs):
    return stored_runs[request.param]
