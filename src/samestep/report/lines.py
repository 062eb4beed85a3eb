"""Reads files that a run may be writing, or that a kill has cut short."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def rows(path: Path) -> Iterator[dict[str, Any]]:
    """The whole rows that have a step."""
    if not path.exists():
        return
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            try:
                row = json.loads(line)
            except json.JSONDecodeError:
                continue
            if isinstance(row, dict) and is_number(row.get("step")):
                yield row


def is_number(value: Any) -> bool:
    """Whether a chart can place it."""
    return isinstance(value, int | float) and abs(value) < 1e300
