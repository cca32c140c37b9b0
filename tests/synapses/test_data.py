import functools
import gzip
import hashlib
import struct
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, strategies as st

from hwnoise.core.errors import InputError
from hwnoise.inference import datasets
from hwnoise.inference.datasets import black_on_white, bundled_lenet, load_images

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 4), dtype=np.uint8)
LABELS = np.array([2, 0, 1, 1, 2, 0], np.uint8)
TRAIN_IMAGES, TRAIN_LABELS = IMAGES[::-1][:4], LABELS[::-1][:4]


def encode_idx(array, type_code=0x08):
    return struct.pack(f">2xBB{array.ndim}I", type_code, array.ndim, *array.shape) + array.tobytes()


def write_mnist_directory(directory, name="{}-{}-idx{}-ubyte", compress=bytes):
    directory.mkdir(parents=True, exist_ok=True)
    for split, images, labels in (("t10k", IMAGES, LABELS), ("train", TRAIN_IMAGES, TRAIN_LABELS)):
        (directory / name.format(split, "images", 3)).write_bytes(compress(encode_idx(images)))
        (directory / name.format(split, "labels", 1)).write_bytes(compress(encode_idx(labels)))
    return directory


def assert_loads(*arguments, images=IMAGES, labels=LABELS):
    actual_images, actual_labels = load_images(*arguments)
    np.testing.assert_array_equal(actual_images, images, strict=True)
    np.testing.assert_array_equal(actual_labels, labels.astype(np.int64), strict=True)


def measure_lenet_accuracy(digits, labels):
    session = onnxruntime.InferenceSession(bundled_lenet())
    batches = np.split(black_on_white(digits), len(digits) // 500)
    scores = np.concatenate([session.run(None, {"image": batch})[0] for batch in batches])
    return np.mean(scores.argmax(1) == labels)


def test_bundled_digits_are_balanced_and_white_on_black():
    digits, labels = load_images(None)
    assert (digits.shape, digits.dtype) == ((2000, 28, 28), np.uint8)
    np.testing.assert_array_equal(labels, np.tile(np.arange(10), 200))
    assert np.median(digits) == 0
    assert measure_lenet_accuracy(digits, labels) > 0.98


def test_bundled_lenet_has_the_essay_architecture():
    model = onnx.load(bundled_lenet())
    onnx.checker.check_model(model, full_check=True)
    assert sum(np.prod(constant.dims) for constant in model.graph.initializer) == 431_080
    weighted_nodes = [node.name for node in model.graph.node if len(node.input) > 1]
    assert weighted_nodes == ["layer1", "layer4", "layer8", "layer10"]


def test_bundled_lenet_accuracy_on_mnist_test_set(reference_data):
    digits, labels = load_images(reference_data / "mnist")
    assert len(labels) == 10_000
    assert measure_lenet_accuracy(digits, labels) >= 0.985


def test_bundled_digits_are_training_images_with_their_labels(reference_data):
    images, labels = load_images(reference_data / "mnist" / "train-images-idx3-ubyte.gz")
    labels_by_image = {image.tobytes(): label for image, label in zip(images, labels, strict=True)}
    digits, classes = load_images(None)
    assert [labels_by_image[digit.tobytes()] for digit in digits] == classes.tolist()


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("{}-{}-idx{}-ubyte", bytes),
        ("{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}-idx{}-ubyte.gz", bytes),
        ("{}-{}.idx{}-ubyte", bytes),
        ("emnist-digits-{}-{}-idx{}-ubyte.gz", gzip.compress),
    ],
)
def test_idx_files_load_by_path_and_by_directory(tmp_path, name, compress):
    directory = write_mnist_directory(tmp_path / "my images (labels too)", name, compress)
    (directory / f"._{name.format('t10k', 'images', 3)}").write_bytes(b"a resource fork")
    assert_loads(directory)
    assert_loads(str(directory / name.format("t10k", "images", 3)))
    assert_loads(directory / name.format("train", "images", 3), images=TRAIN_IMAGES, labels=TRAIN_LABELS)


def test_torchvision_directory_with_compressed_duplicates_loads(tmp_path):
    write_mnist_directory(tmp_path / "MNIST" / "raw")
    write_mnist_directory(tmp_path / "MNIST" / "raw", "{}-{}-idx{}-ubyte.gz", gzip.compress)
    assert_loads(tmp_path)
    assert_loads(tmp_path / "MNIST")


def test_idx_numbers_are_big_endian(tmp_path):
    (tmp_path / "a").write_bytes(encode_idx(IMAGES.astype(">f4"), 0x0D))
    (tmp_path / "b").write_bytes(encode_idx(LABELS.astype(">i4"), 0x0C))
    assert_loads(tmp_path / "a", tmp_path / "b", images=IMAGES.astype(np.float32))


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"y": LABELS, "X": IMAGES},
        {"arr_0": IMAGES, "arr_1": LABELS},
        {"data": IMAGES, "target": LABELS.astype(str), "target_names": np.array(["a", "b", "c"])},
        {"x_train": TRAIN_IMAGES, "y_train": TRAIN_LABELS, "x_test": IMAGES, "y_test": LABELS},
        {"trainX": TRAIN_IMAGES, "trainY": TRAIN_LABELS, "testX": IMAGES, "testY": np.eye(3)[LABELS]},
        {"Xtrain": TRAIN_IMAGES, "ytrain": TRAIN_LABELS, "Xtest": IMAGES, "ytest": LABELS},
        {
            "val_images": IMAGES[::-1],
            "val_labels": LABELS[::-1],
            "test_images": IMAGES,
            "test_labels": LABELS[:, None],
        },
        {"digits": IMAGES, "classes": LABELS.astype(float)},
    ],
    ids=",".join,
)
def test_npz_array_names_are_recognised(tmp_path, arrays):
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    assert_loads(tmp_path / "set.npz")
    assert_loads(tmp_path)


