"""Parallel benches from the devices of slmsuite and of pymmcore-plus. The caller imports those packages."""

import math
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.drivers.options import CameraOptions
from hwnoise.drivers.parallel.arrays import bench_from_arrays
from hwnoise.drivers.parallel.regions import Regions, describe_camera
from hwnoise.drivers.parallel.roles import ChannelSettings

_MAX_GREY_LEVEL = 255


def _require_method(name: str, value: object, method: str, expected: str) -> None:
    if not callable(getattr(value, method, None)):
        raise InputError(f"{name} must be {expected}, not {value!r}.")


@expand_keywords(ChannelSettings)
def open_slmsuite_bench(
    slm: Any,
    camera: Any,
    *,
    slm_regions: ArrayLike,
    camera_regions: ArrayLike,
    encode: Callable[[Array], ArrayLike] | None = None,
    **settings: Unpack[CameraOptions],
) -> Device:
    """Return a parallel bench of an slmsuite SLM and camera. A level is a phase in radians.

    Each write waits for the SLM's `settle_time_s`, and each read first flushes the camera's buffer.

    Parameters
    ----------
    slm : slmsuite.hardware.slms.slm.SLM
        The open spatial light modulator.
    camera : slmsuite.hardware.cameras.camera.Camera
        The open camera.
    slm_regions, camera_regions : array_like
        The pixels of each channel: a grid (rows, columns), rectangles as [channel, (x, y, width, height)], or
        an image of channel indices with -1 for unused pixels. A reading is the mean of its region.
    encode : callable, optional
        A function that converts the image of levels into the phase mask, for example by multiplying it with a
        grating.
    **settings
        The keywords `drive`, `step_time`, `settle`, `dark`, `dark_wait`, `discard_frames`,
        `detect_stale_frames`, `slot_time`, `limits`, `response`, `frame_shape`, `reading_range`, `switch`,
        `name`, `units`, `origin`, `ramp_step`, `ramp_wait`, `synapses`, `controls`, `emergency_stop` and
        `seed`. `help(open_slmsuite_bench)` describes each.

    Returns
    -------
    Device
        The open bench. Close it, or use it in a `with` statement, to switch its outputs off.

    Raises
    ------
    InputError
        If a region is outside its image, or the channel counts differ.

    Examples
    --------
    >>> import hwnoise as hw
    >>> regions = {"slm_regions": (8, 8), "camera_regions": (8, 8)}
    >>> with hw.open_slmsuite_bench(slm, camera, drive=(0, 3.1), **regions) as bench:  # doctest: +SKIP
    ...     hw.calibrate(bench).save("twin.toml")
    """
    _require_method("slm", slm, "set_phase", "an slmsuite SLM")
    _require_method("camera", camera, "get_image", "an slmsuite Camera")
    inputs = Regions("slm_regions", slm_regions, tuple(slm.shape))
    outputs = Regions("camera_regions", camera_regions, tuple(camera.shape))
    # slmsuite sums the frames that it averages.
    full_scale = float(camera.bitresolution - camera.bitresolution // 2**camera.bitdepth)

    def write_frame(levels: Array) -> None:
        image = inputs.expand_levels(levels)
        # slmsuite would interpret integers as grey levels.
        slm.set_phase(np.asarray(encode(image), float) if encode else image, settle=True)

    def read_frame() -> Array | None:
        camera.flush()
        return None if (image := camera.get_image()) is None else outputs.reduce_image(image, full_scale)

    defaults: dict[str, Any] = {"limits": (0, 2 * math.pi), "slot_time": 1e-6, "units": ("rad", "counts")}
    defaults |= {"name": f"{slm.name} and {camera.name}", "ramp_step": 2 * math.pi}
    if any(type(part).__module__.endswith(".simulated") for part in (slm, camera)):
        defaults["origin"] = "virtual bench"
    defaults |= describe_camera(inputs, outputs, full_scale)
    defaults |= settings
    return bench_from_arrays(write_frame, read_frame, **defaults)


@expand_keywords(ChannelSettings)
def open_pymmcore_bench(
    core: Any,
    *,
    camera_regions: ArrayLike,
    slm_regions: ArrayLike | None = None,
    write_frame: Callable[[Array], object] | None = None,
    **settings: Unpack[CameraOptions],
) -> Device:
    """Return a parallel bench that snaps one image of Micro-Manager's current camera for each frame.

    Parameters
    ----------
    core : pymmcore_plus.CMMCorePlus
        The core, with its configuration loaded. Its exposure and shutter settings apply.
    camera_regions : array_like
        The pixels of each channel: a grid (rows, columns), rectangles as [channel, (x, y, width, height)], or
        an image of channel indices with -1 for unused pixels. A reading is the mean of its region.
    slm_regions : array_like, optional
        The pixels of each channel on the core's SLM, in the same forms. A level is then a grey level from 0
        to 255.
    write_frame : callable, optional
        A function that sets one level per channel on another modulator, instead of `slm_regions`. It requires
        `limits`.
    **settings
        The keywords `drive`, `step_time`, `settle`, `dark`, `dark_wait`, `discard_frames`,
        `detect_stale_frames`, `slot_time`, `limits`, `response`, `frame_shape`, `reading_range`, `switch`,
        `name`, `units`, `origin`, `ramp_step`, `ramp_wait`, `synapses`, `controls`, `emergency_stop` and
        `seed`. `help(open_pymmcore_bench)` describes each.

    Returns
    -------
    Device
        The open bench. Close it, or use it in a `with` statement, to switch its outputs off.

    Raises
    ------
    InputError
        If the core has no monochrome camera or no SLM, or the regions are invalid.

    Examples
    --------
    >>> import hwnoise as hw
    >>> settings = {"slm_regions": (8, 8), "camera_regions": (8, 8), "drive": (0, 255), "slot_time": 0.05}
    >>> with hw.open_pymmcore_bench(core, **settings) as bench:  # doctest: +SKIP
    ...     hw.calibrate(bench).save("twin.toml")
    """
    _require_method("core", core, "snapImage", "a pymmcore-plus CMMCorePlus")
    if not (camera := core.getCameraDevice()) or core.getNumberOfComponents() != 1:
        raise InputError(f"core needs a monochrome camera, but its current camera is {camera!r}.")
    if (slm_regions is None) == (write_frame is None):
        raise InputError("Pass either slm_regions, for the core's SLM, or write_frame.")
    outputs = Regions("camera_regions", camera_regions, (core.getImageHeight(), core.getImageWidth()))
    full_scale, inputs = float(2 ** core.getImageBitDepth() - 1), None
    defaults: dict[str, Any] = {"name": camera, "units": ("V", "counts")}
    if slm_regions is not None:
        if not (slm := core.getSLMDevice()):
            raise InputError("slm_regions needs an SLM, but the core has none; call setSLMDevice.")
        inputs = Regions("slm_regions", slm_regions, (core.getSLMHeight(slm), core.getSLMWidth(slm)))
        write_frame = _build_slm_writer(core, slm, inputs)
        defaults |= {"name": f"{slm} and {camera}", "units": ("grey level", "counts")}
        defaults["limits"] = limits = settings.get("limits", (0, _MAX_GREY_LEVEL))
        if np.min(limits) < 0 or np.max(limits) > _MAX_GREY_LEVEL:
            raise InputError(f"limits={limits} exceeds the SLM's grey levels, 0 to {_MAX_GREY_LEVEL}.")
    elif "limits" not in settings:
        raise InputError("write_frame needs limits, the range of its levels.")
    if core.getDeviceLibrary(camera) == "DemoCamera":
        defaults["origin"] = "virtual bench"

    def read_frame() -> Array:
        core.snapImage()
        return outputs.reduce_image(core.getImage(), full_scale)

    assert write_frame is not None
    defaults |= describe_camera(inputs, outputs, full_scale)
    defaults |= settings
    return bench_from_arrays(write_frame, read_frame, **defaults)


def _build_slm_writer(core: Any, slm: str, regions: Regions) -> Callable[[Array], None]:
    def write_frame(levels: Array) -> None:
        core.setSLMImage(slm, regions.expand_levels(np.rint(levels).astype(np.uint8)))
        core.displaySLMImage(slm)
        core.waitForDevice(slm)

    return write_frame
