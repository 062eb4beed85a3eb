"""The records of `run.epochs` and `run.range`."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from samestep.errors import SamestepError


@dataclass
class Loop:
    total: int
    done: int = 0
    stopped: bool = False  # left right after an evaluation, as early stopping does
    sealed: bool = False  # the script has trained on after it

    @property
    def over(self) -> bool:
        return self.done >= self.total or self.stopped or self.sealed

    def resize(self, name: str, total: int) -> None:
        if self.sealed and total > self.total:
            raise SamestepError(
                f"The loop {name!r} ran with length {self.total} and the run has trained on since, "
                f"so it can't grow to {total}. Set it back, or start a new run folder."
            )
        self.total, self.stopped = total, self.stopped and total <= self.total


@dataclass(eq=False)
class Iteration:
    key: str
    context: str
    is_epoch: bool
    trained: bool = False
    counted_as_done: bool = False  # by a call to run.save


class Numbers(Iterator[int]):
    """What `run.epochs` and `run.range` return.

    A `break` shows only as the end of the generator's life. This doesn't keep the generator alive,
    so a progress bar may keep this.
    """

    def __init__(self, start: Callable[[], Iterator[int]]) -> None:
        self._start = start
        self._started: weakref.ref[Iterator[int]] | None = None
        self._held: Iterator[int] | None = None

    def __iter__(self) -> Iterator[int]:
        numbers = self._started() if self._started else self._start()
        if numbers is None:
            raise SamestepError(
                "This loop has ended or was left, and can't be iterated again. Call run.epochs or "
                "run.range once for each `for`, each time with its own name."
            )
        self._started = weakref.ref(numbers)
        return numbers

    def __next__(self) -> int:
        self._held = iter(self)
        return next(self._held)
