"""Reads an open checkpoint's values, and each tensor only when it is needed."""

import functools
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from io import FileIO
from pathlib import Path
from typing import Any

import torch

from samestep.base import codec
from samestep.base.errors import SamestepError
from samestep.base.seeds import CPU
from samestep.checkpoint.files import (
    TENSORS,
    closed_in_children,
    listing_of,
    locate,
    read_header,
    state_of,
)
from samestep.checkpoint.stores import Opener, is_remote, open_file
from samestep.parallel.sharded.shards import READER

BY_NAME = {name: dtype for dtype, name in codec.DTYPES.items()}
_OPEN_PARTS = 4


def _open(path: Path, opener: Opener) -> Any:
    """safetensors' own reader maps the file, and on NFS a forked child would then keep it."""
    return opener(path) if is_remote(path) else closed_in_children(FileIO(path))


def read_into(data: torch.Tensor, file: Any, offset: int, name: object) -> None:
    left = data.numpy().data
    file.seek(offset)
    while left:
        if not (count := file.readinto(left)):
            raise SamestepError(f"{name} was cut short while it was read.")
        left = left[count:]


class PartsReader:
    """Reads any run of a source's elements, whichever processes have written them."""

    def __init__(self, folder: Path, opener: Opener) -> None:
        self._folder = folder
        # An object's reader holds what it has fetched ahead.
        self._remote = functools.lru_cache(_OPEN_PARTS)(lambda name: opener(locate(folder, name)))
        self.close = self._remote.cache_clear
        # By source and in order: the first element, the file, and the span there.
        self._runs: defaultdict[str, list[tuple[int, str, int, int]]] = defaultdict(list)
        for name, entry in listing_of(folder).items():
            for run, (first, end) in entry.get("runs", {}).items():
                source, _, start = run.rpartition("@")
                self._runs[source].append((int(start), name, first, end))
        for runs in self._runs.values():
            runs.sort()

    def read(self, source: str, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
        size, runs = dtype.itemsize, self._runs[source]
        data = torch.empty((stop - start) * size, dtype=torch.uint8, device="cpu")
        position, done = max(0, bisect_right(runs, start, key=lambda run: run[0]) - 1), 0
        while done < len(data):
            begins, name, first, end = runs[position] if position < len(runs) else (stop, "", 0, 0)
            first += (skipped := (start - begins) * size + done)
            if skipped < 0 or first >= end:
                raise SamestepError(f"{self._folder} lacks some of {source}.")
            count = min(end - first, len(data) - done)
            with self._file(name) as file:
                read_into(data[done : done + count], file, first, self._folder / name)
            position, done = position + 1, done + count
        return data.view(dtype)

    def _file(self, name: str) -> AbstractContextManager[Any]:
        """A local file isn't kept open, since pruning would then free no space."""
        if not is_remote(self._folder):
            return FileIO(locate(self._folder, name))
        return nullcontext(self._remote(name))


class StoredTensor:
    """A tensor that lies in a checkpoint's parts, and is read when it is needed."""

    def __init__(self, parts: PartsReader, entry: dict[str, Any]) -> None:
        self._parts, self._source = parts, entry["source"]
        self.dtype, self.shape = BY_NAME[entry["dtype"]], torch.Size(entry["shape"])
        self.strides: Sequence[int] = entry["strides"]

    def run(self, start: int, stop: int) -> torch.Tensor:
        """These elements, which are counted in memory order."""
        return self._parts.read(self._source, self.dtype, start, stop)

    def whole(self) -> torch.Tensor:
        return self.run(0, self.shape.numel()).as_strided(self.shape, self.strides)

    def unread(self) -> torch.Tensor:
        """For a sharded parameter, which reads its own runs from this."""
        like = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        setattr(like, READER, self.run)
        return like


def _key_of(data: Any) -> str | None:
    """The name under which a tensor is stored, if `data` encodes a dense and real one."""
    return data["key"] if isinstance(data, dict) and data.get("$") == "tensor" else None


def _items_of(state: dict[str, Any]) -> Any:
    """An encoded state dict's names and values. The codec tags all but a plain dict."""
    return state["items"] if "$" in state else state.items()


class Checkpoint:
    """An open checkpoint. It trusts the files, so ask `damage` first."""

    def __init__(self, folder: Path, opener: Opener = open_file) -> None:
        self.folder = folder
        self.state = state_of(folder, opener)
        self._file = _open(folder / TENSORS, opener)
        self._close = weakref.finalize(self, self._file.close)
        self._header, self._start = read_header(self._file)
        self._spread: dict[str, Any] = self.state.get("spread", {})
        self._parts = PartsReader(folder, opener) if self._spread else None

    def close(self) -> None:
        """A `StoredTensor` can still be read."""
        self._close()
        if self._parts:
            self._parts.close()

    def stored(self, data: Any) -> StoredTensor | None:
        """The tensor that `data` encodes, if that lies in the parts."""
        return None if (key := _key_of(data)) is None else self._stored(key)

    def _stored(self, key: str) -> StoredTensor | None:
        entry = self._spread.get(key)
        return StoredTensor(self._parts, entry) if entry and self._parts else None

    def _tensor(self, key: str) -> torch.Tensor:
        if stored := self._stored(key):
            return stored.whole()
        entry = self._header[key]
        first, end = entry["data_offsets"]
        data = torch.empty(end - first, dtype=torch.uint8, device="cpu")
        read_into(data, self._file, self._start + first, self.folder / TENSORS)
        return data.view(BY_NAME[entry["dtype"]]).view(entry["shape"])

    def outline(self, data: Any) -> Any:
        """Like `decode`, but a plain tensor isn't read: it has its shape and dtype, on "meta"."""
        if (key := _key_of(data)) is None:
            return self.decode(data)
        entry = self._spread.get(key) or self._header[key]
        return torch.empty(entry["shape"], dtype=BY_NAME[entry["dtype"]], device="meta")

    def decode(self, data: Any, device: torch.device = CPU) -> Any:
        return codec.decode(data, self._tensor, device)

    def models(self) -> list[str]:
        return [name for name, entry in self.state["objects"].items() if "module" in entry]

    def weights(
        self, model: str, sharded: Container[str] = (), device: torch.device = CPU
    ) -> dict[str, Any]:
        """Those that are `sharded` are left unread, if they lie in the parts."""
        state = self.state["objects"][model]["state"]
        items = _items_of(state)
        later = {key: self.stored(each) for key, each in items if key in sharded}
        items = [[key, None if later.get(key) else each] for key, each in items]
        weights: dict[str, Any] = self.decode(
            {**state, "items": items} if "$" in state else dict(items), device
        )
        weights.update({key: each.unread() for key, each in later.items() if each})
        return weights


class Weights(Mapping[str, Any]):
    """A model's state dict, of which only the entry that is asked for is in memory."""

    def __init__(
        self, checkpoint: Checkpoint, model: str, rename: Callable[[str], str] = str
    ) -> None:
        state = checkpoint.state["objects"][model]["state"]
        self._checkpoint = checkpoint
        self.encoded = {rename(key): each for key, each in _items_of(state)}

    def __getitem__(self, key: str) -> Any:
        return self._checkpoint.decode(self.encoded[key])

    def outline(self, key: str) -> Any:
        return self._checkpoint.outline(self.encoded[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self.encoded)

    def __len__(self) -> int:
        return len(self.encoded)
