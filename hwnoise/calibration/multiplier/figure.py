"""The figure of a multiplier's calibration."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hwnoise.core.types import Array
from hwnoise.device.multiplier_model import MultiplierModel
from hwnoise.experiments.recordings.figures import label_axes
from hwnoise.experiments.recordings.result import RecordingResult
from hwnoise.plotting.layout import add_panels
from hwnoise.plotting.style import COLOURS, set_integer_ticks, styled_axes


def plot_errors(errors: Mapping[str, float], ax: Axes | None) -> Axes:
    ax = styled_axes(ax)
    ax.barh(list(errors), list(errors.values()), color=COLOURS[0], zorder=2)
    return label_axes(ax, "Error by cause", "rms output error (recorded units)", "cause")


def _draw_matrix(ax: Axes, matrix: Array, limit: float, quantity: str) -> None:
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    set_integer_ticks(ax.xaxis, ax.yaxis)
    ax.figure.colorbar(image, ax=ax, label=quantity)


def draw_panels(result: RecordingResult, model: MultiplierModel, figure: Figure) -> None:
    error_axes, residual_axes, static_axes, noise_axes = add_panels(figure, 4, 2, (4.5, 3.1))
    plot_errors(result.settings["errors"], error_axes)
    predicted, measured = result.get_array("predicted"), result.get_array("measured")
    stride = 1 + predicted.size // 4000
    points = predicted.ravel()[::stride], (measured - predicted).ravel()[::stride]
    styled_axes(residual_axes).plot(*points, ".", color=COLOURS[0], markersize=2, rasterized=True)
    label_axes(
        residual_axes, "Held-out residuals", "predicted output (recorded units)", "residual (recorded units)"
    )
    limit = max(np.abs(model.static_error).max(), 1e-6)
    _draw_matrix(static_axes, model.static_error, limit, "error / maximum weight")
    label_axes(static_axes, "Static error", "input index", "output index")
    covariance = result.get_array("noise_covariance")
    deviations = np.sqrt(covariance.diagonal()).clip(1e-150)
    _draw_matrix(noise_axes, covariance / np.outer(deviations, deviations), 1, "correlation")
    label_axes(noise_axes, "Noise correlation", "output index", "output index")
