"""The products with one programmed layer: in PyTorch on any accelerator, or in a device's crossbar."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.device.keys import Key, derive_key
from hwnoise.device.mapping.tile_states import TileState
from hwnoise.device.mapping.tiled_matrix import TiledMatrix, compute_drives
from hwnoise.device.mapping.weights import split_axis
from hwnoise.physics.readout import Readout, convert_reading
from hwnoise.pytorch.windows import Convolution

_MAX_WINDOW_ELEMENTS = {"cpu": 2**20, "accelerator": 2**26}
"""A convolution's windows are extracted for as many items at a time as fit in this many elements."""


class Product(NamedTuple):
    values: Tensor
    clipped_fraction: Tensor | float
    """The fraction of the readings that saturated the ADC. A tensor avoids synchronising a GPU."""


def draw_deviates(like: Tensor, key: Key) -> Tensor:
    """Return standard normal deviates in the shape of `like`, without using the global generator."""
    generator = torch.Generator(like.device).manual_seed(key)
    return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=like.device)


class Multiplier(ABC):
    """Multiplies by a matrix[output, input]. Inputs are float32 or float64, and need no gradient."""

    @abstractmethod
    def multiply_groups(self, vectors: Tensor, key: Key) -> Product:
        """Return [group, vector, output] for vectors[group, vector, input]. Groups are consecutive rows."""

    def multiply_vectors(self, vectors: Tensor, bias: Tensor | None, key: Key) -> Product:
        """Return [vector, output] for vectors[vector, input], with a digital `bias`."""
        values, clipped_fraction = self.multiply_groups(vectors[None], key)
        return Product(values[0] if bias is None else values[0].add_(bias), clipped_fraction)

    def convolve_inputs(
        self, inputs: Tensor, geometry: Convolution, bias: Tensor | None, key: Key
    ) -> Product:
        """Return [item, output, ...] for inputs[item, channel, ...]. Each window is one input vector."""
        size = geometry.compute_output_size(inputs.shape[2:])
        limit = _MAX_WINDOW_ELEMENTS["cpu" if inputs.is_cpu else "accelerator"]
        batch_size = max(1, limit // (inputs.shape[1] * math.prod(size) * math.prod(geometry.taps)))
        parts, clipped_fraction = [], inputs.new_zeros(())
        for index, items in enumerate(inputs.split(batch_size)):
            values, fraction = self.multiply_groups(geometry.extract_windows(items), derive_key(key, index))
            parts.append(
                values.unflatten(1, (len(items), -1)).permute(1, 0, 3, 2).reshape(len(items), -1, *size)
            )
            clipped_fraction += fraction * len(items) / len(inputs)
        outputs = torch.cat(parts).contiguous()
        return Product(
            outputs if bias is None else outputs.add_(bias.view(-1, *[1] * len(size))), clipped_fraction
        )


class _Tile(NamedTuple):
    """One weight slice of a range of inputs. See `TileState`; `full_scale` and `offset` are [output]."""

    inputs: slice
    weights: Tensor
    read_variance: Tensor | None
    full_scale: Tensor
    offset: Tensor | None


class TensorMultiplier(Multiplier):
    """`TiledMatrix` on tensors, with the dtype and on the accelerator of `like`."""

    def __init__(
        self, states: Sequence[TileState], tile_inputs: int | None, readout: Readout, like: Tensor
    ) -> None:
        def convert_array(array: Array) -> Tensor:
            return torch.from_numpy(np.require(array, requirements="W")).to(like.device, like.dtype)

        self._readout = readout
        self._tiles = [
            _Tile(
                inputs,
                convert_array(state.weights[:, inputs]),
                None if state.read_variance is None else convert_array(state.read_variance[:, inputs]),
                convert_array(state.full_scale[:, index]),
                None if state.offset is None else convert_array(state.offset[:, index]),
            )
            for state in states
            for index, inputs in enumerate(split_axis(state.weights.shape[1], tile_inputs))
        ]

    def multiply_groups(self, vectors: Tensor, key: Key) -> Product:
        readout, total, clipped_fraction = self._readout, vectors.new_zeros(()), vectors.new_zeros(())
        for index, tile in enumerate(self._tiles):
            part, tile_key = vectors[..., tile.inputs], derive_key(key, "tile", index)
            scale = part.abs().amax(-1, keepdim=True)
            values, clipped = self._convert_vectors(tile, part, scale, tile_key)
            for _ in range(readout.max_halvings if readout.bound < math.inf else 0):
                if not (is_saturated := clipped > 0).any():
                    break
                scale, tile_key = torch.where(is_saturated, scale * 2, scale), derive_key(tile_key, "halving")
                new_values, new_clipped = self._convert_vectors(tile, part, scale, tile_key)
                values, clipped = new_values.where(is_saturated, values), new_clipped * is_saturated
            total = total + values if index else values
            clipped_fraction += clipped.mean() / len(self._tiles)
        return Product(total, clipped_fraction)

    def _convert_vectors(
        self, tile: _Tile, vectors: Tensor, scale: Tensor, key: Key
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs at the DAC range `scale`, and each vector's clipped fraction."""
        readout, group_count = self._readout, len(vectors)
        drives, significances, max_drive = compute_drives(vectors / scale.where(scale > 0, 1), readout)
        total, clipped = vectors.new_zeros(()), torch.zeros_like(scale)
        for index, (drive, significance) in enumerate(zip(drives, significances.tolist(), strict=True)):
            values = drive @ tile.weights.unflatten(0, (group_count, -1)).mT
            if tile.read_variance is not None:
                variance = drive.square() @ tile.read_variance.unflatten(0, (group_count, -1)).mT
                values.addcmul_(variance.sqrt_(), draw_deviates(values, derive_key(key, "read", index)))
            if readout.bound < math.inf or readout.output_variance:
                unit, baseline = tile.full_scale.view(group_count, 1, -1) * max_drive, None
                if tile.offset is not None:
                    baseline = drive.sum(-1, keepdim=True) * tile.offset.view(group_count, 1, -1)
                    values += baseline
                values /= unit.where(unit > 0, 1)
                if readout.output_variance:
                    deviates = draw_deviates(values, derive_key(key, "output", index))
                    values.add_(deviates, alpha=math.sqrt(readout.output_variance))
                clipped += (values.abs() > readout.bound).sum(-1, keepdim=True) / values.shape[-1]
                values = convert_reading(values, readout.adc_step, readout.bound).mul_(unit)
                values = values if baseline is None else values.sub_(baseline)
            values *= scale * (significance / (readout.dac_steps or 1))
            total = total + values if index else values
        return total, clipped * (scale > 0) / len(significances)


@dataclass
class CrossbarMultiplier(Multiplier):
    """Sends each vector to the crossbar of `device`, which holds `matrix`."""

    device: Device
    matrix: TiledMatrix
    time: float

    def multiply_groups(self, vectors: Tensor, key: Key) -> Product:
        parts, fractions, output_count = [], [], self.matrix.shape[0]
        with self.device.guard():
            for index, rows in enumerate(split_axis(output_count, output_count // len(vectors))):
                tiles = [
                    tile
                    for tile in self.matrix.tiles
                    if tile.outputs.start < rows.stop and rows.start < tile.outputs.stop
                ]
                inputs, matrix = vectors[index].cpu().double().numpy(), replace(self.matrix, tiles=tiles)
                readings = matrix.multiply_inputs(inputs, derive_key(key, "group", index), self.time)
                parts.append(readings.values[:, rows])
                fractions.append(np.mean(readings.clipped_fractions))
        return Product(torch.from_numpy(np.stack(parts)).to(vectors), float(np.mean(fractions)))
