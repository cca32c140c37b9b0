"""Weight mapping onto cells with a limited write capacity, as on a bench."""

import logging

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.device.mapping.cell_synapses import CellSynapses
from hwnoise.device.mapping.weights import MappingSettings
from hwnoise.device.synapses import Cells
from hwnoise.inference.datasets import black_on_white, bundled_lenet, load_images


class RecordingCells(Cells):
    write_time = 0.05

    def __init__(self, emulated, capacity):
        self.emulated = emulated
        self.capacity = capacity
        self.written = []

    def write(self, levels, key):
        self.written.append(levels)
        return self.emulated.write(levels, key)

    @property
    def write_count(self):
        return sum(levels.size for levels in self.written)


def test_a_small_layer_is_stored_weight_by_weight(synapses, weights):
    emulated, small_layer = synapses("rram"), weights[:20, :25]
    cells = RecordingCells(emulated.cells, capacity=1000)
    stored = CellSynapses(cells).program(small_layer, 1)
    assert (cells.write_count, stored.note) == (1000, "")
    np.testing.assert_array_equal(stored.values(), emulated.program(small_layer, 1).values())


@pytest.mark.parametrize("time", [0, 86_400])
@pytest.mark.parametrize("mapping", ["differential", "offset"])
def test_resampled_errors_match_written_errors(synapses, weights, mapping, time):
    emulated = synapses("pcm", mapping=mapping, read_noise="per_read")
    cells = RecordingCells(emulated.cells, capacity=20_000)
    resampled, written = (
        CellSynapses(cells, emulated.mapping).program(weights, 1),
        emulated.program(weights, 2),
    )
    assert cells.write_count <= 20_000
    assert "drawn from 33 levels, each written 606 times" in resampled.note
    expected_std = (written.values(time) - weights).std()
    assert (resampled.values(time) - weights).std() == pytest.approx(expected_std, rel=0.05)
    assert resampled.read_variance(time).mean() == pytest.approx(written.read_variance(time).mean(), rel=0.05)


def test_resampling_preserves_stuck_cells(synapses):
    cells = RecordingCells(synapses("generic", stuck_off=0.1).cells, capacity=5000)
    values = CellSynapses(cells).program(np.ones((100, 100)), 1).values()
    assert set(values.ravel()) == {0, 1}
    assert (values == 0).mean() == pytest.approx(0.1, abs=0.08)


def test_sample_is_restricted_to_cell_levels(synapses, weights):
    cells = RecordingCells(synapses("generic").cells, capacity=1000)
    values = CellSynapses(cells, MappingSettings(cell_levels=4)).program(weights, 1).values()
    np.testing.assert_allclose(np.unique(cells.written[0]), np.arange(4) / 3)
    expected = synapses("generic", cell_levels=4).program(weights, 1).values()
    np.testing.assert_allclose(values, expected, atol=1e-7)


def test_write_estimate_equals_write_count(synapses, weights, caplog):
    cells = RecordingCells(synapses("rram").cells, capacity=2000)
    bench = CellSynapses(cells, MappingSettings(cells_per_weight=2))
    layers = [weights[:20, :25], weights] * 3
    for run in (1, 2):
        initial_count = cells.write_count
        with caplog.at_level(logging.INFO, "hwnoise"):
            bench.log_write_estimate([layer.shape for layer in layers])
        assert cells.write_count == initial_count
        stored = [bench.program(layer, key) for key, layer in enumerate(layers)]
        assert cells.write_count == run * 7984
        assert caplog.messages[-1].startswith("7,984 writes, about 0:06:39: 3 of 6 programmings are stored")
    assert not np.array_equal(stored[1].values(), stored[3].values())
    assert not bench.repeatable


def test_emulator_logs_no_write_estimate(synapses, caplog):
    with caplog.at_level(logging.INFO, "hwnoise"):
        synapses("pcm").log_write_estimate([(500, 800)])
    assert not caplog.messages


def test_sweep_on_virtual_bench_notes_resampled_layers(caplog):
    digits, labels = load_images(None)
    with hw.open_device("sim:optical", seed=1) as bench:
        inputs = bundled_lenet(), black_on_white(digits[:20]), labels[:20]
        sweep = hw.weight_sweep(bench, *inputs, layers=["layer1", "layer8"], factors=[1], trials=1)
    assert any("writes, about" in message for message in caplog.messages)
    assert [note.split(":")[0] for note in sweep.notes if "drawn from" in note] == ["layer8"]
