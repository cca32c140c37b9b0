"""The preprocessing pipeline: from raw readings to readings whose scatter at a level is only noise."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from hwnoise.calibration.preprocessing.alignment import align_channels
from hwnoise.calibration.preprocessing.converter import find_converter
from hwnoise.calibration.preprocessing.correction import Correction
from hwnoise.calibration.preprocessing.grouping import (
    detrend_bins,
    group_by_cluster,
    group_by_quantile,
    group_by_value,
)
from hwnoise.calibration.preprocessing.memory import estimate_memory_fraction, fit_memristor
from hwnoise.calibration.preprocessing.mixing import Mixing, find_mixing, fit_mixing
from hwnoise.calibration.preprocessing.nuisance import Nuisance
from hwnoise.calibration.preprocessing.predictability import find_predictable_parts
from hwnoise.calibration.preprocessing.readings import CleanReadings
from hwnoise.calibration.preprocessing.staircase import find_plateaus, find_settled_readings
from hwnoise.calibration.preprocessing.swapped import check_column_order
from hwnoise.calibration.preprocessing.swept_drive import is_swept, smooth_drive
from hwnoise.calibration.preprocessing.visits import is_ordered
from hwnoise.calibration.preprocessing.zero_fill import count_trailing_fill, find_zero_fill
from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.neurons import OVERLOAD_THRESHOLD

MAX_FLAGGED_FRACTION = 1e-3
"""Clipping this fraction of a level's readings lowers its variance by about 1%."""
_MAX_DYNAMICS_READINGS = 100_000
_GLITCH_FRACTION, _HEAVY_TAIL_GLITCH_FRACTION = 0.1, 0.8
"""Of a level's variance. In heavy-tailed noise a few valid readings contribute much of it."""
_GLITCH_SIGMAS, _TAIL_SIGMAS = 6, 5
_MAX_GLITCH_ITERATIONS = 4


def clean_recorded_readings(
    drive: Array, response: Array, dark: float | None, interval: float | None
) -> CleanReadings:
    """Preprocess a file's two columns, which may also be swapped, misaligned or padded with zeros."""
    nuisances = []
    if fill_count := count_trailing_fill(drive, response):
        drive, response = drive[:-fill_count], response[:-fill_count]
        nuisances.append(_describe_fill(fill_count))
    check_column_order(drive, response)
    drive, response, start, delay = align_channels(drive, response)
    overloaded = (response >= OVERLOAD_THRESHOLD) | (response <= -OVERLOAD_THRESHOLD)
    if overloaded.any() and not overloaded.all():
        response = np.where(overloaded, np.median(response[~overloaded]), response)
    nuisances += [delay] if delay else []
    arrays = drive[None], response[None], overloaded[None]
    clean = clean_readings(*arrays, dark=dark, interval=interval, nuisances=tuple(nuisances))
    return clean.replace_artefacts(glitch_indices=tuple(start + index for index in clean.glitch_indices))


