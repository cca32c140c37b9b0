"""Figures 2 to 6 of the ESN paper: points are runs, and black lines are theory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hwnoise.core.types import Array
from hwnoise.plotting.labels import format_quantity
from hwnoise.plotting.layout import add_panels
from hwnoise.plotting.style import COLOURS, set_integer_ticks, styled_axes
from hwnoise.workflows.studies.esn.measurements import BANDS, Case, EsnStudy

_COLOUR_INDICES = {"additive": 2, "multiplicative": 4, "mixed": 0, "device": 0}
_VARIANCE = "variance (normalised units²)"
_THEORY_STYLE: dict[str, Any] = {"color": "black", "linewidth": 0.9}
_QUANTITIES: dict[str, Callable[[Any], Array]] = {
    _VARIANCE: lambda moments: moments.variance,
    r"SNR = $|\mu|\,/\,\sigma$": lambda moments: moments.snr,
    r"the paper's SNR = $\mu\,/\,\sigma^2$": lambda moments: moments.mean / moments.variance,
}


def _create_panels(figure: Figure, study: EsnStudy, rows: int, columns: int, title: str) -> Any:
    origin = next(iter(study.runs.values())).origin
    theory_key = max((f"; black lines: {item.method} theory" for item in study.theory.values()), default="")
    if any(item.notes for item in study.theory.values()):
        theory_key += "\nThe theory is inaccurate in some runs, and is omitted where it fails"
    figure.suptitle(
        f"{title}\nPoints: {origin}, {study.size.repeats:,} repeats{theory_key}", fontsize="medium"
    )
    panels = np.array(
        add_panels(figure, rows * columns, columns, (max(3.7, 7 / columns), 2.9 + 0.6 / rows))
    ).reshape(rows, columns)
    for ax in panels.flat:
        styled_axes(ax).ticklabel_format(axis="y", scilimits=(-2, 4))
    return panels


def _plot_run(ax: Axes, study: EsnStudy, case: Case, x: str, y: str = _VARIANCE, **style: Any) -> None:
    """Plot the quantity labelled `y` against the one labelled `x`, with theory if it is available."""
    run = study.runs[case]
    x_values = {"mean output": run.mean, "input": run.inputs, "step": np.arange(len(run.mean))}[x]
    style = {"color": COLOURS[_COLOUR_INDICES[case.noise]], "label": case.noise} | style
    with np.errstate(divide="ignore", invalid="ignore"):
        ax.plot(x_values, _QUANTITIES[y](run), ".", markersize=4, **style)
        if theory := study.theory.get(case):
            order = np.argsort(x_values)
            ax.plot(x_values[order], _QUANTITIES[y](theory)[order], **_THEORY_STYLE)
    ax.set(xlabel=x if x == "step" else f"{x} (normalised units)", ylabel=y)


def _plot_gamma_sweep(ax: Axes, study: EsnStudy, matrix: str) -> None:
    gammas = study.size.gammas
    for noise in study.size.separate_noises:
        cases, colour = [Case(noise, matrix, gamma) for gamma in gammas], COLOURS[_COLOUR_INDICES[noise]]
        if noise == "multiplicative":
            minima, maxima = np.transpose([study.compute_variance_range(case) for case in cases])
            ax.fill_between(gammas, minima, maxima, color=colour, alpha=0.25, linewidth=0)
            ax.plot(gammas, maxima, "s", color=colour, label="multiplicative: range and peak")
        else:
            variances = [study.compute_variance(case) for case in cases]
            ax.plot(gammas, variances, "o", color=colour, label=f"{noise}: mean")
        if study.theory:
            theory = np.array([study.theory[case].variance[study.steady_steps] for case in cases])
            curve = theory.max(axis=1) if noise == "multiplicative" else theory.mean(axis=1)
            ax.plot(gammas, curve, **_THEORY_STYLE)
    ax.set(xlabel=format_quantity("gamma"), ylabel=_VARIANCE, ylim=(0, 1.08 * ax.dataLim.ymax or None))


def _add_legend(figure: Figure, ax: Axes) -> None:
    handles, labels = ax.get_legend_handles_labels()
    figure.legend(
        handles,
        labels,
        loc="outside lower center",
        ncols=4 if figure.get_figwidth() > 5 else 2,
        frameon=False,
        markerscale=1.5,
    )


def draw_single_neuron(study: EsnStudy, figure: Figure) -> None:
    (panels,) = _create_panels(figure, study, 1, 3, "Figure 2. One noisy neuron")
    for ax, quantity in zip(panels, _QUANTITIES, strict=True):
        for noise in study.size.noises:
            _plot_run(ax, study, Case(noise, "neuron", 0, 1.0, "random"), "mean output", quantity)
    if "multiplicative" in study.size.noises:
        panels[2].set_ylim(-400, 400)  # mean / variance has a pole at zero
    _add_legend(figure, panels[0])


def draw_slopes(study: EsnStudy, figure: Figure) -> None:
    noises = study.size.noises
    panels = _create_panels(figure, study, 2, len(noises), "Figure 3. One neuron at several slopes $\\alpha$")
    for column, noise in zip(panels.T, noises, strict=True):
        for ax, quantity in zip(column, _QUANTITIES, strict=False):
            ax.set_title(f"{noise} noise", fontsize="medium")
            for alpha, colour in zip(study.size.alphas, COLOURS, strict=False):
                case = Case(noise, "neuron", 0, alpha, "random")
                _plot_run(ax, study, case, "input", quantity, color=colour, label=rf"$\alpha$ = {alpha:g}")
            ax.set_ylim(0, 1.1 * ax.get_ylim()[1])
    _add_legend(figure, panels[0, 0])


def draw_uniform_network(study: EsnStudy, figure: Figure) -> None:
    (panels,) = _create_panels(figure, study, 1, 3, "Figure 4. The uniform reservoir")
    memoryless, with_memory, signal = panels
    for noise in study.size.separate_noises:
        _plot_run(memoryless, study, Case(noise, "uniform", signal="random"), "mean output")
        _plot_run(with_memory, study, Case(noise, "uniform", 0.5), "step")
    signal.plot(study.runs[Case(study.size.noises[0], "uniform", 0.5)].inputs, color="grey")
    signal.set(xlabel="step", ylabel="input (normalised units)")
    titles = r"$\gamma$ = 0, random input", r"$\gamma$ = 0.5", f"input, with period {study.size.period:g}"
    for ax, title in zip(panels, titles, strict=True):
        ax.set_title(title, fontsize="medium")
    _add_legend(figure, memoryless)


def draw_memory(study: EsnStudy, figure: Figure) -> None:
    ((ax,),) = _create_panels(figure, study, 1, 1, "Figure 5. The uniform reservoir's steady-state variance")
    _plot_gamma_sweep(ax, study, "uniform")
    ax.legend(frameon=False)


def draw_bands(study: EsnStudy, figure: Figure) -> None:
    panels = _create_panels(figure, study, len(BANDS), 3, "Figure 6. Band matrices, cut and wrapped edges")
    for (matrix_ax, step_ax, gamma_ax), band in zip(panels, BANDS, strict=True):
        matrix = study.size.build_reservoir(Case("", band)).to_dense_coupling()
        figure.colorbar(matrix_ax.imshow(matrix, cmap="Greys"), label="weight")
        matrix_ax.grid(False)
        set_integer_ticks(matrix_ax.xaxis, matrix_ax.yaxis)
        matrix_ax.set(xlabel="target neuron", ylabel="source neuron")
        matrix_ax.set_title(rf"$\zeta$ = {study.size.get_zeta(band)}, {BANDS[band]}", fontsize="medium")
        for noise in study.size.separate_noises:
            _plot_run(step_ax, study, Case(noise, band, 0.8), "step")
        step_ax.set_title(r"$\gamma$ = 0.8", fontsize="medium")
        _plot_gamma_sweep(gamma_ax, study, band)
    for column in panels.T[1:]:
        y_max = max(ax.get_ylim()[1] for ax in column)
        for ax in column:
            ax.set_ylim(0, y_max)
    _add_legend(figure, panels[0, 2])


FIGURES = {
    "figure2.png": draw_single_neuron,
    "figure3.png": draw_slopes,
    "figure4.png": draw_uniform_network,
    "figure5.png": draw_memory,
    "figure6.png": draw_bands,
}
