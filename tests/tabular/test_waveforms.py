"""The files are packed here at the byte offsets of each format, independently of the parsers."""

import struct

import numpy as np
import pytest

import hwnoise as hw

CODES = np.array([[1, -2, 300, 4], [5, 6, -7, 0x0D0A]])


def pack_fields(size, order, *fields):
    content = bytearray(size)
    for offset, code, *values in fields:
        struct.pack_into(order + code, content, offset, *values)
    return bytes(content)


def read_content(directory, name, content):
    (directory / name).write_bytes(content)
    return hw.read_table(directory / name)


@pytest.mark.parametrize("order", "<>")
def test_lecroy_sequence_in_amperes(tmp_path, order):
    header = pack_fields(
        346 + 32,
        order,
        (0, "16s16shhi", b"WAVEDESC", b"LECROY_2_3", 1, order == "<", 346),
        (48, "i", 32),
        (60, "i", 16),
        (116, "i", 8),
        (144, "i", 2),
        (156, "ff", 0.25, 2.0),
        (176, "fd", 1e-9, -2e-9),
        (196, "48s48s", b"A", b"S"),
        (344, "h", 2),
    )
    table = read_content(tmp_path, "a.trc", b"#9000000394" + header + CODES.astype(f"{order}i2").tobytes())
    assert table["CH3"].tolist() == list(CODES.ravel() / 4 - 2)
    assert table["time"].tolist() == pytest.approx([-2e-9, -1e-9, 0, 1e-9] * 2, abs=1e-15)
    assert (table.attrs["units"]["CH3"], table.attrs["sample_interval"]) == ("A", 1e-9)


@pytest.mark.parametrize("summary_type", [0, 1])
def test_tektronix_fast_frames_without_padding_or_summary(tmp_path, summary_type):
    frames = np.pad(np.vstack([CODES, CODES[:1]]), ((0, 0), (2, 1)), constant_values=99).astype("<i2")
    header = pack_fields(
        838 + 2 * 54,
        "<",
        (0, "H8s", 0x0F0F, b":WFM#003"),
        (15, "Bi", 2, 838 + 2 * 54),
        (72, "I", 2),
        (122, "i", 2),
        (154, "H", summary_type),
        (168, "ddI20s", 0.5, 1.0, 0, b"W"),
        (488, "ddI20s", 1e-6, -1e-6, 7, b"s"),
        (818, "5I", 0, 4, 12, 14, 14),
    )
    table = read_content(tmp_path, "a.wfm", header + frames.tobytes() + bytes(8))
    assert table["waveform"].tolist() == list(frames[: 3 - summary_type, 2:6].ravel() / 2 + 1)
    assert table["time"][:5].tolist() == pytest.approx([-1e-6, 0, 1e-6, 2e-6, -1e-6], abs=1e-12)
    assert table.attrs["units"]["waveform"] == "W"


def test_tektronix_isf_with_short_keywords_and_two_channels(tmp_path):
    preamble = ':WFMP:BYT_N 2;BN_F {};BYT_O MSB;WFI "Ch{}, DC coupling";XUN "s";XIN 1E-3;XZE 1;PT_O 2;'
    scaling = 'PT_OR LINEAR;YUN "A";YMU 0.5;YOF 10;YZE 3;:CURV #18'
    content = b"".join(
        (preamble.format(kind, number) + scaling).encode() + codes.astype(">i2").tobytes()
        for number, (kind, codes) in enumerate(zip(["RP", "RI"], CODES, strict=True), 1)
    )
    table = read_content(tmp_path, "a.isf", content)
    assert table["CH1"].tolist() == list((CODES[0] % 2**16 - 10) / 2 + 3)
    assert table["CH2"].tolist() == list((CODES[1] - 10) / 2 + 3)
    assert table["time"].tolist() == pytest.approx([0.998, 0.999, 1, 1.001])
    assert table.attrs["units"]["CH2"] == "A"


def test_keysight_segments_of_two_channels(tmp_path):
    content = b"AG10" + struct.pack("<II", 0, 4)
    for label, sign in ((b"1", 1), (b"2", -1)):
        for number, codes in enumerate(CODES, 1):
            fields = (0, "4I", 140, 1, 1, 4), (32, "ddII", 1e-6, 0, 2, 1), (112, "16sdI", label, 0.1, number)
            content += pack_fields(140, "<", *fields) + struct.pack("<IHHI4f", 12, 1, 4, 16, *sign * codes)
    table = read_content(tmp_path, "a.bin", content)
    assert table["CH1"].tolist() == (-table["CH2"]).tolist() == list(CODES.flat)
    assert table["segment"].tolist() == [0] * 4 + [1] * 4


def test_rigol_binary_waveform(tmp_path):
    fields = (0, "4I", 140, 1, 1, 4), (32, "ddII", 1e-6, 0, 2, 1), (88, "24s16s", b"MSO5104:X", b"CH1")
    body = pack_fields(140, "<", *fields) + struct.pack("<IHHI4f", 12, 1, 4, 16, *CODES[0])
    table = read_content(tmp_path, "a.bin", b"RG01" + struct.pack("<II", 12 + len(body), 1) + body)
    assert table["CH1"].tolist() == list(CODES[0])
    assert (table.attrs["units"]["CH1"], table.attrs["sample_interval"]) == ("V", pytest.approx(1e-6))


def test_unknown_waveform_is_rejected(tmp_path):
    with pytest.raises(hw.InputError, match="not a waveform file of a supported oscilloscope"):
        read_content(tmp_path, "a.bin", b"\x07" * 100)
