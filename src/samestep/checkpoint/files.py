"""One checkpoint: a folder with state.json, tensors.safetensors and their manifest."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from samestep import codec
from samestep.errors import SamestepError
from samestep.seeds import CPU

FORMAT = 1
MANIFEST, STATE, TENSORS = "manifest.json", "state.json", "tensors.safetensors"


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


class Checkpoint:
    """An open checkpoint, which stays readable if its folder is deleted. Check it first."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state: dict[str, Any] = json.loads((folder / STATE).read_bytes())
        self._tensors = safe_open(folder / TENSORS, framework="pt")

    def decode(self, data: Any, device: torch.device = CPU) -> Any:
        return codec.decode(data, self._tensors.get_tensor, device)

    def models(self) -> list[str]:
        return [name for name, entry in self.state["objects"].items() if "module" in entry]

    def weights(self, model: str) -> dict[str, Any]:
        weights: dict[str, Any] = self.decode(self.state["objects"][model]["state"])
        return weights
