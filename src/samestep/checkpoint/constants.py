"""The parts that hold frozen weights. They are named by their content, and checkpoints share them.

So one damaged file would spoil every checkpoint. Since the script has the same weights in memory,
it is written again from those, at a save and at a resume.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from samestep.base.errors import notice
from samestep.checkpoint import files, stores
from samestep.checkpoint.tensor_file import Image
from samestep.parallel.flat import in_memory_order
from samestep.parallel.sharded.shards import shard_of

# With the hidden name that one has while it is written.
NAME = re.compile(r"(?:\.\d+-)?[0-9a-f]{32}\.safetensors")


def name_for(entry: dict[str, Any]) -> str:
    return f"{files.CONSTANTS}/{entry['sha256'][:32]}.safetensors"


class Constants:
    def __init__(self, run: Path, rank: int, put: files.Put) -> None:
        self._run, self._rank, self._put = run, rank, put
        # In an object store: the version of each that was found whole.
        self._whole: dict[str, str] = {}

    def _version(self, path: Path) -> str:
        """A store's tag changes with the content. A disk has nothing of the kind."""
        with suppress(FileNotFoundError):
            return (
                stores.file_system(path).info(str(path))["ETag"] if stores.is_remote(path) else ""
            )
        return ""

    def keep(self, entry: dict[str, Any], data: memoryview) -> None:
        """Sees to it that the run has this part, whole."""
        path = self._run / (name := name_for(entry))
        if (version := self._version(path)) and version == self._whole.get(name):
            return
        exists = bool(version) or (not stores.is_remote(path) and path.exists())
        if not exists or files.harm_to_file(path, name, entry):
            self._write(path, data)
            if exists:
                notice(f"{path} was damaged, and is written again from the model's weights.")
        self._whole[name] = self._version(path)

    def _write(self, path: Path, data: memoryview) -> None:
        if stores.is_remote(path):
            self._put(path, data)
            return
        files.make(path.parent)
        self._put(unfinished := path.with_name(f".{self._rank}-{path.name}"), data)
        unfinished.rename(path)
        files.sync(path.parent)


def rebuild(entry: dict[str, Any], parameters: dict[str, torch.Tensor]) -> memoryview | None:
    """Every process calls this. The part that a manifest describes, if `parameters` give it."""
    order = {name: position for position, name in enumerate(parameters)}
    runs = [(*run.rpartition("@")[::2], end - first) for run, (first, end) in entry["runs"].items()]
    if any(source not in order for source, _, _ in runs):
        return None
    found = {}
    for source, start, size in sorted(runs, key=lambda run: (order[run[0]], int(run[1]))):
        shard = shard_of(parameters[source])
        flat = in_memory_order(shard.whole() if shard else parameters[source])
        found[f"{source}@{start}"] = flat[int(start) :][: size // flat.itemsize].clone()
    data = Image().fill(found).data()
    return data if files.described(data)["sha256"] == entry["sha256"] else None
