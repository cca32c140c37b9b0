"""`calibrate_file`: calibration from the readings in one or more files."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from hwnoise.calibration.acquisition.captures import parse_drives
from hwnoise.calibration.acquisition.file_columns import Columns, extract_columns
from hwnoise.calibration.channels.result import ChannelCalibration
from hwnoise.calibration.channels.stack_file import calibrate_frames, is_frame_stack
from hwnoise.calibration.results.file_calibration import FileCalibration, convert_decibels
from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.neurons import OVERLOAD_THRESHOLD
from hwnoise.runfile.log import OutPath, check_storage_capacity
from hwnoise.runfile.record import Input
from hwnoise.tabular.cells import split_si_prefix
from hwnoise.tabular.columns import FileTable
from hwnoise.tabular.reader import FilePath

_LINEAR_UNITS = {"dBm": "mW", "dB": "1"}
_OHM_UNITS = ("\u03a9", "\u2126", "Ohm", "Ohms", "ohm", "ohms")


def calibrate_file(
    files: FilePath | Sequence[FilePath],
    *,
    drive: str | None = None,
    response: str | None = None,
    drives: Sequence[float] | None = None,
    dark: float | None = None,
    level: float | None = None,
    interval: float | None = None,
    layout: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    binning: int | None = None,
    out: OutPath = None,
) -> FileCalibration | ChannelCalibration:
    """Fit the transfer curve and the noise to readings that an instrument has exported.

    A file may hold single readings, statistics per level, the programmed values of synapses, or a stack of
    frames, which is passed to `calibrate_frames`. Readings in decibels are converted to linear power.

    Parameters
    ----------
    files : str, path-like or a sequence of them
        One or more files in any format that `read_table` accepts.
    drive, response : str, optional
        The names of these columns. They are needed only if the headers are ambiguous.
    drives : sequence of float, optional
        The drive of each file, for captures without a drive column, or of each frame of a stack. By default a
        capture's drive is read from its file name, such as `drive_-0.25V.csv`.
    dark : float, optional
        The response with the source off, in the unit of the file. By default it is the response at zero drive
        or else 0, and a note says which. If the readings contradict both, it is required.
    level : float, optional
        A drive, in the unit of the file. Only the readings at this drive are used.
    interval : float, optional
        The time between readings, in seconds. By default it is taken from the file.
    layout : {"parallel", "multiplexed"}, optional
        The layout of the twin's neurons. The default is multiplexed if consecutive readings mix, and
        otherwise parallel.
    decimal : {".", ","}, optional
        The decimal mark of a text file. It is needed only if the file is ambiguous.
    sheet : str, optional
        The worksheet of a workbook. It is needed only if several sheets contain numbers.
    binning : int, optional
        For a stack of frames: the number of pixel rows and columns that form one channel.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    FileCalibration or ChannelCalibration
        The terms `d_a`, `d_s` and `d_m` in the units of the file, and a `verdict`. Its `save` method writes
        the twin.

    Raises
    ------
    InputError
        If a file cannot be read, its columns are ambiguous, or its readings cannot be fitted.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> drive = np.random.default_rng(0).choice(np.linspace(-1, 1, 9), 4000)
    >>> response = hw.open_device("linear", d_a=1e-4, seed=1).neurons.respond(drive)
    >>> np.savetxt("scope.csv", np.c_[drive, response], delimiter=",", header="drive,response", comments="")
    >>> round(hw.calibrate_file("scope.csv", dark=0).d_a.value, 4)
    0.0001
    """
    if hasattr(files, "shape"):
        raise InputError(
            f"calibrate_file takes file paths, but files is of the type {type(files).__name__}; "
            "pass columns or arrays to fit_noise."
        )
    if not (paths := [Path(file) for file in ([files] if isinstance(files, str | PathLike) else files)]):
        raise InputError("files is empty; calibrate_file needs at least one path.")
    path, count = Counter(path.resolve() for path in paths).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path.name} is listed {count} times, but its readings can count only once.")
    if len(paths) == 1 and (binning is not None or is_frame_stack(paths[0], drive, response, drives)):
        options = {"level": level, "layout": layout, "decimal": decimal, "sheet": sheet}
        if names := [name for name, value in options.items() if value is not None]:
            raise InputError(f"{names[0]} does not apply to the frame stack {paths[0].name}.")
        return calibrate_frames(
            paths[0],
            drives,
            drive=drive,
            response=response,
            dark=dark,
            binning=1 if binning is None else binning,
            interval=interval,
            out=out,
        )
    if binning is not None:
        raise InputError(f"binning={binning} needs one frame stack, not {len(paths)} files.")
    if drives is not None and (drive is not None or validate_array("drives", drives).shape != (len(paths),)):
        raise InputError(f"drives needs one number for each of the {len(paths)} files, and no drive column.")
    check_storage_capacity(0, out)
    parts, notes, is_single_file = [], list[str](), len(paths) == 1
    file_drives = None if drives is None else ([float(value) for value in drives], "")
    for index, path in enumerate(paths):
        table = FileTable(path, decimal, sheet)
        part = extract_columns(
            table, drive, response, has_drives=drives is not None, is_single_file=is_single_file
        )
        notes += [f"{path.name}: {note}" for note in table.frame.attrs["remarks"]]
        if "drive" not in part and "target" not in part:
            values, unit = file_drives = file_drives or _parse_file_drives(paths, notes)
            part = {"drive": (np.full(len(table.frame), values[index]), unit)} | part
        parts.append(_drop_incomplete_rows(table, part, notes))
        if interval is None and "drive" in part and "response" in part:
            interval = table.estimate_interval()
        del table, part
    columns = _concatenate_files(parts, paths)
    del parts
    dark = _linearise_units(columns, dark, notes)
    if level is not None:
        columns = _select_level(columns, level)
    name = paths[0].name + ("" if is_single_file else f" and {len(paths) - 1} more")
    return FileCalibration.from_columns(
        name, columns, dark=dark, interval=interval, layout=layout, remarks=notes, out=out
    )


def _parse_file_drives(paths: list[Path], notes: list[str]) -> tuple[list[float], str]:
    """Return the drives and their unit from the file names, or if all are equal, the directory names."""
    stems = [re.sub(r"(\.[A-Za-z]\w*)+$", "", path.name) for path in paths]
    if len(set(stems)) == 1:
        stems = [path.resolve().parent.name for path in paths]
    if (parsed := parse_drives(stems, may_be_numbered=True)) is None:
        raise InputError(
            "The files have no drive column, and their names do not state a drive as drive_-0.25V.csv does; "
            "specify one per file with --drives (drives= in Python)."
        )
    notes.append(f"The drives, {min(parsed[0]):g} to {max(parsed[0]):g}, are parsed from the file names.")
    return parsed


def _linearise_units(columns: dict[str, Input], dark: float | None, notes: list[str]) -> float | None:
    """Convert decibels and synapse resistances in place, and return `dark` in the new unit.

    Noise is additive in power, not in decibels, and a weight is a conductance.
    """
    unit = columns["mean" if "mean" in columns else "response"].unit
    scale, base = split_si_prefix(unit)

    def convert_values(values: Array) -> Array:
        return convert_decibels(values) if unit in _LINEAR_UNITS else 1 / (scale * values)

    if "target" in columns and base in _OHM_UNITS:
        if (minimum := min(columns[role].values.min() for role in ("target", "response"))) <= 0:
            raise InputError(f"A resistance must be positive, not {minimum:g} {unit}.")
    elif unit not in _LINEAR_UNITS:
        return dark
    if "mean" in columns:
        raise InputError(f"Statistics in {unit} do not determine the noise; use readings, or a linear unit.")
    new_unit = _LINEAR_UNITS.get(unit, "S")
    for role in columns.keys() & {"target", "response"}:
        columns[role] = replace(columns[role], values=convert_values(columns[role].values), unit=new_unit)
    notes.append(f"The readings were converted from {unit} to {'a ratio' if new_unit == '1' else new_unit}.")
    return None if dark is None else float(convert_values(validate_array("dark", dark)))


def _drop_incomplete_rows(table: FileTable, columns: Columns, notes: list[str]) -> Columns:
    """Drop the rows with a missing value. An overloaded response remains, so that its level is flagged."""
    is_complete = np.ones(row_count := len(next(iter(columns.values()))[0]), bool)
    for role, (values, _) in columns.items():
        if role in ("response", "mean", "variance") and "drive" in columns:
            is_complete &= ~np.isnan(values)
        else:
            is_complete &= (values > -OVERLOAD_THRESHOLD) & (values < OVERLOAD_THRESHOLD)
    if is_complete.all():
        return columns
    if not is_complete.any():
        raise InputError(f"No row of {table.name} has a number in every required column.")
    counts = f"{row_count - np.count_nonzero(is_complete):,} of {row_count:,}"
    if row_count == len(table.frame):
        counts += f", the first in {table.format_location(is_complete.argmin())}"
    notes.append(f"{table.name}: Rows with a missing value were dropped: {counts}.")
    logging.getLogger("hwnoise").warning(notes[-1])
    return {role: (values[is_complete], unit) for role, (values, unit) in columns.items()}


def _concatenate_files(parts: list[Columns], paths: list[Path]) -> dict[str, Input]:
    first, columns = parts[0], {}
    for path, part in zip(paths, parts, strict=True):
        if part.keys() != first.keys():
            raise InputError(f"{path.name} has the columns {list(part)}, but {paths[0].name} {list(first)}.")
    for role in first:
        units = list(dict.fromkeys(part[role][1] for part in parts if part[role][1])) or ["1"]
        if len(units) > 1:
            raise InputError(f"The files have different units for the {role}: {', '.join(units)}.")
        values = first[role][0] if len(parts) == 1 else np.concatenate([part[role][0] for part in parts])
        columns[role] = Input(values, ("row",), units[0])
    return columns


def _select_level(columns: dict[str, Input], level: float) -> dict[str, Input]:
    if "drive" not in columns or "response" not in columns:
        raise InputError(f"level={level} requires individual neuron readings, with a drive and a response.")
    drives = columns["drive"].values
    if not (mask := np.isclose(drives, level, rtol=1e-6, atol=0)).any():
        nearest = drives[np.argmin(np.abs(drives - level))]
        raise InputError(f"No reading has the drive {level:g}; the nearest is {nearest:g}.")
    return {role: replace(column, values=column.values[mask]) for role, column in columns.items()}
