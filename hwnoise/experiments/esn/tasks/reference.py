"""The base class of the experiments that score a device against its noise-free reference."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from hwnoise.core.intervals import Interval
from hwnoise.core.types import Array
from hwnoise.device.device import Device
from hwnoise.experiments.comparison import ComparisonMethod
from hwnoise.experiments.esn.comparison import TaskComparison
from hwnoise.experiments.esn.tasks.curve import CurveNeurons, average_readings
from hwnoise.experiments.esn.tasks.noise_settings import build_noise_free, get_substrate, is_noise_free
from hwnoise.experiments.esn.tasks.study import TaskStudy
from hwnoise.experiments.esn.tasks.variants import Variant
from hwnoise.runfile.log import RunLog

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class ReferencedStudy(TaskStudy):
    """The variants start with "device" and, if it is requested and can be built, "noise-free"."""

    comparison_method: ClassVar[type[ComparisonMethod]] = TaskComparison

    @staticmethod
    def list_variants(device: Device, wants_reference: bool) -> list[str]:
        # Neurons without a model have a measured curve; a state source without one has no reference.
        has_reference = wants_reference and not (device.has_state_source and build_noise_free(device) is None)
        return ["device", "noise-free"] if has_reference else ["device"]

    @classmethod
    def build_variant(cls, index: int, device: Device, log: RunLog) -> Variant:
        substrate = build_noise_free(device) if index else get_substrate(device)
        if substrate is None:
            substrate = CurveNeurons(
                device.neurons, log["curve_drive"], average_readings(log["curve_readings"])
            )
        return Variant(substrate, log.settings["neurons"])

    @classmethod
    def is_first_variant_repeated(cls, index: int, device: Device, log: RunLog) -> bool:
        return log["variant"][index] == "noise-free" and is_noise_free(device)

    @property
    def score(self) -> Interval:
        """The device's median score over the seeds, with its interval."""
        return self.scores["device"]

    @property
    def noise_free(self) -> Interval:
        """The score without noise; NaN with `noise_free=False`, or for a state source without a model."""
        return self.scores.get("noise-free", Interval(np.nan, np.nan, np.nan))

    @property
    def input_scale(self) -> float:
        """The factor on the mapped inputs that was used for the device."""
        return self.input_scales[0]

    @property
    def state_sample(self) -> Array:
        """Up to 200 steps of up to 100 nodes after the first seed's washout, as [step, node]."""
        sample = np.asarray(self.record.arrays.get("state_sample", np.zeros((0, 0))))
        return np.asarray(sample[np.isfinite(sample).all(axis=1) & ~np.isnan(self.seed_scores[0, 0])])

    @property
    def notes(self) -> list[str]:
        notes = super().notes
        if "states" in self.record.arrays and "noise-free" in self.variants:
            notes.append("The noise-free score uses the mean transfer curve, as memoryless neurons.")
        return notes

    def summary(self) -> dict[str, Any]:
        scores = {self.metric: self.score, "noise_free": self.noise_free, "input_scale": self.input_scale}
        return scores | super().summary()

    @abstractmethod
    def list_panels(self) -> list[Callable[[Axes], Axes]]:
        """Return the functions that draw the panels, the main one first.

        :meta private:
        """

    def _list_drawable_panels(self) -> list[Callable[[Axes], Axes]]:
        has_details = "test_predictions" in self.record.arrays and not np.isnan(self.seed_scores[0, 0])
        return self.list_panels() if has_details else [self.plot_scores]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the main panel on `ax`, or all panels on a new figure. Return the main panel's axes.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes for the main panel. By default all panels are drawn on a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes of the main panel.
        """
        if ax is not None:
            return self._list_drawable_panels()[0](ax)
        from matplotlib import pyplot

        self.draw(figure := pyplot.figure(layout="constrained"))
        return figure.axes[0]

    def draw(self, figure: Figure) -> None:
        from hwnoise.experiments.esn.tasks.figures import draw_panels

        draw_panels(figure, self._list_drawable_panels(), self._figure_title)

    def plot_states(self, ax: Axes | None = None) -> Axes:
        """Draw `state_sample` as an image.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.
        """
        from hwnoise.experiments.esn.tasks.figures import plot_states

        return plot_states(ax, self.state_sample)
