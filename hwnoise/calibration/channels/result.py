"""The calibration of parallel channels, from a device or from a frame stack."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from hwnoise.calibration.acquisition.plan import CalibrationPlan, load_plan
from hwnoise.calibration.channels import acquire
from hwnoise.calibration.channels.acquire import ChannelPlan
from hwnoise.calibration.channels.cells import Frames
from hwnoise.calibration.channels.dark_frame import get_alternative_dark, validate_dark
from hwnoise.calibration.channels.estimates import (
    MAP_LABELS,
    SPECIFIED_DARK,
    collect_estimates,
    collect_maps,
    compute_common_error,
    list_notes,
)
from hwnoise.calibration.channels.fit import ChannelFit, fit_channels
from hwnoise.calibration.channels.twin_model import build_channel_models
from hwnoise.calibration.fitting.error_table import ErrorTable
from hwnoise.calibration.twin_file import TwinResult
from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval, describe_variance, scale_interval
from hwnoise.core.paths import resolve_path
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.device import Device
from hwnoise.device.neurons import Scale
from hwnoise.device.twin import FORMAT, FORMAT_VERSION, Twin
from hwnoise.experiments.base import Experiment
from hwnoise.kernels.pool import serial_blas
from hwnoise.physics.white_noise import LAW_TERMS
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Input, Plan
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_UNKNOWN = Interval(math.nan, math.nan, math.nan)
_UNIT_POWERS = {"d_a": 2, "d_s": 1, "d_m": 0, "d_a_common": 2, "d_m_common": 0}
"""The power of the response's unit in each estimate."""
_MEMORY_CAUSES = ("frame lag", "hysteresis")
_MAX_MEMORY_FRACTION = 0.25
"""A twin would emulate lag or hysteresis as noise, so it is rejected above this fraction of the variance."""
_MIN_PATTERN_FRAMES = 32


class _ChannelSettings(ChannelPlan):
    plan: Any = None
    dark: float | None = None


