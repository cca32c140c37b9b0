"""The plan and the block loop of many repeats of one input series.

A sequence is a batch of repeats, and a block is a range of consecutive steps of one sequence.
"""

import math

import numpy as np

from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer
from hwnoise.device.keys import derive_key
from hwnoise.device.neurons import Neurons
from hwnoise.device.reservoir import Reservoir
from hwnoise.device.state_source import NeuronRecurrence, StateSequence, StateSource
from hwnoise.experiments.esn.moments import Moments, compute_block_moments, merge_blocks
from hwnoise.experiments.esn.stored_reservoir import store_reservoir
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Input, Output, Plan, Record

MAX_STEPS = 100_000_000
_MAX_REPEATS = 1_000_000_000
_VALUES_PER_SEQUENCE = 2**20
_OUTPUTS_PER_BLOCK = 2**21
_STATES_PER_BLOCK = 2**24
_PRODUCTS_PER_BLOCK = 2**35
"""About a second of computation. Ctrl-C, progress and the run file all wait for the end of a block."""
_PRODUCTS_PER_NEURON = 64
_READINGS_PER_BLOCK = 2**12


def _select_block_shape(
    source: StateSource, steps: int, repeats: int, record_states: bool
) -> tuple[int, int]:
    """Return repeats per sequence and steps per block. For reproducibility, neither depends on the host."""
    if isinstance(source, NeuronRecurrence):
        return _select_recurrence_block_shape(source.neurons, source.reservoir, repeats, record_states)
    if not source.can_continue:
        return min(repeats, max(1, _STATES_PER_BLOCK // (steps * source.node_count))), steps
    batch_size = min(repeats, max(1, _VALUES_PER_SEQUENCE // source.node_count))
    return batch_size, max(1, _STATES_PER_BLOCK // (batch_size * source.node_count))


def _select_recurrence_block_shape(
    neurons: Neurons, reservoir: Reservoir, repeats: int, record_states: bool
) -> tuple[int, int]:
    if neurons.layout.kind == "multiplexed":
        # Bench and twin must have the same timeline, and a bench takes one capture per step.
        batch_size = min(repeats, max(1, 4 * _VALUES_PER_SEQUENCE // reservoir.n))
    else:
        batch_size = min(repeats, max(256, _VALUES_PER_SEQUENCE // reservoir.n // 2))
    if neurons.scarce_readings:
        return batch_size, max(1, _READINGS_PER_BLOCK // (batch_size * reservoir.n))
    # Below eight repeats, the time to read the matrix dominates.
    products_per_step = max(batch_size, 8) * (reservoir.entry_count + _PRODUCTS_PER_NEURON * reservoir.n)
    outputs_per_step = batch_size * reservoir.output_matrix.shape[1]
    steps = min(_OUTPUTS_PER_BLOCK // outputs_per_step, _PRODUCTS_PER_BLOCK // products_per_step)
    if record_states:
        steps = min(steps, _STATES_PER_BLOCK // (batch_size * reservoir.n))
    return batch_size, max(1, steps)


def build_ensemble_plan(source: StateSource, series: Array, repeats: int | None, record_states: bool) -> Plan:
    """The output is the readout of a `NeuronRecurrence`'s reservoir, and otherwise the nodes' mean."""
    steps = validate_integer("steps", len(series), maximum=MAX_STEPS)
    if repeats is None:
        repeats = 100 if source.scarce_readings else 1000
    repeats = validate_integer("repeats", repeats, maximum=_MAX_REPEATS)
    batch_size, steps_per_block = _select_block_shape(source, steps, repeats, record_states)
    sequence_count = math.ceil(repeats / batch_size)
    block_count = sequence_count * math.ceil(steps / steps_per_block)

    if isinstance(source, NeuronRecurrence):
        settings, inputs = store_reservoir(source.reservoir)
    else:
        settings, weights = {"neurons": source.node_count}, np.full(source.node_count, 1 / source.node_count)
        inputs = {"w_out": Input(weights, ("neuron",), description="readout")}
    w_out = inputs["w_out"].values
    settings |= {"steps": steps, "repeats": repeats}
    settings |= {"repeats_per_sequence": batch_size, "steps_per_block": min(steps_per_block, steps)}
    inputs["step"] = Input(np.arange(steps), ("step",), description="time step")
    inputs["inputs"] = Input(series, ("step", "input"), description="input signal")
    per_step = (steps, *w_out.shape[1:]), ("step", "output")[: w_out.ndim]
    per_sequence = (sequence_count,), ("sequence",)
    per_sample = (sequence_count, steps, w_out[0].size), ("sequence", "step", "output")
    per_block = (block_count,), ("block",)
    outputs = {
        "mean": Output(*per_step, description="output mean; written with the last block"),
        "variance": Output(*per_step, description="output variance; written with the last block"),
        "sequence_mean": Output(*per_sample, description="output, averaged over a sequence's repeats"),
        "sequence_squares": Output(*per_sample, description="sum of squared deviations from that mean"),
        "sequence_scatter": Output(*per_sequence, description="repeats x variance of a repeat's squares"),
        "saturated": Output(*per_block, "int64", description="drives clipped to the drive range"),
        "flagged": Output(*per_block, "int64", description="clipped or limited readings"),
    }
    if record_states or source.scarce_readings:
        shape = steps, repeats, source.node_count
        outputs["states"] = Output(shape, ("step", "repeat", "neuron"), "float32", description="y")
    return Plan(settings, inputs, outputs, block_count)


def run_ensemble(source: StateSource, readout: Array, log: RunLog) -> None:
    """Run the unfinished sequences of `log`, each from its first step."""
    total_repeats, batch_size = log.settings["repeats"], log.settings["repeats_per_sequence"]
    blocks_per_sequence = math.ceil(log.settings["steps"] / log.settings["steps_per_block"])
    for index, first_repeat in enumerate(range(0, total_repeats, batch_size)):
        blocks = range(index * blocks_per_sequence, (index + 1) * blocks_per_sequence)
        if log.is_done(blocks[-1]):
            continue
        if log.is_done(blocks[0]) and source.scarce_readings:
            # An emulator rewrites identical values, so its finished blocks can stay finished.
            log.restart(*blocks)
            log.add_event(f"Sequence {index} starts again, because the reservoir's state was lost.")
        repeat_count = min(batch_size, total_repeats - first_repeat)
        sequence = source.start_sequence(derive_key(log.key, "sequence", index), repeat_count)
        repeat_squares = np.zeros(repeat_count)
        for block in blocks:
            repeat_squares += _run_block(sequence, readout, log, block)
            if block == blocks[-1]:
                log.write("sequence_scatter", index, repeat_count * repeat_squares.var())
            if block == len(log.record.done) - 1:
                moments = merge_sequences(log.record, np.ones_like(log.record.done))
                log.write("mean", slice(None), moments.mean)
                log.write("variance", slice(None), moments.variance)
            log.finish(block)


def _run_block(sequence: StateSequence, readout: Array, log: RunLog, block: int) -> Array:
    """Run and write one block, and return each repeat's sum of squared deviations."""
    steps_per_block, batch_size = log.settings["steps_per_block"], log.settings["repeats_per_sequence"]
    sequence_index, offset = divmod(block, len(log.record.done) // len(log["sequence_mean"]))
    steps = slice(offset * steps_per_block, (offset + 1) * steps_per_block)
    record_states = "states" in log.record.arrays
    trajectory = sequence.acquire_outputs(log["inputs"][steps], readout, record_states=record_states)
    mean, squares, repeat_squares = compute_block_moments(trajectory.outputs)
    log.write("sequence_mean", (sequence_index, steps), mean)
    log.write("sequence_squares", (sequence_index, steps), squares)
    log.write("saturated", block, trajectory.saturated)
    log.write("flagged", block, trajectory.flagged.sum())
    if trajectory.states is not None:
        repeats = slice(sequence_index * batch_size, (sequence_index + 1) * batch_size)
        log.write("states", (steps, repeats), trajectory.states)
    return repeat_squares


def merge_sequences(record: Record, is_block_done: Array) -> Moments:
    """Pool the moments of the blocks that `is_block_done` selects."""
    settings, arrays = record.settings, record.arrays
    batch_size = settings["repeats_per_sequence"]
    sizes = np.minimum(batch_size, settings["repeats"] - np.arange(0, settings["repeats"], batch_size))
    is_step_done = is_block_done.reshape(len(sizes), -1).repeat(settings["steps_per_block"], axis=1)
    counts = (sizes[:, None] * is_step_done[:, : settings["steps"]])[..., None]
    merged = merge_blocks(counts, arrays["sequence_mean"], arrays["sequence_squares"])
    return merged if arrays["w_out"].ndim == 2 else Moments(*(array[:, 0] for array in merged))
