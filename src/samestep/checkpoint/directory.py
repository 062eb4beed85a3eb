"""Opens and locks a run's folder, and finds the checkpoint to go on from."""

import contextlib
import functools
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar

import torch

from samestep.base.errors import PeerError, SamestepError, cleaning_up_after, numbered
from samestep.checkpoint import constants, contents, files, folder, stores
from samestep.checkpoint.lock import Lease, Lock, require_start
from samestep.checkpoint.mirror import Mirror
from samestep.checkpoint.outage import Outage
from samestep.comm.communicator import Communicator
from samestep.comm.values import from_main

T = TypeVar("T")

_SHARING_PATIENCE_S = 3.0
# How long a store that fails may hold up a run that is ending with an error.
LAST_PATIENCE_S = 5.0


class RunDirectory:
    """A run's folder, which the main process locks, and the checkpoint to start from.

    Every write to it goes through here, so in an object store each is covered by the lease, and
    tried again in an outage.
    """

    def __init__(self, path: Path, store: Path, comm: Communicator, timeout_s: float) -> None:
        """Every process calls this. `store` is the local folder `path`, or a URL."""
        self.path, self.store, self._comm, self._timeout_s = path, store, comm, timeout_s
        self._token = token = comm.payloads("Run()", secrets.token_hex(8))[0]
        self._lock: Lock | Lease | None = None
        if stores.is_remote(store):
            self._lock = Lease(stores.file_system(store), str(store), token)
        self._mirror: Mirror | None = None
        self.outage = Outage(timeout_s, speaks=comm.rank == 0)
        self.downloads = stores.Downloads(stores.local_copy_of(store).parent / ".fetched" / token)
        self.constants = constants.Constants(store, comm.rank, self._put_once)
        self.checkpoint: contents.Checkpoint | None = None
        # That checkpoint's constants that are damaged, until the script's weights replace them.
        self._damaged_constants: files.Listing = {}
        self.origin: str | None = None
        # The checkpoint here that `resume` names. It is kept, so that the same command works again.
        self.named: str | None = None
        # Whether the folder has later checkpoints, which only training may set aside.
        self.has_newer = False
        # On the main process, those whose names a save must avoid. A save then needs no request.
        self._taken: list[Path] = []

    # Opening.

    def open(self, resume: Path | None) -> None:
        """Every process calls this."""

        def choose() -> list[Any]:
            with _verifying(self._comm, self.downloads.open) as verify:
                self.retry(self._take)
                where = resume if resume and stores.is_remote(resume) else self.store
                return self.outage.retry(where, lambda: self._choose(resume, verify))

        if resume and is_in(resume, self.store):
            self.named = resume.resolve().name
        if self._comm.rank:
            _help_verify(self._comm, self.downloads.open)
        start, self.origin, self.has_newer, self._damaged_constants = from_main(
            self._comm, "Run()", choose
        )
        self.downloads.clear_earlier()
        if start:
            self.checkpoint = self._open_checkpoint(stores.place(start))
            self.origin = self.origin or self.checkpoint.state["origin"]
        self.outage.run_has_begun = True

    def _take(self) -> None:
        if isinstance(self._lock, Lease):
            self._lock.acquire(self._timeout_s)
            (mirror := Mirror(self.store, self.path)).download()
            self._mirror = mirror
        else:
            self._lock = Lock(self.path, self._timeout_s, self._token)
        folder.sweep(self.store, self.require_lock)

    def _choose(self, resume: Path | None, verify: files.Verify) -> list[Any]:
        def all_but_constants(path: Path, listing: files.Listing) -> str | None:
            if is_in(path, self.store):
                listing = {k: v for k, v in listing.items() if not k.startswith(files.CONSTANTS)}
            return verify(path, listing)

        opener, damaged = self.downloads.open, {}
        self._taken = own = folder.listed(self.store)
        try:
            start, origin = _choose(self.store, own, resume, verify, opener)
        except folder.NoneWholeError:
            start, origin = _choose(self.store, own, resume, all_but_constants, opener)
            listing = files.listing_of(start) if start else {}
            damaged = {k: v for k, v in listing.items() if start and verify(start, {k: v})}
        name = start.resolve().name if start and is_in(start, self.store) else None
        return [start and str(start), origin, bool(folder.newer_than(own, name)), damaged]

    def _open_checkpoint(self, start: Path) -> contents.Checkpoint:
        def opener(path: Path) -> IO[bytes]:
            return self.outage.retry(path, lambda: self.downloads.open(path))

        try:
            return self.outage.retry(start, lambda: contents.Checkpoint(start, opener))
        except OSError as error:
            raise SamestepError(
                f"Process {self._comm.rank} can't read {start} ({error.strerror}). To resume, "
                "every host must see the run's folder under the same path."
            ) from None

    def mend_constants(self, parameters: dict[str, torch.Tensor]) -> None:
        """Every process calls this before a resume loads `parameters`."""
        for name, entry in list(self._damaged_constants.items()):
            if parameters.keys().isdisjoint(run.rpartition("@")[0] for run in entry["runs"]):
                continue
            if (data := constants.rebuild(entry, parameters)) is None:
                raise SamestepError(
                    f"No checkpoint is whole: {self.store / name} is damaged or missing, and the "
                    "script's frozen weights aren't those that it held. Restore that file from a "
                    "backup, or load those weights before run.track, which writes it again."
                )
            keep = functools.partial(self.constants.keep, entry, data)
            self.downloads.clear()
            from_main(self._comm, "track", functools.partial(self.retry, keep))
            del self._damaged_constants[name]

    # After a loss.

    def require_own(self) -> None:
        """Any process may call this. It raises if the folder has passed to a later start."""
        if isinstance(self._lock, Lease):
            self._lock.require_held()
        else:
            require_start(self.path, self._token)

    def shut_out(self, names: Iterable[str]) -> None:
        """A lost main process may wake. Its lock, and its handles of these files, lead nowhere."""
        if not stores.is_remote(self.store):
            (self.path / ".lock").unlink(missing_ok=True)
            for path in (self.path / name for name in names):
                if path.exists():
                    Path(shutil.copy(path, self.path / ".inherited")).replace(path)

    def inherit(self, step: int) -> None:
        """After `shut_out`. The lost process may have begun a checkpoint of `step`."""
        self._take()
        self._taken = folder.listed(self.store)
        self.next_name(step)

    # Writing.

    def retry(self, request: Callable[[], T]) -> T:
        return self.outage.retry(self.store, request)

    def require_lock(self) -> None:
        if self._lock:
            self._lock.require_held()

    def put(self, path: Path, data: bytes | memoryview | Path) -> None:
        """`data` may name a local file."""
        self.retry(lambda: self._put_once(path, data))

    def _put_once(self, path: Path, data: bytes | memoryview | Path) -> None:
        if isinstance(self._lock, Lease):
            self._lock.put(str(path), data if isinstance(data, Path) else bytes(data))
        elif isinstance(data, Path):
            shutil.copyfile(data, path)
        else:
            files.put(path, data)

    def next_name(self, step: int) -> str:
        name = folder.next_name(self._taken, step)
        self._taken = [*(e for e in self._taken if folder.order(e)[0] > step), Path(name)]
        return name

    def set_aside(self, checkpoints: list[Path]) -> None:
        for path in checkpoints:
            self.retry(self.require_lock)
            self.retry(functools.partial(folder.set_aside, self.store / "checkpoints" / path.name))
        self._taken = [each for each in self._taken if each not in checkpoints]

    def set_aside_after(self, name: str | None, rows: Path) -> None:
        """Moves the checkpoints that are newer than `name`. The last gets a copy of the rows."""
        newer = folder.newer_than(self.retry(lambda: folder.listed(self.store)), name)
        if newer and rows.exists():
            self.put(newer[-1] / rows.name, rows)
        self.set_aside(newer)

    def prune(self, keep: int, spared: set[str | None]) -> None:
        self.retry(lambda: folder.prune(self.store, keep, spared, self.require_lock))

    def upload(self, whole: bool = False) -> None:
        if mirror := self._mirror:
            self.retry(lambda: mirror.upload(self._put_once, whole))

    def close(self, error: BaseException | None) -> None:
        if error is not None and not isinstance(error, SystemExit):
            self.outage.hurry(LAST_PATIENCE_S)
        self.outage.loss = lambda: (
            f"The newest of the files in {self.path} aren't stored, and the next start replaces "
            "that folder, so copy what you need. "
        )
        try:
            if not self.outage.has_given_up:
                with cleaning_up_after(error):
                    self.upload(whole=True)
        finally:
            self.downloads.clear()
            if self._lock:
                self._lock.release()


