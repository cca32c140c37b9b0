"""`sim:camera`: a spatial light modulator and a camera. Its numbers are illustrative."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from hwnoise.core.settings import Fraction, NonNegative, Positive, Settings
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.device import Device
from hwnoise.device.keys import Key, KeySource, derive_key, generator
from hwnoise.drivers.bench.builder import attach_callable_station
from hwnoise.drivers.bench_file import Limits
from hwnoise.drivers.controls.callables import build_callable_control
from hwnoise.drivers.parallel.arrays import build_callable_station
from hwnoise.drivers.parallel.kind import ChannelBench
from hwnoise.drivers.roles import BenchContext, Clock

_TIMING_DEFAULTS = {"slot_time": 0.01, "step_time": None, "discard_frames": 0}
_FULL_WELL_RATIO = 3
"""The saturation level in units of `photon_count`."""


class CameraSettings(Settings):
    rows: Annotated[int, Field(ge=1, le=128)] = 32
    """The number of rows of pixels."""
    columns: Annotated[int, Field(ge=1, le=256)] = 32
    """The number of columns of pixels."""
    photon_count: Annotated[Positive, Field(le=1e12)] = 5000.0
    """The photoelectrons of a fully bright pixel at `laser_power` 1."""
    read_noise: NonNegative = 10.0
    """The camera's read noise, in electrons rms."""
    black_level: NonNegative = 100.0
    """The reading of a dark pixel."""
    gain_spread: NonNegative = 0.1
    """The standard deviation of the logarithm of a pixel's gain."""
    phase_spread: NonNegative = 0.25
    """The standard deviation of a pixel's phase, in radians."""
    dead_fraction: Fraction = 0.0
    """The fraction of pixels that do not respond to their drive."""
    crosstalk: Annotated[float, Field(ge=0, le=0.2)] = 0.02
    """The fraction of a pixel's light that reaches each of its four neighbours."""
    laser_noise: NonNegative = 0.005
    """The relative rms of the laser's power from frame to frame."""
    laser_power: Annotated[float, Field(ge=0, le=2)] = 1.0
    """The laser's power, relative to its nominal value."""
    clock_error_ppm: Annotated[float, Field(ge=-1000, le=1000)] = 25.0
    """How much faster the camera's clock runs than true time."""


class _VirtualClock(Clock):
    is_virtual = True

    def __init__(self, error_ppm: float) -> None:
        self._time, self._rate = 0.0, 1 + error_ppm * 1e-6

    def get_time(self) -> float:
        return self._time

    def wait_until(self, deadline: float, /) -> None:
        self._time += max(deadline - self._time, 0.0) * self._rate


class VirtualCamera:
    """Each pixel transmits gain sin^2(pi/4 (level + 1) + phase) of the laser's light."""

    def __init__(self, settings: CameraSettings, keys: KeySource) -> None:
        self.settings, shape = settings, (settings.rows, settings.columns)
        rng = generator(derive_key(keys.seed, "device"))
        self.phases = settings.phase_spread * rng.standard_normal(shape)
        self.gains = np.exp(settings.gain_spread * rng.standard_normal(shape))
        self.gains *= rng.random(shape) >= settings.dead_fraction
        self.levels, self.is_lit, self.laser_power = np.zeros(shape), False, 0.0
        self._rng = rng

    def reseed_noise(self, key: Key) -> None:
        self._rng = generator(key)

    def switch_light(self, on: bool) -> None:
        self.is_lit = on

    def set_laser_power(self, power: float) -> None:
        self.laser_power = power

    def write_frame(self, levels: Array) -> None:
        self.levels = levels.reshape(self.levels.shape)

    def read_frame(self) -> Array:
        settings, rng = self.settings, self._rng
        light = self.gains * np.sin(np.pi / 4 * (self.levels + 1) + self.phases) ** 2
        leak, image = settings.crosstalk * light, (1 - 4 * settings.crosstalk) * light
        for target, source in ((image, leak), (image.T, leak.T)):
            target[1:] += source[:-1]
            target[:-1] += source[1:]
        power = self.is_lit * self.laser_power * max(1 + settings.laser_noise * rng.standard_normal(), 0.0)
        electrons = rng.poisson(settings.photon_count * power * image)
        counts = np.rint(electrons + rng.normal(settings.black_level, settings.read_noise, image.shape))
        return np.asarray(counts.clip(0, settings.black_level + _FULL_WELL_RATIO * settings.photon_count))


def open_camera(name: str, keys: KeySource, settings: dict[str, Any]) -> Device:
    valid_names = [*CameraSettings.model_fields, *_TIMING_DEFAULTS]
    if unknown_names := [setting for setting in settings if setting not in valid_names]:
        raise build_unknown_name_error(f"setting of {name}", unknown_names[0], valid_names)
    model = CameraSettings.parse({key: settings[key] for key in settings.keys() - _TIMING_DEFAULTS.keys()})
    table = {key: settings.get(key, default) for key, default in _TIMING_DEFAULTS.items()} | {
        "channel_count": model.rows * model.columns,
        "frame_shape": (model.rows, model.columns),
        "drive": (-1, 1),
        "response": (model.black_level, model.black_level + model.photon_count),
        "reading_range": (0, model.black_level + _FULL_WELL_RATIO * model.photon_count),
        "dark": True,
    }
    kind = ChannelBench.parse({"channels": table, "synapses": {"cell": "transmission"}})
    camera = VirtualCamera(model, keys)
    functions: dict[str, Any] = {"write_frame": camera.write_frame, "read_frame": camera.read_frame}
    context = BenchContext(Limits(output=(-1, 1)), kind.channels, _VirtualClock(model.clock_error_ppm))
    station = build_callable_station(name, functions | {"switch": camera.switch_light}, context, ("1", "e-"))
    station.on_key = camera.reseed_noise
    device = kind.build_device(name, station, keys)
    device.details["virtual"] = {"camera": model.model_dump(mode="json")}
    laser = build_callable_control(camera.set_laser_power, limits=(0, 2), safe=0, value=model.laser_power)
    return attach_callable_station(device, station, "virtual bench", {"laser_power": laser}, None)
