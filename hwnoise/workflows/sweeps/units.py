"""Units of a sweep's axes and metrics."""

import functools

from hwnoise.device.loop_model import LoopModel
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.emulator.optical_link import OpticalLink
from hwnoise.experiments.base import Experiment
from hwnoise.runfile.tables import strip_bound_suffix


@functools.cache
def _collect_units(experiment_type: type[Experiment]) -> dict[str, str]:
    models = NeuronModel, LoopModel, SynapseModel, OpticalLink, experiment_type.get_settings_model()
    setting_units = {name: unit for model in models for name, unit in model.get_units().items()}
    return {**setting_units, **experiment_type.metric_units}


def get_unit(experiment_type: type[Experiment], name: str) -> str:
    """Return the unit of a setting or a scalar metric, or an empty string if none is declared."""
    return _collect_units(experiment_type).get(strip_bound_suffix(name.removeprefix("device.")), "")
