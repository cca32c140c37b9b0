"""The state sources of bench files: a step is some slots of one source, whose readings are the nodes."""

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.device.loop_model import LoopModel
from hwnoise.device.state_source import StateSource
from hwnoise.drivers.reservoirs.settings import ReservoirSettings
from hwnoise.drivers.reservoirs.source import PhysicalSource
from hwnoise.drivers.reservoirs.station import ReservoirStation


class MaskedSource(PhysicalSource):
    """Plays inputs @ mask[input, slot]. The nodes are all channels in a step's last `read_slots` slots."""

    def __init__(
        self, station: ReservoirStation, settings: ReservoirSettings, mask: Array, read_slots: int
    ) -> None:
        self.station, self.settings, self._mask, self._read_slots = station, settings, mask, read_slots
        self._rest_slots = settings.washout * mask.shape[1]
        self.on_key = lambda key: station.on_key(key)
        self.max_steps = (station.capacity - 2 * self._rest_slots) // mask.shape[1]
        self.overlap_steps = settings.washout if settings.overlap else None
        memory_hint = "reduce washout or samples_per_slot, or increase the oscilloscope's memory"
        self.limit_hint = memory_hint if settings.overlap else "set overlap = true, or use fewer steps"
        if self.max_steps < 1:
            raise InputError(
                f"Twice washout={settings.washout:,} steps of {mask.shape[1]:,} slots exceed the "
                f"{max(0, station.capacity):,} slots of one capture; {memory_hint}."
            )

    @property
    def node_count(self) -> int:
        return self._read_slots * self.station.channel_count

    @property
    def input_count(self) -> int:
        return len(self._mask)

    @property
    def input_range(self) -> tuple[float, float]:
        """Narrower than -1 to 1 if a slot's sum of masked inputs could otherwise leave `drive`."""
        limit = 1 / max(1.0, float(np.abs(self._mask).sum(axis=0).max()))
        return -limit, limit

    def estimate_duration(self, step_count: int, repeat_count: int) -> float:
        slot_counts = ((stop - start) * self._mask.shape[1] for start, stop in self.list_captures(step_count))
        return repeat_count * sum(self.station.estimate_duration(n, self._rest_slots) for n in slot_counts)

    def capture_states(self, inputs: Array) -> tuple[Array, Array]:
        # Interpolation is exact at the bounds, where a gain and an offset could round beyond a limit.
        levels = np.interp((inputs @ self._mask).ravel(), (-1, 1), self.settings.drive)
        values, flags = (
            array.reshape(len(inputs), -1)[:, -self.node_count :]
            for array in self.station.play_levels(levels, self._rest_slots)
        )
        offset, full_scale = self.settings.response
        return (values - offset) / (full_scale - offset), np.count_nonzero(flags, axis=1)


class LoopSource(MaskedSource):
    """Each slot is a virtual node."""

    def __init__(self, station: ReservoirStation, settings: ReservoirSettings, model: LoopModel) -> None:
        super().__init__(station, settings, model.build_mask(), model.node_count)
        self._model = model

    def adapt_input_count(self, input_count: int) -> StateSource:
        if input_count == self.input_count or not isinstance(self._model.mask, str):
            return self
        return LoopSource(self.station, self.settings, self._model.replace(input_count=input_count))


class ElectrodeSource(MaskedSource):
    """Each channel is a node. Several inputs take one slot each, and the nodes are read in the last."""

    def __init__(self, station: ReservoirStation, settings: ReservoirSettings, input_count: int = 1) -> None:
        super().__init__(station, settings, np.eye(input_count), 1)

    def adapt_input_count(self, input_count: int) -> StateSource:
        is_same = input_count == self.input_count
        return self if is_same else ElectrodeSource(self.station, self.settings, input_count)
