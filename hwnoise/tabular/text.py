"""Reader of delimited text: blocks of rows are parsed in parallel, then converted to floats."""

import io
import itertools
import math
import re
import threading
from collections.abc import Iterator
from typing import IO, TextIO

import numpy as np
import pandas as pd

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.kernels.pool import get_thread_count, map_blocks
from hwnoise.tabular import cells
from hwnoise.tabular.dialects import convert_b1500_records, skip_segment_list
from hwnoise.tabular.formats.named_arrays import MAX_CELLS
from hwnoise.tabular.layout import TableLayout, detect_layout
from hwnoise.tabular.rows import WHITESPACE

type _LineCounts = dict[str, tuple[int, int]]
"""By description of a defect, the number of affected lines and the first line number."""

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""In order of precedence. Among all encodings, a micro sign is detected as Big5."""
_ENCODING_SAMPLE_BYTES = 2**16
_HEAD_LINES = 1000
_HEAD_CHARACTERS = 2**20
_BLOCK_CHARACTERS = 2**22
_BLOCKS_PER_THREAD = 8
_MAX_LINES_PER_CELL = 100
_MAX_MALFORMED_FRACTION = 0.002
_MAX_FOOTER_ROWS = 5
_NUMERIC_LINES = re.compile(r"(^[ \t\",;+.-]*\d.*\n){3}", re.MULTILINE)


def decode_stream(stream: IO[bytes]) -> TextIO:
    """Return `stream` as text. Characters of any other encoding than `_ENCODINGS` are replaced."""
    from charset_normalizer import from_bytes

    sample = stream.read(_ENCODING_SAMPLE_BYTES)
    stream.seek(0)
    # The sample must not end inside a UTF-8 character; 0x20 is a space.
    sample = sample.rstrip(bytes(range(0x80, 0x100))).ljust(len(sample), b"\x20")
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False)
    encoding = min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")
    return io.TextIOWrapper(stream, encoding.replace("utf_8", "utf_8_sig"), errors="replace")


def read_text(stream: TextIO, decimal: cells.DecimalMark | None) -> pd.DataFrame:
    """Return the table in `stream`, indexed by line number, with a remark for each kind of defect."""
    stream = convert_b1500_records(stream)
    layout = detect_layout(["\n"] * skip_segment_list(stream) + _read_head(stream), decimal)
    defects: _LineCounts = {}
    chunks = [_clean_chunk(chunk, layout, defects) for chunk in _parse_blocks(stream, layout)]
    frame = pd.concat(chunks).rename(columns=layout.names)
    del chunks
    candidates = frame.columns[frame.head(1).isna().all()]
    frame = frame.drop(columns=[column for column in candidates if frame[column].isna().all()])
    if frame.empty:
        raise InputError("it contains no table of numbers")
    if (total_index := _find_total_row(frame)) is not None:
        defects["Rows from a total onwards were dropped"] = len(frame) - total_index, frame.index[total_index]
        frame = frame.iloc[:total_index]
    notes = [f"{name}: {count:,}, the first in line {first:,}." for name, (count, first) in defects.items()]
    frame.index.name = "line"
    frame.attrs = {"units": layout.units, "sample_interval": layout.sample_interval, "remarks": notes}
    frame.attrs["first_line"] = layout.first_line
    return frame


def _find_total_row(frame: pd.DataFrame) -> int | None:
    """Return the index of an unlabelled row near the end that holds only the sums of the rows above it."""
    is_numeric = np.array([dtype.kind == "f" for dtype in frame.dtypes])
    start = max(0, len(frame) - _MAX_FOOTER_ROWS - _HEAD_LINES)
    magnitudes = np.abs(frame.iloc[start:, is_numeric].to_numpy(float))
    for index in range(max(len(frame) - _MAX_FOOTER_ROWS, 2 * _MAX_FOOTER_ROWS), len(frame)):
        # This test reads few rows, so a file without a total is not summed.
        recent = magnitudes[max(0, index - start - _HEAD_LINES) : index - start]
        if not (magnitudes[index - start] / 3 > np.fmax.reduce(recent)).any():
            continue
        is_present = frame.iloc[index].notna().to_numpy()
        columns = (frame.iloc[:, position].to_numpy() for position in np.flatnonzero(is_present))
        if not (is_present & ~is_numeric).any() and all(
            math.isclose(column[index], np.nansum(column[:index]), rel_tol=0.01, abs_tol=1e-12)
            for column in columns
        ):
            return index
    return None


def _remove_nul(text: str) -> str:
    """Remove the NUL characters with which instruments end strings. A run inside a number marks lost data."""
    return re.sub(r"(?<=[\d.])\0{4,}(?=[\d.])", "?", text).replace("\0", "") if "\0" in text else text


def _read_head(stream: TextIO) -> list[str]:
    """Return the first complete lines of `stream`, for layout detection."""
    text = stream.read(_HEAD_CHARACTERS)
    if 50 * len(re.findall(r"[\x01-\x08\x0e-\x19]", text[:4096])) > max(len(text[:4096]), 100):
        raise InputError("it is a binary file in an unknown format; export it as CSV")
    cleaned, line_count = _remove_nul(text), _HEAD_LINES
    # Below a long block of settings, the table must fill the second half of the lines.
    if match := _NUMERIC_LINES.search(cleaned):
        line_count = max(line_count, 3 * cleaned.count("\n", 0, match.start()))
    lines = [f"{line}\n" for line in cleaned.split("\n")[: line_count + 1]]
    if len(text) < _HEAD_CHARACTERS and len(lines) <= line_count:
        return lines
    if len(lines) < 3:
        raise InputError(f"its lines exceed the limit of {_HEAD_CHARACTERS // 2:,} characters")
    return lines[:-1]


def _iterate_blocks(stream: TextIO, layout: TableLayout) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text of each block of complete data rows."""
    stream.seek(0)
    for _ in range(layout.first_line - 1):
        stream.readline()
    line_number = layout.first_line
    while text := stream.read(_BLOCK_CHARACTERS):
        text += stream.readline(_HEAD_CHARACTERS)
        # A quoted cell may contain line breaks.
        if '"' in text and text.count('"') % 2:
            for line in itertools.islice(stream, _MAX_LINES_PER_CELL):
                text += line
                if line.count('"') % 2:
                    break
        yield line_number, _remove_nul(text)
        line_number += text.count("\n")
        if line_number * layout.field_count > MAX_CELLS:
            raise InputError(f"it exceeds the limit of {MAX_CELLS:,} cells")


