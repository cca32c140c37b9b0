"""Named instruments and controls: configured, switched on only when needed, and off after any failure."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol, runtime_checkable

from hwnoise.core.errors import InputError, InstrumentError
from hwnoise.device.device import Origin
from hwnoise.device.keys import Key
from hwnoise.drivers.bench.safety import defer_signals, install_signal_handlers
from hwnoise.drivers.bench_file import Terminals
from hwnoise.drivers.controls.ramped import RampedControl
from hwnoise.drivers.controls.tracking import Tracker
from hwnoise.drivers.roles import VIRTUAL_SERIAL, BenchContext, Instrument, Meter, ModeName, ReadBack, Source

logger = logging.getLogger("hwnoise")

Role = Literal["source", "meter", "instrument"]
CONTROL_PREFIX = "controls."
"""Distinguishes a control's output from that of an instrument of the same name."""


@runtime_checkable
class Output(Protocol):
    """An instrument that must be switched off: every `Source`, and any other that has these members."""

    name: str
    configure_is_safe: bool

    def is_on(self) -> bool: ...

    def switch_off(self) -> None: ...

    def query_settings(self) -> ReadBack: ...


def get_output(instrument: Instrument, role: Role) -> Output | None:
    if role == "meter" and isinstance(instrument, Meter):
        return instrument.bias_supply[0] if instrument.bias_supply else None
    return instrument if isinstance(instrument, Output) else None


