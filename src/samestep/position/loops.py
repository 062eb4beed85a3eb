"""The records of `run.epochs` and `run.range`, and of the points at which a run is saved."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from samestep.base.errors import SamestepError


class Point(NamedTuple):
    """Where a resumed script meets its checkpoint. All the code before it runs a second time.

    `kind` is "loop" for the start of the loop `name`, "pass" for a request to the loader `name` in
    `context`, "evaluate" for an evaluation there, "split" for the first `run.split`, and "none" for
    the first step. `saves` counts the calls to `run.save` between there and the checkpoint.
    """

    kind: str
    name: str = ""
    context: str = ""
    saves: int = 0

    def describe(self) -> str:
        if self.kind == "loop":
            return f"the loop {self.name}"
        what = "an evaluation" if self.kind == "evaluate" else f"a pass over {self.name}"
        return what + f" in {self.context[:-1]}" * bool(self.context)


class Observer:
    """Hears of the script's progress. This one, for a run without a folder, does nothing."""

    saves = False

    def save_point(self, point: Point, due: bool, doubt: str = "") -> None:
        """The script's code for a step has finished. `doubt` says why a resume may err."""

    def set_up(self, holds_the_point: bool = True) -> None:
        """A resumed script has come to its first loop or pass."""

    def caught_up(self, skipped_loops: bool) -> None:
        """A resumed script is at its point. A preview looks the same, so this may come again."""

    def first_step(self) -> None:
        """This process is about to train for the first time."""

    def busy(self, is_busy: bool) -> None:
        """The script has begun to loop, or its outermost loop has run to the end."""

    def left(self, kind: str, entry: Any) -> None:
        """The script has left a "pass" or a "loop", or has come to its end outside all others."""

    def form(self) -> int:
        """It changes when the script adds a layer or a hook, casts a model or swaps an object."""
        return 0

    def small_state(self, any_length: bool) -> Any:
        """A copy of the loop's own values, such as `run.state` and the schedulers."""

    def rewind(self, small_state: Any) -> None:
        """A body runs again from these values. None brings back those from before."""

    def enter(self, is_outermost: bool) -> Any:
        """A loop or a pass begins. It gives what `variables` needs to know of that moment."""

    def variables(self, entry: Any) -> Any:
        """What the script has changed, besides its large tensors."""

    def put_back(self, variables: Any, small_state: Any = None) -> None:
        """The script goes on from these. Without `variables` it gets the checkpoint's last ones.

        Its counters are then those of `small_state`, or of the body that it runs again.
        """

    def has_begun_again(self) -> bool:
        """Whether a counter of the script is lower than the checkpoint has it."""
        return False

    def take_back_save(self) -> None:
        """The last `run.save` has counted an iteration as done that wasn't."""

    def say(self, text: str) -> None:
        """A notice about saving and resuming."""


@dataclass
class Loop:
    total: int
    done: int = 0
    stopped: bool = False  # the script has left it, and what follows has been saved
    sealed: bool = False  # the script has trained on after it
    counts_after: tuple[int, int] | None = None  # the run's steps and calls
    nests: bool = False  # an iteration has had a loop in it
    draws_first: bool = False  # of format 2: the first iteration drew before its split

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
    name: str
    number: int
    is_epoch: bool
    # The record's tick and the tracked objects' form, when it began.
    tick: int
    form: int
    is_answered: bool = False  # by the record
    is_repeat: bool = False  # of one that had ended when the run was saved
    entry: Any = None  # the script's variables when its loop began
    statements: Any = None  # the script's open `for` statements, if a save may come inside it
    was_left: bool = False  # by `break`, and a resume runs it again to see if it still is
    has_changed_form: bool = False  # when it was left
    is_guarded: bool = False  # it has asked a loader for its position
    trained: bool = False
    counted_as_done: bool = False  # by a call to run.save

    @property
    def context(self) -> str:
        return f"{self.key}={self.number}/"


class Numbers(Iterator[int]):
    """What `run.epochs` and `run.range` return.

    A loop is left when its generator is closed. This doesn't keep the generator alive, so a
    progress bar may keep this.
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
