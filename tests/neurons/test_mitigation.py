import numpy as np
import pytest

import hwnoise as hw
from hwnoise.device.neurons import NeuronSequence
from hwnoise.device.state_source import NeuronRecurrence


def measure_variance(**settings):
    return hw.open_device("linear", seed=1, **settings).neurons.respond(np.ones((100_000, 2))).var(axis=0)[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"averaging": 4, "d_a": 1, "d_a_common": 1}, 0.5),
        ({"averaging": 4, "d_drift": 1, "drift_time": 1e6}, 1),
        ({"pooling": 4, "d_a": 1, "d_a_common": 1}, 1.25),
        ({"ghost": True, "d_a": 1, "d_a_common": 5}, 2),
        ({"ghost": True, "d_m": 1, "d_m_common": 1}, 2),
    ],
)
def test_mitigation_removes_the_expected_noise_component(settings, expected):
    assert measure_variance(**settings) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("w_res", [hw.random_matrix(9), hw.ring_matrix(9), hw.uniform_matrix(9)])
@pytest.mark.parametrize(
    "mitigation",
    [{"averaging": 3}, {"pooling": 2}, {"ghost": True}, {"pooling": 3, "ghost": True, "ghost_drive": -1}],
)
def test_folded_run_equals_the_loop_over_step(mitigation, w_res):
    neurons = hw.open_device("optical", seed=1, d_a_common=1e-3, **mitigation).neurons
    reservoir = hw.Reservoir(w_in=np.linspace(-2, 2, 9), w_res=w_res, leak=0.6, bias=0.1)
    inputs = np.sin(np.arange(20))
    folded = neurons.start(1, 5, 9).run(reservoir, inputs, record_states=True)
    looped = NeuronSequence.run(neurons.start(1, 5, 9), reservoir, inputs, record_states=True)
    np.testing.assert_allclose(folded.states, looped.states, atol=1e-5)
    np.testing.assert_allclose(folded.outputs, looped.outputs, atol=1e-5)


def test_mitigation_wraps_a_bench():
    with (
        hw.open_device("sim:optical", seed=1) as baseline,
        hw.open_device("sim:optical", seed=2, averaging=4) as averaged,
    ):
        baseline, averaged = (
            hw.esn_noise_study(bench, neurons=10, steps=10, repeats=400) for bench in (baseline, averaged)
        )
    assert averaged.origin == "virtual bench"
    assert baseline.mean_variance / averaged.mean_variance == pytest.approx(4, rel=0.15)


def test_theory_rejects_a_mitigated_device():
    reservoir = hw.Reservoir(w_in=[1], w_res=[[1]])
    with pytest.raises(hw.InputError, match="without remedies"):
        hw.predict_noise(hw.open_device("linear", d_a=1, pooling=2), reservoir, [0])


def test_a_large_uniform_reservoir_is_pooled_without_a_dense_matrix():
    device = hw.open_device("linear", seed=1, d_a=1, pooling=4)
    run = hw.esn_noise_study(device, neurons=50_000, gamma=0.5, steps=3, repeats=2, period=4)
    np.testing.assert_allclose(run.mean, [0, 0.5, 0.25], atol=0.01)


def test_the_bench_time_counts_every_read():
    with hw.open_device("sim:optical") as baseline, hw.open_device("sim:optical", averaging=4) as averaged:
        reservoir = hw.Reservoir(w_in=np.ones(7), w_res=np.eye(7))
        sources = [NeuronRecurrence(bench.neurons, reservoir) for bench in (baseline, averaged)]
        seconds = [source.estimate_duration(10, 5) for source in sources]
    assert seconds[1] == pytest.approx(4 * seconds[0])
    assert seconds[0] > 0
