"""The experiment settings that a sweep over device settings measures once, on each nominal device."""

import functools
from collections.abc import Collection
from typing import Any

from hwnoise.core.errors import InputError
from hwnoise.device.keys import derive_key
from hwnoise.experiments.registry import get_experiment
from hwnoise.workflows.sweeps.points import Job


def measure_shared_settings(job: Job) -> dict[str, dict[str, Any]]:
    """Return the shared settings by device name; see `Experiment.measure_shared_settings`.

    The nominal device has the sweep's fixed settings. A swept control, whose setpoint may be off, takes the
    middle value of its axis. So does every swept setting if the device is invalid without them.
    """
    device_axes = {
        name: key for name, key in job.device_settings.items() if name in job.axes and key != "seed"
    }
    if not device_axes:
        return {}
    middle_point = functools.reduce(lambda index, size: index * size + size // 2, job.shape, 0)
    middle_values = job.fixed | job.get_axis_values(middle_point)

    def measure_settings(description: dict[str, Any], omitted_names: Collection[str]) -> dict[str, Any]:
        overrides = {
            key: middle_values[name] for name, key in job.device_settings.items() if name not in omitted_names
        }
        seed = overrides.pop("seed", derive_key(job.key, "nominal") >> 1)
        recipe = description["recipe"] | {
            "seed": seed,
            "settings": description["recipe"]["settings"] | overrides,
        }
        open_device = functools.partial(job.session.open_device, recipe, description["origin"] == "emulator")
        names = [name for name in middle_values if name not in job.device_settings]
        return get_experiment(job.experiment).measure_shared_settings(
            open_device, names, device_axes.values()
        )

    shared_settings = {}
    for device_name, description in job.devices.items():
        omitted_names = [
            name for name, key in device_axes.items() if key not in description.get("controls", {})
        ]
        try:
            shared_settings[device_name] = measure_settings(description, omitted_names)
        except InputError:
            if not omitted_names:
                raise
            shared_settings[device_name] = measure_settings(description, ())
    return {name: settings for name, settings in shared_settings.items() if settings}
