"""The parameters of a delay loop, apart from those of its neuron."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from hwnoise.core.errors import InputError
from hwnoise.core.settings import Fraction, NonNegative, Positive, Settings, Unit
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_array
from hwnoise.device.keys import derive_key, generator

_MASK_NAMES = ("uniform", "binary")


class LoopModel(Settings):
    """With k counting samples, x = 0 before the start, and a node's state being x at its last sample:

    drive[k] = feedback_gain x[k - delay_nodes samples_per_node] + input_gain mask[node] u[step]
    x[k] = x[k-1] + a (neuron(drive[k]) - x[k-1])
    a = 1 - exp(-2 pi bandwidth slot_time / samples_per_node)
    """

    node_count: Annotated[int, Field(ge=1, le=100_000)] = 50
    """The number of virtual nodes. An explicit `mask` sets it."""
    delay_nodes: Annotated[int | None, Field(ge=1, le=1_000_000)] = None
    """The delay in slots; by default one more than the slots of a step."""
    samples_per_node: Annotated[int, Field(ge=1, le=1024)] = 1
    """The number of simulated samples in each slot."""
    delay_offset: Annotated[int, Field(ge=0)] = 0
    """The samples that are added to the delay, which in a real loop is not a whole number of slots."""
    read_offset: Annotated[int, Field(ge=0)] = 0
    """The number of samples before a slot's last at which its node is read."""
    mask: Any = "uniform"
    """The input mask: "uniform" on [-1, 1], "binary" (-1 or 1), or values as [node] or [input, node]."""
    mask_seed: Annotated[int, Field(ge=0, le=2**62)] = 0
    """Determines a generated mask. It is independent of the device's seed, so a twin has its bench's mask."""
    input_count: Annotated[int, Field(ge=1, le=4096)] = 1
    """The number of rows of a generated mask. A task with several channels sets it."""
    input_range: tuple[float, float] | None = None
    """The valid inputs, such as those of the device that a twin was fitted to. By default, any is valid."""
    input_gain: float = 0.05
    """The factor between the masked input and the drive."""
    feedback_gain: float = 1.25
    """The factor between the delayed output and the drive."""
    highpass_frequency: Annotated[Positive | None, Unit("Hz")] = None
    """The corner of a one-pole high-pass filter inside the loop, as of an AC-coupled amplifier."""
    d_gain: NonNegative = 0.0
    """The variance of the gain between virtual nodes, fixed by the device's seed."""
    d_offset: Annotated[NonNegative, Unit("normalised²")] = 0.0
    """The variance of the offset between virtual nodes, fixed by the device's seed."""
    dead_fraction: Fraction = 0.0
    """The probability that a virtual node's output is always 0."""

    @field_validator("mask")
    @classmethod
    def _validate_mask(cls, mask: Any) -> Any:
        try:
            if isinstance(mask, str):
                if mask not in _MASK_NAMES:
                    raise build_unknown_name_error("mask", mask, [*_MASK_NAMES, "or a list of values"])
                return mask
            values = validate_array("mask", mask)
        except InputError as error:
            raise ValueError(str(error)) from None
        if values.ndim not in (1, 2):
            raise ValueError(f"the shape must be (nodes,) or (inputs, nodes), not {values.shape}")
        return values.tolist()

    @model_validator(mode="after")
    def _adopt_mask_shape(self) -> Self:
        if not isinstance(self.mask, str):
            shape = np.atleast_2d(self.mask).shape
            for name, size in zip(("input_count", "node_count"), shape, strict=True):
                if name in self.model_fields_set and getattr(self, name) != size:
                    raise ValueError(
                        f"{name}={getattr(self, name)}, but mask has shape {np.shape(self.mask)}"
                    )
                object.__setattr__(self, name, size)
        return self

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        for name in ("delay_offset", "read_offset"):
            if (offset := getattr(self, name)) >= self.samples_per_node:
                raise ValueError(f"{name}={offset} must be below samples_per_node={self.samples_per_node}")
        if self.input_range and self.input_range[0] >= self.input_range[1]:
            raise ValueError(f"input_range must run from low to high, not {list(self.input_range)}")
        return self

    def build_mask(self) -> Array:
        """Return the mask as [input, node]."""
        if not isinstance(self.mask, str):
            return np.atleast_2d(np.array(self.mask))
        shape = self.input_count, self.node_count
        values = generator(derive_key(self.mask_seed, "mask")).uniform(-1, 1, shape)
        return np.where(values < 0, -1.0, 1.0) if self.mask == "binary" else values
