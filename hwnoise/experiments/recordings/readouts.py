"""Linear readouts of standardised states: unconstrained, non-negative and Boolean."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.experiments.recordings.cross_validation import BlockedRidge
from hwnoise.experiments.recordings.recording import iterate_chunks

READOUTS = ("ridge", "nonnegative", "boolean")
MAX_CONSTRAINED_NODES = 2500
_FOLD_COUNT = 5
_RIDGE_CANDIDATES = 10.0 ** np.arange(3, -13.1, -0.5)
"""Penalties per training row. They descend, so that a tie selects the strongest."""
_MASK_THRESHOLDS = (0.0, 0.1, 0.3, 0.6, 1.0)
"""Fractions of the largest weight, above which a Boolean search starts with a node switched on."""


class LinearReadout(NamedTuple):
    weights: Array
    """[node, output], in the units of the states."""
    intercept: Array
    ridge: Array
    """The penalty per training row of each output."""

    def predict_targets(self, states: Array) -> Array:
        """Return [repeat, step, output] for states[repeat, step, node], without a float64 copy of them."""
        predictions = np.empty((*states.shape[:2], len(self.intercept)))
        for repeat, rows in enumerate(states):
            for steps in iterate_chunks(0, len(rows), rows.shape[1]):
                predictions[repeat, steps] = rows[steps].astype(np.float64) @ self.weights + self.intercept
        return predictions


class ReadoutProblem:
    """The regression of targets[step, output] on states[repeat, step, node], from one pass over the steps.

    The states are standardised over these steps, and the intercept is not penalised.
    """

    def __init__(self, states: Array, targets: Array) -> None:
        self._states, self._targets = states, targets
        row_count, node_count = states.shape[0] * states.shape[1], states.shape[2]
        self.is_varying = states.max(axis=(0, 1)) > states.min(axis=(0, 1))
        self._basis: Array | None = None
        features = states
        if node_count > max(row_count, MAX_CONSTRAINED_NODES):
            # A ridge solution lies in the row space of the states, which is then the smaller problem.
            rows = states.reshape(-1, node_count).astype(np.float64)
            scales = np.divide(1, rows.std(axis=0), np.zeros(node_count), where=self.is_varying)
            self._basis = np.linalg.qr(((rows - rows.mean(axis=0)) * scales).T).Q * scales[:, None]
            features = (rows @ self._basis).reshape(*states.shape[:2], -1)
        self._ridge = BlockedRidge(features, targets, _FOLD_COUNT, standardise=self._basis is None)

    @cached_property
    def validated_ridge(self) -> Array:
        """Each output's ridge, by cross-validation over contiguous folds of the steps."""
        return self._ridge.select_penalties(_RIDGE_CANDIDATES)

    def fit_readout(self, readout: str = "ridge", ridge: float | None = None) -> LinearReadout:
        """Solve for one of `READOUTS`. A constrained readout uses the unconstrained readout's ridge."""
        if readout != "ridge" and (node_count := self._states.shape[2]) > MAX_CONSTRAINED_NODES:
            raise InputError(
                f"readout={readout!r} is limited to {MAX_CONSTRAINED_NODES:,} nodes, not {node_count:,}."
            )
        ridges = self.validated_ridge if ridge is None else np.full(self._targets.shape[1], ridge)
        penalties = ridges.clip(_RIDGE_CANDIDATES[-1])
        if readout == "ridge":
            weights = self._ridge.solve_weights(penalties)[0]
        else:
            solve = self._solve_nonnegative if readout == "nonnegative" else self._solve_boolean
            weights = np.column_stack(
                [solve(*entry) for entry in enumerate(penalties * self._ridge.row_count)]
            )
        intercept = self._ridge.compute_intercept(weights)
        return LinearReadout(weights if self._basis is None else self._basis @ weights, intercept, ridges)

    def _solve_nonnegative(self, output: int, penalty: float, sign: float = 1.0) -> Array:
        from scipy.optimize import nnls

        roots = np.sqrt(self._ridge.solver.eigenvalues + penalty)
        design, target = (
            (self._ridge.solver.basis * roots).T,
            sign * self._ridge.solver.projections[:, output] / roots,
        )
        return np.asarray(nnls(design, target, maxiter=100 * len(roots))[0] * self._ridge.scales)

    def _solve_boolean(self, output: int, penalty: float) -> Array:
        """Return a mask times one gain: the best of the local optima from several starting masks."""
        deviations = np.divide(
            1, self._ridge.scales, np.zeros_like(self._ridge.scales), where=self._ridge.scales > 0
        )
        gram = (self._ridge.gram + penalty * np.eye(len(deviations))) * np.outer(deviations, deviations)
        cross_product = self._ridge.cross_product[:, output] * deviations
        relaxed = [self._solve_nonnegative(output, penalty, sign) for sign in (1, -1)]
        relaxed += [
            sign * self._ridge.solver.compute_weights(penalty)[:, output] * self._ridge.scales
            for sign in (1, -1)
        ]
        starts = (w > threshold * w.max(initial=0) for w in relaxed for threshold in _MASK_THRESHOLDS)
        candidates = (_optimize_mask(gram, cross_product, start) for start in starts)
        explained, mask = max(candidates, key=lambda candidate: candidate[0])
        return mask * (explained / (mask @ cross_product) if explained else 0.0)


def _optimize_mask(gram: Array, cross_product: Array, start: Array) -> tuple[float, Array]:
    """Flip the node that most raises the explained sum of squares, until none does. Return both."""
    mask, diagonal = start.astype(float), gram.diagonal()
    coupling, floor = gram @ mask, 1e-12 * diagonal
    for _ in range(10 * len(mask) + 1):  # the bound only guards against cycles of rounding errors
        covariance, variance, signs = mask @ cross_product, mask @ coupling, 1 - 2 * mask
        explained = float(covariance**2 / variance) if mask.any() else 0.0
        variances = variance + 2 * signs * coupling + diagonal
        is_valid = (diagonal > 0) & (variances > floor) & (mask.sum() + signs > 0)
        flipped = np.divide((covariance + signs * cross_product) ** 2, variances, 0 * mask, where=is_valid)
        if flipped[node := flipped.argmax()] <= explained * (1 + 1e-9):
            break
        mask[node] += signs[node]
        coupling += signs[node] * gram[node]
    return explained, mask
