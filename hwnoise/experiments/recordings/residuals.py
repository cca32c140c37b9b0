"""The separation of a recording's states into a mean response and residuals."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.experiments.recordings.components import select_window
from hwnoise.experiments.recordings.input_structure import find_period
from hwnoise.experiments.recordings.polynomials import InputPolynomials, fit_state_means
from hwnoise.experiments.recordings.recording import Recording, compute_aperiodic_fraction, iterate_chunks

_MIN_STEPS = 5
_MAX_INPUT_CONTRIBUTION = 0.1
"""The fraction of the noise that differences between the cycles' inputs may explain in a measurement."""
_MODEL_DEGREE, _MAX_MODEL_TERMS, _MAX_MODEL_DELAY, _MAX_MODEL_STEPS = 5, 600, 100, 30_000


@dataclass(frozen=True)
class Residuals:
    states: Array
    """[repeat, step, node], after the washout."""
    means: Array
    """[step, node]. If it is shorter than the states, it repeats."""
    dof: int
    """The degrees of freedom of one node's residuals."""
    repeat_count: int
    """The number of readings in each mean; 1 if the means come from a model."""
    notes: list[str]
    input_mismatch: float = 0.0
    """The fraction of the input's variance that differs between the cycles that serve as repeats."""

    @property
    def row_count(self) -> int:
        return int(self.states.shape[0] * self.states.shape[1])

    def compute_residuals(self, repeat: int, steps: slice) -> tuple[Array, Array]:
        """Return the means and the residuals as [step, node]. The residuals' mean square is unbiased."""
        means = self.means[np.arange(steps.start, steps.stop) % len(self.means)].astype(np.float64)
        return means, (self.states[repeat, steps] - means) * np.sqrt(self.row_count / self.dof)

    def iterate_chunks(self) -> Iterator[tuple[Array, Array]]:
        for repeat in range(len(self.states)):
            for steps in iterate_chunks(0, *self.states.shape[1:]):
                yield self.compute_residuals(repeat, steps)

    @cached_property
    def _variances(self) -> tuple[Array, Array]:
        centre, sums = self.means.mean(axis=0, dtype=np.float64), np.zeros((2, self.means.shape[1]))
        for means, residuals in self.iterate_chunks():
            sums += np.sum((means - centre) ** 2, axis=0), np.sum(residuals**2, axis=0)
        signal, noise = sums / self.row_count
        # The mean of identical readings may differ from them by a rounding error.
        floor = (float(np.finfo(self.means.dtype).eps) * self.repeat_count**0.5) ** 2 * (centre**2 + signal)
        fitted_fraction = (self.row_count - self.dof - 1) / self.row_count
        signal = signal - noise * fitted_fraction
        has_signal = (signal > 0) & (self.means.max(axis=0) > self.means.min(axis=0))
        return np.where(has_signal, signal, 0), np.where(noise > floor, noise, 0)

    @property
    def signal_variance(self) -> Array:
        """Each node's variance of the mean response, without the noise that remains in `means`."""
        return self._variances[0]

    @property
    def noise_variance(self) -> Array:
        return self._variances[1]

    @property
    def is_upper_bound(self) -> bool:
        """Whether the residuals include a model's error, or the response to inputs that did not repeat."""
        has_noise = self.noise_variance > 0
        explained = self.input_mismatch * self.signal_variance[has_noise] / self.noise_variance[has_noise]
        return self.repeat_count == 1 or bool(
            explained.size and np.median(explained) > _MAX_INPUT_CONTRIBUTION
        )


def subtract_repeat_mean(recording: Recording, washout: int | None) -> Residuals | None:
    """Use the mean over the repeats, or else over the input's cycles. Return None if there are neither."""
    start, notes, mismatch = recording.resolve_washout(washout), [], 0.0
    states = repeats = recording.states[:, start:]
    if recording.repeat_count == 1:
        if (period := find_period(recording)) is None:
            return None
        repeats = recording.assign_period(period).fold_periods(start).states
        states = states[:, : len(repeats) * period]
        mismatch = compute_aperiodic_fraction(recording.inputs[start:], period)
        source = "stated" if recording.period else "detected"
        notes.append(
            f"The repeats are {len(repeats):,} cycles of the {source} period of {period:,} steps, so drift "
            "and any difference between the cycles' inputs count as noise."
        )
    if states.shape[1] < _MIN_STEPS:
        raise InputError(f"At least {_MIN_STEPS} steps must follow washout={start:,}, not {states.shape[1]}.")
    means = np.empty(repeats.shape[1:], repeats.dtype)
    for steps in iterate_chunks(0, *means.shape):
        means[steps] = repeats[:, steps].mean(axis=0, dtype=np.float64)
    residuals = Residuals(states, means, (len(repeats) - 1) * len(means), len(repeats), notes, mismatch)
    if mismatch and residuals.is_upper_bound:
        notes.append(
            f"A fraction {mismatch:.2g} of the input's variance differs between the cycles, so the noise "
            "values are upper bounds and the consistency is a lower bound."
        )
    return residuals


def subtract_model_mean(recording: Recording, washout: int | None) -> Residuals:
    """Use a polynomial of the input history as the mean, so that the residuals include its error."""
    max_delay = min(_MAX_MODEL_DELAY, recording.step_count // 10)
    inputs, states, notes = select_window(recording, washout, max_delay, _MAX_MODEL_STEPS)
    polynomials = InputPolynomials(inputs, _MODEL_DEGREE)
    terms = polynomials.select_terms(min(_MAX_MODEL_TERMS, len(states) // 4), max_delay)
    return Residuals(states[None], *fit_state_means(polynomials, terms, max_delay, states), 1, notes)
