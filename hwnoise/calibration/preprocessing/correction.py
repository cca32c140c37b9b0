"""The removal of spikes, drift, hysteresis, transients and spectral lines. Each can hide another."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.ndimage import maximum_filter1d

from hwnoise.calibration.preprocessing.hysteresis import fit_hysteresis
from hwnoise.calibration.preprocessing.nuisance import MAX_UNEXPLAINED_FRACTION, Nuisance
from hwnoise.calibration.preprocessing.readings import CleanReadings
from hwnoise.calibration.preprocessing.spectral_lines import find_line, fit_line
from hwnoise.calibration.preprocessing.spikes import find_spikes
from hwnoise.calibration.preprocessing.time_trend import fit_drift
from hwnoise.calibration.preprocessing.visit_pattern import check_interleaving, check_repeats, fit_settling
from hwnoise.calibration.preprocessing.visits import compute_directions, find_visits, is_ordered
from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.types import Array

type Detrend = Callable[[Array, Array, bool], Array]
"""Removes each bin's trend from values, given their validity and whether to use the drive's rate."""

_REVERSAL_WIDTH = 5
_MAX_ROUNDS, _MAX_LINES, _MAX_HARMONICS = 14, 8, 5


@dataclass
class Correction:
    """`values` are the corrected readings; `clean` has them without any trend within bins."""

    clean: CleanReadings
    values: Array
    detrend: Detrend | None = None
    rate: Array | None = None
    """Of a swept drive."""
    dark: float | None = None
    interval: float | None = None

    def __post_init__(self) -> None:
        self._absorbed: dict[str, float] = {}
        """The fraction of the noise's degrees of freedom in each removed component."""
        self._frequencies: list[float] = []

    def remove_nuisances(self) -> CleanReadings:
        """Return the readings without the nuisances that can be modelled, and with a record of each."""
        initial, steps = self.clean, [self._remove_spikes, self._remove_line]
        # A device's drift is measured between its passes, and its hysteresis by its sweeps.
        if len(self.values) == 1:
            steps[1:1] = self._remove_drift, self._remove_hysteresis, self._remove_settling
        for _ in range(_MAX_ROUNDS):
            if not self.clean.levels.used.any() or not sum(remove_nuisance() for remove_nuisance in steps):
                break
            if branches := [x for x in self.clean.nuisances if x.cause == "hysteresis" and not x.is_removed]:
                return initial.replace_artefacts(nuisances=(*initial.nuisances, *branches))
        if len(self.values) == 1 and not self.clean.is_binned:
            # Hum has few harmonics, whereas a pattern of channels has many.
            check_repeats(initial if len(self._frequencies) > _MAX_HARMONICS else self.clean)
        if not self._absorbed:
            return self.clean
        clean, scale = self.clean, 1 / math.sqrt(max(0.5, 1 - sum(self._absorbed.values())))
        mean = (clean.levels.mean + self._find_dark_shift())[clean.grouping.index]
        return replace(clean, values=mean + scale * (clean.values - clean.levels.mean[clean.grouping.index]))

    def _find_dark_shift(self) -> float:
        """Return the shift that puts the zero-drive level at `dark`, if the drift covers their difference."""
        levels = self.clean.levels[self.clean.levels.used]
        sizes = [nuisance.size for nuisance in self.clean.nuisances if nuisance.cause == "drift"]
        if self.dark is None or not sizes or abs(levels.drive).min() > 0.02 * np.ptp(levels.drive):
            return 0.0
        nearest = np.argsort(abs(levels.drive))[: 4 if self.clean.is_binned else 2]
        drive = levels.drive[nearest] / np.ptp(levels.drive)
        shift = self.dark - float(np.polyfit(drive, levels.mean[nearest], 1)[1])
        return shift if abs(shift) < sizes[0] else 0.0

    def _update_readings(self, nuisances: Iterable[Nuisance], is_valid: Array | None = None) -> None:
        is_valid = self.clean.is_valid if is_valid is None else is_valid
        values = self.detrend(self.values, is_valid, True) if self.detrend else self.values
        # A later round only refines a component, so the first report stands.
        reported = {(x.cause, x.is_removed) for x in self.clean.nuisances if x.cause != "spectral line"}
        added = [nuisance for nuisance in nuisances if (nuisance.cause, nuisance.is_removed) not in reported]
        self.clean = replace(
            self.clean, values=values, is_valid=is_valid, nuisances=(*self.clean.nuisances, *added)
        )

    def _subtract_component(
        self, name: str, component: Array, absorbed: float, nuisances: list[Nuisance]
    ) -> bool:
        self.values = self.values - component
        self._absorbed[name] = max(absorbed, self._absorbed.get(name, 0.0))
        self._update_readings(nuisances)
        return True

    @cached_property
    def _is_ordered(self) -> bool:
        return is_ordered(self.clean.grouping.index[0])

    @cached_property
    def _rising(self) -> Array:
        if self.rate is not None:
            return np.asarray(self.rate > 0)
        return np.asarray(compute_directions(self.clean.grouping.index[0])[None] > 0)

    @cached_property
    def _dwell(self) -> int:
        """The typical number of consecutive readings at one level."""
        index = self.clean.grouping.index[0]
        if not self.clean.grouping.is_blocked:
            return 1
        return int(np.median(find_visits(index)[1]))

    def _remove_spikes(self) -> bool:
        if (spikes := find_spikes(self.clean)) is None:
            return False
        self._update_readings(spikes[1], self.clean.is_valid & ~spikes[0])
        return True

    def _remove_drift(self) -> bool:
        rows = self.clean.sample.rows
        branch = self._rising[0, rows] if self._is_ordered else np.zeros(len(rows), bool)
        drift = fit_drift(self.clean, branch, self.values.size // self._dwell, self.dark)
        return drift is not None and self._subtract_component("drift", *drift)

    def _is_backlash(self) -> bool:
        """Return whether the direction predicts shuffled readings better than the previous output does."""
        scores = self.clean.head_scores[0]
        index = self.clean.grouping.index[0, : len(scores)]
        explained = []
        for predictor in (compute_directions(index), np.roll(self.clean.levels.mean[index], 1)):
            centred = predictor - Grouping(self.clean.grouping.drive, index).compute_mean(predictor)[index]
            centred *= self.clean.inverse_deviation[index]
            explained.append((centred @ scores) ** 2 / (centred @ centred or np.inf))
        return bool(explained[0] > explained[1] + 25)

    def _remove_hysteresis(self) -> bool:
        clean = self.clean
        if not (self._rising.any() and not self._rising.all() if self._is_ordered else self._is_backlash()):
            return False
        values = self.detrend(self.values, clean.is_valid, False) if self.detrend else self.values
        hysteresis = fit_hysteresis(clean, values, self._rising, self._dwell)
        if hysteresis is not None and self.rate is not None:
            # The instant at which a smoothed drive reverses is uncertain.
            is_reversal = maximum_filter1d(
                np.diff(self._rising, prepend=self._rising[:, :1]), _REVERSAL_WIDTH
            )
            self.clean = replace(clean, is_valid=clean.is_valid & ~is_reversal)
        return hysteresis is not None and self._subtract_component("hysteresis", *hysteresis)

    def _remove_settling(self) -> bool:
        if self._dwell == 1 or self.clean.is_binned:
            return False
        if (settling := fit_settling(self.clean, self._dwell)) is None:
            return False
        transient, is_settled, nuisances = settling
        self.clean = replace(self.clean, is_valid=self.clean.is_valid & is_settled)
        return self._subtract_component("settling", transient, 0.0, nuisances)

    def _remove_line(self) -> bool:
        if (line := find_line(self.clean)) is None:
            return False
        (frequency, fraction), resolution = line, 2 / self.clean.head_scores.shape[1]
        known = next((x for x in self._frequencies if abs(x - frequency) < resolution), None)
        if known is None and len(self._frequencies) == _MAX_LINES:
            if fraction > MAX_UNEXPLAINED_FRACTION / 2:
                description = f"The readings have more than {_MAX_LINES} spectral lines (hum or pickup)."
                self._update_readings(
                    [Nuisance("periodic interference", description, fraction, is_removed=False)]
                )
            return False
        if known is None and len(self.values) == 1:
            check_interleaving(self.clean, frequency)
        component, absorbed = fit_line(self.clean, frequency)
        nuisances = [] if known else [self._describe_line(frequency, component)]
        self._frequencies += [] if known else [frequency]
        return self._subtract_component(f"line at {known or frequency}", component, absorbed, nuisances)

    def _describe_line(self, frequency: float, component: Array) -> Nuisance:
        where = (
            f"{frequency / self.interval:.4g} Hz" if self.interval else f"{frequency:.4g} cycles per reading"
        )
        description = (
            f"A spectral line (hum or pickup) at {where}, of amplitude {math.sqrt(2) * component.std():.3g}, "
            "was removed; the twin does not have it."
        )
        return Nuisance("spectral line", description, frequency)
