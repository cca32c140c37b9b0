"""Resumption of a partial run."""

import contextlib
import logging
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Record
from hwnoise.runfile.result import Result
from hwnoise.runfile.resume import finish_run
from hwnoise.workflows.runs import load_run, reopen_run_device
from hwnoise.workflows.sweeps.run import resume_sweep


@runtime_checkable
class _TakesAttachments(Protocol):
    """A result whose run needs objects that its file cannot hold; see `Experiment.restore_attachments`."""

    def restore_attachments(self, record: Record, arguments: Mapping[str, Any]) -> dict[str, Any]: ...


def resume(
    path: str | PathLike[str],
    device: Device | None = None,
    *,
    workers: int | None = None,
    scheduler: Any = None,
    **arguments: Any,
) -> Result:
    """Finish a partial run in its run file. A complete run is returned as it is.

    Parameters
    ----------
    path : str or path-like
        The run file.
    device : Device, optional
        The device to continue on. By default it is reopened from the description in the file. Pass it if that
        is impossible, for example because an instrument's address has changed.
    workers : int, optional
        For a sweep: the number of processes. By default it is selected automatically.
    scheduler : dask.distributed.Client, cluster or str, optional
        For a sweep: the Dask scheduler to run on, instead of local processes.
    **arguments
        The Python objects that a run file cannot hold, under the experiment's parameter names: `model`,
        `inputs`, `targets` and `metric`, or for `train_in_situ` `module`, `batches`, `loss_function` and
        `twin`.

    Returns
    -------
    Result
        The finished result, of the class that the experiment returns.

    Raises
    ------
    InputError
        If the device or an argument is missing, or differs from that of the run.
    RunFileError
        If the file cannot be read or written.

    Examples
    --------
    >>> import hwnoise as hw
    >>> _ = hw.esn_noise_study(hw.open_device("tanh", d_a=1e-4), neurons=10, steps=20, out="run.h5")
    >>> hw.resume("run.h5").complete
    True
    """
    path = Path(path).expanduser()
    if (result := load_run(path)).complete:
        logging.getLogger("hwnoise").info("%s is already complete.", path)
        return result
    if arguments and not isinstance(result, _TakesAttachments):
        raise InputError(f"A run of the kind {result.kind} resumes without {', '.join(arguments)}.")
    if result.kind == "sweep":
        return resume_sweep(path, device, workers, scheduler)
    if workers is not None or scheduler is not None:
        raise InputError(f"workers and scheduler require a sweep, but {path} has the kind {result.kind}.")
    attachments = (
        result.restore_attachments(result.record, arguments) if isinstance(result, _TakesAttachments) else {}
    )
    with (
        contextlib.closing(RunLog.reopen(path)) as log,
        reopen_run_device(log.record) if device is None else contextlib.nullcontext(device) as run_device,
    ):
        log.attachments = attachments
        finish_run(type(result), run_device, log)
    return load_run(path).store_attachments(log.attachments)
