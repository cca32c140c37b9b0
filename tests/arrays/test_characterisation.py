"""Characterisation from synthetic files, from measured files, and on `sim:crossbar`."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import hwnoise as hw
from hwnoise.device.pulse_model import PulseModel, PulseResponse

SOFT_BOUNDS = PulseModel(
    potentiation=PulseResponse(step=(0.05, -0.05)), depression=PulseResponse(step=(0.0, -0.1))
)


@pytest.fixture
def recordings():
    if not (directory := Path(os.environ.get("HWNOISE_REFERENCE_DATA", "missing")) / "recordings").is_dir():
        pytest.skip("HWNOISE_REFERENCE_DATA is not set")
    return directory


@pytest.mark.parametrize(("polarity", "name"), [("potentiation", "set"), ("depression", "reset")])
def test_measured_ramps_are_predicted_from_earlier_ramps(recordings, polarity, name):
    ramps = hw.read_table(recordings / f"pulse_{name}.csv")
    fit, held_out = hw.characterise_files(**{polarity: ramps.iloc[:, :20]}), ramps.to_numpy()[:, 20:]
    simulated = fit.simulate_ramps(polarity, np.tile(held_out[0], 100), 100)
    predicted, measured = simulated[:, 100] - simulated[:, 0], held_out[100] - held_out[0]
    assert predicted.mean() == pytest.approx(measured.mean(), rel=0.1)
    assert 1 / 1.5 < predicted.std() / measured.std(ddof=1) < 1.5


def test_measured_programming_error_is_predicted_for_other_cells(recordings, tmp_path):
    cells = hw.read_table(recordings / "rram_figure_2.xlsx", sheet="Fig. 2g")
    twin = hw.open_device(hw.characterise_files(programming=cells[::2]).save(tmp_path / "twin.toml"))
    targets, stored = cells[1::2].to_numpy().T
    levels = (targets[None] - 2) / 18
    errors = 18 * (twin.crossbar.program_tile(levels, 1).compute_mean_levels() - levels)
    assert errors.std() == pytest.approx(np.std(stored - targets), rel=0.03)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(-30, 30)), min_size=1, max_size=6))
def test_pulses_follow_the_closed_form_of_soft_bounds(pairs):
    levels, counts = np.array(pairs).T
    cells = SOFT_BOUNDS.create_cells(levels)
    expected = np.where(counts > 0, 1 - (1 - levels) * 0.95**counts, levels * 0.9**-counts)
    np.testing.assert_allclose(cells.apply_pulses(counts), expected, atol=1e-12)
    assert cells.pulse_count == np.abs(counts).sum()


def test_update_smaller_than_a_step_is_unbiased():
    cells = SOFT_BOUNDS.create_cells(np.full((2, 20_000), 0.5), seed=1)
    changes = cells.apply_update([[0.005], [-0.01]]) - 0.5
    np.testing.assert_allclose(changes.mean(axis=1), [0.005, -0.01], rtol=0.05)


def test_lag_restarts_when_the_polarity_changes():
    response = {"lag": 0.5, "lag_pulses": 1e-3}
    model = PulseModel(
        potentiation={"step": (0.1, 0), **response}, depression={"step": (-0.1, 0), **response}
    )
    cells = model.create_cells([0.5])
    assert [cells.apply_pulses(count)[0] for count in (1, 1, -1, 1)] == pytest.approx([0.55, 0.65, 0.6, 0.65])


@pytest.mark.parametrize(
    ("counts", "message"), [(0.5, "integers"), ([1, 1, 1], "shape"), (-1, "no depression")]
)
def test_invalid_pulses_change_no_cell(counts, message):
    cells = PulseModel(potentiation=SOFT_BOUNDS.potentiation).create_cells([0.1, 0.2])
    with pytest.raises(hw.InputError, match=message):
        cells.apply_pulses(counts)
    assert cells.levels.tolist() == [0.1, 0.2]


def test_ramp_noise_is_separated_in_a_long_table_of_resistances():
    random, levels = np.random.default_rng(0), [np.full(200, 0.1)]
    gains = random.normal(1, 0.05, 200)
    for _ in range(60):
        levels.append(levels[-1] + 0.02 * gains * (1 - levels[-1]) + random.normal(0, 0.002, 200))
    readings = 1e-5 + 9e-5 * random.normal(np.transpose(levels), 0.003)
    ramps, pulses = np.indices(readings.shape).reshape(2, -1)
    table = pd.DataFrame({"ramp": ramps, "pulse": pulses, "R (kOhm)": 1e-3 / readings.ravel()})
    response = hw.characterise_files(potentiation=table, conductance=(1e-5, 1e-4)).model.pulses.potentiation
    assert response.compute_step(np.array([0.2, 0.6]), np.inf) == pytest.approx([0.016, 0.008], rel=0.03)
    assert np.sqrt([response.d_read, response.d_step, response.d_gain]) == pytest.approx(
        [0.003, 0.002, 0.05], rel=0.25
    )


def test_files_of_loops_retention_and_endurance_enter_the_twin(tmp_path, cli):
    volts = np.interp(np.arange(401), [0, 100, 300, 400], [0, 2, -2, 0]).round(6)
    is_set = (np.arange(401) >= 60) & (np.arange(401) < 245)
    currents = np.abs(np.where(is_set, 1e-4, 1e-5) * (volts + 2.5 * volts**3))
    times, cycles = np.array([0, 1, 10, 100.0]), 10 ** np.arange(7)
    tables = {
        "iv": {"V1 (mV)": 1e3 * volts, "I1 (A)": currents},
        "retention": {"time (min)": times}
        | {f"cell {g} (uS)": 10 + g * (1 - times / 500) for g in (10, 50, 80)},
        "endurance": {"cycle": cycles, "LRS (ohm)": 1e6 / np.array([100] * 5 + [46, 19]), "HRS (ohm)": 1e5},
    }
    options = ["--read-voltage", 0.2, "--conductance", 1e-5, 1e-4, "--twin", path := tmp_path / "twin.toml"]
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(tmp_path / f"{name}.csv", index=False)
        options += [f"--{name}", tmp_path / f"{name}.csv"]
    process = cli(
        "characterise-files",
        *options,
        "--json",
        "--out",
        tmp_path / "run.h5",
        "--figure",
        tmp_path / "fit.png",
    )
    summary = json.loads(process.stdout)
    expected = {
        "set_voltage": 1.2,
        "reset_voltage": -0.9,
        "on_off_ratio": 10,
        "retention_change": -0.2,
        "failure_cycle": 1e5,
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert hw.load_run(tmp_path / "run.h5").origin == "file"
    matrix = hw.program_matrix(hw.open_device(path), [[1.0, 0.0, -0.5]])
    assert matrix.multiply_inputs([0.5, 1.0, 0.0]) == pytest.approx((0.5 + 0.1 * 0.125) / 1.1, rel=1e-4)
    np.testing.assert_allclose(matrix.read_weights(time=6000), [[0.8, 0, -0.4]], atol=1e-6)
    worn = hw.program_matrix(hw.open_device(path, cycle_count=1e5), [[1.0, 0.2]])
    np.testing.assert_allclose(worn.read_weights(), [[0.4, 0.2]], atol=1e-6)
    with pytest.raises(hw.InputError, match="time=7,000 s is unknown"):
        matrix.read_weights(time=7000)
    with pytest.raises(hw.InputError, match="cycle_count"):
        hw.open_device(path, cycle_count=1e7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "at least one"),
        ({"potentiation": np.linspace(1, 0.5, 20)}, "must rise"),
        ({"potentiation": [1.0, 2.0, 3.0]}, "8 consecutive readings"),
        ({"potentiation": np.ones(20)}, "no range"),
        ({"depression": pd.DataFrame({"R (ohm)": [1e3, -1e3]})}, "must be positive"),
        ({"iv": [[0.1, 1e-6], [0.2, 2e-6]]}, "read_voltage"),
        ({"retention": pd.DataFrame({"a": [1.0], "b": [2.0]})}, "needs a time column"),
        ({"retention": [[-1, 1.0], [1, 0.9]]}, "zero or more"),
        ({"endurance": [[1, 2.0], [2, 2.0]]}, "two columns"),
        ({"programming": pd.DataFrame({"target (uS)": [1.0], "stored (uA)": [1.0]})}, "read_voltage"),
        ({"programming": {"a": 1}}, "a path, a data frame or an array"),
    ],
)
def test_invalid_file_is_refused(arguments, message, tmp_path):
    with pytest.raises(hw.InputError, match=message):
        hw.characterise_files(**arguments, out=tmp_path / "run.h5")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("selectors", [True, False])
def test_bench_characterisation_recovers_the_virtual_cells(open_array, selectors):
    device, bench = open_array(drift_exponent=0.02, endurance=400, selectors=selectors, d_read_m=1e-5)
    bench.circuit.is_stuck[2, 3] = True
    options = {
        "cells": [(0, 0), (1, 1), (2, 2), (2, 3)],
        "ramps": 1,
        "pulses": 16,
        "cycles": 1000 * selectors,
    }
    result = hw.characterise_cells(device, **options, iv_loops=1 * selectors)
    pulses, summary = result.model.pulses, result.summary()
    assert pulses.depression.compute_step(np.array(0.7), np.inf) == pytest.approx(-0.7 * 0.02 / 0.7, rel=0.1)
    assert pulses.potentiation.compute_step(np.array(0.1), np.inf) == pytest.approx(
        0.4 * 0.024 * 1.1, rel=0.2
    )
    assert summary["retention_change"] == pytest.approx(101**-0.02 - 1, abs=0.015)
    assert any("[2, 3] missed" in text for _, text in result.record.events)
    assert (bench.matrix.hot_switch_count, bench.circuit.is_enabled) == (0, False)
    if selectors:
        assert 0.7 < summary["set_voltage"] < 0.9
        assert 300 < summary["failure_cycle"] < 700


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cells": [(3, 0)]}, "outside the array"),
        ({"potentiation_voltage": 3.0}, "beyond the limits"),
        ({"twin": 3}, "path"),
    ],
)
def test_invalid_plan_sends_no_pulse(open_array, options, message):
    device, bench = open_array()
    with pytest.raises(hw.InputError, match=message):
        hw.characterise_cells(device, **options)
    assert not bench.circuit.pulse_counts.any()
