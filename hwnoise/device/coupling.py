"""A reservoir whose coupling matrix is programmed on a crossbar or on synapses."""

import hashlib
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from hwnoise.core.keywords import expand_keywords
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_integer, validate_real
from hwnoise.device.device import Device
from hwnoise.device.keys import Key, derive_key, generator
from hwnoise.device.mapping.converters import ConverterOptions, ConverterSettings
from hwnoise.device.neurons import Neurons, NeuronSequence, Readings, Trajectory
from hwnoise.device.programmed_matrix import ProgrammedMatrix, resolve_device_converters
from hwnoise.device.reservoir import Reservoir
from hwnoise.device.synapses import validate_time
from hwnoise.physics.readout import Readout

_MAX_NEURONS = 8192
_MAX_CACHED_WEIGHTS = 2**23
_ADC_SAMPLE_COUNT = 256
_ORIGINS = ("emulator", "file", "virtual bench", "bench")
"""A coupled device takes the later of its parts' origins."""


@dataclass
class _Programming:
    matrix: ProgrammedMatrix
    static_coupling: Array | None
    """The effective w_res if every product equals `state @ w_res`, which allows the fused kernel."""


class CoupledNeurons(Neurons):
    """`inner` neurons, whose reservoirs compute `state @ w_res` on `matrix_device`."""

    def __init__(
        self, inner: Neurons, matrix_device: Device, time: float, converters: Mapping[str, Any]
    ) -> None:
        super().__init__(inner.keys)
        self.inner, self._device, store = inner, matrix_device, matrix_device.matrix_store
        self.time = validate_time(validate_real("time", time), store.max_time)
        self.converters = resolve_device_converters(matrix_device, dict(ConverterSettings.parse(converters)))
        self.layout, self.drive_range = inner.layout, inner.drive_range
        self.channel_count = inner.channel_count
        self.drive_scale, self.response_scale = inner.drive_scale, inner.response_scale
        self.scarce_readings = inner.scarce_readings or not store.repeatable
        self._programmings: dict[str, _Programming] = {}
        self.lock = threading.Lock()
        """Trials run in threads, and a crossbar takes one call at a time."""

    def start(self, key: Key, repeats: int, n: int) -> NeuronSequence:
        return _CoupledSequence(self, self.inner.start(key, repeats, n), key)

    def read_dark(self, key: Key, count: int) -> Readings | None:
        return self.inner.read_dark(key, count)

    def read_dark_frames(self, key: Key, frame_count: int) -> Array | None:
        return self.inner.read_dark_frames(key, frame_count)

    def estimate_step_duration(self, repeats: int, n: int) -> float:
        return self.inner.estimate_step_duration(repeats, n)

    def program_coupling(self, reservoir: Reservoir) -> _Programming:
        """Program w_res once. Its key depends on its content, so the order of trials changes no result."""
        validate_integer("The neuron count with a coupling device", reservoir.n, maximum=_MAX_NEURONS)
        weights = np.ascontiguousarray(reservoir.to_dense_coupling().T, np.float64)
        digest = hashlib.blake2b(weights.tobytes()).hexdigest()
        with self.lock:
            if digest not in self._programmings:
                if len(self._programmings) * weights.size > _MAX_CACHED_WEIGHTS:
                    del self._programmings[next(iter(self._programmings))]
                key = derive_key(self._device.keys.seed, "coupling", digest)
                self._programmings[digest] = self._program_weights(weights, key)
            return self._programmings[digest]

    def _program_weights(self, weights: Array, key: Key) -> _Programming:
        matrix = ProgrammedMatrix(self._device, weights, self.converters, key)
        if self.converters["adc_bound"] == "calibrate":
            # The states depend on the ADC, so it is calibrated on the responses to uniform random drives.
            low, high = self.drive_range or (-1.0, 1.0)
            drives = generator(derive_key(key, "drives")).uniform(
                low, high, (_ADC_SAMPLE_COUNT, len(weights))
            )
            sequence = self.inner.start(derive_key(key, "responses"), *drives.shape)
            matrix.calibrate_adc(sequence.step(drives).values)
        has_converters = matrix.tiled.readout._replace(max_halvings=0) != Readout()
        if has_converters or self._device.crossbar or matrix.stored.read_variance(self.time) is not None:
            return _Programming(matrix, None)
        return _Programming(matrix, np.ascontiguousarray(matrix.read_weights(self.time).T))


