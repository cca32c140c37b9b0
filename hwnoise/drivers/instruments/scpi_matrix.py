"""A switch matrix with the SCPI ROUTe subsystem, such as Keysight's 34980A, U2751A and E146x modules."""

import itertools
import re
from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from hwnoise.drivers.instruments.scpi import ScpiInstrument
from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import BenchContext, SwitchMatrix
from hwnoise.drivers.transport.visa import VisaSettings

_CHANNELS_PER_COMMAND = 64
"""The E1468A's manual allows 127 channels in one query."""
_Header = Annotated[str, Field(pattern=r"^[A-Za-z:]+\??$")]


class MatrixSettings(VisaSettings):
    model: Annotated[str, Field(min_length=2)]
    """Text that the reply to *IDN? must contain."""
    close_header: _Header = ":ROUT:CLOS"
    """It must leave the other channels unchanged."""
    open_header: _Header = ":ROUT:OPEN"
    state_header: _Header = ":ROUT:CLOS?"
    """It must return 1 for each closed channel of its list, and 0 for each open one."""
    settle_time: Annotated[float, Field(ge=0, le=10)] = 0.01
    """The seconds to wait after the relays have switched."""


class ScpiMatrix(ScpiInstrument, SwitchMatrix):
    settings_type = MatrixSettings
    settings: MatrixSettings

    def __init__(self, name: str, settings: MatrixSettings, context: BenchContext) -> None:
        self.model_pattern = re.escape(settings.model.strip())
        super().__init__(name, settings, context)

    def set_channels(self, channels: Collection[int], is_closed: bool) -> None:
        settings, clock = self.settings, self.context.clock
        header = settings.close_header if is_closed else settings.open_header
        for batch in itertools.batched(sorted(channels), _CHANNELS_PER_COMMAND, strict=False):
            channel_list = f"(@{','.join(map(str, batch))})"
            self.send_commands(f"{header} {channel_list}")
            self.query("*OPC?")
            states = self.query_numbers(f"{settings.state_header} {channel_list}", len(batch))
            if (is_wrong := states != is_closed).any():
                raise self.build_error(
                    f"did not {'close' if is_closed else 'open'} channel {batch[is_wrong.argmax()]}"
                )
        if channels:
            clock.wait_until(clock.get_time() + settings.settle_time)


DRIVER = Driver(instrument=ScpiMatrix)
