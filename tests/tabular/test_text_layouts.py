import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import hwnoise as hw
from hwnoise.tabular import cells

ROWS = "0,0.5\n0,0.25\n1,1.5\n1,1.25\n"
VALUES = [0.5, 0.25, 1.5, 1.25]
YOKOGAWA = (
    '"Model","DLM"\n"TraceName","CH1 "\n"BlockSize",4\n"VUnit","A "\n"HResolution",1E-3\n"Date","1/2/03"\n\n'
)
LECROY = "LECROYWR,1,Waveform\nSegments,1500,SegmentSize,2\nSegment,TrigTime,TimeSinceSegment1\n"


def read_content(directory, content, name="table.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return hw.read_table(directory / name)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["µA", "°C", "W/cm²", "V"]),
    st.sampled_from([1, 2, 30, 4000]),
)
def test_encoding_does_not_change_the_table(tmp_path_factory, encoding, unit, repeat_count):
    text = f"drive,response ({unit})\n{ROWS * repeat_count}"
    table = read_content(tmp_path_factory.mktemp("table"), text.encode(encoding))
    assert table[f"response ({unit})"].tolist() == VALUES * repeat_count


@pytest.mark.parametrize(
    ("text", "column", "unit"),
    [
        ("drive,response\nV,dBm\ngenerator,meter\n" + ROWS, "response", "dBm"),
        ("drive,response\n\nV,dBm\ngenerator,meter\n" + ROWS, "response", "dBm"),
        ("drive,response\n\uff10,\uff10.\uff15\n" + ROWS[6:], "response", None),
        ("drive,response\nmA,mW/cm2\nrun 1,sample a\n" + ROWS, "response", "mW/cm2"),
        ("TraceName,CH1,CH2\nVUnit,V,A\nHUnit,s,s\n,0.5,1\n,0.25,1\n,1.5,1\n,1.25,1\n", "CH1", "V"),
        ("drive,response\n,mA\n" + ROWS, "response", "mA"),
        ("drive,response\n\0V,V\n\0" + ROWS + "\0" * 99, "response", "V"),
        ("P (dBm),P (dBm)\n" + ROWS, "P (dBm).1", "dBm"),
        ("Type,ANALOG\nVertical Units,A\nLabel,\nTIME,CH1\n" + ROWS, "CH1", "A"),
        (YOKOGAWA + ROWS, "CH1", "A"),
        (YOKOGAWA + ",0.5\n,0.25\n,1.5\n,1.25\n", "CH1", "A"),
        (LECROY + "#1,01-Jan-2020 00:00:00,0.5\n" * 1500 + "Time,Ampl\n" + ROWS, "Ampl", None),
        ("drive,response\n" + ROWS.replace("\n", ",7\n"), "response", None),
        ('"drive" "response"\n"1" 0 0.5\n"2" 0 0.25\n"3" 1 1.5\n"4" 1 1.25\n', "response", None),
    ],
    ids=range(14),
)
def test_values_and_unit_are_found(tmp_path, text, column, unit):
    table = read_content(tmp_path, text)
    assert (table[column].tolist(), table.attrs["units"].get(column)) == (VALUES, unit)


def test_settings_longer_than_the_default_head_are_not_data(tmp_path):
    table = read_content(tmp_path, "Gain,7\n" * 1500 + "drive,response\n" + ROWS * 500)
    assert table["response"].tolist() == VALUES * 500


def test_short_header_is_not_assigned_to_an_unnamed_index(tmp_path):
    table = read_content(tmp_path, "drive\tresponse\n1\t0\t0.5\n2\t0\t0.25\n3\t1\t1.5\n4\t1\t1.25\n")
    assert list(table) == ["column 1", "column 2", "column 3"]


def test_header_repeated_in_another_order_is_rejected(tmp_path):
    with pytest.raises(hw.InputError, match="line 6 repeats the header in another column order"):
        read_content(tmp_path, f"drive,response\n{ROWS}response,drive\n0.5,0\n")


def test_b1500_records_are_joined_by_column_name(tmp_path):
    settings_rows = "SetupTitle, read\n" + "TestParameter, Bias, 1, 2\n" * 50 + "Dimension1, 2, 2\n"
    first = "DataName, V1, I1\nDataValue, 0, 1E-6\nDataValue, 1, 2E-6\n"
    second = "DataName, I1, V1, R\nDataValue, 3E-6, 2, 9\n"
    table = read_content(tmp_path, settings_rows + first + settings_rows + second)
    assert table[["V1", "I1", "record"]].to_numpy().tolist() == [[0, 1e-6, 1], [1, 2e-6, 1], [2, 3e-6, 2]]
    np.testing.assert_array_equal(table["R"], [np.nan, np.nan, 9])


def test_tab_separated_text_with_the_suffix_xls(tmp_path):
    assert read_content(tmp_path, ("a,b\n" + ROWS).replace(",", "\t"), "a.xls")["b"].tolist() == VALUES


@pytest.mark.parametrize(
    "header",
    [
        "Bias,Current\nset by the SMU,top contact\nV,mA\n",
        "Bias,Current\nV,mA\nset by the SMU,top contact\n",
        "Sweep of a device,Run two\nV,mA\nBias,Current\n",
        "Operator,Jane\nBias,Current\nV,mA\n",
        "V,mA\nBias,Current\n",
    ],
)
def test_names_are_found_in_any_order_of_header_rows(tmp_path, header):
    table = read_content(tmp_path, header + ROWS)
    assert (table["Current"].tolist(), table.attrs["units"]) == (VALUES, {"Bias": "V", "Current": "mA"})


@pytest.mark.parametrize("title", ["Time trace, sample A", "Operator,Jane"])
def test_title_with_several_cells_is_not_a_short_header(tmp_path, title):
    table = read_content(tmp_path, f"{title}\n" + ROWS.replace("\n", ",7.5\n"))
    assert list(table) == ["column 1", "column 2", "column 3"]


def test_failed_first_reading_is_not_the_header(tmp_path):
    table = read_content(tmp_path, "a,b\nERR,ERR\n" + ROWS)
    assert table["b"].tolist() == VALUES
    assert table.attrs["remarks"] == ["Rows of text were dropped: 1, the first in line 2."]


def test_yokogawa_names_follow_reordered_columns(tmp_path):
    header = "CH2,TraceName,CH1\nA,VUnit,V\ns,HUnit,s\n1/2/03,Date,1/2/03\n\n"
    table = read_content(tmp_path, header + "".join(f"{x},{i}.5,7.5\n" for i, x in enumerate(VALUES)))
    assert table["CH2"].tolist() == VALUES
    assert table.attrs["units"] == {"CH2": "A", "Time": "s", "CH1": "V"}


def test_dash_in_a_row_of_units_is_dimensionless(tmp_path):
    table = read_content(tmp_path, "drive,response\n-,mV\n" + ROWS)
    assert (table["response"].tolist(), table.attrs["units"]) == (VALUES, {"response": "mV"})


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("019.,-+e '\u2212\uff11", max_size=9))
def test_is_number_agrees_with_parse_number(cell):
    assert cells.is_number(cell) == any(cells.parse_number(cell, mark) is not None for mark in ".,")
