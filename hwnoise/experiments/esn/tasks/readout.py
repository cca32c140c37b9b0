"""The ridge readout, and the metrics of its predictions."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import generator
from hwnoise.experiments.esn.tasks.ridge import BandedGram, RidgeSolver
from hwnoise.experiments.esn.tasks.series import SYMBOLS
from hwnoise.kernels.pool import map_blocks

_RIDGE_CANDIDATES = 10.0 ** np.arange(-15, 1.1, 0.5)
"""Fractions of the states' mean variance, so that they are independent of the states' scale."""
_MIN_BANDED_NODES = 400
_MAX_BANDED_TARGETS = 8
"""With fewer nodes or more targets, an eigendecomposition is faster than a reduction to a band."""
_SKETCH_SIZE = 3
_VALUES_PER_CHUNK = 2**18


class Split(NamedTuple):
    """The step count of each partition of a series, in chronological order."""

    washout: int
    train: int
    validation: int
    test: int

    def get_slice(self, name: str) -> slice:
        start = sum(self[: self._fields.index(name)])
        return slice(start, start + getattr(self, name))


class Readout(NamedTuple):
    weights: Array
    intercept: Array
    ridge: float
    validation_nmse: float

    def predict(self, states: Array) -> Array:
        if states.size <= _VALUES_PER_CHUNK or states.ndim == 1:
            return np.asarray(states.astype(np.float64) @ self.weights + self.intercept)
        chunks = np.array_split(states, min(len(states), -(-states.size // _VALUES_PER_CHUNK)))
        products = map_blocks(lambda rows: rows.astype(np.float64) @ self.weights, chunks)
        return np.asarray(np.concatenate(products) + self.intercept)


class _Problem(NamedTuple):
    cross_product: Array
    validation_targets: Array
    """Relative to the training mean."""
    ridges: Array


type _Solution = tuple[Array, float, float]
"""The weights, the selected ridge and its validation NMSE."""


def _compute_validation_nmse(x: Array, y: Array, basis: Array, projections: Array, shrinkage: Array) -> Array:
    """Return the NMSE of centred states `x` and targets `y` under each column of `shrinkage`."""
    if y.shape[1] == 1:
        return np.asarray(np.mean((x @ (basis @ (projections * shrinkage)) - y) ** 2, axis=0) / y.var())
    # The squared error is a quadratic form in `shrinkage`, so many targets cost little more than one.
    rotated, weighted = x @ basis, projections / y.var(axis=0)
    quadratic = (rotated.T @ rotated) * (weighted @ projections.T)
    linear = np.sum((rotated.T @ y) * weighted, axis=1)
    errors = np.sum(shrinkage * (quadratic @ shrinkage), axis=0) - 2 * linear @ shrinkage
    return np.asarray((errors + np.sum(y**2 / y.var(axis=0))) / y.size)


def _solve_by_eigenvectors(
    gram: Array, scale: float, validation_states: Array, problems: list[_Problem]
) -> list[_Solution]:
    solver = RidgeSolver(gram, np.zeros((len(gram), 0)))

    def solve_problem(problem: _Problem) -> _Solution:
        projections = solver.basis.T @ problem.cross_product
        shrinkage = solver.compute_shrinkage(problem.ridges * scale)
        errors = _compute_validation_nmse(
            validation_states, problem.validation_targets, solver.basis, projections, shrinkage
        )
        best = int(np.argmin(errors))
        return solver.basis @ (projections * shrinkage[:, best, None]), problem.ridges[best], errors[best]

    return map_blocks(solve_problem, problems)


class _BandedSearch:
    """Ridge selection on a `BandedGram`, where the cost of a ridge is proportional to the target count."""

    def __init__(self, gram: Array, scale: float, validation_states: Array) -> None:
        self._banded, self._scale, self._states = BandedGram(gram), scale, validation_states

    def _score_ridges(self, ridges: Array, rotated: Array, targets: Array) -> tuple[Array, Array]:
        """Return weights[node, ridge, target] and the mean squared errors [ridge, target]."""
        solutions = np.hstack([self._banded.solve_band(ridge * self._scale, rotated) for ridge in ridges])
        weights = self._banded.transform_columns(solutions, to_band=False)
        residuals = (self._states @ weights).reshape(len(targets), len(ridges), -1) - targets[:, None]
        return weights.reshape(len(weights), len(ridges), -1), np.mean(residuals**2, axis=0)

    def _score_every_ridge(self, ridges: Array, rotated: Array, targets: Array) -> tuple[Array, Array]:
        halves = np.array_split(ridges, min(2, len(ridges)))
        weights, errors = zip(
            *map_blocks(lambda half: self._score_ridges(half, rotated, targets), halves), strict=True
        )
        return np.concatenate(weights, axis=1), np.vstack(errors)

    def solve_problem(self, problem: _Problem) -> _Solution:
        cross_product, targets, ridges = problem
        count = targets.shape[1]
        factors = 1 / (count * targets.var(axis=0))
        if count <= _MAX_BANDED_TARGETS:
            rotated = self._banded.transform_columns(cross_product, to_band=True)
            weights, errors = self._score_every_ridge(ridges, rotated, targets)
            best = int(np.argmin(errors @ factors))
            return weights[:, best].copy(), ridges[best], errors[best] @ factors

        halves = slice(count // 2), slice(count // 2, None)
        rotated = np.hstack(
            map_blocks(
                lambda half: self._banded.transform_columns(cross_product[:, half], to_band=True), halves
            )
        )

        @functools.cache
        def solve_ridge(index: int) -> _Solution:
            parts = map_blocks(
                lambda half: self._score_ridges(ridges[[index]], rotated[:, half], targets[:, half]), halves
            )
            weights, errors = (np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
            return weights[:, 0], ridges[index], errors[0] @ factors

        # Sums of the targets with random signs estimate the NMSE; its exact minimum is sought from theirs.
        signs = generator(0).choice([-1, 1], count)
        sketch = np.eye(_SKETCH_SIZE)[np.arange(count) % _SKETCH_SIZE] * (signs * np.sqrt(factors))[:, None]
        best = int(
            self._score_every_ridge(ridges, rotated @ sketch, targets @ sketch)[1].sum(axis=1).argmin()
        )
        for step in (-1, 1):
            while 0 <= best + step < len(ridges) and solve_ridge(best + step)[2] < solve_ridge(best)[2]:
                best += step
        return solve_ridge(best)


def _solve_by_band(
    gram: Array, scale: float, validation_states: Array, problems: list[_Problem]
) -> list[_Solution]:
    return list(map(_BandedSearch(gram, scale, validation_states).solve_problem, problems))


def fit_readout(states: Array, targets: Array, split: Split, ridge: float | None = None) -> Readout:
    """Fit on the training steps, and select the ridge on the validation steps. Test steps are never read."""
    return fit_readouts(states, [(targets, ridge)], split)[0]


def fit_readouts(
    states: Array, problems: Sequence[tuple[Array, float | None]], split: Split
) -> list[Readout]:
    """Apply `fit_readout` to each (targets, ridge), with one factorisation of the states."""
    train, validation = split.get_slice("train"), split.get_slice("validation")
    state_mean = states[train].mean(axis=0, dtype=np.float64)
    target_means = [targets[train].mean(axis=0) for targets, _ in problems]

    def compute_products(steps: slice) -> list[Array]:
        features = states[train][steps] - state_mean
        centred = (
            targets[train][steps] - mean for (targets, _), mean in zip(problems, target_means, strict=True)
        )
        return [features.T @ values for values in (features, *centred)]

    halves = map_blocks(compute_products, (slice(split.train // 2), slice(split.train // 2, None)))
    gram, *cross_products = (first + second for first, second in zip(*halves, strict=True))
    centred_problems = [
        _Problem(
            product, targets[validation] - mean, _RIDGE_CANDIDATES if ridge is None else np.array([ridge])
        )
        for (targets, ridge), mean, product in zip(problems, target_means, cross_products, strict=True)
    ]
    scale = float(np.trace(gram)) / len(gram) or 1.0
    is_banded = len(gram) >= _MIN_BANDED_NODES and problems[0][0].shape[1] <= _MAX_BANDED_TARGETS
    solve = _solve_by_band if is_banded and np.isfinite(scale) else _solve_by_eigenvectors
    solutions = solve(gram, scale, states[validation] - state_mean, centred_problems)
    return [
        Readout(weights, mean - state_mean @ weights, float(ridge), float(error))
        for (weights, ridge, error), mean in zip(solutions, target_means, strict=True)
    ]


def compute_nmse(predicted: Array, targets: Array) -> float:
    """Return the mean squared error divided by the target's variance, averaged over the targets."""
    return float(np.mean(np.mean((predicted - targets) ** 2, axis=0) / targets.var(axis=0)))


