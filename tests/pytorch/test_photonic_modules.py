"""A module on a photonic core: the fused multiplier against the generic one."""

import numpy as np
import pytest

import hwnoise as hw

torch = pytest.importorskip("torch")


def compute_outputs(preset, **settings):
    """Return the outputs for two batches of 1,000 copies of one input."""
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv2d(2, 7, 3), torch.nn.Flatten(), torch.nn.Linear(14, 6)).eval()
    inputs, outputs = torch.randn(1, 2, 3, 4).expand(2000, -1, -1, -1), []

    def record_outputs(values, targets):
        outputs.append(values.numpy().copy())
        return 0.0

    device = hw.open_device(preset, seed=1, tile_inputs=8, tile_outputs=4, **settings)
    options = {"metric": record_outputs, "trials": 1, "times": [0], "batch_size": 1000}
    hw.analog_inference(device, module, inputs, None, **options)
    return outputs[-1]


@pytest.mark.parametrize(
    ("preset", "errors"), [("mzi_mesh", {"d_phase": 0.01}), ("microring", {"d_tuning": 0.01})]
)
def test_outputs_have_the_distribution_of_the_generic_path(preset, errors, monkeypatch):
    from hwnoise.pytorch import engine_layers

    settings = {"photons_per_multiplication": 1e3, "thermal_noise": False, **errors}
    with monkeypatch.context() as patch:
        patch.setattr(engine_layers, "CrossbarMultiplier", None)
        actual = compute_outputs(preset, **settings)
    monkeypatch.setattr(engine_layers, "is_optical", lambda matrix: False)
    expected = compute_outputs(preset, **settings)
    assert len(np.unique(actual, axis=0)) == 2000
    # Five standard errors of the difference of two samples.
    assert np.abs((actual - expected).mean(axis=0) / expected.std(axis=0)).max() < 5 * np.sqrt(2 / 2000)
    assert actual.std(axis=0) == pytest.approx(expected.std(axis=0), rel=5 * np.sqrt(1 / 2000))
