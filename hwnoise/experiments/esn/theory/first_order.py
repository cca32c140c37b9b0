"""First-order noise: linearise around the noise-free trajectory, and sum the effect of each past disturbance.

The sensitivities come from running the linearised reservoir backwards. They are known for every lag, so noise
that is correlated in time needs only a weighted sum.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from hwnoise.core.errors import DivergenceError
from hwnoise.core.types import Array
from hwnoise.device.modelled_neurons import ModelledNeurons
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.reservoir import Reservoir, UniformCoupling
from hwnoise.experiments.esn.theory.operators import CouplingOperator, build_operators
from hwnoise.experiments.esn.theory.validity import PairedRuns, Responder, estimate_variance_ratios
from hwnoise.kernels.pool import map_blocks
from hwnoise.physics.converters import compute_quantisation_variance, make_converter
from hwnoise.physics.limits import DIVERGENCE_THRESHOLD
from hwnoise.physics.memristor import compute_state_factor, compute_steady_state
from hwnoise.physics.slow_noise import compute_hold_correlation
from hwnoise.physics.white_noise import compute_noise_variance
from hwnoise.runfile.storage import check_memory

_FINITE_DIFFERENCE_STEP = 2.0**-8
_TRUNCATION_TOLERANCE = 1e-8
"""The sum over lags stops when a lag's fraction of the total squared sensitivity falls below this."""
_MIN_BATCH_STEPS, _MAX_BATCH_STEPS, _VALUES_PER_BATCH = 4, 128, 50_000
"""A batch of steps is small enough for its sensitivities to stay in the cache."""
_MAX_GUARD_SLOTS = 64

type _CorrelatedNoise = Literal["law", "slow", "bias"]
type _Product = Callable[[Array], Array]


class _Filter:
    """A linear filter: over steps for parallel neurons, and over a step's slots for multiplexed ones."""

    def __init__(
        self,
        model: NeuronModel,
        size: int,
        time_constant: float | None,
        rest: float,
        taps: tuple[float, ...] = (),
    ) -> None:
        multiplexed = model.layout == "multiplexed"
        decay = math.exp(-model.tick / time_constant) if time_constant else 0.0
        self.decay = 0.0 if multiplexed else decay
        self._rest_value, self._dc_gain = rest, sum(taps) if taps else 1.0
        self._deviation = np.zeros(size)
        self._coefficients = None
        if multiplexed and (decay or taps):
            self._coefficients = (1 - decay) * np.array(taps or (1.0,)), (1.0, -decay)

    def _mix_slots(self, values: Array) -> Array:
        if self._coefficients is None:
            return values
        from scipy.signal import lfilter

        return np.asarray(lfilter(*self._coefficients, values))

    def advance_step(self, values: Array) -> Array:
        """Return the next step's output, assuming that a multiplexed repeat starts from rest."""
        mixed = self._mix_slots(values - self._rest_value)
        self._deviation = self.decay * self._deviation + (1 - self.decay) * mixed
        return self._rest_value * self._dc_gain + self._deviation

    def apply_adjoint(self, sensitivity: Array) -> Array:
        if self.decay:
            return (1 - self.decay) * sensitivity
        return self._mix_slots(sensitivity[:, ::-1])[:, ::-1]


class _Linearisation(NamedTuple):
    """The noise-free trajectory and its derivatives, each [step, neuron]. `a_by_b` is da/db."""

    y: Array
    x: Array
    x_by_drive: Array
    x_by_memory: Array
    memory_by_drive: Array
    unsaturated: Array
    unclipped: Array


def _get_clip_ranges(model: NeuronModel) -> tuple[tuple[float, float], tuple[float, float]]:
    """Return the ranges of the drive and of the reading."""
    adc_range = (model.adc_range or (-1, 1)) if model.adc_bits else (-np.inf, np.inf)
    return model.drive_range or ((-1, 1) if model.dac_bits else (-np.inf, np.inf)), adc_range


def _compute_converter_variances(model: NeuronModel) -> tuple[float, float]:
    """Return the variances of the drive and of the meter.

    Quantisation counts as white noise, which is valid if the noise before it spans a converter step.
    """
    adc = make_converter(model.adc_bits, model.adc_range)
    dac = make_converter(model.dac_bits, model.drive_range)
    d_meter = model.d_floor + compute_quantisation_variance(adc.step)
    return model.d_drive + compute_quantisation_variance(dac.step), d_meter


def _compute_law_variance(model: NeuronModel, x: Array) -> Array:
    variance = compute_noise_variance(x, model.d_a, model.d_s, model.d_m)
    if model.noise_table_output:
        variance += np.interp(x, model.noise_table_output, model.noise_table_variance)
    return np.asarray(variance)


