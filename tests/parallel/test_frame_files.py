"""Calibration from frame stacks in files."""

import json

import h5py
import numpy as np
import pytest
import tifffile

import hwnoise as hw

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LEVELS = np.linspace(0, 240, 13)


@pytest.fixture
def record_stack(create_camera):
    """Return counts[level, repeat, row, column] above a black level of 100."""

    def record_frames(side=6, seed=0):
        camera, frames = create_camera(side, seed=seed, crosstalk=0), []
        for level in LEVELS.repeat(60):
            camera.write_frame(np.full(side**2, level / 120 - 1))
            frames.append(np.rint(5000 * camera.read_frame() + 100))
        return camera, np.array(frames, np.uint16).reshape(len(LEVELS), 60, side, side)

    return record_frames


def write_stack(directory, layout, stack):
    frames, drives = stack.reshape(-1, *stack.shape[2:]), LEVELS.repeat(stack.shape[1])
    path = directory / layout
    if layout == "frames.tif":
        tifffile.imwrite(path, frames)
    elif layout == "levels.npy":
        np.save(path, stack)
    elif layout == "channels.npz":
        np.savez(path, drive=drives, response=frames.reshape(len(frames), -1))
    else:
        with h5py.File(path, "w") as file:
            file["drive"], file["camera/images"] = drives, frames
    return path, {"drives": LEVELS} if layout in ("frames.tif", "levels.npy") else {}


@pytest.mark.parametrize("layout", ["frames.tif", "levels.npy", "channels.npz", "named.h5"])
def test_a_stack_gives_the_cameras_law_and_twin(record_stack, tmp_path, layout):
    camera, stack = record_stack()
    path, options = write_stack(tmp_path, layout, stack)
    fit = hw.calibrate_file(path, dark=100, **options)
    assert (fit.verdict, fit.origin, fit.frame_shape) == ("fits", "file", (6, 6))
    assert (fit.d_a.value, fit.d_s.value) == pytest.approx((15**2, 1), rel=0.15)
    neurons = hw.open_device(fit.save(tmp_path / "twin.toml"), seed=1).neurons
    drive, scale = np.full(36, 0.3), neurons.response_scale
    counts = scale.offset + scale.gain * neurons.respond(np.tile(drive, (4000, 1)))
    assert counts.mean(axis=0) == pytest.approx(100 + 5000 * camera.compute_light(drive), abs=30)
    assert counts.var(axis=0) == pytest.approx(5000**2 * camera.compute_variance(drive), rel=0.2)


def test_the_command_bins_saves_and_reanalyses(record_stack, tmp_path, cli):
    path, _ = write_stack(tmp_path, "named.h5", record_stack()[1])
    outputs = [
        "--twin",
        tmp_path / "twin.toml",
        "--figure",
        tmp_path / "maps.png",
        "--out",
        tmp_path / "run.h5",
    ]
    process = cli("calibrate", path, "--binning", "2", "--json", *outputs)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["channel_count"] == 9
    assert hw.open_device(tmp_path / "twin.toml").neurons.channel_count == 9
    values = json.loads(cli("calibrate", tmp_path / "run.h5", "--dark", "100", "--json").stdout)
    assert values["d_s"]["value"] == pytest.approx(1 / 4, rel=0.25)


@pytest.mark.parametrize("fault", ["lag", "drift", "hysteresis"])
def test_faults_in_a_sorted_stack(record_stack, fault):
    stack, drives = record_stack()[1].astype(float), LEVELS.repeat(60)
    frames = stack.reshape(780, 6, 6)
    if fault == "lag":
        frames = np.concatenate([frames[:1], frames[:-1]])
    elif fault == "drift":
        frames *= 1 + 0.02 * np.sin(np.arange(780) / 15)[:, None, None]
    else:
        frames = np.concatenate([stack[:, :30], 1.02 * stack[::-1, 30:]]).reshape(780, 6, 6)
        drives = np.append(LEVELS, LEVELS[::-1])
    assert hw.calibrate_frames(frames, drives, dark=100).verdict.startswith("no-fit: ")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frames: (frames[1:], LEVELS), "a frame may have been dropped"),
        (lambda frames: (frames, np.arange(780) % 2), "need 3 to"),
        (lambda frames: (frames, None), "needs drives"),
        (lambda frames: (np.where(frames > 4000, np.nan, frames), LEVELS), "must be finite"),
        (lambda frames: (frames, frames), "one drive for all channels"),
        (lambda frames: (frames[..., None].repeat(3, 3), LEVELS), "one colour"),
    ],
)
def test_invalid_stacks(record_stack, change, message):
    with pytest.raises(hw.InputError, match=message):
        hw.calibrate_frames(*change(record_stack(2)[1].reshape(780, 2, 2)))
