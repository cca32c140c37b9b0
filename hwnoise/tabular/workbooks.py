"""Readers of XLSX and XLS workbooks, which convert a worksheet to text."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from hwnoise.core.errors import InputError
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.tabular.formats.numpy_files import check_archive_size

type _Worksheets = dict[str, Iterable[Sequence[Any]]]

_AUXILIARY_SHEETS = ("Settings", "Calc")
"""A Keithley 4200 saves these in addition to its data."""


def convert_worksheet_to_text(stream: IO[bytes], file_format: str, sheet: str | None) -> io.StringIO:
    """Return one worksheet as tab-separated text, so that the text reader detects its table.

    The default is the only worksheet with more than two numeric rows, or else the longest.
    """
    worksheets = _open_xlsx(stream) if file_format == "XLSX" else _open_xls(stream)
    if sheet is not None and sheet not in worksheets:
        raise build_unknown_name_error("sheet", sheet, worksheets)
    texts, titles = {}, []
    for title in worksheets if sheet is None else [sheet]:
        texts[title], numeric_row_count = io.StringIO(), 0
        writer = csv.writer(texts[title], delimiter="\t", lineterminator="\n")
        for row in worksheets[title]:
            numeric_row_count += any(isinstance(cell, int | float) for cell in row)
            writer.writerow([" ".join(cell.split()) if isinstance(cell, str) else cell for cell in row])
        if numeric_row_count > 2:
            titles.append(title)
    if len(titles := [title for title in titles if title not in _AUXILIARY_SHEETS] or titles) > 1:
        raise InputError(f"the sheets {', '.join(titles)} all contain numbers; set --sheet (sheet=)")
    text = texts[titles[0]] if titles else max(texts.values(), key=io.StringIO.tell)
    text.seek(0)
    return text


def _open_xlsx(stream: IO[bytes]) -> _Worksheets:
    import openpyxl

    check_archive_size(stream)
    worksheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
    for worksheet in worksheets:
        worksheet.reset_dimensions()
    return {worksheet.title: worksheet.iter_rows(values_only=True) for worksheet in worksheets}


def _open_xls(stream: IO[bytes]) -> _Worksheets:
    import xlrd

    workbook = xlrd.open_workbook(file_contents=stream.read(), logfile=io.StringIO())

    def convert_cell(cell: Any) -> Any:
        # The value of an error cell is its numeric error code.
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return "#N/A"
        if cell.ctype == xlrd.XL_CELL_DATE:
            return xlrd.xldate_as_datetime(cell.value, workbook.datemode)
        return cell.value

    def iterate_rows(worksheet: Any) -> Iterator[list[Any]]:
        return (list(map(convert_cell, row)) for row in worksheet.get_rows())

    return {worksheet.name: iterate_rows(worksheet) for worksheet in workbook.sheets()}
