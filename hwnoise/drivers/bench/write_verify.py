"""Write-and-verify: a reset, then set pulses of increasing strength. An overshoot resets again."""

from collections.abc import Callable

import numpy as np

from hwnoise.core.types import Array
from hwnoise.drivers.bench_file import MemristorSettings

TYPICAL_PULSE_COUNT = 7

# Changes of a pulse's strength, which maps 0 to 1 onto `set_voltage`.
_STRENGTH_GAIN = 0.5
_MIN_STRENGTH_STEP = 0.02
_STRENGTH_BACKOFF = 0.1


def program_level(
    target: float, settings: MemristorSettings, send_pulse: Callable[[float], Array]
) -> tuple[float, bool]:
    """Return a cell's final level, and whether it passed verification.

    `send_pulse(volts)` returns two independent readings of the level: one to verify, and one to report.
    """
    strength, volts = 0.0, settings.reset_voltage
    for _ in range(settings.max_pulses):
        verify_level, stored_level = send_pulse(volts)
        if abs(error := target - verify_level) <= settings.tolerance:
            return stored_level, True
        if error < 0:
            strength, volts = max(0.0, strength - _STRENGTH_BACKOFF), settings.reset_voltage
            continue
        # After a reset, `error` is independent of the last set pulse, so `strength` is not increased.
        if volts != settings.reset_voltage:
            strength = min(1.0, strength + max(_MIN_STRENGTH_STEP, _STRENGTH_GAIN * error))
        volts = float(np.interp(strength, (0, 1), settings.set_voltage))
    return stored_level, False
