"""The starts, ends, speed and memory of timeline.jsonl."""

import fcntl
import math
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from samestep.report.lines import is_number, rows
from samestep.report.logged import MOST_POINTS, curve
from samestep.report.thinning import thin

Row = dict[str, Any]


def read(folder: Path) -> dict[str, Any]:
    """A *stretch* is one start of the run. The time axis joins them, without the pauses."""
    stretches: list[list[Row]] = []
    for row in rows(folder / "timeline.jsonl"):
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
        "split": split,
        "measures": [{"name": k, "points": thin(*v, MOST_POINTS)} for k, v in series.items()],
        "loss": _loss(stretches),
    }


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
