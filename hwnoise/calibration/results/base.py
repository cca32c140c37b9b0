"""The base class of a calibration's result, for readings from a device or from a file."""

import math
from abc import abstractmethod
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from hwnoise.calibration.fitting.error_table import ErrorTable
from hwnoise.calibration.fitting.neuron_fit import NeuronFit
from hwnoise.calibration.preprocessing.nuisance import Nuisance
from hwnoise.calibration.results import formatting
from hwnoise.calibration.results.quantities import DIAGNOSTIC_LABELS, QUANTITIES, Units
from hwnoise.calibration.results.twin_models import build_neuron_model, build_synapse_model
from hwnoise.calibration.twin_file import TwinResult
from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval, compute_normal_interval, scale_interval
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_real
from hwnoise.device.neurons import Layout, Scale
from hwnoise.device.twin import FORMAT, FORMAT_VERSION, Twin
from hwnoise.physics.white_noise import LAW_TERMS
from hwnoise.runfile.record import Input
from hwnoise.runfile.tables import Table, select_even_indices, to_json

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_UNKNOWN = Interval(math.nan, math.nan, math.nan)
_LEVEL_COLUMNS = ("drive", "mean", "variance", "long_run_variance", "law", "count", "effective_count")
_PROBE_COUNT = 5
"""The number of levels at which a twin records its response, for `compare_calibrations`."""
_MAX_TWIN_NUISANCE_FRACTION = 0.25
"""A twin would emulate a predictable fraction of the variance as noise, so it is rejected above this."""


class Terms(NamedTuple):
    """The three terms of the noise law, each with its 95% interval.

    Attributes
    ----------
    d_a : Interval
        The additive variance.
    d_s : Interval
        The shot-noise coefficient, which multiplies the magnitude of the response.
    d_m : Interval
        The multiplicative coefficient, which multiplies the square of the response.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> drive = np.random.default_rng(0).choice(np.linspace(-1, 1, 9), 4000)
    >>> response = hw.open_device("linear", d_a=1e-4, seed=1).neurons.respond(drive)
    >>> d_a, d_s, d_m = hw.fit_noise(drive, response, dark=0).physical
    >>> round(d_a.value, 4)
    0.0001
    """

    d_a: Interval
    d_s: Interval
    d_m: Interval


