"""A control that is driven by SCPI commands from the bench file."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from hwnoise.drivers.controls.ramped import ControlSettings, RampedControl
from hwnoise.drivers.instruments.command_templates import Command, Query, build_command_validator
from hwnoise.drivers.instruments.scpi import ScpiInstrument, format_value


class TemplateControlSettings(ControlSettings):
    instrument: str
    """The name of the SCPI instrument that receives the commands."""
    set: Annotated[str, Field(max_length=256), build_command_validator("{value}")]
    get: Query
    """Required, because the guard process needs the start of its ramp."""
    on: Command | None = None
    off: Command | None = None

    @model_validator(mode="after")
    def _check_switch(self) -> Self:
        if (self.on is None) != (self.off is None):
            raise ValueError(
                f"on and off must both be set, or neither, but on={self.on!r} and off={self.off!r}"
            )
        return self


class TemplateControl(RampedControl):
    settings: TemplateControlSettings

    def __init__(self, settings: TemplateControlSettings, instrument: ScpiInstrument) -> None:
        super().__init__(settings)
        self._instrument, self.has_switch = instrument, settings.on is not None

    def _format_command(self, value: float) -> str:
        return self.settings.set.replace("{value}", format_value(value))

    def _send_value(self, value: float) -> None:
        self._instrument.send_commands(self._format_command(value))

    def _force_off(self) -> None:
        self._instrument.write_unconfirmed([self.settings.off or self._format_command(self.settings.safe)])

    def _query_value(self) -> float:
        return self._instrument.query_number(self.settings.get)

    def _send_output(self, on: bool) -> None:
        self._instrument.send_commands(str(self.settings.on if on else self.settings.off))
