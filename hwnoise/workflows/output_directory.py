"""Output files of the workflows that write a directory."""

import csv
import os
from collections.abc import Iterable
from pathlib import Path

from hwnoise.core.errors import RunFileError
from hwnoise.runfile.storage import check_new_file, create_file_atomically
from hwnoise.runfile.tables import Table


def prepare_output_directory(out: str | os.PathLike[str], filenames: Iterable[str]) -> Path:
    """Create the directory `out`, and raise before any work starts if one of `filenames` exists in it."""
    directory = Path(out).expanduser()
    if directory.exists() and not directory.is_dir():
        raise RunFileError(f"The output directory {directory} is a file.")
    directory.mkdir(parents=True, exist_ok=True)
    for name in filenames:
        check_new_file(directory / name)
    return directory


def write_table(table: Table, path: Path) -> None:
    """Write `table` as CSV. Cells are not sanitized, so use `report.export` for user-supplied text."""
    with create_file_atomically(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([table.columns, *table.rows])
