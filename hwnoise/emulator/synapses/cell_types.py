"""The cell types that NumPy evaluates: generic conductances, modulators, RRAM and measured tables."""

import math

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.emulator.synapses.cells import Block, EmulatedCells
from hwnoise.physics import cells
from hwnoise.physics.operations import evaluate_polynomial


def _add_write_error(g: Array, model: SynapseModel, block: Block) -> Array:
    # Without a proportional error, the variance of one cell applies to all.
    variance = cells.compute_cell_variance(g if model.d_write_m else g[:1], model.d_write_a, model.d_write_m)
    values = block.draw_deviates("write")
    values *= np.sqrt(variance)
    values += g
    return values


def _interpolate_rows(times: tuple[float, ...], rows: Array, time: float) -> Array:
    """Interpolate `rows` at `time`, linearly in ln(1 s + t). Before `times[0]`, return the first row."""
    position = np.interp(math.log1p(time), np.log1p(times), np.arange(len(times)))
    lower, upper = int(position), min(int(position) + 1, len(times) - 1)
    return np.asarray(rows[lower] + (position - lower) * (rows[upper] - rows[lower]))


class GenericCells(EmulatedCells):
    """A non-negative conductance with a state-independent and a proportional error, constant in time."""

    def compute_conductance(self, block: Block, time: float) -> Array:
        g = _add_write_error(block.target, self.model, block)
        return np.asarray(g.clip(0, np.inf, out=g))  # twice as fast as `np.maximum` with a scalar


class ModulatorCells(EmulatedCells):
    """A Mach-Zehnder modulator's transmission, set through its phase and read back by a noisy detector.

    The stored value is the reading, so it may be below the dark level.
    """

    def compute_conductance(self, block: Block, time: float) -> Array:
        g, model = block.target, self.model
        if model.d_phase:
            g = cells.add_phase_error(g, block.draw_deviates("phase"), model.d_phase, model.off_level)
        return _add_write_error(g, model, block)


class RramCells(EmulatedCells):
    """Resistive memory, whose conductances spread as they relax after programming."""

    max_time = cells.RRAM_TIMES[-1]

    def compute_conductance(self, block: Block, time: float) -> Array:
        coefficients = _interpolate_rows(cells.RRAM_TIMES, np.array(cells.RRAM_SIGMA_POLYNOMIALS), time)
        scale = self.model.write_noise_scale / cells.RRAM_MAX_CONDUCTANCE
        sigma = evaluate_polynomial(block.target, (coefficients * scale).tolist())
        return np.asarray(np.maximum(block.target + sigma * block.draw_deviates("write"), 0))


class TableCells(EmulatedCells):
    """Cells whose errors were measured at each level and time."""

    def __init__(self, model: SynapseModel) -> None:
        super().__init__(model)
        self.has_read_noise = any(model.read_variance)
        self._times = model.error_times or (0.0,)
        # A table without times describes cells that are constant in time.
        self.max_time = max(model.error_times, default=math.inf)
        # Mean and variance are packed into one complex number, so that `np.interp` searches each level once.
        self._moments = np.zeros((len(self._times), len(model.error_levels)), complex)
        self._moments.real, self._moments.imag = model.error_mean or 0.0, model.error_variance or 0.0

    def compute_conductance(self, block: Block, time: float) -> Array:
        row = _interpolate_rows(self._times, self._moments, time)
        moments = np.interp(block.target, self.model.error_levels, row).astype(np.complex64)
        errors = np.sqrt(np.abs(moments.imag)) * block.draw_deviates("write")
        return np.asarray(block.target + moments.real + errors)

    def compute_read_variance(self, block: Block, time: float) -> Array:
        return np.asarray(np.interp(block.target, self.model.error_levels, self.model.read_variance))
