"""The checkpoints of a run's folder: finds, adds and prunes them."""

import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from samestep.base.errors import SamestepError, notice, notice_once
from samestep.base.limits import LimitError
from samestep.checkpoint import constants, files, stores
from samestep.checkpoint.files import Listing
from samestep.checkpoint.stores import is_remote

# Whatever has another name isn't ours, and is never moved or removed.
NAME = re.compile(r"step-\d{9,}(?:\.\d+)?")
_OWN_FILE = re.compile(r"state\.json|(tensors|part-\d+-\d+)\.safetensors|\w{8}-\d+\.(json|failed)")
Damage = Callable[[Path], str | None]


class NoneWholeError(SamestepError):
    """Each of the checkpoints that a resume could take is damaged."""


def order(path: Path) -> tuple[int, int]:
    """A checkpoint's step, and its number among those of that step."""
    if not (match := re.fullmatch(r"step-(\d+)(?:\.(\d+))?", path.name)):
        raise SamestepError(
            f"{path.name} lies among the run's checkpoints, and isn't named as they are. Move it "
            "elsewhere, and go on from it in a new folder."
        )
    return int(match[1]), int(match[2] or 0)


def _by_checkpoint(folder: Path) -> dict[str, list[str]]:
    """The files under each name in `folder`."""
    found: dict[str, list[str]] = {}
    for name, _, file in (each.partition("/") for each in stores.files_under(folder)):
        found.setdefault(name, []).append(file)
    return found


