"""`calibrate_frames`: calibration from a stack of frames, in a file or an array."""

import math
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.calibration.channels.dark_frame import validate_dark
from hwnoise.calibration.channels.result import ChannelCalibration
from hwnoise.calibration.fitting.variance_law import MIN_LEVELS
from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_array, validate_integer, validate_real
from hwnoise.device.channel_model import MAX_CHANNELS
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.device.neurons import Flag
from hwnoise.runfile.log import OutPath, check_storage_capacity
from hwnoise.runfile.record import Input, Plan
from hwnoise.tabular.arrays import TABLE_FORMATS, FilePath, open_data_file, read_arrays
from hwnoise.tabular.formats.named_arrays import NamedArrays

_DRIVE_NAMES = ("drive", "drives", "level", "levels")
_MAX_LEVELS = 1024
_MIN_PATTERN_CORRELATION = 0.1


def _select_array(arrays: NamedArrays, option: str, name: str | None, candidates: list[str]) -> str:
    if name is None and len(candidates) != 1:
        shapes = ", ".join(f"{key} {array.shape}" for key, array in arrays.items())
        hint = ", or pass drives" if option == "drive" else ""
        raise InputError(f"Set {option} to the name of one of the arrays {shapes}{hint}.")
    if name is not None and name not in arrays:
        raise build_unknown_name_error(f"array for {option}", name, arrays)
    return name or candidates[0]


def _list_stacks(arrays: NamedArrays, drive: str | None) -> list[str]:
    names = [name for name, array in arrays.items() if array.ndim > 1 and name != drive]
    names = [name for name in names if name.lower() not in _DRIVE_NAMES]
    max_size = max((arrays[name].size for name in names), default=0)
    return [name for name in names if arrays[name].size == max_size]


