"""The crossbar that applies an `ArrayModel`'s errors to any weights."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.polynomial import polynomial
from pydantic import Field

from hwnoise.core.errors import InputError
from hwnoise.core.settings import NonNegative
from hwnoise.core.types import Array
from hwnoise.device.array_model import (
    ArrayModel,
    compute_input_terms,
    compute_output_terms,
    iterate_noise_terms,
)
from hwnoise.device.crossbar import Crossbar, ProductReadings, ProgrammedTile
from hwnoise.device.device import Device
from hwnoise.device.effects import Effect
from hwnoise.device.keys import Key, KeySource, derive_key, generator
from hwnoise.device.mapping.crossbar_synapses import fit_mapping
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.device.multiplier_model import compute_crosstalk_terms
from hwnoise.device.synapses import validate_time

_UNLIMITED_SIZE = 2**31
_Scale = Annotated[float, Field(ge=0, le=10**6)]


class ArrayTwinSettings(MappingSettings):
    """The settings of an array's twin. Each scale multiplies the amplitude of one measured error."""

    write_noise_scale: Annotated[_Scale, Effect("write_noise", 0.0)] = 1.0
    """Multiplies the error that differs between two programmings."""
    static_error_scale: Annotated[_Scale, Effect("static_error", 0.0)] = 1.0
    """Multiplies the error that every programming repeats."""
    read_noise_scale: Annotated[_Scale, Effect("read_noise", 0.0)] = 1.0
    """Multiplies the noise between two reads."""
    nonlinearity_scale: Annotated[_Scale, Effect("nonlinearity", 0.0)] = 1.0
    """Multiplies the deviation from a linear response to the input."""
    drift_scale: Annotated[_Scale, Effect("drift", 0.0)] = 1.0
    """Multiplies the change of the cells with time."""
    has_stuck_cells: Annotated[bool, Effect("stuck_cells", False)] = True
    """Whether the cells that were found stuck remain stuck."""
    cycle_count: Annotated[NonNegative, Effect("wear")] = 0.0
    """The number of set and reset cycles that the cells have undergone."""


class ArrayTwin(Crossbar):
    repeatable = True
    model: ArrayTwinSettings

    def __init__(self, fitted: ArrayModel, settings: ArrayTwinSettings) -> None:
        self.fitted, self.model, products = fitted, settings, fitted.products
        self.max_shape = products.cell_errors.shape[1:] if products else (_UNLIMITED_SIZE, _UNLIMITED_SIZE)
        self.has_signed_weights = bool(products and products.has_signed_weights)
        self.has_signed_inputs = not products or products.has_signed_inputs
        self.has_converters = products is not None
        self.max_time = fitted.retention.times[-1] if fitted.retention else 0.0
        max_cycles = fitted.endurance.cycles[-1] if fitted.endurance else 0
        if settings.cycle_count > max_cycles:
            raise InputError(
                f"cycle_count={settings.cycle_count:,g} exceeds the twin's data, {max_cycles:,g} cycles."
            )

    def replace_model(self, model: ArrayTwinSettings) -> ArrayTwin:
        return ArrayTwin(self.fitted, model)

    def program_tile(self, levels: Array, key: Key) -> ProgrammedTile:
        fitted, settings, (output_count, input_count) = self.fitted, self.model, levels.shape
        if fitted.endurance and settings.cycle_count:
            bounds = fitted.endurance.low, fitted.endurance.high
            cycles, cycle = np.log1p(fitted.endurance.cycles), np.log1p(settings.cycle_count)
            low, high = (np.interp(cycle, cycles, bound) for bound in bounds)
            levels = levels.clip(
                low - high if self.has_signed_weights else low,
                high - low if self.has_signed_weights else high,
            )
        stored = levels.astype(float)
        if table := fitted.programming:
            stored += settings.static_error_scale * np.interp(levels, table.levels, table.mean)
            sigma = settings.write_noise_scale * np.sqrt(np.interp(levels, table.levels, table.variance))
            stored += sigma * generator(derive_key(key, "write")).standard_normal(levels.shape)
        if products := fitted.products:
            errors = polynomial.polyval(
                levels, products.cell_errors[:, :output_count, :input_count], tensor=False
            )
            if any(products.crosstalk):
                padded = np.pad(
                    levels, [(0, self.max_shape[0] - output_count), (0, self.max_shape[1] - input_count)]
                )
                errors += np.tensordot(products.crosstalk, compute_crosstalk_terms(padded), axes=1)[
                    :output_count, :input_count
                ]
            stored += settings.static_error_scale * errors
        return _ArrayTile(self, stored, key)


