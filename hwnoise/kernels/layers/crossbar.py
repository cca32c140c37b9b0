"""A layer on analog tiles: DAC, product, read and output noise, ADC, then bias and neuron noise.

DAC levels are small integers. With 16-bit weights, x86 multiplies twice as many of them per instruction as
floats, so `choose_level_unit` selects that format if its only loss is rounding error.
"""

from typing import Any

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels.buffers import round_up
from hwnoise.kernels.jit import compile_inline, compile_nonallocating_kernel
from hwnoise.kernels.layers.direct import multiply_rows
from hwnoise.kernels.layers.optics import Optics, read_optics
from hwnoise.kernels.layers.rows import (
    PANEL,
    fill_row,
    is_nonzero,
    load_row,
    multiply_add,
    select_max,
    store_row,
    wrap_formula,
)
from hwnoise.kernels.random import fill_normal
from hwnoise.kernels.vector import GROUP_SIZE, Vector
from hwnoise.physics.readout import TIE_BREAK, Readout, extract_digit
from hwnoise.physics.white_noise import add_white_noise

_MIN_INPUT_PEAK = 1e-30
# Adding this rounds to an integer, which is left in the low mantissa bits.
_ROUNDING_OFFSET = 1.5 * 2**23


def split_into_tiles(matrix: Array, tile_inputs: int, fill_value: int) -> Array:
    """Return matrix[row, input] as [row, tile, input], with all tiles padded to the same even length."""
    starts = range(0, matrix.shape[1], tile_inputs)
    tiles = np.full((len(matrix), len(starts), round_up(tile_inputs, 2)), fill_value, matrix.dtype)
    for tile, first in enumerate(starts):
        part = matrix[:, first : first + tile_inputs]
        tiles[:, tile, : part.shape[1]] = part
    return tiles


def count_scratch_rows(tile_inputs: int, outputs: int) -> int:
    """Return the number of scratch rows that `read_crossbar` requires, apart from those of its optics."""
    return tile_inputs + 1 + 5 * outputs + GROUP_SIZE


def _quantise_pair(first: Vector, second: Vector, gain: Vector) -> Vector:
    low, high = ((value * gain + _ROUNDING_OFFSET).to_bits() for value in (first, second))
    return ((low & 0xFFFF) ^ (high << 16)).bitcast_float()


_pack_pair = wrap_formula(_quantise_pair)
_update_peak = wrap_formula(lambda peak, value: select_max(peak, abs(value)))
_divide = wrap_formula(lambda numerator, denominator: numerator / denominator)
_multiply = wrap_formula(lambda left, right: left * right)
_round = wrap_formula(lambda value: value.round())
_add_error = wrap_formula(lambda total, gain, error, error_gain: total * gain + error * error_gain)
_scale_normal = wrap_formula(lambda left, right, value: (left + right).sqrt() * value)
_double_if_saturated = wrap_formula(lambda scale, peak, bound: bound.select_below(peak, scale * 2, scale))
_count_clipped = wrap_formula(lambda count, value, bound: bound.select_below(abs(value), count + 1, count))
_clip_to_bound = wrap_formula(lambda value, bound: value.clip(bound * -1, bound))
_add = wrap_formula(lambda left, right: left + right)
_extract_digit = wrap_formula(extract_digit)
_add_noise = wrap_formula(add_white_noise)


@compile_inline
def _load_input(source: Array, base: int, row: int) -> Any:
    return load_row(source, base + row) if row >= 0 else fill_row(0)


