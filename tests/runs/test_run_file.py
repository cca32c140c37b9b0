"""The run file format, and the rejection of invalid files."""

import json
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import xarray
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as shapes

import hwnoise as hw
from hwnoise.runfile import hdf5, log, writer
from hwnoise.runfile.log import RunLog
from hwnoise.runfile.record import MAX_EVENTS, MAX_IN_MEMORY_BYTES, Input, Output, Plan

DEVICE = {"name": "none", "origin": "emulator"}


def create_log(path, inputs=None, outputs=None, blocks=1):
    return RunLog.create("test", Plan({}, inputs or {}, outputs or {}, blocks), 7, DEVICE, path)


def test_h5py_reads_units_scales_and_metadata(run_samples, tmp_path):
    run = run_samples(tmp_path / "run.h5")
    with h5py.File(tmp_path / "run.h5") as file:
        assert file["status"][()] == b"complete"
        assert (file.attrs["format"], file.attrs["format_version"]) == ("hwnoise-run", 1)
        assert json.loads(file.attrs["device"])["seed"] == 1
        assert json.loads(file.attrs["versions"])["numpy"] == np.__version__
        assert file["samples"].attrs["units"] == "V"
        assert list(file["samples"].dims[0][0].asstr()) == ["a", "b", "c", "d"]
        np.testing.assert_array_equal(file["samples"], run.record.arrays["samples"])
    assert [path.name for path in tmp_path.iterdir()] == ["run.h5"]


def test_xarray_reads_the_same_data_as_to_xarray(run_samples, tmp_path):
    run = run_samples(tmp_path / "run.h5")
    with xarray.open_dataset(tmp_path / "run.h5", engine="h5netcdf") as dataset:
        xarray.testing.assert_equal(dataset["samples"], run.to_xarray()["samples"])
        assert dataset["samples"].units == run.to_xarray()["samples"].units == "V"
        assert hw.load_run(tmp_path / "run.h5").complete  # while xarray has the file open


def test_every_array_type_and_layout_round_trips(tmp_path):
    originals = {
        "text": np.array(["µA", "", "<b>"]),
        "flags": np.array([True, False, True]),
        "big_endian": np.arange(3, dtype=">i4"),
        "strided": np.arange(6.0)[::2],
    }
    inputs = {name: Input(values, ("n",)) for name, values in originals.items()}
    inputs |= {"scalar": Input(np.array(2.5), ()), "empty": Input(np.zeros((0, 3)), ("none", "n"))}
    inputs |= {"by_column": Input(np.arange(6.0).reshape(2, 3).T, ("n", "two"))}
    with create_log(tmp_path / "run.h5", inputs):
        pass
    arrays = hdf5.read_record(tmp_path / "run.h5").arrays
    for name, entry in inputs.items():
        np.testing.assert_array_equal(arrays[name], entry.values, strict=True)


@pytest.mark.parametrize("is_mapped", [False, True])
@given(data=st.data())
def test_a_write_to_any_slice_is_stored_in_the_file(tmp_path_factory, is_mapped, data):
    shape = data.draw(shapes.array_shapes(min_dims=0, max_dims=3, max_side=5))
    dtype = data.draw(st.sampled_from(["float32", "float64", "uint8"]))
    output = Output(shape, tuple("abc"[: len(shape)]), dtype)
    indexers = [
        st.integers(-size, size - 1)
        | st.builds(slice, *[st.none() | st.integers(0, 6)] * 2, st.sampled_from([1, 1, 2, -1]))
        for size in shape
    ]
    path, expected = tmp_path_factory.mktemp("write") / "run.h5", output.build_placeholder().copy()
    with pytest.MonkeyPatch.context() as patch:
        for module in (log, writer) * is_mapped:
            patch.setattr(module, "MAX_IN_MEMORY_BYTES", 0)
        patch.setattr(writer, "_SYSCALL_COST_BYTES", data.draw(st.sampled_from([0, 1000])))
        with create_log(path, outputs={"x": output}) as run:
            for index in data.draw(
                st.lists(st.tuples(*indexers) | st.tuples(st.just(...), *indexers[-1:]), max_size=4)
            ):
                values = 1 + np.arange(expected[index].size).reshape(expected[index].shape)
                expected[index] = values
                run.write("x", index, values)
            np.testing.assert_array_equal(run["x"], expected)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["x"][()], expected)


def test_a_large_output_is_written_and_loaded_with_bounded_memory(tmp_path):
    outputs = {"states": Output((40, 250_000), ("step", "neuron"))}
    tracemalloc.start()
    with create_log(tmp_path / "run.h5", outputs=outputs, blocks=40) as run:
        for step in range(40):
            run.write("states", step, step)
            run.finish(step)
    loaded = hdf5.read_record(tmp_path / "run.h5").arrays["states"]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < loaded.nbytes / 4
    assert loaded[:, -1].tolist() == list(range(40))


