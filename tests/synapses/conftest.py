import numpy as np
import pytest

from hwnoise.device.synapse_model import SynapseModel
from hwnoise.emulator.synapses.build import build_synapses


@pytest.fixture(scope="session")
def synapses():
    """A factory of emulated synapses, from a cell type and its settings."""
    return lambda cell, **settings: build_synapses(SynapseModel.parse({"cell": cell, **settings}))


@pytest.fixture(scope="session")
def cells_at(synapses):
    """A function that programs 200,000 cells to one level, which resolves a standard deviation to 0.16%."""
    return lambda level, cell, **settings: synapses(cell, **settings).cells.write(np.full(200_000, level), 1)


@pytest.fixture(scope="session")
def weights():
    """A skewed layer whose rows differ in scale, with a shape that is no multiple of a tile size."""
    random = np.random.default_rng(0)
    rows = (random.normal(0.3, 1, (203, 517)) - random.exponential(0.5, (203, 517))) * 0.05
    return (rows * random.uniform(0.3, 1, (203, 1))).astype(np.float32)
