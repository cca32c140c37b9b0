"""Stored files of twin format 2. They are never regenerated: every later release must read them."""

from pathlib import Path

import numpy as np
import pytest

import hwnoise as hw

STORED_DIRECTORY = Path(__file__).parent / "stored"


@pytest.mark.parametrize("kind", ["recording_calibration", "multiplier_calibration"])
def test_stored_run_loads_with_its_twin(kind):
    run = hw.load_run(STORED_DIRECTORY / f"{kind}.h5")
    assert (run.kind, run.build_twin().source["verdict"]) == (kind, "fits")


def test_stored_recording_twin_gives_the_recorded_dynamics():
    inputs = np.random.default_rng(1).uniform(-0.8, 0.8, 30)
    with hw.open_device(STORED_DIRECTORY / "recording_twin.toml") as twin:
        states = twin.state_source.start_sequence(1, 1).acquire_states(inputs).values[0]
    np.testing.assert_allclose(states[1:], np.c_[inputs[:-1], inputs[1:] ** 2], atol=0.15)


def test_stored_multiplier_twin_gives_the_recorded_nonlinearity():
    with hw.open_device(STORED_DIRECTORY / "multiplier_twin.toml", noise_scale=0) as twin:
        outputs = twin.crossbar.program_tile(np.eye(2), 0).multiply_inputs(np.array([[0.5, 1.0]]), 0).values
    np.testing.assert_allclose(outputs, [[0.25, 1.0]], atol=0.05)
