"""Keeps the page light, however long the run."""

import math
from collections.abc import Sequence
from typing import TypeVar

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
