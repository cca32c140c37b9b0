"""`program_matrix`, bit slicing, the offset's subtraction and the calibration of the ADC."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.emulator.presets import SYNAPSE_PRESETS


def draw_integers(random, shape, bits):
    """Return signed integers of `bits` bits. Each row reaches full scale, so that its step is 1."""
    max_code = 2 ** (bits - 1) - 1
    integers = random.integers(-max_code, max_code + 1, shape)
    integers[:, 0] = max_code
    return integers


@given(
    data=st.data(),
    bits=st.tuples(st.integers(2, 16), st.integers(2, 16)),
    mapping=st.sampled_from(["differential", "offset"]),
)
def test_error_free_slicing_equals_integer_arithmetic(data, bits, mapping):
    weight_slices, input_slices = data.draw(st.integers(1, bits[0])), data.draw(st.integers(1, bits[1]))
    random = np.random.default_rng(0)
    weights, inputs = draw_integers(random, (9, 70), bits[0]), draw_integers(random, (6, 70), bits[1])
    device = hw.open_device("generic", mapping=mapping, weight_bits=bits[0], weight_slices=weight_slices)
    matrix = hw.program_matrix(device, weights, dac_bits=bits[1], input_slices=input_slices)
    assert np.array_equal(matrix.multiply_inputs(inputs), inputs @ weights.T)


@pytest.mark.parametrize("mapping", ["differential", "offset"])
def test_binary_cells_and_a_counting_adc_give_integer_arithmetic(mapping):
    random = np.random.default_rng(1)
    weights, inputs = draw_integers(random, (9, 31), 8), draw_integers(random, (50, 31), 8)
    device = hw.open_device("generic", mapping=mapping, cell_levels=2, weight_slices=8, input_slices=8)
    outputs = hw.program_matrix(device, weights, adc_bits=6, adc_bound=31).multiply_inputs(inputs)
    assert np.array_equal(outputs, inputs @ weights.T)


def test_each_slice_has_its_own_conversion():
    device = hw.open_device("generic", weight_bits=5, weight_slices=2)
    matrix = hw.program_matrix(device, np.full((1, 4), 15), dac_bits=3, input_slices=2, output_noise=0.1)
    outputs = matrix.multiply_inputs(np.full((20_000, 4), 3))
    # The weight digits have the full scales 3 and 12, and the input digits 1 and 2.
    assert outputs.var() == pytest.approx(0.1**2 * (3**2 + 12**2) * (1**2 + 2**2), rel=0.04)


@pytest.mark.parametrize(("off_level", "expected"), [(0, 2 * 3 - 8), (0.2, 2 * 3 - 8 - 2 * 8 / 4)])
def test_an_offset_is_subtracted_after_the_adc(off_level, expected):
    device, weights = hw.open_device("generic", mapping="offset", off_level=off_level), [[1, -1] * 4]
    matrix = hw.program_matrix(device, weights, adc_bound=3, bound_management=False)
    assert matrix.multiply_inputs(np.ones(8)) == pytest.approx([expected])
    assert matrix.clipped_fraction == 1
    assert hw.program_matrix(device, weights, adc_bound=3).multiply_inputs(np.ones(8)) == pytest.approx([0])


@pytest.mark.parametrize("preset", SYNAPSE_PRESETS)
def test_a_product_uses_the_stored_weights(preset):
    random = np.random.default_rng(2)
    weights, inputs = random.normal(size=(5, 7)), random.normal(size=(2, 3, 7))
    matrix = hw.program_matrix(hw.open_device(preset, seed=1), weights)
    np.testing.assert_allclose(matrix.multiply_inputs(inputs, 60), inputs @ matrix.read_weights(60).T)


def test_read_noise_is_new_for_each_product_and_follows_the_seed():
    def read_twice():
        matrix = hw.program_matrix(hw.open_device("generic", seed=1, d_read_a=0.01), np.eye(3))
        return [matrix.multiply_inputs(np.ones(3)).tolist() for _ in range(2)]

    first, second = read_twice()
    assert first != second
    assert read_twice() == [first, second]


def test_a_calibrated_adc_is_near_the_optimum_for_normal_readings():
    random = np.random.default_rng(3)
    weights, samples, inputs = (random.choice([-1.0, 1.0], (count, 400)) for count in (50, 300, 300))
    options = {"adc_bits": 4, "adc_bound": "calibrate", "bound_management": False}
    matrix = hw.program_matrix(hw.open_device("generic"), weights, sample_inputs=samples, **options)
    # For a standard normal, the best 15 uniform levels have a step of 0.353 and a squared error of 0.0129.
    assert matrix.adc_bound == pytest.approx(7 * 0.353 * 20, rel=0.1)
    assert np.mean((matrix.multiply_inputs(inputs) - inputs @ weights.T) ** 2) < 1.15 * 0.0129 * 400


def test_each_layer_gets_its_own_adc_bound(lenet, tmp_path):
    device, options = hw.open_device("generic"), {"times": [0], "trials": 1, "adc_bits": 3}
    fixed = hw.analog_inference(device, *lenet, **options)
    run = hw.analog_inference(device, *lenet, adc_bound="calibrate", out=tmp_path / "run.h5", **options)
    assert run.accuracy.item() > 0.95 > fixed.accuracy.item()
    assert len(np.unique(run.adc_bounds)) == 4
    assert "ADC bound" in str(hw.load_run(tmp_path / "run.h5"))
    constant_images = np.ones_like(lenet[1][:2])
    other = hw.analog_inference(
        device, *lenet, adc_bound="calibrate", calibration_images=constant_images, **options
    )
    assert not np.allclose(other.adc_bounds, run.adc_bounds)


def test_a_sliced_offset_bench_is_logged_and_read_like_an_emulator(lenet):
    options = {"times": [0], "trials": 2, "layers": [0, 3], "adc_bits": 5}
    settings = {"mapping": "offset", "weight_slices": 2, "d_write_a": 1e-3, "verify_tolerance": 0.02}
    synapses = hw.open_device("generic", **settings).synapses
    expected = hw.analog_inference(
        Device("a", "emulator", KeySource(1), synapses=synapses), *lenet, **options
    )
    synapses.repeatable = False
    run = hw.analog_inference(Device("b", "bench", KeySource(1), synapses=synapses), *lenet, **options)
    assert run.record.arrays["stored"].shape[1] == 8
    assert run.accuracy.tolist() == expected.accuracy.tolist()
    assert run.pulse_counts.tolist() == expected.pulse_counts.tolist()
    assert (run.pulse_counts > [[2 * 500], [2 * 5000]]).all()


def test_a_sweep_varies_lines_slices_and_the_adc(tmp_path):
    grid = {"line_resistance": [0, 300], "input_slices": [1, 2], "adc_bound": [4.0, "calibrate"]}
    settings = {"limit": 60, "trials": 1, "times": [0], "layers": 0, "adc_bits": 8}
    result = hw.sweep("analog_inference", "generic", grid=grid, settings=settings, out=tmp_path / "sweep.h5")
    accuracy = np.asarray(result.mean_accuracy).reshape(2, 4)
    assert accuracy[0].min() > 0.9 > accuracy[1].max()


@pytest.mark.parametrize(
    ("settings", "weights", "options", "inputs", "message"),
    [
        ({}, [1, 2], {}, [1], r"weights must be a matrix \[output, input\]"),
        ({}, [[1, np.nan]], {}, [1], "weights must be finite"),
        ({}, [[1, 2]], {}, [[1, 2, 3]], r"inputs must have shape \[batch, 2\], not \[1, 3\]"),
        ({}, [[1]], {"adc_bound": "auto"}, [1], "greater than 0, or \"calibrate\", not 'auto'"),
        ({}, [[1]], {"adc_bit": 4}, [1], "did you mean 'adc_bits'"),
        ({}, [[1]], {"sample_inputs": [1]}, [1], "applies only with adc_bound"),
        ({}, [[1]], {"dac_bits": 4, "input_slices": 5}, [1], "input_slices=5 must be at most dac_bits=4"),
        (
            {"weight_bits": 3, "weight_slices": 4},
            [[1]],
            {},
            [1],
            "weight_slices=4 must be at most weight_bits=3",
        ),
    ],
)
def test_invalid_arguments_are_rejected(settings, weights, options, inputs, message):
    with pytest.raises(hw.InputError, match=message):
        hw.program_matrix(hw.open_device("generic", **settings), weights, **options).multiply_inputs(inputs)
