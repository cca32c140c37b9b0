"""A layer whose weights are pairs of cells that change only by pulses."""

import math

import numpy as np
import torch
from torch import Tensor

from hwnoise.core.types import Array
from hwnoise.device.keys import Key
from hwnoise.device.mapping.slices import compute_signal, split_polarities
from hwnoise.device.pulse_model import PulseModel

_HEADROOM = 2.0
"""The weight of a pair's full range, as a multiple of the layer's largest initial weight."""


class PulsedWeights:
    """The cells of `parameter`, whose matrix has `input_count` inputs."""

    def __init__(self, model: PulseModel, parameter: Tensor, input_count: int) -> None:
        self._model, self._parameter = model, parameter.detach()
        weights = self._parameter.cpu().double().numpy()
        scale = _HEADROOM * max(np.abs(weights).max(), 1 / math.sqrt(input_count))
        # Cells with both polarities start mid-range, and others at the end that their pulses leave.
        level = 0.0 if model.depression is None else 1.0 if model.potentiation is None else 0.5
        self.state = torch.from_numpy(
            model.create_cells(level + self._split_change(weights / scale)).get_state()
        )
        self.scale = torch.tensor(scale, dtype=torch.float64)

    def _split_change(self, change: Array) -> Array:
        """Return the changes [polarity, ...] of the levels that change their difference by `change`."""
        if self._model.depression is None:
            return split_polarities(change)
        if self._model.potentiation is None:
            return -split_polarities(-change)
        return np.stack([change / 2, change / -2])

    def apply_update(self, key: Key) -> int:
        """Replace the optimiser's change of the parameter by the effect of pulses, and count them."""
        cells, scale = self._model.restore_cells(self.state.numpy(), key), float(self.scale)
        change = self._parameter.cpu().double().numpy() / scale - compute_signal(cells.levels)
        self._parameter.copy_(
            torch.from_numpy(compute_signal(cells.apply_update(self._split_change(change))) * scale)
        )
        self.state.copy_(torch.from_numpy(cells.get_state()))
        return cells.pulse_count
