"""Bounds on what is read. Each is checked against a declared size, before the bytes are made."""

from pathlib import Path

from .imageset import DataError

MAX_SET_BYTES = 2**40
"""Of an archive's unpacked contents, and of a set's decoded pixels. Neither is held in memory."""

MAX_FILE_BYTES = 2**30
"""Of a file that is read whole: an image, or a batch of CIFAR."""

MAX_FILES = 2_000_000
"""Their names are held in memory."""

MAX_ROWS = 100_000_000
"""Of an IDX or a parquet file. Their labels are held in memory."""

MAX_CLASSES = 100_000
MAX_IMAGE_PIXELS = 64_000_000

# Images hardly compress, so an archive that grows this much would only fill the disk.
MAX_GROWTH = 100
ANY_GROWTH_BYTES = 2**30


def check_bytes(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise DataError(
            f"{what} needs at least {size:,} bytes, and the limit is {limit:,}. "
            "Use fewer or smaller images."
        )


def check_unpacked(size: int, archive: Path, packed_size: int) -> None:
    limit = min(MAX_SET_BYTES, max(ANY_GROWTH_BYTES, MAX_GROWTH * packed_size))
    if size > limit:
        raise DataError(
            f"{archive} needs at least {size:,} bytes unpacked, and the limit for an archive of "
            f"its size is {limit:,}. If you trust it, unpack it and give --data the folder."
        )


def check_count(count: int, limit: int, unit: str, where: str) -> None:
    if count > limit:
        raise DataError(
            f"{where} holds more than {limit:,} {unit}, which is the limit. "
            "Give --data the set alone, or a part of it."
        )
