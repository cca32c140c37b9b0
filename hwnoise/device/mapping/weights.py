"""Mapping of weights onto a device's range: tiling, scaling, clipping and rounding."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from hwnoise.core.errors import InputError
from hwnoise.core.settings import Positive, Settings
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.effects import Effect

TileSize = Annotated[int, Field(ge=1, le=2**31)]
SliceCount = Annotated[int, Field(ge=1, le=24)]
DEFAULT_SLICED_BITS = 8
"""The resolution of sliced weights without `weight_bits`, and of sliced inputs without `dac_bits`."""


def _validate_adc_bound(value: Any, validate_number: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate_number(value)
    except ValueError:
        raise ValueError(f'adc_bound must be greater than 0, or "calibrate", not {value!r}') from None


AdcBound = Annotated[Positive | Literal["calibrate"] | None, WrapValidator(_validate_adc_bound)]


class MappingSettings(Settings):
    """The mapping from signed weights to cell levels. See `docs/explanation/synapses.md`."""

    mapping: Literal["differential", "offset"] = "differential"
    """Whether a signed weight is the difference of two cells, or one cell minus an offset."""
    tile_inputs: TileSize | None = None
    """The maximum number of inputs of a tile. A larger layer is split."""
    tile_outputs: TileSize | None = None
    """The maximum number of outputs of a tile."""
    scaling: Literal["tile", "channel"] = "tile"
    """The scale group, which has one full scale: a tile, or one output of a tile."""
    clip_sigma: Annotated[Positive | None, Effect()] = None
    """Clip at this multiple of the scale group's root mean square."""
    weight_bits: Annotated[Annotated[int, Field(ge=2, le=24)] | None, Effect()] = None
    """Round to 2^bits - 1 evenly spaced weights, which include zero."""
    cell_levels: Annotated[Annotated[int, Field(ge=2, le=2**24)] | None, Effect()] = None
    """The number of evenly spaced target levels of a cell, which include 0 and 1."""
    cells_per_weight: Annotated[int, Field(ge=1, le=256)] = 1
    """Copies of each cell, or of each pair, whose values are averaged."""
    drift_compensation: bool = False
    """Scale each tile so that its summed output magnitude under one-hot inputs stays as at time 0."""
    weight_slices: Annotated[SliceCount, Effect("weight_bits")] = 1
    """The number of digits of a weight. Each digit has separate cells and a separate conversion."""
    input_slices: SliceCount = 1
    """The default of the converter option of this name: the number of digits of a DAC code."""
    adc_bound: AdcBound = None
    """The default of the converter option of this name: the ADC's range in full-scale cells."""

    @property
    def resolved_weight_bits(self) -> int | None:
        return self.weight_bits or (DEFAULT_SLICED_BITS if self.weight_slices > 1 else None)

    @model_validator(mode="after")
    def _check_slice_count(self) -> Self:
        if self.weight_slices > (bits := self.resolved_weight_bits or 1):
            raise ValueError(f"weight_slices={self.weight_slices} must be at most weight_bits={bits}")
        return self


def split_axis(size: int, tile_size: int | None) -> list[slice]:
    """Return the index range of each tile along an axis of `size` entries."""
    step = tile_size or size
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


class TileGrid:
    """A partition of a matrix[output, input] into tiles. Per-tile values are [output, input tile]."""

    def __init__(self, shape: tuple[int, ...], tile_outputs: int | None, tile_inputs: int | None) -> None:
        self._row_count, self._column_count = shape
        self._tile_outputs, self._tile_inputs = tile_outputs or shape[0], tile_inputs or shape[1]

    def reduce_tiles(self, operation: np.ufunc, matrix: Array) -> Array:
        rows = np.arange(self._row_count)
        by_output = operation.reduceat(matrix, np.arange(0, self._column_count, self._tile_inputs), axis=1)
        by_tile = operation.reduceat(by_output.astype(np.float64), rows[:: self._tile_outputs], axis=0)
        return np.asarray(by_tile[rows // self._tile_outputs], matrix.dtype)

    def expand_tiles(self, tile_values: Array) -> Array:
        """Return `tile_values` in a shape that broadcasts against the matrix."""
        if tile_values.shape[1] == 1:
            return tile_values
        return tile_values.repeat(self._tile_inputs, axis=1)[:, : self._column_count]


@dataclass(frozen=True)
class TargetWeights:
    """The weights to store in a device."""

    weights: Array
    """[output, input], clipped and rounded."""
    scale: Array
    """[output, input tile]: the maximum magnitude in each scale group."""
    scale_groups: TileGrid
    note: str

    def normalise_weights(self) -> Array:
        """Return the weights scaled to [-1, 1]."""
        return _divide_by_scale(self.weights, self.scale_groups.expand_tiles(self.scale))


def _divide_by_scale(weights: Array, scale: Array) -> Array:
    return np.asarray(weights / np.where(scale > 0, scale, 1))


def compute_target_weights(weights: ArrayLike, settings: MappingSettings) -> TargetWeights:
    """Clip and round a layer's weights[output, input]. Single precision is preserved."""
    is_single = isinstance(weights, np.ndarray) and weights.dtype in (np.float16, np.float32)
    matrix = validate_array("weights", weights, np.float32 if is_single else np.float64).copy()
    if matrix.ndim != 2:
        raise InputError(f"weights must be a matrix [output, input], not of shape {matrix.shape}.")
    group_outputs = 1 if settings.scaling == "channel" else settings.tile_outputs
    groups, note = TileGrid(matrix.shape, group_outputs, settings.tile_inputs), ""
    if settings.clip_sigma is not None:
        group_sizes = groups.reduce_tiles(np.add, np.ones_like(matrix))
        rms = np.sqrt(groups.reduce_tiles(np.add, matrix**2) / group_sizes)
        limit = groups.expand_tiles(settings.clip_sigma * rms)
        note = f"Clipping changed {np.mean(np.abs(matrix) > limit):.2%} of the weights."
        matrix = matrix.clip(-limit, limit)
    scale = groups.reduce_tiles(np.maximum, np.abs(matrix))
    if (bits := settings.resolved_weight_bits) is not None:
        step_count, full_scale = 2 ** (bits - 1) - 1, groups.expand_tiles(scale)
        matrix = np.rint(_divide_by_scale(matrix, full_scale) * step_count) / step_count * full_scale
    return TargetWeights(matrix, scale, groups, note)
