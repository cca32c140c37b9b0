"""The fit of a multiplier's input and output curves, by alternating least squares."""

from typing import Literal, NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.multiplier_model import CURVE_DEGREE, Curves

type InputKind = Literal["linear", "shared", "separate"]

_TERM_COUNT = CURVE_DEGREE + 2
_ITERATION_COUNT = 15
_MAX_VALUES = 2**20
_MAX_SEPARATE_CURVES = 128
_MIN_IMPROVEMENT = 0.02
"""A model with more curves must lower the held-out variance by this fraction."""
_MIN_ROWS_PER_TERM = 10
_DAMPING = 1e-9


class CurveFit(NamedTuple):
    input_curves: Curves | None
    matrix: Array
    """[input + 1, output], with the offset last."""
    output_curves: Curves | None

    def predict_outputs(self, inputs: Array) -> Array:
        drives = self.input_curves.evaluate_curves(inputs) if self.input_curves else inputs
        sums = drives @ self.matrix[:-1] + self.matrix[-1]
        return self.output_curves.evaluate_curves(sums) if self.output_curves else sums


def _build_basis(values: Array, *, is_shared: bool = False) -> tuple[Curves, Array]:
    """Return identity curves over the range of values[channel, row], and their terms [channel, term, row]."""
    pooled = values.reshape(1, -1) if is_shared else values
    width = 2.5 * pooled.std(axis=1)
    bounds = [
        pooled.min(axis=1),
        np.median(pooled, axis=1),
        np.where(width > 0, width, 1),
        pooled.max(axis=1),
    ]
    coefficients = np.tile(np.eye(1, _TERM_COUNT), (len(values), 1))
    curves = Curves(bounds=np.broadcast_to(bounds, (4, len(values))), coefficients=coefficients)
    basis = np.empty((len(values), _TERM_COUNT, values.shape[1]))
    basis[:, 0], basis[:, 1], basis[:, 2] = values, 1, curves.compress_values(values.T).T
    # The Chebyshev recurrence runs in place, because `chebvander` and its copy take several times as long.
    doubled = 2 * basis[:, 2]
    for term in range(3, _TERM_COUNT):
        np.multiply(doubled, basis[:, term - 1], out=basis[:, term])
        basis[:, term] -= basis[:, term - 2]
    return curves, basis


def _combine_terms(coefficients: Array, basis: Array) -> Array:
    """Return [channel, row] from coefficients[channel, term] and basis[channel, term, row]."""
    return np.asarray(np.vecmat(coefficients, basis))


def _solve_damped(gram: Array, cross_product: Array) -> Array:
    """Solve one or a stack of normal equations; a direction that the data do not determine stays zero."""
    norms = np.sqrt(np.diagonal(gram, axis1=-2, axis2=-1))[..., None]
    norms = np.where(norms > 0, norms, 1)
    scaled = gram / (norms * norms.swapaxes(-1, -2)) + _DAMPING * np.eye(gram.shape[-1])
    return np.asarray(np.linalg.solve(scaled, cross_product / norms) / norms)


def _remove_linear_part(coefficients: Array, moments: Array, *, is_shared: bool) -> Array:
    """Rescale each curve so that its best-fitting line is the identity; the matrix carries the gain.

    moments[channel, 2, term] holds each term's mean, and its mean product with the centred argument.
    """
    (value_mean, variance), (drive_mean, covariance) = moments[..., 0].T, np.matvec(moments, coefficients).T
    if is_shared:
        value_mean, variance, drive_mean, covariance = map(
            np.mean, (value_mean, variance, drive_mean, covariance)
        )
    slopes = np.divide(covariance, variance, np.ones(len(moments)), where=covariance * variance > 0)
    coefficients = np.asarray(coefficients / slopes[:, None])
    coefficients[:, 1] += value_mean - drive_mean / slopes
    return coefficients


