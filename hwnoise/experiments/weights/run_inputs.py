"""The model, data and metric of a weight experiment: their settings, their storage and their restoration."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypedDict

import numpy as np
import onnx
from pydantic import Field, SkipValidation

from hwnoise.core.errors import InputError
from hwnoise.inference.evaluator import Evaluator
from hwnoise.inference.metrics import IGNORED_CLASS, FunctionMetric, MetricFunction, resolve_metric
from hwnoise.inference.model import Model, open_model
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Input, Output, Plan, Record

_MAX_NOTE_BYTES = 480
_ALIASES = {"inputs": "images", "targets": "labels"}
LayersArgument = SkipValidation[Iterable[Any] | str | int | None]
_Optional = Annotated[Any, Field(None)]


class MetricOptions(TypedDict, total=False):
    metric: Annotated[SkipValidation[str | MetricFunction], Field("accuracy")]
    """The score: "accuracy", "mse", "perplexity", or a function that takes (outputs, targets) and returns
    a number."""
    higher_is_better: Annotated[bool | np.bool_ | None, Field(None)]
    """The direction of a metric that is a Python function. Without it, any change of the score counts as a
    loss."""
    ignore_index: Annotated[int, Field(IGNORED_CLASS)]
    """The label of the positions that are not scored, such as padding."""
    batch_size: Annotated[int | None, Field(None, ge=1)]
    """The maximum number of samples in one pass of the model. By default it is selected automatically."""
    images: _Optional
    """Another name for `inputs`."""
    labels: _Optional
    """Another name for `targets`."""


class ModelSettings(TypedDict, total=False):
    model: Any
    inputs: _Optional
    targets: _Optional


def _get_argument(settings: Mapping[str, Any], name: str) -> Any:
    value, alias = settings.get(name), settings.get(_ALIASES[name])
    if value is not None and alias is not None:
        raise InputError(f"{name} and {_ALIASES[name]} are the same argument; pass it once.")
    return alias if value is None else value


def build_evaluator(settings: Mapping[str, Any]) -> Evaluator:
    """Validate a run's `ModelSettings` and `MetricOptions` without running the model."""
    direction = settings["higher_is_better"]
    metric = resolve_metric(settings["metric"], None if direction is None else bool(direction))
    model, inputs = open_model(settings["model"], metric), _get_argument(settings, "inputs")
    if inputs is None:
        raise InputError("inputs is required: an array, a tuple or a dict of arrays, or a DataLoader.")
    targets = _get_argument(settings, "targets")
    return Evaluator(model, inputs, targets, metric, settings["ignore_index"], settings["batch_size"])


def is_accuracy(settings: Mapping[str, Any]) -> bool:
    return settings.get("metric", "accuracy") == "accuracy" and not settings.get("is_metric_function")


def get_array_names(settings: Mapping[str, Any]) -> tuple[str, str]:
    """Return the names under which a run file holds the scores and the clean score."""
    return ("accuracy", "clean_accuracy") if is_accuracy(settings) else ("scores", "clean_score")


def describe_metric(evaluator: Evaluator) -> dict[str, Any]:
    metric = evaluator.metric
    is_function = isinstance(metric, FunctionMetric)
    return {
        "metric": metric.name,
        "higher_is_better": metric.higher_is_better,
        "is_metric_function": is_function,
    }


def _build_sample_input(name: str, values: Any, description: str) -> Input:
    array = np.asarray(values).view()
    array.flags.writeable = False  # The log copies only writeable arrays.
    dims = ("image", *(f"{name}_axis_{axis}" for axis in range(1, array.ndim)))
    return Input(array, dims[: array.ndim], description=description)


def _store_arguments(evaluator: Evaluator) -> tuple[dict[str, Input], dict[str, Any]]:
    """Return the arrays and settings that hold, or else identify, the model and the data."""
    model, batch = evaluator.model, evaluator.source.arrays
    arrays, fingerprints, input_arrays = {}, {}, {}
    if (content := model.serialize_model()) is None:
        fingerprints["model"] = model.compute_fingerprint()
    else:
        arrays["model"] = Input(
            np.frombuffer(content, np.uint8), ("model_byte",), description="The ONNX file"
        )
    values = [] if batch is None else [*batch.inputs.values(), *[batch.targets] * (batch.targets is not None)]
    if (
        content is None
        or batch is None
        or any(np.asarray(value).dtype.kind not in "biuf" for value in values)
    ):
        fingerprints["inputs"] = evaluator.source.compute_fingerprint()
    else:
        for index, (key, value) in enumerate(batch.inputs.items()):
            input_arrays[key] = name = f"input_{index}" if index else "images"
            arrays[name] = _build_sample_input(name.removesuffix("s"), value, "The model's input")
        if batch.targets is not None:
            arrays["labels"] = _build_sample_input("label", batch.targets, "Each sample's target")
    return arrays, {"fingerprints": fingerprints, "input_arrays": input_arrays}


