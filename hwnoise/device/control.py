"""The protocol of a slow operating parameter, such as a laser's power, a bias or a temperature."""

from collections.abc import Mapping
from typing import Any, Protocol


class Control(Protocol):
    """An operating parameter of a bench, `device.controls[name]`, with limits, a ramp and a safe state.

    Examples
    --------
    >>> import hwnoise as hw
    >>> with hw.open_device("sim:optical") as bench:
    ...     hw.attach_control(bench, "bias", hw.build_callable_control([].append, limits=(0, 2), safe=0))
    ...     bench.controls["bias"].set_value(0.5)
    ...     bench.controls["bias"].read_value()
    0.5
    """

    @property
    def unit(self) -> str:
        """The unit of every value of the control."""

    @property
    def limits(self) -> tuple[float, float]:
        """The minimum and maximum value. No value outside them is sent."""

    @property
    def setpoint(self) -> float:
        """The value that the control has during a run."""

    def store_setpoint(self, value: float) -> None:
        """Change the setpoint. Nothing is sent until the bench is next used.

        Parameters
        ----------
        value : float
            The new setpoint, in `unit` and within `limits`.
        """

    def set_value(self, value: float) -> None:
        """Change the setpoint, ramp to it, and wait until it has settled.

        Parameters
        ----------
        value : float
            The new setpoint, in `unit` and within `limits`.
        """

    def read_value(self) -> float:
        """Return the value that the instrument reports, or the last value sent if it cannot be read."""

    def enter_safe_state(self) -> None:
        """Ramp to the safe value and switch off, until a new value is set."""

    def describe_state(self) -> dict[str, Any]:
        """Return the JSON values that a run file stores."""

    def pop_events(self) -> list[str]:
        """Return, as sentences for the log, the changes since the previous call.

        :meta private:
        """

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Stage a state from `describe_state`, so that a resumed run continues under the same conditions.

        :meta private:
        """
