"""Bounds on what is read. Each is checked against a declared size, before the bytes are made."""

from .imageset import DataError

MAX_BYTES = 8 * 2**30
"""Of an archive's unpacked contents, of one file, and of a set's decoded pixels."""

MAX_FILES = 2_000_000
MAX_IMAGE_PIXELS = 64_000_000


def check_bytes(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise DataError(
            f"{what} needs at least {size:,} bytes, and the limit is {MAX_BYTES:,}. "
            "Use fewer or smaller images."
        )


def check_files(count: int, where: str) -> None:
    if count > MAX_FILES:
        raise DataError(
            f"{where} holds more than {MAX_FILES:,} files, which is the limit. "
            "Give --data the set alone, or a part of it."
        )
