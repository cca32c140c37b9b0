"""First-order predictions against sampling, where the linearisation fails and where it holds."""

import numpy as np
import pytest

import hwnoise as hw

SQUARE_WAVE = 0.6 * np.sign(np.sin(2 * np.pi * (np.arange(90) + 0.5) / 30))
W_IN = np.random.default_rng(0).uniform(-1, 1, 24)


def build_channel_twin(path):
    """Return the twin of 24 channels with a tanh curve."""
    drives = np.tile(np.linspace(-1, 1, 17), 40)
    frames = np.random.default_rng(0).normal(np.tanh(2 * drives)[:, None], 0.03, (len(drives), 24))
    hw.calibrate_frames(frames, drives, dark=0).save(path)
    return hw.open_device(path, seed=1)


def assert_failed_steps_are_masked(device, reservoir):
    theory = hw.predict_noise(device, reservoir, SQUARE_WAVE)
    run = hw.esn_noise(device, reservoir, SQUARE_WAVE, repeats=4000)
    is_valid = np.isfinite(theory.variance)
    assert is_valid[0]
    assert not is_valid.all()
    assert np.isnan(theory.mean[~is_valid]).all()
    assert np.abs(np.log(run.variance / theory.variance))[is_valid].max() < np.log(3)
    assert "First-order theory fails" in theory.notes[0]
    assert theory.notes[0] in str(theory)


@pytest.mark.parametrize(
    ("settings", "matrix", "gamma"),
    [
        ({"d_a": 2e-4, "d_m": 1e-3}, hw.ring_matrix(24), 1.3),
        ({"d_a": 1e-6}, hw.ring_matrix(24), 1.3),
        ({"d_drift": 1e-3, "drift_time": 10}, hw.ring_matrix(24), 1.3),
        ({"d_a": 2e-4}, hw.random_matrix(24), 2.5),
        ({"d_drive": 9}, hw.ring_matrix(24), 0.0),
    ],
)
def test_failed_steps_are_nan(settings, matrix, gamma, caplog):
    device, reservoir = (
        hw.open_device("tanh", seed=2, **settings),
        hw.Reservoir(w_in=W_IN, w_res=matrix, gamma=gamma),
    )
    if gamma:
        assert_failed_steps_are_masked(device, reservoir)
    else:
        assert np.isnan(hw.predict_noise(device, reservoir, SQUARE_WAVE).variance).all()
    assert "First-order theory fails" in caplog.text


def test_failed_steps_of_parallel_channels_are_nan(tmp_path):
    device = build_channel_twin(tmp_path / "twin.toml")
    assert_failed_steps_are_masked(device, hw.Reservoir(w_in=0.3 * W_IN, w_res=hw.ring_matrix(24), gamma=0.7))
    assert not hw.predict_noise(
        device, hw.Reservoir(w_in=W_IN, w_res=hw.ring_matrix(24), gamma=0.2), SQUARE_WAVE
    ).notes


@pytest.mark.parametrize(
    ("name", "settings", "gamma"),
    [
        ("tanh", {}, 1.3),
        ("tanh", {"d_a": 1e-14}, 0.9),
        ("tanh", {"d_a": 2e-4, "d_m": 1e-3}, 0.9),
        ("tanh", {"d_a": 2e-4, "d_m": 1e-3}, 2.5),
        ("optical", {"layout": "multiplexed", "guard_slots": 4, "bandwidth": 0.3}, 0.9),
        ("memristive", {}, 0.9),
    ],
)
def test_a_valid_prediction_has_no_note(name, settings, gamma):
    device = hw.open_device(name, seed=2, **settings)
    theory = hw.predict_noise(
        device, hw.Reservoir(w_in=W_IN, w_res=hw.ring_matrix(24), gamma=gamma), SQUARE_WAVE
    )
    assert np.isfinite(theory.variance).all()
    assert not theory.notes
