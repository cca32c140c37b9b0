"""A component of the readings that is predictable, and therefore not noise."""

from dataclasses import dataclass

MAX_UNEXPLAINED_FRACTION = 0.05
"""Of the variance. A larger predictable part that remains in the readings invalidates the fit."""


@dataclass(frozen=True)
class Nuisance:
    """A predictable component that a calibration detected.

    Attributes
    ----------
    cause : str
        Its name, such as "delay", "drift" or "hysteresis".
    description : str
        A sentence that states its size, in the units of the readings.
    size : float
        The delay in readings, the frequency in cycles per reading, the number of excluded readings, or an
        amplitude in the units of the readings. For a component that remains, its fraction of the variance.
    is_removed : bool
        False if it remains in the variances. The verdict then names `cause`.
    """

    cause: str
    description: str
    size: float
    is_removed: bool = True
