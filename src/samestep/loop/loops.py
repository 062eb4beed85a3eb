"""The records of `run.epochs` and `run.range`, and of the points at which a run is saved."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from samestep.errors import SamestepError


class Point(NamedTuple):
    """Where a resumed script meets its checkpoint. All the code before it runs a second time.

    `kind` is "loop" for the start of the loop `name`, "pass" for the first request to the loader
    `name` in `context`, "split" for the first `run.split`, and "none" for the first step.
    `saves` counts the calls to `run.save` that lay between there and the checkpoint.
    """

    kind: str
    name: str = ""
    context: str = ""
    saves: int = 0

    def describe(self) -> str:
        if self.kind == "loop":
            return f"the loop {self.name}"
        return f"a pass over {self.name}" + f" in {self.context[:-1]}" * bool(self.context)


class Observer:
    """Hears of the script's progress. This one, for a run without a folder, does nothing."""

    def save_point(self, point: Point, due: bool) -> None:
        """The user's code for a step has finished, and no loader has advanced."""

    def set_up(self) -> None:
        """A resumed script has come to its first loop, and that holds the checkpoint's point."""

    def caught_up(self, skipped_loops: bool) -> None:
        """A resumed script is at its point. A preview looks the same, so this may come again."""

    def first_step(self) -> None:
        """This process is about to train for the first time."""

    def left(self, kind: str) -> None:
        """The script has left a "pass" or a "loop", where a longer run would have stayed."""

    def saved_too_early(self) -> None:
        """The script trains on in an iteration that `run.save` has counted as done."""

    def resumed_inexactly(self) -> None:
        """A script without loops has drawn random numbers that a resume can't draw again."""

    def nothing_left(self, name: str, done: int, stopped: bool) -> None:
        """A resumed script asked for a loop that has ended."""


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
