"""Parallel benches: safety, frame faults, and the experiments."""

from pathlib import Path

import numpy as np
import pytest

import hwnoise as hw

PLAN = {"levels": 17, "repeats": 16, "passes": 3}
TASK = {
    "neurons": 6,
    "seeds": 1,
    "washout": 20,
    "train": 100,
    "validation": 50,
    "test": 50,
    "input_scale": 0.2,
}


def test_levels_stay_within_limits_and_ramp(create_camera):
    camera, frames = create_camera(2), []
    camera.write_frame = lambda levels: frames.append(levels)
    with camera.open_bench(limits=(0, 0.7), drive=(0.1, 0.7), ramp_step=0.1) as bench:
        assert not frames
        assert bench.neurons.respond([[1, -1, 0.5]]).shape == (1, 3)
        assert frames[-1] == pytest.approx([0.7, 0.1, 0.55, 0.4])
        assert camera.is_lit
        ramp_start = len(frames) - 1
    assert 0 <= np.min(frames) <= np.max(frames) <= 0.7
    assert np.abs(np.diff(frames[ramp_start:], axis=0)).max() <= 0.1 + 1e-12
    assert not frames[-1].any()
    assert not camera.is_lit


FAULTS = {
    r"shape \(63,\), expected \(64,\)": lambda frame, previous: frame[1:],
    r"shape \(8, 8\), expected \(64,\)": lambda frame, previous: frame.reshape(8, 8),
    "dropped a frame: read_frame returned None": lambda frame, previous: None,
    "1 of 64 readings are NaN, the first in channel 63": lambda frame, previous: np.append(frame[1:], np.nan),
    "dropped a frame: all 64 readings equal": lambda frame, previous: previous,
    "expected real numbers": lambda frame, previous: "timeout",
    "failed in read_frame: ZeroDivisionError": lambda frame, previous: 1 / 0,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_frame_stops_the_run_and_it_resumes(create_camera, tmp_path, message):
    camera, frames, path = create_camera(), [], tmp_path / "run.h5"

    def read_frame():
        frames.append(camera.read_frame())
        return FAULTS[message](frames[-1], frames[-2]) if len(frames) == 600 else frames[-1]

    with camera.open_bench(read_frame) as bench:
        with pytest.raises(hw.InstrumentError, match=message):
            hw.calibrate(bench, out=path, **PLAN)
        assert not camera.is_lit
        assert not camera.levels.any()
        partial = hw.load_run(path)
        assert partial.record.done.tolist() == [True, True, False, False]
        first_pass = np.array(partial.record.arrays["frame_response"][0])
        resumed = hw.resume(path, bench)
    assert resumed.verdict == "fits"
    assert np.array_equal(resumed.record.arrays["frame_response"][0], first_pass)


@pytest.mark.parametrize(
    ("drive", "message"), [([0, 1.5], "1.5 is outside the range"), (np.zeros(5), "5 neurons exceed .* of 4")]
)
def test_an_invalid_drive_switches_the_outputs_off(create_camera, drive, message):
    camera = create_camera(2)
    with camera.open_bench() as bench:
        bench.neurons.respond([0.5])
        with pytest.raises(hw.InputError, match=message):
            bench.neurons.respond(drive)
        assert not camera.is_lit
        assert not camera.levels.any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"drive": (-2, 1)}, "drive reaches -2, beyond the limits"),
        ({"channel_count": 0}, "channel_count must be greater"),
        ({"frame_shape": (3, 3)}, "must have 4 entries"),
        ({"dark": True, "switch": None}, "needs a switch"),
        ({"track": "bias"}, "not to parallel channels"),
    ],
)
def test_invalid_settings(create_camera, settings, message):
    with pytest.raises(hw.InputError, match=message):
        create_camera(2).open_bench(**settings)


def test_discarding_frames_removes_a_buffers_lag(create_camera):
    camera = create_camera(4)
    queue = [camera.read_frame()]

    def read_frame():
        queue.append(camera.read_frame().reshape(4, 4))
        return queue.pop(0)

    with camera.open_bench(read_frame, discard_frames=1, frame_shape=(4, 4)) as bench:
        assert hw.calibrate(bench, **PLAN).verdict == "fits"


@pytest.fixture(scope="module")
def camera_twin(tmp_path_factory):
    with hw.open_device("sim:camera", seed=3, rows=4, columns=6) as bench:
        fit = hw.calibrate(bench)
    return fit, fit.save(tmp_path_factory.mktemp("camera") / "twin.toml")


def test_the_virtual_camera_has_its_stated_physics(camera_twin):
    fit = camera_twin[0]
    assert (fit.verdict, fit.origin, fit.frame_shape) == ("fits", "virtual bench", (4, 6))
    assert fit.d_s.value == pytest.approx(1 / 5000, rel=0.1)
    assert fit.d_a.value == pytest.approx((10 / 5000) ** 2, rel=0.15)
    assert fit.estimates["d_m_common"].value == pytest.approx(0.005**2, rel=0.3)
    assert fit.crosstalk[7, 8] == pytest.approx(0.02 / 0.92, abs=0.005)
    assert fit.maps["half_drive"].std() > 0.1


