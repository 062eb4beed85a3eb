"""Reads files that a run may be writing, or that a kill has cut short."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.base import limits


def rows(path: Path) -> Iterator[dict[str, Any]]:
    """The whole rows that have a step."""
    if path.exists():
        yield from (row for row in limits.json_rows(path) if is_number(row.get("step")))


def is_number(value: Any) -> bool:
    """Whether a chart can place it."""
    return isinstance(value, int | float) and abs(value) < 1e300
