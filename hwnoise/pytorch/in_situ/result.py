"""The result of `train_in_situ`. It loads without PyTorch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.inference.coverage import WeightCoverage
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Record
from hwnoise.runfile.result import Result
from hwnoise.runfile.tables import Table, to_json

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from torch import nn

_RESUME_ARGUMENTS = ("module", "batches", "loss_function")
_METHOD_NAMES = {"pat": "Physics-aware training", "spsa": "Weight perturbation (SPSA)"}


class TrainingSession(Protocol):
    module: nn.Module

    def run_steps(self, log: RunLog) -> None: ...


def describe_twin(twin: Device | None) -> Any:
    """Return the JSON values that must be the same when a run resumes."""
    if twin is None:
        return None
    return to_json(
        {key: value for key, value in twin.describe().items() if key not in ("name", "seed", "recipe")}
    )


def _list_resume_arguments(record: Record) -> list[str]:
    return [*_RESUME_ARGUMENTS, *["twin"] * (record.settings["twin"] is not None)]


class InSituTraining(Result):
    """The log of a training run on a device, from `train_in_situ`.

    Attributes
    ----------
    module : torch.nn.Module or None
        The trained module on the same array, in evaluation mode. It is None for a run that was loaded. A
        bench must still be open, so pass it to `hwnoise.resume` as `device`.

    Examples
    --------
    >>> import torch
    >>> import hwnoise as hw
    >>> from hwnoise.pytorch import train_in_situ
    >>> batches = [(torch.randn(8, 3), torch.zeros(8, 2))] * 10
    >>> train_in_situ(torch.nn.Linear(3, 2), hw.open_device("rram"), batches, torch.nn.MSELoss()).losses.shape
    (10,)
    """

    kind = "in_situ_training"
    internal_settings = ("tensors", "coverage", "twin", "notes", "programmed_shapes")
    module: nn.Module | None = None

    @classmethod
    def restore_attachments(cls, record: Record, arguments: Mapping[str, Any]) -> dict[str, Any]:
        expected = _list_resume_arguments(record)
        if {name for name, value in arguments.items() if value is not None} != set(expected):
            call = ", ".join(f"{name}=..." for name in expected)
            raise InputError(f"A run file holds no code; resume this one with hwnoise.resume(path, {call}).")
        twin = arguments.get("twin")
        if not isinstance(twin, Device | None) or describe_twin(twin) != record.settings["twin"]:
            raise InputError(f"twin={twin!r} differs from the twin that the run started with.")
        return {"arguments": dict(arguments)}

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        log.resume_arguments = _list_resume_arguments(log.record)
        session: TrainingSession | None = log.attachments.get("session")
        if session is None:
            from hwnoise.pytorch.in_situ.session import Session  # its arguments show that PyTorch is present

            session = Session(device, log.settings, **log.attachments["arguments"])
            log.attachments["session"] = session
        session.run_steps(log)

    def store_attachments(self, attachments: Mapping[str, Any]) -> Self:
        self.module = attachments["session"].module
        return self

    @property
    def losses(self) -> Array:
        """The loss on the device before each update; NaN for a step that is not done."""
        return np.where(self.record.done, self.record.arrays["loss"], np.nan)

    @property
    def write_count(self) -> int:
        """The planned number of weight writes."""
        return int(self.settings["write_count"])

    @property
    def pulse_count(self) -> int:
        """The number of emulated update pulses so far; 0 without pulsed updates."""
        return int(self.record.arrays["pulse_count"][self.record.done].sum())

    @property
    def weight_coverage(self) -> WeightCoverage:
        """The fraction of the weights that are on the device, and the matrices that are not."""
        return WeightCoverage.from_json(self.settings["coverage"])

    @property
    def notes(self) -> list[str]:
        coverage = self.weight_coverage
        return [*self.settings["notes"], *[coverage.format_note()] * bool(coverage.exact)]

    def load_weights(self, module: nn.Module) -> None:
        """Copy the parameters and buffers after the latest finished step into `module`.

        Parameters
        ----------
        module : torch.nn.Module
            A module with the same structure as the trained one. It is changed in place.

        Raises
        ------
        InputError
            If no step is finished, or `module` has other tensors than the trained one.
        """
        from hwnoise.pytorch.in_situ.checkpoint import check_tensors, list_tensors, unpack_tensors

        if not (done_count := int(self.record.done.sum())):
            raise InputError("The run has no finished step, and so no weights.")
        check_tensors(module, self.settings["tensors"])
        unpack_tensors(self.record.arrays["checkpoint"][(done_count - 1) % 2], list_tensors(module).values())

    def summary(self) -> dict[str, Any]:
        losses = self.losses[self.record.done]
        # One batch's loss is noisy, so each end of the run is a mean over a tenth of the steps.
        count = max(1, len(losses) // 10)
        return {
            "method": self.settings["method"],
            "step_count": len(losses),
            "initial_loss": float(losses[:count].mean()) if len(losses) else np.nan,
            "final_loss": float(losses[-count:].mean()) if len(losses) else np.nan,
            "write_count": self.write_count,
            "pulse_count": self.pulse_count,
            "losses": self.losses,
        } | self.weight_coverage.build_summary()

    def tables(self) -> list[Table]:
        summary, names = (
            self.summary(),
            ("step_count", "initial_loss", "final_loss", "write_count", "pulse_count"),
        )
        columns = [name.replace("_", " ") for name in names]
        return [Table(_METHOD_NAMES[summary["method"]], columns, [[summary[name] for name in names]])]

    def data_table(self) -> Table:
        steps, arrays = np.flatnonzero(self.record.done), self.record.arrays
        rows = zip(
            steps.tolist(), arrays["loss"][steps].tolist(), arrays["pulse_count"][steps].tolist(), strict=True
        )
        return Table("Loss on the device", ("step", "loss", "pulse_count"), list(rows))

    def plot(self, ax: Axes | None = None) -> Axes:
        from hwnoise.plotting.style import COLOURS, set_integer_ticks, styled_axes

        ax, losses = styled_axes(ax), self.losses[self.record.done]
        ax.plot(losses, color=COLOURS[0], marker="o" if len(losses) == 1 else "", linewidth=1)
        set_integer_ticks(ax.xaxis)
        ax.set(
            xlabel="training step", ylabel="loss on the device", title=_METHOD_NAMES[self.settings["method"]]
        )
        return ax
