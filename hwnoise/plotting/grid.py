"""Plots of a labelled N-dimensional array: curves if there are few series, and otherwise a heat map."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.plotting.labels import append_unit, format_quantity, format_symbol, format_unit, format_value
from hwnoise.plotting.layout import add_legend_outside
from hwnoise.plotting.style import COLOURS, escape_label, plot_line_with_band, set_integer_ticks, styled_axes
from hwnoise.runfile.tables import format_label

_MAX_MARKERS = 40
_MAX_TICKS = 24
_REPLICATE_DIMS = ("seed", "device.seed", "result_seed", "trial")


def list_free_dims(labels: Mapping[str, Array], selection: Mapping[str, Any]) -> list[str]:
    """Return the dimensions to plot. A numeric one comes first, for the x axis."""
    varying_dims = [dim for dim in labels if dim not in selection and len(labels[dim]) > 1]
    free_dims = [dim for dim in varying_dims if dim not in _REPLICATE_DIMS] or varying_dims or list(labels)
    x_dim = next((dim for dim in free_dims if _is_numeric(labels[dim])), free_dims[0])
    return [x_dim, *(dim for dim in free_dims if dim != x_dim)]


def plot_grid(
    ax: Axes | None,
    arrays: Sequence[Array],
    labels: Mapping[str, Array],
    caption: str,
    units: Mapping[str, str],
    source: str,
    x_dim: str | None,
    selection: Mapping[str, Any],
) -> Axes:
    """Plot two dimensions of `arrays`: the values, optionally followed by their lower and upper bounds.

    Seeds and trials are pooled. Other dimensions are fixed at their label in `selection` or at a default, and
    the title lists them. `caption` is mathtext, and `units` has the unit of each dimension.
    """
    if unknown_dims := [dim for dim in (*selection, x_dim) if dim and dim not in labels]:
        raise build_unknown_name_error("dimension", unknown_dims[0], labels)
    free_dims = list_free_dims(labels, selection)
    x_dim = x_dim or free_dims[0]
    series_dim = next((dim for dim in free_dims if dim != x_dim and dim not in selection), None)
    other_dims = [dim for dim in labels if dim not in (x_dim, series_dim)]
    replicate_dims = [dim for dim in other_dims if dim in _REPLICATE_DIMS and len(labels[dim]) > 1]
    pooled_dims = [dim for dim in replicate_dims if dim not in selection]
    fixed = {dim: _find_index(dim, labels[dim], selection) for dim in other_dims if dim not in pooled_dims}
    series_labels = labels[series_dim] if series_dim else np.array([""])

    # Each array becomes [replicate, series, x].
    axis_order = [list(labels).index(dim) for dim in (*fixed, *pooled_dims, series_dim, x_dim) if dim]
    x_order = _compute_order(labels[x_dim])
    shape, index = (-1, len(series_labels), len(x_order)), tuple(fixed.values())
    stacks = [array.transpose(axis_order)[index].reshape(shape)[..., x_order] for array in arrays]
    planes = [stack[0] for stack in stacks]
    if pooled_dims:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a point may be all NaN
            planes = [reduce(stacks[0], axis=0) for reduce in (np.nanmedian, np.nanmin, np.nanmax)]

    ax = styled_axes(ax)
    x = _configure_axis(ax.xaxis, x_dim, units[x_dim], labels[x_dim][x_order])
    if series_dim is None or len(series_labels) <= len(COLOURS):
        texts = [_format_coordinate(series_dim or "", label) for label in series_labels.tolist()]
        _plot_series(ax, x, planes, texts, as_lines=_is_numeric(labels[x_dim]))
        ax.set_ylabel(caption)
        if _is_wide_range(planes[0]):
            ax.set_yscale("log")
        elif ax.get_yscale() == "linear":
            ax.ticklabel_format(axis="y", scilimits=(-3, 4))
        if series_dim is not None:
            title = append_unit(format_symbol(series_dim), format_unit(series_dim, units[series_dim]), "\n")
            add_legend_outside(ax, title=title)
    else:
        y_order = _compute_order(series_labels)
        y = _configure_axis(ax.yaxis, series_dim, units[series_dim], series_labels[y_order])
        norm = LogNorm() if _is_wide_range(planes[0]) else None
        edges = _compute_edges(x, ax.xaxis), _compute_edges(y, ax.yaxis)
        ax.grid(False)
        mesh = ax.pcolormesh(*edges, planes[0][y_order], cmap="viridis", norm=norm, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label=caption)
    conditions = [_format_condition(dim, labels[dim][index], units[dim]) for dim, index in fixed.items()]
    if pooled_dims:
        conditions.append(f"median and range over {' and '.join(map(format_quantity, pooled_dims))}")
    ax.set_title("\n".join(filter(None, [escape_label(source), ", ".join(conditions)])), fontsize="medium")
    return ax


def _format_coordinate(dim: str, label: Any) -> str:
    return format_value(dim, format_label(label))


def _format_condition(dim: str, label: Any, unit: str) -> str:
    unit = "" if isinstance(label, str) else format_unit(dim, unit)
    return f"{format_symbol(dim)} = {_format_coordinate(dim, label)} {unit}".rstrip()


def _plot_series(ax: Axes, x: Array, planes: list[Array], labels: list[str], *, as_lines: bool) -> None:
    for index, label in enumerate(labels):
        value, *bounds = (plane[index] for plane in planes)
        low, high = bounds or (value, value)
        if as_lines:
            plot_line_with_band(ax, x, value, low, high, label="", index=index)
            ax.lines[-1].set_label(label)
            if len(x) <= _MAX_MARKERS:
                ax.lines[-1].set(marker="o", markersize=3.5)
        else:
            shifted_x = x + 0.6 * (index - (len(labels) - 1) / 2) / len(labels)
            ax.vlines(shifted_x, low, high, color=COLOURS[index])
            ax.plot(shifted_x, value, "o", color=COLOURS[index], label=label)


def _is_numeric(labels: Array) -> bool:
    return labels.dtype.kind in "iuf"


def _compute_order(labels: Array) -> Array:
    return np.argsort(labels) if _is_numeric(labels) else np.arange(len(labels))


def _find_index(dim: str, labels: Array, selection: Mapping[str, Any]) -> int:
    if dim not in selection:
        # A factor of 1 is the unscaled device. In other dimensions the last value usually has most effect.
        is_factor = dim == "factor" and _is_numeric(labels)
        return int(np.abs(labels - 1).argmin()) if is_factor else len(labels) - 1
    value = selection[dim]
    is_number = _is_numeric(labels) and not isinstance(value, str)
    matches = np.isclose(labels, value, atol=0) if is_number else labels.astype(str) == str(value)
    if not matches.any():
        raise InputError(f"{dim} has no value {value!r}; its values range from {labels[0]} to {labels[-1]}.")
    return int(matches.argmax())


def _is_wide_range(values: Array) -> bool:
    """Return whether the finite `values` are positive and span enough decades for a log scale."""
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() > 0 and finite.max() > 30 * finite.min())


def _configure_axis(axis: Any, dim: str, unit: str, labels: Array) -> Array:
    """Set the caption, ticks and scale of `axis`, and return the coordinates of `labels` on it."""
    axis.set_label_text(append_unit(format_quantity(dim), format_unit(dim, unit)))
    if not _is_numeric(labels):
        positions, stride = np.arange(len(labels)), math.ceil(len(labels) / _MAX_TICKS)
        texts = [format_value(dim, str(label)) for label in labels[::stride]]
        is_crowded = axis.axis_name == "x" and sum(map(len, texts)) > 9 * _get_width(axis.axes)
        style = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        axis.set_ticks(positions[::stride], texts, **style)
        axis.axes.set(**{f"{axis.axis_name}lim": (-0.5, len(labels) - 0.5)})
        return positions
    # A median far below the maximum indicates geometric spacing.
    nonzero = labels[labels != 0]
    if _is_wide_range(nonzero) and (len(nonzero) < 3 or np.median(nonzero) < nonzero.max() / 3):
        set_scale = getattr(axis.axes, f"set_{axis.axis_name}scale")
        if len(nonzero) == len(labels):
            set_scale("log")
        else:
            set_scale("symlog", linthresh=10 ** np.floor(np.log10(nonzero.min())))
    elif labels.dtype.kind != "f":
        set_integer_ticks(axis)
    else:
        axis.axes.ticklabel_format(axis=axis.axis_name, scilimits=(-3, 4))
    return labels


def _get_width(ax: Axes) -> float:
    return float(ax.bbox.width / ax.figure.dpi)


def _compute_edges(centres: Array, axis: Any) -> Array:
    """Return cell edges that are midway between `centres` on the scale of `axis`."""
    transform = axis.get_transform()
    scaled = transform.transform(centres.astype(float))
    half_widths = np.diff(scaled) / 2 if len(scaled) > 1 else np.array([0.5])
    edges = np.r_[scaled[0] - half_widths[0], scaled + np.r_[half_widths, half_widths[-1]][: len(scaled)]]
    return np.asarray(transform.inverted().transform(edges))
