import numpy as np
import pytest
from scipy import stats

from hwnoise.core.errors import InputError
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.emulator.presets import SYNAPSE_PRESETS
from hwnoise.emulator.synapses.cells import BLOCK_SIZE

DAY = 86_400
# Computed from the published formulas. Level: programming sd in uS, drift exponent's mean and sd, Q.
PCM_BY_LEVEL = {
    0.1: (0.44825, 0.06009, 0.02288, 0.03931),
    0.5: (0.95271, 0.049, 0.008, 0.01381),
    1.0: (1.05538, 0.049, 0.008, 0.0088),
}
# Time: the square root of the 1/f integral, and the remaining g at a drift exponent of 0.049.
PCM_BY_TIME = {0: (4.1838, 1), 3600: (4.7648, 0.77513), DAY: (5.0868, 0.66352), 365 * DAY: (5.637, 0.49695)}
TABLE = {
    "error_levels": [0.2, 0.8],
    "error_times": [0, 99],
    "error_mean": [[0.0, -0.02], [-0.04, -0.1]],
    "error_variance": [[1e-4, 3e-4], [5e-4, 9e-4]],
    "read_variance": [1e-5, 3e-5],
}


@pytest.mark.parametrize("level", PCM_BY_LEVEL)
def test_pcm_programming_noise(cells_at, level):
    g = 25 * cells_at(level, "pcm", read_noise_scale=0).values()
    assert g.mean() == pytest.approx(25 * level, abs=0.01)
    assert g.std() == pytest.approx(PCM_BY_LEVEL[level][0], rel=0.007)


def test_idle_pcm_cells_are_clipped_at_zero(cells_at):
    g = 25 * cells_at(0, "pcm", read_noise_scale=0).values()
    assert g.min() == 0
    assert g.mean() == pytest.approx(0.26348 / np.sqrt(2 * np.pi), rel=0.015)


@pytest.mark.parametrize(
    ("level", "mean", "sd"), [(0, 0.1, 0.045), *((level, *row[1:3]) for level, row in PCM_BY_LEVEL.items())]
)
def test_each_pcm_cell_has_a_fixed_drift_exponent(cells_at, level, mean, sd):
    cells = cells_at(level, "pcm", read_noise_scale=0)
    conducts = cells.values() > 1e-3
    hour, day = (
        np.log(cells.values()[conducts] / cells.values(time)[conducts]) / np.log((time + 20) / 20)
        for time in (3600, DAY)
    )
    folded = stats.foldnorm(mean / sd, scale=sd)
    assert (day.mean(), day.std()) == pytest.approx((folded.mean(), folded.std()), rel=0.01)
    np.testing.assert_allclose(hour, day, atol=1e-5)


@pytest.mark.parametrize("time", PCM_BY_TIME)
@pytest.mark.parametrize("level", PCM_BY_LEVEL)
def test_pcm_read_noise_is_frozen_or_drawn_at_each_read(cells_at, level, time):
    expected = PCM_BY_LEVEL[level][3] * PCM_BY_TIME[time][0]
    frozen = cells_at(level, "pcm", write_noise_scale=0)
    per_read = cells_at(level, "pcm", write_noise_scale=0, read_noise="per_read")
    drifted = cells_at(level, "pcm", write_noise_scale=0, read_noise_scale=0).values(time)
    assert frozen.read_variance(time) is None
    assert (frozen.values(time) / drifted).std() == pytest.approx(expected, rel=0.007)
    np.testing.assert_array_equal(per_read.values(time), drifted)
    np.testing.assert_allclose(np.sqrt(per_read.read_variance(time)) / drifted, expected, rtol=2e-4)


@pytest.mark.parametrize("time", PCM_BY_TIME)
def test_pcm_drift(cells_at, time):
    cells = cells_at(1.0, "pcm", write_noise_scale=0, read_noise_scale=0)
    assert np.median(cells.values(time)) == pytest.approx(PCM_BY_TIME[time][1], rel=2e-3)


def test_frozen_read_noise_repeats_at_one_time_and_not_at_another(cells_at):
    cells = cells_at(0.5, "pcm", write_noise_scale=0, drift_scale=0)
    np.testing.assert_array_equal(cells.values(60), cells.values(60.0))
    assert abs(np.corrcoef(cells.values(60), cells.values(61))[0, 1]) < 0.01


