"""`calibrate` on a crossbar: random tiles are programmed and multiplied, and a twin is fitted."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from hwnoise.calibration.arrays.fit import ArrayFit, fit_array
from hwnoise.calibration.plan_file import merge_plan_file
from hwnoise.calibration.twin_file import TwinResult
from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval, compute_standard_error
from hwnoise.core.settings import Settings, read_toml
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.array_model import ArrayModel
from hwnoise.device.crossbar import Crossbar
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key, generator
from hwnoise.device.mapping.crossbar_synapses import fit_mapping
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.device.twin import FORMAT, FORMAT_VERSION, Twin
from hwnoise.experiments.base import Experiment
from hwnoise.kernels.pool import serial_blas
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Input, Output, Plan
from hwnoise.runfile.tables import Cell, LazyRows, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_PROGRAMMINGS, _DEFAULT_PROGRAMMINGS, _DEFAULT_WRITES = 8, (12, 64), 2048
_MAX_CELLS, _UNLIMITED_SIZE, _DEFAULT_SIZE = 2**18, 2**31, 32
_EXTRA_VECTORS, _MAX_VECTORS, _MAX_INPUTS = 48, 8192, 2048
_MAX_CORRELATION_RATIO = 2.0
_MAX_PLOTTED_POINTS = 5000


class ArrayPlan(Settings):
    programmings: Annotated[int, Field(ge=_MIN_PROGRAMMINGS, le=10_000)] | None = None
    """For an array: the number of random tiles to write. The default is enough for 2,048 cell writes, from
    12 to 64."""
    vectors: Annotated[int, Field(ge=8, le=_MAX_VECTORS)] | None = None
    """For an array: the number of input vectors per tile. The default is twice the input count, plus 48."""


def merge_array_settings(plan: Any, dark: object, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of an array's calibration from the arguments of `calibrate`."""
    if dark is not None:
        raise InputError(f"dark={dark} does not apply to an array, whose offsets are measured.")
    if plan is not None and not isinstance(plan, str | Path):
        raise InputError(
            f"For an array, plan must be the path of a file with {', '.join(ArrayPlan.model_fields)}, "
            f"not a {type(plan).__name__}."
        )
    return {**(read_toml(Path(plan).expanduser()) if plan else {}), **settings}


def _draw_levels(count: int, shape: tuple[int, int], is_signed: bool, is_paired: bool) -> Array:
    """Return [programming, output, input], stratified so that every cell covers the whole range."""
    random = generator(derive_key(0, "calibration levels"))
    strata = random.permuted(np.broadcast_to(np.arange(count)[:, None, None], (count, *shape)), axis=0)
    uniform = (strata + random.random(strata.shape)) / count
    # One cell of each differential pair is at level 0, and every tile has a weight at full scale.
    levels = 1.02 * (2 * uniform - 1 if is_signed or is_paired else uniform)
    return np.asarray(levels.clip(-1 if is_signed else 0, 1))


def _draw_inputs(count: int, input_count: int, is_signed: bool) -> Array:
    """Return [vector, input] of all densities. Most reach full scale, as the mapping's vectors do."""
    random = generator(derive_key(0, "calibration inputs"))
    inputs = random.uniform(-1 if is_signed else 0, 1, (count, input_count))
    is_driven = random.random(inputs.shape) < random.uniform(0.2, 1.2, (count, 1))
    is_driven[np.arange(count), np.arange(count) % input_count] = True
    inputs *= is_driven
    return np.asarray(
        inputs / np.abs(inputs).max(axis=1, keepdims=True) * random.uniform(0.3, 2.5, (count, 1)).clip(0, 1)
    )


def _get_crossbar(device: Device) -> Crossbar:
    if device.crossbar is None:
        raise InputError(f"The device {device.name} has no crossbar.")
    return device.crossbar


