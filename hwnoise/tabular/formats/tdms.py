"""Reader of NI's TDMS files."""

from typing import IO

import numpy as np

from hwnoise.tabular.formats.named_arrays import ESCAPED_SLASH, NamedArrays, check_value_count


def read_tdms(stream: IO[bytes]) -> NamedArrays:
    """Return each channel as "group/channel", with NI's scaling applied and timestamps in elapsed seconds."""
    from nptdms import TdmsFile

    arrays = NamedArrays()
    channels = [channel for group in TdmsFile.read(stream).groups() for channel in group.channels()]
    check_value_count(sum(map(len, channels)))
    for channel in filter(len, channels):
        values, attributes = np.asarray(channel[:]), dict(channel.properties)
        if values.dtype.kind == "M":
            values, attributes = (values - values[0]) / np.timedelta64(1, "s"), {"units": "s"}
        # LabVIEW writes an increment of 1 for an array that has no timing.
        if attributes.get("wf_increment") == 1:
            del attributes["wf_increment"]
        # A slash in a channel name, as in Dev1/ai0, would be taken for a group separator.
        arrays.add_array(
            f"{channel.group_name}/{channel.name.replace('/', ESCAPED_SLASH)}", values, attributes
        )
    return arrays
