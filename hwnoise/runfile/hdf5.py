"""Creation and reading of the HDF5 structure that docs/reference/run-file-format.md specifies."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hwnoise.core.errors import HwnoiseError, RunFileError
from hwnoise.core.types import Array
from hwnoise.runfile.record import MAX_EVENTS, MAX_IN_MEMORY_BYTES, Label, Record
from hwnoise.runfile.storage import HDF5_SIGNATURE, check_memory

FORMAT = "hwnoise-run"
FORMAT_VERSION = 1
_TEXT_DTYPE = "S400"

# netCDF's marker for a dimension without coordinates, which xarray recognises.
_UNLABELLED_SCALE = "This is a netCDF dimension but not a netCDF variable.{:10d}"


def build_initial_log(block_count: int) -> dict[str, Array]:
    """Return the initial values of the datasets that track a run's progress."""
    return {
        "status": np.array(b"partial", "S8"),
        "log/stop_reason": np.zeros((), _TEXT_DTYPE),
        "log/updated": np.full((), np.nan),
        "log/event_count": np.zeros((), np.int64),
        "log/event_time": np.full(MAX_EVENTS, np.nan),
        "log/event_text": np.zeros(MAX_EVENTS, _TEXT_DTYPE),
        "log/done": np.zeros(block_count, np.uint8),
    }


def write_structure(path: Path, record: Record) -> dict[str, int]:
    """Write all metadata and string arrays. Allocate the other datasets, and return their byte offsets."""
    offsets, alignment = {}, {"alignment_threshold": 4096, "alignment_interval": 64}
    with h5py.File(path, "w", libver=("earliest", "v108"), **alignment) as file:
        file.attrs.update(format=FORMAT, format_version=FORMAT_VERSION, arrays=json.dumps([*record.arrays]))
        file.attrs.update({name: _sanitize_text(text) for name, text in record.build_attributes().items()})
        for name, array in record.arrays.items():
            if array.dtype.kind == "U":
                texts = np.array([_sanitize_text(text) for text in array.flat], object).reshape(array.shape)
                file.create_dataset(name, data=texts, dtype=h5py.string_dtype())
            else:
                offsets[name] = _allocate_dataset(file, name, array)
            label, attributes = record.labels[name], file[name].attrs
            attributes.update(units=_sanitize_text(label.unit), long_name=_sanitize_text(label.description))
            attributes["role"] = "output" if label.is_output else "input"
        _attach_scales(file, {name: label.dims for name, label in record.labels.items()})
        for name, array in build_initial_log(len(record.done)).items():
            offsets[name] = _allocate_dataset(file, name, array)
        _attach_scales(file["log"], {"done": ("block",), "event_time": ("event",), "event_text": ("event",)})
        for name in ("log/updated", "log/event_time"):
            file[name].attrs["units"] = "seconds since 1970-01-01T00:00:00Z"
    return offsets


def _sanitize_text(text: str) -> str:
    """Return valid UTF-8 without NULs, as HDF5 requires. Instrument and file names may hold any bytes."""
    return text.encode(errors="replace").decode().replace("\0", " ")


