"""Assignment of readings to levels: by exact drive, by cluster, or by bin if the drive rarely repeats."""

from functools import partial

import numpy as np

from hwnoise.calibration.statistics.levels import Grouping, map_chunks, subsample_values
from hwnoise.core.errors import InputError
from hwnoise.core.types import Array

_MAX_LEVELS = 4096
_TABLE_SIZE = 2**14
_DRIVE_TOLERANCE = 1e-6
"""Relative to each drive's magnitude, so that the small levels of a logarithmic series stay distinct."""
_MAX_BINS = 64
_MIN_READINGS_PER_BIN = 50


def group_by_value(drive: Array) -> Grouping | None:
    """Return one level per distinct drive, or None unless a few drives recur in 90% of the readings."""
    flat, distinct = drive.ravel(), np.unique(subsample_values(drive))
    index = np.empty(flat.size, np.int16)

    def index_chunk(known: Array, chunk: slice) -> Array:
        """Fill `index[chunk]`, and return the drives in the chunk that are not in `known`."""
        # A table over uniform cells finds most levels several times faster than a binary search.
        values, scale = flat[chunk], _TABLE_SIZE / (np.ptp(known) or 1.0)
        table = np.zeros(_TABLE_SIZE + 1, np.int16)
        table[((known - known[0]) * scale).astype(np.intp)] = np.arange(len(known))
        cells = ((values.clip(known[0], known[-1]) - known[0]) * scale).astype(np.intp)
        nearest = table[cells]
        missed = np.flatnonzero(known.take(nearest) != values)
        nearest[missed] = np.searchsorted(known[:-1], values[missed])
        index[chunk] = nearest
        return np.asarray(values[missed][known[nearest[missed]] != values[missed]])

    while len(distinct) <= _MAX_LEVELS:
        if len(unmatched := np.concatenate(map_chunks(partial(index_chunk, distinct), flat.size))):
            distinct = np.union1d(distinct, subsample_values(unmatched))
            continue
        magnitude = np.abs(distinct[1:]).clip(_DRIVE_TOLERANCE * np.ptp(distinct), np.ptp(distinct))
        is_new = np.append(True, np.diff(distinct) > _DRIVE_TOLERANCE * magnitude)
        if not is_new.all():
            index = (np.cumsum(is_new) - 1).astype(np.int16)[index]
        grouping = Grouping(distinct[is_new], index.reshape(drive.shape))
        return grouping if grouping.count[grouping.count > 1].sum() > 0.9 * flat.size else None
    return None


def _group_by_edges(edges: Array, drive: Array) -> Grouping:
    index = np.searchsorted(edges, drive, side="right").astype(np.int16)
    return Grouping(Grouping(np.zeros(index.max() + 1), index).compute_mean(drive), index)


def group_by_cluster(drive: Array) -> Grouping | None:
    """Return the levels of a drive that was read back with a small error, or None if it has no clusters."""
    sample = np.sort(subsample_values(drive))
    gaps = np.diff(sample)
    splits = np.flatnonzero(gaps > 0.1 * gaps.max(initial=0))
    widths = sample[np.append(splits, -1)] - sample[np.append(0, splits + 1)]
    if not (0 < len(splits) < min(_MAX_LEVELS, len(sample) / 2) and widths.max() < gaps[splits].min()):
        return None
    clusters = _group_by_edges(sample[splits] + gaps[splits] / 2, drive)
    return Grouping(np.where(np.abs(clusters.drive) < widths / 2, 0.0, clusters.drive), clusters.index)


def group_by_quantile(drive: Array) -> Grouping:
    """Return bins with equal numbers of readings, for a drive that rarely repeats."""
    sample, bin_count = np.sort(subsample_values(drive)), min(_MAX_BINS, drive.size // _MIN_READINGS_PER_BIN)
    if bin_count < 4:
        raise InputError(
            f"A variance needs repeated readings, but the drive rarely repeats in these {drive.size:,}; "
            f"repeat each drive, or sweep it in at least {4 * _MIN_READINGS_PER_BIN} readings."
        )
    edges = np.unique(sample[np.arange(1, bin_count) * len(sample) // bin_count])
    return _group_by_edges(edges[edges > sample[0]], drive)


def detrend_bins(
    grouping: Grouping, drive: Array, rate: Array | None, values: Array, is_valid: Array
) -> Array:
    """Subtract from the `values` in each bin a parabola in `drive`, and keep the bin's mean.

    A delay or hysteresis turns a sweep into a loop, which two regressors in the drive's `rate` model.
    """
    bin_count, mean = len(grouping.drive), grouping.compute_mean(values)
    width = np.ptp(grouping.drive) / bin_count or 1.0
    max_rate = 1.0 if rate is None else np.abs(rate).max() or 1.0
    flat = values.ravel() - mean[grouping.index.ravel()]

    def build_basis(index: Array, chunk: slice) -> list[Array]:
        offset = (drive.ravel()[chunk] - grouping.drive[index]) / width
        basis = [np.ones(len(offset)), offset, offset * offset]
        if rate is not None:
            basis += [rate.ravel()[chunk] / max_rate * factor for factor in basis[:2]]
        return [column * is_valid.ravel()[chunk] for column in basis]

    def sum_products(index: Array, chunk: slice) -> Array:
        basis = build_basis(index, chunk)
        return np.array(
            [[np.bincount(index, a * b, bin_count) for b in (*basis, flat[chunk])] for a in basis]
        )

    sums = np.moveaxis(np.sum(grouping.map_chunks(sum_products), axis=0), -1, 0)
    gram, count = sums[:, :, :-1], sums[:, 0, 0]
    inverse = np.linalg.pinv(gram, 1e-9, hermitian=True)
    coefficients = (inverse @ sums[:, :, -1:])[..., 0].T
    mean += sums[:, 0, -1] / count.clip(1)
    # Each regressor absorbs one degree of freedom of the noise.
    dof_correction = np.sqrt((count - 1).clip(0) / (count - np.einsum("lij,lji->l", gram, inverse)).clip(1))

    def subtract_trend(index: Array, chunk: slice) -> None:
        trend = sum(a * b[index] for a, b in zip(build_basis(index, chunk), coefficients, strict=True))
        flat[chunk] = (flat[chunk] - trend) * dof_correction[index] + mean[index]

    grouping.map_chunks(subtract_trend)
    return np.asarray(flat.reshape(values.shape))
