"""A memristor that voltage pulses program. The emulator's RRAM model gives its level after each pulse."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.emulator.synapses.build import build_synapses
from hwnoise.virtual.circuit import Circuit

CONDUCTANCE_RANGE = (10e-6, 210e-6)
"""The conductances in siemens at the levels 0 and 1."""
_SET_VOLTS = (0.7, 1.7)
"""The pulse amplitudes whose target levels are 0 and 1."""
_RESET_VOLTS = -1.2


class PulsedCell:
    def __init__(self, circuit: Circuit) -> None:
        cells = build_synapses(SynapseModel(cell="rram")).cells
        assert cells is not None
        self._circuit, self._cells = circuit, cells
        self.level = 0.5
        self.pulses: list[float] = []
        """The amplitude in volts of every pulse so far."""

    def _sample_level(self, target: float) -> float:
        return float(self._cells.write(np.array([target], np.float32), self._circuit.draw_key()).values()[0])

    def measure_currents(self, volts: Array, dwell: float) -> Array:
        """Apply each of `volts` for `dwell` seconds, and return the currents at the meter input."""
        levels = np.full(len(volts), self.level)
        for index in np.flatnonzero((volts > _SET_VOLTS[0]) | (volts < _RESET_VOLTS)):
            self.pulses.append(pulse := float(volts[index]))
            target = min((pulse - _SET_VOLTS[0]) / (_SET_VOLTS[1] - _SET_VOLTS[0]), 1.0)
            self.level = self._sample_level(0.0) if pulse < 0 else max(self.level, self._sample_level(target))
            levels[index:] = self.level
        self._circuit.clock.advance_time(len(volts) * dwell)
        conductances = CONDUCTANCE_RANGE[0] + levels * (CONDUCTANCE_RANGE[1] - CONDUCTANCE_RANGE[0])
        return self._circuit.apply_detector(self._circuit.normalise_readings(conductances * volts))