def clean_readings(
    drive: Array,
    values: Array,
    flagged: Array,
    warmup: int = 0,
    *,
    dark: float | None = None,
    interval: float | None = None,
    nuisances: tuple[Nuisance, ...] = (),
) -> CleanReadings:
    """Preprocess arrays of [series, time]. The first `warmup` readings of a series initialise filters.

    `dark` is the origin of a gain drift, and `interval` the seconds between readings, if they are known.
    `nuisances` are those that the caller has removed.
    """
    if flagged.all():
        raise InputError(f"All {flagged.size:,} readings are clipped or overloaded; widen the meter's range.")
    plateaus = None if warmup else find_plateaus(drive)
    exact, is_steady = plateaus or (group_by_value(drive) or group_by_cluster(drive), np.True_)
    rate = None
    if not (warmup or plateaus) and is_swept(drive, exact):
        exact, (drive, rate, is_steady) = None, smooth_drive(drive)
    grouping = exact or group_by_quantile(drive)
    clean = _exclude_invalid_readings(grouping, values, flagged, may_have_fill=not warmup)
    values = clean.values

    def detrend(values: Array, is_valid: Array, uses_rate: bool) -> Array:
        return detrend_bins(grouping, drive, rate if uses_rate else None, values, is_valid)

    is_interleaved = exact is not None and (bool(warmup) or not grouping.is_blocked)
    if exact is None:
        # The trend would overfit the few readings that remain in a bin adjacent to a jump.
        steady_fraction = grouping.compute_mean(np.broadcast_to(is_steady, values.shape))
        is_steady = is_steady & (steady_fraction > 0.5)[grouping.index]
        if not (is_used := clean.is_valid & is_steady).all():
            # A bin's mean response belongs to the mean drive of the readings that remain in it.
            used = grouping[is_used]
            drives = np.where(used.count > 0, used.compute_mean(drive[is_used]), grouping.drive)
            grouping = Grouping(drives, grouping.index)
        clean = replace(clean, grouping=grouping, values=detrend(values, is_used, True), is_binned=True)
    elif not is_interleaved:
        is_steady = is_steady & find_settled_readings(grouping, values)
    if unsettled_count := int(np.count_nonzero(~is_steady)):
        clean = replace(clean, is_valid=clean.is_valid & is_steady, unsettled_count=unsettled_count)

    if warmup:
        clean = _remove_dynamics(clean, drive, warmup)[:, warmup:]
        clean = Correction(clean, clean.values, interval=interval).remove_nuisances()
    else:
        correction = Correction(clean, values, None if exact else detrend, rate, dark, interval)
        raw, clean = clean, correction.remove_nuisances()
        if is_interleaved and (dynamic := _select_dynamics(raw, clean, drive)) is not clean:
            clean = Correction(dynamic, dynamic.values, dark=dark, interval=interval).remove_nuisances()
    strict = _remove_glitches(clean, _GLITCH_FRACTION)
    if strict.glitch_indices and _find_outliers(strict, _TAIL_SIGMAS).sum() > 2 + 1e-4 * clean.values.size:
        strict = _remove_glitches(clean, _HEAVY_TAIL_GLITCH_FRACTION)
    strict = strict.replace_artefacts(nuisances=(*nuisances, *strict.nuisances))
    return strict.replace_artefacts(nuisances=(*strict.nuisances, *find_predictable_parts(strict)))


def _describe_fill(count: int) -> Nuisance:
    return Nuisance("zero fill", f"{count:,} zeros, as an aborted scan leaves them, are excluded.", count)


def _exclude_invalid_readings(
    grouping: Grouping, values: Array, flagged: Array, may_have_fill: bool
) -> CleanReadings:
    """Invalidate the readings that are flagged, at a rail or zero fill, and exclude clipped levels."""
    reasons = _describe_flags(grouping, flagged, "clipped, overloaded or in compliance")
    if may_have_fill and (is_fill := find_zero_fill(grouping, values)) is not None:
        is_reading, nuisances = ~is_fill, [_describe_fill(int(is_fill.sum()))]
        converter = find_converter(grouping[is_reading], values[is_reading], flagged[is_reading])
        values = np.where(
            is_fill, grouping[is_reading].compute_mean(values[is_reading])[grouping.index], values
        )
        flagged = flagged | is_fill
    else:
        converter, nuisances = find_converter(grouping, values, flagged), []
    if converter.rails:
        at_rail = np.isin(values, converter.rails)
        reasons = np.where(reasons == "", _describe_flags(grouping, at_rail, "at the meter's rail"), reasons)
        flagged = flagged | at_rail
    return CleanReadings(grouping, values, ~flagged, reasons, converter=converter, nuisances=tuple(nuisances))


def _select_dynamics(raw: CleanReadings, corrected: CleanReadings, drive: Array) -> CleanReadings:
    """Remove mixing and memory. They replace hysteresis only if a memristor explains the loop as well."""
    if all(nuisance.cause != "hysteresis" for nuisance in corrected.nuisances):
        return _remove_dynamics(corrected, drive, 0)
    if is_ordered(raw.grouping.index[0]):
        with suppress(InputError):
            dynamic = _remove_dynamics(raw, drive, 0)
            is_explained = not Correction(dynamic, dynamic.values).remove_nuisances().nuisances
            return dynamic if dynamic.memristor and is_explained else corrected
    return corrected


