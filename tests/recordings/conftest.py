import numpy as np
import pytest

import hwnoise as hw


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def simulate_network():
    """An echo state network in NumPy, independent of the emulator."""

    def compute_states(inputs, node_count=10, seed=0, input_scale=0.3):
        rng = np.random.default_rng(seed)
        matrix = rng.normal(size=(node_count, node_count))
        matrix *= 0.8 / np.abs(np.linalg.eigvals(matrix)).max()
        weights, bias = rng.uniform(-1, 1, (2, node_count)) * [[input_scale], [0.2]]
        states = np.zeros((len(inputs) + 1, node_count))
        for step, value in enumerate(inputs):
            states[step + 1] = np.tanh(matrix @ states[step] + weights * value + bias)
        return states[1:]

    return compute_states


@pytest.fixture(scope="session")
def network_recording(simulate_network):
    rng = np.random.default_rng(1)
    inputs = rng.uniform(-1, 1, 1000)
    return hw.Recording(inputs, simulate_network(inputs) + rng.normal(0, 1e-3, (1000, 10)))


@pytest.fixture(scope="session")
def load_reference(reference_data):
    def load_file(name):
        path = reference_data / "recordings" / name
        if not name.startswith("nanowire"):
            return hw.load_recording(path)
        return hw.load_recording(path, inputs="8_V[V]", states=[f"{n}_V[V]" for n in range(9, 24) if n != 17])

    return load_file
