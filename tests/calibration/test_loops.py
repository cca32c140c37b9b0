import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter

import hwnoise as hw
from hwnoise.device.keys import generator
from hwnoise.runfile.progress import watch_progress

MASK = generator(5).uniform(-1, 1, 20)
SLOT_TIME = 2e-8
NARMA = {"seeds": 2, "train": 2000, "validation": 400, "test": 1500}


def open_loop(delay, feedback, phase, bandwidth, *, oversampling=1, drift=0.0, curve=None, limits=(-1, 1)):
    """A loop in volts that shares no code with the emulator. `bandwidth` is in cycles per slot."""
    rng, lag = generator(7), round(delay * oversampling)
    decay = math.exp(-2 * math.pi * bandwidth / oversampling)

    def acquire_states(inputs):
        drive = 0.5 * np.outer(inputs, MASK).repeat(oversampling)
        line = np.zeros(lag + len(drive))
        for start in range(0, len(drive), lag):
            chunk = drive[start : start + lag]
            angle = phase + np.pi / 2 * (chunk + feedback * line[start : start + len(chunk)])
            power = (curve or np.sin)(angle / 2) ** 2 + rng.normal(0, 2e-3, len(chunk))
            filtered, _ = lfilter([1 - decay], [1, -decay], power, zi=[decay * line[lag + start - 1]])
            line[lag + start : lag + start + len(chunk)] = filtered
        states = line[lag + oversampling - 1 :: oversampling].reshape(len(inputs), -1)
        return states + 0.1 + rng.normal(0, 1e-3, states.shape) + rng.normal(0, drift)

    return hw.reservoir_from_callable(acquire_states, node_count=20, limits=limits, seed=1)


def assert_consistent(estimate, expected, max_width):
    """The truth is within twice the 95% interval, about four standard errors, and the interval is narrow."""
    assert 2 * estimate.low - estimate.value <= expected <= 2 * estimate.high - estimate.value
    assert estimate.high - estimate.low < max_width


@pytest.mark.parametrize(
    ("delay", "feedback", "phase", "bandwidth", "oversampling"),
    [
        (21, 0.9, 0.8, 0.3, 1),
        (20, -0.7, 2.0, 0.05, 1),
        (7, 1.1, 3.0, 0.5, 1),
        (63, 0.5, 4.4, 0.15, 1),
        (22.25, 0.8, 5.5, 0.2, 4),
        (18.5, -1.0, 1.2, 0.1, 2),
    ],
)
def test_parameters_of_an_independent_loop_are_recovered(delay, feedback, phase, bandwidth, oversampling):
    with open_loop(delay, feedback, phase, bandwidth, oversampling=oversampling) as loop:
        fit = hw.calibrate(loop, mask=MASK, slot_time=SLOT_TIME, steps=1200, samples_per_node=oversampling)
    assert fit.verdict == "fits"
    assert fit.delay.value == pytest.approx(delay * SLOT_TIME, abs=0.02 * SLOT_TIME)
    assert_consistent(fit.feedback_gain, feedback, 0.2)
    assert_consistent(fit.input_gain, 0.5, 0.15)
    assert_consistent(fit.phase, phase, 0.3)
    assert_consistent(fit.bandwidth, bandwidth / SLOT_TIME, 0.03 * bandwidth / SLOT_TIME)
    assert_consistent(fit.loop_noise, 4e-6, 2.5e-6)
    assert_consistent(fit.d_floor, 1e-6, 0.8e-6)


def test_delay_is_found_at_an_extremum_of_the_curve():
    device = hw.open_device(
        "delay_loop",
        seed=1,
        node_count=20,
        delay_nodes=37,
        input_gain=1.2,
        feedback_gain=-0.8,
        bias=0.09,
        d_a=1e-5,
    )
    fit = hw.calibrate(device, steps=600, input_range=(-1, 1))
    assert abs(fit.loop_gain.value) < 0.02
    assert (fit.verdict, fit.delay_nodes.value) == ("fits", 37)
    assert_consistent(fit.feedback_gain, -0.8, 0.05)