def _allocate_dataset(file: h5py.File, name: str, array: Array) -> Any:
    """Allocate contiguous storage for `array` without writing it, and return its byte offset."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    is_bool = array.dtype.kind == "b"
    # h5py's `create_dataset` ignores the creation properties of a scalar.
    datatype = h5py.h5t.py_create(np.dtype(np.int8) if is_bool else array.dtype)
    dataspace = h5py.h5s.create_simple(array.shape)
    file[name] = dataset = h5py.Dataset(h5py.h5d.create(file.id, None, datatype, dataspace, dcpl=properties))
    if is_bool:
        dataset.attrs["dtype"] = "bool"  # xarray's convention; netCDF has no boolean type
    return _get_offset(dataset)


def _attach_scales(group: h5py.Group, dims_by_name: Mapping[str, tuple[str, ...]]) -> None:
    scales: dict[str, h5py.Dataset] = {}
    for name, dims in dims_by_name.items():
        dataset = group[name]
        for axis, (dim, size) in enumerate(zip(dims, dataset.shape, strict=True)):
            if dim not in scales:
                is_labelled = dim in dims_by_name
                scales[dim] = group[dim] if is_labelled else group.create_dataset(dim, (size,), np.float32)
                scales[dim].make_scale(dim if is_labelled else _UNLABELLED_SCALE.format(size))
            if dim != name:
                dataset.dims[axis].attach_scale(scales[dim])
            dataset.dims[axis].label = dim


@contextlib.contextmanager
def _open_for_reading(path: Path) -> Iterator[h5py.File]:
    """Open a run file, and convert any read error inside the block to a one-sentence `RunFileError`.

    HDF5 reads from a Python stream, so it takes no lock and shares no state with the user's handles.
    """
    if path.is_dir():
        raise RunFileError(f"{path} is a directory, not a run file.")
    try:
        stream = path.open("rb")
    except OSError as error:
        raise RunFileError(f"Cannot read {path}: {error.strerror}.") from None
    with stream:
        signature = stream.read(len(HDF5_SIGNATURE))
        try:
            with h5py.File(stream, "r") as file:
                if str(file.attrs.get("format")) != FORMAT:
                    raise RunFileError(f"{path} is an HDF5 file, but not a run file of hwnoise.")
                if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
                    raise RunFileError(
                        f"{path} has the newer format {version}, but the latest supported format is "
                        f"{FORMAT_VERSION}; upgrade hwnoise."
                    )
                yield file
        except HwnoiseError:
            raise
        except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
            if not signature:
                diagnosis = "is empty, so it is not a run file"
            elif not HDF5_SIGNATURE.startswith(signature):
                diagnosis = "is not an HDF5 file, so it is not a run file"
            elif "truncated" in str(error) or path.stat().st_size < 2048:
                diagnosis = "is truncated, for example by an interrupted copy"
            else:
                diagnosis = f"is damaged ({' '.join(str(error).split())})"
            raise RunFileError(f"{path} {diagnosis}.") from error


def read_record(path: Path) -> Record:
    with _open_for_reading(path) as file:
        # Read the flags before the data, so that every block of a live file that is marked done is complete.
        done = file["log/done"][()].astype(bool)
        datasets = {name: file[name] for name in json.loads(file.attrs["arrays"])}
        device = dict(json.loads(file.attrs["device"]))
        labels = {name: _read_label(dataset) for name, dataset in datasets.items()}
        events = zip(file["log/event_time"][()].tolist(), file["log/event_text"][()], strict=True)
        return Record(
            kind=str(file.attrs["kind"]),
            key=int(file.attrs["key"]),
            settings=dict(json.loads(file.attrs["settings"])),
            device=device | {name: str(device[name]) for name in ("name", "origin")},
            arrays={name: _read_array(path, dataset, labels[name]) for name, dataset in datasets.items()},
            labels=labels,
            done=done,
            created=str(file.attrs["created"]),
            versions=dict(json.loads(file.attrs["versions"])),
            events=sorted((time, text.decode(errors="ignore")) for time, text in events if time > 0),
            event_count=int(file["log/event_count"][()]),
            path=path,
            updated=float(file["log/updated"][()]),
            stop_reason=file["log/stop_reason"][()].decode(errors="ignore"),
        )


def _read_label(dataset: h5py.Dataset) -> Label:
    dims, attributes = tuple(axis.label for axis in dataset.dims), dataset.attrs
    return Label(dims, str(attributes["units"]), str(attributes["long_name"]), attributes["role"] == "output")


def _read_array(path: Path, dataset: h5py.Dataset, label: Label) -> Array:
    dtype = np.dtype(bool) if "dtype" in dataset.attrs else dataset.dtype
    offset = dataset.id.get_offset()
    if dataset.nbytes > MAX_IN_MEMORY_BYTES and offset is not None and dtype.kind != "O":
        return map_array(path, offset, dataset.shape, dtype, label)
    check_memory(dataset.nbytes, f"{dataset.name} in {path}", "read it in slices with h5py")
    return np.array(dataset.asstr()[()], str) if dtype.kind == "O" else np.asarray(dataset[()], dtype)


def map_array(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], label: Label) -> Array:
    # Numba would recompile for a read-only input, so an input is mapped copy-on-write.
    return np.asarray(np.memmap(path, dtype, "r" if label.is_output else "c", offset, shape))


def read_offsets(path: Path, record: Record) -> dict[str, int]:
    """Return the byte offset of each dataset that a run writes to."""
    names = [*(name for name, label in record.labels.items() if label.is_output), *build_initial_log(0)]
    with _open_for_reading(path) as file:
        offsets = {name: _get_offset(file[name]) for name in names}
    if None in offsets.values():
        raise RunFileError(f"{path} was repacked by another program, so it can be read but not resumed.")
    return offsets


def _get_offset(dataset: h5py.Dataset) -> Any:
    """Return the dataset's byte offset, or None if its storage is not contiguous."""
    return dataset.id.get_offset() if dataset.size else 0
