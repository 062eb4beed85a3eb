"""Writing to the cache: only what there is room for, and never a part of a file."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .imageset import DataError

_SPARE_BYTES = 2**26
_FIX = "Make room, or set SAMESTEP_CACHE to a folder on another disk."


def check_room(folder: Path, size: int, what: str) -> None:
    free = shutil.disk_usage(folder).free
    if size + _SPARE_BYTES > free:
        raise DataError(
            f"{what} needs at least {size + _SPARE_BYTES:,} free bytes in {folder}, "
            f"which has {free:,}. {_FIX}"
        )


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Blame the cache for an `OSError`. Readers have turned their own into `DataError`s."""
    try:
        yield
    except OSError as error:
        raise DataError(f"{folder} can't hold the data ({error.strerror}). {_FIX}") from error


@contextmanager
def replacing(target: Path) -> Iterator[IO[bytes]]:
    """Yield a new file that becomes `target` if the block succeeds. Hold the source's lock."""
    # Under the lock, a partial file can only be one that a killed process left.
    for partial in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        partial.unlink(missing_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "x+b") as file:
            yield file
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
