"""Readers of oscilloscope waveform files, on the parsers of RigolWFM.

Its `Wfm` class assumes volts, rounds to float32, and omits or rejects segments. LeCroy, Tektronix and
Keysight files are therefore scaled here, from the fields that its generated parsers return.
"""

import contextlib
import io
import re
import tempfile
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.tabular.formats.detection import HEAD_BYTES
from hwnoise.tabular.formats.named_arrays import ESCAPED_SLASH, NamedArrays, decode_text

_KEYSIGHT_UNITS = {1: "V", 2: "s", 4: "A", 5: "dB", 6: "Hz"}
_KEYSIGHT_BUFFER_SUFFIXES = {1: "", 2: " max", 3: " min"}
_TEKTRONIX_TYPES = ("i2", "i4", "u4", "u8", "f4", "f8", "u1", "i1")
_LECROY_PAIRED_RECORDS = ("complex", "extrema", "peak_detect")


def read_waveform(stream: IO[bytes]) -> NamedArrays:
    """Return the time axis and each analog channel, as [time] or, with several segments, [segment, time]."""
    content = stream.read()
    head = content[:HEAD_BYTES]
    if re.match(rb"AG\d\d", head):
        return _read_keysight(content)
    if head[2:7] == b":WFM#":
        return _read_tektronix_wfm(content)
    if head.startswith(b":") and b":CURV" in head:
        return _read_tektronix_isf(content)
    if b"WAVEDESC" in head[:64] and b"LECROY_1_0" not in head[:96]:
        return _read_lecroy(content[head.index(b"WAVEDESC") :])
    if isinstance(stream, io.BufferedReader):
        return _read_other_vendor(stream.name)
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "waveform")).write_bytes(content)
        return _read_other_vendor(str(path))


def _parse_structure(module_name: str, content: bytes) -> Any:
    """Parse `content` with a generated parser, whose class is named after its module."""
    module = import_module(f"RigolWFM.{module_name}")
    return getattr(module, module_name.title().replace("_", "")).from_bytes(content)


def _add_channel(arrays: NamedArrays, name: str, values: Array, unit: str, is_envelope: bool = False) -> None:
    """Add values[segment, time]. An envelope alternates minima and maxima, which are not readings."""
    parts = {f"{name} min": values[:, ::2], f"{name} max": values[:, 1::2]} if is_envelope else {name: values}
    for key, part in parts.items():
        dims = ("segment", "time") if len(part) > 1 else ("time",)
        arrays.add_array(
            key.replace("/", ESCAPED_SLASH), part if len(part) > 1 else part[0], {"units": unit}, dims
        )


def _read_lecroy(content: bytes) -> NamedArrays:
    order, order_name = ("<", "le") if content[34] else (">", "be")
    file = _parse_structure(f"lecroy_2_3_{order_name}_trc", content)
    header, arrays = file.wavedesc, NamedArrays()
    if (record_type := getattr(header.record_type, "name", "")) in _LECROY_PAIRED_RECORDS:
        raise InputError(f"its record type is {record_type}; save a trace of single samples")
    codes: Array = np.frombuffer(file.wave_array_1, order + ("i2" if header.is_16bit else "i1"))
    codes, first = codes[: header.wave_array_count].reshape(max(header.subarray_count, 1), -1), 0
    # A stopped roll-mode or interleaved acquisition is padded outside its valid range.
    if len(codes) == 1 and 0 <= header.first_valid_pnt < header.last_valid_pnt:
        codes = codes[:, (first := header.first_valid_pnt) : header.last_valid_pnt + 1]
    interval = float(f"{header.horiz_interval:.7g}")  # stored as float32
    x_unit = decode_text(header.hor_unit)
    arrays.add_axis(header.horiz_offset + first * interval, interval, codes.shape[1], x_unit)
    name = f"CH{header.wave_source + 1}" if header.wave_source < 8 else "trace"
    values = codes * float(header.vertical_gain) - header.vertical_offset
    _add_channel(arrays, name, values, decode_text(header.vert_unit) or "V")
    return arrays


