"""The memristor models compared with aihwkit's implementation, if it is installed."""

import pytest

torch = pytest.importorskip("torch")
inference = pytest.importorskip("aihwkit.inference")

DAY = 86_400
CELLS = 200_000


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def assert_same_moments(actual, expected, tolerance):
    assert actual.mean() == pytest.approx(expected.mean(), abs=tolerance * float(expected.std()))
    assert actual.std() == pytest.approx(expected.std(), rel=tolerance)


@pytest.mark.parametrize("time", [0, 3600, 365 * DAY])
@pytest.mark.parametrize("level", [0, 0.02, 0.1, 0.5, 1])
def test_pcm_conductances(cells_at, level, time):
    model, target = inference.PCMLikeNoiseModel(g_max=25.0), torch.full((CELLS,), 25.0 * level)
    programmed = model.apply_programming_noise_to_conductance(target)
    expected = model.apply_drift_noise_to_conductance(
        programmed, model.generate_drift_coefficients(target), time
    )
    assert_same_moments(25 * cells_at(level, "pcm").values(time), expected.numpy(), 0.015)


@pytest.mark.parametrize("time", [1, DAY, 2 * DAY])
@pytest.mark.parametrize("level", [0, 0.02, 0.1, 0.5, 1])
def test_rram_conductances(cells_at, level, time):
    target = torch.full((CELLS,), 40.0 * level)
    expected = inference.ReRamWan2022NoiseModel(g_max=40.0).apply_drift_noise_to_conductance(
        target, target, time
    )
    assert_same_moments(40 * cells_at(level, "rram").values(time), expected.numpy(), 0.015)


@pytest.mark.parametrize("time", [1, DAY, 365 * DAY])
def test_pcm_weights(synapses, weights, time):
    # This call keeps both cells of a pair, as hwnoise does. aihwkit's tiles split the weights again.
    expected = inference.PCMLikeNoiseModel(g_max=25.0).apply_noise(torch.from_numpy(weights), time).numpy()
    assert_same_moments(synapses("pcm").program(weights, 1).values(time) - weights, expected - weights, 0.015)
