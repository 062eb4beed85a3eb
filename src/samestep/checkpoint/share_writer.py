"""Writes one process's share of a checkpoint, and tells the main process that it is there.

A writer's thread can't take part in an all-gather, so the word goes by a small file.
"""

import json
import resource
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep.checkpoint import files, stores
from samestep.checkpoint.files import Listing
from samestep.checkpoint.image import Image
from samestep.checkpoint.shares import Part
from samestep.comm.communicator import Communicator
from samestep.errors import PeerError, numbered

# The main process waits so long for a share; and so long once its own run is ending.
_PATIENCE_S, _LAST_PATIENCE_S = 3600.0, 5.0


class Share:
    def __init__(self, comm: Communicator, store: Path) -> None:
        self._comm, self._store = comm, store
        self._images: list[Image] = []
        # The constants that were found whole, each with its file's size and time then.
        self._sound: dict[str, Any] = {}
        self._deadline = 0.0

    def stage(self, parts: list[Part]) -> list[Image] | None:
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

    def one_at_a_time(self, parts: list[Part]) -> Iterator[Image]:
        image = self._images[0] if self._images else Image()
        return (image.fill(part.runs) for part in parts)

    def write(
        self, folder: Path, parts: list[Part], images: Iterable[Image], token: str
    ) -> Listing:
        listing: Listing = {}
        try:
            files.make(folder)
            for number, (part, image) in enumerate(zip(parts, images, strict=True)):
                data = image.data()
                entry: dict[str, Any] = {**files.described(data), "runs": image.spans}
                if part.is_frozen:
                    name = f"{files.CONSTANTS}/{entry['sha256'][:32]}.safetensors"
                    self._keep(folder, name, entry, data)
                else:
                    name = f"part-{self._comm.rank}-{number}.safetensors"
                    files.put(folder / name, data)
                listing[name] = entry
            if self._comm.rank:
                files.put(folder / f"{token}-{self._comm.rank}.json", json.dumps(listing).encode())
        except Exception:
            with suppress(Exception):
                files.put(folder / f"{token}-{self._comm.rank}.failed", b"")
            raise
        return listing

    def _keep(self, folder: Path, name: str, entry: dict[str, Any], data: memoryview) -> None:
        """A damaged one is written anew, which mends the earlier checkpoints too."""
        path = self._store / name

        def sign() -> Any:
            with suppress(FileNotFoundError):
                return (status := path.stat()).st_size, status.st_mtime

        if (now := sign()) and (
            now == self._sound.get(name) or not files.harm_to(folder, name, entry)
        ):
            self._sound[name] = now
            return
        if stores.is_remote(path):
            files.put(path, data)
        else:
            files.make(path.parent)
            files.put(unfinished := path.with_name(f".{self._comm.rank}-{path.name}"), data)
            unfinished.rename(path)
            files.sync(path.parent)
        self._sound[name] = sign()

    def collector(self, folder: Path, token: str) -> Callable[[], Listing]:
        """For the main process: what waits for the others' shares, and lists them."""
        self._deadline = time.monotonic() + _PATIENCE_S

        def collect() -> Listing:
            listing: Listing = {}
            missing, pause_s = set(range(1, self._comm.size)), 0.001
            while missing:
                names = {each.name for each in folder.iterdir()}
                for rank in sorted(missing):
                    if f"{token}-{rank}.failed" in names:
                        raise PeerError(f"Process {rank} couldn't write its share of a checkpoint.")
                    if (name := f"{token}-{rank}.json") in names:
                        with suppress(ValueError):  # it is being written
                            listing |= json.loads((folder / name).read_bytes())
                            (folder / name).unlink()
                            missing.remove(rank)
                if missing and time.monotonic() > self._deadline:
                    late = numbered("Process", sorted(missing)[:8])
                    raise PeerError(f"{late} wrote no share of {folder.name}, so that isn't kept.")
                time.sleep(pause_s * bool(missing))
                pause_s = min(0.2, pause_s * 1.5)
            return dict(sorted(listing.items()))

        return collect

    def hurry(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _LAST_PATIENCE_S)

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
