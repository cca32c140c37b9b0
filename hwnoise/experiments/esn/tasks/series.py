"""The series of the benchmark tasks. `docs/reference/tasks.md` defines them."""

import re
from dataclasses import dataclass
from importlib import resources

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_integer
from hwnoise.device.keys import derive_key, generator
from hwnoise.kernels.jit import compile_inline, compile_kernel

TASKS = ("narma10", "santafe", "mackey-glass", "lorenz", "channel", "memory")
SYMBOLS = (-3.0, -1.0, 1.0, 3.0)
_CHANNEL_TAPS = (0.08, -0.12, 1, 0.18, -0.1, 0.091, -0.05, 0.04, 0.03, 0.01)
_MAX_NARMA_ATTEMPTS, _MAX_NARMA_ORDER = 200, 1000
NARMA_CEILING, _DIVERGED_NARMA_TARGET = 1.0, 2.0
"""The ceiling lies just below NARMA10's unstable fixed point, so a series returns from it."""
_PUBLISHED_NARMA_COEFFICIENTS = {2: (0.4, 0.4, 0.1), 20: (0.3, 0.05, 0.01), 30: (0.2, 0.04, 0.001)}
"""By order: the weights of the linear and the quadratic term, and the constant."""
LORENZ_SAMPLE_TIME, LORENZ_LYAPUNOV_EXPONENT = 0.02, 0.9056
_LORENZ_SUBSTEPS = 4
_SUBSTEPS, _DELAY, _TRANSIENT_SAMPLES = 10, 17, 1000


@dataclass(frozen=True, init=False)
class Series:
    """A task on your own data: predict the target of each step from the inputs up to that step.

    Parameters
    ----------
    inputs : array_like
        The input series as [step] or [step, channel], in any unit.
    targets : array_like
        The expected output as [step] or [step, channel], in any unit.
    name : str, default "series"
        The name of the task in results.

    Attributes
    ----------
    inputs : numpy.ndarray
        The inputs as [step, channel].
    targets : numpy.ndarray
        The targets as [step, channel].
    name : str
        The name of the task.

    Raises
    ------
    InputError
        If a value is not finite, or the two arrays differ in length.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> signal = np.sin(np.arange(1000) / 5)
    >>> task = hw.Series(signal[:-1], signal[1:], name="forecast")
    >>> task.inputs.shape
    (999, 1)
    """

    inputs: Array
    targets: Array
    name: str

    def __init__(self, inputs: ArrayLike, targets: ArrayLike, name: str = "series") -> None:
        for field, values in (("inputs", inputs), ("targets", targets)):
            array = validate_array(field, values)
            if array.ndim not in (1, 2):
                raise InputError(f"{field} must have shape (steps,) or (steps, channels), not {array.shape}.")
            object.__setattr__(self, field, array.reshape(len(array), -1))
        object.__setattr__(self, "name", name)
        if len(self.inputs) != len(self.targets):
            raise InputError(f"inputs has {len(self.inputs):,} steps, but targets has {len(self.targets):,}.")


def build_forecast_task(inputs: Array, targets: Array, horizon: int, name: str) -> Series:
    """Return the task of predicting `targets` `horizon` steps in advance."""
    if horizon >= len(inputs):
        raise InputError(f"horizon must be below the {len(inputs):,} steps of {name}, not {horizon:,}.")
    return Series(inputs[: len(inputs) - horizon], targets[horizon:], name)


@compile_kernel
def _iterate_narma(
    u: Array, order: int, coefficients: tuple[float, ...], uses_tanh: bool, ceiling: float
) -> Array:
    linear, quadratic, constant = coefficients[0], coefficients[1], coefficients[2]
    y = np.zeros(len(u) + 1)
    for t in range(order - 1, len(u)):
        if order == 2:
            value = linear * y[t] + quadratic * y[t] * y[t - 1] + 0.6 * u[t] ** 3 + constant
        else:
            first = t - order + 1
            value = (
                linear * y[t] + quadratic * y[t] * y[first : t + 1].sum() + 1.5 * u[first] * u[t] + constant
            )
        y[t + 1] = np.tanh(value) if uses_tanh else min(value, ceiling)
        if y[t + 1] >= _DIVERGED_NARMA_TARGET:
            y[t + 1 :] = np.inf
            break
    return y[1:]


def compute_narma_targets(inputs: ArrayLike, order: int, ceiling: float = np.inf) -> Array:
    """Return the NARMA target y[t] for each input u[t] in [0, 0.5]. See `docs/reference/tasks.md`.

    The first `order` - 1 targets are 0. Each y is limited to `ceiling` within the recursion. A series that
    reaches 2 has diverged, and is infinite from that step on.
    """
    order = validate_integer("The NARMA order", order, 2, _MAX_NARMA_ORDER)
    # Above order 10, a constant weight of the sum would make every series diverge.
    coefficients = _PUBLISHED_NARMA_COEFFICIENTS.get(order, (0.3, min(0.05, 0.5 / order), 0.1))
    u = np.ascontiguousarray(validate_array("inputs", inputs).ravel())
    return _iterate_narma(u, order, coefficients, order == 20, ceiling)


def parse_narma_order(name: str) -> int | None:
    """Return 10 for "narma10", and None for the name of any other task."""
    match = re.fullmatch(r"narma-?([0-9]{1,9})", name.lower())
    return int(match[1]) if match else None


