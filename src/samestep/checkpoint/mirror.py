"""A run in an object store writes its rows, logs and pictures to a local folder. This uploads them.

An object can't grow. So what a file has gained since its last upload goes into a *piece*,
`.appended/NAME/HASH`, which is named by the hash of all that comes before it. A piece that a kill
has left behind can therefore never be joined to other content.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from samestep.base import limits
from samestep.checkpoint import constants, folder, stores
from samestep.checkpoint.lock import LEASE, MEMBERS

_PIECES = ".appended"
# A file is sent whole again when it has doubled, or has so many pieces.
_MOST_PIECES = 100
# Those of a run that lies inside this one too.
_NOT_MIRRORED = re.compile(
    rf"(^|/)((checkpoints|set-aside)/{folder.NAME.pattern}[^/]*/|constants/{constants.NAME.pattern}$"
    rf"|{re.escape(LEASE)}$|{re.escape(MEMBERS)}/|{re.escape(_PIECES)}/)"
)


@dataclass
class _Sent:
    """What the store has of a file."""

    size: int
    modified_ns: int
    hash: str
    # Of that, what the object itself holds; and the pieces with the rest.
    whole_size: int
    pieces: int = 0


def _hash(file: IO[bytes], size: int, total: "hashlib._Hash") -> str:
    """Adds the next `size` bytes to `total`."""
    while size and (block := file.read(min(size, limits.MB))):
        total.update(block)
        size -= len(block)
    return total.hexdigest()[:32]


class Mirror:
    def __init__(self, store: Path, local: Path) -> None:
        self._store, self._local = store, local
        self._sent: dict[str, _Sent] = {}
        # The pieces in the store, from `_PIECES` on.
        self._pieces: set[str] = set()

    def download(self) -> None:
        shutil.rmtree(self._local, ignore_errors=True)
        self._local.mkdir(parents=True, exist_ok=True)
        names = stores.files_under(self._store)
        self._pieces = {n.partition("/")[2] for n in names if n.startswith(f"{_PIECES}/")}
        # Backwards, since a store can have both "a" and "a/b", and a disk can't.
        for name in sorted(names, reverse=True):
            if not _NOT_MIRRORED.search(name) and self._make_room(name):
                self._download(name)

    def _make_room(self, name: str) -> bool:
        """Whether a file can have that name."""
        if {"", ".", ".."}.isdisjoint(name.split("/")):
            with contextlib.suppress(OSError):
                (self._local / name).parent.mkdir(parents=True, exist_ok=True)
                return not (self._local / name).exists()
        return False

    def _download(self, name: str) -> None:
        stores.download(self._store / name, path := self._local / name)
        whole_size, pieces, total = path.stat().st_size, 0, hashlib.sha256()
        with path.open("r+b") as file:
            so_far = _hash(file, whole_size, total)
            while f"{name}/{so_far}" in self._pieces:
                if not (data := (self._store / _PIECES / name / so_far).read_bytes()):
                    break
                file.write(data)
                total.update(data)
                so_far, pieces = total.hexdigest()[:32], pieces + 1
        status = path.stat()
        self._sent[name] = _Sent(status.st_size, status.st_mtime_ns, so_far, whole_size, pieces)

    def upload(self, put: Callable[[Path, bytes | Path], None], whole: bool) -> None:
        """With `whole`, no piece is left."""
        for name in stores.files_under(self._local):
            path = self._local / name
            if path.name.startswith(".") or path.suffix == ".partial":
                continue
            try:
                file = path.open("rb")
            except FileNotFoundError:
                continue
            with file:
                self._upload(name, file, put, whole)

    def _upload(
        self, name: str, file: IO[bytes], put: Callable[[Path, bytes | Path], None], whole: bool
    ) -> None:
        path, sent = self._local / name, self._sent.get(name)
        size, modified_ns = (status := os.fstat(file.fileno())).st_size, status.st_mtime_ns
        if sent and (sent.size, sent.modified_ns) == (size, modified_ns):
            if not (whole and sent.pieces):
                return
        elif sent and not whole and _may_append(sent, size):
            total = hashlib.sha256()
            if _hash(file, sent.size, total) == sent.hash:
                if data := file.read(size - sent.size):
                    self._pieces.add(piece := f"{name}/{sent.hash}")
                    put(self._store / _PIECES / piece, data)
                    total.update(data)
                    sent.size, sent.pieces = sent.size + len(data), sent.pieces + 1
                sent.modified_ns, sent.hash = modified_ns, total.hexdigest()[:32]
                return
            file.seek(0)
        # A file may grow while it is sent. Read at once, it is known to the byte what was.
        content = file.read(size) if size <= limits.FILE_BYTES else None
        self._sent.pop(name, None)
        put(self._store / name, path if content is None else content)
        for piece in [each for each in self._pieces if each.rpartition("/")[0] == name]:
            with folder.tidying(self._store / _PIECES / piece):
                stores.delete(self._store / _PIECES / piece)
                self._pieces.remove(piece)
        if content is not None:
            known = hashlib.sha256(content).hexdigest()[:32]
        else:
            known = _hash(file, size, hashlib.sha256()) if path.stat().st_size == size else ""
        self._sent[name] = _Sent(size, modified_ns, known, size)


def _may_append(sent: _Sent, size: int) -> bool:
    is_small = 0 <= size - sent.size <= limits.FILE_BYTES
    return is_small and size < 2 * sent.whole_size and sent.pieces < _MOST_PIECES
