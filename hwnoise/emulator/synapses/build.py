"""Builds emulated synapses from their parameters."""

from hwnoise.core.types import Array
from hwnoise.device.keys import Key
from hwnoise.device.mapping.cell_synapses import CellSynapses
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.device.synapses import StoredValues, Synapses, validate_time
from hwnoise.emulator.crossbars.line_resistance import Lines, WiredLevels
from hwnoise.emulator.synapses.cell_types import GenericCells, ModulatorCells, RramCells, TableCells
from hwnoise.emulator.synapses.cells import EmulatedCells
from hwnoise.emulator.synapses.pcm import PcmCells
from hwnoise.emulator.synapses.streaming import StreamedLayer, supports_streaming
from hwnoise.emulator.synapses.weight_noise import WeightNoise

_CELL_TYPES: dict[str, type[EmulatedCells]] = {
    "generic": GenericCells,
    "transmission": ModulatorCells,
    "pcm": PcmCells,
    "rram": RramCells,
    "table": TableCells,
}


class EmulatedSynapses(CellSynapses):
    """Emulated cells in arrays, which may have resistive lines."""

    model: SynapseModel
    cells: EmulatedCells

    def __init__(self, model: SynapseModel, array_key: Key) -> None:
        cells = _CELL_TYPES[model.cell](model)
        cells.array_key = self._array_key = array_key
        super().__init__(cells, model)
        self.model, self._lines = model, Lines(model) if model.line_resistance else None

    def replace_model(self, model: SynapseModel) -> Synapses:
        return build_synapses(model, self._array_key)

    def program_for_time(self, weights: Array, key: Key, time: float) -> StoredValues:
        if not supports_streaming(self.model, weights):
            return self.program(weights, key)
        return StreamedLayer(self.cells, weights, key).read_values(validate_time(time, self.max_time))

    def log_write_estimate(self, shapes: list[tuple[int, int]]) -> None:
        if self._lines is not None:
            for shape in dict.fromkeys(shapes):
                self._lines.list_tiles(shape)  # rejects a tile that is too large before any layer is solved
        super().log_write_estimate(shapes)

    def store_levels(self, levels: Array, key: Key, slice_index: int) -> tuple[StoredValues, Array | None]:
        if self._lines is None:
            return super().store_levels(levels, key, slice_index)
        targets, gains, note = levels, None, ""
        if self.model.line_compensation == "conductance":
            targets, gains, note = self._lines.predistort_levels(levels)
        wired = WiredLevels(super().store_levels(targets, key, slice_index)[0], self._lines, note)
        if self.model.line_compensation == "gain":
            gains = self._lines.fit_gains(levels, wired.values(0.0).mean(axis=0))
        return wired, gains


def build_synapses(model: SynapseModel, array_key: Key = 0) -> Synapses:
    """Return the synapses of `model`. `array_key` identifies the chip, and so its fixed faults."""
    return WeightNoise(model) if model.cell in ("uniform", "gaussian") else EmulatedSynapses(model, array_key)
