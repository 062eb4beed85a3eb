"""Opens and locks a run's folder, and finds the checkpoint to go on from."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from samestep.checkpoint import contents, files, folder, stores
from samestep.checkpoint.bucket import Lease, Mirror
from samestep.checkpoint.lock import Lock
from samestep.comm.communicator import Communicator
from samestep.comm.values import from_main
from samestep.errors import PeerError, SamestepError, numbered

_SHARING_PATIENCE_S = 3.0


@dataclass
class RunDirectory:
    """A run's folder, which the main process has locked, and the checkpoint to start from."""

    # The local folder, and where the checkpoints lie: the same, or a URL.
    path: Path
    store: Path
    lock: Lock | Lease | None = None
    mirror: Mirror | None = None
    checkpoint: contents.Checkpoint | None = None
    origin: str | None = None
    # The checkpoint here that `resume` names. It is kept, so that the same command works again.
    named: str | None = None
    # Whether the folder has later checkpoints, which only training may set aside.
    has_newer: bool = False

    def open(self, resume: Path | None, comm: Communicator, timeout_s: float) -> None:
        """Every process calls this."""

        def choose() -> list[Any]:
            with _verifying(comm) as damage, stores.explained(store):
                self._take(timeout_s)
                folder.sweep(store)
                start, origin = _choose(store, resume, damage)
                own = start.resolve().name if start and is_in(start, store) else None
                return [str(start) if start else None, origin, bool(folder.newer_than(store, own))]

        if resume and is_in(resume, self.store):
            self.named = resume.resolve().name
        store = self.store
        if comm.rank:
            _help_verify(comm)
        start, self.origin, self.has_newer = from_main(comm, "Run()", choose)
        if start:
            try:
                with stores.explained(place := stores.place(start)):
                    self.checkpoint = contents.Checkpoint(place)
            except OSError as error:
                raise SamestepError(
                    f"Process {comm.rank} can't read {start} ({error.strerror}). To resume, "
                    "every host must see the run's folder under the same path."
                ) from None
            self.origin = self.origin or self.checkpoint.state["origin"]

    def _take(self, timeout_s: float) -> None:
        if not stores.is_remote(self.store):
            self.lock = Lock(self.path, timeout_s)
            return
        self.lock, mirror = Lease(self.store, timeout_s), Mirror(self.store, self.path)
        mirror.download()
        self.mirror = mirror

    def require_lock(self) -> None:
        if self.lock:
            self.lock.require_held()

    def upload(self) -> None:
        """Call `require_lock` first."""
        if self.mirror:
            self.mirror.upload()

    def close(self) -> None:
        try:
            if self.mirror:
                with stores.explained(self.store):
                    self.require_lock()
                    self.upload()
        finally:
            if self.lock:
                self.lock.release()


def _own_harms(comm: Communicator, path: str, listing: files.Listing) -> list[str]:
    """The names of those among this process's share of the files that it doesn't find whole."""
    harmed = []
    for name, expected in list(listing.items())[comm.rank :: comm.size]:
        with contextlib.suppress(Exception):  # the main process tries again, and says why
            if not files.harm_to(stores.place(path), name, expected):
                continue
        harmed.append(name)
    return harmed


def _help_verify(comm: Communicator) -> None:
    while job := comm.payloads("Run()", None)[0]:
        comm.payloads("Run()", _own_harms(comm, *job))


@contextlib.contextmanager
def _verifying(comm: Communicator) -> Iterator[folder.Damage]:
    """For the main process, while the others are in `_help_verify`."""

    def verify(path: Path, listing: files.Listing) -> str | None:
        short = {name: {k: each[k] for k in ("bytes", "sha256")} for name, each in listing.items()}
        comm.payloads("Run()", [str(path), short])
        harmed = chain(*comm.payloads("Run()", _own_harms(comm, str(path), short)))
        return files.first_harm(path, {name: short[name] for name in harmed})

    try:
        yield functools.cache(functools.partial(files.damage, verify=verify))
    except PeerError:
        raise
    except SamestepError:
        comm.payloads("Run()", None)
        raise
    comm.payloads("Run()", None)


def _choose(
    run: Path, resume: Path | None, damage: folder.Damage
) -> tuple[Path | None, str | None]:
    """The checkpoint to start from, and the mark of the one that `resume` names."""
    own = folder.listed(run)
    if not resume:
        return folder.newest_sure(own, damage), None
    found = folder.find(resume)
    # One that is named alone is taken even if a resume from it is in doubt.
    sure = folder.newest_sure(found, damage) if len(found) > 1 else None
    chosen = sure or folder.newest_whole(found, damage)
    origin = files.sha256_of(chosen / files.MANIFEST)
    newest = next((each for each in reversed(own) if damage(each) is None), None)
    if newest and files.state_of(newest)["origin"] == origin:
        # The same command again, after a stop or a restart.
        since = [each for each in own if not is_in(chosen, run) or each.name > chosen.name]
        return folder.newest_sure(since, damage) or chosen, origin
    if own and not is_in(chosen, run):
        raise SamestepError(
            f"{run} holds checkpoints of its own, so it can't go on from {resume}. "
            "Use a new folder."
        )
    return chosen, origin


def is_in(checkpoint: Path, run: Path) -> bool:
    return str(checkpoint.resolve().parent) == str((run / "checkpoints").resolve())


def require_shared(run: Path, comm: Communicator) -> None:
    """Every process calls this after the lock is taken. It refuses a run that couldn't resume."""

    def holder() -> str:
        with contextlib.suppress(OSError):
            os.listdir(run)  # makes NFS look again
            return (run / ".lock").read_text(errors="replace")
        return ""

    expected = comm.payloads("Run()", holder())[0]
    deadline = time.monotonic() + _SHARING_PATIENCE_S
    while holder() != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = comm.payloads("Run()", holder() == expected)
    if blind := [rank for rank, sees in enumerate(seen) if not sees]:
        raise SamestepError(
            f"{numbered('Process', blind[:8])} can't see process 0's folder, so the run couldn't "
            f"resume. Put {run} on storage that all hosts share, or pass no folder."
        )
