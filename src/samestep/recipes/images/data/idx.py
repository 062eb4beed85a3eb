"""MNIST's IDX files, gzipped or not."""

import gzip
import hashlib
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

import numpy as np

from . import limits
from .archives import READ_ERRORS
from .files import Files
from .imageset import Contents, DataError, Pixels

_STEMS = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
_PIECE_BYTES = 2**20

# IDX holds no class names, and Fashion-MNIST uses MNIST's file names: its labels tell it apart.
_FASHION_LABELS_SHA256 = "657fbd221bfc9f4198cc14b5619cc33ec57c58dd0e47af4d99d6650759e869a7"
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def read_idx(files: Files) -> Contents | None:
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
    shape, train = _read_pair(files, train_images, train_labels)
    test_shape, test = _read_pair(files, test_images, test_labels)
    if shape != test_shape:
        raise DataError(
            f"{files.where(test_images)} holds images of another size than {train_images}. "
            "Take all four files from one set."
        )
    classes = tuple(map(str, range(int(max(train.max(), test.max())) + 1)))
    if hashlib.sha256(train.tobytes()).hexdigest() == _FASHION_LABELS_SHA256:
        classes = _FASHION_CLASSES
    pixels = (piece for name in (train_images, test_images) for piece in _pieces(files, name, 3))
    return Contents(classes, train, test, shape, pixels)


def _find(files: Files, stem: str) -> str | None:
    # The name inside MNIST's own .gz files has a dot before "idx", and some tools restore it.
    spellings = (stem, stem.replace("-idx", ".idx"))
    return files.find(*(f"{start}-ubyte{end}" for end in ("", ".gz") for start in spellings))


def _read_pair(files: Files, images_name: str, labels_name: str) -> tuple[tuple[int, ...], Pixels]:
    """The shape of an image, and the labels."""
    with _open_idx(files, images_name, 3) as (_, (count, height, width)):
        if height * width > limits.MAX_IMAGE_PIXELS:
            raise ValueError(f"its images have more than {limits.MAX_IMAGE_PIXELS:,} pixels")
    with _open_idx(files, labels_name, 1) as (_, (label_count,)):
        if label_count != count:
            raise DataError(
                f"{files.where(labels_name)} holds {label_count:,} labels for {count:,} images. "
                "Take all four files from one set."
            )
    return (1, height, width), np.concatenate(list(_pieces(files, labels_name, 1)))


def _pieces(files: Files, name: str, ndim: int) -> Iterator[Pixels]:
    with _open_idx(files, name, ndim) as (stream, (count, *shape)):
        item_bytes = math.prod(shape)
        step = max(1, _PIECE_BYTES // item_bytes)
        mismatch = f"it does not hold the {count * item_bytes:,} bytes that its header declares"
        for start in range(0, count, step):
            size = min(step, count - start) * item_bytes
            if len(piece := stream.read(size)) != size:
                raise ValueError(mismatch)
            yield np.frombuffer(piece, np.uint8).reshape(-1, *shape)
        if stream.read(1):
            raise ValueError(mismatch)


@contextmanager
def _open_idx(files: Files, name: str, ndim: int) -> Iterator[tuple[IO[bytes], tuple[int, ...]]]:
    """Yield the file from the end of its header, and the shape that the header declares."""
    with files.open(name) as stream:
        # Browsers unpack a .gz and keep its name, so the content decides.
        is_gzip = stream.read(2) == b"\x1f\x8b"
        stream.seek(0)
        if is_gzip:
            stream = cast(IO[bytes], gzip.GzipFile(fileobj=stream, mode="rb"))
        try:
            if stream.read(4) != bytes([0, 0, 8, ndim]):
                raise ValueError(f"its header is not that of a {ndim}-dimensional array of bytes")
            shape = struct.unpack(f">{ndim}I", stream.read(4 * ndim))
            if not all(shape):
                raise ValueError("it is empty")
            limits.check_bytes(math.prod(shape), limits.MAX_SET_BYTES, files.where(name))
            limits.check_count(shape[0], limits.MAX_ROWS, "images", files.where(name))
            yield stream, shape
        except (*READ_ERRORS, struct.error) as error:
            raise DataError(
                f"{files.where(name)} is truncated or not an IDX file ({error}). Fetch it again."
            ) from error