class ArrayCalibration(TwinResult, Experiment):
    """The result of `calibrate` for an array that multiplies.

    The manual's page "Array twins" describes its errors, which `summary` returns by name.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> tiles, rng = [], np.random.default_rng(0)
    >>> def multiply(inputs):
    ...     return inputs @ tiles[-1].T + rng.normal(0, 0.01, (len(inputs), 4))
    >>> with hw.crossbar_from_callables(tiles.append, multiply, (4, 4), origin="virtual bench") as array:
    ...     hw.calibrate(array, programmings=12).stuck_cells
    []
    """

    kind = "array_calibration"
    settings_type = ArrayPlan
    headline_metrics = ("write_noise", "static_error", "read_noise")
    loader_settings = ("plan", "dark")
    internal_settings = ("mapping",)

    @classmethod
    def resolve_fixed_settings(
        cls, fixed: dict[str, Any], axes: Mapping[str, Sequence[Any]], base_directory: Path
    ) -> dict[str, Any]:
        return merge_plan_file(merge_array_settings, fixed, axes, base_directory)

    @classmethod
    def build_plan(cls, device: Device, settings: dict[str, Any]) -> Plan:
        crossbar, mapping = _get_crossbar(device), device.mapping or MappingSettings()
        tiles = fit_mapping(mapping, crossbar)
        output_count, input_count = (
            _DEFAULT_SIZE if size in (None, _UNLIMITED_SIZE) else int(size or 0)
            for size in (tiles.tile_outputs, tiles.tile_inputs)
        )
        if (cell_count := output_count * input_count) > _MAX_CELLS:
            raise InputError(
                f"A tile of {cell_count:,} cells exceeds the {_MAX_CELLS:,} that calibrate accepts; "
                "reduce tile_inputs or tile_outputs."
            )
        if input_count > _MAX_INPUTS:
            raise InputError(f"A tile of {input_count:,} inputs is too wide; set tile_inputs={_MAX_INPUTS}.")
        count = settings["programmings"] or int(
            np.clip(math.ceil(_DEFAULT_WRITES / cell_count), *_DEFAULT_PROGRAMMINGS)
        )
        vector_count = settings["vectors"] or 2 * input_count + _EXTRA_VECTORS
        if vector_count < (minimum := input_count * 3 // 2 + 8):
            raise InputError(f"vectors={vector_count} must be at least {minimum} for {input_count} inputs.")
        shape, is_paired = (output_count, input_count), mapping.mapping == "differential"
        inputs = {
            "levels": Input(
                _draw_levels(count, shape, crossbar.has_signed_weights, is_paired),
                ("programming", "output", "input"),
            ),
            "inputs": Input(
                _draw_inputs(vector_count, input_count, crossbar.has_signed_inputs), ("vector", "input")
            ),
        }
        outputs = {
            "outputs": Output((count, vector_count, output_count), ("programming", "vector", "output")),
            "clipped": Output((count,), ("programming",), description="Fraction of the readings"),
        }
        stored_settings = {
            "programmings": count,
            "vectors": vector_count,
            "mapping": mapping.model_dump(mode="json", include=set(MappingSettings.model_fields)),
            "signed_weights": crossbar.has_signed_weights,
            "signed_inputs": crossbar.has_signed_inputs,
            "conductance": device.cell_probe and device.cell_probe.conductance,
        }
        return Plan(stored_settings, inputs, outputs, count)

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        crossbar = _get_crossbar(device)
        crossbar.log_write_estimate([log["levels"].shape[1:]] * len(log.pending()))
        for block in log.pending():
            tile = crossbar.program_tile(
                np.array(log["levels"][block]), derive_key(log.key, "program", block)
            )
            readings = tile.multiply_inputs(np.array(log["inputs"]), derive_key(log.key, "read", block))
            log.write("outputs", block, validate_array("The array's outputs", readings.values))
            log.write("clipped", block, np.mean(readings.clipped_fractions))
            log.finish(block)

    @cached_property
    def _outcome(self) -> ArrayFit | str:
        """The fit, or the reason why there is none."""
        arrays, done, settings = self.record.arrays, self.record.done, self.settings
        if done.sum() < _MIN_PROGRAMMINGS:
            return f"A fit needs {_MIN_PROGRAMMINGS} programmings, and {done.sum()} are done."
        try:
            with serial_blas:
                return fit_array(
                    arrays["levels"][done],
                    arrays["inputs"],
                    arrays["outputs"][done],
                    settings["signed_weights"],
                    settings["signed_inputs"],
                )
        except InputError as error:
            return str(error)

    @property
    def fit(self) -> ArrayFit | None:
        """The fitted errors, or None if the readings could not be fitted."""
        return None if isinstance(self._outcome, str) else self._outcome

    @property
    def stuck_cells(self) -> list[tuple[int, int]]:
        """The output and the input of each cell that does not follow its level."""
        return [cell[:2] for cell in self.fit.products.stuck_cells] if self.fit else []

    @property
    def notes(self) -> list[str]:
        if isinstance(fit := self._outcome, str):
            return [fit]
        notes = []
        if clipped := self.record.arrays["clipped"][self.record.done].mean():
            notes.append(f"{clipped:.2%} of the readings were clipped, which the twin does not model.")
        if fit.correlation_ratio > _MAX_CORRELATION_RATIO and fit.write_noise.low > 0:
            notes.append(
                f"The write errors along an output are correlated: their sum has "
                f"{fit.correlation_ratio:.2g} times "
                "the variance of independent errors, which the twin assumes."
            )
        return notes

    @property
    def verdict(self) -> str | None:
        return None if self.fit is None else "no-fit" if self.notes else "fits"

    def build_twin(self) -> Twin:
        if isinstance(fit := self._outcome, str):
            raise InputError(fit)
        model = ArrayModel(
            mapping=MappingSettings.parse(self.settings["mapping"]),
            conductance=self.settings["conductance"],
            programming=fit.programming,
            products=fit.products,
        )
        error = (
            compute_standard_error(fit.write_noise) / fit.write_noise.value if fit.write_noise.value else 0.0
        )
        source = self.describe_provenance() | {"write_noise_error": min(error, 1.0)}
        return Twin(format=FORMAT, version=FORMAT_VERSION, source=source, array=model)

    def summary(self) -> dict[str, Any]:
        fit = self.fit
        return {
            "write_noise": fit.write_noise if fit else Interval(math.nan, math.nan, math.nan),
            "static_error": fit.static_error if fit else math.nan,
            "read_noise": fit.read_noise if fit else math.nan,
            "stuck_count": len(self.stuck_cells),
            "verdict": self.verdict,
        }

    def tables(self) -> list[Table]:
        summary, shape = self.summary(), self.record.arrays["levels"].shape
        rows: list[tuple[str, Cell]] = [
            ("write noise (rms, levels)", summary["write_noise"]),
            ("static error (rms, levels)", summary["static_error"]),
            ("read noise of a product (rms, full-scale cells)", summary["read_noise"]),
            ("stuck cells", summary["stuck_count"]),
            ("verdict", self.verdict),
        ]
        title = (
            f"Array of {shape[1]} outputs and {shape[2]} inputs, programmed {self.record.done.sum():,} times"
        )
        return [Table(title, ("quantity", "value"), rows if self.fit else [])]

    def data_table(self) -> Table:
        levels = self.record.arrays["levels"][self.record.done]
        matrices = self.fit.matrices if self.fit else levels[:0]

        def build_rows(indices: Array) -> list[Any]:
            cells = np.unravel_index(indices, levels.shape)
            return list(
                zip(*(column.tolist() for column in (*cells, levels[cells], matrices[cells])), strict=True)
            )

        return Table(
            "Effective levels",
            ("programming", "output", "input", "level", "stored"),
            LazyRows(matrices.size, build_rows),
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        from hwnoise.plotting.style import COLOURS, plot_line_with_band, styled_axes

        ax = styled_axes(ax)
        ax.set(xlabel="target level (full scale = 1)", ylabel="stored minus target level")
        if fit := self.fit:
            levels, table = self.record.arrays["levels"][self.record.done], fit.programming
            points = slice(None, None, math.ceil(levels.size / _MAX_PLOTTED_POINTS))
            ax.plot(
                levels.ravel()[points],
                (fit.matrices - levels).ravel()[points],
                ".",
                color=COLOURS[1],
                markersize=2,
                label=self.origin,
            )
            mean, sigma = np.array(table.mean), np.sqrt(table.variance)
            plot_line_with_band(
                ax, table.levels, mean, mean - sigma, mean + sigma, label="twin: mean ± write noise"
            )
            ax.legend(frameon=False)
        return ax