@dataclass
class _ArrayTile(ProgrammedTile):
    twin: ArrayTwin
    stored: Array
    key: Key
    _cache: tuple[float, Array] | None = None

    def compute_mean_levels(self, time: float = 0.0) -> Array:
        if self._cache is None or self._cache[0] != time:
            self._cache = time, self._compute_levels(validate_time(time, self.twin.max_time))
        return self._cache[1]

    def _compute_levels(self, time: float) -> Array:
        fitted, settings, levels = self.twin.fitted, self.twin.model, self.stored.copy()
        if (table := fitted.retention) and time > 0:
            offset, slope, variance = (
                np.interp(np.log1p(time), np.log1p(table.times), column)
                for column in (table.offset, table.slope, table.variance)
            )
            deviates = generator(derive_key(self.key, "retention")).standard_normal(levels.shape)
            # The offset cancels between the two cells of a signed weight.
            offset *= not self.twin.has_signed_weights
            levels += settings.drift_scale * (offset + slope * levels + np.sqrt(variance) * deviates)
        for output, index, level in (
            fitted.products.stuck_cells if fitted.products and settings.has_stuck_cells else ()
        ):
            if output < levels.shape[0] and index < levels.shape[1]:
                levels[output, index] = level
        return levels

    def multiply_inputs(self, inputs: Array, key: Key, time: float = 0.0) -> ProductReadings:
        fitted, settings, matrix = self.twin.fitted, self.twin.model, self.compute_mean_levels(time)
        products, drives = fitted.products, inputs
        # Calibrated products already include the curvature of the cells' I-V curve.
        if any(
            curvature := products.input_curvature if products else fitted.iv.curvature if fitted.iv else ()
        ):
            drives = inputs + settings.nonlinearity_scale * np.tensordot(
                curvature, compute_input_terms(inputs), axes=1
            )
        outputs = drives @ matrix.T
        if products is None:
            return ProductReadings(outputs)
        terms = compute_output_terms(outputs, products.output_bound)
        outputs += settings.nonlinearity_scale * np.tensordot(products.output_curvature, terms, axes=1)
        outputs += settings.static_error_scale * products.offset[: len(matrix)]
        noise_terms = zip(products.read_noise, iterate_noise_terms(inputs, matrix), strict=True)
        variance = sum(coefficient * term for coefficient, term in noise_terms)
        deviates = generator(derive_key(key, "read")).standard_normal(outputs.shape)
        return ProductReadings(outputs + settings.read_noise_scale * np.sqrt(variance) * deviates)


def open_array_twin(
    name: str, fitted: ArrayModel, keys: KeySource, settings: dict[str, Any], source: dict[str, Any]
) -> Device:
    """Return the device of a twin file, whose mapping `settings` may override. `source` is its provenance."""
    crossbar = ArrayTwin(fitted, ArrayTwinSettings.parse(fitted.mapping.to_dict() | settings))
    fit_mapping(crossbar.model, crossbar)
    details = {"twin_of": source, "array": crossbar.model.model_dump(mode="json")}
    device = Device(name, "emulator", keys, crossbar=crossbar, mapping=crossbar.model, details=details)
    device.pulse_model = fitted.pulses
    return device
