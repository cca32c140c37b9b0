"""Extraction of calibration columns from a table.

The supported forms are one row per reading, one row per level, one capture per level, and synapse readings.
"""

import re

import numpy as np

from hwnoise.calibration.acquisition.captures import parse_drives
from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.tabular.cells import split_header, split_si_prefix
from hwnoise.tabular.columns import FileTable

type Columns = dict[str, tuple[Array, str]]
"""The values and unit of each role."""


def extract_columns(
    table: FileTable, drive: str | None, response: str | None, *, has_drives: bool, is_single_file: bool
) -> Columns:
    """Return the columns of `table` by role. A capture of one level has only a response.

    `drive` and `response` are the user's column names. `has_drives` means that the user supplied one drive
    per file.
    """
    target, cell = table.find_column("target"), table.find_column("cell")
    drive = None if has_drives else table.find_column("drive", drive)
    is_synapse = target is not None and drive in (None, target)
    if target and is_synapse and (columns := _extract_synapse_readings(table, target, cell, response)):
        return columns
    if drive and cell not in (None, drive) and table.frame.groupby(drive)[cell].nunique().max() > 1:
        raise InputError(
            f"{table.name} has more than one {cell} at a drive, and their mismatch would be fitted as noise; "
            "keep the rows of one."
        )
    if not has_drives:
        # In traces of several cells without a drive column, each cell is a level.
        drive = drive or cell
        if columns := _extract_level_statistics(table, drive, response):
            return columns
        if not response and (columns := _extract_wide_format(table, drive)):
            return columns
    knows_drive = drive or has_drives or not is_single_file
    response = table.find_column("response", response, exclude=drive)
    if response is None and knows_drive and (response := table.find_remaining_column([drive])) and drive:
        table.frame.attrs["remarks"].append(f"The only other column, {response!r}, is used as the response.")
    if response is None or not knows_drive:
        resolved = {"--drive": knows_drive or (is_synapse and not response), "--response": response}
        options = " and ".join(option for option, value in resolved.items() if not value)
        numeric = table.numeric_columns
        is_unnamed = len(numeric) > 3 and all(name.startswith("column ") for name in numeric)
        hint = " If its first row contains the drives, write them with their unit, as in 0.25 V." * is_unnamed
        raise InputError(
            f"Cannot identify the columns of {table.name}; specify {options}, "
            f"choosing from {table.format_columns()}.{hint}"
        )
    if drive == response:
        raise InputError(f"The drive and the response are both the column {drive!r} of {table.name}.")
    columns = {"drive": (_forward_fill(table.get_values(drive)), table.get_unit(drive))} if drive else {}
    return columns | {"response": (table.get_values(response), table.get_unit(response))}


def _forward_fill(drives: Array) -> Array:
    """Fill a column that states each drive only in the first row of its block, so is at least half empty."""
    is_empty = np.isnan(drives)
    if is_empty[0] or 2 * np.count_nonzero(is_empty) < len(drives):
        return drives
    return np.asarray(drives[~is_empty][np.cumsum(~is_empty) - 1])


def _compute_unit_factor(table: FileTable, column: str, reference: str, power: int = 1) -> float:
    """Return the factor that converts `column` to the unit of the column `reference`, raised to `power`."""
    unit, reference_unit = table.get_unit(column), table.get_unit(reference)
    scale, base = split_si_prefix(re.sub(r"\^?[2²]$", "", unit) if power == 2 else unit)
    reference_scale, reference_base = split_si_prefix(reference_unit)
    is_relative = unit == "%" != reference_unit or re.match(r"rel(ative)?\b", split_header(column)[0])
    if is_relative or (unit and reference_unit and base != reference_base):
        raise InputError(
            f"In {table.name}, {column!r} must be in the same unit as {reference!r}, "
            f"but their units are {unit or 'relative'} and {reference_unit or 'unstated'}."
        )
    return (scale / reference_scale) ** power if unit and reference_unit else 1.0


def _extract_synapse_readings(
    table: FileTable, target: str, cell: str | None, response: str | None
) -> Columns:
    """Return the target, time and response in the target's unit, or {} if there is no response column."""
    response = table.find_column("response", response) or table.find_remaining_column([target, cell])
    if response is None:
        return {}
    seconds = table.get_seconds(table.time_columns[0]) if table.time_columns else np.zeros(len(table.frame))
    values = table.get_values(response) * _compute_unit_factor(table, response, target)
    unit = table.get_unit(target) or table.get_unit(response)
    return {"target": (table.get_values(target), unit), "time": (seconds, "s"), "response": (values, unit)}


def _extract_level_statistics(table: FileTable, drive: str | None, response: str | None) -> Columns:
    """Return the drive, mean, variance and count of a table with one row per level, or else {}."""
    mean = None if response is None else table.resolve_column(response)
    for statistic in ("variance", "std", "sem"):
        if dispersion := table.find_statistic(statistic, [drive, mean]):
            break
    else:
        return {}
    mean = mean or table.find_statistic("mean", [drive]) or table.find_column("response")
    count = table.find_statistic("count", [drive, mean])
    # An unnamed first column may be a row index.
    drive = drive or table.find_remaining_column([mean, dispersion, count, "column 1"])
    # Without a count, mostly repeated drives indicate readings next to another quantity's dispersion.
    if not (mean and drive) or (not count and 2 * table.frame[drive].nunique() < len(table.frame)):
        return {}
    if count is None:
        raise InputError(f"{table.name} has one row per level but no count column to weight its variances.")
    values, counts = table.get_values(dispersion), table.get_values(count)
    for name, is_invalid, requirement in (
        (dispersion, values < 0, "cannot be negative"),
        (count, (counts < 1) | (counts % 1 > 0), "must be a positive integer"),
    ):
        if is_invalid.any():
            row = is_invalid.argmax()
            location, value = table.format_location(row), table.get_values(name)[row]
            raise InputError(f"The {name} in {location} of {table.name} {requirement}, but is {value:g}.")
    values = values * _compute_unit_factor(table, dispersion, mean, 2 if statistic == "variance" else 1)
    variances = values if statistic == "variance" else values**2 * (counts if statistic == "sem" else 1)
    drives, means = ((table.get_values(name), table.get_unit(name)) for name in (drive, mean))
    return {"drive": drives, "mean": means, "variance": (variances, ""), "count": (counts, "")}


def _extract_wide_format(table: FileTable, drive: str | None) -> Columns:
    """Return readings stored as one row per level, or one column per level named by its drive; else {}."""
    if drive:
        if len(names := table.find_repeat_columns()) < 2 or not table.frame[drive].is_unique:
            return {}
        drives, drive_unit = table.get_values(drive).tolist(), table.get_unit(drive)
        captures, unit = list(table.frame[names].to_numpy()), table.get_unit(names[0])
    else:
        numeric = table.numeric_columns
        names = [name for name in numeric if re.search(r"\d", name) and not name.startswith("column ")]
        parsed = len(names) >= max(2, len(numeric) - 1) and parse_drives(names, may_be_numbered=False)
        if not parsed:
            return {}
        drives, drive_unit = parsed
        captures, unit = [table.get_values(name) for name in names], table.get_unit(names[0])
        # In the header "250 mV", the unit belongs to the drive.
        unit = "" if split_si_prefix(unit)[1] == drive_unit else unit
    # Shorter captures are padded with empty cells.
    captures = [capture[: len(np.trim_zeros(~np.isnan(capture), "b"))] for capture in captures]
    drive_values = np.repeat(drives, [len(capture) for capture in captures])
    return {"drive": (drive_values, drive_unit), "response": (np.concatenate(captures), unit)}
