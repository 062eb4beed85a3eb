"""Under `--min-processes`, leads a restarted script to the checkpoint that its last start saved.

Each launcher keeps a note of that across its restarts. A script may skip a training that has ended,
so only the first of a start is known again for certain, and only while it is unfinished.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from samestep.base.errors import SamestepError, notice
from samestep.comm import placement
from samestep.comm.communicator import Communicator
from samestep.comm.values import from_main

# With a leading dot, a mark outlasts a restart.
_MARK = ".checkpoints"
# A framework may have pruned the newest, as it does if it keeps only the best.
_KEPT = 8


@dataclass
class RestartNote:
    # The highest holds, since a host may have been away.
    serial: int = 0
    # Of a first training that is unfinished: the steps and the paths, newest first.
    checkpoints: list[tuple[int, str]] = field(default_factory=list)
    # The folders of all trainings that have saved.
    folders: list[str] = field(default_factory=list)


class Restarts:
    """A process has one, and all make the same calls. Without the flag they do nothing."""

    def __init__(self) -> None:
        self._note, self._trainings, self._folder = RestartNote(), 0, ""

    def begin(
        self, comm: Communicator, folder: str, asked: object, exists: Callable[[str], bool]
    ) -> str | None:
        """Before a training. It gives the checkpoint that comes before the one `asked` for."""
        if not placement.least_processes():
            return None
        self._trainings, self._folder = self._trainings + 1, folder
        if self._trainings > 1:
            self.end()  # the first may have raised
            return None
        notes = (RestartNote(**each) for each in comm.payloads("the restart", asdict(_read())))
        self._note = note = max(notes, key=lambda each: each.serial)
        if folder in note.folders and not (note.checkpoints or asked):
            raise SamestepError(
                f"The script was restarted after its first training had ended, and would now begin "
                f"again over the checkpoints in {folder}. Let it resume each training from its "
                "last checkpoint, or skip those that have ended."
            )
        there = (each for each in note.checkpoints if exists(each[1]))
        had, note.checkpoints = note.checkpoints, from_main(comm, "the restart", lambda: [*there])
        if had and comm.rank == 0:
            gone = "" if note.checkpoints else ", since its checkpoints are gone"
            notice(f"the restarted script goes on from {self.newest[1]}{gone}.")
        return note.checkpoints[0][1] if note.checkpoints else None

    @property
    def newest(self) -> tuple[int | None, str]:
        """Where a restart would go on: the step if that is known, and words for a message."""
        if not self._note.checkpoints:
            return None, "wherever the script itself begins or resumes"
        step, path = self._note.checkpoints[0]
        return step, f"{path}, of step {step}"

    def note_saved(self, step: int, path: str) -> None:
        """The process that has written it may call this once more, before the others know."""
        if not self._trainings:
            return
        note, path = self._note, _absolute(path)
        if note.checkpoints[:1] == [(step, path)]:
            return
        if self._trainings == 1:
            note.checkpoints = [(step, path), *self._other_than(path)][:_KEPT]
        note.folders = sorted({*note.folders, self._folder})
        self._write()

    def forget(self, path: str) -> None:
        """Before something is written there from which a restart wouldn't go on exactly."""
        if self._trainings:
            self._note.checkpoints = self._other_than(_absolute(path))
            self._write()

    def _other_than(self, path: str) -> list[tuple[int, str]]:
        return [each for each in self._note.checkpoints if each[1] != path]

    def end(self) -> None:
        if self._trainings:
            self._note.checkpoints = []
            self._write()

    def _write(self) -> None:
        self._note.serial += 1
        placement.mark(_MARK, asdict(self._note))


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)


def _read() -> RestartNote:
    with suppress(KeyError, FileNotFoundError):
        return RestartNote(**json.loads(Path(os.environ["SAMESTEP_ENDED"], _MARK).read_text()))
    return RestartNote()


restarts = Restarts()
