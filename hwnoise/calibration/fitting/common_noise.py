"""The noise common to the slots of one repeat of a multiplexed element.

Slow noise correlates two groups of slots whether or not a new repeat starts between them. Common noise
correlates them only within a repeat, so the difference of the two covariances isolates it.
"""

import numpy as np

from hwnoise.calibration.acquisition.acquire import GROUP_SLOTS, SETTLING_SLOTS
from hwnoise.calibration.fitting.variation import Variation
from hwnoise.calibration.preprocessing.mixing import Mixing
from hwnoise.calibration.statistics.levels import Grouping
from hwnoise.core.intervals import compute_normal_interval
from hwnoise.core.types import Array

_NAMES = ("d_a_common", "d_m_common")
_MIN_SIGMAS = 3.5
_BATCH_COUNT = 16
_DRIFT_PASSES = 10.0
"""The duration of a step of the default plan, which a drift between the steps outlasts."""


def fit_common_noise(drives: Array, values: Array, mixing: Mixing, dark: float) -> Variation:
    """Fit d_a_common + d_m_common x^2 to values[step, repeat, slot], with one of `drives` per step."""
    variation = Variation()
    levels, level_index = np.unique(drives, return_inverse=True)
    if not len(_NAMES) <= len(levels) < len(drives):
        return variation
    unmixed = mixing.invert_mixing(values.reshape(len(values), -1)).reshape(values.shape)
    groups = unmixed[..., SETTLING_SLOTS : SETTLING_SLOTS + GROUP_SLOTS], unmixed[..., -GROUP_SLOTS:]
    means = groups[1].mean(axis=(1, 2))
    design = np.vander(means - dark, 3, increasing=True)[:, ::2]
    early, late = (group.mean(axis=2) - group.mean(axis=(1, 2))[:, None] for group in groups)
    # Differences between repeats remove slow noise, which would otherwise dominate the sampling error.
    within, across = np.diff(early) * np.diff(late), np.diff(early)[:, 1:] * np.diff(late)[:, :-1]
    products = (within[:, 1:] - across) / 3
    # Adjacent products share readings, so their error comes from batches.
    batches = np.array([part.mean(axis=1) for part in np.array_split(products, _BATCH_COUNT, axis=1)])
    covariances, errors = batches.mean(axis=0), batches.std(axis=0, ddof=1) / np.sqrt(len(batches))
    if not errors.max() > 0:
        return variation
    # A level's own error estimate correlates with its covariance, so the weights come from its variance.
    scales = np.mean(np.diff(early) ** 2 + np.diff(late) ** 2, axis=1)
    scales = np.maximum(scales, 1e-6 * scales.max())

    def fit_terms(columns: list[int]) -> tuple[Array, Array]:
        influence = np.linalg.pinv(design[:, columns] / scales[:, None]) / scales
        return influence @ covariances, np.sqrt(influence**2 @ errors**2)

    terms, term_errors = fit_terms([0, 1])
    for name, term, error in zip(_NAMES, terms, term_errors, strict=True):
        variation.estimates[name] = compute_normal_interval(term, error, 0.0)
    sigmas = terms / term_errors.clip(1e-300)
    columns = [0, 1] if sigmas.min() > _MIN_SIGMAS else [int(np.argmax(sigmas))]
    for column, term, error in zip(columns, *fit_terms(columns), strict=True):
        if term > _MIN_SIGMAS * error:
            variation.estimates[_NAMES[column]] = compute_normal_interval(term, error, 0.0)
            variation.significant.add(_NAMES[column])
    if variation.significant:
        # Common noise hides drift between passes, but it averages out of these steps.
        deviations = means - Grouping(levels, level_index).compute_mean(means)[level_index]
        dof, expected = len(means) - len(levels), float(late.var(axis=1).mean()) / late.shape[1]
        variation.add_excess_variance("d_drift", float(deviations @ deviations) / dof, dof, expected)
        variation.drift_passes = _DRIFT_PASSES
    return variation
