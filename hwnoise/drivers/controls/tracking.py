"""Tracking of a working point: a control is corrected so that the transfer curve keeps its position.

The reference holds the responses r to a few drives, and their derivatives s by the control. A later
measurement is fitted as a r + b s + c, which separates a shift (b / a) from changes of the light's power (a)
and of the dark level (c).
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hwnoise.core.types import Array
from hwnoise.drivers.bench_file import NeuronSettings
from hwnoise.drivers.controls.ramped import RampedControl
from hwnoise.drivers.roles import Samples

_PROBE_COUNT = 9
_HOLD_SLOTS = 3
"""The slots for which a probe level is held. Only the last is read, once the previous level has decayed."""
_REFERENCE_READS_FACTOR = 4
"""An error of the reference persists for the whole run, so it is measured with more readings."""
_MAX_ITERATIONS = 24
_MAX_PHASE_STEP = 0.25
"""In radians. The estimate of a large shift has the right sign, but may overshoot."""
_MIN_INDEPENDENCE = 0.25
"""The fraction of the norm of s that a and c must leave unexplained, or they are not fitted."""
_MIN_SIGNAL_TO_NOISE = 5.0


class Tracker:
    """`play_levels(levels, period)` returns the element's readings. The caller holds the station's lock."""

    def __init__(
        self, control: RampedControl, timing: NeuronSettings, play_levels: Callable[[Array, int], Samples]
    ) -> None:
        self._control, self._timing, self._play_levels = control, timing, play_levels
        self._dither = timing.track_dither or float(np.ptp(control.settings.limits)) / 50
        self._reference: dict[str, Any] | None = None
        self._next_time = -math.inf
        self._offsets: list[float] = []
        """The minimum and maximum offset since the last `pop_events`."""
        self._correction_count, self._skip_count, self._max_correction = 0, 0, 0.0

    def _measure_responses(self, read_count: int) -> tuple[Array, float]:
        """Return the mean reading at each probe level, and the standard error of one mean."""
        levels = np.repeat(np.tile(np.linspace(*self._timing.drive, _PROBE_COUNT), read_count), _HOLD_SLOTS)
        samples = self._play_levels(levels, _HOLD_SLOTS)[_HOLD_SLOTS - 1 :: _HOLD_SLOTS]
        readings = samples.values.reshape(read_count, _PROBE_COUNT)
        # The minimum keeps rounding errors from passing as a signal on a noise-free bench.
        error = math.sqrt(readings.var(axis=0, ddof=1).mean() / read_count)
        return readings.mean(axis=0), max(error, 1e-12 * float(abs(readings).max()))

    def _apply_offset(self, offset: float) -> None:
        control = self._control
        low, high = control.settings.limits
        if not low <= (value := control.setpoint + offset) <= high:
            raise control.build_error(
                f"would need the value {value:g} for tracking, beyond limits={[low, high]}; "
                "move its setpoint towards the middle of the limits"
            )
        control.offset = offset
        control.apply_setpoint()

    def _measure_reference(self) -> dict[str, Any]:
        offset, means = self._control.offset, []
        read_count = _REFERENCE_READS_FACTOR * self._timing.track_reads
        try:
            for sign in (-1, 1, 0):
                self._apply_offset(offset + sign * self._dither)
                mean, error = self._measure_responses(read_count)
                means.append(mean)
        finally:
            self._control.offset = offset
        if np.linalg.norm(change := means[1] - means[0]) <= _MIN_SIGNAL_TO_NOISE * math.sqrt(2) * error:
            raise self._control.build_error(
                f"has no measurable effect on the response over track_dither={self._dither:g}, so it cannot "
                "be tracked; increase track_dither or track_reads"
            )
        slopes = change / (2 * self._dither)
        return {"setpoint": self._control.setpoint, "responses": means[2].tolist(), "slopes": slopes.tolist()}

    def _measure_shift(self, reference: Mapping[str, Any]) -> tuple[float, bool] | None:
        """Return the shift in the control's unit, and whether it is unclipped; None without a signal."""
        responses, slopes = np.array(reference["responses"]), np.array(reference["slopes"])
        means, error = self._measure_responses(self._timing.track_reads)
        if means.std() < min(_MIN_SIGNAL_TO_NOISE * error, responses.std() / 2):
            return None
        # On a nearly straight part of the curve, a shift cannot be told from a change of the dark level.
        for columns in ([responses, np.ones(_PROBE_COUNT)], [responses]):
            basis = np.column_stack(columns)
            residual = slopes - basis @ np.linalg.lstsq(basis, slopes)[0]
            if np.linalg.norm(residual) > _MIN_INDEPENDENCE * np.linalg.norm(slopes):
                shift, gain = np.linalg.lstsq(np.column_stack([slopes, basis]), means)[0][:2]
                # For a sinusoid, gain and shift are the cosine and sine of the phase error.
                scale = np.linalg.norm(residual) / max(np.linalg.norm(responses - responses.mean()), error)
                phase = math.atan2(shift * scale, gain)
                step = np.clip(phase, -_MAX_PHASE_STEP, _MAX_PHASE_STEP) / scale
                return float(step), abs(phase) < _MAX_PHASE_STEP
        return float(slopes @ (means - responses) / (slopes @ slopes)), True

    def update_offset(self) -> None:
        """Measure the reference if the setpoint is new, or correct the control if the interval has passed."""
        control = self._control
        if control.is_disabled:
            return
        if self._reference is None or self._reference["setpoint"] != control.setpoint:
            self._reference = self._measure_reference()
        elif control.clock.get_time() < self._next_time:
            return
        else:
            self._cancel_shift(self._reference)
        self._next_time = control.clock.get_time() + self._timing.track_interval

    def _cancel_shift(self, reference: Mapping[str, Any]) -> None:
        control, start_offset = self._control, self._control.offset
        for _ in range(_MAX_ITERATIONS):
            if (measurement := self._measure_shift(reference)) is None:
                self._skip_count += 1
                return
            shift, is_unclipped = measurement
            self._apply_offset(control.offset - shift)
            if is_unclipped and abs(shift) < self._dither:
                break
        offsets = [*self._offsets, control.offset]
        self._offsets, self._correction_count = [min(offsets), max(offsets)], self._correction_count + 1
        self._max_correction = max(self._max_correction, abs(control.offset - start_offset))

    def describe_state(self) -> dict[str, Any] | None:
        return self._reference

    def restore_state(self, reference: Mapping[str, Any] | None) -> None:
        """Return to the logged working point at the next step, wherever the curve has drifted meanwhile."""
        self._reference, self._next_time = dict(reference) if reference else None, -math.inf

    def pop_events(self) -> list[str]:
        name, unit = self._control.name, f" {self._control.settings.unit}".rstrip()
        events = [f"Tracking of {name} had no signal {self._skip_count:,} times."] * (self._skip_count > 0)
        if self._offsets:
            events.append(
                f"Tracking corrected {name} {self._correction_count:,} times, by at most "
                f"{self._max_correction:.3g}{unit}; its offset ranged from {self._offsets[0]:.4g} to "
                f"{self._offsets[1]:.4g}{unit}."
            )
        self._offsets, self._correction_count, self._skip_count, self._max_correction = [], 0, 0, 0.0
        return events
