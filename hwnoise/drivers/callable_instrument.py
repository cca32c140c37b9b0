"""The base classes of instruments that call user-supplied functions."""

from typing import Any

from hwnoise.drivers.roles import Instrument


class CallableInstrument(Instrument):
    """An instrument whose `settings` map function names to functions."""

    def call_function(self, function: str, *arguments: object) -> Any:
        """Call the named function, and convert any exception into an `InstrumentError`."""
        try:
            return self.settings[function](*arguments)
        except Exception as error:
            raise self.build_error(f"failed in {function}: {error!r}") from error

    def close(self) -> None:
        """Do nothing: the caller owns the functions' connections."""


class CallableOutput(CallableInstrument):
    """With a subclass's `switch_on`, an `Output`: the station calls `switch(False)` at every shutdown."""

    _is_on = False

    def is_on(self) -> bool:
        return self._is_on

    def switch_off(self) -> None:
        if "switch" in self.settings:
            self.call_function("switch", False)
        self._is_on = False
