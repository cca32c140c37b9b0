"""A run's plan, which declares its arrays and blocks, and its record, which holds their values."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hwnoise.core.types import Array
from hwnoise.device.keys import Key

MAX_IN_MEMORY_BYTES = 8 * 2**20
"""A run with a file memory-maps any larger array."""
MAX_EVENTS = 128
"""A longer event log retains only its first and its latest MAX_EVENTS / 2 entries."""


@dataclass(frozen=True)
class Input:
    """A numeric or string array known before the run. If named after its dimension, it is the coordinate."""

    values: Array
    dims: tuple[str, ...]
    unit: str = "1"
    description: str = ""


@dataclass(frozen=True)
class Output:
    """An array that the run fills, at its maximum size. Floats start as NaN, and other types as zero."""

    shape: tuple[int, ...]
    dims: tuple[str, ...]
    dtype: str = "float64"
    unit: str = "1"
    description: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(map(int, self.shape)) * np.dtype(self.dtype).itemsize

    def build_placeholder(self) -> Array:
        """Return the output's initial values as a read-only broadcast view, which uses no memory."""
        dtype = np.dtype(self.dtype)
        value = np.full((), np.nan, dtype) if dtype.kind == "f" else np.zeros((), dtype)
        value.flags.writeable = False
        return np.ndarray(self.shape, value.dtype, value, strides=(0,) * len(self.shape))


@dataclass(frozen=True)
class Plan:
    """Everything that a run needs except its device, so that the run file is sufficient to resume it."""

    settings: dict[str, Any]
    """JSON values."""
    inputs: dict[str, Input]
    outputs: dict[str, Output]
    blocks: int
    """The number of work units that are marked done individually."""
    attachments: dict[str, Any] = field(default_factory=dict)
    """Objects that a run file cannot hold, such as a function; see `Experiment.restore_attachments`."""

    def __post_init__(self) -> None:
        shapes = {name: (np.shape(entry.values), entry.dims) for name, entry in self.inputs.items()}
        shapes |= {name: (output.shape, output.dims) for name, output in self.outputs.items()}
        sizes: dict[str, int] = {}
        for name, (shape, dims) in shapes.items():
            if len(set(dims)) != len(dims) or len(dims) != len(shape):
                raise ValueError(f"{name} needs one distinct dimension per axis of {shape}, not {dims}")
            for dim, size in zip(dims, shape, strict=True):
                if sizes.setdefault(dim, size) != size:
                    raise ValueError(f"{name} has length {size} along {dim}, but {sizes[dim]} is expected")
                if dim in shapes and shapes[dim][1] != (dim,):
                    raise ValueError(f"{dim} is a coordinate, so its dims must be ({dim!r},)")

    @property
    def nbytes(self) -> int:
        input_bytes = sum(np.asarray(entry.values).nbytes for entry in self.inputs.values())
        return input_bytes + sum(output.nbytes for output in self.outputs.values()) + self.blocks


@dataclass(frozen=True)
class Label:
    """The metadata of one stored array."""

    dims: tuple[str, ...]
    unit: str
    description: str
    is_output: bool = False


@dataclass
class Record:
    """A run file's content."""

    kind: str
    key: Key
    settings: dict[str, Any]
    device: dict[str, Any]
    arrays: dict[str, Array]
    labels: dict[str, Label]
    done: Array
    """One bool per block. The values of an unfinished block are undefined."""
    created: str
    versions: dict[str, str]
    events: list[tuple[float, str]] = field(default_factory=list)
    """Unix time and text."""
    event_count: int = 0
    """The total number of events, including those that were dropped."""
    path: Path | None = None
    updated: float = math.nan
    """The Unix time at which a block was last finished."""
    stop_reason: str = ""
    """The reason why a partial run stopped; empty if the process was killed."""
    is_live: bool = False
    """Whether a process was writing the file when it was read."""

    def build_attributes(self) -> dict[str, str]:
        """Return the run's metadata as the string attributes of its file and of its xarray dataset."""
        return {
            "kind": self.kind,
            "created": self.created,
            "origin": str(self.device["origin"]),
            "key": str(self.key),
            "settings": json.dumps(self.settings),
            "device": json.dumps(self.device),
            "versions": json.dumps(self.versions),
        }
