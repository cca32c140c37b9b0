"""The options of every command that reads a recording."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import hwnoise

if TYPE_CHECKING:
    from hwnoise.experiments.recordings.recording import Recording

FileArgument = Annotated[
    Path, Argument(help="A table, a file of arrays, a run file, or a directory of scans.")
]
RepeatsArgument = Annotated[
    list[Path],
    Argument(
        metavar="FILE...",
        help="A table, a file of arrays, a run file, or a directory of scans. Several are repeats.",
    ),
]
InputOption = Annotated[list[str] | None, Option("--input", help="An input column or array, or a file.")]
StateOption = Annotated[list[str] | None, Option("--state", help="A state column; * matches any text.")]
PeriodOption = Annotated[int | None, Option(help="The input's period in steps; detected by default.")]
WashoutOption = Annotated[
    int | None,
    Option(help="The number of initial steps to discard. The default is a tenth, and at most 1,000."),
]
PatternOption = Annotated[str | None, Option(help="Selects a directory's scans, such as 'scan*.txt'.")]


def read_recording(
    files: list[Path], inputs: list[str] | None, states: list[str] | None, **options: Any
) -> Recording:
    """Call `load_recording`. A single input is passed as a string, which may also name a file."""
    input_names = inputs[0] if inputs and len(inputs) == 1 else inputs or None
    return hwnoise.load_recording(files, inputs=input_names, states=states or None, **options)
