"""Controls from Python functions, QCoDeS parameters and PyMeasure properties. No peer is imported."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Required, TypedDict, Unpack

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.drivers.controls.ramped import ControlSettings, RampedControl


class ControlOptions(TypedDict, total=False):
    """The fields of `ControlSettings`, for editors."""

    limits: Required[tuple[float, float]]
    safe: Required[float]
    value: float | None
    unit: str
    ramp_step: float | None
    ramp_wait: float
    tolerance: float | None
    settle_timeout: float
    settle_time: float


class CallableControl(RampedControl):
    def __init__(self, functions: Mapping[str, Callable[..., Any]], settings: ControlSettings) -> None:
        super().__init__(settings)
        self._functions, self.has_switch = functions, "switch" in functions

    def _call_function(self, function: str, *arguments: object) -> Any:
        try:
            result = self._functions[function](*arguments)
            return float(result) if function == "read_value" else None
        except Exception as error:
            raise self.build_error(f"failed in {function}: {error!r}") from error

    def _send_value(self, value: float) -> None:
        self._call_function("set_value", value)

    def _query_value(self) -> float | None:
        return self._call_function("read_value") if "read_value" in self._functions else None

    def _send_output(self, on: bool) -> None:
        self._call_function("switch", on)


def validate_functions(
    required: Mapping[str, Any], optional: Mapping[str, Any]
) -> dict[str, Callable[..., Any]]:
    """Return the functions by parameter name, without those in `optional` that are None."""
    functions = {**required, **{name: value for name, value in optional.items() if value is not None}}
    for name, function in functions.items():
        if not callable(function):
            raise InputError(f"{name} must be a function, not {function!r}.")
    return functions


@expand_keywords(ControlSettings)
def build_callable_control(
    set_value: Callable[[float], object],
    read_value: Callable[[], float] | None = None,
    *,
    switch: Callable[[bool], object] | None = None,
    **settings: Unpack[ControlOptions],
) -> RampedControl:
    """Make a control, such as a laser's power or a bias, from your own functions.

    Parameters
    ----------
    set_value : callable
        A function that is called with each value of a ramp. No value outside `limits` is passed.
    read_value : callable, optional
        A function that returns the present value. Without it, the first ramp starts at `safe`.
    switch : callable, optional
        A function that is called with True before the ramp from `safe`, and with False after the ramp back.
    **settings
        The keywords `limits`, `safe`, `value`, `unit`, `ramp_step`, `ramp_wait`, `tolerance`,
        `settle_timeout` and `settle_time`. `help(build_callable_control)` describes each.

    Returns
    -------
    RampedControl
        The control, for `attach_control` or a bench's `controls`. Nothing is called until a bench uses it.

    Raises
    ------
    InputError
        If a setting is invalid, or `tolerance` is set without `read_value`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> attenuator = hw.build_callable_control(print, limits=(0, 60), safe=60, value=10, unit="dB")
    >>> attenuator.setpoint
    10.0
    """
    functions = validate_functions({"set_value": set_value}, {"read_value": read_value, "switch": switch})
    control_settings = ControlSettings.parse(settings)
    if control_settings.tolerance and read_value is None:
        raise InputError(f"tolerance={control_settings.tolerance:g} needs a value that can be read back.")
    return CallableControl(functions, control_settings)


@expand_keywords(ControlSettings)
def build_qcodes_control(
    parameter: Any, *, switch: Callable[[bool], object] | None = None, **settings: Unpack[ControlOptions]
) -> RampedControl:
    """Return a control that sets a QCoDeS parameter, and reads it if it is gettable.

    Parameters
    ----------
    parameter : qcodes.parameters.Parameter
        The parameter to set. Its `unit` and `step` replace the defaults of `unit` and `ramp_step`.
    switch : callable, optional
        A function that is called with True before the ramp from `safe`, and with False after the ramp back.
    **settings
        The keywords `limits`, `safe`, `value`, `unit`, `ramp_step`, `ramp_wait`, `tolerance`,
        `settle_timeout` and `settle_time`. `help(build_qcodes_control)` describes each.

    Returns
    -------
    RampedControl
        The control, for `attach_control` or a bench's `controls`.

    Raises
    ------
    InputError
        If `parameter` is not settable, or its validator rejects one of `limits`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> from qcodes.parameters import ManualParameter
    >>> hw.build_qcodes_control(ManualParameter("bias", unit="V"), limits=(-2, 2), safe=0).settings.unit
    'V'
    """
    if not getattr(parameter, "settable", False):
        raise InputError(f"parameter must be a settable QCoDeS parameter, not {parameter!r}.")
    defaults: Any = {"unit": parameter.unit, "ramp_step": parameter.step or None}
    read_value = parameter.get if parameter.gettable else None
    control = build_callable_control(parameter.set, read_value, switch=switch, **defaults | settings)
    for limit in control.settings.limits:
        try:
            parameter.validate(limit)
        except (TypeError, ValueError) as error:
            raise InputError(f"limits includes {limit:g}, which QCoDeS rejects: {error}") from None
    return control


@expand_keywords(ControlSettings)
def build_pymeasure_control(
    instrument: Any,
    name: str,
    *,
    switch: Callable[[bool], object] | None = None,
    **settings: Unpack[ControlOptions],
) -> RampedControl:
    """Return a control that sets a property of a PyMeasure instrument or channel.

    Parameters
    ----------
    instrument : pymeasure.instruments.Instrument or Channel
        The connected instrument, or one of its channels.
    name : str
        The name of the property, such as "source_voltage". It is also read, unless it is write-only.
    switch : callable, optional
        A function that is called with True before the ramp from `safe`, and with False after the ramp back.
    **settings
        The keywords `limits`, `safe`, `value`, `unit`, `ramp_step`, `ramp_wait`, `tolerance`,
        `settle_timeout` and `settle_time`. `help(build_pymeasure_control)` describes each.

    Returns
    -------
    RampedControl
        The control, for `attach_control` or a bench's `controls`.

    Raises
    ------
    InputError
        If `instrument` has no writable property `name`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> bias = hw.build_pymeasure_control(smu, "source_voltage", limits=(-2, 2), safe=0)  # doctest: +SKIP
    """
    # Assigning to a misspelt name would create an attribute, and never reach the instrument.
    descriptor = getattr(type(instrument), str(name), None)
    if not isinstance(descriptor, property) or not _has_command(descriptor.fset, "set_command"):
        raise InputError(f"{type(instrument).__name__} has no writable property {name!r}.")
    is_readable = _has_command(descriptor.fget, "get_command")
    read_value = functools.partial(getattr, instrument, name) if is_readable else None
    return build_callable_control(
        functools.partial(setattr, instrument, name), read_value, switch=switch, **settings
    )


def _has_command(accessor: Callable[..., Any] | None, parameter_name: str) -> bool:
    """PyMeasure defines both accessors of every property, with None as the default of a missing command."""
    if accessor is None:
        return False
    parameter = inspect.signature(accessor).parameters.get(parameter_name)
    return parameter is None or parameter.default is not None
