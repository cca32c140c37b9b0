"""The [delay_loop] and [electrodes] tables of a bench file."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hwnoise.core.errors import InputError
from hwnoise.device.loop_model import LoopModel
from hwnoise.drivers.bench_file import NeuronSettings

MAX_WASHOUT = 100_000
_ELEMENT_SETTINGS = ("guard_slots", "step_time", "track", "track_interval", "track_dither", "track_reads")


class ReservoirSettings(NeuronSettings):
    """`drive` holds the source's levels for the masked inputs -1 and 1."""

    source: str = "source"
    washout: Annotated[int, Field(ge=1, le=MAX_WASHOUT)]
    """The steps after which the reservoir's state no longer depends on earlier inputs."""
    overlap: bool = True
    """Whether a sequence beyond the instruments' memory is split, replaying `washout` steps, or rejected."""
    marker_slots: Annotated[int, Field(ge=24, le=1024)] = 64
    """Longer than for one element, because the reservoir's memory adds to the response."""

    @model_validator(mode="after")
    def _reject_element_settings(self) -> Self:
        if names := sorted(self.model_fields_set.intersection(_ELEMENT_SETTINGS)):
            raise ValueError(f"{names[0]} does not apply, because a physical reservoir cannot pause")
        return self


class LoopSettings(ReservoirSettings):
    meter: str = "meter"
    node_count: int | None = None
    mask: Any = "uniform"
    mask_seed: int = 0
    settle: Annotated[float, Field(ge=0, le=0.8)] = 0.75
    """A node's state is the loop's output at the end of its slot, so it is read as late as possible."""

    @model_validator(mode="after")
    def _check_mask(self) -> Self:
        try:
            self.build_model()
        except InputError as error:
            raise ValueError(str(error)) from None
        return self

    def build_model(self) -> LoopModel:
        """Return a model that has this mask. Its other parameters are not those of the bench."""
        return LoopModel.parse(
            self.model_dump(include={"node_count", "mask", "mask_seed"}, exclude_none=True)
        )


class ElectrodeSettings(ReservoirSettings):
    meters: Annotated[tuple[str, ...], Field(min_length=1, max_length=256)] = ("meter",)
    """The names of the instruments whose channels, in this order, are the nodes."""

    @model_validator(mode="after")
    def _check_meters(self) -> Self:
        if len(set(self.meters)) < len(self.meters):
            raise ValueError(f"meters={list(self.meters)} must not repeat a name")
        return self
