"""The size and resolution of a saved figure. Commands validate them here without importing matplotlib."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from hwnoise.core.errors import InputError
from hwnoise.core.validation import validate_array, validate_integer

FIGURE_FORMATS = ("png", "svg", "pdf", "eps", "ps")
type FigureSize = str | float | Sequence[float] | None

_UNITS_PER_INCH = {"in": 1.0, "cm": 2.54, "mm": 25.4}
_LENGTH = r"(\d+\.?\d*|\.\d+)\s*"
_SIZE_PATTERN = re.compile(rf"{_LENGTH}(?:(in|cm|mm)?\s*x\s*{_LENGTH})?(in|cm|mm)")
_MIN_INCHES, _MAX_INCHES = 1.0, 50.0
_MIN_DPI, _MAX_DPI = 30, 2400


@dataclass(frozen=True)
class FigureOptions:
    """A width and a height in inches, and dots per inch. None leaves the choice to the figure."""

    width: float | None = None
    height: float | None = None
    dpi: int | None = None

    @classmethod
    def parse(cls, size: FigureSize = None, dpi: int | None = None) -> Self:
        """Validate the parameters `size` and `dpi` of `save_figure`."""
        lengths: list[float | None] = [] if size is None else list(_parse_size(size))
        width, height, *_ = *lengths, None, None
        return cls(width, height, None if dpi is None else validate_integer("dpi", dpi, _MIN_DPI, _MAX_DPI))


def _parse_size(size: str | float | Sequence[float]) -> list[float]:
    """Return the width, and the height if there is one, in inches."""
    if not isinstance(size, str):
        inches = validate_array("size", size).ravel().tolist()
    elif match := _SIZE_PATTERN.fullmatch(size.strip().lower()):
        width, width_unit, height, unit = match.groups()
        lengths = (width, width_unit or unit), (height, unit)
        inches = [float(length) / _UNITS_PER_INCH[symbol] for length, symbol in lengths if length]
    else:
        inches = []
    if len(inches) not in (1, 2):
        raise InputError(
            "The figure size must be a width, or a width and a height, with the unit mm, cm or in, "
            f"such as '86mm' or '7x4in', not {size!r}."
        )
    if not all(_MIN_INCHES <= length <= _MAX_INCHES for length in inches):
        raise InputError(
            f"The figure size must be from {_MIN_INCHES:g} to {_MAX_INCHES:g} inches on each side, "
            f"not {size!r}; a length in millimetres is written as '86mm'."
        )
    return list(inches)