def is_frame_stack(path: FilePath, drive: str | None, response: str | None, drives: ArrayLike | None) -> bool:
    """Return whether the file holds frames of parallel channels, and not the repeats of one element."""
    with open_data_file(path) as (_, file_format):
        if file_format in (*TABLE_FORMATS, "waveform", "TDMS", "TIFF"):
            return file_format == "TIFF"
    arrays = read_arrays(path)
    stack = arrays.get(response or next(iter(_list_stacks(arrays, drive)), ""), np.zeros(0))
    if drives is None:
        drives = arrays.get(drive or next((x for x in arrays if x.lower() in _DRIVE_NAMES), ""))
    if (ndim := np.squeeze(stack).ndim) != 2 or stack.ndim != 2:
        return ndim > 2
    if drives is None or np.ndim(drives) != 1 or not (count := np.size(drives)) or len(stack) % count:
        return False
    # With one column per drive, a response that changes across the columns is [repeat, level].
    if stack.shape[1] == count and stack.mean(axis=0).var() > stack.mean(axis=1).var():
        return False
    # The columns of a matrix are channels if rows of equal drive have the same pattern.
    row_drives = np.repeat(np.asarray(drives), len(stack) // count)
    order = np.argsort(row_drives, kind="stable")
    rows = stack[order].astype(float)
    rows -= rows.mean(axis=1, keepdims=True)
    is_pair = np.diff(row_drives[order]) == 0
    first, second = rows[:-1][is_pair], rows[1:][is_pair]
    return bool(
        is_pair.mean() > 0.6 and np.vdot(first, second) > _MIN_PATTERN_CORRELATION * np.vdot(first, first)
    )


def _arrange_frames(stack: Array, drives: Array) -> tuple[Array, Array]:
    """Return the stack as [frame, ...] and one drive per frame."""
    if drives.ndim > 1 and drives.size != max(drives.shape):
        rows = drives.reshape(len(drives), -1)
        if (rows != rows[:, :1]).any():
            raise InputError(
                f"Each frame needs one drive for all channels, but the drives {drives.shape} differ."
            )
        drives = rows[:, 0]
    drives = drives.ravel()
    if stack.ndim > 2 and len(stack) == len(drives) == len(np.unique(drives)):
        return stack.reshape(-1, *stack.shape[2:]), drives.repeat(stack.shape[1])
    if stack.ndim < 2 or len(stack) % len(drives):
        raise InputError(
            f"The first axis of the frames {stack.shape} must be a multiple of the {len(drives):,} drives; "
            "a frame may have been dropped."
        )
    return stack, drives.repeat(len(stack) // len(drives))


def _bin_pixels(stack: Array, binning: int) -> Array:
    """Return [frame, row, binning, column, binning], without any incomplete bins at the edges."""
    rows, columns = (size // binning for size in stack.shape[1:])
    cropped = stack[:, : rows * binning, : columns * binning]
    return cropped.reshape(len(stack), rows, binning, columns, binning)


def calibrate_frames(
    frames: FilePath | ArrayLike,
    drives: ArrayLike | None = None,
    *,
    drive: str | None = None,
    response: str | None = None,
    dark: ArrayLike | None = None,
    binning: int = 1,
    interval: float | None = None,
    out: OutPath = None,
) -> ChannelCalibration:
    """Calibrate each channel from frames in acquisition order, each taken with one drive on all channels.

    Parameters
    ----------
    frames : str, path-like or array_like
        The readings as [frame, channel] or [frame, row, column], or a file that `read_arrays` reads. With one
        distinct drive per entry of the first axis, they are [level, repeat, channel] or [level, repeat, row,
        column].
    drives : array_like, optional
        One drive per frame, or per equal run of consecutive frames, in any unit. The default is the file's
        array `drive`.
    drive, response : str, optional
        The names of the file's arrays, if they are ambiguous.
    dark : float or array_like, optional
        The reading without light, in the unit of the frames: one value, or one per channel.
    binning : int, default 1
        Each channel is the mean of this many rows and columns of pixels.
    interval : float, optional
        The time between frames, in seconds. By default it is taken from the file.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    ChannelCalibration
        Each channel's curve and noise, in the units of the frames. Its `save` method writes the twin.

    Raises
    ------
    InputError
        If the shapes do not match, a reading is not finite, or a drive has fewer than two frames.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> drives = np.tile(np.linspace(0, 1, 8), 50)
    >>> frames = np.random.default_rng(0).normal(drives[:, None, None], 0.01, (400, 2, 3))
    >>> fit = hw.calibrate_frames(frames, drives, dark=0)
    >>> fit.frame_shape, round(fit.d_a.value, 4)
    ((2, 3), 0.0001)
    """
    check_storage_capacity(0, out)
    name, units, binning = "arrays", ["1", "1"], validate_integer("binning", binning)
    if drive is not None and drives is not None:
        raise InputError(f"Pass either drives or drive={drive!r}, not both.")
    if isinstance(frames, str | PathLike):
        name, arrays = Path(frames).name, read_arrays(frames)
        response = _select_array(arrays, "response", response, _list_stacks(arrays, drive))
        if drives is None:
            drive = _select_array(arrays, "drive", drive, [x for x in arrays if x.lower() in _DRIVE_NAMES])
            drives = arrays[drive]
        units = [arrays.units.get(key or "", "1") for key in (drive, response)]
        frames, interval = arrays[response], arrays.sample_interval if interval is None else interval
    elif drives is None:
        raise InputError("An array of frames needs drives, the drive of each frame, but drives is None.")
    if interval is not None and validate_real("interval", interval) <= 0:
        raise InputError(f"interval must be positive, not {interval}.")
    dtype: Any = getattr(frames, "dtype", np.dtype(float))
    stack, drives = _arrange_frames(
        validate_array("frames", frames, np.float32), validate_array("drives", drives)
    )
    if stack.ndim > 3 or (binning > 1 and (stack.ndim < 3 or binning > min(stack.shape[1:]))):
        raise InputError(
            f"With binning={binning}, a frame cannot have the shape {stack.shape[1:]}; "
            "pass one colour of [row, column] frames, or [channel] frames without binning."
        )
    is_clipped: Any = stack == np.iinfo(dtype).max if dtype.kind in "iu" else np.zeros(stack.shape, bool)
    if binning > 1:
        is_clipped = _bin_pixels(is_clipped | _find_saturated(stack), binning).any(axis=(2, 4))
        stack = _bin_pixels(stack, binning).mean(axis=(2, 4))
    if (channel_count := math.prod(stack.shape[1:])) > MAX_CHANNELS:
        raise InputError(f"{channel_count:,} channels exceed the limit of {MAX_CHANNELS:,}; raise binning.")
    levels, indices, counts = np.unique(drives, return_inverse=True, return_counts=True)
    if not MIN_LEVELS <= len(levels) <= _MAX_LEVELS or counts.min() < 2:
        raise InputError(
            f"The frames need {MIN_LEVELS} to {_MAX_LEVELS:,} drives with at least 2 frames each, but "
            f"have {len(levels):,}, and the drive {levels[counts.argmin()]:g} has {counts.min():,}."
        )
    shape, dims = (1, len(stack), channel_count), ("pass", "frame", "channel")
    inputs = {
        "level": Input(levels, ("level",), units[0], "drive"),
        "frame_level": Input(indices[None].astype(np.int16), dims[:2], description="index into level"),
        "frame_response": Input(stack.reshape(shape), dims, units[1]),
        "frame_flags": Input(
            is_clipped.reshape(shape) * np.uint8(Flag.CLIPPED), dims, description="1 clipped"
        ),
    }
    if dark is not None:
        inputs["specified_dark"] = Input(validate_dark(dark, channel_count), ("channel",), units[1])
    drive_unit, response_unit = ("file" if unit == "1" else unit for unit in units)
    settings: dict[str, Any] = {
        "frame_shape": stack.shape[1:] if stack.ndim == 3 else None,
        "interval": interval,
        "binning": binning,
    }
    settings |= {"drive_unit": drive_unit, "response_unit": response_unit}
    return ChannelCalibration.run(Device(name, "file", KeySource(0)), Plan(settings, inputs, {}, 1), out)


def _find_saturated(stack: Array) -> Array:
    """Mark the readings at the stack's maximum if they pile up there, which binning would hide."""
    is_maximum = stack == (maximum := stack.max())
    next_count = np.count_nonzero(stack == stack.max(where=~is_maximum, initial=maximum - np.ptp(stack)))
    return np.asarray(is_maximum & (np.count_nonzero(is_maximum) > 10 * next_count))