class Station:
    """Any number of instruments, and their outputs.

    Controls are switched on first, then the meters' bias supplies, and then the other outputs. Shutdown
    is in the reverse order, and within each group in the reverse order of addition.
    """

    mode_name: ModeName = "point"
    """The argument of each instrument's `configure`."""

    def __init__(self, context: BenchContext) -> None:
        self.context = context
        self.instruments: dict[str, Instrument] = {}
        self.controls: dict[str, RampedControl] = {}
        self.trackers: dict[str, Tracker] = {}
        """By the name of the control that each corrects."""
        self.origin: Origin = "bench"
        self.read_back: dict[str, ReadBack] = {}
        """For each instrument, the settings that it reported."""
        self.on_key: Callable[[Key], None] = lambda key: None
        """Called with the key of each sequence and each write. A virtual bench seeds its noise from it."""
        self.on_outputs_changed: Callable[[list[str]], None] = lambda names: None
        """Called with `list_active_outputs()` before an output goes on, and after one is off."""
        self.wait_for_guard: Callable[[], None] = lambda: None
        """Blocks until the guard process, if any, is able to switch the outputs off."""
        self._outputs: dict[str, Output] = {}
        self._bias_supplies: dict[str, tuple[Source, float]] = {}
        self._control_hosts: dict[str, str | None] = {}
        self._maybe_on: set[str] = set()
        """The outputs that are not known to be off."""
        self._unconfigured: set[str] = set()
        self._active_loads: dict[str, str] = {}
        self._is_closing = self._is_closed = False
        self._last_failure: BaseException | None = None
        self._lock = threading.RLock()
        self._lock_owner: threading.Thread | None = None
        self._last_user: threading.Thread | None = None
        self._interrupted_thread: threading.Thread | None = None

    def add_instrument(self, name: str, instrument: Instrument, role: Role = "instrument") -> None:
        """Add a connected instrument. Nothing is sent to it."""
        self.instruments[name] = instrument
        self._unconfigured.add(name)
        if VIRTUAL_SERIAL in instrument.identity:
            self.origin = "virtual bench"
        if output := get_output(instrument, role):
            self._outputs[name] = output
            self._maybe_on.add(name)
        if role == "meter" and isinstance(instrument, Meter) and instrument.bias_supply:
            self._bias_supplies[name] = instrument.bias_supply

    def add_control(self, name: str, control: RampedControl, host: str | None = None) -> None:
        """Add a control, whose commands go to the instrument `host`, if any. Nothing is sent to it."""
        if not isinstance(control, RampedControl):
            raise InputError(f"The control {name} must be one from build_callable_control, not {control!r}.")
        if not (isinstance(name, str) and name.isidentifier()) or name in self.controls:
            raise InputError(
                f"A control's name must be a unique identifier such as laser_power, not {name!r}."
            )
        control.name, control.clock = f"the control {name}", self.context.clock
        control.stop_event = self.context.stop_event
        self.controls[name], self._control_hosts[name] = control, host

    def describe_setup(self) -> dict[str, Any]:
        """Return the entries of the device description that a run file stores."""
        return {
            "instruments": {name: instrument.identity for name, instrument in self.instruments.items()},
            "read_back": self.read_back,
            "limits": self.context.limits.model_dump(mode="json"),
        }

    def list_active_outputs(self) -> list[str]:
        """Return the outputs that may be on, in shutdown order."""
        names = [*(CONTROL_PREFIX + name for name in self.controls), *self._bias_supplies, *self._outputs]
        return [name for name in reversed(dict.fromkeys(names)) if name in self._maybe_on]

    def configure_idle_instruments(self) -> None:
        """Configure each instrument that can be configured without changing an output."""
        for name, instrument in self.instruments.items():
            output = self._outputs.get(name)
            if is_on := output is not None and output.is_on():
                logger.warning("The output of %s is on; a run will first ramp it down.", instrument.name)
            if is_on or (output and not output.configure_is_safe) or name in self._control_hosts.values():
                note = {"note": "Not yet set up, since that could have changed an output."}
                self.read_back[name] = note | (output or instrument).query_settings()
            else:
                self._maybe_on.discard(name)
                self.read_back[name] = instrument.configure(self.mode_name)
                self._unconfigured.discard(name)

    def _configure_remaining_instruments(self) -> None:
        """Assume no state: after a failure, an instrument may have been restarted or adjusted manually."""
        names = [name for name in self.instruments if name in self._unconfigured]
        hosted = [CONTROL_PREFIX + name for name, host in self._control_hosts.items() if host in names]
        self._mark_active(*(name for name in names if name in self._outputs), *hosted)
        for name in self.list_active_outputs():
            self.switch_off(name)
        for name in names:
            if name in self._outputs and not self._outputs[name].configure_is_safe:
                self._mark_active(name)
            self.read_back[name] = self.instruments[name].configure(self.mode_name)
            self.switch_off(name)
        self._unconfigured.clear()

    def check_open(self) -> None:
        self.context.check_levels("The rest level", self.context.timing.rest_level)

    def _mark_active(self, *names: str) -> None:
        self._maybe_on.update(names)
        self.on_outputs_changed(self.list_active_outputs())

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Keep other threads and signal handlers away from the instruments, without changing any."""
        with self._lock:
            previous_owner = self._lock_owner
            try:
                self._lock_owner = threading.current_thread()
                yield
            finally:
                self._lock_owner = previous_owner

    @contextlib.contextmanager
    def shut_down_on_error(self) -> Iterator[None]:
        """Switch every output off after any exception in the block, even if the device stays open."""
        try:
            yield
        except BaseException as failure:
            if failure is not self._last_failure:
                self._shut_down_after_failure()
                self._last_failure = failure
            if self._interrupted_thread is threading.current_thread():
                self._interrupted_thread = None
                raise KeyboardInterrupt from None
            raise

    def _shut_down_after_failure(self) -> None:
        with defer_signals(), self.acquire_lock():
            self._unconfigured = set(self.instruments)
            try:
                self.shut_down()
            except InstrumentError as error:
                logger.error("%s", error)

    def handle_interrupt(self) -> None:
        """Shut down after Ctrl-C. Another thread that uses the bench then gets a `KeyboardInterrupt`."""
        # A signal handler must not interleave its commands; the exception reaches `shut_down_on_error`.
        if self._lock_owner is threading.current_thread() or not self._maybe_on:
            return
        if self._last_user is not threading.main_thread():
            self._interrupted_thread = self._last_user
        with defer_signals():
            self.context.stop_event.set()  # ends another thread's step at its next point
            self._shut_down_after_failure()
            if not self._is_closing:
                self.context.stop_event.clear()

    def abort_operations(self) -> None:
        """Make every further use of the bench fail, in any thread."""
        self._is_closing = True
        self.context.stop_event.set()

    def ensure_configured(self, control_name: str | None = None) -> None:
        """Configure any instrument that was skipped or had a failure, and apply one setpoint or all."""
        install_signal_handlers()
        with self.shut_down_on_error(), self.acquire_lock():
            self.check_open()
            self._last_user = threading.current_thread()
            if self._interrupted_thread is self._last_user:
                raise KeyboardInterrupt
            self.wait_for_guard()
            if self._unconfigured:
                self._configure_remaining_instruments()
            for name, control in self.controls.items():
                if control_name in (None, name) and not control.is_settled:
                    self._mark_active(CONTROL_PREFIX + name)
                    control.apply_setpoint()

    def prepare_run(self) -> None:
        """Complete the setup, so that the description that a run file stores has the values read back."""
        self.ensure_configured()

    @contextlib.contextmanager
    def acquire_instruments(self) -> Iterator[None]:
        """Hold the lock, with the instruments configured, and the controls and bias supplies on.

        Every access to an instrument belongs in such a block, where any exception switches all outputs off.
        """
        with self.shut_down_on_error(), self.acquire_lock():
            self.ensure_configured()
            for name, (supply, level) in self._bias_supplies.items():
                if name not in self._maybe_on:
                    self._mark_active(name)
                    supply.switch_on(level)
            yield

    @contextlib.contextmanager
    def enable_output(self, name: str) -> Iterator[None]:
        """Like `acquire_instruments`, for a block that switches the instrument `name` on by itself."""
        with self.acquire_instruments():
            if name not in self._maybe_on:
                self._mark_active(name)
            yield

    @contextlib.contextmanager
    def enable_source(
        self, name: str, level: float = 0.0, load: str = "", terminals: Terminals | None = None
    ) -> Iterator[None]:
        """Keep the source `name` on in the block. If it is off or `load` is new, ramp it up to `level`."""
        with self.acquire_instruments():
            if self._active_loads.get(name) != load:
                source = self.instruments[name]
                assert isinstance(source, Source)
                self.switch_off(name)
                self._mark_active(name)
                source.terminals = terminals
                source.switch_on(level)
                self._active_loads[name] = load
                self.wait_for_settling()
            yield

    def wait_for_settling(self) -> None:
        if self.context.timing.dark:
            self.context.clock.wait_until(self.context.clock.get_time() + self.context.timing.dark_wait)

    def switch_off(self, name: str) -> None:
        """Ramp one output down and off, unless it is known to be off. The caller holds the lock."""
        self._active_loads.pop(name, None)
        if name in self._maybe_on:
            (self._outputs.get(name) or self.controls[name.removeprefix(CONTROL_PREFIX)]).switch_off()
            self._maybe_on.discard(name)
            self.on_outputs_changed(self.list_active_outputs())

    def enter_safe_state(self, control_name: str) -> None:
        with defer_signals(), self.shut_down_on_error(), self.acquire_lock():
            self.check_open()
            self._mark_active(CONTROL_PREFIX + control_name)
            self.controls[control_name].disable_output()
            self.switch_off(CONTROL_PREFIX + control_name)

    def shut_down(self) -> None:
        """Ramp every output down and off. Neither a signal nor a failing instrument interrupts this."""
        with defer_signals(), self.acquire_lock():
            failures = []
            for name in [] if self._is_closed else self.list_active_outputs():
                try:
                    self.switch_off(name)
                except Exception as error:  # another package's driver can raise any exception
                    cause = error if isinstance(error, InstrumentError) else f"{name} raised {error!r}."
                    failures.append(f"{cause} Its output may still be on: switch it off manually.")
            if failures:
                raise InstrumentError(" ".join(failures))

    def close(self) -> None:
        self.abort_operations()
        with defer_signals(), self.acquire_lock():
            try:
                self.shut_down()
            finally:
                self._is_closed = True