def compute_symbol_error_rate(predicted: Array, targets: Array) -> float:
    nearest = np.abs(predicted[..., None] - SYMBOLS).argmin(axis=-1)
    return float(np.mean(np.take(SYMBOLS, nearest) != targets))


def compute_squared_correlations(predicted: Array, targets: Array) -> Array:
    """Return each column's squared Pearson correlation; 0 where either side is constant."""
    predicted, targets = predicted - predicted.mean(axis=0), targets - targets.mean(axis=0)
    covariance, predicted_power, target_power = (
        np.einsum("st,st->t", *pair)
        for pair in ((predicted, targets), (predicted, predicted), (targets, targets))
    )
    power = predicted_power * target_power
    return np.asarray(np.divide(covariance**2, power, np.zeros_like(power), where=power > 0))


def compute_capacities(predicted: Array, targets: Array) -> Array:
    """Return each target's squared correlation, minus its finite-sample bias; 0 where one is constant."""
    r_squared = compute_squared_correlations(predicted, targets)
    return np.where(r_squared > 0, r_squared - (1 - r_squared) / (len(targets) - 2), 0)


def compute_capacity(predicted: Array, targets: Array) -> float:
    return float(compute_capacities(predicted, targets).sum())


METRIC_FUNCTIONS = {"nmse": compute_nmse, "ser": compute_symbol_error_rate, "capacity": compute_capacity}


def compute_median_interval(scores: Array) -> tuple[float, float, float]:
    """Return the median and the order statistics of its 95% interval, or the range of under 6 `scores`."""
    from scipy.special import bdtr

    ordered = np.sort(scores[~np.isnan(scores)])
    if not ordered.size:
        return np.nan, np.nan, np.nan
    rank = max(0, int(np.count_nonzero(bdtr(np.arange(ordered.size), ordered.size, 0.5) <= 0.025)) - 1)
    return float(np.median(ordered)), float(ordered[rank]), float(ordered[-1 - rank])
