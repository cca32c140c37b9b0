"""The arrays of a characterisation, from files, data frames or arrays."""

import re
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.runfile.record import Input
from hwnoise.tabular.cells import get_time_scale, split_header, split_si_prefix
from hwnoise.tabular.reader import read_table

_PATTERNS = {
    "time": r"(.* )?(time|t)",
    "voltage": r"(.* )?(v\d?|voltage|volts?|bias)",
    "target": r"target.*",
    "pulse": r"(.* )?(number|index|count|#)|pulses?|steps?|n",
    "cycle": r"cycles?( .*)?|n",
    "group": r"cell|device|ramp|cycle|run",
}
"""The names of the columns that do not hold readings."""
_RESISTANCE_UNITS = ("\u03a9", "\u2126", "ohm", "ohms")
_MAX_PULSES = 20_000


@dataclass(frozen=True)
class _Column:
    name: str
    unit: str
    values: Array


class CellFiles:
    """Collects the arrays of several sources, with all readings in one `unit`."""

    def __init__(self, read_voltage: float | None, decimal: str | None, sheet: str | None) -> None:
        self._read_voltage, self._decimal, self._sheet = read_voltage, decimal, sheet
        self.arrays: dict[str, Input] = {}
        self.unit: str | None = None

    def _load_columns(self, role: str, source: Any) -> list[_Column]:
        if isinstance(source, str | PathLike):
            is_workbook = str(source).lower().endswith((".xlsx", ".xls"))
            source = read_table(source, decimal=self._decimal, sheet=self._sheet if is_workbook else None)
        try:
            frame = source if isinstance(source, pd.DataFrame) else pd.DataFrame(np.asarray(source, float))
        except ValueError, TypeError:
            raise InputError(
                f"{role} must be a path, a data frame or an array, not {source!r:.60}."
            ) from None
        columns = []
        for header, series in frame.items():
            name, unit = split_header(str(header))
            if series.dtype.kind not in "iuf" and re.fullmatch(_PATTERNS["group"], name):
                series = pd.Series(pd.factorize(series)[0])
            if series.dtype.kind in "iuf" and series.notna().any():
                columns.append(
                    _Column(name, frame.attrs.get("units", {}).get(header) or unit, series.to_numpy(float))
                )
                if np.isinf(columns[-1].values).any():
                    raise InputError(f"The column {header!r} of {role} holds an infinite value.")
        return columns

    def _pop_column(self, columns: list[_Column], kind: str) -> _Column | None:
        for index, column in enumerate(columns):
            has_unit = kind == "voltage" and split_si_prefix(column.unit)[1] == "V"
            if has_unit or re.fullmatch(_PATTERNS[kind], column.name):
                return columns.pop(index)
        return None

    def _pop_argument(self, role: str, columns: list[_Column], kind: str) -> _Column:
        """Remove the column of `kind`, which is the first if no column has a name."""
        is_unnamed = all(re.fullmatch(r"(column )?\d+", column.name) for column in columns)
        if column := self._pop_column(columns, kind) or (columns.pop(0) if columns and is_unnamed else None):
            return column
        raise InputError(
            f"{role} needs a {kind} column, but has "
            f"{', '.join(repr(item.name) for item in columns) or 'no numbers'}."
        )

    def _convert_readings(self, role: str, columns: list[_Column]) -> Array:
        """Return [column, row] in siemens, or as currents or plain numbers if they cannot be converted."""
        if not columns:
            raise InputError(f"{role} has no column of readings.")
        rows = []
        for column in columns:
            scale, unit = split_si_prefix(column.unit)
            values = column.values * scale
            if unit in _RESISTANCE_UNITS or unit.lower() in _RESISTANCE_UNITS:
                if (values <= 0).any():
                    raise InputError(
                        f"The resistance in {role} must be positive, but is {np.nanmin(values):g} ohms."
                    )
                values, unit = 1 / values, "S"
            elif unit == "A":
                values, unit = (
                    (np.abs(values / self._read_voltage), "S")
                    if self._read_voltage
                    else (np.abs(values), "A")
                )
            if (unit := unit or "1") not in ("S", "A", "1"):
                raise InputError(
                    f"The column {column.name!r} of {role} is in {unit}, expected S, A or ohms; remove it."
                )
            if self.unit not in (None, unit):
                raise InputError(
                    f"The column {column.name!r} of {role} has the unit {unit}, not {self.unit}; "
                    "state every unit in its header, and pass read_voltage for currents."
                )
            self.unit = unit
            rows.append(values)
        return np.array(rows)

    def _split_groups(self, values: Array, group: _Column | None) -> Array:
        """Return one row per column, or per value of `group` in a long table, padded with NaN."""
        if group is None:
            return values
        series = [part for row in values for _, part in pd.Series(row).groupby(group.values, sort=False)]
        return np.asarray(pd.DataFrame([part.to_numpy() for part in series]).to_numpy(float))

    def add_ramps(self, role: str, source: Any) -> None:
        columns = self._load_columns(role, source)
        group = self._pop_column(columns, "group")
        for kind in ("pulse", "time", "voltage"):
            self._pop_column(columns, kind)
        columns = [item for item in columns if len(columns) == 1 or not (np.diff(item.values) == 1).all()]
        ramps = self._split_groups(self._convert_readings(role, columns), group)
        if ramps.shape[1] > _MAX_PULSES:
            raise InputError(
                f"A ramp of {role} has {ramps.shape[1]:,} readings; the limit is {_MAX_PULSES:,}."
            )
        self.arrays[role] = Input(ramps, (f"{role}_ramp", f"{role}_pulse"), self.unit or "1")

    def add_loops(self, role: str, source: Any) -> None:
        columns = self._load_columns(role, source)
        voltage = self._pop_argument(role, columns, "voltage")
        for kind in ("pulse", "time", "group"):
            self._pop_column(columns, kind)
        columns = [column for column in columns if split_si_prefix(column.unit)[1] == "A"] or [
            column for column in columns if not column.unit
        ]
        if not columns or not self._read_voltage:
            raise InputError(
                "iv needs read_voltage, the volts of a full-scale input."
                if columns
                else "iv has no column of currents."
            )
        volts, *currents = (item.values * split_si_prefix(item.unit)[0] for item in (voltage, *columns))
        self.arrays["iv_voltage"] = Input(volts, ("iv_point",), "V")
        self.arrays["iv"] = Input(np.array(currents), ("iv_loop", "iv_point"), "A")

    def add_retention(self, role: str, source: Any) -> None:
        columns = self._load_columns(role, source)
        time, group = self._pop_argument(role, columns, "time"), self._pop_column(columns, "group")
        self._pop_column(columns, "target")
        if (scale := get_time_scale(time.unit)) is None:
            raise InputError(f"The time of {role} is in {time.unit}; convert it to seconds.")
        if not (time.values >= 0).all():
            raise InputError(f"Each row of {role} needs a time since programming of zero or more.")
        order = np.argsort(time.values, kind="stable")
        group = group and _Column(group.name, "", group.values[order])
        values = self._convert_readings(role, columns)[:, order]
        times = np.broadcast_to(time.values[order] * scale, values.shape)
        dims = ("retention_cell", "retention_step")
        self.arrays["retention"] = Input(self._split_groups(values, group), dims, self.unit or "1")
        self.arrays["retention_time"] = Input(self._split_groups(times, group), dims, "s")

    def add_endurance(self, role: str, source: Any) -> None:
        columns = self._load_columns(role, source)
        cycles = self._pop_argument(role, columns, "cycle").values
        self._pop_column(columns, "group")
        if len(columns) != 2 or not (cycles >= 0).all():
            raise InputError(
                f"{role} needs a cycle count of zero or more in each row, "
                f"and two columns for the two states, not {len(columns)}."
            )
        order = np.argsort(cycles, kind="stable")
        self.arrays["cycle"] = Input(cycles[order], ("endurance_step",))
        for name, values in zip(
            ("low", "high"), sorted(self._convert_readings(role, columns), key=np.nanmean), strict=True
        ):
            self.arrays[f"endurance_{name}"] = Input(
                values[None, order], ("endurance_cell", "endurance_step"), self.unit or "1"
            )

    def add_programming(self, role: str, source: Any) -> None:
        columns = self._load_columns(role, source)
        target = self._pop_argument(role, columns, "target")
        self._pop_column(columns, "group")
        if len(columns) != 1:
            raise InputError(
                f"{role} needs one column of stored values in addition to the target, not {len(columns)}."
            )
        pairs = self._convert_readings(role, [target, *columns])
        if not (is_complete := np.isfinite(pairs).all(axis=0)).any():
            raise InputError(f"{role} has no row with both a target and a stored value.")
        for name, values in zip(("target", "stored"), pairs[:, is_complete], strict=True):
            self.arrays[name] = Input(values, ("write",), self.unit or "1")

    def estimate_range(self) -> tuple[float, float]:
        """Return the readings at the levels 0 and 1: the range of the targets, or that of all readings."""
        if "target" in self.arrays and np.ptp(targets := self.arrays["target"].values):
            return float(targets.min()), float(targets.max())
        names = ("potentiation", "depression", "retention", "endurance_low", "endurance_high", "stored")
        if not (parts := [self.arrays[name].values.ravel() for name in names if name in self.arrays]):
            return 0.0, 1.0
        low, high = np.nanmin(values := np.concatenate(parts)), np.nanmax(values)
        if "potentiation" in self.arrays or "depression" in self.arrays:
            margin = 0.05 * (high - low)  # other ramps start and end slightly outside these
            low, high = max(low - margin, min(low, 0.0)), high + margin
        else:
            low = min(low, 0.0)
        if not low < high:
            raise InputError(f"Every reading is {high:g}, so there is no range of conductance.")
        return float(low), float(high)
