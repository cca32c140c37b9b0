"""Image dtypes and scales, and number formats on the command line."""

import json

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.workflows.studies.lenet import reproduce as workflow

DIGITS, LABELS = (array[:20] for array in hw.load_images(None))
EXPECTED = 1 - DIGITS[:, None] / 255
ENCODED_IMAGES = {
    "bytes": DIGITS,
    "int64": DIGITS.astype(np.int64),
    "float pixels": DIGITS.astype(np.float32),
    "16 bits": DIGITS.astype(np.uint16) * 257,
    "0 to 1": DIGITS / 255,
}


@pytest.mark.parametrize("encoding", ENCODED_IMAGES)
def test_black_on_white_accepts_any_bit_depth(encoding):
    np.testing.assert_allclose(hw.black_on_white(ENCODED_IMAGES[encoding]), EXPECTED, atol=1e-6)


@pytest.mark.parametrize(
    "stored", [*ENCODED_IMAGES.values(), 255 - DIGITS], ids=[*ENCODED_IMAGES, "inverted"]
)
def test_study_normalizes_every_encoding_to_the_same_images(stored, tmp_path, monkeypatch):
    def check_images(images, *_):
        np.testing.assert_allclose(images, EXPECTED, atol=1e-6)
        raise InterruptedError

    monkeypatch.setattr(workflow, "run_study", check_images)
    np.savez(tmp_path / "digits.npz", images=stored, labels=LABELS)
    with pytest.raises(InterruptedError):
        hw.reproduce_lenet(tmp_path / "study", data=tmp_path / "digits.npz")


@pytest.mark.parametrize("encoding", ["int64", "float pixels", "16 bits"])
def test_raw_pixels_other_than_uint8_require_divide(encoding):
    model, stored = hw.bundled_lenet(), ENCODED_IMAGES[encoding]
    with pytest.raises(hw.InputError, match="set divide to 255"):
        hw.prepare_images(model, stored)
    np.testing.assert_array_equal(hw.prepare_images(model, stored, divide=1)[:, 0], stored)


def test_ambiguous_thousands_separator_is_rejected(cli):
    run = cli("analog", "--device", "pcm", "--times", "86,400")
    assert (run.returncode, "write 86400 or 86 400" in run.stderr) == (2, True)


def test_a_list_may_follow_an_equals_sign(cli):
    run = cli("analog", "--device=pcm", "--times=0", "1,60", "--limit=10", "--trials=1", "--json")
    assert json.loads(run.stdout)["times"] == [0, 1, 60]


@pytest.mark.parametrize(("device", "setting"), [("generic", "d_write_a"), ("pcm", "write_noise_scale")])
def test_errors_that_would_overflow_are_rejected(device, setting):
    with pytest.raises(hw.InputError, match=setting):
        hw.open_device(device, **{setting: 1e60})
    stored = hw.open_device(device, **{setting: 1e6}).synapses.program(EXPECTED[0, 0], 1)
    assert np.isfinite(stored.values(60)).all()
