"""The analog sums of photonic tiles with laser and detector noise; see `OpticalResponse` for the model."""

from typing import NamedTuple

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels.jit import compile_inline, compile_routine
from hwnoise.kernels.layers.direct import multiply_rows
from hwnoise.kernels.layers.rows import PANEL, fill_row, load_row, multiply_add, store_row, wrap_formula
from hwnoise.kernels.random import fill_normal
from hwnoise.kernels.vector import GROUP_SIZE
from hwnoise.physics.white_noise import compute_noise_variance

_CHIP_DRAW_SPACING = 2**32
"""The distance between the chips' deviates. The converters' deviates start at index 0."""


class Optics(NamedTuple):
    """The chips of all tiles, in order. The signal of a tile is the weighted sum of `chip_count` chips."""

    levels: Array
    """From `pack_levels`, like `power_levels`."""
    power_levels: Array
    terms: Array
    """[chip]: its coefficient in the sum, D_A and D_S."""
    chip_count: int
    laser_deviation: float
    is_coherent: bool


def count_optics_rows(tile_inputs: int, outputs: int) -> int:
    """Return the number of scratch rows that `read_optics` requires."""
    return 3 * (tile_inputs + 1) + 3 * outputs + GROUP_SIZE


_modulate = wrap_formula(lambda value, deviate, deviation: value * (deviate * deviation + 1))
_compute_magnitude = wrap_formula(abs)
_count_products = wrap_formula(lambda count, value: value.select_below(0, 2, count))
_sum_squares = wrap_formula(lambda real, imaginary: real * real + imaginary * imaginary)
_add_detector_noise = wrap_formula(
    lambda signal, power, deviate, d_a, d_s: (
        compute_noise_variance(power, d_a, d_s, 0).sqrt() * deviate + signal
    )
)


@compile_inline
def _read_coherent_chip(
    optics: Optics, chip: int, drive: Array, lasers: Array, signals: Array, powers: Array
) -> None:
    multiply_rows(optics.levels, chip, False, drive, signals)
    multiply_rows(optics.power_levels, chip, False, drive, powers)
    for row in range(len(signals)):
        signal = _modulate(load_row(signals, row), load_row(lasers, 0), optics.laser_deviation)
        store_row(signals, row, signal)
        store_row(powers, row, _sum_squares(signal, load_row(powers, row)))


@compile_routine
def read_optics(
    optics: Optics,
    tile: int,
    drive: Array,
    max_drive: float,
    address: tuple[np.uint64, int, int],
    scratch: Array,
    sums: Array,
) -> None:
    """Set `sums` to the noisy signal of `tile`, in drive units. `address` is the (key, stream, step)."""
    count, outputs = len(drive), len(sums)
    modulated, magnitudes, rest = scratch[:count], scratch[count : 2 * count], scratch[2 * count :]
    signals, powers, normals = rest[:outputs], rest[outputs : 2 * outputs], rest[2 * outputs :]
    laser_count = 0 if optics.laser_deviation == 0 else 1 if optics.is_coherent else count
    lasers = normals[outputs:]
    for index in range(optics.chip_count):
        chip = tile * optics.chip_count + index
        coefficient, d_a, d_s = optics.terms[chip, 0], optics.terms[chip, 1], optics.terms[chip, 2]
        store_row(lasers, 0, fill_row(0))
        fill_normal(normals, (outputs + laser_count) * PANEL, *address, (index + 1) * _CHIP_DRAW_SPACING)
        product_count = fill_row(1)
        if optics.is_coherent:
            _read_coherent_chip(optics, chip, drive, lasers, signals, powers)
        else:
            for row in range(count):
                value = load_row(drive, row)
                product_count = _count_products(product_count, value)
                value = _modulate(value, load_row(lasers, row if laser_count else 0), optics.laser_deviation)
                store_row(modulated, row, value)
                store_row(magnitudes, row, _compute_magnitude(value))
            multiply_rows(optics.levels, chip, False, modulated, signals)
            multiply_rows(optics.power_levels, chip, False, magnitudes, powers)
            d_s *= max_drive  # these powers are linear in the drive, and coherent ones quadratic
        dark_variance = multiply_add(product_count, d_a * max_drive**2, 0)
        for row in range(outputs):
            signal, power, deviate = load_row(signals, row), load_row(powers, row), load_row(normals, row)
            signal = _add_detector_noise(signal, power, deviate, dark_variance, d_s)
            store_row(
                sums, row, multiply_add(signal, coefficient, load_row(sums, row) if index else fill_row(0))
            )
