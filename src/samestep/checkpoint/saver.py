"""Writes one checkpoint after another, and keeps track of the newest. The manager says when."""

import json
import resource
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

from samestep.base import limits
from samestep.base.codec import Encoder
from samestep.base.errors import PeerError, SamestepError, numbered
from samestep.base.limits import LimitError
from samestep.checkpoint import constants, exporting, files, folder, snapshot, stores
from samestep.checkpoint.directory import LAST_PATIENCE_S, RunDirectory
from samestep.checkpoint.files import Image, Listing
from samestep.checkpoint.folder import tidying
from samestep.checkpoint.outage import AbandonedError
from samestep.checkpoint.shares import PartFile, Shares
from samestep.comm.communicator import Communicator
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


# Writes one process's share of a checkpoint, and tells the main process that it is there.
# A writer's thread can't take part in an all-gather, so the word goes by a small file.


# The main process waits so long for a share.
_PATIENCE_S = 3600.0


class ShareWriter:
    def __init__(self, comm: Communicator, directory: RunDirectory) -> None:
        self._comm, self._directory = comm, directory
        self._images: list[Image] = []
        self._deadline = 0.0

    def stage(self, parts: list[PartFile]) -> list[Image] | None:
        """Copies the parts, so that training can go on; unless that takes half of what is free."""
        size = sum(each.nbytes for part in parts for each in part.runs.values())
        held = sum(len(each.data()) for each in self._images)
        here = next(len(host) for host in self._comm.hosts if self._comm.rank in host)
        with suppress(OSError, MemoryError):
            if size <= held or 2 * size <= free_bytes(here) + held:
                self._images += [Image() for _ in parts[len(self._images) :]]
                return [
                    image.fill(part.runs) for image, part in zip(self._images, parts, strict=False)
                ]
        self.release()
        return None

    def one_at_a_time(self, parts: list[PartFile]) -> Iterator[Image]:
        image = self._images[0] if self._images else Image()
        return (image.fill(part.runs) for part in parts)

    def write(
        self, folder: Path, parts: list[PartFile], images: Iterable[Image], token: str
    ) -> Listing:
        listing, directory, rank = Listing(), self._directory, self._comm.rank
        try:
            files.make(folder)
            for number, (part, image) in enumerate(zip(parts, images, strict=True)):
                data = image.data()
                entry: dict[str, Any] = {**files.described(data), "runs": image.spans}
                if part.is_frozen:
                    name = constants.name_for(entry)
                    directory.retry(partial(directory.constants.keep, entry, data))
                else:
                    directory.put(folder / (name := f"part-{rank}-{number}.safetensors"), data)
                listing[name] = entry
            if rank:
                directory.put(folder / f"{token}-{rank}.json", json.dumps(listing).encode())
        except AbandonedError:
            raise
        except Exception:
            with suppress(Exception):
                directory.put(folder / f"{token}-{rank}.failed", b"")
            raise
        return listing

    def collector(self, folder: Path, token: str) -> Callable[[], Listing]:
        """For the main process: what waits for the others' shares, and lists them."""
        self._deadline = time.monotonic() + _PATIENCE_S

        listing, missing = Listing(), set(range(1, self._comm.size))

        def look() -> None:
            names = stores.files_under(folder)
            for rank in sorted(missing):
                if f"{token}-{rank}.failed" in names:
                    raise PeerError(f"Process {rank} couldn't write its share of a checkpoint.")
                if (name := f"{token}-{rank}.json") in names:
                    with suppress(ValueError):  # it is being written
                        listing.update(limits.read_json(folder / name))
                        missing.remove(rank)
                        with tidying(folder / name):
                            stores.delete(folder / name)

        def collect() -> Listing:
            pause_s = 0.001
            while missing:
                self._comm.require_linked()
                self._directory.retry(look)
                if missing and time.monotonic() > self._deadline:
                    late = numbered("Process", sorted(missing)[:8])
                    raise PeerError(f"{late} wrote no share of {folder.name}, so that isn't kept.")
                time.sleep(pause_s * bool(missing))
                pause_s = min(0.2, pause_s * 1.5)
            return dict(sorted(listing.items()))

        return collect

    def hurry(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + LAST_PATIENCE_S)

    def release(self) -> None:
        self._images = []


def free_bytes(processes_here: int) -> float:
    """What this process may take, by the host's memory, its cgroup's limit and its own limits.

    What it has needed at its peak, as in a step, isn't free.
    """

    def numbers(path: str) -> dict[str, int]:
        lines = (each.replace(":", " ").split() for each in Path(path).read_text().splitlines())
        return {words[0]: int(words[1]) for words in lines if words[1:] and words[1].isdigit()}

    found, needed = [float("inf")], 0
    with suppress(OSError, KeyError):
        found.append(numbers("/proc/meminfo")["MemAvailable"] * 1024 / processes_here)
        own = numbers("/proc/self/status")
        needed = (own["VmHWM"] - own["VmRSS"]) * 1024
        for limit, used in (resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"):
            if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
                found.append(most - own[used] * 1024)
        group = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        for each in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):
                most = int(Path("/sys/fs/cgroup", each, "memory.max").read_text())
                held = numbers(f"/sys/fs/cgroup/{each}/memory.stat")
                found.append((most - held["anon"] - held["shmem"]) / processes_here)
    return min(found) - needed
