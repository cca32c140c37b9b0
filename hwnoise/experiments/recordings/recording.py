"""`Recording`: the inputs that a reservoir received, and the states that it produced."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.formatting import format_count
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_integer, validate_real
from hwnoise.device.neurons import OVERLOAD_THRESHOLD
from hwnoise.experiments.recordings.shifts import describe_shift, find_shift

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_NODES = 20_000
_MAX_DEFAULT_WASHOUT = 1000
_MAX_SHIFT_CHECKS = 32
_CHUNK_VALUES = 2**19
_MAX_APERIODIC_FRACTION = 0.05
"""The largest fraction of the input's variance that may differ between the cycles of a stated period."""


class Recording:
    """The inputs and states of a reservoir. The state of a step is the response to that step's input.

    Parameters
    ----------
    inputs : array_like
        The input series as [step] or [step, input], in any unit. Every repeat received the same inputs.
    states : array_like
        The readings as [step, node] or [repeat, step, node], in any unit. A float32 or float64 array is not
        copied.
    period : int, optional
        The period of the inputs, in steps. The cycles then serve as repeats.
    input_names, node_names : sequence of str, optional
        The name of each column, for tables and figures. By default they are numbered.
    input_units, node_units : str or sequence of str, default ""
        One unit for all columns, or one for each.
    targets : mapping of str to array_like, optional
        Named targets, each [step] or [step, output], which `score_states` accepts by name.
    step_time : float, optional
        The duration of one step, in seconds.
    name : str, default "arrays"
        The source of the readings, for reports.
    origin : str, default "file"
        The kind of source: "file", "emulator", "virtual bench" or "bench".
    notes : sequence of str, default ()
        Qualifications that every result of this recording displays.

    Attributes
    ----------
    inputs : numpy.ndarray
        The inputs as [step, input]. They are read-only.
    states : numpy.ndarray
        The states as [repeat, step, node]. They are read-only.

    Raises
    ------
    InputError
        If a value is missing or overloaded, the lengths differ, or the inputs do not have this `period`.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> hw.Recording(np.arange(100), np.zeros((100, 8))).states.shape
    (1, 100, 8)
    """

    def __init__(
        self,
        inputs: ArrayLike,
        states: ArrayLike,
        *,
        period: int | None = None,
        input_names: Sequence[str] | None = None,
        node_names: Sequence[str] | None = None,
        input_units: str | Sequence[str] = "",
        node_units: str | Sequence[str] = "",
        targets: Mapping[str, ArrayLike] | None = None,
        step_time: float | None = None,
        name: str = "arrays",
        origin: str = "file",
        notes: Sequence[str] = (),
    ) -> None:
        inputs = _validate_readings("inputs", inputs, np.float64)
        is_compact = hasattr(states, "dtype") and np.can_cast(np.asarray(states).dtype, np.float32)
        states = _validate_readings("states", states, np.float32 if is_compact else np.float64)
        if inputs.ndim not in (1, 2):
            raise InputError(f"inputs must have shape (steps,) or (steps, inputs), not {inputs.shape}.")
        if states.ndim not in (1, 2, 3):
            raise InputError(
                f"states must have shape (steps, nodes) or (repeats, steps, nodes), not {states.shape}."
            )
        self.inputs = inputs.reshape(len(inputs), -1)
        self.states = states if states.ndim == 3 else states.reshape(1, len(states), -1)
        if self.states.shape[1] != self.step_count:
            hint = "; the node axis must be last" if self.node_count == self.step_count else ""
            raise InputError(
                f"inputs has {self.step_count:,} steps, but states has {self.states.shape[1]:,} "
                f"(shape {states.shape}){hint}."
            )
        if self.node_count > MAX_NODES:
            raise InputError(f"states has {self.node_count:,} nodes, above the limit of {MAX_NODES:,}.")
        self.input_names = _validate_names("input", input_names, self.input_count)
        self.node_names = _validate_names("node", node_names, self.node_count)
        self.input_units = _validate_labels("input_units", input_units, self.input_count)
        self.node_units = _validate_labels("node_units", node_units, self.node_count)
        self.targets = {str(key): self.validate_targets(values) for key, values in (targets or {}).items()}
        self.step_time = None if step_time is None else validate_real("step_time", step_time)
        if self.step_time is not None and self.step_time <= 0:
            raise InputError(f"step_time must be positive, not {step_time}.")
        self.name, self.origin, self.notes = name, origin, tuple(notes)
        # A device's repeats are aligned by its acquisition.
        if origin == "file":
            self.notes += tuple(note for note in _describe_shifts(self.states) if note not in self.notes)
        self.period = None if period is None else self._validate_period(period)

    @property
    def repeat_count(self) -> int:
        """The number of runs of the same inputs."""
        return len(self.states)

    @property
    def step_count(self) -> int:
        """The number of steps in each run."""
        return len(self.inputs)

    @property
    def input_count(self) -> int:
        """The number of input channels."""
        return int(self.inputs.shape[1])

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return int(self.states.shape[2])

    @property
    def state_unit(self) -> str:
        """The unit that all nodes have in common, or "" if they have none."""
        return self.node_units[0] if len(set(self.node_units)) == 1 else ""

    def __repr__(self) -> str:
        shape = ", ".join(map(format_count, self.states.shape, ("repeat", "step", "node"), strict=True))
        return f"<Recording from {self.origin} ({self.name}): {shape}>"

    def validate_targets(self, targets: ArrayLike) -> Array:
        """Return `targets` as [step] or [step, output]. NaN marks a step without a target.

        :meta private:
        """
        try:
            array = np.ma.filled(np.ma.asarray(targets), np.nan) if np.ma.is_masked(targets) else targets
            array = np.asarray(array).astype(np.float64, casting="same_kind", copy=False)
        except TypeError, ValueError:
            raise InputError("targets must be a regular array of real numbers, or a task's name.") from None
        if array.ndim not in (1, 2) or len(array) != self.step_count or not array.size:
            raise InputError(
                f"targets must have one row for each of the {self.step_count:,} steps, not shape "
                f"{array.shape}; pad it with NaN where a step has no target."
            )
        return array

    def resolve_washout(self, washout: int | None) -> int:
        """Return the validated `washout`, by default a tenth of the steps and at most 1,000.

        :meta private:
        """
        if washout is None:
            return min(self.step_count // 10, _MAX_DEFAULT_WASHOUT)
        if (washout := validate_integer("washout", washout, minimum=0)) >= self.step_count:
            raise InputError(f"washout must be below the {self.step_count:,} steps, not {washout:,}.")
        return washout

    def select_steps(self, start: int | None = None, stop: int | None = None) -> Self:
        """Return a view of a range of the steps.

        Parameters
        ----------
        start, stop : int, optional
            The bounds of the range, as in a slice. By default it extends to that end of the recording.

        Returns
        -------
        Recording
            Those steps of every repeat.
        """
        steps = slice(start, stop)
        if not len(inputs := self.inputs[steps]):
            raise InputError(f"start={start} and stop={stop} select none of the {self.step_count:,} steps.")
        targets = {name: values[steps] for name, values in self.targets.items()}
        period = self.period if self.period and 2 * self.period <= len(inputs) else None
        return self._replace_attributes(
            inputs=inputs, states=self.states[:, steps], targets=targets, period=period
        )

    def assign_period(self, period: int) -> Self:
        """Return a view of this recording whose inputs are declared periodic.

        Parameters
        ----------
        period : int
            The period of the inputs, in steps.

        Returns
        -------
        Recording
            The same data, whose cycles serve as repeats.
        """
        return self._replace_attributes(period=self._validate_period(period))

    def fold_periods(self, washout: int | None = None) -> Self:
        """Return one period, with each complete cycle after the washout as a repeat.

        Parameters
        ----------
        washout : int, optional
            The number of initial steps to discard. The default is a tenth of the steps, and at most 1,000.

        Returns
        -------
        Recording
            Its inputs are the mean over the cycles. Its states are a view if there is one repeat.

        Raises
        ------
        InputError
            If the recording has no period, or fewer than 2 cycles.
        """
        if self.period is None:
            raise InputError(f"The recording {self.name} has no period to fold; set period.")
        washout = self.resolve_washout(washout)
        if (cycle_count := (self.step_count - washout) // self.period) < 2:
            raise InputError(
                f"The {self.step_count - washout:,} steps after washout={washout:,} hold fewer than 2 "
                f"cycles of period={self.period:,}."
            )
        steps = slice(washout, washout + cycle_count * self.period)
        inputs = self.inputs[steps].reshape(cycle_count, self.period, -1).mean(axis=0)
        states = self.states[:, steps].reshape(-1, self.period, self.node_count)
        return self._replace_attributes(inputs=inputs, states=states, targets={}, period=None)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the states of up to 6 nodes over the last 200 steps of the first repeat.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.recordings.figures import PLOTTED_STEPS, plot_states

        start = max(0, self.step_count - PLOTTED_STEPS)
        return plot_states(self.states[0, start:], start, self.node_names, self.state_unit, ax)

    def _replace_attributes(self, **attributes: Any) -> Self:
        duplicate = copy.copy(self)
        vars(duplicate).update(attributes)
        return duplicate

    def _validate_period(self, period: int) -> int:
        if 2 * (period := validate_integer("period", period)) > self.step_count:
            raise InputError(f"period={period:,} requires {2 * period:,} steps, not {self.step_count:,}.")
        # The washout may hold a ramp or a pause before the periodic drive.
        start = min(self.resolve_washout(None), self.step_count - 2 * period)
        if (fraction := compute_aperiodic_fraction(self.inputs[start:], period)) > _MAX_APERIODIC_FRACTION:
            raise InputError(
                f"The inputs do not repeat with period={period:,}: {min(fraction, 1):.0%} of their variance "
                "differs between cycles."
            )
        return period


def _describe_shifts(states: Array) -> Iterator[str]:
    """Yield a note on the first shifted repeat. It is no error, because a free oscillation has any phase."""
    for index, repeat in enumerate(states[1 : 1 + _MAX_SHIFT_CHECKS], 1):
        if shift := find_shift(states[0], repeat):
            yield (
                f"The states of repeat index {index} occur {describe_shift(shift)} than those of repeat "
                "index 0, and the difference counts as noise; align every repeat with the inputs."
            )
            return


def _validate_readings(name: str, values: ArrayLike, dtype: type) -> Array:
    array = validate_array(name, values, dtype).view()
    if max(array.max(), -array.min()) >= OVERLOAD_THRESHOLD:
        index = tuple(map(int, np.unravel_index(np.abs(array).argmax(), array.shape)))
        raise InputError(f"{name} holds the overload value {array[index]:g} at index {index}.")
    array.flags.writeable = False
    return array


def _validate_labels(name: str, labels: str | Sequence[str], count: int) -> tuple[str, ...]:
    texts = (labels,) * count if isinstance(labels, str) else tuple(map(str, labels))
    if len(texts) != count:
        raise InputError(f"{name} must have {count:,} entries, not {len(texts):,}.")
    return texts


def _validate_names(role: str, names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if names is None:
        return (role,) if count == 1 else tuple(f"{role} {index}" for index in range(count))
    return _validate_labels(f"{role}_names", [names] if isinstance(names, str) else names, count)


def compute_aperiodic_fraction(inputs: Array, period: int) -> float:
    """Return the largest fraction of an input's variance that differs between its cycles."""
    cycles = inputs[: len(inputs) // period * period].reshape(-1, period, inputs.shape[1])
    is_varying = np.ptp(inputs, axis=0) > 0
    fractions = cycles.var(axis=0, ddof=1).mean(axis=0)[is_varying] / inputs.var(axis=0)[is_varying]
    return float(fractions.max(initial=0))


def validate_recording(recording: object) -> Recording:
    if not isinstance(recording, Recording):
        raise InputError(
            f"recording must be a Recording, not {type(recording).__name__}; "
            "see Recording, load_recording and record_states."
        )
    return recording


def iterate_chunks(start: int, stop: int, row_size: int) -> Iterator[slice]:
    """Yield consecutive slices of steps whose temporary arrays stay small at `row_size` values per step."""
    length = max(256, _CHUNK_VALUES // row_size)
    return (slice(first, min(first + length, stop)) for first in range(start, stop, length))
