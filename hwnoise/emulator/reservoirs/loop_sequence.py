"""Repeats of an emulated delay loop: the kernel's arguments, and their partition between threads."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import DivergenceError
from hwnoise.core.types import Array
from hwnoise.device.keys import Key
from hwnoise.device.loop_model import LoopModel
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.state_source import StateReadings, StateSequence
from hwnoise.emulator.neurons.data import Grid, OctaveBank, Physics, Relaxation, Scratch
from hwnoise.emulator.neurons.physics import make_physics
from hwnoise.emulator.reservoirs.loop_kernel import Loop, LoopState, Workspace, advance_loops
from hwnoise.emulator.reservoirs.one_pole import make_one_pole
from hwnoise.kernels.buffers import allocate_aligned, round_up
from hwnoise.kernels.pool import get_thread_count, map_blocks
from hwnoise.kernels.vector import GROUP_SIZE
from hwnoise.physics.converters import make_converter
from hwnoise.runfile.storage import check_memory

_KEY_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MIN_SAMPLES_PER_JOB, _JOBS_PER_THREAD = 1_000_000, 4
_SAMPLES_PER_CALL = 2**29
"""About a second of computation, after which Ctrl-C can interrupt."""
_MIN_LINE_ADVANCE = 2048
_OUTSIDE_NEURON: dict[str, Any] = {
    **dict.fromkeys(("bandwidth", "dac_bits", "adc_bits", "adc_range", "step_time")),
    **{"impulse_response": (), "dark": 0.0, "d_floor": 0.0, "guard_slots": 0},
}
"""The neutral values of the settings that the loop applies itself."""


def _bind_states(node: Any, allocate: Callable[[Array], Array]) -> Any:
    """Return a copy of a `Physics` whose mutable arrays are private, and whose states are from `allocate`."""
    if isinstance(node, Relaxation):
        return node._replace(state=allocate(node.state))
    if isinstance(node, OctaveBank):
        return node._replace(phases=node.phases.copy())
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return node._make(_bind_states(item, allocate) for item in node)
    return node


class LoopProgram:
    """The constant arguments of the kernel, which all sequences of one loop share."""

    def __init__(
        self,
        model: LoopModel,
        neuron: NeuronModel,
        slot_count: int,
        delay_nodes: int,
        spread: tuple[Array, Array] | None,
    ) -> None:
        """`spread` holds each node's gain and offset, if they differ."""
        oversampling, guard_slots = model.samples_per_node, neuron.guard_slots
        step_samples, sample_time = slot_count * oversampling, neuron.slot_time / oversampling
        mask = allocate_aligned(model.input_count, round_up(step_samples, GROUP_SIZE))
        node_samples = slice(guard_slots * oversampling, (guard_slots + model.node_count) * oversampling)
        mask[:, node_samples] = model.input_gain * model.build_mask().repeat(oversampling, axis=1)
        sample_spread = np.zeros((2, 0 if spread is None else step_samples), np.float32)
        if spread is not None:
            sample_spread[0] = 1  # in the guard slots
            sample_spread[:, node_samples] = np.repeat(spread, oversampling, axis=1)
        taps = np.zeros(max(0, (len(neuron.impulse_response) - 1) * oversampling + 1), np.float32)
        taps[::oversampling] = neuron.impulse_response
        min_drive, max_drive = neuron.drive_range or (-math.inf, math.inf)
        self.node_count = model.node_count
        self.loop = Loop(
            mask=mask,
            spread=sample_spread,
            step_samples=step_samples,
            delay_samples=delay_nodes * oversampling + model.delay_offset,
            samples_per_node=oversampling,
            first_node_sample=node_samples.start + oversampling - 1 - model.read_offset,
            feedback_gain=model.feedback_gain,
            min_drive=min_drive,
            max_drive=max_drive,
            dac=make_converter(neuron.dac_bits, neuron.drive_range),
            low_pass=make_one_pole(neuron.bandwidth, sample_time),
            taps=taps,
            high_pass=make_one_pole(model.highpass_frequency, sample_time),
            dark=neuron.dark,
            meter_sigma=math.sqrt(neuron.d_floor),
            adc=make_converter(neuron.adc_bits, neuron.adc_range),
        )
        grid = Grid(np.uint64(0), 1, 0, step_samples, step_samples, 1, True, step_samples)
        element = neuron.replace(**_OUTSIDE_NEURON, slot_time=sample_time)
        self._physics = make_physics(element, grid, (np.zeros(0), np.zeros(0)), 0.0, 0.0)
        initial_states: list[Array] = []

        def collect_state(state: Array) -> Array:
            initial_states.append(state)
            return state

        _bind_states(self._physics, collect_state)
        self.initial_element = np.concatenate(initial_states)

    def allocate_workspace(self) -> tuple[Physics, Workspace]:
        loop, element, offset = self.loop, self.initial_element.copy(), 0

        def slice_element(state: Array) -> Array:
            nonlocal offset
            offset += len(state)
            return element[offset - len(state) : offset]

        padded_size = round_up(loop.step_samples + 4 * GROUP_SIZE, GROUP_SIZE)
        buffers = allocate_aligned(len(Scratch._fields) + 2, GROUP_SIZE + padded_size)
        masked_input, readings, *tiles = buffers[:, GROUP_SIZE:]
        line = allocate_aligned(2 * loop.delay_samples + padded_size + _MIN_LINE_ADVANCE)
        workspace = Workspace(Scratch(*tiles), masked_input, readings, line, element)
        gains, offsets = loop.spread.copy()  # the kernel overwrites them for each chunk
        physics = self._physics._replace(gains=gains, offsets=offsets)
        return _bind_states(physics, slice_element), workspace


