"""The adapters, on their packages' simulators. nidaqmx runs on a mock of NI's library."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.drivers.bench.recovery import _BenchShutdown
from hwnoise.drivers.parallel.regions import Regions


def test_regions_of_each_form_agree():
    rectangles = [(x, y, 3, 2) for y in (0, 2) for x in (0, 3)]
    labels, image = np.kron([[0, 1], [2, 3]], np.ones((2, 3), int)), np.arange(24).reshape(4, 6)
    for form in ((2, 2), rectangles, labels):
        regions = Regions("regions", form, (4, 6))
        assert np.array_equal(regions.expand_levels(np.arange(4)), labels)
        assert regions.reduce_image(image, 23).tolist() == [4, 7, 16, 23]


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ([(4, 0, 3, 1)], "not inside"),
        ([(0, 0, 2, 2), (1, 1, 2, 2)], "overlaps"),
        (np.full((4, 6), 1), "gaps"),
    ],
)
def test_invalid_regions(regions, message):
    with pytest.raises(hw.InputError, match=message):
        Regions("regions", regions, (4, 6))


@pytest.mark.filterwarnings("ignore:cupy")
def test_slmsuite_gratings_dim_their_zero_order():
    pytest.importorskip("slmsuite")
    from slmsuite.hardware.cameras.simulated import SimulatedCamera
    from slmsuite.hardware.slms.simulated import SimulatedSLM

    slm = SimulatedSLM((32, 32))
    camera = SimulatedCamera(slm, bitdepth=16)
    camera.set_exposure(1)
    # Each half of the SLM sends light to its own spot, with a binary grating of depth `level` on top.
    rows, columns = np.indices((32, 32))
    blaze, spots = np.where(rows < 16, np.pi / 2, -np.pi / 4) * columns, np.full((32, 32), -1)
    for channel in (0, 1):
        slm.set_phase(blaze[[16 * channel] * 32])
        spots[:, camera.get_image().sum(axis=0).argmax()] = channel
    settings = {"slm_regions": (2, 1), "camera_regions": spots, "drive": (0, np.pi), "ramp_wait": 0}
    with hw.open_slmsuite_bench(slm, camera, encode=lambda x: blaze + x * (columns % 2), **settings) as bench:
        assert bench.origin == "virtual bench"
        drive = np.array([[-1, -1], [0, -1], [-1, 0.5], [1, 0]])
        readings = bench.neurons.respond(drive)
        assert readings / readings[0] == pytest.approx(np.cos(np.pi / 4 * (drive + 1)) ** 2, abs=0.02)
        assert hw.calibrate(bench, levels=9, repeats=2, passes=1, pattern_frames=32).curves.shape == (2, 9)
    assert np.allclose(np.exp(1j * slm.phase), np.exp(1j * blaze), atol=0.03)


def test_pymmcore_with_the_demo_camera_and_a_python_slm():
    unicore = pytest.importorskip("pymmcore_plus.experimental.unicore")
    adapter_path = pytest.importorskip("mm_test_adapters").device_adapter_path()

    class Display(unicore.SLMDevice):
        def shape(self):
            return 6, 8

        def dtype(self):
            return np.uint8

        def set_image(self, pixels):
            self.pending = np.array(pixels)

        def display_image(self):
            self.displayed_image = self.pending

        def set_exposure(self, interval_ms):
            pass

        def get_exposure(self):
            return 0.0

    core, display = unicore.UniMMCore(adapter_paths=[adapter_path]), Display()
    core.setDeviceAdapterSearchPaths([adapter_path])
    core.loadSystemConfiguration(Path(adapter_path) / "MMConfig_demo.cfg")
    core.setExposure(1)
    settings = {"camera_regions": (2, 2), "slm_regions": (2, 2), "drive": (0, 200), "slot_time": 1e-6}
    with pytest.raises(hw.InputError, match="needs an SLM"):
        hw.open_pymmcore_bench(core, **settings)
    core.loadPyDevice("SLM", display)
    core.initializeDevice("SLM")
    core.setSLMDevice("SLM")
    with hw.open_pymmcore_bench(core, ramp_wait=0, **settings) as bench:
        readings = bench.neurons.respond([-1, 1, 0.5])
        assert np.array_equal(display.displayed_image, np.kron([[0, 200], [150, 100]], np.ones((3, 4))))
        expected = core.getImage().reshape(2, 256, 2, 256).mean(axis=(1, 3)).ravel()[:3] / 65_535
        assert readings == pytest.approx(expected)
        assert bench.origin == "virtual bench"
    assert not display.displayed_image.any()


@pytest.fixture
def daq_card(monkeypatch):
    """Replace the calls of the C library with a card whose inputs read the squares of its outputs."""
    nidaqmx = pytest.importorskip("nidaqmx")
    from nidaqmx._base_interpreter import BaseInterpreter
    from nidaqmx.constants import ChannelType, UsageTypeAI

    card, tasks = mock.create_autospec(BaseInterpreter, instance=True), []
    card.frames = []

    def create_task(name):
        tasks.append({})
        return tasks[-1], True

    def write_levels(task, sample_count, auto_start, timeout, layout, levels):
        card.frames.append(np.array(levels, ndmin=1))
        return sample_count

    def read_values(task, sample_count, timeout, layout, values):
        values[:] = card.frames[-1] ** 2
        return values, sample_count

    def get_channel_type(task, channel, attribute):
        return task["type"].value if attribute == 0x187F else UsageTypeAI.VOLTAGE.value

    card.create_task.side_effect = create_task
    card.create_ao_voltage_chan.side_effect = lambda task, names, *_: task.update(
        names=names, type=ChannelType.ANALOG_OUTPUT
    )
    card.create_ai_voltage_chan.side_effect = lambda task, names, *_: task.update(
        names=names, type=ChannelType.ANALOG_INPUT
    )
    card.get_task_attribute_string.side_effect = lambda task, attribute: task.get("names", "")
    card.get_task_attribute_uint32.side_effect = lambda task, _: len(
        nidaqmx.utils.unflatten_channel_string(task["names"])
    )
    card.get_read_attribute_string.side_effect = card.get_task_attribute_string.side_effect
    card.get_chan_attribute_int32.side_effect = get_channel_type
    card.write_analog_f64.side_effect, card.read_analog_f64.side_effect = write_levels, read_values
    monkeypatch.setattr(nidaqmx.utils, "_select_interpreter", lambda *_: card)
    return card


DAQ = {"limits": (0, 4), "drive": (0, 4), "slot_time": 1e-6, "ramp_wait": 0, "guard": False}


@pytest.mark.parametrize("channels", ["0", "0:2"])
def test_nidaqmx_writes_reads_flags_and_ends_at_zero(daq_card, channels):
    with hw.open_nidaqmx_bench(f"Dev1/ao{channels}", f"Dev1/ai{channels}", **DAQ) as bench:
        assert not daq_card.frames
        readings = bench.neurons.start(0, 2, 1).step([[0.5], [1.0]])
    assert (readings.values.tolist(), readings.flags.tolist()) == ([[9], [10]], [[0], [1]])
    assert daq_card.create_ao_voltage_chan.call_args.args[3:5] == (0, 4)
    assert not daq_card.frames[-1].any()
    assert daq_card.clear_task.call_count == 2


def test_nidaqmx_errors_switch_the_outputs_off(daq_card):
    from nidaqmx.errors import DaqError

    with pytest.raises(hw.InputError, match="3 outputs and 2 inputs"):
        hw.open_nidaqmx_bench("Dev1/ao0:2", "Dev1/ai0:1", **DAQ)
    daq_card.read_analog_f64.side_effect = DaqError("Samples have not yet been acquired.", -200284)
    with hw.open_nidaqmx_bench("Dev1/ao0:1", "Dev1/ai0:1", **DAQ) as bench:
        with pytest.raises(hw.InstrumentError, match="failed to read: Samples have not"):
            bench.neurons.respond([1, 1])
        assert not daq_card.frames[-1].any()


def test_the_guards_action_zeroes_a_daq_bench_file(daq_card):
    content = {"format": "hwnoise-bench", "version": 2, "limits": {"output": [0, 4]}}
    content["source"] = {"driver": "nidaqmx", "address": "Dev1/ao0:1", "inputs": "Dev1/ai0:1"}
    content["channels"] = {"channel_count": 2, "drive": [0, 4], "slot_time": 1e-3}
    action = _BenchShutdown("daq.toml", content, {}, {"source": "NI-DAQmx Dev1/ao0:1 Dev1/ai0:1"})
    assert next(action("token", ["source"])).startswith("Switched off source")
    assert daq_card.frames[-1].tolist() == [0, 0]
