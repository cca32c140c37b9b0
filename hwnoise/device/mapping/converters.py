"""The settings of a tile's DAC and ADC, and the calibration of the ADC's range."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict, get_type_hints

import numpy as np
from pydantic import Field, create_model

from hwnoise.core.errors import InputError
from hwnoise.core.settings import NonNegative, Settings
from hwnoise.core.types import Array
from hwnoise.device.effects import Effect
from hwnoise.device.mapping.slices import choose_digits
from hwnoise.device.mapping.weights import DEFAULT_SLICED_BITS, AdcBound, SliceCount
from hwnoise.physics.readout import Readout, convert_reading

DEFAULT_ADC_BOUND = 12.0
_MAX_HALVINGS = 10
_BOUND_FRACTIONS = np.geomspace(1, 1 / 16, 25)
"""The candidates for a calibrated ADC bound, as fractions of the maximum reading."""


_Bits = Annotated[int | None, Field(ge=2, le=24)]
_DAC, _ADC = Effect("dac"), Effect("adc")
_Slices = Annotated[SliceCount | None, Effect("dac", 1)]
_Noise = Annotated[NonNegative, Effect()]


class ConverterOptions(TypedDict, total=False):
    dac_bits: Annotated[
        _Bits,
        _DAC,
        Field(
            None,
            description="The resolution of each tile's inputs, in bits. By default they are not rounded, "
            "unless they are sliced, which implies 8 bits.",
        ),
    ]
    input_slices: Annotated[
        _Slices,
        Field(
            None,
            description="The number of digits into which each input is split, with one conversion per "
            "digit. The default is the device's setting, which is 1 unless it was changed.",
        ),
    ]
    adc_bits: Annotated[
        _Bits,
        _ADC,
        Field(
            None,
            description="The resolution of each tile's outputs, in bits. By default they are not rounded.",
        ),
    ]
    adc_bound: Annotated[
        AdcBound,
        _ADC,
        Field(
            None,
            description="The range of the ADC in full-scale cells, the unit in which a tile's largest "
            "input times its largest weight is 1. The value 'calibrate' fits it to the data. "
            "The default is the device's setting, or else 12 if the ADC has a resolution.",
        ),
    ]
    output_noise: Annotated[
        _Noise,
        Field(
            0.0,
            description="The standard deviation of the noise that is added before the ADC, in full-scale "
            "cells.",
        ),
    ]
    bound_management: Annotated[
        bool,
        Field(True, description="Whether an input vector that saturates the ADC is halved and read again."),
    ]


_CONVERTER_FIELDS: dict[str, Any] = get_type_hints(ConverterOptions, include_extras=True)
ConverterSettings = create_model("ConverterSettings", __base__=Settings, **_CONVERTER_FIELDS)
"""Validates `ConverterOptions`."""


def resolve_converters(
    options: Mapping[str, Any], default_input_slices: int, converter_owner: str | None
) -> dict[str, Any]:
    """Return the `ConverterOptions` in `options`, with the defaults that depend on other settings.

    `converter_owner` is the name of the device if its crossbar has a built-in ADC, and otherwise None.
    """
    settings = {name: options[name] for name in ConverterOptions.__annotations__}
    if converter_owner and (
        names := [key for key in ("adc_bits", "adc_bound", "output_noise") if options[key]]
    ):
        raise InputError(f"{names[0]} does not apply to {converter_owner}, whose crossbar has converters.")
    if settings["adc_bound"] is None and settings["adc_bits"] is not None:
        settings["adc_bound"] = DEFAULT_ADC_BOUND
    settings["input_slices"] = slice_count = settings["input_slices"] or default_input_slices
    if slice_count > 1:
        settings["dac_bits"] = bits = settings["dac_bits"] or DEFAULT_SLICED_BITS
        if slice_count > bits:
            raise InputError(f"input_slices={slice_count} must be at most dac_bits={bits}.")
    return settings


def _count_positive_levels(bits: int | None) -> int:
    return int(2 ** ((bits or 1) - 1) - 1)


def build_readout(settings: Mapping[str, Any], calibrated_bound: float | None = None) -> Readout:
    """Return the readout for resolved `settings`. Until a bound is calibrated, there is no ADC."""
    bound = (calibrated_bound if settings["adc_bound"] == "calibrate" else settings["adc_bound"]) or math.inf
    dac_steps, adc_steps = (_count_positive_levels(settings[name]) for name in ("dac_bits", "adc_bits"))
    # A halved input must still span a few DAC levels.
    halvings = min(_MAX_HALVINGS, max(0, settings["dac_bits"] - 3)) if dac_steps else _MAX_HALVINGS
    adc_step = bound / adc_steps if adc_steps and bound < math.inf else 0.0
    variance = settings["output_noise"] ** 2
    readout = Readout(float(dac_steps), adc_step, bound, variance, halvings * settings["bound_management"])
    if (slice_count := settings.get("input_slices", 1)) == 1:
        return readout
    base, count = choose_digits(settings["dac_bits"] - 1, slice_count)
    # All digits must come from one code, so a sliced input cannot be halved for one conversion.
    return readout._replace(max_halvings=0, input_slice_count=count, input_base=float(base))


def choose_adc_bound(readings: Array, output_gains: Array, adc_bits: int | None) -> float:
    """Return the bound that minimises the squared output error from clipping and rounding `readings`.

    `output_gains` convert each reading to the layer's output units.
    """
    peak = float(np.abs(readings).max(initial=0))
    if not peak:
        return DEFAULT_ADC_BOUND
    if not adc_bits:
        return peak

    def compute_squared_error(bound: float) -> float:
        converted = convert_reading(readings, bound / _count_positive_levels(adc_bits), bound)
        return float(np.square((converted - readings) * output_gains).sum())

    return float(min(peak * _BOUND_FRACTIONS, key=compute_squared_error))
