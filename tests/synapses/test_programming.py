"""Write-verify and fixed fault maps."""

import numpy as np
import pytest
from scipy import stats

import hwnoise as hw


@pytest.mark.parametrize("max_pulses", [1, 3, 50])
def test_write_verify_follows_the_geometric_distribution(cells_at, max_pulses):
    cells = cells_at(0.5, "generic", d_write_a=0.05**2, verify_tolerance=0.025, max_pulses=max_pulses)
    errors, success = cells.values() - 0.5, 2 * stats.norm.cdf(0.5) - 1
    miss_probability, is_missed = (1 - success) ** max_pulses, np.abs(errors) > 0.025
    assert cells.pulse_count / len(errors) == pytest.approx((1 - miss_probability) / success, rel=0.01)
    assert is_missed.mean() == pytest.approx(miss_probability, abs=0.005)
    assert errors[~is_missed].std() == pytest.approx(0.05 * stats.truncnorm(-0.5, 0.5).std(), rel=0.01)
    assert cells.note.startswith(f"{is_missed.sum():,} of 200,000 cells missed") == is_missed.any()


def test_read_noise_limits_the_accuracy_of_write_verify(cells_at):
    cells = cells_at(
        0.5, "generic", d_write_a=0.05**2, d_read_a=0.05**2, verify_tolerance=0.005, max_pulses=200
    )
    # Given a reading at the target, the write error has half its variance.
    assert cells.values().var() == pytest.approx(0.05**2 / 2, rel=0.02)


def test_verified_cells_still_drift(cells_at):
    unverified, verified = (cells_at(0.5, "pcm", verify_tolerance=value) for value in (None, 0.02))
    assert unverified.pulse_count is None
    assert verified.values().std() < 0.3 * unverified.values().std()
    assert verified.values(86_400).mean() == pytest.approx(unverified.values(86_400).mean(), rel=0.005)


def test_a_stuck_cell_takes_every_pulse_and_is_reported(cells_at):
    cells = cells_at(0.5, "generic", stuck_on=0.01, verify_tolerance=0.01, max_pulses=7)
    stuck_count = np.count_nonzero(cells.values() == 1)
    assert cells.pulse_count == 200_000 + 6 * stuck_count
    assert cells.note == f"{stuck_count:,} of 200,000 cells missed their level within max_pulses=7."


def find_faults(device, shape):
    """Return the weights that differ from their target. The full scale is set by the first weight."""
    weights = np.full(shape, 0.2)
    weights[0, 0] = 1
    return (hw.program_matrix(device, weights).read_weights() != weights).ravel()[1:]


@pytest.mark.parametrize("fault_settings", [{}, {"fault_map": "fixed"}])
def test_the_fault_map_belongs_to_the_seed_and_survives_reprogramming(fault_settings):
    settings = {"stuck_off": 0.05, "stuck_on": 0.05} | fault_settings
    device, reopened, other = (hw.open_device("generic", seed=seed, **settings) for seed in (1, 1, 2))
    faults = find_faults(device, (150, 200))
    assert faults.mean() == pytest.approx(1 - 0.9 * 0.95, abs=0.01)
    assert np.array_equal(find_faults(device, (150, 200)), faults)
    corner = np.append(False, faults).reshape(150, 200)[:70, :90].ravel()[1:]
    assert np.array_equal(find_faults(reopened, (70, 90)), corner)
    assert abs(np.corrcoef(find_faults(other, (150, 200)), faults)[0, 1]) < 0.03
    redrawn = hw.open_device("generic", seed=1, stuck_on=0.1, fault_map="per_programming")
    assert not np.array_equal(find_faults(redrawn, (20, 20)), find_faults(redrawn, (20, 20)))


def test_each_slice_has_its_own_faults():
    device = hw.open_device(
        "generic", seed=1, stuck_off=0.1, fault_map="fixed", weight_bits=5, weight_slices=2
    )
    low, high = (
        part.values() == 0 for part in hw.program_matrix(device, np.ones((99, 99))).stored.list_slices()
    )
    assert np.mean(low & high) == pytest.approx(0.01, abs=0.004)


def test_the_device_gives_the_default_adc_bound():
    weights, inputs = np.random.default_rng(0).normal(size=(2, 20, 30))
    device = hw.open_device("generic", adc_bound="calibrate")
    expected = hw.program_matrix(hw.open_device("generic"), weights, adc_bits=5, adc_bound="calibrate")
    matrix = hw.program_matrix(device, weights, adc_bits=5, sample_inputs=inputs)
    assert np.array_equal(matrix.multiply_inputs(inputs), expected.multiply_inputs(inputs))
    assert hw.program_matrix(device, weights, adc_bound=3).adc_bound == 3


def test_inputs_of_zero_do_not_calibrate_the_adc():
    matrix = hw.program_matrix(hw.open_device("generic"), np.ones((2, 3)), adc_bound="calibrate")
    assert not matrix.multiply_inputs(np.zeros(3)).any()
    matrix.multiply_inputs(np.ones(3))
    assert matrix.adc_bound == pytest.approx(3)
