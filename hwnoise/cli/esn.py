"""`hwnoise esn`: noise, task, generate, classify, budget, tolerance and remedies."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwnoise.cli.experiment_command import ExperimentCommand, run_experiment
from hwnoise.cli.options import (
    DecimalOption,
    DeviceOption,
    JsonOption,
    OutOption,
    SeedOption,
    SetOption,
    SheetOption,
)
from hwnoise.cli.output import print_result

if TYPE_CHECKING:
    from hwnoise.runfile.result import Result

_InputOption = Annotated[
    list[str] | None, typer.Option("--input", help="An input column of the file. Repeat it for several.")
]

commands = typer.Typer()


@commands.command("noise", cls=ExperimentCommand.bind_experiment("esn_noise"))
def run_noise_study(
    context: typer.Context,
    device: DeviceOption,
    seed: SeedOption = None,
    out: OutOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """The output's mean, variance and SNR at each step, over many repeats."""
    print_result(run_experiment(context, device, seed, assignments, out), as_json)


def _run_on_file_or_name(
    context: typer.Context,
    device: str,
    seed: int | None,
    assignments: list[str] | None,
    out: Path | None,
    **settings: Any,
) -> Result:
    """Run the command's experiment after it has loaded the file that `settings` name, if any."""
    assert isinstance(context.command, ExperimentCommand)
    context.obj = context.command.experiment.resolve_fixed_settings(context.obj | settings, {}, Path())
    return run_experiment(context, device, seed, assignments, out)


def run_task_study(
    context: typer.Context,
    task: Annotated[
        str,
        typer.Argument(
            help="The task: narma10 or another order, santafe, mackey-glass, lorenz, channel, memory, or a"
            " file with one row per step."
        ),
    ],
    device: DeviceOption,
    inputs: _InputOption = None,
    targets: Annotated[
        list[str] | None, typer.Option("--target", help="A target column of the file. Repeat it for several.")
    ] = None,
    decimal: DecimalOption = None,
    sheet: SheetOption = None,
    seed: SeedOption = None,
    out: OutOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    settings = {"task": task, "inputs": inputs, "targets": targets, "decimal": decimal, "sheet": sheet}
    print_result(_run_on_file_or_name(context, device, seed, assignments, out, **settings), as_json)


@commands.command("generate", cls=ExperimentCommand.bind_experiment("esn_generate"))
def run_generation(
    context: typer.Context,
    series: Annotated[
        str,
        typer.Argument(help="The series: lorenz, mackey-glass, santafe, or a file with one row per step."),
    ],
    device: DeviceOption,
    levels: Annotated[
        list[float] | None,
        typer.Option("--level", help="A value of --term at which to score too. Repeat it for several."),
    ] = None,
    inputs: _InputOption = None,
    decimal: DecimalOption = None,
    sheet: SheetOption = None,
    seed: SeedOption = None,
    out: OutOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """The valid prediction time of a forecast that is fed back as the input."""
    settings = {"series": series, "levels": levels, "inputs": inputs, "decimal": decimal, "sheet": sheet}
    print_result(_run_on_file_or_name(context, device, seed, assignments, out, **settings), as_json)


@commands.command("classify", cls=ExperimentCommand.bind_experiment("esn_classify"))
def run_classification(
    context: typer.Context,
    file: Annotated[
        Path, typer.Argument(help="A table with one row per step; a sequence is consecutive rows.")
    ],
    device: DeviceOption,
    sequence_column: Annotated[str, typer.Option(help="The column that identifies a sequence.")] = "sequence",
    label_column: Annotated[str, typer.Option(help="The column with a sequence's label.")] = "label",
    inputs: _InputOption = None,
    decimal: DecimalOption = None,
    sheet: SheetOption = None,
    seed: SeedOption = None,
    out: OutOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """The accuracy of classifying sequences, which may differ in length."""
    settings = {
        "sequences": file,
        "sequence_column": sequence_column,
        "label_column": label_column,
        "inputs": inputs,
        "decimal": decimal,
        "sheet": sheet,
    }
    print_result(_run_on_file_or_name(context, device, seed, assignments, out, **settings), as_json)


for _name, _summary in {
    "task": "A task's score, with the noise-free and linear-filter scores.",
    "budget": "The score with each noise term disabled in turn.",
    "tolerance": "The noise level, or the number of bits, at which the score crosses a limit.",
    "remedies": "More neurons, averaging, pooling and a ghost neuron, at equal cost.",
}.items():
    commands.command(_name, cls=ExperimentCommand.bind_experiment(f"esn_{_name}"), help=_summary)(
        run_task_study
    )
