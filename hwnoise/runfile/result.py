"""The base of every experiment's result."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from hwnoise.core.errors import RunFileError
from hwnoise.device.device import Device
from hwnoise.runfile.log import OutPath, RunLog, check_storage_capacity
from hwnoise.runfile.record import Input, Plan, Record
from hwnoise.runfile.tables import Table, to_json

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def list_twin_notes(device: Mapping[str, Any]) -> list[str]:
    """Return the caveats of the twins in a device's description, which qualify every result on it."""
    source = device.get("twin_of") or {}
    # A twin's `source` table is free-form, and users edit it.
    caveat, verdict = source.get("caveat"), str(source.get("verdict"))
    notes = [str(caveat)] if caveat else []
    if verdict.startswith("no-fit"):
        message = f"The twin {Path(device['name']).name} has the verdict {verdict!r}"
        notes.insert(0, f"{message}: it does not describe its device, so this prediction is unreliable.")
    coupling = device.get("coupling")
    return notes + list_twin_notes(coupling) if isinstance(coupling, Mapping) else notes


# An experiment validates its arguments, stores them in a `Plan` and calls `run`. Its `execute` reads only the
# log, so the same code starts a run and resumes one.
class Result(ABC):
    """The result of any experiment: a view of its run file, whether it is new, loaded or partial.

    Print it to see its tables and notes.

    Examples
    --------
    >>> import hwnoise as hw
    >>> result = hw.esn_noise_study(hw.open_device("tanh", seed=1), neurons=10, steps=20)
    >>> result.status, result.origin, result.to_xarray()["variance"].dims
    ('complete', 'emulator', ('step',))
    """

    kind: ClassVar[str]
    internal_settings: ClassVar[tuple[str, ...]] = ()
    """The names of settings that are implementation details, which a report omits."""
    reopen: Callable[[], Device] | None = None
    """Reopens the run's device, for a result that regenerates its noise on demand."""

    def __init__(self, record: Record) -> None:
        self.record = record

    @classmethod
    def run(cls, device: Device, plan: Plan, out: OutPath = None) -> Self:
        key = device.keys.fresh()
        check_storage_capacity(plan.nbytes, out)  # before `prepare`, which may change an instrument output
        with device.guard():
            device.prepare()
        with RunLog.create(cls.kind, plan, key, device.describe(), out) as log, device.guard():
            cls.execute_with_events(device, log)
        return cls(log.record).store_attachments(log.attachments)

    def store_attachments(self, attachments: Mapping[str, Any]) -> Self:
        """Store those `attachments` of a finished or resumed run that the result exposes, and return it.

        :meta private:
        """
        return self

    @classmethod
    def execute_with_events(cls, device: Device, log: RunLog, *, is_resumed: bool = False) -> None:
        """Call `execute`, and then log how the device's controls changed during it."""
        for control in device.controls.values():
            control.pop_events()  # the log's description has the initial state
        try:
            with contextlib.ExitStack() as stack:
                if device.crossbar is not None:
                    stack.enter_context(
                        device.crossbar.attach_run(log.record.path, is_resumed, log.add_event)
                    )
                cls.execute(device, log)
        finally:
            with contextlib.suppress(RunFileError):  # it must not replace the error that stopped the run
                for control in device.controls.values():
                    for text in control.pop_events():
                        log.add_event(text)

    @classmethod
    @abstractmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        """Execute the pending blocks. A block's noise must depend only on `log.key` and its index."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Return the result's metrics by their Python names, as numbers, strings, intervals and arrays."""

    @abstractmethod
    def tables(self) -> list[Table]:
        """Return short tables for display."""

    @abstractmethod
    def data_table(self) -> Table:
        """Return the complete result as one tidy table, for export."""

    @abstractmethod
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the main figure. `save_figure` writes it to a file.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """

    def draw(self, figure: Figure) -> None:
        """Draw every panel of the result.

        Parameters
        ----------
        figure : matplotlib.figure.Figure
            An empty figure.
        """
        self.plot(figure.subplots())

    def compute_derived_arrays(self) -> dict[str, Input]:
        """Return arrays computed from the record, such as a variance, for `to_xarray` and sweeps.

        :meta private:
        """
        return {}

    @property
    def path(self) -> Path | None:
        """The run file, if there is one."""
        return self.record.path

    @property
    def origin(self) -> str:
        """The origin of the readings: "emulator", "virtual bench", "bench" or "file"."""
        return str(self.record.device["origin"])

    @property
    def complete(self) -> bool:
        """Whether every block of the run is finished."""
        return bool(self.record.done.all())

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the run stored, by name."""
        return self.record.settings

    @property
    def notes(self) -> list[str]:
        """Warnings and qualifications that are displayed with the metrics."""
        return list_twin_notes(self.record.device)

    @property
    def status(self) -> str:
        """One of "complete", "running" and "partial"."""
        return "complete" if self.complete else "running" if self.record.is_live else "partial"

    @property
    def caveats(self) -> list[str]:
        """The notes, preceded by the run's progress if it is not complete."""
        notes = self.notes  # an override may omit the twin's notes
        notes = [*(note for note in list_twin_notes(self.record.device) if note not in notes), *notes]
        if self.complete:
            return notes
        done = self.record.done
        progress = f"This run is {self.status}: {int(done.sum()):,} of {len(done):,} blocks are done."
        return [f"{progress} {self.record.stop_reason}".strip(), *notes]

    @property
    def source(self) -> str:
        """The origin, the device's name and the seed, for display."""
        seed = self.record.device.get("seed")
        return f"{self.origin} ({self.record.device['name']})" + ("" if seed is None else f", seed {seed}")

    def to_json(self) -> dict[str, Any]:
        """Return `summary` as JSON values, with the run's kind, origin, seed and notes."""
        header = {"kind": self.kind, "origin": self.origin, "complete": self.complete, "notes": self.caveats}
        return dict(to_json(header | {"seed": self.record.device.get("seed")} | self.summary()))

    def collect_arrays(self) -> dict[str, Input]:
        """Return every stored or derived array with its dimensions and unit.

        :meta private:
        """
        stored_arrays = {
            name: Input(self.record.arrays[name], label.dims, label.unit, label.description)
            for name, label in self.record.labels.items()
        }
        return stored_arrays | self.compute_derived_arrays()

    def to_xarray(self) -> xarray.Dataset:
        """Return the labelled arrays, with the run's metadata as attributes."""
        import xarray

        variables = {
            name: (entry.dims, entry.values, {"units": entry.unit, "long_name": entry.description})
            for name, entry in self.collect_arrays().items()
        }
        return xarray.Dataset(variables, attrs=self.record.build_attributes() | {"status": self.status})

    def __repr__(self) -> str:
        return f"<{type(self).__name__} from {self.source}: {self.status}>"

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.tables()), "\n".join([*self.caveats, f"Source: {self.source}."])])

    def _repr_html_(self) -> str:
        lines = "".join(f"<p>{escape(line)}</p>" for line in (*self.caveats, f"Source: {self.source}."))
        tables = "".join(table._repr_html_() for table in self.tables())
        # These classes prevent a notebook from parsing dollar signs in a name as MathJax.
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}{lines}</div>'
