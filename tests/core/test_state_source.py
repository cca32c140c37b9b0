import numpy as np
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.device.state_source import NeuronRecurrence, StateSequence

INPUTS = np.sin(np.arange(24) / 3)


def build_reservoir(node_count):
    w_res = hw.random_matrix(node_count)
    return hw.Reservoir(w_in=np.linspace(-1, 1, node_count), w_res=w_res, gamma=0.6, leak=0.7, bias=0.1)


def test_recurrence_matches_the_reservoir_equation():
    reservoir, state, expected = build_reservoir(7), np.zeros(7), []
    for sample in INPUTS:
        state = 0.3 * state + 0.7 * np.tanh(
            0.4 * sample * reservoir.w_in + 0.6 * state @ reservoir.w_res + 0.1
        )
        expected.append(state)
    source = NeuronRecurrence(hw.open_device("tanh").neurons, reservoir)
    readings = source.start_sequence(0, 2).acquire_states(INPUTS)
    assert source.node_count == 7
    np.testing.assert_allclose(readings.values, [expected, expected], atol=1e-5)


@given(node_count=st.integers(2, 40), repeat_count=st.integers(1, 9), split_index=st.integers(1, 23))
def test_sequence_continues_across_calls(node_count, repeat_count, split_index):
    source = NeuronRecurrence(hw.open_device("optical", seed=1).neurons, build_reservoir(node_count))
    expected = source.start_sequence(5, repeat_count).acquire_states(INPUTS).values
    sequence = source.start_sequence(5, repeat_count)
    parts = [sequence.acquire_states(inputs).values for inputs in np.split(INPUTS, [split_index])]
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), expected)


@pytest.mark.parametrize("readout_shape", [(9,), (9, 3)])
def test_fused_readout_equals_the_default_readout(readout_shape):
    source = NeuronRecurrence(hw.open_device("optical", seed=1).neurons, build_reservoir(9))
    readout = np.random.default_rng(0).normal(size=readout_shape)
    fused = source.start_sequence(5, 4).acquire_outputs(3 * INPUTS, readout)
    default = StateSequence.acquire_outputs(source.start_sequence(5, 4), 3 * INPUTS, readout)
    np.testing.assert_allclose(fused.outputs, default.outputs, atol=1e-5)
    np.testing.assert_array_equal(fused.flagged, default.flagged)
    assert fused.saturated == default.saturated > 0
