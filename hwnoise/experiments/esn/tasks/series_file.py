"""`load_task`: a time series file as a task for `esn_task`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer
from hwnoise.device.neurons import OVERLOAD_THRESHOLD
from hwnoise.experiments.esn.tasks.series import Series, build_forecast_task
from hwnoise.tabular.cells import split_header
from hwnoise.tabular.columns import FileTable
from hwnoise.tabular.reader import FilePath

_MIN_UNIFORM_FRACTION = 0.9
"""Sampling is uniform if more than this fraction of the time steps are within 25% of the median."""


def load_task(
    path: FilePath,
    *,
    inputs: Sequence[str] | str | None = None,
    targets: Sequence[str] | str | None = None,
    horizon: int | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Series:
    """Read a task for `esn_task` from a file with one row per time step.

    A file with a single signal is always a forecast of that signal, by default one row ahead.

    Parameters
    ----------
    path : str or path-like
        Any file that `read_table` accepts.
    inputs : str or sequence of str, optional
        The input columns. The default is those whose names start with "input", or else the only other signal.
    targets : str or sequence of str, optional
        The target columns. The default is those whose names start with "target".
    horizon : int, optional
        The number of rows by which the target leads the input. With it, a file without targets is a forecast
        of its inputs. The default is 0, or 1 if a column is both an input and a target.
    decimal : {".", ","}, optional
        The decimal mark of a text file. It is needed only if the file is ambiguous.
    sheet : str, optional
        The worksheet of a workbook. It is needed only if several sheets contain numbers.

    Returns
    -------
    Series
        The task, in the units of the file.

    Raises
    ------
    InputError
        If the file cannot be read, its columns are ambiguous, or a value or a row is missing.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> np.savetxt("laser.csv", np.sin(np.arange(500) / 5), header="intensity", comments="")
    >>> hw.load_task("laser.csv", horizon=3).targets.shape
    (497, 1)
    """
    table = FileTable(path, decimal, sheet, is_series=True)
    check_step_columns(table)
    if not _check_timestamps(table):
        check_dropped_rows(table, Path(path).expanduser())
    targets, inputs = select_columns(table, targets, "target"), select_columns(table, inputs, "input")
    if inputs and not targets and horizon is None:
        raise InputError(f"{table.name} has no target values; name their column, or set horizon to forecast.")
    if not inputs:
        if (signal := table.find_remaining_column(targets)) is None:
            choices = table.format_columns()
            raise InputError(f"Name the input and target columns of {table.name}; its columns are {choices}.")
        inputs = [signal]
    targets = targets or inputs
    min_horizon = 1 if set(targets) & set(inputs) else 0
    horizon = min_horizon if horizon is None else validate_integer("horizon", horizon, min_horizon)
    return build_forecast_task(
        stack_columns(table, inputs), stack_columns(table, targets), horizon, table.name
    )


def check_step_columns(table: FileTable) -> None:
    """Reject a row without a time or an index, such as a spreadsheet's total or average."""
    indices = [name for name in table.numeric_columns if split_header(name)[0] in ("index", "step", "sample")]
    for name in table.time_columns[:1] or indices[:1]:
        is_missing = np.isnan(table.get_values(name))
        if 0 < is_missing.mean() < 0.5:
            raise InputError(
                f"In {table.name}, {table.format_location(is_missing.argmax())} has no {name!r}, so it may "
                "be a summary instead of a time step; correct or delete that row."
            )


def find_timestamps(table: FileTable) -> tuple[str, Array] | None:
    """Return the name and values of a column of times or ISO 8601 dates. Reject a footer below the dates."""
    if table.time_columns:
        return table.time_columns[0], table.get_values(table.time_columns[0])
    for name in table.frame.columns.difference(table.numeric_columns):
        dates = pd.to_datetime(column := table.frame[name], format="ISO8601", errors="coerce", utc=True)
        if (is_date := dates.notna()).all():
            return name, (dates - dates.iloc[0]).dt.total_seconds().to_numpy()
        # A summary row such as "Total" contains numbers, so it would become the last time step.
        if is_date.is_monotonic_decreasing and is_date.mean() > 0.5 and column.notna().all():
            cell = f"{table.format_location(is_date.argmin())} has {column.iloc[is_date.argmin()]!r}"
            raise InputError(f"In {table.name}, {cell} instead of a date; correct or delete that row.")
    return None


def _check_timestamps(table: FileTable) -> bool:
    """Reject rows that are out of order, and gaps in uniform sampling. Return whether sampling is uniform."""
    if len(table.frame) < 2 or (timestamps := find_timestamps(table)) is None:
        return False
    name, steps = timestamps[0], np.diff(timestamps[1])
    median = np.median(steps)
    is_uniform = median > 0 and np.mean(np.abs(steps - median) < median / 4) > _MIN_UNIFORM_FRACTION
    for mask, defect in ((steps < 0, "runs backwards"), (is_uniform & (steps > 1.5 * median), "skips steps")):
        if mask.any():
            raise InputError(
                f"In {table.name}, {name!r} {defect} at {table.format_location(mask.argmax() + 1)}; a task "
                "needs one row per step, oldest first (without that column, rows are used in file order)."
            )
    return bool(is_uniform)


def check_dropped_rows(table: FileTable, path: Path) -> None:
    """Reject a file from which the reader dropped a non-numeric row, which would shift all later steps."""
    line_numbers = table.frame.index.to_numpy()
    first_line = table.frame.attrs.get("first_line", line_numbers[0])
    if not ((gaps := np.diff(line_numbers)) > 1).any() and first_line == line_numbers[0]:
        return
    dropped = set(range(first_line, line_numbers[-1])) - set(line_numbers.tolist())
    # In a single column, an empty line is a missing value unless one follows every row.
    if len(table.columns) > 1 or len(np.unique(gaps)) < 2:
        lines = path.read_bytes().replace(b"\0", b"").splitlines()  # UTF-16 has a NUL beside each digit
        dropped -= {number for number, line in enumerate(lines, 1) if not line.strip()}
    if dropped:
        raise InputError(
            f"In {table.name}, line {min(dropped):,} is not a row of numbers; correct or delete it, "
            "because a time series must have no gaps."
        )


def select_columns(table: FileTable, queries: Sequence[str] | str | None, prefix: str) -> list[str]:
    """Return the columns that `queries` denote, or by default those whose names start with `prefix`."""
    names = np.array(() if queries is None else queries, object, ndmin=1)
    channels = table.frame.attrs.get("channels", {})
    if columns := [
        item for name in names for item in channels.get(name) or [table.resolve_column(str(name))]
    ]:
        return columns
    table.reject_excluded(name for name in table.excluded if split_header(name)[0] in (prefix, f"{prefix}s"))
    return [name for name in table.columns if split_header(name)[0].startswith(prefix)]


def stack_columns(table: FileTable, columns: list[str]) -> Array:
    """Return values[step, column], rejecting a missing or overloaded value."""
    values = np.column_stack([table.get_values(name) for name in columns])
    if len(invalid := np.argwhere(~(np.abs(values) < OVERLOAD_THRESHOLD))):
        cell = f"{table.format_location(invalid[0, 0])} has no number for {columns[invalid[0, 1]]!r}"
        raise InputError(f"In {table.name}, {cell}; a time series must have no gaps.")
    return values
