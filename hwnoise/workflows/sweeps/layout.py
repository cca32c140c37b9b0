"""A sweep's output arrays. Planning a sample of its points finds their sizes, and any invalid setting."""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.keys import KeySource
from hwnoise.experiments.base import Experiment
from hwnoise.experiments.registry import get_experiment
from hwnoise.runfile.record import Input, Output, Plan
from hwnoise.runfile.storage import check_memory
from hwnoise.runfile.tables import INTERVAL_SUFFIXES, select_even_indices, strip_bound_suffix
from hwnoise.workflows.sweeps.points import OUTCOMES, Job, extract_scalar_metrics, suppress_logging
from hwnoise.workflows.sweeps.units import get_unit

_SAMPLES_PER_AXIS = 32
_TEXT_DTYPE = "S48"


class _Layout:
    """The union of the planned points' arrays. An array that is shorter at some points is padded."""

    def __init__(self) -> None:
        self.examples: dict[str, Input] = {}
        """Each metric at the first point that has it."""
        self.default_names: list[str] = []
        """The metrics that are stored if `keep` is None."""
        self.sizes: dict[str, int] = {}
        self.labels: dict[str, Input | None] = {}
        """Each dimension's labels, or None if they differ between points."""
        self.max_run_bytes = 0
        self.first_settings: dict[str, Any] = {}
        """The first point's effective settings, including defaults."""

    def add_point(self, result: Experiment) -> None:
        """Extend the layout to hold the metrics of `result`, which has no block done."""
        record, arrays = result.record, result.collect_arrays()
        self.first_settings = self.first_settings or result.settings
        self.max_run_bytes = max(self.max_run_bytes, sum(array.nbytes for array in record.arrays.values()))
        if result.origin == "emulator":
            check_memory(self.max_run_bytes, "A single point")
        # A metric that is None before the run is stored as text, which can represent any later value.
        scalars = {
            name: Input(np.array(b"" if value is None else value), (), get_unit(type(result), name))
            for name, value in extract_scalar_metrics(result.summary()).items()
        }
        names = [*scalars, *result.compute_derived_arrays(), *filter(arrays.get, result.headline_metrics)]
        names = names or [name for name, label in record.labels.items() if label.is_output]
        self.default_names = list(dict.fromkeys(self.default_names + names))
        self.examples = arrays | scalars | self.examples
        for name, entry in arrays.items():
            for dim, size in zip(entry.dims, np.shape(entry.values), strict=True):
                self.sizes[dim] = max(size, self.sizes.get(dim, 0))
            if entry.dims == (name,) and (previous := self.labels.get(name, entry)):
                short, long = sorted((entry, previous), key=lambda labels: len(labels.values))
                is_prefix = np.array_equal(short.values, long.values[: len(short.values)])
                self.labels[name] = long if is_prefix else None

    def select_metrics(self, keep: Sequence[str] | None) -> list[str]:
        """Return the metrics to store, followed by their dimensions whose labels differ between points."""
        names = self.default_names
        if keep is not None:
            if unknown_names := [name for name in keep if name not in self.examples]:
                raise build_unknown_name_error("metric", unknown_names[0], self.examples)
            names = list(dict.fromkeys(name + suffix for name in keep for suffix in INTERVAL_SUFFIXES))
        names = [name for name in names if name in self.examples and name not in self.labels]
        if not names:
            raise InputError(f"keep must name at least one of {', '.join(self.default_names)}, not {keep}.")
        dims = dict.fromkeys(dim for name in names for dim in self.examples[name].dims)
        return names + [dim for dim in dims if dim in self.labels and self.labels[dim] is None]


def add_outputs(plan: Plan, job: Job, keep: Sequence[str] | None) -> Plan:
    """Return `plan` with a block for each point, and an output for the outcome and for each stored metric."""

    def avoid_name_conflict(name: str) -> str:
        """Prefix the name of a point's metric or dimension if an axis or a run file dataset has it."""
        name, reserved_names = name.replace("/", "_"), {*job.axes, "outcome", "status", "log"}
        return f"result_{name}" if {name, strip_bound_suffix(name)} & reserved_names else name

    layout = _plan_points(job)
    legend = ", ".join(f"{code} {outcome}" for code, outcome in enumerate(OUTCOMES))
    outputs = {"outcome": Output(job.shape, tuple(job.axes), "uint8", "", legend)}
    inputs, source_names = dict(plan.inputs), {}
    for source_name in layout.select_metrics(keep):
        example = layout.examples[source_name]
        name = avoid_name_conflict(f"{source_name}_label" if source_name in example.dims else source_name)
        source_names[name] = source_name
        # Integers are stored as floats, so that NaN can mark a point without a value.
        dtype = np.asarray(example.values).dtype
        stored_dtype = _TEXT_DTYPE if dtype.kind in "SU" else "float32" if dtype == np.float32 else "float64"
        shape = (*job.shape, *(layout.sizes[dim] for dim in example.dims))
        dims = (*job.axes, *map(avoid_name_conflict, example.dims))
        outputs[name] = Output(shape, dims, stored_dtype, example.unit, example.description)
        for dim in example.dims:
            if (labels := layout.labels.get(dim)) and len(labels.values) == layout.sizes[dim]:
                inputs[avoid_name_conflict(dim)] = copy.replace(labels, dims=(avoid_name_conflict(dim),))
    settings = plan.settings | {"first_point": layout.first_settings, "figures": source_names}
    return Plan(settings | {"largest_run": layout.max_run_bytes}, inputs, outputs, math.prod(job.shape))


def _plan_points(job: Job) -> _Layout:
    layout, device, device_recipe = _Layout(), None, None
    with contextlib.ExitStack() as stack:
        for point in _select_points_to_plan(job):
            recipe, settings = job.split_settings(point)
            with _locate_errors(job, point), suppress_logging() if point else contextlib.nullcontext():
                KeySource(recipe["seed"])  # validates the seed, because a new seed does not reopen the device
                if device is None or device_recipe != recipe | {"seed": 0}:
                    stack.close()
                    device = stack.enter_context(job.session.open_device(recipe, job.is_emulated(point)))
                    device_recipe = recipe | {"seed": 0}
                layout.add_point(job.build_empty_result(device, settings))
    return layout


@contextlib.contextmanager
def _locate_errors(job: Job, point: int) -> Iterator[None]:
    """Convert an invalid setting's error to an `InputError` that names the axis values of `point`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        message = str(error) if isinstance(error, InputError) else f"A setting has the wrong type ({error})."
        valid_names = get_experiment(job.experiment).list_setting_names()
        for name in job.device_settings:
            # A misspelt setting of the experiment is passed to the device, which rejects it.
            is_unknown = message.startswith("Unknown") and repr(name) in message
            if is_unknown and get_close_matches(name.lower(), valid_names, 1, 0.75):
                raise build_unknown_name_error(f"setting of {job.experiment}", name, valid_names) from None
        raise InputError(f"At {job.describe_point(point)}: {message}" if point else message) from error


def _select_points_to_plan(job: Job) -> Iterator[int]:
    """Yield every point on a bench; otherwise the first, its variations along each axis, and the last."""
    if job.benches:
        yield from range(math.prod(job.shape))
        return
    yield 0
    for axis, values in enumerate(job.axes.values()):
        indices = set(range(len(values))) if isinstance(values, list) else {values.argmin(), values.argmax()}
        indices.update(select_even_indices(len(values), _SAMPLES_PER_AXIS))
        yield from (int(index) * math.prod(job.shape[axis + 1 :]) for index in sorted(indices - {0}))
    yield math.prod(job.shape) - 1
