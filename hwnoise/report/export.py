"""CSV export of a result or of one of its arrays."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from hwnoise.core.errors import RunFileError
from hwnoise.core.intervals import Interval
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.runfile.result import Result
from hwnoise.runfile.tables import INTERVAL_SUFFIXES, Table

_FORMULA_PATTERN = re.compile(r"\s*[=+\-@\t\r]")
_CHUNK_SIZE = 2**16
_NUMERIC_ROW = re.compile(rb"(^|[,;\t |])[\"+-]*\d")


def check_export_path(result: Result, path: Path) -> None:
    """Raise `RunFileError` if replacing `path` could destroy an input of `result`.

    A run need not record the name of every input file, so any table that is not an export counts as one.
    """
    if not path.is_file():
        return
    with path.open("rb") as stream:
        lines = stream.read(_CHUNK_SIZE).replace(b"\0", b"").splitlines() or [b""]
    is_data = b"origin" not in lines[0].split(b",") and sum(map(bool, map(_NUMERIC_ROW.search, lines))) > 1
    sources = json.dumps([result.record.device, result.record.settings], default=str, ensure_ascii=False)
    if is_data or re.search(rf'["/\\]{re.escape(path.name)}[" :]', sources, re.IGNORECASE):
        raise RunFileError(
            f"{path} already exists and may be an input of this run, so it is never overwritten, even with "
            "--force; choose another name with --out."
        )


def write_csv(result: Result, stream: TextIO, array: str | None = None) -> None:
    """Write the result's data table, or the stored `array` with a row per value, with an origin column."""
    columns, rows = _split_intervals(result.data_table()) if array is None else _tabulate_array(result, array)
    origin = [] if "origin" in columns else [_format_field(result.origin)]
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow([*map(_format_field, columns), *(["origin"] if origin else [])])
    writer.writerows([*map(_format_field, row), *origin] for row in rows)


def _format_field(cell: Any) -> Any:
    if isinstance(cell, np.generic):
        cell = cell.item()
    if isinstance(cell, float):
        return "" if math.isnan(cell) else cell
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    # The apostrophe prevents a spreadsheet from evaluating the text as a formula.
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell


def _split_intervals(table: Table) -> tuple[list[str], Iterable[Sequence[Any]]]:
    """Replace each column that holds intervals with three: the value, the lower and the upper bound."""
    indices = {index for row in table.rows for index, cell in enumerate(row) if isinstance(cell, Interval)}
    if not indices:
        return list(table.columns), table.rows

    def split_cell(index: int, cell: Any) -> tuple[Any, ...]:
        if isinstance(cell, Interval):
            return cell.value, cell.low, cell.high
        return (cell, None, None) if index in indices else (cell,)

    suffixes = [INTERVAL_SUFFIXES if index in indices else ("",) for index in range(len(table.columns))]
    columns = [name + suffix for index, name in enumerate(table.columns) for suffix in suffixes[index]]
    return columns, ([part for entry in enumerate(row) for part in split_cell(*entry)] for row in table.rows)


def _tabulate_array(result: Result, name: str) -> tuple[list[str], Iterator[Sequence[Any]]]:
    arrays = result.record.arrays
    if name not in arrays:
        raise build_unknown_name_error("array", name, arrays)
    flat, label = arrays[name].reshape(-1), result.record.labels[name]
    sizes = zip(label.dims, arrays[name].shape, strict=True)
    axes = [arrays[dim].tolist() if dim in arrays else range(size) for dim, size in sizes]
    chunks = (flat[start : start + _CHUNK_SIZE].tolist() for start in range(0, flat.size, _CHUNK_SIZE))
    pairs = zip(itertools.product(*axes), itertools.chain.from_iterable(chunks), strict=True)
    rows = ((*coordinates, value) for coordinates, value in pairs)
    return [*label.dims, name if label.unit == "1" else f"{name} ({label.unit})"], rows
