"""`hwnoise demo`."""

from pathlib import Path
from typing import Annotated

import typer

from hwnoise.cli.options import DpiOption, FigureSizeOption, JsonOption, SeedOption
from hwnoise.cli.output import print_json, print_line, print_tables, show_progress

commands = typer.Typer()


@commands.command("demo")
def run_demo_command(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The output directory. The default is a new hwnoise-demo."),
    ] = None,
    seed: SeedOption = None,
    figure_size: FigureSizeOption = None,
    dpi: DpiOption = None,
    as_json: JsonOption = False,
) -> None:
    """Without hardware: calibrate a virtual bench, then run on it and on its twin."""
    from hwnoise.workflows.demo import CAVEAT, REPORT_FILENAME, run_demo

    with show_progress():
        demo = run_demo(out, seed, figure_size=figure_size, dpi=dpi)
    if as_json:
        results = {name: result.to_json() for name, result in demo.results.items()}
        print_json({"folder": str(demo.output_directory), "seed": demo.seed} | results)
        return
    print_tables(demo.tables)
    typer.echo(CAVEAT)
    print_line(
        f"Open {demo.output_directory / REPORT_FILENAME}. Its directory also holds the twin and the runs."
    )
