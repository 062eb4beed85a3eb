"""The checkpoints of a run's folder: finds, adds and prunes them."""

import re
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from samestep.checkpoint import files, stores
from samestep.checkpoint.files import Listing
from samestep.checkpoint.stores import is_remote
from samestep.errors import SamestepError, notice, notice_once

_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
Damage = Callable[[Path], str | None]


def order(path: Path) -> tuple[int, int]:
    """A checkpoint's step, and its number among those of that step."""
    match = _NAME.fullmatch(path.name)
    assert match
    return int(match[1]), int(match[2] or 0)


def listed(run: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    if is_remote(run):  # there the manifest takes the place of the rename
        inside = stores.files_under(run / "checkpoints")
        found = [each.parent for each in inside if each.name == files.MANIFEST]
    else:
        found = list(run.glob("checkpoints/step-*"))
    return sorted((path for path in found if _NAME.fullmatch(path.name)), key=order)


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
    raise SamestepError(
        "No checkpoint is whole:\n  " + "\n  ".join(damaged[:10]) + "\nRestore one from a backup. "
        "To start afresh, use another folder or delete this one."
    )


def newest_sure(candidates: list[Path], damage: Damage) -> Path | None:
    """The newest from which a resume is exact. None stands for the start."""
    while candidates:
        path = newest_whole(candidates, damage)
        if not (doubt := files.state_of(path).get("doubt")):
            return path
        notice(f"passing over {path}, since {doubt}. samestep.load and resume= can name it.")
        candidates = candidates[: candidates.index(path)]
    return None


def newer_than(run: Path, name: str | None) -> list[Path]:
    return [path for path in listed(run) if not name or order(path) > order(Path(name))]


def set_aside_after(run: Path, name: str | None, rows: Path) -> None:
    """Moves the checkpoints that are newer than `name`. The last gets a copy of the rows."""
    if (newer := newer_than(run, name)) and rows.exists():
        files.put(newer[-1] / rows.name, rows.read_bytes())
    set_aside(run, newer)


def set_aside(run: Path, checkpoints: list[Path]) -> None:
    """Moves them to set-aside/, where they stay."""
    for path in checkpoints:
        target = run / "set-aside" / f"{path.name}-{secrets.token_hex(3)}"
        if is_remote(run):
            for each in stores.files_under(path):
                stores.file_system(run).cp_file(str(each), str(target / each.name))
            _remove(path)
        else:
            target.parent.mkdir(exist_ok=True)
            path.rename(target)
        notice(f"moved {path.name} to {target}.")


def sweep(run: Path) -> None:
    """Removes what a killed save or deletion left."""
    if is_remote(run):
        named = {each.parent.name for each in stores.files_under(run / "checkpoints")}
        for name in filter(_NAME.fullmatch, named - {each.name for each in listed(run)}):
            stores.remove(run / "checkpoints" / name)
        return
    for path in run.glob("checkpoints/.unfinished-*"):
        shutil.rmtree(path, ignore_errors=True)


def next_name(run: Path, step: int) -> str:
    same_step = [order(path)[1] for path in listed(run) if order(path)[0] == step]
    return f"step-{step:09d}" + (f".{same_step[-1] + 1}" if same_step else "")


def unfinished(run: Path, name: str) -> Path:
    """Where the processes write a checkpoint's files."""
    return run / "checkpoints" / (name if is_remote(run) else f".unfinished-{name}")


def add(
    run: Path, name: str, state: dict[str, Any], tensors: memoryview, parts: Callable[[], Listing]
) -> None:
    """The checkpoint appears under its name whole, or not at all."""
    folder = unfinished(run, name)
    if is_remote(run):
        files.write(folder, state, tensors, parts)
        return
    try:
        files.write(folder, state, tensors, parts)
        folder.rename(folder.with_name(name))
        files.sync(folder.parent)
    except (OSError, SamestepError):
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _remove(path: Path) -> None:
    """So that a kill can't leave half a checkpoint that counts as one."""
    if is_remote(path):
        (path / files.MANIFEST).unlink()
        stores.remove(path)
    else:
        shutil.rmtree(path.rename(path.with_name(f".unfinished-{secrets.token_hex(4)}")))


def _remove_unused_constants(run: Path) -> None:
    """Those of checkpoints that are set aside stay. If a manifest can't be read, all do."""
    if not (constants := list((run / files.CONSTANTS).glob("*"))):
        return
    with suppress(OSError, ValueError, KeyError):
        users = [*listed(run), *(run / "set-aside").glob("step-*")]
        used = {name for each in users for name in files.listing_of(each)}
        for path in constants:
            if f"{files.CONSTANTS}/{path.name}" not in used:
                path.unlink()


def prune(run: Path, keep: int, spared: set[str | None]) -> None:
    """Keeps the newest checkpoint of each of the last `keep` steps, and those named in `spared`."""
    found = listed(run)
    kept = list({order(path)[0]: path for path in found}.values())[-keep:]
    for path in found:
        if path not in kept and path.name not in spared:
            try:
                _remove(path)
            except OSError as error:
                text = (
                    f"can't remove the old checkpoint {path} ({error.strerror}); the run goes on."
                )
                notice_once("pruning", text)
    _remove_unused_constants(run)
