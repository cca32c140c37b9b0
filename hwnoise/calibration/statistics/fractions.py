"""The interval of a fraction that is estimated by counting."""

from scipy.special import betaincinv

from hwnoise.core.intervals import Interval


def compute_fraction_interval(count: int, total: int) -> Interval:
    """Return count / total with its 95% Jeffreys interval."""
    low, high = betaincinv(count + 0.5, total - count + 0.5, [0.025, 0.975]).tolist()
    return Interval(count / total, low if count else 0.0, high if count < total else 1.0)
