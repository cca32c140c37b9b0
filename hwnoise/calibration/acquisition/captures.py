"""Parsing of drive values from the names of capture files or columns, one capture per level."""

import re
from collections.abc import Sequence

import numpy as np

from hwnoise.tabular.cells import parse_quantity

_QUANTITY = re.compile(
    r"(?:(?<![A-Za-z\d])[+-])?\d+(?:[.,p]\d+)?(?:[eE][+-]?\d+)?(?:\s?[fpnuµμmk]?[VAWS](?![a-z]))?"
)
_MINUS_WORD = re.compile(r"(?<![A-Za-z\d])(?:m|neg|minus)(?=\d)")
_LOWER_CASE_VOLTS = re.compile(r"(\d\s?m?)v(?![a-z])")
_AMBIGUOUS_DECIMAL = re.compile(r"(?<![A-Za-z\d])0_\d+[VAWS]|\d[VA]\d")
"""0_5V and 0V5 may be 0.5 V or two separate numbers."""


def parse_drives(names: Sequence[str], *, may_be_numbered: bool) -> tuple[list[float], str] | None:
    """Return the values and unit of the one number that varies across `names`, or None if ambiguous.

    An example name is run3_250mV. If `may_be_numbered`, integers without a unit are treated as serial numbers
    or timestamps, unless every name contains "drive".
    """
    names = [_LOWER_CASE_VOLTS.sub(r"\1V", _MINUS_WORD.sub("-", name)) for name in names]
    # Any other difference between the names may be an unrecognized sign or prefix.
    if len({_QUANTITY.sub("#", name) for name in names}) > 1 or any(map(_AMBIGUOUS_DECIMAL.search, names)):
        return None
    rows = [
        [parse_quantity(re.sub(r"p(?=\d)", ".", text)) for text in _QUANTITY.findall(name)] for name in names
    ]
    varying = [list(filter(None, field)) for field in zip(*rows, strict=True) if len(set(field)) > 1]
    varying = [field for field in varying if any(unit for _, unit in field)] or varying
    if len(varying) != 1:
        return None
    drives, units = [value for value, _ in varying[0]], {unit for value, unit in varying[0] if value}
    if units == {""} and not any(value % 1 for value in drives):
        is_counter = set(np.diff(sorted(drives))) == {1}
        are_bare_numbers = not may_be_numbered and all(map(parse_quantity, names))
        if not all("drive" in name.lower() for name in names) and (is_counter or not are_bare_numbers):
            return None
    return None if len(units) > 1 else (drives, units.pop())
