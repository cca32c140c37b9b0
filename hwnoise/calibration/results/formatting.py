"""A calibration's tables and notes."""

import math
from collections.abc import Iterator

import numpy as np

from hwnoise.calibration.fitting.dark import Dark
from hwnoise.calibration.fitting.error_table import ErrorTable
from hwnoise.calibration.fitting.neuron_fit import NeuronFit
from hwnoise.calibration.fitting.variance_law import MAX_MISFIT, SIGNIFICANCE
from hwnoise.calibration.results.quantities import DIAGNOSTIC_LABELS, QUANTITIES, Units
from hwnoise.core.intervals import Interval, describe_variance, format_percentages, scale_interval
from hwnoise.runfile.tables import Cell, Table, select_even_indices

_MAX_TABLE_LEVELS, _MAX_TABLE_TIMES, _MAX_EXCLUDED_ROWS = 5, 4, 20
_MAX_STUCK_LEVEL_ERROR = 0.03
_MIN_DARK_OVERSHOOT, _MAX_DARK_OVERSHOOT = 0.005, 0.25
"""Fractions of the response range beyond the dark level: less is negligible, and more is a bipolar signal."""
_MIN_DARK_SIGMAS = 4


def get_transfer_parameters(fit: NeuronFit, tick: float) -> dict[str, float]:
    if (memristor := fit.memristor) is None:
        return fit.transfer.parameters
    shape = {name: getattr(memristor, name) for name in ("offset", "gain", "alpha", "bias")}
    return shape | {"memory_share": memristor.fraction, "memory_time": memristor.ticks * tick}


def list_excluded_levels(fit: NeuronFit) -> list[tuple[float, str]]:
    """Return the drive and the reason of each excluded level."""
    levels = fit.levels[~fit.levels.used]
    return list(zip(levels.drive.tolist(), levels.reasons.tolist(), strict=True))


def collect_diagnostics(fit: NeuronFit, tick: float) -> dict[str, float]:
    """Return the measured quantities that have no interval, in the units of the readings."""
    values = {
        "dark": fit.dark.value,
        "misfit": fit.law.misfit,
        "p_value": fit.law.p_value,
        "lag_one": fit.lag_one,
        "excess_kurtosis": fit.excess_kurtosis,
        "spectral_slope": fit.spectrum.slope if fit.spectrum else None,
        "bandwidth": fit.mixing.compute_bandwidth(tick),
        "rise_time": fit.rise_ticks * tick,
        "adc_step": fit.converter.step,
        "dac_bits": fit.dac.bits if fit.dac else None,
    }
    return {name: float(value) for name, value in values.items() if not (value is None or math.isnan(value))}


def build_noise_table(estimates: dict[str, Interval], units: Units, verdict: str | None) -> Table:
    rows, title = [], f"Noise, with 95% intervals: {verdict}"
    for name, estimate in estimates.items():
        if name not in ("synapse_rms_error", "stuck_off", "stuck_on"):
            quantity = QUANTITIES[name]
            intervals = [scale_interval(estimate, factor) for factor in units.compute_factors(name)]
            cells = intervals if quantity.is_signed else map(describe_variance, intervals)
            rows.append((quantity.label, *cells, quantity.format_unit(units.drive, units.response)))
    is_unscaled = units.compute_factors("d_a") == units.compute_factors("d_drive") == (1, 1)
    if is_unscaled and not any(row[-1] for row in rows):
        return Table(title, ("quantity", "value"), [row[:2] for row in rows])
    return Table(title, ("quantity", "normalised", "physical", "unit"), rows)


def build_chain_tables(fit: NeuronFit, tick: float) -> Iterator[Table]:
    """Yield the table of the signal chain, and that of the excluded levels if there are any."""
    parameters = [f"{name} {value:.4g}" for name, value in get_transfer_parameters(fit, tick).items()]
    levels = fit.levels[fit.levels.used]
    rows: list[tuple[str, Cell]] = [
        ("transfer", ", ".join([fit.transfer_name, *parameters])),
        ("levels used", f"{len(levels)} of {len(fit.levels)}"),
        ("readings", f"{levels.count.sum():,.0f}, effective sample size {(levels.dof + 1).sum():,.0f}"),
        *((DIAGNOSTIC_LABELS[name], value) for name, value in collect_diagnostics(fit, tick).items()),
    ]
    if fit.mixing.is_present:
        rows.append(
            ("impulse response", ", ".join(f"{tap:.3g}" for tap in fit.mixing.compute_impulse_response(4)))
        )
    if spectrum := fit.spectrum:
        parts = [
            f"{name} {fraction:.0%}" for name, fraction in spectrum.fractions.items() if fraction >= 0.005
        ]
        rows.append((f"noise at drive {spectrum.drive:.4g}", ", ".join(parts)))
        if spectrum.telegraph_time:
            rows.append(("telegraph time, s", spectrum.telegraph_time))
    yield Table("Signal chain", ("quantity", "value"), rows)
    if excluded := list_excluded_levels(fit):
        is_truncated = len(excluded) > _MAX_EXCLUDED_ROWS
        suffix = f" (the first {_MAX_EXCLUDED_ROWS} of {len(excluded)})" if is_truncated else ""
        yield Table(f"Excluded levels{suffix}", ("drive", "reason"), excluded[:_MAX_EXCLUDED_ROWS])


