"""One read-only view of a folder, a tar and a zip."""

import hashlib
import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from . import limits
from .archives import READ_ERRORS, OpenFile, open_archive
from .imageset import DataError

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}
_LFS_POINTER = b"version https://git-lfs"


class Files:
    """The files under `path`, by relative names with forward slashes.

    `names` and `folders` are sorted, and leave out hidden files and a desktop's clutter.
    """

    def __init__(self, path: Path, entries: Iterable[str], open_file: OpenFile) -> None:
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
        self._open_file = open_file

    def where(self, name: str) -> str:
        """Spell a name for a message. An archive reads as if it were a folder."""
        return f"{self.path}/{name}".rstrip("/")

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with _opened(self._open_file, name, self.where(name)) as (file, _):
            yield file

    def read(self, name: str) -> bytes:
        with _opened(self._open_file, name, self.where(name)) as (file, size):
            limits.check_bytes(size, limits.MAX_FILE_BYTES, self.where(name))
            return file.read(size)

    def find(self, *basenames: str) -> str | None:
        """The file, at any depth, with one of these names. The earliest name given wins."""
        found = [name for name in self.names if name.rpartition("/")[2] in basenames]
        if len({posixpath.dirname(name) for name in found}) > 1:
            raise self.several_sets(found)
        return min(found, key=lambda name: basenames.index(posixpath.basename(name)), default=None)

    def several_sets(self, signs: list[str]) -> DataError:
        return DataError(
            f"{self.path} holds more than one set ({', '.join(signs)}). "
            "Give --data the folder of one."
        )


@contextmanager
def open_files(path: Path, scratch: Path) -> Iterator[Files]:
    """A compressed tar takes room in the folder `scratch` while it is open."""
    if path.is_dir():
        entries = (name for name, _ in _walk(str(path)))
        yield Files(path, entries, lambda name: _open_on_disk(os.path.join(path, name)))
        return
    with _opened(_open_on_disk, str(path), str(path)) as (file, _):
        if file.read(4) == b"PAR1":
            raise DataError(
                f"{path} is one parquet file. Give --data the folder of all the splits."
            )
    with open_archive(path, scratch) as (names, open_file):
        yield Files(path, names, open_file)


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
                    limits.check_count(count, limits.MAX_FILES, "files", root)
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


def _open_on_disk(path: str) -> tuple[IO[bytes], int]:
    size = os.path.getsize(path)
    return open(path, "rb"), size


@contextmanager
def _opened(open_file: OpenFile, name: str, where: str) -> Iterator[tuple[IO[bytes], int]]:
    try:
        file, size = open_file(name)
        with file:
            # A pointer is a few lines, so most files need no look.
            if size < 1024 and file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise DataError(
                    f"{where} is a Git LFS pointer, not the file itself. "
                    "Run `git lfs pull` in its repository."
                )
            file.seek(0)
            yield file, size
    except PermissionError as error:
        raise DataError(f"{where} can't be read. Check its permissions.") from error
    except READ_ERRORS as error:
        raise DataError(f"{where} can't be read ({error}). Restore it from a good copy.") from error
