"""MNIST's IDX files, gzipped or not."""

import gzip
import hashlib
import io
import math
import struct

import numpy as np

from . import limits
from .archives import READ_ERRORS
from .files import Files
from .imageset import DataError, ImageSet, Pixels, split_of

_STEMS = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")

# IDX holds no class names, and Fashion-MNIST uses MNIST's file names: its labels tell it apart.
_FASHION_LABELS_SHA256 = "657fbd221bfc9f4198cc14b5619cc33ec57c58dd0e47af4d99d6650759e869a7"
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def read_idx(files: Files, name: str) -> ImageSet | None:
    """The IDX set among `files`, or None if there is no sign of one."""
    found = [_find(files, stem) for stem in _STEMS]
    if not any(found):
        return None
    if None in found:
        raise DataError(
            f"{files.path} lacks {_STEMS[found.index(None)]}-ubyte(.gz). "
            "Put all four IDX files in one folder."
        )
    train_images, train_labels, test_images, test_labels = filter(None, found)
    train = _read_pair(files, train_images, train_labels)
    test = _read_pair(files, test_images, test_labels)
    if train[0].shape[1:] != test[0].shape[1:]:
        raise DataError(
            f"{files.where(test_images)} holds images of another size than {train_images}. "
            "Take all four files from one set."
        )
    classes = tuple(map(str, range(int(max(train[1].max(), test[1].max())) + 1)))
    if hashlib.sha256(train[1].tobytes()).hexdigest() == _FASHION_LABELS_SHA256:
        classes = _FASHION_CLASSES
    return ImageSet(name, classes, split_of(*train), split_of(*test))


def _find(files: Files, stem: str) -> str | None:
    # The name inside MNIST's own .gz files has a dot before "idx", and some tools restore it.
    spellings = (stem, stem.replace("-idx", ".idx"))
    return files.find(*(f"{start}-ubyte{end}" for end in ("", ".gz") for start in spellings))


def _read_pair(files: Files, images_name: str, labels_name: str) -> tuple[Pixels, Pixels]:
    images, labels = _read_array(files, images_name, 3), _read_array(files, labels_name, 1)
    if len(images) != len(labels):
        raise DataError(
            f"{files.where(labels_name)} holds {len(labels):,} labels for {len(images):,} images. "
            "Take all four files from one set."
        )
    return images[:, None], labels


def _read_array(files: Files, name: str, ndim: int) -> Pixels:
    data = files.read(name)
    # Browsers unpack a .gz and keep its name, so the content decides.
    stream = gzip.open(io.BytesIO(data)) if data[:2] == b"\x1f\x8b" else io.BytesIO(data)  # noqa: SIM115
    try:
        if stream.read(4) != bytes([0, 0, 8, ndim]):
            raise ValueError(f"its header is not that of a {ndim}-dimensional array of bytes")
        shape = struct.unpack(f">{ndim}I", stream.read(4 * ndim))
        if not (size := math.prod(shape)):
            raise ValueError("it is empty")
        limits.check_bytes(size, files.where(name))
        body = stream.read(size + 1)
        if len(body) != size:
            raise ValueError(f"it does not hold the {size:,} bytes that its header declares")
    except (*READ_ERRORS, struct.error) as error:
        raise DataError(
            f"{files.where(name)} is truncated or not an IDX file ({error}). Fetch it again."
        ) from error
    return np.frombuffer(body, np.uint8).reshape(shape)
