"""Result tables, and their conversion to text, HTML and JSON."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

import numpy as np

from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array

INTERVAL_SUFFIXES = ("", "_low", "_high")
"""The name suffixes of the three columns or arrays that store an `Interval`."""
_CHUNK_ROWS = 4096

Cell = str | int | float | Interval | None


class LazyRows(Sequence[Sequence[Cell]]):
    """The rows of a long table, which `build_rows` creates on demand from an array of row indices."""

    def __init__(self, row_count: int, build_rows: Callable[[Array], Iterable[Sequence[Cell]]]) -> None:
        self._indices, self._build_rows = range(row_count), build_rows

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        rows = list(self._build_rows(np.array(self._indices[index], np.int64, ndmin=1)))
        return rows if isinstance(index, slice) else rows[0]

    def __iter__(self) -> Iterator[Sequence[Cell]]:
        for start in range(0, len(self), _CHUNK_ROWS):
            yield from self[start : start + _CHUNK_ROWS]


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def __str__(self) -> str:
        lines = [list(self.columns), *([format_cell(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = ("  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines)
        return "\n".join([self.title, *aligned])

    def _repr_html_(self) -> str:
        header = "".join(f"<th>{escape(column)}</th>" for column in self.columns)
        body = "".join(f"<tr>{''.join(map(_format_html_cell, row))}</tr>" for row in self.rows)
        # A <caption> would be limited to the width of its table.
        title = f'<p class="title"><strong>{escape(self.title)}</strong></p>'
        return f"{title}<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"


def _format_html_cell(cell: Cell) -> str:
    css_class = "text" if isinstance(cell, str) else "number"
    return f'<td class="{css_class}">{escape_html(format_cell(cell))}</td>'


def escape_html(text: str) -> str:
    """Escape `text`, and prevent a line break after the minus sign of an exponent."""
    return re.sub(r"\de-\d+", r'<span style="white-space: nowrap">\g<0></span>', escape(text))


def format_cell(cell: Cell) -> str:
    if cell is None:
        return "-"
    return f"{cell:.4g}" if isinstance(cell, float | np.floating) else str(cell)


def format_label(label: Any) -> str:
    """Format a coordinate value, with more digits than a table cell."""
    return f"{label:.6g}" if isinstance(label, float) else str(label)


def select_even_indices(length: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices below `length`, including the first and the last."""
    return sorted(set(np.linspace(0, length - 1, max_count).round().astype(int).tolist()))


def strip_bound_suffix(name: str) -> str:
    return name.removesuffix("_low").removesuffix("_high")


def to_json(value: Any) -> Any:
    """Convert `value` to strict JSON: arrays to lists, intervals to objects, and NaN or infinity to null."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, Interval):
        return to_json(asdict(value))
    if isinstance(value, np.ndarray | np.generic):
        return to_json(value.tolist())
    if isinstance(value, bytes):
        return value.decode(errors="ignore")
    if isinstance(value, Mapping):
        return {str(name): to_json(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
