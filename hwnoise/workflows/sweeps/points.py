"""Execution of a sweep's points, and extraction of the metrics that the sweep stores."""

import contextlib
import logging
import operator
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hwnoise.core.errors import DivergenceError, InputError, InstrumentError
from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key
from hwnoise.experiments.base import Experiment
from hwnoise.experiments.registry import get_experiment
from hwnoise.kernels.pool import serial_blas
from hwnoise.runfile.log import RunLog, build_empty_record, get_versions
from hwnoise.runfile.progress import watch_progress
from hwnoise.runfile.record import Output, Record
from hwnoise.runfile.result import Result
from hwnoise.runfile.resume import check_same_instruments, finish_run
from hwnoise.workflows.devices import reopen_device
from hwnoise.workflows.runs import load_run
from hwnoise.workflows.sweeps.bench_session import BenchSession
from hwnoise.workflows.sweeps.stored_settings import deserialize_setting

OUTCOMES = ("not run", "done", "done with a note", "diverged", "refused")
"""The names of the codes in the `outcome` array. Run files store them in their events."""

_is_suppressed = ContextVar("is_suppressed", default=False)
logging.getLogger("hwnoise").addFilter(lambda record: not _is_suppressed.get())


def suppress_logging() -> contextlib.AbstractContextManager[object]:
    """Drop log messages until the end of the `with` block, because every point would repeat them."""
    return _is_suppressed.set(True)


