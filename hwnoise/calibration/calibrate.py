"""The entry points that calibrate a device and a pair of arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from numpy.typing import ArrayLike

from hwnoise.calibration.acquisition.plan import CalibrationPlan, PlanSource
from hwnoise.calibration.arrays.result import ArrayCalibration, ArrayPlan, merge_array_settings
from hwnoise.calibration.channels.acquire import ChannelPlan
from hwnoise.calibration.channels.result import ChannelCalibration
from hwnoise.calibration.loops.plan import LoopPlan, merge_loop_settings
from hwnoise.calibration.loops.result import LoopCalibration
from hwnoise.calibration.options import CalibrationOptions
from hwnoise.calibration.results.device_calibration import DeviceCalibration
from hwnoise.calibration.results.file_calibration import FileCalibration
from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.paths import resolve_path
from hwnoise.core.validation import validate_array
from hwnoise.device.device import Device
from hwnoise.runfile.log import OutPath
from hwnoise.runfile.record import Input


class AutomaticCalibration(DeviceCalibration):
    """The experiment `calibrate`: the calibration of one element, unless the device needs another."""

    @classmethod
    def select_kind(cls, device: Device, settings: Mapping[str, Any], base_directory: Path) -> str:
        if device.has_state_source:
            return LoopCalibration.kind
        if device.crossbar is not None and not device.has_neurons:
            return ArrayCalibration.kind
        if device.has_neurons and device.neurons.channel_count is not None:
            arguments = {"plan": resolve_path(base_directory, settings.get("plan"))}
            arguments |= {"neurons": settings["neurons"]} if "neurons" in settings else {}
            if ChannelCalibration.parse_settings(arguments)["plan"].neurons:
                return ChannelCalibration.kind
        return DeviceCalibration.kind


@expand_keywords(CalibrationPlan, ChannelPlan, LoopPlan, ArrayPlan)
def calibrate(
    device: Device,
    plan: PlanSource = None,
    *,
    dark: ArrayLike | None = None,
    out: OutPath = None,
    **settings: Unpack[CalibrationOptions],
) -> DeviceCalibration | ArrayCalibration | ChannelCalibration | LoopCalibration:
    """Measure a device's response and noise, and fit the model that becomes its twin.

    The measurement depends on the device. Neurons and synapses take the keywords from `neurons` to
    `synapse_times`. A parallel bench is calibrated channel by channel, with smaller defaults: 8 `passes`, 64
    `most_passes`, 64 `dark_readings`, and `repeats` chosen from the channel count. A delay loop, and an array
    that multiplies, take only the keywords that name them.

    Parameters
    ----------
    device : Device
        A bench, a virtual bench, a preset or a twin.
    plan : CalibrationPlan, str or path-like, optional
        The settings, or a TOML file that holds them. Keywords override the plan. For a delay loop or an
        array, it must be a file.
    dark : float or array_like, optional
        The response with the source off, for a device that cannot measure it. It is not normalised: its unit
        is the meter's, such as the counts that `read_frame` returns. Parallel channels take one value or a
        frame, and other devices one value. It does not apply to a delay loop or an array.
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    **settings
        The keywords `neurons`, `synapses`, `drive_range`, `levels`, `repeats`, `passes`, `precision`,
        `most_passes`, `parallel_neurons`, `dark_readings`, `dwell`, `trace_readings`, `replay_readings`,
        `ramp_readings`, `survey_neurons`, `common_repeats`, `synapse_levels`, `synapse_writes`,
        `synapse_times`, `pattern_frames`, `steps`, `washout`, `input_range`, `mask`, `slot_time`,
        `samples_per_node`, `programmings` and `vectors`. `help(calibrate)` describes each.

    Returns
    -------
    DeviceCalibration, ChannelCalibration, LoopCalibration or ArrayCalibration
        The estimates with their 95% intervals, and a `verdict` on the fit. Its `save` method writes the twin.

    Raises
    ------
    InputError
        If a setting is invalid or does not apply to the device.
    InstrumentError
        If an instrument fails. The bench's outputs are then switched off.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device = hw.open_device("tanh", d_a=1e-4, d_m=1e-3, seed=1)
    >>> fit = hw.calibrate(device, levels=17, passes=4)
    >>> round(fit.d_a.value, 4), round(fit.d_m.value, 3)
    (0.0001, 0.001)
    >>> twin = hw.open_device(fit.save("twin.toml"))
    """
    if not isinstance(device, Device):
        raise InputError(
            f"calibrate takes a device from open_device, not {type(device).__name__}; "
            "calibrate_file takes a file, and fit_noise takes arrays."
        )
    arguments = {"plan": plan, "dark": dark, **settings}
    match AutomaticCalibration.select_kind(device, arguments, Path()):
        case LoopCalibration.kind:
            return LoopCalibration.start(device, merge_loop_settings(plan, dark, settings), out)
        case ArrayCalibration.kind:
            return ArrayCalibration.start(device, merge_array_settings(plan, dark, settings), out)
        case ChannelCalibration.kind:
            return ChannelCalibration.start(device, arguments, out)
    return DeviceCalibration.start(device, arguments, out)


def fit_noise(
    drive: ArrayLike,
    response: ArrayLike,
    *,
    dark: float | None = None,
    interval: float | None = None,
    layout: str | None = None,
    out: OutPath = None,
) -> FileCalibration:
    """Fit the transfer curve and the noise law D_A + D_S `|x|` + D_M x² to readings in arrays.

    Parameters
    ----------
    drive : array_like
        The drive of each reading, in any unit and in the order of acquisition.
    response : array_like
        The readings, in any linear unit.
    dark : float, optional
        The response with the source off, from which x is measured, in the unit of `response`. By default it
        is the response at zero drive or else 0, and a note says which. If the readings contradict both, it is
        required.
    interval : float, optional
        The time between readings, in seconds. Without it, times are counted in readings.
    layout : {"parallel", "multiplexed"}, optional
        The layout of the twin's neurons. The default is multiplexed if consecutive readings mix, and
        otherwise parallel.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    FileCalibration
        The terms `d_a`, `d_s` and `d_m` in the units of the readings, and a `verdict`. Its `save` method
        writes the twin.

    Raises
    ------
    InputError
        If the arrays are not flat and of equal length, or their readings cannot be fitted.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> drive = np.random.default_rng(0).choice(np.linspace(-1, 1, 9), 4000)
    >>> response = hw.open_device("linear", d_a=1e-4, seed=1).neurons.respond(drive)
    >>> fit = hw.fit_noise(drive, response, dark=0)
    >>> fit.verdict, round(fit.d_a.value, 4)
    ('fits', 0.0001)
    """
    drives, responses = validate_array("drive", drive), validate_array("response", response)
    if drives.ndim != 1 or drives.shape != responses.shape:
        raise InputError(
            "drive and response must be flat arrays with one entry per reading, "
            f"not of shapes {drives.shape} and {responses.shape}."
        )
    # The arrays are copied because the caller may modify them later.
    columns = {"drive": Input(drives.copy(), ("reading",)), "response": Input(responses.copy(), ("reading",))}
    return FileCalibration.from_columns(
        "arrays", columns, dark=dark, interval=interval, layout=layout, out=out
    )
