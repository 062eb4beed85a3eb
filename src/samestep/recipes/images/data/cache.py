"""Where decoded sets are kept, and which process decodes one."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import filelock

from . import disk
from .entry import read_entry, write_entry
from .imageset import Contents, DataError, ImageSet
from .progress import notice

# Raise this when the entry's layout changes, or the pixels or order that a source decodes to.
_VERSION = 3
LOCK_TIMEOUT_S = 12 * 3600.0

Opener = Callable[[Path], AbstractContextManager[Contents]]
"""Opens a source. It is given the cache's folder, for downloads and temporary files."""


def cache_folder() -> Path:
    if chosen := os.environ.get("SAMESTEP_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "samestep")


def cached(source: str, fingerprint: str, name: str, open_source: Opener) -> ImageSet:
    """The entry for `source`, built first unless it is whole and has this fingerprint.

    A source has one entry, so a set that is edited often doesn't fill the disk.
    """
    fingerprint = f"{_VERSION} {fingerprint}"
    folder = cache_folder()
    entry = folder / "images" / f"{hashlib.sha256(os.fsencode(source)).hexdigest()[:24]}.pixels"

    def build(folder: Path, entry: Path) -> ImageSet:
        with open_source(folder) as contents:
            write_entry(entry, fingerprint, source, name, contents)
        if (built := read_entry(entry, fingerprint, name)) is None:
            raise DataError(f"{entry} was changed as soon as it was written. Try again.")
        return built

    with disk.writing(folder):
        # Entries appear atomically, so reading needs no lock, and works in a read-only cache.
        if (found := read_entry(entry, fingerprint, name)) is not None:
            return found
        try:
            lock = _acquire(entry.with_suffix(".lock"), source)
        except OSError as error:
            notice(
                f"The cache {folder} can't be written ({error.strerror or error}), so each "
                "process prepares a temporary copy. Set SAMESTEP_CACHE to a writable folder."
            )
            # The mapping outlives the file's name.
            with tempfile.TemporaryDirectory(prefix="samestep-") as temporary:
                return build(Path(temporary), Path(temporary, entry.name))
        try:
            if (found := read_entry(entry, fingerprint, name)) is not None:
                return found
            if entry.exists():
                notice(f"The cached copy of {source} is stale or damaged: making it again.")
                entry.unlink()  # The disk may not have room for both.
            return build(folder, entry)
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
