"""Time the line resistance solver against badcrossbar, and LeNet with and without line resistance.

badcrossbar needs `pip install --no-deps badcrossbar pathvalidate sigfig`.
"""

import logging
from collections.abc import Callable
from typing import Any

import badcrossbar
import numpy as np
from timing import compare_timings, print_header

import hwnoise as hw
from hwnoise.device.mapping.converters import build_readout
from hwnoise.device.mapping.stored_tiles import StateCache
from hwnoise.emulator.crossbars.nodal import solve_effective_conductances
from hwnoise.inference.engines.base import AnalogLayer
from hwnoise.inference.engines.synapse_crossbar import SynapseTile
from hwnoise.inference.graph import load_model
from hwnoise.inference.network import Network

RESISTANCE = 2.5
TILE_SIZE = 128
CONVERTERS = {"dac_bits": 8, "adc_bits": 8, "adc_bound": 12, "output_noise": 0.0, "bound_management": True}


def time_solver(shape: tuple[int, int], target: float | None) -> None:
    conductances = np.random.default_rng(0).uniform(1e-5, 1e-4, shape)

    def solve_with_badcrossbar() -> np.ndarray:
        options = {"node_voltages": False, "all_currents": False}
        return badcrossbar.compute(
            np.eye(shape[1]), 1 / conductances.T, RESISTANCE, **options
        ).currents.output.T

    difference = np.abs(solve_effective_conductances(conductances, RESISTANCE) / solve_with_badcrossbar() - 1)
    compare_timings(
        f"Effective matrix, {shape[0]} x {shape[1]}, equal to {difference.max():.0e}",
        lambda: solve_effective_conductances(conductances, RESISTANCE),
        {"badcrossbar": solve_with_badcrossbar},
        target,
        rounds=3,
    )


def program_lenet(network: Network, **settings: Any) -> Callable[[], object]:
    """Program every layer, and return a job that scores the images. Its first call solves the lines."""
    tiles = {"tile_inputs": TILE_SIZE, "tile_outputs": TILE_SIZE}
    synapses = hw.open_device("generic", off_level=0.1, d_write_a=1e-4, **tiles, **settings).synapses
    layers = {}
    for index, layer in enumerate(network.layers):
        states = StateCache(synapses.program(layer.matrix, index), layer.matrix)
        layers[index] = AnalogLayer(SynapseTile(states, TILE_SIZE, build_readout(CONVERTERS)), index)
    engine = network.build_engine(list(layers))
    return lambda: engine.compute_analog_scores(network.images, layers)


def main() -> None:
    logging.disable(logging.INFO)  # badcrossbar logs every step
    print_header()
    time_solver((128, 128), 15)
    time_solver((32, 256), None)
    network = Network(
        load_model(hw.bundled_lenet()), np.concatenate([hw.black_on_white(hw.load_images(None)[0])] * 5)
    )
    wired, ideal = program_lenet(network, line_resistance=RESISTANCE), program_lenet(network)
    case = "LeNet with line resistance, programmed, 10,000 images"
    compare_timings(case, wired, {"without line resistance": ideal}, 1 / 1.2, rounds=3)


if __name__ == "__main__":
    main()
