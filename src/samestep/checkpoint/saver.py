"""Writes one checkpoint after another, and keeps track of the newest. The manager says when."""

import secrets
import threading
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from samestep.checkpoint import exporting, files, folder, snapshot, stores
from samestep.checkpoint.changes import Updates
from samestep.checkpoint.copies import Copies
from samestep.checkpoint.directory import RunDirectory
from samestep.checkpoint.image import Image
from samestep.checkpoint.share_writer import Share
from samestep.checkpoint.shares import Plan
from samestep.checkpoint.tracked import Tracked
from samestep.codec import Encoder
from samestep.errors import SamestepError
from samestep.logs.rows import MetricsLogger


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
                with stores.explained(self._run):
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


class Saver:
    def __init__(
        self,
        directory: RunDirectory,
        keep: int | str,
        tracked: Tracked,
        updates: Updates,
        say: Callable[[str], None],
    ) -> None:
        self._directory, self._keep, self._tracked = directory, keep, tracked
        self._updates, self._say = updates, say
        self._image = None if tracked.comm.rank else Image()
        self.writer, self._share = Writer(directory.store), Share(tracked.comm, directory.store)
        self._plan: Plan | None = None
        self._copies: Copies | None = None
        # The newest checkpoint that a resume would take, and whether there is a later one.
        self.sure: str | None = None
        self.newest_is_doubted = False

    def watch_copies(self) -> None:
        """At the first step."""
        if self._image and not self._copies:
            self._copies = Copies(self._tracked)

    def copy(self, own: dict[str, Any], steps: int, lanes: int) -> dict[str, Any]:
        """Every process calls this. The main one gets all that is tracked, and `own`, as JSON."""
        self.writer.wait()
        self._tracked.require_equal("save", steps)
        encoder = Encoder()
        by_lanes = self._updates.by_lanes
        data, self._plan = snapshot.take(self._tracked, own, self._image, encoder, by_lanes, lanes)
        if self._image:
            self._mention(data, encoder)
        return data

    def _mention(self, data: dict[str, Any], encoder: Encoder) -> None:
        """What a resume will lack or refuse is said at the first save."""
        if self._copies:
            self._copies.mention()
        for kind in self._updates.unsaved(encoder.tensors.values()):
            self._say(
                f"this optimizer isn't tracked: {kind}. A resume would lose its state. "
                "Pass it to run.track, also if it lies inside another optimizer."
            )
        for name in (name for name, entry in data["objects"].items() if "by_process" in entry):
            self._say(
                f"{name!r} depends on the process, so this run resumes only on "
                f"{self._tracked.comm.size} process(es). Return figures from fn, as samestep.Sum."
            )

    def next_name(self, steps: int) -> str:
        with stores.explained(store := self._directory.store):
            return folder.next_name(store, steps) if self._image else ""

    def write(self, name: str, data: dict[str, Any], rows: MetricsLogger, wait: bool) -> None:
        """After `copy`."""
        self.newest_is_doubted = bool(data["doubt"])
        self.sure = self.sure if data["doubt"] else name
        directory, plan, self._plan = self._directory, self._plan, None
        parts: Callable[[], files.Listing] = dict
        if plan:
            parts = self._write_share(plan, name, wait)
        if not self._image:
            if plan:
                self.writer.start(parts, background=not wait)
            return
        tensors = self._image.data()
        spared = {directory.named, self.sure, data["best"] and data["best"]["name"]}
        data |= {
            "saved_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "origin": directory.origin,
            "tracked_at": dict(self._tracked.marks),
            "tracked_as": dict(self._tracked.listings),
            "configs": exporting.configs_of(self._tracked.objects),
        }

        def to_disk() -> None:
            # After `_write_share` this is a second look, since the parts may have taken long.
            directory.require_lock()
            rows.sync()
            directory.upload()
            folder.add(directory.store, name, data, tensors, parts)
            if self._keep != "all":
                folder.prune(directory.store, int(self._keep), spared)

        self.writer.start(to_disk, background=not wait)

    def _write_share(self, plan: Plan, name: str, wait: bool) -> Callable[[], files.Listing]:
        """It gives what is left to do. Without a staging copy, the parts are written at once."""
        comm, share = self._tracked.comm, self._share
        if not comm.rank:  # the others write nothing unless the run is still this one's
            self.writer.start(self._directory.require_lock, background=False)
        name, token = comm.payloads("save", [name, secrets.token_hex(4)])[0]
        target, own = folder.unfinished(self._directory.store, name), files.Listing()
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

    def close(self) -> None:
        self._share.hurry()
        try:
            self.writer.wait()
        finally:
            self._image = None
            self._share.release()
