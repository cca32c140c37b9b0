from .analog_layer import AnalogLayer as AnalogLayer
from .conversion import (
    convert_to_analog as convert_to_analog,
    convert_to_digital as convert_to_digital,
    get_analog_layers as get_analog_layers,
    get_weight_coverage as get_weight_coverage,
    program_layers as program_layers,
    set_read_time as set_read_time,
)
from .in_situ.result import InSituTraining as InSituTraining
from .in_situ.training import train_in_situ as train_in_situ
from .layers import ModuleLayer as ModuleLayer, list_module_layers as list_module_layers
