"""Splitting of the first lines of a text file into rows of cells."""

import csv
import functools
import itertools
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from hwnoise.core.errors import InputError
from hwnoise.tabular.cells import is_number

WHITESPACE = " "
_DELIMITERS = ("\t", ";", ",", "|", WHITESPACE)
_COMMENT_SIGN = re.compile(r"^\s*[#%]+(\s+|(?=\w+\W))(?<!#(?=N/A|[A-Z/0]+!))")


@dataclass(frozen=True)
class Row:
    line_number: int
    """1-based."""
    cells: list[str]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def width(self) -> int:
        """The cell count without trailing empty cells."""
        width = len(self.cells)
        while width and not self.cells[width - 1]:
            width -= 1
        return width

    @property
    def pattern(self) -> str:
        """One character per cell: "n" for a number, "d" for a date or time, "t" for text, " " if empty."""
        return "".join(
            "n" if is_number(cell) else " " if not cell else "d" if cell[0].isdigit() else "t"
            for cell in self.cells
        ).rstrip()


def split_rows(lines: Sequence[str], delimiter: str) -> list[Row]:
    """Return the non-empty rows, without a leading comment sign such as `numpy.savetxt` writes."""
    uncommented = (_COMMENT_SIGN.sub("", line) if "#" in line or "%" in line else line for line in lines)
    if delimiter == WHITESPACE:
        # A unit in brackets belongs to the preceding name.
        tokens = (re.findall(r'"[^"]*"|\S+(?:\s+[(\[][^()\[\]]*[)\]])?', line) for line in uncommented)
        rows = [Row(number, [cell.strip('"') for cell in row]) for number, row in enumerate(tokens, 1)]
    else:
        reader, rows, line_number = csv.reader(uncommented, delimiter=delimiter, skipinitialspace=True), [], 1
        try:
            for row in reader:
                rows.append(Row(line_number, [cell.strip() for cell in row]))
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"line {line_number} cannot be split into cells: {error}") from None
    return [row for row in rows if any(row.cells)]


def detect_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter that maximizes the number of digits in numeric cells.

    `csv.Sniffer` is not a substitute: it fails on title rows and takes a decimal comma for the delimiter.
    """
    lines = [line for line in lines if line.strip()]
    sample = lines[len(lines) // 2 :][:: 1 + len(lines) // 60]

    @functools.cache
    def count_digits(delimiter: str) -> int:
        numbers = (cell for row in split_rows(sample, delimiter) for cell in row.cells if is_number(cell))
        return sum(map(str.isdigit, "".join(numbers)))

    candidates = [mark for mark in _DELIMITERS if any(mark in line.strip("\n ") for line in sample)]
    non_whitespace = [mark for mark in candidates if mark != WHITESPACE]
    # Spaces are part of names and units if the header and the rows contain another delimiter equally often.
    if re.match(r"\W*[^\W\d]", "".join(lines[:1])) and any(
        0 < lines[0].count(mark) == statistics.mode(line.count(mark) for line in sample)
        for mark in non_whitespace
    ):
        candidates = non_whitespace
    best = max(candidates, key=count_digits, default="\t")
    if best not in (",", WHITESPACE) or count_digits("\t") < count_digits(best):
        return best
    # Each line also parses as one number, such as 0,914. The header decides, or else a form such as 0,05.
    preamble = list(itertools.takewhile(lambda line: not is_number(line.strip().strip('"')), lines))
    if preamble and not any(map(str.isdigit, preamble[-1].split(best)[0])):
        return best if best in preamble[-1].strip() and best != WHITESPACE else "\t"
    return "\t" if any(re.search(r",0\d|,\d+[eE]", line) for line in sample) else best