class LoopSequence(StateSequence):
    def __init__(
        self, program: LoopProgram, validate_inputs: Callable[[ArrayLike], Array], key: Key, repeat_count: int
    ) -> None:
        self._program, self._validate_inputs, self._step_count = program, validate_inputs, 0
        loop = program.loop
        history_size = len(loop.taps) + loop.step_samples if len(loop.taps) else 0
        state_size = loop.delay_samples + history_size + len(program.initial_element) + 6
        check_memory(4 * repeat_count * state_size, f"The state of {repeat_count:,} repeats of this loop")
        self._state = LoopState(
            keys=np.arange(repeat_count, dtype=np.uint64) * _KEY_INCREMENT + np.uint64(key),
            delayed=np.zeros((repeat_count, loop.delay_samples), np.float32),
            levels=np.zeros((repeat_count, 2)),
            tap_history=np.zeros((repeat_count, history_size), np.float32),
            element=np.tile(program.initial_element, (repeat_count, 1)),
        )

    def acquire_states(self, inputs: ArrayLike) -> StateReadings:
        program, series = self._program, np.array(self._validate_inputs(inputs), np.float32, order="C")
        repeat_count, step_count = len(self._state.keys), len(series)
        shape = repeat_count, step_count, program.node_count
        check_memory(4 * math.prod(shape), f"Recording {repeat_count:,} repeats of {step_count:,} steps")
        outputs = np.empty(shape, np.float32), np.empty(shape[:2], np.int32)

        def run_job(repeat_range: tuple[int, int]) -> tuple[int, int]:
            physics, workspace = program.allocate_workspace()
            return advance_loops(
                program.loop, physics, self._state, workspace, series, outputs, repeat_range, self._step_count
            )

        repeat_samples = step_count * program.loop.step_samples
        job_count = min(
            repeat_count * repeat_samples // _MIN_SAMPLES_PER_JOB, _JOBS_PER_THREAD * get_thread_count()
        )
        job_size = max(1, min(-(-repeat_count // max(1, job_count)), _SAMPLES_PER_CALL // repeat_samples))
        jobs = [(first, min(first + job_size, repeat_count)) for first in range(0, repeat_count, job_size)]
        results = map_blocks(run_job, jobs)
        self._step_count += step_count
        if diverged_steps := [step for _, step in results if step >= 0]:
            raise DivergenceError.at_step(min(diverged_steps))
        return StateReadings(*outputs, sum(saturated_count for saturated_count, _ in results))
