"""The shortcuts of a module's weight sweep give the scores of plain PyTorch, on the CPU and on a GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn
from torch.nn import functional

import hwnoise as hw
from hwnoise.inference.metrics import IGNORED_CLASS, resolve_metric
from hwnoise.pytorch.tensor_metrics import BatchScorer

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


class InPlaceModel(nn.Module):
    """Overwrites its input and stored outputs, and uses one layer twice."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(2, 4, 3, padding=1, padding_mode="reflect"), nn.ReLU(inplace=True)
        )
        self.spread, self.shared, self.head = (
            nn.ConvTranspose1d(4, 2, 1),
            nn.Linear(6, 6),
            nn.Linear(12, 5, False),
        )

    def forward(self, signal):
        hidden = self.spread(self.features(signal.mul_(2)))
        hidden += signal
        return self.head(self.shared(self.shared(hidden).tanh_()).flatten(1))


@pytest.mark.parametrize("metric", ["accuracy", "perplexity", "mse"])
@pytest.mark.parametrize("processor", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_a_sweep_over_many_factors_equals_plain_pytorch(processor, metric):
    module, inputs = InPlaceModel().double().to(processor), torch.randn(40, 2, 6, dtype=torch.float64)
    targets = torch.randn(40, 5, dtype=torch.float64) if metric == "mse" else torch.randint(5, (40,))
    original, options = inputs.clone(), {"factors": [0, 0.25, 1, 2, 4], "trials": 2, "batch_size": 25}
    sweep = hw.weight_sweep(
        hw.open_device("gaussian", seed=1), module, inputs, targets, metric=metric, **options
    )
    assert inputs.equal(original)
    compute_score = {
        "accuracy": lambda outputs: (outputs.argmax(1) == targets).double().mean(),
        "perplexity": lambda outputs: functional.cross_entropy(outputs, targets).exp(),
        "mse": lambda outputs: functional.mse_loss(outputs, targets),
    }[metric]
    for index in np.ndindex(sweep.scores.shape):
        outputs = sweep.perturbed_model(*index)(inputs.to(processor, copy=True)).cpu()
        assert sweep.scores[index] == pytest.approx(compute_score(outputs).item(), 1e-6)


@given(
    st.sampled_from(["accuracy", "perplexity"]),
    st.sampled_from([(9,), (3, 4)]),
    st.integers(1, 3),
    st.integers(0, 99),
)
def test_tensor_metrics_equal_the_array_metrics(name, shape, class_count, seed):
    random, metric = np.random.default_rng(seed), resolve_metric(name)
    outputs, targets = (
        random.normal(size=(3, *shape, class_count)),
        random.integers(max(2, class_count), size=shape),
    )
    targets[random.random(shape) < 0.3] = IGNORED_CLASS
    outputs[1].flat[random.integers(outputs[1].size)] = np.nan
    scorer = BatchScorer(metric, targets, torch.device("cpu"))
    actual = scorer.collect_measurements(
        [scorer.start_measurement(torch.from_numpy(item)) for item in outputs]
    )
    np.testing.assert_allclose(actual, [metric.measure_batch(item, targets) for item in outputs])
