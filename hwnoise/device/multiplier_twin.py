"""The crossbar that applies a `MultiplierModel`'s errors to any weights."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from hwnoise.core.settings import NonNegative
from hwnoise.core.types import Array
from hwnoise.device.crossbar import Crossbar, ProductReadings, ProgrammedTile
from hwnoise.device.effects import Effect
from hwnoise.device.keys import Key
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.device.multiplier_model import MultiplierModel

_Scale = Annotated[NonNegative, Effect(neutral=0.0)]


class MultiplierSettings(MappingSettings):
    """The settings of a multiplier's twin. Each scale multiplies the amplitude of one fitted error."""

    noise_scale: _Scale = 1.0
    """Multiplies the noise between two reads."""
    static_error_scale: _Scale = 1.0
    """Multiplies the repeatable errors of gain and offset."""
    crosstalk_scale: _Scale = 1.0
    """Multiplies the crosstalk."""
    nonlinearity_scale: _Scale = 1.0
    """Multiplies the deviation of the fitted curves from straight lines."""
    model_error_scale: _Scale = 1.0
    """Multiplies the repeatable residual that the model does not explain."""


class MultiplierTwin(Crossbar):
    """The static error belongs to the array's positions. Gains and the dark reading are calibrated out."""

    repeatable = True
    model: MultiplierSettings

    def __init__(self, fitted: MultiplierModel, settings: MultiplierSettings) -> None:
        self.fitted, self.model = fitted, settings
        self.max_shape = fitted.levels.shape
        self.has_signed_weights, self.has_signed_inputs = (
            bool(fitted.levels.min() < 0),
            fitted.has_signed_inputs,
        )

    def replace_model(self, model: MultiplierSettings) -> MultiplierTwin:
        return MultiplierTwin(self.fitted, model)

    def program_tile(self, levels: Array, key: Key) -> ProgrammedTile:
        if not (self.has_signed_weights or levels.any()):
            return _UnusedTile(levels)
        padded = np.zeros(self.max_shape)
        padded[: levels.shape[0], : levels.shape[1]] = levels
        matrix = self.fitted.compute_matrix(padded, self.model.crosstalk_scale, self.model.static_error_scale)
        return _MultiplierTile(self.fitted, self.model, matrix, levels.shape)


@dataclass
class _UnusedTile(ProgrammedTile):
    """The negative half of non-negative weights. Reading it would cancel the recorded static error."""

    levels: Array

    def multiply_inputs(self, inputs: Array, key: Key, time: float = 0.0) -> ProductReadings:
        return ProductReadings(np.zeros((len(inputs), len(self.levels))))

    def compute_mean_levels(self, time: float = 0.0) -> Array:
        return self.levels


@dataclass
class _MultiplierTile(ProgrammedTile):
    fitted: MultiplierModel
    settings: MultiplierSettings
    matrix: Array
    shape: tuple[int, ...]

    def multiply_inputs(self, inputs: Array, key: Key, time: float = 0.0) -> ProductReadings:
        fitted, settings = self.fitted, self.settings
        drives = np.zeros((len(inputs) + 1, self.matrix.shape[1]))  # the last row is the dark reading
        drives[:-1, : self.shape[1]] = inputs * fitted.input_scale
        outputs = fitted.predict_outputs(drives, self.matrix, settings.nonlinearity_scale)
        readings = fitted.add_residuals(outputs[:-1], key, settings.noise_scale, settings.model_error_scale)
        return ProductReadings(
            ((readings - outputs[-1]) / (fitted.gains * fitted.input_scale))[:, : self.shape[0]]
        )

    def compute_mean_levels(self, time: float = 0.0) -> Array:
        return (self.matrix / self.fitted.gains[:, None])[: self.shape[0], : self.shape[1]]
