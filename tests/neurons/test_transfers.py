"""Noise-free neurons against their formulas in NumPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import constants

import hwnoise as hw

DRIVE = (
    np.concatenate([np.linspace(-12, 12, 4001), np.geomspace(1e-9, 1, 50)]).astype(np.float32).astype(float)
)


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({"alpha": 1.7, "gain": -2, "bias": 0.25}, lambda d: -2 * 1.7 * (d + 0.25)),
        ({"transfer": "tanh", "alpha": 0.5, "dark": 3}, lambda d: np.tanh(d / 2) + 3),
        ({"transfer": "sigmoid", "alpha": 2}, lambda d: 1 / (1 + np.exp(-2 * d))),
        ({"transfer": "relu", "bias": -1}, lambda d: np.maximum(d - 1, 0)),
        (
            {"transfer": "mach_zehnder", "v_pi": 4, "bias": 0.5, "extinction": 20},
            lambda d: 0.01 + 0.99 * np.sin(np.pi / 8 * (d + 0.5)) ** 2,
        ),
        (
            {"transfer": "table", "table_drive": [-3, 0, 0.5, 2, 7], "table_response": [1, 0, 2, 2.5, -1]},
            lambda d: np.interp(d, [-3, 0, 0.5, 2, 7], [1, 0, 2, 2.5, -1]),
        ),
    ],
)
def test_transfer(settings, formula):
    np.testing.assert_allclose(
        hw.open_device("linear", **settings).neurons.respond(DRIVE), formula(DRIVE), 1e-6, 1e-6
    )


@pytest.mark.parametrize("name", ["tanh", "sinh"])
def test_small_outputs_keep_their_relative_accuracy(name):
    values = hw.open_device("linear", transfer=name).neurons.respond(DRIVE)
    np.testing.assert_allclose(values, getattr(np, name)(DRIVE), rtol=1e-6)


@pytest.mark.parametrize("layout", ["parallel", "multiplexed"])
def test_memristor_has_a_sinh_current_and_a_state_that_decays(layout):
    drives = np.r_[np.ones(10), np.full(30, 0.1), np.random.default_rng(0).uniform(-1, 1, 30)]
    state, expected = 0.5, []
    for drive in drives:
        state += (1 - np.exp(-1 / 4)) * (1 / (1 + np.exp(-2 * 1.5 * drive)) - state)
        expected.append((0.3 + 0.7 * state) * np.sinh(1.5 * drive) / np.sinh(1.5))
    device = hw.open_device("memristive", d_a=0, d_m=0, memory_time=4, memory_share=0.7, layout=layout)
    if layout == "parallel":
        sequence = device.neurons.start(0, 1, 1)
        values = [sequence.step([[drive]]).values.item() for drive in drives]
    else:
        values = device.neurons.respond(drives)
    np.testing.assert_allclose(values, expected, atol=1e-6)


def test_link_parameters_give_johnson_shot_and_intensity_noise():
    link_settings = {
        "power": 2e-4,
        "responsivity": 0.9,
        "bandwidth": 5e9,
        "rin": -140,
        "load": 50,
        "temperature": 300,
    }
    current = 2e-4 * 0.9
    for timing in ({}, {"layout": "multiplexed", "slot_time": 5e-11}):
        neurons = hw.open_device("optical", seed=1, **link_settings, **timing).neurons
        assert neurons.response_scale.gain == pytest.approx(current)
        for drive, transmission in ((-1, 0), (0, 0.5), (1, 1)):
            amperes = current * neurons.respond(np.full(400_000, drive))[100:]
            density = (
                4 * constants.k * 300 / 50
                + 2 * constants.e * transmission * current
                + 1e-14 * (transmission * current) ** 2
            )
            assert amperes.var() == pytest.approx(density * 5e9, rel=0.015, abs=0)


def test_default_bandwidth_equals_an_explicit_one():
    settings = {"power": 1e-3, "step_time": 1e-10}
    assert (
        hw.open_device("optical", **settings).neurons.model
        == hw.open_device("optical", **settings, bandwidth=1e9).neurons.model
    )


def test_a_table_from_pandas_is_logged(tmp_path):
    table = {"table_drive": range(3), "table_response": pd.Series([0, 1, 4.0])}
    hw.esn_noise_study(hw.open_device("linear", transfer="table", **table), steps=2, out=tmp_path / "run.h5")
    assert hw.load_run(tmp_path / "run.h5").record.device["recipe"]["settings"]["table_response"] == [0, 1, 4]


def test_presets_are_labelled_illustrative():
    for name in ("optical", "memristive"):
        assert "illustrative" in hw.open_device(name).describe()["note"]
