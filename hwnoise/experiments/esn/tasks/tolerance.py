"""Tolerance search: the noise level or converter resolution at which a task's score crosses a limit."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Unpack, cast

import numpy as np
from pydantic import BeforeValidator, Field

from hwnoise.core.intervals import Interval
from hwnoise.core.keywords import expand_keywords
from hwnoise.device.device import Device
from hwnoise.device.modelled_source import get_default_search_range
from hwnoise.experiments.esn.tasks.noise_settings import parse_terms, replace_settings
from hwnoise.experiments.esn.tasks.options import TaskOptions, TaskSettings
from hwnoise.experiments.esn.tasks.plan import build_study_plan
from hwnoise.experiments.esn.tasks.regression import prepare_regression
from hwnoise.experiments.esn.tasks.series import Series
from hwnoise.experiments.esn.tasks.study import TaskStudy
from hwnoise.experiments.esn.tasks.variants import Variant
from hwnoise.runfile.log import OutPath, RunLog
from hwnoise.runfile.record import Output, Plan
from hwnoise.runfile.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VARIANCE_PROBE_COUNT, _BIT_PROBE_COUNT = 10, 6


def _join_terms(terms: Any) -> Any:
    return ",".join(map(str, terms)) if isinstance(terms, Iterable) and not isinstance(terms, str) else terms


class _ToleranceSettings(TaskSettings, total=False):
    limit: float
    """The worst acceptable median score, in the task's metric."""
    term: Annotated[
        str | None,
        BeforeValidator(_join_terms),
        Field(None),
    ]
    """The device setting to vary, such as d_m or adc_bits. Several names, separated by commas, take the
    same value. The default is d_a, if the device has it."""


class NoiseTolerance(TaskStudy):
    """The noise level at which a task's score crosses a limit, from `noise_tolerance`.

    Each variant is one probe of a bisection on the median score. The first two probe the bounds of the range.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device = hw.open_device("tanh", seed=1)
    >>> run = hw.noise_tolerance(device, limit=0.8, neurons=20, seeds=1, input_scale=0.1)
    >>> len(run.variants), run.level < run.fails_at
    (10, True)
    """

    kind = "esn_tolerance"
    settings_type = _ToleranceSettings
    headline_metrics = ("level",)
    allows_divergence = True

    @classmethod
    def build_plan(cls, device: Device, settings: _ToleranceSettings) -> Plan:
        terms, search_range = parse_terms(device, settings["term"])
        probe_count = _BIT_PROBE_COUNT if terms[0].endswith("_bits") else _VARIANCE_PROBE_COUNT
        variants = [f"probe {index + 1}" for index in range(probe_count)]
        search = {"terms": terms, "limit": settings["limit"], "search_range": list(search_range)}
        plan = build_study_plan(device, settings, variants, prepare_regression)
        plan.settings.update(search)
        plan.outputs["probe_level"] = Output((probe_count,), ("variant",), description=" = ".join(terms))
        return plan

    @classmethod
    def build_variant(cls, index: int, device: Device, log: RunLog) -> Variant:
        level = cls(log.record)._select_level(index)
        log.write("probe_level", index, level)
        substrate = replace_settings(device, **dict.fromkeys(log.settings["terms"], level))
        return Variant(substrate, log.settings["neurons"])

    @property
    def _searches_bits(self) -> bool:
        return bool(self.settings["terms"][0].endswith("_bits"))

    @property
    def _terms_label(self) -> str:
        return " = ".join(self.settings["terms"])

    def _list_probes(self) -> list[tuple[float, bool]]:
        """Return each finished probe's level, and whether its score meets the limit."""
        medians = np.median(self.seed_scores, axis=1)
        return [
            (float(level), bool(self._loss_sign * median <= self._loss_sign * self.settings["limit"]))
            for level, median in zip(self.record.arrays["probe_level"], medians, strict=True)
            if not np.isnan(median)
        ]

    def _find_bracket(self) -> tuple[float | None, float | None]:
        """Return the noisiest level that passed, and the nearest noisier level that failed."""
        passed = failed = None
        for level, meets_limit in self._list_probes():
            passed, failed = (level, failed) if meets_limit else (passed, level)
            if passed is None:  # the lowest noise already fails
                break
        return passed, failed

    def _select_level(self, probe_index: int) -> float:
        bounds: Any = self.settings.get("search_range") or get_default_search_range(self.settings["terms"][0])
        if probe_index < 2:
            return cast(float, bounds[probe_index])
        passed, failed = self._find_bracket()
        if passed is not None and failed is not None:
            return int(passed + failed) // 2 if self._searches_bits else math.sqrt(passed * failed)
        # Without a crossing to bisect, the remaining probes sample the range evenly.
        if self._searches_bits:
            return round(float(np.linspace(bounds[0], bounds[1], _BIT_PROBE_COUNT)[probe_index - 1]))
        return float(np.geomspace(bounds[0], bounds[1], _VARIANCE_PROBE_COUNT)[probe_index - 1])

    @property
    def level(self) -> float | None:
        """The highest variance or lowest bit count that met the limit; None if no probe did."""
        (passed, failed), probes = self._find_bracket(), self._list_probes()
        return probes[1][0] if failed is None and len(probes) > 1 else passed

    @property
    def fails_at(self) -> float | None:
        """The nearest probed level that violated the limit; None if no probe did."""
        return self._find_bracket()[1]

    @property
    def notes(self) -> list[str]:
        if not self.complete:
            return super().notes
        if self.level is None:
            verdict = f"violated even at {self._terms_label} = {self.fails_at:g}"
        elif self.fails_at is None:
            verdict = f"met even at {self._terms_label} = {self.level:g}"
        else:
            verdict = f"met at {self._terms_label} = {self.level:.3g}, and violated at {self.fails_at:.3g}"
        return [f"The {self.metric_label} limit of {self.settings['limit']:g} is {verdict}.", *super().notes]

    def _build_rows(self) -> list[tuple[float, Interval, str]]:
        probes = zip(self._list_probes(), self.scores.values(), strict=False)
        rows = [(level, score, "yes" if meets_limit else "no") for (level, meets_limit), score in probes]
        return sorted(rows, key=lambda row: row[0])

    def summary(self) -> dict[str, Any]:
        bracket = {"level": self.level, "fails_at": self.fails_at}
        levels = {name: np.nan if level is None else level for name, level in bracket.items()}
        return levels | {"probe_level": self.record.arrays["probe_level"]} | super().summary()

    def tables(self) -> list[Table]:
        return [Table(self.title, (self._terms_label, self.metric_label, "meets limit"), self._build_rows())]

    def data_table(self) -> Table:
        table = super().data_table()
        levels = self.record.arrays["probe_level"].repeat(self.settings["seeds"]).tolist()
        rows = [(level, *row[1:]) for level, row in zip(levels, table.rows, strict=True)]
        return Table(table.title, ("level", *table.columns[1:]), rows)

    def plot(self, ax: Axes | None = None) -> Axes:
        from hwnoise.plotting.labels import format_terms
        from hwnoise.plotting.style import escape_label, plot_line_with_band, set_integer_ticks, styled_axes

        ax = styled_axes(ax)
        points = [(level, score.value, score.low, score.high) for level, score, _ in self._build_rows()]
        plot_line_with_band(ax, *np.reshape(points, (-1, 4)).T, label="median over seeds")
        ax.lines[-1].set_marker("o")
        ax.axhline(self.settings["limit"], color="black", linestyle="--", linewidth=1, label="limit")
        ax.set(xlabel=format_terms(self.settings["terms"]), ylabel=self.metric_label)
        if self._searches_bits:
            set_integer_ticks(ax.xaxis)
        elif points:
            ax.set_xscale("log")
        ax.set_title(escape_label(self._figure_title), fontsize="medium")
        ax.legend(frameon=False)
        return ax


