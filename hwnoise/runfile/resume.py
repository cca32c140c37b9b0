"""Resumption of a partial run's log: the device must match, and the interruption is recorded."""

import logging
import math
import time
from datetime import datetime, timedelta
from typing import Any

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.runfile.log import RunLog, get_versions
from hwnoise.runfile.result import Result
from hwnoise.runfile.tables import to_json

# A bench's other properties may be readings or addresses, which can change between connections.
_BENCH_INVARIANTS = {
    "origin",
    "layout",
    "drive_range",
    "drive_scale",
    "response_scale",
    "crossbar_shape",
    "crossbar_mapping",
}
_MODEL_PARTS = {"neurons", "synapses"}


def finish_run(result_type: type[Result], device: Device, log: RunLog) -> None:
    """Execute the pending blocks, or raise `InputError` if `device` differs from the logged device."""
    logged, current = to_json([log.record.device, device.describe()])
    check_same_instruments(logged, current)
    for part in _MODEL_PARTS & logged.keys() & current.keys():
        # A setting that was introduced after the run started is absent from its log.
        current[part] = {name: value for name, value in current[part].items() if name in logged[part]}
    ignored_names = {"name", "seed", "recipe"}
    names = _BENCH_INVARIANTS if logged.get("instruments") else {*logged, *current} - ignored_names
    if changed_names := sorted(name for name in names if logged.get(name) != current.get(name)):
        raise InputError(f"The device differs from the run's logged device in {', '.join(changed_names)}.")
    for name, state in logged.get("controls", {}).items():
        if name not in device.controls:
            raise InputError(
                f"The run started with the control {name}, which the device {device.name} lacks."
            )
        device.controls[name].restore_state(state)
    with log, device.guard():
        log_resumption(log)
        result_type.execute_with_events(device, log, is_resumed=True)


def check_same_instruments(logged_description: dict[str, Any], description: dict[str, Any]) -> None:
    logged, current = logged_description.get("instruments") or {}, description.get("instruments") or {}
    # A bench may gain instruments, for controls that were set manually when the run started.
    for role in sorted(logged or current):
        if logged.get(role) != current.get(role):
            raise InputError(
                f"The run started with {logged.get(role, 'no instrument')} as its {role}, "
                f"but that is now {current.get(role, 'missing')}; connect the same instrument."
            )


def log_resumption(log: RunLog) -> None:
    """Add events for the length of the interruption and for any version or processor change."""
    record, done = log.record, log.record.done
    start_time = datetime.fromisoformat(record.created).timestamp()
    last_write_time = start_time if math.isnan(record.updated) else record.updated
    gap = timedelta(seconds=max(0, round(time.time() - last_write_time)))
    log.add_event(f"Resumed after a gap of {gap}, with {done.sum():,} of {len(done):,} blocks done.")
    if changes := ", ".join(
        f"{name} {record.versions[name]} to {version}"
        for name, version in get_versions().items()
        if record.versions.get(name, version) != version
    ):
        log.add_event(f"Changed since the run started: {changes}.")
        logging.getLogger("hwnoise").warning("%s The last digits may differ.", record.events[-1][1])
