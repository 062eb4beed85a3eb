"""Decode once, and share the pixels between processes through a memory-mapped file.

An entry is one file: the CRC-32 of the rest (4 bytes), a line of JSON padded to a multiple of
64 bytes, then the training labels, test labels, training images and test images.
"""

import hashlib
import json
import math
import mmap
import os
import zlib
from collections.abc import Callable
from pathlib import Path

import filelock
import numpy as np

from .atomic import replacing
from .imageset import DataError, ImageSet, split_of
from .progress import notice

# Raise this when the entry's layout changes, or the pixels or order that a source decodes to.
_VERSION = 1
_CRC_BYTES = 4
_ALIGNMENT = 64
LOCK_TIMEOUT_S = 2 * 3600.0


def cache_folder() -> Path:
    if chosen := os.environ.get("SAMESTEP_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "samestep")


def cached(source: str, fingerprint: str, build: Callable[[], ImageSet]) -> ImageSet:
    """The entry for `source`, built first unless it is whole and has this fingerprint.

    A source has one entry, so a set that is edited often doesn't fill the disk.
    """
    key = hashlib.sha256(os.fsencode(f"{_VERSION} {source}")).hexdigest()[:24]
    entry = cache_folder() / "images" / f"{key}.pixels"
    # Entries appear atomically, so reading needs no lock, and works in a read-only cache.
    if (found := _read(entry, fingerprint)) is not None:
        return found
    try:
        lock = _acquire(entry.with_suffix(".lock"), source)
    except OSError as error:
        _notice_unwritable(error)
        return build()
    try:
        if (found := _read(entry, fingerprint)) is not None:
            return found
        if entry.exists():
            notice(f"The cached copy of {source} is stale or damaged: making it again.")
        built = build()
        try:
            # Under the lock, a partial file can only be one that a killed process left.
            for partial in entry.parent.glob(f".{entry.name}.*"):
                partial.unlink(missing_ok=True)
            _write(entry, fingerprint, built)
        except OSError as error:
            _notice_unwritable(error)
            return built
        # The builder too takes the shared pages, and lets its private copy go.
        return _read(entry, fingerprint) or built
    finally:
        lock.release()


def _acquire(path: Path, source: str) -> filelock.BaseFileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        notice(f"Waiting for another process to prepare {source}.")
        try:
            lock.acquire(timeout=LOCK_TIMEOUT_S)
        except filelock.Timeout as error:
            raise DataError(
                f"{path} has been held by another process for {LOCK_TIMEOUT_S:g} s. "
                "End that process, or set SAMESTEP_CACHE to another folder."
            ) from error
    return lock


def _notice_unwritable(error: OSError) -> None:
    notice(
        f"The cache {cache_folder()} can't be written ({error.strerror or error}), so each "
        "process prepares its own copy of the data. Set SAMESTEP_CACHE to a writable folder."
    )


def _write(entry: Path, fingerprint: str, data: ImageSet) -> None:
    tensors = (data.train.labels, data.test.labels, data.train.images, data.test.images)
    header = {
        "fingerprint": fingerprint,
        "name": data.name,
        "classes": data.classes,
        "shapes": [tuple(tensor.shape) for tensor in tensors],
    }
    line = json.dumps(header).encode()
    line += b" " * (-(_CRC_BYTES + len(line) + 1) % _ALIGNMENT) + b"\n"
    parts = [memoryview(line), *(tensor.numpy().data for tensor in tensors)]
    crc = 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    with replacing(entry) as file:
        file.write(crc.to_bytes(_CRC_BYTES, "little"))
        file.writelines(parts)


def _read(entry: Path, fingerprint: str) -> ImageSet | None:
    """The entry's set, or None if it is missing, damaged or of another fingerprint."""
    try:
        with open(entry, "rb") as file:
            # Copy-on-write: the tensors are writable, as torch expects, and the file is safe.
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError):  # An empty file can't be mapped.
        return None
    if zlib.crc32(memoryview(pages)[_CRC_BYTES:]) != int.from_bytes(pages[:_CRC_BYTES], "little"):
        return None
    offset = pages.find(b"\n", _CRC_BYTES) + 1
    if not offset:  # The CRC of nothing is zero, so a few zero bytes get this far.
        return None
    header = json.loads(pages[_CRC_BYTES:offset])
    if header["fingerprint"] != fingerprint:
        return None
    arrays = []
    for shape, dtype in zip(header["shapes"], ("i8", "i8", "u1", "u1"), strict=True):
        arrays.append(np.frombuffer(pages, dtype, math.prod(shape), offset).reshape(shape))
        offset += arrays[-1].nbytes
    train_labels, test_labels, train_images, test_images = arrays
    return ImageSet(
        header["name"],
        tuple(header["classes"]),
        split_of(train_images, train_labels),
        split_of(test_images, test_labels),
    )
