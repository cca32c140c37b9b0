"""A device: any of neurons, synapses, a state source and a crossbar, with a description for the log."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict
from typing import Any, Literal, Self

from hwnoise.core.errors import InputError
from hwnoise.device.cell_probe import CellProbe
from hwnoise.device.control import Control
from hwnoise.device.crossbar import Crossbar
from hwnoise.device.keys import KeySource
from hwnoise.device.mapping.crossbar_synapses import CrossbarSynapses
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.device.neurons import Neurons
from hwnoise.device.pulse_model import PulseModel
from hwnoise.device.state_source import StateSource, get_input_bounds
from hwnoise.device.synapses import Synapses

Origin = Literal["emulator", "virtual bench", "bench", "file"]


def _skip_setup() -> None:
    """Do nothing. Unlike a lambda, this default keeps an emulator picklable."""


class Device:
    """An emulator, a twin or a bench, on which experiments run. `open_device` returns one.

    A device has any of neurons, synapses, a reservoir of its own, a crossbar and controls. Use it in a `with`
    statement, or call `close`, to switch every output off. Call the constructor only to add a new kind of
    device, as the manual's page "Architecture" describes.

    Parameters
    ----------
    name : str
        The name in results and run files.
    origin : {"emulator", "virtual bench", "bench", "file"}
        The label of every result.
    keys : KeySource
        The source of the keys that determine random numbers. `keys.seed` is the device's seed.
    neurons : Neurons, optional
        The nonlinear elements.
    synapses : Synapses, optional
        The store of weights.
    crossbar : Crossbar, optional
        The array that multiplies.
    mapping : MappingSettings, optional
        The mapping of signed weights onto `crossbar`.
    state_source : StateSource, optional
        The device's own reservoir.
    details : mapping, optional
        The effective settings as JSON values, for the log.

    Examples
    --------
    >>> import hwnoise as hw
    >>> with hw.open_device("optical", seed=1) as device:
    ...     device.origin, device.has_neurons, device.details["neurons"]["d_a"]
    ('emulator', True, 0.0001)
    """

    def __init__(
        self,
        name: str,
        origin: Origin,
        keys: KeySource,
        *,
        neurons: Neurons | None = None,
        synapses: Synapses | None = None,
        crossbar: Crossbar | None = None,
        mapping: MappingSettings | None = None,
        state_source: StateSource | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.origin = origin
        self.keys = keys
        self.crossbar = crossbar
        """If set, analog inference computes its products here instead of from the synapses' weights."""
        self.controls: Mapping[str, Control] = {}
        """A bench's operating parameters by name, such as a laser's power. Each is also a device setting."""
        self.cell_probe: CellProbe | None = None
        """Direct access to a bench's cells, for `characterise_cells`."""
        self.pulse_model: PulseModel | None = None
        """A twin's response to programming pulses, if it was characterised."""
        self.mapping = mapping
        """The mapping of weights onto `crossbar`. Synapses define a separate mapping."""
        self.details = dict(details or {})
        """JSON values for the log: effective settings, and under "instruments" each role's identity."""
        self.recipe: dict[str, Any] | None = None
        """JSON values from which `workflows.devices.reopen_device` reopens this device."""
        self.cleanup = ExitStack()
        """The callbacks that `close` runs, in reverse order."""
        self.guard: Callable[[], AbstractContextManager[None]] = nullcontext
        """Switches every output off if its block raises."""
        self.prepare: Callable[[], None] = _skip_setup
        """Completes a bench's setup, so that `describe` includes the values that were read back."""
        self._neurons = neurons
        self._synapses = synapses
        self._state_source = state_source

    def __repr__(self) -> str:
        return f"<Device {self.name} ({self.origin})>"

    @property
    def has_neurons(self) -> bool:
        """Whether the device has `neurons`."""
        return self._neurons is not None

    @property
    def has_synapses(self) -> bool:
        """Whether the device has synapses of its own, apart from a crossbar."""
        return self._synapses is not None

    @property
    def neurons(self) -> Neurons:
        """The nonlinear elements. It raises `InputError` if the device has none."""
        if self._neurons is None:
            raise InputError(f"The device {self.name} has no neurons.")
        return self._neurons

    @neurons.setter
    def neurons(self, neurons: Neurons) -> None:
        self._neurons = neurons

    @property
    def synapses(self) -> Synapses:
        """The device's synapses, or else its crossbar presented as synapses."""
        return self._synapses or self.matrix_store

    @property
    def has_matrix_store(self) -> bool:
        """Whether the device can hold a matrix, on a crossbar or on synapses."""
        return self.crossbar is not None or self._synapses is not None

    @property
    def matrix_store(self) -> Synapses:
        """What holds a matrix for products: the crossbar under `mapping`, or else the synapses."""
        if self.crossbar is not None:
            return CrossbarSynapses(self.crossbar, self.mapping)
        if self._synapses is None:
            raise InputError(f"The device {self.name} has no synapses and no crossbar.")
        return self._synapses

    @property
    def has_state_source(self) -> bool:
        """Whether the device is a reservoir itself, as a delay loop is."""
        return self._state_source is not None

    @property
    def state_source(self) -> StateSource:
        """The device's built-in reservoir. Tasks prefer it to a software recurrence over `neurons`."""
        if self._state_source is None:
            raise InputError(f"The device {self.name} has no state source, such as a delay loop.")
        return self._state_source

    @state_source.setter
    def state_source(self, state_source: StateSource) -> None:
        self._state_source = state_source

    def describe(self) -> dict[str, Any]:
        """Return the device's name, origin, seed and settings as the JSON values that a run file stores."""
        description = {"name": self.name, "origin": self.origin, "seed": self.keys.seed, **self.details}
        if self._neurons is not None:
            description |= {
                "layout": asdict(self._neurons.layout),
                "drive_range": self._neurons.drive_range,
                "drive_scale": asdict(self._neurons.drive_scale),
                "response_scale": asdict(self._neurons.response_scale),
            }
        if (source := self._state_source) is not None:
            description["node_count"] = int(source.node_count)
            description["input_range"] = source.input_range and [
                bound.tolist() for bound in get_input_bounds(source)
            ]
        if self.crossbar is not None:
            description["crossbar_shape"] = [int(size) for size in self.crossbar.max_shape]
            if self.mapping is not None:
                description["crossbar_mapping"] = self.mapping.to_dict()
        if self.controls:
            description["controls"] = {name: item.describe_state() for name, item in self.controls.items()}
        return description | {"recipe": self.recipe}

    def close(self) -> None:
        """Switch every output off, and disconnect the instruments. Closing again does nothing."""
        self.cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
