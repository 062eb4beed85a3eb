"""The curves and pictures of metrics.jsonl."""

import base64
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from samestep.base import limits

MOST_POINTS = 500
_MOST_PICTURES = 8
_MOST_CLASSES = 24
# Only what a run has stored itself, so that a row can't pull another file into the page.
_STORED = re.compile(r"images/[0-9a-f]{16}\.(png|json)")


def read(folder: Path) -> dict[str, Any]:
    # A million rows as tuples of floats would take seven times the memory.
    series: dict[str, tuple[array[float], array[float]]] = defaultdict(
        lambda: (array("d"), array("d"))
    )
    files: dict[str, list[tuple[float, str]]] = defaultdict(list)
    step = 0
    for row in rows(folder / "metrics.jsonl"):
        step = row.pop("step")
        row.pop("epoch", None)
        for name, value in _flattened(row):
            if value is None or is_number(value):
                series[name][0].append(step)
                series[name][1].append(math.nan if value is None else value)
            elif isinstance(value, str) and _STORED.fullmatch(value):
                files[name.rpartition("/")[0]].append((step, value))
    pictures = [
        {"name": name, "frames": frames}
        for name, logged in files.items()
        if (frames := list(_frames(folder, logged)))
    ]
    curves = [curve(name, *points) for name, points in series.items()]
    return {"step": step, "curves": curves, "pictures": pictures}


def curve(name: str, steps: Sequence[float], values: Sequence[float]) -> dict[str, Any]:
    last = None if math.isnan(values[-1]) else values[-1]
    return {"name": name, "points": thin(steps, values, MOST_POINTS), "last": last}


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _frames(folder: Path, logged: list[tuple[float, str]]) -> Iterator[dict[str, Any]]:
    for step, file in spread(logged, _MOST_PICTURES):
        try:
            with (folder / file).open("rb") as stored:
                data = limits.read(stored, folder / file)
            if file.endswith(".png"):
                yield {"step": step, "png": base64.b64encode(data).decode()}
            else:
                yield {"step": step, **_matrix(**limits.parse_json(data, folder / file))}
        except (FileNotFoundError, ValueError):  # deleted, or lost in a power cut
            continue


def _matrix(classes: list[str], cells: list[list[int]]) -> dict[str, Any]:
    """Of many classes, it keeps those of the commonest mistakes."""
    shown = dict.fromkeys(range(len(classes)))
    if len(classes) > _MOST_CLASSES:
        mistakes = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda c: -c[2])
        shown = dict.fromkeys(index for cell in mistakes for index in cell[:2]) | shown
    kept = sorted(list(shown)[:_MOST_CLASSES])
    counts = {(true, predicted): count for true, predicted, count in cells}
    totals: Counter[int] = Counter()
    for true, _, count in cells:
        totals[true] += count
    return {
        "classes": [classes[index] for index in kept],
        "allClasses": len(classes),
        "counts": [[counts.get((true, predicted), 0) for predicted in kept] for true in kept],
        "totals": [totals[index] for index in kept],
    }


# Reads files that a run may be writing, or that a kill has cut short.


def rows(path: Path) -> Iterator[dict[str, Any]]:
    """The whole rows that have a step."""
    if path.exists():
        yield from (row for row in limits.json_rows(path) if is_number(row.get("step")))


def is_number(value: Any) -> bool:
    """Whether a chart can place it."""
    return isinstance(value, int | float) and abs(value) < 1e300


# Keeps the page light, however long the run.


T = TypeVar("T")


def thin(xs: Sequence[float], ys: Sequence[float], most: int) -> list[list[float | None]]:
    """At most `most` points: [x, y], or [x, mean, least, largest] for several, so spikes show.

    A y of NaN is left out of its group, and a group of nothing else has the y None.
    """
    groups = min(len(xs), most)
    points: list[list[float | None]] = []
    for group in range(groups):
        start, end = len(xs) * group // groups, len(xs) * (group + 1) // groups
        values = [y for y in ys[start:end] if not math.isnan(y)]
        x = round((xs[start] + xs[end - 1]) / 2, 3)
        if len(values) > 1:
            values = [math.fsum(values) / len(values), min(values), max(values)]
        points.append([x, *(float(f"{y:.6g}") for y in values)] if values else [x, None])
    return points


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most `most` items, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(i * (len(items) - 1) / (most - 1))] for i in range(most)]
