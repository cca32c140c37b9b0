"""The stratified sample of images that `--limit` selects."""

import numpy as np
from hypothesis import given, strategies as st

import hwnoise as hw
from hwnoise.inference.images import sample_classes


@given(sizes=st.lists(st.integers(1, 60), min_size=1, max_size=12), data=st.data())
def test_limit_samples_every_class_in_proportion(sizes, data):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    count = data.draw(st.integers(1, len(labels)))
    indices = sample_classes(labels, count)
    counts = np.bincount(labels[indices], minlength=len(sizes))
    assert len(set(indices)) == count
    assert np.count_nonzero(counts) == min(count, len(sizes))
    assert np.abs(counts - count * np.array(sizes) / len(labels)).max() <= 1 + len(sizes) * max(sizes) / len(
        labels
    )


def test_limit_option_samples_a_sorted_file(cli, tmp_path):
    images, labels = hw.load_images(None)
    np.savez(tmp_path / "sorted.npz", images=images[np.argsort(labels)], labels=np.sort(labels))
    options = "--limit=150", "--factors=1", "--trials=1", "--out", tmp_path / "run.h5"
    cli("weights", "--device=gaussian", "--data", tmp_path / "sorted.npz", *options)
    assert np.bincount(hw.load_run(tmp_path / "run.h5").record.arrays["labels"]).tolist() == [15] * 10
