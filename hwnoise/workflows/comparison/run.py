"""Runs one experiment on a device and on its twin, to test the twin's prediction."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Z95
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer, validate_real
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key
from hwnoise.experiments.comparison import ComparisonMethod
from hwnoise.experiments.registry import get_experiment
from hwnoise.runfile.log import OutPath
from hwnoise.runfile.progress import watch_progress
from hwnoise.runfile.record import Input, Plan
from hwnoise.runfile.result import Result
from hwnoise.runfile.storage import check_new_file
from hwnoise.workflows.comparison.equivalence import INCONCLUSIVE, Estimates, choose_verdict
from hwnoise.workflows.comparison.result import Comparison
from hwnoise.workflows.devices import open_device, reopen_device
from hwnoise.workflows.output_directory import prepare_output_directory

_MAX_DOUBLINGS = 2
"""How often the default run count is doubled while the verdict is inconclusive."""
_MAX_RUN_COUNT = 1000
_logger = logging.getLogger("hwnoise")


def compare(
    device: Device,
    twin: Device | str | PathLike[str],
    experiment: str = "noise",
    *,
    runs: int | None = None,
    tolerance: float | None = None,
    folder: OutPath = None,
    out: OutPath = None,
    **settings: Any,
) -> Comparison:
    """Predict an experiment with a twin, run it on the device, and test whether the two agree.

    The verdict is "agree" if the 95% interval of the relative difference lies within the tolerance,
    "disagree" if it lies outside, and otherwise "inconclusive".

    Parameters
    ----------
    device : Device
        The device to measure, usually a bench.
    twin : Device, str or path-like
        Its twin, or any other emulator.
    experiment : str, default "noise"
        One of "noise" (`esn_noise_study`), "task" (`esn_task`) and "weights" (`weight_sweep`), or the name of
        another registered experiment.
    runs : int, optional
        The number of runs on the device, at least 2. The default is 5, or 3 for a task. The default is
        doubled up to twice while the verdict is inconclusive and more runs could change that, or up to five
        times for a noise study on an emulator without `folder`.
    tolerance : float, optional
        The acceptable difference, as a fraction of the measured value. The default is 0.05 for a noise study
        and for analog inference, and otherwise 0.1.
    folder : str or path-like, optional
        A directory that receives every run file: noise_twin.h5, noise_bench_1.h5 and so on, and
        noise_comparison.h5 unless `out` is given.
    out : str or path-like, optional
        A new HDF5 run file for the comparison itself.
    **settings
        The keywords of the chosen experiment's function, such as `neurons=20`. Some defaults are smaller than
        that function's, to save bench time.

    Returns
    -------
    Comparison
        The `predicted` and `measured` values, their relative `difference`, and the `verdict`.

    Raises
    ------
    InputError
        If `twin` is not an emulator, either device cannot run the experiment, or a setting is invalid.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device, twin = hw.open_device("linear", d_a=1e-3, seed=1), hw.open_device("linear", d_a=2e-3)
    >>> hw.compare(device, twin, "noise", neurons=5, steps=10).verdict
    'disagree'
    """
    experiment = get_experiment(experiment).select_kind(device, settings, Path()) or experiment
    experiment_type = get_experiment(experiment)
    method = experiment_type.comparison_method()
    is_unlogged_emulator = device.origin == "emulator" and folder is None
    max_doublings = _MAX_DOUBLINGS + (method.extra_emulator_doublings if is_unlogged_emulator else 0)
    doubling_count = max_doublings if runs is None else 0
    runs = validate_integer("runs", method.run_count if runs is None else runs, 2, _MAX_RUN_COUNT)
    tolerance = method.tolerance if tolerance is None else validate_real("tolerance", tolerance)
    if not 0 <= tolerance < 1:
        raise InputError(f"tolerance must be a fraction, at least 0 and less than 1, not {tolerance:g}.")
    if not isinstance(twin, Device):
        twin = open_device(twin)
        twin.close()  # An emulator needs no open resource, and a bench passed by mistake must disconnect.
    if twin.origin != "emulator" or (recipe := twin.recipe) is None:
        raise InputError(f"twin must be a twin file or an emulator from open_device, not {twin!r}.")
    method.check_device(device)
    method.check_device(twin)
    *bench_paths, twin_path, comparison_path = _choose_paths(experiment, runs << doubling_count, folder, out)

    def run_twin(settings: dict[str, Any], index: int = 0, path: OutPath = None, /, **changes: Any) -> Result:
        """Run on a copy of the twin with the seed number `index` and the device settings `changes`."""
        seed = derive_key(device.keys.seed, "twin", index) >> 1
        twin_copy = reopen_device(recipe | {"seed": seed, "settings": recipe["settings"] | changes})
        return experiment_type.start(twin_copy, settings, path)

    # The twin runs first: invalid settings then cost no bench time, and the prediction is blind.
    with watch_progress(None):
        settings = method.fix_settings({**method.default_settings, **settings}, run_twin)
        twin_run = run_twin(settings, 0, twin_path)
        seed_count = method.perturbation_run_count
        predictions: list[Result] = [twin_run, *(run_twin(settings, index) for index in range(1, seed_count))]
        baseline = _compute_metrics(method, predictions).mean()

        def compute_shifts(perturbations: list[dict[str, Any]]) -> list[float]:
            # With the same seed, a perturbed twin differs from the baseline only by the calibration's error.
            results = (
                [run_twin(settings, i, **changes) for i in range(seed_count)] for changes in perturbations
            )
            return [float(_compute_metrics(method, runs).mean() - baseline) for runs in results]

        shifts = compute_shifts(method.list_twin_perturbations(twin))
        white_error = math.hypot(*shifts) / math.sqrt(len(shifts) or 1)
        calibration_error = math.hypot(white_error, *compute_shifts(method.list_slow_perturbations(twin)))

    measurements: list[Result] = []
    for doubling in range(doubling_count + 1):
        with watch_progress(None):
            indices = range(len(predictions), method.twin_run_count << min(doubling, _MAX_DOUBLINGS + 1))
            predictions += [run_twin(settings, index) for index in indices]
        _logger.info("%s runs the experiment %d times.", device.name, runs << doubling)
        with _drop_repeated_messages():
            paths = bench_paths[len(measurements) : runs << doubling]
            measurements += [experiment_type.start(device, settings, path) for path in paths]
        predicted, measured = (_compute_metrics(method, results) for results in (predictions, measurements))
        if not _is_underpowered(predicted, measured, calibration_error, tolerance):
            break

    stored_settings = {
        "experiment": experiment,
        "figure": method.get_metric_name(twin_run),
        "twin": Path(twin.name).name,
        "twin_of": twin.details.get("twin_of"),
        "tolerance": tolerance,
        "calibration_error": calibration_error,
        "run_files": [path.name for path in (*bench_paths[: len(measurements)], twin_path) if path],
        "remarks": method.list_notes(device, twin, measurements[0]),
    }
    inputs = _build_inputs(method, measurements, "measured", "bench_run")
    inputs |= _build_inputs(method, predictions, "predicted", "twin_run")
    comparison = Comparison.run(device, Plan(stored_settings, inputs, {}, 1), comparison_path)
    comparison.bench_runs, comparison.twin_run = tuple(measurements), twin_run
    return comparison


def _compute_metrics(method: ComparisonMethod, results: list[Result]) -> Array:
    return np.array([method.compute_metric(result) for result in results])


def _is_underpowered(predicted: Array, measured: Array, calibration_error: float, tolerance: float) -> bool:
    """Return whether the verdict is inconclusive, unless the calibration's error dominates the interval."""
    estimates = Estimates.from_runs(predicted, measured, calibration_error)
    measured_error = (estimates.measured.high - estimates.measured.value) / Z95
    verdict = choose_verdict(estimates.compute_difference(), tolerance)
    return verdict == INCONCLUSIVE and measured_error > calibration_error / 2


