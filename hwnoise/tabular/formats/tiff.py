"""Reader of TIFF images and stacks."""

from typing import IO

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.tabular.formats.named_arrays import NamedArrays, check_value_count


def read_tiff(stream: IO[bytes]) -> NamedArrays:
    """Return all frames as the array "intensity", [frame, row, column], with a last axis for any colours."""
    import tifffile

    with tifffile.TiffFile(stream, name="stack.tif") as file:
        check_value_count(sum(series.size for series in file.series))
        stacks = []
        # A stack that was written frame by frame has one series for each frame.
        for series in file.series:
            try:
                values = series.asarray()
            except (ValueError, ImportError) as error:
                if "imagecodecs" not in str(error):
                    raise
                raise InputError(f"{error}; install that package, or save it uncompressed") from None
            # tifffile stores 3 or 4 grey frames as colour planes, so only interleaved samples are colours.
            frame_ndim = 3 if series.axes.endswith("YXS") else 2
            stacks.append(values.reshape(-1, *values.shape[-frame_ndim:]))
    if len(shapes := {stack.shape[1:] for stack in stacks}) != 1:
        raise InputError(f"its frames must have one shape, but have {sorted(shapes)}")
    arrays, values = NamedArrays(), stacks[0] if len(stacks) == 1 else np.concatenate(stacks)
    arrays.add_array("intensity", values, dims=("frame", "row", "column", "colour")[: values.ndim])
    return arrays
