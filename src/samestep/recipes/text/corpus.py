"""Finds the training, validation and test bytes. They are memory-mapped, never read whole."""

import gzip
import hashlib
import os
import re
import shutil
import sysconfig
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from samestep import SamestepError

Bytes = NDArray[np.uint8]

# 5% of this leaves an input and a target.
_SHORTEST = 40
_SPLITS = {"train": {"train"}, "valid": {"valid", "val", "validation", "dev"}, "test": {"test"}}
# A folder of source code, or a script beside the data, may well have a train.py.
_SCRIPTS = {".py", ".pyc", ".sh", ".ipynb"}
_COMPRESSED = {b"PK\3\4": "zip", b"\x1f\x8b\x08": "gzip", b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2"}
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data"}


@dataclass(frozen=True)
class Corpus:
    name: str
    train: Bytes
    valid: Bytes
    test: Bytes

    @property
    def compression(self) -> str | None:
        """The kind of archive that the training text looks like. Any bytes are valid even so."""
        head = bytes(self.train[:8])
        return next((kind for magic, kind in _COMPRESSED.items() if head.startswith(magic)), None)


def load(source: str | None, scratch: Path) -> Corpus:
    """A folder's files are joined into one file in `scratch`, and gzipped ones unpacked there."""
    try:
        if source is None:
            root = Path(sysconfig.get_path("stdlib"))
            names = [n for n in _files(root, _NOT_LIBRARY) if n.suffix == ".py"]
            return _cut("Python's standard library", _joined(root, names, scratch))
        path = Path(source).expanduser()
        if not path.is_dir():
            return _cut(source, _as_file(path, scratch))
        names = _files(path, set())
        if splits := _named_splits(path, names):
            files = (_as_file(path / each, scratch) for each in splits)
            texts = (_mapped(f, str(path / n), 2) for f, n in zip(files, splits, strict=True))
            return Corpus(f"{source} ({', '.join(splits)})", *texts)
        return _cut(f"{source} ({len(names):,} files)", _joined(path, names, scratch))
    except OSError as error:
        raise SamestepError(
            f"Can't use {error.filename or source}: {error.strerror}. --data takes a text file, a "
            "folder with train, valid and test files, or a folder of text."
        ) from None


def _mapped(path: Path, name: str, shortest: int) -> Bytes:
    size = path.stat().st_size
    if not path.is_file():
        raise SamestepError(f"{name} is a pipe or a device. Save the text to a file first.")
    if size < shortest:
        problem = f"has only {size} byte(s)" if size else "is empty"
        raise SamestepError(f"{name} {problem}. Give a text of at least {shortest} bytes.")
    return np.memmap(path, np.uint8, "r")


def _cut(name: str, path: Path) -> Corpus:
    """90%, 5% and 5%, as is usual for enwik8."""
    data = _mapped(path, name, _SHORTEST)
    part = len(data) // 20
    return Corpus(name, data[: -2 * part], data[-2 * part : -part], data[-part:])


def _named_splits(folder: Path, files: list[Path]) -> list[str] | None:
    """Files or folders such as train.txt, wiki.valid.tokens, code_test.txt or TEST."""
    names = sorted({file.parts[0] for file in files if file.suffix not in _SCRIPTS})
    found = {
        split: [name for name in names if words.intersection(re.split("[._-]", name.lower()))]
        for split, words in _SPLITS.items()
    }
    if not found["train"] or not (found["valid"] or found["test"]):
        return None
    for split, matches in found.items():
        if len(matches) != 1:
            has = f"several {split} files ({', '.join(matches)})" if matches else f"no {split} file"
            raise SamestepError(
                f"{folder} has {has}. It needs one each of train, valid and test; or give one "
                "file, to be split 90/5/5."
            )
    return [matches[0] for matches in found.values()]


def _as_file(path: Path, scratch: Path) -> Path:
    if path.is_dir():
        return _joined(path, _files(path, set()), scratch)
    return _joined(path.parent, [Path(path.name)], scratch) if path.suffix == ".gz" else path


def _reraise(error: OSError) -> None:
    raise error


def _files(root: Path, skipped: set[str]) -> list[Path]:
    """Relative names in sorted order, without hidden files or those that desktops leave."""
    names = []
    for folder, folders, files in os.walk(root, onerror=_reraise):
        folders[:] = [name for name in folders if name not in skipped and name[0] != "."]
        if ".lock" in files and ("checkpoints" in folders or "metrics.jsonl" in files):
            folders[:], files = [], []  # a run's folder
        wanted = (n for n in files if n[0] != "." and n.lower() not in ("thumbs.db", "desktop.ini"))
        names += [Path(folder, name).relative_to(root) for name in wanted]
    return sorted((name for name in names if (root / name).is_file()), key=Path.as_posix)


def _joined(root: Path, names: list[Path], scratch: Path) -> Path:
    stamps = [(str(n), (root / n).stat().st_size, (root / n).stat().st_mtime_ns) for n in names]
    key = hashlib.sha256(ascii((str(root.resolve()), stamps)).encode()).hexdigest()[:16]
    path = scratch / f".text-{key}"
    if not path.exists():
        scratch.mkdir(parents=True, exist_ok=True)
        unfinished = scratch / f".text-{key}-{os.getpid()}"
        try:
            with unfinished.open("wb") as joined:
                for name in names:
                    with (gzip.open if name.suffix == ".gz" else open)(root / name, "rb") as file:
                        _copy(file, joined, root / name)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    return path


def _copy(file: Any, joined: IO[bytes], name: Path) -> None:
    try:
        shutil.copyfileobj(file, joined)
    except (EOFError, zlib.error, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise SamestepError(f"Can't unpack {name} ({error}). Download it again.") from None