class Calibration(TwinResult):
    """`d_a`, `d_s` and `d_m` are in the units of the readings; see also `normalised` and `physical`."""

    @property
    @abstractmethod
    def neurons(self) -> NeuronFit | None:
        """The fit of the neurons, or None if there are no readings of them."""

    @property
    @abstractmethod
    def synapses(self) -> ErrorTable | None:
        """The errors of the synapses at each level and time, or None if they were not measured."""

    @property
    @abstractmethod
    def units(self) -> Units:
        """The scales between the normalised and the physical drive and response."""

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """Whether the neurons are parallel or multiplexed, and their timing."""

    @property
    def time_unit(self) -> str:
        """The unit of the times: "s", or "readings" if their interval is unknown."""
        return "s"

    @property
    def tick(self) -> float:
        """Seconds between consecutive readings of one element."""
        return self.layout.tick

    def _get_term(self, name: str) -> Interval:
        return self.neurons.terms[name] if self.neurons else _UNKNOWN

    @property
    def d_a(self) -> Interval:
        """The additive variance D_A, in the squared unit of the readings."""
        return self._get_term("d_a")

    @property
    def d_s(self) -> Interval:
        """The shot-noise coefficient D_S, in the unit of the readings."""
        return self._get_term("d_s")

    @property
    def d_m(self) -> Interval:
        """The multiplicative coefficient D_M, which has no unit."""
        return self._get_term("d_m")

    @property
    def normalised(self) -> Terms:
        """D_A, D_S and D_M in the normalised units of the twin."""
        return Terms(
            *(scale_interval(self._get_term(n), self.units.compute_factors(n)[0]) for n in LAW_TERMS)
        )

    @property
    def physical(self) -> Terms:
        """D_A, D_S and D_M in the physical unit of the meter or the file."""
        return Terms(
            *(scale_interval(self._get_term(n), self.units.compute_factors(n)[1]) for n in LAW_TERMS)
        )

    @property
    def verdict(self) -> str | None:
        """One of "fits", "no-fit" and "no-fit: CAUSE"; None without readings of neurons."""
        if (fit := self.neurons) is None:
            return None
        return fit.law.verdict if fit.is_resolved or fit.law.cause else "fits"

    @property
    def nuisances(self) -> tuple[Nuisance, ...]:
        """The predictable components of the readings, such as a delay, drift or hum."""
        return self.neurons.nuisances if self.neurons else ()

    def reanalyse(self, *, dark: float) -> Self:
        """Fit the same readings with another dark level. The run file is not modified.

        Parameters
        ----------
        dark : float
            The response with the source off, in the physical unit of the meter or the file.

        Returns
        -------
        Calibration
            A new result of the same type.

        Raises
        ------
        InputError
            If `dark` is not finite, or is far outside a device's response range.

        Examples
        --------
        >>> import numpy as np
        >>> import hwnoise as hw
        >>> drive = np.random.default_rng(0).choice(np.linspace(-1, 1, 9), 4000)
        >>> response = hw.open_device("linear", d_a=1e-4, seed=1).neurons.respond(drive)
        >>> hw.fit_noise(drive, response).reanalyse(dark=0.0).verdict
        'fits'
        """
        settings = self.settings | {"dark": self._convert_dark(validate_real("dark", dark))}
        return type(self)(replace(self.record, settings=settings))

    def _convert_dark(self, dark: float) -> float:
        """Return the physical value `dark` in the units of the readings."""
        return dark

    @property
    def estimates(self) -> dict[str, Interval]:
        """Every quantity that was measured with an interval, in the units of the readings."""
        estimates: dict[str, Interval | None] = {}
        if fit := self.neurons:
            estimates = (
                fit.terms | {"d_floor": fit.floor} | fit.variation.estimates | {"hysteresis": fit.hysteresis}
            )
            estimates["dead_fraction"] = fit.dead_fraction
        if self.synapses:
            estimates |= {name: cells.fraction for name, cells in self.synapses.stuck.items()}
            estimates["synapse_rms_error"] = self.synapses.compute_rms_error(-1)
        return {name: estimate for name, estimate in estimates.items() if estimate is not None}

    def _compute_probe_responses(self, fit: NeuronFit) -> list[dict[str, Any]]:
        """Return the mean response at a few levels across the drive range, in physical units."""
        levels, units, probes = fit.transfer.levels, self.units, []
        drive, response = (Scale(), Scale()) if units.are_readings_physical else (units.drive, units.response)
        # Drift between passes is not reduced by averaging the readings within them.
        drift = fit.variation.get_significant_term("d_drift")[0]
        for index in select_even_indices(len(levels), _PROBE_COUNT):
            error = abs(response.gain) * math.sqrt(levels.mean_error[index] ** 2 + drift / 4)
            mean = compute_normal_interval(response.offset + response.gain * levels.mean[index], error)
            probes.append({"drive": drive.offset + drive.gain * float(levels.drive[index]), "response": mean})
        return probes

    def build_twin(self) -> Twin:
        """Return the content of the twin file."""
        fit, table, units = self.neurons, self.synapses, self.units
        if fit is None and table is None:
            raise InputError("This calibration has no readings yet, so it has no twin; resume it.")
        remaining = [nuisance for nuisance in self.nuisances if not nuisance.is_removed]
        if any(nuisance.size > _MAX_TWIN_NUISANCE_FRACTION for nuisance in remaining):
            descriptions = " ".join(nuisance.description for nuisance in remaining)
            raise InputError(f"A twin would emulate a predictable response as noise. {descriptions}")
        passes = self.record.arrays.get("pass_level")
        pass_time = 1.0 if passes is None else float(passes.shape[2] * self.tick)
        return Twin(
            format=FORMAT,
            version=FORMAT_VERSION,
            source=self._build_provenance(),
            drive_scale=units.drive,
            response_scale=units.response,
            level_scale=table.scale if table else Scale(),
            neurons=build_neuron_model(fit, *units.normalised_to_readings, self.layout, pass_time)
            if fit
            else None,
            synapses=build_synapse_model(table, self.settings.get("mapping", {})) if table else None,
        )

    def _build_provenance(self) -> dict[str, Any]:
        source, units, fit = self.describe_provenance(), self.units, self.neurons
        if fit and fit.law.fits and fit.is_resolved:
            factors = np.array([units.compute_factors(name)[0] for name in LAW_TERMS])
            source["covariance"] = (fit.law.covariance * np.outer(factors, factors)).tolist()
        source["synapse_counts"] = self.synapses and self.synapses.count.tolist()
        source["figures"] = {
            name: asdict(scale_interval(estimate, units.compute_factors(name)[1]))
            for name, estimate in self.estimates.items()
            if math.isfinite(estimate.high)
        }
        source["responses"] = fit and to_json(self._compute_probe_responses(fit))
        return {name: value for name, value in source.items() if value}

    @property
    def notes(self) -> list[str]:
        fit, table = self.neurons, self.synapses
        notes = [*formatting.describe_law(fit), *formatting.describe_chain(fit)] if fit else []
        if table and (count := table.excluded_count):
            notes.append(f"{count:,} readings of outlier targets above {table.scale.gain:.3g} are excluded.")
        return [*notes, *formatting.describe_stuck_cells(table)] if table else notes

    def summary(self) -> dict[str, Any]:
        fit = self.neurons
        summary: dict[str, Any] = {
            "verdict": self.verdict or "",
            "transfer": fit.transfer_name if fit else "",
        }
        summary |= dict.fromkeys(QUANTITIES, _UNKNOWN) | dict.fromkeys(DIAGNOSTIC_LABELS, math.nan)
        return summary | self.estimates | (formatting.collect_diagnostics(fit, self.tick) if fit else {})

    def to_json(self) -> dict[str, Any]:
        absent = (None, "", to_json(_UNKNOWN))
        values = {name: None if value in absent else value for name, value in super().to_json().items()}
        if fit := self.neurons:
            values |= {
                "normalised": self.normalised._asdict(),
                "physical": self.physical._asdict() | {"unit": self.units.response.unit},
                "nuisances": [asdict(nuisance) for nuisance in fit.nuisances],
                "dark_source": fit.dark.source,
                "transfer_parameters": formatting.get_transfer_parameters(fit, self.tick),
                "impulse_response": fit.mixing.compute_impulse_response() if fit.mixing.is_present else None,
                "noise_shares": fit.spectrum.fractions if fit.spectrum else None,
                "levels": _build_level_columns(fit),
                "left_out": [{"drive": d, "reason": r} for d, r in formatting.list_excluded_levels(fit)],
            }
        if table := self.synapses:
            names = ("levels", "times", "mean", "variance", "count", "read_variance")
            arrays = {name: getattr(table, name) for name in names}
            values["synapses"] = arrays | {"scale": asdict(table.scale)}
        return dict(to_json(values))

    def compute_derived_arrays(self) -> dict[str, Input]:
        if self.neurons is not None:
            columns = _build_level_columns(self.neurons)
            if dac := self.neurons.dac:
                # Several of the planned levels may share a code of the DAC.
                rows = np.unique(dac.quantise_drive(self.record.arrays["level"][...]), return_inverse=True)[1]
                columns = {name: values[rows] for name, values in columns.items()}
        elif "level" in self.record.arrays:
            columns = dict.fromkeys(_LEVEL_COLUMNS, np.full(len(self.record.arrays["level"]), np.nan))
        else:
            return {}
        return {f"level_{name}": Input(values.astype(float), ("level",)) for name, values in columns.items()}

    def tables(self) -> list[Table]:
        tables = []
        if self.neurons:
            tables.append(formatting.build_noise_table(self.estimates, self.units, self.verdict))
            tables += formatting.build_chain_tables(self.neurons, self.tick)
        if self.synapses:
            tables.append(formatting.build_synapse_table(self.synapses))
        return tables or [Table("Calibration: no readings yet", ("quantity", "value"), [])]

    def data_table(self) -> Table:
        if fit := self.neurons:
            columns = _build_level_columns(fit) | {"left_out": fit.levels.reasons}
            return Table(
                "Levels", tuple(columns), list(zip(*(a.tolist() for a in columns.values()), strict=True))
            )
        rows: list[tuple[Any, ...]] = []
        if table := self.synapses:
            arrays = (
                *np.meshgrid(table.times, table.levels, indexing="ij"),
                table.mean,
                table.variance,
                table.count,
            )
            rows = list(zip(*(array.ravel().tolist() for array in arrays), strict=True))
        return Table("Synapse errors", ("time", "level", "mean", "variance", "count"), rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        from hwnoise.calibration.results.figure import list_panels, plot_first_panel

        return plot_first_panel(list_panels(self.neurons, self.synapses, self.units, self.time_unit), ax)

    def draw(self, figure: Figure) -> None:
        from hwnoise.calibration.results.figure import draw_panels, list_panels

        panels = list_panels(self.neurons, self.synapses, self.units, self.time_unit)
        draw_panels(panels, figure, f"Calibration: {self.source}")


def _build_level_columns(fit: NeuronFit) -> dict[str, Array]:
    levels, fitted = fit.levels, np.full(len(fit.levels), np.nan)
    fitted[levels.used] = fit.law.fitted
    measured = levels.drive, levels.mean, levels.sample_variance, levels.variance
    return dict(zip(_LEVEL_COLUMNS, (*measured, fitted, levels.count, levels.dof + 1), strict=True))