def _fit_curves(inputs: Array, outputs: Array, input_kind: InputKind, has_output_curves: bool) -> CurveFit:
    """Fit inputs[input, row] and outputs[output, row], whose rows are contiguous."""
    input_curves = output_curves = None
    targets, is_shared, min_scale = outputs, input_kind == "shared", 1e-12 * outputs.std()
    design = np.vstack([inputs, np.ones(inputs.shape[1])])
    if input_kind != "linear":
        input_curves, basis = _build_basis(inputs, is_shared=is_shared)
        centred = inputs - inputs.mean(axis=None if is_shared else 1, keepdims=True)
        moments = np.stack([basis.mean(axis=2), np.matvec(basis, centred) / inputs.shape[1]], axis=1)
        flat = basis.reshape(-1, inputs.shape[1])
        basis_gram = np.zeros(0) if is_shared else flat @ flat.T
    for iteration in range(_ITERATION_COUNT if input_curves or has_output_curves else 1):
        matrix = _solve_damped(design @ design.T, design @ targets.T)
        sums = matrix.T @ design
        if has_output_curves:
            output_curves, terms = _build_basis(sums)
            correction = _solve_damped(terms @ terms.mT, terms @ (outputs - sums)[..., None])[..., 0]
            output_curves = Curves(
                bounds=output_curves.bounds, coefficients=output_curves.coefficients + correction
            )
            targets = outputs - _combine_terms(correction, terms)
        if input_curves and iteration < _ITERATION_COUNT - 1:
            residuals = targets - sums
            scales = residuals.std(axis=1).clip(min_scale)
            weighted = matrix[:-1] / scales
            gradient = np.matvec(basis, weighted / scales @ residuals)
            if is_shared:
                jacobian = (weighted.T @ basis.reshape(len(basis), -1)).reshape(len(scales), _TERM_COUNT, -1)
                step = _solve_damped((jacobian @ jacobian.mT).sum(axis=0), gradient.sum(axis=0)[:, None]).T
            else:
                gram = basis_gram * np.kron(weighted @ weighted.T, np.ones((_TERM_COUNT, _TERM_COUNT)))
                step = _solve_damped(gram, gradient.reshape(-1, 1)).reshape(gradient.shape)
            coefficients = _remove_linear_part(input_curves.coefficients + step, moments, is_shared=is_shared)
            input_curves = Curves(bounds=input_curves.bounds, coefficients=coefficients)
            design[:-1] = _combine_terms(coefficients, basis)
    return CurveFit(input_curves, matrix, output_curves)


def select_curves(inputs: Array, outputs: Array) -> CurveFit:
    """Return the fit with the fewest curves that predicts every fifth row about as well as any other."""
    input_count = inputs.shape[1]
    max_row_count = max(_MAX_VALUES // max(input_count, outputs.shape[1]), 3 * input_count)
    stride = -(-len(inputs) // max_row_count)
    inputs, outputs = inputs[::stride], outputs[::stride]
    is_held_out = np.arange(len(inputs)) % 5 == 4
    degrees_of_freedom = np.count_nonzero(~is_held_out) - input_count
    candidates: list[tuple[InputKind, bool]] = [("linear", False)]
    if degrees_of_freedom >= _MIN_ROWS_PER_TERM * _TERM_COUNT:
        candidates += [("shared", False), ("linear", True), ("shared", True)]
    if (
        input_count <= _MAX_SEPARATE_CURVES
        and degrees_of_freedom * outputs.shape[1] >= 20 * _TERM_COUNT * input_count
    ):
        candidates += [("separate", False), ("separate", True)]
    best, best_loss, floor = candidates[0], np.inf, (1e-6 * outputs.std()) ** 2
    training_inputs, training_outputs = inputs[~is_held_out].T.copy(), outputs[~is_held_out].T.copy()
    for candidate in candidates:
        fit = _fit_curves(training_inputs, training_outputs, *candidate)
        errors = fit.predict_outputs(inputs[is_held_out]) - outputs[is_held_out]
        if (loss := np.log(np.mean(errors**2, axis=0) + floor).mean()) < best_loss - _MIN_IMPROVEMENT:
            best, best_loss = candidate, loss
    return _fit_curves(inputs.T.copy(), outputs.T.copy(), *best)
