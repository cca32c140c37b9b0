"""Loading of a run file as its result."""

import functools
from os import PathLike
from pathlib import Path

from hwnoise.core.errors import InputError, RunFileError
from hwnoise.device.device import Device
from hwnoise.experiments.registry import find_result_type
from hwnoise.runfile.hdf5 import read_record
from hwnoise.runfile.lock import is_being_written
from hwnoise.runfile.record import Record
from hwnoise.runfile.result import Result


def load_run(path: str | PathLike[str]) -> Result:
    """Return the result in a run file, whether it is complete, partial or still being written.

    Parameters
    ----------
    path : str or path-like
        A file that an experiment wrote as its `out`.

    Returns
    -------
    Result
        The result, of the class that the experiment returns. Its `status` says whether it is complete.

    Raises
    ------
    RunFileError
        If the file cannot be read, or holds a kind of run that no installed package defines.

    Examples
    --------
    >>> import hwnoise as hw
    >>> _ = hw.esn_noise_study(hw.open_device("tanh", seed=1), neurons=10, steps=20, out="run.h5")
    >>> hw.load_run("run.h5")
    <EsnNoise from emulator (tanh), seed 1: complete>
    """
    path = Path(path).expanduser()
    record = read_record(path)
    record.is_live = not record.done.all() and is_being_written(path)
    if (result_type := find_result_type(record.kind)) is None:
        hint = "upgrade hwnoise, or install the package that defines it"
        raise RunFileError(f"{path} holds a run of the unknown kind {record.kind!r}; {hint}.")
    result = result_type(record)
    if record.device.get("recipe"):
        result.reopen = functools.partial(reopen_run_device, record)
    return result


def reopen_run_device(record: Record) -> Device:
    # Deferred, because loading a run does not need the emulator.
    from hwnoise.workflows.devices import reopen_device

    if not (recipe := record.device.get("recipe")):
        name = record.device["name"]
        raise InputError(f"{record.path} has no recipe for its device {name}; pass device to hwnoise.resume.")
    return reopen_device(recipe)