def _build_responder(
    neurons: ModelledNeurons, size: int, filters: tuple[_Filter, _Filter], step_time: float, runs: PairedRuns
) -> Responder:
    """Return the neurons of `validity`. Flicker and correlated law noise are approximated as white."""
    model, (memory, output) = neurons.model, copy.deepcopy(filters)
    gains, offsets = neurons.draw_frozen_spread(size)
    fraction = model.memory_share if model.transfer == "memristor" else 0.0
    (drive_range, adc_range), (d_drive, d_meter) = (
        _get_clip_ranges(model),
        _compute_converter_variances(model),
    )

    compute_output = neurons.build_noise_free_curve()

    def compute_state(drives: Array) -> Array:
        return np.asarray(compute_steady_state(model.alpha * (drives + model.bias)))

    def compute_curve(drives: Array) -> Array:
        curve = compute_output(drives)
        return curve / compute_state_factor(compute_state(drives), fraction) if fraction else curve

    def draw_noise(variance: float, noise_size: int = size) -> Array | float:
        return math.sqrt(variance) * runs.draw_noise(noise_size) if variance else 0.0

    def draw_slow_noise(name: str) -> Array | float:
        if not (variance := getattr(model, f"d_{name}")):
            return 0.0
        correlation = math.exp(-step_time / getattr(model, f"{name}_time"))
        # Multiplexed neurons are one element, so they share its slow noise.
        noise_size = 1 if model.layout == "multiplexed" else size
        return math.sqrt(variance) * runs.advance_slow_noise(name, noise_size, correlation)

    def respond(drives: Array) -> Array:
        drives = runs.clip_values(drives, *drive_range) + (
            draw_noise(d_drive) + draw_slow_noise("bias_drift")
        )
        x = gains * runs.apply_function(compute_curve, drives, _FINITE_DIFFERENCE_STEP)
        if fraction:
            states = runs.apply_function(compute_state, drives, _FINITE_DIFFERENCE_STEP)
            x *= compute_state_factor(memory.advance_step(states), fraction)
        x += offsets
        levels = runs.select_noise_levels(x)
        x += np.sqrt(_compute_law_variance(model, levels) + model.d_flicker) * runs.draw_noise(size)
        if model.d_m_common:
            x += levels * draw_noise(model.d_m_common, 1)
        x += draw_noise(model.d_a_common, 1) + draw_slow_noise("drift") + draw_slow_noise("telegraph")
        return runs.clip_values(output.advance_step(x) + (model.dark + draw_noise(d_meter)), *adc_range)

    return respond


def _linearise_trajectory(
    neurons: ModelledNeurons,
    reservoir: Reservoir,
    couple: _Product,
    inputs: Array,
    filters: tuple[_Filter, _Filter],
) -> _Linearisation:
    model, (memory, output) = neurons.model, filters
    shape = len(_Linearisation._fields), len(inputs), reservoir.n
    check_memory(12 * math.prod(shape), f"The trajectory of {reservoir.n:,} neurons in {len(inputs):,} steps")
    arrays, y = np.zeros(shape), np.zeros(reservoir.n)
    gains, offsets = neurons.draw_frozen_spread(reservoir.n)
    fraction = model.memory_share if model.transfer == "memristor" else 0.0
    drive_range, adc_range = _get_clip_ranges(model)
    compute_output = neurons.build_noise_free_curve()
    for step, sample in enumerate(inputs):
        raw_drive = sample @ reservoir.input_matrix + reservoir.gamma * couple(y[None])[0] + reservoir.bias
        drive = raw_drive.clip(*drive_range)
        stencil = drive + _FINITE_DIFFERENCE_STEP * np.array([[-1], [0], [1]])
        states = compute_steady_state(model.alpha * (stencil + model.bias))
        curves = gains * compute_output(stencil) / compute_state_factor(states, fraction)
        curve_slope, state_slope = ((f[2] - f[0]) / (2 * _FINITE_DIFFERENCE_STEP) for f in (curves, states))
        factor = compute_state_factor(memory.advance_step(states[1]), fraction)
        x = curves[1] * factor + offsets
        raw_reading = output.advance_step(x) + model.dark
        reading = raw_reading.clip(*adc_range)
        y = (1 - reservoir.leak) * y + reservoir.leak * reading
        if not np.abs(y).max() < DIVERGENCE_THRESHOLD:
            raise DivergenceError.at_step(step)
        slopes = curve_slope * factor, curves[1] * fraction, state_slope
        arrays[:, step] = y, x, *slopes, drive == raw_drive, reading == raw_reading
    return _Linearisation(*arrays)


