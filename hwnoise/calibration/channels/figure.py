"""The figure of a channel calibration: curves, the variance law, and maps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hwnoise.calibration.channels.estimates import MAP_LABELS
from hwnoise.calibration.channels.fit import ChannelFit
from hwnoise.core.intervals import Interval, describe_variance
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.physics.white_noise import LAW_TERMS
from hwnoise.plotting.labels import append_unit, format_quantity, square_unit
from hwnoise.plotting.layout import add_panels
from hwnoise.plotting.style import COLOURS, escape_label, set_integer_ticks, styled_axes
from hwnoise.runfile.tables import select_even_indices

_PLOTTED_CHANNELS = 48
_PANELS = ("span", "half_drive", "d_a", "d_s", "d_m", "common_fraction", "crosstalk")


def _get_units(settings: Mapping[str, Any]) -> list[str]:
    return [escape_label(settings.get(f"{name}_unit") or "normalised") for name in ("drive", "response")]


def plot_map(
    ax: Axes | None,
    maps: Mapping[str, Array],
    quantity: str,
    shape: tuple[int, ...],
    settings: Mapping[str, Any],
    estimates: Mapping[str, Interval],
) -> Axes:
    """Draw an image, or one point per channel if `shape` has one axis. Crosses mark the dead channels."""
    if quantity not in maps:
        raise build_unknown_name_error("quantity", quantity, maps)
    ax, values, dead = styled_axes(ax), maps[quantity], np.flatnonzero(maps["dead"] == 1)
    drive_unit, unit = _get_units(settings)
    units = {"span": unit, "dark": unit, "d_s": unit, "d_a": square_unit(unit), "half_drive": drive_unit}
    name = format_quantity(quantity) if quantity in LAW_TERMS else MAP_LABELS[quantity]
    label = append_unit(name, units.get(quantity, ""))
    set_integer_ticks(ax.xaxis)
    if len(shape) == 1:
        ax.plot(values, ".", color=COLOURS[0])
        ax.plot(dead, values[dead], "x", color=COLOURS[1])
        ax.set(xlabel="channel", ylabel=label)
        return ax
    ax.grid(False)
    set_integer_ticks(ax.yaxis)
    ax.set(xlabel="column", ylabel="row")
    image = ax.imshow(values.reshape(shape), interpolation="nearest", aspect="auto")
    ax.plot(dead % shape[1], dead // shape[1], "x", color=COLOURS[1], markersize=4)
    if np.isnan(values).all() or not np.ptp(values):
        ax.set_title(label, fontsize="medium")
        image.set_visible(False)
        is_bound = quantity in estimates and estimates[quantity].low == 0
        value = describe_variance(estimates[quantity]) if is_bound else f"{values[0]:.3g}"
        text = "not measured" if np.isnan(values[0]) else f"{value} in all channels"
        ax.text(0.5, 0.5, text, ha="center", transform=ax.transAxes, backgroundcolor="white")
    else:
        ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def draw_panels(
    figure: Figure,
    fit: ChannelFit,
    maps: Mapping[str, Array],
    shape: tuple[int, ...],
    settings: Mapping[str, Any],
    estimates: Mapping[str, Interval],
    title: str,
) -> None:
    figure.suptitle(escape_label(title), fontsize="medium")
    curve_ax, law_ax, *map_axes = add_panels(figure, 2 + len(_PANELS), 3, (4.0, 3.1))
    drive_unit, unit = _get_units(settings)
    channels = select_even_indices(len(fit.dark), _PLOTTED_CHANNELS)
    styled_axes(curve_ax).plot(fit.drives, fit.cells.mean[:, channels], color=COLOURS[0], lw=0.5)
    curve_ax.set(xlabel=f"drive ({drive_unit})", ylabel=f"mean reading ({unit})")
    curve_ax.set_title(f"{len(channels)} of {len(fit.dark):,} channels", fontsize="medium")
    signal = fit.signal[:, channels].ravel()
    for index, (label, variance) in enumerate(
        {"measured": fit.cells.variance, "model": fit.total_variance}.items()
    ):
        styled_axes(law_ax).plot(
            signal, variance[:, channels].ravel(), ".", ms=2, c=COLOURS[index], label=label
        )
    law_ax.set(xlabel=f"signal ({unit})", ylabel=f"variance ({square_unit(unit)})")
    law_ax.ticklabel_format(axis="y", scilimits=(-2, 4))
    law_ax.legend(markerscale=4, frameon=False)
    for ax, quantity in zip(map_axes, _PANELS, strict=True):
        plot_map(ax, maps, quantity, shape, settings, estimates)