def _describe_flags(grouping: Grouping, flagged: Array, cause: str) -> Array:
    """Return the reason for excluding each level with too many `flagged` readings, or an empty string."""
    fractions = grouping.compute_fraction(flagged)
    reasons = np.array(
        [f"{100 * fraction:.3g}% of its readings are {cause}" for fraction in fractions], object
    )
    return np.where(fractions > MAX_FLAGGED_FRACTION, reasons, "")


def _find_outliers(clean: CleanReadings, sigmas: Array | float) -> Array:
    levels, flat = clean.levels, clean.values.ravel()
    min_limit = max(3 * (clean.converter.step or 0.0), levels.min_deviation)
    limit = np.where(levels.used, np.maximum(sigmas * np.sqrt(levels.variance), min_limit), np.inf)
    masks = clean.grouping.map_chunks(
        lambda index, chunk: abs(flat[chunk] - levels.mean[index]) > limit[index]
    )
    return np.asarray(np.concatenate(masks).reshape(clean.values.shape) & clean.is_valid)


def _remove_glitches(clean: CleanReadings, fraction: float) -> CleanReadings:
    """Invalidate dropouts and corrupt rows: readings that contribute `fraction` of their level's variance."""
    for _ in range(_MAX_GLITCH_ITERATIONS):
        is_glitch = _find_outliers(clean, np.sqrt(fraction * clean.levels.count).clip(_GLITCH_SIGMAS))
        if not is_glitch.any():
            break
        indices = (*clean.glitch_indices, *np.flatnonzero(is_glitch).tolist())
        clean = replace(clean, is_valid=clean.is_valid & ~is_glitch, glitch_indices=indices)
    return clean


def _remove_dynamics(raw: CleanReadings, drive: Array, warmup: int) -> CleanReadings:
    """Fit mixing and memristor memory to the first readings, and remove both from all readings."""
    length = min(drive.shape[1], _MAX_DYNAMICS_READINGS)
    window = np.s_[: _MAX_DYNAMICS_READINGS // length, :length]
    head, head_drive, index = raw[window], drive[window], raw.grouping.index[window]
    # The mean of an excluded level is biased, which would be mistaken for mixing.
    head = replace(head, is_valid=head.is_valid & (head.reasons == "")[index])
    head.is_valid[:, :warmup] = False
    if not head.is_valid.any():
        return raw
    mixing = find_mixing(head.grouping, head.values, head.is_valid)
    unmixed = _remove_mixing(head, mixing)
    levels = unmixed.levels
    memory_fraction = estimate_memory_fraction(head_drive, levels.mean[index], unmixed.compute_scores())
    if not memory_fraction:
        return _remove_mixing(raw, mixing)

    memristor, trial, variance = None, mixing, levels.variance
    for _ in range(3):
        reading_variance = np.maximum(variance, 1e-3 * variance.mean())[index]
        weights = unmixed.is_valid / np.sqrt(reading_variance)
        memristor = fit_memristor(head_drive, trial.invert_mixing(head.values), weights, memristor)
        outputs = memristor(head_drive)
        trial = fit_mixing(outputs, head.values, trial.propagate_variance(reading_variance), head.is_valid)
        variance = replace(unmixed, values=trial.invert_mixing(head.values) - outputs).levels.variance
    used = levels.used & (levels.variance > 0)
    if memristor is None or np.mean(variance[used] / levels.variance[used]) > 1 - memory_fraction / 2:
        return replace(_remove_mixing(raw, mixing), unexplained_memory=memory_fraction)
    clean, outputs = _remove_mixing(raw, trial), memristor(drive)
    mean_outputs = raw.grouping[:, warmup:].compute_mean(outputs[:, warmup:])[raw.grouping.index]
    return replace(clean, values=clean.values - outputs + mean_outputs, memristor=memristor)


def _remove_mixing(raw: CleanReadings, mixing: Mixing) -> CleanReadings:
    if not mixing.is_present:
        return raw
    is_valid = ~mixing.propagate_flags(~raw.is_valid)
    return replace(raw, values=mixing.invert_mixing(raw.values), is_valid=is_valid, mixing=mixing)
