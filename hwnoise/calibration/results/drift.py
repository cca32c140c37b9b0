"""Significance tests of the differences between two calibrations of one device."""

import math
from dataclasses import dataclass
from os import PathLike
from typing import Any

from scipy.special import ndtri

from hwnoise.calibration.results.quantities import QUANTITIES, Quantity
from hwnoise.calibration.twin_file import TwinResult
from hwnoise.core.error_location import load_settings
from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Z95, Interval, compute_normal_interval, describe_variance
from hwnoise.device.twin import Twin
from hwnoise.runfile.tables import Table, to_json

type CalibrationSource = TwinResult | str | PathLike[str]

_FAMILY_ERROR_RATE = 0.01
"""The probability that any quantity of an unchanged device is reported as changed."""
_WITHIN_RUN_QUANTITIES = ("reference_drift", "d_drift")


# The field names are the keys of the JSON output.
@dataclass(frozen=True)
class Change:
    """The change of one quantity between two calibrations, in physical units.

    Attributes
    ----------
    figure : str
        The name of the quantity.
    earlier : Interval
        Its earlier estimate.
    later : Interval
        Its later estimate.
    difference : Interval
        The later value minus the earlier one.
    is_significant : bool
        Whether the difference exceeds what the two intervals explain.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> drive = np.random.default_rng(0).choice(np.linspace(-1, 1, 9), 4000)
    >>> response = hw.open_device("linear", d_a=1e-4, seed=1).neurons.respond(drive)
    >>> fit = hw.fit_noise(drive, response, dark=0)
    >>> change = hw.compare_calibrations(fit, fit).changes[0]
    >>> change.figure, change.difference.value
    ('d_a', 0.0)
    """

    figure: str

    earlier: Interval
    later: Interval
    difference: Interval
    is_significant: bool


@dataclass(frozen=True)
class Drift:
    """The differences between two calibrations, from `compare_calibrations`. Print it to see them.

    Attributes
    ----------
    changes : list of Change
        One entry for each quantity that both calibrations measured.
    created : tuple of str
        The dates and times of the two calibrations.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> drive = np.random.default_rng(0).choice(np.linspace(-1, 1, 9), 4000)
    >>> response = hw.open_device("linear", d_a=1e-4, seed=1).neurons.respond(drive)
    >>> fit = hw.fit_noise(drive, response, dark=0)
    >>> hw.compare_calibrations(fit, fit).to_json()["drifted"]
    False
    """

    changes: list[Change]
    created: tuple[str, str]

    @property
    def drifted(self) -> bool:
        """Whether any quantity has changed significantly."""
        return any(change.is_significant for change in self.changes)

    def tables(self) -> list[Table]:
        """Return the comparison as tables for display."""
        rows = []
        for change in self.changes:
            quantity = QUANTITIES.get(change.figure, Quantity(change.figure, is_signed=True))
            cells = [
                x if quantity.is_signed else describe_variance(x) for x in (change.earlier, change.later)
            ]
            rows.append((quantity.label, *cells, change.difference, "changed" * change.is_significant))
        verdict = "the device has drifted" if self.drifted else "no significant change"
        title = f"From {self.created[0]} to {self.created[1]}, in physical units: {verdict}"
        return [Table(title, ("quantity", "earlier", "later", "difference", ""), rows)]

    def to_json(self) -> dict[str, Any]:
        """Return the comparison as a dict of JSON values."""
        changes = [vars(change) for change in self.changes]
        return dict(to_json({"drifted": self.drifted, "created": self.created, "changes": changes}))

    def __str__(self) -> str:
        return str(self.tables()[0])


def compare_calibrations(earlier: CalibrationSource, later: CalibrationSource) -> Drift:
    """Test whether a device has changed between two calibrations.

    The threshold allows for the number of quantities, so that an unchanged device is reported as changed with
    a probability of about 1%.

    Parameters
    ----------
    earlier, later : calibration result, str or path-like
        The two calibrations, or the paths of the twins that they saved.

    Returns
    -------
    Drift
        The `changes` in physical units, and whether the device has `drifted`.

    Raises
    ------
    InputError
        If a twin cannot be read, or the two have different units or no quantity in common.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> drive = np.random.default_rng(0).choice(np.linspace(-1, 1, 9), 4000)
    >>> response = hw.open_device("linear", d_a=1e-4, seed=1).neurons.respond(drive)
    >>> earlier, later = hw.fit_noise(drive, response, dark=0), hw.fit_noise(drive, 2 * response, dark=0)
    >>> hw.compare_calibrations(earlier, later).drifted
    True
    """
    twins = [
        x.build_twin() if isinstance(x, TwinResult) else load_settings(Twin, x) for x in (earlier, later)
    ]
    for scale in ("drive_scale", "response_scale"):
        if len(units := {getattr(twin, scale).unit for twin in twins}) > 1:
            raise InputError(f"The calibrations are in different units: {' and '.join(sorted(units))}.")
    before, after = map(_read_estimates, twins)
    names = [name for name in before if name in after and name not in _WITHIN_RUN_QUANTITIES]
    if not names:
        raise InputError(
            f"The two calibrations have no measured quantity in common: {list(before)} and {list(after)}."
        )
    threshold, changes = ndtri(1 - _FAMILY_ERROR_RATE / 2 / len(names)), []
    for name in names:
        lower, upper = sorted((before[name], after[name]), key=lambda estimate: estimate.value)
        # Use the half-widths that face each other, because an interval near zero is asymmetric.
        error = math.hypot(lower.high - lower.value, upper.value - upper.low) / Z95
        difference = compute_normal_interval(after[name].value - before[name].value, error)
        is_significant = bool(abs(difference.value) > threshold * error and (upper.low > 0 or lower.low < 0))
        changes.append(Change(name, before[name], after[name], difference, is_significant))
    first, second = (str(twin.source.get("created", "an unknown time")) for twin in twins)
    return Drift(changes, (first, second))


def _read_estimates(twin: Twin) -> dict[str, Interval]:
    try:
        entries = dict(twin.source["figures"])
        for probe in twin.source.get("responses", []):
            entries[f"response at {probe['drive']:.4g}"] = probe["response"]
        keys = ("value", "low", "high")
        return {name: Interval(*(float(entry[key]) for key in keys)) for name, entry in entries.items()}
    except KeyError, TypeError, ValueError:
        raise InputError(
            "The twin lacks valid source.figures; use a twin that a calibration wrote."
        ) from None