def _compute_noise_spectrum(
    model: NeuronModel, slots_per_step: int, noise: _CorrelatedNoise, sizes: tuple[int, ...]
) -> Array:
    """Return one group of terms' weight on each frequency of `rfftn`, over the lags and multiplexed slots."""
    from scipy import fft

    lags = [np.rint(fft.fftfreq(size, 1 / size)) for size in sizes]
    ticks = np.abs(lags[0][:, None] * slots_per_step - lags[1] if len(sizes) > 1 else lags[0])
    if noise == "bias":
        covariance = model.d_bias_drift * np.exp(-ticks * model.tick / model.bias_drift_time)
    else:
        variances = model.compute_octave_fractions() if noise == "law" else model.compute_flicker_variances()
        covariance = np.zeros_like(ticks)
        for octave in np.flatnonzero(variances).tolist():
            covariance += variances[octave] * compute_hold_correlation(ticks, 2**octave)
    if noise == "slow":
        covariance += model.d_telegraph * np.exp(-ticks * model.tick / model.telegraph_time)
        covariance += model.d_drift * np.exp(-ticks * model.tick / model.drift_time)
    spectrum = fft.rfftn(covariance).real / covariance.size
    spectrum[..., 1:-1] *= 2  # these frequencies also stand for their negatives
    return np.asarray(spectrum)


