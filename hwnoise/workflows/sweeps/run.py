"""Runs or resumes any experiment over a grid of device and experiment settings, into one run file."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from hwnoise.core.error_location import load_settings
from hwnoise.core.errors import InputError
from hwnoise.core.validation import validate_integer
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.experiments.registry import find_result_type
from hwnoise.runfile.log import OutPath, RunLog, build_empty_record, check_storage_capacity, get_versions
from hwnoise.runfile.record import Plan
from hwnoise.runfile.resume import check_same_instruments, log_resumption
from hwnoise.runfile.storage import METADATA_BYTES, check_disk
from hwnoise.workflows.sweeps.bench_session import BenchSession
from hwnoise.workflows.sweeps.grid import SweepFile, flatten_device_table, iterate_slabs, parse_axes
from hwnoise.workflows.sweeps.layout import add_outputs
from hwnoise.workflows.sweeps.plan import build_input_plan
from hwnoise.workflows.sweeps.points import Batch, Job
from hwnoise.workflows.sweeps.result import Sweep
from hwnoise.workflows.sweeps.shared_settings import measure_shared_settings
from hwnoise.workflows.sweeps.workers import PointQueue, run_locally, run_on_bench

_MAX_BENCH_POINTS = 100_000

type Runner = Callable[[Job, PointQueue], Generator[Batch]]


def sweep(
    experiment: str | PathLike[str] | Callable[..., Any],
    device: str | PathLike[str] | Device | None = None,
    grid: Mapping[str, Any] | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    keep: Sequence[str] | None = None,
    seed: int | None = None,
    out: OutPath = None,
    workers: int | None = None,
    scheduler: Any = None,
) -> Sweep:
    """Run an experiment at every point of a grid of settings, into one result.

    A setting goes to the experiment if that has a keyword of this name, and otherwise to the device. The name
    `device.NAME` always goes to the device. A bench stays open while only its controls change.

    Parameters
    ----------
    experiment : str, function or path-like
        A registered experiment, by its name, function or class. It may also be a TOML sweep file, which the
        other arguments then override.
    device : str, path-like or Device, optional
        A name that `open_device` accepts. It is required, unless the sweep file or the grid names the device.
        It may be an open bench, if every device setting in the sweep is one of its controls.
    grid : mapping, optional
        The values of each swept setting: a list, or a mapping with `start`, `stop`, `count` and optionally
        `scale="log"`. It is required, unless the sweep file has one.
    settings : mapping, optional
        The settings that are the same at every point.
    keep : sequence of str, optional
        The names of the metrics and arrays to store for each point, instead of the experiment's usual ones.
    seed : int, optional
        The seed of the whole sweep. The default is that of an open `device`, or else one is drawn and logged.
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    workers : int, optional
        The number of processes for an emulator. By default it is selected automatically.
    scheduler : dask.distributed.Client, cluster or str, optional
        The Dask scheduler to run on, instead of local processes.

    Returns
    -------
    Sweep
        One array for each metric, with an axis for each setting of the grid.

    Raises
    ------
    InputError
        If a setting or the grid is invalid, or a bench would be shared between workers.

    Examples
    --------
    >>> import hwnoise as hw
    >>> grid = {"d_a": [1e-4, 1e-3], "gamma": [0.0, 0.5, 0.9]}
    >>> result = hw.sweep("esn_noise", "linear", grid, settings={"neurons": 10, "steps": 20}, workers=1)
    >>> result.mean_variance.shape
    (2, 3)
    """
    base_directory, fixed = Path(), flatten_device_table(settings or {})
    if isinstance(experiment, PathLike) or str(experiment).lower().endswith(".toml"):
        path = Path(str(experiment)).expanduser()
        file, base_directory = load_settings(SweepFile, path), path.parent
        # Paths in the file are relative to its directory, but `device` is relative to the working directory.
        if isinstance(device, str | PathLike) and Path(device).is_file():
            device = Path(device).absolute()
        experiment, device = file.experiment, device or file.device
        grid, keep, seed = grid or file.grid, keep or file.keep, file.seed if seed is None else seed
        fixed = flatten_device_table(file.settings) | fixed
    if device is not None:
        fixed["device"] = device
    keys = KeySource(device.keys.seed if seed is None and isinstance(device, Device) else seed)
    check_storage_capacity(0, out)
    axes = parse_axes(grid)
    plan, description = build_input_plan(_resolve_name(experiment), axes, fixed, base_directory)
    devices = dict(zip(description["members"], axes.get("device") or [fixed["device"]], strict=True))
    session = BenchSession(
        {
            name: item
            for name, item in devices.items()
            if isinstance(item, Device) and item.origin != "emulator"
        }
    )
    key, description["seed"] = keys.fresh(), keys.seed
    job = Job(build_empty_record(Sweep.kind, plan, key, description), session)
    if job.benches and (count := math.prod(job.shape)) > _MAX_BENCH_POINTS:
        raise InputError(f"A sweep on a bench has at most {_MAX_BENCH_POINTS:,} points, not {count:,}.")
    with _open_runner(job, workers, scheduler) as runner, session:
        plan = add_outputs(plan, job, [keep] if isinstance(keep, str) else keep)
        if job.benches and out is not None:
            plan.settings["points_folder"] = _choose_points_directory(Path(out).expanduser(), plan).name
        if shared_settings := measure_shared_settings(job):
            plan.settings["shared_settings"] = shared_settings
        with RunLog.create(Sweep.kind, plan, key, description, out) as log:
            _run_pending_points(log, runner, session)
    return Sweep(log.record)


def resume_sweep(path: Path, bench: Device | None, workers: int | None, scheduler: Any) -> Sweep:
    """Finish the sweep in `path`. A `bench` with a recipe supplies new connection settings, and is closed."""
    with contextlib.closing(RunLog.reopen(path)) as log:
        job, borrowed_benches = Job(log.record), {}
        if bench is not None:
            if len(job.benches) != 1 or bench.origin == "emulator":
                raise InputError(
                    "Only a sweep with one bench can be resumed with another bench file, but this one has "
                    f"{len(job.benches)}, and device is {bench.name} ({bench.origin})."
                )
            check_same_instruments(job.benches[0], bench.details)
            recipe, controls = job.benches[0]["recipe"], job.benches[0].get("controls", {})
            setpoints = {name: state["value"] for name, state in controls.items()}
            if bench.recipe is None:
                borrowed_benches[recipe["name"]] = bench
            else:
                bench.close()  # The sweep opens the bench from the recipe.
                recipe.pop("is_external", None)
                recipe |= {"file": bench.recipe["file"], "settings": bench.recipe["settings"] | setpoints}
        with _open_runner(job, workers, scheduler) as runner, BenchSession(borrowed_benches) as session:
            for recipe in (description["recipe"] for description in job.benches):
                job.check_instruments(recipe["name"], session.select_bench(recipe | {"seed": 0}))
            with log:
                log_resumption(log)
                _run_pending_points(log, runner, session)
    return Sweep(log.record)


def _resolve_name(experiment: object) -> str:
    """Return the registry name of an experiment that is passed as a string, a function or a class."""
    name = str(getattr(experiment, "kind", None) or getattr(experiment, "__name__", experiment))
    normalised_name = re.sub("[- ]", "_", name.lower()).removesuffix("_study")
    return next(filter(find_result_type, (name, normalised_name)), name)


def _choose_points_directory(out: Path, plan: Plan) -> Path:
    """Return the new directory for the run files of a bench's points, after checking the disk space."""
    if (directory := out.with_name(f"{out.stem}.points")).exists():
        raise InputError(f"{directory} already exists, and is never overwritten; choose another out.")
    check_disk(plan.nbytes + plan.blocks * (plan.settings["largest_run"] + METADATA_BYTES), out)
    return directory


