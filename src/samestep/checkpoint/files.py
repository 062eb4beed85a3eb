"""One checkpoint: a folder with state.json, the tensors' files, and their manifest."""

import errno
import functools
import hashlib
import json
import os
import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from samestep.checkpoint.stores import is_remote
from samestep.errors import SamestepError

FORMAT = 2
MANIFEST, STATE, TENSORS = "manifest.json", "state.json", "tensors.safetensors"
# The run's folder of parts that several checkpoints share.
CONSTANTS = "constants"
_NAME = re.compile(rf"({CONSTANTS}/)?\w[\w.-]*")

# By a file's name: its `bytes` and `sha256`; and of a part, the `runs` with their spans.
Listing = dict[str, dict[str, Any]]


def described(data: bytes | memoryview) -> dict[str, Any]:
    return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def put(path: Path, data: bytes | memoryview) -> None:
    """It returns once the disk, or the store, has it all."""
    if is_remote(path):
        path.write_bytes(bytes(data))
        return
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write(
    folder: Path, state: dict[str, Any], tensors: memoryview, parts: Callable[[], Listing] = dict
) -> None:
    """Fills `folder`. `parts` waits for the other files, since the manifest comes last."""
    make(folder)
    own: dict[str, bytes | memoryview] = {
        STATE: json.dumps(state, allow_nan=False).encode(),
        TENSORS: tensors,
    }
    for name, data in own.items():
        put(folder / name, data)
    listed = {name: described(data) for name, data in own.items()}
    listed |= parts()
    if not is_remote(folder) and any(name.startswith(CONSTANTS) for name in listed):
        # So a copy that follows links is whole. `locate` doesn't need it.
        with suppress(OSError):
            target = (folder.parent.parent / CONSTANTS).resolve()
            (folder / CONSTANTS).symlink_to(os.path.relpath(target, folder.resolve()), True)
    manifest = {"format": FORMAT, "files": listed}
    put(folder / MANIFEST, json.dumps({**manifest, "sha256": _checksum(manifest)}).encode())
    sync(folder)


def make(folder: Path) -> None:
    if not is_remote(folder) and not folder.exists():
        is_new = not folder.parent.exists()
        folder.mkdir(parents=True, exist_ok=True)
        if is_new:
            sync(folder.parent.parent)


def sync(folder: Path) -> None:
    if is_remote(folder):
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some CIFS and FUSE mounts can't sync a folder.
        refusals = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES, errno.EPERM
        if error.errno not in refusals:
            raise
    finally:
        os.close(descriptor)


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def listing_of(folder: Path) -> Listing:
    listing: Listing = json.loads((folder / MANIFEST).read_bytes())["files"]
    return listing


def locate(folder: Path, name: str) -> Path:
    """A checkpoint that was copied elsewhere has its constants inside it."""
    if not name.startswith(CONSTANTS) or (folder / name).exists():
        return folder / name
    beside = folder.parent.parent / name
    return beside if beside.exists() else folder.resolve().parent.parent / name


def harm_to(folder: Path, name: str, expected: dict[str, Any]) -> str | None:
    """What is wrong with one file."""
    try:
        if (size := (path := locate(folder, name)).stat().st_size) != expected["bytes"]:
            return f"{name} has {size:,} bytes and should have {expected['bytes']:,}"
        return (
            None if sha256_of(path) == expected["sha256"] else f"{name} doesn't match its checksum"
        )
    except FileNotFoundError:
        hint = " (it lies in the run's folder; copy with cp -rL)" * name.startswith(CONSTANTS)
        return f"{name} is missing{hint}"


def first_harm(folder: Path, listing: Listing) -> str | None:
    return next(filter(None, (harm_to(folder, *each) for each in listing.items())), None)


# It finds what is wrong with any of the listed files.
Verify = Callable[[Path, Listing], str | None]


def damage(folder: Path, verify: Verify = first_harm) -> str | None:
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
        if not all(map(_NAME.fullmatch, manifest["files"])):
            return f"{MANIFEST} names a file outside the checkpoint"
        return verify(folder, manifest["files"])
    except FileNotFoundError:
        return f"{MANIFEST} is missing"
    except OSError as error:
        if is_remote(folder):
            raise  # the store's trouble isn't this checkpoint's
        return f"it can't be read: {error.strerror}"
    except ValueError:
        return f"{MANIFEST} isn't valid JSON"


def sha256_of(path: Path) -> str:
    total = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total.update(block)
    return total.hexdigest()


def closed_in_children(file: FileIO) -> FileIO:
    """A forked child, which may outlive the run, doesn't hold on to `file`."""
    _open_in_parent().add(file)
    return file


@functools.cache
def _open_in_parent() -> "weakref.WeakSet[FileIO]":
    found: weakref.WeakSet[FileIO] = weakref.WeakSet()

    def close_all() -> None:
        for each in found:
            each.close()

    os.register_at_fork(after_in_child=close_all)
    return found


def state_of(folder: Path) -> dict[str, Any]:
    state: dict[str, Any] = json.loads((folder / STATE).read_bytes())
    return state
