"""A coherent core: two Clements meshes around attenuators apply a matrix's singular value decomposition."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from hwnoise.core.settings import Unit
from hwnoise.core.types import Array
from hwnoise.device.crossbar import OpticalResponse, OpticalTile, ProductReadings, ProgrammedTile
from hwnoise.device.effects import Effect
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.emulator.crossbars.photonic_core import (
    CrosstalkFraction,
    Detector,
    ErrorVariance,
    PhotonicCore,
    PhotonicSettings,
    add_thermal_crosstalk,
)
from hwnoise.kernels.pool import serial_blas


class MeshSettings(PhotonicSettings):
    d_phase: Annotated[ErrorVariance, Unit("rad²"), Effect()] = 0.0
    """The error of every angle theta and phase phi, frozen at programming."""
    d_splitter: Annotated[ErrorVariance, Unit("rad²"), Effect()] = 0.0
    """The error of each coupler's angle. A small one equals that of its 50% power ratio."""
    insertion_loss: Annotated[float, Field(ge=0, le=1), Unit("dB"), Effect()] = 0.0
    """The loss of one interferometer."""
    thermal_crosstalk: CrosstalkFraction = 0.0
    """The fraction of an angle or phase that is added to that of each adjacent interferometer of a column."""
    local_oscillator_power: Annotated[float, Field(ge=1e-12, le=10), Unit("W")] = 1e-2
    """The local oscillator's power at each homodyne detector."""

    @property
    def field_transmission(self) -> float:
        return float(10 ** (-self.insertion_loss / 20))


def program_mesh(unitary: Array, settings: MeshSettings, key: Key) -> Array:
    """Return the field matrix of a mesh that is set to `unitary`, with the errors of `settings`."""
    # Deferred, so that opening another preset does not load these kernels.
    from hwnoise.emulator.crossbars.clements import MeshAngles, compute_mesh_matrix, decompose_unitary

    random, heated = generator(key), []
    for angles, distance in zip(decompose_unitary(unitary), (2, 2, 1), strict=True):
        errors = math.sqrt(settings.d_phase) * random.standard_normal(angles.shape)
        heated.append(add_thermal_crosstalk(angles, settings.thermal_crosstalk, distance) + errors)
    splitters = math.sqrt(settings.d_splitter) * random.standard_normal((2, *heated[0].shape))
    return compute_mesh_matrix(MeshAngles(*heated), splitters, settings.field_transmission)


class MziMesh(PhotonicCore[MeshSettings]):
    """Inputs are field amplitudes, and homodyne detectors read the real part of each output."""

    settings_type = MeshSettings

    def program_tile(self, levels: Array, key: Key) -> ProgrammedTile:
        model = self.model
        with serial_blas:
            left, singular_values, right = np.linalg.svd(np.asarray(levels, float))
            rank, scale = len(singular_values), float(singular_values[0]) or 1.0
            errors = math.sqrt(model.d_phase) * generator(derive_key(key, "attenuators")).standard_normal(
                rank
            )
            angles = add_thermal_crosstalk(np.arccos(singular_values / scale), model.thermal_crosstalk)
            attenuation = model.field_transmission * np.cos(angles + errors)
            first = program_mesh(right, model, derive_key(key, "input mesh"))[:rank]
            fields = program_mesh(left, model, derive_key(key, "output mesh"))[:, :rank] * attenuation @ first
        # A path crosses one attenuator and, on average, size - 1 interferometers of each mesh.
        gain = scale / model.field_transmission ** (sum(levels.shape) - 1)
        oscillator_power = model.local_oscillator_power / self.detector.unit_power
        imaginary = fields.imag.T.astype(np.float32, order="C")
        return _MeshTile(self.detector, fields.real.T.copy(), imaginary, gain, oscillator_power)


@dataclass
class _MeshTile(OpticalTile):
    detector: Detector
    real_fields: Array
    """[input, output], like `imaginary_fields`."""
    imaginary_fields: Array
    gain: float
    oscillator_power: float
    """In the detector's unit."""

    @property
    def _input_power(self) -> int:
        """A full-scale input has one unit of power for each output."""
        return int(self.real_fields.shape[1])

    @property
    def _beat_gain(self) -> float:
        return 2 * math.sqrt(self.oscillator_power * self._input_power)

    def multiply_inputs(self, inputs: Array, key: Key, time: float = 0.0) -> ProductReadings:
        # The oscillator comes from the same laser, so the beat signal is proportional to its power.
        fields = self.detector.add_intensity_noise(inputs, 1, key) @ self.real_fields
        if self.detector.has_noise:
            # Single precision suffices for a variance, and halves the time.
            quadratures = inputs.astype(np.float32) @ self.imaginary_fields
            signal_power = np.square(fields, dtype=np.float32) + np.square(quadratures)
            total_power = self.oscillator_power + self._input_power * signal_power
            fields += self.detector.draw_noise(total_power, key) / self._beat_gain
        return ProductReadings(fields * self.gain)

    @property
    def response(self) -> OpticalResponse:
        detector, gain = self.detector, self.gain
        d_a = (detector.d_a + detector.d_s * self.oscillator_power) * (gain / self._beat_gain) ** 2
        d_s = detector.d_s * self._input_power / self._beat_gain**2
        quadratures = self.imaginary_fields.T.astype(float) * gain
        return OpticalResponse(self.real_fields.T * gain, quadratures, True, d_a, d_s, detector.d_m)