@pytest.mark.parametrize(("time", "sd"), [(0, 2.023), (1, 2.023), (DAY, 3.909), (2 * DAY, 3.929)])
def test_rram_spread_at_half_range(cells_at, time, sd):
    assert 40 * cells_at(0.5, "rram").values(time).std() == pytest.approx(sd, rel=0.007)


def test_rram_is_interpolated_between_its_times_and_not_extrapolated(cells_at):
    cells = cells_at(0.5, "rram")
    halfway = np.sqrt(2 * (DAY + 1)) - 1
    assert 40 * cells.values(halfway).std() == pytest.approx((2.023 + 3.909) / 2, rel=0.007)
    with pytest.raises(InputError, match="data end 172,800 s"):
        cells.values(3 * DAY)


@pytest.mark.parametrize("cell", ["generic", "transmission"])
@pytest.mark.parametrize("off_level", [0, 0.2])
def test_state_independent_and_proportional_errors(cells_at, cell, off_level):
    noise = {"d_write_a": 1e-4, "d_write_m": 1e-3, "d_read_a": 2e-4, "d_read_m": 3e-3}
    cells = cells_at(0.5, cell, off_level=off_level, **noise)
    g, span = off_level + (1 - off_level) * 0.5, 1 - off_level
    assert cells.values().mean() == pytest.approx(0.5, abs=2e-4)
    assert cells.values().var() == pytest.approx((1e-4 + 1e-3 * g**2) / span**2, rel=0.015)
    assert cells.read_variance().mean() == pytest.approx((2e-4 + 3e-3 * g**2) / span**2, rel=0.002)


@pytest.mark.parametrize("level", [0, 0.3, 0.5, 1])
def test_phase_error_of_a_modulator(cells_at, level):
    values = cells_at(level, "transmission", d_phase=0.04).values()
    # g = (1 - cos(phase)) / 2, and a normal error shrinks the mean of cos(k phase) by exp(-k^2 d / 2).
    cosine = 1 - 2 * level
    first, second = cosine * np.exp(-0.02), (1 + (2 * cosine**2 - 1) * np.exp(-0.08)) / 2
    assert values.mean() == pytest.approx((1 - first) / 2, abs=1e-3)
    assert values.var() == pytest.approx((second - first**2) / 4, rel=0.04)


@pytest.mark.parametrize(
    ("level", "time", "mean", "variance", "per_read"),
    [
        (0.1, 0, 0, 1e-4, 1e-5),
        (0.5, 0, -0.01, 2e-4, 2e-5),
        (0.5, 9, -0.04, 4.5e-4, 2e-5),
        (1, 99, -0.1, 9e-4, 3e-5),
    ],
)
def test_table_over_level_and_time(cells_at, level, time, mean, variance, per_read):
    cells = cells_at(level, "table", **TABLE)
    assert cells.values(time).mean() - level == pytest.approx(mean, abs=3e-4)
    assert cells.values(time).var() == pytest.approx(variance, rel=0.015)
    np.testing.assert_allclose(cells.read_variance(time), per_read, rtol=1e-5)


def test_a_table_ends_at_its_last_time_and_is_constant_without_times(cells_at):
    constant = cells_at(0.5, "table", error_levels=[0.5], error_variance=[[1e-4]])
    np.testing.assert_array_equal(constant.values(), constant.values(DAY))
    assert constant.read_variance() is None
    with pytest.raises(InputError, match="data end 99 s"):
        cells_at(0.5, "table", **TABLE).values(100)
    with pytest.raises(InputError, match="data end 0 s"):
        cells_at(0.5, "table", error_levels=[0.5], error_times=[0]).values(1)


def test_stuck_cells_neither_drift_nor_flicker(cells_at):
    cells = cells_at(0.5, "pcm", stuck_off=0.03, stuck_on=0.01, read_noise="per_read")
    off, on = cells.values() == 0, cells.values() == 1
    assert (off.mean(), on.mean()) == pytest.approx((0.03, 0.01), rel=0.08)
    np.testing.assert_array_equal(cells.values(DAY)[off | on], cells.values()[off | on])
    np.testing.assert_array_equal(cells.read_variance(DAY) == 0, off | on)


