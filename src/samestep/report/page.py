"""Puts the runs' figures, the style and the script into one file."""

import base64
import hashlib
import json
import os
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from samestep.base.errors import SamestepError
from samestep.base.limits import LimitError
from samestep.report import history, logged


def write(folders: Sequence[Path], target: Path) -> None:
    folders = list(dict.fromkeys(Path(os.path.abspath(each)) for each in folders))
    runs = [_read(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    # With every "<" escaped, no name can end the element that holds the data.
    data = json.dumps({"time": time.time(), "runs": runs}, separators=(",", ":"))
    here = resources.files("samestep.report")
    html, style, script = (
        here.joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    page = Template(html).substitute(
        data=data.replace("<", "\\u003c"),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    try:
        target.write_text(page, "utf-8")
    except OSError as error:
        raise SamestepError(
            f"Can't write {target}: {error.strerror}. Name another file with -o."
        ) from None


def _names(folders: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    length = 1
    while len({folder.parts[-length:] for folder in folders}) < len(folders):
        length += 1
    return [str(Path(*folder.parts[-length:])) for folder in folders]


def _is_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("metrics.jsonl", "timeline.jsonl", ".lock"))


def _read(folder: Path, name: str) -> dict[str, Any]:
    try:
        if not _is_run(folder):
            raise SamestepError(_not_a_run(folder))
        run = {"name": name, **logged.read(folder), **history.read(folder)}
    except OSError as error:
        raise SamestepError(
            f"Can't read {error.filename}: {error.strerror}. Fix that, or leave this run out."
        ) from None
    except LimitError as error:
        raise SamestepError(f"{error}. Remove that, or leave this run out.") from None
    loss = run.pop("loss")
    if loss and not any(_is_training_loss(curve["name"]) for curve in run["curves"]):
        run["curves"].insert(0, loss)
    return run


def _is_training_loss(name: str) -> bool:
    return "loss" in name.lower() and not name.lower().startswith(("test", "val", "eval"))


def _not_a_run(folder: Path) -> str:
    if not folder.is_dir():
        what = "is a file" if folder.exists() else "doesn't exist"
        return f"{folder} {what}. Name the folder that was given to samestep.Run or to --out."
    if any(map(_is_run, folder.iterdir())):
        return f"{folder} is no run's folder, but holds some. Try samestep report {folder}/*/"
    return (
        f"{folder} has no metrics.jsonl. Name the folder that was given to Run or to --out. "
        "Trainer and Lightning write to their own loggers instead."
    )
