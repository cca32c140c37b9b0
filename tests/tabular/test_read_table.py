import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw


def read_text(directory, text, name="table.csv"):
    (directory / name).write_bytes(text.encode())
    return hw.read_table(directory / name)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.xlsx", "a.npz", "a.h5", "a.xls"])
def test_content_that_does_not_match_the_suffix_is_rejected(tmp_path, name):
    with pytest.raises(hw.InputError, match="Cannot read"):
        read_text(tmp_path, "drive,response\n0,1\n", name)


def test_workbook_with_two_tables_requires_sheet(tmp_path):
    table = pd.DataFrame({"drive": np.arange(30) / 4, "response": np.arange(30) / 8})
    with pd.ExcelWriter(tmp_path / "book.xlsx") as workbook:
        table.to_excel(workbook, sheet_name="one", index=False)
        table[:9].to_excel(workbook, sheet_name="two", index=False)
    with pytest.raises(hw.InputError, match="one, two all contain numbers"):
        hw.read_table(tmp_path / "book.xlsx")
    assert len(hw.read_table(tmp_path / "book.xlsx", sheet="two")) == 9


TEKTRONIX_TDS = (
    "Record Length,2.500000e+03,,  -0.001250000000,   0.08000,\n"
    "Sample Interval,1.000000e-06,,  -0.001249000000,   0.16000,\n"
    "Trigger Point,1.250000000000e+03,,  -0.001248000000,   0.24000,\n"
    ",,,  -0.001247000000,   0.32000,\n"
    "Source,CH1,,  -0.001246000000,   0.40000,\n"
    "Firmware Version,FV:v22.01,,  -0.001245000000,   0.48000,\n"
) + "".join(f",,,  -0.00124{4 - k}000000,   {0.56 + 0.08 * k:.5f},\n" for k in range(5))
TEKTRONIX_MSO = (
    "Model,MSO3012\nFirmware Version,2.40\n\nWaveform Type,ANALOG,\nHorizontal Scale,4e-06,\n"
    "Sample Interval,4e-09,\nRecord Length,10000,\nProbe Attenuation,10,10\nVertical Offset,0,0\n"
    "Vertical Scale,1,0.5\n,,\nLabel,,\nTIME,CH1,CH2\n-2.0e-05,0.04,1\n-1.9996e-05,-0.04,2\n-1.9992e-05,0,3\n"
)
KEITHLEY = (
    "Style,Standard\nAppend Mode,1\nFill Mode,1\nCapacity,100000\nCount,3\nBase Time Seconds,1600000000\n"
    "Index,Reading,Unit,Range Digits,Value,Unit,Source Limit,Date,Time,Fractional Seconds\n"
) + "".join(
    f"{k + 7},{k}.5e-06,Amp DC,0.00001,0.{k},Volt DC,F,09/13/2020,12:26:40,.6283{k}\n" for k in range(3)
)
LABVIEW_SEGMENT = (
    "Channels\t1\t\nSamples\t3\t\nX0\t0,0E+0\t\nDelta_X\t5,0E-3\t\n"
    "***End_of_Header***\nX_Value\tLight\tComment\n"
)
LABVIEW = (
    "LabVIEW Measurement\t\n"
    + f"{LABVIEW_SEGMENT}\t0,5\n\t0,25\n\t0,75\n\n{LABVIEW_SEGMENT}\t1,5\n\t1,25\n\t1,75\n"
)


@pytest.mark.parametrize(
    ("text", "column", "values", "interval"),
    [
        (TEKTRONIX_TDS, "column 5", 0.08 * np.arange(1, 12), 1e-6),
        (TEKTRONIX_MSO, "CH2", [1, 2, 3], 4e-9),
        (KEITHLEY, "Reading", [0.5e-6, 1.5e-6, 2.5e-6], None),
        (LABVIEW, "Light", [0.5, 0.25, 0.75, 1.5, 1.25, 1.75], 5e-3),
        (
            ",CH1,\nSecond,Volt,\n0.0,4.4, \n1e-6,4.3, \n2e-6,, \n3e-6,4.1, \n",
            "CH1",
            [4.4, 4.3, np.nan, 4.1],
            None,
        ),
        ("a,b\n1,2\nlink lost\n3,4\n5,6\n7,8\n", "b", [2, 4, 6, 8], None),
        ("start,stop\n0,9\n\na,b\n3,4\n5,6\n7,8\n", "b", [4, 6, 8], None),
        ("time,1,2\n0,5,6\n1,7,8\n2,9,10\n", "2", [6, 8, 10], None),
        ("Power\n0,914\n0,537\n1,5\n", "Power", [0.914, 0.537, 1.5], None),
        ("0.5 1.5\n0.6   1.7\n 0.7 1.9\n", "column 2", [1.5, 1.7, 1.9], None),
        ("a;count\n0,5;1.234.567\n1,5;2.000\n2,5;12\n", "count", [1234567, 2000, 12], None),
    ],
)
def test_instrument_layouts_are_detected(tmp_path, text, column, values, interval):
    table = read_text(tmp_path, text)
    assert table[column].to_numpy() == pytest.approx(values, nan_ok=True)
    assert table.attrs["sample_interval"] == interval


@given(
    st.lists(st.tuples(*[st.floats(-1e9, 1e9, allow_subnormal=False)] * 2), min_size=1, max_size=12),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ","), ("\t", "."), (" ", "."), ("|", ".")]),
    st.lists(st.sampled_from(["", "Bench 3", "Operator: A; B, C", "2024-05-01 12:00"]), max_size=3),
)
def test_pandas_csv_round_trips(tmp_path_factory, values, separators, titles):
    frame = pd.DataFrame(values, columns=["left", "right"])
    text = frame.to_csv(index=False, sep=separators[0], decimal=separators[1], float_format="%.9e")
    table = read_text(tmp_path_factory.mktemp("table"), "\n".join([*titles, text]))
    assert list(table) == ["left", "right"]
    assert table.to_numpy() == pytest.approx(frame.to_numpy(), rel=1e-8)


@given(st.text('0123456789.,;-e\t\n\r "aV#()', max_size=80))
def test_arbitrary_text_gives_a_table_or_an_input_error(tmp_path_factory, text):
    try:
        table = read_text(tmp_path_factory.mktemp("table"), text)
    except hw.InputError as error:
        message = str(error)
    else:
        message = (
            "Cannot read" if len(table.select_dtypes("number").dropna(how="all")) == len(table) > 0 else ""
        )
    assert message.startswith("Cannot read")
    assert "corrupt" not in message