def test_the_event_log_retains_its_first_and_last_entries(tmp_path):
    with create_log(tmp_path / "run.h5") as run:
        for index in range(1000):
            run.add_event(f"event {index} " + "é" * 300)
    half = MAX_EVENTS // 2
    for record in (run.record, hdf5.read_record(tmp_path / "run.h5")):
        indices = [int(text.split()[1]) for _, text in record.events]
        assert indices == [*range(half), *range(1000 - half, 1000)]
        assert record.event_count == 1000


def test_restarted_blocks_are_no_longer_done(tmp_path):
    with create_log(tmp_path / "run.h5", blocks=4) as run:
        run.finish(0, 1, 3)
        run.restart(1, 2)
        assert run.pending() == [1, 2]
        assert hdf5.read_record(tmp_path / "run.h5").done.tolist() == [True, False, False, True]


def test_changing_an_input_afterwards_does_not_change_the_run():
    values = np.ones(3)
    run = create_log(None, {"x": Input(values, ("n",))})
    values[:] = 0
    assert run["x"].tolist() == [1, 1, 1]


def test_a_large_read_only_input_is_not_copied():
    values = np.frombuffer(bytes(MAX_IN_MEMORY_BYTES + 1), np.uint8)
    assert np.shares_memory(create_log(None, {"x": Input(values, ("n",))})["x"], values)


def test_a_plan_rejects_inconsistent_dimension_lengths():
    with pytest.raises(ValueError, match="length"):
        Plan({}, {"x": Input(np.ones(3), ("n",))}, {"y": Output((4,), ("n",))}, 1)


def test_a_file_truncated_at_any_length_is_diagnosed(run_samples, tmp_path):
    run_samples(tmp_path / "run.h5")
    content = (tmp_path / "run.h5").read_bytes()
    for length in (3, 8, 50, 96, 2000, len(content) // 2, len(content) - 1):
        (tmp_path / "short.h5").write_bytes(content[:length])
        with pytest.raises(hw.RunFileError, match="truncated"):
            hw.load_run(tmp_path / "short.h5")


def build_editor(change):
    def edit_file(path):
        with h5py.File(path, "r+") as file:
            change(file)

    return edit_file


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("drive,response\n1,2\n"), "not an HDF5 file"),
        (lambda path: h5py.File(path, "w").close(), "not a run file of hwnoise"),
        (build_editor(lambda file: file.attrs.modify("format_version", 2)), "newer format 2"),
        (build_editor(lambda file: file.attrs.modify("kind", "spiking")), "unknown kind 'spiking'"),
        (build_editor(lambda file: file.attrs.modify("settings", "{")), "damaged"),
        (build_editor(lambda file: file.attrs.modify("device", "{}")), "damaged"),
        (build_editor(lambda file: file.pop("log")), "damaged"),
        (build_editor(lambda file: file.pop("samples")), "damaged"),
    ],
)
def test_an_invalid_file_produces_a_one_line_error(run_samples, cli, tmp_path, corrupt_file, message):
    run_samples(tmp_path / "run.h5")
    corrupt_file(tmp_path / "run.h5")
    process = cli("show", tmp_path / "run.h5")
    assert process.returncode == 2
    assert message in process.stderr
    assert process.stderr.count("\n") == 1


@pytest.mark.parametrize("command", ["report", "plot", "export", "resume"])
def test_every_command_rejects_a_foreign_file_without_modifying_it(cli, tmp_path, command):
    h5py.File(tmp_path / "run.h5", "w").close()
    original_bytes = (tmp_path / "run.h5").read_bytes()
    process = cli(command, tmp_path / "run.h5")
    assert (process.returncode, "not a run file" in process.stderr) == (2, True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_bytes]


def test_datasets_added_by_the_user_are_ignored(run_samples, tmp_path):
    run = run_samples(tmp_path / "run.h5")
    with h5py.File(tmp_path / "run.h5", "r+") as file:
        file["my_analysis/fit"] = file["my_numbers"] = [1, 2]
    assert hw.load_run(tmp_path / "run.h5").record.arrays.keys() == run.record.arrays.keys()


def test_loading_one_kind_does_not_import_the_libraries_of_other_kinds(repository):
    path = repository / "tests" / "runs" / "format-1" / "esn_noise.h5"
    code = "import sys, hwnoise; hwnoise.load_run(sys.argv[1]).variance; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True)
    assert not {"onnx", "onnxruntime", "pandas", "matplotlib", "pyvisa"} & set(modules.stdout.split())
