"""The fit of an `ArrayModel` to the products of several programmings."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval, compute_normal_interval
from hwnoise.core.types import Array
from hwnoise.device.array_model import (
    READ_NOISE_TERMS,
    ProductErrors,
    ProgrammingErrors,
    compute_input_terms,
    compute_output_terms,
    iterate_noise_terms,
)
from hwnoise.device.multiplier_model import CROSSTALK_PATHS, compute_crosstalk_terms

_UNSIGNED_KNOTS = np.array([0, 1e-6, 0.05, 0.15, 0.35, 0.6, 0.8, 1])
"""Level 0 has a separate knot, because it is often written by another process, such as a reset."""
_SIGNED_KNOTS = np.linspace(-1, 1, 9)
_MIN_WRITES_PER_KNOT = 8
_SIGNIFICANCE = 4.0
"""The standard errors by which a crosstalk path or a curvature must differ from zero."""
_MAX_STUCK_SLOPE = 0.25
"""As a fraction of a typical cell's slope of stored level against target level."""
_MAX_POOLED_WRITES = 2**17
_POWER_COUNT = 3
_MAX_ITERATIONS = 30
_BOUND_MARGIN = 1.5
"""Under compression, the sums exceed the largest reading."""


@dataclass(frozen=True)
class ArrayFit:
    programming: ProgrammingErrors
    products: ProductErrors
    matrices: Array
    """The effective levels [programming, output, input]."""
    write_noise: Interval
    """The rms error, in levels, that differs between programmings."""
    static_error: float
    """The rms error, in levels, that the position and the levels determine, without stuck cells."""
    read_noise: float
    """The rms noise of a product, in full-scale cells."""
    correlation_ratio: float
    """The variance of the write errors' sum along an output, over that for independent errors."""


@dataclass(frozen=True)
class _Readout:
    matrices: Array
    offset: Array
    curvature: Array
    bound: float
    residuals: Array
    """[programming, vector, output], scaled to the variance of the noise."""
    solver: Array
    """[input, vector]: the weights of the readings in each effective level."""
    mixing: Array
    """[vector, vector]: the weights of the readings' variances in each residual's variance."""


def _solve_significant(design: Array, values: Array, optional_count: int) -> Array:
    """Solve least squares, without those of the last `optional_count` columns that are not significant."""
    gram, moments, is_active = design.T @ design, design.T @ values, np.ones(design.shape[1], bool)
    while True:
        inverse = np.linalg.pinv(gram * np.outer(is_active, is_active), rcond=1e-12, hermitian=True)
        solution = inverse @ moments * is_active
        variance = np.sum((values - design @ solution) ** 2) / max(1, len(values) - is_active.sum())
        scores = np.abs(solution) / np.maximum(np.sqrt(variance * inverse.diagonal().clip(0)), 1e-12)
        scores[~is_active | (np.arange(len(scores)) < len(scores) - optional_count)] = np.inf
        if scores.min() >= _SIGNIFICANCE:
            return np.asarray(solution)
        is_active[scores.argmin()] = False


