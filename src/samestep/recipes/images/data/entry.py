"""A decoded set as one file, which is written a piece at a time and read by mapping it.

It holds a CRC-32 (4 bytes), a line of JSON padded to a multiple of 64 bytes, every label, and
then every image. The training split comes first in both.
"""

import errno
import json
import math
import mmap
import os
import warnings
import zlib
from pathlib import Path

import numpy as np
import torch

from . import disk, limits
from .imageset import Contents, ImageSet, Split
from .progress import progress

_CRC_BYTES = 4
_ALIGNMENT = 64
CHECKED_WHOLE_BYTES = 2**28
_SPOT_COUNT = 64
_SPOT_BYTES = 2**12


def write_entry(path: Path, fingerprint: str, source: str, name: str, contents: Contents) -> None:
    labels = np.concatenate([contents.train_labels, contents.test_labels], dtype=np.int64)
    header = {
        "fingerprint": fingerprint,
        "classes": contents.classes,
        "train_count": len(contents.train_labels),
        "shape": (len(labels), *contents.shape),
    }
    line = json.dumps(header).encode()
    line += b" " * (-(_CRC_BYTES + len(line) + 1) % _ALIGNMENT) + b"\n"
    images_at = _CRC_BYTES + len(line) + labels.nbytes
    size = images_at + len(labels) * math.prod(contents.shape)
    limits.check_bytes(size, limits.MAX_SET_BYTES, f"Decoded, {source}")
    with disk.replacing(path) as file:
        disk.check_room(path.parent, size, f"Decoded, {source}")
        file.writelines([bytes(_CRC_BYTES), line, labels.data])
        with progress(f"Decoding {name}", len(labels), "images") as bar:
            for piece in contents.pixels:
                file.write(np.ascontiguousarray(piece).data)
                bar.update(len(piece))
        assert file.tell() == size
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages:
            checksum = _checksum(pages, images_at)
        if size > CHECKED_WHOLE_BYTES:
            os.fsync(file.fileno())  # Spot checks could miss what a power cut left unwritten.
        file.seek(0)
        file.write(checksum)


def read_entry(path: Path, fingerprint: str, name: str) -> ImageSet | None:
    """The entry's set, or None if it is missing, damaged or of another fingerprint."""
    try:
        with open(path, "rb") as file:
            pages = _map(file.fileno())
            file.seek(_CRC_BYTES)
            header = json.loads(file.readline(2**26))
            labels_at = file.tell()
        count, *_ = shape = header["shape"]
        images_at = labels_at + 8 * count
        if header["fingerprint"] != fingerprint or len(pages) != images_at + math.prod(shape):
            return None
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except (KeyError, TypeError, ValueError, RecursionError):  # Its checksum isn't known yet.
        return None
    if pages[:_CRC_BYTES] != _checksum(pages, images_at):
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        labels = torch.from_numpy(np.frombuffer(pages, np.int64, count, labels_at))
        images = torch.from_numpy(np.frombuffer(pages, np.uint8, -1, images_at).reshape(shape))
    cut = header["train_count"]
    train, test = Split(images[:cut], labels[:cut]), Split(images[cut:], labels[cut:])
    return ImageSet(name, tuple(header["classes"]), train, test)


def _map(descriptor: int) -> mmap.mmap:
    try:
        # Copy-on-write: the tensors are writable, as torch expects, and the file is safe.
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        # The kernel refuses that for a file that it would lack the memory to copy.
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


def _checksum(pages: mmap.mmap, images_at: int) -> bytes:
    """Of everything; in a large entry, of the header, the labels and spots among the images."""
    with memoryview(pages) as view:
        if len(view) <= CHECKED_WHOLE_BYTES:
            crc = zlib.crc32(view[_CRC_BYTES:])
        else:
            crc = zlib.crc32(view[_CRC_BYTES:images_at])
            span = len(view) - _SPOT_BYTES - images_at
            for spot in range(_SPOT_COUNT):
                start = images_at + span * spot // (_SPOT_COUNT - 1)
                crc = zlib.crc32(view[start : start + _SPOT_BYTES], crc)
    return crc.to_bytes(_CRC_BYTES, "little")
