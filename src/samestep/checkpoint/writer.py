"""Writes checkpoints in the background, one at a time."""

import threading
from collections.abc import Callable
from pathlib import Path

from samestep.errors import SamestepError


class Writer:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def start(self, job: Callable[[], None], background: bool) -> None:
        """Call `wait` first. Python allows no new thread at exit, so the last save has none."""

        def guarded() -> None:
            try:
                job()
            except Exception as error:
                self.error = error

        if background:
            self._thread = threading.Thread(target=guarded, name="samestep checkpoint writer")
            self._thread.start()
        else:
            guarded()
            self.wait()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None
        error, self.error = self.error, None
        if isinstance(error, OSError):
            raise SamestepError(
                f"Can't save a checkpoint in {self._run}: {error.strerror}. The earlier "
                "checkpoints are whole. Free some space or fix the folder's permissions, then run "
                "the same command again."
            ) from None
        if error:
            raise error
