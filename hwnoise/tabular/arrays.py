"""`read_arrays`: the numeric arrays of a binary file, with their shapes."""

import contextlib
import gzip
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import IO, cast

from hwnoise.core.errors import InputError
from hwnoise.tabular.formats import hdf5, matlab, numpy_files, tdms, tiff, waveforms
from hwnoise.tabular.formats.detection import HEAD_BYTES, detect_format
from hwnoise.tabular.formats.named_arrays import NamedArrays

type FilePath = str | PathLike[str]

TABLE_FORMATS = ("text", "XLSX", "XLS")
"""The formats that hold a table of cells instead of named arrays."""
_READERS = {
    "NPY": numpy_files.read_npy,
    "NPZ": numpy_files.read_npz,
    "HDF5": hdf5.read_hdf5,
    "netCDF": hdf5.read_netcdf3,
    "MATLAB": matlab.read_matlab,
    "MATLAB 7.3": matlab.read_matlab_hdf5,
    "TDMS": tdms.read_tdms,
    "TIFF": tiff.read_tiff,
    "waveform": waveforms.read_waveform,
}


def read_arrays(path: FilePath) -> NamedArrays:
    """Return the numeric arrays of a binary file by name, with their shapes and in physical units.

    Parameters
    ----------
    path : str or path-like
        An NPY, NPZ, HDF5, netCDF, MATLAB, TDMS, TIFF or oscilloscope waveform file.

    Returns
    -------
    NamedArrays
        A dict of arrays that also has `units`, `dims` and `sample_interval` (s). Stored scale factors are
        applied and fill values are NaN; other arrays keep their data type. An array in a group or a struct
        has its base name if that is unique, and otherwise a path such as "run1/response". The array of an NPY
        file is called "values", and that of a TIFF file "intensity".

    Raises
    ------
    InputError
        If the file is corrupt, is text or a workbook (use `read_table`), or has no real numeric array.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> np.savez("run.npz", states=np.zeros((3, 100, 8)))
    >>> hw.read_arrays("run.npz")["states"].shape
    (3, 100, 8)
    """
    with open_data_file(path) as (stream, file_format):
        if file_format in TABLE_FORMATS:
            raise InputError(f"it is a table ({file_format}), not a file of arrays; use read_table")
        return parse_arrays(stream, file_format)


def is_array_file(path: FilePath) -> bool:
    """Return whether `read_arrays` applies to the file, which is otherwise text or a workbook."""
    with open_data_file(path) as (_, file_format):
        return file_format not in TABLE_FORMATS


def parse_arrays(stream: IO[bytes], file_format: str) -> NamedArrays:
    if not (arrays := _READERS[file_format](stream).shorten_names()):
        raise InputError(arrays.describe_unreadable() or "it contains no numeric array")
    return arrays


@contextlib.contextmanager
def open_data_file(path: FilePath) -> Iterator[tuple[IO[bytes], str]]:
    """Yield the decompressed stream and the format of a file, and name the file in any error."""
    path, file_format = Path(path).expanduser(), "gzip"
    is_gzip = path.suffix.lower() == ".gz"
    try:
        with cast(IO[bytes], gzip.open(path) if is_gzip else path.open("rb")) as stream:
            suffix = (path.with_suffix("") if is_gzip else path).suffix.lower()
            file_format = detect_format(stream.read(HEAD_BYTES), suffix)
            stream.seek(0)
            yield stream, file_format
    except InputError as error:
        raise InputError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None
    except MemoryError:
        raise InputError(f"Cannot read {path}: it does not fit in the available memory.") from None
    # The parsing libraries share no exception type, and several raise a bare Exception.
    except Exception as error:
        reason = (
            getattr(error, "strerror", None) or f"it is corrupt, or is not a {file_format} file ({error})"
        )
        raise InputError(f"Cannot read {path}: {reason}.") from error
