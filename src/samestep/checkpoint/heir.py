"""How a process stands by under `--min-processes`, and inherits the folder from the main one.

That is right only if the main process has done nothing but samestep's own writing. So the
processes compare the script's variables and files, after the first step and at each save.
"""

from collections import deque
from typing import Any

from samestep.base import limits
from samestep.checkpoint import stores
from samestep.checkpoint.directory import RunDirectory
from samestep.logs.rows import MetricsLogger
from samestep.state.tracked import Tracked
from samestep.trace.file import Trace

_KEPT_ROWS = 256


class Heir:
    def __init__(
        self, tracked: Tracked, directory: RunDirectory, metrics: MetricsLogger, trace: Trace
    ) -> None:
        self._tracked, self._comm, self._directory = tracked, tracked.comm, directory
        self._metrics, self._trace = metrics, trace
        self._is_alike = True
        # The size of metrics.jsonl when the processes last met, and the rows since: how many, and
        # the last ones. None stands for one that only the main process can make.
        self._size: int | None = None
        self._count = 0
        self._rows: deque[dict[str, Any] | None] = deque(maxlen=_KEPT_ROWS)

    @property
    def has_met(self) -> bool:
        return self._size is not None

    def meet(self, signs: Any) -> None:
        """Every process calls this, with JSON data that is the same if their scripts are."""
        comm = self._comm
        told = comm.attempts.repeat(lambda: comm.payloads("save", (self._metrics.size, signs)))
        sizes, everyone = zip(*told, strict=True)
        self._is_alike &= everyone.count(everyone[0]) == len(everyone)
        self._size, self._count = sizes[0], 0
        self._rows.clear()

    def note(self, row: dict[str, Any] | None) -> None:
        self._count += 1
        self._rows.append(row)

    def shut_out_the_main_process(self) -> None:
        self._directory.shut_out([self._metrics.path.name, self._trace.path.name])

    def inherit(self, steps: int) -> str:
        """This process has become the main one. It says why, if it can't do all that one did."""
        if stores.is_remote(self._directory.store):
            return "the main process held the store's lease"
        if not self.has_met or self._trace.is_ahead:
            return "the main process was lost before another stood by for it"
        if self._tracked.written.needs_the_main_process or not self._is_alike:
            return "the main process had variables or files of its own"
        self.shut_out_the_main_process()
        if not (left := self._what_is_left()) or not self._trace.inherit():
            return "the main process hadn't written all of its rows"
        self._directory.inherit(steps)
        self._metrics.inherit(*left, steps)
        return ""

    def _what_is_left(self) -> tuple[int, list[dict[str, Any]]] | None:
        """How many bytes of metrics.jsonl hold, and the rows that follow, if that can be told."""
        path = self._metrics.path
        if self._size is None or not path.exists():
            return None
        size, missing = self._size, self._count
        with path.open("rb") as file:
            file.seek(size)
            for line in limits.lines(file, path):
                if not missing or not line.endswith(b"\n"):
                    break
                size, missing = size + len(line), missing - 1
        rows = [each for each in list(self._rows)[len(self._rows) - missing :] if each]
        return (size, rows) if len(rows) == missing else None
