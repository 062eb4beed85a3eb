"""Puts the runs' figures, the style and the script into one file."""

import base64
import fcntl
import hashlib
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources
from itertools import pairwise
from pathlib import Path
from string import Template
from typing import Any

from samestep.base.errors import SamestepError
from samestep.base.limits import LimitError
from samestep.report import logged
from samestep.report.logged import MOST_POINTS, curve, is_number, rows, thin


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
        run = {"name": name, **logged.read(folder), **read(folder)}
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


# The starts, ends, speed and memory of timeline.jsonl.


Row = dict[str, Any]


def read(folder: Path) -> dict[str, Any]:
    """A *stretch* is one start of the run. The time axis joins them, without the pauses."""
    stretches: list[list[Row]] = []
    proofs: list[Row] = []
    for row in rows(folder / "timeline.jsonl"):
        if row.get("event") in ("verified", "change", "audit", "loss"):
            _add_proof(proofs, row)
        if row.get("event") == "start":
            stretches.append([row])
        elif stretches and "seconds" in row:
            stretches[-1].append(row)
    stretches = [each for each in stretches if len(each) > 1]

    split: dict[str, float] = defaultdict(float)
    series: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    described, offset_s = [], 0.0
    for start, *samples in stretches:
        for name, at_s, value in _measures(samples):
            series[name][0].append(offset_s + at_s)
            series[name][1].append(value)
        for phase, spent in samples[-1]["seconds"].items():
            split[phase] += spent
        described.append(_describe(start, samples[-1]) | {"offset": offset_s})
        offset_s += _elapsed(samples[-1])
    running = _is_locked(folder)
    if running and described and described[-1]["how"] == "killed":
        described[-1]["how"] = "running"
    return {
        "status": "running" if running else described[-1]["how"] if described else None,
        "stretches": described,
        "proofs": proofs[-MOST_POINTS:],
        "split": split,
        "measures": [{"name": k, "points": thin(*v, MOST_POINTS)} for k, v in series.items()],
        "loss": _loss(stretches),
    }


def _add_proof(proofs: list[Row], row: Row) -> None:
    """Audits that follow one another share a line."""
    if row["event"] == "audit" and proofs and proofs[-1]["event"] == "audit":
        proofs[-1] |= {"to": row["step"], "calls": proofs[-1]["calls"] + 1}
    else:
        keys = "event", "step", "calls", "what", "processes", "lost_s", "steps_lost"
        known: Row = {key: row[key] for key in keys if key in row}
        proofs.append({"calls": 1, "to": row["step"], **known})


def _elapsed(sample: Row) -> float:
    return math.fsum(sample["seconds"].values())


def _measures(samples: list[Row]) -> list[tuple[str, float, float]]:
    found = []
    # After the last sample comes the end of the script, which isn't training.
    during = [each for each in samples if each["event"] == "sample"]
    for before, now in pairwise(during if len(during) > 1 else samples):
        seconds = _elapsed(now) - _elapsed(before)
        if seconds > 0 and is_number(now["count"]):
            speed = (now["count"] - before["count"]) / seconds
            found.append((f"Throughput, {now['unit']}/s", _elapsed(now), speed))
    for key, name in ("memory_bytes", "Memory"), ("gpu_bytes", "GPU memory"):
        title = f"{name} of the main process, MB"
        found += [(title, _elapsed(each), each[key] / 2**20) for each in samples if key in each]
    return found


def _describe(start: Row, last: Row) -> dict[str, Any]:
    return {
        **{key: start[key] for key in ("time", "processes", "lanes", "transport", "device")},
        **{key: last.get(key) for key in ("count", "unit", "total", "error", "straggler")},
        "from": start["step"],
        "to": last["step"],
        "seconds": _elapsed(last),
        "how": last.get("how", "killed"),
    }


def _loss(stretches: list[list[Row]]) -> dict[str, Any] | None:
    """The bar's loss, for a run that has logged no training loss."""
    losses: dict[float, float] = {}
    for start, *samples in stretches:
        losses = {step: loss for step, loss in losses.items() if step <= start["step"]}
        losses |= {each["step"]: each["loss"] for each in samples if each["loss"] is not None}
    return curve("loss (smoothed)", list(losses), list(losses.values())) if losses else None


def _is_locked(folder: Path) -> bool:
    """A run that starts at this moment waits longer for the lock than this holds it."""
    try:
        with (folder / ".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
