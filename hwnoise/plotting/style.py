"""The common style of all figures."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from hwnoise.core.formatting import replace_control_characters

# The Okabe-Ito palette, which remains distinguishable with the common types of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_COLUMNS = 100


def styled_axes(ax: Axes | None) -> Axes:
    """Apply the common style to `ax`, or to new pyplot axes if it is None, and return the axes."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(layout="constrained").subplots()
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="0.92", linewidth=0.5)  # PostScript has no alpha
    return ax


def escape_label(text: str) -> str:
    """Escape `text`, so that matplotlib neither parses it as mathtext nor omits it from a legend."""
    lines = map(replace_control_characters, text.split("\n"))
    # A longer line would shrink the axes to zero size.
    text = "\n".join(line if len(line) <= _MAX_COLUMNS else f"{line[:40]}...{line[-40:]}" for line in lines)
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def plot_line_with_band(
    ax: Axes, x: ArrayLike, value: ArrayLike, low: ArrayLike, high: ArrayLike, *, label: str, index: int = 0
) -> None:
    """Plot a curve and its interval in the colour of series `index`. `label` is plain text."""
    colour = COLOURS[index % len(COLOURS)]
    ax.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
    line_style = _LINE_STYLES[index // len(COLOURS) % len(_LINE_STYLES)]
    # A single point is invisible without a marker.
    marker = "o" if np.count_nonzero(np.isfinite(value)) == 1 else ""
    ax.plot(x, value, color=colour, linestyle=line_style, marker=marker, label=escape_label(label))


def set_integer_ticks(*axes: Axis) -> None:
    """Put ticks only at integers, on axes that show an index or a count."""
    for axis in axes:
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