def build_run_plan(evaluator: Evaluator, positions: Sequence[int], plan: Plan) -> Plan:
    """Return `plan` on the layers at `positions`, with the model, the data and a first, clean block."""
    layers, (arrays, storage) = evaluator.model.layers, _store_arguments(evaluator)
    settings = plan.settings | describe_metric(evaluator) | evaluator.settings | storage
    inputs = {
        **arrays,
        "layer": Input(np.array([layers[index].name for index in positions]), ("layer",)),
        "layer_position": Input(np.array(positions), ("layer",), description="Index in the model"),
    } | plan.inputs
    outputs = {
        get_array_names(settings)[1]: Output((), (), description="With exact weights and no noise"),
        "classes": Output((), (), "int64", description="The model's class count"),
        "layer_note": Output(
            (len(positions),), ("layer",), f"S{_MAX_NOTE_BYTES}", description="From the device"
        ),
    } | plan.outputs
    if settings["is_metric_function"]:
        outputs["metric_groups"] = Output(
            (), (), "int64", description="Calls of the metric function per score"
        )
    is_analog = inputs["is_analog"].values if "is_analog" in inputs else np.ones(len(positions), bool)
    coverage = evaluator.model.compute_coverage(np.array(positions)[is_analog].tolist())
    settings |= {"images": evaluator.sample_count, "sample_noun": evaluator.sample_noun}
    settings |= {"coverage": coverage.to_json(), "is_shifted": evaluator.targets.is_shifted}
    return Plan(settings, inputs, outputs, 1 + plan.blocks, {"evaluator": evaluator})


def list_unstored_arguments(record: Record) -> list[str]:
    """Return the arguments that a resume needs, because the run file does not hold them."""
    return [
        *record.settings.get("fingerprints", {}),
        *["metric"] * bool(record.settings.get("is_metric_function")),
    ]


def _add_targets(names: list[str]) -> list[str]:
    return [item for name in names for item in ((name, "targets") if name == "inputs" else (name,))]


def _check_model(model: Model, record: Record, is_passed: bool) -> None:
    """Raise if `model` is not that of the run, or if an earlier release divided it into other layers."""
    if is_passed and (
        model.serialize_model() != record.arrays["model"].tobytes()
        if "model" in record.arrays
        else model.compute_fingerprint() != record.settings["fingerprints"]["model"]
    ):
        raise InputError("model differs from the run's model in its weights or its structure.")
    layers, positions = model.layers, record.arrays["layer_position"].tolist()
    if [layers[index].name for index in positions if index < len(layers)] != list(record.arrays["layer"]):
        raise InputError(
            f"hwnoise {record.versions['hwnoise']} divided this model into other layers, without its tied or "
            "recurrent weights; start a new run."
        )


def restore_model(record: Record, source: Any, metric: Any = None) -> Model:
    """Return the run's model, from `source` or else from the record."""
    if source is None and "model" not in record.arrays:
        raise InputError("A run file does not hold a PyTorch module; pass it as model.")
    stored = onnx.load_model_from_string(record.arrays["model"].tobytes()) if source is None else source
    _check_model(
        model := open_model(stored, metric or resolve_metric("accuracy")), record, source is not None
    )
    return model


def restore_evaluator(record: Record, arguments: Mapping[str, Any]) -> Evaluator:
    """Return the run's evaluator from its record, and from the `arguments` that the record cannot hold."""
    settings, required = record.settings, list_unstored_arguments(record)
    if unknown := sorted(arguments.keys() - {"model", "metric", *_ALIASES, *_ALIASES.values()}):
        raise InputError(f"This run resumes with model, inputs, targets and metric, not with {unknown[0]}.")
    inputs, targets = _get_argument(arguments, "inputs"), _get_argument(arguments, "targets")
    if any({**arguments, "inputs": inputs}.get(name) is None for name in required):
        keywords = ", ".join(f"{name}=..." for name in _add_targets(required))
        raise InputError(
            f"A run file holds no code, so this run resumes only in Python, with its original arguments: "
            f"hwnoise.resume(path, {keywords})."
        )
    name = settings.get("metric", "accuracy")
    metric = resolve_metric(arguments.get("metric") or name, settings.get("higher_is_better"))
    if (metric.name, isinstance(metric, FunctionMetric)) != (name, "metric" in required):
        raise InputError(f"The run's metric is {name}, not {metric.name}.")
    model = restore_model(record, arguments.get("model"), metric)

    def open_data(inputs: Any, targets: Any) -> Evaluator:
        ignore_index, batch_size = settings.get("ignore_index", IGNORED_CLASS), settings.get("batch_size")
        return Evaluator(model, inputs, targets, metric, ignore_index, batch_size)

    evaluator = None if inputs is None else open_data(inputs, targets)
    if (fingerprint := settings.get("fingerprints", {}).get("inputs")) is None:
        names = settings.get("input_arrays") or {model.input_names[0]: "images"}
        stored = open_data(
            {key: record.arrays[name] for key, name in names.items()}, record.arrays.get("labels")
        )
        if evaluator is None:
            return stored
        fingerprint = stored.source.compute_fingerprint()
    assert evaluator is not None
    if evaluator.source.compute_fingerprint() != fingerprint:
        raise InputError("inputs and targets differ from the run's data, or are divided into other batches.")
    return evaluator


def get_evaluator(log: RunLog) -> Evaluator:
    """Return the evaluator of a new or resumed run, with the run's layers selected."""
    log.resume_arguments = _add_targets(list_unstored_arguments(log.record))
    evaluator: Evaluator = log.attachments.get("evaluator") or restore_evaluator(log.record, {})
    _ = evaluator.profile  # raises for inputs or targets that do not fit the model
    evaluator.model.select_layers(log["layer_position"].tolist())
    return evaluator
