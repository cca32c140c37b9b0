"""The keywords of `weight_sweep`."""

from typing import Annotated

from numpy.typing import ArrayLike
from pydantic import Field, SkipValidation

from hwnoise.core.settings import Unit
from hwnoise.experiments.weights.run_inputs import LayersArgument, MetricOptions

ESSAY_FACTORS = tuple(step / 5 for step in range(1, 51))


class WeightSweepOptions(MetricOptions, total=False):
    factors: Annotated[SkipValidation[ArrayLike], Field(ESSAY_FACTORS)]
    """The multiples of the device's weight error to apply. With 1, the weights are those that it stores."""
    trials: Annotated[int, Field(5)]
    """The number of independent programmings of each layer."""
    layers: Annotated[LayersArgument, Field(None)]
    """The layers to perturb, by name or by index. The default is all."""
    fresh_draws: Annotated[bool, Field(False)]
    """Whether to program the layer again for each factor, instead of scaling one error."""
    time: Annotated[float, Unit("s"), Field(0.0)]
    """The time between programming and reading, in seconds."""
    loss: Annotated[float | None, Field(None)]
    """The loss of score, in the metric's units, by whose factor the layers are ranked. The default is 0.05
    for accuracy, and otherwise 5% of the clean score."""