class _CoupledSequence(NeuronSequence):
    neurons: CoupledNeurons
    __array_ufunc__ = None  # makes `state @ self` dispatch to __rmatmul__

    def __init__(self, neurons: CoupledNeurons, inner: NeuronSequence, key: Key) -> None:
        super().__init__(neurons, inner.repeats, inner.n)
        self._inner, self._key = inner, key
        self._latest: tuple[Reservoir, _Programming, Reservoir | None] | None = None

    def step(self, drive: ArrayLike) -> Readings:
        return self._inner.step(drive)

    def run(self, reservoir: Reservoir, inputs: ArrayLike, *, record_states: bool = False) -> Trajectory:
        series = self._validate_run(reservoir, inputs)
        if self._latest is None or self._latest[0] is not reservoir:
            programming = self.neurons.program_coupling(reservoir)
            w_res = programming.static_coupling
            effective = None if w_res is None else reservoir.replace(w_res=w_res).mark_constant()
            self._latest = reservoir, programming, effective
        if (effective := self._latest[2]) is None:
            return super().run(reservoir, series, record_states=record_states)
        self._inner.reads = self.reads
        return self._inner.run(effective, series, record_states=record_states)

    def _select_coupling(self, reservoir: Reservoir) -> Any:
        return self

    def __rmatmul__(self, state: Array) -> Array:
        assert self._latest is not None
        key = derive_key(self._key, "coupling", self._step_count)
        with self.neurons.lock:
            return self._latest[1].matrix.multiply_inputs(state, self.neurons.time, key=key)


@expand_keywords()
def attach_coupling(
    device: Device, matrix_device: Device, *, time: float = 0.0, **converters: Unpack[ConverterOptions]
) -> None:
    """Make every reservoir on the neurons of `device` compute its feedback on `matrix_device`.

    Closing `device` then closes `matrix_device`. For a preset or a twin, the `coupling` setting
    of `open_device` does the same, and also lets sweeps and `resume` reopen both.

    Parameters
    ----------
    device : Device
        A device with neurons. It is changed in place.
    matrix_device : Device
        A device with a crossbar or synapses.
    time : float, default 0.0
        The time between programming and the run, in seconds.
    **converters
        The keywords `dac_bits`, `input_slices`, `adc_bits`, `adc_bound`, `output_noise` and
        `bound_management`. `help(attach_coupling)` describes each.

    Raises
    ------
    InputError
        If `device` has no neurons, `matrix_device` cannot store a matrix, or an option is invalid.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> device = hw.open_device("tanh", seed=1)
    >>> hw.attach_coupling(device, hw.open_device("pcm", seed=2), time=3600, dac_bits=8)
    >>> hw.record_states(device, np.sin(np.arange(20)), node_count=10).states.shape
    (1, 20, 10)
    """
    device.neurons = neurons = CoupledNeurons(device.neurons, matrix_device, time, converters)
    description = {name: value for name, value in matrix_device.describe().items() if name != "recipe"}
    device.details["coupling"] = description | neurons.converters | {"time": neurons.time}
    device.recipe = None
    if matrix_device is device:
        return
    for role, identity in description.get("instruments", {}).items():
        device.details.setdefault("instruments", {})[f"coupling {role}"] = identity
    device.origin = max(device.origin, matrix_device.origin, key=_ORIGINS.index)
    device.cleanup.callback(matrix_device.close)
    guard_neurons = device.guard

    @contextmanager
    def guard_devices() -> Iterator[None]:
        with guard_neurons(), matrix_device.guard():
            yield

    device.guard = guard_devices
