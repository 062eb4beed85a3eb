"""Keeps the files that a script's loops have written from the code that a resume runs again.

A checkpoint names those files. On the way back to it, what the script writes to one of them goes
to a stand-in, so a kill or a failure there loses nothing. On arrival the stand-ins are dropped, and
the handles that the script holds are pointed at the real files.
"""

import base64
import contextlib
import os
import secrets
import shutil
import stat
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

from samestep.base.errors import notice
from samestep.checkpoint import file_writes
from samestep.comm.communicator import Communicator
from samestep.position.position import Position

# Each file's `End` as a list, or None for one that was written long ago.
Listing = dict[str, Any]

# A checkpoint has the whole of a small log, and of any other file enough to know it again.
_WHOLE_BYTES, _END_BYTES = 64 * 1024, 256
_MOST_ENDS = 16  # of logs, and of other files


class End(NamedTuple):
    size: int
    last: str  # the last bytes, in base64
    rank: int  # of the process that writes it
    is_log: bool  # appended to, or held open


class ScriptFiles:
    def __init__(self, folder: Path, comm: Communicator, position: Position) -> None:
        self._folder = Path(os.path.realpath(folder))
        self._comm, self._position = comm, position
        self._written: set[Path] = set()
        self._recent: dict[Path, bool] = {}  # whether each is a log; the latest comes last
        self._handles = weakref.WeakKeyDictionary[IO[Any], Path]()
        self._as_left: Listing = {}
        # For the way back: the checkpoint's files, and those that the script begins anew there.
        self._ends: dict[Path, End] = {}
        self._protected: set[Path] = set()
        self._begun_anew: set[Path] = set()
        self._stand_ins: dict[Path, Path] = {}
        self._scratch = self._folder / f".stand-ins-{comm.rank}"
        self._watch = contextlib.ExitStack()

    def restore(self, saved: Listing) -> None:
        self._written = {self._folder / name for name in saved}
        self._protected = set(filter(os.path.isfile, self._written))
        self._ends = {self._folder / name: End(*end) for name, end in saved.items() if end}
        for path, end in self._ends.items():
            if self._is_mine(end) and self._is_inside(path):
                self._recent[path] = end.is_log

    def watch(self) -> None:
        self._watch.enter_context(file_writes.reported_to(self))

    def close(self) -> None:
        self._watch.close()
        self._drop_stand_ins()

    # What the script does to its files.

    def is_on_the_way(self) -> bool:
        return self._position.catching_up

    def guards(self, path: str) -> bool:
        return False

    def destination(self, path: Path, appends: bool) -> Path:
        """The script is about to write `path`. This gives the file to write in its place."""
        # What is written only above the first loop, such as the arguments, is each start's own.
        if appends or self._position.has_looped or self._position.has_trained:
            self._written.add(path)
        if path in self._written:
            end = self._ends.get(path) if self.is_on_the_way() else None
            self._note(path, appends or bool(end and end.is_log))
        if not self.is_on_the_way():
            return path
        if not appends:
            self._begun_anew.add(path)
        if path not in self._protected:
            return path
        self._scratch.mkdir(parents=True, exist_ok=True)
        return self._stand_ins.setdefault(path, self._scratch / secrets.token_hex(8))

    def removed(self, path: Path) -> Path:
        """The script is about to remove or rename `path`. This gives the file to take instead."""
        if self.is_on_the_way() and path in self._protected:
            return self.destination(path, appends=False)
        self._written.discard(path)
        self._recent.pop(path, None)
        return path

    def hold(self, handle: IO[Any], path: Path) -> None:
        self._handles[handle] = path

    def adopt(self, open_files: Iterable[IO[Any]]) -> None:
        """Takes in the handles that the script's variables hold, for those from above `Run`."""
        for handle in open_files:
            if handle not in self._handles and (path := file_writes.written_by(handle)):
                self._handles[handle] = path
                if "a" not in handle.mode:
                    self._begun_anew.add(path)

    def _note(self, path: Path, is_log: bool) -> None:
        self._recent.pop(path, None)
        self._recent[path] = is_log

    def _flushed(self) -> list[tuple[IO[Any], Path]]:
        held = []
        for handle, path in list(self._handles.items()):
            with contextlib.suppress(ValueError):  # it is closed or detached
                handle.flush()
                held.append((handle, path))
        return held

    # Saving.

    def left(self) -> None:
        """The script has left a loop. What it writes from here on, a resume writes again."""
        self._as_left = self._listing()

    def saved(self, as_left: bool) -> Listing:
        """Every process calls this. A file that several write is the first one's."""
        found: Listing = {}
        for listing in self._comm.payloads("save", self._as_left if as_left else self._listing()):
            found |= {name: end for name, end in listing.items() if not found.get(name)}
        return found

    def names(self) -> list[str]:
        """Of the files that this process's loops have written."""
        return sorted(self._listing())

    def _listing(self) -> Listing:
        for _, path in self._flushed():
            self._note(path, is_log=True)
        found: dict[Path, End | None] = dict.fromkeys(self._written)
        for is_log in (True, False):
            recent = [path for path, kind in list(self._recent.items()) if kind == is_log]
            for path in recent[-_MOST_ENDS:]:
                found[path] = _end_of(path, self._comm.rank, is_log)
                if not found[path]:
                    del found[path]
        inside = f"{self._folder}{os.sep}"  # the folder may be moved
        return {str(path).removeprefix(inside): end for path, end in found.items()}

    # The end of the way back.

    def arrive(self) -> None:
        held = self._flushed()
        for path, end in self._ends.items():
            if self._is_mine(end):
                self._cut_back(path, end)
        for handle, path in held:
            if path in self._stand_ins or path in self._ends:
                self._point(handle, path, self._ends.get(path))
        self._drop_stand_ins()

    def write_through(self) -> None:
        """The script has only looked at the run, so what it wrote was meant."""
        held = self._flushed()
        for path, stand_in in self._stand_ins.items():
            is_anew = path in self._begun_anew
            if is_anew:
                with contextlib.suppress(FileNotFoundError):  # another process has moved it
                    shutil.move(path, self._aside(path))
            if stand_in.exists():
                with stand_in.open("rb") as source, path.open("wb" if is_anew else "ab") as target:
                    shutil.copyfileobj(source, target)
        for handle, path in held:
            if path in self._stand_ins:
                self._point(handle, path, None)
        self._drop_stand_ins()

    def _is_mine(self, end: End) -> bool:
        return end.rank % self._comm.size == self._comm.rank

    def _is_inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._folder)

    def _cut_back(self, path: Path, end: End) -> None:
        """Takes out the rows that came after the checkpoint, since they will be written again."""
        size, last = end.size, base64.b64decode(end.last)
        now = path.stat().st_size if path.is_file() else 0
        has_it = now >= size and (not size or _read(path, size, len(last)) == last)
        if now == size if has_it else not end.is_log:
            return  # it is as it was, or has been replaced by a newer one
        # Any other file may hold the rows of other runs. And a checkpoint from elsewhere must not
        # be able to name a file to be written.
        if not (self._is_inside(path) or path in self._begun_anew):
            if has_it and end.is_log:
                notice(
                    f"{path} has grown since the checkpoint, so some rows may come twice. It is "
                    "left alone, as others may write to it. Keep it in the run's folder."
                )
        elif has_it or len(last) == size:
            if now and not (now < size and _read(path, now, now) == last[:now]):
                shutil.copyfile(path, aside := self._aside(path))
                notice(f"put {path} back as it was at the checkpoint. All of it is in {aside}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.truncate(size if has_it else 0)
                file.write(b"" if has_it else last)
        else:
            notice(
                f"{path} no longer has what it had at the checkpoint. If the script empties it "
                "above samestep.Run, move that below."
            )

    def _point(self, handle: IO[Any], path: Path, end: End | None) -> None:
        appends = "a" in handle.mode
        if path in self._stand_ins:
            access = os.O_RDWR if handle.readable() else os.O_WRONLY
            descriptor = os.open(path, access | os.O_CREAT | os.O_APPEND * appends, 0o666)
            os.dup2(descriptor, handle.fileno(), inheritable=False)
            os.close(descriptor)
        if end and not appends and not self._is_mine(end):
            handle.seek(end.size)  # the process that cuts it may not have arrived yet
        else:
            handle.seek(0, os.SEEK_END)

    def _aside(self, path: Path) -> Path:
        (folder := self._folder / "set-aside").mkdir(exist_ok=True)
        return folder / f"{path.stem}-{secrets.token_hex(3)}{path.suffix}"

    def _drop_stand_ins(self) -> None:
        self._stand_ins = {}
        if self._scratch.exists():
            shutil.rmtree(self._scratch, ignore_errors=True)


def _end_of(path: Path, rank: int, is_log: bool) -> End | None:
    with contextlib.suppress(OSError):
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and not file_writes.is_printed_to(status):
            size = status.st_size
            count = size if is_log and size <= _WHOLE_BYTES else min(size, _END_BYTES)
            return End(size, base64.b64encode(_read(path, size, count)).decode(), rank, is_log)
    return None


def _read(path: Path, end: int, count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(end - count)
        return file.read(count)