def _compute_correlated_variance(
    history: list[Array], get_spectrum: Callable[[tuple[int, ...]], Array], *, multiplexed: bool
) -> Array:
    """Return the variance of sum(sensitivity * noise) per step. history[lag] holds the last steps' rows."""
    from scipy import fft

    variances = np.empty(len(history[0]))
    for index in range(-len(variances), 0):
        sensitivity = np.array([rows[index] for rows in history if len(rows) >= -index])
        # Few distinct sizes occur, so that the spectra are reused.
        lag_size = 2 * fft.next_fast_len(16 * -(-len(sensitivity) // 16), real=True)
        if multiplexed:
            sizes = lag_size, 2 * fft.next_fast_len(sensitivity.shape[1], real=True)
            transform = fft.rfftn(sensitivity, sizes)
            variances[index] = np.vdot(transform, get_spectrum(sizes) * transform).real
        else:
            parts = fft.rfft(sensitivity, lag_size, axis=0).view(np.float64)
            variances[index] = get_spectrum((lag_size,)) @ np.vecdot(parts, parts)
    return variances


class _Adjoint:
    """The backward run of the linearised reservoir. Each `by_*` is an output's derivative [step, neuron]."""

    def __init__(
        self,
        model: NeuronModel,
        reservoir: Reservoir,
        couple: _Product,
        trajectory: _Linearisation,
        filters: tuple[_Filter, _Filter],
        slots_per_step: int,
    ) -> None:
        self._model, self._reservoir, self._couple = model, reservoir, couple
        self._trajectory, self._filters = trajectory, filters
        self._get_spectrum = functools.cache(
            functools.partial(_compute_noise_spectrum, model, slots_per_step)
        )
        self._law = _compute_law_variance(model, trajectory.x)
        self._reading_gain = reservoir.leak * trajectory.unclipped
        self._feedback_gain = reservoir.gamma * trajectory.unsaturated
        self._has_memory = bool(trajectory.x_by_memory.any())

    def compute_variance(self, w_out: Array, steps: range) -> Array:
        """Return the variance of the output `w_out` at `steps`."""
        model, trajectory, (memory, output) = self._model, self._trajectory, self._filters
        d_drive, d_meter = _compute_converter_variances(model)
        by_y, leak = np.tile(w_out, (len(steps), 1)), self._reservoir.leak
        by_filtered, by_memory = np.zeros((2, *by_y.shape))
        variance, total_norm = np.zeros((2, len(steps)))
        histories: dict[_CorrelatedNoise, list[Array]] = {"slow": [], "law": [], "bias": []}
        for lag in range(steps.stop):
            # The steps before `lag` have no earlier disturbance, so their rows are dropped.
            past = slice(max(0, steps.start - lag), steps.stop - lag)
            rows = slice(past.start - past.stop, None)
            by_reading = by_y[rows] * self._reading_gain[past]
            by_filtered = by_reading + output.decay * by_filtered[rows] if output.decay else by_reading
            by_x = output.apply_adjoint(by_filtered)
            by_drive = by_x * trajectory.x_by_drive[past]
            if self._has_memory:
                by_memory = by_x * trajectory.x_by_memory[past] + memory.decay * by_memory[rows]
                by_drive += memory.apply_adjoint(by_memory) * trajectory.memory_by_drive[past]
            coupled = self._couple(by_drive * self._feedback_gain[past])
            by_y = coupled + (1 - leak) * by_y[rows] if leak < 1 else coupled

            for level, sensitivity in ((d_meter, by_reading), (d_drive, by_drive)):
                if level:
                    variance[rows] += level * np.vecdot(sensitivity, sensitivity)
            if len(model.correlation_shares) < 2:
                variance[rows] += np.vecdot(by_x, by_x * self._law[past])
            else:
                histories["law"].append(by_x * np.sqrt(self._law[past]))
            if model.d_a_common:
                variance[rows] += model.d_a_common * by_x.sum(axis=1) ** 2
            if model.d_m_common:
                variance[rows] += model.d_m_common * np.vecdot(by_x, trajectory.x[past]) ** 2
            if model.d_flicker or model.d_telegraph or model.d_drift:
                histories["slow"].append(by_x)
            if model.d_bias_drift:
                histories["bias"].append(by_drive)

            carried = (1.0, by_y), (output.decay, by_filtered), (memory.decay * self._has_memory, by_memory)
            norm = np.sum(
                [decay**2 * np.vecdot(values, values) for decay, values in carried if decay], axis=0
            )
            if not norm.max() < DIVERGENCE_THRESHOLD**2:
                raise DivergenceError(f"First-order theory fails: the noise gain diverges at lag {lag}.")
            total_norm[rows] += norm
            if np.all(norm <= _TRUNCATION_TOLERANCE * total_norm[rows]):
                break
        for noise, history in histories.items():
            if history:
                get_spectrum = functools.partial(self._get_spectrum, noise)
                multiplexed = model.layout == "multiplexed"
                variance += _compute_correlated_variance(history, get_spectrum, multiplexed=multiplexed)
        return np.asarray(variance)


def _prepend_guard_slots(reservoir: Reservoir, count: int, rest_drive: float) -> Reservoir:
    """Add guard slots as neurons, because their noise also mixes into the following slots. Omit w_res."""
    return reservoir.replace(
        w_in=np.pad(reservoir.w_in.reshape(-1, reservoir.n), ((0, 0), (count, 0))),
        w_res=UniformCoupling(count + reservoir.n, 0.0),
        w_out=np.pad(reservoir.output_matrix, ((count, 0), (0, 0))),
        bias=np.pad(reservoir.bias, (count, 0), constant_values=rest_drive),
    )


def _apply_coupling(operator: CouplingOperator, rows: Array) -> Array:
    """Apply `operator` to the neurons in `rows`. Any guard slots before them are not coupled."""
    product = operator.multiply_rows(rows[:, -operator.n :])
    guard_count = rows.shape[1] - operator.n
    return np.pad(product, ((0, 0), (guard_count, 0))) if guard_count else np.ascontiguousarray(product)


def compute_first_order_moments(
    neurons: ModelledNeurons, reservoir: Reservoir, inputs: Array, repeats: int
) -> tuple[Array, Array, Array]:
    """Return the output's mean and variance, and `estimate_variance_ratios`, each [step, output]."""
    model, rest_drive = neurons.model, neurons.rest_drive
    backward, forward = (
        functools.partial(_apply_coupling, item) for item in build_operators(reservoir.w_res)
    )
    slots_per_step = model.count_slots_per_step(repeats, reservoir.n)
    memory_time = model.memory_time if model.transfer == "memristor" else None
    if slots_per_step and (memory_time or model.bandwidth or model.impulse_response):
        reservoir = _prepend_guard_slots(reservoir, min(model.guard_slots, _MAX_GUARD_SLOTS), rest_drive)
    rest_output = float(neurons.compute_noise_free_output(rest_drive))
    rest_state = compute_steady_state(model.alpha * (rest_drive + model.bias))
    filters = (
        _Filter(model, reservoir.n, memory_time, rest_state),
        _Filter(model, reservoir.n, model.response_time, rest_output, model.impulse_response),
    )
    trajectory = _linearise_trajectory(neurons, reservoir, forward, inputs, copy.deepcopy(filters))
    adjoint = _Adjoint(model, reservoir, backward, trajectory, filters, slots_per_step)
    batch_size = min(max(_VALUES_PER_BATCH // reservoir.n, _MIN_BATCH_STEPS), _MAX_BATCH_STEPS)
    batches = [range(len(inputs))[start : start + batch_size] for start in range(0, len(inputs), batch_size)]
    jobs = itertools.product(reservoir.output_matrix.T, batches)
    variance = np.concatenate(map_blocks(lambda job: adjoint.compute_variance(*job), jobs))
    step_time = model.tick * (slots_per_step or 1)
    build_responder = functools.partial(_build_responder, neurons, reservoir.n, filters, step_time)
    ratios = estimate_variance_ratios(build_responder, forward, reservoir, inputs)
    return trajectory.y @ reservoir.output_matrix, variance.reshape(-1, len(inputs)).T, ratios
