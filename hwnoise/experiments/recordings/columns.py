"""Labelled columns of a file, and the reading of a file of inputs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.experiments.recordings.channels import Channels
from hwnoise.experiments.recordings.result import format_names
from hwnoise.experiments.recordings.scans import label_columns
from hwnoise.tabular.arrays import FilePath


class Columns(NamedTuple):
    values: Array
    """Its last axis has one entry for each of `names`."""
    names: list[str]
    units: list[str]


def concatenate_columns(parts: list[Columns]) -> Columns:
    if len({part.values.shape[:-1] for part in parts}) > 1:
        shapes = [f"{part.names[0]} {part.values.shape[:-1]}" for part in parts]
        raise InputError(f"The selected arrays have different lengths: {format_names(shapes)}.")
    values = parts[0].values if len(parts) == 1 else np.concatenate([part.values for part in parts], axis=-1)
    return Columns(values, [n for part in parts for n in part.names], [u for p in parts for u in p.units])


def build_columns(channels: Channels, name: str, values: Array) -> Columns:
    count = values.shape[-1]
    return Columns(values, label_columns(name, count), [channels.units.get(name, "")] * count)


def orient_inputs(values: Array, name: str) -> Array:
    """Return [step, input]. The longer axis of a matrix is the step axis."""
    if (values := np.atleast_1d(values.squeeze())).ndim > 2:
        raise InputError(f"{name} must have shape (steps,) or (steps, inputs), not {values.shape}.")
    values = values.reshape(len(values), -1)
    return values.T if values.shape[1] > len(values) else values


def read_inputs(channels: Channels, names: list[str]) -> Columns:
    parts = [build_columns(channels, name, orient_inputs(channels.get_values(name), name)) for name in names]
    return concatenate_columns(parts)


def read_input_file(path: Path, decimal: str | None) -> Columns:
    channels = Channels(path, decimal, None)
    channels.check_rows()
    if not (names := channels.find_role("inputs")) and len(names := channels.list_signals()) != 1:
        raise InputError(
            f"{channels.name} must hold one signal, or columns called input, but has "
            f"{channels.format_candidates()}."
        )
    return read_inputs(channels, names)


def load_inputs(path: FilePath, decimal: str | None = None) -> Array:
    """Return [step, input] from a file with one signal, or with columns or arrays called "input"."""
    return read_input_file(Path(path).expanduser(), decimal).values
