"""A memristor array behind a switch matrix. Its parameters are illustrative, not those of a real device."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from hwnoise.core.settings import Fraction, NonNegative
from hwnoise.core.types import Array
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.emulator.crossbars.nodal import solve_effective_conductances
from hwnoise.physics.cells import compute_cell_variance
from hwnoise.virtual.circuit import Burst, Circuit, SignalChain, VirtualClock

HI_BUS, LO_BUS, GUARD_BUS = 1, 2, 3
"""The matrix rows. Its columns are the output lines, and then the input lines."""
READ_VOLTS, THRESHOLD_VOLTS, FULL_SET_VOLTS, FULL_RESET_VOLTS = 0.2, 0.7, 1.7, -1.4
_MAX_LEVEL = 1.2
_CREEP_RATE = 0.4
"""The fraction of the distance to the maximum level that a pulse adds, per volt above the threshold."""
_MAX_CREEP = 0.02
_Size = Annotated[int, Field(ge=1, le=48)]
_Variance = Annotated[float, Field(ge=0, le=1)]


def get_channel(bus: int, line: int) -> int:
    return 1000 + 100 * bus + line + 1


class ArrayPhysics(SignalChain):
    """Variances are in squared levels."""

    shape: tuple[_Size, _Size] = (8, 8)
    """The numbers of outputs and inputs."""
    line_resistance: Annotated[float, Field(ge=0, le=10**6)] = 0.0
    """The resistance of one segment of a line, in ohms."""
    max_conductance: Annotated[float, Field(ge=1e-6, le=1e-3)] = 1e-4
    """The conductance at level 1, in siemens."""
    off_level: Annotated[float, Field(ge=0, lt=0.9)] = 0.1
    """The conductance at level 0, as a fraction of `max_conductance`."""
    selectors: bool = True
    """False gives a passive array with sneak paths, which is read with guard channels."""
    stuck_off: Fraction = 0.0
    """The fraction of cells that are stuck at level 0."""
    stuck_on: Fraction = 0.0
    """The fraction of cells that are stuck at level 1."""
    fault_map: Literal["fixed"] = "fixed"
    """The device's seed fixes the positions of the stuck cells."""
    d_write_a: _Variance = 1e-4
    """The variance of a pulse's result."""
    d_read_a: _Variance = 1e-6
    """The constant variance of a reading."""
    d_read_m: _Variance = 4e-4
    """The relative variance of a reading."""
    alpha: Annotated[float, Field(ge=0, le=3)] = 0.3
    """The current is proportional to sinh(alpha V / 0.2 V)."""
    drift_exponent: Annotated[float, Field(ge=0, le=1)] = 0.0
    """A level decays as (1 + t / 1 s) to the negative of this power."""
    endurance: NonNegative = 0.0
    """The number of resets that halves the highest level; 0 disables wear."""


