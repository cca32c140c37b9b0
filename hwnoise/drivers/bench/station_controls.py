"""`Device.controls` of a bench: each call holds the station's lock, and a failure switches outputs off."""

from collections.abc import Iterator, Mapping
from typing import Any

from hwnoise.core.errors import InputError
from hwnoise.device.control import Control
from hwnoise.device.device import Device
from hwnoise.drivers.bench.station import Station
from hwnoise.drivers.controls.ramped import RampedControl


class StationControls(Mapping[str, Control]):
    def __init__(self, station: Station) -> None:
        self.station = station

    def __getitem__(self, name: str) -> Control:
        return _StationControl(self, name, self.station.controls[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.station.controls)

    def __len__(self) -> int:
        return len(self.station.controls)

    def __repr__(self) -> str:
        return repr(dict(self))


class _StationControl(Control):
    def __init__(self, owner: StationControls, name: str, backend: RampedControl) -> None:
        # The bench stays open while `owner` is referenced.
        self._owner, self._station, self._name, self._backend = owner, owner.station, name, backend

    def __repr__(self) -> str:
        return f"<Control {self._name}: {f'{self.setpoint:g} {self.unit}'.strip()}>"

    @property
    def unit(self) -> str:
        return self._backend.settings.unit

    @property
    def limits(self) -> tuple[float, float]:
        return self._backend.settings.limits

    @property
    def setpoint(self) -> float:
        return self._backend.setpoint

    def store_setpoint(self, value: float) -> None:
        with self._station.acquire_lock():
            self._station.check_open()
            self._backend.store_setpoint(value)

    def set_value(self, value: float) -> None:
        self.store_setpoint(value)
        self._station.ensure_configured(self._name)

    def read_value(self) -> float:
        with self._station.shut_down_on_error(), self._station.acquire_lock():
            self._station.check_open()
            return self._backend.read_value()

    def enter_safe_state(self) -> None:
        self._station.enter_safe_state(self._name)

    def describe_state(self) -> dict[str, Any]:
        tracker = self._station.trackers.get(self._name)
        return self._backend.describe_state() | ({"tracking": tracker.describe_state()} if tracker else {})

    def restore_state(self, state: Mapping[str, Any]) -> None:
        with self._station.acquire_lock():
            self._backend.restore_state(state)
            if tracker := self._station.trackers.get(self._name):
                tracker.restore_state(state.get("tracking"))

    def pop_events(self) -> list[str]:
        tracker = self._station.trackers.get(self._name)
        return self._backend.pop_events() + (tracker.pop_events() if tracker else [])


def get_station(device: Device) -> Station:
    """Return the station behind a bench of any kind."""
    if not isinstance(controls := getattr(device, "controls", None), StationControls):
        raise InputError(f"device must be an open bench, not {device!r}.")
    return controls.station


def attach_control(device: Device, name: str, control: RampedControl) -> None:
    """Add a control that is driven from Python to an open bench, such as one from a bench file.

    The device can then no longer be reopened from its recipe, so pass it to `resume` and `sweep`.

    Parameters
    ----------
    device : Device
        An open bench or virtual bench.
    name : str
        The key in `device.controls`, and the name of a sweep's axis.
    control : RampedControl
        The result of `build_callable_control`, `build_qcodes_control` or `build_pymeasure_control`.

    Raises
    ------
    InputError
        If `device` is not a bench, or already has a control `name`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> values = []
    >>> heater = hw.build_callable_control(values.append, limits=(0, 2), safe=0)
    >>> with hw.open_device("sim:optical") as bench:
    ...     hw.attach_control(bench, "heater", heater)
    ...     bench.controls["heater"].set_value(0.5)
    >>> max(values), values[-1]  # closing the bench ramps it back
    (0.5, 0.0)
    """
    station = get_station(device)
    with station.acquire_lock():
        station.add_control(name, control)
    device.recipe = None
