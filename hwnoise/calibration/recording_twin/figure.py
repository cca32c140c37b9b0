"""The figure of a recording's twin on the held-out steps."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hwnoise.experiments.recordings.figures import format_axis_label, label_axes
from hwnoise.experiments.recordings.result import RecordingResult
from hwnoise.plotting.layout import add_panels
from hwnoise.plotting.style import COLOURS, escape_label, set_integer_ticks, styled_axes


def plot_states(result: RecordingResult, ax: Axes | None) -> Axes:
    ax, steps, (measured, predicted) = styled_axes(ax), result.get_array("step"), result.get_array("states")
    for index, name in enumerate(result.settings["plotted_nodes"]):
        ax.plot(steps, measured[:, index], ".", color=COLOURS[index], markersize=3)
        ax.plot(steps, predicted[:, index], color=COLOURS[index], linewidth=0.8, label=escape_label(name))
    title = "Best, median and worst node: measured (dots) and noise-free twin (lines)"
    return label_axes(ax, title, "held-out step", format_axis_label("state", result.settings["unit"]))


def draw_panels(result: RecordingResult, figure: Figure) -> None:
    state_axes, memory_axes, node_axes = map(
        styled_axes, add_panels(figure, 3, 2, (4.5, 3.1), widen_first=True)
    )
    plot_states(result, state_axes)
    set_integer_ticks(memory_axes.xaxis, node_axes.xaxis)
    for index, (name, curve) in enumerate(
        zip(("measured", "twin"), result.get_array("memory_curve"), strict=True)
    ):
        memory_axes.plot(curve, "o-", color=COLOURS[index], markersize=4, label=name)
    label_axes(memory_axes, "Memory curve", "delay (steps)", "squared correlation")
    node_nmse = result.get_array("node_nmse")
    node_axes.plot(np.maximum(node_nmse, 1e-12), ".", color=COLOURS[0])
    node_axes.set_yscale("log" if np.nanmax(node_nmse) > 10 * np.nanmin(node_nmse) else "linear")
    label_axes(node_axes, "Error of the noise-free twin", "node index", "state NMSE")
