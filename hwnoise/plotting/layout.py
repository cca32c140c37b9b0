"""The arrangement of panels and labels, for a figure's natural size or for a width that the user sets."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.transforms import offset_copy

_MIN_PANEL_INCHES = 2.2
"""The narrowest panel that holds its labels and a legend in the font of a `FixedWidthFigure`."""
_MAX_PANEL_ASPECT = 0.85
_TITLE_INCHES = 0.3
_X_LABEL_POINTS = 28
_WORD = re.compile(r"(?:(?<!\\)\$[^$]*\$|\S)+")
"""A run of non-space characters and mathtext."""


class FixedWidthFigure(Figure):
    """A figure whose width the user has set. Its panels are rearranged to fit that width."""


def resize_figure(figure: Figure, width: float, height: float) -> None:
    """Set the natural size in inches. A `FixedWidthFigure` keeps its width."""
    figure.set_size_inches(figure.get_figwidth() if isinstance(figure, FixedWidthFigure) else width, height)


def add_panels(
    figure: Figure,
    count: int,
    max_columns: int,
    panel_size: tuple[float, float],
    *,
    widen_first: bool = False,
) -> list[Axes]:
    """Size `figure` for `count` panels of `panel_size` inches, and return their axes row by row.

    With `widen_first`, the first panel takes the cells that an incomplete row would leave empty.
    """
    column_count, (width, height) = max(1, min(count, max_columns)), panel_size
    if isinstance(figure, FixedWidthFigure):
        column_count = max(1, min(column_count, int(figure.get_figwidth() / _MIN_PANEL_INCHES)))
        width = figure.get_figwidth() / column_count
        # A single column of many panels must still fit on a page.
        height = width * min(height / panel_size[0], 0.55 if column_count == 1 < count else _MAX_PANEL_ASPECT)
    row_count = max(1, math.ceil(count / column_count))
    figure.set_size_inches(width * column_count, height * row_count + _TITLE_INCHES)
    grid, offset = figure.add_gridspec(row_count, column_count), -count % column_count * widen_first
    cells = [grid[index + offset] if index else grid[0, : offset + 1] for index in range(count)]
    return [figure.add_subplot(cell) for cell in cells]


def add_legend_outside(ax: Axes, **style: Any) -> None:
    """Add a legend on the right of `ax`, or below it if it would take a third of a `FixedWidthFigure`."""
    figure = ax.figure
    extent = ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), **style).get_window_extent()
    if isinstance(figure, FixedWidthFigure) and extent.width > figure.bbox.width / 3:
        below_label = offset_copy(ax.transAxes, figure, y=-_X_LABEL_POINTS, units="points")
        ax.legend(
            frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below_label, **style
        )
        figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)


def add_legend_in_headroom(ax: Axes) -> None:
    """Extend the y axis, and put a legend with as many columns as fit in the space above the data."""
    for column_count in (3, 2, 1):
        legend = ax.legend(frameon=False, fontsize="small", loc="upper right", ncols=column_count)
        # The layout has not yet made room for the labels, so the axes will be smaller.
        if (extent := legend.get_window_extent()).width < 0.85 * ax.bbox.width:
            break
    fraction, scale = min(0.5, 1.2 * extent.height / ax.bbox.height), ax.yaxis.get_transform()
    bottom, top = scale.transform(np.array(ax.get_ylim()))
    ax.set_ylim(top=scale.inverted().transform(np.array([bottom + (top - bottom) / (1 - fraction)]))[0])


def wrap_labels(figure: Figure) -> bool:
    """Break titles and axis labels that are longer than their axes into lines. Return whether any was."""
    figure.draw_without_rendering()
    has_changes = False
    for text, max_length in _list_labels(figure):
        if _measure_length(text) > max_length:
            lines = text.get_text().split("\n")
            text.set_text("\n".join(part for line in lines for part in _wrap_line(text, line, max_length)))
            has_changes = True
    return has_changes


def _list_labels(figure: Figure) -> Iterator[tuple[Text, float]]:
    """Yield each label with the length available to it, in pixels."""
    for text in figure.texts:
        yield text, 0.96 * figure.bbox.width
    for ax in figure.axes:
        # A centred label may extend a little beyond its axes, over the margins of their tick labels.
        width, height = 1.1 * ax.bbox.width, 1.15 * ax.bbox.height
        children: list[Any] = ax.get_children()
        titles = [text for text in children if isinstance(text, Text) and text not in ax.texts]
        yield from ((text, width) for text in (*titles, ax.xaxis.label))
        yield ax.yaxis.label, height


def _measure_length(text: Text) -> float:
    extent = text.get_window_extent()
    return extent.height if text.get_rotation() % 180 == 90 else extent.width


def _wrap_line(text: Text, line: str, max_length: float) -> list[str]:
    """Return `line` as lines of at most `max_length` pixels. It is measured as the content of `text`."""
    lines: list[str] = []
    for word in _WORD.findall(line):
        text.set_text(extended := " ".join([*lines[-1:], word]))
        if lines and _measure_length(text) <= max_length:
            lines[-1] = extended
        else:
            lines.append(word)
    return lines