@contextmanager
def _drop_repeated_messages() -> Iterator[None]:
    """Drop the log messages that every run repeats, such as its cost estimate."""
    message_counts = Counter[str]()

    def is_first_occurrence(record: logging.LogRecord) -> bool:
        message_counts[record.getMessage()] += 1
        return message_counts[record.getMessage()] == 1

    _logger.addFilter(is_first_occurrence)
    try:
        yield
    finally:
        _logger.removeFilter(is_first_occurrence)


def _choose_paths(experiment: str, run_count: int, directory: OutPath, out: OutPath) -> list[Path | None]:
    """Return the run file paths of the bench's runs, the twin and the comparison; none may exist yet."""
    paths: list[Path | None] = [None] * (run_count + 2)
    if directory is not None:
        output_directory = prepare_output_directory(directory, ())
        names = [*(f"bench_{index + 1}" for index in range(run_count)), "twin", "comparison"]
        paths = [output_directory / f"{experiment}_{name}.h5" for name in names]
    if out is not None:
        paths[-1] = Path(out).expanduser()
    for path in filter(None, paths):
        check_new_file(path)
    return paths


def _build_inputs(method: ComparisonMethod, results: list[Result], side: str, dim: str) -> dict[str, Input]:
    """Return the metric, and the curve if there is one, of each of `results` along the dimension `dim`."""
    values = _compute_metrics(method, results)
    inputs = {side: Input(values, (dim,), description=method.get_metric_name(results[0]))}
    if curves := [curve for result in results if (curve := method.compute_curve(result))]:
        y = np.array([curve.y for curve in curves])
        inputs["point"] = Input(curves[0].x, ("point",), description=curves[0].x_label)
        inputs[f"{side}_curve"] = Input(y, (dim, "point"), description=curves[0].y_label)
    return inputs