def is_builtin_task(name: str) -> bool:
    return name.lower() in TASKS or parse_narma_order(name) is not None


def generate_narma(steps: int, order: int, seed: int) -> Series:
    rng = generator(derive_key(seed, f"narma{order}"))
    for _ in range(_MAX_NARMA_ATTEMPTS):
        inputs = rng.uniform(0, 0.5, steps)
        targets = compute_narma_targets(inputs, order)
        if np.isfinite(targets[-1]):
            return Series(inputs, targets, f"narma{order}")
    # Nearly every series of several hundred thousand steps diverges somewhere.
    return Series(inputs, compute_narma_targets(inputs, order, NARMA_CEILING), f"narma{order}")


def load_santafe(horizon: int) -> Series:
    with resources.files(__package__).joinpath("bundled/santafe.npy").open("rb") as file:
        intensity = np.load(file).astype(np.float64)
    return build_forecast_task(intensity, intensity, horizon, "santafe")


@compile_kernel
def integrate_mackey_glass(history: Array, sample_count: int) -> Array:
    """Integrate by Heun's method. `history` is x at every substep from t = -17 to 0."""
    lag, step = len(history) - 1, 1 / _SUBSTEPS
    x = np.empty(lag + sample_count * _SUBSTEPS)
    for i in range(len(history)):
        x[i] = history[i]
    for i in range(lag, len(x) - 1):
        start, stop = x[i - lag], x[i - lag + 1]  # the delayed x at both limits of the substep
        slope = 0.2 * start / (1 + start**10) - 0.1 * x[i]
        x[i + 1] = x[i] + step / 2 * (slope + 0.2 * stop / (1 + stop**10) - 0.1 * (x[i] + step * slope))
    return x[lag::_SUBSTEPS]


def generate_mackey_glass(steps: int, horizon: int, seed: int) -> Series:
    history = np.full(_DELAY * _SUBSTEPS + 1, generator(derive_key(seed, "mackey-glass")).uniform(0.5, 1.3))
    x = integrate_mackey_glass(history, _TRANSIENT_SAMPLES + steps + horizon)[_TRANSIENT_SAMPLES:]
    return build_forecast_task(x, x, horizon, "mackey-glass")


@compile_inline
def _compute_lorenz_slope(x: float, y: float, z: float) -> tuple[float, float, float]:
    return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z


@compile_kernel
def integrate_lorenz(initial_state: Array, sample_count: int) -> Array:
    """Integrate by the classical Runge-Kutta method, and return samples[step, (x, y, z)]."""
    samples, h = np.empty((sample_count, 3)), LORENZ_SAMPLE_TIME / _LORENZ_SUBSTEPS
    x, y, z = initial_state[0], initial_state[1], initial_state[2]
    for i in range(sample_count):
        samples[i, 0], samples[i, 1], samples[i, 2] = x, y, z
        for _ in range(_LORENZ_SUBSTEPS):
            a = _compute_lorenz_slope(x, y, z)
            b = _compute_lorenz_slope(x + h / 2 * a[0], y + h / 2 * a[1], z + h / 2 * a[2])
            c = _compute_lorenz_slope(x + h / 2 * b[0], y + h / 2 * b[1], z + h / 2 * b[2])
            d = _compute_lorenz_slope(x + h * c[0], y + h * c[1], z + h * c[2])
            x += h / 6 * (a[0] + 2 * (b[0] + c[0]) + d[0])
            y += h / 6 * (a[1] + 2 * (b[1] + c[1]) + d[1])
            z += h / 6 * (a[2] + 2 * (b[2] + c[2]) + d[2])
    return samples


def generate_lorenz(steps: int, horizon: int, channel_count: int, seed: int) -> Series:
    """Return the forecast of the first `channel_count` of x, y and z."""
    initial_state = generator(derive_key(seed, "lorenz")).uniform(-10, 10, 3)
    samples = integrate_lorenz(initial_state, _TRANSIENT_SAMPLES + steps + horizon)
    observed = samples[_TRANSIENT_SAMPLES:, :channel_count]
    return build_forecast_task(observed, observed, horizon, "lorenz")


def generate_channel(steps: int, snr: float, seed: int) -> Series:
    rng = generator(derive_key(seed, "channel"))
    symbols = rng.choice(SYMBOLS, steps + len(_CHANNEL_TAPS) - 1)
    # Entry n mixes symbols n + 9 down to n, which are d(n + 2) to d(n - 7); so d(n - 2) is symbol n + 5.
    mixed = np.convolve(symbols, _CHANNEL_TAPS, "valid")
    received = mixed + 0.036 * mixed**2 - 0.011 * mixed**3
    noise = rng.normal(0, received.std() * 10 ** (-snr / 20), steps)
    return Series(received + noise, symbols[5 : 5 + steps], "channel")


def generate_memory(steps: int, seed: int) -> Series:
    """Return undelayed targets: the delays depend on the node count, so the scoring applies them."""
    inputs = generator(derive_key(seed, "memory")).uniform(-1, 1, steps)
    return Series(inputs, inputs, "memory")


def stack_delays(series: Array, min_delay: int, count: int) -> Array:
    """Return series[step, channel] at `count` consecutive delays from `min_delay`, as columns."""
    padded = np.pad(series, ((min_delay + count - 1, 0), (0, 0)))[: len(series) + count - 1]
    return np.lib.stride_tricks.sliding_window_view(padded, count, axis=0)[..., ::-1].reshape(len(series), -1)
