"""`hwnoise demo`: calibration, twin and experiments on a virtual bench, with no hardware and no network."""

import itertools
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hwnoise.calibration.calibrate import calibrate
from hwnoise.calibration.loops.result import LoopCalibration
from hwnoise.core.intervals import format_percentages
from hwnoise.device.keys import KeySource
from hwnoise.experiments.weights.sweep import weight_sweep
from hwnoise.inference.datasets import black_on_white, bundled_lenet, load_images
from hwnoise.plotting.options import FigureOptions, FigureSize
from hwnoise.plotting.saving import save_figure
from hwnoise.report.page import build_report_figure, write_report
from hwnoise.runfile.result import Result
from hwnoise.runfile.tables import Table
from hwnoise.workflows.comparison.run import compare
from hwnoise.workflows.devices import open_device
from hwnoise.workflows.output_directory import prepare_output_directory
from hwnoise.workflows.precompilation import precompile_kernels

REPORT_FILENAME, _TWIN_FILENAME = "report.html", "twin.toml"
_LOOP_TWIN_FILENAME = "loop_twin.toml"
CAVEAT = (
    "These are not measurements: the bench is virtual, and its real drivers control simulated instruments."
)
_BENCH_NOISE = {"d_a": 1e-4, "d_m": 1e-3}
_HEADINGS = {
    "calibration": "The virtual bench's calibration",
    "esn": "The echo state network on bench and twin",
    "weights": "LeNet's first layer on bench and twin",
    "loop_calibration": "The virtual delay loop's calibration",
    "loop": "NARMA10 on the delay loop and its twin",
    "lenet": "All four layers of LeNet under Gaussian weight noise",
}
_TRIAL_COUNT = 5
_LOOP_TASK: dict[str, Any] = {"task": "narma10", "train": 1200, "validation": 200, "test": 500}
"""Short enough for one capture of the oscilloscope."""


@dataclass(frozen=True)
class Demo:
    output_directory: Path
    seed: int
    results: dict[str, Result]
    tables: list[Table]


def _find_unused_directory() -> Path:
    names = itertools.chain(["hwnoise-demo"], (f"hwnoise-demo-{number}" for number in itertools.count(2)))
    return next(path for path in map(Path, names) if not path.exists())


def run_demo(
    out: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    *,
    figure_size: FigureSize = None,
    dpi: int | None = None,
) -> Demo:
    FigureOptions.parse(figure_size, dpi)
    logger, seed = logging.getLogger("hwnoise"), KeySource(seed).seed
    filenames = (REPORT_FILENAME, _TWIN_FILENAME, _LOOP_TWIN_FILENAME, *(f"{name}.png" for name in _HEADINGS))
    directory = prepare_output_directory(out or _find_unused_directory(), filenames)
    runs_directory = prepare_output_directory(
        directory / "runs", ("calibration.h5", "loop_calibration.h5", "lenet.h5")
    )
    with precompile_kernels(), open_device("sim:optical", seed=seed, **_BENCH_NOISE) as bench:
        logger.info("1/6 Calibrating the virtual optical bench")
        fit = calibrate(bench, out=runs_directory / "calibration.h5")
        twin_path = fit.save(directory / _TWIN_FILENAME)
        logger.info("2/6 Running an echo state network on the bench and on its twin")
        esn = compare(bench, twin_path, "noise", folder=runs_directory)
        logger.info("3/6 Storing LeNet's first layer on the bench and on its twin")
        weights = compare(bench, twin_path, "weights", folder=runs_directory)
    logger.info("4/6 Calibrating a virtual delay loop, and running NARMA10 on it and on its twin")
    with open_device("sim:delay_loop", seed=seed) as bench:
        loop_fit = LoopCalibration.start(bench, {"steps": 500}, runs_directory / "loop_calibration.h5")
        loop_twin_path = loop_fit.save(directory / _LOOP_TWIN_FILENAME)
        loop = compare(bench, loop_twin_path, "task", folder=runs_directory, **_LOOP_TASK)
    logger.info("5/6 Perturbing each of LeNet's four layers on the emulator")
    digits, labels = load_images(None)
    with open_device("gaussian", seed=seed) as emulator:
        images, lenet_path = black_on_white(digits), runs_directory / "lenet.h5"
        lenet = weight_sweep(emulator, bundled_lenet(), images, labels, trials=_TRIAL_COUNT, out=lenet_path)

    logger.info("6/6 Drawing the figures and the report")
    fit_rows = [(name.upper(), value, getattr(fit, name)) for name, value in _BENCH_NOISE.items()]
    comparison_rows = [
        (
            run.settings["figure"],
            run.measured,
            run.predicted,
            format_percentages(run.difference, is_signed=True)[0],
            run.verdict,
        )
        for run in (esn, weights, loop)
    ]
    comparison_columns = ("quantity", "virtual bench", "twin", "difference", "verdict")
    tables = [
        Table("Calibration through the drivers", ("variance", "bench setting", "estimate [95%]"), fit_rows),
        Table("Bench against twin", comparison_columns, comparison_rows),
    ]
    runs = fit, esn, weights, loop_fit, loop, lenet
    results: dict[str, Result] = dict(zip(_HEADINGS, runs, strict=True))
    figures = [build_report_figure(result) for result in runs]
    for (name, result), figure in zip(results.items(), figures, strict=True):
        # The layout takes most of the time, so a figure at its natural size is shared with the report.
        save_figure(
            figure if figure_size is None else result, directory / f"{name}.png", size=figure_size, dpi=dpi
        )
    path, headings = directory / REPORT_FILENAME, list(_HEADINGS.values())
    write_report(runs, path, "hwnoise demo", intro=CAVEAT, tables=tables, headings=headings, figures=figures)
    return Demo(directory, seed, results, [*tables, lenet.tables()[-1]])
