"""A twin's response to potentiating and depressing pulses, and cells that training can update with them."""

import math
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from hwnoise.core.errors import InputError
from hwnoise.core.settings import NonNegative, Positive, Settings
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_integer
from hwnoise.device.keys import Key, generator
from hwnoise.physics.pulses import advance_level, compute_mean_step

MAX_PULSE_COUNT = 10**6


class PulseResponse(Settings):
    """The effect of pulses of one polarity. Variances are in squared levels."""

    step: Annotated[tuple[float, ...], Field(min_length=2, max_length=8)]
    """The mean change of the level per pulse, in ascending powers of the level."""
    lag: Annotated[float, Field(ge=-100, le=1)] = 0.0
    """The fraction by which the first step after a change of polarity is smaller; negative if larger."""
    lag_pulses: Positive = 1.0
    """The pulse count over which `lag` decays by a factor of e."""
    d_step: NonNegative = 0.0
    """The variance that each pulse adds."""
    d_gain: NonNegative = 0.0
    """The relative variance of the step between runs of pulses of this polarity."""
    d_read: NonNegative = 0.0
    """The variance of a reading, which does not accumulate."""

    def compute_step(self, levels: Array, run_lengths: Array | float) -> Array:
        return np.asarray(compute_mean_step(levels, run_lengths, self.step, self.lag, self.lag_pulses))

    @property
    def nominal_step(self) -> float:
        """The mean magnitude of a step over all levels, without the lag."""
        return float(np.abs(self.compute_step(np.linspace(0, 1, 33), math.inf)).mean())


class PulseModel(Settings):
    """The effect of pulses on a cell. A twin from `characterise_cells` has one as `device.pulse_model`."""

    potentiation: PulseResponse | None = None
    depression: PulseResponse | None = None

    def create_cells(self, levels: ArrayLike, seed: Key = 0) -> PulsedCells:
        """Return cells that start at `levels`.

        Parameters
        ----------
        levels : array_like
            Of any shape, from 0 to 1.
        seed : int
            Determines the noise.

        Returns
        -------
        PulsedCells

        Examples
        --------
        >>> cells = PulseModel(potentiation=PulseResponse(step=(0.1, -0.1))).create_cells([0.0, 0.5])
        >>> cells.apply_pulses([1, 0])
        array([0.1, 0.5])
        """
        return PulsedCells(self, levels, seed)

    def restore_cells(self, state: Array, seed: Key) -> PulsedCells:
        """Return cells that continue from `PulsedCells.get_state`, with the noise of `seed`."""
        cells = PulsedCells(self, state[0], seed)
        cells._run_lengths, cells._gains = state[1].flatten(), state[2].flatten()
        return cells


class PulsedCells:
    """Emulated cells whose `levels` change only by pulses; see `PulseModel.create_cells`.

    Attributes
    ----------
    levels : ndarray
        The present levels, without read noise.
    pulse_count : int
        The number of pulses so far, summed over the cells.
    """

    def __init__(self, model: PulseModel, levels: ArrayLike, seed: Key) -> None:
        self.model, self.pulse_count = model, 0
        self.levels = np.array(validate_array("levels", levels), order="C")
        if self.levels.min() < 0 or self.levels.max() > 1:
            raise InputError(
                f"levels must lie between 0 and 1, not {self.levels.min():g} to {self.levels.max():g}."
            )
        self._random = generator(validate_integer("seed", seed, 0, 2**64 - 1))
        self._run_lengths = np.zeros(self.levels.size)
        """The number of pulses since the last change of polarity, with the sign of that polarity."""
        self._gains = np.ones(self.levels.size)

    def get_state(self) -> Array:
        """Return the levels and the history that later pulses depend on, as [quantity, *levels.shape]."""
        return np.stack([self.levels.ravel(), self._run_lengths, self._gains]).reshape(3, *self.levels.shape)

    def _broadcast_values(self, name: str, values: ArrayLike) -> Array:
        array = validate_array(name, values)
        try:
            return np.broadcast_to(array, self.levels.shape).ravel()
        except ValueError:
            raise InputError(f"{name} must have shape {self.levels.shape}, not {array.shape}.") from None

    def _get_response(self, sign: int) -> PulseResponse:
        name = "potentiation" if sign > 0 else "depression"
        if (response := getattr(self.model, name)) is None:
            raise InputError(f"This pulse model has no {name}, because none was measured.")
        return response  # type: ignore[no-any-return]

    def apply_pulses(self, counts: ArrayLike) -> Array:
        """Send `counts` pulses to each cell, and return the new levels. Negative counts depress."""
        signed_counts = self._broadcast_values("counts", counts)
        if (is_invalid := (signed_counts % 1 != 0) | (np.abs(signed_counts) > MAX_PULSE_COUNT)).any():
            value = signed_counts[is_invalid.argmax()]
            raise InputError(
                f"counts must be integers of magnitude up to {MAX_PULSE_COUNT:,}, not {value:g}."
            )
        responses = {sign: self._get_response(sign) for sign in (1, -1) if (sign * signed_counts > 0).any()}
        levels = self.levels.ravel().copy()
        for sign, response in responses.items():
            cells = np.flatnonzero(sign * signed_counts > 0)
            reversed_cells = cells[sign * self._run_lengths[cells] <= 0]
            self._run_lengths[reversed_cells] = 0
            self._gains[reversed_cells] = self._random.normal(
                1, math.sqrt(response.d_gain), len(reversed_cells)
            )
            for pulse in range(int(np.abs(signed_counts[cells]).max())):
                cells = cells[np.abs(signed_counts[cells]) > pulse]
                steps = self._gains[cells] * response.compute_step(
                    levels[cells], np.abs(self._run_lengths[cells])
                )
                deviates = self._random.standard_normal(len(cells))
                levels[cells] = advance_level(levels[cells], steps, deviates, math.sqrt(response.d_step))
                self._run_lengths[cells] += sign
        self.levels = levels.reshape(self.levels.shape)
        self.pulse_count += int(np.abs(signed_counts).sum())
        return self.levels

    def apply_update(self, changes: ArrayLike, max_pulses: int = 100) -> Array:
        """Request `changes` of the levels without reading the cells, and return the new levels.

        Each change is divided by its polarity's `nominal_step`, rounded stochastically, and limited to
        `max_pulses`. The cells' nonlinearity, asymmetry and noise determine what it achieves.
        """
        requested = self._broadcast_values("changes", changes)
        limit, counts = (
            validate_integer("max_pulses", max_pulses, 1, MAX_PULSE_COUNT),
            np.zeros(len(requested)),
        )
        for sign in (1, -1):
            if (is_selected := sign * requested > 0).any():
                counts[is_selected] = requested[is_selected] / max(
                    self._get_response(sign).nominal_step, 1e-12
                )
        counts = np.floor(counts + self._random.random(len(counts))).clip(-limit, limit)
        return self.apply_pulses(counts.reshape(self.levels.shape))

    def read_levels(self) -> Array:
        """Return the levels with new read noise."""
        variances = [item.d_read for item in (self.model.potentiation, self.model.depression) if item]
        return np.asarray(self._random.normal(self.levels, math.sqrt(np.mean(variances or [0.0]))))
