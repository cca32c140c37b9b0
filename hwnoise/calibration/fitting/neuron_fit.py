"""The complete fit of a neuron, from preprocessed readings or from a table of levels."""

import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np

from hwnoise.calibration.fitting.dac import Dac
from hwnoise.calibration.fitting.dark import Dark, infer_dark
from hwnoise.calibration.fitting.saturation import exclude_saturated_levels
from hwnoise.calibration.fitting.slow_noise import AdditiveNoise, fit_additive_noise, is_additive
from hwnoise.calibration.fitting.spectrum import Spectrum, analyse_trace
from hwnoise.calibration.fitting.transfer import Transfer, fit_transfer
from hwnoise.calibration.fitting.variance_law import MIN_LEVELS, Law, fit_law
from hwnoise.calibration.fitting.variation import Variation
from hwnoise.calibration.preprocessing.converter import ConverterEstimate
from hwnoise.calibration.preprocessing.readings import Artefacts, CleanReadings
from hwnoise.calibration.statistics.correlation import WHITE, Correlation, fit_correlation
from hwnoise.calibration.statistics.dependence import correct_for_dependence
from hwnoise.calibration.statistics.fractions import compute_fraction_interval
from hwnoise.calibration.statistics.levels import Levels
from hwnoise.core.errors import InputError
from hwnoise.core.intervals import (
    Interval,
    compute_normal_interval,
    compute_standard_error,
    subtract_variance,
)
from hwnoise.core.types import Array
from hwnoise.physics.white_noise import LAW_TERMS, compute_noise_variance

_MAX_SEQUENTIAL_READINGS = 2**20
_SMALL_SAMPLE_DOF = 100


@dataclass(frozen=True)
class NeuronFit(Artefacts):
    """In the units of the readings. Variances are those before any mixing between readings."""

    levels: Levels
    dark: Dark
    transfer: Transfer
    law: Law
    """Of the levels' total variance, including the meter's floor and common noise."""
    is_resolved: bool
    """False if the noise is below half an ADC step, so that the terms are only upper bounds."""
    floor: Interval | None = None
    """The meter's variance without quantisation, if it was measured separately."""
    variation: Variation = field(default_factory=Variation)
    correlation: Correlation = WHITE
    additive: AdditiveNoise | None = None
    """The slow part of D_A, if the slow noise does not grow with the signal."""
    correlation_differs: bool = False
    lag_one: float = math.nan
    excess_kurtosis: float = math.nan
    spectrum: Spectrum | None = None
    hysteresis: Interval | None = None
    rise_ticks: float = math.nan
    dac: Dac | None = None
    """If set, the levels' drives are the outputs of this DAC."""
    dead_mask: Array | None = None
    """By neuron, for the neurons that were tested. The levels exclude the dead ones."""

    @property
    def dead_fraction(self) -> Interval | None:
        """The fraction of the tested neurons, with the interval of that of the whole device."""
        if self.dead_mask is None:
            return None
        return compute_fraction_interval(int(self.dead_mask.sum()), len(self.dead_mask))

    @property
    def meter_gain(self) -> float:
        """The factor by which deconvolution amplifies the meter's variance."""
        return float(self.mixing.floor_autocovariance[0])

    @property
    def transfer_name(self) -> str:
        return "memristor" if self.memristor else self.transfer.kind

    def compute_separate_variance(self, x: Array | float) -> Array:
        """Return the variance at `x` that the twin models by terms other than D_A, D_S and D_M."""
        meter = self.meter_gain * (self.converter.variance + (self.floor.value if self.floor else 0.0))
        d_a, d_m = (self.variation.get_common_term(name)[0] for name in ("d_a_common", "d_m_common"))
        return np.asarray(compute_noise_variance(x, meter + d_a, 0.0, d_m))

    @cached_property
    def terms(self) -> dict[str, Interval]:
        """D_A, D_S and D_M without the separately modelled variance, and `d_drive` if it is significant."""
        max_x = float(self.law.x.max())
        if not self.is_resolved:
            bounds = (3 * self.converter.variance / (max_x or math.nan) ** power for power in range(3))
            d_a, d_s, d_m = (Interval(0.0, 0.0, bound if bound > 0 else math.inf) for bound in bounds)
            # For sigma far below the step, the variance averaged over levels is step * sigma / sqrt(pi).
            mean_variance = self.levels.select_for_fit().variance.mean()
            sigma = math.sqrt(math.pi) * mean_variance / (self.converter.step or math.inf)
            return {"d_a": replace(d_a, value=min(sigma**2, d_a.high)), "d_s": d_s, "d_m": d_m}
        terms = dict(zip((*LAW_TERMS, "d_drive"), self.law.intervals, strict=False))
        floor_error = self.meter_gain * compute_standard_error(self.floor) if self.floor else 0.0
        error = math.hypot(floor_error, self.variation.get_common_term("d_a_common")[1])
        terms["d_a"] = subtract_variance(terms["d_a"], float(self.compute_separate_variance(0.0)), error)
        terms["d_m"] = subtract_variance(terms["d_m"], *self.variation.get_common_term("d_m_common"))
        for power, name in enumerate(LAW_TERMS):
            # A term at the size of floating-point rounding is not noise.
            if terms[name].value * max_x**power <= 4 * self.levels.min_deviation**2:
                terms[name] = Interval(0.0, 0.0, terms[name].high)
        return terms