def test_images_and_labels_in_two_numpy_files(tmp_path):
    np.savez(tmp_path / "kmnist-test-imgs.npz", IMAGES)
    np.savez(tmp_path / "kmnist-test-labels.npz", LABELS)
    assert_loads(tmp_path)
    np.save(tmp_path / "a.npy", IMAGES)
    np.save(tmp_path / "b.npy", LABELS)
    assert_loads(tmp_path / "a.npy", tmp_path / "b.npy")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES}, "holds no labels"),
        ({"images": IMAGES, "labels": LABELS[:5]}, "6 images, but .* 5 labels"),
        ({"images": IMAGES, "labels": LABELS - 0.5}, "one class index per image"),
        ({"images": IMAGES, "labels": np.array(list("abcabc"))}, "are names"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "Python objects"),
        ({"images": np.where(IMAGES > 9, IMAGES, np.nan), "labels": LABELS}, "holds NaN"),
        ({"images": IMAGES[:0], "labels": LABELS[:0]}, "empty"),
        ({"a": IMAGES, "b": IMAGES, "c": LABELS}, r"Cannot determine .*\(a, b, c\)"),
        ({"x_test": IMAGES, "x_train": IMAGES, "y_train": LABELS}, "Cannot determine .* labels"),
        ({"labels": LABELS}, "is it the label file"),
        ({}, "holds no NumPy array"),
        ({"images": IMAGES, "labels": np.array(["\N{SUPERSCRIPT TWO}"] * 6)}, "are names"),
    ],
)
def test_invalid_npz_file_raises(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_images(tmp_path / "set.npz")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX"),
        (b"<html>Not found</html>", "not an IDX"),
        (encode_idx(IMAGES)[:-1], "corrupt or truncated"),
        (encode_idx(IMAGES) + b"\0", "corrupt or truncated"),
        (gzip.compress(encode_idx(IMAGES))[:-20], "corrupt or truncated"),
        (b"PK\3\4", "corrupt or truncated"),
        (struct.pack(">4I", 0x803, 2**31, 2**31, 9), "the limit is 32 GB"),
    ],
    ids=range(7),
)
def test_corrupt_file_raises(tmp_path, content, message):
    (tmp_path / "images").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_images(tmp_path / "images")


@given(st.floats(0, 1, exclude_max=True), st.sampled_from(["set.npz", "a.npy", "a.gz"]))
def test_file_truncated_at_any_offset_raises(tmp_path_factory, fraction, name):
    directory = tmp_path_factory.mktemp("cut")
    np.savez(directory / "set.npz", images=IMAGES)
    np.save(directory / "a.npy", IMAGES)
    (directory / "a.gz").write_bytes(gzip.compress(encode_idx(IMAGES)))
    np.save(directory / "b.npy", LABELS)
    content = (directory / name).read_bytes()
    (directory / name).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(InputError):
        load_images(directory / name, directory / "b.npy")


def test_missing_file_and_empty_directory_raise(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        load_images(tmp_path / "absent.npz")
    with pytest.raises(InputError, match="holds no IDX"):
        load_images(tmp_path)
    with pytest.raises(InputError, match="requires an image file"):
        load_images(None, tmp_path / "labels.npy")


@pytest.fixture
def mirror_directory(tmp_path, monkeypatch):
    """A directory that is served on loopback as MNIST_URL."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = functools.partial(SimpleHTTPRequestHandler, directory=directory)
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(datasets, "MNIST_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("HWNOISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield directory
    server.shutdown()
    server.server_close()


def test_mnist_is_downloaded_once(mirror_directory, monkeypatch):
    write_mnist_directory(mirror_directory, "{}-{}-idx{}-ubyte.gz", gzip.compress)
    hashes = {
        name: hashlib.sha256((mirror_directory / name).read_bytes()).hexdigest()
        for name in datasets.MNIST_HASHES
    }
    monkeypatch.setattr(datasets, "MNIST_HASHES", hashes)
    assert_loads("mnist")
    for file in mirror_directory.iterdir():
        file.unlink()
    assert_loads("mnist")


def test_directory_named_mnist_is_read_without_download(mirror_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(write_mnist_directory(tmp_path / "mnist").parent)
    assert_loads("mnist")


def test_the_official_files_pass_the_hash_check(mirror_directory, reference_data):
    for name in datasets.MNIST_HASHES:
        (mirror_directory / name).write_bytes((reference_data / "mnist" / name).read_bytes())
    assert load_images("mnist")[1][:5].tolist() == [7, 2, 1, 0, 4]


def test_a_download_with_the_wrong_hash_is_discarded(mirror_directory, tmp_path):
    write_mnist_directory(mirror_directory, "{}-{}-idx{}-ubyte.gz", gzip.compress)
    with pytest.raises(InputError, match="wrong hash"):
        load_images("mnist")
    assert not list((tmp_path / "cache").iterdir())


def test_download_error_names_the_workaround(mirror_directory):
    with pytest.raises(InputError, match=r"Cannot download MNIST .* pass their directory"):
        load_images("mnist")
