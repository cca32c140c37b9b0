"""Labelled images: the bundled digits, the MNIST test set, and users' IDX and NumPy files."""

import gzip
import logging
import math
import re
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from hwnoise.core.errors import InputError
from hwnoise.core.types import Array
from hwnoise.core.validation import validate_array

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_HASHES = {
    "t10k-images-idx3-ubyte.gz": "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
_MAX_ARRAY_BYTES = 32 * 2**30
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGE_WORDS = {"images", "image", "imgs", "x", "data", "inputs"}
_LABEL_WORDS = {"labels", "label", "y", "targets", "target"}
_ARRAY_FILE_PATTERN = re.compile(r"(idx\d-\w+(\.gz)?|\.idx|\.np[yz])$", re.IGNORECASE)
_CORRUPTION_ERRORS = (OSError, EOFError, ValueError, struct.error, zipfile.BadZipFile, zlib.error)


def bundled_lenet() -> Path:
    """Return the path of the trained LeNet that comes with the package.

    Returns
    -------
    pathlib.Path
        An ONNX model that classifies the digits that `black_on_white` returns.

    Examples
    --------
    >>> import hwnoise as hw
    >>> hw.bundled_lenet().name
    'lenet.onnx'
    """
    return _BUNDLED_DIRECTORY / "lenet.onnx"


def infer_white_level(digits: Array) -> int:
    """Return the pixel value of white in `digits`: 1, or the maximum of 8 or 16 bits."""
    max_value = digits.max()
    return 1 if max_value <= 1 else 255 if max_value < 2**9 else 2**16 - 1


def black_on_white(digits: Array) -> Array:
    """Convert MNIST digits, which are white on black, to the input of the bundled LeNet.

    Parameters
    ----------
    digits : numpy.ndarray
        Images of 28 by 28 pixels, with the images along the first axis. White is 1, 255 or 65,535, whichever
        their largest value suggests.

    Returns
    -------
    numpy.ndarray
        The value 1 - pixel / white as [image, 1, 28, 28], in single precision.

    Raises
    ------
    InputError
        If the images have another size.

    Examples
    --------
    >>> import hwnoise as hw
    >>> hw.black_on_white(hw.load_images(None)[0]).shape
    (2000, 1, 28, 28)
    """
    if digits.shape[1:] not in ((28, 28), (784,), (1, 28, 28), (28, 28, 1)):
        raise InputError(f"LeNet takes images of 28 by 28 pixels, not of shape {digits.shape[1:]}.")
    return 1 - digits.reshape(-1, 1, 28, 28).astype(np.float32) / infer_white_level(digits)


def load_images(source: str | Path | None, labels: Path | None = None) -> tuple[Array, Array]:
    """Read labelled images. Of several splits, the test split is read.

    Parameters
    ----------
    source : str, path-like or None
        An IDX, NPY or NPZ file, or a directory of such files. None selects the 2,000 bundled digits, and
        "mnist" downloads the official test set once.
    labels : path-like, optional
        The file of labels. It is needed only if they are neither in `source` nor in a file with a matching
        name beside it.

    Returns
    -------
    images : numpy.ndarray
        The images, in their stored type and shape.
    labels : numpy.ndarray
        The class index of each image.

    Raises
    ------
    InputError
        If a file cannot be read or downloaded, its arrays are ambiguous, or the counts differ.

    Examples
    --------
    >>> import hwnoise as hw
    >>> images, labels = hw.load_images(None)
    >>> images.shape, labels.shape
    ((2000, 28, 28), (2000,))
    """
    if source is None or (source == "mnist" and not Path(source).exists()):
        if labels is not None:
            raise InputError(f"The label file {labels} requires an image file.")
        path = _BUNDLED_DIRECTORY / "digits.npz" if source is None else _download_mnist()
    elif (path := Path(source).expanduser()).is_dir():
        path = _find_image_file(path)
    names = _list_array_names(path)
    image_name = _find_image_array(names, path)
    images = _read_array(path, image_name)
    if images.ndim < 2:
        raise InputError(f"{path} holds an array of shape {images.shape}, not images; is it the label file?")
    validate_array(f"The images in {path}", images, images.dtype)
    if labels is None and len(names) > 1:
        labels, label_names = path, [name for name in names if name != image_name]
    else:
        labels = _find_label_file(path) if labels is None else Path(labels).expanduser()
        label_names = _list_array_names(labels)
    matches = _match_label_names(image_name or path.stem, label_names) or label_names
    label_name = _get_unique_match(matches, "labels", label_names, labels)
    classes = _convert_labels(_read_array(labels, label_name), labels)
    if len(classes) != len(images):
        raise InputError(f"{path} holds {len(images):,} images, but {labels} has {len(classes):,} labels.")
    return images, classes


def _download_mnist() -> Path:
    import pooch

    store = pooch.create(pooch.os_cache("hwnoise"), MNIST_URL, env="HWNOISE_CACHE", registry=MNIST_HASHES)
    try:
        images, _ = map(store.fetch, MNIST_HASHES)
    except ValueError:
        raise InputError(f"A file from {MNIST_URL} has the wrong hash, and was discarded.") from None
    except OSError as error:
        raise InputError(
            f"Cannot download MNIST from {MNIST_URL} ({type(error).__name__}); "
            f"download {' and '.join(MNIST_HASHES)} manually, and pass their directory as data."
        ) from None
    return Path(images)


def _split_words(name: str) -> set[str]:
    """Return the words of a name such as x_test, testX, Xtest or t10k-images-idx3-ubyte."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=^[xyXY])(?=train|test|val)", " ", name)
    return set(re.findall(r"[a-z0-9]+", spaced.lower())) - {"gz"}


def _filter_names(names: list[str], words: set[str]) -> list[str]:
    return [name for name in names if _split_words(name) & words]


def _match_image_names(names: list[str]) -> list[str]:
    """Return the `names` that do not denote labels, restricted to the test split if there is one."""
    candidates = [name for name in names if not _split_words(name) & _LABEL_WORDS]
    return _filter_names(candidates, {"test", "t10k"}) or candidates


def _match_label_names(image_name: str, names: list[str]) -> list[str]:
    """Return the `names` that denote labels, and otherwise have the same words as `image_name`."""

    def identify_split(name: str) -> set[str]:
        words = _split_words(name) - _IMAGE_WORDS - _LABEL_WORDS
        return {word for word in words if not re.fullmatch(r"idx\d", word)}

    label_names = _filter_names(names, _LABEL_WORDS)
    return [name for name in label_names if identify_split(name) == identify_split(image_name)]


def _get_unique_match(matches: list[str], content: str, names: list[str], path: Path) -> str:
    if len(matches) != 1:
        cause = f"Cannot determine which array of {path} holds the {content} ({', '.join(names)})"
        raise InputError(f"{cause}; name them images and labels.")
    return matches[0]


def _find_image_array(names: list[str], path: Path) -> str:
    """Return the array whose name denotes images, or else the larger of two."""
    matches = _match_image_names(_filter_names(names, _IMAGE_WORDS))
    return _get_unique_match(names[:1] if not matches and len(names) <= 2 else matches, "images", names, path)


def _list_array_files(directory: Path) -> list[str]:
    """List IDX and NumPy file names, except hidden files and compressed copies of uncompressed files."""
    names = {f.name for f in directory.iterdir() if _ARRAY_FILE_PATTERN.search(f.name) and f.is_file()}
    return sorted(name for name in names - {f"{name}.gz" for name in names} if not name.startswith("."))


def _find_image_file(root: Path) -> Path:
    for directory in (root, root / "raw", root / "MNIST" / "raw"):  # torchvision uses ROOT/NAME/raw.
        if directory.is_dir() and (names := _list_array_files(directory)):
            if len(matches := _match_image_names(names)) != 1:
                raise InputError(f"Cannot determine the image file in {directory}: {', '.join(names)}.")
            logging.getLogger("hwnoise").info("Reading images from %s.", directory / matches[0])
            return directory / matches[0]
    raise InputError(f"The directory {root} holds no IDX, NPY or NPZ file.")


def _find_label_file(image_path: Path) -> Path:
    if matches := _match_label_names(image_path.name, _list_array_files(image_path.parent)):
        return image_path.with_name(matches[0])
    raise InputError(f"{image_path} holds no labels, and no sibling file has a matching name; pass labels.")


def _read_signature(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(2)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _list_array_names(path: Path) -> list[str]:
    """List the arrays of an NPZ file, the largest first. Any other file has one array, named ""."""
    if _read_signature(path) != b"PK":
        return [""]
    try:
        with zipfile.ZipFile(path) as archive:
            members = sorted(archive.infolist(), key=lambda member: -member.file_size)
    except _CORRUPTION_ERRORS as error:
        raise InputError(f"{path} is corrupt or truncated: {error}.") from None
    names = [member.filename.removesuffix(".npy") for member in members if member.filename.endswith(".npy")]
    if not names:
        raise InputError(f"{path} holds no NumPy array; save the images and labels with numpy.savez.")
    return names


def _read_array(path: Path, name: str) -> Array:
    """Detect the format by signature, since browsers decompress a .gz file and keep its name."""
    signature = _read_signature(path)
    try:
        if signature == b"PK":
            with np.load(path) as archive:
                _check_size(archive.zip.getinfo(f"{name}.npy").file_size, path)
                return np.asarray(archive[name])
        if signature == b"\x93N":
            _check_size(path.stat().st_size, path)
            return np.asarray(np.load(path))
        return _read_idx(path, is_compressed=signature == b"\x1f\x8b")
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} declares an array that exceeds the available memory.") from None
    except _CORRUPTION_ERRORS as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{path} holds Python objects, which are never loaded; save numbers.") from None
        raise InputError(f"{path} is corrupt or truncated: {str(error).rstrip('.')}.") from None


def _read_idx(path: Path, is_compressed: bool) -> Array:
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not 1 <= magic[3] <= 8:
            raise InputError(f"{path} is not an IDX, NPY or NPZ file.")
        dtype = np.dtype(_IDX_TYPES[magic[2]])
        shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
        _check_size(byte_count := math.prod(shape) * dtype.itemsize, path)
        content = np.empty(byte_count, np.uint8)
        if file.readinto(content.data) < byte_count or file.read(1):
            raise InputError(f"{path} is corrupt or truncated: its length does not match its shape, {shape}.")
    return content.view(dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _check_size(byte_count: int, path: Path) -> None:
    if byte_count > _MAX_ARRAY_BYTES:
        limit = f"{_MAX_ARRAY_BYTES >> 30} GB"
        raise InputError(f"{path} holds an array of {byte_count / 2**30:,.0f} GB; the limit is {limit}.")


def _convert_labels(labels: Array, path: Path) -> Array:
    """Convert stored labels (a vector, a column, one-hot rows, or digit strings) to int64 [n]."""
    if labels.dtype.kind in "US":
        if not all(label.isascii() and label.isdigit() for label in labels.flat):
            raise InputError(f"The labels in {path} are names; save one class index per image, from 0.")
        labels = labels.astype(np.float64)
    indices = validate_array(f"The labels in {path}", labels)
    if indices.ndim == 2 and 1 in indices.shape:
        indices = indices.ravel()
    elif indices.ndim == 2 and np.isin(indices, (0, 1)).all() and (indices.sum(axis=1) == 1).all():
        indices = indices.argmax(axis=1)
    if indices.ndim != 1 or (indices % 1).any() or not 0 <= indices.min() <= indices.max() < 2**31:
        raise InputError(f"The labels in {path} must be one class index per image, from 0, or one-hot rows.")
    return indices.astype(np.int64)
