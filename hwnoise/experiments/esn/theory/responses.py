"""The moments of a large linear reservoir from its impulse responses, without a covariance matrix.

With F = w_res diag(feedback) and A = (1 - leak) I + leak F, a reading's noise reaches y @ c after k steps
with the weight leak A^k c. The variance of y @ c sums the past noise variances times the squared weights.
D_M and D_S depend on each x's variance, which is the same sum with a column of F as c.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from hwnoise.core.errors import DivergenceError
from hwnoise.core.types import Array
from hwnoise.experiments.esn.theory.linear_model import LinearModel
from hwnoise.experiments.esn.theory.operators import MAX_DENSE_SIZE, CouplingOperator, Window, build_operators
from hwnoise.kernels.pool import map_blocks
from hwnoise.physics.limits import DIVERGENCE_THRESHOLD
from hwnoise.runfile.storage import check_memory

_OUTPUT_TOLERANCE = 1e-14
"""An output's response is truncated where its square falls below this fraction of the initial one."""
_FEEDBACK_TOLERANCE = 1e-7
"""The relative error of a variance that each approximation of the variance of x may cause."""
_SHOT_NOISE_TOLERANCE = 1e-6
"""The truncation of the responses of x with D_S, which is sensitive to them where the mean of x is 0."""
_MIN_LEVEL_RATIO = 1e-16
_DOMINANT_FRACTION = 0.01
"""A neuron with more of an output's squared weights than this is never interpolated."""
_COLUMNS_PER_BLOCK = 64
_STEPS_PER_BLOCK = 25
_MAX_STORED_WEIGHTS = 2**28
_FLOAT32_RANGE = 1e-30
_FLUSH_OFFSET = 1e-8
"""Adding and subtracting it flushes float32 responses whose squares would be denormal, which is slow."""


def _split_range(count: int, block_size: int) -> list[slice]:
    return [slice(start, min(start + block_size, count)) for start in range(0, count, block_size)]


def _trim_rows(window: Window, row_powers: Array, threshold: float) -> slice:
    """Return the rows that remain after a power of `threshold` is dropped at each end."""
    first, last = (np.searchsorted(np.cumsum(p), threshold, "right") for p in (row_powers, row_powers[::-1]))
    return slice(int(first), max(int(first), len(window.values) - int(last)))


def _sum_orders(values: Array) -> Array:
    """Return the sum of squares of values[row, order, column] over the orders."""
    return np.asarray(values[:, 0] ** 2 if values.shape[1] == 1 else np.einsum("roc,roc->rc", values, values))


def _compute_level_ratio(levels: Array) -> float:
    """Return the lowest ratio of levels[step, ...] to the maximum of the steps before."""
    peaks = np.maximum.accumulate(levels)
    return max(_MIN_LEVEL_RATIO, float(np.min(levels[peaks > 0] / peaks[peaks > 0], initial=1)))


