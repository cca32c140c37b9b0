"""An estimate is displayed with the precision that its interval supports."""

import io
import math
import re
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

import hwnoise as hw
from hwnoise.core.intervals import Interval, format_percentages
from hwnoise.report.export import write_csv


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((0.31234, 0.18, 0.4567), "0.31 [0.18, 0.46]"),
        ((0.999912, 0.999901, 0.999923), "0.999912 [0.999901, 0.999923]"),
        ((1.016e-4, 9.864e-5, 1.05e-4), "1.016e-04 [9.86e-05, 1.050e-04]"),
        ((12345.6, 11000.2, 13690.9), "12300 [11000, 13700]"),
        ((2.468e9, 2.1e9, 2.9e9), "2.47e+09 [2.10e+09, 2.90e+09]"),
        ((-1e-4, -0.21, 0.21), "0.00 [-0.21, 0.21]"),
        ((0.012, 2e-5, 0.3), "0.01 [2e-05, 0.30]"),
        ((0.25, 0, 1), "0.25 [0, 1.00]"),
        ((1234.0, 812.0, math.inf), "1230 [810, inf]"),
        ((0.1 + 0.2, 0.3, 0.1 + 0.2), "0.3 [0.3, 0.3]"),
        ((0.123456, math.nan, math.nan), "0.1235 [nan, nan]"),
        ((math.inf, 5.0, math.inf), "inf [5, inf]"),
    ],
)
def test_an_interval_is_rounded_at_two_digits_of_its_half_width(numbers, expected):
    assert str(Interval(*numbers)) == expected


def test_percentages_are_rounded_alike():
    assert format_percentages(Interval(0.0123, -0.2, 0.22), is_signed=True) == ["+1%", "-20%", "+22%"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.floats(-1e3, 1e3), st.floats(1e-3, 1e3), st.floats(1e-3, 1e3), st.integers(-30, 30))
def test_rounding_is_small_against_the_interval_and_keeps_zero_outside(value, below, above, exponent):
    numbers = [number * 10.0**exponent for number in (value, value - below, value + above)]
    displayed = [float(text) for text in re.findall(r"[^][, ]+", str(Interval(*numbers)))]
    assert displayed == pytest.approx(numbers, rel=0, abs=0.053 * (numbers[2] - numbers[1]) / 2)
    assert displayed[1] <= displayed[0] <= displayed[2]
    assert displayed[1] > 0 or numbers[1] <= 0


def test_an_export_keeps_every_digit():
    run = hw.load_run(Path(__file__).parents[1] / "calibration/stored/loop_calibration.h5")
    write_csv(run, stream := io.StringIO())
    digits = repr(float(run.estimates["loop_gain"].value))
    assert digits in stream.getvalue()
    assert digits not in str(run)
