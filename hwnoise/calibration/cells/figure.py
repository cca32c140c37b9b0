"""The panels of a characterisation of cells."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hwnoise.plotting.layout import add_panels
from hwnoise.plotting.style import COLOURS, set_integer_ticks, styled_axes

_MAX_SERIES = 24
_PANELS = (
    (("potentiation", "depression"), "pulse number"),
    (("iv",), "voltage (V)"),
    (("retention",), "time since programming (s)"),
    (("endurance_high", "endurance_low"), "set and reset cycles"),
    (("stored",), ""),
)


def _draw_panel(result: Any, names: list[str], x_label: str, ax: Axes) -> None:
    unit = result.settings["unit"]
    scale, unit_label = (1, "") if unit == "1" else (1e6, f" (µ{unit})")
    y_label = {"S": "conductance", "A": "current"}.get(unit, "reading") + unit_label
    for name, colour in zip(names, COLOURS, strict=False):
        x, y = (
            array[:_MAX_SERIES]
            for array in np.atleast_2d(result.get_arguments(name), result.get_readings(name))
        )
        if name == "stored":
            ax.plot(x[0] * scale, (y - x)[0] * scale, ".", color=colour, markersize=1, rasterized=True)
            x_label, y_label = f"target {y_label}", f"stored minus target{unit_label}"
        elif name == "iv":
            ax.semilogy(x.T, np.where(x != 0, np.abs(y), np.nan).T, color=colour, linewidth=0.6)
            y_label = "current magnitude (A)"
        else:
            ax.plot(x.T, y.T * scale, color=colour, linewidth=0.6)[0].set_label(
                name.replace("endurance_", "") + " state" * ("_" in name)
            )
        if getattr(result.model.pulses, name, None) and len(starts := y[np.isfinite(y[:, 0]), 0]):
            mean = result.simulate_ramps(name, np.resize(starts, 200), y.shape[1] - 1).mean(axis=0)
            ax.plot(mean * scale, "--", color="black", label="twin, mean" * (name == names[-1]))
    if names[0].startswith(("retention", "endurance")):
        ax.set_xscale("symlog", linthresh=1)
        ax.set_xlim(left=max(0, ax.dataLim.x0))
    if names[0] in ("potentiation", "depression"):
        set_integer_ticks(ax.xaxis)
    if len(names) > 1:
        ax.legend(frameon=False, fontsize="small")
    ax.set(xlabel=x_label, ylabel=y_label)


def list_panels(result: Any) -> list[Callable[[Axes], None]]:
    """Return a function that draws each measurement of the `CellCharacterisation` `result`."""
    panels = [
        ([name for name in names if result.get_readings(name) is not None], label) for names, label in _PANELS
    ]
    return [partial(_draw_panel, result, names, label) for names, label in panels if names]


def draw_panels(result: Any, figure: Figure) -> None:
    panels = list_panels(result)
    for draw_panel, ax in zip(panels, add_panels(figure, len(panels), 2, (4.5, 3.2)), strict=True):
        draw_panel(styled_axes(ax))
