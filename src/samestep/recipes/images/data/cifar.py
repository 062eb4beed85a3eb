"""CIFAR-10 and CIFAR-100, in their Python and binary forms."""

import codecs
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from .files import Files
from .imageset import Contents, DataError, Labels, Pixels
from .pickles import as_text, unpickle

_SHAPE = (3, 32, 32)
_IMAGE_BYTES = 3 * 32 * 32
_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))


@dataclass(frozen=True)
class _Form:
    train: tuple[str, ...]
    test: str
    class_names: str
    class_count: int
    label_bytes: int | None
    """How many bytes precede each image; the last is its label. None means pickles."""


_FORMS = (
    _Form(_BATCHES, "test_batch", "batches.meta", 10, None),
    _Form(tuple(f"{name}.bin" for name in _BATCHES), "test_batch.bin", "batches.meta.txt", 10, 1),
    _Form(("train",), "test", "meta", 100, None),
    _Form(("train.bin",), "test.bin", "fine_label_names.txt", 100, 2),
)


def read_cifar(files: Files) -> Contents | None:
    """The CIFAR set among `files`, or None if there is no sign of one."""
    found = [(form, sign) for form in _FORMS if (sign := files.find(*form.train, form.test))]
    if not found:
        return None
    if len(found) > 1:
        raise files.several_sets([sign for _, sign in found])
    form, sign = found[0]
    folder = posixpath.dirname(sign)
    names = [posixpath.join(folder, base) for base in (*form.train, form.test)]
    classes = _read_classes(files, posixpath.join(folder, form.class_names), form)
    # Each batch is read twice, so that only one is in memory at a time.
    *train, test = (_read_batch(files, name, form)[1] for name in names)
    pixels = (_read_batch(files, name, form)[0] for name in names)
    return Contents(classes, np.concatenate(train), test, _SHAPE, pixels)


def _read_batch(files: Files, name: str, form: _Form) -> tuple[Pixels, Labels]:
    if name not in files.names:
        raise DataError(f"{files.where(name)} is missing. Fetch the whole set again.")
    data = files.read(name)
    with _parsing(files.where(name)):
        if form.label_bytes is None:
            batch = unpickle(data)
            images = batch["data"]
            labels = np.asarray(batch["labels" if form.class_count == 10 else "fine_labels"])
        else:
            record_bytes = form.label_bytes + _IMAGE_BYTES
            if len(data) % record_bytes:
                raise ValueError(f"its size is not a multiple of {record_bytes:,} bytes")
            records = np.frombuffer(data, np.uint8).reshape(-1, record_bytes)
            images, labels = records[:, form.label_bytes :], records[:, form.label_bytes - 1]
        if not len(labels):
            raise ValueError("it is empty")
        if images.dtype != np.uint8 or images.shape != (*labels.shape, _IMAGE_BYTES):
            raise ValueError(f"it has {len(labels):,} labels for pixels of shape {images.shape}")
        if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= form.class_count:
            raise ValueError(f"it has a label outside 0 to {form.class_count - 1}")
    return images, labels.astype(np.int64)


def _read_classes(files: Files, wanted: str, form: _Form) -> tuple[str, ...]:
    name = next((name for name in files.names if name.lower() == wanted.lower()), None)
    if name is None:
        return tuple(map(str, range(form.class_count)))
    data = files.read(name)
    with _parsing(files.where(name)):
        if form.label_bytes is None:
            names = unpickle(data)["label_names" if form.class_count == 10 else "fine_label_names"]
        else:
            is_utf16 = data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            lines = data.decode("utf-16" if is_utf16 else "utf-8-sig").splitlines()
            names = [line.strip() for line in lines if line.strip()]
        if len(names) != form.class_count:
            raise ValueError(f"it names {len(names)} classes, not {form.class_count}")
        return tuple(map(as_text, names))


@contextmanager
def _parsing(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # There is no end to what a malformed pickle can raise.
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise DataError(
            f"{where} is truncated or not a CIFAR file ({cause}). Fetch the set again."
        ) from error
