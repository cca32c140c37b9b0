"""Names, units and the sample interval that instruments state in labelled rows of settings."""

import itertools
import re
from collections.abc import Collection, Sequence

from hwnoise.tabular import cells
from hwnoise.tabular.cells import DecimalMark, is_unit, parse_number
from hwnoise.tabular.rows import Row

_INTERVAL_LABELS = (
    *("increment", "delta x", "sample interval", "sampling interval", "x increment", "dt"),
    "hresolution",
)
_TRACE_LABEL = re.compile(r"trace[ _]?name", re.IGNORECASE)
_Y_UNIT_LABELS = ("vunit", "yunit", "y unit", "y units", "y unit label", "vertical unit", "vertical units")
_X_UNIT_LABELS = ("hunit", "xunit", "x unit", "x units", "horizontal unit", "horizontal units")


def _find_row(rows: Sequence[Row], labels: Collection[str], column: int = 0) -> Row | None:
    return next((row for row in rows if cells.split_header(row[column])[0] in labels), None)


def find_trace_names(rows: Sequence[Row]) -> Row | None:
    """Return the header that a Yokogawa export states among its settings, above an unnamed time column."""
    if (location := _locate_trace_label(rows)) is None:
        return None
    (row, column), names = location, list(location[0].cells)
    unit_row = _find_row(rows, _X_UNIT_LABELS, column)
    is_time = unit_row is None or cells.get_time_scale(unit_row[0 if column else 1])
    names[column] = "Time" if is_time else "X"
    return Row(row.line_number, names)


def _locate_trace_label(rows: Sequence[Row]) -> tuple[Row, int] | None:
    """Return the row of trace names and the column of the labels, which a spreadsheet may have moved."""
    return next(
        ((row, i) for row in rows for i, cell in enumerate(row.cells) if _TRACE_LABEL.fullmatch(cell)), None
    )


def find_units(rows: Sequence[Row], numeric: Sequence[int]) -> dict[int, str]:
    """Return the units by column, from rows such as "Vertical Units,V,A" that align with the columns."""
    label_column = location[1] if (location := _locate_trace_label(rows)) else 0
    units, value_columns = {}, [column for column in numeric if column != label_column]
    # A Siglent states the unit of its time base here, such as "us", and writes its times in seconds.
    if (row := _find_row(rows, _X_UNIT_LABELS, label_column)) and len(numeric) > 1:
        x_unit = row[0 if label_column else 1]
        if x_unit in ("s", "Hz") and (not location or label_column in numeric):
            units[label_column or numeric[0]] = x_unit
    if row := _find_row(rows, _Y_UNIT_LABELS, label_column):
        if not location and 1 not in numeric and cells.is_number(row[numeric[-1]]):
            # A Tektronix TDS writes its settings to the left of its one channel.
            units[numeric[-1]] = row[1]
        else:
            units |= {column: row[column] for column in value_columns if row[column]}
    elif (row := _find_row(rows, ("unit", "units"))) and all(
        is_unit(row[column]) for column in value_columns
    ):
        units |= {column: row[column] for column in value_columns}
    return {
        column: cells.normalise_unit(unit)
        for column, unit in units.items()
        if cells.is_text(unit) and cells.split_header(unit)[0] not in _Y_UNIT_LABELS and ":" not in unit
    }


def find_decimal_mark(rows: Sequence[Row]) -> DecimalMark | None:
    row = _find_row(rows, ("decimal separator",))
    return None if row is None or row[1] not in (".", ",") else "." if row[1] == "." else ","


def find_sample_interval(rows: list[Row], decimal: DecimalMark) -> float | None:
    """Return the sample interval in seconds from the cell right of or below a known label, if any."""
    for row, next_row in itertools.pairwise(rows):
        for column, cell in enumerate(row.cells):
            if cell[:1].isalpha() and (label := cells.split_header(cell))[0] in _INTERVAL_LABELS:
                for text in (row[column + 1], next_row[column]):
                    number, _, unit = text.partition(" ")
                    value, scale = parse_number(number, decimal), cells.get_time_scale(unit or label[1])
                    if value and scale and value > 0:
                        return value * scale
    return None
