"""Writes one checkpoint after another, and keeps track of the newest. The manager says when."""

import secrets
import threading
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from samestep.base.codec import Encoder
from samestep.base.errors import SamestepError
from samestep.base.limits import LimitError
from samestep.checkpoint import exporting, files, folder, snapshot, stores
from samestep.checkpoint.directory import LAST_PATIENCE_S, RunDirectory
from samestep.checkpoint.files import Listing
from samestep.checkpoint.outage import AbandonedError
from samestep.checkpoint.share_writer import ShareWriter
from samestep.checkpoint.shares import Shares
from samestep.checkpoint.tensor_file import Image
from samestep.logs.rows import MetricsLogger
from samestep.state.tracked import Tracked

# How often the processes ask each other whether their uploads still get on.
_ASK_EVERY_S = 0.1


class Writer:
    """Writes checkpoints in the background, one at a time."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def start(self, job: Callable[[], object], background: bool) -> None:
        """Call `wait` first. Python allows no new thread at exit, so the last save has none."""

        def guarded() -> None:
            try:
                job()
            except AbandonedError:
                return
            except Exception as error:
                self.error = error

        if background:
            self._thread = threading.Thread(target=guarded, name="samestep checkpoint writer")
            self._thread.start()
        else:
            guarded()
            self.wait()

    def is_busy(self, after_s: float = 0) -> bool:
        if self._thread:
            self._thread.join(after_s)
        return bool(self._thread and self._thread.is_alive())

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
        if isinstance(error, LimitError):
            raise SamestepError(
                f"Can't save a checkpoint in {self._run}: {error}. The earlier checkpoints are "
                "whole. Keep large values as tensors or arrays, and not as lists."
            ) from None
        if error:
            raise error


class Saver:
    def __init__(
        self,
        directory: RunDirectory,
        keep: int | str,
        tracked: Tracked,
        say: Callable[[str], None],
    ) -> None:
        self._directory, self._keep, self._tracked = directory, keep, tracked
        self._say = say
        self._image: Image | None = None
        self.writer, self._share = Writer(directory.store), ShareWriter(tracked.comm, directory)
        self._shares: Shares | None = None
        # The newest checkpoint that a resume would take, and whether there is a later one.
        self.sure: str | None = None
        self.newest_is_doubted = False
        # The same, of those that have been written to the end.
        self.stored: str | None = None

    def is_held_up(self) -> bool:
        """Every process calls this. It waits for the last write, unless the store fails."""
        outage, comm = self._directory.outage, self._tracked.comm
        while stores.is_remote(self._directory.store):
            is_busy = self.writer.is_busy(0 if outage.is_failing else _ASK_EVERY_S)
            busy, failing = zip(*comm.poll("save", (is_busy, outage.is_failing)), strict=True)
            if not any(busy):
                break
            if any(failing):
                outage.mention(f"process {failing.index(True)} can't write to the store")
                return True
        return False

    def abandon(self) -> None:
        """Every process calls this, to drop a write that is held up."""
        self._directory.outage.abandon.set()
        try:
            self.writer.wait()
        finally:
            self._directory.outage.abandon.clear()
        self.sure = self.stored = self._tracked.comm.poll("save", self.stored)[0]

    def copy(self, own: dict[str, Any], steps: int, lanes: int) -> dict[str, Any]:
        """Every process calls this. The main one gets all that is tracked, and `own`, as JSON."""
        self.writer.wait()
        self._tracked.require_equal("save", steps)
        encoder = Encoder()
        if self._image is None and self._tracked.comm.rank == 0:
            self._image = Image()
        data, self._shares = snapshot.take(self._tracked, own, self._image, encoder, lanes)
        if self._image:
            self._mention(data)
        return data

    def _mention(self, data: dict[str, Any]) -> None:
        """What a resume will refuse is said at the first save."""
        for name in (name for name, entry in data["objects"].items() if "by_process" in entry):
            self._say(
                f"{name!r} depends on the process, so this run resumes only on "
                f"{self._tracked.comm.size} process(es). Return figures from fn, as samestep.Sum."
            )

    def next_name(self, steps: int) -> str:
        """Every process calls this."""
        name = self._directory.next_name(steps) if self._image else None
        return str(self._tracked.comm.payloads("save", name)[0])

    def write(self, name: str, data: dict[str, Any], rows: MetricsLogger, wait: bool) -> None:
        """After `copy`."""
        self.newest_is_doubted = bool(data["doubt"])
        self.sure = sure = self.sure if data["doubt"] else name
        directory, plan, self._shares = self._directory, self._shares, None
        directory.outage.save_is_unstored = True
        directory.downloads.clear()  # by now all have read what they needed of those
        parts = self._write_share(plan, name, wait) if plan else dict

        def write_share() -> None:
            parts()
            self.stored = sure
            directory.outage.end()

        if not self._image:
            self.writer.start(write_share, background=bool(plan) and not wait)
            return
        tensors = self._image.data()
        spared = {directory.named, sure, data["best"] and data["best"]["name"]}
        data |= {
            "saved_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "origin": directory.origin,
            "tracked_at": dict(self._tracked.marks),
            "tracked_as": dict(self._tracked.listings),
            "configs": exporting.configs_of(self._tracked.objects),
        }

        def last_parts() -> Listing:
            listing = parts()
            if not stores.is_remote(directory.store):  # a process may wake here after a long time
                directory.require_lock()
            return listing

        def write_checkpoint() -> None:
            # After `_write_share` this is a second look, since the parts may have taken long.
            directory.retry(directory.require_lock)
            rows.sync()
            directory.upload()
            folder.add(directory.store, name, data, tensors, last_parts, directory.put)
            self.stored = sure
            if self._keep != "all":
                directory.prune(int(self._keep), spared)
            directory.outage.end()

        self.writer.start(write_checkpoint, background=not wait)

    def _write_share(self, plan: Shares, name: str, wait: bool) -> Callable[[], files.Listing]:
        """It gives what is left to do. Without a staging copy, the parts are written at once."""
        comm, share, store = self._tracked.comm, self._share, self._directory.store
        # The others write nothing unless the run is still this one's. In a store each write looks.
        if not stores.is_remote(store):
            self._directory.require_lock()
        token = comm.payloads("save", secrets.token_hex(4))[0]
        target, own = folder.unfinished(store, name), files.Listing()
        images = None if wait else share.stage(plan.mine)
        collect = dict if comm.rank else share.collector(target, token)

        def write() -> None:
            own.update(
                share.write(target, plan.mine, images or share.one_at_a_time(plan.mine), token)
            )

        def finish() -> files.Listing:
            if images is not None:
                write()
            return own | collect()

        if images is None:
            self.writer.start(write, background=False)
        return finish

    def close(self, is_stop: bool) -> None:
        """After a failure, a share may never come. At a stop, the run relies on the last write."""
        if not is_stop:
            self._share.hurry()
        if self.writer.is_busy():
            self._directory.outage.hurry(LAST_PATIENCE_S)
        try:
            self.writer.wait()
        finally:
            self._image = None
            self._share.release()