@pytest.mark.parametrize("experiment", ["noise", "task"])
def test_compare_with_fewer_neurons_than_channels(camera_twin, experiment):
    with hw.open_device("sim:camera", seed=3, rows=4, columns=6) as bench:
        settings = {"train": 1000, "test": 1000} if experiment == "task" else {"steps": 10}
        result = hw.compare(bench, camera_twin[1], experiment, neurons=14, tolerance=0.1, **settings)
    assert result.verdict == "agree"


def test_a_coupled_twin_keeps_its_channel_count(camera_twin):
    twin = hw.open_device(camera_twin[1], seed=1)
    hw.attach_coupling(twin, hw.open_device("generic", seed=1))
    assert twin.neurons.channel_count == 24
    assert hw.esn_task(twin, **TASK).complete


def test_experiments_run_on_the_bench_and_on_its_twin(camera_twin):
    twin = hw.open_device(camera_twin[1], seed=1)
    assert hw.noise_budget(twin, **TASK).costliest
    assert hw.noise_tolerance(twin, limit=0.9, **TASK).complete
    images, labels = hw.load_images(None)
    classifier = hw.bundled_lenet(), hw.black_on_white(images[:8]), labels[:8]
    with hw.open_device("sim:camera", seed=3, rows=4, columns=6) as bench:
        for device in (bench, twin):
            assert hw.compare_remedies(device, **TASK).complete
            assert hw.esn_noise_study(device, neurons=5, steps=5, repeats=8).complete
            assert hw.weight_sweep(device, *classifier, factors=[1], trials=1, layers=[0]).complete
            with pytest.raises(hw.InputError, match="25 neurons exceed the device's channel_count of 24"):
                hw.esn_task(device, **TASK | {"neurons": 25})
    with pytest.raises(hw.InputError, match="use the experiment channel_calibration"):
        hw.sweep("calibration", "sim:camera", {"laser_power": [1.0]})
    axes = {"laser_power": [0.25, 1.0]}
    sweep = hw.sweep("calibrate", "sim:camera", axes, settings=PLAN | {"synapses": False}, seed=1)
    spans = sweep.to_xarray()["channel_span"].mean("channel").values
    assert spans[1] / spans[0] == pytest.approx(4, rel=0.02)


def test_the_fused_run_equals_single_steps(camera_twin):
    neurons = hw.open_device(camera_twin[1], seed=1).neurons
    reservoir = hw.Reservoir(w_in=np.linspace(-1, 1, 11), w_res=hw.ring_matrix(11))
    inputs, sequence = np.sin(np.arange(12)), neurons.start(5, 70, 11)
    expected = hw.device.neurons.NeuronSequence.run(sequence, reservoir, inputs).outputs
    assert neurons.start(5, 70, 11).run(reservoir, inputs).outputs == pytest.approx(expected, abs=1e-5)


def test_theory_matches_the_twins_sampled_moments(camera_twin):
    twin, inputs = hw.open_device(camera_twin[1], seed=1, d_drive=1e-4), np.sin(np.arange(12))
    reservoir = hw.Reservoir(
        w_in=np.linspace(-1, 1, 15), w_res=hw.random_matrix(15), gamma=0.9, beta=0.5, leak=0.7
    )
    outputs = twin.neurons.start(1, 10_000, 15).run(reservoir, inputs).outputs[..., 0]
    prediction = hw.predict_noise(twin, reservoir, inputs)
    assert prediction.mean == pytest.approx(outputs.mean(axis=1), abs=1e-3)
    assert prediction.variance == pytest.approx(outputs.var(axis=1), rel=0.07)


def test_settings_scale_a_twins_channels(camera_twin):
    drive, noise = np.zeros((4000, 24)), dict.fromkeys(("d_a", "d_s", "d_m", "d_a_common", "d_m_common"), 0)
    assert not np.ptp(hw.open_device(camera_twin[1], **noise).neurons.respond(drive), axis=0).any()
    readings = hw.open_device(camera_twin[1], seed=1, **noise | {"d_a": 1e-4}).neurons.respond(drive)
    assert readings.var(axis=0).mean() == pytest.approx(1e-4, rel=0.03)
    with pytest.raises(hw.InputError, match="a curve for each channel"):
        hw.open_device(camera_twin[1], transfer="tanh")


def test_stored_files_open():
    directory = Path(__file__).parent / "stored"
    fit, twin = hw.load_run(directory / "channels.h5"), hw.open_device(directory / "twin.toml", seed=1)
    readings = twin.neurons.respond(np.zeros((2000, 4)))
    assert readings.mean(axis=0) == pytest.approx(fit.curves[:, 3], abs=0.01)
    assert readings.var(axis=0) == pytest.approx(fit.compute_covariance(0).diagonal(), rel=0.2)
