"""`record_states`: drive a device with a series, and log its states."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.paths import resolve_path
from hwnoise.core.settings import NonNegative, Positive
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array
from hwnoise.device.device import Device
from hwnoise.device.keys import derive_key
from hwnoise.device.reservoir import Reservoir
from hwnoise.device.state_source import NeuronRecurrence, StateSource
from hwnoise.experiments.base import Experiment
from hwnoise.experiments.esn.diagnostics import format_limit_notes, log_time_estimate
from hwnoise.experiments.esn.stored_reservoir import load_reservoir, store_reservoir
from hwnoise.experiments.esn.tasks import curve
from hwnoise.experiments.esn.tasks.variants import build_task_reservoir
from hwnoise.experiments.recordings.recording import MAX_NODES, Recording, iterate_chunks
from hwnoise.runfile.log import OutPath, RunLog
from hwnoise.runfile.record import Input, Output, Plan
from hwnoise.runfile.storage import check_memory
from hwnoise.runfile.tables import LazyRows, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_NODES = 100
_NETWORK_DEFAULTS = {
    "node_count": _DEFAULT_NODES,
    "network_seed": 0,
    "spectral_radius": 0.9,
    "input_scale": 0.5,
}
_NETWORK_STRUCTURE = {"matrix": "random", "density": None, "bias": 0.2, "leak": 1.0}
_MAX_BLOCK_VALUES, _MAX_BLOCK_REPEATS, _BENCH_BLOCK_REPEATS = 2**24, 256, 8


class NetworkOptions(TypedDict, total=False):
    """The echo state network around the neurons of a device that has no reservoir."""

    node_count: Annotated[int | None, Field(None, ge=1, le=MAX_NODES)]
    """The number of neurons of the generated network. The default is 100."""
    network_seed: Annotated[int | None, Field(None, ge=0, le=2**62)]
    """The seed of the generated network's weights. The default is 0."""
    spectral_radius: Annotated[NonNegative | None, Field(None)]
    """The spectral radius of the generated coupling, multiplied by the neurons' slope. The default is 0.9."""
    input_scale: Annotated[Positive | None, Field(None)]
    """The generated input weights are drawn uniformly between minus and plus this value. The default is
    0.5."""


class _RecordingSettings(NetworkOptions, total=False):
    inputs: Any
    repeat_count: Annotated[int, Field(1, ge=1, le=1_000_000)]
    """The number of runs of the same inputs, each with new noise."""
    period: Annotated[int | None, Field(None, ge=1)]
    """The period of the inputs, in steps."""
    reservoir: Annotated[Reservoir | None, Field(None)]