def _own_harms(
    comm: Communicator, opener: stores.Opener, path: str, listing: files.Listing
) -> list[str]:
    """The names of those among this process's share of the files that it doesn't find whole."""
    harmed = []
    for name, expected in list(listing.items())[comm.rank :: comm.size]:
        with contextlib.suppress(Exception):  # the main process tries again, and says why
            if not files.first_harm(stores.place(path), {name: expected}, opener):
                continue
        harmed.append(name)
    return harmed


def _help_verify(comm: Communicator, opener: stores.Opener) -> None:
    while job := comm.payloads("Run()", None)[0]:
        comm.payloads("Run()", _own_harms(comm, opener, *job))


@contextlib.contextmanager
def _verifying(comm: Communicator, opener: stores.Opener) -> Iterator[files.Verify]:
    """For the main process, while the others are in `_help_verify`."""

    def verify(path: Path, listing: files.Listing) -> str | None:
        short = {name: {k: each[k] for k in ("bytes", "sha256")} for name, each in listing.items()}
        comm.payloads("Run()", [str(path), short])
        harmed = chain(*comm.payloads("Run()", _own_harms(comm, opener, str(path), short)))
        return files.first_harm(path, {name: short[name] for name in harmed}, opener)

    try:
        yield verify
    except PeerError:
        raise
    except SamestepError:
        comm.payloads("Run()", None)
        raise
    comm.payloads("Run()", None)


def _choose(
    run: Path, own: list[Path], resume: Path | None, verify: files.Verify, opener: stores.Opener
) -> tuple[Path | None, str | None]:
    """The checkpoint to start from, and the mark of the one that `resume` names."""
    damage = functools.cache(functools.partial(files.damage, verify=verify, opener=opener))
    if not resume:
        return folder.newest_sure(own, damage, opener), None
    found = folder.find(resume)
    # One that is named alone is taken even if a resume from it is in doubt.
    sure = folder.newest_sure(found, damage, opener) if len(found) > 1 else None
    chosen = sure or folder.newest_whole(found, damage)
    origin = files.sha256_of(chosen / files.MANIFEST)
    newest = next((each for each in reversed(own) if damage(each) is None), None)
    if newest and files.state_of(newest, opener)["origin"] == origin:
        # The same command again, after a stop or a restart.
        since = folder.newer_than(own, chosen.resolve().name if is_in(chosen, run) else None)
        return folder.newest_sure(since, damage, opener) or chosen, origin
    if own and not is_in(chosen, run):
        # With none whole, they may lack no more than their constants.
        raise (SamestepError if newest else folder.NoneWholeError)(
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