@expand_keywords()
def noise_tolerance(
    device: Device,
    task: str | Series = "narma10",
    *,
    limit: float,
    term: str | Sequence[str] | None = None,
    out: OutPath = None,
    **options: Unpack[TaskOptions],
) -> NoiseTolerance:
    """Find how much noise, or how few converter bits, a task tolerates.

    The search is a bisection. By default it covers variances from 1e-10 to 1, or from 17 bits to 1.

    Parameters
    ----------
    device : Device
        A preset or a twin. Its other settings stay as they are.
    task : str or Series, default "narma10"
        The task: "narma10" or another NARMA order, "santafe", "mackey-glass", "lorenz", "channel", "memory",
        or your own `Series`.
    limit : float
        The worst acceptable median score, in the task's metric: NMSE, symbol error rate or memory capacity.
    term : str or sequence of str, optional
        The device setting to vary, such as "d_m" or "adc_bits". Several settings take the same value. The
        default is "d_a", if the device has it.
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    **options
        The keywords `neurons`, `matrix`, `density`, `spectral_radius`, `slope`, `rest_output`, `leak`,
        `bias`, `reservoir`, `seeds`, `first_seed`, `input_mapping`, `input_range`, `input_scale`, `ridge`,
        `washout`, `train`, `validation`, `test`, `horizon` and `snr`. `help(noise_tolerance)` describes each.

    Returns
    -------
    NoiseTolerance
        The noisiest `level` that met the limit, and the nearest one that did not, `fails_at`.

    Raises
    ------
    InputError
        If the device is a bench, `term` is unknown or mixes variances and bit counts, or an option is
        invalid.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device = hw.open_device("tanh", seed=1)
    >>> run = hw.noise_tolerance(device, limit=0.8, term="d_a", neurons=20, seeds=1, input_scale=0.1)
    >>> 1e-10 < run.level < 1
    True
    """
    return NoiseTolerance.start(device, {"task": task, "limit": limit, "term": term, **options}, out)
