"""A sweep's result: each metric of the experiment, with the grid's axes as its leading dimensions."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array
from hwnoise.core.validation import build_unknown_name_error, validate_integer
from hwnoise.device.device import Device
from hwnoise.experiments.registry import find_result_type
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import Input
from hwnoise.runfile.result import Result
from hwnoise.runfile.tables import (
    INTERVAL_SUFFIXES,
    Cell,
    LazyRows,
    Table,
    format_label,
    select_even_indices,
    strip_bound_suffix,
)
from hwnoise.workflows.runs import load_run
from hwnoise.workflows.sweeps.points import OUTCOMES, Job
from hwnoise.workflows.sweeps.stored_settings import SETTING_ARRAY_PREFIX

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_TABLE_ROWS = 48
_MAX_PANELS = 6


class Sweep(Result):
    """The metrics of an experiment over a grid, from `sweep`.

    Each of `figures` is an array with the grid's axes first, such as `result.mean_variance` or
    `result["mean_variance"]`. It is NaN at a point that has no value.

    Examples
    --------
    >>> import hwnoise as hw
    >>> result = hw.sweep("esn_noise", "linear", {"steps": [10], "d_a": [1e-4, 1e-3]}, workers=1)
    >>> result.shape, result.point(0, 1).variance.shape
    ((1, 2), (10,))
    """

    kind = "sweep"
    internal_settings = ("axes", "device_settings", "figures", "largest_run")

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        raise InputError("A sweep opens a device for each point; call `sweep` or `resume` instead.")

    @property
    def axes(self) -> dict[str, Array]:
        """The values of each swept setting, by name."""
        return {name: self.record.arrays[name] for name in self.settings["axes"]}

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of values along each axis."""
        return self.record.arrays["outcome"].shape

    @property
    def figures(self) -> list[str]:
        """The names of the stored metrics."""
        return list(self.settings["figures"])

    @property
    def outcome(self) -> Array:
        """For each point: 0 if not run, 1 if done, 2 if done with a note, 3 if diverged, 4 if refused."""
        return np.where(self.record.done.reshape(self.shape), self.record.arrays["outcome"], np.uint8(0))

    def __getitem__(self, name: str) -> Array:
        if name not in self.figures:
            raise build_unknown_name_error("metric", name, self.figures)
        return _decode_text(self.record.arrays[name])

    def __getattr__(self, name: str) -> Array:
        if name == "record" or name not in self.record.settings["figures"]:
            raise AttributeError(f"A sweep has no attribute or metric {name!r}")
        return self[name]

    def collect_arrays(self) -> dict[str, Input]:
        """Return the metrics and their labels, without array-valued settings such as a model or images."""
        arrays = super().collect_arrays()
        return {name: entry for name, entry in arrays.items() if not name.startswith(SETTING_ARRAY_PREFIX)}

    def point(self, *indices: int) -> Result:
        """Return the full result of one point.

        An emulated point is computed again, bit for bit. A point on a bench is loaded from its file.

        Parameters
        ----------
        *indices
            One index for each axis.

        Returns
        -------
        Result
            The result, of the class that the experiment returns.

        Raises
        ------
        InputError
            If an index is invalid, or the point ran on a bench in a sweep without a run file.
        """
        if len(indices) != len(self.shape):
            raise InputError(f"A point needs one index for each axis: {', '.join(self.axes)}.")
        for index, (name, values) in zip(indices, self.axes.items(), strict=True):
            validate_integer(f"The index of {name}", index, -len(values), len(values) - 1)
        job, point = Job(self.record), int(np.ravel_multi_index(indices, self.shape, mode="wrap"))
        if job.is_emulated(point):
            return job.run_point(point)
        if path := job.get_point_path(point):
            return load_run(path)
        raise InputError("The full result of a point on a bench is stored only if the sweep has a run file.")

    def _count_outcomes(self) -> dict[str, int]:
        codes = self.outcome
        return {outcome: int(np.count_nonzero(codes == code)) for code, outcome in enumerate(OUTCOMES)}

    @property
    def notes(self) -> list[str]:
        events, counts = [text for _, text in self.record.events], self._count_outcomes()
        messages, point_count = dict(text.partition(": ")[::2] for text in events), self.record.done.size
        notes = [
            f"{count:,} of {point_count:,} points {verb}. {messages.get(f'Point {outcome}', '')}".strip()
            for outcome, verb in zip(OUTCOMES[2:], ("had a note", "diverged", "were refused"), strict=True)
            if (count := counts[outcome])
        ]
        return notes + [text for text in events if text.startswith("Worker")]

    def _rank_metrics(self) -> dict[str, float]:
        """Return each metric's index in the experiment's `headline_metrics`, or infinity, in that order."""
        # The experiment is None if the package that defines it is not installed.
        headlines = getattr(find_result_type(self.settings["experiment"]), "headline_metrics", ())
        indices = {name: index for index, name in enumerate(headlines)}
        sources = self.settings["figures"]
        ranks = {name: indices.get(strip_bound_suffix(sources[name]), math.inf) for name in sources}
        return dict(sorted(ranks.items(), key=lambda item: item[1]))

    def _list_headlines(self) -> list[str]:
        """Return the stored headline metrics, or the first metric if there is none."""
        ranks = self._rank_metrics()
        names = [name for name in ranks if (stem := strip_bound_suffix(name)) == name or stem not in ranks]
        return [name for name in names if ranks[name] < math.inf] or names[:1]

    def _list_with_bounds(self, name: str) -> list[str]:
        """Return `name`, followed by the names of its lower and upper bounds if it has an interval."""
        names = [name + suffix for suffix in INTERVAL_SUFFIXES]
        return names if set(names) <= set(self.figures) else [name]

    def _filter_by_dims(self, names: Iterable[str], dims: tuple[str, ...]) -> list[str]:
        return [name for name in names if self.record.labels[name].dims == dims]

    def summary(self) -> dict[str, Any]:
        names = self._list_headlines() + self._filter_by_dims(self._rank_metrics(), tuple(self.axes))
        header = {"experiment": self.settings["experiment"], "axes": self.axes}
        return header | {"outcomes": self._count_outcomes()} | {name: self[name] for name in names}

    def _get_labels(self, name: str) -> dict[str, Array]:
        """Return the labels of each dimension of the metric `name`."""
        arrays, labels = self.record.arrays, {}
        for dim, size in zip(self.record.labels[name].dims, arrays[name].shape, strict=True):
            if (point_labels := self._get_point_labels(dim)) is not None:
                labels[dim] = np.array([_join_labels(column) for column in point_labels.reshape(-1, size).T])
            else:
                labels[dim] = arrays[dim] if dim in arrays else np.arange(size)
        return labels

    def _get_point_labels(self, dim: str) -> Array | None:
        """Return the per-point labels of `dim` if they differ between points, as with a `factors` axis."""
        return None if dim in self.axes else self.record.arrays.get(f"{dim.removeprefix('result_')}_label")

    def _build_columns(self, names: list[str], rows: Array) -> dict[str, list[Any]]:
        """Return `rows` of a table with one row per value of the metrics `names`, which have equal dims."""
        arrays, columns = self.record.arrays, {}
        indices = np.unravel_index(rows, arrays[names[0]].shape)
        for dim, index in zip(self.record.labels[names[0]].dims, indices, strict=True):
            if (point_labels := self._get_point_labels(dim)) is not None:
                columns[dim] = _decode_text(point_labels[(*indices[: len(self.shape)], index)])
            else:
                columns[dim] = arrays[dim][index] if dim in arrays else index
        columns |= {name: _decode_text(arrays[name][indices]) for name in names}
        return {name: column.tolist() for name, column in columns.items()}

    def tables(self) -> list[Table]:
        rows = [(name, len(values), _join_abbreviated(values)) for name, values in self.axes.items()]
        title = f"Sweep of {self.settings['experiment']}: {self.record.done.size:,} points"
        return [Table(title, ("axis", "count", "values"), rows), self._build_headline_table()]

    def _build_headline_table(self) -> Table:
        headlines = self._list_headlines()
        names = self._filter_by_dims(headlines, self.record.labels[headlines[0]].dims)
        size = self.record.arrays[names[0]].size
        rows = np.array(select_even_indices(size, _MAX_TABLE_ROWS))
        columns = self._build_columns([key for name in names for key in self._list_with_bounds(name)], rows)
        for name in names:
            bounds = map(columns.pop, self._list_with_bounds(name)[1:])
            columns[name] = list(map(_build_cell, columns[name], *bounds, strict=True))
        title = "Results" if len(rows) == size else f"Results: {len(rows)} evenly spaced rows of {size:,}"
        return Table(title, [*map(self._format_caption, columns)], [*zip(*columns.values(), strict=True)])

    def data_table(self) -> Table:
        """Return the first headline metric, all metrics with its dimensions, and each point's outcome."""
        headline = self._list_headlines()[0]
        dims, size = self.record.labels[headline].dims, self.record.arrays[headline].size
        names = self._filter_by_dims(self._rank_metrics(), dims)
        codes, members = self.outcome.ravel(), self.record.device["members"]

        def build_rows(rows: Array) -> Iterable[Sequence[Cell]]:
            columns = self._build_columns(names, rows)
            outcomes = np.take(OUTCOMES, codes[rows // (size // codes.size)]).tolist()
            origins = (members[name]["origin"] for name in columns.get("device") or [*members] * len(rows))
            return zip(*columns.values(), outcomes, origins, strict=True)

        return Table("Sweep", [*dims, *names, "outcome", "origin"], LazyRows(size, build_rows))

    def plot(
        self, ax: Axes | None = None, figure: str | None = None, x: str | None = None, **at: Any
    ) -> Axes:
        """Plot one metric against one dimension of the sweep.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        figure : str, optional
            The name of the metric, one of `figures`. The default is the experiment's main metric.
        x : str, optional
            The dimension along the horizontal axis. By default it is selected automatically.
        **at
            The values at which to fix other dimensions, such as `gamma=0.5`.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        if figure and self[figure].dtype.kind != "f":
            raise InputError(f"The metric {figure} is text, and cannot be plotted.")
        return self._plot_metric(ax, figure or self._list_plotted_metrics()[0], x, at)

    def _list_plotted_metrics(self) -> list[str]:
        """Return the numeric headline metrics, or the outcome if there is none."""
        arrays = self.record.arrays
        return [name for name in self._list_headlines() if arrays[name].dtype.kind == "f"] or ["outcome"]

    def _plot_metric(self, ax: Axes | None, name: str, x_dim: str | None, selection: dict[str, Any]) -> Axes:
        from hwnoise.plotting.grid import plot_grid
        from hwnoise.plotting.labels import append_unit, format_quantity, format_terms, format_unit

        arrays = [self.record.arrays[key] for key in self._list_with_bounds(name)]
        labels, units = self._get_labels(name), {key: item.unit for key, item in self.record.labels.items()}
        caption = append_unit(format_quantity(self._resolve_metric(name)), format_unit(name, units[name]))
        terms = self.settings.get("first_point", {}).get("terms")
        if name == "level" and terms and "term" not in self.axes:
            caption = f"tolerated {format_terms(terms)}"
        units = {dim: units.get(dim, "") for dim in labels}
        return plot_grid(ax, arrays, labels, caption, units, self.source, x_dim, selection)

    def _resolve_metric(self, name: str) -> str:
        """Return the name of what `name` measures, for the metrics that hold any kind of score."""
        if name.startswith("result_"):  # an axis has the same name
            return name.replace("result", "estimated", 1)
        if name == "seed_scores":
            return self.record.labels[name].description
        metric = self.settings.get("first_point", {}).get("metric")
        is_score = name.removeprefix("mean_").removeprefix("clean_") == "score" and "metric" not in self.axes
        return name.replace("score", metric).replace("mean_mse", "mse") if is_score and metric else name

    def _format_caption(self, name: str) -> str:
        label = self.record.labels.get(name)
        return name if label is None or label.unit in ("", "1") else f"{name} ({label.unit})"

    def draw(self, figure: Figure) -> None:
        """Draw a panel for each headline metric, or for each label of a short third dimension.

        Parameters
        ----------
        figure : matplotlib.figure.Figure
            An empty figure.
        """
        from hwnoise.plotting.grid import list_free_dims
        from hwnoise.plotting.layout import add_panels
        from hwnoise.plotting.style import escape_label

        names = self._list_plotted_metrics()
        labels = self._get_labels(names[0])
        panels: list[tuple[str, dict[str, Any]]] = [(name, {}) for name in names]
        panel_dim = next(iter(list_free_dims(labels, {})[2:]), None)
        if len(names) == 1 and panel_dim and len(labels[panel_dim]) <= _MAX_PANELS:
            panels = [(names[0], {panel_dim: label}) for label in labels[panel_dim].tolist()]
        if len(panels) == 1:
            self.plot(figure.subplots())
            return
        figure.suptitle(escape_label(self.source), fontsize="medium")
        axes = add_panels(figure, len(panels), 2, (5.0, 3.2))
        for number, (ax, (name, selection)) in enumerate(zip(axes, panels, strict=True), 1):
            if len(names) == 1 and number > 1:
                ax.sharey(axes[0])
            self._plot_metric(ax, name, None, selection)
            ax.title.set_text(ax.get_title().partition("\n")[2])  # The figure's title already has the source.
            if number != 2 and (legend := ax.get_legend()):
                legend.remove()


def _decode_text(values: Array) -> Array:
    return np.char.decode(values, "utf-8", "ignore") if values.dtype.kind == "S" else values


def _join_abbreviated(values: Array) -> str:
    return ", ".join(map(format_label, values if len(values) <= 6 else [*values[:2], "...", values[-1]]))


def _join_labels(labels: Array) -> str:
    """Combine the distinct labels that the points have for one index of a dimension."""
    distinct_labels = _decode_text(labels[np.sort(np.unique(labels, return_index=True)[1])]).tolist()
    texts = [format_label(label) for label in distinct_labels if _build_cell(label) not in (None, "")]
    return " / ".join(texts if len(texts) <= 3 else [texts[0], "...", texts[-1]])


def _build_cell(value: Any, *bounds: float) -> Cell:
    if isinstance(value, float) and math.isnan(value):
        return None
    return Interval(value, *bounds) if bounds and not math.isnan(bounds[0]) else value
