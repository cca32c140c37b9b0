"""The result of comparing one metric between a device and its twin."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import stdtrit

from hwnoise.core.intervals import Z95, Interval, format_percentages, format_to_precision
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.experiments.registry import find_result_type
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.result import Result, list_twin_notes
from hwnoise.runfile.tables import Cell, Table
from hwnoise.workflows.comparison.equivalence import AGREE, INCONCLUSIVE, Estimates, choose_verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Comparison(Result):
    """A twin's prediction against a device's measurement, from `compare`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device, twin = hw.open_device("linear", d_a=1e-3, seed=1), hw.open_device("linear", d_a=2e-3)
    >>> round(hw.compare(device, twin, neurons=5, steps=10).difference.value)
    1
    """

    kind = "comparison"
    bench_runs: tuple[Result, ...] = ()
    """With `twin_run`, the results of the experiment itself. A loaded comparison has none."""
    twin_run: Result | None = None

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        log.finish(0)

    @property
    def _estimates(self) -> Estimates:
        arrays = self.record.arrays
        return Estimates.from_runs(
            arrays["predicted"], arrays["measured"], self.settings["calibration_error"]
        )

    @property
    def measured(self) -> Interval:
        """The mean over the device's runs. Its interval comes from their scatter."""
        return self._estimates.measured

    @property
    def predicted(self) -> Interval:
        """The twin's value. Its interval includes the errors of sampling and of the calibration."""
        return self._estimates.predicted

    @property
    def difference(self) -> Interval:
        """Predicted minus measured, as a fraction of the measured value."""
        return self._estimates.compute_difference()

    @property
    def verdict(self) -> str:
        """Agree or disagree if the interval of `difference` is inside or outside the tolerance.

        It is inconclusive if that interval includes a limit of the tolerance.
        """
        return choose_verdict(self.difference, self.settings["tolerance"])

    @property
    def agrees(self) -> bool:
        """Whether the verdict is agree; False if it is inconclusive."""
        return self.verdict == AGREE

    @property
    def _conclusion(self) -> str:
        return (
            "comparison is inconclusive"
            if self.verdict == INCONCLUSIVE
            else f"twin and device {self.verdict}"
        )

    @property
    def sentence(self) -> str:
        """The two values and the verdict, as one line of text."""
        predicted, measured = (
            " ± ".join(format_to_precision(mean, mean.value, mean.high - mean.value))
            for mean in self._estimates
        )
        conclusion = INCONCLUSIVE if self.verdict == INCONCLUSIVE else f"they {self.verdict}"
        return f"{self.settings['figure']}: predicted {predicted}, measured {measured}: {conclusion}."

    @property
    def notes(self) -> list[str]:
        twin = {"name": self.settings["twin"], "twin_of": self.settings.get("twin_of")}
        notes = list(dict.fromkeys([self.sentence, *list_twin_notes(twin), *self.settings["remarks"]]))
        _, low, high = format_percentages(self.difference, is_signed=True)
        if self.verdict == INCONCLUSIVE:
            predicted, measured = (mean.high - mean.value for mean in self._estimates)
            is_calibration_limited = Z95 * self.settings["calibration_error"] > max(measured, predicted / 2)
            hint = "calibrate with more passes" if is_calibration_limited else "increase runs or their size"
            notes.append(
                f"The difference, {low} to {high}, may be inside or outside "
                f"the tolerance of {self.settings['tolerance']:.1%}; {hint}."
            )
        return notes

    def summary(self) -> dict[str, Any]:
        settings = {name: self.settings[name] for name in ("experiment", "figure", "tolerance")}
        names = ("predicted", "measured", "difference", "agrees", "verdict")
        return settings | {name: getattr(self, name) for name in names}

    def tables(self) -> list[Table]:
        settings, difference = self.settings, self.difference
        rows: list[tuple[str, Cell]] = [
            (f"predicted by {settings['twin']}", self.predicted),
            (f"measured in {len(self.record.arrays['measured'])} runs", self.measured),
            ("difference", "{} [{}, {}]".format(*format_percentages(difference, is_signed=True))),
            ("tolerance", f"{settings['tolerance']:.0%}"),
        ]
        return [Table(f"{settings['figure']}: {self._conclusion}", ("quantity", "value"), rows)]

    def data_table(self) -> Table:
        values = {side: self.record.arrays[side].tolist() for side in ("measured", "predicted")}
        rows = [(side, run, value) for side in values for run, value in enumerate(values[side], 1)]
        return Table(self.settings["figure"], ("side", "run", "value"), rows)

    def _format_metric_label(self) -> str:
        from hwnoise.plotting.labels import format_name, format_quantity
        from hwnoise.plotting.style import escape_label

        # The stored name is a key of the summary, or a phrase that may begin with a task's name.
        first_word, _, rest = self.settings["figure"].partition(" ")
        return escape_label(f"{format_name(first_word)} {rest}") if rest else format_quantity(first_word)

    def plot(self, ax: Axes | None = None) -> Axes:
        from hwnoise.plotting.style import COLOURS, plot_line_with_band, set_integer_ticks, styled_axes

        ax, arrays, labels = styled_axes(ax), self.record.arrays, self.record.labels
        captions, metric_name = {"measured": self.origin, "predicted": "twin"}, self._format_metric_label()
        if "point" in arrays:
            # The experiment is None if the package that defines it is not installed.
            method = getattr(find_result_type(self.settings["experiment"]), "comparison_method", None)
            limits = method.curve_range if method else (-math.inf, math.inf)
            for index, (side, caption) in enumerate(captions.items()):
                curves = arrays[f"{side}_curve"]
                mean, half_width = curves.mean(axis=0), _compute_student_half_width(curves)
                band = np.clip([mean - half_width, mean + half_width], *limits)
                plot_line_with_band(ax, arrays["point"], mean, *band, label=caption, index=index)
            ax.set(xlabel=labels["point"].description, ylabel=labels["measured_curve"].description)
            if arrays["point"].dtype.kind in "iu":
                set_integer_ticks(ax.xaxis)
            ax.legend(frameon=False)
        else:
            for index, side in enumerate(captions):
                mean, colour = getattr(self, side), COLOURS[index]
                ax.plot(np.full(len(arrays[side]), index + 0.08), arrays[side], ".", color="grey")
                ax.errorbar(index, mean.value, mean.high - mean.value, fmt="o", color=colour, capsize=4)
            ax.set_xticks([0, 1], list(captions.values()))
            ax.set(xlim=(-0.6, 1.6), ylabel=metric_name)
        ax.ticklabel_format(axis="y", scilimits=(-2, 3))
        difference = format_percentages(self.difference, is_signed=True)[0]
        title = f"{self._conclusion.capitalize()}: {difference} in {metric_name}"
        ax.set_title(title, fontsize="medium", loc="right")
        return ax


def _compute_student_half_width(samples: Array) -> Any:
    """Return the half-width of the 95% Student interval of the mean along the first axis."""
    return samples.std(axis=0, ddof=1) / math.sqrt(len(samples)) * stdtrit(len(samples) - 1, 0.975)