def build_synapse_table(table: ErrorTable) -> Table:
    times, rows = select_even_indices(len(table.times), _MAX_TABLE_TIMES), list[list[Cell]]()
    for level in select_even_indices(len(table.levels), _MAX_TABLE_LEVELS):
        cells = (f"{table.mean[t, level]:+.2g} ± {math.sqrt(table.variance[t, level]):.2g}" for t in times)
        rows.append([f"{table.levels[level]:.2g}", *cells])
    rows.append(["rms over all", *map(table.compute_rms_error, times)])
    unit = "" if table.scale.unit == "1" else f" {table.scale.unit}"
    full_scale = "" if table.scale.gain == 1 else f" ({table.scale.gain:.4g}{unit})"
    title = f"Synapse error as a fraction of full scale{full_scale}: mean ± standard deviation"
    return Table(title, ("level", *(f"after {time:g} s" for time in table.times[times])), rows)


def describe_stuck_cells(table: ErrorTable) -> Iterator[str]:
    for name, cells in table.stuck.items():
        (value, low, high), twin_level = format_percentages(cells.fraction), int(name == "stuck_on")
        is_displaced = abs(cells.level - twin_level) > _MAX_STUCK_LEVEL_ERROR
        yield (
            f"{value} ({low} to {high}) of the cells are stuck "
            f"at level {cells.level:.2g}. Only the rms error includes them; the twin has them as {name}"
            f"{f', but at level {twin_level}' if is_displaced else ''}."
        )


def _describe_dark_overshoot(fit: NeuronFit) -> Iterator[str]:
    """Yield a note if a specified dark level lies inside a response that is otherwise of one sign."""
    levels = fit.levels[fit.levels.used]
    x = levels.mean - fit.dark.value
    if fit.dark.source != Dark.source or not x.min() < 0 < x.max():
        return
    side, overshoots = ("below", -x) if x.max() > -x.min() else ("above", x)
    fraction = overshoots.max() / np.ptp(x)
    count = np.count_nonzero(overshoots > _MIN_DARK_SIGMAS * levels.mean_error)
    if count and _MIN_DARK_OVERSHOOT < fraction < _MAX_DARK_OVERSHOOT:
        yield (
            f"The response is {side} the specified dark level at {count} of {len(x)} levels, by up to "
            f"{fraction:.1%} of its range. Unless the response changes sign, dark (--dark) is wrong and "
            "mixes the terms; check that it is in the unit of the response."
        )


def describe_law(fit: NeuronFit) -> Iterator[str]:
    """Yield the notes on how to interpret D_A, D_S and D_M."""
    yield f"x is measured from {fit.dark.source}."
    yield from _describe_dark_overshoot(fit)
    if fit.law.cause:
        yield f"The variances are not only noise ({fit.law.cause}), so D_A, D_S and D_M are not valid."
    elif not fit.is_resolved:
        yield "The noise is below half a step of the converter, so the terms are only upper bounds."
    elif not fit.law.is_testable:
        yield "Fewer than three levels cannot separate the law's terms, so the twin has a variance table."
    elif not fit.law.fits:
        yield (
            f"The rms misfit is {fit.law.misfit:.0%} beyond sampling error, so D_A, D_S and D_M do not "
            "describe this device; the twin has the measured variances and their time correlation."
        )
    elif len(fit.law.x) == np.count_nonzero(fit.law.terms):
        yield "The law has as many terms as there are levels, so its fit cannot be tested."
    elif fit.law.p_value < SIGNIFICANCE:
        yield (
            f"The rms misfit of {fit.law.misfit:.1%} beyond sampling error is significant, but within the "
            f"{MAX_MISFIT:.0%} that the verdict tolerates; the intervals are widened by it."
        )
    if fit.floor is None:
        yield "The meter's noise floor was not measured separately, so D_A is that of the whole chain."
    if fit.transfer.kind == "sin2":
        yield (
            "On a sin² curve, drive noise is equivalent to a higher D_S and a lower D_M, so these are "
            "combined terms; a second calibration at another optical power separates them."
        )


def describe_chain(fit: NeuronFit) -> Iterator[str]:
    """Yield the notes on excluded readings and on effects of the signal chain."""
    yield from (nuisance.description for nuisance in fit.nuisances)
    if count := len(list_excluded_levels(fit)):
        yield f"{count} of {len(fit.levels)} levels are excluded ({fit.levels.exclusion_summary})."
    if indices := fit.glitch_indices:
        yield f"Outliers removed as glitches: {len(indices):,}, the first being reading {min(indices) + 1:,}."
    if dac := fit.dac:
        yield (
            f"The drive is rounded to {dac.bits} bits from {dac.limits[0]:g} to {dac.limits[1]:g}; "
            "the twin has that DAC and drive range."
        )
    if fit.dead_mask is not None and (count := int(fit.dead_mask.sum())):
        yield f"{count:,} of {len(fit.dead_mask):,} neurons do not respond; they are dead in the twin too."
    if fit.is_binned:
        yield "The drive rarely repeats, so the readings were binned and each bin was detrended."
    if fit.unsettled_count:
        yield f"{fit.unsettled_count:,} readings during a step of the drive or its settling are excluded."
    if fit.mixing.is_present:
        tap = fit.mixing.compute_impulse_response()[0]
        yield f"The impulse response has {tap:.1%} of its gain at lag 0; variances are those before mixing."
    if fraction := fit.unexplained_memory:
        yield f"About {fraction:.0%} of the variance depends on past drives; the twin models it as noise."
    gap = fit.hysteresis
    if gap and not fit.memristor and abs(gap.value) > max(gap.high - gap.low, 1e-4):
        yield f"The sweeps up and down differ by {gap.value:.2g}, and the twin has no hysteresis."
    if fit.additive:
        yield f"{fit.additive.variance:.3g} of D_A is slow noise, which the twin models separately."
    elif fit.correlation_differs:
        yield "The time correlation differs between levels; the twin has their average."
