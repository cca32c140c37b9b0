"""Conversion of items to panels, and of score panels to class indices."""

from hwnoise.core.types import Array
from hwnoise.kernels.jit import compile_nonallocating_kernel
from hwnoise.kernels.layers.rows import PANEL, fill_row, load_row, store_row, wrap_formula


@compile_nonallocating_kernel
def fill_panels(items: Array, channels: Array, pixels: Array, out: Array) -> None:
    """Copy each window of each item into one lane of `out`, and zero the remaining lanes.

    A window consists of items[item, channels[c] + pixels[window, tap]], with zero for a negative pixel.
    """
    windows, taps = pixels.shape
    for index in range(len(out) * PANEL):
        item, window, panel, lane = index // windows, index % windows, index // PANEL, index % PANEL
        for tap in range(taps):
            pixel = pixels[window, tap]
            if item < len(items) and pixel >= 0:
                for channel in range(len(channels)):
                    out[panel, channel * taps + tap, lane] = items[item, channels[channel] + pixel]
            else:
                for channel in range(len(channels)):
                    out[panel, channel * taps + tap, lane] = 0


_update_argmax = wrap_formula(
    lambda best_score, best_index, score, index: (
        best_score.select_below(score, score, best_score),
        # Zero times an infinite score is NaN, which propagates to the result.
        best_score.select_below(score, best_index * 0 + index, best_index) + score * 0,
    ),
    result_count=2,
)


@compile_nonallocating_kernel
def compute_argmax(scores: Array, class_rows: Array, out: Array) -> None:
    """Set out[panel, lane] to the first class with the highest score, or NaN if a score is not finite."""
    for panel in range(len(scores)):
        base = panel * scores.shape[1]
        best_score, best_index = load_row(scores, base + class_rows[0]), fill_row(0)
        for index in range(len(class_rows)):
            score = load_row(scores, base + class_rows[index])
            best_score, best_index = _update_argmax(best_score, best_index, score, index)
        store_row(out, panel, best_index)
