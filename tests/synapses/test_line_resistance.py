"""Line resistance against a direct nodal solve, badcrossbar and ngspice; and its compensation."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import example, given, strategies as st
from scipy import sparse
from scipy.sparse.linalg import splu

import hwnoise as hw
from hwnoise.emulator.crossbars import line_resistance
from hwnoise.emulator.crossbars.nodal import solve_effective_conductances

WIRED = {"line_resistance": 2.5, "max_conductance": 1e-4, "off_level": 0.1}


def solve_nodes(conductances, resistance):
    """Return the output currents [output, input] for one-hot voltages, from Kirchhoff's equations."""

    def build_line(count, grounded_index):
        diagonal = np.full(count, 2.0)
        diagonal[-1 - grounded_index] = 1
        return (
            sparse.diags_array([diagonal, -1.0, -1.0], offsets=[0, 1, -1], shape=(count, count)) / resistance
        )

    output_count, input_count = conductances.shape
    cells = sparse.diags_array(conductances.T.ravel())
    rows = sparse.kron(sparse.eye_array(input_count), build_line(output_count, 0))
    columns = sparse.kron(build_line(input_count, -1), sparse.eye_array(output_count))
    system = sparse.block_array([[rows + cells, -cells], [-cells, columns + cells]], format="csc")
    sources = np.zeros((system.shape[0], input_count))
    sources[np.arange(input_count) * output_count, np.arange(input_count)] = 1 / resistance
    return splu(system).solve(sources)[-output_count:] / resistance


def solve_pair(weights, solve):
    """Return the effective weights of a differential pair of arrays with the settings `WIRED`."""
    scale = np.abs(weights).max()
    positive, negative = (solve(1e-5 + 9e-5 * np.maximum(sign * weights / scale, 0), 2.5) for sign in (1, -1))
    return (positive - negative) / 9e-5 * scale


def compute_relative_error(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)


@given(
    shape=st.tuples(st.integers(1, 24), st.integers(1, 24)),
    resistance=st.sampled_from([1e-3, 2.5, 1e3, 1e6]),
    open_fraction=st.sampled_from([0, 0.5, 1]),
)
@example(shape=(75, 90), resistance=10.0, open_fraction=0.5)
@example(shape=(1, 200), resistance=10.0, open_fraction=0)
@example(shape=(200, 1), resistance=10.0, open_fraction=0)
def test_the_solver_equals_a_direct_nodal_solve(shape, resistance, open_fraction):
    random = np.random.default_rng(0)
    conductances = random.uniform(1e-5, 1e-4, shape) * (random.random(shape) >= open_fraction)
    expected = solve_nodes(conductances, resistance)
    effective = solve_effective_conductances(conductances, resistance)
    np.testing.assert_allclose(effective, expected, rtol=1e-9, atol=1e-12 * expected.max())


@pytest.mark.parametrize(("size", "expected"), [(32, 0.933659), (64, 0.785460), (128, 0.492294)])
def test_uniform_arrays_give_the_mean_currents_of_badcrossbar(size, expected):
    effective = solve_effective_conductances(np.full((size, size), 1e-4), 1.0)
    assert effective.mean() / 1e-4 == pytest.approx(expected, abs=1e-6)


def solve_with_badcrossbar(conductances, resistance):
    badcrossbar = pytest.importorskip("badcrossbar")
    voltages = np.eye(conductances.shape[1])
    return badcrossbar.compute(voltages, 1 / conductances.T, resistance).currents.output.T


@pytest.mark.parametrize("solve", [solve_nodes, solve_with_badcrossbar])
@pytest.mark.parametrize("shape", [(40, 40), (13, 70), (70, 13)])
def test_products_equal_those_of_a_peer(shape, solve):
    random = np.random.default_rng(1)
    weights, inputs = random.normal(size=shape), random.normal(size=(5, shape[1]))
    outputs = hw.program_matrix(hw.open_device("generic", **WIRED), weights).multiply_inputs(inputs)
    assert compute_relative_error(outputs, inputs @ solve_pair(weights, solve).T) < 1e-6
    assert compute_relative_error(outputs, inputs @ weights.T) > 0.02


@pytest.mark.skipif(not shutil.which("ngspice"), reason="ngspice is not installed")
@pytest.mark.parametrize("shape", [(24, 24), (9, 40), (40, 9)])
def test_currents_equal_those_of_ngspice(shape, tmp_path):
    random = np.random.default_rng(2)
    conductances, voltages = random.uniform(1e-5, 1e-4, shape), random.uniform(0, 1, shape[1])
    lines = ["crossbar", *(f"VI{row} r{row}_0 0 {volts:.17g}" for row, volts in enumerate(voltages))]
    lines += [f"VO{column} c{shape[1]}_{column} 0 0" for column in range(shape[0])]
    for (column, row), conductance in np.ndenumerate(conductances):
        lines.append(f"RR{row}_{column} r{row}_{column} r{row}_{column + 1} 25")
        lines.append(f"RG{row}_{column} r{row}_{column + 1} c{row}_{column} {1 / conductance:.17g}")
        lines.append(f"RC{row}_{column} c{row}_{column} c{row + 1}_{column} 25")
    prints = [f"print i(VO{column})" for column in range(shape[0])]
    netlist = tmp_path / "crossbar.cir"
    netlist.write_text(
        "\n".join([*lines, ".control", "set numdgt=15", "op", *prints, "quit", ".endc", ".end\n"])
    )
    process = subprocess.run(
        ["ngspice", "-b", netlist], capture_output=True, text=True, check=True, timeout=60
    )
    expected = [float(value) for value in re.findall(r"i\(vo\d+\) = (\S+)", process.stdout)]
    np.testing.assert_allclose(
        solve_effective_conductances(conductances, 25.0) @ voltages, expected, rtol=1e-9
    )


