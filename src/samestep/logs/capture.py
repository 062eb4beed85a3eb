"""Copies what a process prints into its own file in the run's folder."""

import contextlib
import faulthandler
from pathlib import Path
from typing import Any, TextIO

from samestep.base import patches
from samestep.logs.progress import Progress


class _Tee:
    def __init__(self, stream: TextIO, log: "Log") -> None:
        self.stream, self._log = stream, log

    def write(self, text: str) -> int:
        if self._log.progress:
            self._log.progress.give_way(self.stream, text)
        if "\r" not in text:  # a progress bar
            self._log.write(text)
        return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class Log:
    def __init__(self, folder: Path, rank: int, progress: Progress | None) -> None:
        self.progress = progress
        self.path = folder / f"process-{rank}.log"
        self._tees = [
            patch.apply(_Tee(patch.original(), self))
            for patch in (patches.STDOUT, patches.STDERR)
            if patch.original() is not None
        ]
        self._crashes = None
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if not faulthandler.is_enabled():
                self._crashes = self.path.open("ab")
                faulthandler.enable(self._crashes)

    def write(self, text: str) -> None:
        # A full disk is reported by the next save, and must not make `print` fail before that.
        with contextlib.suppress(OSError), self.path.open("a", errors="backslashreplace") as file:
            file.write(text)

    def close(self) -> None:
        for tee in self._tees:
            tee.undo()
        if self._crashes:
            faulthandler.disable()
            self._crashes.close()