class _ResponseTheory:
    """Arrays of states are [neuron, step], so that a window's rows are contiguous."""

    def __init__(
        self, linear: LinearModel, operators: tuple[CouplingOperator, CouplingOperator], inputs: Array
    ) -> None:
        self._linear, self._model, self._reservoir = linear, linear.model, linear.reservoir
        (self._backward, self._forward), self._step_count, n = operators, len(inputs), linear.reservoir.n
        check_memory(12 * 8 * n * len(inputs), f"The trajectory of {n:,} neurons in {len(inputs):,} steps")
        self._x, mean = np.empty((n, len(inputs))), np.zeros(n)
        self._means = np.empty((len(inputs), self._reservoir.output_matrix.shape[1]))
        for step, sample in enumerate(inputs):
            coupled_mean = self._forward.multiply_rows(mean[None])[0]
            self._x[:, step], mean = linear.advance_mean(sample, mean, coupled_mean)
            if not np.abs(mean).max() < DIVERGENCE_THRESHOLD:
                raise DivergenceError.at_step(step)
            self._means[step] = mean @ self._reservoir.output_matrix
        self._max_feedback = float(np.abs(linear.feedback).max()) or 1.0
        self._stored_count = 0
        # Once the noise has fallen, an old disturbance matters for longer, so responses are truncated later.
        levels = self._compute_source_variance(0.0).mean(axis=0) + self._model.d_a_common
        levels += self._model.d_m_common * np.mean(self._x**2, axis=0)
        self._level_ratio = _compute_level_ratio(levels)

    def compute_moments(self) -> tuple[Array, Array]:
        """Return the output's mean and variance, each [step, output]."""
        variance = self._compute_output_variance(self._compute_source_variance(0.0))
        if not (self._model.d_m or self._model.d_s):
            return self._means, variance
        self._level_ratio = _compute_level_ratio(variance)
        n, width, weights = self._reservoir.n, self._backward.smooth_width, self._reservoir.output_matrix**2
        dominant_neurons = np.flatnonzero((weights > _DOMINANT_FRACTION * weights.sum(axis=0)).any(axis=1))
        direct_variance = self._linear.drive_variance[:, None] + self._compute_common_variance()
        # In a wide band the variance of x is smooth, so it is interpolated between ever more neurons.
        stride, neurons = 2 ** int(math.log2(max(1, width // 4))), np.zeros(0, int)
        blocks: list[tuple[Array, list[Window] | None]] = []
        source_variance, previous = self._compute_source_variance(direct_variance), np.array(np.inf)
        while True:
            added = np.setdiff1d(np.r_[0:n:stride, n - 1, dominant_neurons], neurons)
            neurons = np.union1d(neurons, added)
            columns = [added[block] for block in _split_range(len(added), _COLUMNS_PER_BLOCK)]
            blocks += map_blocks(self._store_weights, columns)
            source_variance = self._solve_sources(blocks, neurons, direct_variance, source_variance)
            variance = self._compute_output_variance(source_variance)
            if stride == 1 or np.all(np.abs(variance - previous) <= _FEEDBACK_TOLERANCE * variance):
                return self._means, variance
            previous, stride = variance, stride // 2

    def _iterate_responses(self, initial: Window, tolerance: float, *, is_forward: bool) -> Iterator[Window]:
        """Yield A^k initial, or its transpose's, as values[row, order, column] for k = 0, 1, and so on.

        Common multiplicative noise scales F at random. The order counts the steps in which it has acted:
        different orders are uncorrelated, so their squares add.
        """
        leak, n, dtype = self._reservoir.leak, self._reservoir.n, initial.values.dtype
        d_m_common, operator = self._model.d_m_common, self._forward if is_forward else self._backward
        feedback = (leak * self._linear.feedback[:, None]).astype(dtype)
        if leak == 1:  # A equals F, so all orders are proportional
            feedback, d_m_common = feedback * math.sqrt(1 + d_m_common), 0.0
        window, initial_power = Window(initial.start, initial.values[:, None]), 0.0
        for lag in range(self._step_count):
            powers = np.einsum("roc,roc->ro", window.values, window.values).astype(np.float64)
            initial_power = initial_power or powers.sum()
            if not powers.sum() <= DIVERGENCE_THRESHOLD**2 * initial_power:
                raise DivergenceError.at_step(lag)
            if powers.sum() <= (threshold := tolerance * self._level_ratio * initial_power):
                return
            order_count = powers.shape[1] - np.searchsorted(np.cumsum(powers.sum(axis=0)[::-1]), threshold)
            rows = _trim_rows(window, powers.sum(axis=1), threshold / 100)
            yield (window := Window(window.start + rows.start, window.values[rows, :order_count]))

            column_count = window.values.shape[2]
            state = Window(window.start, window.values.reshape(len(window.values), -1))
            operand = state if is_forward else Window(state.start, state.values * state.select_rows(feedback))
            product = operator.multiply_window(operand)
            if not len(product.values):
                return
            if is_forward:
                product = Window(product.start, product.values * product.select_rows(feedback))
            if leak < 1:
                start, stop = min(state.start, product.start), max(state.stop, product.stop)
                start, size = (start, stop - start) if stop - start <= n else (0, n)
                product = product.expand_rows(start, size)
                values = (1 - leak) * state.expand_rows(start, size).values[:, :column_count]
                values += product.values[:, :column_count]
                if d_m_common:
                    scales = np.sqrt((lag + 1) * d_m_common / np.arange(1, order_count + 1), dtype=dtype)
                    values = np.hstack([values, product.values * scales.repeat(column_count)])
                product = Window(start, values)
            if dtype == np.float32:
                product.values[...] += _FLUSH_OFFSET
                product.values[...] -= _FLUSH_OFFSET
            window = Window(product.start, product.values.reshape(len(product.values), -1, column_count))

    def _compute_source_variance(self, x_variance: Array | float) -> Array:
        """Return the variance that enters each reading independently of the others."""
        variance = self._linear.compute_independent_variance(self._x, np.asarray(x_variance))
        return np.asarray(variance + (1 + self._model.d_m_common) * self._linear.drive_variance[:, None])

    def _compute_output_variance(self, source_variance: Array) -> Array:
        model, w_out = self._model, self._reservoir.output_matrix
        norms = np.linalg.norm(w_out, axis=0)

        def sum_lags(outputs: slice) -> Array:
            initial = Window(0, w_out[:, outputs] / np.where(norms > 0, norms, 1)[outputs])
            variance = np.zeros((initial.values.shape[1], self._step_count))
            for lag, window in enumerate(
                self._iterate_responses(initial, _OUTPUT_TOLERANCE, is_forward=False)
            ):
                steps = slice(self._step_count - lag)
                variance[:, lag:] += _sum_orders(window.values).T @ window.select_rows(
                    source_variance[:, steps]
                )
                variance[:, lag:] += (
                    model.d_a_common * np.sum(window.values.sum(axis=0) ** 2, axis=0)[:, None]
                )
                if model.d_m_common:
                    sums = window.values.transpose(1, 2, 0) @ window.select_rows(self._x[:, steps])
                    variance[:, lag:] += model.d_m_common * np.sum(sums**2, axis=0)
            return variance

        variances = map_blocks(sum_lags, _split_range(w_out.shape[1], _COLUMNS_PER_BLOCK))
        return np.asarray(np.vstack(variances).T * (self._reservoir.leak * norms) ** 2)

    def _compute_common_variance(self) -> Array:
        """Return the variance of x that common noise causes, by propagating each step's disturbance."""
        model, step_count, n = self._model, self._step_count, self._reservoir.n
        gains = self._reservoir.leak * self._linear.feedback[:, None]

        def propagate_sources(sources: Array, level: float, first_step: int) -> Iterator[tuple[int, Array]]:
            """Yield each lag's first step, and its variance[neuron, source] at consecutive steps."""
            initial = self._forward.multiply_rows(sources.T).T * gains
            scale = np.abs(initial).max(axis=0) + 1e-300
            tolerance = _SHOT_NOISE_TOLERANCE if model.d_s else _FEEDBACK_TOLERANCE / max(model.d_m, 1e-3)
            start = Window(0, np.asarray(initial / scale, np.float32))
            responses = self._iterate_responses(start, tolerance / 10, is_forward=True)
            for step, window in zip(range(first_step + 1, step_count), responses, strict=False):
                powers = Window(window.start, _sum_orders(window.values)).expand_rows(0, n).values
                yield step, powers * (level * scale**2)

        def sum_block(steps: slice) -> Array:
            """Return the variance from the step after `steps.start`."""
            total, length = np.zeros((step_count - steps.start, n)), 0
            for step, powers in propagate_sources(self._x[:, steps], model.d_m_common, steps.start):
                target = total[step - steps.start - 1 : -1][: powers.shape[1]]
                target += powers.T[: len(target)]
                length = step - steps.start - 1 + len(target)
            return total[:length].T.copy()

        variance = np.zeros((n, step_count))
        if model.d_a_common:
            for step, powers in propagate_sources(np.ones((n, 1)), model.d_a_common, 0):
                variance[:, step] = powers[:, 0]
            variance = variance.cumsum(axis=1)
        if model.d_m_common:
            for batch in itertools.batched(_split_range(step_count, _STEPS_PER_BLOCK), 8, strict=False):
                for steps, total in zip(batch, map_blocks(sum_block, batch), strict=True):
                    variance[:, steps.start + 1 :][:, : total.shape[1]] += total
        return variance

    def _iterate_weights(self, neurons: Array) -> Iterator[Window]:
        """Yield, for each lag, the squared responses of the x of `neurons` at the maximum feedback."""
        selection = np.zeros((neurons[-1] - neurons[0] + 1, len(neurons)), np.float32)
        selection[neurons - neurons[0], np.arange(len(neurons))] = self._reservoir.leak * self._max_feedback
        initial = self._backward.multiply_window(Window(int(neurons[0]), selection))
        # The variance of x changes the noise by D_M times the sum of these weights, relatively.
        strength = self._model.d_m * float(np.sum(initial.values**2)) / len(neurons)
        tolerance = min(1e-3, _FEEDBACK_TOLERANCE * self._reservoir.leak / 30 / max(strength, 1e-300))
        tolerance = min(tolerance, _SHOT_NOISE_TOLERANCE) if self._model.d_s else tolerance
        for window in self._iterate_responses(initial, tolerance, is_forward=False):
            yield Window(window.start, _sum_orders(window.values))

    def _store_weights(self, neurons: Array) -> tuple[Array, list[Window] | None]:
        """Return `neurons` with their weights, or with None past the memory limit, to be recomputed."""
        if self._stored_count > _MAX_STORED_WEIGHTS:
            return neurons, None
        weights = list(self._iterate_weights(neurons))
        self._stored_count += sum(window.values.size for window in weights)
        return neurons, weights

    def _solve_sources(
        self,
        blocks: Iterable[tuple[Array, list[Window] | None]],
        neurons: Array,
        direct_variance: Array,
        source_variance: Array,
    ) -> Array:
        """Iterate the noise variances to their fixed point. Pass k is exact for the first k steps."""
        n, step_count = self._x.shape
        positions = np.interp(np.arange(n), neurons, np.arange(len(neurons)))
        left = positions.astype(int)
        right, fractions = np.minimum(left + 1, len(neurons) - 1), (positions - left)[:, None]
        gains = (self._linear.feedback[:, None] / self._max_feedback) ** 2
        sums, sources = np.empty((len(neurons), step_count)), np.empty((n, step_count), np.float32)

        def convolve_block(block: tuple[Array, list[Window] | None]) -> None:
            total, (columns, weights) = np.zeros((len(block[0]), step_count), np.float32), block
            for lag, window in enumerate(self._iterate_weights(columns) if weights is None else weights, 1):
                total[:, lag:] += window.values.T @ window.select_rows(sources[:, : step_count - lag])
            sums[np.searchsorted(neurons, columns)] = total

        for _ in range(step_count):
            scale = source_variance.max() or 1.0
            sources[:] = source_variance / scale
            map_blocks(convolve_block, blocks)
            interpolated = sums if len(neurons) == n else sums[left] + fractions * (sums[right] - sums[left])
            x_variance = direct_variance + scale * gains * interpolated
            if not (is_bounded := x_variance.max(axis=0) < DIVERGENCE_THRESHOLD**2).all():
                raise DivergenceError.at_step(int(is_bounded.argmin()))
            previous, source_variance = source_variance, self._compute_source_variance(x_variance)
            limits = 5 * _FEEDBACK_TOLERANCE * source_variance.max(axis=0) + _FLOAT32_RANGE * scale
            if np.all(np.abs(source_variance - previous).max(axis=0) <= limits):
                break
        return source_variance


def compute_linear_moments(linear: LinearModel, inputs: Array) -> tuple[Array, Array]:
    """Return the output's mean and variance, each [step, output], by the cheaper of the two methods."""
    if linear.reservoir.n > MAX_DENSE_SIZE:
        backward, _ = operators = build_operators(linear.reservoir.w_res)
        # Without structure, the responses of every x would fill one dense matrix per lag.
        if backward.is_local or backward.smooth_width or not (linear.model.d_m or linear.model.d_s):
            return _ResponseTheory(linear, operators, inputs).compute_moments()
    return linear.iterate_moments(inputs)
