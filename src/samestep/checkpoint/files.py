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
from typing import IO, Any

from samestep.base import limits
from samestep.base.errors import SamestepError
from samestep.checkpoint.stores import Opener, is_remote, open_file

FORMAT = 2
MANIFEST, STATE, TENSORS = "manifest.json", "state.json", "tensors.safetensors"
# The run's folder of parts that several checkpoints share.
CONSTANTS = "constants"
_NAME = re.compile(rf"({CONSTANTS}/)?\w[\w.-]*")
_MOST_BYTES = {MANIFEST: limits.FILE_BYTES, STATE: limits.STATE_BYTES}
_HEADER = f"the header of {TENSORS}"

# By a file's name: its `bytes` and `sha256`; and of a part, the `runs` with their spans.
Listing = dict[str, dict[str, Any]]
# It writes one file, and returns once the disk or the store has it all.
Put = Callable[[Path, bytes | memoryview], None]


def described(data: bytes | memoryview) -> dict[str, Any]:
    return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def put(path: Path, data: bytes | memoryview) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write(
    folder: Path,
    state: dict[str, Any],
    tensors: memoryview,
    parts: Callable[[], Listing] = dict,
    put: Put = put,
) -> None:
    """Fills `folder`. `parts` waits for the other files, since the manifest comes last."""
    own: dict[str, bytes | memoryview] = {STATE: _encoded(state, STATE), TENSORS: tensors}
    limits.require_size(int.from_bytes(tensors[:8], "little"), limits.HEADER_BYTES, _HEADER)
    make(folder)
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
    put(folder / MANIFEST, _encoded({**manifest, "sha256": _checksum(manifest)}, MANIFEST))
    sync(folder)


def _encoded(value: dict[str, Any], name: str) -> bytes:
    limits.require_shallow(value, name)
    data = json.dumps(value, allow_nan=False).encode()
    limits.require_size(len(data), _MOST_BYTES[name], name)
    return data


def _read(folder: Path, name: str, opener: Opener) -> Any:
    with opener(folder / name) as file:
        return limits.parse_json(limits.read(file, name, _MOST_BYTES[name]), name)


def make(folder: Path) -> None:
    if not is_remote(folder) and not folder.exists():
        is_new = not folder.parent.exists()
        folder.mkdir(parents=True, exist_ok=True)
        if is_new:
            sync(folder.parent.parent)


def sync(path: Path) -> None:
    if is_remote(path):
        return
    descriptor = os.open(path, os.O_RDONLY)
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
    listing: Listing = _read(folder, MANIFEST, open_file)["files"]
    return listing


def locate(folder: Path, name: str) -> Path:
    """A checkpoint that was copied elsewhere has its constants inside it."""
    if not name.startswith(CONSTANTS) or (folder / name).exists():
        return folder / name
    beside = folder.parent.parent / name
    return beside if beside.exists() else folder.resolve().parent.parent / name


def harm_to_file(
    path: Path, name: str, expected: dict[str, Any], opener: Opener = open_file
) -> str | None:
    try:
        if (size := path.stat().st_size) != expected["bytes"]:
            return f"{name} has {size:,} bytes and should have {expected['bytes']:,}"
        is_whole = sha256_of(path, opener) == expected["sha256"]
        return None if is_whole else f"{name} doesn't match its checksum"
    except FileNotFoundError:
        hint = " (it lies in the run's folder; copy with cp -rL)" * name.startswith(CONSTANTS)
        return f"{name} is missing{hint}"


def first_harm(folder: Path, listing: Listing, opener: Opener = open_file) -> str | None:
    harms = (harm_to_file(locate(folder, k), k, each, opener) for k, each in listing.items())
    return next(filter(None, harms), None)


# It finds what is wrong with any of the listed files.
Verify = Callable[[Path, Listing], str | None]


def damage(folder: Path, verify: Verify = first_harm, opener: Opener = open_file) -> str | None:
    """What is wrong with the checkpoint, or None. It raises for one from a newer samestep."""
    reading = MANIFEST
    try:
        manifest = _read(folder, MANIFEST, open_file)
        if not isinstance(manifest, dict) or manifest.pop("sha256", "") != _checksum(manifest):
            return f"{MANIFEST} doesn't match its checksum"
        if manifest["format"] > FORMAT:
            raise SamestepError(
                f"{folder} has format version {manifest['format']}, and this samestep reads up to "
                f"{FORMAT}. Upgrade samestep."
            )
        if not all(map(_NAME.fullmatch, listing := manifest["files"])):
            return f"{MANIFEST} names a file outside the checkpoint"
        limits.require_size(listing[STATE]["bytes"], _MOST_BYTES[STATE], STATE)
        if harm := verify(folder, listing):
            return harm
        reading = STATE
        if "clock" not in state_of(folder, opener):
            return f"{STATE} isn't a checkpoint's"
        reading = TENSORS
        with opener(folder / TENSORS) as file:
            read_header(file)
        return None
    except limits.LimitError as error:
        return str(error)
    except FileNotFoundError:
        return f"{reading} is missing"
    except OSError as error:
        if is_remote(folder):
            raise  # the store's trouble isn't this checkpoint's
        return f"it can't be read: {error.strerror}"
    except ValueError:
        return f"{reading} isn't valid JSON"
    except (KeyError, TypeError, AttributeError):
        return f"{reading} isn't a checkpoint's"


def sha256_of(path: Path, opener: Opener = open_file) -> str:
    total = hashlib.sha256()
    with opener(path) as file:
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


def state_of(folder: Path, opener: Opener = open_file) -> dict[str, Any]:
    state: dict[str, Any] = _read(folder, STATE, opener)
    return state


def read_header(file: IO[bytes]) -> tuple[dict[str, Any], int]:
    """A safetensors file's entries by name, and the byte from which their offsets count."""
    length = int.from_bytes(file.read(8), "little")
    limits.require_size(length, limits.HEADER_BYTES, _HEADER)
    return limits.parse_json(file.read(length), _HEADER), 8 + length
