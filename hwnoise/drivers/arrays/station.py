"""A source-measure unit that a switch matrix connects to the lines of an array."""

import contextlib
from collections.abc import Collection, Iterator

import numpy as np

from hwnoise.core.types import Array
from hwnoise.drivers.arrays.settings import ArraySettings
from hwnoise.drivers.bench.station import Station
from hwnoise.drivers.roles import Samples, Sweeper, SwitchMatrix


class ArrayStation(Station):
    mode_name = "list"

    def __init__(self, settings: ArraySettings, source: Sweeper, matrix: SwitchMatrix | None) -> None:
        super().__init__(source.context)
        self.settings, self.source, self.matrix = settings, source, matrix
        self._closed_channels: set[int] | None = None
        """None while unknown: latching relays keep their state without power."""

    def _select_channels(self, output: int, inputs: Collection[int], is_guarded: bool) -> set[int]:
        settings = self.settings
        lines = [settings.output_channels[output], *(settings.input_channels[index] for index in inputs)]
        if is_guarded:
            lines += [line for index, line in enumerate(settings.output_guard_channels) if index != output]
            lines += [line for index, line in enumerate(settings.input_guard_channels) if index not in inputs]
        return {channel for line in lines for channel in line}

    def _switch_relays(self, channels: set[int]) -> None:
        """Close only `channels`, with the source confirmed off, and break before make."""
        if self.matrix is None or channels == self._closed_channels:
            return
        self.switch_off(self.settings.source)
        if self.source.is_on():  # as after a key press on its panel
            self.source.switch_off()
        previous, self._closed_channels = self._closed_channels, None
        self.matrix.set_channels(
            (set(self.settings.list_channels()) if previous is None else previous) - channels, False
        )
        self.matrix.set_channels(channels - (previous or set()), True)
        self._closed_channels = channels

    def sweep_lines(self, output: int, inputs: Collection[int], volts: Array, is_guarded: bool) -> Samples:
        """Apply `volts` between the line `output` and the lines `inputs`, and end at 0 V.

        A guard would put the full voltage across every cell of `inputs`, so pulses must not be guarded.
        """
        with self.acquire_instruments():
            self.context.check_levels("A sweep of the array", volts.min(), volts.max())
            self._switch_relays(self._select_channels(output, inputs, is_guarded))
            size = self.source.sweep_memory - 1
            with self.enable_source(self.settings.source, 0.0, "array", self.settings.terminals):
                return Samples.concatenate_batches(
                    [
                        self.source.run_sweep(np.append(volts[start : start + size], 0.0))[:-1]
                        for start in range(0, len(volts), size)
                    ]
                )

    @contextlib.contextmanager
    def isolate_after_use(self) -> Iterator[None]:
        """Switch the source off and open all relays after the block. A failure switches no relay."""
        with self.shut_down_on_error():
            try:
                yield
            except BaseException:
                self._closed_channels = None
                raise
            if self.settings.source in self.list_active_outputs() or self._closed_channels:
                with self.acquire_instruments():
                    self.switch_off(self.settings.source)
                    self._switch_relays(set())