def test_time_resolution_is_selected_and_the_twin_has_the_device_range(tmp_path):
    with open_loop(22.25, 0.8, 1.0, 0.2, oversampling=4, limits=(0, 2)) as loop:
        fit = hw.calibrate(loop, mask=MASK, steps=600)
        inputs = generator(2).uniform(0, 2, 300)
        measured = hw.record_states(loop, inputs).states
    twin = hw.open_device(fit.save(tmp_path / "twin.toml"), seed=1)
    assert fit.delay_nodes.value == pytest.approx(22.25, abs=0.02)
    assert np.std(hw.record_states(twin, inputs).states[0, 50:] - measured[0, 50:]) < 3e-3
    with pytest.raises(hw.InputError, match="outside"):
        hw.record_states(twin, [-1.0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"curve": lambda angle: np.sqrt(np.abs(angle - 0.5))}, "model misses"),
        ({"drift": 0.02}, "residual variance"),
        ({"feedback": 4.0}, "do not follow"),
    ],
)
def test_wrong_model_is_no_fit(changes, message):
    with open_loop(**{"delay": 21, "feedback": 0.5, "phase": 1.0, "bandwidth": 0.4} | changes) as loop:
        fit = hw.calibrate(loop, mask=MASK, steps=400, samples_per_node=1)
    assert fit.verdict == "no-fit"
    assert message in " ".join(fit.notes)
    for _, measured, _, accepted, outcome in fit.tables()[1].rows:
        bounds = re.sub("above (.*)", r"\1 to inf", accepted).replace("below", "-inf to").split(" to ")
        assert (float(bounds[0]) < measured < float(bounds[1])) == (outcome == "passes")


@pytest.mark.parametrize(("delay", "is_mismatched"), [(21, False), (20, False), (19, True), (23, True)])
def test_a_mismatched_delay_gives_the_matching_slot_time(delay, is_mismatched):
    with open_loop(delay, 0.9, 0.8, 0.3) as loop:
        fit = hw.calibrate(loop, mask=MASK, slot_time=SLOT_TIME, steps=200, samples_per_node=1)
    slot_times = [float(text) for text in re.findall(r"slot_time from 2e-08 to (\S+),", " ".join(fit.notes))]
    assert slot_times == pytest.approx([delay * SLOT_TIME / 21] * is_mismatched, rel=2e-3)


def test_open_loop_has_no_delay_and_constant_states_have_no_twin(tmp_path):
    fit = hw.calibrate(hw.open_device("delay_loop", seed=1, feedback_gain=0, d_a=1e-6), steps=300)
    assert (fit.delay.low, fit.delay.high) == (0, math.inf)
    fit = hw.calibrate(hw.open_device("delay_loop", input_gain=0, feedback_gain=0), steps=300)
    assert fit.verdict == "no-fit"
    with pytest.raises(hw.InputError, match="constant"):
        fit.save(tmp_path / "twin.toml")


def test_preset_with_a_high_pass_filter_and_guard_slots(tmp_path):
    truth = {"feedback_gain": 0.9, "input_gain": 0.4, "highpass_frequency": 2e3, "bandwidth": 3e5}
    timing = {"node_count": 20, "guard_slots": 3, "slot_time": 1e-6}
    device = hw.open_device("delay_loop", seed=1, bias=0.8, d_a=1e-6, dark=0.2, **truth, **timing)
    fit = hw.calibrate(device, steps=1000)
    assert {name: getattr(fit, name).value for name in truth} == pytest.approx(truth, rel=0.02)
    twin, inputs = hw.open_device(fit.save(tmp_path / "twin.toml"), seed=2), generator(0).uniform(-1, 1, 300)
    difference = hw.record_states(twin, inputs).states - hw.record_states(device, inputs).states
    assert np.sqrt(np.mean(difference[0, 100:] ** 2)) < 3e-3


def test_wide_run_determines_the_phase_of_a_weakly_driven_preset():
    fit = hw.calibrate(hw.open_device("delay_loop", seed=1, d_a=1e-5))
    assert_consistent(fit.phase, 1.7 * np.pi / 2, 0.05)
    assert_consistent(fit.feedback_gain, 1.25, 0.05)


