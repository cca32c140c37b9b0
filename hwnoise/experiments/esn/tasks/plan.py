"""The plan of a task experiment: its reservoir, input mapping, seeds, variants and trials."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.device import Device
from hwnoise.device.reservoir import Reservoir, validate_reservoir
from hwnoise.device.state_source import StateSource
from hwnoise.experiments.esn.input_mapping import INPUT_MAPPINGS, fit_input_map, resolve_input_range
from hwnoise.experiments.esn.option_checks import explain_state_source, reject_generator_options
from hwnoise.experiments.esn.reservoirs import check_matrix_options
from hwnoise.experiments.esn.stored_reservoir import store_reservoir
from hwnoise.experiments.esn.tasks.curve import READINGS_SHAPE, select_curve_drives
from hwnoise.experiments.esn.tasks.options import MAX_NEURONS, GeneratedReservoirOptions, StudyOptions
from hwnoise.runfile.record import Input, Output, Plan

_INPUT_SCALES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0)
_BENCH_INPUT_SCALES = (0.03, 0.1, 0.3, 1.0)
_DEFAULT_MAPPINGS = {"generated": "standardise", "explicit": "none", "device": "range"}
_MAX_STORED_VALUES = 2**25
_SAMPLE_STEPS, _SAMPLE_NODES = 200, 100


@dataclass(frozen=True)
class StudyShape:
    """What a task needs to know about the reservoirs to prepare its data."""

    seeds: range
    variant_count: int
    max_nodes: int
    is_hardware: bool
    source: StateSource | None
    reservoir: Reservoir | None

    def count_inputs(self, channel_count: int) -> int:
        """Return the reservoir's input count, which equals `channel_count` if it can be chosen."""
        if self.source is not None:
            return self.source.adapt_input_count(channel_count).input_count
        return channel_count if self.reservoir is None else len(self.reservoir.input_matrix)

    def build_readout_outputs(
        self,
        prediction_count: int,
        target_count: int,
        feature_count: int | None = None,
        step_dim: str = "test_step",
    ) -> dict[str, Output]:
        """Declare the predictions and the readout of each variant, for as many seeds as fit in the limit."""
        feature_count = feature_count or self.max_nodes
        seed_size = self.variant_count * target_count * (prediction_count + 2 * feature_count)
        stored_seed_count = min(len(self.seeds), max(1, _MAX_STORED_VALUES // seed_size))

        def declare_output(sizes: dict[str, int], description: str) -> Output:
            sizes = {
                "variant": self.variant_count,
                "kept_seed": stored_seed_count,
                **sizes,
                "readout": target_count,
            }
            return Output(tuple(sizes.values()), tuple(sizes), description=description)

        return {
            "test_predictions": declare_output({step_dim: prediction_count}, "readout output"),
            "readout_weights": declare_output({"feature": feature_count}, "readout weights"),
            "readout_intercept": declare_output({}, "readout intercept"),
        }


type TaskPreparation = Callable[[Any, StudyShape], Plan]
"""Returns a task's settings and arrays. They include `task`, `metric` and inputs[series, step, input]."""


def get_reservoir_type(settings: Mapping[str, Any]) -> str:
    """Return generated, explicit (the option `reservoir`) or device (its state source) for a stored run."""
    return str(settings.get("reservoir_type", "generated"))


def get_loss_name(settings: Mapping[str, Any]) -> str:
    """Return the name of the output that selects the input scale."""
    return "validation_nmse" if settings["metric"] in ("nmse", "ser", "capacity") else "validation_loss"


def select_reservoir(device: Device, options: StudyOptions) -> tuple[str, int]:
    """Return the reservoir's type and node count; raise if an option does not apply to that type."""
    if device.has_state_source:
        reservoir_type, node_count = "device", device.state_source.node_count
        reason = explain_state_source(device.name)
        if options["reservoir"] is not None:
            raise InputError(f"reservoir does not apply, because {reason}.")
    elif options["reservoir"] is not None:
        reservoir_type, node_count = "explicit", validate_reservoir(options["reservoir"]).n
        reason = "reservoir is passed explicitly"
    else:
        check_matrix_options(options["matrix"], density=options["density"] is not None)
        return "generated", options["neurons"]
    reject_generator_options(options, GeneratedReservoirOptions, node_count, reason)
    if node_count > MAX_NEURONS:
        raise InputError(f"A task takes at most {MAX_NEURONS:,} nodes, not {node_count:,}.")
    return reservoir_type, node_count


def _resolve_input_settings(
    options: StudyOptions, shape: StudyShape, reservoir_type: str, task: Plan
) -> dict[str, Any]:
    """Return the input mapping and its range; raise if the reservoir would reject the mapped series."""
    mapping = options["input_mapping"] or (
        "range" if options["input_range"] else _DEFAULT_MAPPINGS[reservoir_type]
    )
    if mapping not in INPUT_MAPPINGS:
        raise build_unknown_name_error("input_mapping", mapping, INPUT_MAPPINGS)
    if options["input_range"] and mapping != "range":
        raise InputError(f"input_range needs input_mapping=range, not {mapping}.")
    all_series = task.inputs["inputs"].values
    channel_count = all_series.shape[2]
    input_count = shape.count_inputs(channel_count)
    if input_count != channel_count and (channel_count > 1 or shape.source is None):
        raise InputError(
            f"{task.settings['task']} has {channel_count} channels, but the reservoir takes {input_count}."
        )
    source = shape.source and shape.source.adapt_input_count(channel_count)
    bounds = resolve_input_range(options["input_range"], source, input_count)
    if source is not None and source.input_range is not None:
        for series in all_series:
            input_map = fit_input_map(mapping, series, series, bounds, options["input_scale"] or 1.0)
            source.validate_inputs(input_map.map_values(series))
    return {"input_mapping": mapping, "input_range": bounds}


def build_study_plan(
    device: Device,
    options: StudyOptions,
    variants: Sequence[str],
    prepare_task: TaskPreparation,
    *,
    max_nodes: int | None = None,
    hardware_variant_count: int | None = None,
    **extra_settings: Any,
) -> Plan:
    """Declare the transfer curve's block, one block per variant and trial, and one per seed for the filter.

    `max_nodes` is the largest variant's node count, if that exceeds the first's. On a bench, the states of
    the first `hardware_variant_count` variants (by default all) are recorded. `extra_settings` are stored.
    """
    reservoir_type, node_count = select_reservoir(device, options)
    source = device.state_source if reservoir_type == "device" else None
    is_hardware, first_seed = (source or device.neurons).scarce_readings, options["first_seed"]
    if source is None:
        device.neurons.check_neuron_count(max_nodes or node_count)
    seeds = range(first_seed, first_seed + (options["seeds"] or (3 if is_hardware else 6)))
    shape = StudyShape(
        seeds, len(variants), max_nodes or node_count, is_hardware, source, options["reservoir"]
    )
    task = prepare_task(options, shape)

    stored_names = StudyOptions.__optional_keys__ - {"reservoir"}
    if reservoir_type != "generated":
        stored_names -= GeneratedReservoirOptions.__optional_keys__
    settings = {name: value for name, value in options.items() if name in stored_names} | task.settings
    settings |= {"reservoir_type": reservoir_type, "neurons": node_count, "seeds": len(seeds)}
    settings |= _resolve_input_settings(options, shape, reservoir_type, task)
    scales: Sequence[float] = [options["input_scale"] or 1.0]
    if reservoir_type == "generated" and not options["input_scale"]:
        scales = _BENCH_INPUT_SCALES if is_hardware else _INPUT_SCALES
    inputs = task.inputs | {
        "seed": Input(np.array(seeds), ("seed",), description="determines a reservoir and its series"),
        "scale": Input(np.array(scales), ("scale",)),
        "variant": Input(np.array(variants), ("variant",)),
    }
    trial_count, metric = (len(scales) if len(scales) > 1 else 0) + len(seeds), settings["metric"]
    per_trial = (len(variants), trial_count), ("variant", "trial")
    outputs = task.outputs | {
        get_loss_name(settings): Output(*per_trial, description="first per input scale, then per seed"),
        "test_score": Output(*per_trial, description=f"{metric}; NaN in the search for the input scale"),
        "trial_ridge": Output(*per_trial, description="as a fraction of the states' mean variance"),
        "saturated": Output(*per_trial, "int64", description="drives clipped to the drive range"),
        "flagged": Output(*per_trial, "int64", description="clipped or limited readings"),
        "reading_count": Output(*per_trial, "int64", description="steps times nodes"),
        "filter_score": Output((len(seeds),), ("seed",), description="a linear filter's test score"),
        "state_sample": Output(
            (_SAMPLE_STEPS, min(node_count, _SAMPLE_NODES)),
            ("sample_step", "sample_node"),
            "float32",
            description="the first states after the washout, for the first variant and seed",
        ),
    }
    if source is None:
        inputs["curve_drive"] = Input(select_curve_drives(device.neurons), ("curve_drive",))
        outputs["curve_readings"] = Output(
            READINGS_SHAPE, ("curve_pass", "curve_drive", "curve_slot"), "float32"
        )
    if shape.reservoir is not None:
        reservoir_settings, reservoir_arrays = store_reservoir(shape.reservoir)
        settings, inputs = settings | reservoir_settings, inputs | reservoir_arrays
    if is_hardware:
        step_count = task.inputs["inputs"].values.shape[1]
        sizes = hardware_variant_count or len(variants), trial_count, step_count, shape.max_nodes
        outputs["states"] = Output(sizes, ("measured", "trial", "step", "neuron"), "float32", description="y")
    return Plan(settings | extra_settings, inputs, outputs, 1 + len(variants) * trial_count + len(seeds))
