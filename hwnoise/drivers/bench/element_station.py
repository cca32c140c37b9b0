"""A station whose source and meter surround one element, and produce one reading for each level."""

from typing import Any

from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.drivers.bench.modes import select_fastest_mode
from hwnoise.drivers.bench.station import Station
from hwnoise.drivers.controls.ramped import RampedControl
from hwnoise.drivers.controls.tracking import Tracker
from hwnoise.drivers.roles import Meter, Samples, Source


class ElementStation(Station):
    def __init__(self, source_name: str, source: Source, meter: Meter) -> None:
        super().__init__(source.context)
        self.source_name, self.source, self.meter = source_name, source, meter
        self.mode = select_fastest_mode(source, meter)
        self.mode_name = self.mode.name

    def describe_setup(self) -> dict[str, Any]:
        description = super().describe_setup()
        if isinstance(self.meter, Source) and self.meter is self.source:
            description["instruments"].setdefault("meter", self.meter.identity)
        return description | {"mode": self.mode.name, "timing": self.context.timing.model_dump(mode="json")}

    def play_levels(self, levels: Array, period: int = 1) -> Samples:
        """Return one reading of the element for each level."""
        self.context.limits.check_levels("The drive", levels.min(), levels.max())
        tracker = self._get_tracker()
        with self.enable_source(self.source_name, self.mode.idle_level, "element"):
            if tracker:
                tracker.update_offset()
            return self.mode.play_levels(levels, period)

    def add_control(self, name: str, control: RampedControl, host: str | None = None) -> None:
        super().add_control(name, control, host)
        if name == self.context.timing.track:
            self.trackers[name] = Tracker(control, self.context.timing, self.mode.play_levels)

    def _get_tracker(self) -> Tracker | None:
        if (name := self.context.timing.track) is not None and name not in self.trackers:
            raise build_unknown_name_error("control in track", name, self.controls)
        return None if name is None else self.trackers[name]

    def prepare_run(self) -> None:
        """Also measure the working point that tracking holds, so that the run file stores it."""
        tracker = self._get_tracker()
        super().prepare_run()
        if tracker:
            with self.enable_source(self.source_name, self.mode.idle_level, "element"):
                tracker.update_offset()

    def read_dark(self, count: int) -> Samples:
        with self.acquire_instruments():
            self.switch_off(self.source_name)
            self.wait_for_settling()
            return self.mode.read_idle(count)
