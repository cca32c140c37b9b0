"""Conversion of fits into the models that the emulator runs."""

import math
from typing import Any

import numpy as np

from hwnoise.calibration.fitting.error_table import ErrorTable
from hwnoise.calibration.fitting.neuron_fit import NeuronFit
from hwnoise.calibration.results.quantities import QUANTITIES
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import Layout, Scale
from hwnoise.device.synapse_model import SynapseModel

type _Values = dict[str, Any]

_KNOT_COUNT = 257
"""For a fitted curve whose centre is not the dark level, which no built-in transfer can express."""
_MIN_RELATIVE_SPACING = 1e-6


def _round_floats(value: Any) -> Any:
    """Round to the eight digits that the emulator's float32 can use, which keeps the file readable."""
    if isinstance(value, np.ndarray | list | tuple):
        return [_round_floats(entry) for entry in value]
    return float(f"{value:.8g}") if isinstance(value, float) else value


def build_neuron_model(
    fit: NeuronFit, drive: Scale, response: Scale, layout: Layout, pass_time: float
) -> NeuronModel:
    """Return the twin's neurons. `drive` and `response` convert its normalised units to those of `fit`."""
    tick = layout.tick
    values: _Values = {"layout": layout.kind, "step_time": layout.step_time}
    if layout.kind == "multiplexed":
        values |= {"slot_time": layout.slot_time, "guard_slots": layout.guard_slots}
    values |= _convert_transfer(fit, drive, response, tick) | _convert_meter(fit, response)
    values |= _convert_noise(fit, drive, response, tick, pass_time)
    if fit.dac:
        values |= {"dac_bits": fit.dac.bits, "drive_range": fit.dac.limits}
    if fit.dead_mask is not None and fit.dead_mask.any():
        values["dead_fraction"], values["tested_neurons"] = fit.dead_mask.mean().item(), len(fit.dead_mask)
        values["dead_neurons"] = np.flatnonzero(fit.dead_mask).tolist()
    if len(fit.mixing.taps) > 1 and layout.kind == "multiplexed":
        values["impulse_response"] = fit.mixing.taps
    elif (bandwidth := fit.mixing.compute_bandwidth(tick)) is not None:
        values["bandwidth"] = bandwidth
    return NeuronModel.parse({name: _round_floats(value) for name, value in values.items()})


def _convert_transfer(fit: NeuronFit, drive: Scale, response: Scale, tick: float) -> _Values:
    transfer, dark = fit.transfer, fit.dark.value
    knots = (transfer.levels.drive - drive.offset) / drive.gain
    if len(knots) == 1:
        knots = knots[0] + np.array([-1, 1]) * _MIN_RELATIVE_SPACING * max(1.0, abs(knots[0]))

    def normalise_curve(name: str, offset: float, gain: float, bias: float, **shape: Any) -> _Values:
        return shape | {
            "transfer": name,
            "drive_range": (knots[0], knots[-1]),
            "dark": (offset - response.offset) / response.gain,
            "gain": gain / response.gain,
            "bias": (bias + drive.offset) / drive.gain,
        }

    if memristor := fit.memristor:
        alpha = memristor.alpha * drive.gain
        shape = {"alpha": alpha, "memory_time": memristor.ticks * tick, "memory_share": memristor.fraction}
        gain = memristor.gain * math.sinh(alpha)
        return normalise_curve("memristor", memristor.offset, gain, memristor.bias, **shape)
    alpha, above_dark = transfer.alpha * drive.gain, transfer.offset - dark
    if transfer.kind == "linear" and abs(above_dark) < 100 * abs(transfer.gain * drive.gain):
        return normalise_curve("linear", dark, transfer.gain * drive.gain, above_dark / transfer.gain)
    if transfer.kind in ("tanh", "sinh", "sin2"):
        name = "mach_zehnder" if transfer.kind == "sin2" else transfer.kind
        shape = {"v_pi": math.pi / 2 / alpha} if transfer.kind == "sin2" else {"alpha": alpha}
        if abs(above_dark) <= 3 * math.hypot(fit.dark.error, transfer.compute_standard_error(-transfer.bias)):
            return normalise_curve(name, transfer.offset, transfer.gain, transfer.bias, **shape)
        if transfer.kind == "sin2" and above_dark / transfer.gain > 0:
            shape["extinction"] = 10 * math.log10(1 + transfer.gain / above_dark)
            return normalise_curve(name, dark, transfer.gain + above_dark, transfer.bias, **shape)
    if transfer.kind != "table":
        knots = np.linspace(knots[0], knots[-1], _KNOT_COUNT)
    outputs = (transfer(drive.offset + drive.gain * knots) - dark) / response.gain
    return normalise_curve(
        "table", dark, response.gain, -drive.offset, table_drive=knots, table_response=outputs
    )