@compile_inline
def _find_input_peak(source: Array, base: int, rows: Array) -> Any:
    even = odd = fill_row(_MIN_INPUT_PEAK)
    for pair in range(len(rows) // 2):
        even = _update_peak(even, _load_input(source, base, rows[2 * pair]))
        odd = _update_peak(odd, _load_input(source, base, rows[2 * pair + 1]))
    return _update_peak(even, odd)


@compile_inline
def _write_paired_drive(source: Array, base: int, rows: Array, gain: Any, drive: Array) -> None:
    for pair in range(len(rows) // 2):
        even, odd = _load_input(source, base, rows[2 * pair]), _load_input(source, base, rows[2 * pair + 1])
        store_row(drive, pair, _pack_pair(even, odd, gain))


@compile_inline
def _write_float_drive(
    source: Array, base: int, rows: Array, gain: Any, quantise: bool, drive: Array
) -> None:
    for row in range(len(rows)):
        value = _multiply(_load_input(source, base, rows[row]), gain)
        store_row(drive, row, _round(value) if quantise else value)


@compile_inline
def _keep_digit(drive: Array, significance: float, base: float) -> None:
    for row in range(len(drive)):
        store_row(drive, row, _extract_digit(load_row(drive, row), significance, base))


@compile_inline
def _sum_rows(rows: Array) -> Any:
    total = fill_row(0)
    for row in range(len(rows)):
        total = _add(total, load_row(rows, row))
    return total


@compile_inline
def _draw_read_errors(
    variances: Array, tile: int, output_variance: float, drive: Array, normals: Array, out: Array
) -> None:
    """Draw one error per output, with the summed variance of its weights. Squares `drive` in place."""
    for row in range(len(drive)):
        store_row(drive, row, _multiply(load_row(drive, row), load_row(drive, row)))
    multiply_rows(variances, tile, False, drive, out)
    for row in range(len(out)):
        store_row(out, row, _scale_normal(load_row(out, row), output_variance, load_row(normals, row)))


@compile_nonallocating_kernel
def read_crossbar(
    source: Array,
    inputs: Array,
    weights: Array,
    unit: float,
    variances: Array,
    full_scale: Array,
    offsets: Array,
    optics: Optics | None,
    output_affine: Array,
    readout: Readout,
    key: np.uint64,
    first_panel: int,
    scratch: Array,
    out: Array,
    clipped: Array,
) -> None:
    """Compute `convolve_direct` with the inputs split over analog tiles, whose readings are summed.

    inputs[window, tile, input] is a row index into `source`, or negative for zero. `weights`, with the
    step `unit`, and the read `variances` (empty for none) come from `pack_levels`, in units of
    full_scale[tile, output]. offsets[tile, output] (empty for none) times the summed input is subtracted
    after the ADC. output_affine[:, output] is the bias, then a gain and a shift that are applied after the
    neuron noise, if there is any. clipped[panel, lane] counts the readings beyond the ADC bound. A panel's
    noise is determined by `key` and the panel index. Input slices require float `weights`, and so do
    `optics`, which replace the product by `weights`.
    """
    (windows, tiles, count), outputs = inputs.shape, output_affine.shape[1]
    drive, rest = scratch[:count], scratch[count:]
    sums, biases, partial_sums = rest[:outputs], rest[outputs:], rest[2 * outputs :]
    read_errors, normals = rest[3 * outputs : 4 * outputs], rest[4 * outputs :]
    for output in range(outputs):
        store_row(biases, output, fill_row(output_affine[0, output]))
        store_row(normals, output, fill_row(0))
    has_read_noise, is_paired = len(variances) > 0, unit > 0
    errors = read_errors if has_read_noise else normals
    # Inputs are in units of DAC steps, and readings in units of ADC steps.
    max_code, slice_count = readout.dac_steps if readout.dac_steps else 1.0, readout.input_slice_count
    levels = readout.input_base - 1 if slice_count > 1 else max_code
    conversions, has_offsets = tiles * slice_count, len(offsets) > 0
    step = readout.adc_step if readout.adc_step else 1.0
    sum_gain, bound = fill_row((unit if is_paired else 1.0) / (levels * step)), fill_row(readout.bound / step)
    error_gain = fill_row((1 / levels if has_read_noise else np.sqrt(readout.output_variance)) / step)
    for panel in range(len(source)):
        base, clip_count = panel * source.shape[1], fill_row(0)
        for window in range(windows):
            target, draw = panel * out.shape[1] + window * outputs, window * (conversions + 1)
            for conversion in range(conversions):
                tile, significance, slice_gain = conversion, 1.0, 1.0
                if slice_count > 1:
                    tile = conversion // slice_count
                    significance = float(int(readout.input_base) ** (conversion % slice_count))
                    slice_gain = significance * levels / max_code
                if has_read_noise or readout.output_variance:
                    fill_normal(normals, outputs * PANEL, key, first_panel + panel, draw + conversion, 0)
                for output in range(outputs if conversion else 0):
                    store_row(partial_sums, output, load_row(out, target + output))
                rows, addends = inputs[window, tile], partial_sums if conversion else biases
                scale = _find_input_peak(source, base, rows)
                for halvings in range(readout.max_halvings + 1):
                    gain = _divide(max_code * TIE_BREAK, scale)
                    if is_paired:
                        _write_paired_drive(source, base, rows, gain, drive)
                    else:
                        _write_float_drive(source, base, rows, gain, readout.dac_steps > 0, drive)
                        if slice_count > 1:
                            _keep_digit(drive, significance, readout.input_base)
                    if optics is None:  # resolved at compile time
                        multiply_rows(weights, tile, is_paired, drive, sums)
                    else:
                        address = key, first_panel + panel, draw + conversion
                        buffer = rest[5 * outputs + GROUP_SIZE :]
                        read_optics(optics, tile, drive, levels, address, buffer, sums)
                    if is_paired and (has_read_noise or has_offsets):
                        _write_float_drive(source, base, rows, gain, True, drive)
                    drive_sum = _sum_rows(drive) if has_offsets else fill_row(0)
                    if has_read_noise:
                        output_variance = readout.output_variance * levels**2
                        _draw_read_errors(variances, tile, output_variance, drive, normals, read_errors)
                    peak, step_size = fill_row(0), _multiply(scale, step * slice_gain)
                    for output in range(outputs):
                        total, error = load_row(sums, output), load_row(errors, output)
                        value = _add_error(total, sum_gain, error, error_gain)
                        peak, value = _update_peak(peak, value), _clip_to_bound(value, bound)
                        value = _round(value) if readout.adc_step else value
                        weight = _multiply(step_size, full_scale[tile, output])
                        value = multiply_add(value, weight, load_row(addends, output))
                        store_row(out, target + output, value)
                    if has_offsets:
                        baseline = _multiply(drive_sum, _multiply(scale, -significance / max_code))
                        for output in range(outputs):
                            value = multiply_add(
                                baseline, offsets[tile, output], load_row(out, target + output)
                            )
                            store_row(out, target + output, value)
                    if not is_nonzero(_count_clipped(0, peak, bound)):
                        break
                    scale = _double_if_saturated(scale, peak, bound)
                    if halvings == readout.max_halvings:
                        for output in range(outputs):
                            total, error = load_row(sums, output), load_row(errors, output)
                            value = _add_error(total, sum_gain, error, error_gain)
                            clip_count = _count_clipped(clip_count, value, bound)
            if readout.d_a or readout.d_s or readout.d_m:
                fill_normal(normals, outputs * PANEL, key, first_panel + panel, draw + conversions, 0)
                for output in range(outputs):
                    value, normal = load_row(out, target + output), load_row(normals, output)
                    value = _add_noise(value, normal, readout.d_a, readout.d_s, readout.d_m)
                    value = multiply_add(value, output_affine[1, output], output_affine[2, output])
                    store_row(out, target + output, value)
        store_row(clipped, panel, clip_count)