def analyse_levels(levels: Levels, dark: Dark | None, converter: ConverterEstimate) -> NeuronFit:
    """Fit the transfer curve and the variance law; infer the dark level if `dark` is None."""
    levels = exclude_saturated_levels(levels)
    if not levels.used.any():
        raise InputError(f"None of the {len(levels)} levels can be used ({levels.exclusion_summary}).")
    is_unresolved = levels.variance < converter.min_resolved_variance
    # Without noise to dither it, a mean has a quantisation error of up to half a step.
    mean_error = np.maximum(levels.mean_error, is_unresolved * math.sqrt(converter.variance))
    levels = replace(levels, mean_error=mean_error)
    points = levels.select_for_fit()
    dark = dark or infer_dark(replace(points, variance=points.variance.clip(converter.min_resolved_variance)))
    if np.median(points.dof) < _SMALL_SAMPLE_DOF and (law := fit_law(points, dark.value)).fits:
        # With few readings, the law estimates a mean's error better than the level's sample variance does.
        points = replace(points, mean_error=points.mean_error * np.sqrt(law.fitted / points.variance))
    transfer = fit_transfer(points).align_null(dark.value)

    is_resolved = bool(np.count_nonzero(levels.used & ~is_unresolved) >= min(MIN_LEVELS, len(points)))
    if is_resolved:
        levels = levels.exclude_levels(is_unresolved, "its noise is below half a step of the converter")
    points = levels.select_for_fit()
    slope = (
        transfer.compute_slope(points.drive)
        if transfer.kind in ("tanh", "sin2") and len(points) > 5
        else None
    )
    law = fit_law(points, dark.value, slope)
    return NeuronFit(levels, dark, transfer, law, is_resolved, converter=converter)


