"""The result of a characterisation of cells, on a bench or from files."""

import math
from collections.abc import Callable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.calibration.cells import fits
from hwnoise.calibration.cells.acquisition import (
    CharacterisationSettings,
    build_cell_plan,
    list_blocks,
    measure_cells,
)
from hwnoise.calibration.cells.pulse_fit import fit_pulse_response
from hwnoise.calibration.twin_file import TwinResult
from hwnoise.core.error_location import prefix_errors
from hwnoise.core.errors import InputError
from hwnoise.core.settings import read_toml
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array, validate_integer
from hwnoise.device.array_model import ArrayModel
from hwnoise.device.cell_probe import CellProbe
from hwnoise.device.device import Device
from hwnoise.device.pulse_model import MAX_PULSE_COUNT, PulseModel
from hwnoise.device.twin import FORMAT, FORMAT_VERSION, Twin
from hwnoise.experiments.base import Experiment
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Plan
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

POLARITIES = {"potentiation": 1, "depression": -1}
_LABELS = {
    "set_voltage": "set voltage (V)",
    "reset_voltage": "reset voltage (V)",
    "on_off_ratio": "on/off ratio at the read voltage",
    "potentiation_step": "mean potentiation step (levels)",
    "depression_step": "mean depression step (levels)",
    "retention_change": "change of level 1 at the last time",
    "failure_cycle": "cycles until the window has halved",
    "programming_error": "rms programming error ({unit})",
}
_READING_NAMES = ("iv", *POLARITIES, "retention", "endurance_low", "endurance_high", "stored")


def load_base_twin(path: Any, conductance: tuple[float, float] | None) -> dict[str, Any] | None:
    """Return the content of the array twin that a characterisation extends."""
    if path is None:
        return None
    if not isinstance(path, str | PathLike):
        raise InputError(f"twin must be the path of a twin file, not {path!r}.")
    with prefix_errors(str(path)):
        twin = Twin.parse(read_toml(Path(path).expanduser()))
    if twin.array is None:
        raise InputError(f"{path} is not the twin of an array; calibrate a crossbar to make one.")
    if (
        conductance
        and twin.array.conductance
        and not np.allclose(conductance, twin.array.conductance, atol=0)
    ):
        raise InputError(f"{path} has conductance={list(twin.array.conductance)}, not {list(conductance)}.")
    return twin.to_dict()


def _get_probe(device: Device) -> CellProbe:
    if device.cell_probe is None:
        raise InputError(
            f"The device {device.name} gives no direct access to cells; "
            "use a bench file with an [array] table, or characterise_files."
        )
    return device.cell_probe


