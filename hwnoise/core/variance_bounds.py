"""The confidence interval of a sample variance."""

import numpy as np

from hwnoise.core.types import Array


def compute_variance_bounds(variance: Array | float, dof: Array | float) -> tuple[Array, Array]:
    """Return the 95% chi-square interval for `dof` degrees of freedom, or NaN where `dof` <= 0."""
    from scipy.special import chdtri

    dof = np.where(np.greater(dof, 0), dof, np.nan)
    return variance * dof / chdtri(dof, 0.025), variance * dof / chdtri(dof, 0.975)
