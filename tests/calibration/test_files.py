import gzip
import logging

import h5py
import numpy as np
import pandas as pd
import pytest

import hwnoise as hw
from hwnoise.calibration.acquisition.captures import parse_drives
from hwnoise.calibration.calibrate_file import calibrate_file


@pytest.fixture
def table(readings):
    drive, response = readings(np.linspace(0, 1, 5), 60)
    return pd.DataFrame({"drive": drive, "response": response.round(6)})


@pytest.fixture
def expected(table):
    return hw.fit_noise(table["drive"], table["response"])


def assert_same_fit(fit, other):
    assert [*vars(fit.d_a).values(), *vars(fit.d_m).values()] == pytest.approx(
        [*vars(other.d_a).values(), *vars(other.d_m).values()], rel=1e-6
    )


def write_file(tmp_path, text, name="table.csv"):
    path = tmp_path / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def format_rows(table, **options):
    return table.to_csv(index=False, header=False, lineterminator="\n", **options)


TEXT_VARIANTS = {
    "semicolons and decimal commas": lambda t: "drive;response\n" + format_rows(t, sep=";", decimal=","),
    "quoted decimal commas": lambda t: "drive,response\n" + format_rows(t, decimal=","),
    "a BOM and CR LF": lambda t: ("\ufeffdrive,response\n" + format_rows(t)).replace("\n", "\r\n"),
    "tabs, capitals and units": lambda t: " DRIVE (V)\tResponse [V] \n" + format_rows(t, sep="\t"),
    "units after a slash": lambda t: "Drive / V,response_V\n" + format_rows(t),
    "a row of units": lambda t: "drive,response\nV,mV\n" + format_rows(t),
    "title and empty rows": lambda t: (
        "Run 7, bench 2\nGain,10\n\n,\ndrive,response\n\n" + format_rows(t).replace("\n", "\n\n", 9)
    ),
    "numpy.savetxt": lambda t: "# drive response\n" + format_rows(t, sep=" "),
    "a pandas index": lambda t: t.to_csv(),
    "trailing commas and a footer": lambda t: (
        "drive,response,\n" + format_rows(t).replace("\n", ",\n") + "Total,3.5\nEnd\n"
    ),
    "a repeated header": lambda t: "".join(
        "drive,response\n" + format_rows(part) for part in (t[:70], t[70:])
    ),
    "each drive stated once": lambda t: t.assign(drive=t["drive"].drop_duplicates()).to_csv(index=False),
    "annotations right of the table": lambda t: (
        "drive,response\n" + format_rows(t).replace("\n", ",,gain,10\n", 1)
    ),
    "a row of readings per level": lambda t: (
        t.assign(n=[f"reading {k % 60:02}" for k in t.index])
        .pivot(index="drive", columns="n", values="response")
        .to_csv()
    ),
    "a text column called output": lambda t: "drive,Reading,Output\n" + format_rows(t).replace("\n", ",T\n"),
    "typographic minus signs": lambda t: "drive,response\n" + format_rows(t).replace("-", "\u2212"),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variants_give_the_same_fit(tmp_path, table, expected, variant):
    assert_same_fit(calibrate_file(write_file(tmp_path, TEXT_VARIANTS[variant](table))), expected)


@pytest.mark.parametrize("suffix", ["csv.gz", "xlsx", "npz", "npz.gz", "h5", "matrix.npz", "transposed.h5"])
def test_every_container_gives_the_same_fit(tmp_path, table, expected, suffix):
    path = tmp_path / f"readings.{suffix.removesuffix('.gz')}"
    drives, matrix = np.linspace(0, 1, 5), table["response"].to_numpy().reshape(5, -1)
    if suffix == "xlsx":
        table.to_excel(path, index=False, startrow=2, startcol=1)
    elif suffix.endswith("h5"):
        with h5py.File(path, "w") as file:
            file["data/drive"], file["data/response"] = (
                (drives, matrix.T) if "transposed" in suffix else table.T.to_numpy()
            )
            file["gain"] = 3.0
    elif "npz" in suffix:
        np.savez(path, **{"drive": drives, "response": matrix} if "matrix" in suffix else table)
    else:
        table.to_csv(path, index=False)
    if suffix.endswith(".gz"):
        path = write_file(tmp_path, gzip.compress(path.read_bytes()), f"{path.name}.gz")
    assert_same_fit(calibrate_file(path), expected)


@pytest.mark.parametrize(
    ("header", "statistic", "factor"),
    [
        ("drive,mean,variance,count", "var", 1),
        ("Bias (V),Mean response (V),Std. dev. (mV),Number of readings", "std", 1e3),
        ("drive,y_avg [V],y_var [mV^2],n_samples", "var", 1e6),
        ("drive,mean counts,std error,N", "sem", 1),
        ("drive   mean   std dev   count", "std", 1),
    ],
)
def test_one_row_per_level(tmp_path, table, expected, header, statistic, factor):
    levels = table.groupby("drive")["response"].agg(["mean", statistic, "count"]) * [1, factor, 1]
    text = format_rows(levels.reset_index(), sep="," if "," in header else " ")
    fit = calibrate_file(write_file(tmp_path, f"{header}\n{text}"))
    assert (fit.d_a.value, fit.d_m.value) == pytest.approx((expected.d_a.value, expected.d_m.value), rel=0.02)


@pytest.mark.parametrize(
    ("names", "drives"),
    [
        ("run_-0.5V run_0V run_0p5V", [-0.5, 0, 0.5]),
        ("a1_m500mv a2_0mv a3_500mv", [-0.5, 0, 0.5]),
        ("I_1e-04A I_2e-03A I_5pA", [1e-4, 2e-3, 5e-12]),
        ("drive0 drive1 drive2", [0, 1, 2]),
        ("run-0.5V run0V run0.5V", None),
        ("0_0V 0_5V 1_0V", None),
        ("0V0 0V5 1V0", None),
        ("0.5V 1.5mA 2V", None),
        ("t_1200 t_1215 t_1240", None),
    ],
)
def test_drives_are_parsed_only_from_unambiguous_names(names, drives):
    parsed = parse_drives(names.split(), may_be_numbered=True)
    assert (parsed and parsed[0]) == (drives and pytest.approx(drives, abs=0))


@pytest.mark.parametrize("token", ["∞", "-Infinity", "OVERLOAD"])
def test_overload_token_excludes_its_level(tmp_path, table, token):
    fit = calibrate_file(write_file(tmp_path, f"drive,response\n{format_rows(table)}1,{token}\n"))
    assert fit.neurons.levels.used.tolist() == [True] * 4 + [False]


def test_decibels_and_ohms_are_linearized(tmp_path, table):
    logged = table.assign(response=10 * np.log10(table["response"] + 0.1))
    fit = calibrate_file(write_file(tmp_path, "drive,response (dBm)\n" + format_rows(logged)), dark=-10)
    assert_same_fit(fit, hw.fit_noise(table["drive"], table["response"], dark=0))
    cells = calibrate_file(
        write_file(tmp_path, "Target (kOhm),R (kOhm)\n" + "10,10\n20,20\n" * 8 + "10,5\n20,20\n")
    )
    assert (cells.synapses.scale.gain, cells.synapses.scale.unit) == (pytest.approx(1e-4), "S")
    assert cells.synapses.mean[0] == pytest.approx([0, 1 / 9])


def test_interval_comes_only_from_increasing_timestamps(tmp_path, table):
    logged = table.assign(T=25 + np.sin(table.index), **{"exposure time": 5, "TIME (S)": table.index // 4})
    fit = calibrate_file(write_file(tmp_path, logged.to_csv(index=False)))
    assert fit.build_twin().neurons.step_time == pytest.approx(0.25, rel=0.02)


def test_one_capture_per_level(tmp_path, table, expected):
    captures = {
        drive: "x-axis,1\nsecond,Volt\n" + "".join(f"{k}E-06,{y}\n" for k, y in enumerate(part["response"]))
        for drive, part in table.groupby("drive")
    }
    named_paths = [
        write_file(tmp_path, text, f"run3_{1000 * drive:.0f}mV.csv") for drive, text in captures.items()
    ]
    fit = calibrate_file(named_paths)
    assert_same_fit(fit, expected)
    assert (fit.build_twin().neurons.step_time, fit.build_twin().response_scale.unit) == (1e-6, "V")
    numbered_paths = [
        write_file(tmp_path, text, f"scope_{k}.csv") for k, text in enumerate(captures.values())
    ]
    with pytest.raises(hw.InputError, match="--drives"):
        calibrate_file(numbered_paths)
    assert_same_fit(calibrate_file(numbered_paths, drives=list(captures)), expected)
    wide = pd.DataFrame({f"{drive} V": part["response"].to_numpy() for drive, part in table.groupby("drive")})
    fit = calibrate_file(write_file(tmp_path, wide.to_csv(index=False)))
    assert_same_fit(fit, expected)
    assert (fit.build_twin().drive_scale.unit, fit.build_twin().response_scale.unit) == ("V", "1")
    with pytest.raises(hw.InputError, match="is listed 2 times"):
        calibrate_file([*named_paths, named_paths[0]])


def test_dropped_rows_are_reported_in_log_and_notes(tmp_path, table, caplog):
    text = (
        "drive,response\n"
        + format_rows(table[:10])
        + "0,\n0,n/a\n0,timeout\nlost link\n"
        + format_rows(table[10:])
    )
    with caplog.at_level(logging.WARNING, "hwnoise"):
        fit = calibrate_file(write_file(tmp_path, text))
    for report in (caplog.text, " ".join(fit.notes)):
        assert "Rows of text were dropped: 1, the first in line 15." in report
        assert "missing value were dropped: 3 of 303, the first in line 12." in report


def test_synapse_readings_give_an_error_table(tmp_path):
    rng = np.random.default_rng(0)
    target, time = np.repeat([10.0, 20, 40], 1000), np.tile([0, 2000], 1500)
    stored = target * (1 - 0.1 * (time > 0)) + 0.05 * target * rng.standard_normal(3000)
    frame = pd.DataFrame({"Target (uS)": target, "Time (ms)": time, "Conductance (uS)": stored})
    twin = calibrate_file(write_file(tmp_path, frame.to_csv(index=False))).build_twin()
    assert (twin.level_scale.gain, twin.level_scale.unit, twin.neurons) == (40, "uS", None)
    assert (twin.synapses.error_levels, twin.synapses.error_times) == ((0.25, 0.5, 1), (0, 2))
    assert twin.synapses.error_mean[1] == pytest.approx([-0.025, -0.05, -0.1], rel=0.1)
    assert twin.synapses.error_variance[0] == pytest.approx(np.square([0.0125, 0.025, 0.05]), rel=0.2)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no table of numbers"),
        (bytes(range(256)), {}, "binary file in an unknown format"),
        ("drive;response\n1;1,234\n2;2,345\n3;3,456\n", {}, "line 2, 1,234 may be a decimal or thousands"),
        ("drive;response\n1;0,5\n1;0,25\n2;0.75\n2;0,5\n", {}, "line 4 has 0.75"),
        ("drive,response\n0,5,1,25\n0,5,1,75\n1,0,2,5\n", {}, "line 2 has 4 values under 2 names"),
        ("drive,response\n" + "0,0.5\n" * 1500 + "1,0,5\n", {}, "line 1,502 has 3 cells"),
        ("drive,response\n0,0.1\n0,(0.2)\n1,0.9\n1,(0.1)\n1,1.2\n1,1.3\n", {}, r"line 3 has '\(0.2\)'"),
        (
            "time,CH1,CH2\n0,1,2\n1,1,2\n2,1,2\n",
            {},
            "--drive and --response, choosing from 'time', 'CH1', 'CH2'",
        ),
        ("time,CH1,CH2\n0,1,2\n1,1,2\n2,1,2\n", {"drive": "CH"}, "'CH' could be 'CH1' or 'CH2'"),
        ("time,CH1,CH2\n0,1,2\n1,1,2\n2,1,2\n", {"drive": "CH3"}, "no column 'CH3'"),
        ("drive,response,Response\n0,1,2\n1,1,2\n2,1,2\n", {}, "the response could be"),
        (
            "drive,response\n0,1 V\n1,2 V\n2,3 V\n",
            {},
            "'response' of table.csv must be numeric, but line 2",
        ),
        ("drive,mean,variance\n0,0,1\n1,1,2\n2,2,3\n", {}, "no count column"),
        ("drive,mean,variance,count\n0,0,1,9\n1,1,-2,9\n", {}, "variance in line 3 .* cannot be negative"),
        ("drive,mean,std (%),count\n0,0,1,9\n1,1,2,9\n", {}, "must be in the same unit as 'mean'"),
        ("drive,mean (dBm),std,count\n0,0,1,9\n1,1,2,9\n", {}, "in dBm do not determine the noise"),
        ("cell,drive,response\n1,0,1\n2,0,2\n1,1,3\n", {}, "more than one cell at a drive"),
        ("0,0.5,1,1.5\n0.1,0.6,1.1,1.4\n0.2,0.4,0.9,1.6\n", {}, "write them with their unit"),
        ("drive,response\n0,1\n0,2\n0,3\n", {"level": 4}, "No reading has the drive 4"),
    ],
)
def test_error_names_the_invalid_or_ambiguous_input(tmp_path, text, options, message):
    with pytest.raises(hw.InputError, match=message):
        calibrate_file(write_file(tmp_path, text), **options)