def _parse_blocks(stream: TextIO, layout: TableLayout) -> Iterator[pd.DataFrame]:
    """Yield the parsed blocks in order. Each thread reads one block while the others are parsing."""
    blocks, lock = _iterate_blocks(stream, layout), threading.Lock()

    def parse_next_block(_: int) -> tuple[int, pd.DataFrame] | None:
        with lock:
            block = next(blocks, None)
        return None if block is None else (block[0], _parse_block(layout, block))

    tasks = range(_BLOCKS_PER_THREAD * get_thread_count())
    while batch := dict(filter(None, map_blocks(parse_next_block, tasks))):
        yield from (batch.pop(first_line) for first_line in sorted(batch))


def _parse_block(layout: TableLayout, block: tuple[int, str]) -> pd.DataFrame:
    (first_line, text), columns = block, range(layout.field_count)
    # pandas would turn the extra cells of an overlong first row into an index, so a dummy row precedes it.
    dummy_row = layout.delimiter.join("0" * len(columns))
    try:
        chunk = pd.read_csv(
            io.BytesIO(f"{dummy_row}\n{text}".encode()),
            sep=r"\s+" if layout.delimiter == WHITESPACE else layout.delimiter,
            decimal=layout.decimal if layout.decimal != layout.delimiter else "\0",
            header=None,
            names=columns,
            dtype={column: object for column in columns if column not in layout.numeric_columns},
            keep_default_na=False,
            na_values=["", "NaN", "nan"],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        if match := re.search(r"line (\d+), saw (\d+)", str(error)):
            line_number = first_line + int(match[1]) - 2
            raise InputError(f"line {line_number:,} has {match[2]} cells, expected {len(columns)}") from None
        raise InputError("it contains an unclosed quotation mark") from None
    chunk.index += first_line - 1
    return chunk.iloc[1:]


def _clean_chunk(chunk: pd.DataFrame, layout: TableLayout, defects: _LineCounts) -> pd.DataFrame:
    """Return the data rows of `chunk` with float numeric columns, and count the other rows in `defects`."""

    def record_defect(description: str, mask: Array) -> None:
        if len(lines := chunk.index[mask]):
            count, first_line = defects.get(description, (0, int(lines[0])))
            defects[description] = count + len(lines), first_line

    numeric, text_masks = layout.numeric_columns, {}
    is_label = np.zeros(len(chunk), bool)
    if layout.has_row_labels and 0 not in numeric:
        is_label = chunk[0].str.strip().str.len().gt(0).to_numpy()
    dtypes = chunk.dtypes.tolist()
    unparsed = {column: chunk[column] for column in numeric if dtypes[column].kind not in "iuf"}
    for column, series in unparsed.items():
        chunk[column], text_masks[column] = _parse_mixed_column(series, layout.decimal)
    # A row can lack all its numbers only if every numeric column has a missing value.
    if text_masks or is_label.any() or all(chunk[column].hasnans for column in numeric):
        numbers = chunk[sorted(numeric)]
        is_label = is_label | (layout.has_row_labels & text_masks.get(0, False))
        is_data = numbers.notna().any(axis=1).to_numpy() & ~is_label
        has_text = np.any([is_label, *text_masks.values()], axis=0)
        record_defect("Rows of text were dropped", has_text & ~is_data)
        if len(unparsed) == len(numeric):
            _check_repeated_headers(pd.DataFrame(unparsed)[has_text & ~is_data], layout)
        for column, is_text in text_masks.items():
            _check_malformed_numbers(unparsed[column], is_text & is_data, layout.names[column])
            record_defect(f"Text in column {layout.names[column]!r} counts as missing", is_text & is_data)
        chunk = chunk[is_data]
    columns = {i: chunk[i].to_numpy(float) if i in numeric else chunk[i].str.strip() for i in layout.names}
    return pd.DataFrame(columns, chunk.index, copy=False)


def _check_repeated_headers(rows: pd.DataFrame, layout: TableLayout) -> None:
    """Reject a header within the table that lists the same columns in another order."""
    names = [layout.names[column] for column in rows.columns]
    for line, *values in rows.drop_duplicates().itertuples():
        labels = [str(value).strip() for value in values]
        if labels != names and sorted(labels) == sorted(names):
            raise InputError(
                f"line {line:,} repeats the header in another column order; split the file there"
            )


def _check_malformed_numbers(series: pd.Series, is_text: Array, name: str) -> None:
    """Tolerate isolated corrupt cells. Many, such as (0.5), are values whose loss would bias the result."""
    texts = series[is_text].astype(str)
    malformed = texts[texts.str.contains(r"\d")]
    if len(malformed) > 1 + _MAX_MALFORMED_FRACTION * len(series):
        raise InputError(
            f"line {malformed.index[0]:,} has {malformed.iloc[0]!r} in the column {name!r}, "
            "and other lines have similar values; write them as plain numbers"
        )


def _parse_mixed_column(series: pd.Series, decimal: cells.DecimalMark) -> tuple[Array, Array]:
    """Return the values and the mask of text cells of a numeric column that pandas left as objects."""
    texts = series.fillna("").astype(str).str.strip()
    normalised = texts if decimal == "." else texts.str.translate(str.maketrans(",.", ".,"))
    values = pd.to_numeric(normalised, errors="coerce").to_numpy(float, copy=True)
    is_text = np.zeros(len(values), bool)
    unparsed_rows = np.flatnonzero(np.isnan(values))
    for row, text in zip(unparsed_rows, texts.to_numpy()[unparsed_rows], strict=True):
        if (value := cells.parse_number(text, decimal)) is not None:
            values[row] = value
        elif text.lower().lstrip("+-") in cells.OVERLOAD_TOKENS:
            values[row] = -np.inf if text.startswith("-") else np.inf
        elif cells.is_number(text):
            line = series.index[row]
            raise InputError(f"line {line:,} has {text}, but the decimal mark elsewhere is {decimal!r}")
        else:
            is_text[row] = text.lower() not in cells.MISSING_TOKENS
    return values, is_text
