"""Time the noisy delay loop against JAX and SciPy's `lfilter`.

Usage: python scripts/benchmark_delay_loop.py

The loop has 50 nodes of 4 samples and runs for 1,020 steps. Each peer uses float32, advances by one round
trip at a time, merges additive and multiplicative noise into one draw, and returns the states. JAX applies
the filter as a matrix. Compilation is not timed. The peers are first checked against hwnoise without noise.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, signal
from timing import Job, compare_timings, print_header

import hwnoise as hw

NODE_COUNT, OVERSAMPLING, STEP_COUNT = 50, 4, 1020
DELAY = (NODE_COUNT + 1) * OVERSAMPLING
FEEDBACK_GAIN, INPUT_GAIN, BIAS, BANDWIDTH = 0.9, 0.5, 0.5, 0.5
RATE = float(-np.expm1(-2 * np.pi * BANDWIDTH / OVERSAMPLING))
MASK, INPUTS = (np.random.default_rng(0).uniform(-1, 1, size) for size in (NODE_COUNT, STEP_COUNT))
ROUND_TRIPS = np.float32(INPUT_GAIN * np.outer(INPUTS, MASK).repeat(OVERSAMPLING) + BIAS).reshape(-1, DELAY)


def build_hwnoise_job(repeat_count: int, variance: float) -> Job:
    settings = {"feedback_gain": FEEDBACK_GAIN, "input_gain": INPUT_GAIN, "bias": BIAS, "mask": MASK}
    settings |= {"samples_per_node": OVERSAMPLING, "bandwidth": BANDWIDTH, "d_a": variance, "d_m": variance}
    source = hw.open_device("delay_loop", **settings).state_source
    return lambda: source.start_sequence(1, repeat_count).acquire_states(INPUTS).values


def build_jax_job(repeat_count: int, variance: float) -> Job:
    powers = np.float32((1 - RATE) ** np.arange(DELAY + 1))
    powers[powers < 1e-15] = 0  # subnormal weights would slow the product
    matrix = jnp.asarray(np.triu(linalg.toeplitz(RATE * powers[:-1])))
    shape = repeat_count, DELAY

    def advance_round_trip(x: jax.Array, step_inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        drive, noise = step_inputs
        output = jnp.sin(np.pi / 4 * (FEEDBACK_GAIN * x + drive)) ** 2
        normals = jax.random.normal(noise, shape) if repeat_count > 1 else noise
        x = (output + jnp.sqrt(variance + variance * output**2) * normals) @ matrix + x[:, -1:] * powers[1:]
        return x, x[:, OVERSAMPLING - 1 :: OVERSAMPLING]

    @jax.jit
    def run_loop(key: jax.Array, drives: jax.Array) -> jax.Array:
        # One trajectory is faster if all its noise is drawn in advance.
        noise = (
            jax.random.split(key, len(drives)) if repeat_count > 1 else jax.random.normal(key, drives.shape)
        )
        return jax.lax.scan(advance_round_trip, jnp.zeros(shape), (drives, noise))[1]

    key, drives = jax.random.key(0), jnp.asarray(ROUND_TRIPS)
    return lambda: np.asarray(run_loop(key, drives)).swapaxes(0, 1)


def build_lfilter_job(repeat_count: int, variance: float) -> Job:
    rng, coefficients = np.random.default_rng(0), (np.float32([RATE]), np.float32([1, RATE - 1]))

    def run_loop() -> np.ndarray:
        x, level = np.zeros((repeat_count, DELAY), np.float32), np.zeros((repeat_count, 1), np.float32)
        states = np.empty((repeat_count, len(ROUND_TRIPS), NODE_COUNT + 1), np.float32)
        for index, drive in enumerate(ROUND_TRIPS):
            output = np.sin(np.pi / 4 * (FEEDBACK_GAIN * x + drive)) ** 2
            output += np.sqrt(variance + variance * output**2) * rng.standard_normal(x.shape, np.float32)
            x, level = signal.lfilter(*coefficients, output, zi=level)
            states[:, index] = x[:, OVERSAMPLING - 1 :: OVERSAMPLING]
        return states

    return run_loop


def main() -> None:
    expected = np.ravel(build_hwnoise_job(1, 0.0)())
    for build_job in (build_jax_job, build_lfilter_job):
        np.testing.assert_allclose(np.ravel(build_job(1, 0.0)()), expected, atol=1e-5)
    print_header()
    for repeat_count, target in ((256, 8), (1, 4)):
        peers = {"JAX": build_jax_job(repeat_count, 1e-4), "lfilter": build_lfilter_job(repeat_count, 1e-4)}
        case = f"Delay loop, 50 nodes x 4 samples, 1,020 steps, repeat_count={repeat_count}"
        compare_timings(case, build_hwnoise_job(repeat_count, 1e-4), peers, target, rounds=3)


if __name__ == "__main__":
    main()
