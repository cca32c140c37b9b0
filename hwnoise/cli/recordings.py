"""`hwnoise analyze` and `hwnoise record`."""

import itertools
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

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
from hwnoise.cli.output import print_json, print_line, print_result
from hwnoise.cli.recording_options import (
    InputOption,
    PatternOption,
    PeriodOption,
    RepeatsArgument,
    StateOption,
    WashoutOption,
    read_recording,
)
from hwnoise.cli.twin_outputs import FigureFile, check_outputs
from hwnoise.core.errors import InputError

commands = Typer()


def _select_report_path(source: Path) -> Path:
    """Return an unused name in the working directory, so that a second analysis replaces nothing."""
    stem = f"{source.resolve().stem}-analysis"
    paths = (Path(f"{stem}-{number}.html" if number > 1 else f"{stem}.html") for number in itertools.count(1))
    return next(path for path in paths if not path.exists(follow_symlinks=False))


@commands.command("analyze")
def analyze_file(
    files: RepeatsArgument,
    inputs: InputOption = None,
    states: StateOption = None,
    targets: Annotated[list[str] | None, Option("--target", help="A target column or array.")] = None,
    tasks: Annotated[
        list[str] | None,
        Option(
            "--task", help="A task to score, such as narma10, memory20 or forecast5. Repeat it for several."
        ),
    ] = None,
    period: PeriodOption = None,
    washout: WashoutOption = None,
    train: Annotated[
        int | None,
        Option(help="The number of training steps. The default is 60% of those after the washout."),
    ] = None,
    test: Annotated[int | None, Option(help="The number of test steps. The default is the rest.")] = None,
    ridge: Annotated[
        float | None,
        Option(help="The readout's penalty per training row. By default it is selected by cross-validation."),
    ] = None,
    max_degree: Annotated[int, Option(help="The highest polynomial degree of the capacity.")] = 3,
    dark: Annotated[float, Option(help="The reading without a signal, in the states' unit.")] = 0.0,
    pattern: PatternOption = None,
    decimal: DecimalOption = None,
    sheet: SheetOption = None,
    report: Annotated[
        Path | None,
        Option(metavar="PAGE.html", help="The HTML report to write. The default is FILE-analysis.html."),
    ] = None,
    no_report: Annotated[bool, Option("--no-report", help="Write no HTML report.")] = False,
    figure: Annotated[Path | None, Option(metavar="FIGURE.png", help="A PNG, SVG, PDF or EPS file.")] = None,
    figure_size: FigureSizeOption = None,
    dpi: DpiOption = None,
    twin: Annotated[Path | None, Option(metavar="TWIN.toml", help="Also fit and save a twin.")] = None,
    out: OutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Scores, capacity, rank, consistency and noise of a recorded reservoir, with an HTML report."""
    from hwnoise.report.page import write_report
    from hwnoise.runfile.storage import validate_suffix

    if report and no_report:
        raise InputError(f"--report and --no-report exclude each other; omit --report {report} or the other.")
    if out and out.suffix.lower() in (".html", ".htm"):
        raise InputError(f"--out names a run file; pass {out} to --report.")
    report = None if no_report else validate_suffix(report or _select_report_path(files[0]), "html", "htm")
    figure_file = FigureFile(figure, figure_size, dpi)
    check_outputs(twin, figure_file, out, report)
    recording = read_recording(
        files,
        inputs,
        states,
        targets=targets or None,
        period=period,
        pattern=pattern,
        decimal=decimal,
        sheet=sheet,
    )
    # First, so that a recording beyond a twin's limits is rejected before any file is written.
    fit = hwnoise.calibrate_recording(recording, washout=washout) if twin else None
    analysis = hwnoise.analyze_recording(
        recording,
        tasks=[*recording.targets, *tasks] if tasks else None,
        washout=washout,
        train=train,
        test=test,
        ridge=ridge,
        max_degree=max_degree,
        dark=dark,
        out=out,
    )
    results = [analysis, fit] if fit else [analysis]
    if as_json:
        print_json(analysis.to_json() | ({"twin": fit.to_json()} if fit else {}))
    else:
        for result in results:
            print_result(result, as_json)
    if fit and twin:
        fit.save(twin)
    figure_file.save(analysis)
    if report:
        write_report(results, report, f"Analysis of {recording.name}")
    for path in filter(None, (out, twin, figure, report)):
        print_line(f"Wrote {path}.", to_stderr=as_json)


@commands.command("record", cls=ExperimentCommand.bind_experiment("recording"))
def record_device(
    context: Context,
    file: Annotated[Path, Argument(metavar="INPUTS", help="A file with one row of inputs per step.")],
    device: DeviceOption,
    out: Annotated[Path, Option(metavar="RUN.h5", help="The new run file, which `hwnoise analyze` reads.")],
    decimal: DecimalOption = None,
    seed: SeedOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Drive a device with a series, and log its states."""
    from hwnoise.experiments.recordings.columns import load_inputs

    inputs = load_inputs(file, decimal)
    print_result(run_experiment(context, device, seed, assignments, out, inputs=inputs), as_json)
