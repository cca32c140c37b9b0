"""Direct electrical access to the cells of a bench, which their characterisation needs."""

from abc import ABC, abstractmethod

from hwnoise.core.types import Array
from hwnoise.device.keys import Key

type CellIndex = tuple[int, int]
"""The output and the input."""


class CellProbe(ABC):
    """A reading that reached the compliance or overloaded the meter is NaN."""

    shape: tuple[int, int]
    conductance: tuple[float, float]
    """In siemens, at the levels 0 and 1."""
    read_voltage: float
    reset_voltage: float
    set_voltage: tuple[float, float]
    """The weakest and the strongest pulse that increases the conductance."""

    @abstractmethod
    def check_voltages(self, name: str, *volts: float) -> None:
        """Raise `InputError`, naming the setting `name`, if one of `volts` is outside the limits."""

    @abstractmethod
    def sweep_voltage(self, cell: CellIndex, volts: Array, key: Key) -> Array:
        """Return the current in amperes at each of `volts`."""

    @abstractmethod
    def apply_pulses(self, cell: CellIndex, volts: Array, key: Key) -> Array:
        """Return the conductance in siemens after each pulse. A pulse of 0 V only reads."""

    @abstractmethod
    def program_cell(self, cell: CellIndex, level: float, key: Key) -> bool:
        """Write `level` by write-verify, and return whether the cell passed."""

    @abstractmethod
    def wait_until(self, deadline: float) -> float:
        """Wait with the source off until the bench's clock reaches `deadline`, and return its time."""

    @abstractmethod
    def estimate_duration(self, pulse_count: int, wait_time: float) -> float:
        """Return the approximate seconds of `pulse_count` pulses with their readings, and of the waiting."""
