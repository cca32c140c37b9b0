"""The devices of a sweep's points. A bench stays open while only its controls and the seed change."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

from hwnoise.core.errors import InputError
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.runfile.tables import to_json
from hwnoise.workflows.devices import reopen_device

type Recipe = dict[str, Any]


def build_session_recipe(device: Device) -> Recipe:
    """Return the recipe of an open bench with its present setpoints. `is_external` marks a placeholder."""
    recipe = device.recipe or {"name": device.name, "settings": {}, "is_external": True}
    setpoints = {name: control.setpoint for name, control in device.controls.items()}
    return recipe | {"settings": recipe["settings"] | setpoints}


def _strip_controls(recipe: Recipe, device: Device) -> Recipe:
    settings = {name: value for name, value in recipe["settings"].items() if name not in device.controls}
    return dict(to_json(recipe | {"seed": 0, "settings": settings}))


class BenchSession:
    """A context manager that owns at most one open bench, and borrows the caller's open benches.

    On exit, a borrowed bench stays open, with its previous setpoints and keys.
    """

    def __init__(self, borrowed_benches: Mapping[str, Device]) -> None:
        self._borrowed_benches = borrowed_benches
        self._bench: Device | None = None
        self._restorations = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for bench in self._borrowed_benches.values():
            self._restorations.enter_context(self._restore_on_exit(bench))
        return self

    def __exit__(self, *exception: Any) -> None:
        self._restorations.callback(self._close_bench)
        self._restorations.__exit__(*exception)

    @contextlib.contextmanager
    def _restore_on_exit(self, bench: Device) -> Iterator[None]:
        keys, recipe = copy.deepcopy(bench.keys), bench.recipe
        setpoints = {name: control.setpoint for name, control in bench.controls.items()}
        with bench.guard():
            try:
                yield
            finally:
                bench.keys.restore_state(keys)
                bench.recipe = recipe
                changed_names = [
                    key for key, value in setpoints.items() if bench.controls[key].setpoint != value
                ]
                for name in changed_names:
                    bench.controls[name].store_setpoint(setpoints[name])
            if changed_names:
                bench.prepare()

    def _close_bench(self) -> None:
        bench, self._bench = self._bench, None
        if bench is not None:
            bench.close()

    def select_bench(self, recipe: Recipe) -> Device:
        """Return the bench of `recipe` with its seed and setpoints staged. No output goes on."""
        name = recipe["name"]
        if bench := self._borrowed_benches.get(name):
            self._close_bench()
            self._check_borrowed_settings(bench, recipe)
        elif recipe.get("is_external"):
            raise InputError(f"The sweep has no recipe for its device {name}; pass device to hwnoise.resume.")
        elif (bench := self._bench) is None or not _is_same_setup(bench, recipe):
            self._close_bench()
            bench = self._bench = reopen_device(recipe)
        bench.keys.restore_state(KeySource(recipe["seed"]))
        for control_name in bench.controls.keys() & recipe["settings"].keys():
            bench.controls[control_name].store_setpoint(recipe["settings"][control_name])
        bench.recipe = bench.recipe and to_json(recipe)
        return bench

    def _check_borrowed_settings(self, bench: Device, recipe: Recipe) -> None:
        current_settings = to_json(build_session_recipe(bench)["settings"])
        for name, value in _strip_controls(recipe, bench)["settings"].items():
            if name in current_settings and current_settings[name] == value:
                continue
            if bench.recipe is None:
                raise build_unknown_name_error(f"control of {bench.name}", name, bench.controls)
            raise InputError(
                f"{name} is not a control of the open bench {bench.name}; "
                "close it, and pass its name or file, so that the sweep can reopen it."
            )

    def open_device(self, recipe: Recipe, is_emulated: bool) -> contextlib.AbstractContextManager[Device]:
        if is_emulated:
            self._close_bench()
            return reopen_device(recipe)
        return contextlib.nullcontext(self.select_bench(recipe))


def _is_same_setup(bench: Device, recipe: Recipe) -> bool:
    return bench.recipe is not None and _strip_controls(bench.recipe, bench) == _strip_controls(recipe, bench)
