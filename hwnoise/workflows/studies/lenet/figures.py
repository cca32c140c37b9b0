"""The figures of the LeNet study."""

from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hwnoise.core.types import Array
from hwnoise.experiments.weights.trials import compute_trial_interval
from hwnoise.plotting.labels import format_quantity
from hwnoise.plotting.layout import add_panels, resize_figure
from hwnoise.plotting.style import COLOURS, plot_line_with_band, set_integer_ticks, styled_axes
from hwnoise.workflows.studies.lenet import measurements
from hwnoise.workflows.studies.lenet.measurements import BITS, MAP_FACTOR, MAP_LAYERS, REMEDIES, LenetStudy

_NOISE_LABELS = {"uniform": "uniform", "gaussian": "Gaussian"}
_SWEEP_TITLES = {
    "essay": "The essay's noises: mean of {trials} trials on {images:,} images, with its 95% interval",
    "equal-variance": "Zero mean and equal variance: mean of {trials} trials, with its 95% interval",
    "fresh": "An independent draw at every factor, as in the essay: one trial",
}


def _format_layer_title(layer: str) -> str:
    number = int(layer.removeprefix("layer"))
    return f"Layer {number} ({'convolution' if number <= len(MAP_LAYERS) else 'dense'})"


def draw_weights(study: LenetStudy, figure: Figure) -> None:
    median_style = {"color": COLOURS[1]}
    panels = add_panels(figure, len(study.weights), len(study.weights), (2.5, 3.0))
    for (layer, weights), histogram in zip(study.weights.items(), panels, strict=True):
        box = histogram.inset_axes((0, 1, 1, 0.2), sharex=histogram)
        box.boxplot(weights, orientation="horizontal", whis=(0, 100), widths=0.6, medianprops=median_style)
        box.set_title(_format_layer_title(layer), fontsize="medium")
        box.set_axis_off()
        styled_axes(histogram).hist(
            weights, bins=min(80, round(len(weights) ** 0.5)), color=COLOURS[0], zorder=2
        )
        histogram.set(xlabel="weight", ylabel="count")


def draw_sweeps(variant: str, study: LenetStudy, figure: Figure) -> None:
    panels = add_panels(figure, len(study.weights), len(study.weights), (2.6, 2.9))
    for row, (layer, ax) in enumerate(zip(study.weights, panels, strict=True)):
        styled_axes(ax).set(
            title=_format_layer_title(layer),
            xlabel=format_quantity("factor"),
            ylabel="accuracy",
            xlim=(0, 10),
            ylim=(0, 1.02),
        )
        ax.set_xticks(range(0, 11, 2))
        ax.axhline(0.1, color="0.5", linestyle=":", linewidth=1, label="chance")
        for index, (noise, label) in enumerate(_NOISE_LABELS.items()):
            sweep = study.sweeps[variant, noise]
            if variant == "fresh":
                ax.plot(sweep.factors, sweep.accuracy[row, :, 0], ".-", c=COLOURS[index], lw=1, label=label)
            else:
                band = (values[row] for values in sweep.interval())
                plot_line_with_band(ax, sweep.factors, *band, label=label, index=index)
    panels[2].legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 0.1))
    figure.suptitle(_SWEEP_TITLES[variant].format_map(sweep.settings))


def _tile_maps(maps: Array) -> Array:
    """Return maps[channel, row, column] tiled into one image, separated by NaN."""
    columns = 10 if len(maps) <= 20 else 17
    padded = np.pad(maps, ((0, -len(maps) % columns), (0, 1), (0, 1)), constant_values=np.nan)
    return np.block([list(row) for row in padded.reshape(-1, columns, *padded.shape[1:])])[:-1, :-1]


def _draw_prediction(ax: Axes, name: str, probabilities: Array, colour: str) -> None:
    styled_axes(ax).bar(range(10), probabilities, color=colour, zorder=2)
    title = f"{name}: class {probabilities.argmax()}"
    ax.set(title=title, xticks=range(10), ylim=(0, 1), xlabel="class", ylabel="probability")


def draw_feature_maps(study: LenetStudy, figure: Figure) -> None:
    maps = study.feature_maps
    resize_figure(figure, 9, 8.2)
    grid = figure.add_gridspec(2, height_ratios=(1, 4))
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    clean, digit, perturbed = top.subplots(1, 3, width_ratios=(3, 1, 3))
    digit.imshow(maps.image, cmap="gray")
    digit.set(title=f"Input: {maps.label}", xticks=[], yticks=[])
    _draw_prediction(clean, "Clean", maps.clean[-1], COLOURS[0])
    _draw_prediction(perturbed, f"Layer 1, Gaussian, $f$ = {MAP_FACTOR:g}", maps.perturbed[0][-1], COLOURS[1])
    separator = " " if figure.get_figwidth() > 6 else "\n"
    for layer, pair in enumerate(bottom.subplots(len(MAP_LAYERS), 2)):
        for ax, values in zip(pair, (maps.clean[layer], maps.perturbed[0][layer]), strict=True):
            limit = np.abs(values).max() or 1.0
            ax.imshow(_tile_maps(values), cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
            minimum_label = f"blue {-limit:.3g}" if values.min() < 0 else "white 0"
            title = f"Layer {layer + 1} ({MAP_LAYERS[layer]}):{separator}{minimum_label} to red {limit:.3g}"
            ax.set_title(title, fontsize="medium")
            ax.set(facecolor="0.6", xticks=[], yticks=[])


def draw_open_questions(study: LenetStudy, figure: Figure) -> None:
    bits, remedies = (styled_axes(ax) for ax in add_panels(figure, 2, 2, (5.0, 3.3)))
    for row, layer in enumerate(study.weights):
        bits.plot(
            BITS, study.bits_accuracy[0, row], "o-", color=COLOURS[row], label=_format_layer_title(layer)
        )
        bits.plot(BITS, study.bits_accuracy[1, row], ".--", color=COLOURS[row], linewidth=1)
    bits.set(
        title="One layer quantised (dashed: per channel)",
        xlabel="weight resolution (bits)",
        ylabel="accuracy",
    )
    set_integer_ticks(bits.xaxis)
    bits.legend(frameon=False)
    for index, scale in enumerate(measurements.REMEDY_NOISE_SCALES):
        mean, low, high = compute_trial_interval(study.remedy_accuracy[:, index])
        y = np.arange(len(REMEDIES)) + 0.2 * index - 0.1
        label = f"published errors \N{MULTIPLICATION SIGN} {scale}"
        remedies.errorbar(mean, y, xerr=(mean - low, high - mean), fmt="o", color=COLOURS[index], label=label)
    remedies.axvline(study.first_sweep.clean_accuracy, color="0.5", linestyle=":", linewidth=1, label="clean")
    remedies.set_yticks(range(len(REMEDIES)), list(REMEDIES))
    remedies.invert_yaxis()
    remedies.set(title="All layers on RRAM, after a day", xlabel="accuracy, with its 95% interval")
    remedies.legend(frameon=False, loc="lower left")


FIGURES: dict[str, Callable[[LenetStudy, Figure], None]] = {
    "weights.png": draw_weights,
    "accuracy.png": partial(draw_sweeps, "essay"),
    "equal-variance.png": partial(draw_sweeps, "equal-variance"),
    "fresh-draws.png": partial(draw_sweeps, "fresh"),
    "feature-maps.png": draw_feature_maps,
    "open-questions.png": draw_open_questions,
}