def test_cells_are_independent_across_blocks_and_keys_but_not_threads(synapses, monkeypatch):
    cells, levels = synapses("pcm").cells, np.full((2, BLOCK_SIZE), 0.5)
    monkeypatch.setenv("HWNOISE_THREADS", "2")
    first, other = cells.write(levels, 1).values(DAY), cells.write(levels, 2).values(DAY)
    monkeypatch.setenv("HWNOISE_THREADS", "1")
    np.testing.assert_array_equal(cells.write(levels, 1).values(DAY), first)
    rows = [*first, *other, np.roll(first[0], 1), np.roll(first[0], BLOCK_SIZE // 2)]
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / np.sqrt(BLOCK_SIZE)


@pytest.mark.parametrize("time", [-1, np.nan, np.inf])
@pytest.mark.parametrize("cell", ["gaussian", "pcm"])
def test_invalid_times_are_rejected(synapses, cell, time):
    with pytest.raises(InputError, match="zero or more seconds"):
        synapses(cell).program(np.eye(2), 1).values(time)


def test_levels_outside_the_range_are_rejected(synapses):
    with pytest.raises(InputError, match=r"from 0 to 1, not 1\.5"):
        synapses("rram").cells.write(np.array([0.5, 1.5]), 1)


CHANGES = {
    "mapping": "offset",
    "tile_inputs": 7,
    "tile_outputs": 3,
    "scaling": "channel",
    "clip_sigma": 1.5,
    "weight_bits": 3,
    "cell_levels": 4,
    "cells_per_weight": 2,
    "equal_variance": True,
    "off_level": 0.1,
    "stuck_off": 0.1,
    "stuck_on": 0.1,
    "read_noise": "per_read",
    "weight_slices": 2,
    "line_resistance": 5.0,
    "verify_tolerance": 0.005,
    **dict.fromkeys(["d_write_a", "d_write_m", "d_read_a", "d_read_m", "d_phase"], 0.01),
    **dict.fromkeys(["write_noise_scale", "drift_scale", "read_noise_scale"], 2.0),
}
DEPENDENT_CHANGES = {
    "fault_map": ("fixed", {"stuck_on": 0.1}),
    "max_pulses": (2, {"verify_tolerance": 0.005}),
    "max_conductance": (1e-3, {"line_resistance": 5.0}),
    "line_compensation": ("gain", {"line_resistance": 5.0}),
}
"""Each value has an effect only together with the settings beside it."""


@pytest.mark.parametrize("preset", SYNAPSE_PRESETS)
def test_every_setting_has_an_effect_or_is_rejected(synapses, weights, preset):
    def read_weights(**settings):
        stored = synapses(**settings).program(weights[:9, :30], 1)
        return stored.values(DAY).tolist(), np.asarray(stored.read_variance(DAY)).tolist()

    base = SYNAPSE_PRESETS[preset] | ({"d_write_a": 1e-4} if preset == "generic" else {})
    changes = CHANGES | {"drift_compensation": preset != "pcm"}
    changes = {name: (value, {}) for name, value in changes.items()} | DEPENDENT_CHANGES
    assert changes.keys() == SynapseModel.model_fields.keys() - TABLE.keys() - {
        "cell",
        "input_slices",
        "adc_bound",
    }
    errors = {}
    for name, (value, required) in changes.items():
        try:
            read_weights(**base | {name: value})
            assert read_weights(**base | required | {name: value}) != read_weights(**base | required), name
        except InputError as error:
            errors[name] = str(error)
    assert errors
    assert all(f"have no setting {name}" in message for name, message in errors.items())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"error_levels": []}, "needs error_levels"),
        ({"error_levels": [0.2, 40]}, "from 0 to 1"),
        ({"error_levels": [0.8, 0.2]}, "error_levels must be strictly increasing"),
        ({"error_times": [0]}, r"error_mean must have the shape .* = \[1\]\[2\]"),
        ({"error_variance": [[1e-4], [1e-4]]}, r"error_variance must have the shape .* = \[2\]\[2\]"),
        ({"read_variance": [1e-5]}, "read_variance needs"),
        ({"read_variance": [1e-5, -1]}, "greater than or equal to 0"),
        ({"stuck_on": 0.6, "stuck_off": 0.6}, "more than 1"),
        ({"weight_bits": 0}, "weight_bits must be"),
    ],
)
def test_errors_name_the_invalid_setting(synapses, change, message):
    with pytest.raises(InputError, match=message):
        synapses("table", **TABLE | change)


def test_no_setting_belongs_to_both_neurons_and_synapses():
    assert not SynapseModel.model_fields.keys() & NeuronModel.model_fields.keys()
