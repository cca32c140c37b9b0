"""The product with a matrix of any shape: input scaling, converters, and the digital sum over tiles."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.crossbar import OpticalResponse, ProductReadings, ProgrammedTile
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.device.mapping.converters import choose_adc_bound
from hwnoise.physics.operations import Operand, clip, round_nearest
from hwnoise.physics.readout import TIE_BREAK, Readout, convert_reading, extract_digit

_MAX_CALIBRATION_READINGS = 2**18


class TileSums(NamedTuple):
    """What one tile of one weight slice delivers to its ADC, in weight units times drive units."""

    values: Array
    """[vector, output], after the subtraction of `offset`."""
    full_scale: Array
    """[output]: the weight that corresponds to a cell's full range."""
    offset: Array | float = 0.0
    """[output]: the weight that every cell adds before the ADC, and that is subtracted after it."""
    clipped_fractions: Array | float = 0.0


class OpticalState(NamedTuple):
    """One tile of one weight slice on a photonic core. See `TileSums` for `full_scale` and `offset`."""

    weights: Array
    full_scale: Array
    offset: Array
    chips: list[tuple[float, OpticalResponse]]
    """Each chip's coefficient in the tile's signal, and its response."""


class SliceTile(ABC):
    """One weight slice of weights[outputs, inputs], which takes one conversion per input slice."""

    outputs: slice
    inputs: slice

    @abstractmethod
    def read_sums(self, drives: Array, max_drive: float, key: Key, time: float) -> TileSums:
        """Multiply drives[vector, input], whose magnitudes are at most `max_drive`."""

    @property
    def is_optical(self) -> bool:
        """Whether `read_optical_state` is implemented."""
        return False

    def read_optical_state(self, time: float) -> OpticalState:
        raise NotImplementedError


type _ReadingObserver = Callable[[Array, Array], None]


@dataclass
class TiledMatrix(ProgrammedTile):
    """The sum of `tiles` behind the converters of `readout`. The fused kernel is its fast path."""

    shape: tuple[int, int]
    tiles: Sequence[SliceTile]
    readout: Readout

    def multiply_inputs(
        self, inputs: Array, key: Key, time: float = 0.0, observe: _ReadingObserver | None = None
    ) -> ProductReadings:
        """Multiply inputs of any scale. `observe` receives the ADC's inputs and their output gains."""
        outputs = np.zeros((len(inputs), self.shape[0]))
        clipped_counts, reading_count = np.zeros(len(inputs)), 0
        for index, tile in enumerate(self.tiles):
            vectors, tile_outputs = inputs[:, tile.inputs], outputs[:, tile.outputs]
            reading_count += tile_outputs.shape[1]
            scales = np.abs(vectors).max(axis=1).astype(np.float64)
            pending = np.flatnonzero(scales)  # a vector of zeros takes no reading
            for halving in range(self.readout.max_halvings + 1):
                if not len(pending):
                    break
                rows = slice(None) if len(pending) == len(inputs) else pending
                tile_key, scale = derive_key(key, "tile", index, halving), scales[rows, None] * 2**halving
                values, clipped = self._convert_vectors(tile, vectors[rows], scale, tile_key, time, observe)
                if halving < self.readout.max_halvings and self.readout.bound < math.inf:
                    is_repeated = clipped > 0
                    values[is_repeated], clipped[is_repeated] = 0, 0
                    pending = pending[is_repeated]
                else:
                    pending = pending[:0]
                tile_outputs[rows] += values
                clipped_counts[rows] += clipped * tile_outputs.shape[1]
        return ProductReadings(outputs, clipped_counts / reading_count)

    def _convert_vectors(
        self,
        tile: SliceTile,
        vectors: Array,
        scale: Array,
        key: Key,
        time: float,
        observe: _ReadingObserver | None,
    ) -> tuple[Array, Array]:
        """Return the outputs for `vectors` at the DAC range `scale`, and each vector's clipped fraction."""
        readout = self.readout
        slices, significances, max_drive = compute_drives(vectors / scale, readout)
        drives = slices[0][None] if len(slices) == 1 else np.stack(slices)
        sums = tile.read_sums(drives.reshape(-1, drives.shape[-1]), max_drive, key, time)
        values = sums.values.reshape(*drives.shape[:2], -1)
        clipped = np.broadcast_to(sums.clipped_fractions, len(sums.values)).reshape(drives.shape[:2])
        input_gains = significances[:, None, None] * (scale / (readout.dac_steps or 1))
        if readout.bound < math.inf or readout.output_variance or observe:
            unit, baseline = sums.full_scale * max_drive, drives.sum(axis=-1, keepdims=True) * sums.offset
            readings = (values + baseline) / np.where(unit > 0, unit, 1)
            if readout.output_variance:
                deviates = generator(derive_key(key, "output")).standard_normal(readings.shape)
                readings += deviates * math.sqrt(readout.output_variance)
            if observe:
                observe(readings, input_gains * unit)
            clipped = clipped + np.mean(np.abs(readings) > readout.bound, axis=-1)
            values = convert_reading(readings, readout.adc_step, readout.bound) * unit - baseline
        weighted = values * input_gains
        return weighted[0] if len(weighted) == 1 else weighted.sum(axis=0), clipped.mean(axis=0)

    def calibrate_adc_bound(self, inputs: Array, adc_bits: int | None, key: Key, time: float = 0.0) -> float:
        """Return the ADC bound with the minimum output error for the sample inputs[batch, input]."""
        samples, random = [np.zeros((2, 0))], generator(derive_key(key, "sample"))
        sample_size = max(256, _MAX_CALIBRATION_READINGS // len(self.tiles))

        def collect_readings(readings: Array, output_gains: Array) -> None:
            flat_indices = np.arange(readings.size)
            if readings.size > sample_size:
                flat_indices = np.append(
                    random.integers(readings.size, size=sample_size), np.abs(readings).argmax()
                )
            indices = np.unravel_index(flat_indices, readings.shape)
            gains = np.broadcast_to(output_gains, readings.shape)[indices]
            samples.append(
                np.array([readings[indices], gains * math.sqrt(readings.size / len(flat_indices))])
            )

        unbounded = TiledMatrix(self.shape, self.tiles, self.readout._replace(bound=math.inf, adc_step=0.0))
        unbounded.multiply_inputs(inputs, key, time, collect_readings)
        readings, output_gains = np.concatenate(samples, axis=1)
        return choose_adc_bound(readings, output_gains, adc_bits)


def compute_drives(inputs: Operand, readout: Readout) -> tuple[list[Operand], Array, float]:
    """Return each input slice's drives for `inputs` in [-1, 1], their significances and their range.

    Behind a DAC the drives are integers, so that an array without errors computes exact integer sums.
    """
    if not readout.dac_steps:
        return [inputs], np.ones(1), 1.0
    codes = clip(
        round_nearest(inputs * (readout.dac_steps * TIE_BREAK)), -readout.dac_steps, readout.dac_steps
    )
    if readout.input_slice_count == 1:
        return [codes], np.ones(1), readout.dac_steps
    significances = readout.input_base ** np.arange(readout.input_slice_count)
    digits = [extract_digit(codes, value, readout.input_base) for value in significances.tolist()]
    return digits, significances, readout.input_base - 1
