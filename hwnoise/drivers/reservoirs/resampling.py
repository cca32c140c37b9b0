"""Readings at a constant time within each slot, although the recorder's clock drifts against the source's.

A reservoir's output does not settle within a slot, so rounding to the nearest sample would add an error.
"""

import copy

import numpy as np

from hwnoise.core.types import Array
from hwnoise.drivers.bench_file import NeuronSettings
from hwnoise.drivers.roles import Samples
from hwnoise.drivers.slots import Alignment, average_slots, build_marker, get_settled_indices

_ITERATION_COUNT = 4
_MAX_SHIFT = 1.0
"""In samples. Each marker has been located to half a sample."""


def _interpolate_samples(values: Array, positions: Array) -> Array:
    indices = positions.astype(np.intp).clip(0, len(values) - 2)
    return np.asarray(values[indices] + (values[indices + 1] - values[indices]) * (positions - indices))


def interpolate_with_constant_noise(values: Array, positions: Array) -> Array:
    """Interpolate with three weights that reproduce a straight line, and whose squares sum to 1/2.

    Linear interpolation passes between half and all of the meter's noise variance, depending on the
    fractional position. That position varies over a long record, but is almost constant in a short one.
    """
    indices = np.rint(positions).astype(np.intp).clip(1, len(values) - 2)
    offsets, previous, following = positions - indices, values[indices - 1], values[indices + 1]
    outer_weights = 1 / 3 - np.sqrt((1 - 3 * np.minimum(offsets**2, 0.25)) / 36)
    centre = values[indices]
    return np.asarray(
        centre + offsets * (following - previous) / 2 + outer_weights * (previous + following - 2 * centre)
    )


def _estimate_start_shift(
    values: Array, alignment: Alignment, timing: NeuronSettings, lead_slots: int
) -> float:
    """Return the samples by which the leading marker's edges are later than `alignment` states.

    A sample is fitted as a y[i - 1] plus the mean of the marker's response over the interval before it.
    """
    marker, pitch, shift = build_marker(timing.marker_slots), alignment.pitch, 0.0
    start = alignment.start - (lead_slots + len(marker)) / 2 * pitch
    edges, indices = start - 1 + pitch * np.arange(len(marker) + 1), np.arange(len(marker) * pitch - 4)
    indices = (start + 2 + indices).astype(np.intp)
    slot_means = _interpolate_samples(values, edges[:-1] + 0.75 * pitch)
    responses = np.array([slot_means[marker == level].mean() for level in marker])
    integral = pitch * np.concatenate([[0], responses.cumsum()])

    def average_responses(lag: float) -> Array:
        upper, lower = (np.interp(indices - lag - offset, edges, integral) for offset in (0, 1))
        return np.asarray(upper - lower)

    for _ in range(_ITERATION_COUNT):
        slope = average_responses(shift + 0.5) - average_responses(shift - 0.5)
        design = np.column_stack(
            [average_responses(shift), slope, values[indices - 1], np.ones(len(indices))]
        )
        gain, shifted_gain = np.linalg.lstsq(design, values[indices])[0][:2]
        shift = float(np.clip(shift + (shifted_gain / gain if gain else 0), -_MAX_SHIFT, _MAX_SHIFT))
    return shift


def refine_alignment(
    record: Samples, alignment: Alignment, timing: NeuronSettings, lead_slots: int, slot_count: int
) -> Alignment:
    """Correct the start and the pitch to a fraction of a sample.

    The pitch is derived from the shift between the responses to the two markers, which both start from rest.
    """
    distance, shift = lead_slots + slot_count, 0.0
    positions = alignment.start - np.arange(1, round((lead_slots - 1) * alignment.pitch))
    # The average over half a slot keeps the sampling grid from biasing the comparison of steep edges.
    window = np.hanning(round(alignment.pitch / 2) + 3)
    leading = np.convolve(_interpolate_samples(record.values, positions), window, "valid")
    for _ in range(_ITERATION_COUNT):
        trailing = _interpolate_samples(record.values, positions + distance * alignment.pitch + shift)
        trailing = np.convolve(trailing, window, "valid")
        slope = np.gradient(leading + trailing) / 2
        slope -= slope.mean()
        shift = float(
            np.clip(shift + slope @ (trailing - leading) / (slope @ slope), -_MAX_SHIFT, _MAX_SHIFT)
        )
    start = alignment.start + _estimate_start_shift(record.values, alignment, timing, lead_slots)
    return copy.replace(alignment, start=start, pitch=alignment.pitch + shift / distance)


def compute_read_offsets(pitch: float, settle: float) -> Array:
    """Return the positions in a slot to average, in samples.

    The interpolation uses samples within 1.5 of a position. None may be in an adjacent slot, so the last
    position precedes the last settled index.
    """
    indices = get_settled_indices(pitch, settle)
    return np.asarray(indices[1:] - 0.5 if len(indices) > 1 else np.maximum(indices - 1, 1.5))


def resample_slots(
    record: Samples, alignment: Alignment, slots: range, timing: NeuronSettings
) -> tuple[Array, Array]:
    """Return the mean and the flags of the settled part of each of `slots`."""
    offsets = compute_read_offsets(alignment.nominal_pitch, timing.settle)
    positions = alignment.start + np.arange(slots.start, slots.stop)[:, None] * alignment.pitch + offsets
    flags = average_slots(record, alignment, slots.stop, timing).flags[slots.start :]
    return interpolate_with_constant_noise(record.values, positions).mean(axis=1), flags
