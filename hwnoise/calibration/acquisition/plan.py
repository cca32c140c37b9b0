"""The settings of a device calibration. A plan file contains them as TOML."""

from os import PathLike
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hwnoise.core.error_location import load_settings
from hwnoise.core.keywords import expand_fields
from hwnoise.core.settings import NonNegative, Settings


@expand_fields
class CalibrationPlan(Settings):
    """The measurements that `calibrate` makes on neurons and synapses.

    A plan is immutable. The manual's page "Calibration" explains the measurements.

    Parameters
    ----------
    **settings
        The fields below.

    Raises
    ------
    ValueError
        If a setting is unknown or invalid.

    Examples
    --------
    >>> import hwnoise as hw
    >>> plan = hw.CalibrationPlan(levels=17, precision=0.02)
    >>> plan.replace(repeats=64).to_dict()
    {'levels': 17, 'repeats': 64, 'precision': 0.02}
    """

    neurons: bool = True
    """Whether to measure the device's neurons."""
    synapses: bool = True
    """Whether to measure the device's synapses."""

    drive_range: tuple[float, float] | None = None
    """The lowest and the highest drive, in normalised units. The default is the device's range, or -1 to 1
    if that is unbounded."""
    levels: Annotated[int, Field(ge=3, le=1024)] = 33
    """The number of evenly spaced drives."""
    repeats: Annotated[int, Field(ge=2, le=65_536)] = 128
    """The number of readings of each level in one pass."""
    passes: Annotated[int, Field(ge=1, le=100_000)] = 16
    """The number of passes over all levels, or their minimum if `precision` is set."""
    precision: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Passes are added until the 95% intervals of D_A and D_M have at most this relative half-width."""
    most_passes: Annotated[int, Field(ge=1, le=100_000)] = 256
    """The maximum number of passes if `precision` is set."""
    parallel_neurons: Annotated[int, Field(ge=1, le=4096)] = 32
    """The number of neurons to read on a parallel device."""
    dark_readings: Annotated[int, Field(ge=0, le=1_000_000)] = 512
    """The number of readings with the source off before each pass."""
    dwell: Annotated[int, Field(ge=4, le=65_536)] = 32
    """The number of readings at each level of the sweeps, and on each side of a step."""
    trace_readings: Annotated[int, Field(ge=0, le=2**24)] = 4096
    """The length of the trace at one drive that gives the spectrum of the noise."""
    replay_readings: Annotated[int, Field(ge=0, le=2**24)] = 2048
    """The length of a shuffled sequence that a multiplexed element plays twice; at most that of a pass."""
    ramp_readings: Annotated[int, Field(ge=0, le=2**24)] = 4096
    """The length of each of two ramps that reveal a coarse DAC; at most a third of that of all passes."""
    survey_neurons: Annotated[int, Field(ge=0, le=2**16)] = 1024
    """The number of an emulator's parallel neurons to test for a response."""
    common_repeats: Annotated[int, Field(ge=0, le=2**16)] = 2048
    """The number of repeats per step in which the common noise of a multiplexed emulator is measured."""

    synapse_levels: Annotated[int, Field(ge=2, le=1024)] = 17
    """The number of evenly spaced cell levels, from 0 to 1."""
    synapse_writes: Annotated[int, Field(ge=2, le=2**20)] | None = None
    """The number of writes of each level. The default is what the device's capacity for one layer allows,
    up to 1,024."""
    synapse_times: Annotated[tuple[NonNegative, ...], Field(min_length=1, max_length=64)] = (0.0,)
    """The times after programming at which the cells are read, in seconds."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.drive_range and self.drive_range[0] >= self.drive_range[1]:
            raise ValueError(f"drive_range must be ascending, not {list(self.drive_range)}")
        if list(self.synapse_times) != sorted(set(self.synapse_times)):
            raise ValueError(f"synapse_times must be strictly ascending, not {list(self.synapse_times)}")
        if self.precision and self.most_passes < self.passes:
            raise ValueError(f"most_passes must be at least passes ({self.passes}), not {self.most_passes}")
        return self

    @property
    def pass_limit(self) -> int:
        """The maximum number of passes that this plan takes."""
        return self.most_passes if self.precision else self.passes


type PlanSource = CalibrationPlan | str | PathLike[str] | None


def load_plan(plan: PlanSource, overrides: dict[str, Any]) -> CalibrationPlan:
    """Return `plan`, the plan in that file, or the default plan for None, with `overrides` applied."""
    if plan is not None and not isinstance(plan, CalibrationPlan):
        plan = load_settings(CalibrationPlan, plan)
    return (plan or CalibrationPlan()).replace(**overrides)
