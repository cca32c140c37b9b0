"""The parameters of emulated synapses. `docs/explanation/synapses.md` gives their equations and units."""

import itertools
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from hwnoise.core.settings import Fraction, NonNegative, Unit
from hwnoise.device.effects import Effect
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.physics import cells, pcm
from hwnoise.physics.markers import Requires, find_unmet_requirement

CellKind = Literal["uniform", "gaussian", "transmission", "pcm", "rram", "generic", "table"]
_Strength = Annotated[float, Field(ge=0, le=10**6)]
"""The upper bound is far above any real cell's value, and far below float32 overflow."""

_STATIC = Requires("cell", "generic", "transmission")
_PARAMETRIC = Requires("cell", *_STATIC.values, "pcm", "rram")
_ANY_CELL = Requires("cell", *_PARAMETRIC.values, "table")
_OHMIC = Requires("cell", "generic", "pcm", "rram", "table")
_PCM, _TABLE = Requires("cell", "pcm"), Requires("cell", "table")
_MAPPING_REQUIREMENTS = {
    **dict.fromkeys(
        ("mapping", "tile_inputs", "tile_outputs", "cell_levels", "weight_slices", "input_slices"), _ANY_CELL
    ),
    "adc_bound": _ANY_CELL,
    "drift_compensation": Requires("cell", "pcm", "rram", "table"),
}
"""Restrictions on the fields inherited from `MappingSettings`, which has no `cell` field."""
_STUCK = Effect("stuck_cells")
_MAX_CONDUCTANCES = {
    "generic": 1e-4,
    "pcm": pcm.MAX_CONDUCTANCE / 1e6,
    "rram": cells.RRAM_MAX_CONDUCTANCE / 1e6,
}
"""In siemens."""
_MIN_RELATIVE_RESISTANCE = 1e-100
MAX_WIRED_TILE_SIZE = 2048
"""The maximum input count and output count of a tile with line resistance."""


