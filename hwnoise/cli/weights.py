"""The commands `layers`, `weights`, `analog`, `budget` and `digital`."""

import contextlib
import math
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from hwnoise.cli.experiment_command import ExperimentCommand, run_experiment
from hwnoise.cli.options import DeviceOption, JsonOption, OutOption, SeedOption, SetOption, open_named_device
from hwnoise.cli.output import print_json, print_line, print_result, print_tables
from hwnoise.core.errors import InputError

commands = typer.Typer()

_LIST_OPTIONS = ("--factors", "--times", "--layers", "--noisy-layers", "--mean", "--std")
_EXPERIMENT_SPECIFIC_OPTIONS = {"factors", "times", "neurons", "noisy_layers", "adc_bound"}
_MAX_RANGE_STEPS = 100_000

ModelArgument = Annotated[
    Path | None, typer.Argument(metavar="[MODEL.onnx]", help="An ONNX model; by default the bundled LeNet.")
]
DataOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="IDX, NPY or NPZ inputs, or mnist; by default 2,000 bundled digits."),
]
LabelsOption = Annotated[Path | None, typer.Option(metavar="FILE", help="The labels, if --data has none.")]
LimitOption = Annotated[int | None, typer.Option(metavar="N", help="Use N images, sampled from every class.")]


