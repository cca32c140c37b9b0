"""The named arrays or columns of one file, and their look-up by name, pattern or role."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.neurons import OVERLOAD_THRESHOLD
from hwnoise.experiments.esn.tasks.series_file import check_dropped_rows, check_step_columns, find_timestamps
from hwnoise.experiments.recordings.result import format_names
from hwnoise.tabular.arrays import is_array_file, read_arrays
from hwnoise.tabular.cells import split_header
from hwnoise.tabular.columns import FileTable, normalise_query

type Query = str | int | Sequence[str | int]

_ROLE_PATTERNS = {
    "inputs": re.compile(r"(inputs?|drives?|stimul(us|i))( .*|\d+)?|(u|v?in) ?\d*"),
    "states": re.compile(r"(reservoir )?(states?|nodes?)( .*|\d+)?"),
    "targets": re.compile(r"targets?( .*|\d+)?"),
    "index": re.compile(
        r"(index|steps?|samples?|rows?|iteration|repeat|sequence|unnamed.*|time|timestamp|t)"
    ),
}


class Channels:
    """The numeric content of a file. A table's columns are one-dimensional arrays."""

    def __init__(self, path: Path, decimal: str | None, sheet: str | None, *, as_table: bool = False) -> None:
        self.name, self._path = path.name, path
        self.table: FileTable | None = None
        self.notes: list[str] = []
        self.unreadable: dict[str, str] = {}
        self.arrays: dict[str, Array]
        if is_array_file(path) and not as_table:
            arrays = read_arrays(path)
            self.arrays, self.units, self.step_time = arrays, arrays.units, arrays.sample_interval
            self.unreadable = arrays.unreadable
        else:
            table = self.table = FileTable(path, decimal, sheet, is_series=True)
            self.arrays = {name: table.get_values(name) for name in table.numeric_columns}
            self.units = {name: table.get_unit(name) for name in self.arrays}
            self.step_time, self.notes = table.estimate_interval(), list(table.frame.attrs["remarks"])

    def list_signals(self, exclude: Collection[str] = ()) -> list[str]:
        """Return the names that hold values, and that are neither a time nor an index."""
        excluded = {*exclude, *self.find_role("index"), *(self.table.time_columns if self.table else ())}
        # A column of numbers with one mistyped cell is text, and must not vanish from the states.
        names = [n for n in self.table.columns if self._has_numbers(n)] if self.table else self.arrays
        return [name for name in names if name not in excluded and not self._is_empty(name)]

    def _has_numbers(self, column: str) -> bool:
        assert self.table is not None
        if column in self.arrays:
            return True
        # Negative numbers may be written as `1.2-` or `(1.2)`.
        cells = self.table.frame[column].astype(str).str.replace(",", ".").str.strip("()- ")
        return bool(pd.to_numeric(cells, errors="coerce").notna().mean() > 0.5)

    def find_role(self, role: str) -> list[str]:
        """Return the names that are conventional for `role`."""
        names = self.table.columns if self.table else [*self.arrays, *self.unreadable]
        stems = {name: split_header(unicodedata.normalize("NFKC", name))[0] for name in names}
        return [name for name, stem in stems.items() if _ROLE_PATTERNS[role].fullmatch(stem)]

    def resolve_names(self, query: Query, exclude: Collection[str] = ()) -> list[str]:
        """Return the names that `query` denotes. A `*` matches any text, but no name in `exclude`."""
        queries = [query] if isinstance(query, str | int) else query
        names = [name for entry in queries for name in self._resolve_query(str(entry), exclude)]
        if not names:
            raise InputError(f"The list of columns to read from {self.name} is empty.")
        if (duplicate := Counter(names).most_common(1)[0])[1] > 1:
            raise InputError(f"The column {duplicate[0]!r} of {self.name} is selected {duplicate[1]} times.")
        return names

    def _resolve_query(self, query: str, exclude: Collection[str]) -> list[str]:
        if query in self.arrays or query in self.unreadable:
            return [query]
        if "*" in query:
            # Brackets are literal, unlike in a shell pattern, because they enclose units.
            pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+", query))), re.IGNORECASE)
            names = list(filter(pattern.fullmatch, self.list_signals(exclude)))
        elif self.table and query.isdecimal() and query not in self.table.columns:
            names = self.table.columns[int(query) - 1 : int(query)]
        elif self.table:
            names = [self.table.resolve_column(query)]
        else:
            stems = {name: split_header(name)[0] for name in self.arrays}
            names = [name for name, stem in stems.items() if stem == normalise_query(query)]
            names = names or [name for name, stem in stems.items() if stem == split_header(query)[0]]
            if len(names) > 1:
                raise InputError(f"In {self.name}, {query!r} could be any of {format_names(names)}.")
        if not names:
            raise InputError(f"Nothing in {self.name} matches {query!r}; it has {self.format_candidates()}.")
        return names

    def format_candidates(self, names: Sequence[str] | None = None) -> str:
        names = self.list_signals() if names is None else names
        labels = [name if self.table else f"{name} {self.arrays[name].shape}" for name in names]
        return format_names(labels, max_count=40) or "no numeric column"

    def get_shape(self, name: str) -> tuple[int, ...]:
        return (len(self.table.frame),) if self.table else self.arrays[name].shape

    def _is_empty(self, name: str) -> bool:
        values = self.arrays.get(name, np.zeros(1))
        return bool(np.isnan(values.flat[0]) and np.isnan(values).all())

    def check_rows(self) -> None:
        """Reject a table whose rows are not consecutive steps, oldest first."""
        if (table := self.table) is None or len(table.frame) < 2:
            return
        check_step_columns(table)
        check_dropped_rows(table, self._path)
        # Steps of real recordings pause irregularly, so only their order is checked.
        if (timestamps := find_timestamps(table)) and (is_reversed := np.diff(timestamps[1]) < 0).any():
            location = table.format_location(is_reversed.argmax() + 1)
            raise InputError(
                f"In {self.name}, {timestamps[0]!r} runs backwards at {location}; a recording needs one row "
                "per step, oldest first."
            )

    def get_raw_values(self, name: str) -> Array:
        if name in self.unreadable:
            raise InputError(f"In {self.name}, the array {name!r} {self.unreadable[name]}.")
        return self.table.get_values(name) if self.table else self.arrays[name]

    def get_values(self, name: str) -> Array:
        """Return an array, after checking that no value is missing or overloaded."""
        values = self.get_raw_values(name)
        if not -OVERLOAD_THRESHOLD < float(values.min()) <= float(values.max()) < OVERLOAD_THRESHOLD:
            flat_index = np.argmin(np.abs(values, dtype=np.float64) < OVERLOAD_THRESHOLD)
            index = tuple(map(int, np.unravel_index(flat_index, values.shape)))
            location = self.table.format_location(index[0]) if self.table else f"index {index}"
            defect = "is missing" if np.isnan(values[index]) else f"is overloaded ({values[index]:g})"
            raise InputError(
                f"In {self.name}, {name!r} {defect} at {location}; a recording needs every step."
            )
        return values
