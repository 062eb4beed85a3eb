"""Hugging Face's parquet layout: shards of each split, with an encoded image and a label a row."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from samestep.base.limits import LimitError, parse_json

from . import limits
from .decode import decoded
from .files import Files
from .folders import TEST_SPLITS, TRAIN_SPLITS
from .imageset import Contents, DataError, Labels

_IMAGE_COLUMNS = ("img", "image")
_LABEL_COLUMNS = ("label", "fine_label", "labels")
# Large batches of changing size fragment the heap, to several times what they hold.
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 8, 2**18
# train-00000-of-00002.parquet, train.parquet, cifar10-train.parquet, or train/0000.parquet.
_SHARD = re.compile(
    rf"(?P<folder>(.*/)?)([^/]*[-_])?(?P<split>{'|'.join(TRAIN_SPLITS + TEST_SPLITS)})"
    r"([-_/](?P<number>\d+)(-of-(?P<total>\d+))?(-\w+)?)?\.parquet",
    re.IGNORECASE,
)


class _Shard(NamedTuple):
    name: str
    image_column: str
    labels: Labels
    classes: tuple[str, ...]
    """Empty if the file names none."""


def read_parquet(files: Files) -> Contents | None:
    """The parquet set among `files`, or None if there is no sign of one."""
    found = [
        m for name in files.names if name.endswith(".parquet") and (m := _SHARD.fullmatch(name))
    ]
    if not found:
        return None
    if len(folders := sorted({match["folder"] or "./" for match in found})) > 1:
        raise files.several_sets(folders)
    train, test = (
        [_read_shard(files, name) for name in _shard_names(files, found, splits)]
        for splits in (TRAIN_SPLITS, TEST_SPLITS)
    )
    train_labels, test_labels = (np.concatenate([s.labels for s in each]) for each in (train, test))
    for shards, labels in ((train, train_labels), (test, test_labels)):
        if not len(labels):
            raise DataError(f"{files.where(shards[0].name)} has no rows. Write the split again.")

    def encoded(rows: slice) -> Iterator[tuple[str, bytes]]:
        images = (image for shard in train + test for image in _read_images(files, shard))
        return itertools.islice(images, rows.start, rows.stop, rows.step)

    return decoded(_classes(files, train + test), train_labels, test_labels, encoded)


def _shard_names(files: Files, found: list[re.Match[str]], splits: tuple[str, ...]) -> list[str]:
    """The files of the first of `splits` that has any, in order."""
    for split in splits:
        if shards := [match for match in found if match["split"].lower() == split]:
            break
    else:
        raise DataError(
            f"{files.where(found[0].string)} has no {splits[0]}-*.parquet beside it. "
            "Fetch or write both splits."
        )
    shards.sort(key=lambda match: int(match["number"] or 0))
    numbers = {match["number"] for match in shards}
    for match in shards:
        if match["total"] and not int(match["total"]) == len(numbers) == len(shards):
            raise DataError(
                f"{files.where(match.string)} is one of {int(match['total'])} shards, but its "
                f"split has {len(shards)} file(s). Fetch the missing ones, or remove the others."
            )
    return [match.string for match in shards]


@contextmanager
def _open_parquet(files: Files, name: str) -> Iterator[Any]:
    with files.open(name) as file:
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise DataError(
                f"Reading {files.where(name)} needs pyarrow. "
                "In a clone of samestep, run: pip install '.[parquet]'"
            ) from error
        try:
            # Without a buffer size, or with pre_buffer, a whole row group is read at once.
            yield pyarrow.parquet.ParquetFile(
                file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
        except MemoryError:
            raise  # Arrow's is also an ArrowException, but the file is not at fault.
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise DataError(
                f"{files.where(name)} is truncated or not a parquet file ({cause}). Fetch it again."
            ) from error


def _read_shard(files: Files, name: str) -> _Shard:
    where = files.where(name)
    with _open_parquet(files, name) as table:
        leaves = [column.path for column in table.schema]
        image = next((key for key in _IMAGE_COLUMNS if f"{key}.bytes" in leaves), None)
        label = next((key for key in _LABEL_COLUMNS if key in leaves), None)
        if image is None or label is None:
            raise DataError(
                f"{where} has the columns {', '.join(leaves)}. It needs an Image named "
                f"{' or '.join(_IMAGE_COLUMNS)}, and a ClassLabel named "
                f"{' or '.join(_LABEL_COLUMNS)}: rename or cast them."
            )
        limits.check_count(table.metadata.num_rows, limits.MAX_ROWS, "images", where)
        labels = table.read([label], use_threads=False).column(0).to_pylist()
        if len(labels) != table.metadata.num_rows:
            raise ValueError(f"it has {len(labels):,} labels for {table.metadata.num_rows:,} rows")
        classes = _class_names(table.schema_arrow.metadata, label)
    count = len(classes) or limits.MAX_CLASSES
    for row, value in enumerate(labels):
        if type(value) is not int or not 0 <= value < count:
            raise DataError(
                f"{where}, row {row:,}, has the label {value!r}, not a number from 0 to "
                f"{count - 1:,}. Make the column a ClassLabel, and leave out unlabelled rows."
            )
    return _Shard(name, image, np.array(labels, np.int64), classes)


def _class_names(metadata: dict[bytes, bytes] | None, column: str) -> tuple[str, ...]:
    try:
        features = parse_json((metadata or {})[b"huggingface"], "A parquet file's header")["info"][
            "features"
        ]
        return tuple(map(str, features[column]["names"]))
    except LimitError as error:
        raise DataError(f"{error}. Write the file again, with `datasets` or pyarrow.") from None
    except (KeyError, TypeError):  # Another tool wrote the file, or the labels are plain numbers.
        return ()


def _classes(files: Files, shards: list[_Shard]) -> tuple[str, ...]:
    for shard in shards:
        if shard.classes != shards[0].classes:
            raise DataError(
                f"{files.where(shard.name)} names other classes than {shards[0].name}. "
                "Give every split the same ClassLabel."
            )
    highest = max(int(shard.labels.max(initial=0)) for shard in shards)
    return shards[0].classes or tuple(map(str, range(highest + 1)))


def _rows_at_once(metadata: Any) -> int:
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    fitting: int = _BYTES_AT_ONCE * metadata.num_rows // max(1, size)
    return max(1, min(fitting, _ROWS_AT_ONCE))


def _read_images(files: Files, shard: _Shard) -> Iterator[tuple[str, bytes]]:
    where, count = files.where(shard.name), 0
    with _open_parquet(files, shard.name) as table:
        columns = [f"{shard.image_column}.bytes"]
        rows = _rows_at_once(table.metadata)
        for batch in table.iter_batches(rows, columns=columns, use_threads=False):
            for image in batch.column(0).to_pylist():
                if not (image and image["bytes"]):
                    raise DataError(
                        f"{where}, row {count:,}, holds no image, or only the path of one. Write "
                        "the file with its images embedded, or give --data the image folders."
                    )
                yield f"{where}, row {count:,},", image["bytes"]
                count += 1
        if count != len(shard.labels):
            raise ValueError(f"it has {count:,} images for {len(shard.labels):,} labels")
