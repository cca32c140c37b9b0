"""`hwnoise reproduce lenet`: the essay's figures, tables and claims, written to one directory."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer
from hwnoise.device.keys import KeySource
from hwnoise.experiments.weights.trials import MAX_TRIALS, compute_trial_interval
from hwnoise.inference.images import load_prepared_images
from hwnoise.plotting.options import FigureOptions, FigureSize
from hwnoise.plotting.saving import save_figure
from hwnoise.report.page import write_report
from hwnoise.runfile.tables import Table
from hwnoise.workflows.output_directory import prepare_output_directory, write_table
from hwnoise.workflows.studies.lenet import measurements
from hwnoise.workflows.studies.lenet.checkpoint import build_arguments, find_interrupted_seed, store_arguments
from hwnoise.workflows.studies.lenet.claims import judge_claims
from hwnoise.workflows.studies.lenet.figures import FIGURES
from hwnoise.workflows.studies.lenet.measurements import RUN_FILENAMES, VARIANTS, LenetStudy, run_study
from hwnoise.workflows.studies.verdicts import tabulate_claims

REPORT_FILENAME = "report.html"


def reproduce_lenet(
    out: str | os.PathLike[str],
    *,
    data: str | Path | None = None,
    labels: Path | None = None,
    limit: int | None = None,
    trials: int = 10,
    loss: float = 0.05,
    seed: int | None = None,
    figure_size: FigureSize = None,
    dpi: int | None = None,
) -> LenetStudy:
    """Repeat Paul Lee's study of perturbed LeNet weights on the bundled LeNet, and test its claims.

    Parameters
    ----------
    out : str or path-like
        The directory that receives the figures, tables, report and run files. If it holds an interrupted
        study with the same arguments, that study is continued.
    data : str or path-like, optional
        The images, as `load_images` accepts them. The default is the 2,000 bundled digits.
    labels : path-like, optional
        The file of labels, if they are not with the images.
    limit : int, optional
        The number of images to use, sampled from every class. The default is all.
    trials : int, default 10
        The number of programmings of each layer, at least 2.
    loss : float, default 0.05
        The drop in accuracy, as a fraction, by whose factor the layers are ranked.
    seed : int, optional
        The seed of the perturbations. By default one is drawn.
    figure_size : str, float or (float, float), optional
        The width, or the width and the height, of every figure: a string such as "86mm" or "7x4in", or
        numbers in inches. By default the figures have a size for the screen.
    dpi : int, optional
        The resolution of the figures, in dots per inch. The default is 300 with `figure_size`, and otherwise
        130.

    Returns
    -------
    LenetStudy
        The `claims`, the `sweeps`, and the accuracies with quantised weights and with remedies.

    Raises
    ------
    InputError
        If an argument is invalid, or the images cannot be read.
    RunFileError
        If `out` already holds a finished study.

    Examples
    --------
    >>> import hwnoise as hw
    >>> study = hw.reproduce_lenet("lenet-study", limit=200, trials=3, seed=1)  # doctest: +SKIP
    """
    FigureOptions.parse(figure_size, dpi)
    trials = validate_integer("trials", trials, 2, MAX_TRIALS)
    seed, default_seed = None if seed is None else KeySource(seed).seed, KeySource(seed).seed
    images, classes = load_prepared_images(None, data, labels, limit)
    directory = prepare_output_directory(out, [REPORT_FILENAME])  # the report is written last
    run_directory, arguments = directory / "runs", build_arguments(images, classes, trials, loss, seed)
    if (seed := find_interrupted_seed(run_directory, RUN_FILENAMES.values(), arguments)) is None:
        prepare_output_directory(directory, (*TABLES, *FIGURES))
        prepare_output_directory(run_directory, RUN_FILENAMES.values())
        seed = default_seed
    with store_arguments(run_directory, arguments | {"seed": seed}):
        study = run_study(images, classes, trials, loss, seed, run_directory)
    study = replace(study, claims=judge_claims(study))
    for name in (*TABLES, *FIGURES):
        (directory / name).unlink(missing_ok=True)
    for name, tabulate in TABLES.items():
        write_table(tabulate(study), directory / name)
    for name, draw in FIGURES.items():
        save_figure(partial(draw, study), directory / name, size=figure_size, dpi=dpi)
    write_report(
        list(study.sweeps.values()),
        directory / REPORT_FILENAME,
        "The LeNet study",
        intro='After Paul Lee, "Impact of parameter perturbation on the neural network performance" (2024), '
        f"on a LeNet of the same shape with other weights. Emulated, with seed {study.seed}.",
        tables=build_summary_tables(study),
        headings=[f"{noise.capitalize()} noise ({VARIANTS[variant]})" for variant, noise in study.sweeps],
    )
    return study


def _tabulate_statistics(study: LenetStudy) -> Table:
    table = study.compute_statistics()
    rows: list[list[Any]] = [[name, *(row[name] for row in table.values())] for name in table["layer1"]]
    return Table("Weight statistics", ["statistic", *table], rows)


def _join_intervals(cases: Iterable[Iterable[Any]], band: tuple[Array, Array, Array]) -> list[list[Any]]:
    """Return one row per case, followed by its mean, low and high from the flattened arrays of `band`."""
    intervals = np.stack(band, axis=-1).reshape(-1, 3).tolist()
    return [[*case, *interval] for case, interval in zip(cases, intervals, strict=True)]


def _tabulate_accuracy(study: LenetStudy) -> Table:
    rows: list[list[Any]] = []
    for (variant, noise), sweep in study.sweeps.items():
        cases = itertools.product(sweep.layers, sweep.factors.tolist(), [sweep.settings["trials"]])
        rows += [[variant, noise, *row] for row in _join_intervals(cases, sweep.interval())]
    columns = ["variant", "noise", "layer", "factor", "trials", "accuracy", "low", "high"]
    return Table("Accuracy", columns, rows)


def _tabulate_ranking(study: LenetStudy) -> Table:
    rows: list[list[Any]] = [
        [variant, noise, rank, layer, "not reached" if factor is None else factor]
        for (variant, noise), sweep in study.sweeps.items()
        if variant != "fresh"
        for rank, (layer, factor) in enumerate(sweep.ranking(), 1)
    ]
    title = f"Layers by the factor that lowers accuracy by {study.first_sweep.settings['loss']:g}"
    return Table(title, ["variant", "noise", "rank", "layer", "factor"], rows)


def _tabulate_bits(study: LenetStudy) -> Table:
    rows = [
        [scaling, layer, *accuracy]
        for scaling, layers in zip(measurements.SCALINGS, study.bits_accuracy.tolist(), strict=True)
        for layer, accuracy in zip(study.weights, layers, strict=True)
    ]
    columns = ["scaling", "layer", *(f"{bits}-bit" for bits in measurements.BITS)]
    return Table("Accuracy with one layer's weights quantized", columns, rows)


def _tabulate_remedies(study: LenetStudy) -> Table:
    cases = itertools.product(measurements.REMEDIES, measurements.REMEDY_NOISE_SCALES)
    rows = _join_intervals(cases, compute_trial_interval(study.remedy_accuracy))
    columns = ["remedy", "write_noise_scale", "accuracy", "low", "high"]
    return Table("Accuracy with all layers on RRAM, a day after programming", columns, rows)


def _tabulate_verdicts(study: LenetStudy) -> Table:
    return tabulate_claims("The essay's claims", study.claims)


TABLES: dict[str, Callable[[LenetStudy], Table]] = {
    "weight-statistics.csv": _tabulate_statistics,
    "accuracy.csv": _tabulate_accuracy,
    "ranking.csv": _tabulate_ranking,
    "weight-bits.csv": _tabulate_bits,
    "remedies.csv": _tabulate_remedies,
    "claims.csv": _tabulate_verdicts,
}


def build_summary_tables(study: LenetStudy) -> list[Table]:
    """Return the tables that are short enough to print: all but the accuracy at every factor."""
    tables = [tabulate(study) for tabulate in TABLES.values() if tabulate is not _tabulate_accuracy]
    return [_merge_bounds(table) if table.columns[-1] == "high" else table for table in tables]


def _merge_bounds(table: Table) -> Table:
    """Replace the last three columns by one of intervals, which are rounded for display."""
    rows = [[*row[:-3], Interval(*cast("Sequence[float]", row[-3:]))] for row in table.rows]
    return Table(table.title, table.columns[:-2], rows)


def summarize_study(study: LenetStudy) -> dict[str, Any]:
    """Return the results for JSON output."""
    sweep = study.first_sweep
    return {
        "origin": sweep.origin,
        "seed": study.seed,
        "images": sweep.settings["images"],
        "trials": sweep.settings["trials"],
        "clean_accuracy": sweep.clean_accuracy,
        "statistics": study.compute_statistics(),
        "ranking": {"-".join(name): run.ranking() for name, run in study.sweeps.items()},
        "bits_accuracy": study.bits_accuracy,
        "remedy_accuracy": study.remedy_accuracy,
        "claims": [asdict(claim) for claim in study.claims],
    }
