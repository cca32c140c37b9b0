"""The targets of the built-in tasks, computed from a recording's inputs."""

import re

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_integer
from hwnoise.experiments.esn.tasks.series import NARMA_CEILING, compute_narma_targets, stack_delays
from hwnoise.experiments.recordings.recording import Recording

WAVEFORM_TASKS = ("square", "sawtooth", "harmonic2")
_NUMBERED_TASK = re.compile(r"(narma|forecast|memory|parity|harmonic)[-_ ]?(\d{1,9})")
_EXAMPLE_TASKS = ("narma2", "narma10", "forecast5", "memory10", "parity2", *WAVEFORM_TASKS)
_MAX_DELAY = 1000
_MAX_LIMITED_FRACTION = 0.05


def build_targets(recording: Recording, task: str, notes: list[str] | None = None) -> Array:
    """Return the targets of a built-in `task`, or the recording's targets of that name.

    The result is [step] or [step, output], with NaN at the steps whose target is undefined. Any
    deviation from the task's definition is appended to `notes`.
    """
    if task in recording.targets:
        return recording.targets[task]
    name, number = task.lower(), 0
    if match := _NUMBERED_TASK.fullmatch(name):
        name, number = match[1], validate_integer(f"The number in {task!r}", int(match[2]), 1, _MAX_DELAY)
    elif name not in WAVEFORM_TASKS:
        raise build_unknown_name_error("task", task, [*recording.targets, *_EXAMPLE_TASKS])
    inputs = recording.inputs
    if not np.ptp(inputs, axis=0).all():
        constant_name = recording.input_names[np.ptp(inputs, axis=0).argmin()]
        raise InputError(f"The task {task} requires varying inputs, but {constant_name!r} is constant.")
    if number >= recording.step_count:
        raise InputError(f"The task {task} requires more than the {recording.step_count:,} steps.")
    if name == "memory":
        targets = stack_delays(inputs, 1, number).copy()
        targets[:number] = np.nan
        return targets
    if name == "forecast":
        targets = np.pad(inputs[number:], ((0, number), (0, 0)), constant_values=np.nan)
        return targets[:, 0] if recording.input_count == 1 else targets
    if recording.input_count > 1:
        raise InputError(f"The task {task} requires one input, not {recording.input_count}.")
    fractions = (inputs[:, 0] - inputs.min()) / np.ptp(inputs)
    if name == "narma":
        return _build_narma_targets(fractions, number, [] if notes is None else notes)
    if name == "parity":
        bit_counts = np.convolve(fractions > 0.5, np.ones(number), "valid")
        return np.pad(1 - 2 * (bit_counts % 2), (number - 1, 0), constant_values=np.nan)
    return _build_waveform(recording, name, number)


def _build_narma_targets(fractions: Array, order: int, notes: list[str]) -> Array:
    targets = compute_narma_targets(0.5 * fractions, order)
    if np.isfinite(targets[-1]):
        return targets
    # Recorded inputs cannot be drawn again, as those of a generated task are.
    cause = (
        f"NARMA{order} diverges at step {np.isinf(targets).argmax():,} for these inputs, scaled to [0, 0.5]"
    )
    targets = compute_narma_targets(0.5 * fractions, order, NARMA_CEILING)
    limited_count = int(np.sum(targets == NARMA_CEILING))
    if limited_count > _MAX_LIMITED_FRACTION * len(targets):
        raise InputError(f"{cause}; it is defined for independent, uniform inputs.")
    notes.append(f"{cause}, so its target is limited to {NARMA_CEILING:g} at {limited_count:,} steps.")
    return targets


def _build_waveform(recording: Recording, name: str, harmonic: int) -> Array:
    """Return a waveform in phase with the fundamental of a periodic input."""
    if (period := recording.period) is None:
        raise InputError(f"The task {name} requires a periodic input; set period.")
    cycles = recording.inputs[: recording.step_count // period * period, 0].reshape(-1, period)
    spectrum = np.fft.rfft(cycles.mean(axis=0))
    # One period holds several cycles of a sine whose frequency does not divide the step rate.
    index = 1 + int(np.abs(spectrum[1:]).argmax())
    phase = index * np.arange(period) / period + np.angle(spectrum[index]) / (2 * np.pi) + 0.25
    # The offset keeps a step that lies on an edge from changing sides with rounding errors.
    cycle_fraction = (phase + 1e-6) % 1
    if name == "harmonic":
        waveform = np.sin(2 * np.pi * harmonic * phase).round(12)
    else:
        waveform = np.where(cycle_fraction < 0.5, 1.0, -1.0) if name == "square" else 2 * cycle_fraction - 1
    return np.resize(waveform, recording.step_count)
