"""Opens a run's folder, and finds the checkpoint to go on from."""

from dataclasses import dataclass
from pathlib import Path

from samestep.checkpoint import files, folder
from samestep.checkpoint.lock import Lock
from samestep.comm.communicator import Communicator
from samestep.comm.values import from_main
from samestep.errors import SamestepError


@dataclass
class RunDirectory:
    """A run's folder, which the main process has locked, and the checkpoint to start from."""

    path: Path
    lock: Lock | None = None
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
