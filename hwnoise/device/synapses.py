"""The synapse interfaces of the device contract."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hwnoise.core.errors import InputError
from hwnoise.core.settings import Settings
from hwnoise.core.types import Array
from hwnoise.device.effects import collect_active_effects, disable_effects
from hwnoise.device.keys import Key


def validate_time(time: float, max_time: float = math.inf) -> float:
    """Return the `time` since programming as a float, or raise if it is outside [0, `max_time`]."""
    if not 0 <= time < math.inf:
        raise InputError(f"The time since programming must be zero or more seconds, not {time}.")
    if time > max_time:
        raise InputError(
            f"The device's data end {max_time:,g} s after programming; time={time:,g} s is unknown."
        )
    return float(time)


class StoredValues(ABC):
    """The weights or cell levels in a device after one programming. `time` is in seconds since then."""

    @abstractmethod
    def values(self, time: float = 0.0) -> Array:
        """Return the stored values, with every error that is frozen at `time`, in the written shape."""

    def read_variance(self, time: float = 0.0) -> Array | None:
        """Return each value's variance between reads, or None if reads add no noise."""
        return None

    def full_scale(self, time: float = 0.0) -> Array | None:
        """Return the weight that corresponds to a cell's full range, drift compensation included.

        It broadcasts against the weights. It is None if the values are not weights mapped onto cells.
        """
        return None

    def compute_offset(self, time: float = 0.0) -> Array | None:
        """Return the weight that every cell adds before the ADC, and that is subtracted after it.

        It broadcasts against the weights. It is None for differential pairs, which need no subtraction.
        """
        return None

    def list_slices(self) -> Sequence[StoredValues]:
        """Return the summands of the values that have separate conversions, least significant first."""
        return [self]

    @property
    def pulse_count(self) -> int | None:
        """The number of write pulses that the programming took; None if they are not counted."""
        return None

    @property
    def note(self) -> str:
        """A caveat for the result, such as that the values were resampled and not measured."""
        return ""


@dataclass
class ExactValues(StoredValues):
    """Weights without errors, for a layer that stays digital."""

    weights: Array

    def values(self, time: float = 0.0) -> Array:
        return self.weights


class Cells(ABC):
    """Analog memory cells. A level is a conductance or a transmission, scaled to [0, 1]."""

    capacity: int | None = None
    """The maximum number of levels to write individually for one layer; None for no limit."""
    write_time: float = 0.0
    """Seconds to write and read back one level."""
    repeatable: bool = False
    """Whether `write` takes no bench time, and is deterministic for a key."""
    max_time: float = math.inf
    """The maximum time since programming at which the levels are known."""
    off_signal: float = 0.0
    """The signal of a cell at level 0, as a fraction of the difference between levels 1 and 0."""

    @abstractmethod
    def write(self, levels: Array, key: Key) -> StoredValues:
        """Program one cell per entry of `levels`, which may have any shape."""

    def write_array(self, levels: Array, key: Key, array_index: int) -> StoredValues:
        """Program levels[..., output, input] into one of several arrays, which differ in their faults."""
        return self.write(levels, key)


class Synapses(ABC):
    """A device's store of signed weights, `device.synapses`.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> device = hw.open_device("pcm", seed=1)
    >>> device.synapses.program(np.ones((2, 3)), device.keys.fresh()).values(time=3600).shape
    (2, 3)
    """

    cells: Cells | None = None
    """The underlying cells, which calibration measures; None if there are none."""
    repeatable: bool = False
    """Whether `program` takes no bench time, and is deterministic for a key."""
    tile_inputs: int | None = None
    """The maximum number of inputs that one tile sums; a wider layer is partitioned. None for no limit."""
    tile_outputs: int | None = None
    """The maximum number of outputs of one tile. None for no limit."""
    slice_count: int = 1
    """The length of `list_slices()` of the stored values."""
    input_slices: int = 1
    """The default of the converter option of this name."""
    model: Settings | None = None
    """An emulator's settings. The noise budget ranks the fields that are marked with `Effect`."""

    @property
    def max_time(self) -> float:
        """The maximum time since programming at which the weights are known."""
        return math.inf if self.cells is None else self.cells.max_time

    @abstractmethod
    def program(self, weights: Array, key: Key) -> StoredValues:
        """Store one layer's weights.

        Parameters
        ----------
        weights : numpy.ndarray
            The matrix as [output, input], in any unit.
        key : int
            The key that determines emulated errors, such as `device.keys.fresh()`.

        Returns
        -------
        StoredValues
            The programming. Its `values(time)` are the weights that many seconds later.
        """

    def program_for_time(self, weights: Array, key: Key, time: float) -> StoredValues:
        """Return `program(weights, key)` for reading at `time` only, which an emulator can do faster.

        :meta private:
        """
        return self.program(weights, key)

    def count_tiles(self, shape: tuple[int, ...]) -> int:
        """Return the number of tiles of weights[output, input]. Slices, pairs and copies count once.

        :meta private:
        """
        sizes = zip(shape, (self.tile_outputs, self.tile_inputs), strict=True)
        return math.prod(math.ceil(size / (tile_size or size)) for size, tile_size in sizes)

    def list_effects(self) -> list[str]:
        """Return the names of the enabled sources of error."""
        return list(collect_active_effects(self.model)) if self.model else []

    def disable_effects(self, names: Sequence[str]) -> Synapses:
        """Return the same array without the effects in `names`.

        :meta private:
        """
        return self.replace_model(disable_effects(self.model, names)) if self.model else self

    def replace_model(self, model: Any) -> Synapses:
        """Return the same array with other settings. A subclass that has a `model` implements this.

        :meta private:
        """
        raise NotImplementedError

    def log_write_estimate(self, shapes: list[tuple[int, int]]) -> None:  # noqa: B027
        """Log the write count and duration of a run, from the `shapes` of all its pending `program` calls.

        :meta private:
        """
