import numpy as np

from hwnoise.core.settings import Settings
from hwnoise.device.keys import derive_key
from hwnoise.experiments.base import Experiment
from hwnoise.plotting.style import styled_axes
from hwnoise.runfile.record import Input, Output, Plan
from hwnoise.runfile.tables import Table


class MeanCurveSettings(Settings):
    level_count: int = 5
    amplitude: float = 1.0


class MeanCurve(Experiment):
    kind = "mean_curve"
    settings_type = MeanCurveSettings
    headline_metrics = ("peak",)

    @classmethod
    def build_plan(cls, device, settings):
        drives = np.linspace(0, settings["amplitude"], settings["level_count"])
        outputs = {"mean": Output(drives.shape, ("drive",))}
        return Plan(settings, {"drive": Input(drives, ("drive",))}, outputs, blocks=len(drives))

    @classmethod
    def execute(cls, device, log):
        for block in log.pending():
            sequence = device.neurons.start(derive_key(log.key, block), 1, 8)
            log.write("mean", block, sequence.step(np.full((1, 8), log["drive"][block])).values.mean())
            log.finish(block)

    def summary(self):
        means = np.where(self.record.done, self.record.arrays["mean"], np.nan)
        return {"mean": means, "peak": means.max()}

    def data_table(self):
        rows = zip(self.record.arrays["drive"], self.summary()["mean"], strict=True)
        return Table("Mean transfer curve", ("drive", "mean"), list(rows))

    def tables(self):
        return [self.data_table()]

    def plot(self, ax=None):
        ax = styled_axes(ax)
        ax.plot(self.record.arrays["drive"], self.summary()["mean"])
        return ax
