"""Third-party drivers validate the virtual instruments, against which hwnoise's drivers are tested."""

import functools

import numpy as np
import pytest
import pyvisa

PYMEASURE_OPTIONS = {"visa_library": "@py", "read_termination": "\n", "write_termination": "\n"}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def compute_current(volts):
    return 5e-5 * np.sinh(volts / 0.4) / np.sinh(1)


@pytest.fixture
def start_virtual_bench(start_virtual_bench):
    """Start the instruments in the same state as `hwnoise bench serve` does."""
    return functools.partial(start_virtual_bench, has_stale_settings=False)


@pytest.fixture
def open_peer(stack):
    """Return a function that opens a PyMeasure or QCoDeS driver. Teardown asserts an empty error queue."""

    def open_driver(bench, role, driver_type):
        instrument = bench.endpoints[role].instrument
        instrument.errors.clear()
        if driver_type.__module__.startswith("qcodes"):
            driver = driver_type(f"peer_{role}", bench.file[role]["address"], visalib="@py")
            stack.callback(driver.close)
        else:
            driver = driver_type(bench.file[role]["address"], **PYMEASURE_OPTIONS)
            stack.callback(driver.adapter.close)
        stack.callback(lambda: np.testing.assert_equal([error.args for error in instrument.errors], []))
        return driver

    return open_driver


def apply_modulator_drive(bench, volts):
    """Enable the modulator at `volts`, and return its expected transmission."""
    bench.circuit.is_enabled, bench.circuit.level = True, volts
    return np.sin(np.pi / 4 * (volts / 1.75 + 1)) ** 2


def test_pymeasure_2400(start_virtual_bench, open_peer, noise_free):
    from pymeasure.instruments.keithley import Keithley2400

    smu = open_peer(
        start_virtual_bench("sim:memristor", source="keithley_2400", **noise_free), "source", Keithley2400
    )
    smu.reset()
    smu.source_mode, smu.compliance_current, smu.source_voltage = "voltage", 1e-3, 0.3
    assert not smu.source_enabled
    assert smu.current == pytest.approx(compute_current(0.3), rel=1e-4)
    assert smu.source_enabled  # :MEAS? switches the output on as a side effect.
    assert smu.resistance == pytest.approx(0.3 / compute_current(0.3), rel=1e-4)
    smu.compliance_current = 1e-5
    assert smu.current == pytest.approx(1e-5)
    smu.config_buffer(5)
    smu.start_buffer()
    smu.wait_for_buffer(timeout=5)
    np.testing.assert_allclose(smu.buffer_data.reshape(5, 5)[:, 1], 1e-5)


def test_pymeasure_2450(start_virtual_bench, open_peer, noise_free):
    from pymeasure.instruments.keithley import Keithley2450

    smu = open_peer(start_virtual_bench("sim:memristor", **noise_free), "source", Keithley2450)
    smu.apply_voltage(compliance_current=1e-3)
    smu.measure_current(nplc=0.1)
    smu.enable_source()
    smu.source_voltage = -0.2
    assert smu.current == pytest.approx(compute_current(-0.2), rel=1e-4)
    assert smu.compliance_current == 1e-3


def test_qcodes_2400(start_virtual_bench, open_peer, noise_free):
    from qcodes.instrument_drivers.Keithley import Keithley2400

    smu = open_peer(
        start_virtual_bench("sim:memristor", source="keithley_2400", **noise_free), "source", Keithley2400
    )
    smu.mode("VOLT")
    smu.volt(0.25)
    smu.output(True)
    assert smu.curr() == pytest.approx(compute_current(0.25), rel=1e-4)


def test_qcodes_2450_sweep(start_virtual_bench, open_peer, noise_free):
    from qcodes.instrument_drivers.Keithley import Keithley2450

    smu = open_peer(start_virtual_bench("sim:memristor", **noise_free), "source", Keithley2450)
    smu.source.function("voltage")
    smu.sense.function("current")
    smu.source.voltage(0.1)
    smu.output_enabled(True)
    assert smu.sense.current() == pytest.approx(compute_current(0.1), rel=1e-4)
    smu.source.sweep_setup(-0.4, 0.4, 9)
    np.testing.assert_allclose(smu.sense.sweep(), compute_current(np.linspace(-0.4, 0.4, 9)), atol=1e-9)


def test_pymeasure_33500_outputs_the_uploaded_waveform(start_virtual_bench, open_peer):
    from pymeasure.instruments.agilent import Agilent33500

    bench, bursts = start_virtual_bench("sim:optical"), []
    bench.circuit.trigger_inputs.append(bursts.append)
    generator = open_peer(bench, "source", Agilent33500)
    shape = [0.0, 1.0, -1.0, 0.5, 0.25, 0.0, -0.5, 0.0]
    generator.reset()
    generator.data_volatile_clear()
    generator.data_arb("test", shape, data_format="float")
    generator.arb_file, generator.shape, generator.arb_srate, generator.arb_filter = "test", "ARB", 1e5, "OFF"
    generator.amplitude, generator.offset, generator.ext_trig_out = 1.0, 0.25, True
    generator.trigger_source, generator.burst_state, generator.output = "BUS", True, True
    generator.trigger()
    assert generator.output_load == 50
    # With the load set to 50 ohm, a high impedance receives twice the displayed level.
    np.testing.assert_allclose(bursts[0].levels, 2 * (0.25 + 0.5 * np.array(shape)))
    assert bursts[0].dwell == pytest.approx(1e-5)


