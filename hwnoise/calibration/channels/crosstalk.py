"""Crosstalk between channels, from frames in which each channel has an independent random level.

The model is mean_c = offset_c + sum_j weight_cj x_j(drive_j) + stray_c mean_j(x_j). Uniform frames measure
the left side at equal drives, so the weights and the curves x are estimated in alternation.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.special import ndtri

from hwnoise.calibration.channels.cells import Frames
from hwnoise.core.types import Array

_FALSE_ALARM_RATE = 1e-3
_MAX_NEW_OFFSETS, _MAX_NEW_PAIRS = 24, 12
"""Per channel and search."""
_FRAMES_PER_WEIGHT = 8
_MAX_ROUNDS, _MIN_IMPROVEMENT = 8, 0.02
_DAMPING = 1e-4
_MIN_STRAY_LIGHT = 0.002
_MIN_STRAY_CHANNELS = 16
"""With fewer channels, the sparse weights cover every pair."""
_CHUNK_VALUES = 2**21


@dataclass(frozen=True)
class Crosstalk:
    curves: Array
    """[channel, level]: x, with zero mean over the levels."""
    offsets: Array
    matrix: sparse.csr_array
    """[detector, source]."""
    stray_light: Array

    def gather_sources(self, level_indices: Array) -> Array:
        """Return x[channel, frame] for level_indices[channel, frame]."""
        rows = np.arange(0, self.curves.size, self.curves.shape[1])[:, None]
        return np.asarray(self.curves.astype(np.float32).ravel().take(rows + level_indices))

    def mix_sources(self, sources: Array) -> Array:
        """Return the means without the offsets, for sources[channel, frame]."""
        mixed = self.matrix.astype(sources.dtype) @ sources
        if self.stray_light.any():
            mixed += self.stray_light[:, None].astype(sources.dtype) * sources.mean(axis=0)
        return np.asarray(mixed)


def build_uncoupled(means: Array, is_flat: Array) -> Crosstalk:
    """Return the model of means[channel, level] without crosstalk."""
    offsets, count = means.mean(axis=1), len(means)
    curves = means - offsets[:, None]
    if is_flat.any() and not is_flat.all():
        # A dead detector does not see its own light, which may still reach its neighbours.
        curves[is_flat] = np.median(curves[~is_flat], axis=0)
    matrix = sparse.csr_array((1.0 - is_flat, np.arange(count), np.arange(count + 1)), (count, count))
    return Crosstalk(curves, offsets, matrix, np.zeros(count))


def _standardise_rows(values: Array) -> Array:
    centred = values - values.mean(axis=1, keepdims=True)
    centred /= (np.sqrt(np.vecdot(centred, centred)) + np.float32(1e-30))[:, None]
    return np.asarray(centred)


def _search_pairs(residuals: Array, sources: Array, budget: int) -> Array:
    """Return detector * channel_count + source for up to `budget` new pairs per detector.

    Crosstalk between neighbours repeats along a diagonal of the matrix, whose sum reveals far weaker
    coupling than one entry does.
    """
    count, frame_count = residuals.shape
    residuals, sources, channels = _standardise_rows(residuals), _standardise_rows(sources), np.arange(count)
    threshold = -ndtri(_FALSE_ALARM_RATE / 2 / count**2) / math.sqrt(frame_count)
    pair_limit, sums, keys = min(_MAX_NEW_PAIRS, budget // 2), np.zeros(2 * count, np.float32), []
    for rows in np.array_split(channels, -(-(count**2) // _CHUNK_VALUES)):
        correlations = residuals[rows[0] : rows[-1] + 1] @ sources.T
        correlations[rows - rows[0], rows] = 0
        for detector, row in enumerate(correlations, int(rows[0])):
            sums[count - detector : 2 * count - detector] += row
        magnitudes = np.abs(correlations, out=correlations)
        detectors, columns = np.divmod(np.flatnonzero(magnitudes > np.float32(threshold)), count)
        order = np.lexsort((-magnitudes[detectors, columns], detectors))
        is_selected = np.arange(len(order)) - np.searchsorted(detectors, detectors) < pair_limit
        keys.append((rows[detectors] * count + columns)[order][is_selected])
    sums = sums[:count] + sums[count:]
    # Stray light raises every diagonal alike.
    sums -= np.median(sums) if count > 4 * _MAX_NEW_OFFSETS else 0.0
    z_scores = np.abs(sums[1:]) * math.sqrt(frame_count / count)
    offsets = np.argsort(-z_scores)[: min(_MAX_NEW_OFFSETS, budget - pair_limit)]
    offsets = offsets[z_scores[offsets] > -ndtri(_FALSE_ALARM_RATE / 2 / count)] + 1
    return np.concatenate([*keys, (channels * count + (channels + offsets[:, None]) % count).ravel()])


def pad_rows(matrix: sparse.csr_array) -> tuple[Array, Array]:
    """Return the column indices of each row as [row, entry], padded with the row's index, and their mask."""
    lengths = np.diff(matrix.indptr)
    is_entry = np.arange(lengths.max()) < lengths[:, None]
    columns = np.arange(len(lengths))[:, None].repeat(lengths.max(), axis=1)
    columns[is_entry] = matrix.indices
    return columns, is_entry