def test_each_tile_has_its_own_lines():
    weights = np.random.default_rng(3).normal(size=(30, 50))
    device = hw.open_device("generic", tile_outputs=20, tile_inputs=32, **WIRED)
    tiles = [np.split(rows, [32], axis=1) for rows in np.split(weights, [20])]
    expected = np.block([[solve_pair(tile, solve_nodes) for tile in row] for row in tiles])
    assert compute_relative_error(hw.program_matrix(device, weights).read_weights(), expected) < 1e-6


@pytest.mark.parametrize(("preset", "expected"), [("generic", 2), ("pcm", 6)])
def test_lines_are_solved_once_per_programming_and_time(preset, expected, monkeypatch):
    calls = []

    def count_call(*arguments):
        calls.append(arguments)
        return solve_effective_conductances(*arguments)

    monkeypatch.setattr(line_resistance, "solve_effective_conductances", count_call)
    images, labels = hw.load_images(None)
    device, model = hw.open_device(preset, d_read_a=1e-4, **WIRED), hw.bundled_lenet()
    images = hw.black_on_white(images[:100])
    hw.analog_inference(device, model, images, labels[:100], layers=0, trials=1, times=[0, 10, 1000])
    assert len(calls) == expected


@pytest.mark.parametrize("mapping", ["differential", "offset"])
def test_compensation_reduces_the_weight_error(mapping):
    weights, errors = np.random.default_rng(4).normal(size=(60, 100)), {}
    for method in ("none", "gain", "conductance"):
        device = hw.open_device("generic", mapping=mapping, tile_inputs=64, line_compensation=method, **WIRED)
        errors[method] = compute_relative_error(hw.program_matrix(device, weights).read_weights(), weights)
    assert errors["gain"] < 0.6 * errors["none"]
    assert errors["conductance"] < 0.02 * errors["none"]


@pytest.mark.parametrize(("resistance", "has_failed"), [(10, False), (5000, True)])
def test_a_failed_compensation_is_reported(resistance, has_failed):
    weights, settings = (
        np.random.default_rng(5).normal(size=(32, 32)),
        WIRED | {"line_resistance": resistance},
    )
    matrix = hw.program_matrix(
        hw.open_device("generic", line_compensation="conductance", **settings), weights
    )
    assert ("failed in 1 of 1 tiles" in matrix.note) == has_failed
    assert (compute_relative_error(matrix.read_weights(), weights) > 0.02) == has_failed


def test_equal_targets_are_predistorted_once(monkeypatch):
    calls, predistort = [], line_resistance.Lines._predistort_tile
    monkeypatch.setattr(
        line_resistance.Lines, "_predistort_tile", lambda *args: calls.append(1) or predistort(*args)
    )
    device = hw.open_device("generic", line_compensation="conductance", **WIRED)
    first, second = np.random.default_rng(6).normal(size=(2, 16, 16))
    for weights in (first, second, first, second):
        assert compute_relative_error(hw.program_matrix(device, weights).read_weights(), weights) < 0.005
    assert len(calls) == 2


def test_lines_attenuate_read_noise():
    device = hw.open_device("generic", line_resistance=1e4, d_read_m=0.01)
    stored = hw.program_matrix(device, [[1.0]]).stored
    # One cell of 10 kilohms in series with two segments keeps a third of its conductance.
    assert stored.values().item() == pytest.approx(1 / 3)
    assert stored.read_variance().item() == pytest.approx(0.01 / 9)


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("generic", {"line_resistance": -1}, "line_resistance must be greater than or equal to 0, not -1"),
        ("generic", {"line_resistance": 1, "max_conductance": 100}, "max_conductance must be less than"),
        ("generic", {"line_resistance": 1, "tile_inputs": 4096}, "tile_inputs=4,096 is too large"),
        ("generic", {"line_resistance": 1}, "3,000 inputs is too large .* set tile_inputs to at most 2,048"),
        ("generic", {"line_resistance": 1, "cell": "table", "error_levels": [0]}, "needs max_conductance"),
        ("optical", {"line_resistance": 1}, "have no setting line_resistance"),
    ],
)
def test_invalid_lines_are_rejected(preset, settings, message):
    with pytest.raises(hw.InputError, match=message):
        hw.program_matrix(hw.open_device(preset, **settings), np.ones((2, 3000)))
