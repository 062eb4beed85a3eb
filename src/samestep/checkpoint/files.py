"""One checkpoint: a folder with state.json, tensors.safetensors and their manifest."""

import errno
import functools
import hashlib
import json
import os
import weakref
from io import FileIO
from pathlib import Path
from typing import Any

import torch

from samestep import codec
from samestep.errors import SamestepError
from samestep.seeds import CPU

FORMAT = 2
MANIFEST, STATE, TENSORS = "manifest.json", "state.json", "tensors.safetensors"
_DTYPES = {name: dtype for dtype, name in codec.DTYPES.items()}


def write(folder: Path, state: dict[str, Any], tensors: memoryview) -> None:
    """Fills the new folder `folder`, and returns once the disk has it all."""
    folder.mkdir()
    files: dict[str, bytes | memoryview] = {
        STATE: json.dumps(state, allow_nan=False).encode(),
        TENSORS: tensors,
    }
    listed = {
        name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in files.items()
    }
    manifest = {"format": FORMAT, "files": listed}
    files[MANIFEST] = json.dumps({**manifest, "sha256": _checksum(manifest)}, indent=1).encode()
    for name, data in files.items():
        with (folder / name).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    sync(folder)


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some CIFS and FUSE mounts can't sync a folder.
        if error.errno not in (
            errno.EINVAL,
            errno.ENOTSUP,
            errno.ENOSYS,
            errno.EACCES,
            errno.EPERM,
        ):
            raise
    finally:
        os.close(descriptor)


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def damage(folder: Path) -> str | None:
    """What is wrong with the checkpoint, or None. It raises for one from a newer samestep."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if not isinstance(manifest, dict) or manifest.pop("sha256", "") != _checksum(manifest):
            return f"{MANIFEST} doesn't match its checksum"
        if manifest["format"] > FORMAT:
            raise SamestepError(
                f"{folder} has format version {manifest['format']}, and this samestep reads up to "
                f"{FORMAT}. Upgrade samestep."
            )
        for name in (STATE, TENSORS):
            size, expected = (folder / name).stat().st_size, manifest["files"][name]
            if size != expected["bytes"]:
                return f"{name} has {size:,} bytes and should have {expected['bytes']:,}"
            if sha256_of(folder / name) != expected["sha256"]:
                return f"{name} doesn't match its checksum"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except OSError as error:
        return f"it can't be read: {error.strerror}"
    except ValueError:
        return f"{MANIFEST} isn't valid JSON"
    return None


def sha256_of(path: Path) -> str:
    total = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total.update(block)
    return total.hexdigest()


def closed_in_children(file: FileIO) -> FileIO:
    """A forked child, which may outlive the run, doesn't hold on to `file`."""
    _parent_s().add(file)
    return file


@functools.cache
def _parent_s() -> "weakref.WeakSet[FileIO]":
    found: weakref.WeakSet[FileIO] = weakref.WeakSet()

    def close_all() -> None:
        for each in found:
            each.close()

    os.register_at_fork(after_in_child=close_all)
    return found


def state_of(folder: Path) -> dict[str, Any]:
    state: dict[str, Any] = json.loads((folder / STATE).read_bytes())
    return state


class Checkpoint:
    """An open checkpoint, which stays readable if its folder is deleted. Check it first.

    safetensors' own reader maps the file, and on NFS a forked child would then keep its folder.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state = state_of(folder)
        self._file = closed_in_children(FileIO(folder / TENSORS))
        self.close = weakref.finalize(self, self._file.close)
        self._start = 8 + int.from_bytes(self._file.read(8), "little")
        self._header = json.loads(self._file.read(self._start - 8))

    def _tensor(self, key: str) -> torch.Tensor:
        entry = self._header[key]
        first, end = entry["data_offsets"]
        data = torch.empty(end - first, dtype=torch.uint8, device="cpu")
        left = data.numpy().data
        self._file.seek(self._start + first)
        while left:
            if not (count := self._file.readinto(left)):
                raise SamestepError(f"{self.folder / TENSORS} was cut short while it was read.")
            left = left[count:]
        return data.view(_DTYPES[entry["dtype"]]).view(entry["shape"])

    def decode(self, data: Any, device: torch.device = CPU) -> Any:
        return codec.decode(data, self._tensor, device)

    def models(self) -> list[str]:
        return [name for name, entry in self.state["objects"].items() if "module" in entry]

    def weights(self, model: str) -> dict[str, Any]:
        weights: dict[str, Any] = self.decode(self.state["objects"][model]["state"])
        return weights
