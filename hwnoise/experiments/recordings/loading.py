"""`load_recording`: a recording from a table, a file of arrays, a run file or a directory of scans."""

import math
import reprlib
from collections import Counter
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, cast

from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.experiments.recordings.channels import Channels, Query
from hwnoise.experiments.recordings.columns import (
    Columns,
    build_columns,
    concatenate_columns,
    orient_inputs,
    read_input_file,
    read_inputs,
)
from hwnoise.experiments.recordings.recording import Recording
from hwnoise.experiments.recordings.repeats import join_repeats
from hwnoise.experiments.recordings.result import format_names
from hwnoise.experiments.recordings.scans import Scans, label_columns, list_scans
from hwnoise.tabular.arrays import FilePath
from hwnoise.tabular.binary import is_run_file

_MIN_MAJORITY_FRACTION = 0.75
"""The fraction of the remaining columns that must have one unit for those columns to be the states."""


def load_recording(
    path: FilePath | Sequence[FilePath],
    *,
    inputs: Query | FilePath | ArrayLike | None = None,
    states: Query | None = None,
    targets: Query | None = None,
    period: int | None = None,
    pattern: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Recording:
    """Read a reservoir's inputs and states from a file or a directory, or from one for each repeat.

    Parameters
    ----------
    path : str, path-like or a sequence of them
        A table with a row per step, a file of arrays, a run file of `record_states`, or a directory with one
        file per step, in the natural order of their names (scan2 before scan10). Several paths are repeats
        of the same inputs, and the other parameters apply to each.
    inputs : str, sequence of str, path-like or array_like, optional
        Column or array names, a column number from 1, a second file of inputs, or their values. The default
        is the names such as "input" or "drive"; in a scan, also the only setting that changes.
    states : str or sequence of str, optional
        The names of the states, in which `*` matches any text. The default is the names such as "state 1" or
        "node 1", or else the remaining signals.
    targets : str or sequence of str, optional
        The names of targets for `score_states`; by default those that start with "target".
    period : int, optional
        The period of the inputs, in steps.
    pattern : str, optional
        A shell pattern that selects the scans, if the directory holds several numbered series.
    decimal : {".", ","}, optional
        The decimal mark of a text file. It is needed only if the file is ambiguous.
    sheet : str, optional
        The worksheet of a workbook. It is needed only if several sheets contain numbers.

    Returns
    -------
    Recording
        The inputs and the states, with the names and the units that the file gives them.

    Raises
    ------
    InputError
        If the columns are ambiguous (the message lists the candidates), a value or a scan is missing, or the
        lengths differ; also if repeats have different inputs or nodes, or are shifted against each other.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> rows = np.random.default_rng(0).random((100, 3))
    >>> np.savetxt("run.csv", rows, delimiter=",", header="source (V),pad 1 (V),pad 2 (V)", comments="")
    >>> recording = hw.load_recording("run.csv", inputs="source", states="pad*")
    >>> recording.states.shape, recording.state_unit
    ((1, 100, 2), 'V')
    """
    paths = _validate_paths(path)
    recordings = [
        _load_path(entry, inputs, states, targets, period, pattern, decimal, sheet) for entry in paths
    ]
    return recordings[0] if len(paths) == 1 else join_repeats(recordings, list(map(str, paths)))


def _validate_paths(path: Any) -> list[Path]:
    entries: list[Any] = list(path) if isinstance(path, Iterable) and not isinstance(path, str) else [path]
    if not entries or not all(isinstance(entry, str | PathLike) for entry in entries):
        raise InputError(f"path must be a path or a non-empty list of paths, not {reprlib.repr(path)}.")
    paths = [Path(entry).expanduser() for entry in entries]
    if (duplicate := Counter(entry.resolve() for entry in paths).most_common(1)[0])[1] > 1:
        raise InputError(
            f"{duplicate[0]} is listed {duplicate[1]} times, but each repeat needs its own file."
        )
    return paths


def _load_path(
    path: Path,
    inputs: Query | FilePath | ArrayLike | None,
    states: Query | None,
    targets: Query | None,
    period: int | None,
    pattern: str | None,
    decimal: str | None,
    sheet: str | None,
) -> Recording:
    if pattern is not None and not path.is_dir():
        raise InputError(f"pattern={pattern!r} requires a directory, and {path} is not one.")
    if path.suffix.lower() in (".h5", ".hdf5", ".hdf") and is_run_file(path):
        if not (inputs is states is targets is None):
            raise InputError(f"inputs, states and targets do not apply to the run file {path}.")
        return _load_run_recording(path, period)
    external_inputs = _read_external_inputs(inputs, decimal)
    query = None if external_inputs else cast(Query | None, inputs)
    if path.is_dir():
        scans = Scans(list_scans(path, pattern), decimal, sheet)
        input_columns, state_columns, extras = _read_scans(scans, external_inputs, query, states, targets)
    else:
        channels = Channels(path, decimal, sheet)
        shapes = [values.shape for values in channels.arrays.values()]
        if not (external_inputs or channels.unreadable) and len(shapes) == 1 and len(shapes[0]) == 2:
            channels = Channels(path, decimal, sheet, as_table=True)
        input_columns, state_columns, extras = _read_file(channels, external_inputs, query, states, targets)
    return Recording(
        input_columns.values,
        state_columns.values,
        period=period,
        input_names=input_columns.names,
        input_units=input_columns.units,
        node_names=state_columns.names,
        node_units=state_columns.units,
        name=path.resolve().name,
        **extras,
    )


def _read_external_inputs(inputs: Any, decimal: str | None) -> Columns | None:
    """Return the inputs if they are values or a file, and None if `inputs` names columns."""
    if isinstance(inputs, PathLike) or (isinstance(inputs, str) and _is_file_name(inputs)):
        return read_input_file(Path(inputs).expanduser(), decimal)
    if inputs is None or isinstance(inputs, str | int):
        return None
    if isinstance(inputs, list | tuple) and any(isinstance(entry, str) for entry in inputs):
        return None
    values = orient_inputs(validate_array("inputs", inputs), "inputs")
    return Columns(values, label_columns("input", values.shape[1]), [""] * values.shape[1])


def _load_run_recording(path: Path, period: int | None) -> Recording:
    from hwnoise.experiments.recordings.acquisition import StateRun
    from hwnoise.runfile.hdf5 import read_record

    if (record := read_record(path)).kind != StateRun.kind:
        raise InputError(f"{path} holds a run of {record.kind}, not the states of record_states.")
    recording = StateRun(record).recording
    return recording if period is None else recording.assign_period(period)


def _is_file_name(text: str) -> bool:
    try:
        return bool(Path(text).suffix) and Path(text).expanduser().is_file()
    except OSError, RuntimeError:  # a column's name need not be a valid path
        return False


def _orient_states(channels: Channels, name: str, step_count: int) -> Array:
    """Return [repeat, step, node], locating the step axis by its length."""
    values = channels.get_values(name)
    if values.ndim == 3 and values.shape[1] == step_count:
        return values
    if values.shape[:1] == (step_count,):
        if values.ndim > 2:
            channels.notes.append(f"{name!r} is read as one frame of shape {values.shape[1:]} per step.")
        return values.reshape(1, step_count, -1)
    if values.ndim in (2, 3) and values.shape[-1] == step_count:
        return values.reshape(-1, *values.shape[-2:]).swapaxes(1, 2)
    raise InputError(
        f"In {channels.name}, {name!r} has shape {values.shape}, but the inputs have {step_count:,} steps."
    )


def _select_default_states(channels: Channels, exclude: list[str], step_count: int) -> list[str]:
    if names := [name for name in channels.find_role("states") if name not in exclude]:
        return names
    signals = channels.list_signals(exclude)
    names = [name for name in signals if step_count in channels.get_shape(name)]
    if len(matrices := [name for name in names if math.prod(channels.get_shape(name)) > step_count]) == 1:
        return matrices
    if names and not matrices:
        unit, count = Counter(channels.units.get(name, "") for name in names).most_common(1)[0]
        if count >= _MIN_MAJORITY_FRACTION * len(names):
            if others := [name for name in names if channels.units.get(name, "") != unit]:
                channels.notes.append(
                    f"The states exclude the columns in other units: {format_names(others)}."
                )
            return [name for name in names if name not in others]
    candidates = channels.format_candidates(matrices or names or signals)
    raise InputError(
        f"Set states (--state) to the columns or arrays of {channels.name} that hold the states of its "
        f"{step_count:,} steps; the candidates are {candidates}."
    )


def _read_file(
    channels: Channels,
    columns: Columns | None,
    inputs: Query | None,
    states: Query | None,
    targets: Query | None,
) -> tuple[Columns, Columns, dict[str, Any]]:
    channels.check_rows()
    input_names = []
    if columns is None:
        input_names = channels.find_role("inputs") if inputs is None else channels.resolve_names(inputs)
        if not input_names:
            raise InputError(
                f"Set inputs (--input) to the column or array of {channels.name} that drives the reservoir; "
                f"the candidates are {channels.format_candidates()}."
            )
        columns = read_inputs(channels, input_names)
    target_names = channels.find_role("targets") if targets is None else channels.resolve_names(targets)
    exclude, step_count = [*input_names, *target_names], len(columns.values)
    if states is None:
        state_names = _select_default_states(channels, exclude, step_count)
    else:
        state_names = channels.resolve_names(states, exclude)
    parts = [
        build_columns(channels, name, _orient_states(channels, name, step_count)) for name in state_names
    ]
    target_values = {
        name: _squeeze_outputs(orient_inputs(channels.get_raw_values(name), name)) for name in target_names
    }
    extras = {"targets": target_values, "step_time": channels.step_time, "notes": channels.notes}
    return columns, concatenate_columns(parts), extras


def _squeeze_outputs(targets: Array) -> Array:
    return targets[:, 0] if targets.shape[1] == 1 else targets


def _read_scans(
    scans: Scans, columns: Columns | None, inputs: Query | None, states: Query | None, targets: Query | None
) -> tuple[Columns, Columns, dict[str, Any]]:
    first = scans.first
    target_names = first.find_role("targets") if targets is None else first.resolve_names(targets)
    input_names = [] if columns else scans.select_names("inputs", inputs, target_names)
    columns = columns or concatenate_columns(
        [build_columns(first, name, scans.read_inputs(name)[:, None]) for name in input_names]
    )
    parts = [
        build_columns(first, name, scans.stack_values(name))._replace(names=scans.label_nodes(name))
        for name in scans.select_names("states", states, [*input_names, *target_names])
    ]
    extras = {"targets": {name: scans.read_inputs(name) for name in target_names}}
    return columns, concatenate_columns(parts), extras
