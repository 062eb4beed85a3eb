"""What the user sees while data is prepared. It all goes to stderr."""

import sys
from typing import NoReturn

from tqdm import tqdm

from samestep.recipes.terminal import harmless


def notice(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)


def progress(task: str, total: int | None, unit: str) -> "tqdm[NoReturn]":
    """A line that names the task and its size, and on a terminal a bar."""
    if total:  # a task of unknown size may be over at once
        notice(f"{task}: {total:,} {unit}")
    return tqdm(
        desc=harmless(task),
        total=total,
        unit=f" {unit}",
        unit_scale=True,
        leave=False,
        disable=None,
    )
