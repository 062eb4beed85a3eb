"""Writes one checkpoint after another, and keeps track of the newest. The manager says when."""

from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

from samestep.checkpoint import folder, snapshot
from samestep.checkpoint.changes import Updates
from samestep.checkpoint.directory import RunDirectory
from samestep.checkpoint.folder import Writer
from samestep.checkpoint.snapshot import Image
from samestep.checkpoint.tracked import Tracked
from samestep.codec import Encoder
from samestep.logs.rows import MetricsLogger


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
        self.writer = Writer(directory.path)
        # The newest checkpoint that a resume would take, and whether there is a later one.
        self.sure: str | None = None
        self.newest_is_doubted = False

    def copy(self, own: dict[str, Any], steps: int) -> dict[str, Any]:
        """Every process calls this. The main one gets all that is tracked, and `own`, as JSON."""
        self.writer.wait()
        self._tracked.require_equal("save", steps)
        encoder = Encoder()
        data = snapshot.take(self._tracked, own, self._image, encoder, self._updates.by_lanes)
        if self._image:
            self._mention(data, encoder)
        return data

    def _mention(self, data: dict[str, Any], encoder: Encoder) -> None:
        """What a resume will lack or refuse is said at the first save."""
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
        return folder.next_name(self._directory.path, steps) if self._image else ""

    def write(self, name: str, data: dict[str, Any], rows: MetricsLogger, wait: bool) -> None:
        """After `copy`."""
        self.newest_is_doubted = bool(data["doubt"])
        self.sure = self.sure if data["doubt"] else name
        if not self._image:
            return
        directory, tensors = self._directory, self._image.data()
        spared = {directory.named, self.sure, data["best"] and data["best"]["name"]}
        data |= {
            "saved_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "origin": directory.origin,
            "tracked_at": dict(self._tracked.marks),
            "tracked_as": dict(self._tracked.listings),
        }

        def to_disk() -> None:
            directory.require_lock()
            rows.sync()
            folder.add(directory.path, name, data, tensors)
            if self._keep != "all":
                folder.prune(directory.path, int(self._keep), spared)

        self.writer.start(to_disk, background=not wait)

    def close(self) -> None:
        try:
            self.writer.wait()
        finally:
            self._image = None