def _fit_readout(inputs: Array, outputs: Array) -> _Readout:
    """Solve for each programming's matrix, and by Gauss-Newton steps for their common curvatures."""
    input_terms, bound = compute_input_terms(inputs), _BOUND_MARGIN * float(np.abs(outputs).max()) or 1.0
    curvature, sums = np.zeros(4), outputs
    pooled = slice(max(1, _MAX_POOLED_WRITES // (len(outputs) * len(inputs))))
    for _ in range(_MAX_ITERATIONS):
        previous_sums = sums
        drives = inputs + np.tensordot(curvature[:2], input_terms, axes=1)
        design = np.column_stack([drives, np.ones(len(inputs))])
        solver = np.linalg.pinv(design)
        linear = outputs - np.tensordot(curvature[2:], compute_output_terms(sums, bound), axes=1)
        solution = solver @ linear
        sums, residuals = drives @ solution[:, :-1], linear - design @ solution
        if previous_sums is not outputs and np.abs(sums - previous_sums).max() < 1e-5 * bound:
            break
        terms = [term @ solution[:, :-1, pooled] for term in input_terms]
        terms += list(compute_output_terms(sums[..., pooled], bound))
        columns = np.column_stack([(term - design @ (solver @ term)).ravel() for term in terms])
        curvature = _solve_significant(columns, residuals[..., pooled].ravel() + columns @ curvature, 4)
    projection = np.eye(len(inputs)) - design @ solver
    residuals = residuals / np.sqrt(remainders := projection.diagonal()[:, None])
    return _Readout(
        solution[:, :-1].swapaxes(1, 2),
        solution[:, -1].mean(axis=0),
        curvature,
        bound,
        residuals,
        solver[:-1],
        projection**2 / remainders,
    )


def _stack_noise_terms(inputs: Array, matrix: Array) -> Array:
    return np.stack(np.broadcast_arrays(*iterate_noise_terms(inputs, matrix)), axis=-1)


def _fit_read_noise(inputs: Array, readout: _Readout) -> Array:
    """Return the non-negative coefficients of `READ_NOISE_TERMS`, by iteratively reweighted least squares."""
    pooled = slice(None, None, math.ceil(readout.residuals.size / _MAX_POOLED_WRITES / 4))
    terms = np.array(
        [
            np.tensordot(readout.mixing, _stack_noise_terms(inputs, matrix[pooled]), axes=1)
            for matrix in readout.matrices
        ]
    )
    terms, squares = terms.reshape(-1, len(READ_NOISE_TERMS)), readout.residuals[..., pooled].ravel() ** 2
    if not (scale := squares.mean()):
        return np.zeros(len(READ_NOISE_TERMS))
    norms, weights = np.maximum(terms.mean(axis=0), 1e-300), np.ones(len(squares))
    for _ in range(2):
        coefficients = nnls(terms / norms * weights[:, None], squares / scale * weights)[0] / norms
        weights = 1 / (terms @ coefficients + 0.5)
    return np.asarray(coefficients * scale / np.mean(terms @ coefficients))


def _find_stuck_cells(levels: Array, matrices: Array) -> Array:
    centred, stored = levels - levels.mean(axis=0), matrices - matrices.mean(axis=0)
    powers = (centred**2).sum(axis=0)
    slopes = (centred * stored).sum(axis=0) / powers
    errors = np.sqrt(((stored - slopes * centred) ** 2).sum(axis=0) / (len(levels) - 2) / powers)
    typical = np.unravel_index(np.argsort(slopes, axis=None)[slopes.size * 3 // 4], slopes.shape)
    if (
        not slopes[typical] > _SIGNIFICANCE * np.median(errors) / math.sqrt(slopes.size)
        or slopes[typical] < 1e-3
    ):
        raise InputError(
            f"The products do not follow the programmed levels: a typical cell has the slope "
            f"{slopes[typical]:.3g}, expected about 1; check the wiring and the outputs' sign and scale."
        )
    return np.asarray((slopes < _MAX_STUCK_SLOPE * slopes[typical]) & (slopes + 3 * errors < slopes[typical]))


def _compute_hat_weights(levels: Array, knots: Array) -> Array:
    return np.column_stack([np.interp(levels, knots, row) for row in np.eye(len(knots))])


def _choose_knots(levels: Array, is_signed: bool) -> Array:
    knots = _SIGNED_KNOTS if is_signed else _UNSIGNED_KNOTS
    while (
        len(knots) > 2
        and (counts := _compute_hat_weights(levels, knots).sum(axis=0)[1:-1]).min() < _MIN_WRITES_PER_KNOT
    ):
        knots = np.delete(knots, counts.argmin() + 1)
    return knots


def _fit_cell_errors(levels: Array, errors: Array) -> tuple[Array, Array]:
    """Return each cell's polynomial [cell, power], and the leave-one-out errors [cell, programming].

    The polynomials are shrunk by empirical Bayes, so that they do not absorb the write noise.
    """
    powers = levels[..., None] ** np.arange(_POWER_COUNT)
    flat = powers.reshape(-1, _POWER_COUNT)
    whitening = np.linalg.inv(np.linalg.cholesky(flat.T @ flat / len(flat))).T
    design = powers @ whitening
    gram, moments = design.swapaxes(1, 2) @ design, np.einsum("ckp,ck->cp", design, errors)
    inverse = np.linalg.pinv(gram, hermitian=True)
    estimates = np.einsum("cpq,cq->cp", inverse, moments)
    noise = np.sum((errors - np.einsum("ckp,cp->ck", design, estimates)) ** 2)
    noise /= len(errors) * (errors.shape[1] - _POWER_COUNT)
    priors = np.mean(estimates**2 - noise * np.einsum("cpp->cp", inverse), axis=0)
    inverse = np.linalg.inv(gram + np.diag((noise + 1e-30) / np.maximum(priors, 1e-9 * noise + 1e-30)))
    estimates = np.einsum("cpq,cq->cp", inverse, moments)
    leverages = np.einsum("ckp,cpq,ckq->ck", design, inverse, design, optimize=True)
    held_out = (errors - np.einsum("ckp,cp->ck", design, estimates)) / np.maximum(1 - leverages, 0.05)
    return estimates @ whitening.T, held_out


def fit_array(
    levels: Array, inputs: Array, outputs: Array, has_signed_weights: bool, has_signed_inputs: bool
) -> ArrayFit:
    """Fit outputs[tile, vector, output] of inputs[vector, input] and levels[tile, output, input]."""
    readout = _fit_readout(inputs, outputs)
    matrices, read_noise = readout.matrices, _fit_read_noise(inputs, readout)
    is_stuck = _find_stuck_cells(levels, matrices)
    targets, errors = levels[:, ~is_stuck], (matrices - levels)[:, ~is_stuck]
    sample = np.unique(np.linspace(0, targets.shape[1] - 1, _MAX_POOLED_WRITES // len(levels)).astype(int))
    knots = _choose_knots(targets[:, sample].ravel(), has_signed_weights)
    hats, path_count = _compute_hat_weights(targets[:, sample].ravel(), knots), len(CROSSTALK_PATHS) - 1
    paths = np.concatenate([compute_crosstalk_terms(tile)[:-1, ~is_stuck][:, sample].T for tile in levels])
    solution = _solve_significant(np.column_stack([hats, paths]), errors[:, sample].ravel(), path_count)
    means, crosstalk = solution[: len(knots)], np.append(solution[len(knots) :], 0.0)
    shared = np.interp(targets, knots, means)
    shared += [np.tensordot(crosstalk, compute_crosstalk_terms(tile), axes=1)[~is_stuck] for tile in levels]
    cell_errors = np.zeros((*is_stuck.shape, _POWER_COUNT))
    cell_errors[~is_stuck], held_out = _fit_cell_errors(targets.T, (errors - shared).T)

    # The read noise of the probing products also scatters the estimated levels.
    scatter = np.array(
        [
            (readout.solver**2 @ (_stack_noise_terms(inputs, matrix) @ read_noise)).T[~is_stuck]
            for matrix in matrices
        ]
    )
    squares = held_out.T**2 - scatter
    variances = hats.T @ squares[:, sample].ravel() / np.maximum(hats.sum(axis=0), 1e-9)
    square = compute_normal_interval(max(0.0, squares.mean()), squares.std() / math.sqrt(squares.size), 0.0)
    line_errors = np.zeros(levels.shape)
    line_errors[:, ~is_stuck] = held_out.T
    products = ProductErrors(
        has_signed_weights=has_signed_weights,
        has_signed_inputs=has_signed_inputs,
        cell_errors=np.moveaxis(cell_errors, -1, 0).astype(np.float32),
        stuck_cells=tuple(
            (output, index, matrices[:, output, index].mean())
            for output, index in np.argwhere(is_stuck).tolist()
        ),
        crosstalk=tuple(crosstalk),
        offset=readout.offset,
        input_curvature=tuple(readout.curvature[:2]),
        output_curvature=tuple(readout.curvature[2:]),
        output_bound=readout.bound,
        read_noise=tuple(read_noise),
    )
    return ArrayFit(
        ProgrammingErrors(levels=tuple(knots), mean=tuple(means), variance=tuple(variances.clip(0))),
        products,
        matrices,
        Interval(*map(math.sqrt, (square.value, square.low, square.high))),
        math.sqrt(max(0.0, np.mean(errors**2 - held_out.T**2))),
        math.sqrt(np.mean(readout.residuals**2)),
        float(np.sum(line_errors.sum(axis=2) ** 2) / max(np.sum(line_errors**2), 1e-18 * levels.size)),
    )
