"""The panels that show a recording and its measurements."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array
from hwnoise.plotting.labels import format_name
from hwnoise.plotting.layout import add_legend_in_headroom
from hwnoise.plotting.style import COLOURS, escape_label, set_integer_ticks, styled_axes
from hwnoise.runfile.tables import select_even_indices

PLOTTED_STEPS = 200
RECORDED_UNIT = "recorded units"
_MAX_TRACES, _MIN_DELAYS = 6, 10


def format_axis_label(quantity: str, unit: str) -> str:
    return escape_label(f"{quantity} ({unit or RECORDED_UNIT})")


def label_axes(ax: Axes, title: str, xlabel: str, ylabel: str) -> Axes:
    """Label the axes, and add a legend of any labelled curves in a band above the data."""
    ax.set_title(escape_label(title), fontsize="medium")
    ax.set(xlabel=xlabel, ylabel=ylabel)
    if ax.get_legend_handles_labels()[1]:
        add_legend_in_headroom(ax)
    return ax


def _build_count_axes(ax: Axes | None) -> Axes:
    ax = styled_axes(ax)
    set_integer_ticks(ax.xaxis)
    return ax


def plot_states(states: Array, first_step: int, names: Sequence[str], unit: str, ax: Axes | None) -> Axes:
    ax, steps = _build_count_axes(ax), first_step + np.arange(len(states))
    for colour, node in zip(COLOURS, select_even_indices(len(names), _MAX_TRACES), strict=False):
        ax.plot(steps, states[:, node], color=colour, linewidth=0.8, label=escape_label(names[node][-24:]))
    return label_axes(ax, "States", "step", format_axis_label("state", unit))


def plot_predictions(
    predictions: Array, targets: Array, first_step: int, title: str, ax: Axes | None
) -> Axes:
    ax, steps = _build_count_axes(ax), first_step + np.arange(len(targets))[:PLOTTED_STEPS]
    ax.plot(steps, targets[:PLOTTED_STEPS], color="black", linewidth=0.9, label="target")
    ax.plot(steps, predictions[:PLOTTED_STEPS], color=COLOURS[1], linewidth=0.9, label="prediction")
    return label_axes(ax, title, "step", "output (units of the target)")


def plot_scores(scores: Mapping[str, Mapping[str, Interval]], ax: Axes | None) -> Axes:
    """Draw scores[task][readout], which are NMSE values."""
    ax, names = styled_axes(ax), list(dict.fromkeys(name for entry in scores.values() for name in entry))
    for index, name in enumerate(names):
        points = [(x, entry[name]) for x, entry in enumerate(scores.values()) if name in entry]
        positions = [x + 0.6 * (index + 0.5) / len(names) - 0.3 for x, _ in points]
        # An exact fit would stretch the logarithmic axis over many empty decades.
        value, low, high = np.clip([(s.value, s.low, s.high) for _, s in points], 1e-5, 1e5).T
        style = {"color": COLOURS[index], "label": name, "markersize": 4}
        ax.errorbar(positions, value, (value - low, high - value), fmt="o", **style)  # type: ignore[arg-type]
    ax.set_xticks(range(len(scores)), [escape_label(format_name(task)) for task in scores], fontsize="small")
    ax.set_yscale("log")
    return label_axes(ax, "Test error, with 95% intervals", "task", "NMSE")


def plot_memory_curve(curve: Array, input_curve: Array, ax: Axes | None) -> Axes:
    ax, count = _build_count_axes(ax), max(_MIN_DELAYS, len(np.trim_zeros(curve, "b")) + 2)
    ax.plot(curve[:count], color=COLOURS[0], marker=".", label="states")
    ax.plot(input_curve[:count], color="black", linestyle="--", linewidth=1, label="input alone")
    return label_axes(ax, "Memory curve", "delay (steps)", "capacity (squared correlation)")


def plot_degrees(by_degree: Mapping[int, float], rank: int, ax: Axes | None) -> Axes:
    ax = _build_count_axes(ax)
    ax.bar(list(by_degree), list(by_degree.values()), color=COLOURS[0], width=0.6, zorder=2)
    title = f"Capacity {sum(by_degree.values()):.3g} of at most {rank:,}"
    return label_axes(ax, title, "polynomial degree", "capacity")


def plot_singular_values(kernel: Array, residual: Array, threshold: float, ax: Axes | None) -> Axes:
    ax, ranks = _build_count_axes(ax), 1 + np.arange(len(kernel))
    ax.semilogy(ranks, kernel, color=COLOURS[0], marker=".", label="kernel")
    ax.semilogy(ranks, residual.clip(1e-4 * threshold), color=COLOURS[1], marker=".", label="generalisation")
    ax.axhline(threshold, color="black", linestyle="--", linewidth=1, label="threshold")
    return label_axes(ax, "Rank", "component", "singular value / largest")


def plot_snr(snr_db: Array, title: str, ax: Axes | None) -> Axes:
    ax = _build_count_axes(ax)
    ax.plot(np.where(np.isfinite(snr_db), snr_db, np.nan), ".", color=COLOURS[0])
    return label_axes(ax, title, "node index", "SNR (dB)")
