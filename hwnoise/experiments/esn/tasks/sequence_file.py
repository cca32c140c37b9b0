"""`load_sequences`: labelled sequences from a table with one row per step."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.experiments.esn.tasks.series_file import check_dropped_rows, select_columns, stack_columns
from hwnoise.tabular.cells import split_header
from hwnoise.tabular.columns import FileTable
from hwnoise.tabular.reader import FilePath


def load_sequences(
    path: FilePath,
    *,
    inputs: Sequence[str] | str | None = None,
    sequence_column: str = "sequence",
    label_column: str = "label",
    decimal: str | None = None,
    sheet: str | None = None,
) -> tuple[list[Array], Array]:
    """Load the arguments of `classify_sequences` from a file in which each sequence is consecutive rows.

    Parameters
    ----------
    path : str or path-like
        Any file that `read_table` accepts.
    inputs : str or sequence of str, optional
        The input columns. The default is those whose names start with "input", or else every other numeric
        column that is not a time or a step number.
    sequence_column : str, default "sequence"
        The column that identifies the sequence to which a row belongs.
    label_column : str, default "label"
        The column that holds the label of that sequence.
    decimal : {".", ","}, optional
        The decimal mark of a text file. It is needed only if the file is ambiguous.
    sheet : str, optional
        The worksheet of a workbook. It is needed only if several sheets contain numbers.

    Returns
    -------
    sequences : list of numpy.ndarray
        Each sequence as [step, channel], in the units of the file.
    labels : numpy.ndarray
        The label of each sequence.

    Raises
    ------
    InputError
        If a value is missing, or a sequence is not consecutive, runs backwards in time or has two labels.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> rows = [[1, 0, 0.1], [1, 0, 0.2], [2, 1, 0.5], [2, 1, 0.4], [2, 1, 0.3]]
    >>> np.savetxt("gestures.csv", rows, delimiter=",", header="sequence,label,input", comments="")
    >>> sequences, labels = hw.load_sequences("gestures.csv")
    >>> [len(sequence) for sequence in sequences], labels.tolist()
    ([2, 3], [0, 1])
    """
    table = FileTable(path, decimal, sheet, is_series=True)
    check_dropped_rows(table, Path(path).expanduser())
    key_columns = [table.resolve_column(query) for query in (sequence_column, label_column)]
    for name in key_columns:
        if (is_missing := table.frame[name].isna().to_numpy()).any():
            raise InputError(
                f"In {table.name}, {table.format_location(is_missing.argmax())} has no {name!r}."
            )
    identifiers, labels = (table.frame[name].to_numpy() for name in key_columns)
    step_columns = [
        name for name in table.numeric_columns if split_header(name)[0] in ("index", "step", "sample")
    ]
    step_columns = [name for name in (*table.time_columns, *step_columns) if name not in key_columns]
    other_columns = [name for name in table.columns if name not in (*key_columns, *step_columns)]
    columns = select_columns(table, inputs, "input") or [
        name for name in other_columns if name in table.numeric_columns
    ]
    if not columns:
        raise InputError(f"{table.name} has no input column; its columns are {table.format_columns()}.")

    is_continuation = np.r_[False, identifiers[1:] == identifiers[:-1]]
    defects = {
        f"returns to an earlier {key_columns[0]!r}": ~is_continuation
        & table.frame[key_columns[0]].duplicated().to_numpy(),
        f"changes {key_columns[1]!r} within a sequence": is_continuation & (labels != np.roll(labels, 1)),
    }
    for name in step_columns[:1]:
        defects[f"runs backwards in {name!r}"] = is_continuation & (
            np.diff(table.get_values(name), prepend=0) < 0
        )
    for defect, mask in defects.items():
        if mask.any():
            raise InputError(f"In {table.name}, {table.format_location(mask.argmax())} {defect}.")
    starts = np.flatnonzero(~is_continuation)
    sequence_labels = np.array(labels[starts].tolist())
    if sequence_labels.dtype.kind == "f" and (sequence_labels % 1 == 0).all():
        sequence_labels = sequence_labels.astype(np.int64)
    return np.split(stack_columns(table, columns), starts[1:]), sequence_labels
