"""What the user sees while data is prepared. It all goes to stderr."""

import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from samestep.recipes.terminal import harmless

from .imageset import Pixels

_LINE_EVERY_S = 5.0


def notice(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)


@contextmanager
def progress(task: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes the amount newly done: a bar on a terminal, else lines."""
    task = harmless(task)
    if sys.stderr.isatty():
        with tqdm(desc=task, total=total, unit=f" {unit}", unit_scale=True, leave=False) as bar:
            yield bar.update
        return

    done, shown_at = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, shown_at
        done += amount
        if time.monotonic() - shown_at >= _LINE_EVERY_S:
            shown_at = time.monotonic()
            notice(f"{task}: {done:,}{f' of {total:,}' if total else ''} {unit}")

    if total:  # a task of unknown size may be over at once
        notice(f"{task}: {total:,} {unit}")
    yield advance


def counted(task: str, total: int, pieces: Iterable[Pixels]) -> Generator[Pixels, None, None]:
    with progress(task, total, "images") as advance:
        for piece in pieces:
            yield piece
            advance(len(piece))
