"""The panels that show the noise of a recording."""

import numpy as np
from matplotlib.axes import Axes

from hwnoise.core.types import Array
from hwnoise.experiments.recordings.figures import RECORDED_UNIT, format_axis_label, label_axes
from hwnoise.physics.white_noise import compute_noise_variance
from hwnoise.plotting.labels import square_unit
from hwnoise.plotting.style import COLOURS, escape_label, plot_line_with_band, set_integer_ticks, styled_axes
from hwnoise.runfile.tables import select_even_indices

_MAX_CURVES, _MIN_LAGS = 6, 10


def plot_variance_laws(
    magnitudes: Array, variances: Array, laws: Array, names: Array, title: str, unit: str, ax: Axes | None
) -> Axes:
    ax, nodes = styled_axes(ax), np.flatnonzero(laws.any(axis=1))
    indices = select_even_indices(len(nodes), _MAX_CURVES) if nodes.size else []
    for colour, node in zip(COLOURS, nodes[indices], strict=False):
        x, y = (values[node, variances[node] > 0] for values in (magnitudes, variances))
        ax.semilogy(x, y, ".", color=colour, label=escape_label(str(names[node])[-24:]))
        grid = np.linspace(x.min(), x.max())
        ax.semilogy(grid, compute_noise_variance(grid, *laws[node]), color=colour, linewidth=1)
    labels = (
        format_axis_label("|mean state - dark|", unit),
        format_axis_label("variance", square_unit(unit) or f"{RECORDED_UNIT}²"),
    )
    return label_axes(ax, title, *labels)


def plot_correlation(covariance: Array, ax: Axes) -> None:
    deviations = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), np.nan))
    image = ax.imshow(covariance / np.outer(deviations, deviations), "RdBu_r", vmin=-1, vmax=1, aspect="auto")
    ax.figure.colorbar(image, cax=ax.inset_axes((1.02, 0, 0.04, 1)), label="correlation")
    set_integer_ticks(ax.xaxis, ax.yaxis)
    label_axes(ax, "Noise correlation between nodes", "node index", "node index")


def plot_autocorrelation(autocorrelation: Array, ax: Axes) -> None:
    """Draw the median and the 10th to 90th percentile over the columns of autocorrelation[lag, node]."""
    set_integer_ticks(styled_axes(ax).xaxis)
    if autocorrelation.size:
        quantiles = np.nanquantile(autocorrelation, (0.5, 0.1, 0.9), axis=1)
        decay_lag = int(np.append(quantiles[2] < 0.1, True).argmax())
        median, low, high = quantiles[:, : max(_MIN_LAGS, 2 * decay_lag)]
        plot_line_with_band(ax, np.arange(len(median)), median, low, high, label="median, 10-90% of nodes")
        if len(median) > 5 * _MIN_LAGS:
            ax.set_xscale("symlog", linthresh=_MIN_LAGS)
            ax.set_xlim(left=0)
    label_axes(ax, "Noise autocorrelation", "lag (steps)", "autocorrelation")
