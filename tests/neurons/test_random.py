"""The random numbers, against published test vectors and exact distributions."""

import numba
import numpy as np
import pytest
from scipy import stats

import hwnoise as hw
from hwnoise.kernels.random import fill_normal, fill_words

MAX_SIGMAS = 4.5


@numba.njit
def fill_buffers(words, normals, key, stream, step, first):
    fill_words(words, len(words), key, stream, step, first)
    fill_normal(normals, len(normals), key, stream, step, first)


def draw_words_and_normals(count, key=0, stream=0, step=0, first=0):
    words, normals = np.empty(count, np.uint32), np.empty(count, np.float32)
    fill_buffers(words, normals, np.uint64(key), stream, step, first)
    return words, normals


def compute_reference_philox(counter, key):
    (a, b, c, d), (low, high) = counter, key
    for _ in range(7):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = second >> 32 ^ b ^ low, second % 2**32, first >> 32 ^ d ^ high, first % 2**32
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def test_words_are_philox_with_seven_rounds():
    # The known-answer vectors of the Random123 library.
    assert compute_reference_philox([0] * 4, [0] * 2) == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]
    assert compute_reference_philox(
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0]
    ) == [*(0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A)]
    first = 4 * (5 * 2**32 + 80)
    words, _ = draw_words_and_normals(64, key=0xFEDCBA9876543210, stream=7, step=2**31 + 9, first=first)
    by_counter = words.reshape(2, 2, 8, 2).transpose(0, 2, 1, 3).reshape(16, 4)
    key = 0x76543210, 0xFEDCBA98
    assert by_counter.tolist() == [
        compute_reference_philox([80 + lane, 2**31 + 9, 7, 5], key) for lane in range(16)
    ]


def test_a_range_may_cross_into_the_next_upper_counter_word():
    words, _ = draw_words_and_normals(192, key=3, first=4 * 2**32 - 32)
    by_counter = words.reshape(-1, 2, 8, 2).transpose(0, 2, 1, 3).reshape(-1, 4)
    counters = range(2**32 - 8, 2**32 + 40)
    assert by_counter.tolist() == [
        compute_reference_philox([i % 2**32, 0, 0, i >> 32], (3, 0)) for i in counters
    ]


def test_normals_are_box_muller_of_those_words():
    words, normals = draw_words_and_normals(2**18, key=3)
    radius_words, angle_words = words.reshape(-1, 2, 16).transpose(1, 0, 2)
    radius = np.sqrt(-2 * np.log(((radius_words >> 1) + 0.5) / 2**31)) * (1 - 2.0 * (angle_words & 1))
    angle = np.pi * angle_words.view(np.int32) / 2**32
    exact = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    np.testing.assert_allclose(normals, exact.ravel(), atol=1e-4)


def test_moments_and_tails_to_five_sigma():
    limits, batches, size = np.array([1, 2, 3, 4, 5]), 48, 2**22
    tail_counts, powers = np.zeros((2, len(limits))), np.zeros(4)
    for step in range(batches):
        z = draw_words_and_normals(size, key=11, step=step)[1]
        tail = z[np.abs(z) > 3]
        tail_counts[:, 2:] += [(sign * tail[:, None] > limits[2:]).sum(axis=0) for sign in (1, -1)]
        tail_counts[:, :2] += [
            [np.count_nonzero(z > 1), np.count_nonzero(z > 2)],
            [(z < -1).sum(), (z < -2).sum()],
        ]
        square = z * z
        powers += [z.sum(), square.sum(), (square * z).sum(), (square * square).sum()]
    count = batches * size
    expected = count * stats.norm.sf(limits)
    assert expected[-1] > 50
    assert np.all(np.abs(tail_counts - expected) < MAX_SIGMAS * np.sqrt(expected))
    assert np.all(
        np.abs(powers / count - [0, 1, 0, 3]) < MAX_SIGMAS * np.sqrt(np.array([1, 2, 15, 96]) / count)
    )


def record_noise(device, steps=64, repeats=64, n=101):
    reservoir = hw.Reservoir(w_in=np.ones(n), w_res=np.zeros((n, n)))
    return hw.esn_noise(device, reservoir, np.zeros(steps), repeats=repeats, record_states=True).states


def assert_uncorrelated(first, second):
    for power in (1, 2):
        correlation = np.corrcoef(first.ravel() ** power, second.ravel() ** power)[0, 1]
        assert abs(correlation) < MAX_SIGMAS / np.sqrt(first.size)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["steps", "repeats", "neurons"])
@pytest.mark.parametrize("lag", [1, 2, 8, 16, 32])
def test_no_correlation_along_an_axis(axis, lag):
    z = np.moveaxis(record_noise(hw.open_device("linear", seed=1, d_a=1.0)), axis, 0)
    assert_uncorrelated(z[lag:], z[:-lag])


def test_no_correlation_across_calls_or_neighbouring_seeds():
    device = hw.open_device("linear", seed=1, d_a=1.0)
    first = record_noise(device)
    assert_uncorrelated(first, record_noise(device))
    assert_uncorrelated(first, record_noise(hw.open_device("linear", seed=2, d_a=1.0)))
    assert_uncorrelated(*(device.neurons.respond(np.zeros(100_000)) for _ in range(2)))
    assert_uncorrelated(*(draw_words_and_normals(2**18, key=key)[1] for key in (1, 2)))
    assert np.array_equal(first, record_noise(hw.open_device("linear", seed=1, d_a=1.0)))
