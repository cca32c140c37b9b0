"""The joining of recordings of one input sequence, such as one file per run, into repeats."""

from collections.abc import Sequence

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.formatting import format_list
from hwnoise.core.types import Array
from hwnoise.experiments.recordings.recording import Recording
from hwnoise.experiments.recordings.result import format_names
from hwnoise.experiments.recordings.shifts import describe_shift, find_shift

_MAX_MISMATCH, _NEGLIGIBLE_MISMATCH = 0.01, 1e-4
"""Fractions of a measured input's variance that differ between two repeats."""
_MAX_STEP_TIME_RATIO = 1.1
_MAX_LISTED_NAMES = 4


def join_repeats(recordings: Sequence[Recording], labels: Sequence[str]) -> Recording:
    """Stack the repeats, after checking each recording against the first. `labels` name them in errors."""
    first, states = recordings[0], [recordings[0].states]
    notes = [note for recording in recordings for note in recording.notes]
    for recording, label in zip(recordings[1:], labels[1:], strict=True):
        try:
            states.append(_sort_nodes(first, recording))
            _check_steps(first, recording, states[-1])
            mismatch = _check_sequences(first, recording)
        except InputError as error:
            raise InputError(f"{label} is not a repeat of {labels[0]}: {error}") from None
        if mismatch > _NEGLIGIBLE_MISMATCH:
            notes.append(
                f"A fraction {mismatch:.2g} of the input's variance differs between {labels[0]} and {label}; "
                "the response to that difference counts as noise."
            )
    step_times = [recording.step_time for recording in recordings if recording.step_time]
    if step_times and max(step_times) > _MAX_STEP_TIME_RATIO * min(step_times):
        notes.append(
            f"The step times of the repeats range from {min(step_times):.3g} s to {max(step_times):.3g} s; "
            "the response to that difference counts as noise."
        )
    # The mean of the differences leaves identical inputs exact.
    differences = [recording.inputs - first.inputs for recording in recordings]
    return Recording(
        first.inputs + np.mean(differences, axis=0),
        np.concatenate(states),
        period=first.period,
        input_names=first.input_names,
        input_units=first.input_units,
        node_names=first.node_names,
        node_units=first.node_units,
        targets=first.targets,
        step_time=first.step_time,
        name=format_list([recording.name for recording in recordings], _MAX_LISTED_NAMES),
        origin=first.origin,
        notes=list(dict.fromkeys(notes)),
    )


def _sort_nodes(first: Recording, repeat: Recording) -> Array:
    """Return the states of `repeat` in the node order of `first`."""
    if repeat.origin != first.origin:
        raise InputError(f"its origin is {repeat.origin!r}, not {first.origin!r}.")
    expected, actual = (list(zip(item.node_names, item.node_units, strict=True)) for item in (first, repeat))
    if actual == expected:
        return repeat.states
    if sorted(actual) == sorted(expected) and len(set(actual)) == len(actual):
        indices = {node: index for index, node in enumerate(actual)}
        return repeat.states[..., [indices[node] for node in expected]]
    differences = [
        f"{verb} {format_names([_format_node(*node) for node in nodes if node in unmatched])}"
        for verb, nodes, others in (("lacks", expected, actual), ("adds", actual, expected))
        if (unmatched := set(nodes) - set(others))
    ]
    raise InputError(
        f"its nodes differ; it {' and '.join(differences) or 'has duplicate names in another order'}. "
        "Set states (--state) to the nodes that have the same name and unit in every file."
    )


def _format_node(name: str, unit: str) -> str:
    return name if unit in name else f"{name} ({unit})"


def _check_steps(first: Recording, repeat: Recording, states: Array) -> None:
    if repeat.input_count != first.input_count:
        raise InputError(f"its input count is {repeat.input_count:,}, not {first.input_count:,}.")
    if shift := find_shift(first.inputs, repeat.inputs):
        raise InputError(
            f"its inputs occur {describe_shift(shift)}. Delete the extra rows, so that the files start and "
            "end with the same inputs."
        )
    if repeat.step_count != first.step_count:
        raise InputError(f"it has {repeat.step_count:,} steps, not {first.step_count:,}.")
    if shift := find_shift(first.states[0], states[0]):
        raise InputError(
            f"its states occur {describe_shift(shift)}, but its inputs do not. Each row must hold the "
            "response to that row's input."
        )


def _check_sequences(first: Recording, repeat: Recording) -> float:
    """Compare the inputs and the targets, and return the largest mismatch of an input."""
    if (shapes := _get_target_shapes(repeat)) != (expected_shapes := _get_target_shapes(first)):
        raise InputError(f"its targets have the shapes {shapes}, not {expected_shapes}.")
    mismatch = max(
        _compute_mismatch(f"input {name!r}", first.inputs[:, index], repeat.inputs[:, index])
        for index, name in enumerate(repeat.input_names)
    )
    for name, values in repeat.targets.items():
        _compute_mismatch(f"target {name!r}", np.nan_to_num(first.targets[name]), np.nan_to_num(values))
    return mismatch


def _get_target_shapes(recording: Recording) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in recording.targets.items()}


def _compute_mismatch(description: str, expected: Array, actual: Array) -> float:
    """Return the fraction of the variance that differs, or raise `InputError` above `_MAX_MISMATCH`."""
    if not (squares := (actual - expected) ** 2).any():
        return 0.0
    variance = float(expected.var() + actual.var())
    if squares.mean() <= _MAX_MISMATCH * variance:
        return float(squares.mean() / variance)
    index = np.unravel_index(np.argmax(squares > _MAX_MISMATCH * variance), squares.shape)
    raise InputError(
        f"its {description} differs by more than {_MAX_MISMATCH:.0%} of the variance; at step index "
        f"{index[0]:,} it is {actual[index]:g}, not {expected[index]:g}. Every repeat needs the same "
        "sequence; if a measured input is noisy, set inputs (--input) to a file of the commanded values."
    )