class _ModelCommand(ExperimentCommand):
    """Accepts lists after an option, and omits the options that only the other experiment has."""

    def get_params(self, ctx: Any) -> list[Any]:
        omitted = _EXPERIMENT_SPECIFIC_OPTIONS.difference(self.experiment.list_setting_names())
        return [parameter for parameter in super().get_params(ctx) if parameter.name not in omitted]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `--factors 1 2` as `--factors 1 --factors 2`."""
        expanded: list[str] = []
        for argument in args:
            is_value = not argument.startswith("--") and not argument.lower().endswith(".onnx")
            if is_value and len(expanded) > 1 and expanded[-2] in _LIST_OPTIONS:
                expanded.append(expanded[-2])
            option, equals, value = argument.partition("=")
            expanded += [option, value] if equals and option in _LIST_OPTIONS else [argument]
        return super().parse_args(ctx, expanded)


def _split_items(arguments: list[str] | None) -> list[str] | None:
    return arguments and [item.strip() for item in ",".join(arguments).split(",") if item.strip()]


def _parse_numbers(option: str, arguments: list[str] | None) -> list[float] | None:
    """Parse numbers, and inclusive ranges FIRST:LAST:STEP."""
    if arguments is None:
        return None
    for text in arguments:
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
            alternatives = f"{text.replace(',', '')} or {text.replace(',', ' ')}"
            raise InputError(f"{option} {text} could be one number or several; write {alternatives}.")
    numbers = []
    for item in _split_items(arguments) or []:
        try:
            parts = [float(part) for part in item.split(":")]
            first, last, step = parts if len(parts) > 1 else (0, 0, 1)
        except ValueError:
            raise InputError(f"{option} takes numbers or a range FIRST:LAST:STEP, not {item!r}.") from None
        if not (0 < step < math.inf and 0 <= (last - first) / step < _MAX_RANGE_STEPS):
            raise InputError(f"{option} {item} must ascend in fewer than {_MAX_RANGE_STEPS:,} steps.")
        indices = range(math.floor((last - first) / step + 1e-9) + 1)
        numbers += [float(f"{first + step * index:.12g}") for index in indices] if len(parts) > 1 else parts
    return numbers


@commands.command("layers")
def print_layers(model: ModelArgument = None, as_json: JsonOption = False) -> None:
    """List the layers of an ONNX model that can be perturbed, and the weights that cannot."""
    from hwnoise.inference.datasets import bundled_lenet
    from hwnoise.inference.graph import Graph, load_model
    from hwnoise.inference.layers import compute_layer_coverage, find_layers
    from hwnoise.runfile.tables import Table

    graph = Graph(load_model(model or bundled_lenet()))
    coverage = compute_layer_coverage(graph, layers := find_layers(graph))
    columns = ["name", "tensor", "op_type", "outputs", "inputs", "weights", "uses"]
    rows: list[list[Any]] = [
        [layer.name, layer.tensor, layer.op_type, *layer.shape, layer.weight_count, len(layer.uses)]
        for layer in layers
    ]
    if as_json:
        print_json(
            {"layers": [dict(zip(columns, row, strict=True)) for row in rows]} | coverage.build_summary()
        )
    else:
        print_tables([Table("Layers", columns, rows)])
        print_line(coverage.format_note())


def run_model_experiment(
    context: typer.Context,
    device: DeviceOption,
    model: ModelArgument = None,
    data: DataOption = None,
    labels: LabelsOption = None,
    limit: LimitOption = None,
    metric: Annotated[
        str, typer.Option(metavar="NAME", help="The score: accuracy, mse or perplexity.")
    ] = "accuracy",
    divide: Annotated[
        float | None, typer.Option(help="First divide the pixels by this. The default is 255 for bytes.")
    ] = None,
    invert: Annotated[
        bool | None,
        typer.Option(
            help="After --divide, replace x by 1 - x. By default, only dark images for the bundled LeNet "
            "are inverted."
        ),
    ] = None,
    mean: Annotated[
        list[str] | None,
        typer.Option(metavar="M...", help="After --invert, subtract this value, or one value per channel."),
    ] = None,
    std: Annotated[
        list[str] | None,
        typer.Option(metavar="S...", help="After --mean, divide by this value, or one value per channel."),
    ] = None,
    layers: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME...", help="The layers to put on the device. The default is all."),
    ] = None,
    factors: Annotated[
        list[str] | None,
        typer.Option(
            metavar="F...",
            help="The multiples of the weight error, as numbers or FIRST:LAST:STEP. The default is "
            "0.2:10:0.2.",
        ),
    ] = None,
    times: Annotated[
        list[str] | None,
        typer.Option(
            metavar="T...",
            help="The times since programming, in seconds. By default they reach a year for emulated cells.",
        ),
    ] = None,
    adc_bound: Annotated[
        str | None,
        typer.Option(
            metavar="B|calibrate",
            help="The range of the ADC in full-scale cells, or calibrate to fit it. The default is the "
            "device's, or else 12 with --adc-bits.",
        ),
    ] = None,
    neurons: Annotated[
        str | None, typer.Option(metavar="TWIN", help="Take neuron noise from this twin or preset.")
    ] = None,
    noisy_layers: Annotated[
        list[str] | None, typer.Option(metavar="NAME...", help="Apply neuron noise to these layers only.")
    ] = None,
    seed: SeedOption = None,
    out: OutOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    from hwnoise.experiments.weights.scored_run import ScoredRun

    settings: dict[str, Any] = {"model": model, "data": data, "labels": labels, "limit": limit}
    settings |= {"divide": divide, "invert": invert, "adc_bound": adc_bound, "metric": metric}
    for name, arguments in {"factors": factors, "times": times, "mean": mean, "std": std}.items():
        settings[name] = _parse_numbers(f"--{name}", arguments)
    settings |= {"layers": _split_items(layers), "noisy_layers": _split_items(noisy_layers)}
    specified = {name: value for name, value in settings.items() if value is not None}
    settings = ScoredRun.resolve_fixed_settings(specified, {}, Path())
    with contextlib.ExitStack() as stack:
        if neurons:
            settings["neurons"] = stack.enter_context(open_named_device(neurons, seed, None))
        result = run_experiment(context, device, seed, assignments, out, **settings)
    print_result(result, as_json)


for _name, _experiment, _summary in [
    ("weights", "weight_sweep", "The score with a device's weight errors, scaled, in one layer at a time."),
    ("digital", "select_digital_layers", "Which layers to keep digital, for a given loss in score."),
    ("budget", "inference_budget", "Which source of error costs analog inference the most."),
    ("analog", "analog_inference", "The score with all layers in hardware, against time since programming."),
]:
    _command_type = _ModelCommand.bind_experiment(_experiment)
    commands.command(_name, cls=_command_type, help=_summary)(run_model_experiment)
