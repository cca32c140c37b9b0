"""The protocol of a reservoir, wherever its recurrence happens, and the software recurrence over neurons."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.keys import Key
from hwnoise.device.neurons import Neurons, NeuronSequence, Trajectory
from hwnoise.device.reservoir import Reservoir

_ROUNDING_MARGIN = 1e-9


@dataclass(frozen=True)
class StateReadings:
    values: Array
    """[repeat, step, node]."""
    flagged_counts: Array
    """The number of clipped, overloaded or compliance-limited readings, as [repeat, step]."""
    saturated_count: int = 0
    """The number of drives that were clipped to the drive range."""


class StateSequence(Protocol):
    """Repeats of one run. If the source `can_continue`, each call starts from the previous call's state."""

    @abstractmethod
    def acquire_states(self, inputs: ArrayLike) -> StateReadings:
        """Apply inputs[step, input] to every repeat."""

    def acquire_outputs(
        self, inputs: ArrayLike, readout: Array, *, record_states: bool = False
    ) -> Trajectory:
        """Return states @ readout[node, output]. An override can avoid storing the states."""
        readings = self.acquire_states(inputs)
        states = readings.values.swapaxes(0, 1)
        outputs = states @ readout.reshape(len(readout), -1)
        return Trajectory(
            outputs, states if record_states else None, readings.saturated_count, readings.flagged_counts.T
        )


class StateSource(Protocol):
    """The reservoir of a device that closes its own feedback, `device.state_source`.

    A subclass defines `node_count` and `start_sequence`, and overrides what else differs. Each property may
    be overridden by a class attribute. `ModelledSource` adds the members of a known model.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> device = hw.open_device("delay_loop", node_count=10)
    >>> device.state_source.start_sequence(device.keys.fresh(), 2).acquire_states(np.zeros(5)).values.shape
    (2, 5, 10)
    """

    @property
    @abstractmethod
    def node_count(self) -> int:
        """The number of states per step."""

    @abstractmethod
    def start_sequence(self, key: Key, repeat_count: int) -> StateSequence:
        """Open a sequence that starts from rest.

        Parameters
        ----------
        key : int
            The key that determines emulated noise, such as `device.keys.fresh()`.
        repeat_count : int
            The number of independent runs.

        Returns
        -------
        StateSequence
            The sequence. Its `acquire_states(inputs)` returns readings whose `values` are [repeat, step,
            node].
        """

    @property
    def input_count(self) -> int:
        """The number of inputs per step."""
        return 1

    @property
    def input_range(self) -> tuple[ArrayLike, ArrayLike] | None:
        """The nominal (minimum, maximum) in the source's units, each a number or one value per input.

        Tasks map their series onto it. If it is None, any input is valid and tasks use [-1, 1].
        """
        return None

    @property
    def input_margin(self) -> float:
        """The fraction of the width of `input_range` by which `validate_inputs` lets an input exceed it."""
        return 0.0

    @property
    def can_continue(self) -> bool:
        """Whether a sequence accepts more than one `acquire_states` call. Hardware cannot pause."""
        return True

    @property
    def scarce_readings(self) -> bool:
        """Whether readings take instrument time. Experiments then run serially and log every state."""
        return False

    def adapt_input_count(self, input_count: int) -> StateSource:
        """Return a variant with `input_count` inputs if this source can generate one, or else itself.

        :meta private:
        """
        return self

    def resize_nodes(self, node_count: int) -> StateSource | None:
        """Return the same kind of reservoir with `node_count` nodes, or None if its size is fixed.

        :meta private:
        """
        return None

    def estimate_duration(self, step_count: int, repeat_count: int) -> float:
        """Estimate the instrument time of one sequence.

        Parameters
        ----------
        step_count : int
            The number of steps.
        repeat_count : int
            The number of runs.

        Returns
        -------
        float
            The approximate time in seconds, or 0 for an emulator.
        """
        return 0.0

    def validate_inputs(self, inputs: ArrayLike) -> Array:
        """Return `inputs` as [step, input]; raise if its shape is wrong or it exceeds the valid range.

        :meta private:
        """
        series = validate_array("inputs", inputs)
        if series.ndim == 1 and self.input_count == 1:
            series = series[:, None]
        if series.ndim != 2 or series.shape[1] != self.input_count:
            expected = "(steps,)" if self.input_count == 1 else f"(steps, {self.input_count})"
            raise InputError(f"inputs must have shape {expected} on this device, not {series.shape}.")
        if self.input_range is not None:
            minimum, maximum = get_input_bounds(self)
            margin = (self.input_margin + _ROUNDING_MARGIN) * (maximum - minimum)
            if (is_outside := (series < minimum - margin) | (series > maximum + margin)).any():
                step, column = np.unravel_index(is_outside.argmax(), series.shape)
                raise InputError(
                    f"inputs[{step}, {column}] = {series[step, column]:.6g} is outside the device's input "
                    f"range, {minimum[column]:.6g} to {maximum[column]:.6g}."
                )
        return series


def get_input_bounds(source: StateSource) -> tuple[Array, Array]:
    """Return the minimum and the maximum of each input's nominal range."""
    minimum, maximum = source.input_range or (-1.0, 1.0)
    return np.full(source.input_count, minimum, float), np.full(source.input_count, maximum, float)


@dataclass(frozen=True)
class NeuronRecurrence(StateSource):
    """An echo state network whose feedback loop is closed in software around `neurons`."""

    neurons: Neurons
    reservoir: Reservoir

    @property
    def node_count(self) -> int:
        return self.reservoir.n

    @property
    def input_count(self) -> int:
        return self.reservoir.w_in.size // self.reservoir.n

    @property
    def scarce_readings(self) -> bool:
        return self.neurons.scarce_readings

    def estimate_duration(self, step_count: int, repeat_count: int) -> float:
        if not self.scarce_readings:
            return 0.0
        return step_count * self.neurons.estimate_step_duration(repeat_count, self.node_count)

    def start_sequence(self, key: Key, repeat_count: int) -> StateSequence:
        sequence = self.neurons.start(key, repeat_count, self.node_count)
        return _RecurrenceSequence(sequence, self._constant_reservoir)

    @cached_property
    def _constant_reservoir(self) -> Reservoir:
        return self.reservoir.mark_constant()


@dataclass
class _RecurrenceSequence(StateSequence):
    sequence: NeuronSequence
    reservoir: Reservoir

    def acquire_states(self, inputs: ArrayLike) -> StateReadings:
        trajectory = self.sequence.run(self.reservoir, inputs, record_states=True)
        assert trajectory.states is not None
        return StateReadings(trajectory.states.swapaxes(0, 1), trajectory.flagged.T, trajectory.saturated)

    def acquire_outputs(
        self, inputs: ArrayLike, readout: Array, *, record_states: bool = False
    ) -> Trajectory:
        # An emulator fuses the readout into its kernel, and caches the matrices of a constant reservoir.
        if readout is not self.reservoir.w_out:
            self.reservoir = self.reservoir.replace(w_out=readout).mark_constant()
        return self.sequence.run(self.reservoir, inputs, record_states=record_states)
