"""The epilogue of a layer's product: perturbation, activation and pooling, fused into one pass."""

from hwnoise.core.types import Array
from hwnoise.kernels.jit import compile_nonallocating_kernel
from hwnoise.kernels.layers.rows import (
    activate,
    fill_row,
    load_row,
    multiply_add,
    select_max,
    store_row,
    wrap_formula,
)

_activate = wrap_formula(activate)
_update_maximum = wrap_formula(
    lambda maximum, delta, factor, clean: select_max(maximum, delta * factor + clean)
)


@compile_nonallocating_kernel
def apply_epilogue(
    clean: Array,
    delta: Array,
    factors: Array,
    activation: tuple[float, float, float],
    windows: Array,
    tap_weights: Array,
    out: Array,
) -> None:
    """Set out[factor, panel] to the pooled activation of clean[panel] + factor * delta[panel].

    The activation is max(v, slope v), clipped to [low, high]. windows[window, tap] is the first row of a
    pixel's channels. `tap_weights` holds the weights of an average pool, and is empty for a max pool.
    """
    slope, low, high = activation
    panels, (count, taps) = len(clean), windows.shape
    channels, is_average = out.shape[2] // count, len(tap_weights) > 0
    for panel in range(panels):
        for window in range(count):
            for index in range(len(factors)):
                factor, target = factors[index], (index * panels + panel) * out.shape[2] + window * channels
                for channel in range(channels):
                    base = panel * clean.shape[1] + channel
                    if is_average:
                        value = fill_row(0)
                        for tap in range(taps):
                            row = base + windows[window, tap]
                            term = multiply_add(load_row(delta, row), factor, load_row(clean, row))
                            value = multiply_add(
                                _activate(term, slope, low, high), tap_weights[window, tap], value
                            )
                    else:  # the activation is monotonic, so it commutes with the maximum
                        row = base + windows[window, 0]
                        value = multiply_add(load_row(delta, row), factor, load_row(clean, row))
                        for tap in range(1, taps):
                            row = base + windows[window, tap]
                            value = _update_maximum(value, load_row(delta, row), factor, load_row(clean, row))
                        value = _activate(value, slope, low, high)
                    store_row(out, target + channel, value)
