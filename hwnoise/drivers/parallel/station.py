"""A station that writes and reads frames, and rejects malformed, missing and stale ones."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import Key
from hwnoise.drivers.bench.station import Station
from hwnoise.drivers.parallel.roles import ChannelSettings, FrameInstrument
from hwnoise.drivers.roles import Samples

SOURCE_NAME = "source"
_MIN_NOISY_CHANNELS = 16
"""With fewer channels that change between reads, two quantised frames can be equal by chance."""


class FrameStation(Station):
    def __init__(self, instrument: FrameInstrument) -> None:
        super().__init__(instrument.context)
        assert isinstance(instrument.context.timing, ChannelSettings)
        self.instrument, self.timing = instrument, instrument.context.timing
        self._previous_frame = np.zeros(0)
        self._is_noisy: bool | None = None

    def describe_setup(self) -> dict[str, object]:
        return super().describe_setup() | {"mode": "frame", "timing": self.timing.model_dump(mode="json")}

    def play_frames(self, levels: Array, key: Key | None = None) -> Samples:
        """Apply levels[frame, n] to the first n channels, with the others at rest, and return their readings.

        `Samples.times` has one entry per frame. `key` starts a new noise sequence on a virtual bench.
        """
        timing, clock = self.timing, self.context.clock
        values, times, used_count = np.empty(levels.shape), np.empty(len(levels)), levels.shape[1]
        with self.enable_source(SOURCE_NAME, timing.rest_level, "channels"):
            self.context.limits.check_levels("The drive", levels.min(), levels.max())
            if self._is_noisy is None:
                self._is_noisy = timing.detect_stale_frames and self._detect_noise()
            if key is not None:
                self.on_key(key)
                self._previous_frame = np.zeros(0)  # a virtual bench repeats its noise for the same key
            for index, row in enumerate(levels):
                times[index], frame = clock.get_time(), np.full(timing.channel_count, timing.rest_level)
                frame[:used_count] = row
                self.instrument.write_frame(frame)
                clock.wait_until(clock.get_time() + timing.settle * timing.slot_time)
                values[index] = self._read_new_frame()[:used_count]
                clock.wait_until(times[index] + timing.slot_time)
        samples = Samples.from_readings(values, times, max(map(abs, timing.response)))
        reading_range = timing.reading_range or self.instrument.get_reading_range()
        return samples.clip_values(*reading_range) if reading_range else samples

    def read_dark_frames(self, frame_count: int, key: Key) -> Array:
        with self.acquire_instruments():
            self.switch_off(SOURCE_NAME)
            self.wait_for_settling()
            self.on_key(key)
            frames = []
            for _ in range(frame_count):
                self.context.clock.wait_until(self.context.clock.get_time() + self.timing.slot_time)
                frames.append(self._read_frame())
        return np.array(frames)

    def _detect_noise(self) -> bool:
        """Return whether most channels change from each frame to the next at a constant drive."""
        if self.timing.channel_count < _MIN_NOISY_CHANNELS:
            return False
        changed_counts = np.count_nonzero(np.diff([self._read_frame() for _ in range(3)], axis=0), axis=1)
        return bool(changed_counts.min() >= max(_MIN_NOISY_CHANNELS, self.timing.channel_count // 2))

    def _read_new_frame(self) -> Array:
        frame, previous_frame = self._read_frame(), self._previous_frame
        self._previous_frame = frame
        # A black or saturated frame has no noise.
        if self._is_noisy and np.array_equal(frame, previous_frame) and len(np.unique(frame)) > 2:
            raise self.instrument.build_error(
                f"dropped a frame: all {len(frame):,} readings equal those of the previous frame. Wait for a "
                "new frame in each read, or set detect_stale_frames=False"
            )
        return frame

    def _read_frame(self) -> Array:
        instrument, timing = self.instrument, self.timing
        for _ in range(timing.discard_frames):
            instrument.read_frame()
        if (reply := instrument.read_frame()) is None:
            raise instrument.build_error("dropped a frame: read_frame returned None")
        try:
            frame = np.ma.filled(reply.astype(float), np.nan) if np.ma.isMA(reply) else np.asarray(reply)
        except ValueError:
            frame = np.array(None)
        if frame.dtype.kind not in "biuf":
            raise instrument.build_error(f"returned {reply!r:.60} from read_frame, expected real numbers")
        if frame.shape not in ((timing.channel_count,), timing.frame_shape):
            alternative = f" or {timing.frame_shape}" if timing.frame_shape else ""
            raise instrument.build_error(
                f"returned a frame of shape {frame.shape}, expected ({timing.channel_count},){alternative}"
            )
        frame = frame.astype(float).ravel()  # a copy, because a camera reuses its buffer
        if (is_missing := np.isnan(frame)).any():
            raise instrument.build_error(
                f"dropped a frame, or part of it: {is_missing.sum():,} of {len(frame):,} readings are NaN, "
                f"the first in channel {is_missing.argmax()}"
            )
        return frame