def _read_tektronix_wfm(content: bytes) -> NamedArrays:
    order, order_name = ("<", "le") if content[0] == 0x0F else (">", "be")
    file = _parse_structure(
        f"tektronix_wfm_00{1 if content[7:10] == b'001' else 2}_{order_name}_wfm", content
    )
    header, info, arrays = file.wfm_header, file.static_file_info, NamedArrays()
    x_axis, y_axis, curve = header.imp_dim1, header.exp_dim1, header.curve
    if header.data_type > 2 or b"IQ_centerFrequency" in content[-HEAD_BYTES:]:
        raise InputError("it holds a digital, complex (IQ) or histogram waveform; save an analog channel")
    frame_count, frame_bytes = info.n_fast_frames_minus_1 + 1, curve.end_of_curve_buffer_offset
    buffer = np.frombuffer(content, np.uint8, frame_count * frame_bytes, info.byte_offset_to_curve_buffer)
    # Each frame has extra samples at both ends, for interpolation on the screen.
    frames = buffer.reshape(frame_count, -1)[
        :, curve.data_start_offset : curve.postcharge_start_offset or None
    ]
    # The last frame may be the average or the envelope of the others.
    frames = frames[:-1] if frame_count > 1 and getattr(header, "summary_frame_type", 0) else frames
    codes = np.ascontiguousarray(frames).view(order + _TEKTRONIX_TYPES[y_axis.format])
    stride = 2 if y_axis.storage_type == 1 else 1
    x_unit = decode_text(x_axis.units)
    arrays.add_axis(x_axis.dim_offset, x_axis.dim_scale * stride, codes.shape[1] // stride, x_unit)
    values = codes.astype(float) * y_axis.dim_scale + y_axis.dim_offset
    name = decode_text(info.waveform_label) or "waveform"
    _add_channel(arrays, name, values, decode_text(y_axis.units) or "V", stride == 2)
    return arrays


def _read_tektronix_isf(content: bytes) -> NamedArrays:
    """Read each preamble and curve; a file of all channels is their concatenation."""
    arrays = NamedArrays()
    while b":CURV" in content[:HEAD_BYTES]:
        file = _parse_structure("tektronix_internal_isf", content)
        byte_count = int(file.byte_count_str)
        curve, content = file.curve_data[:byte_count], file.curve_data[byte_count:]
        if len(curve) < byte_count:
            raise InputError(f"it is truncated after {len(curve):,} of {byte_count:,} bytes of samples")
        # Keywords have a long and a short form, such as YMULT and YMU, or BYT_NR and BYT_N.
        pairs = re.findall(r'\b(?!PT_OR)(\w{3}_\w|\w\w_\w|\w{3})\w* +("[^"]*"|[^;]*)', file.header_text)
        fields = {key.upper(): value.strip('" ') for key, value in pairs}
        kind = {"RI": "i", "RP": "u", "FP": "f"}[fields.get("BN_F", "RI")]
        order = "<" if fields.get("BYT_O") == "LSB" else ">"
        codes = np.frombuffer(curve, f"{order}{kind}{fields['BYT_N']}").astype(float)
        values = (codes - float(fields.get("YOF", 0))) * float(fields["YMU"]) + float(fields.get("YZE", 0))
        interval, stride = float(fields["XIN"]), 2 if fields.get("PT_F") == "ENV" else 1
        start = float(fields.get("XZE", 0)) - interval * float(fields.get("PT_O", 0))
        if not arrays:
            arrays.add_axis(start, interval * stride, len(codes) // stride, fields.get("XUN", "s"))
        name = fields.get("WFI", "").split(",")[0].upper()
        name = name if name and name not in arrays else f"waveform {len(arrays)}"
        _add_channel(arrays, name, values[None], fields.get("YUN", "V"), stride == 2)
    return arrays


def _read_keysight(content: bytes) -> NamedArrays:
    segments, headers, arrays = defaultdict(list), {}, NamedArrays()
    for number, waveform in enumerate(_parse_structure("agilent_agxx_bin", content).waveforms, 1):
        header = waveform.wfm_header
        label = header.waveform_label.strip() or str(1 if header.segment_index else number)
        for buffer in waveform.buffers:
            if (suffix := _KEYSIGHT_BUFFER_SUFFIXES.get(buffer.data_header.buffer_type)) is not None:
                headers[name := "CH" * label.isdigit() + label + suffix] = header
                segments[name].append(np.frombuffer(buffer.data_raw, "<f4", header.n_pts))
    for name, header in headers.items():
        if not arrays:
            x_unit = _KEYSIGHT_UNITS.get(header.x_units, "s")
            arrays.add_axis(header.x_origin, header.x_increment, header.n_pts, x_unit)
        _add_channel(arrays, name, np.array(segments[name], float), _KEYSIGHT_UNITS.get(header.y_units, ""))
    return arrays


def _read_other_vendor(path: str) -> NamedArrays:
    """Read a Rigol, Siglent, Rohde & Schwarz or Yokogawa file."""
    from RigolWFM import wfm

    try:
        model = wfm.detect_model(path)
    except wfm.Parse_WFM_Error:
        raise InputError("it is not a waveform file of a supported oscilloscope; export it as CSV") from None
    # The library prints a notice if no channel is enabled, which becomes an error here.
    with contextlib.redirect_stderr(io.StringIO()):
        channels = wfm.Wfm.from_file(path, model).channels
    arrays = NamedArrays()
    for channel in channels:
        if channel.volts is not None and len(times := channel.times) > 1:
            if not arrays:
                arrays.add_axis(times[0], (times[-1] - times[0]) / (len(times) - 1), len(times), "s")
            unit = {"v": "V", "a": "A", "w": "W"}.get(getattr(channel.unit, "name", "").lower(), "")
            _add_channel(arrays, channel.name.replace("CH ", "CH"), channel.volts[None], unit)
    return arrays
