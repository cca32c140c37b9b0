"""The contract of a matrix product, wherever it is computed.

A crossbar multiplies one tile in normalised units. Scaling, sign mapping, tiling, bit slicing and drift
compensation are implemented once above it, in `hwnoise.device.mapping`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hwnoise.core.settings import Settings
from hwnoise.core.types import Array
from hwnoise.device.keys import Key


@dataclass(frozen=True)
class ProductReadings:
    values: Array
    """[batch, output], in the units of inputs @ levels.T."""
    clipped_fractions: Array | float = 0.0
    """The fraction of each input vector's readings that saturated the ADC. Broadcasts to [batch]."""


class ProgrammedTile(ABC):
    """One programming of a tile."""

    pulse_count: int | None = None
    """The number of write pulses that the programming took; None if they are not counted."""
    note: str = ""
    """A caveat for the result, such as the number of cells that missed their level."""

    @abstractmethod
    def multiply_inputs(self, inputs: Array, key: Key, time: float = 0.0) -> ProductReadings:
        """Return inputs[batch, input] @ levels.T, `time` seconds after programming.

        Emulated read noise is determined by `key`. Calls are never concurrent.
        """

    def compute_mean_levels(self, time: float = 0.0) -> Array | None:
        """Return the effective levels[output, input] without read noise, if a model provides them.

        With None, they are measured with one-hot inputs.
        """
        return None

    def is_loaded(self) -> bool:
        """Return whether an array without `retains_tiles` still holds this tile, which saves a rewrite."""
        return False


@dataclass(frozen=True)
class OpticalResponse:
    """A tile whose outputs are inputs @ levels.T, with detector noise of variance d_a + d_s * power.

    In a coherent tile, one laser's noise scales all outputs, and the power is the sum of the squares of the
    output and of inputs @ power_levels.T. Otherwise each input has its own laser, the power is
    abs(inputs) @ power_levels.T, and negative inputs take a second product, which doubles `d_a`.
    """

    levels: Array
    """[output, input], like `power_levels`."""
    power_levels: Array
    is_coherent: bool
    d_a: float
    d_s: float
    d_laser: float
    """The relative variance of a laser's power."""


class OpticalTile(ProgrammedTile):
    """An emulated tile with a fused fast path, which computes its `response` instead of calling it."""

    @property
    @abstractmethod
    def response(self) -> OpticalResponse: ...

    def compute_mean_levels(self, time: float = 0.0) -> Array:
        return self.response.levels


class Crossbar(ABC):
    """An array that multiplies one tile, `device.crossbar`. `program_matrix` maps any matrix onto it.

    A subclass defines `program_tile`, and overrides the attributes that differ from these defaults.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> device = hw.open_device("mzi_mesh", seed=1)
    >>> tile = device.crossbar.program_tile(np.eye(2), device.keys.fresh())
    >>> tile.multiply_inputs(np.ones((5, 2)), device.keys.fresh()).values.shape
    (5, 2)
    """

    max_shape: tuple[int, int]
    """The maximum (output count, input count) of one tile."""
    has_signed_weights: bool = True
    """Whether levels lie in [-1, 1]. Otherwise they lie in [0, 1], and signs are mapped onto them."""
    has_signed_inputs: bool = True
    """Whether inputs lie in [-1, 1]. Otherwise they lie in [0, 1], and negative parts are read separately."""
    has_converters: bool = True
    """Whether readings have passed an ADC. Otherwise `adc_bits` and `output_noise` can emulate one."""
    retains_tiles: bool = True
    """Whether a tile stays valid when another is programmed. Otherwise each tile is programmed immediately
    before it is read, and analog inference runs layer by layer."""
    repeatable: bool = False
    """Whether programming and reading take no bench time, and are deterministic for a key."""
    max_time: float = math.inf
    """The maximum time since programming at which a tile can be read."""
    model: Settings | None = None
    """An emulator's settings. The noise budget ranks the fields that are marked with `Effect`."""

    @abstractmethod
    def program_tile(self, levels: Array, key: Key) -> ProgrammedTile:
        """Store one tile.

        Parameters
        ----------
        levels : numpy.ndarray
            The normalised weights as [output, input], within `max_shape`.
        key : int
            The key that determines emulated errors, such as `device.keys.fresh()`.

        Returns
        -------
        ProgrammedTile
            The programming. Its `multiply_inputs(inputs, key, time)` reads products.
        """

    def replace_model(self, model: Any) -> Crossbar:
        """Return the same array with other settings. A subclass that has a `model` implements this.

        :meta private:
        """
        raise NotImplementedError

    def log_write_estimate(self, shapes: list[tuple[int, int]]) -> None:  # noqa: B027
        """Log the write count and duration of a run, from the `shapes` of its `program_tile` calls.

        :meta private:
        """

    def attach_run(
        self, path: Path | None, is_resumed: bool, add_event: Callable[[str], None]
    ) -> AbstractContextManager[None]:
        """Return the context of a run with the file `path`, in which a bench logs its writes and readings.

        :meta private:
        """
        return nullcontext()