def listed(run: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    folder = run / "checkpoints"
    if is_remote(run):  # there the manifest takes the place of the rename
        found = [
            folder / k for k, names in _by_checkpoint(folder).items() if files.MANIFEST in names
        ]
    else:
        found = list(folder.glob("step-*"))
    return sorted((path for path in found if NAME.fullmatch(path.name)), key=order)


def find(path: Path) -> list[Path]:
    """The checkpoints that a user means by `path`: a run's folder, or one checkpoint."""
    if any((path / name).exists() for name in (files.MANIFEST, files.STATE, files.TENSORS)):
        return [path]
    if found := listed(path.parent if path.name == "checkpoints" else path):
        return found
    problem = "holds no checkpoint of a samestep.Run" if path.exists() else "doesn't exist"
    raise SamestepError(
        f"{path} {problem}. Give a run's folder, or a checkpoint in it. Trainer's and Lightning's "
        "checkpoints open with from_pretrained and load_from_checkpoint."
    )


def newest_whole(candidates: list[Path], damage: Damage = files.damage) -> Path:
    damaged: list[str] = []
    for path in reversed(candidates):
        if (problem := damage(path)) is None:
            for line in damaged:
                notice(f"passing over the damaged checkpoint {line}.")
            return path
        damaged.append(f"{path}: {problem}")
    raise NoneWholeError(
        "No checkpoint is whole:\n  " + "\n  ".join(damaged[:10]) + "\nRestore one from a backup. "
        "To start afresh, use another folder or delete this one."
    )


def newest_sure(candidates: list[Path], damage: Damage, opener: stores.Opener) -> Path | None:
    """The newest from which a resume is exact. None stands for the start."""
    while candidates:
        path = newest_whole(candidates, damage)
        if not (doubt := files.state_of(path, opener).get("doubt")):
            return path
        notice(f"passing over {path}, since {doubt}. samestep.load and resume= can name it.")
        candidates = candidates[: candidates.index(path)]
    return None


def newer_than(checkpoints: list[Path], name: str | None) -> list[Path]:
    return [path for path in checkpoints if not name or order(path) > order(Path(name))]


def set_aside(path: Path) -> Path:
    """Moves a checkpoint to set-aside/, where it stays."""
    target = path.parent.parent / "set-aside" / f"{path.name}-{secrets.token_hex(3)}"
    if is_remote(path):
        for name in stores.files_under(path):
            stores.file_system(path).cp_file(str(path / name), str(target / name))
        _remove(path)
    else:
        target.parent.mkdir(exist_ok=True)
        path.rename(target)
    notice(f"moved {path.name} to {target}.")
    return target


@contextmanager
def tidying(path: Path) -> Iterator[None]:
    """Around the removal of `path`, which the run can do without."""
    try:
        yield
    except OSError as error:
        if is_remote(path) and not isinstance(error, PermissionError):
            raise  # an outage
        what = f"the old checkpoint {path}" if NAME.search(path.name) else path
        notice_once("pruning", f"can't remove {what} ({error.strerror or error}); the run goes on.")


def sweep(run: Path, require_lock: Callable[[], None]) -> None:
    """Removes what a killed save or deletion left."""
    if not is_remote(run):
        for path in run.glob("checkpoints/.unfinished-*"):
            shutil.rmtree(path, ignore_errors=True)
        return
    for name, inside in _by_checkpoint(run / "checkpoints").items():
        if NAME.fullmatch(name) and files.MANIFEST not in inside:
            for file in filter(_OWN_FILE.fullmatch, inside):
                require_lock()
                with tidying(path := run / "checkpoints" / name / file):
                    stores.delete(path)


def next_name(checkpoints: list[Path], step: int) -> str:
    same_step = [order(path)[1] for path in checkpoints if order(path)[0] == step]
    return f"step-{step:09d}" + (f".{max(same_step) + 1}" if same_step else "")


def unfinished(run: Path, name: str) -> Path:
    """Where the processes write a checkpoint's files."""
    return run / "checkpoints" / (name if is_remote(run) else f".unfinished-{name}")


def add(
    run: Path,
    name: str,
    state: dict[str, Any],
    tensors: memoryview,
    parts: Callable[[], Listing],
    put: files.Put,
) -> None:
    """The checkpoint appears under its name whole, or not at all."""
    folder = unfinished(run, name)
    if is_remote(run):
        files.write(folder, state, tensors, parts, put)
        return
    try:
        files.write(folder, state, tensors, parts, put)
        folder.rename(folder.with_name(name))
        files.sync(folder.parent)
    except (OSError, SamestepError):
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _remove(path: Path) -> None:
    """So that a kill can't leave half a checkpoint that counts as one."""
    if is_remote(path):
        for name in sorted(stores.files_under(path), key=lambda name: name != files.MANIFEST):
            stores.delete(path / name)
    else:
        shutil.rmtree(path.rename(path.with_name(f".unfinished-{secrets.token_hex(4)}")))


def _unused_constants(run: Path) -> list[Path]:
    """Those of checkpoints that are set aside stay. If a manifest can't be read, all do."""
    if names := list(filter(constants.NAME.fullmatch, stores.files_under(run / files.CONSTANTS))):
        with suppress(OSError, ValueError, KeyError, TypeError, LimitError):
            # A copy that the user has made beside the others needs them too.
            users = [
                run / home / name
                for home in ("checkpoints", "set-aside")
                for name, inside in _by_checkpoint(run / home).items()
                if files.MANIFEST in inside or NAME.match(name)
            ]
            used = {name for each in users for name in files.listing_of(each)}
            return [
                run / files.CONSTANTS / n for n in names if f"{files.CONSTANTS}/{n}" not in used
            ]
    return []


def prune(run: Path, keep: int, spared: set[str | None], require_lock: Callable[[], None]) -> None:
    """Keeps the newest checkpoint of each of the last `keep` steps, and those named in `spared`.

    The lock is looked at after each listing, which so can't have been one of a successor's files.
    """
    found = listed(run)
    kept = list({order(path)[0]: path for path in found}.values())[-keep:]
    for path in found:
        if path not in kept and path.name not in spared:
            require_lock()
            with tidying(path):
                _remove(path)
    for path in _unused_constants(run):
        require_lock()
        with tidying(path):
            stores.delete(path)
