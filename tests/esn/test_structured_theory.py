"""The theory of large reservoirs against the dense recursion, dense products and Monte Carlo."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import sparse

import hwnoise as hw
from hwnoise.experiments.esn.theory import first_order, responses
from hwnoise.experiments.esn.theory.linear_model import LinearModel
from hwnoise.experiments.esn.theory.operators import MAX_DENSE_SIZE, CouplingOperator, Window, build_operators

TERMS = [
    "d_a",
    "d_s",
    "d_m",
    "d_a_common",
    "d_m_common",
    "d_drive",
    "d_floor",
    "d_gain",
    "d_offset",
    "dead_fraction",
]


@st.composite
def draw_matrices(draw):
    n, seed = MAX_DENSE_SIZE + draw(st.integers(1, 40)), draw(st.integers(0, 99))
    kind = draw(st.sampled_from(["cut", "wrapped", "skewed", "weighted", "ring", "uniform", "random"]))
    zeta = draw(st.sampled_from([1, 2, 9, 16, 55, 120, 200, 700]))
    random = np.random.default_rng(seed)
    match kind:
        case "ring":
            return hw.ring_matrix(n)
        case "uniform":
            return hw.uniform_matrix(n)
        case "random":
            return hw.random_matrix(n, density=0.02, seed=seed)
        case "skewed":
            return sparse.triu(hw.band_matrix(n, zeta), draw(st.integers(-1, 1)), format="csr")
        case "weighted":
            matrix = hw.band_matrix(n, zeta, "wrapped")
            matrix.data *= random.uniform(-0.5, 1.5, matrix.nnz)
            return matrix
    return hw.band_matrix(n, zeta, kind)


def build_problem(w_res, step_count, **options):
    random, n = np.random.default_rng(1), w_res.shape[0]
    w_out = np.c_[np.full(n, 1 / n), random.normal(size=n), np.arange(n) == 3]
    reservoir = hw.Reservoir(w_in=random.uniform(-1, 1, n), w_res=w_res, w_out=w_out, beta=0.5, **options)
    return reservoir, random.uniform(-1, 1, step_count)


@settings(max_examples=60)
@given(draw_matrices(), st.integers(0, 300), st.integers(1, 300))
def test_operators_equal_the_dense_product(matrix, start, row_count):
    n, dense = matrix.shape[0], matrix.toarray()
    window = Window(start, np.random.default_rng(0).normal(size=(row_count, 3))[: n - start])
    for operator, expected in zip(build_operators(matrix), (dense, dense.T), strict=True):
        product = operator.multiply_window(window).expand_rows(0, n).values
        np.testing.assert_allclose(product, expected[:, start : window.stop] @ window.values, atol=1e-13)


@settings(max_examples=40)
@given(
    w_res=draw_matrices(),
    gamma=st.sampled_from([-0.7, 0.0, 0.3, 0.9, 1.1]),
    leak=st.sampled_from([1.0, 0.4]),
    step_count=st.sampled_from([1, 2, 30]),
    terms=st.dictionaries(st.sampled_from(TERMS), st.floats(1e-3, 0.1)),
    d_m=st.sampled_from([0.0, 1e-2, 0.1]),
)
def test_impulse_responses_equal_the_covariance_recursion(w_res, gamma, leak, step_count, terms, d_m):
    device = hw.open_device("linear", seed=1, alpha=0.9, bias=0.2, dark=0.1, **{"d_m": d_m} | terms)
    reservoir, inputs = build_problem(w_res, step_count, gamma=gamma, leak=leak)
    dense = reservoir.replace(w_res=w_res.toarray())
    mean, variance = LinearModel(device.neurons, dense).iterate_moments(inputs[:, None])
    theory = hw.predict_noise(device, reservoir, inputs)
    np.testing.assert_allclose(theory.mean, mean, atol=1e-11)
    np.testing.assert_allclose(theory.variance, variance, rtol=2e-6, atol=1e-20)


@settings(max_examples=10)
@given(draw_matrices(), st.sampled_from([{}, {"layout": "multiplexed", "guard_slots": 3}]))
def test_first_order_theory_does_not_depend_on_the_operator(w_res, layout):
    device = hw.open_device("tanh", seed=1, d_a=1e-4, d_m=1e-3, d_drift=1e-4, bandwidth=0.3, **layout)
    reservoir, inputs = build_problem(w_res, 8, gamma=0.8, leak=0.7)
    theory, dense = hw.predict_noise(device, reservoir, inputs), w_res.toarray()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(first_order, "build_operators", lambda _: map(CouplingOperator, (dense, dense.T)))
        expected = hw.predict_noise(device, reservoir, inputs)
    np.testing.assert_allclose(theory.variance, expected.variance, rtol=1e-9)


@pytest.mark.parametrize(("name", "level"), [("linear", 3e-2), ("tanh", 1e-4)])
@pytest.mark.parametrize(("zeta", "edges"), [(2, "cut"), (60, "wrapped")])
def test_monte_carlo_agrees_with_the_theory_of_a_band(name, level, zeta, edges):
    device, repeats = hw.open_device(name, seed=1, d_a=level, d_m=level, d_m_common=level / 10), 10_000
    reservoir, inputs = build_problem(hw.band_matrix(350, zeta, edges), 12, gamma=0.9, leak=0.8)
    theory, run = (
        hw.predict_noise(device, reservoir, inputs),
        hw.esn_noise(device, reservoir, inputs, repeats=repeats),
    )
    np.testing.assert_allclose(run.variance, theory.variance, rtol=5 * np.sqrt(2 / repeats))


@pytest.mark.parametrize("zeta", [3, 70])
def test_the_variance_stays_accurate_while_it_decays_after_an_impulse(zeta):
    device, inputs = hw.open_device("linear", d_m=2e-2), 1.0 * (np.arange(50) == 0)
    reservoir, _ = build_problem(hw.band_matrix(310, zeta), 1, gamma=0.8)
    dense = reservoir.replace(w_res=reservoir.to_dense_coupling())
    _, expected = LinearModel(device.neurons, dense).iterate_moments(inputs[:, None])
    assert expected[-1].max() < 1e-8 * expected.max()
    np.testing.assert_allclose(hw.predict_noise(device, reservoir, inputs).variance, expected, rtol=2e-6)


def test_the_memory_limit_and_the_thread_count_change_no_bit(monkeypatch):
    device = hw.open_device("linear", d_m=1e-2, d_m_common=1e-2)
    problem = build_problem(hw.band_matrix(400, 3), 40, gamma=0.8)
    expected = hw.predict_noise(device, *problem).variance
    monkeypatch.setattr(responses, "_MAX_STORED_WEIGHTS", 0)
    monkeypatch.setenv("HWNOISE_THREADS", "1")
    np.testing.assert_array_equal(hw.predict_noise(device, *problem).variance, expected)


@pytest.mark.parametrize("term", ["d_a", "d_m"])
@pytest.mark.parametrize("amplitude", [0, 1])
def test_a_large_reservoir_reports_divergence(term, amplitude):
    reservoir, inputs = build_problem(hw.band_matrix(400, 2), 100, gamma=2)
    with pytest.raises(hw.DivergenceError):
        hw.predict_noise(hw.open_device("linear", **{term: 1e-2}), reservoir, amplitude * inputs)