# Block 0 reads the neurons' curve, and each other block some repeats.
class StateRun(Experiment):
    """The run file of `record_states`, as `load_run` and `resume` return it.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> _ = hw.record_states(hw.open_device("tanh"), np.zeros(20), node_count=5, out="states.h5")
    >>> hw.load_run("states.h5").recording.states.shape
    (1, 20, 5)
    """

    kind = "recording"
    settings_type = _RecordingSettings
    headline_metrics = ("state_std",)
    internal_settings = ("block_repeats",)

    @classmethod
    def load_setting(cls, name: str, value: Any, base_directory: Path) -> Any:
        if name != "inputs" or not isinstance(value, str | PathLike):
            return value
        from hwnoise.experiments.recordings.columns import load_inputs

        return load_inputs(resolve_path(base_directory, value))

    @classmethod
    def build_plan(cls, device: Device, settings: Mapping[str, Any]) -> Plan:
        inputs, reservoir = validate_array("inputs", settings["inputs"]), settings["reservoir"]
        # The recording that this run will return checks the inputs' shape and period.
        inputs = Recording(inputs, np.zeros(inputs.shape[:1]), period=settings["period"]).inputs
        network = {name: settings[name] for name in _NETWORK_DEFAULTS if settings[name] is not None}
        arrays, outputs = {"inputs": Input(inputs, ("step", "input"))}, {}
        if reservoir is None and not device.has_state_source:
            stored = {"source": "network"} | _NETWORK_DEFAULTS | network
            node_count, is_hardware = (
                network.get("node_count", _DEFAULT_NODES),
                device.neurons.scarce_readings,
            )
            arrays["curve_drive"] = Input(curve.select_curve_drives(device.neurons), ("level",))
            outputs["curve_readings"] = Output(curve.READINGS_SHAPE, ("pass", "level", "slot"))
        else:
            source = NeuronRecurrence(device.neurons, reservoir) if reservoir else device.state_source
            if network:
                owner = "reservoir" if reservoir else f"the device {device.name}"
                name, value = next(iter(network.items()))
                hint = f"; a device's own {name} is set in open_device, or swept as device.{name}"
                raise InputError(
                    f"{name} does not apply, because {owner} defines the network, but it is {value!r}"
                    f"{hint * (not reservoir and name in ('node_count', 'network_seed'))}."
                )
            source.validate_inputs(inputs)
            stored, weights = store_reservoir(reservoir) if reservoir else ({}, {})
            stored, arrays = stored | {"source": "reservoir" if reservoir else "device"}, arrays | weights
            node_count, is_hardware = source.node_count, source.scarce_readings
        if node_count > MAX_NODES:
            raise InputError(f"A recording is limited to {MAX_NODES:,} nodes, not {node_count:,}.")
        shape = settings["repeat_count"], len(inputs), node_count
        # A software loop on a bench sends one step of several repeats in one upload.
        limit = (
            _MAX_BLOCK_REPEATS
            if not is_hardware
            else 1
            if stored["source"] == "device"
            else _BENCH_BLOCK_REPEATS
        )
        block_repeats = min(limit, max(1, _MAX_BLOCK_VALUES // (len(inputs) * node_count)))
        check_memory(8 * len(inputs) * node_count, "One repeat of these inputs", "use fewer steps")
        block_count = -(-shape[0] // block_repeats)
        outputs |= {
            "states": Output(shape, ("repeat", "step", "node")),
            "limit_counts": Output((block_count, 2), ("group", "limit"), "int64", "1", "Saturated, flagged"),
        }
        stored |= {"repeat_count": shape[0], "period": settings["period"], "block_repeats": block_repeats}
        return Plan(stored, arrays, outputs, 1 + block_count)

    @classmethod
    def execute(cls, device: Device, log: RunLog) -> None:
        if not log.is_done(0):
            if "curve_drive" in log.record.arrays:
                readings = curve.read_curve(device.neurons, log["curve_drive"], derive_key(log.key, "curve"))
                log.write("curve_readings", slice(None), readings)
            log.finish(0)
        source, size, inputs = _build_source(device, log), log.settings["block_repeats"], log["inputs"]
        groups = {
            block: range(len(log["states"]))[(block - 1) * size : block * size] for block in log.pending()
        }
        log_time_estimate(sum(source.estimate_duration(len(inputs), len(group)) for group in groups.values()))
        for block, repeats in groups.items():
            states = source.start_sequence(derive_key(log.key, block), len(repeats)).acquire_states(inputs)
            log.write("states", slice(repeats.start, repeats.stop), states.values)
            log.write("limit_counts", block - 1, [states.saturated_count, states.flagged_counts.sum()])
            log.finish(block)

    @property
    def _finished_states(self) -> Array:
        """Blocks finish in order, so the finished repeats are the leading ones."""
        block_count = int(np.cumprod(self.record.done[1:]).sum())
        return self.record.arrays["states"][: block_count * self.settings["block_repeats"]]

    @property
    def recording(self) -> Recording:
        """The inputs, and the states of the finished repeats."""
        if not len(states := self._finished_states):
            raise InputError(f"{self.path} has no finished repeat; resume it first.")
        return Recording(
            self.record.arrays["inputs"],
            states,
            period=self.settings["period"],
            name=self.record.device["name"],
            origin=self.origin,
            notes=self.caveats,
        )

    @property
    def notes(self) -> list[str]:
        saturated, flagged = self.record.arrays["limit_counts"][self.record.done[1:]].sum(axis=0).tolist()
        return super().notes + format_limit_notes(saturated, flagged, self._finished_states.size)

    def summary(self) -> dict[str, Any]:
        """`state_std` is the root of the nodes' mean variance over the steps of the first repeat."""
        deviation, sizes = np.nan, self.record.arrays["states"].shape
        if len(states := self._finished_states):
            means = states[0].mean(axis=0)
            squares = (np.sum((states[0, steps] - means) ** 2) for steps in iterate_chunks(0, *sizes[1:]))
            deviation = float(np.sqrt(sum(squares) / states[0].size))
        return {"state_std": deviation} | dict(zip(("repeats", "steps", "nodes"), sizes, strict=True))

    def tables(self) -> list[Table]:
        rows = [
            (name.replace("state_std", "state deviation"), value) for name, value in self.summary().items()
        ]
        return [Table("Recorded states", ("quantity", "value"), rows)]

    def data_table(self) -> Table:
        states, inputs = self._finished_states, self.record.arrays["inputs"]

        def build_rows(indices: Array) -> list[Sequence[Any]]:
            repeats, steps = np.divmod(indices, len(inputs))
            values = np.hstack([inputs[steps], states[repeats, steps]]).tolist()
            return [(int(r), int(s), *row) for r, s, row in zip(repeats, steps, values, strict=True)]

        counts = {"input": inputs.shape[1], "node": states.shape[2]}
        columns = [f"{role} {index}" for role, count in counts.items() for index in range(count)]
        return Table("States", ("repeat", "step", *columns), LazyRows(len(states) * len(inputs), build_rows))

    def plot(self, ax: Axes | None = None) -> Axes:
        from hwnoise.plotting.style import styled_axes

        return self.recording.plot(ax) if len(self._finished_states) else styled_axes(ax)


def _build_source(device: Device, log: RunLog) -> StateSource:
    settings = log.settings
    if settings["source"] == "device":
        return device.state_source
    if settings["source"] == "reservoir":
        return NeuronRecurrence(device.neurons, load_reservoir(log.record))
    drives, shape = log["curve_drive"], (log["inputs"].shape[1], settings["node_count"])
    working_point = curve.estimate_working_point(drives, curve.average_readings(log["curve_readings"]))
    reservoir = build_task_reservoir(
        _NETWORK_STRUCTURE | settings,
        shape,
        settings["network_seed"],
        curve.select_rest_drive(drives),
        *working_point,
    )
    return NeuronRecurrence(device.neurons, reservoir.replace(beta=settings["input_scale"]))


@expand_keywords()
def record_states(
    device: Device,
    inputs: ArrayLike,
    repeat_count: int = 1,
    *,
    reservoir: Reservoir | None = None,
    period: int | None = None,
    out: OutPath = None,
    **options: Unpack[NetworkOptions],
) -> Recording:
    """Drive a device with `inputs`, and return its states.

    Parameters
    ----------
    device : Device
        A device that is a reservoir itself, such as a delay loop or the twin of a recording, or one with
        neurons, around which an echo state network is closed.
    inputs : array_like
        The series as [step] or [step, input], in the device's input units. It is not rescaled.
    repeat_count : int, default 1
        The number of runs of the same inputs, each with new noise.
    reservoir : Reservoir, optional
        The network around the device's neurons. By default a random one is generated, as in `esn_task`.
    period : int, optional
        The period of the inputs, in steps.
    out : str or path-like, optional
        A new run file, which `resume` finishes and `load_recording` reads.
    **options
        The keywords `node_count`, `network_seed`, `spectral_radius` and `input_scale`. `help(record_states)`
        describes each.

    Returns
    -------
    Recording
        The inputs, and the states as [repeat, step, node].

    Raises
    ------
    InputError
        If the device has neither neurons nor a state source, or the inputs are outside its range.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> device = hw.open_device("tanh", d_a=1e-4, seed=1)
    >>> hw.record_states(device, np.sin(np.arange(500)), repeat_count=4, node_count=20).states.shape
    (4, 500, 20)
    """
    settings = {"inputs": inputs, "repeat_count": repeat_count, "reservoir": reservoir, "period": period}
    return StateRun.start(device, {**settings, **options}, out).recording
