"""Analyses of a device calibration's diagnostic series. A run file may lack any of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hwnoise.calibration.acquisition.acquire import REFERENCE_READINGS
from hwnoise.calibration.fitting.common_noise import fit_common_noise
from hwnoise.calibration.fitting.dac import Dac, find_dac
from hwnoise.calibration.fitting.dead_neurons import find_dead_neurons
from hwnoise.calibration.fitting.variation import Variation
from hwnoise.calibration.preprocessing.cleaning import MAX_FLAGGED_FRACTION
from hwnoise.calibration.preprocessing.memory import fit_memristor
from hwnoise.calibration.preprocessing.mixing import Mixing
from hwnoise.calibration.preprocessing.readings import CleanReadings
from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.types import Array
from hwnoise.device.neurons import OVERLOAD_THRESHOLD
from hwnoise.physics.converters import make_converter

type _Arrays = Mapping[str, Any]


def _replace_overloads(values: Array) -> Array:
    return np.where(np.abs(values) < OVERLOAD_THRESHOLD, values, np.median(values))


def find_dead_mask(arrays: _Arrays, level_index: Array, values: Array) -> Array | None:
    """Return the mask of dead neurons, from the survey and from passes[pass, neuron, tick]."""
    neuron_count = values.shape[1]
    if neuron_count < 2:
        return None
    by_neuron = (array.swapaxes(0, 1).reshape(neuron_count, -1) for array in (level_index, values))
    mask = find_dead_neurons(next(by_neuron), _replace_overloads(next(by_neuron)))
    if mask is None or "survey_drive" not in arrays:
        return mask
    survey = _replace_overloads(arrays["survey_response"][...])
    index = np.unique(arrays["survey_drive"][...], return_inverse=True)[1]
    survey_mask = find_dead_neurons(np.tile(index, (len(survey), 1)), survey)
    return mask if survey_mask is None else np.append(mask, survey_mask[neuron_count:])


def find_ramp_dac(
    arrays: _Arrays, drive_range: Sequence[float] | None, level_index: Array, values: Array, is_alive: Array
) -> Dac | None:
    """Return the DAC whose steps the ramps show. The passes' `values` weight those steps."""
    if "ramp_drive" not in arrays:
        return None
    levels = arrays["level"][...]
    means = Grouping(levels, level_index).compute_mean(_replace_overloads(values))
    converter = make_converter(None, (drive_range[0], drive_range[1]) if drive_range else None)
    ramps = _replace_overloads(arrays["ramp_response"][...][:, is_alive]).mean(axis=1)
    limits = converter.low, converter.high
    return find_dac(arrays["ramp_drive"][...], ramps, limits, levels, means)


def find_common_noise(arrays: _Arrays, mixing: Mixing, dark: float) -> Variation | None:
    """Return the common noise of a multiplexed element."""
    if "common_drive" not in arrays:
        return None
    is_usable = np.mean(arrays["common_flags"][...] != 0, axis=(1, 2)) <= MAX_FLAGGED_FRACTION
    values = arrays["common_response"][...][is_usable].astype(float)
    return fit_common_noise(arrays["common_drive"][...][is_usable], values, mixing, dark)


def correct_curve(arrays: _Arrays, clean: CleanReadings, dac: Dac | None, is_alive: Array) -> CleanReadings:
    """Replace the mean response of the passes with the more precise one of the averaged staircase."""
    if "staircase_mean" not in arrays:
        return clean
    drive, levels = arrays["staircase_drive"][...][None], clean.levels
    drive = dac.quantise_drive(drive) if dac else drive
    response = clean.mixing.invert_mixing(arrays["staircase_mean"][...][is_alive].mean(axis=0)[None])
    index = np.abs(drive[..., None] - levels.drive).argmin(axis=2)
    if clean.memristor:
        weights = clean.inverse_deviation[index] * (np.arange(drive.size) >= REFERENCE_READINGS)
        return replace(clean, memristor=fit_memristor(drive, response, weights, clean.memristor))
    means = Grouping(levels.drive, index[:, REFERENCE_READINGS:]).compute_mean(
        response[:, REFERENCE_READINGS:]
    )
    return replace(clean, values=clean.values + ((means - levels.mean) * levels.used)[clean.grouping.index])
