"""Sign mapping and bit slicing: from a layer's target weights to the levels of each conversion."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from hwnoise.core.types import Array
from hwnoise.device.mapping.weights import MappingSettings, TargetWeights
from hwnoise.physics.readout import extract_digit


@dataclass(frozen=True)
class WeightSlice:
    """The cells of one conversion: weights = compute_signal(levels) * weight_per_level - offset."""

    weights: Array
    """[output, input]: this slice's summand of the target weights."""
    levels: Array
    """[polarity, output, input], in [0, 1]."""
    weight_per_level: Array
    """[output, input tile], like `offset`."""
    offset: Array


def choose_digits(bit_count: int, slice_count: int) -> tuple[int, int]:
    """Return the radix and the number of digits for `bit_count` bits. Empty digits are omitted."""
    digit_bits = math.ceil(bit_count / slice_count)
    return 2**digit_bits, math.ceil(bit_count / digit_bits)


def _choose_weight_digits(settings: MappingSettings) -> tuple[int, int]:
    # A pair holds the sign in its polarity, so it stores one bit less than an offset cell.
    bit_count = (settings.resolved_weight_bits or 2) - (settings.mapping == "differential")
    return choose_digits(bit_count, settings.weight_slices)


def count_weight_slices(settings: MappingSettings) -> int:
    return _choose_weight_digits(settings)[1]


def split_polarities(signal: Array) -> Array:
    """Return the differential pair [max(signal, 0), max(-signal, 0)]."""
    pair = np.empty((2, *signal.shape), signal.dtype)
    np.maximum(signal, 0, out=pair[0])
    np.subtract(pair[0], signal, out=pair[1])
    return pair


def compute_signal(levels: Array) -> Array:
    """Reduce levels[polarity, output, input] to a pair's difference, or to the single level."""
    return np.asarray(levels[0] - levels[1] if len(levels) == 2 else levels[0])


def round_levels(levels: Array, settings: MappingSettings) -> Array:
    """Return the nearest of the `cell_levels` levels that a cell can be programmed to."""
    if settings.cell_levels is None:
        return levels
    return np.asarray(np.rint(levels * (settings.cell_levels - 1)) / (settings.cell_levels - 1))


def slice_weights(targets: TargetWeights, settings: MappingSettings, dtype: DTypeLike) -> list[WeightSlice]:
    """Return the slices of `targets`, least significant first, with levels of `dtype`."""
    normalised, scale, is_offset = targets.normalise_weights(), targets.scale, settings.mapping == "offset"
    no_offset = np.zeros_like(scale)
    if settings.weight_slices == 1:
        signal = normalised.astype(dtype, copy=False)
        if is_offset:
            return [WeightSlice(targets.weights, (1 + signal[None]) / 2, scale * 2, scale)]
        return [WeightSlice(targets.weights, split_polarities(signal), scale, no_offset)]
    assert settings.resolved_weight_bits is not None
    max_code, (base, count) = 2 ** (settings.resolved_weight_bits - 1) - 1, _choose_weight_digits(settings)
    codes = np.rint(normalised.astype(np.float64) * max_code) + max_code * is_offset
    slices = []
    for index in range(count):
        digits, digit_weight = extract_digit(codes, base**index, base), scale / max_code * base**index
        offset = scale if is_offset and index == count - 1 else no_offset
        weights = digits * targets.scale_groups.expand_tiles(digit_weight)
        weights -= targets.scale_groups.expand_tiles(offset)
        signal = (digits / (base - 1)).astype(dtype)
        levels = signal[None] if is_offset else split_polarities(signal)
        slices.append(WeightSlice(weights.astype(scale.dtype), levels, digit_weight * (base - 1), offset))
    return slices


def compute_drift_gain(initial_magnitude: Array, magnitude: Array) -> Array:
    """Return the gain that restores a tile's summed output magnitude under one-hot inputs to time 0."""
    return np.asarray(
        np.divide(initial_magnitude, magnitude, out=np.ones_like(magnitude), where=magnitude > 0)
    )