def test_twin_of_the_virtual_loop_predicts_narma10(cli, tmp_path):
    twin_path, figure_path = tmp_path / "twin.toml", tmp_path / "fit.png"
    arguments = "--device", "sim:delay_loop", "--seed", 1, "--twin", twin_path, "--figure", figure_path
    summary = json.loads(cli("calibrate", *arguments, "--json").stdout)
    assert (summary["verdict"], summary["origin"]) == ("fits", "virtual bench")
    assert summary["delay"]["value"] == pytest.approx(51e-6, rel=1e-3)
    assert summary["bandwidth"]["value"] == pytest.approx(8e5, rel=0.02)
    assert figure_path.exists()
    with hw.open_device("sim:delay_loop", seed=2) as bench:
        measured = hw.esn_task(bench, "narma10", **NARMA).score.value
    predicted = hw.esn_task(hw.open_device(twin_path, seed=3), "narma10", **NARMA).score.value
    assert predicted == pytest.approx(measured, rel=0.1)
    assert measured < 0.3


def test_interrupted_calibration_resumes_to_the_same_estimates(cli, tmp_path):
    def interrupt_run(kind, done_count, total_count):
        if done_count == 1:
            raise KeyboardInterrupt

    def run_calibration(out):
        with hw.open_device("sim:delay_loop", seed=4, node_count=12) as bench:
            return hw.calibrate(bench, steps=400, out=out)

    with pytest.raises(KeyboardInterrupt), watch_progress(interrupt_run):
        run_calibration(path := tmp_path / "run.h5")
    with pytest.raises(hw.InputError, match="resume it first"):
        hw.load_run(path).save(tmp_path / "twin.toml")
    assert hw.resume(path).estimates == run_calibration(None).estimates
    cli("calibrate", path, "--twin", tmp_path / "twin.toml")
    assert hw.open_device(tmp_path / "twin.toml").state_source.node_count == 12


def test_drift_finds_a_changed_phase(cli, tmp_path):
    for index, bias in enumerate((1.0, 1.05)):
        device = hw.open_device(
            "delay_loop", seed=index, node_count=8, input_gain=1, feedback_gain=0.6, bias=bias, d_a=1e-5
        )
        hw.calibrate(device, steps=400, out=tmp_path / f"{index}.h5")
    changes = json.loads(cli("drift", tmp_path / "0.h5", tmp_path / "1.h5", "--json").stdout)["changes"]
    assert [change["figure"] for change in changes if change["is_significant"]] == ["loop_gain", "phase"]


def test_stored_run_and_twin_open():
    directory = Path(__file__).with_name("stored")
    fit, twin = hw.load_run(directory / "loop_calibration.h5"), hw.open_device(directory / "loop_twin.toml")
    assert fit.feedback_gain.value == pytest.approx(0.6, rel=0.02)
    predicted = hw.record_states(twin, fit.record.arrays["inputs"][1]).states[0]
    assert np.std((predicted - fit.record.arrays["states"][1])[20:]) < 0.01


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sim:electrodes", {}, "use record_states and calibrate_recording"),
        ("delay_loop", {"mask": MASK}, "mask does not apply"),
        ("delay_loop", {"dark": 0.1}, "dark does not apply"),
        ("delay_loop", {"steps": 10**8}, "above the limit"),
        ("delay_loop", {"levels": 5}, "levels"),
        ("sim:delay_loop", {"input_range": (-2, 2)}, "outside the device's input range"),
    ],
)
def test_invalid_calibration_is_refused(name, options, message):
    with hw.open_device(name) as device, pytest.raises(hw.InputError, match=message):
        hw.calibrate(device, **options)


def test_the_loop_gain_is_that_of_the_default_drive_when_a_wider_one_is_fitted():
    settings = {"node_count": 20, "bias": 1.8, "feedback_gain": 0.8, "input_gain": 0.1, "d_a": 1e-5}
    with hw.open_device("delay_loop", seed=1, **settings) as loop:
        fit = hw.calibrate(loop, steps=300)
    assert len(fit.record.arrays["states"]) == 4
    mean_state = 0.0
    for _ in range(200):
        phase = np.pi / 2 * (1.8 + 0.8 * mean_state)
        mean_state = np.sin(phase / 2) ** 2
    assert fit.loop_gain.value == pytest.approx(0.8 * np.pi / 4 * np.sin(phase), rel=0.02)
