"""What a process keeps under `--min-processes`, in order to take the main process's place.

That is right only if the main process has done nothing but samestep's own writing. So the
processes compare the script's variables and files, after the first step and at each save.
"""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep.base import limits
from samestep.comm.communicator import Communicator

_KEPT_ROWS = 256


class Heir:
    def __init__(self, comm: Communicator) -> None:
        self._comm, self.is_alike = comm, True
        # The size of metrics.jsonl when the processes last met, and the rows since: how many, and
        # the last ones. None stands for one that only the main process can make.
        self._size: int | None = None
        self._count = 0
        self._rows: deque[dict[str, Any] | None] = deque(maxlen=_KEPT_ROWS)

    @property
    def has_met(self) -> bool:
        return self._size is not None

    def meet(self, size: Callable[[], int], signs: Any) -> None:
        """Every process calls this, with JSON data that is the same if their scripts are."""
        told = self._comm.attempts.repeat(lambda: self._comm.payloads("save", (size(), signs)))
        sizes, everyone = zip(*told, strict=True)
        self.is_alike &= everyone.count(everyone[0]) == len(everyone)
        self._size, self._count = sizes[0], 0
        self._rows.clear()

    def note(self, row: dict[str, Any] | None) -> None:
        self._count += 1
        self._rows.append(row)

    def what_is_left(self, path: Path) -> tuple[int, list[dict[str, Any]]] | None:
        """How many bytes of the file hold, and the rows that follow. None if that can't be told."""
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