class ChannelCalibration(TwinResult, Experiment):
    """The calibration of parallel channels, from `calibrate` or `calibrate_frames`.

    Estimates are in a device's normalised units, or in a file's units. `d_a`, `d_s` and `d_m` are the means
    over the channels, and `maps` has each channel's values.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> drives = np.tile(np.linspace(0, 1, 8), 50)
    >>> frames = np.random.default_rng(0).normal(drives[:, None], 0.01, (400, 4))
    >>> hw.calibrate_frames(frames, drives, dark=0).curves.shape
    (4, 8)
    """

    kind = "channel_calibration"
    settings_type = _ChannelSettings
    headline_metrics = LAW_TERMS

    @classmethod
    def load_setting(cls, name: str, value: Any, base_directory: Path) -> Any:
        if name != "plan":
            return value
        # A value that equals the default for one element must still override the default for channels.
        return load_plan(resolve_path(base_directory, value), {}).model_dump(mode="json", exclude_unset=True)

    @classmethod
    def parse_settings(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        overrides = dict(settings)
        plan, dark = overrides.pop("plan", None) or {}, overrides.pop("dark", None)
        if not isinstance(plan, dict):
            plan = plan if isinstance(plan, CalibrationPlan) else load_plan(plan, {})
            plan = plan.model_dump(exclude_unset=True)
        return {"plan": ChannelPlan.parse(plan | overrides), "dark": dark}

    @classmethod
    def build_plan(cls, device: Device, settings: dict[str, Any]) -> Plan:
        neurons, dark = device.neurons, settings["dark"]
        if dark is not None:
            scale = neurons.response_scale
            dark = (validate_dark(dark, neurons.channel_count or 1) - scale.offset) / scale.gain
        return acquire.build_run_plan(device, settings["plan"], dark)

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        if device.origin == "file":
            log.finish(*log.pending())
            return
        plan = ChannelPlan.parse(log.settings["plan"])
        acquire.acquire_blocks(device, log, plan, lambda: cls(log.record).is_precise)

    def reanalyse(self, *, dark: ArrayLike) -> Self:
        """Fit the same frames with another dark level. The run file is not modified.

        Parameters
        ----------
        dark : float or array_like
            The reading without light, in the physical unit: one value, or one per channel.

        Returns
        -------
        ChannelCalibration
            A new result.
        """
        scale = Scale() if self.origin == "file" else self._get_scale("response")
        levels = (validate_dark(dark, self.channel_count) - scale.offset) / scale.gain
        return type(self)(replace(self.record, arrays=self.record.arrays | {"specified_dark": levels}))

    @property
    def channel_count(self) -> int:
        """The number of channels."""
        return int(self.record.arrays["frame_response"].shape[2])

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The declared rows and columns; otherwise a square if the channels form one, or else one axis."""
        declared = self.settings.get("frame_shape") or self.record.device.get("timing", {}).get("frame_shape")
        if declared and math.prod(declared) == self.channel_count:
            return tuple(declared)
        side = math.isqrt(self.channel_count)
        return (side, side) if side > 1 and side**2 == self.channel_count else (self.channel_count,)

    @property
    def _pass_indices(self) -> Array:
        if self.origin == "file":
            return np.zeros(1, int)
        return np.flatnonzero(self.record.arrays["pass_taken"][...] & self.record.done[1:])

    def _read_frames(self, name: str) -> Frames | None:
        if f"{name}_level" not in (arrays := self.record.arrays):
            return None
        passes, parts = self._pass_indices, []
        for part in ("level", "response", "flags"):
            array = arrays[f"{name}_{part}"]
            array = np.asarray(array if len(passes) == len(array) else array[passes])
            parts.append(array.reshape(-1, *array.shape[2:]))
        return Frames(parts[0].astype(int) if name == "frame" else parts[0], parts[1], parts[2] != 0)

    @cached_property
    def fit(self) -> ChannelFit | None:
        """The fitted model of all channels; None until a pass is finished."""
        if not len(self._pass_indices) or (frames := self._read_frames("frame")) is None:
            return None
        arrays, patterns = self.record.arrays, self._read_frames("pattern")
        dark, source = arrays.get("specified_dark"), SPECIFIED_DARK
        is_scaled = dark is not None and self.origin != "file"
        alternative = (
            get_alternative_dark(arrays["specified_dark"], self._get_scale("response")) if is_scaled else None
        )
        if dark is None and "dark_response" in arrays and np.isfinite(arrays["dark_response"]).all():
            dark, source = arrays["dark_response"], "each channel's level with the light off"
        patterns = patterns if patterns and len(patterns.values) >= _MIN_PATTERN_FRAMES else None
        with serial_blas:
            return fit_channels(np.array(arrays["level"]), frames, patterns, dark, source, alternative)

    def _require_fit(self) -> ChannelFit:
        if self.fit is None:
            raise InputError("This calibration has no frames yet; resume it.")
        return self.fit

    @cached_property
    def synapses(self) -> ErrorTable | None:
        """The errors of the synapses, or None if they were not measured."""
        return calibration.synapses if (calibration := acquire.get_synapse_calibration(self.record)) else None

    @property
    def verdict(self) -> str | None:
        """One of "fits", "no-fit" and "no-fit: CAUSE"; None before the first pass."""
        return self.fit.verdict if self.fit else None

    @cached_property
    def estimates(self) -> dict[str, Interval]:
        """Every quantity that was measured with an interval, by name."""
        return collect_estimates(self.fit) if self.fit else dict.fromkeys(_UNIT_POWERS, _UNKNOWN)

    d_a = property(lambda self: self.estimates["d_a"], doc="The additive variance D_A.")
    d_s = property(lambda self: self.estimates["d_s"], doc="The shot-noise coefficient D_S.")
    d_m = property(lambda self: self.estimates["d_m"], doc="The multiplicative coefficient D_M.")

    @property
    def is_precise(self) -> bool:
        """Whether D_A and D_M have the plan's precision, or are bounded to that fraction of the variance."""
        if (precision := self.settings.get("plan", {}).get("precision")) is None or self.fit is None:
            return True
        maximum = self.fit.law.fitted.max()
        limits = {"d_a": maximum, "d_m": maximum / max(np.square(self.fit.signal).max(), 1e-300)}
        terms = [(self.estimates[name], limit) for name, limit in limits.items()]
        return all(term.high - term.value <= precision * (term.value if term.low else x) for term, x in terms)

    @cached_property
    def maps(self) -> dict[str, Array]:
        """Each channel's values by name, as [channel]; reshape them to `frame_shape`."""
        if self.fit is None:
            return dict.fromkeys(MAP_LABELS, np.full(self.channel_count, np.nan))
        return collect_maps(self.fit)

    @property
    def curves(self) -> Array:
        """The mean reading with all channels at each of `levels`, as [channel, level]."""
        return self._require_fit().cells.mean.T

    @property
    def levels(self) -> Array:
        """The drives at which the channels were measured."""
        return np.array(self.record.arrays["level"])

    @property
    def dead_channels(self) -> Array:
        """The indices of the channels that do not respond to their drive."""
        return np.flatnonzero(self._require_fit().is_dead)

    @property
    def pooled_terms(self) -> list[str]:
        """The terms that do not differ significantly between the channels."""
        return [
            name for name, flag in zip(LAW_TERMS, self._require_fit().law.is_pooled, strict=False) if flag
        ]

    @property
    def crosstalk(self) -> sparse.csr_array:
        """[detector, source]: the reading that a source adds elsewhere, per unit of the source's reading."""
        return self._require_fit().compute_relative_crosstalk()

    def compute_covariance(self, drive: float) -> Array:
        """Return the covariance of the noise between the channels, before clipping.

        Parameters
        ----------
        drive : float
            The drive of all channels. The nearest of `levels` is used.

        Returns
        -------
        numpy.ndarray
            The covariance as [channel, channel], in the squared unit of the readings.
        """
        fit = self._require_fit()
        level = np.abs(fit.drives - validate_array("drive", drive)).argmin()
        loadings = fit.modes.evaluate_loadings(fit.signal[level])
        return np.asarray(loadings.T @ loadings + np.diag(fit.law.fitted[level]))

    def _get_scale(self, name: str) -> Scale:
        """Return the map from the twin's normalised drive or response to physical units."""
        if self.origin != "file":
            return Scale(**self.record.device[f"{name}_scale"])
        fit, unit = self._require_fit(), self.settings[f"{name}_unit"]
        if name == "drive":
            return Scale(unit, float(np.ptp(fit.drives)) / 2, float(fit.drives[[0, -1]].mean()))
        peak = float(np.abs(fit.signal.mean(axis=1)).max())
        return Scale(unit, peak or 1.0, float(np.median(fit.dark)))

    def build_twin(self) -> Twin:
        fit, synapses = self._require_fit(), acquire.get_synapse_calibration(self.record)
        if (
            (finding := fit.finding)
            and finding.cause in _MEMORY_CAUSES
            and finding.fraction > _MAX_MEMORY_FRACTION
        ):
            raise InputError(f"A twin would emulate a predictable response as noise. {finding.description}")
        if fit.is_dead.all():
            raise InputError(f"None of the {self.channel_count:,} channels responds to its drive.")
        scales, is_file = (self._get_scale("drive"), self._get_scale("response")), self.origin == "file"
        step_time = self.settings["interval"] if is_file else self.record.device["layout"]["step_time"]
        drive, response = scales if is_file else (Scale(), Scale())
        neurons, channels = build_channel_models(fit, drive, response, step_time or 1.0)
        gain = abs(scales[1].gain / response.gain)
        figures = {name: scale_interval(x, gain ** _UNIT_POWERS[name]) for name, x in self.estimates.items()}
        source = self.describe_provenance() | {"figures": {name: asdict(x) for name, x in figures.items()}}
        if fit.modes.rank:
            source["common_error"] = compute_common_error(fit)
        if fit.law.fits:
            factors = response.gain ** np.arange(-2.0, 1.0)
            source["covariance"] = (fit.law.covariance[:3, :3] * np.outer(factors, factors)).tolist()
        return Twin(
            format=FORMAT,
            version=FORMAT_VERSION,
            source=source,
            drive_scale=scales[0],
            response_scale=scales[1],
            neurons=neurons,
            channels=channels,
            synapses=synapses.build_twin().synapses if synapses else None,
        )

    @property
    def notes(self) -> list[str]:
        notes = [*self.settings.get("remarks", []), *(list_notes(self.fit) if self.fit else [])]
        if (precision := self.settings.get("plan", {}).get("precision")) and self.complete:
            outcome = "reached" if self.is_precise else "not reached"
            notes.append(
                f"The precision of {precision:.2%} was {outcome} after {len(self._pass_indices)} passes."
            )
        return notes

    def summary(self) -> dict[str, Any]:
        fit, crosstalk = self.fit, self.maps["crosstalk"]
        return {"verdict": self.verdict or "", "channel_count": self.channel_count, **self.estimates} | {
            "dead_count": float(self.maps["dead"].sum()),
            "mean_crosstalk": float(crosstalk.mean()),
            "noise_rank": float(fit.modes.rank) if fit else math.nan,
            "misfit": fit.law.misfit if fit else math.nan,
        }

    def compute_derived_arrays(self) -> dict[str, Input]:
        arrays = {
            f"channel_{name}": Input(self.maps[name], ("channel",), "1", label)
            for name, label in MAP_LABELS.items()
        }
        shape = len(self.levels), self.channel_count
        for name in ("mean", "variance"):
            values = getattr(self.fit.cells, name) if self.fit else np.full(shape, np.nan)
            arrays[f"level_{name}"] = Input(values, ("level", "channel"))
        return arrays

    def tables(self) -> list[Table]:
        if (fit := self.fit) is None:
            return [Table("Calibration: no frames yet", ("quantity", "value"), [])]
        rows: list[tuple[Any, ...]] = []
        for name, estimate in self.estimates.items():
            spread = None
            if name in LAW_TERMS:
                bounds = np.quantile(self.maps[name], [0.05, 0.95])
                spread = "pooled" if name in self.pooled_terms else "{:.3g} to {:.3g}".format(*bounds)
            rows.append((name[:3].upper() + name[3:].replace("_", ", "), describe_variance(estimate), spread))
        summary = self.summary()
        crosstalk = "not measured" if math.isnan(summary["mean_crosstalk"]) else summary["mean_crosstalk"]
        structure: list[tuple[str, Any]] = [
            ("channels", self.channel_count),
            ("dead", len(self.dead_channels)),
        ]
        structure += [("mean crosstalk", crosstalk), ("common noise modes", fit.modes.rank)]
        units = self.settings.get("response_unit", "normalised")
        columns = "term", "mean over channels [95% interval]", "5% to 95% of channels"
        tables = [Table(f"Noise ({units} units): {self.verdict}", columns, rows)]
        tables.append(Table("Channels", ("quantity", "value"), structure))
        return tables + (
            synapses.tables() if (synapses := acquire.get_synapse_calibration(self.record)) else []
        )

    def data_table(self) -> Table:
        columns = [range(self.channel_count), *(values.tolist() for values in self.maps.values())]
        return Table(
            "Channels", ("channel", *self.maps), list(zip(*columns, strict=True)) if self.fit else []
        )

    def plot(self, ax: Axes | None = None, quantity: str = "span") -> Axes:
        """Draw one quantity for every channel, as a map.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        quantity : str, default "span"
            A key of `maps`.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        from hwnoise.calibration.channels.figure import plot_map

        return plot_map(ax, self.maps, quantity, self.frame_shape, self.settings, self.estimates)

    def draw(self, figure: Figure) -> None:
        from hwnoise.calibration.channels.figure import draw_panels

        if self.fit is not None:
            title = f"Calibration: {self.source}: {self.verdict}"
            draw_panels(figure, self.fit, self.maps, self.frame_shape, self.settings, self.estimates, title)