def extract_scalar_metrics(summary: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten the numbers and strings of a summary. An interval becomes NAME, NAME_low and NAME_high."""
    metrics: dict[str, Any] = {}
    for key, value in summary.items():
        name = prefix + key
        if isinstance(value, Interval):
            metrics |= {name: value.value, f"{name}_low": value.low, f"{name}_high": value.high}
        elif isinstance(value, Mapping):
            metrics |= extract_scalar_metrics(value, f"{name}_")
        elif isinstance(value, str):
            metrics[name] = value.encode(errors="replace")
        elif value is None or isinstance(value, int | float | np.number | np.bool_):
            metrics[name] = None if value is None else float(value)
    return metrics


@dataclass
class Batch:
    """The results of a range of points. The first axis of each array indexes the points."""

    points: range
    arrays: dict[str, Array]
    messages: dict[str, str] = field(default_factory=dict)
    """For each outcome except "done", the message of the first point that had it."""
    seconds: float = 0.0
    versions: dict[str, str] = field(default_factory=get_versions)


class Job:
    """Everything that a worker needs to run any point of a sweep. It is sent to each worker once."""

    def __init__(self, record: Record, session: BenchSession | None = None) -> None:
        self.session = session or BenchSession({})
        settings = record.settings
        self.key, self.experiment = record.key, settings["experiment"]
        self.devices: dict[str, dict[str, Any]] = record.device["members"]
        """Each device's description, including its recipe, by name."""
        self.fixed: dict[str, Any] = deserialize_setting(settings["fixed"], record)
        self.axes: dict[str, Any] = {
            name: record.arrays[name] if values is None else deserialize_setting(values, record)
            for name, values in settings["axes"].items()
        }
        self.shape = tuple(map(len, self.axes.values()))
        self.device_settings: dict[str, str] = settings["device_settings"]
        """Maps each name in `fixed` or `axes` that configures the device to the device's name for it."""
        self.shared_settings: dict[str, dict[str, Any]] = settings.get("shared_settings", {})
        """By device name, the result of `measure_shared_settings`."""
        self.metrics: dict[str, tuple[str, Output]] = {}
        """Maps each metric's name in the sweep to its name in a point's result and its per-point storage."""
        for name, source_name in settings.get("figures", {}).items():
            array, dims, ndim = record.arrays[name], record.labels[name].dims, len(self.shape)
            self.metrics[name] = source_name, Output(array.shape[ndim:], dims[ndim:], array.dtype.str)
        self.max_run_bytes: int = settings.get("largest_run", 0)
        directory: str | None = settings.get("points_folder")
        self.points_directory = record.path.parent / directory if record.path and directory else None
        """The directory of the run files of the points that run on a bench."""

    @property
    def benches(self) -> list[dict[str, Any]]:
        return [description for description in self.devices.values() if description["origin"] != "emulator"]

    def get_axis_values(self, point: int) -> dict[str, Any]:
        values = {}
        for name, axis in reversed(self.axes.items()):
            point, index = divmod(point, len(axis))
            values[name] = axis[index]
            if isinstance(axis, np.ndarray):
                # An integral float becomes an int, so that a count may come from `np.linspace`.
                number = axis[index].item()
                values[name] = int(number) if number % 1 == 0 and abs(number) < 2**53 else number
        return dict(reversed(values.items()))

    def describe_point(self, point: int) -> str:
        values = self.get_axis_values(point).items()
        texts = (f"{name} = {value}" for name, value in values if isinstance(value, str | int | float | None))
        return ", ".join(texts) or f"point {point}"

    def split_settings(self, point: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the recipe of a point's device, and the settings of its experiment."""
        settings = self.fixed | self.get_axis_values(point)
        device_name = settings.pop("device")
        recipe = self.devices[device_name]["recipe"]
        settings = self.shared_settings.get(device_name, {}) | settings
        overrides = {key: settings.pop(name) for name, key in self.device_settings.items()}
        seed = overrides.pop("seed") if "seed" in overrides else derive_key(self.key, "point", point) >> 1
        return recipe | {"seed": seed, "settings": recipe["settings"] | overrides}, settings

    @contextlib.contextmanager
    def _open_device_valued_settings(self, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
        names = filter(settings.get, get_experiment(self.experiment).device_valued_settings)
        with contextlib.ExitStack() as stack:
            yield settings | {name: stack.enter_context(reopen_device(settings[name])) for name in names}

    def build_empty_result(self, device: Device, settings: dict[str, Any]) -> Experiment:
        """Validate a point's settings, and return its result with no block done."""
        experiment_type = get_experiment(self.experiment)
        with self._open_device_valued_settings(settings) as arguments:
            plan = experiment_type.build_plan(device, experiment_type.parse_settings(arguments))
        return experiment_type(build_empty_record(experiment_type.kind, plan, 0, device.describe()))

    def is_emulated(self, point: int) -> bool:
        name = (self.fixed | self.get_axis_values(point))["device"]
        return bool(self.devices[name]["origin"] == "emulator")

    def get_point_path(self, point: int) -> Path | None:
        if self.points_directory is None or self.is_emulated(point):
            return None
        return self.points_directory / f"point-{point:06}.h5"

    def check_instruments(self, name: str, device: Device) -> None:
        """Raise `InstrumentError`, which stops the whole sweep, if an instrument was replaced."""
        if name.startswith("sim:"):  # a point's settings, such as node_count, select its virtual instruments
            return
        try:
            check_same_instruments(self.devices[name], device.details)
        except InputError as error:
            raise InstrumentError(str(error)) from None

    def run_point(self, point: int) -> Result:
        """Run a point, or load or resume it if it runs on a bench and its run file exists."""
        recipe, settings = self.split_settings(point)
        path = self.get_point_path(point)
        stored_result = load_run(path) if path and path.exists() else None
        if stored_result and stored_result.complete:
            return stored_result
        with serial_blas, self.session.open_device(recipe, self.is_emulated(point)) as device:
            self.check_instruments(recipe["name"], device)
            if path is None or stored_result is None:
                with self._open_device_valued_settings(settings) as arguments:
                    return get_experiment(self.experiment).start(device, arguments, path)
            with contextlib.closing(RunLog.reopen(path)) as log:
                finish_run(type(stored_result), device, log)
            return type(stored_result)(log.record)

    def run_batch(self, points: range) -> Batch:
        get_experiment(self.experiment)  # A missing plugin must stop the sweep, not mark points as refused.
        start_time, batch = time.perf_counter(), Batch(points, {})
        for name, (_, output) in self.metrics.items():
            batch.arrays[name] = np.repeat(output.build_placeholder()[None], len(points), axis=0)
        batch.arrays["outcome"] = np.zeros(len(points), np.uint8)
        # Workers differ in their number of BLAS threads, which must not change a bit.
        with suppress_logging(), watch_progress(None), serial_blas:
            for row, point in enumerate(points):
                outcome, message = self._fill_row(batch, row, point)
                batch.arrays["outcome"][row] = OUTCOMES.index(outcome)
                if message and outcome not in batch.messages:
                    batch.messages[outcome] = f"At {self.describe_point(point)}: {message}"
        batch.seconds = time.perf_counter() - start_time
        return batch

    def _fill_row(self, batch: Batch, row: int, point: int) -> tuple[str, str]:
        """Run `point`, store its metrics in `row` of `batch`, and return its outcome and message."""
        try:
            result = self.run_point(point)
            metrics, notes = extract_scalar_metrics(result.summary()), list(result.notes)
            if any(source_name not in metrics for source_name, _ in self.metrics.values()):
                metrics = {name: entry.values for name, entry in result.collect_arrays().items()} | metrics
        except (DivergenceError, InputError) as error:
            return "diverged" if isinstance(error, DivergenceError) else "refused", str(error)
        for name, (source_name, output) in self.metrics.items():
            if metrics.get(source_name) is None:
                continue
            values = np.asarray(metrics[source_name])
            if values.dtype.kind == "U":
                values = np.char.encode(values, "utf-8", "replace")
            shape = values.shape
            if len(shape) == len(output.shape) and all(map(operator.le, shape, output.shape, strict=True)):
                batch.arrays[name][row, ...][tuple(map(slice, shape))] = values
            else:
                notes.insert(0, f"{source_name} has the shape {shape}, which does not fit in {output.shape}.")
        return "done with a note" if notes else "done", " ".join(notes)
