"""The panels of the task figures."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hwnoise.core.types import Array
from hwnoise.plotting.layout import add_panels
from hwnoise.plotting.style import COLOURS, escape_label, set_integer_ticks, styled_axes

_MAX_ANNOTATED_CLASSES, _MAX_LABELLED_CLASSES = 12, 40


def draw_panels(figure: Figure, panels: Sequence[Callable[[Axes], Axes]], title: str) -> None:
    """Draw `panels` in two columns. With an odd count, the first panel spans both."""
    if len(panels) == 1:
        panels[0](figure.subplots())
        return
    axes = add_panels(figure, len(panels), 2, (5.0, 3.0), widen_first=True)
    for plot_panel, ax in zip(panels, axes, strict=True):
        plot_panel(ax).set_title("")
    figure.suptitle(escape_label(title), fontsize="medium")


def plot_predictions(
    ax: Axes | None, times: Array, predictions: Array, targets: Array, x_label: str, y_label: str
) -> Axes:
    ax = styled_axes(ax)
    ax.plot(times, targets, color="black", linewidth=1, label="target")
    ax.plot(times, predictions, color=COLOURS[1], linewidth=1, label="prediction")
    ax.set(xlabel=x_label, ylabel=escape_label(y_label))
    add_legend_above(ax)
    return ax


def add_legend_above(ax: Axes, column_count: int = 3) -> None:
    ax.legend(frameon=False, ncols=column_count, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)


def plot_memory_curves(ax: Axes | None, curves: Mapping[str, Array]) -> Axes:
    ax = styled_axes(ax)
    for (name, curve), colour, line_style in zip(curves.items(), COLOURS, ("-", "--"), strict=False):
        ax.plot(np.arange(1, len(curve) + 1), curve, line_style, color=colour, label=name)
    set_integer_ticks(ax.xaxis)
    ax.set(xlabel="delay (steps)", ylabel="memory (squared correlation)", ylim=(-0.03, 1.03))
    add_legend_above(ax)
    return ax


def plot_states(ax: Axes | None, states: Array) -> Axes:
    """Draw states[step, node] relative to each node's mean, whose spread would otherwise hide the signal."""
    ax = styled_axes(ax)
    if states.size:
        deviations = (states - states.mean(axis=0)).T
        limit = np.quantile(np.abs(deviations), 0.99) or 1.0
        image = ax.imshow(
            deviations, "RdBu_r", aspect="auto", interpolation="nearest", vmin=-limit, vmax=limit
        )
        ax.figure.colorbar(image, ax=ax, label="state - mean (state units)")
    ax.grid(False)
    set_integer_ticks(ax.xaxis, ax.yaxis)
    ax.set(xlabel="step after the washout", ylabel="node index")
    return ax


def plot_confusion_matrix(ax: Axes | None, counts: Array, labels: Sequence[str], quantity: str) -> Axes:
    """Draw counts[true, predicted], coloured by the fraction of each row."""
    ax = styled_axes(ax)
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
    image = ax.imshow(fractions, "Blues", aspect="auto", interpolation="nearest", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label=f"fraction of the true {quantity}")
    if len(labels) <= _MAX_LABELLED_CLASSES:
        texts = [escape_label(label) for label in labels]
        ax.set_xticks(range(len(texts)), texts, rotation=90 if sum(map(len, texts)) > 36 else 0)
        ax.set_yticks(range(len(texts)), texts)
    if len(labels) <= _MAX_ANNOTATED_CLASSES:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if fractions[row, column] > 0.6 else "black"
            ax.text(column, row, str(count), ha="center", va="center", color=colour, fontsize="small")
    ax.grid(False)
    ax.set(xlabel=f"predicted {quantity}", ylabel=f"true {quantity}")
    return ax
