"""`hwnoise calibrate`, `hwnoise compare` and `hwnoise drift`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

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
    open_named_device,
)
from hwnoise.cli.output import print_json, print_result, print_tables, show_progress
from hwnoise.cli.twin_outputs import FigureFile, FigureOption, TwinOption, check_outputs, write_outputs
from hwnoise.core.errors import InputError

if TYPE_CHECKING:
    from hwnoise.calibration.arrays.result import ArrayCalibration
    from hwnoise.calibration.channels.result import ChannelCalibration
    from hwnoise.calibration.loops.result import LoopCalibration
    from hwnoise.calibration.results.base import Calibration

commands = Typer()


def _drop_none(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _reject_options(reason: str, **options: Any) -> None:
    if names := list(_drop_none(**options)):
        raise InputError(f"--{names[0]} {reason}.")


def _parse_drives(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"--drives takes numbers such as 0,0.25,0.5, not {text!r}.") from None


def _load_calibration(path: Path) -> Calibration | ChannelCalibration | LoopCalibration | None:
    """Return the calibration in an hwnoise run file, or None for any other file."""
    if path.suffix.lower() not in (".h5", ".hdf5", ".hdf") or not path.is_file():
        return None
    from hwnoise.calibration.channels.result import ChannelCalibration
    from hwnoise.calibration.loops.result import LoopCalibration
    from hwnoise.calibration.results.base import Calibration
    from hwnoise.tabular.binary import is_run_file
    from hwnoise.workflows.runs import load_run

    if not is_run_file(path):
        return None
    if not isinstance(result := load_run(path), Calibration | ChannelCalibration | LoopCalibration):
        raise InputError(f"{path} contains a run of {result.kind}, not a calibration.")
    return result


@commands.command("calibrate")
def run_calibration(
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="Text, workbook, array or waveform files, or a run file."),
    ] = None,
    device: Annotated[str | None, Option(help="Measure this preset, virtual bench or bench file.")] = None,
    twin: TwinOption = None,
    figure: FigureOption = None,
    figure_size: FigureSizeOption = None,
    dpi: DpiOption = None,
    dark: Annotated[
        float | None, Option(help="The response with the source off, in the unit of the meter or the file.")
    ] = None,
    plan: Annotated[
        Path | None, Option(metavar="PLAN.toml", help="A file of calibration settings for --device.")
    ] = None,
    precision: Annotated[
        float | None, Option(help="Measure until D_A and D_M have this relative error, such as 0.02.")
    ] = None,
    drive: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of the drive, if the headers are ambiguous.")
    ] = None,
    response: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of the response, if the headers are ambiguous.")
    ] = None,
    drives: Annotated[
        str | None, Option(metavar="V,V,...", help="The drive of each capture, or of a stack's frames.")
    ] = None,
    level: Annotated[float | None, Option(help="Use only the readings at this drive.")] = None,
    interval: Annotated[float | None, Option(help="The time between readings, in seconds.")] = None,
    layout: Annotated[str | None, Option(help="The twin's layout: parallel or multiplexed.")] = None,
    decimal: DecimalOption = None,
    sheet: SheetOption = None,
    binning: Annotated[
        int | None, Option(help="For a stack of frames: the number of pixel rows and columns in one channel.")
    ] = None,
    seed: SeedOption = None,
    out: OutOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit the transfer curve and the noise of a device or of a file's readings, and save a twin."""
    if bool(files) == bool(device):
        raise InputError("Pass either a file of readings or --device, such as --device sim:optical.")
    file_options = _drop_none(drive=drive, response=response, drives=_parse_drives(drives), level=level)
    file_options |= _drop_none(
        interval=interval, layout=layout, decimal=decimal, sheet=sheet, binning=binning
    )
    figure_file = FigureFile(figure, figure_size, dpi)
    check_outputs(twin, figure_file, out)
    result: Calibration | ArrayCalibration | ChannelCalibration | LoopCalibration
    if files:
        _reject_options(
            "needs --device, not a file", plan=plan, precision=precision, seed=seed, set=assignments
        )
        if len(files) == 1 and (stored := _load_calibration(files[0])):
            _reject_options("does not apply to a calibration's run file", **file_options, out=out)
            result = stored if dark is None else stored.reanalyse(dark=dark)
        else:
            from hwnoise.calibration.calibrate_file import calibrate_file

            result = calibrate_file(files, dark=dark, out=out, **file_options)
    else:
        from hwnoise.calibration.calibrate import calibrate

        _reject_options("needs a file, not --device", **file_options)
        with open_named_device(str(device), seed, assignments) as bench, show_progress():
            result = calibrate(bench, plan, dark=dark, out=out, **_drop_none(precision=precision))
    write_outputs(result, twin, figure_file, as_json)


@commands.command("compare")
def run_comparison(
    device: DeviceOption,
    twin: Annotated[str, Option(metavar="TWIN.toml", help="The twin that predicts the device.")],
    experiment: Annotated[
        str, Option(help="The experiment: noise, task, weights, or another registered one.")
    ] = "noise",
    runs: Annotated[
        int | None, Option(help="The number of runs on the device. The default is 5, or 3 for a task.")
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(
            help="The acceptable relative difference. The default is 0.05 for noise and for analog "
            "inference, and otherwise 0.1."
        ),
    ] = None,
    neurons: Annotated[
        int | None, Option(help="The number of neurons. The default is 20 for noise, and 50 for a task.")
    ] = None,
    gamma: Annotated[
        float | None, Option(help="For noise: the weight of the feedback. The default is 0.5.")
    ] = None,
    steps: Annotated[int | None, Option(help="For noise: the number of steps. The default is 40.")] = None,
    repeats: Annotated[
        int | None, Option(help="For noise: the number of repeats in each run. The default is 200.")
    ] = None,
    task: Annotated[
        str | None,
        Option(help="For a task: narma10 (the default), santafe, mackey-glass, lorenz, channel or memory."),
    ] = None,
    layer: Annotated[
        str | None, Option(help="For weights: the name of a LeNet layer. The default is the first.")
    ] = None,
    directory: Annotated[
        Path | None, Option("--folder", metavar="DIR", help="Save every run file here.")
    ] = None,
    seed: SeedOption = None,
    out: OutOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run an experiment on a device and on its twin, and test whether they agree."""
    from hwnoise.workflows.comparison.run import compare

    settings = _drop_none(neurons=neurons, gamma=gamma, steps=steps, repeats=repeats, task=task, layers=layer)
    with open_named_device(device, seed, assignments) as bench, show_progress():
        result = compare(
            bench, twin, experiment, runs=runs, tolerance=tolerance, folder=directory, out=out, **settings
        )
    print_result(result, as_json)


@commands.command("drift")
def report_drift(
    earlier: Annotated[Path, Argument(help="A twin, or a calibration's run file.")],
    later: Annotated[Path, Argument(help="A later twin or run file of the same device.")],
    as_json: JsonOption = False,
) -> None:
    """Test two calibrations for significant changes."""
    from hwnoise.calibration.results.drift import compare_calibrations

    result = compare_calibrations(*(_load_calibration(path) or path for path in (earlier, later)))
    if as_json:
        print_json(result.to_json())
    else:
        print_tables(result.tables())
