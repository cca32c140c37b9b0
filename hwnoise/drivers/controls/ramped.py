"""The limits, ramp, settling and safe state common to all controls. A back end implements three hooks."""

import contextlib
import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from hwnoise.core.errors import InputError, InstrumentError
from hwnoise.core.settings import Positive, Settings
from hwnoise.drivers.bench_file import RampLimits, Seconds, Span
from hwnoise.drivers.roles import Clock

_POLL_INTERVAL = 0.1
_MAX_EVENTS = 100


class ControlSettings(Settings):
    """Values are in `unit`, and times in seconds."""

    limits: Span
    """The lowest and the highest value that may be sent, in `unit`."""
    safe: float
    """The value after any shutdown: 0 for a laser's power, but the maximum for an attenuation."""
    value: float | None = None
    """The setpoint. The default is `safe`."""
    unit: Annotated[str, Field(max_length=16)] = ""
    """The unit of the values, for the log and for figures."""
    ramp_step: Positive | None = None
    """The maximum step of a ramp, in `unit`. The default is 1/20 of the span of `limits`."""
    ramp_wait: Annotated[float, Field(ge=0, le=10)] = 0.01
    """The pause after each step of a ramp, in seconds."""
    tolerance: Positive | None = None
    """If set, a change is complete once the value that is read back is this close to the setpoint."""
    settle_timeout: Seconds = 60.0
    """The time in seconds after which a value that is not within `tolerance` is an error."""
    settle_time: Annotated[float, Field(ge=0, le=3600)] = 0.0
    """The delay after a change in seconds, which starts once `tolerance` is met."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        low, high = self.limits
        for name, value in (("safe", self.safe), ("value", self.value)):
            if value is not None and not low <= value <= high:
                raise ValueError(f"{name}={value:g} is outside limits={[low, high]}")
        if self.ramp_step and self.ramp_step < (high - low) / 10_000:
            raise ValueError(f"ramp_step={self.ramp_step:g} must be at least 1e-4 of the span of limits")
        return self


# A station serialises the calls, and sets `name`, `clock` and `stop_event`.
class RampedControl(ABC):
    """An operating parameter with limits, a ramp and a safe value, which is not yet part of a bench.

    Pass it to `attach_control`, or in the `controls` of a bench, and then operate it as
    `device.controls[name]`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> hw.build_callable_control(print, limits=(0, 60), safe=60).settings.limits
    (0.0, 60.0)
    """

    has_switch = False

    def __init__(self, settings: ControlSettings) -> None:
        self.settings = settings
        self.name = "the control"
        self.clock, self.stop_event = Clock(), threading.Event()
        self.setpoint = settings.safe if settings.value is None else settings.value
        self.offset = 0.0
        """The correction that tracking adds to the setpoint."""
        self._ramp = RampLimits(
            output=settings.limits, ramp_step=settings.ramp_step, ramp_wait=settings.ramp_wait
        )
        self._events: deque[str] = deque(maxlen=_MAX_EVENTS)
        self.is_disabled = False
        self._sent_value: float | None = None
        self._read_back: float | None = None
        self._settled_value: float | None = None
        """None unless the control is on and has settled."""

    @abstractmethod
    def _send_value(self, value: float) -> None:
        """Send `value`, and block until the instrument has accepted it."""

    @abstractmethod
    def _query_value(self) -> float | None:
        """Return the value that the instrument reports; None if it cannot be read."""

    @abstractmethod
    def _send_output(self, on: bool) -> None:
        """Switch the output. It is called only if `has_switch`."""

    def build_error(self, predicate: str) -> InstrumentError:
        """Return an error whose subject is this control.

        :meta private:
        """
        return InstrumentError(f"{self.name[0].upper()}{self.name[1:]} {predicate}.")

    @property
    def is_settled(self) -> bool:
        """Whether the control is disabled, or has reached its setpoint."""
        return self.is_disabled or self._settled_value == self.setpoint + self.offset

    def store_setpoint(self, value: Any) -> None:
        """Validate `value` and make it the setpoint, without sending it.

        :meta private:
        """
        if isinstance(value, bool | str) or not hasattr(value, "__float__") or np.ndim(value):
            raise InputError(f"The value of {self.name} must be a number, not {value!r}.")
        self._ramp.check_levels(f"The value of {self.name}", float(value), float(value) + self.offset)
        if value != self.setpoint:
            self._events.append(
                f"The setpoint of {self.name} changed to {value:g} {self.settings.unit}".strip() + "."
            )
        self.setpoint, self.is_disabled = float(value), False

    def pop_events(self) -> list[str]:
        """Return the changes since the previous call, for the log.

        :meta private:
        """
        events = list(self._events)
        self._events.clear()
        return events

    def read_value(self) -> float:
        """Return the value that is read back, or else the last value sent.

        :meta private:
        """
        if (value := self._query_value()) is None:
            return self.settings.safe if self._sent_value is None else self._sent_value
        if not math.isfinite(value):
            raise self.build_error(f"reports the value {value}")
        return value

    def apply_setpoint(self) -> None:
        """Switch on if necessary, ramp to the setpoint, and wait for settling.

        :meta private:
        """
        settings, target = self.settings, self.setpoint + self.offset
        self._ramp.check_levels(f"The value of {self.name}", target)
        start, self._settled_value = self._settled_value, None
        if start is None:
            start = self.read_value()
            if self.has_switch:
                # The output must not come on at a value that another program left.
                self._ramp_value(start, start := settings.safe)
                self._send_output(True)
        self._ramp_value(start, target, is_interruptible=True)
        deadline = self.clock.get_time() + settings.settle_timeout
        while settings.tolerance and abs((value := self.read_value()) - target) > settings.tolerance:
            if self.clock.get_time() > deadline:
                raise self.build_error(
                    f"reads {value:g} instead of {target:g} after settle_timeout="
                    f"{settings.settle_timeout:g} s, with tolerance={settings.tolerance:g}"
                )
            self._wait_interruptibly(_POLL_INTERVAL)
        self._wait_interruptibly(settings.settle_time)
        self._read_back, self._settled_value = self._query_value(), target

    def switch_off(self) -> None:
        """Ramp to the safe value and switch off, in up to two attempts, and finally without a ramp.

        :meta private:
        """
        self._settled_value = None
        with contextlib.suppress(InstrumentError):
            return self._ramp_off(self.read_value())
        try:
            # The query may be the fault, so a known value takes precedence in this attempt.
            return self._ramp_off(self.read_value() if self._sent_value is None else self._sent_value)
        except InstrumentError:
            with contextlib.suppress(InstrumentError):
                self._force_off()
            raise

    def _force_off(self) -> None:
        if self.has_switch:
            self._send_output(False)
        else:
            self._send_value(self.settings.safe)

    def disable_output(self) -> None:
        """Stay in the safe state, once switched off, until the next `store_setpoint`.

        :meta private:
        """
        self.offset = 0.0
        self.store_setpoint(self.settings.safe)
        self.is_disabled = True

    def _ramp_off(self, start: float) -> None:
        self._ramp_value(start, self.settings.safe)
        if self.has_switch:
            self._send_output(False)

    def _ramp_value(self, start: float, end: float, is_interruptible: bool = False) -> None:
        low, high = self.settings.limits
        # `start` may be a measured value, so `end` is sent even if it is equal.
        for value in self._ramp.compute_ramp(min(max(start, low), high), end) or [end]:
            self._sent_value = value
            self._send_value(value)
            if is_interruptible:
                self._wait_interruptibly(self.settings.ramp_wait)
            else:
                self.clock.wait_until(self.clock.get_time() + self.settings.ramp_wait)

    def _wait_interruptibly(self, duration: float) -> None:
        deadline = self.clock.get_time() + duration
        while not self.stop_event.is_set():
            if self.clock.get_time() >= deadline:
                return
            self.clock.wait_until(min(deadline, self.clock.get_time() + _POLL_INTERVAL))
        raise InputError("This bench is closed; open it again.")

    def describe_state(self) -> dict[str, Any]:
        """Return the JSON values that a run file stores.

        :meta private:
        """
        settings = self.settings.model_dump(mode="json", include=set(ControlSettings.model_fields))
        return settings | {"value": self.setpoint, "offset": self.offset, "read_back": self._read_back}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Stage a state from `describe_state`.

        :meta private:
        """
        if state["unit"] != self.settings.unit:
            raise InputError(f"The run logged {self.name} in {state['unit']!r}, not {self.settings.unit!r}.")
        self.store_setpoint(state["value"])
