"""The common options of experiment commands, and the device that they name."""

import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwnoise.core.errors import InputError

if TYPE_CHECKING:
    from hwnoise.device.device import Device

DeviceOption = Annotated[
    str,
    typer.Option(
        "--device",
        help="The device: a preset such as tanh or pcm, a virtual bench such as sim:optical, or a "
        "bench or twin file.",
    ),
]
SeedOption = Annotated[
    int | None, typer.Option("--seed", help="The random seed; by default drawn and logged.")
]
OutOption = Annotated[
    Path | None, typer.Option("--out", metavar="RUN.h5", help="Log the run to this new HDF5 file.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="A device setting, such as d_a=1e-3. Repeat it for several."
    ),
]
DecimalOption = Annotated[str | None, typer.Option(help="The file's decimal mark, if it is ambiguous.")]
SheetOption = Annotated[str | None, typer.Option(help="The workbook's sheet, if several have numbers.")]
FigureSizeOption = Annotated[
    str | None,
    typer.Option("--figure-size", metavar="SIZE", help="A width or a size for print, such as 86mm or 7x4in."),
]
DpiOption = Annotated[int | None, typer.Option("--dpi", help="The figure's resolution in dots per inch.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """Parse KEY=VALUE pairs. A value is TOML (a number, true, a list), `none`, or else plain text."""
    settings: dict[str, Any] = {}
    for assignment in assignments or []:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals):
            raise InputError(f"--set takes KEY=VALUE, such as d_a=1e-3, not {assignment!r}.")
        try:
            settings[name.lower()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            settings[name.lower()] = None if text.lower() == "none" else text
    return settings


def open_named_device(name: str, seed: int | None, assignments: list[str] | None) -> Device:
    from hwnoise.workflows.devices import open_device

    return open_device(name, **{"seed": seed} | parse_settings(assignments))
