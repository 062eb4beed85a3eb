"""Opens and locks a run's folder, and finds the checkpoint to go on from."""

import contextlib
import errno
import fcntl
import os
import socket
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

from samestep.checkpoint import files, folder
from samestep.comm.communicator import Communicator
from samestep.comm.values import from_main
from samestep.errors import SamestepError, notice, numbered

# A run that was just killed may need a moment to die.
_LOCK_PATIENCE_S = 1.0
_SHARING_PATIENCE_S = 3.0


@dataclass
class RunDirectory:
    """A run's folder, which the main process has locked, and the checkpoint to start from."""

    path: Path
    lock: "Lock | None" = None
    checkpoint: files.Checkpoint | None = None
    origin: str | None = None
    # The checkpoint here that `resume` names. It is kept, so that the same command works again.
    named: str | None = None

    def open(self, resume: Path | None, comm: Communicator) -> None:
        """Every process calls this."""

        def choose() -> list[str | None]:
            self.lock = Lock(self.path)
            folder.sweep(self.path)
            start, origin = _choose(self.path, resume)
            return [str(start) if start else None, origin]

        if resume and is_in(resume, self.path):
            self.named = resume.resolve().name
        start, self.origin = from_main(comm, "Run()", choose)
        if start:
            try:
                self.checkpoint = files.Checkpoint(Path(start))
            except OSError as error:
                raise SamestepError(
                    f"Process {comm.rank} can't read {start} ({error.strerror}). To resume, "
                    "every host must see the run's folder under the same path."
                ) from None
            self.origin = self.origin or self.checkpoint.state["origin"]

    def close(self) -> None:
        if self.lock:
            self.lock.release()


def _choose(run: Path, resume: Path | None) -> tuple[Path | None, str | None]:
    """The checkpoint to start from, and the mark of the one that `resume` names."""
    own = folder.listed(run)
    latest = folder.newest_whole(own) if own and not resume else None
    origin = None
    if resume:
        latest = chosen = folder.newest_whole(folder.find(resume))
        origin = files.sha256_of(chosen / files.MANIFEST)
        newest = next((each for each in reversed(own) if files.damage(each) is None), None)
        if newest and files.Checkpoint(newest).state["origin"] == origin:
            latest = newest  # the same command again, after a stop or a restart
        elif own and not is_in(chosen, run):
            raise SamestepError(
                f"{run} holds checkpoints of its own, so it can't go on from {resume}. "
                "Use a new folder."
            )
    return latest, origin


def is_in(checkpoint: Path, run: Path) -> bool:
    return checkpoint.resolve().parent == (run / "checkpoints").resolve()


class Lock:
    """One run at a time in a folder. The kernel holds it, so a crash can't leave it stuck."""

    def __init__(self, run: Path) -> None:
        try:
            run.mkdir(parents=True, exist_ok=True)
            self._file = (run / ".lock").open("a+b", buffering=0)
        except OSError as error:
            raise SamestepError(
                f"Can't write to the run's folder {run}: {error.strerror}. Fix that, or copy the "
                "folder to a place that can be written and use that one."
            ) from None
        self._acquire(run)
        with contextlib.suppress(OSError):  # only for the message below, and the disk may be full
            self._file.truncate(0)
            self._file.write(f"pid {os.getpid()} on {socket.gethostname()}".encode())
        # A forked loader worker would keep the lock alive after its parent.
        release = weakref.WeakMethod(self.release)
        os.register_at_fork(after_in_child=lambda: (release() or int)())

    def _acquire(self, run: Path) -> None:
        deadline = time.monotonic() + _LOCK_PATIENCE_S
        while True:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    notice(f"{run} can't be locked ({error.strerror}); start only one run in it.")
                    return
            if time.monotonic() > deadline:
                self._file.seek(0)
                holder = self._file.read(200).decode(errors="replace")
                self.release()
                raise SamestepError(
                    f"Another run ({holder}) is using the folder {run}. Wait for it, stop it, or "
                    "use another folder."
                )
            time.sleep(0.05)

    def release(self) -> None:
        self._file.close()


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
