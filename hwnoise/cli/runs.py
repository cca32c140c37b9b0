"""Commands on run files: show, report, plot, export, resume and sweep."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import hwnoise
from hwnoise.cli.options import (
    DpiOption,
    FigureSizeOption,
    JsonOption,
    SeedOption,
    SetOption,
    open_named_device,
    parse_settings,
)
from hwnoise.cli.output import print_json, print_line, print_result, print_tables, show_progress
from hwnoise.core.errors import InputError

if TYPE_CHECKING:
    from hwnoise.runfile.result import Result

commands = typer.Typer()
_STANDARD_OUTPUT = Path("-")

RunArgument = Annotated[Path, typer.Argument(metavar="RUN.h5", help="A run file.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]
WorkersOption = Annotated[int | None, typer.Option(help="A sweep's process count; automatic by default.")]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run a sweep on this Dask scheduler.")
]


def _print_output_notice(path: Path, *results: Result) -> None:
    for result in results:
        if not result.complete:
            print_line(result.caveats[0], to_stderr=True)
    if path != _STANDARD_OUTPUT:
        print_line(f"Wrote {path}.")


@commands.command("show")
def show_run(run: RunArgument, as_json: JsonOption = False) -> None:
    """Summarise a run: complete, partial or in progress."""
    from hwnoise.report.describe import describe_run

    result = hwnoise.load_run(run)
    record = result.record
    if as_json:
        events = [{"time": time, "text": text} for time, text in record.events]
        progress = {"status": result.status, "blocks_done": record.done.sum(), "blocks": len(record.done)}
        description = {name: getattr(record, name) for name in ("created", "settings", "device", "versions")}
        print_json(description | progress | {"events": events} | result.to_json())
    else:
        print_tables(describe_run(result))
        print_result(result, as_json=False)


@commands.command("report")
def write_run_report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN.h5...", help="One run file or several.")],
    out: Annotated[
        Path | None, typer.Option(metavar="PAGE.html", help="The page to write. The default is RUN.html.")
    ] = None,
    title: Annotated[str | None, typer.Option(help="The page's title.")] = None,
    force: ForceOption = False,
) -> None:
    """Write one self-contained HTML page: figures, tables, settings and provenance."""
    from hwnoise.report.page import write_report

    results = [hwnoise.load_run(run) for run in runs]
    path = write_report(results, out or runs[0].with_suffix(".html"), title, overwrite=force)
    _print_output_notice(path, *results)


@commands.command("plot")
def plot_run(
    run: RunArgument,
    out: Annotated[Path | None, typer.Option(metavar="RUN.png", help="A PNG, SVG, PDF or EPS file.")] = None,
    figure_size: FigureSizeOption = None,
    dpi: DpiOption = None,
    force: ForceOption = False,
) -> None:
    """Save a run's figure."""
    from hwnoise.plotting.saving import save_figure

    result, path = hwnoise.load_run(run), out or run.with_suffix(".png")
    save_figure(result, path, size=figure_size, dpi=dpi, overwrite=force)
    _print_output_notice(path, result)


@commands.command("export")
def export_run(
    run: RunArgument,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.csv", help="The file to write, or - for standard output. The default is RUN.csv."
        ),
    ] = None,
    array: Annotated[
        str | None, typer.Option(metavar="NAME", help="A stored array that `show` lists, such as readings.")
    ] = None,
    force: ForceOption = False,
) -> None:
    """Write a run's result, or one of its arrays, as CSV."""
    from hwnoise.report.export import check_export_path, write_csv
    from hwnoise.runfile.storage import create_file_atomically, validate_suffix

    result, path = hwnoise.load_run(run), out or run.with_suffix(".csv")
    if path == _STANDARD_OUTPUT:
        write_csv(result, sys.stdout, array)
    else:
        check_export_path(result, path.expanduser())
        with (
            create_file_atomically(validate_suffix(path, "csv", "txt"), force) as temporary_path,
            temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as stream,
        ):
            write_csv(result, stream, array)
    _print_output_notice(path, result)


@commands.command("resume")
def resume_run(
    run: RunArgument,
    device: Annotated[
        str | None, typer.Option(help="A bench file that overrides the logged one, for a changed address.")
    ] = None,
    assignments: SetOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Finish a partial run."""
    if assignments and not device:
        raise InputError("--set requires --device; omit both to resume on the logged device.")
    context = open_named_device(device, None, assignments) if device else contextlib.nullcontext()
    with context as replacement_device, show_progress():
        result = hwnoise.resume(run, replacement_device, workers=workers, scheduler=scheduler)
    print_result(result, as_json)


@commands.command("sweep")
def run_sweep(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE.toml", help="A sweep file, which names the experiment, the device and the grid."
        ),
    ],
    device: Annotated[
        str | None, typer.Option(help="The device to use instead of the one that the file names.")
    ] = None,
    seed: SeedOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN.h5", help="The new run file; by default FILE.h5.")
    ] = None,
    assignments: SetOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run an experiment over a grid of settings, into one run file."""
    out, settings = out or file.with_suffix(".h5"), parse_settings(assignments)
    with show_progress():
        result = hwnoise.sweep(
            file, device, settings=settings, seed=seed, out=out, workers=workers, scheduler=scheduler
        )
    print_result(result, as_json)
    print_line(f"Wrote {out}.", to_stderr=True)
