"""Separation of stuck cells, which read the same value whatever their target, from programming errors."""

import math
from dataclasses import dataclass

import numpy as np

from hwnoise.calibration.statistics.fractions import compute_fraction_interval
from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array

_ZONE_WIDTH, _MIN_TARGET_DISTANCE = 0.1, 0.25
"""Fractions of the targets' range. A stuck cell is within the first of a limit of that range, or beyond."""
_HEALTHY_SIGMAS = 4.5
_MIN_COUNT, _MIN_CONTRAST = 2, 4
_MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class StuckCells:
    fraction: Interval
    level: float
    """The median stored level."""


def find_stuck_cells(
    levels: Array, level_index: Array, time_index: Array, stored: Array
) -> tuple[dict[str, StuckCells], Array]:
    """Return the stuck cells by the name of their setting, and the mask of their readings in `stored`.

    The fractions are those of the earliest time, at which healthy cells are nearest to their targets.
    """
    results: dict[str, StuckCells] = {}
    is_stuck = np.zeros(len(stored), bool)
    if len(levels) < 2:
        return results, is_stuck
    entries = time_index * len(levels) + level_index
    order = np.argsort(entries, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(entries[order])) + 1)
    for name, limit, sign in (("stuck_off", levels[0], 1), ("stuck_on", levels[-1], -1)):
        targets, distances = (sign * (x - limit) / np.ptp(levels) for x in (levels, stored))
        margins = np.array(
            [_compute_margin(distances[rows], targets[level_index[rows[0]]]) for rows in groups]
        )
        earliest = [(rows, x) for rows, x in zip(groups, margins, strict=True) if time_index[rows[0]] == 0]
        tested = np.concatenate([order[:0], *(rows for rows, margin in earliest if margin > _ZONE_WIDTH)])
        stuck = tested[distances[tested] < _ZONE_WIDTH]
        # A heavy tail of the programming error also fills the interval between the zone and healthy cells.
        tail_count = sum(
            np.count_nonzero((distances[rows] >= _ZONE_WIDTH) & (distances[rows] < min(margin, 0.5)))
            for rows, margin in earliest
        )
        if len(stuck) < _MIN_COUNT + _MIN_CONTRAST * tail_count:
            continue
        fraction = compute_fraction_interval(len(stuck), len(tested))
        results[name] = StuckCells(fraction, float(np.median(stored[stuck])))
        low, high = distances[stuck].min(), distances[stuck].max()
        for rows, margin in zip(groups, margins, strict=True):
            if margin > _ZONE_WIDTH:
                is_stuck[rows] |= distances[rows] < _ZONE_WIDTH
                continue
            # Healthy cells overlap the stuck ones here, so at most a plausible count is attributed to faults.
            expected = fraction.value * len(rows)
            candidates = rows[(distances[rows] >= low) & (distances[rows] <= high)]
            is_plausible = len(candidates) <= expected + 4 * math.sqrt(expected) + 1
            is_stuck[candidates if is_plausible else candidates[: round(expected)]] = True
    return results, is_stuck


def _compute_margin(distances: Array, target: float) -> float:
    """Return the distance from the limit below which no healthy cell of this `target` reads; 0 if unknown."""
    is_opposite = (distances > 1 - _ZONE_WIDTH) & (target < 1 - _MIN_TARGET_DISTANCE)
    healthy = distances[(distances >= _ZONE_WIDTH) & ~is_opposite]
    if target < _MIN_TARGET_DISTANCE or len(healthy) < max(3, len(distances) / 10):
        return 0.0
    centre = np.median(healthy)
    # Cells that are stuck at the opposite limit may be among these, and would shrink a median deviation.
    deviation = max(_MAD_TO_SIGMA * np.median(np.abs(healthy - centre)), centre - np.quantile(healthy, 0.16))
    return float(centre - _HEALTHY_SIGMAS * deviation)
