"""One read-only view of a folder, a tar and a zip."""

import hashlib
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from . import limits
from .archives import READ_ERRORS, open_archive
from .imageset import DataError

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}


class Files:
    """The files under `path`, by relative names with forward slashes.

    `names` and `folders` are sorted, and leave out hidden files and a desktop's clutter.
    """

    def __init__(self, path: Path, entries: Iterable[str], read: Callable[[str], bytes]) -> None:
        """A folder's entry ends with a slash. Only an empty folder needs one."""
        kept = [entry for entry in entries if not any(map(_is_clutter, entry.split("/")))]
        folders: set[str] = set()
        for folder in {posixpath.dirname(entry) for entry in kept}:
            while folder:
                folders.add(folder)
                folder = posixpath.dirname(folder)
        self.path = path
        self.names = sorted(entry for entry in kept if not entry.endswith("/"))
        self.folders = sorted(folders)
        self._read = read

    def where(self, name: str) -> str:
        """Spell a name for a message. An archive reads as if it were a folder."""
        return f"{self.path}/{name}".rstrip("/")

    def read(self, name: str) -> bytes:
        try:
            return self._read(name)
        except READ_ERRORS as error:
            raise DataError(
                f"{self.where(name)} can't be read ({error}). Restore it from a good copy."
            ) from error

    def find(self, *basenames: str) -> str | None:
        """The file, at any depth, with one of these names. The earliest name given wins."""
        found = [name for name in self.names if name.rpartition("/")[2] in basenames]
        if len({posixpath.dirname(name) for name in found}) > 1:
            raise DataError(
                f"{self.path} holds more than one set ({', '.join(found)}). "
                "Give --data the folder of one."
            )
        return min(found, key=lambda name: basenames.index(posixpath.basename(name)), default=None)


@contextmanager
def open_files(path: Path) -> Iterator[Files]:
    if path.is_dir():
        entries = (name for name, _ in _walk(str(path)))
        yield Files(path, entries, lambda name: _read_file(os.path.join(path, name)))
    else:
        with open_archive(path) as (names, read):
            yield Files(path, names, read)


def fingerprint(path: Path) -> str:
    """A digest that changes when a file under `path` does, made without reading any."""
    entries = _walk(str(path)) if path.is_dir() else [("", path.stat())]
    # The change time catches a file that was replaced by a tool that keeps modification times.
    lines = sorted(
        f"{name}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}" if stat else name
        for name, stat in entries
    )
    return hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _walk(root: str) -> Iterator[tuple[str, os.stat_result | None]]:
    """Each file with its status, and each folder without. Links are followed."""
    count = 0
    pending: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(root),))]
    while pending:
        prefix, ancestors = pending.pop()
        try:
            with os.scandir(os.path.join(root, prefix)) as entries:
                for entry in entries:
                    if _is_clutter(entry.name):
                        continue
                    count += 1
                    limits.check_files(count, root)
                    if entry.is_file():
                        yield prefix + entry.name, entry.stat()
                    elif entry.is_dir():
                        # A link back to an ancestor would lead round in a circle.
                        if (real := os.path.realpath(entry)) not in ancestors:
                            pending.append((f"{prefix}{entry.name}/", (*ancestors, real)))
                            yield f"{prefix}{entry.name}/", None
                    elif not os.path.exists(entry):
                        # A broken link is listed, so that it is reported if it was an image.
                        yield prefix + entry.name, None
        except OSError as error:
            raise DataError(
                f"{error.filename} can't be read ({error.strerror}). Check its permissions."
            ) from error


def _read_file(path: str) -> bytes:
    with open(path, "rb") as file:
        limits.check_bytes(os.fstat(file.fileno()).st_size, path)
        return file.read()
