"""`hwnoise characterise` and `hwnoise characterise-files`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option, Typer

import hwnoise
from hwnoise.cli.experiment_command import ExperimentCommand, run_experiment
from hwnoise.cli.options import (
    DecimalOption,
    DeviceOption,
    DpiOption,
    FigureSizeOption,
    JsonOption,
    OutOption,
    SeedOption,
    SetOption,
    SheetOption,
)
from hwnoise.cli.twin_outputs import FigureFile, FigureOption, TwinOption, check_outputs, write_outputs
from hwnoise.core.errors import InputError

commands = Typer()
_BaseOption = Annotated[
    Path | None, Option(metavar="TWIN.toml", help="An array's twin to include in the new one.")
]


def _parse_numbers(option: str, text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",") if part.strip()]
    except ValueError:
        raise InputError(f"{option} takes numbers separated by commas, not {text!r}.") from None


@commands.command("characterise", cls=ExperimentCommand.bind_experiment("cell_characterisation"))
def characterise_bench(
    context: Context,
    device: DeviceOption,
    cells: Annotated[
        list[str] | None,
        Option(
            "--cell",
            metavar="OUTPUT,INPUT",
            help="The indices of a cell to measure. Repeat it for several; the default is eight cells "
            "spread over the array.",
        ),
    ] = None,
    retention_times: Annotated[
        str,
        Option(
            metavar="S,S,...", help="The times after programming at which the cells are read, in seconds."
        ),
    ] = "10,30,100",
    base: _BaseOption = None,
    twin: TwinOption = None,
    figure: FigureOption = None,
    figure_size: FigureSizeOption = None,
    dpi: DpiOption = None,
    seed: SeedOption = None,
    out: OutOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure I-V loops, pulse ramps, retention and endurance on an array bench."""
    figure_file = FigureFile(figure, figure_size, dpi)
    check_outputs(twin, figure_file, out)
    settings = {
        "cells": [_parse_numbers("--cell", cell) for cell in cells] if cells else None,
        "retention_times": _parse_numbers("--retention-times", retention_times),
        "twin": base,
    }
    result: Any = run_experiment(context, device, seed, assignments, out, **settings)
    write_outputs(result, twin, figure_file, as_json)


@commands.command("characterise-files")
def characterise_recorded_cells(
    iv: Annotated[
        Path | None, Option(help="A file of I-V loops: the voltage, and a column of currents per cell.")
    ] = None,
    potentiation: Annotated[
        Path | None,
        Option(help="A file of ramps that raise the conductance: a column per ramp, a row per pulse."),
    ] = None,
    depression: Annotated[
        Path | None,
        Option(help="A file of ramps that lower the conductance: a column per ramp, a row per pulse."),
    ] = None,
    retention: Annotated[
        Path | None, Option(help="A file with the time since programming, and a column per cell.")
    ] = None,
    endurance: Annotated[
        Path | None, Option(help="A file with the cycle count, and the readings of the two states.")
    ] = None,
    programming: Annotated[
        Path | None, Option(help="A file with the target and the stored value of each write.")
    ] = None,
    read_voltage: Annotated[
        float | None,
        Option(help="The voltage at which currents were read, in volts. It converts them to conductances."),
    ] = None,
    conductance: Annotated[
        tuple[float, float] | None, Option(help="The conductances at the levels 0 and 1, in siemens.")
    ] = None,
    decimal: DecimalOption = None,
    sheet: SheetOption = None,
    base: _BaseOption = None,
    twin: TwinOption = None,
    figure: FigureOption = None,
    figure_size: FigureSizeOption = None,
    dpi: DpiOption = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit recorded I-V loops, pulse ramps, retention, endurance and programming errors."""
    figure_file = FigureFile(figure, figure_size, dpi)
    check_outputs(twin, figure_file, out)
    result = hwnoise.characterise_files(
        iv=iv,
        potentiation=potentiation,
        depression=depression,
        retention=retention,
        endurance=endurance,
        programming=programming,
        read_voltage=read_voltage,
        conductance=conductance,
        twin=base,
        decimal=decimal,
        sheet=sheet,
        out=out,
    )
    write_outputs(result, twin, figure_file, as_json)
