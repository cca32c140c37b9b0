"""Diagnostics of a reservoir run: its estimated instrument time, and the hardware limits that it reached."""

import logging

from hwnoise.core.formatting import format_duration

_MIN_LOGGED_SECONDS = 10.0


def log_time_estimate(seconds: float) -> None:
    if seconds > _MIN_LOGGED_SECONDS:
        duration = format_duration(seconds)
        logging.getLogger("hwnoise").warning(f"This run takes about {duration} of instrument time.")


def format_limit_notes(saturated_count: int, flagged_count: int, total_count: int) -> list[str]:
    notes = []
    if saturated_count:
        notes.append(f"{saturated_count:,} of {total_count:,} drives were clipped to the drive range.")
    if flagged_count:
        notes.append(
            f"{flagged_count:,} of {total_count:,} readings were clipped, overloaded or in compliance. They "
            "were used unchanged, so the results describe the limited signal chain, not only the neurons."
        )
    return notes
