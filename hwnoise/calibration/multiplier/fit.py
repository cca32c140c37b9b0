"""The fit of a `MultiplierModel`, and the split of its matrix into gain, crosstalk and static error."""

from dataclasses import dataclass

import numpy as np

from hwnoise.calibration.multiplier.curves import CurveFit, select_curves
from hwnoise.calibration.multiplier.noise import find_outliers, fit_noise
from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array
from hwnoise.device.multiplier_model import CROSSTALK_PATHS, MultiplierModel, compute_crosstalk_terms
from hwnoise.experiments.recordings.cross_validation import BlockedRidge

FOLD_COUNT = 5
_PENALTIES = 10.0 ** np.arange(-14, 3.0)
_MIN_CROSSTALK_SCORE = 4.0
"""A crosstalk path is kept only if its strength exceeds this many standard errors."""
_MIN_WEIGHT_CORRELATION = 0.3
_MIN_LIVE_FRACTION = 0.05
"""An output is dead if the inputs explain less of its variance, unless that holds for most outputs."""
_INPUT_GAIN_ITERATIONS, _INPUT_GAIN_RANGE, _INPUT_GAIN_SIGNIFICANCE = 4, (0.1, 10.0), 1e-3


@dataclass(frozen=True)
class MultiplierFit:
    model: MultiplierModel
    law: dict[str, Interval]
    is_used: Array
    """Whether each sample was fitted, and is not an outlier."""
    is_dead: Array
    """Whether each output is independent of the inputs."""
    residuals: Array
    """[used sample, output], of the mean over repeats, each from a fit without its block of samples."""


def fit_multiplier(inputs: Array, outputs: Array, weights: Array | None) -> MultiplierFit:
    """Fit outputs[repeat, sample, output]. Without `weights`, the fitted matrix counts as programmed."""
    is_outlier, curves = _find_outlier_rows(inputs, outputs)
    is_used = ~is_outlier
    inputs, outputs = inputs[is_used], outputs[:, is_used]
    means = outputs.mean(axis=0)
    if curves is None or len(outputs) > 2:  # the median of one or two repeats is their mean
        curves = select_curves(inputs, means)
    drives = curves.input_curves.evaluate_curves(inputs) if curves.input_curves else inputs
    sums = drives @ curves.matrix[:-1] + curves.matrix[-1]
    matrix, offset, residuals = _fit_matrix(drives, means - curves.predict_outputs(inputs) + sums, weights)

    is_dead = (residuals.var(axis=0) > (1 - _MIN_LIVE_FRACTION) * means.var(axis=0)) | (
        np.ptp(means, axis=0) == 0
    )
    if is_dead.mean() <= 0.5:
        # A gain fitted to a dead output would be a random number, by which the twin then divides.
        offset[is_dead] += matrix[is_dead] @ drives.mean(axis=0)
        matrix[is_dead] = 0

    predictions, repeat_count = means - residuals, len(outputs)
    noise, law = fit_noise(predictions, residuals[None])
    model_error = None
    if repeat_count > 1:
        total, (noise, law) = noise, fit_noise(predictions, outputs - means, 1 - 1 / repeat_count)
        noise_variance = np.mean((outputs - means) ** 2) / (repeat_count - 1)
        fraction = max(0.0, 1 - noise_variance / max(np.mean(residuals**2), 1e-300))
        model_error = total.model_copy(update={"loadings": total.loadings * fraction**0.5})

    reference = matrix if weights is None else weights
    levels = reference / np.abs(reference).max()
    input_gains = _fit_input_gains(matrix, levels)
    gains, crosstalk = _split_matrix(matrix / input_gains, levels)
    crosstalk_matrix = np.tensordot(crosstalk, compute_crosstalk_terms(levels), axes=1)
    model = MultiplierModel(
        levels=levels,
        gains=gains,
        input_gain_errors=input_gains - 1,
        offset=offset,
        crosstalk=crosstalk.tolist(),
        static_error=matrix / input_gains / gains[:, None] - levels - crosstalk_matrix,
        input_scale=np.abs(inputs).max(),
        has_signed_inputs=bool(inputs.min() < -0.05 * inputs.max()),
        input_curves=curves.input_curves,
        output_curves=curves.output_curves,
        noise=noise,
        model_error=model_error,
    )
    return MultiplierFit(model, law, is_used, is_dead, residuals)


def _find_outlier_rows(inputs: Array, outputs: Array) -> tuple[Array, CurveFit | None]:
    """Return the samples that are outliers of a first fit, and again of a fit without those.

    The last fit to the repeats' median is also returned, if it used exactly the remaining samples.
    """
    medians, is_outlier = np.median(outputs, axis=0), np.zeros(len(inputs), bool)
    for _ in range(2):
        is_excluded, fit = is_outlier, select_curves(inputs[~is_outlier], medians[~is_outlier])
        predictions = fit.predict_outputs(inputs)
        floor = 1e-3 * medians.std()  # the error of a curve is not an outlier of exact data
        is_outlier = np.any([find_outliers(predictions, run - predictions, floor) for run in outputs], axis=0)
        if not is_outlier.any():
            break
    return is_outlier, fit if np.array_equal(is_outlier, is_excluded) else None


