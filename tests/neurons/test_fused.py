"""The fused reservoir against NumPy, ReservoirPy and the step-by-step loop."""

import ctypes
import mmap
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import sparse

import hwnoise as hw
from hwnoise.device.neurons import NeuronSequence
from hwnoise.emulator.neurons import coupling, product
from hwnoise.emulator.neurons.fused import advance_rows
from hwnoise.emulator.neurons.physics import make_grid

WHITE = dict.fromkeys(("d_a", "d_s", "d_m", "d_a_common", "d_m_common", "d_drive", "d_floor"), 1e-3)
SLOW = {"d_flicker": 1e-3, "d_telegraph": 1e-3, "d_drift": 1e-3, "correlation_shares": [1, 1, 0, 1]}
DEVICES = {
    "white": ("tanh", WHITE),
    "parallel": ("memristive", WHITE | SLOW | {"d_gain": 0.01, "dead_fraction": 0.1, "bandwidth": 0.2}),
    "independent repeats": (
        "optical",
        WHITE | {"layout": "multiplexed", "guard_slots": 3, "d_flicker": 1e-3},
    ),
    "multiplexed": (
        "memristive",
        WHITE
        | SLOW
        | {"layout": "multiplexed", "guard_slots": 2, "bandwidth": 0.2, "impulse_response": [0.8, 0.2]},
    ),
}
MATRICES = {
    "dense": lambda n: hw.random_matrix(n),
    "sparse": lambda n: hw.random_matrix(n, density=min(1, 2 / n)),
    "scattered": lambda n: sparse.random_array((n, n), density=0.06, rng=0) / (1 + n / 30),
    "sparse array": lambda n: sparse.random_array((n, n), density=0.02, rng=0).toarray() / 3,
    "coordinates": lambda n: sparse.coo_matrix(([0.3, 0.4, 0.2], ([0, 0, n - 1], [n - 1, n - 1, 0])), (n, n)),
    "empty": lambda n: sparse.csr_array((n, n)),
    "band": lambda n: hw.band_matrix(n, 5),
    "diagonals": lambda n: sum(sparse.eye_array(n, k=k % n - n // 3) for k in (0, 7, n // 2)) / 4,
    "wrapped": lambda n: hw.band_matrix(n, 20, "wrapped"),
    "ring": hw.ring_matrix,
    "uniform": hw.uniform_matrix,
    "constant": lambda n: np.full((n, n), -0.5 / n),
}


def make_reservoir(n, matrix="dense", input_count=2, output_count=3, **options):
    random = np.random.default_rng(n)
    return hw.Reservoir(
        w_in=random.uniform(-1, 1, (input_count, n)),
        w_res=MATRICES[matrix](n),
        w_out=random.normal(size=(n, output_count)) / n,
        bias=random.uniform(-0.3, 0.3, n),
        **{"gamma": 0.8, "beta": 0.9} | options,
    )


def make_inputs(step_count, input_count=2):
    return np.random.default_rng(1).uniform(-1, 1, (step_count, input_count))


@settings(max_examples=100)
@given(
    n=st.integers(1, 70) | st.sampled_from([97, 100, 129, 411]),
    repeats=st.integers(1, 9) | st.sampled_from([31, 33, 75]),
    matrix=st.sampled_from(list(MATRICES)),
    leak=st.sampled_from([1.0, 0.3]),
    guard=st.sampled_from([None, 0, 5, 61]),
)
def test_noise_free_kernel_matches_numpy(n, repeats, matrix, leak, guard):
    reservoir, inputs = make_reservoir(n, matrix, leak=leak), make_inputs(12)
    layout = {} if guard is None else {"layout": "multiplexed", "guard_slots": guard}
    run = (
        hw.open_device("tanh", **layout)
        .neurons.start(0, repeats, n)
        .run(reservoir, inputs, record_states=True)
    )
    y, w_res = np.zeros(n), reservoir.to_dense_coupling()
    for step, u in enumerate(inputs):
        y = (1 - leak) * y + leak * np.tanh(0.9 * u @ reservoir.w_in + 0.8 * y @ w_res + reservoir.bias)
        np.testing.assert_allclose(run.states[step], np.tile(y, (repeats, 1)), atol=3e-6)
        np.testing.assert_allclose(run.outputs[step], np.tile(y @ reservoir.w_out, (repeats, 1)), atol=3e-6)


@pytest.mark.parametrize(("n", "repeats"), [(1449, 1), (1502, 3), (1571, 2), (731, 1), (903, 14)])
def test_large_dense_product_matches_numpy(n, repeats):
    w_res, inputs = np.random.default_rng(n).normal(size=(n, n)) / n**0.5, make_inputs(8)
    reservoir = make_reservoir(n, "uniform").replace(w_res=np.asfortranarray(w_res) if n % 2 else w_res)
    run = hw.open_device("tanh").neurons.start(0, repeats, n).run(reservoir, inputs, record_states=True)
    y = np.zeros(n)
    for states, u in zip(run.states, inputs, strict=True):
        y = np.tanh(0.9 * u @ reservoir.w_in + 0.8 * y @ w_res + reservoir.bias)
        np.testing.assert_allclose(states, np.tile(y, (repeats, 1)), atol=6e-6)


def test_a_run_retains_its_own_copy_of_a_large_matrix():
    w_res = np.random.default_rng(0).normal(size=(1101, 1101)) / 40
    expected = w_res.copy()
    run = hw.esn_noise(
        hw.open_device("tanh"), hw.Reservoir(w_in=np.ones(1101), w_res=w_res), [1, 1], repeats=1
    )
    w_res[:] = 0
    assert np.array_equal(run.reservoir.w_res, expected)


@pytest.mark.parametrize("repeats", [1, 64])
@pytest.mark.parametrize(("matrix", "diagonal_count"), [("ring", 1), ("band", 5)])
def test_narrow_bands_are_stored_by_diagonals(matrix, diagonal_count, repeats):
    n = 1000
    w_res = hw.ring_matrix(n) if matrix == "ring" else hw.band_matrix(n, 2)
    grid = make_grid(hw.open_device("tanh").neurons.model, 0, repeats, n)
    packed = coupling.pack_coupling(hw.Reservoir(w_in=np.ones(n), w_res=w_res), grid)
    assert len(packed.weights) < (diagonal_count + 1) * n


def test_states_match_reservoirpy():
    from reservoirpy.nodes import Reservoir

    reservoir, inputs = make_reservoir(150, "sparse", leak=0.4), make_inputs(200)
    reference = Reservoir(
        W=0.8 * reservoir.w_res.T, Win=0.9 * reservoir.w_in.T, bias=np.array(reservoir.bias), lr=0.4
    )
    run = hw.esn_noise(hw.open_device("tanh"), reservoir, inputs, repeats=1, record_states=True)
    np.testing.assert_allclose(run.states[:, 0], reference.run(inputs), atol=3e-6)


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.parametrize(
    ("n", "repeats", "matrix", "reads"),
    [
        (1, 3, "dense", 1),
        (37, 70, "dense", 3),
        (203, 41, "scattered", 1),
        (50, 2, "band", 2),
        (21, 9, "uniform", 1),
    ],
)
def test_fused_run_equals_the_loop_over_step(kind, n, repeats, matrix, reads):
    name, noise = DEVICES[kind]
    neurons = hw.open_device(name, seed=1, **noise).neurons
    reservoir, inputs = make_reservoir(n, matrix, leak=0.7, gamma=0.5), make_inputs(20)
    first, second = neurons.start(7, repeats, n), neurons.start(7, repeats, n)
    first.reads = second.reads = reads
    fused = first.run(reservoir, inputs, record_states=True)
    looped = NeuronSequence.run(second, reservoir, inputs, record_states=True)
    np.testing.assert_allclose(fused.states, looped.states, atol=1e-5)
    np.testing.assert_allclose(fused.outputs, looped.outputs, atol=1e-5)
    assert fused.saturated == looped.saturated


def test_both_paths_count_the_same_saturation_and_clipping():
    neurons = hw.open_device("optical", seed=1, adc_bits=5, adc_range=(0.2, 0.8), dac_bits=6).neurons
    reservoir, inputs = make_reservoir(30, gamma=0, beta=2), make_inputs(15)
    fused = neurons.start(1, 11, 30).run(reservoir, inputs)
    looped = NeuronSequence.run(neurons.start(1, 11, 30), reservoir, inputs)
    out_of_range = np.abs(inputs @ reservoir.input_matrix + reservoir.bias) > 1
    assert fused.saturated == looped.saturated == 11 * out_of_range.sum() > 0
    assert np.array_equal(fused.flagged, looped.flagged)
    assert fused.flagged.any()


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.parametrize("matrix", ["dense", "scattered", "uniform"])
def test_bits_depend_on_neither_threads_nor_run_splits(kind, matrix, monkeypatch):
    name, noise = DEVICES[kind]
    reservoir, inputs, results = make_reservoir(203, matrix), make_inputs(30), []
    for threads, split_step in ((1, 1), (2, 11), (5, 29)):
        monkeypatch.setenv("HWNOISE_THREADS", str(threads))
        sequence = hw.open_device(name, seed=3, **noise).neurons.start(1, 203, 203)
        results.append(
            np.concatenate([sequence.run(reservoir, part).outputs for part in np.split(inputs, [split_step])])
        )
    assert np.array_equal(results[0], results[1])
    assert np.array_equal(results[0], results[2])


@pytest.mark.parametrize("matrix", ["uniform", "band", "wrapped", "ring", "sparse"])
@pytest.mark.parametrize("repeats", [1, 64])
def test_structured_matrices_are_never_stored_dense(matrix, repeats):
    n = 4000
    grid = make_grid(hw.open_device("tanh").neurons.model, 0, repeats, n)
    packed = coupling.pack_coupling(make_reservoir(n, matrix), grid)
    assert len(packed.weights) < n * n / 25


@pytest.mark.parametrize(("n", "repeats", "guard"), [(411, 33, 0), (997, 5, 3), (1003, 75, 0), (605, 2, 5)])
def test_sparse_kernel_matches_the_loop_over_step(n, repeats, guard):
    reservoir = make_reservoir(n).replace(w_res=hw.random_matrix(n, density=0.06))
    neurons = hw.open_device("tanh", seed=1, d_a=0.01, layout="multiplexed", guard_slots=guard).neurons
    assert coupling.pack_coupling(reservoir, make_grid(neurons.model, 0, repeats, n)).kind == product.SPARSE
    fused = neurons.start(1, repeats, n).run(reservoir, make_inputs(8), record_states=True)
    looped = NeuronSequence.run(neurons.start(1, repeats, n), reservoir, make_inputs(8), record_states=True)
    np.testing.assert_allclose(fused.states, looped.states, atol=3e-6)


def test_memory_does_not_grow_with_steps_times_repeats_times_neurons():
    device, reservoir = hw.open_device("linear", d_a=1e-2), make_reservoir(100, "uniform", 1, 1)
    hw.esn_noise(device, reservoir, make_inputs(2, 1))
    peaks = []
    for steps, repeats in ((420, 5000), (840, 10_000)):
        tracemalloc.start()
        hw.esn_noise(device, reservoir, make_inputs(steps, 1), repeats=repeats)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0] < 60e6


def test_no_setting_or_array_type_causes_a_recompile():
    for name, noise in [
        *DEVICES.values(),
        ("linear", {"d_a": 1, "alpha": 1, "drive_range": (-2, 2), "adc_bits": 8}),
    ]:
        neurons = hw.open_device(name, **noise).neurons
        neurons.respond(np.zeros((3, 2), int).T)
        reservoir = hw.Reservoir(
            w_in=[1, 1], w_res=np.eye(2, dtype=np.float32).T, gamma=np.float32(0.5), leak=1
        )
        neurons.start(2**64 - 1, np.int32(5), 2).run(reservoir, np.arange(10)[::2] / 10)
    assert len(advance_rows.signatures) == 1


@pytest.mark.parametrize("run", [NeuronSequence.run, None])
@pytest.mark.parametrize(
    ("transfer", "gamma"), [("linear", 1.5), ("linear", -1e9), ("relu", 3.0), ("sinh", 1.0)]
)
def test_divergence_is_reported(run, transfer, gamma):
    sequence = hw.open_device("linear", transfer=transfer).neurons.start(0, 5, 10)
    reservoir = hw.Reservoir(w_in=np.ones(10), w_res=hw.uniform_matrix(10), gamma=gamma, beta=1)
    with pytest.raises(hw.DivergenceError, match="diverged by step"):
        (run or type(sequence).run)(sequence, reservoir, np.ones(200))


def copy_before_guard_page(value, copies):
    """Return `value` with each array copied to end at a protected page, where an overrun segfaults."""
    if isinstance(value, tuple):
        items = [copy_before_guard_page(item, copies) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if not isinstance(value, np.ndarray):
        return value
    end = -(-value.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0) == 0
    copies.append((value, memory[end - value.nbytes : end].view(value.dtype).reshape(value.shape)))
    copies[-1][1][...] = value
    return copies[-1][1]


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@settings(max_examples=150)
@given(
    n=st.integers(1, 70) | st.sampled_from([97, 129, 411]),
    repeats=st.integers(1, 9) | st.sampled_from([31, 33, 75]),
    matrix=st.sampled_from(list(MATRICES)),
    kind=st.sampled_from(list(DEVICES)),
)
def test_kernel_accesses_stay_within_array_bounds(n, repeats, matrix, kind):
    def advance_with_guard_pages(*arguments):
        copies = []
        result = advance_rows(*copy_before_guard_page(arguments, copies))
        for original, copy in copies:
            original[...] = copy
        return result

    def compute_outputs():
        sequence = hw.open_device(name, seed=1, adc_bits=12, **noise).neurons.start(1, repeats, n)
        sequence.reads = 2
        sequence.step(np.zeros((repeats, n)))
        return sequence.run(reservoir, make_inputs(3), record_states=True).outputs

    (name, noise), reservoir = DEVICES[kind], make_reservoir(n, matrix, leak=0.5)
    expected = compute_outputs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HWNOISE_THREADS", "1")
        patch.setattr("hwnoise.emulator.neurons.sequence.advance_rows", advance_with_guard_pages)
        assert np.array_equal(compute_outputs(), expected)
