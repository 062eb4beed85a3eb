"""Opens and locks a run's folder, and finds the checkpoint to go on from."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.checkpoint import files, folder
from samestep.checkpoint.lock import Lock
from samestep.comm.communicator import Communicator
from samestep.comm.values import from_main
from samestep.errors import SamestepError, numbered

_SHARING_PATIENCE_S = 3.0


@dataclass
class RunDirectory:
    """A run's folder, which the main process has locked, and the checkpoint to start from."""

    path: Path
    lock: Lock | None = None
    checkpoint: files.Checkpoint | None = None
    origin: str | None = None
    # The checkpoint here that `resume` names. It is kept, so that the same command works again.
    named: str | None = None
    # Whether the folder has later checkpoints, which only training may set aside.
    has_newer: bool = False

    def open(self, resume: Path | None, comm: Communicator, timeout_s: float) -> None:
        """Every process calls this."""

        def choose() -> list[Any]:
            self.lock = Lock(self.path, timeout_s)
            folder.sweep(self.path)
            start, origin = _choose(self.path, resume)
            own = start.resolve().name if start and is_in(start, self.path) else None
            return [str(start) if start else None, origin, bool(folder.newer_than(self.path, own))]

        if resume and is_in(resume, self.path):
            self.named = resume.resolve().name
        start, self.origin, self.has_newer = from_main(comm, "Run()", choose)
        if start:
            try:
                self.checkpoint = files.Checkpoint(Path(start))
            except OSError as error:
                raise SamestepError(
                    f"Process {comm.rank} can't read {start} ({error.strerror}). To resume, "
                    "every host must see the run's folder under the same path."
                ) from None
            self.origin = self.origin or self.checkpoint.state["origin"]

    def require_lock(self) -> None:
        if self.lock:
            self.lock.require_held()

    def close(self) -> None:
        if self.lock:
            self.lock.release()


def _choose(run: Path, resume: Path | None) -> tuple[Path | None, str | None]:
    """The checkpoint to start from, and the mark of the one that `resume` names."""
    own = folder.listed(run)
    latest = None if resume else folder.newest_sure(own)
    origin = None
    if resume:
        found = folder.find(resume)
        latest = chosen = (len(found) > 1 and folder.newest_sure(found)) or folder.newest_whole(
            found
        )
        origin = files.sha256_of(chosen / files.MANIFEST)
        newest = next((each for each in reversed(own) if files.damage(each) is None), None)
        if newest and files.state_of(newest)["origin"] == origin:
            # The same command again, after a stop or a restart.
            since = [each for each in own if not is_in(chosen, run) or each.name > chosen.name]
            latest = folder.newest_sure(since) or chosen
        elif own and not is_in(chosen, run):
            raise SamestepError(
                f"{run} holds checkpoints of its own, so it can't go on from {resume}. "
                "Use a new folder."
            )
    return latest, origin


def is_in(checkpoint: Path, run: Path) -> bool:
    return checkpoint.resolve().parent == (run / "checkpoints").resolve()


def require_shared(folder: Path, comm: Communicator) -> None:
    """Every process calls this after the lock is taken. It refuses a run that couldn't resume."""

    def holder() -> str:
        with contextlib.suppress(OSError):
            os.listdir(folder)  # makes NFS look again
            return (folder / ".lock").read_text(errors="replace")
        return ""

    expected = comm.payloads("Run()", holder())[0]
    deadline = time.monotonic() + _SHARING_PATIENCE_S
    while holder() != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = comm.payloads("Run()", holder() == expected)
    if blind := [rank for rank, sees in enumerate(seen) if not sees]:
        raise SamestepError(
            f"{numbered('Process', blind[:8])} can't see process 0's folder, so the run couldn't "
            f"resume. Put {folder} on storage that all hosts share, or pass no folder."
        )
