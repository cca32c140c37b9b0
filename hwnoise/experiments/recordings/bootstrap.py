"""Test scores with intervals from a circular block bootstrap."""

import math

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import generator

METRICS = ("nmse", "capacity")
_RESAMPLE_COUNT = 400
_MAX_BINS = 1024
"""Longer series are summed into this many bins first, so that resampling takes constant time."""
_MIN_BLOCKS = 5


def compute_autocovariance(series: Array, lag_count: int) -> Array:
    """Return the sums of series[t] series[t + lag] along axis 0, for the first `lag_count` lags."""
    from scipy import fft

    size = fft.next_fast_len(len(series) + lag_count, real=True)
    spectrum = fft.rfft(series, size, axis=0)
    return np.asarray(fft.irfft(spectrum.real**2 + spectrum.imag**2, size, axis=0)[:lag_count])


def _select_block_length(losses: Array) -> int:
    """Return the square root of the length, or more if the losses have a long integrated correlation time."""
    max_length = max(1, len(losses) // _MIN_BLOCKS)
    covariance = compute_autocovariance(losses - losses.mean(), max_length)
    positive = covariance[np.cumprod(covariance > 0) > 0]
    correlation_time = 2 * positive.sum() / positive[0] - 1 if positive.size else 1.0
    return min(max_length, math.ceil(max(math.sqrt(len(losses)), 4 * correlation_time)))


def _sum_moments(predictions: Array, targets: Array, starts: Array) -> Array:
    """Return [bin, moment]: the sums of 1, y, y^2, e, e^2 and e y, for centred targets y and errors e."""
    errors, centred = predictions - targets, targets - targets.mean()
    mean_errors = errors.mean(axis=0)
    terms = (
        np.ones(len(targets)),
        centred,
        centred**2,
        mean_errors,
        np.mean(errors**2, 0),
        mean_errors * centred,
    )
    return np.column_stack([np.add.reduceat(term, starts) for term in terms])


def _compute_metrics(sums: Array) -> Array:
    """Return each of `METRICS` from sums[..., output, moment]."""
    _, target, target_square, error, error_square, product = np.moveaxis(sums / sums[..., :1], -1, 0)
    target_variance, covariance = target_square - target**2, product - error * target
    prediction_variance = target_variance + 2 * covariance + error_square - error**2
    # A resample may miss every change of a target that is constant for long runs.
    target_variance = np.where(target_variance > 1e-12 * target_square, target_variance, np.nan)
    is_varying = prediction_variance > 1e-12 * target_square
    denominator = np.where(is_varying, target_variance * prediction_variance, np.inf)
    r_squared = ((target_variance + covariance) ** 2 / denominator).clip(0, 1)
    return np.array([np.mean(error_square / target_variance, axis=-1), r_squared.sum(axis=-1)])


def compute_bootstrap_scores(predictions: Array, targets: Array) -> Array:
    """Score predictions[repeat, step, output] against targets[step, output].

    Return [metric, statistic]: the value, the bounds of its 95% interval, and its standard error.
    """
    from scipy.special import stdtrit

    bin_count, output_count = min(len(targets), _MAX_BINS), targets.shape[1]
    starts = np.arange(bin_count) * len(targets) // bin_count
    columns = (_sum_moments(predictions[..., k], targets[:, k], starts) for k in range(output_count))
    sums = np.stack(list(columns), axis=1)
    length = _select_block_length(np.sum(sums[..., 4] / sums[..., 0] / sums[..., 2].sum(axis=0), axis=1))
    cumulative = np.concatenate([np.zeros_like(sums[:1]), sums, sums[:length]]).cumsum(axis=0)
    blocks, block_count = cumulative[length:-1] - cumulative[:bin_count], round(bin_count / length)
    draws = generator(0).integers(bin_count, size=(block_count, _RESAMPLE_COUNT))
    resampled = _compute_metrics(sum((blocks[draw] for draw in draws[1:]), blocks[draws[0]]))
    nmse, capacity = _compute_metrics(sums.sum(axis=0))
    nmse_error, capacity_error = np.nanstd(resampled, axis=1) * math.sqrt(block_count / (block_count - 1))
    quantile = stdtrit(block_count - 1, 0.975)
    # An NMSE is a ratio of variances, so its interval is symmetric on a logarithmic scale.
    factor = math.exp(min(quantile * nmse_error / nmse, 50)) if nmse else 1.0
    bounds = np.clip(capacity + quantile * capacity_error * np.array([-1, 1]), 0, output_count)
    return np.array([[nmse, nmse / factor, nmse * factor, nmse_error], [capacity, *bounds, capacity_error]])