def _fit_matrix(drives: Array, targets: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    """Return the matrix, the offset and held-out residuals. What the data leave open follows `weights`."""
    prior = np.zeros((targets.shape[1], drives.shape[1]))
    if weights is not None:
        products, centred = (drives - drives.mean(axis=0)) @ weights.T, targets - targets.mean(axis=0)
        covariance, variance = np.sum(products * centred, axis=0), np.sum(products**2, axis=0)
        correlation = np.abs(covariance).sum() / max(
            np.sqrt(variance * np.sum(centred**2, axis=0)).sum(), 1e-300
        )
        if correlation < _MIN_WEIGHT_CORRELATION:
            raise InputError(
                f"outputs correlates with inputs @ weights.T at only {correlation:.2f}; weights must be "
                "[output, input], and the rows of inputs and outputs in the same order."
            )
        prior = weights * np.divide(covariance, variance, np.zeros(len(weights)), where=variance > 0)[:, None]
    scale = np.sqrt(drives.var(axis=0).mean())
    ridge = BlockedRidge(drives / scale, targets - drives @ prior.T, FOLD_COUNT)
    penalty = _PENALTIES[np.log(ridge.compute_errors(_PENALTIES).mean(axis=1)).sum(axis=1).argmin()]
    correction, offset = ridge.solve_weights(penalty)
    return prior + correction.T / scale, offset, np.vstack([*ridge.iterate_residuals(penalty)])


def _fit_input_gains(matrix: Array, levels: Array) -> Array:
    """Return each input's relative gain, or ones unless the gains differ significantly."""
    from scipy.special import fdtrc

    input_gains, squared_errors = np.ones(matrix.shape[1]), []
    if (dof := (len(matrix) - 1) * (len(input_gains) - 1)) < 10:
        return input_gains
    for _ in range(_INPUT_GAIN_ITERATIONS):
        gains, crosstalk = _split_matrix(matrix / input_gains, levels)
        shape, scaled = (
            levels + np.tensordot(crosstalk, compute_crosstalk_terms(levels), axes=1),
            matrix / gains[:, None],
        )
        shape *= matrix.any(axis=1, keepdims=True)
        squared_errors.append(np.sum((scaled - shape * input_gains) ** 2) + 1e-12)
        norms = np.sum(shape**2, axis=0)
        input_gains = np.divide(np.sum(scaled * shape, axis=0), norms, input_gains, where=norms > 0)
        input_gains = (input_gains / np.median(input_gains)).clip(*_INPUT_GAIN_RANGE)
        statistic = max(0, squared_errors[0] / squared_errors[-1] - 1) * (len(matrix) - 1)
        if len(squared_errors) > 1 and fdtrc(len(input_gains) - 1, dof, statistic) > _INPUT_GAIN_SIGNIFICANCE:
            return np.ones(len(input_gains))
    return input_gains


def _split_matrix(matrix: Array, levels: Array) -> tuple[Array, Array]:
    """Return each output's gain, and the strength of each crosstalk path that forward selection keeps."""
    terms, strengths = compute_crosstalk_terms(levels), np.zeros(len(CROSSTALK_PATHS))
    selected: list[int] = []
    for _ in range(4 * len(terms)):
        shape = levels + np.tensordot(strengths, terms, axes=1)
        norms = np.sum(shape**2, axis=1, keepdims=True)
        overlap = np.sum(matrix * shape, axis=1, keepdims=True)
        is_driven = (np.abs(levels).max(axis=1, keepdims=True) > 0) & (overlap != 0)
        gains = np.divide(overlap, norms, np.zeros_like(norms), where=is_driven)
        gains[~is_driven] = np.median(gains[is_driven])
        # A change along a row's own shape is a change of its gain, so it is projected out of each path.
        columns = terms - shape * np.sum(terms * shape, axis=2, keepdims=True) / norms.clip(1e-300)
        is_live = matrix.any(axis=1, keepdims=True)
        design = (columns * is_live).reshape(len(terms), -1).T
        errors = ((matrix / gains - shape) * is_live).ravel()
        strengths[selected] += (step := np.linalg.lstsq(design[:, selected], errors)[0])
        errors -= design[:, selected] @ step
        design -= design[:, selected] @ np.linalg.lstsq(design[:, selected], design)[0]
        explained = (errors @ design) ** 2 / np.sum(design**2, axis=0).clip(1e-9)
        dof = is_live.sum() * (matrix.shape[1] - 1) - len(selected) - 1
        variance = max((errors @ errors - explained.max()) / max(dof, 1), 1e-16)
        if dof >= 10 and explained.max() > _MIN_CROSSTALK_SCORE**2 * variance:
            selected.append(int(explained.argmax()))
        elif np.abs(step).sum() < 1e-9:
            break
    return gains[:, 0], strengths
