"""A calibration's figure: the fits, their residuals, the spectrum and the synapse errors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from hwnoise.calibration.fitting.error_table import ErrorTable
from hwnoise.calibration.fitting.neuron_fit import NeuronFit
from hwnoise.calibration.fitting.spectrum import Spectrum
from hwnoise.calibration.fitting.variance_law import MAX_MISFIT
from hwnoise.calibration.results.quantities import Units
from hwnoise.core.intervals import Z95
from hwnoise.core.types import Array
from hwnoise.core.variance_bounds import compute_variance_bounds
from hwnoise.plotting.labels import format_name, square_unit
from hwnoise.plotting.layout import add_panels
from hwnoise.plotting.style import COLOURS, escape_label, plot_line_with_band, styled_axes
from hwnoise.runfile.tables import select_even_indices

type Panel = Callable[[Axes], None]

_POINT_STYLE: dict[str, Any] = {"fmt": "o", "markersize": 3, "linewidth": 0.8, "color": COLOURS[0]}
_MAX_CURVES = 6


def list_panels(fit: NeuronFit | None, table: ErrorTable | None, units: Units, time_unit: str) -> list[Panel]:
    """Return a drawing function for each panel that has data, the main panel first."""
    drive_unit, unit = (
        escape_label("as read" if scale.unit == "1" else scale.unit)
        if units.are_readings_physical
        else "normalised"
        for scale in (units.drive, units.response)
    )
    panels: list[Panel] = []
    if fit:
        panels += [partial(plot, fit, unit) for plot in (_plot_law, _plot_residuals)]
        panels.append(partial(_plot_transfer, fit, drive_unit, unit))
        if fit.spectrum:
            panels += [partial(plot, fit.spectrum, unit, time_unit) for plot in (_plot_spectrum, _plot_allan)]
    return [*panels, partial(_plot_synapses, table)] if table else panels


def plot_first_panel(panels: list[Panel], ax: Axes | None) -> Axes:
    ax = styled_axes(ax)
    ax.ticklabel_format(scilimits=(-2, 4))
    if panels:
        panels[0](ax)
        ax.title.set_fontsize("medium")
    return ax


def draw_panels(panels: list[Panel], figure: Figure, title: str) -> None:
    panel_size = (3.9, 3.3) if len(panels) > 1 else (7.0, 3.9)
    for panel, ax in zip(panels, add_panels(figure, len(panels), 3, panel_size), strict=True):
        plot_first_panel([panel], ax)
    figure.suptitle(escape_label(title), fontsize="medium")


def _compute_relative_errors(dof: Array) -> Array:
    """Return the lower and upper 95% error bars of a variance as fractions of it."""
    factor = np.exp(Z95 * np.sqrt(2 / dof))
    return np.array([1 - 1 / factor, factor - 1])


def _plot_law(fit: NeuronFit, unit: str, ax: Axes) -> None:
    levels, excluded = fit.levels.select_for_fit(), fit.levels[~fit.levels.used & (fit.levels.count > 1)]
    x, order = levels.mean - fit.dark.value, np.argsort(levels.mean)
    errors = levels.variance * _compute_relative_errors(levels.dof)
    ax.errorbar(x, levels.variance, errors, label="measured, 95%", **_POINT_STYLE)
    ax.plot(x[order], fit.law.fitted[order], color=COLOURS[1], label=f"law: {fit.law.verdict}", zorder=3)
    if fit.floor and fit.floor.low > 0:
        ax.axhline(fit.floor.value * fit.meter_gain, color=COLOURS[2], linestyle=":", label="meter floor")
    if not fit.law.fits:
        ax.set_yscale("log")
    if len(excluded):
        ax.plot(excluded.mean - fit.dark.value, excluded.variance, "x", color="grey", label="excluded")
    ax.set(
        xlabel=f"response above dark $x$ ({unit})",
        ylabel=f"variance ({square_unit(unit)})",
        title="Noise law",
    )
    # Matplotlib's "best" location ignores error bars.
    ax.legend(frameon=False, loc="upper left" if fit.law.fits and x.min() > -x.max() / 4 else "best")


def _plot_residuals(fit: NeuronFit, unit: str, ax: Axes) -> None:
    levels, title = fit.levels.select_for_fit(), f"Misfit beyond sampling error: {fit.law.misfit:.1%}"
    ratio = levels.variance / fit.law.fitted
    limit, label = 100 * MAX_MISFIT, f"tolerated rms misfit, {MAX_MISFIT:.0%}"
    ax.axhspan(-limit, limit, color=COLOURS[1], alpha=0.12, linewidth=0, label=label)
    ax.axhline(0, color=COLOURS[1], linewidth=0.8)
    errors = 100 * ratio * _compute_relative_errors(levels.dof).clip(max=3)
    ax.errorbar(levels.mean - fit.dark.value, 100 * (ratio - 1), errors, **_POINT_STYLE)
    ax.set(xlabel=f"response above dark $x$ ({unit})", ylabel="relative residual (%)", title=title)
    # The margin keeps the legend clear of the error bars.
    bottom, top = ax.get_ylim()
    ax.set_ylim(top=top + 0.15 * (top - bottom))
    ax.legend(frameon=False, loc="upper left", fontsize="small")


def _plot_transfer(fit: NeuronFit, drive_unit: str, unit: str, ax: Axes) -> None:
    levels = fit.transfer.levels
    excluded = fit.levels[~np.isin(fit.levels.drive, levels.drive) & (fit.levels.count > 0)]
    ax.errorbar(levels.drive, levels.mean, Z95 * levels.mean_error, **_POINT_STYLE)
    ax.plot(excluded.drive, excluded.mean, "x", color="grey")
    drives = np.linspace(levels.drive[0], levels.drive[-1], 400)
    ax.plot(drives, fit.transfer(drives), color=COLOURS[1], zorder=3)
    ax.set(
        xlabel=f"drive ({drive_unit})",
        ylabel=f"response ({unit})",
        title=f"Transfer: {format_name(fit.transfer_name)}",
    )


def _plot_spectrum(spectrum: Spectrum, unit: str, time_unit: str, ax: Axes) -> None:
    bounds = compute_variance_bounds(spectrum.density, spectrum.density_dof)
    plot_line_with_band(ax, spectrum.frequency, spectrum.density, *bounds, label="measured")
    ax.set(xscale="log", yscale="log")
    # At least two decades, so that a white spectrum appears flat.
    low, high = spectrum.density.min(), spectrum.density.max()
    ax.set_ylim(min(np.sqrt(low * high) / 10, low / 2), max(np.sqrt(low * high) * 10, high * 2))
    title = f"Spectrum at drive {spectrum.drive:.3g}: slope {spectrum.slope:.2f}"
    rate, per_rate = ("Hz", "/Hz") if time_unit == "s" else ("cycles per reading", " per cycle/reading")
    ax.set(
        xlabel=f"frequency ({rate})", ylabel=f"spectral density ({square_unit(unit)}{per_rate})", title=title
    )
    ax.xaxis.set_minor_formatter(NullFormatter())


def _plot_allan(spectrum: Spectrum, unit: str, time_unit: str, ax: Axes) -> None:
    curve, mask = spectrum.allan, spectrum.allan.dof > 2
    time, deviation = curve.spans[mask] * spectrum.interval, np.sqrt(curve.variance[mask])
    low, high = np.sqrt(compute_variance_bounds(curve.variance[mask], curve.dof[mask]))
    plot_line_with_band(ax, time, deviation, low, high, label="measured")
    ax.loglog(time, deviation[0] * np.sqrt(time[0] / time), ":", color=COLOURS[1], label="white noise")
    ax.set(xlabel=f"averaging time ({time_unit})", ylabel=f"deviation ({unit})", title="Allan deviation")
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.legend(frameon=False)


def _plot_synapses(table: ErrorTable, ax: Axes) -> None:
    for index, row in enumerate(select_even_indices(len(table.times), _MAX_CURVES)):
        square, margin = table.mean[row] ** 2 + table.variance[row], Z95 * table.variance_error[row]
        curves = np.sqrt(np.maximum([square, square - margin, square + margin], 0))
        plot_line_with_band(ax, table.levels, *curves, label=f"after {table.times[row]:g} s", index=index)
    ax.set(
        xlabel="target level / full scale",
        ylabel="rms error / full scale",
        title="Synapse error",
        ylim=(0, None),
    )
    ax.legend(frameon=False, fontsize="small", ncols=1 + (len(table.times) > 3))
