"""The task score of a reservoir, with and without noise."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Unpack

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.intervals import Interval
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.experiments.esn.comparison import RegressionComparison
from hwnoise.experiments.esn.tasks.options import ReferenceOptions, TaskOptions, TaskSettings
from hwnoise.experiments.esn.tasks.plan import build_study_plan
from hwnoise.experiments.esn.tasks.reference import ReferencedStudy
from hwnoise.experiments.esn.tasks.regression import prepare_regression_with_memory_curve
from hwnoise.experiments.esn.tasks.series import SYMBOLS, Series
from hwnoise.runfile.log import OutPath
from hwnoise.runfile.record import Plan

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLOTTED_STEPS = 200


class _EsnTaskSettings(TaskSettings, ReferenceOptions, total=False):
    pass


class EsnTask(ReferencedStudy):
    """The score of a reservoir on a task, from `esn_task`.

    `score` is also available under the name of the task's metric: `nmse`, `ser` or `capacity`. The other two
    names raise `AttributeError`.

    Examples
    --------
    >>> import hwnoise as hw
    >>> run = hw.esn_task(hw.open_device("tanh", seed=1), "memory", neurons=20, seeds=2, input_scale=0.1)
    >>> run.metric, run.memory_curve.shape
    ('capacity', (40,))
    """

    kind = "esn_task"
    settings_type = _EsnTaskSettings
    headline_metrics = ("nmse", "ser", "capacity")
    comparison_method = RegressionComparison

    @classmethod
    def build_plan(cls, device: Device, settings: _EsnTaskSettings) -> Plan:
        variants = cls.list_variants(device, settings["noise_free"])
        prepare_task = prepare_regression_with_memory_curve
        return build_study_plan(device, settings, variants, prepare_task, hardware_variant_count=1)

    def _get_score(self, metric: str) -> Interval:
        if metric != self.metric:
            raise AttributeError(f"The metric of {self.settings['task']} is {self.metric}, not {metric}.")
        return self.score

    @property
    def nmse(self) -> Interval:
        """The mean squared error on the test steps, divided by the variance of the target."""
        return self._get_score("nmse")

    @property
    def ser(self) -> Interval:
        """The fraction of the channel task's test symbols that are decided wrongly."""
        return self._get_score("ser")

    @property
    def capacity(self) -> Interval:
        """The memory task's squared test correlations, summed over the delays."""
        return self._get_score("capacity")

    def _compute_memory_curve(self, variant: str) -> Array:
        curves = self.get_trial_array("delay_capacity", variant)
        finished = curves[~np.isnan(curves).any(axis=1)]
        return np.asarray(finished.mean(axis=0) if len(finished) else curves[0])

    @property
    def memory_curve(self) -> Array:
        """The squared test correlation with the first input at delays 1, 2, and so on.

        It is the mean over seeds for the memory task, and otherwise the first seed's under the task's input.
        """
        return self._compute_memory_curve("device")

    @property
    def confusion_matrix(self) -> Array:
        """The channel task's symbol counts over the finished seeds, as [sent, decided]."""
        if self.metric != "ser":
            raise AttributeError(
                f"Only the channel task has a confusion matrix, not {self.settings['task']}."
            )
        predictions, size = self.predictions, len(SYMBOLS)
        sent, decided = (
            np.abs(values[np.isfinite(predictions), None] - SYMBOLS).argmin(axis=1)
            for values in (self.targets, predictions)
        )
        return np.bincount(sent * size + decided, minlength=size**2).reshape(size, size)

    def list_panels(self) -> list[Callable[[Axes], Axes]]:
        panels: list[Callable[[Axes], Axes]] = [self.plot_predictions, self.plot_memory_curve]
        if self.metric == "capacity":
            panels.reverse()
        panels += [self.plot_states, self.plot_scores]
        return [*panels, self.plot_confusion_matrix] if self.metric == "ser" else panels

    def plot_predictions(self, ax: Axes | None = None) -> Axes:
        """Draw the first seed's prediction and its target, over the first test steps.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.esn.tasks.figures import plot_predictions

        predictions, targets = (values[0, :_PLOTTED_STEPS, 0] for values in (self.predictions, self.targets))
        label = "input at delay 1" if self.metric == "capacity" else f"{self._task_label} target"
        return plot_predictions(ax, np.arange(len(targets)), predictions, targets, "test step", label)

    def plot_memory_curve(self, ax: Axes | None = None) -> Axes:
        """Draw each variant's memory curve against the delay.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.esn.tasks.figures import plot_memory_curves

        return plot_memory_curves(ax, {name: self._compute_memory_curve(name) for name in self.variants})

    def plot_confusion_matrix(self, ax: Axes | None = None) -> Axes:
        """Draw the channel task's `confusion_matrix` as an image.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.esn.tasks.figures import plot_confusion_matrix

        if self.metric != "ser":
            raise InputError(f"Only the channel task has a confusion matrix, not {self.settings['task']}.")
        return plot_confusion_matrix(
            ax, self.confusion_matrix, [f"{symbol:g}" for symbol in SYMBOLS], "symbol"
        )


@expand_keywords()
def esn_task(
    device: Device,
    task: str | Series = "narma10",
    *,
    noise_free: bool = True,
    out: OutPath = None,
    **options: Unpack[TaskOptions],
) -> EsnTask:
    """Train a linear readout on a reservoir's states, and score it on held-out steps.

    The manual's page "Tasks" defines the tasks. The options that describe a generated reservoir do not apply
    to a device that is a reservoir itself, or if you pass `reservoir`.

    Parameters
    ----------
    device : Device
        A device that is a reservoir itself, such as a delay loop, or one with neurons, around which the
        feedback is closed in software.
    task : str or Series, default "narma10"
        The task: "narma10" or another NARMA order, "santafe", "mackey-glass", "lorenz", "channel", "memory",
        or your own `Series`.
    noise_free : bool, default True
        Whether to score the same reservoir without noise too.
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    **options
        The keywords `neurons`, `matrix`, `density`, `spectral_radius`, `slope`, `rest_output`, `leak`,
        `bias`, `reservoir`, `seeds`, `first_seed`, `input_mapping`, `input_range`, `input_scale`, `ridge`,
        `washout`, `train`, `validation`, `test`, `horizon` and `snr`. `help(esn_task)` describes each.

    Returns
    -------
    EsnTask
        The median `score` over the seeds with its interval, and those of two references, `noise_free` and
        `linear_filter`. It also holds the `predictions` and the readout's `weights`.

    Raises
    ------
    InputError
        If an option is invalid, or does not apply to the device.
    DivergenceError
        If the reservoir's state grows without bound.

    Examples
    --------
    >>> import hwnoise as hw
    >>> device = hw.open_device("tanh", d_a=1e-6, seed=1)
    >>> run = hw.esn_task(device, "narma10", neurons=30, seeds=2, input_scale=0.1)
    >>> run.noise_free.value < run.nmse.value < 1
    True
    >>> run.predictions.shape  # seed, test step, target
    (2, 2000, 1)
    """
    return EsnTask.start(device, {"task": task, "noise_free": noise_free, **options}, out)
