"""The checkpoints of a run's folder: finds, adds and prunes them."""

import re
import secrets
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep.checkpoint import files
from samestep.errors import SamestepError, notice, notice_once

_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")


def order(path: Path) -> tuple[int, int]:
    """A checkpoint's step, and its number among those of that step."""
    match = _NAME.fullmatch(path.name)
    assert match
    return int(match[1]), int(match[2] or 0)


def listed(run: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    found = (path for path in run.glob("checkpoints/step-*") if _NAME.fullmatch(path.name))
    return sorted(found, key=order)


def find(path: Path) -> list[Path]:
    """The checkpoints that a user means by `path`: a run's folder, or one checkpoint."""
    if any((path / name).exists() for name in (files.MANIFEST, files.STATE, files.TENSORS)):
        return [path]
    if found := listed(path.parent if path.name == "checkpoints" else path):
        return found
    problem = "holds no checkpoint" if path.exists() else "doesn't exist"
    raise SamestepError(f"{path} {problem}. Give a run's folder, or a checkpoint in it.")


def newest_whole(candidates: list[Path]) -> Path:
    damaged: list[str] = []
    for path in reversed(candidates):
        if (problem := files.damage(path)) is None:
            for line in damaged:
                notice(f"passing over the damaged checkpoint {line}.")
            return path
        damaged.append(f"{path}: {problem}")
    raise SamestepError(
        "No checkpoint is whole:\n  " + "\n  ".join(damaged[:10]) + "\nRestore one from a backup. "
        "To start afresh, use another folder or delete this one."
    )


def newest_sure(candidates: list[Path]) -> Path | None:
    """The newest from which a resume is exact. None stands for the start."""
    while candidates:
        path = newest_whole(candidates)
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
        shutil.copyfile(rows, newer[-1] / rows.name)
    set_aside(run, newer)


def set_aside(run: Path, checkpoints: list[Path]) -> None:
    """Moves them to set-aside/, where they stay."""
    for path in checkpoints:
        target = run / "set-aside" / f"{path.name}-{secrets.token_hex(3)}"
        target.parent.mkdir(exist_ok=True)
        path.rename(target)
        notice(f"moved {path.name} to {target}.")


def sweep(run: Path) -> None:
    """Removes what a killed save or deletion left."""
    for path in run.glob("checkpoints/.unfinished-*"):
        shutil.rmtree(path, ignore_errors=True)


def next_name(run: Path, step: int) -> str:
    same_step = [order(path)[1] for path in listed(run) if order(path)[0] == step]
    return f"step-{step:09d}" + (f".{same_step[-1] + 1}" if same_step else "")


def add(run: Path, name: str, state: dict[str, Any], tensors: memoryview) -> None:
    """The checkpoint appears under its name whole, or not at all."""
    home = run / "checkpoints"
    unfinished = home / f".unfinished-{name}"
    try:
        if not home.exists():
            home.mkdir()
            files.sync(run)
        files.write(unfinished, state, tensors)
        unfinished.rename(home / name)
        files.sync(home)
    except OSError:
        shutil.rmtree(unfinished, ignore_errors=True)
        raise


def prune(run: Path, keep: int, spared: set[str | None]) -> None:
    """Keeps the newest checkpoint of each of the last `keep` steps, and those named in `spared`."""
    found = listed(run)
    kept = list({order(path)[0]: path for path in found}.values())[-keep:]
    for path in found:
        if path not in kept and path.name not in spared:
            try:
                # Renamed first, so that a kill can't leave half a checkpoint under a real name.
                shutil.rmtree(path.rename(path.with_name(f".unfinished-{secrets.token_hex(4)}")))
            except OSError as error:
                text = (
                    f"can't remove the old checkpoint {path} ({error.strerror}); the run goes on."
                )
                notice_once("pruning", text)


class Writer:
    """Writes checkpoints in the background, one at a time."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def start(self, job: Callable[[], None], background: bool) -> None:
        """Call `wait` first. Python allows no new thread at exit, so the last save has none."""

        def guarded() -> None:
            try:
                job()
            except Exception as error:
                self.error = error

        if background:
            self._thread = threading.Thread(target=guarded, name="samestep checkpoint writer")
            self._thread.start()
        else:
            guarded()
            self.wait()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None
        error, self.error = self.error, None
        if isinstance(error, OSError):
            raise SamestepError(
                f"Can't save a checkpoint in {self._run}: {error.strerror}. The earlier "
                "checkpoints are whole. Free some space or fix the folder's permissions, then run "
                "the same command again."
            ) from None
        if error:
            raise error
