"""Where a run stands: its counts, its open loops, and the way back to a checkpoint's point."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from samestep.base import seeds
from samestep.base.errors import SamestepError
from samestep.base.stopwatch import Stopwatch
from samestep.position.counting import PlainLoops
from samestep.position.guards import is_failing
from samestep.position.loops import Iteration, Loop, Observer, Point
from samestep.position.passes import Scope
from samestep.position.record import VARIABLES, Record, Replay
from samestep.state.draws import Draws


class Position:
    def __init__(self, seed: int, draws: Draws, stopwatch: Stopwatch, observer: Observer) -> None:
        self.seed, self.draws, self.stopwatch, self.observer = seed, draws, stopwatch, observer
        self.steps = 0
        self.calls = 0  # to step and backward
        self.epochs = 0  # finished, in all loops
        self.context = ""
        self.scope: Scope = ()
        self.iterations = 0  # begun by this process; it tells one from the next
        self.has_trained = self.just_evaluated = False
        # On a resume's way: the steps that the run had done at that place.
        self._steps_there: int | None = None
        # Whether the variables are those that the present iteration had.
        self._has_variables = self._is_in_the_left_body = False
        # Since the last training: whether an exception has left a loop; and whether the script has
        # called sys.exit with a status of 0, which leaves the loops as `break` does.
        self.failed = self.exits_well = False
        # An error that was found while an iterator was closed, where none can be raised.
        self.fault: SamestepError | None = None
        self.record, self.replay = Record(), Replay()
        # The checkpoint's point, until the first step, and whether the script has yet to reach it.
        self.target: Point | None = None
        self.catching_up = False
        # Whether it is, or has been, in a body that runs again with its recorded results.
        self.repeating = self.has_repeated = False
        self.saved_counts = 0, 0
        # Whether the checkpoint is of a script that had left its loop, and now decides again.
        self.decides_again = False
        # For a script without loops and loaders: the batch that it was splitting at the save, its
        # line, and how many lines split above the first step;
        # and whether it draws random numbers between its steps.
        self.splitting: list[Any] = []
        self.draws_between_splits = False
        self.plain_loops, self.plain_numbers = PlainLoops(), list[int]()
        # A signal came below a loop that was left by `break`. Then the next start stays below it,
        # and saves that checkpoint's clock again, so that the start after may take the pause up.
        self.has_left_for_now = False
        self.paused_clock: dict[str, Any] | None = None
        self._after_key = seeds.named(seed, "after a call")
        self.loops: dict[str, Loop] = {}
        self._begun: set[str] = set()
        self.open: list[Iteration] = []
        # Since the last training: the iterations that were left, and the loops that have ended.
        self.left: list[Iteration] = []
        self.ended: list[str] = []
        self.saves = 0  # calls to run.save since the last training, or a loop's last turn
        self._thread = threading.get_ident()
        self._paused = self._just_trained = self._skipped_loops = False

    @property
    def counts(self) -> tuple[int, int]:
        return self.steps, self.calls

    @property
    def now(self) -> tuple[int, int]:
        return self.calls, self.iterations

    @property
    def iteration(self) -> Iteration | None:
        """The innermost open one."""
        return self.open[-1] if self.open else None

    @property
    def epoch(self) -> int | None:
        """The innermost open epoch."""
        return next((each.number for each in self.open[::-1] if each.is_epoch), None)

    def open_loops(self) -> list[tuple[Loop, bool]]:
        """From the outermost in, each with whether it counts epochs."""
        return [(self.loops[each.key], each.is_epoch) for each in self.open]

    @property
    def was_left(self) -> bool:
        """Whether the script has left a loop since it last trained."""
        return self.has_trained and bool(self.left)

    @property
    def has_looped(self) -> bool:
        return bool(self._begun)

    @property
    def steps_here(self) -> int:
        """Code that a resume passes through sees the count that it saw the first time."""
        is_on_its_way = self.catching_up and not self.repeating
        return self._steps_there if is_on_its_way and self._steps_there is not None else self.steps

    def pass_by(self, context: str, place: str, entry: Any, is_pass: bool = False) -> None:
        """Code that a resume skips ends here. The variables are noted, or else they come back."""
        if saved := self.replay.take((VARIABLES, context, place)):
            self._steps_there = saved["steps"]
            # Past the checkpoint's point, the code below a pass runs a second time.
            small = None if self.catching_up else saved["small state"]
            self.observer.put_back(saved["variables"], small)
            self._has_variables = True
        elif self.observer.saves and not self.catching_up:
            saved = {"steps": self.steps, "variables": self.observer.variables(entry)}
            saved["small state"] = self.observer.small_state(True) if is_pass else None
        if saved:
            self.record.add(VARIABLES, context, place, saved, self.counts)

    @property
    def is_paused(self) -> bool:
        """A request inside an evaluation, or from a thread that reads ahead, marks no place."""
        return self._paused or threading.get_ident() != self._thread

    @contextmanager
    def paused(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def note_leaving(self) -> None:
        self.failed |= self.observer.saves and not self.exits_well and is_failing()

    def may_save_in_pass(self, at_end: bool) -> bool:
        # An iteration of run.range is one step, however many batches it takes. At the end of an
        # epoch's pass, the epoch's own save is about to come.
        return not self.open or (self.open[-1].is_epoch and not at_end)

    # The way back to the checkpoint's point.

    @property
    def repeats_iteration(self) -> bool:
        return any(each.is_answered for each in self.open)

    def rewind(self, steps: int, calls: int, small_state: Any = None) -> None:
        if small_state:
            self.observer.rewind(small_state)
        self.steps, self.calls = steps, calls
        self.repeating = self.has_repeated = True

    def leave_repeat(self) -> None:
        self.observer.rewind(None)
        (self.steps, self.calls), self.repeating = self.saved_counts, False

    def skip_pass(self) -> None:
        """What the script changes from here on is the training's, and no edit of a setting."""
        if self.catching_up and not self.context:
            self.observer.set_up(holds_the_point=False)
            self._skipped_loops = True

    def reach_pass(self) -> None:
        if not self.context:
            self.plain_loops.require_at(self.plain_numbers)
        for iteration in self.open:
            iteration.trained = True
        self._catch_up()

    @property
    def is_past_the_break(self) -> bool:
        """Whether the body in which the saved run was left has made all its recorded steps."""
        return self.decides_again and self.repeating and self.counts == self.saved_counts

    def come_to_the_break(self, loader: str, *then: Any) -> None:
        """The body in which the pass was left had made no step. It begins as it was left then."""
        for there in self.replay.waiting((VARIABLES, self.context, loader))[:1]:
            self.observer.put_back(there["variables"], there["small state"])
            self.rewind(*then)
            self._has_variables = self._is_in_the_left_body = True

    def go_past_the_break(self, left_pass: str = "") -> None:
        """The script goes on this time, from where it had left a pass, or else from here.

        The checkpoint has all that came up to the break of the outermost loop. Of what the script
        has done since that place on its way, only the small things stand.
        """
        there = self.replay.take((VARIABLES, self.context, left_pass))
        if there and not self._is_in_the_left_body:
            small, variables = there["small state"], there["variables"]
        else:
            variables = self.observer.variables(None) if self._has_variables else None
            small = self.observer.small_state(True)
        self.reach_pass()
        self.replay.end()
        self.target = None
        self.observer.put_back(variables, small)

    def _catch_up(self) -> None:
        if self.catching_up and not (self._begun or self._skipped_loops):
            self.observer.set_up()
        if self.repeating:
            self.leave_repeat()
            self._skipped_loops = True
        for iteration in self.open:
            iteration.is_answered = False
        self.catching_up = False
        self.observer.caught_up(self._skipped_loops)

    def mention_form(self, where: str) -> None:
        """A resume runs a body again that has changed the form, if the record has all of it."""
        if self.record.full_since is not None and self.has_trained:
            self.observer.say(
                f"the script changed a tracked object's form in {where}, which is too long to run "
                "again, or has a failed step. A resume from any later checkpoint will be refused. "
                "Make that change between two loops."
            )