def test_qcodes_33500(start_virtual_bench, open_peer):
    from qcodes.instrument_drivers.Keysight import Keysight33522B

    bench = start_virtual_bench("sim:optical")
    generator = open_peer(bench, "source", Keysight33522B)
    generator.write("*RST")
    generator.ch1.function_type("DC")
    generator.ch1.offset(0.4)
    generator.ch1.output("ON")
    assert (generator.ch1.offset(), generator.ch2.output(), generator.error()[0]) == (0.4, "OFF", 0)
    assert bench.circuit.level == pytest.approx(0.8)


def test_pymeasure_infiniivision(start_virtual_bench, open_peer, noise_free):
    from pymeasure.instruments.keysight import KeysightDSOX1102G

    bench = start_virtual_bench("sim:optical", **noise_free)
    expected = 0.8 * apply_modulator_drive(bench, 0.5)
    scope = open_peer(bench, "meter", KeysightDSOX1102G)
    scope.reset()
    scope.ch1.range, scope.ch1.offset, scope.timebase_range = 1.0, 0.4, 1e-3
    scope.digitize("channel1")
    volts, preamble = scope.download_data("channel1", points=1000)
    assert (preamble["points"], preamble["xincrement"], preamble["xorigin"]) == (1000, 1e-6, -5e-4)
    np.testing.assert_allclose(volts, np.full(1000, expected), atol=1 / 512)


def test_pymeasure_generator_and_oscilloscope_measure_the_modulator(
    start_virtual_bench, open_peer, noise_free
):
    from pymeasure.instruments.agilent import Agilent33500
    from pymeasure.instruments.keysight import KeysightDSOX1102G

    bench = start_virtual_bench("sim:optical", **noise_free)
    generator, scope = open_peer(bench, "source", Agilent33500), open_peer(bench, "meter", KeysightDSOX1102G)
    generator.reset()
    scope.reset()
    generator.output_load, generator.shape, generator.offset, generator.output = "INF", "DC", 1.75, True
    assert generator.output
    scope.ch1.scale = 0.25
    np.testing.assert_allclose(scope.download_data("channel1", points=100)[0], 0.8, atol=0.01)


def test_qcodes_rigol_scales_the_codes_to_the_same_volts(start_virtual_bench, open_peer, noise_free):
    from qcodes.instrument_drivers.rigol import RigolDS1074Z

    bench = start_virtual_bench("sim:optical", meter="rigol_ds1000z", **noise_free)
    expected = 0.8 * apply_modulator_drive(bench, 0.5)
    scope = open_peer(bench, "meter", RigolDS1074Z)
    for command in ("*RST", ":CHAN1:PROB 1", ":CHAN1:OFFS -0.3", ":SING", ":TFOR"):
        scope.write(command)
    channel = scope.submodules["channels"].ch1
    channel.vertical_scale(0.2)
    scope.trigger_edge_source("ch2")
    assert scope.waveform_npoints() == 1200
    # QCoDeS leaves the block's line feed unread, so this must be the last query.
    np.testing.assert_allclose(channel.trace.get_raw(), np.full(1200, expected), atol=0.004)


@pytest.mark.parametrize("model", ["34461A", "34465A"])
def test_qcodes_multimeter(start_virtual_bench, open_peer, noise_free, model):
    from qcodes.instrument_drivers import Keysight

    bench = start_virtual_bench("sim:optical", meter=f"keysight_{model.lower()}", **noise_free)
    expected = 0.8 * apply_modulator_drive(bench, -0.3)
    meter = open_peer(bench, "meter", getattr(Keysight, f"Keysight{model}"))
    assert meter.volt() == pytest.approx(expected, abs=1e-5)
    meter.reset()
    meter.range(0.1)
    assert meter.volt() == np.inf
    meter.range(1)
    meter.sample.count(25)
    np.testing.assert_allclose(meter.read(), np.full(25, expected), atol=1e-5)


def test_pymeasure_power_meter(start_virtual_bench, open_peer, noise_free):
    from pymeasure.instruments.thorlabs import ThorlabsPM100USB

    bench = start_virtual_bench("sim:optical", meter="thorlabs_pm100", **noise_free)
    expected = 8e-4 * apply_modulator_drive(bench, 1.0)
    meter = open_peer(bench, "meter", ThorlabsPM100USB)
    assert meter.power == pytest.approx(10 * np.log10(expected / 1e-3), rel=1e-4)  # The initial smu is dBm.
    meter.reset()
    meter.wavelength = 2000
    assert (meter.wavelength, meter.power) == pytest.approx((1100, expected), rel=1e-4)


def test_pymeasure_prologix(attach_prologix, start_virtual_bench, stack, noise_free):
    from pymeasure.adapters import PrologixAdapter
    from pymeasure.instruments.keithley import Keithley2400

    bench = start_virtual_bench("sim:memristor", source="keithley_2400", **noise_free)
    endpoint = attach_prologix(bench, source=24)
    adapter = PrologixAdapter(endpoint.resource, 24, visa_library="@py", read_termination="\n")
    stack.callback(adapter.close)
    adapter.write("++mode 1")
    smu = Keithley2400(adapter)
    smu.reset()
    smu.source_voltage = 0.3
    assert smu.current == pytest.approx(compute_current(0.3), rel=1e-4)


def test_pyvisa_py_prologix(attach_prologix, start_virtual_bench, stack):
    bench = start_virtual_bench("sim:memristor", source="keithley_2400")
    _, host, port, _ = attach_prologix(bench, source=24).resource.split("::")
    manager = pyvisa.ResourceManager("@py")
    stack.enter_context(manager.open_resource(f"PRLGX-TCPIP7::{host}::{port}::INTFC"))
    smu = stack.enter_context(manager.open_resource("GPIB7::24::INSTR"))
    smu.write(":SOUR:VOLT +1.5e+00")
    assert float(smu.query(":SOUR:VOLT?")) == 1.5
