"""Phase-change memory cells: the formulas of `hwnoise.physics.pcm`, compiled into one kernel."""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import derive_key
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.emulator.synapses.cells import Block, EmulatedCells
from hwnoise.kernels.jit import compile_kernel
from hwnoise.kernels.random import fill_normal
from hwnoise.kernels.vector import GROUP_SIZE, compile_elementwise
from hwnoise.physics import pcm

_WRITE_STREAM, _DRIFT_STREAM, _READ_STREAM = range(3)
_add_programming_noise = compile_elementwise(pcm.add_programming_noise)
_apply_drift = compile_elementwise(pcm.apply_drift)
_set_relative_sigma = compile_elementwise(lambda _, g, scale: pcm.compute_relative_read_sigma(g, scale))
_add_read_noise = compile_elementwise(pcm.add_read_noise)


@compile_kernel
def _simulate_cells(
    targets: Array, keys: tuple[np.uint64, np.uint64], scales: tuple[float, float, float], freeze: bool
) -> tuple[Array, Array]:
    """Return each cell's g and the relative sigma of its 1/f noise. `freeze` adds one draw of that noise."""
    (key, read_key), (write_scale, log_age, read_scale), count = keys, scales, len(targets)
    rows = np.zeros((4, count + GROUP_SIZE), np.float32)
    target, g, relative_sigma, deviates = rows[0], rows[1], rows[2], rows[3]
    for cell in range(count):
        target[cell] = targets[cell]
    fill_normal(g, count, key, _WRITE_STREAM, 0, 0)
    _add_programming_noise(count, g, target, write_scale)
    _set_relative_sigma(count, relative_sigma, g, read_scale)
    if log_age > 0:
        fill_normal(deviates, count, key, _DRIFT_STREAM, 0, 0)
        _apply_drift(count, g, target, deviates, log_age)
    if freeze:
        fill_normal(deviates, count, read_key, _READ_STREAM, 0, 0)
        _add_read_noise(count, g, relative_sigma, deviates)
    return g[:count], relative_sigma[:count]


class PcmCells(EmulatedCells):
    def __init__(self, model: SynapseModel) -> None:
        super().__init__(model)
        self.has_read_noise |= model.read_noise == "per_read"

    def compute_conductance(self, block: Block, time: float) -> Array:
        return self._simulate_block(block, time)[0]

    def compute_read_variance(self, block: Block, time: float) -> Array:
        variance = super().compute_read_variance(block, time)
        if self.model.read_noise == "per_read":
            g, relative_sigma = self._simulate_block(block, time)
            variance += (g * relative_sigma) ** 2
        return variance

    def _simulate_block(self, block: Block, time: float) -> tuple[Array, Array]:
        model = self.model
        scales = pcm.compute_scales(time, model.write_noise_scale, model.drift_scale, model.read_noise_scale)
        keys = np.uint64(block.key), np.uint64(derive_key(block.key, "read", time.hex()))
        return _simulate_cells(block.target, keys, scales, model.read_noise == "frozen")
