"""NI-DAQmx analog outputs and inputs as parallel channels, with software timing."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, Unpack

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.settings import Settings
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.drivers.bench.builder import open_bench
from hwnoise.drivers.bench_file import FORMAT_VERSION, BenchFile, Seconds, Span
from hwnoise.drivers.options import ChannelOptions
from hwnoise.drivers.parallel.roles import ChannelSettings, FrameInstrument
from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import BenchContext, ModeName, ReadBack

_TERMINALS = {"default": "DEFAULT", "differential": "DIFF", "rse": "RSE", "nrse": "NRSE"}


class DaqSettings(Settings):
    address: str
    """The analog outputs, such as "Dev1/ao0:3"."""
    inputs: str
    range: Span = (-10.0, 10.0)
    """The volts that the inputs must measure."""
    terminals: Literal["default", "differential", "rse", "nrse"] = "default"
    timeout: Seconds = 5.0


def _import_nidaqmx() -> Any:
    try:
        import nidaqmx
    except ImportError:
        raise InputError("The nidaqmx driver needs its package: pip install nidaqmx.") from None
    return nidaqmx


class DaqFrames(FrameInstrument):
    """Two on-demand tasks. An analog output holds its last value after its task ends, so off means 0 V."""

    settings_type = DaqSettings
    configure_is_safe = False

    def __init__(self, name: str, settings: DaqSettings, context: BenchContext) -> None:
        super().__init__(name, settings, context)
        self._nidaqmx = nidaqmx = _import_nidaqmx()
        self.identity = f"NI-DAQmx {settings.address} {settings.inputs}"
        terminals = nidaqmx.constants.TerminalConfiguration[_TERMINALS[settings.terminals]]
        with self._translate_errors("could not be opened"), contextlib.ExitStack() as stack:
            self._output_task, self._input_task = (stack.enter_context(nidaqmx.Task()) for _ in range(2))
            low, high = context.limits.output
            self._output_task.ao_channels.add_ao_voltage_chan(settings.address, min_val=low, max_val=high)
            low, high = settings.range
            self._input_task.ai_channels.add_ai_voltage_chan(
                settings.inputs, terminal_config=terminals, min_val=low, max_val=high
            )
            counts = self._output_task.number_of_channels, self._input_task.number_of_channels
            if counts != (len(self._levels),) * 2:
                raise InputError(
                    f"channel_count is {len(self._levels)}, but {name} has {counts[0]} outputs "
                    f"and {counts[1]} inputs."
                )
            self._tasks = stack.pop_all()

    @classmethod
    def check_bench(cls, settings: DaqSettings, file: BenchFile) -> None:
        if not isinstance(file.neurons, ChannelSettings):
            raise InputError("The nidaqmx driver needs a [channels] table instead of [neurons].")
        if file.neurons.dark:
            raise InputError("dark = true needs a switch for the light, which the nidaqmx driver lacks.")

    @contextlib.contextmanager
    def _translate_errors(self, predicate: str) -> Iterator[None]:
        try:
            yield
        except self._nidaqmx.errors.Error as error:
            raise self.build_error(f"{predicate}: {' '.join(str(error).split()).rstrip('.')}") from error

    def configure(self, mode: ModeName) -> ReadBack:
        # Without an explicit start, each read and write starts and stops its task.
        with self._translate_errors("could not start its tasks"):
            for task in (self._output_task, self._input_task):
                task.stop()
                task.start()
        return {"outputs": self._output_task.channel_names, "inputs": self._input_task.channel_names}

    def _send_frame(self, levels: Array) -> None:
        with self._translate_errors("failed to write"):
            data = levels.tolist() if len(levels) > 1 else float(levels[0])
            self._output_task.write(data, auto_start=True, timeout=self.settings.timeout)

    def read_frame(self) -> Array:
        with self._translate_errors("failed to read"):
            return np.array(self._input_task.read(timeout=self.settings.timeout), ndmin=1)

    def get_reading_range(self) -> tuple[float, float]:
        return tuple(self.settings.range)

    def _send_switch(self, on: bool) -> None:
        self._send_level(0.0)

    def close(self) -> None:
        with self._translate_errors("could not be closed"):
            self._tasks.close()


DRIVER = Driver(source=DaqFrames)


@expand_keywords(ChannelSettings)
def open_nidaqmx_bench(
    outputs: str,
    inputs: str,
    *,
    limits: tuple[float, float],
    input_range: tuple[float, float] = (-10.0, 10.0),
    terminals: Literal["default", "differential", "rse", "nrse"] = "default",
    ramp_step: float | None = None,
    ramp_wait: float = 0.01,
    guard: bool = True,
    seed: int | None = None,
    **channels: Unpack[ChannelOptions],
) -> Device:
    """Open an NI-DAQmx card as a parallel bench, in which output i drives the channel that input i reads.

    Parameters
    ----------
    outputs, inputs : str
        The analog outputs and equally many analog inputs, such as "Dev1/ao0:3" and "Dev1/ai0:3".
    limits : (float, float)
        The lowest and the highest level that may be sent, in volts.
    input_range : (float, float), default (-10.0, 10.0)
        The range that the inputs must measure, in volts. Readings at or beyond it are flagged.
    terminals : {"default", "differential", "rse", "nrse"}, default "default"
        The wiring of the inputs.
    ramp_step : float, optional
        The maximum step of a ramp, in the unit of the levels. The default is 1/20 of the span of `limits`.
    ramp_wait : float, default 0.01
        The pause after each step of a ramp, in seconds.
    guard : bool, default True
        Whether a guard process sets the outputs to 0 V if this process dies.
    seed : int, optional
        The seed of the experiments' random inputs. By default one is drawn and logged.
    **channels
        The keywords `drive`, `slot_time`, `step_time`, `settle`, `dark`, `dark_wait`, `discard_frames`,
        `detect_stale_frames`, `response`, `frame_shape` and `reading_range`. `help(open_nidaqmx_bench)`
        describes each.

    Returns
    -------
    Device
        The open bench. Close it, or use it in a `with` statement, to switch its outputs off.

    Raises
    ------
    InputError
        If a setting is invalid, or the package nidaqmx is missing.
    InstrumentError
        If NI's driver is missing or rejects the channels.

    Examples
    --------
    >>> import hwnoise as hw
    >>> settings = {"limits": (0, 5), "drive": (0, 4), "slot_time": 2e-3}
    >>> with hw.open_nidaqmx_bench("Dev1/ao0:3", "Dev1/ai0:3", **settings) as bench:  # doctest: +SKIP
    ...     hw.calibrate(bench).save("twin.toml")
    """
    source = {"address": outputs, "inputs": inputs, "range": input_range, "terminals": terminals}
    nidaqmx, address = _import_nidaqmx(), DaqSettings.parse(source).address
    try:
        channel_count = len(nidaqmx.utils.unflatten_channel_string(address))
    except nidaqmx.errors.Error:
        raise InputError(f"outputs must list channels as 'Dev1/ao0:3' does, not {outputs!r}.") from None
    content = {
        "format": "hwnoise-bench",
        "version": FORMAT_VERSION,
        "guard": guard,
        "limits": {"output": limits, "ramp_step": ramp_step, "ramp_wait": ramp_wait},
        "source": {"driver": "nidaqmx", **source},
        "channels": {"channel_count": channel_count, **channels},
    }
    return open_bench("nidaqmx", content, KeySource(seed), {})