def analyse_readings(
    clean: CleanReadings, dark: Dark | None, interval: float, floor: Interval | None, variation: Variation
) -> NeuronFit:
    """Fit the levels and the time correlation of series whose readings are `interval` apart."""
    # The first readings of a long interleaved record contain every level, and determine the correlation.
    is_long = clean.values.shape[1] > _MAX_SEQUENTIAL_READINGS and not clean.grouping.is_blocked
    timed = clean[:, :_MAX_SEQUENTIAL_READINGS] if is_long else clean
    if is_long and (timed.levels.count < clean.levels.count.clip(max=_SMALL_SAMPLE_DOF)).any():
        timed = clean
    scores, deviation = timed.compute_scores(), np.sqrt(clean.levels.variance)
    if floor is None and clean.mixing.is_present:
        floor = _estimate_floor_from_mixing(clean, scores)
    by_level = timed.valid_grouping.split_by_level(timed.select_valid(scores))
    levels, correlation, correlation_differs, kurtosis = correct_for_dependence(clean.levels, by_level)
    causes = dict.fromkeys(nuisance.cause for nuisance in clean.nuisances if not nuisance.is_removed)
    if causes and dark is None:
        dark = Dark(0.0, source="zero, because these variances do not determine a dark level")
    fit = analyse_levels(levels, dark, clean.converter)
    fit = replace(fit, law=replace(fit.law, cause=", ".join(causes)))
    levels, error_inflation = fit.levels, variation.error_inflation

    meter_variance = clean.converter.variance + (floor.value if floor else 0.0)
    trace_index = int(np.argmax(levels.count * levels.used * (levels.variance > 0)))
    trace = by_level[trace_index] * deviation[trace_index]
    series, stride = [by_level[index] for index in np.flatnonzero(levels.used)], 1.0
    window = np.s_[: max(1, _MAX_SEQUENTIAL_READINGS // scores.shape[1]), :_MAX_SEQUENTIAL_READINGS]
    head = scores[window]
    if not clean.grouping.is_blocked:
        # The levels are interleaved, so consecutive readings belong to different levels.
        fraction = meter_variance * np.mean(1 / levels.select_for_fit().variance) if fit.is_resolved else 0.0
        sequential = fit_correlation([head], fraction * clean.mixing.floor_autocovariance)
        ratio = sequential.compute_variance_inflation(head.shape[1])
        ratio /= correlation.compute_variance_inflation(max(len(trace), 2))
        if ratio >= 1 or len(scores) > 1:
            correlation, series, error_inflation = sequential, list(head), error_inflation * max(ratio, 1)
            stride = timed.levels.count.sum() / len(trace)

    additive = None
    if not correlation.is_white and fit.law.fits and fit.is_resolved:
        scale = deviation[clean.grouping.index[window]] * (head != 0)
        if is_additive(head, np.divide(1, scale, out=np.zeros(scale.shape), where=scale > 0)):
            residuals = (
                [head * scale] if stride > 1 else list(map(np.multiply, by_level, deviation, strict=True))
            )
            additive = fit_additive_noise(residuals, meter_variance * clean.mixing.floor_autocovariance)

    lagged, squared = (sum(float(row[lag:] @ row[: len(row) - lag]) for row in series) for lag in (1, 0))
    return replace(
        fit,
        **{artefact.name: getattr(clean, artefact.name) for artefact in fields(Artefacts)},
        law=fit.law.inflate_errors(error_inflation),
        floor=floor,
        variation=variation,
        correlation=correlation,
        additive=additive,
        correlation_differs=correlation_differs,
        lag_one=lagged / squared if squared else math.nan,
        excess_kurtosis=kurtosis,
        spectrum=analyse_trace(trace, float(levels.drive[trace_index]), interval * stride),
    )


def _estimate_floor_from_mixing(clean: CleanReadings, scores: Array) -> Interval | None:
    """Estimate the noise added after the mixing, from its negative lag-1 covariance after deconvolution."""
    head, scores = clean[:, :_MAX_SEQUENTIAL_READINGS], scores[:, :_MAX_SEQUENTIAL_READINGS]
    weights = clean.levels.compute_inverse_deviation()[head.grouping.index] * head.is_valid
    expected = clean.mixing.floor_autocovariance[1] * weights[:, 1:] * weights[:, :-1]
    if not (information := float(np.sum(expected**2))):
        return None
    meter_variance = float(np.sum(expected * scores[:, 1:] * scores[:, :-1])) / information
    floor, error = meter_variance - clean.converter.variance, information**-0.5
    return compute_normal_interval(floor, error, 0.0) if floor > 4 * error else None