class ArrayCircuit(Circuit):
    """The source-measure unit's load. It has no neuron, and overrides every member that the unit uses."""

    chain: ArrayPhysics

    def __init__(self, physics: ArrayPhysics, key: Key) -> None:
        self.chain, self.clock, self.level, self.is_enabled = physics, VirtualClock(), 0.0, False
        self.closed_channels: set[int] = set()
        draws = generator(derive_key(key, "faults")).random(physics.shape)
        self.is_stuck = draws < physics.stuck_on + physics.stuck_off
        self.levels = np.where(self.is_stuck, draws < physics.stuck_on, 0.5)
        self.pulse_counts = np.zeros(physics.shape, int)
        self.reset_counts = np.zeros(physics.shape)
        self.write_times = np.zeros(physics.shape)
        self.max_voltage = 0.0
        self.reseed_noise(derive_key(key, "circuit"))
        self._solve_matrix()  # loading the kernel during a query could exceed the driver's timeout

    def reseed_noise(self, key: Key) -> None:
        self._rng = generator(derive_key(key, "chain"))

    def _solve_matrix(self) -> Array:
        """Return the conductances [output, input] between the terminals of the lines, in siemens."""
        physics, levels = self.chain, self.levels
        if physics.drift_exponent:
            ages = np.where(self.is_stuck, 0.0, self.clock.get_time() - self.write_times)
            levels = levels * (1 + ages) ** -physics.drift_exponent
        cells = physics.max_conductance * (physics.off_level + (1 - physics.off_level) * levels)
        if physics.line_resistance * physics.max_conductance < 1e-12:
            return np.asarray(cells)
        return solve_effective_conductances(np.maximum(cells, 1e-15), physics.line_resistance)

    def _select_lines(self, bus: int) -> Array:
        return np.array(
            [get_channel(bus, line) in self.closed_channels for line in range(sum(self.chain.shape))]
        )

    def _compute_conductance(self, is_high: Array, is_low: Array, is_guarded: Array) -> float:
        """Return the current from HI per volt. Without selectors, it includes the sneak paths."""
        matrix, output_count = self._solve_matrix(), self.chain.shape[0]
        if self.chain.selectors:
            return float(matrix[is_high[:output_count]][:, is_low[output_count:]].sum())
        couplings = np.zeros((len(is_high),) * 2)
        couplings[:output_count, output_count:], couplings[output_count:, :output_count] = matrix, matrix.T
        laplacian, potentials = (
            np.diag(couplings.sum(axis=1) + 1e-18) - couplings,
            1.0 * (is_high | is_guarded),
        )
        is_floating = ~(is_high | is_low | is_guarded)
        block = laplacian[np.ix_(is_floating, is_floating)]
        potentials[is_floating] = np.linalg.solve(block, couplings[is_floating] @ potentials)
        return float((laplacian[is_high] @ potentials).sum())

    def _apply_pulse(self, is_selected: Array, volts: float) -> None:
        """A positive pulse raises a level to a ceiling that its amplitude sets, and creeps beyond it."""
        physics, levels, excess = self.chain, self.levels[is_selected], abs(volts) - THRESHOLD_VOLTS
        noise = math.sqrt(physics.d_write_a) * self._rng.standard_normal(len(levels))
        if volts > 0:
            wear = self.reset_counts[is_selected] / physics.endurance if physics.endurance else 0.0
            maximum = _MAX_LEVEL / (1 + wear)
            creep = min(_CREEP_RATE * excess, _MAX_CREEP) * (maximum - levels) * (1 + 30 * noise).clip(0)
            ceiling = excess / (FULL_SET_VOLTS - THRESHOLD_VOLTS) + noise
            levels = np.minimum(np.maximum(levels + creep, ceiling), maximum)
        else:
            fraction = min(1.0, excess / (-FULL_RESET_VOLTS - THRESHOLD_VOLTS))
            levels = np.abs(levels * (1 - fraction) + fraction * noise)
            self.reset_counts[is_selected] += fraction
        self.levels[is_selected] = np.where(self.is_stuck[is_selected], self.levels[is_selected], levels)
        self.pulse_counts[is_selected] += 1
        self.write_times[is_selected] = self.clock.get_time()

    def sample_burst(self, burst: Burst, times: Array) -> Array:
        physics, volts, output_count = self.chain, burst.levels * self.is_enabled, self.chain.shape[0]
        is_high, is_low, is_guarded = map(self._select_lines, (HI_BUS, LO_BUS, GUARD_BUS))
        is_selected = np.outer((is_high | is_guarded)[:output_count], is_low[output_count:])
        self.max_voltage = max(self.max_voltage, float(np.abs(volts).max()))
        conductances = np.full(len(volts), self._compute_conductance(is_high, is_low, is_guarded))
        for index in np.flatnonzero(np.abs(volts) >= THRESHOLD_VOLTS):
            self._apply_pulse(is_selected, float(volts[index]))
            conductances[index:] = self._compute_conductance(is_high, is_low, is_guarded)
        self.clock.advance_time(len(volts) * burst.dwell)
        drives = volts / READ_VOLTS
        if physics.alpha > 1e-6:
            drives = np.sinh(physics.alpha * drives) / math.sinh(physics.alpha)
        signals = conductances / physics.max_conductance * drives
        deviations = np.sqrt(compute_cell_variance(signals, physics.d_read_a, physics.d_read_m))
        readings = signals + deviations * self._rng.standard_normal(len(volts))
        return np.asarray(readings * physics.max_conductance * READ_VOLTS)
