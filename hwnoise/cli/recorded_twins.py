"""`hwnoise calibrate-recording` and `hwnoise calibrate-multiplier`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

import hwnoise
from hwnoise.cli.options import DecimalOption, DpiOption, FigureSizeOption, JsonOption, OutOption, SheetOption
from hwnoise.cli.recording_options import (
    FileArgument,
    InputOption,
    PatternOption,
    PeriodOption,
    RepeatsArgument,
    StateOption,
    WashoutOption,
    read_recording,
)
from hwnoise.cli.twin_outputs import FigureFile, FigureOption, TwinOption, check_outputs, write_outputs
from hwnoise.core.errors import InputError

if TYPE_CHECKING:
    from hwnoise.core.types import Array

commands = Typer()


@commands.command("calibrate-recording")
def fit_recording(
    files: RepeatsArgument,
    inputs: InputOption = None,
    states: StateOption = None,
    period: PeriodOption = None,
    washout: WashoutOption = None,
    pattern: PatternOption = None,
    decimal: DecimalOption = None,
    sheet: SheetOption = None,
    twin: TwinOption = None,
    figure: FigureOption = None,
    figure_size: FigureSizeOption = None,
    dpi: DpiOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a twin to a recorded reservoir, and check it on held-out steps."""
    figure_file = FigureFile(figure, figure_size, dpi)
    check_outputs(twin, figure_file, out)
    recording = read_recording(
        files, inputs, states, period=period, pattern=pattern, decimal=decimal, sheet=sheet
    )
    write_outputs(
        hwnoise.calibrate_recording(recording, washout=washout, out=out), twin, figure_file, as_json
    )


def _read_weights(source: str, file: Path) -> Array:
    """Read the only matrix of the file `source`, or else the array of `file` that it names."""
    from hwnoise.core.validation import build_unknown_name_error
    from hwnoise.tabular.arrays import is_array_file

    if not (path := Path(source).expanduser()).is_file():
        if source not in (arrays := hwnoise.read_arrays(file)):
            raise build_unknown_name_error("file or array for --weights", source, arrays)
        return arrays[source]
    if not is_array_file(path):
        return hwnoise.read_table(path).to_numpy()  # type: ignore[no-any-return]
    if len(arrays := hwnoise.read_arrays(path)) > 1:
        raise InputError(f"--weights needs a file with one array, but {path} has {', '.join(arrays)}.")
    return next(iter(arrays.values()))


@commands.command("calibrate-multiplier")
def fit_multiplier(
    file: FileArgument,
    inputs: InputOption = None,
    outputs: Annotated[list[str] | None, Option("--output", help="An output column or array.")] = None,
    weights: Annotated[
        str | None, Option(help="The programmed matrix: an array of FILE, or a file with a row per output.")
    ] = None,
    decimal: DecimalOption = None,
    sheet: SheetOption = None,
    twin: TwinOption = None,
    figure: FigureOption = None,
    figure_size: FigureSizeOption = None,
    dpi: DpiOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a twin to recorded products: static error, crosstalk, nonlinearity and noise."""
    figure_file = FigureFile(figure, figure_size, dpi)
    check_outputs(twin, figure_file, out)
    matrix = None if weights is None else _read_weights(weights, file)
    recording = read_recording([file], inputs, outputs, decimal=decimal, sheet=sheet)
    write_outputs(
        hwnoise.calibrate_multiplier(recording, weights=matrix, out=out), twin, figure_file, as_json
    )
