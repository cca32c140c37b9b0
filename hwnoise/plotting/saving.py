"""Off-screen figures, and figure files with a set size, resolution and embedded fonts."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

from hwnoise.core.errors import InputError
from hwnoise.plotting.layout import FixedWidthFigure, wrap_labels
from hwnoise.plotting.options import FIGURE_FORMATS, FigureOptions, FigureSize
from hwnoise.runfile.result import Result
from hwnoise.runfile.storage import create_file_atomically, validate_suffix

_NATURAL_SIZE = (7.0, 4.2)
_SCREEN_DPI, _PRINT_DPI = 130, 300
_MAX_PIXELS = 2 * 10**8
# Publishers reject the default Type 3 fonts; 42 is TrueType. A tight box would change the size.
_FILE_STYLE: dict[Any, Any] = {"pdf.fonttype": 42, "ps.fonttype": 42, "savefig.bbox": None}
_PRINT_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": "medium",
    "figure.titlesize": "medium",
    "legend.fontsize": "small",
    "legend.handlelength": 1.5,
    "legend.columnspacing": 1.0,
    "legend.labelspacing": 0.3,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
}
_BAND_ZORDER = 1.2
"""Above translucent bands, and below the axes' text, grid and curves."""


def build_figure(draw: Callable[[Figure], object], width: float | None = None) -> Figure:
    """Return an off-screen figure that `draw` has filled, at its natural size or `width` inches wide."""
    padding = 0.08 if width is None else 0.04
    layout = ConstrainedLayoutEngine(w_pad=padding, h_pad=padding)
    if width is None:
        figure = Figure(_NATURAL_SIZE, layout=layout)
    else:
        figure = FixedWidthFigure((width, max(0.6 * width, min(0.75 * width, 3))), layout=layout)
    draw(figure)
    if not figure.axes:
        figure.set_figheight(1.0)
        figure.text(0.5, 0.3, "No data to plot yet.", ha="center")
    return figure


def build_screen_figure(result: Result, dpi: int) -> Figure:
    """Return the figure of `result` with its layout fixed for `dpi`, so that saving does not repeat it."""
    figure = build_figure(result.draw)
    figure.set_dpi(dpi)
    if wrap_labels(figure):
        figure.draw_without_rendering()
    with matplotlib.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)  # None selects the engine of these two parameters
    return figure


def save_figure(
    source: Result | Axes | Figure | Callable[[Figure], object],
    path: str | os.PathLike[str],
    *,
    size: FigureSize = None,
    dpi: int | None = None,
    overwrite: bool = False,
) -> None:
    """Save a figure as PNG, SVG, PDF, EPS or PS. The last three embed TrueType fonts.

    Parameters
    ----------
    source : Result, Axes, Figure or callable
        A result, whose panels are all drawn; the axes that `plot` returned, or their figure, which is left as
        it was; or a function that draws on an empty figure.
    path : str or path-like
        The new file. Its suffix selects the format.
    size : str, float or (float, float), optional
        The width, or the width and the height: a string with the unit mm, cm or in, such as "86mm" or
        "7x4in", or numbers in inches. A result is then drawn with 8 pt text, and with as many columns of
        panels as fit. By default, the figure has a size for the screen.
    dpi : int, optional
        Dots per inch, from 30 to 2400, of a PNG file and of the images in a vector file. The default is 300,
        or 130 for a PNG file without `size`.
    overwrite : bool, default False
        Whether to replace an existing file.

    Raises
    ------
    InputError
        If `source`, `size`, `dpi` or the suffix of `path` is invalid.
    RunFileError
        If `path` exists and `overwrite` is false, or it cannot be written.

    Examples
    --------
    >>> import hwnoise as hw
    >>> run = hw.esn_noise_study(hw.open_device("tanh", d_a=1e-4, seed=1), neurons=10, steps=50)
    >>> hw.save_figure(run, "noise.pdf", size="86mm")
    """
    options, output_path = FigureOptions.parse(size, dpi), validate_suffix(path, *FIGURE_FORMATS)
    file_format = output_path.suffix[1:].lower()
    resolution = options.dpi or (_SCREEN_DPI if size is None and file_format == "png" else _PRINT_DPI)
    with (
        create_file_atomically(output_path, overwrite) as temporary_path,
        matplotlib.rc_context(_FILE_STYLE),
        _prepare_figure(source, options) as figure,
    ):
        if (pixel_count := figure.get_size_inches().prod() * resolution**2) > _MAX_PIXELS:
            raise InputError(
                f"dpi={resolution} gives {pixel_count:,.0f} pixels, but the limit is {_MAX_PIXELS:,}."
            )
        wrap_labels(figure)
        if file_format in ("eps", "ps"):  # PostScript has no transparency
            for ax in figure.axes:
                ax.set_rasterization_zorder(_BAND_ZORDER)
        figure.savefig(temporary_path, format=file_format, dpi=resolution)


@contextlib.contextmanager
def _prepare_figure(source: object, options: FigureOptions) -> Iterator[Figure]:
    """Yield the figure of `source` at the size in `options`. An existing figure is restored afterwards."""
    figure = source.get_figure(root=True) if isinstance(source, Axes) else source
    with contextlib.ExitStack() as stack:
        if isinstance(figure, Figure):
            stack.callback(
                figure.set_size_inches, figure.get_figwidth(), figure.get_figheight(), forward=False
            )
            for text in figure.findobj(Text):
                stack.callback(text.set_text, text.get_text())
            for ax in figure.axes:
                stack.callback(ax.set_rasterization_zorder, ax.get_rasterization_zorder())
            if figure.get_layout_engine() is None and options.width:  # fixed margins would clip the labels
                figure.set_layout_engine("tight")
                stack.callback(figure.subplots_adjust, **figure.subplotpars.to_dict())
                stack.callback(figure.set_layout_engine, None)
        elif callable(draw := source.draw if isinstance(source, Result) else source):
            stack.enter_context(matplotlib.rc_context(_PRINT_STYLE if options.width else {}))
            figure = build_figure(draw, options.width)
        else:
            raise InputError(
                f"source must be a result, or the axes that its plot() returned, not {type(source).__name__}."
            )
        if options.width:
            height = options.height or figure.get_figheight() * options.width / figure.get_figwidth()
            figure.set_size_inches(options.width, height, forward=False)
        yield figure
