"""PyTorch's fused recurrent functions, unrolled so that each product is a call of `functional.linear`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

type _State = Sequence[Tensor]
"""The hidden state, and for an LSTM also the cell state."""
type _Cell = Callable[[Tensor, Tensor, _State], _State]
"""Maps the products with the input and with the hidden state, and the previous state, to the next state."""


def _step_lstm(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _step_gru(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    size = 2 * state[0].shape[-1]
    reset, update = (from_input[..., :size] + from_hidden[..., :size]).sigmoid().chunk(2, -1)
    candidate = (from_input[..., size:] + reset * from_hidden[..., size:]).tanh()
    return (candidate + update * (state[0] - candidate),)


def _step_tanh(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    return ((from_input + from_hidden).tanh(),)


def _step_relu(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    return ((from_input + from_hidden).relu(),)


def _run_cell(cell: _Cell, inputs: Tensor, state: Any, *parameters: Any) -> Any:
    input_weights, hidden_weights = parameters[:2]
    input_bias, hidden_bias = (*parameters[2:], None, None)[:2]
    states = [state] if isinstance(state, Tensor) else state
    from_input = functional.linear(inputs, input_weights, input_bias)
    result = cell(from_input, functional.linear(states[0], hidden_weights, hidden_bias), states)
    return result[0] if isinstance(state, Tensor) else tuple(result)


def _run_direction(
    cell: _Cell, data: Tensor, batch_sizes: list[int], state: _State, parameters: list[Any], is_reversed: bool
) -> tuple[Tensor, _State]:
    """Run one direction of one layer over packed `data`, and return its outputs and final state."""
    input_weights, hidden_weights, input_bias, hidden_bias, *projection = parameters
    steps, outputs = functional.linear(data, input_weights, input_bias).split(batch_sizes), []
    for from_input in reversed(steps) if is_reversed else steps:
        count = len(from_input)
        active = [part[:count] for part in state]
        hidden, *rest = cell(from_input, functional.linear(active[0], hidden_weights, hidden_bias), active)
        outputs.append(functional.linear(hidden, projection[0]) if projection else hidden)
        state = [
            new if count == len(old) else torch.cat([new, old[count:]])
            for new, old in zip((outputs[-1], *rest), state, strict=True)
        ]
    return torch.cat(outputs[::-1] if is_reversed else outputs), state


def _run_packed(cell: _Cell, data: Tensor, batch_sizes: list[int], *arguments: Any) -> tuple[Tensor, ...]:
    state, parameters, has_biases, layer_count, dropout, is_training, is_bidirectional = arguments
    direction_count, states = 1 + is_bidirectional, [state] if isinstance(state, Tensor) else state
    stride, final_states = len(parameters) // (layer_count * direction_count), []
    for layer_index in range(layer_count):
        data, outputs = functional.dropout(data, dropout, is_training) if layer_index else data, []
        for direction in range(direction_count):
            index = layer_index * direction_count + direction
            group = list(parameters[index * stride : (index + 1) * stride])
            group[2:2] = [] if has_biases else [None, None]
            initial = [part[index] for part in states]
            output, final = _run_direction(cell, data, batch_sizes, initial, group, direction == 1)
            outputs.append(output)
            final_states.append(final)
        data = torch.cat(outputs, -1)
    return data, *(torch.stack(parts) for parts in zip(*final_states, strict=True))


def _run_sequence(cell: _Cell, inputs: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Accept both signatures of `torch.lstm`: for a packed sequence, and for a padded one."""
    if inputs.ndim == 2:
        return _run_packed(cell, inputs, arguments[0].tolist(), *arguments[1:])
    is_batch_first = arguments[-1]
    steps = inputs.transpose(0, 1) if is_batch_first else inputs
    data, *states = _run_packed(cell, steps.flatten(0, 1), [steps.shape[1]] * len(steps), *arguments[:-1])
    outputs = data.unflatten(0, steps.shape[:2])
    return outputs.transpose(0, 1) if is_batch_first else outputs, *states


_CELLS = {"lstm": _step_lstm, "gru": _step_gru, "rnn_tanh": _step_tanh, "rnn_relu": _step_relu}
RECURRENT_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    getattr(torch, name + suffix): functools.partial(run, cell)
    for name, cell in _CELLS.items()
    for suffix, run in (("", _run_sequence), ("_cell", _run_cell))
}
"""The replacement of each fused function."""