def _add_pairs(matrix: sparse.csr_array, keys: Array) -> sparse.csr_array:
    count, entries = matrix.shape[0], matrix.tocoo()
    rows, columns = np.append(entries.row, keys // count), np.append(entries.col, keys % count)
    return sparse.csr_array((np.append(entries.data, np.zeros(len(keys))), (rows, columns)), matrix.shape)


def _regress_weights(matrix: sparse.csr_array, sources: Array, residuals: Array) -> sparse.csr_array:
    """Return `matrix` plus the least-squares correction of its stored entries."""
    columns, is_entry = pad_rows(matrix)
    centred, steps = sources - sources.mean(axis=1, keepdims=True), np.zeros(columns.shape)
    for rows in np.array_split(
        np.arange(len(columns)), -(-columns.size * sources.shape[1] * 8 // _CHUNK_VALUES)
    ):
        design, mask = centred[columns[rows]], is_entry[rows]
        gram = (design @ design.swapaxes(1, 2)).astype(float) * mask[:, None] * mask[..., None]
        gram += np.eye(mask.shape[1]) * (1e-7 * np.diagonal(gram, axis1=1, axis2=2) + ~mask + 1e-30)[:, None]
        steps[rows] = np.linalg.solve(gram, design @ residuals[rows, :, None] * mask[..., None])[..., 0]
    return sparse.csr_array((matrix.data + steps[is_entry], matrix.indices, matrix.indptr), matrix.shape)


def _match_uniform_frames(model: Crosstalk, target: Array, is_flat: Array) -> Crosstalk:
    """Adjust the stray light and then the curves, so that equal drives give target[channel, level]."""
    mean_curve, stray_light = model.curves.mean(axis=0), 0.0
    if len(target) >= _MIN_STRAY_CHANNELS and (energy := mean_curve @ mean_curve):
        deficits = ((target - model.matrix @ model.curves) @ mean_curve / energy)[~is_flat]
        error = deficits.std() / math.sqrt(len(deficits))
        stray_light = deficits.mean() if abs(deficits.mean()) > max(_MIN_STRAY_LIGHT, 4 * error) else 0.0
    model = replace(model, stray_light=stray_light * ~is_flat)
    # The damping leaves a curve unchanged where no detector sees it.
    normal_matrix = model.matrix.T @ model.matrix + _DAMPING * sparse.eye_array(len(target))
    solver = splu(normal_matrix.tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    step = solver.solve(model.matrix.T @ (target - model.mix_sources(model.curves)))
    return replace(model, curves=model.curves + step)


def fit_crosstalk(
    means: Array, is_flat: Array, patterns: Frames, reading_range: Array
) -> tuple[Crosstalk, Array, Array]:
    """Return the model of means[channel, level], and its predictions and residuals as [channel, frame]."""
    model, target = build_uncoupled(means, is_flat), means - means.mean(axis=1, keepdims=True)
    level_indices, offsets = np.ascontiguousarray(patterns.level_indices.T), model.offsets[:, None]
    values = np.ascontiguousarray(patterns.values.T) - offsets.astype(np.float32)
    low, high = (reading_range[..., None] - offsets).astype(np.float32)
    resolution = np.float32(1e-6) * np.abs(patterns.values).max()
    energy, search_count, needs_search = np.inf, 0, True
    for round_index in range(_MAX_ROUNDS + 1):
        sources = model.gather_sources(level_indices)
        predictions = model.mix_sources(sources)
        residuals = values - predictions.clip(low, high)
        previous_energy, energy = energy, float(np.mean(np.square(residuals)))
        has_converged = energy > (1 - _MIN_IMPROVEMENT) * previous_energy
        if round_index == _MAX_ROUNDS or energy <= resolution**2 or (has_converged and not needs_search):
            break
        matrix = model.matrix
        if needs_search and (has_converged or round_index in (0, 3)):
            budget = values.shape[1] // _FRAMES_PER_WEIGHT - int(np.diff(matrix.indptr).max())
            matrix = _add_pairs(matrix, _search_pairs(residuals, sources, max(budget, 0)))
            # Strong crosstalk hides weak crosstalk, so the search is repeated once on smaller residuals.
            search_count += 1
            needs_search = search_count == 1 and matrix.nnz > model.matrix.nnz
            if has_converged and matrix.nnz == model.matrix.nnz:
                break
        candidate = replace(model, matrix=_regress_weights(matrix, sources, residuals))
        candidate = _match_uniform_frames(candidate, target, is_flat)
        if candidate.matrix.nnz == len(means) and not candidate.stray_light.any():
            break
        model = candidate
    return model, predictions + offsets.astype(np.float32), residuals
