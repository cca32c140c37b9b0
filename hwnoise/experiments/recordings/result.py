"""The base of the results that are computed from a recording instead of acquired from a device."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.experiments.recordings.recording import Recording
from hwnoise.runfile.log import OutPath, RunLog, build_empty_record
from hwnoise.runfile.record import Input, Plan
from hwnoise.runfile.result import Result
from hwnoise.runfile.tables import Table


class RecordingResult(Result):
    """Its record holds the computed arrays, and not the states. It is complete when it is created."""

    internal_settings: ClassVar[tuple[str, ...]] = ("notes",)

    @classmethod
    def from_arrays(
        cls,
        recording: Recording,
        settings: Mapping[str, Any],
        arrays: dict[str, Input],
        notes: Sequence[str],
        out: OutPath,
    ) -> Self:
        plan = Plan({**settings, "notes": list(dict.fromkeys([*recording.notes, *notes]))}, arrays, {}, 1)
        key, device = KeySource().fresh(), {"name": recording.name, "origin": recording.origin}
        if out is None:
            record = build_empty_record(cls.kind, plan, key, device)
            record.done[:] = True
            return cls(record)
        with RunLog.create(cls.kind, plan, key, device, out) as log:
            log.finish(0)
        return cls(log.record)

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        log.finish(0)

    @property
    def notes(self) -> list[str]:
        return list(self.settings["notes"])

    def get_array(self, name: str) -> Array:
        """Return the stored array `name`.

        :meta private:
        """
        return np.asarray(self.record.arrays[name])

    def tables(self) -> list[Table]:
        return [self.data_table()]


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    """Return the quoted `names` for a message, abbreviated if there are many."""
    listed = ", ".join(map(repr, names[:max_count]))
    return listed + (f" and {len(names) - max_count:,} more" * (len(names) > max_count))


def describe_constant_nodes(recording: Recording, is_varying: Array) -> list[str]:
    names = [recording.node_names[index] for index in np.flatnonzero(~is_varying)]
    return [f"Constant nodes are ignored: {format_names(names)}."] if names else []
