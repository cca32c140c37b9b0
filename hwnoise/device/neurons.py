"""The protocol of neurons: nonlinear elements that are driven and read step by step."""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import DivergenceError, InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.keys import Key, KeySource
from hwnoise.device.reservoir import Reservoir
from hwnoise.physics.limits import DIVERGENCE_THRESHOLD

OVERLOAD_THRESHOLD = 9e37
"""SCPI instruments send 9.9e37 for an overload and 9.91e37 for NaN."""


class Flag(enum.IntFlag):
    """Why a reading is invalid. A flagged value is still finite: it equals the limit that was reached."""

    CLIPPED = 1
    COMPLIANCE = 2
    OVERLOAD = 4


@dataclass(frozen=True)
class Readings:
    """One step's values, `Flag` bits (uint8) and seconds since the sequence began, each [repeat, neuron]."""

    values: Array
    flags: Array
    times: Array


@dataclass(frozen=True)
class Trajectory:
    """Consecutive steps of a reservoir's run."""

    outputs: Array
    """[step, repeat, output]."""
    states: Array | None
    """y as [step, repeat, neuron], if recorded."""
    saturated: int
    """The number of drives that were clipped to the drive range."""
    flagged: Array
    """The number of flagged readings, as [step, repeat]."""


@dataclass(frozen=True)
class Layout:
    """How neurons are mapped onto the hardware.

    `parallel` neurons are N elements read together, `step_time` apart. `multiplexed` neurons are one
    element: a step applies, for each repeat in turn, `guard_slots` slots at the rest drive and then one slot
    per neuron. It lasts `step_time`, or as long as its slots take if that is longer.
    """

    kind: Literal["parallel", "multiplexed"] = "parallel"
    step_time: float = 1.0
    slot_time: float = 1.0
    guard_slots: int = 0

    @property
    def tick(self) -> float:
        """The seconds between consecutive readings of one element."""
        return self.slot_time if self.kind == "multiplexed" else self.step_time


@dataclass(frozen=True)
class Scale:
    """physical = offset + gain * normalised, in `unit`."""

    unit: str = "1"
    gain: float = 1.0
    offset: float = 0.0


class NeuronSequence(ABC):
    """`repeats` runs of `n` neurons. It owns all their state: slow noise, memory, and the reservoir's y."""

    def __init__(self, neurons: Neurons, repeats: int, n: int) -> None:
        self.neurons = neurons
        self.repeats = repeats
        self.n = n
        self.reads = 1
        """The number of steps at one drive that `run` averages into one reservoir step."""
        self._state: Array | None = None
        self._step_count = 0

    @abstractmethod
    def step(self, drive: ArrayLike) -> Readings:
        """Apply drive[repeat, neuron] and read the outputs. Implementations start with `check_drive`."""

    def average_steps(self, drive: ArrayLike) -> Readings:
        """Return the mean of `reads` steps, with the union of their flags and the last step's times."""
        readings = [self.step(drive) for _ in range(self.reads)]
        if len(readings) == 1:
            return readings[0]
        flags = np.bitwise_or.reduce([reading.flags for reading in readings])
        return Readings(np.mean([reading.values for reading in readings], axis=0), flags, readings[-1].times)

    def check_drive(self, drive: ArrayLike) -> Array:
        """Return `drive` as an array; raise if it has the wrong shape or exceeds the drive range."""
        array = validate_array("drive", drive)
        if array.shape != (self.repeats, self.n):
            raise InputError(f"drive must have shape ({self.repeats}, {self.n}), not {array.shape}.")
        if bounds := self.neurons.drive_range:
            minimum, maximum = array.min(), array.max()
            if minimum < bounds[0] or maximum > bounds[1]:
                outlier = minimum if minimum < bounds[0] else maximum
                raise InputError(
                    f"A drive of {outlier:.9g} is outside the range {bounds[0]:g} to {bounds[1]:g}."
                )
        return array

    def run(self, reservoir: Reservoir, inputs: ArrayLike, *, record_states: bool = False) -> Trajectory:
        """Run the reservoir over `inputs`, continuing from the final state of the previous call."""
        series = self._validate_run(reservoir, inputs)
        input_matrix, output_matrix = reservoir.input_matrix, reservoir.output_matrix
        outputs = np.empty((len(series), self.repeats, output_matrix.shape[1]))
        states = np.empty((len(series), self.repeats, self.n), np.float32) if record_states else None
        flagged = np.zeros((len(series), self.repeats), np.int32)
        saturated = 0
        w_res = self._select_coupling(reservoir)
        state = np.zeros((self.repeats, self.n)) if self._state is None else self._state
        for index, sample in enumerate(series):
            drive = sample @ input_matrix + reservoir.gamma * (state @ w_res) + reservoir.bias
            if bounds := self.neurons.drive_range:
                saturated += int(np.count_nonzero((drive < bounds[0]) | (drive > bounds[1])))
                drive = drive.clip(*bounds)
            readings = self.average_steps(drive)
            self._state = state = (1 - reservoir.leak) * state + reservoir.leak * readings.values
            if not np.abs(state).max() < DIVERGENCE_THRESHOLD:
                raise DivergenceError.at_step(self._step_count)
            self._step_count += 1
            outputs[index] = state @ output_matrix
            flagged[index] = np.count_nonzero(readings.flags, axis=1)
            if states is not None:
                states[index] = state
        return Trajectory(outputs, states, saturated, flagged)

    def _select_coupling(self, reservoir: Reservoir) -> Any:
        """Return the right operand of `state @ w_res`."""
        return reservoir.select_coupling_format()

    def _validate_run(self, reservoir: Reservoir, inputs: ArrayLike) -> Array:
        if reservoir.n != self.n:
            raise InputError(f"The reservoir has {reservoir.n} neurons, but the sequence has {self.n}.")
        return reservoir.validate_inputs(inputs)


