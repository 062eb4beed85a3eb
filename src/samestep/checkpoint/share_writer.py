"""Writes one process's share of a checkpoint, and tells the main process that it is there.

A writer's thread can't take part in an all-gather, so the word goes by a small file.
"""

import json
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from samestep.base import limits
from samestep.base.errors import PeerError, numbered
from samestep.checkpoint import constants, files, stores
from samestep.checkpoint.directory import LAST_PATIENCE_S, RunDirectory
from samestep.checkpoint.files import Listing
from samestep.checkpoint.folder import tidying
from samestep.checkpoint.outage import AbandonedError
from samestep.checkpoint.shares import PartFile
from samestep.checkpoint.tensor_file import Image
from samestep.comm.communicator import Communicator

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
