"""Counts steps, runs the loops, and knows the points at which a save is exact."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from samestep.base import seeds
from samestep.base.errors import SamestepError, require_count
from samestep.base.stopwatch import Stopwatch
from samestep.position import doubts
from samestep.position.guards import is_failing
from samestep.position.iterators import Iterators
from samestep.position.loops import Iteration, Loop, Numbers, Observer, Point
from samestep.position.passes import Scope
from samestep.position.record import EVALUATE, ITERATION, TRAIN, Event, Record, Replay
from samestep.position.splits import Splits
from samestep.state.draws import Draws


class TrainState:
    def __init__(self, seed: int, draws: Draws, stopwatch: Stopwatch, observer: Observer) -> None:
        self.seed, self.draws, self.stopwatch, self.observer = seed, draws, stopwatch, observer
        self.steps = 0
        self.calls = 0  # to step and backward
        self.epochs = 0  # finished, in all loops
        self.context = ""
        self.scope: Scope = ()
        self.iterations = 0  # begun by this process; it tells one from the next
        self.has_trained = self.just_evaluated = False
        # What the script has asked for since its last `iter` or call: "rank", "steps", "position".
        self.asked = ""
        # Since the last training: whether an exception has left a loop; and whether the script has
        # called sys.exit with a status of 0, which leaves the loops as `break` does.
        self.failed = self.exits_well = False
        # An error that was found while an iterator was closed, where none can be raised.
        self.fault: SamestepError | None = None
        self.record, self.replay = Record(), Replay()
        self.iterators, self.splits = Iterators(self), Splits(draws, observer)
        # The checkpoint's point, until the first step, and whether the script has yet to reach it.
        self.target: Point | None = None
        self.catching_up = False
        # Whether it is, or has been, in a body that runs again with its recorded results.
        self.repeating = self.has_repeated = False
        self.saved_counts = 0, 0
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
        # For a loop that draws its batches ahead, the events of the iteration that drew the next.
        self.previous: dict[str, list[Event]] = {}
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
    def is_between_phases(self) -> bool:
        """Whether a loop has ended with a pass in hand. Only the next can show what it is for."""
        is_over = not self.context and all(each.over for each in self.loops.values())
        return is_over and self.has_looped and doubts.holds_a_pass(self)

    def note_question(self, what: str) -> None:
        if what == "position" and self.open:
            self.open[-1].is_guarded = True
        if self.asked != "position" and (what, self.asked) != ("rank", "steps"):
            self.asked = what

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

    # Calls.

    def before_training(self) -> None:
        self._thread = threading.get_ident()
        if self.fault:
            raise self.fault
        if self.has_trained:
            return
        if self.repeating:
            raise self._departure(self.context[:-1] or "the last batch")
        if self.catching_up and self.target and self.target.kind not in ("split", "none"):
            raise SamestepError(
                f"The checkpoint was saved in {self.target.describe()}, but the script trains "
                "before it gets there, and would repeat those steps. Put all training inside "
                "run.epochs or run.range, keep the loops' names, and make the same previews on "
                "every start and process. Above a batch loop, train only `if loader.position == 0`."
            )
        self.observer.first_step()
        self.replay.end()
        self.paused_clock = None
        self.stopwatch.restart()
        self.has_trained, self.catching_up, self.target = True, False, None

    def has_answer(self, kind: str) -> bool:
        return self.repeating and bool(self.replay.waiting((kind, self.context, self.calls)))

    def answer(self, kind: str) -> Any:
        """In a body that runs again: what this call gave the first time, or else None."""
        return self.replay.take((kind, self.context, self.calls)) if self.repeating else None

    def trained(self, new_batch: bool, result: Any, from_loader: bool) -> None:
        """Counts a call to step or backward, and seeds the user's code that follows it."""
        if self.observer.saves:
            self.record.add(TRAIN, self.context, self.calls, result, self.counts, needed=False)
            if from_loader and self.open and not self.open[-1].is_guarded:
                self.record.note_blocking()
        self.calls += 1
        self.steps += new_batch
        self.iterators.read_whole.clear()
        self._just_trained, self.saves, self.asked = True, 0, ""
        self.just_evaluated = self.failed = self.exits_well = False
        for iteration in self.open:
            iteration.trained = True
            if iteration.counted_as_done and not self.repeating:
                self.observer.say(
                    "run.save() counted this step or epoch as done, but more training follows in "
                    "it, which a resume from that checkpoint would leave out. Call it last in the "
                    "loop's body."
                )
            iteration.counted_as_done = False
        if self.ended:
            for key in self.ended:
                self.loops[key].sealed = True
            for each in self.left:
                if each.has_changed_form:
                    self.record.repeat(each.tick, each.context)
            self.ended, self.left = [], []
        self.draws.seed(seeds.derive(self._after_key, self.calls))

    def go_to(self, steps: int, calls: int) -> None:
        """For a framework, which has restored all else from a checkpoint of its own."""
        self.steps, self.calls = steps, calls
        self.draws.seed(seeds.derive(self._after_key, calls))

    def as_recorded(self, scores: dict[str, Any]) -> dict[str, Any]:
        """An evaluation on the way has scored later weights, and the script may build on it."""
        earlier = (self.catching_up and self.replay.take((EVALUATE, self.context, None))) or {}
        return {**scores, **earlier} if earlier.keys() <= scores.keys() else scores

    def before_evaluation(self) -> None:
        is_here = self.repeating and self.counts == self.saved_counts
        if is_here and self.target == Point("evaluate", "", self.context):
            self._catch_up()
            self.target = None

    def evaluated(self, scores: dict[str, Any] | None) -> None:
        """One that has raised has no scores, and a resume runs it again."""
        self.just_evaluated, self.asked = self.just_evaluated or scores is not None, ""
        if self.observer.saves and (self.open or self.iterators.lead()):
            answer = None if scores is None else {**scores}
            self.record.add(EVALUATE, self.context, self.calls, answer, self.counts, needed=False)

    def request_split(self) -> None:
        """A script with no loop and no loader has only this to mark its steps."""
        if self.is_paused:
            return
        if iteration := self.iteration:
            self.splits.note_request(self.loops[iteration.key], iteration)
            return
        if not self.ended:
            self.observer.busy(True)
        if self.target == Point("split"):
            self._catch_up()
            self.splits.mention_draws()
        elif self._just_trained and not self.ended and not self.iterators.lead():
            self._just_trained = False
            self.splits.note_draws(self.calls)
            self.observer.save_point(Point("split"), due=False)
        else:
            return
        self.draws.seed(seeds.derive(seeds.named(self.seed, "request"), self.calls))

    def train_on_split(self, checksum: Callable[[], int]) -> None:
        if iteration := self.iteration:
            self.splits.note_call(self.loops[iteration.key], iteration, checksum)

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

    def reach_pass(self) -> None:
        for iteration in self.open:
            iteration.trained = True
        self._catch_up()

    def _catch_up(self) -> None:
        if self.catching_up and not self._begun:
            self.observer.set_up()
        if self.repeating:
            self.leave_repeat()
            self._skipped_loops = True
        for iteration in self.open:
            iteration.is_answered = False
        self.catching_up = False
        self.observer.caught_up(self._skipped_loops)

    def mention_form(self, where: str) -> None:
        if self.record.full_since is not None:
            advice = (
                "which is too long to run again, or has a failed step. Make that change at the top "
                "of every iteration that finds it undone, or between two loops."
            )
        else:
            advice = (
                "so a resume runs that code again, without training. Files that it writes there "
                "would get later weights: write them `if not run.replaying`."
            )
        if self.has_trained:
            self.observer.say(f"the script changed a tracked object's form in {where}, {advice}")

    def detach(self) -> None:
        """After the run's end, a loop that is still open must not save."""
        self.observer = self.splits.observer = Observer()

    def _departure(self, where: str) -> SamestepError:
        return SamestepError(
            f"A resume runs the code of {where} again, with the results that it had, and the "
            "script took another way there. Base its decisions on those results, batch.index, "
            "run.steps and run.state, and not on a local variable."
        )

    # Loops.

    def loop(self, total: int, name: str, is_epochs: bool) -> Iterator[int]:
        require_count("The length of a loop", total, minimum=0)
        key = self.context + json.dumps(name)
        if key in self._begun:
            raise SamestepError(
                f"This run already has a loop named {name!r}, and a resume couldn't tell the two "
                "apart. Give each its own name, as in run.epochs(5, name='fine-tune')."
            )
        self._begun.add(key)
        return Numbers(partial(self._iterate, key, name, int(total), is_epochs))

    def _iterate(self, key: str, name: str, total: int, is_epochs: bool) -> Iterator[int]:
        outer, scope, saved = self.context, self.scope, key in self.loops
        loop = self.loops.setdefault(key, Loop(total))
        loop.resize(name, total)
        if saved and loop.over and not loop.sealed and not outer:
            how = "it was left early" if loop.stopped else f"all {loop.done} are done"
            self.observer.say(
                f"the loop {name!r} is already finished: {how}. Ask for more to extend it."
            )
        self.observer.busy(True)
        for iteration in self._iterations(key, name, loop, is_epochs):
            self.context, self.scope = iteration.context, (*scope, (name, iteration.number))
            self._enter(iteration)
            try:
                yield iteration.number
            except GeneratorExit:
                self._leave(iteration, loop)
                raise
            finally:
                self.open.remove(iteration)
                self.context, self.scope = outer, scope
            self._finish(iteration, loop)
        self._end(key, left=not outer)
        if not outer and not self.iterators.lead() and not self.is_between_phases:
            self.observer.busy(False)

    def _iterations(self, key: str, name: str, loop: Loop, is_epochs: bool) -> Iterator[Iteration]:
        """Those that the record asks for again, and then those that are left."""

        def new(number: int, **flags: bool) -> Iteration:
            form = self.observer.form()
            return Iteration(key, name, number, is_epochs, self.record.tick, form, **flags)

        kind, target, context, _ = self.target if self.catching_up and self.target else Point("")
        inside = (target if kind == "loop" else context).startswith(f"{key}=")
        is_target, has_repeated = (kind, target) == ("loop", key), False
        if (inside or is_target) and not self.context and not self._skipped_loops:
            self.observer.set_up()
        while answer := self.replay.take((ITERATION, "", key)):
            number, is_for_its_draws, *then = answer
            if not (is_for_its_draws and loop.over and loop.draws_first):
                self.rewind(*then)
                has_repeated = self._skipped_loops = True
                yield new(number, is_answered=True, is_repeat=number < loop.done or loop.over)
        if self.repeating and not self.repeats_iteration:
            self.leave_repeat()
        elif self.repeating and loop.over and loop.counts_after:
            self.rewind(*loop.counts_after)
        if self.catching_up and (is_target or (inside and loop.over)):
            self._catch_up()
        self._skipped_loops |= loop.over
        is_resumed = loop.done > 0 and not has_repeated
        while not loop.over:
            yield new(loop.done, follows_resume=is_resumed)
            is_resumed = False

    def _enter(self, iteration: Iteration) -> None:
        self.iterations += 1
        self.just_evaluated, self.saves, self.asked = False, 0, ""
        self.open.append(iteration)
        small = self.observer.small_state(any_length=iteration.is_epoch)
        self.record.add(
            ITERATION, self.context, iteration.key, iteration.number, self.counts, small
        )
        if iteration.is_epoch:
            self.iterators.counters.mark()
        self.draws.seed(seeds.named(self.seed, self.context))

    def note_leaving(self) -> None:
        self.failed |= self.observer.saves and not self.exits_well and is_failing()

    def _leave(self, iteration: Iteration, loop: Loop) -> None:
        """By `break`, `return` or an exception."""
        self.note_leaving()
        if iteration.is_answered and (iteration.number < loop.done or not iteration.is_repeat):
            self.fault = self.fault or self._departure(iteration.context[:-1])
        elif not self.catching_up:
            loop.stopped = self.just_evaluated and not self.failed
        if iteration.is_answered and not any(each.is_answered for each in self.open[:-1]):
            self.leave_repeat()
            if self.target and (self.target.kind, self.target.name) == ("loop", iteration.key):
                self._catch_up()
        iteration.has_changed_form = self.observer.form() != iteration.form
        self.left.append(iteration)
        self._end(iteration.key, left=True)

    def _finish(self, iteration: Iteration, loop: Loop) -> None:
        key, context = iteration.key, iteration.context
        if self.fault:
            raise self.fault
        if self.target and (self.target.context + self.target.name).startswith(context):
            if self.catching_up and self.target.kind == "evaluate":
                raise self._departure(context[:-1])
            if self.catching_up:  # the script has changed, and no longer comes to its point
                self._catch_up()
            self.target = None
        self.splits.note_end(loop, iteration)
        self.left = []
        self.ended = [each for each in self.ended if not each.startswith(context)]
        inner = [each for each in self.loops if each.startswith(context)]
        has_drawn_ahead = any(each in self.previous for each in inner)
        self.previous = {k: v for k, v in self.previous.items() if k not in (key, *inner)}
        is_whole = self.record.full_since is None
        if self.observer.form() != iteration.form:
            self.record.repeat(iteration.tick)
            self.mention_form(context[:-1])
            for each in inner:
                self.loops[each].sealed = True
        else:
            events = self.iterators.drop(iteration.tick)
            if loop.draws_ahead and is_whole:
                self.previous[key] = events
            for each in inner:
                del self.loops[each]
                self._begun.discard(each)
        self.iterators.forget(context)
        if not iteration.is_repeat:
            loop.done += 1
            self.epochs += iteration.is_epoch
            upcoming = (*self.scope, (iteration.name, loop.done))
            is_last = loop.over and not self.context
            doubt = (
                "" if is_last or not self.observer.saves else doubts.at_end_of_body(self, upcoming)
            )
            if has_drawn_ahead and not is_last:
                doubt = doubt or "an inner loop may have drawn the next batch already"
            # What follows the last iteration may edit the weights, so it is saved as it ends.
            self.observer.save_point(Point("loop", key), iteration.is_epoch or is_last, doubt)

    def _end(self, key: str, left: bool) -> None:
        self.ended.append(key)
        if not self.catching_up:
            self.loops[key].counts_after = self.counts
        self.saves = 0
        if left:
            self.observer.left("loop")
        self.draws.seed(seeds.named(self.seed, key))
