import gzip

import h5py
import nptdms
import numpy as np
import pytest
import scipy.io
import tifffile
import xarray as xr
from hypothesis import given, settings, strategies as st

import hwnoise as hw

DRIVES = np.linspace(0, 1, 6)
READINGS = DRIVES[:, None] + 0.01 * np.random.default_rng(0).normal(size=(6, 40))
STACK = np.arange(60.0).reshape(3, 4, 5)


def write_matlab_hdf5(path, fill):
    with h5py.File(path, "w", userblock_size=512) as file:
        fill(file)
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file")


WRITERS = {
    "a.npy": np.save,
    "a.npz": lambda path, array: np.savez(path, states=array),
    "a.mat": lambda path, array: scipy.io.savemat(path, {"run": {"states": array, "name": "x"}}),
    "b.mat": lambda path, array: write_matlab_hdf5(path, lambda file: file.update(states=array.T)),
    "a.nc": lambda path, array: xr.DataArray(array, name="states").to_netcdf(path, engine="scipy"),
    "b.nc": lambda path, array: xr.DataArray(array, name="states").to_netcdf(path, engine="h5netcdf"),
    "a.tif": lambda path, array: tifffile.imwrite(path, array, photometric="minisblack"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_shape_is_kept_also_under_gzip_and_another_suffix(tmp_path, name):
    WRITERS[name](tmp_path / name, STACK)
    copy = tmp_path / ("copy.npz.gz" if name == "a.npz" else "copy.dat.gz")
    copy.write_bytes(gzip.compress((tmp_path / name).read_bytes()))
    for path in (tmp_path / name, copy):
        (values,) = hw.read_arrays(path).values()
        np.testing.assert_array_equal(values, STACK, strict=True)


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_file_is_rejected(tmp_path, name):
    WRITERS[name](path := tmp_path / name, STACK)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(hw.InputError, match="Cannot read"):
        hw.read_arrays(path)


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
def test_netcdf_scaling_fill_values_and_dimensions_apply(tmp_path, engine):
    values = READINGS[:, :6].T.copy()
    values[2, 3] = np.nan
    dataset = xr.Dataset({"response": (("repeat", "drive"), values, {"units": "mA"})}, {"drive": DRIVES})
    encoding = {"dtype": "i2", "scale_factor": 1e-4, "add_offset": 0.5, "_FillValue": -9999}
    dataset.to_netcdf(tmp_path / "a.nc", engine=engine, encoding={"response": encoding})
    table = hw.read_table(tmp_path / "a.nc")
    assert set(table) == {"drive", "response"}
    assert table["response"].to_numpy() == pytest.approx(values.ravel(), abs=1e-4, nan_ok=True)
    assert table["drive"].to_numpy() == pytest.approx(np.tile(DRIVES, 6))
    assert table.attrs["units"] == {"response": "mA"}


def test_infiniium_segments_are_scaled_and_in_numeric_order(tmp_path):
    codes = np.arange(33, dtype="i2").reshape(11, 3)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file.create_group("Waveforms/Channel 4")
        group.attrs.update(YInc=0.5, YOrg=-1.0, YUnits=np.bytes_("Volt"), XInc=1e-9, XOrg=-1e-9)
        group.update({f"Channel 4 Seg{number}Data": row for number, row in enumerate(codes, 1)})
    table = hw.read_table(tmp_path / "a.h5")
    assert table["Channel 4Data"].tolist() == (codes.ravel() / 2 - 1).tolist()
    assert table["time"][:4].tolist() == pytest.approx([-1e-9, 0, 1e-9, -1e-9], abs=1e-15)
    assert table["segment"].tolist() == np.arange(11).repeat(3).tolist()
    assert (table.attrs["units"]["Channel 4Data"], table.attrs["sample_interval"]) == ("V", 1e-9)


def test_matlab_struct_arrays_are_stacked_in_both_versions(tmp_path):
    records = np.array(list(zip(DRIVES, READINGS, strict=True)), [("drive", "O"), ("response", "O")])
    scipy.io.savemat(tmp_path / "v5.mat", {"scan": records})

    def fill(file):
        file["label"] = np.frombuffer(b"x" * 999, "u1").astype("u2")[None]
        file["label"].attrs["MATLAB_class"] = np.bytes_("char")
        for name, rows in (("drive", DRIVES), ("response", READINGS)):
            cells = [
                file.create_dataset(f"#refs#/{name}{k}", data=np.atleast_2d(rows[k])).ref for k in range(6)
            ]
            file.create_dataset(f"scan/{name}", data=[cells], dtype=h5py.ref_dtype)

    write_matlab_hdf5(tmp_path / "v73.mat", fill)
    for name in ("v5.mat", "v73.mat"):
        table = hw.read_table(tmp_path / name)
        assert table.to_dict("list") == {"drive": list(DRIVES.repeat(40)), "response": list(READINGS.flat)}


def test_matlab_struct_scales_its_codes(tmp_path):
    channel = {"Data": np.array([2, 4, 6], "i2"), "YInc": 0.5, "YOrg": 1.0, "XInc": 1e-6, "YUnits": "Volt"}
    scipy.io.savemat(tmp_path / "a.mat", {"Channel_1": channel})
    table = hw.read_table(tmp_path / "a.mat")
    assert table.to_dict("list") == {"Data": [2, 3, 4]}
    assert (table.attrs["units"], table.attrs["sample_interval"]) == ({"Data": "V"}, 1e-6)


def test_tdms_groups_are_scaled_and_joined_across_segments(tmp_path):
    properties = {
        "NI_Number_Of_Scales": 1,
        "NI_Scale[0]_Scale_Type": "Linear",
        "NI_Scale[0]_Linear_Slope": 0.5,
        "NI_Scale[0]_Linear_Y_Intercept": 1.0,
        "unit_string": "Volts",
        "wf_increment": 1e-3,
    }
    with nptdms.TdmsWriter(tmp_path / "a.tdms") as writer:
        for codes in np.arange(4, dtype="i2").reshape(2, 2):
            writer.write_segment(
                [
                    nptdms.ChannelObject("first", "Dev1/ai0", codes, properties),
                    nptdms.ChannelObject("first", "count", codes),
                    nptdms.ChannelObject("second", "count", -codes),
                ]
            )
    table = hw.read_table(tmp_path / "a.tdms")
    expected = {"Dev1/ai0": [1, 1.5, 2, 2.5], "first/count": [0, 1, 2, 3], "second/count": [0, -1, -2, -3]}
    assert table.to_dict("list") == expected
    assert (table.attrs["units"], table.attrs["sample_interval"]) == ({"Dev1/ai0": "V"}, 1e-3)


def test_tiff_written_frame_by_frame_is_one_stack(tmp_path):
    for frame in STACK.astype("u2"):
        tifffile.imwrite(tmp_path / "a.tif", frame, append=True)
    table = hw.read_table(tmp_path / "a.tif")
    assert table["intensity"].tolist() == list(range(60))
    assert (20 * table["frame"] + 5 * table["row"] + table["column"]).tolist() == list(range(60))


@pytest.mark.parametrize("read", [hw.read_table, hw.calibrate_file, lambda path: hw.read_arrays(path)["S21"]])
def test_complex_array_is_rejected_by_name(tmp_path, read):
    np.savez(tmp_path / "a.npz", drive=DRIVES.repeat(40), S21=READINGS.ravel() * 1j, heat=READINGS.ravel())
    with pytest.raises(hw.InputError, match="'S21' is complex"):
        read(tmp_path / "a.npz")


def test_shorter_response_is_not_replaced_by_another_array(tmp_path):
    np.savez(tmp_path / "a.npz", drive=DRIVES.repeat(40), response=READINGS.flat[1:], heat=READINGS.ravel())
    with pytest.raises(hw.InputError, match="'response' has a different shape"):
        hw.calibrate_file(tmp_path / "a.npz")


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(3, 150), st.sampled_from("CF"), st.booleans())
def test_zero_fill_is_dropped_in_either_scan_order(tmp_path_factory, count, order, is_transposed):
    values = READINGS.flatten(order)
    values[-count:] = 0
    values, path = values.reshape(READINGS.shape, order=order), tmp_path_factory.mktemp("scan") / "a.npz"
    np.savez(path, drive=DRIVES, response=values.T if is_transposed else values)
    assert hw.read_table(path)["response"].tolist() == values[values != 0].tolist()


def test_a_last_drive_of_zero_is_not_zero_fill(tmp_path):
    np.savez(tmp_path / "a.npz", drive=DRIVES.repeat(40)[::-1], response=READINGS.ravel()[::-1])
    assert len(hw.read_table(tmp_path / "a.npz")) == READINGS.size


@pytest.mark.parametrize(
    ("content", "name"),
    [(b"PAR1\x15\x04", "Parquet"), (b"\x80\x04\x95", "pickle"), (b'{"drive": [1,\n2,\n3]}', "JSON")],
)
def test_unsupported_format_is_named(tmp_path, content, name):
    (tmp_path / "a.dat").write_bytes(content)
    with pytest.raises(hw.InputError, match=name):
        hw.read_table(tmp_path / "a.dat")
