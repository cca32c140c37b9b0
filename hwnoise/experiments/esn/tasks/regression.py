"""Tasks that map an input series to a target series: their data, split and scoring."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.experiments.esn.tasks import series
from hwnoise.experiments.esn.tasks.plan import StudyShape
from hwnoise.experiments.esn.tasks.readout import METRIC_FUNCTIONS, Split, compute_capacities, fit_readouts
from hwnoise.experiments.esn.tasks.series import TASKS, Series, stack_delays
from hwnoise.experiments.esn.tasks.trials import Outcome, Scorer, Trial
from hwnoise.runfile.record import Input, Output, Plan, Record
from hwnoise.runfile.storage import check_memory

DEFAULT_HORIZONS = {"santafe": 1, "mackey-glass": 17, "lorenz": 1}
_FILTER_TAPS = 40
_MAX_CURVE_DELAYS = 100
_MAX_STORED_DELAYS = 32
"""The memory task keeps the predictions and the weights of this many delays."""


def _validate_task(options: Mapping[str, Any]) -> str:
    """Check the options that depend on the task. Return its built-in name, or "" for a `Series`."""
    task = options["task"]
    if not isinstance(task, str | Series):
        raise InputError(f"task must be a name or a Series (see load_task), not {type(task).__name__}.")
    name = task.lower() if isinstance(task, str) else ""
    if isinstance(task, str) and not series.is_builtin_task(name):
        hints = "another NARMA order such as narma20", "or a file, read with hwnoise.load_task"
        raise build_unknown_name_error("task", task, [*TASKS, *hints])
    if options["horizon"] is not None and name not in DEFAULT_HORIZONS:
        raise InputError(
            f"horizon belongs to the santafe, mackey-glass and lorenz tasks, not {name or 'a Series'}."
        )
    if options["snr"] is not None and name != "channel":
        raise InputError(f"snr belongs to the channel task, not {name or 'a Series'}.")
    return name


def _split_measured_series(measured: Series, explicit_sizes: dict[str, int]) -> Split:
    """Default to a short washout, then 60% training, 15% validation and 25% test steps."""
    steps, sizes = len(measured.inputs), dict(explicit_sizes)
    sizes.setdefault("washout", min(200, steps // 10))
    sizes.setdefault("test", (steps - sizes["washout"]) // 4)
    sizes.setdefault("validation", (steps - sizes["washout"]) * 3 // 20)
    sizes.setdefault("train", steps - sum(sizes.values()))
    split = Split(**sizes)
    if sum(split) > steps or min(split[1:]) < 10:
        required = Split(split.washout, *(max(size, 10) for size in split[1:]))
        raise InputError(f"{measured.name} has {steps:,} steps, too few for {required}.")
    return split


def _generate_series(
    name: str, options: Mapping[str, Any], shape: StudyShape, steps: int, seed: int
) -> Series:
    if (order := series.parse_narma_order(name)) is not None:
        return series.generate_narma(steps, order, seed)
    horizon = options["horizon"] or DEFAULT_HORIZONS.get(name, 0)
    match name:
        case "mackey-glass":
            return series.generate_mackey_glass(steps, horizon, seed)
        case "lorenz":
            return series.generate_lorenz(steps, horizon, 3 if shape.count_inputs(3) == 3 else 1, seed)
        case "channel":
            return series.generate_channel(steps, 28.0 if options["snr"] is None else options["snr"], seed)
    return series.generate_memory(steps, seed)


def _prepare_series(name: str, options: Mapping[str, Any], shape: StudyShape) -> tuple[list[Series], Split]:
    """Return one measured series, or one generated series per seed, with their split."""
    task, max_nodes = options["task"], shape.max_nodes
    if name == "santafe":
        task = series.load_santafe(options["horizon"] or DEFAULT_HORIZONS[name])
    sizes = {key: size for key, size in options.items() if key in Split._fields and isinstance(size, int)}
    if isinstance(task, Series):
        split = _split_measured_series(task, sizes)
    else:
        washout = max(200, 2 * (max_nodes if name == "memory" else series.parse_narma_order(name) or 0))
        test = 10_000 if name == "channel" else 2000
        split = Split(washout, max(4000, 10 * max_nodes), 1000, test)._replace(**sizes)
    steps, column_count = sum(split), max_nodes * (10 if name == "memory" else 4)
    check_memory(8 * ((steps + max_nodes) * column_count + 6 * steps * len(shape.seeds)), "This task")
    if isinstance(task, Series):
        return [task], split
    return [_generate_series(name, options, shape, steps, seed) for seed in shape.seeds], split


def prepare_series(options: Mapping[str, Any], shape: StudyShape) -> Plan:
    """Return the settings and the arrays `inputs` and `targets` of `options["task"]`."""
    name = _validate_task(options)
    tasks, split = _prepare_series(name, options, shape)
    for partition in ("validation", "test"):
        if not np.ptp(tasks[0].targets[split.get_slice(partition)], axis=0).all():
            raise InputError(f"A target of {tasks[0].name} is constant over the {partition} steps.")
    metric = {"channel": "ser", "memory": "capacity"}.get(name, "nmse")
    settings = {key: options[key] for key in ("horizon", "snr")} | split._asdict()
    task_inputs = np.array([task.inputs[: sum(split)] for task in tasks])
    task_targets = np.array([task.targets[: sum(split)] for task in tasks])
    inputs = {
        "inputs": Input(task_inputs, ("series", "step", "input"), description="one per seed, or one for all"),
        "targets": Input(task_targets, ("series", "step", "target"), description="expected readout output"),
    }
    return Plan(settings | {"task": tasks[0].name, "metric": metric}, inputs, {}, 0)


def prepare_regression(options: Mapping[str, Any], shape: StudyShape) -> Plan:
    plan = prepare_series(options, shape)
    target_count = plan.inputs["targets"].values.shape[2]
    if plan.settings["metric"] == "capacity":
        target_count = min(2 * shape.max_nodes, _MAX_STORED_DELAYS)
    plan.outputs.update(shape.build_readout_outputs(plan.settings["test"], target_count))
    return plan


def prepare_regression_with_memory_curve(options: Mapping[str, Any], shape: StudyShape) -> Plan:
    """Also declare the memory curve: of every seed for the memory task, and otherwise of the first."""
    plan = prepare_regression(options, shape)
    seed_count, delay_count = len(shape.seeds), 2 * shape.max_nodes
    if plan.settings["metric"] != "capacity":
        seed_count, delay_count = 1, min(delay_count, _MAX_CURVE_DELAYS, plan.settings["train"] // 4)
    plan.inputs["delay"] = Input(np.arange(1, delay_count + 1), ("delay",), description="in steps")
    plan.outputs["delay_capacity"] = Output(
        (shape.variant_count, seed_count, delay_count),
        ("variant", "curve_seed", "delay"),
        description="squared test correlation with the delayed first input",
    )
    return plan


class RegressionScorer(Scorer):
    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self.split = Split(*(self.settings[name] for name in Split._fields))

    def get_training_inputs(self, seed_index: int) -> Array:
        return self.get_series("inputs", seed_index)[self.split.get_slice("train")]

    def get_filter_delays(self) -> tuple[int, int]:
        if self.settings["metric"] == "capacity":
            return 1, self.settings["neurons"]
        return 0, min(_FILTER_TAPS, self.split.train // 4)

    def score_trial(self, trial: Trial) -> Outcome:
        metric, test = self.settings["metric"], self.split.get_slice("test")
        inputs, targets = (self.get_series(name, trial.seed_index) for name in ("inputs", "targets"))
        states = trial.acquire_states(inputs[: test.start if trial.is_search else test.stop], trial.key)
        if metric == "capacity":
            targets = stack_delays(targets, 1, 2 * states.shape[1])
        delayed = self._build_delayed_inputs(trial, inputs)
        problems = [(targets, trial.ridge)] + ([] if delayed is None else [(delayed, None)])
        readout, *memory_readouts = fit_readouts(states, problems, self.split)
        if trial.is_search:
            return Outcome(readout.validation_nmse, np.nan, readout.ridge, states)
        predictions = readout.predict(states[test])
        arrays = {
            "test_predictions": predictions,
            "readout_weights": readout.weights,
            "readout_intercept": readout.intercept,
        }
        if delayed is not None:
            arrays["delay_capacity"] = compute_capacities(
                memory_readouts[0].predict(states[test]), delayed[test]
            )
        elif metric == "capacity" and not trial.is_baseline:
            arrays["delay_capacity"] = compute_capacities(predictions, targets[test])
        score = METRIC_FUNCTIONS[metric](predictions, targets[test])
        return Outcome(readout.validation_nmse, score, readout.ridge, states, arrays)

    def _build_delayed_inputs(self, trial: Trial, inputs: Array) -> Array | None:
        """Return the targets of the memory curve beside another task, if this trial measures one."""
        is_measured = "delay" in self.arrays and self.settings["metric"] != "capacity"
        if not is_measured or trial.is_search or trial.is_baseline or trial.seed_index:
            return None
        delayed = stack_delays(inputs[:, :1], 1, len(self.arrays["delay"]))
        return delayed if np.ptp(delayed[self.split.get_slice("validation")], axis=0).all() else None