@contextlib.contextmanager
def _open_runner(job: Job, workers: int | None, scheduler: Any) -> Iterator[Runner]:
    if workers is not None:
        workers = validate_integer("workers", workers, maximum=4096)
    if job.benches:
        if scheduler is not None or workers not in (None, 1):
            raise InputError(
                f"A bench is never shared between workers; omit workers={workers} and scheduler={scheduler}."
            )
        yield run_on_bench
    elif scheduler is None:
        yield functools.partial(run_locally, worker_count=workers)
    elif workers is not None:
        raise InputError(f"Pass workers or scheduler, not both workers={workers} and scheduler={scheduler}.")
    else:
        try:
            from hwnoise.workflows.sweeps.dask_workers import connect_client, run_on_cluster
        except ModuleNotFoundError:
            raise InputError('scheduler requires Dask: pip install "dask[distributed]".') from None
        with connect_client(scheduler) as client:
            yield functools.partial(run_on_cluster, client=client)


def _run_pending_points(log: RunLog, runner: Runner, session: BenchSession) -> None:
    job = Job(log.record, session)
    point_bytes = 1 + sum(output.nbytes for _, output in job.metrics.values())
    # Each topic is logged once, as "TOPIC: MESSAGE", which `Sweep.notes` parses.
    logged_topics = {text.partition(":")[0] for _, text in log.record.events}
    with contextlib.closing(runner(job, PointQueue(log.record.done, point_bytes))) as batches:
        for batch in batches:
            row = 0
            for slab, count in iterate_slabs(batch.points, job.shape):
                for name, values in batch.arrays.items():
                    log.write(name, slab, values[row : row + count].reshape(log[name][slab].shape))
                row += count
            messages = {f"Point {outcome}": message for outcome, message in batch.messages.items()}
            if versions := ", ".join(map(" ".join, sorted(batch.versions.items() - get_versions().items()))):
                messages["Worker differs"] = f"It has {versions}, so the last digits may differ."
            for topic in messages.keys() - logged_topics:
                log.add_event(f"{topic}: {messages[topic]}")
                logged_topics.add(topic)
            log.finish(*batch.points)
