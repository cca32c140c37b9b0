"""A twin has the faults of its device: a coarse DAC, dead neurons, stuck cells, common noise, bias drift."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import hwnoise as hw
from hwnoise.calibration.fitting.dac import find_dac
from hwnoise.calibration.fitting.error_table import tabulate_readings
from hwnoise.core.errors import InputError
from hwnoise.device.neuron_model import NeuronModel

MULTIPLEXED = {"layout": "multiplexed"}


def calibrate_neurons(preset="optical", seed=1, plan=None, **device_settings):
    with hw.open_device(preset, seed=seed, **device_settings) as device:
        return hw.calibrate(device, synapses=False, **plan or {})


@pytest.mark.parametrize(
    "fault", [{"dac_bits": 4}, {"dead_fraction": 0.1}, MULTIPLEXED | {"d_a_common": 1e-4}], ids=str
)
def test_the_twin_of_a_faulty_device_agrees_with_it(fault, tmp_path):
    with hw.open_device("optical", seed=1, **fault) as device:
        fit = hw.calibrate(device, synapses=False, out=tmp_path / "run.h5")
        assert hw.compare(device, fit.save(tmp_path / "twin.toml")).verdict == "agree"
    assert fit.verdict == "fits"
    assert (fit.d_a.value, fit.d_m.value) == pytest.approx((1e-4, 1e-3), rel=0.06)
    assert hw.load_run(tmp_path / "run.h5").build_twin().neurons == fit.build_twin().neurons


@pytest.mark.parametrize("bits", [None, 2, 3, 5, 6, 7])
@pytest.mark.parametrize("preset", ["optical", "memristive"])
def test_the_twin_has_the_resolution_of_the_dac(preset, bits):
    fit = calibrate_neurons(preset, seed=bits or 0, dac_bits=bits, **MULTIPLEXED)
    assert fit.build_twin().neurons.dac_bits == bits
    assert fit.d_m.value == pytest.approx(1e-3, rel=0.15)


def test_a_fine_dac_is_found_on_a_quiet_device_and_over_part_of_its_range():
    plan = {"drive_range": (-0.5, 0.8)}
    twin = calibrate_neurons("tanh", plan=plan, dac_bits=12, d_a=1e-8, **MULTIPLEXED).build_twin().neurons
    assert (twin.dac_bits, twin.drive_range) == (12, (-1, 1))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from([None, 1, 2, 3, 4, 5, 6]), st.floats(0.3, 6), st.integers(0, 1000))
def test_only_a_staircase_is_a_dac(bits, steepness, seed):
    def compute_response(drive):
        # Unlike the emulator, this DAC rounds every tie up.
        steps = 2 ** (bits or 40) - 1
        return np.tanh(steepness * (np.floor((drive + 1) / 2 * steps + 0.5) * 2 / steps - 1))

    ramp, levels = np.linspace(-1, 1, 2048), np.linspace(-1, 1, 33)
    noise = np.random.default_rng(seed).normal(0, 0.003, (2, len(ramp)))
    response = compute_response(ramp) + noise[0] + 0.1 * noise[1].cumsum()
    dac = find_dac(ramp[None], response[None], (-1, 1), levels, compute_response(levels))
    assert (dac and dac.bits) == bits
    if bits:
        assert dac.quantise_drive(np.zeros(1)) > 0


@pytest.mark.parametrize("fraction", [0.03, 0.8])
def test_the_same_neurons_are_dead_in_the_twin(fraction, tmp_path):
    def find_dead(device):
        return device.neurons.respond(np.full((16, 1000), 0.9)).mean(axis=0) < 0.3

    faults = {"dead_fraction": fraction, "d_gain": 1e-2, "d_offset": 1e-3, "d_a_common": 1e-4, "dac_bits": 5}
    device = hw.open_device("optical", seed=3, **faults)
    fit = hw.calibrate(device, synapses=False, passes=6)
    path, expected = fit.save(tmp_path / "twin.toml"), find_dead(device)
    assert expected.any()
    assert (find_dead(hw.open_device(path, seed=9)) == expected).all()
    assert not find_dead(hw.open_device(path, seed=9, dead_fraction=0)).any()
    assert fit.estimates["dead_fraction"].value == pytest.approx(fraction, abs=0.03)
    assert fit.d_m.value == pytest.approx(1e-3, rel=0.15)
    assert fit.build_twin().neurons.dac_bits == 5


def test_another_dead_fraction_removes_from_or_adds_to_the_measured_neurons():
    model = NeuronModel(dead_neurons=tuple(range(0, 4000, 4)), tested_neurons=4000)
    deviates, is_listed = np.random.default_rng(0).random(8000), np.arange(4000) % 4 == 0
    fewer, more = (model.replace(dead_fraction=x).select_dead_neurons(deviates) for x in (0.1, 0.6))
    assert not fewer[:4000][~is_listed].any()
    assert more[:4000][is_listed].all()
    for mask, fraction in ((fewer, 0.1), (more, 0.6)):
        assert mask.reshape(2, -1).mean(axis=1) == pytest.approx(fraction, abs=0.025)
    with pytest.raises(InputError, match="dead_neurons has the index 7, but tested_neurons=4"):
        hw.open_device("optical", dead_neurons=[7], tested_neurons=4)


@pytest.mark.parametrize(
    "noise",
    [
        {"d_a_common": 1e-5, "guard_slots": 5},
        {"d_m_common": 1e-3},
        {"d_a_common": 2e-4, "d_m_common": 5e-4, "bandwidth": 0.2},
        {"d_drift": 1e-4, "drift_time": 20.0, "guard_slots": 30},
        {"d_flicker": 1e-4},
    ],
    ids=str,
)
def test_common_noise_of_a_multiplexed_device_is_told_from_slow_noise(noise):
    twin = calibrate_neurons(seed=2, **MULTIPLEXED, **noise).build_twin().neurons
    for name in ("d_a_common", "d_m_common"):
        assert getattr(twin, name) == pytest.approx(noise.get(name, 0), rel=0.1)
    if twin.d_a_common or twin.d_m_common:
        assert not twin.d_drift
        assert twin.gain == pytest.approx(1, abs=0.003)


def test_common_noise_of_parallel_neurons_is_not_a_spectral_line():
    fit = calibrate_neurons(d_a_common=1e-4, d_m_common=1e-3)
    assert not fit.nuisances
    assert fit.build_twin().neurons.d_a_common == pytest.approx(1e-4, rel=0.1)


def test_the_twin_has_the_drift_of_the_bias():
    twin = calibrate_neurons(d_bias_drift=1e-3).build_twin().neurons
    assert twin.d_bias_drift == pytest.approx(1e-3, rel=0.2)
    assert not twin.d_drift


@pytest.mark.parametrize(
    ("preset", "errors"), [("generic", {"d_write_a": 1e-4, "off_level": 0.1}), ("rram", {}), ("pcm", {})]
)
@pytest.mark.parametrize(("low", "high"), [(0, 0), (0.05, 0), (0, 0.01), (0.3, 0.2)])
def test_the_twin_has_the_stuck_cells_of_a_device(preset, errors, low, high):
    healthy, faulty = (
        hw.calibrate(hw.open_device(preset, seed=1, **errors, **stuck)).build_twin().synapses
        for stuck in ({}, {"stuck_off": low, "stuck_on": high})
    )
    for measured, expected in ((faulty.stuck_off, low), (faulty.stuck_on, high)):
        assert measured == pytest.approx(expected, abs=3.5 * np.sqrt(expected / 6000))
    assert np.mean(faulty.error_variance) == pytest.approx(np.mean(healthy.error_variance), rel=0.1)


def test_the_twin_of_stuck_cells_agrees_with_the_device(tmp_path):
    with hw.open_device("generic", seed=2, d_write_a=1e-4, stuck_off=0.05, stuck_on=0.03) as device:
        twin = hw.open_device(hw.calibrate(device).save(tmp_path / "twin.toml"), seed=1)
        weights = np.random.default_rng(0).uniform(-1, 1, (300, 300))
        errors = [abs(hw.program_matrix(x, weights).read_weights() - weights) for x in (device, twin)]
    # Gaussian errors of the same variance would have a median 15 times higher.
    assert np.quantile(errors[1], [0.5, 0.97]) == pytest.approx(np.quantile(errors[0], [0.5, 0.97]), rel=0.15)


@pytest.mark.parametrize("level_count", [2, 8, None])
def test_stuck_cells_are_found_in_a_file(level_count, tmp_path):
    random = np.random.default_rng(4)
    target = random.choice(np.linspace(2, 20, level_count or 10**5), 20_000)
    stored, draws = random.normal(target, 0.2), random.random(len(target))
    stored = np.where(draws < 0.04, abs(random.normal(0, 0.1, len(target))), stored)
    stored = np.where(draws > 0.98, random.normal(24, 0.5, len(target)), stored)
    header = "target (uS),conductance (uS)"
    np.savetxt(tmp_path / "cells.csv", np.c_[target, stored], delimiter=",", header=header, comments="")
    fit = hw.calibrate_file(tmp_path / "cells.csv")
    twin = fit.build_twin().synapses
    assert (twin.stuck_off, twin.stuck_on) == pytest.approx((0.04, 0.02), rel=0.2)
    assert np.sqrt(np.mean(twin.error_variance)) == pytest.approx(0.01, rel=0.1)
    assert any("stuck at level 1.2" in note and "but at level 1" in note for note in fit.notes)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(0.002, 0.1), st.sampled_from([2, 3, 5, 100]), st.integers(0, 1000))
def test_heavy_tails_are_not_stuck_cells(scale, dof, seed):
    random = np.random.default_rng(seed)
    target = random.choice(np.linspace(0, 1, 9), 5000)
    stored = np.maximum(target + scale * random.standard_t(dof, len(target)), 0)
    assert not tabulate_readings(target, np.zeros(len(target)), stored, "1").stuck