class SynapseModel(MappingSettings):
    """A cell type, its errors and the weight mapping. Every `d_*` is a variance.

    g is a cell's conductance or transmission as a fraction of its maximum.
    """

    cell: CellKind
    """The kind of cell. The preset selects it."""

    equal_variance: Annotated[bool, Requires("cell", "uniform", "gaussian")] = False
    """Give the uniform or Gaussian weight noise a mean of zero and the variance of the weights."""

    off_level: Annotated[float, Field(ge=0, lt=1), _PARAMETRIC] = 0.0
    """g at level 0: the reciprocal of the on/off ratio."""
    stuck_off: Annotated[Fraction, _ANY_CELL, _STUCK] = 0.0
    """The fraction of cells that are stuck at level 0."""
    stuck_on: Annotated[Fraction, _ANY_CELL, _STUCK] = 0.0
    """The fraction of cells that are stuck at level 1."""
    fault_map: Annotated[Literal["auto", "per_programming", "fixed"], _ANY_CELL] = "auto"
    """Whether each programming draws its stuck cells, as on a new chip, or the device's seed fixes them.

    "auto" is "fixed" in `program_matrix` and as a coupling matrix, and otherwise "per_programming".
    """
    d_write_a: Annotated[_Strength, _STATIC, Effect()] = 0.0
    """The error frozen at programming has the variance d_write_a + d_write_m g^2."""
    d_write_m: Annotated[_Strength, _STATIC, Effect()] = 0.0
    """The proportional part of that variance."""
    d_read_a: Annotated[_Strength, _PARAMETRIC, Effect()] = 0.0
    """The noise drawn at each read has the variance d_read_a + d_read_m g^2."""
    d_read_m: Annotated[_Strength, _PARAMETRIC, Effect()] = 0.0
    """The proportional part of that variance."""
    d_phase: Annotated[_Strength, Unit("rad²"), Requires("cell", "transmission"), Effect()] = 0.0
    """The frozen error of the phase in a modulator's g = sin^2(phase / 2)."""

    verify_tolerance: Annotated[Annotated[float, Field(gt=0, le=1)] | None, _ANY_CELL] = None
    """Write-verify: a cell is written again until it reads within this many levels of its target."""
    max_pulses: Annotated[int, Field(ge=1, le=1000), _ANY_CELL] = 20
    """The maximum number of writes per cell with `verify_tolerance`."""

    line_resistance: Annotated[float, Field(ge=0, le=10**9), Unit("Ω"), _OHMIC, Effect()] = 0.0
    """The resistance of one segment of a row or column line, between adjacent cells."""
    max_conductance: Annotated[Annotated[float, Field(gt=0, le=1)] | None, Unit("S"), _OHMIC] = None
    """The conductance at g = 1. By default that of the published fit, or 100 uS for generic cells."""
    line_compensation: Annotated[Literal["none", "gain", "conductance"], _OHMIC] = "none"
    """Compensate `line_resistance` with a digital gain per output, or also in the cells' targets."""

    # Multipliers of the published fits.
    write_noise_scale: Annotated[_Strength, Requires("cell", "pcm", "rram"), Effect("write_noise", 0.0)] = 1.0
    """Multiplies the published standard deviation of the programming error."""
    drift_scale: Annotated[_Strength, _PCM, Effect("drift", 0.0)] = 1.0
    """Multiplies the published drift exponent."""
    read_noise_scale: Annotated[_Strength, _PCM, Effect("read_noise", 0.0)] = 1.0
    """Multiplies the published standard deviation of the 1/f noise."""
    read_noise: Annotated[Literal["frozen", "per_read"], _PCM] = "frozen"
    """Whether PCM's 1/f noise is drawn once for each time since programming, or at each read."""

    # A measured table; levels are in [0, 1], and errors are stored level minus target level.
    error_levels: Annotated[tuple[float, ...], _TABLE] = ()
    """The levels, from 0 to 1, at which the errors were measured."""
    error_times: Annotated[tuple[NonNegative, ...], Unit("s"), _TABLE] = ()
    """The times since programming at which the errors were measured."""
    error_mean: Annotated[tuple[tuple[float, ...], ...], _TABLE, Effect()] = ()
    """The mean of the stored level minus the target level, as [time][level]."""
    error_variance: Annotated[tuple[tuple[NonNegative, ...], ...], _TABLE, Effect()] = ()
    """The variance of the error that is frozen at programming, as [time][level]."""
    read_variance: Annotated[tuple[NonNegative, ...], _TABLE, Effect()] = ()
    """The variance of the noise that is drawn at each read, as [level]."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if unmet := find_unmet_requirement(self, **_MAPPING_REQUIREMENTS):
            raise ValueError(f"{self.cell} synapses have no setting {unmet[0]}")
        if self.stuck_off + self.stuck_on > 1:
            raise ValueError(f"stuck_off={self.stuck_off} and stuck_on={self.stuck_on} sum to more than 1")
        if self.cell == "table":
            self._check_table()
        if self.line_resistance:
            self._check_lines()
        return self

    def resolve_max_conductance(self) -> float:
        """Return the conductance at g = 1, in siemens."""
        return self.max_conductance or _MAX_CONDUCTANCES[self.cell]

    def _check_lines(self) -> None:
        if self.max_conductance is None and self.cell not in _MAX_CONDUCTANCES:
            raise ValueError(f"line_resistance needs max_conductance for {self.cell} cells")
        if self.line_resistance * self.resolve_max_conductance() < _MIN_RELATIVE_RESISTANCE:
            raise ValueError(f"line_resistance={self.line_resistance:g} is too small to resolve; set it to 0")
        for name in ("tile_inputs", "tile_outputs"):
            if (size := getattr(self, name) or 0) > MAX_WIRED_TILE_SIZE:
                raise ValueError(
                    f"{name}={size:,} is too large; line_resistance allows {MAX_WIRED_TILE_SIZE:,}"
                )

    def _check_table(self) -> None:
        level_count, time_count = len(self.error_levels), max(1, len(self.error_times))
        if not level_count or not all(0 <= level <= 1 for level in self.error_levels):
            invalid_levels = [level for level in self.error_levels if not 0 <= level <= 1]
            raise ValueError(f"cell=table needs error_levels, each from 0 to 1, not {invalid_levels[:8]}")
        for name in ("error_levels", "error_times"):
            for left, right in itertools.pairwise(getattr(self, name)):
                if left >= right:
                    raise ValueError(f"{name} must be strictly increasing, but {right} follows {left}")
        for name in ("error_mean", "error_variance"):
            if (rows := getattr(self, name)) and [len(row) for row in rows] != [level_count] * time_count:
                raise ValueError(
                    f"{name} must have the shape [time][level] = [{time_count}][{level_count}], "
                    f"but its rows have the lengths {[len(row) for row in rows][:8]}"
                )
        if self.read_variance and len(self.read_variance) != level_count:
            raise ValueError(f"read_variance needs {level_count} entries, one for each of error_levels")
