"""Ridge regression, cross-validated on contiguous blocks because consecutive steps are correlated."""

import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from hwnoise.core.types import Array
from hwnoise.experiments.esn.tasks.ridge import RidgeSolver
from hwnoise.experiments.recordings.recording import iterate_chunks
from hwnoise.kernels.pool import map_blocks
from hwnoise.runfile.storage import check_memory

_MIN_RESOLVED_ERROR = 1e-12
"""A squared error from moments is accurate to 0.01% above this fraction of the terms that cancel in it."""
_MAX_PARALLEL_FEATURES = 2000
"""Above this count the folds are decomposed one at a time, to save memory."""


def _center_moments(moments: Array, means: Array) -> tuple[Array, Array]:
    """Return the Gram matrix and the cross product about `means`, the row vector [x, y]."""
    feature_count, row_count, sums = len(moments) - 1, moments[0, 0], moments[0, 1:]
    products = moments[1:, 1:] - np.outer(means[:feature_count], sums)
    products -= np.outer(sums[:feature_count] - row_count * means[:feature_count], means)
    return products[:, :feature_count], products[:, feature_count:]


class BlockedRidge:
    """The regression of targets[step, target] on features[step, feature] or [repeat, step, feature].

    One pass accumulates each fold's moments. A penalty is per row, and the intercept is not penalised. With
    `standardise`, the penalty applies to the features times `scales`, which have unit variance.
    """

    def __init__(
        self, features: Array, targets: Array, fold_count: int, *, standardise: bool = False
    ) -> None:
        self._features, self._targets = features.reshape(-1, *features.shape[-2:]), targets
        self.row_count, size = len(self._features) * len(targets), features.shape[-1] + 1
        check_memory(8 * (fold_count + 6) * size * (size + targets.shape[1]), "This readout")
        self._bounds = list(
            itertools.pairwise(np.linspace(0, len(targets), fold_count + 1).astype(int).tolist())
        )
        self._folds = [self._accumulate_moments(fold) for fold in range(fold_count)]
        self._total = sum(self._folds[1:], self._folds[0])
        self._means, self.scales = self._total[0, 1:] / self.row_count, np.ones(size - 1)
        if standardise:
            variances = _center_moments(self._total, self._means)[0].diagonal() / self.row_count
            self.scales = np.power(variances, -0.5, np.zeros(size - 1), where=variances > 0)
        self.gram, self.cross_product = self._scale_moments(self._total, self._means)

    def _iterate_rows(self, fold: int) -> Iterator[tuple[Array, Array]]:
        """Yield chunks of the fold's [1, x] and y, relative to the first step, which avoids cancellation."""
        size = 1 + self._features.shape[2]
        chunks = iterate_chunks(*self._bounds[fold], size + self._targets.shape[1])
        for rows, steps in itertools.product(self._features, chunks):
            design = np.ones((steps.stop - steps.start, size))
            np.subtract(rows[steps], self._features[0, 0], out=design[:, 1:], dtype=np.float64)
            yield design, self._targets[steps] - self._targets[0]

    def _accumulate_moments(self, fold: int) -> Array:
        """Return [1, x]' [1, x, y]."""
        size = 1 + self._features.shape[2]
        moments = np.zeros((size, size + self._targets.shape[1]))
        for design, targets in self._iterate_rows(fold):
            moments[:, :size] += design.T @ design
            moments[:, size:] += design.T @ targets
        return moments

    def _scale_moments(self, moments: Array, means: Array) -> tuple[Array, Array]:
        gram, cross_product = _center_moments(moments, means)
        return gram * np.outer(self.scales, self.scales), cross_product * self.scales[:, None]

    def _compute_remainder(self, fold: int) -> tuple[Array, Array, Array, float]:
        """Return the other folds' Gram matrix, cross product, means [x, y] and row count."""
        remainder = self._total - self._folds[fold]
        means = remainder[0, 1:] / remainder[0, 0]
        return *self._scale_moments(remainder, means), means, remainder[0, 0]

    def _iterate_fold_residuals(self, fold: int, scaled_weights: Array, means: Array) -> Iterator[Array]:
        weights, (feature_mean, target_mean) = (
            scaled_weights * self.scales[:, None],
            np.split(means, [len(self.scales)]),
        )
        coefficients = np.vstack([target_mean - feature_mean @ weights, weights])
        return (targets - design @ coefficients for design, targets in self._iterate_rows(fold))

    def iterate_residuals(self, penalty: float) -> Iterator[Array]:
        """Yield each fold's held-out residuals [row, target]."""
        for fold in range(len(self._folds)):
            gram, cross_product, means, row_count = self._compute_remainder(fold)
            weights = np.linalg.solve(gram + penalty * row_count * np.eye(len(gram)), cross_product)
            chunks = self._iterate_fold_residuals(fold, weights, means)
            yield np.vstack([np.empty((0, weights.shape[1])), *chunks])

    def compute_errors(self, penalties: Array) -> Array:
        """Return the held-out mean squared error [penalty, fold, target]."""

        def score_fold(fold: int) -> Array:
            gram, cross_product, means, row_count = self._compute_remainder(fold)
            solver = RidgeSolver(gram, cross_product)
            gram, cross_product = self._scale_moments(self._folds[fold], means)
            deviations = self._targets[slice(*self._bounds[fold])] - self._targets[0] - means[len(gram) :]
            target_power = len(self._features) * np.sum(deviations**2, axis=0)
            norms, errors = np.sqrt(gram.diagonal().clip(0)), np.empty((len(penalties), len(target_power)))
            for index, penalty in enumerate(penalties):
                weights = solver.compute_weights(penalty * row_count)
                errors[index] = target_power + np.sum(weights * (gram @ weights - 2 * cross_product), axis=0)
                if np.any(errors[index] < _MIN_RESOLVED_ERROR * (target_power + norms**2 @ weights**2)):
                    chunks = self._iterate_fold_residuals(fold, weights, means)
                    errors[index] = sum(np.sum(residuals**2, axis=0) for residuals in chunks)
            return np.asarray(errors / max(1, self._folds[fold][0, 0]))

        is_parallel = len(self.scales) <= _MAX_PARALLEL_FEATURES
        errors = [*(map_blocks if is_parallel else map)(score_fold, range(len(self._folds)))]
        return np.stack(errors, axis=1).clip(np.finfo(float).tiny)

    def select_penalties(self, penalties: Array) -> Array:
        """Return each target's penalty with the lowest held-out error over all rows; the first of a tie."""
        row_counts = np.array([moments[0, 0] for moments in self._folds])
        return np.asarray(penalties[(row_counts @ self.compute_errors(penalties)).argmin(axis=0)])

    @cached_property
    def solver(self) -> RidgeSolver:
        """The solver of `gram` and `cross_product`, which are sums over all rows."""
        return RidgeSolver(self.gram, self.cross_product)

    def compute_intercept(self, weights: Array) -> Array:
        means = self._means + np.r_[self._features[0, 0], self._targets[0]]
        return np.asarray(means[len(weights) :] - means[: len(weights)] @ weights)

    def solve_weights(self, penalty: Array | float) -> tuple[Array, Array]:
        """Return the weights and the intercept of all rows, for one penalty or for one per target."""
        weights = self.solver.compute_weights(penalty * self.row_count) * self.scales[:, None]
        return weights, self.compute_intercept(weights)
