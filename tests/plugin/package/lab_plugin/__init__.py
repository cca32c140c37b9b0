"""A third-party package that adds a device, a driver and an experiment."""

from hwnoise.device.device import Device
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.emulator.neurons.neurons import EmulatedNeurons


def open_amplifier(name, keys, settings):
    return Device(
        name, "emulator", keys, neurons=EmulatedNeurons(NeuronModel.parse({"gain": 3} | settings), keys)
    )
