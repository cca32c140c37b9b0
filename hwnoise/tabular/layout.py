"""Detection of the table in the first lines of a text file, by one rule for every instrument.

The table is the region whose rows repeat one pattern of numeric, text and empty cells. The row above it is
the header, optionally with rows of units and comments. Earlier rows are titles or instrument settings.
"""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hwnoise.core.errors import InputError
from hwnoise.tabular import cells, setting_rows
from hwnoise.tabular.cells import DecimalMark, is_number, is_text, is_unit, parse_number
from hwnoise.tabular.dialects import count_labview_settings
from hwnoise.tabular.header_scores import MIN_SCORE_MARGIN, is_failed_reading, score_names
from hwnoise.tabular.rows import WHITESPACE, Row, detect_delimiter, split_rows

MAX_COLUMNS = 4096
_MIN_RUN_LENGTH = 3
"""Consecutive rows of the dominant pattern that identify the table's body."""
_MAX_HEADER_ROWS = 4
_MAX_DECIMAL_VOTES = 200
_AXIS_NAME = re.compile(r"\W*([tnix]|no|nr|.*(time|index|sample|point|step|count|freq|wavelength).*)\W*")
"""The names of columns that are expected to increase from row to row."""


@dataclass(frozen=True)
class TableLayout:
    delimiter: str
    decimal: DecimalMark
    first_line: int
    field_count: int
    """The maximum number of fields in a row, trailing empty ones included."""
    names: dict[int, str]
    """By field index, for the columns that belong to the table."""
    units: dict[str, str]
    numeric_columns: frozenset[int]
    has_row_labels: bool
    """Whether text in the first column marks a row that is not data, such as a total or a segment header."""
    sample_interval: float | None


