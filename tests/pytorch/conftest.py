import importlib.util

import pytest

import hwnoise as hw

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture(autouse=True)
def seed_torch():
    import torch

    torch.manual_seed(0)


@pytest.fixture(params=["frozen_weights", "products"])
def convert_without_errors(request):
    """Convert to an error-free device. A bound that is never reached routes every product to the tiles."""
    from hwnoise.pytorch import convert_to_analog

    options = {"adc_bound": 1e9} if request.param == "products" else {}
    return lambda module: convert_to_analog(module, hw.open_device("generic", tile_inputs=24), **options)
