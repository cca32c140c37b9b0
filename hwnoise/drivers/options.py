"""The keywords of the functions that build benches, for editors. Settings classes hold their defaults."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Required, TypedDict

from hwnoise.drivers.controls.ramped import RampedControl


class _TimingOptions(TypedDict, total=False):
    drive: Required[tuple[float, float]]
    step_time: float | None
    settle: float
    dark: bool
    dark_wait: float


class ElementOptions(_TimingOptions, total=False):
    slot_time: Required[float]
    response: tuple[float, float]
    guard_slots: int
    track: str | None
    track_interval: float
    track_dither: float | None
    track_reads: int


class _FrameOptions(_TimingOptions, total=False):
    discard_frames: int
    detect_stale_frames: bool


class ChannelOptions(_FrameOptions, total=False):
    slot_time: Required[float]
    """The duration of one frame, in seconds."""
    response: tuple[float, float]
    frame_shape: tuple[int, int] | None
    reading_range: tuple[float, float] | None


class CameraOptions(_FrameOptions, total=False):
    """The camera and the modulator determine the defaults of these keywords."""

    slot_time: float
    """The duration of one frame, in seconds. Micro-Manager requires it. With slmsuite, frames follow each
    other as fast as the SLM settles by default."""
    limits: tuple[float, float]
    """The lowest and the highest level that may be sent. The default is the SLM's range: 0 to 2 pi radians
    for slmsuite, and the grey levels 0 to 255 for Micro-Manager."""
    response: tuple[float, float]
    """The readings for the normalised responses 0 and 1. The default is 0 and the camera's full scale."""
    frame_shape: tuple[int, int] | None
    """The rows and columns of the channels. The default is the grid of `camera_regions`, if it is one."""
    reading_range: tuple[float, float] | None
    """Readings at or beyond these values are flagged as clipped. By default, those at full scale are."""
    switch: Callable[[bool], object] | None
    """`switch(on)` switches the light on and off. Without it, the levels are only ramped to zero."""
    name: str
    """The name of the device in results and run files. The default is that of its instruments."""
    units: tuple[str, str]
    """The units of a level and of a reading. By default a reading is in counts."""
    origin: Literal["bench", "virtual bench"]
    """The label of every result. The default is "virtual bench" for the library's simulated instruments."""
    ramp_step: float | None
    """The maximum step of a ramp, in the unit of the levels. The default is 2 pi for slmsuite, and otherwise
    1/20 of the span of `limits`."""
    ramp_wait: float
    """The pause after each step of a ramp, in seconds. The default is that of `bench_from_arrays`."""
    synapses: Mapping[str, Any] | None
    """The entries of a bench file's [synapses] table, to store weights as transmissions."""
    controls: Mapping[str, RampedControl] | None
    """Operating parameters by name, such as a laser's power, from `build_callable_control`."""
    emergency_stop: Callable[[], object] | None
    """A function that the guard process calls if this process dies with an output on."""
    seed: int | None
    """The seed of the experiments' random inputs. By default one is drawn and logged."""


class CrossbarOptions(TypedDict, total=False):
    signed_weights: bool
    signed_inputs: bool
    batch_size: int
    verify_tolerance: float | None
    max_pulses: int
    write_time: float | None
    mapping: Literal["differential", "offset"]
    tile_inputs: int | None
    tile_outputs: int | None
    scaling: Literal["tile", "channel"]
    clip_sigma: float | None
    weight_bits: int | None
    cell_levels: int | None
    cells_per_weight: int
    drift_compensation: bool
    weight_slices: int
    input_slices: int
    adc_bound: float | Literal["calibrate"] | None