def detect_layout(lines: Sequence[str], decimal: DecimalMark | None) -> TableLayout:
    """Return the layout of the table in `lines`, detecting the decimal mark if `decimal` is None."""
    setting_count = count_labview_settings(lines)
    delimiter = detect_delimiter(lines[setting_count:])
    all_rows = split_rows(lines, delimiter)
    rows = [row for row in all_rows if row.line_number > setting_count]
    patterns = [row.pattern for row in rows]
    # Counting the second half first finds the table even below a longer block of settings.
    counts = Counter(pattern for pattern in patterns[len(rows) // 2 :] if "n" in pattern)
    counts = counts or Counter(pattern for pattern in patterns if "n" in pattern)
    if not counts:
        hint = "; units belong in the header" * any("d" in pattern for pattern in patterns)
        raise InputError(f"it contains no table of numbers{hint}")
    # A row that starts with text is more often a setting than a reading, so it has a tenth of the weight.
    dominant = max(reversed(counts), key=lambda key: counts[key] * key.count("n") / (1 + 9 * (key[0] == "t")))
    numeric = [column for column, cell_type in enumerate(dominant) if cell_type == "n"]
    start, header = _find_body(rows, [pattern == dominant for pattern in patterns], numeric)
    body = rows[start:]
    settings = all_rows[: len(all_rows) - len(body)]
    if trace_names := setting_rows.find_trace_names(settings):
        header = [trace_names]
    if start and not header and rows[start - 1].pattern.count("t") == rows[start - 1].width > 1:
        header = _extend_header(rows[start - 1], body, lines[body[0].line_number - 1], delimiter)
    if delimiter == "," and start and not header and _has_split_decimals(rows[start - 1], body[0]):
        header = [rows[start - 1]]
    if (field_count := max(len(row.cells) for row in body)) > MAX_COLUMNS:
        raise InputError(f"it has {field_count:,} columns, above the limit of {MAX_COLUMNS:,}")

    if header and delimiter == WHITESPACE and header[0].width > field_count:
        # Names that contain spaces can be separated only at runs of two or more spaces.
        labels = re.split(r"\s{2,}", lines[header[0].line_number - 1].strip().lstrip("#% "))
        header = [Row(header[0].line_number, labels), *header[1:]] if len(labels) == field_count else []
    if header:
        _check_row_widths(header[0], body, delimiter)
        columns = [column for column in range(field_count) if header[0][column] or column in numeric]
    else:
        columns = [column for column, cell_type in enumerate(dominant) if cell_type != " "]
    # A column that the dominant pattern does not mark as numeric is numeric if most of its cells are.
    for column in set(columns) - set(numeric):
        present = [row[column] for row in body if row[column].lower() not in cells.MISSING_TOKENS]
        if sum(map(is_number, present)) > len(present) / 2:
            numeric.append(column)
    # Without a header, settings may lie beside the first rows of the table.
    stated_units = setting_rows.find_units(settings if header else settings + body[:32], sorted(numeric))
    names, units = _parse_header(header, columns, stated_units)
    decimal = decimal or _detect_decimal_mark(
        body, numeric, delimiter, setting_rows.find_decimal_mark(settings)
    )
    first_line = body[0].line_number
    # pandas writes a missing value in a single column as an empty quoted cell.
    while first_line > 1 and lines[first_line - 2].strip() == '""':
        first_line -= 1
    return TableLayout(
        delimiter=delimiter,
        decimal=decimal,
        first_line=first_line,
        field_count=field_count,
        names=names,
        units=units,
        numeric_columns=frozenset(numeric),
        has_row_labels=bool(header) and dominant[0] in "n ",
        sample_interval=setting_rows.find_sample_interval(settings + body[:32], decimal),
    )


def _find_body(rows: list[Row], is_dominant: list[bool], numeric: list[int]) -> tuple[int, list[Row]]:
    """Return the index of the first data row, and the header rows: none, the names, or names and units."""
    runs = (i for i in range(len(rows)) if sum(is_dominant[i : i + _MIN_RUN_LENGTH]) == _MIN_RUN_LENGTH)
    first_match = is_dominant.index(True)
    start, header = _scan_upwards(rows, next(runs, first_match), numeric)
    if first_match < start:
        # A short first segment, or a few rows above a comment, also belong to the table.
        earlier_start, earlier_header = _scan_upwards(rows, first_match, numeric)
        if not header or (earlier_header and earlier_header[0].cells == header[0].cells):
            return earlier_start, earlier_header
    return start, header


def _scan_upwards(rows: list[Row], data_index: int, numeric: list[int]) -> tuple[int, list[Row]]:
    """Return what `_find_body` does, searching upwards from the data row at `data_index`."""

    def has_text(row: Row) -> bool:
        return any(is_text(row[column]) for column in numeric)

    def is_header(row: Row) -> bool:
        # The first column is often unnamed: a spreadsheet's index, or an oscilloscope's time.
        return all(row[column] for column in (numeric[1:] or numeric)) and has_text(row)

    def has_only_units(row: Row) -> bool:
        # A dash marks a dimensionless column.
        labels = [row[column] for column in (0, *numeric) if row[column]]
        has_unit = has_text(row) or any(row[column] == "-" for column in numeric)
        return has_unit and all(is_unit(label) or label == "-" for label in labels)

    def is_data(index: int) -> bool:
        row, previous = rows[index], rows[index - 1]
        if any(row[column] and not is_text(row[column]) for column in numeric):
            return not has_only_units(row)
        # Without names above it, a row such as "error" holds the names.
        has_names = index > 0 and is_header(previous) and score_row(previous) >= 0
        if has_names and len(row.cells) == 1 and score_row(previous) == 1 and is_number(row[0].split()[-1]):
            return True
        return has_names and all(is_failed_reading(row[column]) for column in numeric)

    def score_row(row: Row) -> float:
        return score_names([row[column] for column in numeric])

    def select_names(index: int) -> Row:
        """Return the row at `index`, unless an adjacent row of text is clearly more like column names."""
        first = index
        while first > max(0, start - _MAX_HEADER_ROWS) and is_header(rows[first - 1]):
            if rows[first - 1].line_number != rows[first].line_number - 1:
                break
            first -= 1
        candidates = (
            row
            for row in rows[first:start]
            if is_header(row) and not has_only_units(row) and "n" not in row.pattern
        )
        best = max(candidates, key=score_row, default=rows[index])
        # Above the default row, a title of unknown words must not replace names that are phrases.
        baseline = max(score_row(rows[index]), 0.0 if best.line_number < rows[index].line_number else -1.0)
        return best if score_row(best) > baseline + MIN_SCORE_MARGIN else rows[index]

    start = data_index
    while start and is_data(start - 1):
        start -= 1
    # Names and units may be followed by further rows of text, such as Origin's comments.
    for index in range(start - 1, max(0, start - _MAX_HEADER_ROWS), -1):
        names, units = rows[index - 1], rows[index]
        if "n" in units.pattern:
            break
        # Below a title and an empty line, a last row of units holds the names.
        is_adjacent = names.line_number == units.line_number - 1 or index < start - 1
        if is_adjacent and has_only_units(units) and is_header(names) and not has_only_units(names):
            return start, [select_names(index - 1), units]
    index = start - 1
    # Skip comment rows between the header and the body.
    while index >= max(0, start - 3) and not is_header(rows[index]) and "n" not in rows[index].pattern:
        index -= 1
    if index < 0 or not is_header(rows[index]):
        # Either some names are numbers, such as an oscilloscope's channels, or there is no header.
        if (index := max((i for i in range(start, data_index) if has_text(rows[i])), default=-1)) < 0:
            return start, []
        start = index + 1
        if not is_header(rows[index]):
            return start, []
    previous, header = rows[index - 1], rows[index]
    labels = [header[column] for column in numeric if header[column]]
    unit_count = sum(map(is_unit, labels))
    is_below_names = (
        is_header(previous)
        and previous.line_number == header.line_number - 1
        and not any(is_unit(previous[column]) for column in numeric)
    )
    is_unit_row = (2 * unit_count >= len(labels) and is_below_names) or previous.width >= header.width > 1
    if index and unit_count and is_unit_row:
        return start, [previous, header]
    if index and has_only_units(previous) and previous.line_number == header.line_number - 1:
        return start, [header, previous] if is_header(previous) else [header]
    # In a single column, a title cannot be told from a name.
    return start, [select_names(index) if len(numeric) > 1 and "n" not in header.pattern else header]


def _extend_header(names: Row, body: list[Row], first_line: str, delimiter: str) -> list[Row]:
    """Return a header with fewer `names` than every row has values, or [] if their alignment is ambiguous."""
    width = min(row.width for row in body[:-1] or body)
    if width <= (name_count := names.width) or names.line_number < body[0].line_number - 1:
        return []
    if width == name_count + 1 and first_line.startswith('"') and first_line.count('"') == 2:
        # R writes quoted row names, and no name for their column.
        return [Row(names.line_number, ["", *names.cells])]
    if score_names(names.cells) < 0:
        return []
    if delimiter in (",", WHITESPACE):
        # The delimiter may instead be a decimal mark or a thousands separator.
        texts = [",".join(row.cells) for row in body]
        if not all("." in text for text in texts[1:4]) or all(
            re.search(r"\d,\d{3}\b", text) for text in texts
        ):
            return []
    first_values = [parse_number(row[0], ".") or parse_number(row[0], ",") or 0 for row in body]
    is_counter = all(left < right for left, right in itertools.pairwise(first_values))
    is_clock = all(row.pattern[0] == "d" for row in body)
    name = cells.split_header(names[0])[0]
    if (is_counter or is_clock) and not (_AXIS_NAME.fullmatch(name) or "date" in name):
        return []
    return [Row(names.line_number, [*names.cells[:name_count], *[""] * (width - name_count)])]


def _has_split_decimals(header: Row, first: Row) -> bool:
    """Return whether `header` is shorter than the `first` data row because decimal commas split numbers."""
    are_integers = all(cell.lstrip("-").isdigit() for cell in first.cells)
    is_all_text = set(header.pattern) == {"t"}
    return are_integers and is_all_text and 1 < header.width < first.width <= 2 * header.width


def _check_row_widths(header: Row, body: list[Row], delimiter: str) -> None:
    """Reject a row with more values than names. Cells after an empty one are annotations, not values."""
    end = len(header.cells)
    if row := next((row for row in body if row[end] and is_number(row[row.width - 1])), None):
        message = f"line {row.line_number} has {row.width} values under {header.width} names"
        hint = "; if commas are both its decimal mark and its delimiter, save it with semicolons"
        raise InputError(message + hint * (delimiter == ","))


def _parse_header(
    header: list[Row], columns: list[int], stated_units: dict[int, str]
) -> tuple[dict[int, str], dict[str, str]]:
    """Return the names by column index and the units by name. Duplicates are numbered: "Unit", "Unit.1"."""
    names, units, counts = {}, dict[str, str](), Counter[str]()
    for column in columns:
        label = " ".join(((header[0][column] if header else "") or f"column {column + 1}").split())
        names[column] = name = f"{label}.{counts[label]}" if counts[label] else label
        counts[label] += 1
        units.setdefault(name, cells.split_header(label)[1] or stated_units.get(column, ""))
        if len(header) == 2 and is_unit(header[1][column]):
            units[name] = cells.normalise_unit(header[1][column])
    return names, {name: unit for name, unit in units.items() if unit}


def _detect_decimal_mark(
    body: list[Row], numeric: list[int], delimiter: str, stated: DecimalMark | None
) -> DecimalMark:
    """Return the mark of most unambiguous cells, or else the `stated` one, or reject a cell such as 1,234."""
    votes, message = Counter[DecimalMark](), ""
    for row, column in itertools.product(body, numeric):
        with_point, with_comma = parse_number(cell := row[column], "."), parse_number(cell, ",")
        if (with_point is None) != (with_comma is None):
            votes["." if with_comma is None else ","] += 1
            if votes.total() == _MAX_DECIMAL_VOTES:
                break
        elif with_point != with_comma and ("," in cell or delimiter == ";"):
            message = message or f"in line {row.line_number}, {cell} may be a decimal or thousands"
    if message and not votes and not stated:
        raise InputError(f"{message}; specify the decimal mark with --decimal (decimal= in Python)")
    return votes.most_common(1)[0][0] if votes else stated or "."
