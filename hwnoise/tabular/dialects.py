"""Text layouts whose structure is stated by keywords, and so need not be inferred from the rows."""

import io
import itertools
import re
from collections.abc import Sequence
from typing import TextIO

_HEAD_CHARACTERS = 2**20
_B1500_NAMES = re.compile(r'^"?DataName"?([,;\t])', re.MULTILINE)
_LECROY_SEGMENTS = re.compile(r"Segments\W+\d+\W+SegmentSize")


def convert_b1500_records(stream: TextIO) -> TextIO:
    """Return a Keysight B1500 (EasyEXPERT) export as one table with the same line numbers, or else `stream`.

    Each record has separate settings and a DataName row. Columns are matched by name, and a file with
    several records gets the column "record".
    """
    head = stream.read(_HEAD_CHARACTERS)
    stream.seek(0)
    if "DataValue" not in head or (match := _B1500_NAMES.search(head)) is None:
        return stream
    delimiter, lines = match[1], stream.read().split("\n")
    rows = [[cell.strip(' "') for cell in line.rstrip(delimiter).split(delimiter)] for line in lines]
    headers = [row for row in rows if row[0] == "DataName"]
    names = list(dict.fromkeys(name for row in headers for name in row[1:]))
    names += ["record"] * (len(headers) > 1)
    lines, record_number, record_names = [""] * len(rows), 0, list[str]()
    for index, row in enumerate(rows):
        if row[0] == "DataName":
            record_number, record_names = record_number + 1, row[1:]
            lines[index] = delimiter.join(names) if record_number == 1 else ""
        elif row[0] == "DataValue":
            values = dict(zip(record_names, row[1:], strict=False)) | {"record": str(record_number)}
            lines[index] = delimiter.join(
                [*(values.get(name, "") for name in names), *row[len(record_names) + 1 :]]
            )
    return io.StringIO("\n".join(lines))


def skip_segment_list(stream: TextIO) -> int:
    """Move past the list of trigger times that starts a LeCroy export, and return the lines skipped."""
    lines = [stream.readline(_HEAD_CHARACTERS) for _ in range(3)]
    line_count = 0
    if _LECROY_SEGMENTS.match(lines[1]):
        entries = itertools.takewhile(
            lambda line: line.lstrip('"').startswith("#"), iter(stream.readline, "")
        )
        line_count = len(lines) + sum(1 for _ in entries)
    stream.seek(0)
    for _ in range(line_count):
        stream.readline()
    return line_count


def count_labview_settings(lines: Sequence[str]) -> int:
    """Return the number of lines above the column names of a LabVIEW measurement file, or 0."""
    if not lines[0].startswith("LabVIEW Measurement"):
        return 0
    return next((index for index, line in enumerate(lines) if line.startswith("X_Value")), 0)