def _convert_noise(fit: NeuronFit, drive: Scale, response: Scale, tick: float, pass_time: float) -> _Values:
    uses_law, variance_scale = fit.law.fits or not fit.is_resolved, response.gain**2
    terms = {name: fit.variation.estimates[name] for name in fit.variation.significant}
    values: _Values = {
        name: term.value / QUANTITIES[name].compute_scale_factor(drive, response)
        for name, term in (terms | fit.terms if uses_law else terms).items()
    }
    for name in ("drift", "bias_drift"):
        if f"d_{name}" in values:
            values[f"{name}_time"] = fit.variation.drift_passes * pass_time
    if not uses_law:
        levels = fit.levels[fit.levels.used]
        x = levels.mean - fit.dark.value
        variances = np.maximum(levels.variance - fit.compute_separate_variance(x), 0) / variance_scale
        # Sort by output, and merge levels with equal outputs, as on both sides of a peak.
        spacing = _MIN_RELATIVE_SPACING * (np.abs(x / response.gain).max() or 1.0)
        codes, index = np.unique(np.round(x / response.gain / spacing), return_inverse=True)
        values["noise_table_output"] = codes * spacing
        values["noise_table_variance"] = np.bincount(index, variances) / np.bincount(index)
    if slow := fit.additive:
        values["d_a"] = max(0.0, values["d_a"] - slow.variance / variance_scale)
        if slow.flicker_shape:
            values["d_flicker"] = slow.d_flicker / variance_scale
            values["flicker_exponent"], values["flicker_octaves"] = slow.flicker_shape
        if slow.ticks:
            # Both have the same autocorrelation. Drift is Gaussian, but may already model the passes.
            kind = "telegraph" if "d_drift" in values else "drift"
            values |= {f"d_{kind}": slow.d_relaxation / variance_scale, f"{kind}_time": slow.ticks * tick}
    elif not fit.correlation.is_white:
        values["correlation_shares"] = fit.correlation.fractions
    return values


def _convert_meter(fit: NeuronFit, response: Scale) -> _Values:
    converter, values = fit.converter, dict[str, Any]()
    if fit.floor is not None:
        # The floor is part of every level's variance, so it cannot exceed the lowest.
        max_floor = fit.law.fitted.min() / fit.meter_gain - converter.variance
        values["d_floor"] = max(0.0, min(fit.floor.value, max_floor)) / response.gain**2
    if step := converter.step:
        # A rail at which nothing clipped is set far outside the readings.
        steps = round((converter.maximum - converter.minimum) / step)
        below, above = (
            0 if x in converter.rails else 2 * steps for x in (converter.minimum, converter.maximum)
        )
        values["adc_bits"] = math.ceil(math.log2(below + steps + above + 1))
        width = (2 ** values["adc_bits"] - 1) * step
        low = converter.maximum - width if below and not above else converter.minimum - below * step
        values["adc_range"] = sorted(
            (limit - response.offset) / response.gain for limit in (low, low + width)
        )
    return values


def build_synapse_model(table: ErrorTable, mapping: _Values) -> SynapseModel:
    arrays = {f"error_{name}": getattr(table, name) for name in ("levels", "times", "mean", "variance")}
    arrays["read_variance"] = () if table.read_variance is None else table.read_variance
    arrays |= {name: cells.fraction.value for name, cells in table.stuck.items()}
    return SynapseModel.parse({"cell": "table", **mapping} | {k: _round_floats(v) for k, v in arrays.items()})
