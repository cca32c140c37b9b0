"""Minimal third-party experiments. The adjacent dist-info directory registers them as entry points."""

import numpy as np

from hwnoise.core.intervals import Interval
from hwnoise.core.settings import Settings
from hwnoise.device.keys import derive_key, generator
from hwnoise.experiments.base import Experiment
from hwnoise.runfile.record import Input, Output, Plan
from hwnoise.runfile.tables import Table


class SampleSettings(Settings):
    channels: tuple[str, ...] = ("a", "b", "c", "d")
    sample_count: int = 3
    scale: float = 1.0


class RandomSamples(Experiment):
    """One row of uniform random numbers per block. It declares no metrics and has no scalar result."""

    kind = "random_samples"
    settings_type = SampleSettings

    @classmethod
    def build_plan(cls, device, settings):
        channels = np.array(settings["channels"])
        shape = len(channels), settings["sample_count"]
        outputs = {"samples": Output(shape, ("channel", "x"), unit="V", description="random samples")}
        return Plan(settings, {"channel": Input(channels, ("channel",))}, outputs, len(channels))

    @classmethod
    def execute(cls, device, log):
        for block in log.pending():
            samples = generator(derive_key(log.key, block)).random(log.settings["sample_count"])
            log.write("samples", block, log.settings["scale"] * samples)
            log.finish(block)

    def summary(self):
        return {"samples": self.record.arrays["samples"]}

    def tables(self):
        return [self.data_table()]

    def data_table(self):
        rows = zip(self.record.arrays["channel"].tolist(), self.record.arrays["samples"], strict=True)
        cells = [(channel, Interval(samples[0], -0.5, 1.5)) for channel, samples in rows]
        return Table("Samples", ("channel", "sample"), cells)

    def plot(self, ax=None):
        from hwnoise.plotting.style import plot_line_with_band, styled_axes

        ax = styled_axes(ax)
        for channel, row in zip(self.record.arrays["channel"], self.record.arrays["samples"], strict=True):
            plot_line_with_band(ax, np.arange(len(row)), row, row, row, label=str(channel))
        ax.legend()
        return ax


class SampleStatistics(RandomSamples):
    """Its headline metrics differ in dimensions and in type."""

    kind = "sample_statistics"
    headline_metrics = ("mean", "samples", "distribution")

    def summary(self):
        return {"distribution": "uniform", "mean": self.record.arrays["samples"].mean()}
