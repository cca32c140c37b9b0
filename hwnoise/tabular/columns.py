"""Look-up of a table's columns by name or by role."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.formatting import format_list
from hwnoise.core.types import Array
from hwnoise.tabular.cells import get_time_scale, split_header
from hwnoise.tabular.reader import FilePath, read_indexed_table

_ROLE_NAMES = {
    "drive": ("drive", "input", "level", "setpoint"),
    "cell": ("cell", "neuron"),
    "response": ("response", "output", "reading", "conductance", "stored", "transmission"),
    "target": ("target",),
    "time": ("time", "t", "timestamp", "elapsed time", "x-axis", "x value"),
    "index": ("index", "x", "sample", "samples", "sequence", "segment", "record"),
}
"""The column names that denote each role, in order of precedence."""
_STATISTIC_PATTERNS = {
    "sem": r"sem|se|stderr|(std|standard) err(or)?",
    "variance": r"var(iance)?",
    "std": r"std(d?ev)?|sd|sigma|\u03c3|dev(iation)?",
    "mean": r"mean|average|avg",
    "count": r"counts?|n|repeats|readings|samples",
}
"""Words that mark a column as a per-level statistic anywhere in its header, in order of precedence."""
_REPEAT = re.compile(r"(r|y|rep(eat)?|run|trial|reading|response|meas(urement)?|sample)[ _#(]*\d+\b.*", re.I)
_MAX_LISTED_COLUMNS = 12
_MAX_TIMESTAMP_SECONDS = 1e11
"""A larger timestamp is in an unknown unit below one second."""


def normalise_query(query: str) -> str:
    """Return the name of a header that consists of `query` and a unit, as "8_V[V]" does for "8_V"."""
    return split_header(f"{query} [unit]")[0]


def _classify_statistic(column: str) -> str | None:
    words = re.sub(r"\W+", " ", split_header(column)[0])
    return next(
        (key for key, regex in _STATISTIC_PATTERNS.items() if re.search(rf"\b({regex})\b", words)), None
    )


class FileTable:
    """The table of one file, with column look-ups whose errors name the file and the line."""

    def __init__(
        self, path: FilePath, decimal: str | None, sheet: str | None, *, is_series: bool = False
    ) -> None:
        self.name, self.frame = Path(path).name, read_indexed_table(path, decimal, sheet, is_series=is_series)
        self.excluded: dict[str, str] = self.frame.attrs.get("excluded", {})
        """For each array of the file that is not a column, the reason."""
        self.columns: list[str] = list(self.frame.columns)
        self.numeric_columns = [name for name, dtype in self.frame.dtypes.items() if dtype.kind == "f"]
        # pandas would deep-copy `attrs`, which has the unit of every column, for each column that it returns.
        self._numbers = self.frame.copy(deep=False)
        self._numbers.attrs = {}
        self.time_columns = list(filter(self._is_time_column, self.numeric_columns))

    def get_unit(self, column: str) -> str:
        return str(self.frame.attrs["units"].get(column, ""))

    def get_values(self, column: str) -> Array:
        if column not in self.numeric_columns:
            row = self.frame[column].notna().argmax()
            cell = f"{self.format_location(row)} has {self.frame[column].iloc[row]!r}"
            raise InputError(f"The column {column!r} of {self.name} must be numeric, but {cell}.")
        return np.asarray(self._numbers[column].to_numpy())

    def get_seconds(self, column: str) -> Array:
        if (scale := get_time_scale(unit := self.get_unit(column))) is None:
            raise InputError(f"The column {column!r} of {self.name} is in {unit}; convert it to seconds.")
        return self.get_values(column) * scale

    def format_location(self, row: int | np.intp) -> str:
        """Return the file position, such as "line 12", of the table's 0-based `row`."""
        return f"{self.frame.index.name} {self.frame.index[row]:,}"

    def format_columns(self) -> str:
        """Return the column names for an error message, with the arrays whose shape excluded them."""
        names = format_list(list(map(repr, self.columns)), _MAX_LISTED_COLUMNS)
        excluded = "".join(f" ({name} {reason})" for name, reason in self.excluded.items())
        return names + excluded

    def resolve_column(self, query: str) -> str:
        """Return the column matching `query` by header (case and unit optional), number or substring."""
        self.reject_excluded(name for name in self.excluded if name == query)
        for matches in (
            [name for name in self.columns if name == query],
            [name for name in self.columns if name.casefold() == query.strip().casefold()],
            self._match_name(normalise_query(query)),
            self._match_name(split_header(query)[0]),
            self._match_name(f"column {query}"),
            [name for name in self.columns if not query.isdigit() and query.casefold() in name.casefold()],
        ):
            if matches:
                return self._require_unique(matches, repr(query))
        raise InputError(f"{self.name} has no column {query!r}; its columns are {self.format_columns()}.")

    def find_column(self, role: str, query: str | None = None, exclude: str | None = None) -> str | None:
        """Return the column that `query` denotes, or by default the one with a standard name for `role`."""
        if query is not None:
            return self.resolve_column(str(query))
        groups = [[item for item in self._match_name(name) if item != exclude] for name in _ROLE_NAMES[role]]
        # A text column has the lowest precedence, but is returned so that `get_values` names it in its error.
        groups = sorted(filter(None, groups), key=lambda group: group[0] not in self.numeric_columns)
        if not groups and role == "response":
            self.reject_excluded(name for name in self.excluded if split_header(name)[0] in _ROLE_NAMES[role])
        return self._require_unique(groups[0], f"the {role}") if groups else None

    def reject_excluded(self, names: Iterable[str]) -> None:
        """Raise `InputError` for the first of `names`, so that no other column is used in its stead."""
        for name in names:
            raise InputError(f"In {self.name}, the array {name!r} {self.excluded[name]}.")

    def find_statistic(self, role: str, exclude: Collection[str | None]) -> str | None:
        matches = [name for name in self.columns if name not in exclude and _classify_statistic(name) == role]
        return self._require_unique(matches, f"the {role}") if matches else None

    def find_repeat_columns(self) -> list[str]:
        """Return the columns with names such as "reading 1" and "reading 2"."""
        return list(filter(_REPEAT.fullmatch, self.numeric_columns))

    def find_remaining_column(self, exclude: Collection[str | None]) -> str | None:
        """Return the only numeric column that is not a time, an index or in `exclude`; otherwise None."""
        self.reject_excluded(self.frame.attrs.get("complex_arrays", ()))
        indices = [match for name in _ROLE_NAMES["index"] for match in self._match_name(name)]
        excluded = {*exclude, *indices, *self.time_columns}
        names = [name for name in self.numeric_columns if name not in excluded]
        # A capture without a header has the time in its first column.
        if len(names) == 2 and names[0].startswith("column "):
            return names[1] if (np.diff(self.get_values(names[0])) > 0).all() else None
        return names[0] if len(names) == 1 else None

    def estimate_interval(self) -> float | None:
        """Return the seconds between rows, from a time column or else from the file's settings."""
        for column in self.time_columns:
            times, scale = self.get_values(column)[:100_000], get_time_scale(self.get_unit(column))
            steps = np.diff(times := times[np.isfinite(times)])
            # Timestamps mostly increase, unlike a temperature T or an exposure time.
            is_clock = np.count_nonzero(steps > 0) > 2 * np.count_nonzero(steps < 0)
            if scale and is_clock and times[0] * scale < _MAX_TIMESTAMP_SECONDS:
                # Rounded timestamps may repeat, so zero steps count. Pauses between captures are excluded.
                regular_steps = steps[(steps >= 0) & (steps < 3 * np.median(steps[steps > 0]))]
                return float(f"{regular_steps.mean() * scale:.6g}")
        return self.frame.attrs["sample_interval"]  # type: ignore[no-any-return]

    def _is_time_column(self, column: str) -> bool:
        name, unit = split_header(column)[0], self.get_unit(column)
        # An upper-case S is siemens, unless the name denotes a time.
        has_time_unit = bool(unit.islower() and get_time_scale(unit))
        return name in _ROLE_NAMES["time"] or name.endswith(" time") or has_time_unit

    def _match_name(self, name: str) -> list[str]:
        """Return the columns called `name`, ignoring case, the unit and a duplicate's ".1" suffix."""
        return [column for column in self.columns if split_header(re.sub(r"\.\d+$", "", column))[0] == name]

    def _require_unique(self, matches: list[str], description: str) -> str:
        if len(matches) > 1:
            choices = " or ".join(map(repr, matches[:_MAX_LISTED_COLUMNS]))
            raise InputError(
                f"In {self.name}, {description} could be {choices}; "
                "specify one full header, or rename the other column."
            )
        return matches[0]
