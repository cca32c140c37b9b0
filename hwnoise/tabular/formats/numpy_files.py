"""Readers of NumPy's NPY and NPZ files."""

import zipfile
from typing import IO

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.tabular.formats.named_arrays import ESCAPED_SLASH, MAX_CELLS, NamedArrays

_MAX_UNCOMPRESSED_BYTES = 8 * MAX_CELLS
_PICKLE_REASON = (
    "holds pickled Python objects, which are unsafe to load; save numeric arrays with numpy.savez"
)


def check_archive_size(stream: IO[bytes]) -> None:
    with zipfile.ZipFile(stream) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNCOMPRESSED_BYTES:
            raise InputError(f"its uncompressed size exceeds {_MAX_UNCOMPRESSED_BYTES / 1e9:g} GB")
    stream.seek(0)


def read_npz(stream: IO[bytes]) -> NamedArrays:
    check_archive_size(stream)
    arrays = NamedArrays()
    with np.load(stream, allow_pickle=False) as archive:
        for name in archive:
            try:
                arrays.add_array(name.replace("/", ESCAPED_SLASH), np.asarray(archive[name]))
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                arrays.unreadable[name] = _PICKLE_REASON
    return arrays


def read_npy(stream: IO[bytes]) -> NamedArrays:
    arrays = NamedArrays()
    try:
        arrays.add_array("values", np.lib.format.read_array(stream, allow_pickle=False))
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(f"it {_PICKLE_REASON}") from None
    return arrays
