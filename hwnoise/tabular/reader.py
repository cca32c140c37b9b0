"""`read_table`: dispatch on the file's format to the reader of text, workbooks or arrays."""

import logging
from pathlib import Path
from typing import cast

import pandas as pd

from hwnoise.core.errors import InputError
from hwnoise.tabular.arrays import TABLE_FORMATS, FilePath as FilePath, open_data_file, parse_arrays
from hwnoise.tabular.binary import tabulate_arrays, tabulate_series
from hwnoise.tabular.cells import DecimalMark
from hwnoise.tabular.text import decode_stream, read_text
from hwnoise.tabular.workbooks import convert_worksheet_to_text


def read_table(path: FilePath, *, decimal: str | None = None, sheet: str | None = None) -> pd.DataFrame:
    """Return the table in a file, with float numeric columns and the headers as written.

    Parameters
    ----------
    path : str or path-like
        Delimited text, a workbook, or any file that `read_arrays` accepts, optionally gzip-compressed.
    decimal : {".", ","}, optional
        The decimal mark of a text file. It is needed only if the file is ambiguous.
    sheet : str, optional
        The worksheet of a workbook. It is needed only if several sheets contain numbers.

    Returns
    -------
    pandas.DataFrame
        `attrs["units"]` holds the columns' units, `attrs["sample_interval"]` the seconds between rows if the
        file states them, and `attrs["remarks"]` a note on each kind of row that was dropped.

    Raises
    ------
    InputError
        If the file is corrupt, ambiguous or in an unsupported format, or has a complex array.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> np.savetxt("sweep.csv", np.eye(2), delimiter=";", header="drive (V);response (mA)", comments="")
    >>> hw.read_table("sweep.csv").attrs["units"]
    {'drive (V)': 'V', 'response (mA)': 'mA'}
    """
    frame = read_indexed_table(path, decimal, sheet)
    if names := frame.attrs.get("complex_arrays"):
        raise InputError(f"Cannot read {path}: its array {names[0]!r} {frame.attrs['excluded'][names[0]]}.")
    return frame.reset_index(drop=True)


def read_indexed_table(
    path: FilePath, decimal: str | None, sheet: str | None, *, is_series: bool = False
) -> pd.DataFrame:
    """Return the result of `read_table` indexed by line or row number in the file, for error messages.

    If `is_series`, a matrix has one column per channel instead of being flattened.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
    decimal_mark = cast(DecimalMark | None, decimal)
    with open_data_file(path) as (stream, file_format):
        if file_format in ("XLSX", "XLS"):
            frame = read_text(convert_worksheet_to_text(stream, file_format, sheet), decimal_mark)
        elif sheet is not None:
            raise InputError(f"sheet={sheet!r} requires an XLSX or XLS file")
        elif file_format in TABLE_FORMATS:
            with decode_stream(stream) as text:
                frame = read_text(text, decimal_mark)
        else:
            frame = (tabulate_series if is_series else tabulate_arrays)(parse_arrays(stream, file_format))
    for remark in frame.attrs["remarks"]:
        logging.getLogger("hwnoise").warning("%s: %s", Path(path).name, remark)
    return frame