class Neurons(ABC):
    """The nonlinear elements of a device, `device.neurons`, which are driven and read in normalised units.

    Examples
    --------
    >>> import hwnoise as hw
    >>> hw.open_device("tanh").neurons.respond([0.0, 0.5]).round(2).tolist()  # doctest: +ELLIPSIS
    [0.0, 0.46...]
    """

    layout: Layout = Layout()
    drive_range: tuple[float, float] | None = (-1.0, 1.0)
    """None if any drive is allowed."""
    drive_scale: Scale = Scale()
    response_scale: Scale = Scale()
    channel_count: int | None = None
    """The number of distinct elements of a parallel bench or its twin; None if any n is possible."""
    scarce_readings: bool = True
    """Whether readings take instrument time. Experiments then log all of them, and use smaller defaults."""

    def __init__(self, keys: KeySource) -> None:
        self.keys = keys

    @abstractmethod
    def start(self, key: Key, repeats: int, n: int) -> NeuronSequence:
        """Open a sequence of steps, which keeps the neurons' memory and slow noise between them.

        Parameters
        ----------
        key : int
            The key that determines emulated noise, such as `device.keys.fresh()`.
        repeats : int
            The number of independent runs.
        n : int
            The number of neurons in each run.

        Returns
        -------
        NeuronSequence
            The sequence. Its `step(drive)` applies a drive as [repeat, neuron], and returns the readings.
        """

    @property
    def rest_drive(self) -> float:
        """The drive of a guard slot: the value in `drive_range` nearest to zero."""
        return float(np.clip(0.0, *self.drive_range)) if self.drive_range else 0.0

    def respond(self, drive: ArrayLike) -> Array:
        """Apply a drive once, and return the readings with new noise.

        Parameters
        ----------
        drive : array_like
            The normalised drive. Its last axis is the neurons, and any others are repeats.

        Returns
        -------
        numpy.ndarray
            The normalised readings, in the shape of `drive`.

        Raises
        ------
        InputError
            If a drive is outside `drive_range`.
        """
        array = validate_array("drive", drive)
        rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
        return self.start(self.keys.fresh(), *rows.shape).step(rows).values.reshape(array.shape)

    def read_dark(self, key: Key, count: int) -> Readings | None:
        """Return [1, count] readings with the source off, or None if the device cannot switch it off.

        :meta private:
        """
        return None

    def read_dark_frames(self, key: Key, frame_count: int) -> Array | None:
        """Return [frame, channel] readings with the light off, or None if the device cannot provide them.

        :meta private:
        """
        return None

    def check_neuron_count(self, neuron_count: int) -> None:
        """Raise `InputError` if the device has fewer channels than `neuron_count`.

        :meta private:
        """
        if self.channel_count is not None and neuron_count > self.channel_count:
            raise InputError(
                f"{neuron_count:,} neurons exceed the device's channel_count of {self.channel_count:,}; "
                "use fewer neurons."
            )

    def estimate_step_duration(self, repeats: int, n: int) -> float:
        """Return the approximate duration of one step on hardware, in seconds.

        :meta private:
        """
        return max(self.layout.step_time, repeats * (n + self.layout.guard_slots) * self.layout.slot_time)