class CellCharacterisation(TwinResult, Experiment):
    """The measurements of cells, from `characterise_cells` or `characterise_files`, and their fits.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> ramps = np.random.default_rng(0).normal(1 - np.exp(-np.arange(50) / 20), 0.01, (4, 50)).T
    >>> hw.characterise_files(potentiation=ramps).simulate_ramps("potentiation", [0.0, 0.5], 10).shape
    (2, 11)
    """

    kind = "cell_characterisation"
    settings_type = CharacterisationSettings
    headline_metrics = ("potentiation_step", "depression_step")
    internal_settings = ("twin",)

    @classmethod
    def build_plan(cls, device: Device, settings: dict[str, Any]) -> Plan:
        probe = _get_probe(device)
        return build_cell_plan(probe, settings, load_base_twin(settings["twin"], probe.conductance))

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        if log.record.device["origin"] == "file":
            log.finish(0)
        else:
            measure_cells(_get_probe(device), log)

    def get_readings(self, name: str) -> Array | None:
        """Return the readings of one measurement.

        Parameters
        ----------
        name : str
            One of "iv", "potentiation", "depression", "retention", "endurance_low", "endurance_high" and
            "stored".

        Returns
        -------
        numpy.ndarray or None
            The readings, with NaN where the run is unfinished, or None if there are none.
        """
        if name not in (arrays := self.record.arrays):
            return None
        values = np.array(arrays[name])
        if self.origin != "file":
            blocks = list_blocks({key: array.shape for key, array in arrays.items()})
            block_name = {"depression": "potentiation", "endurance_high": "endurance_low"}.get(name, name)
            for (output, index), is_done in zip(blocks, self.record.done, strict=True):
                if output == block_name and not is_done:
                    selections: dict[str, Any] = {"retention": ..., "endurance_low": (0, index)}
                    values[selections.get(output, index)] = np.nan
        return values if np.isfinite(values).any() else None

    def convert_to_levels(self, readings: Array) -> Array:
        """Return `readings` as fractions of the range of conductance.

        :meta private:
        """
        low, high = self.settings["conductance"]
        return np.asarray((readings - low) / (high - low))

    def _fit_retention(self, readings: Array) -> Any:
        arrays, is_read, (low, high) = self.record.arrays, np.isfinite(readings), self.settings["conductance"]
        variance = arrays["retention_variance"][is_read].mean() if "retention_variance" in arrays else 0.0
        is_used = is_read.any(axis=0)
        times = np.nanmean(np.where(is_read, arrays["retention_time"], np.nan)[:, is_used], axis=0)
        return fits.fit_retention(
            times, self.convert_to_levels(readings[:, is_used]), variance / (high - low) ** 2
        )

    def _fit_endurance(self, low: Array) -> Any:
        if (high := self.get_readings("endurance_high")) is None:
            raise InputError("endurance has no reading of the high state below the compliance.")
        return fits.fit_endurance(self.record.arrays["cycle"], *map(self.convert_to_levels, (low, high)))

    @cached_property
    def _outcome(self) -> tuple[dict[str, Any], list[str]]:
        """The fitted parts of the model, and the reason for each part that could not be fitted."""
        arrays, settings = self.record.arrays, self.settings
        fitters: dict[str, Callable[[Array], Any]] = {
            "iv": lambda values: fits.fit_iv_curve(arrays["iv_voltage"], values, settings["read_voltage"]),
            "potentiation": lambda values: fit_pulse_response(
                "potentiation", self.convert_to_levels(values), 1
            ),
            "depression": lambda values: fit_pulse_response("depression", self.convert_to_levels(values), -1),
            "retention": self._fit_retention,
            "endurance_low": self._fit_endurance,
            "stored": lambda values: fits.fit_programming(
                arrays["target"], values, settings["conductance"], settings["unit"]
            ),
        }
        parts, failures = {}, []
        for name, fit_readings in fitters.items():
            part = {"endurance_low": "endurance", "stored": "programming"}.get(name, name)
            try:
                if (readings := self.get_readings(name)) is not None:
                    parts[part] = fit_readings(readings)
                elif name in arrays and self.complete:
                    failures.append(f"{part} has no readings, because no cell reached its start level.")
            except InputError as error:
                failures.append(str(error))
        return parts, failures

    @cached_property
    def model(self) -> ArrayModel:
        """The fitted parts, added to those of the `twin` that was passed."""
        parts, content = dict(self._outcome[0]), self.settings["twin"]
        base = Twin.parse(content).array if content else None
        base = base or ArrayModel.parse({"mapping": self.record.device.get("crossbar_mapping", {})})
        if responses := {name: parts.pop(name) for name in POLARITIES if name in parts}:
            parts["pulses"] = (base.pulses or PulseModel()).model_copy(update=responses)
        if any(name in self.record.arrays for name in _READING_NAMES[1:]):
            parts |= {"conductance": tuple(self.settings["conductance"]), "unit": self.settings["unit"]}
        return base.model_copy(update=parts)

    @property
    def notes(self) -> list[str]:
        return list(self._outcome[1])

    @property
    def verdict(self) -> str | None:
        return None if not self._outcome[0] else "no-fit" if self.notes else "fits"

    def build_twin(self) -> Twin:
        if not self._outcome[0]:
            raise InputError(" ".join(["Nothing was fitted, so there is no twin.", *self.notes]))
        source = self.describe_provenance()
        if content := self.settings["twin"]:
            source = content.get("source", {}) | {"characterisation": source}
        return Twin(format=FORMAT, version=FORMAT_VERSION, source=source, array=self.model)

    def simulate_ramps(self, polarity: str, starts: ArrayLike, pulse_count: int, seed: int = 0) -> Array:
        """Emulate pulse ramps with the fitted model.

        Parameters
        ----------
        polarity : {"potentiation", "depression"}
            The direction of the pulses.
        starts : array_like
            The initial value of each ramp, in the unit of the readings.
        pulse_count : int
            The number of pulses in each ramp.
        seed : int, default 0
            The seed of the emulated variation.

        Returns
        -------
        numpy.ndarray
            The readings as [ramp, pulse]. The first column is `starts`, and each further one follows a pulse.

        Raises
        ------
        InputError
            If `polarity` is unknown, or no pulses were measured.
        """
        if polarity not in POLARITIES or self.model.pulses is None:
            raise InputError(f"polarity must be potentiation or depression, and measured, not {polarity!r}.")
        levels = self.convert_to_levels(validate_array("starts", starts).ravel())
        cells, (low, high) = (
            self.model.pulses.create_cells(levels.clip(0, 1), seed),
            self.settings["conductance"],
        )
        readings = [levels]
        for _ in range(validate_integer("pulse_count", pulse_count, 1, MAX_PULSE_COUNT)):
            cells.apply_pulses(POLARITIES[polarity])
            readings.append(cells.read_levels())
        return np.asarray(low + (high - low) * np.transpose(readings))

    def summary(self) -> dict[str, Any]:
        parts, (low, high) = self._outcome[0], self.settings["conductance"]
        metrics = dict.fromkeys(_LABELS, math.nan)
        if iv := parts.get("iv"):
            metrics |= {name: value for name, value in iv if name in metrics and value is not None}
        metrics |= {f"{name}_step": parts[name].nominal_step for name in POLARITIES if name in parts}
        if retention := parts.get("retention"):
            metrics["retention_change"] = retention.offset[-1] + retention.slope[-1]
        if endurance := parts.get("endurance"):
            metrics["failure_cycle"] = fits.find_failure_cycle(endurance)
        if table := parts.get("programming"):
            squares = np.square(table.mean) + table.variance
            targets = self.convert_to_levels(self.record.arrays["target"])
            metrics["programming_error"] = (high - low) * math.sqrt(
                np.interp(targets, table.levels, squares).mean()
            )
        return {**metrics, "verdict": self.verdict}

    def tables(self) -> list[Table]:
        summary, unit = self.summary(), self.settings["unit"]
        rows = [
            (label.format(unit=unit), summary[name])
            for name, label in _LABELS.items()
            if not math.isnan(summary[name])
        ]
        return [Table("Cell characterisation", ("quantity", "value"), rows)]

    def get_arguments(self, name: str) -> Array:
        """Return the voltage, pulse number, time, cycle count or target of each reading of a measurement.

        Parameters
        ----------
        name : str
            A name that `get_readings` accepts.

        Returns
        -------
        numpy.ndarray
            The values, in the shape of the readings.
        """
        arrays = self.record.arrays
        key = {"iv": "iv_voltage", "retention": "retention_time", "stored": "target"}.get(name, "cycle")
        return np.broadcast_to(
            np.arange(arrays[name].shape[-1]) if name in POLARITIES else arrays[key], arrays[name].shape
        )

    def data_table(self) -> Table:
        rows: list[Any] = []
        for name in _READING_NAMES:
            if (readings := self.get_readings(name)) is not None:
                readings, arguments = np.atleast_2d(readings, self.get_arguments(name))
                is_read = np.isfinite(readings)
                columns = (
                    np.nonzero(is_read)[0].tolist(),
                    arguments[is_read].tolist(),
                    readings[is_read].tolist(),
                )
                rows += [(name, *row) for row in zip(*columns, strict=True)]
        return Table("Readings", ("measurement", "series", "argument", "reading"), rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        from hwnoise.calibration.cells.figure import list_panels
        from hwnoise.plotting.style import styled_axes

        ax = styled_axes(ax)
        for draw_panel in list_panels(self)[:1]:
            draw_panel(ax)
        return ax

    def draw(self, figure: Figure) -> None:
        from hwnoise.calibration.cells.figure import draw_panels

        draw_panels(self, figure)
