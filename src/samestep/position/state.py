"""Counts steps, runs the loops, and knows the points at which a save is exact."""

import json
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from samestep.base import seeds
from samestep.base.errors import SamestepError, require_count
from samestep.base.stopwatch import Stopwatch
from samestep.data.batch import Batch, is_counted, is_from_split, mark_trained
from samestep.position import counting
from samestep.position.iterators import Iterators
from samestep.position.loops import Iteration, Loop, Numbers, Observer, Point
from samestep.position.position import Position
from samestep.position.record import EVALUATE, ITERATION, TRAIN
from samestep.state import frames
from samestep.state.draws import Draws


class TrainState(Position):
    """Moves the position: by the script's calls, by its loops, and by its loaders' iterators."""

    def __init__(self, seed: int, draws: Draws, stopwatch: Stopwatch, observer: Observer) -> None:
        super().__init__(seed, draws, stopwatch, observer)
        self.iterators, self._entries = Iterators(self), dict[str, Any]()
        # Where the last call failed, and the seed that followed it.
        self._failure = "", 0
        # The lines of run.split above the first step, and of the last one that followed a step.
        self._first_splits, self._last_split = set[str](), ""
        self._outer_lines, self._saved_split = frames.open_lines(), ""

    @property
    def is_between_phases(self) -> bool:
        """Whether a loop has ended with a pass in hand. Only the next can show what it is for."""
        is_over = not self.context and all(each.over for each in self.loops.values())
        return is_over and self.has_looped and self.iterators.holds_a_pass()

    @property
    def entry(self) -> Any:
        """That of the innermost loop, or of its pass."""
        lead = self.iterators.lead()
        return lead.entry if lead else next(reversed(self._entries.values()), None)

    # Calls.

    def before_training(self) -> None:
        self._thread = threading.get_ident()
        if not self.fault and any(each.counted_as_done for each in self.open):
            self.observer.take_back_save()
            self.fault = SamestepError(
                "run.save() counted this step or epoch as done, but more training follows in it, "
                "which a resume would leave out. That checkpoint is set aside. Call run.save() "
                "last in the loop's body."
            )
        if self.fault:
            raise self.fault
        if self.has_trained:
            return
        if self.is_past_the_break:
            self.iterators.go_past_the_break()
        if self.repeating:
            raise self._departure(self.context[:-1] or "the last batch")
        if self.catching_up and self.target and self.target.kind not in ("split", "none"):
            raise SamestepError(
                f"The checkpoint was saved in {self.target.describe()}, but the script trains "
                "before it gets there, and would repeat those steps. Put all training inside "
                "run.epochs or run.range, keep the loops' names, and make the same previews on "
                "every start and process. Above a batch loop, train only `if loader.position == 0`."
            )
        is_unclear = len(self._first_splits) > 1 and self._saved_split not in self._first_splits
        if self._saved_split and (self.splitting or is_unclear):
            raise SamestepError(
                "The run was saved at a run.split that the script no longer has, on a line with "
                f"the names {self._saved_split!r}. Change that line back to resume."
            )
        had_ended = self.target == Point("none") and not self.open and self.calls
        if had_ended and (self.draws_between_splits or self.observer.has_begun_again()):
            raise SamestepError(
                "The run had ended, and the script's own loop has begun again, with other "
                "counts or random numbers than it had at that end. To go on, write "
                "`for step in run.range(n):` in its place."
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

    def step_of(self, batch: Batch) -> int:
        """The number of the step that a call with this batch belongs to."""
        return self.steps + (not is_counted(batch, self.iterations))

    def trained(self, batch: Batch, result: Any) -> None:
        """Counts a call to step or backward, and seeds the user's code that follows it."""
        from_loader = not is_from_split(batch)
        new_batch = mark_trained(batch, self.iterations)
        if self.observer.saves:
            self.record.add(TRAIN, self.context, self.calls, result, self.counts, needed=False)
            if from_loader and self.open and not self.open[-1].is_guarded:
                self.record.note_blocking()
        self.calls += 1
        self.steps += new_batch
        self.iterators.read_whole.clear()
        self._just_trained, self.saves = True, 0
        self.just_evaluated = self.failed = self.exits_well = False
        for iteration in self.open:
            iteration.trained = True
            iteration.counted_as_done = False
        if self.ended:
            for key in self.ended:
                self.loops[key].sealed = True
            for each in self.left:
                if each.has_changed_form:
                    self.record.repeat(each.tick, each.context)
            self.ended, self.left = [], []
        self.draws.seed(seeds.derive(self._after_key, self.calls))

    def after_failed_call(self) -> None:
        """Or a script that goes on would draw from the generators of whichever lane ran last.

        Each error in a row gets a new seed, so that a retry doesn't draw the same batch.
        """
        place = f"after an error in {self.context} call {self.calls}"
        last_place, key = self._failure
        key = seeds.named(key if place == last_place else self.seed, place)
        self._failure = place, key
        self.draws.seed(key)
        self.record.leave_out()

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
        self.just_evaluated |= scores is not None
        if self.observer.saves and (self.open or self.iterators.lead()):
            answer = None if scores is None else {**scores}
            self.record.add(EVALUATE, self.context, self.calls, answer, self.counts, needed=False)
            if scores is not None and self.record.full_since is None:
                self.pass_by(self.context, f"{EVALUATE} {self.calls}", self.entry)

    def request_split(self, batch: Any) -> Any:
        """A script with no loop and no loader has only this to mark its steps.

        A resumed one has made its first batch too early, so it gets the saved one.
        """
        if self.is_paused or self.open:
            return batch
        site = frames.words_of_callers(self._outer_lines) if self.observer.saves else ""
        if not self.ended:
            if not self.has_trained and site not in self._first_splits:
                self._first_splits.add(site)
                self.observer.enter(is_outermost=True)
            self.observer.busy(True)
        if self.target == Point("split") and self._is_the_saved_split(site):
            self.plain_loops.require_at(self.plain_numbers)
            self._catch_up()
            [batch, *_], self.splitting = self.splitting or [batch], []
        elif self._just_trained and not self.ended and not self.iterators.lead():
            self._just_trained, self.splitting = False, [batch, site, len(self._first_splits)]
            self.draws_between_splits |= self.calls <= 2 and self.draws.has_drawn()
            # A resume can't begin at the second of two that take turns.
            if site in self._first_splits or site == self._last_split:
                self.observer.save_point(Point("split"), due=False)
            self.splitting, self._last_split = [], site
        else:
            return batch
        self.draws.seed(seeds.derive(seeds.named(self.seed, "request"), self.calls))
        return batch

    def _is_the_saved_split(self, site: str) -> bool:
        """If the script had only one above its first step, its line may have been edited."""
        if not self.splitting:
            return True
        _, self._saved_split, count = self.splitting
        return bool(site == self._saved_split or count == 1)

    def detach(self) -> None:
        """After the run's end, a loop that is still open must not save."""
        self.observer = Observer()

    def _departure(self, where: str) -> SamestepError:
        return SamestepError(
            f"A resume runs the code of {where} again, with the results that it had, and the "
            "script took another way there. Make the same calls there as when the run was "
            "saved, or pass resume= with an earlier checkpoint."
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
        if self.observer.saves and not outer:
            counting.require_none_on_a_loop()
        for each in self.open:
            self.loops[each.key].nests = True
        self._entries[key] = self.observer.enter(is_outermost=not outer)
        try:
            for iteration in self._iterations(key, name, loop, is_epochs):
                self.context, self.scope = iteration.context, (*scope, (name, iteration.number))
                self._enter(iteration, loop)
                try:
                    yield iteration.number
                except GeneratorExit:
                    self._leave(iteration, loop, outer)
                    raise
                finally:
                    self.open.remove(iteration)
                    self.context, self.scope = outer, scope
                self._finish(iteration, loop)
            self._end(key, outer, left=not outer)
        finally:
            self._entries.pop(key, None)
        if not outer and not self.iterators.lead() and not self.is_between_phases:
            self.observer.busy(False)

    def _iterations(self, key: str, name: str, loop: Loop, is_epochs: bool) -> Iterator[Iteration]:
        """Those that the record asks for again, and then those that are left."""

        def new(number: int, **flags: bool) -> Iteration:
            form = self.observer.form()
            return Iteration(key, name, number, is_epochs, self.record.tick, form, **flags)

        kind, target, context, _ = self.target if self.catching_up and self.target else Point("")
        inside = (target if kind == "loop" else context).startswith(f"{key}=")
        is_target = (kind, target) == ("loop", key)
        if (inside or is_target) and not self.context and not self._skipped_loops:
            self.observer.set_up()
        while answer := self.replay.take((ITERATION, "", key)):
            number, is_for_its_draws, *then = answer  # only format 2 has drawn batches that way
            if not (is_for_its_draws and loop.over and loop.draws_first):
                self.rewind(*then)
                self._skipped_loops = True
                yield new(number, is_answered=True, is_repeat=number < loop.done or loop.over)
        if self.repeating and not self.repeats_iteration:
            self.leave_repeat()
        elif self.repeating and loop.over and loop.counts_after:
            self.rewind(*loop.counts_after)
        if self.catching_up and (is_target or (inside and loop.over)):
            self._catch_up()
        self._skipped_loops |= loop.over
        while not loop.over:
            yield new(loop.done)

    def _enter(self, iteration: Iteration, loop: Loop) -> None:
        self.iterations += 1
        self.just_evaluated, self.saves = False, 0
        self.open.append(iteration)
        if iteration.is_epoch and self.observer.saves:
            iteration.statements = counting.open_statements()
        small = self.observer.small_state(any_length=iteration.is_epoch)
        self.record.add(
            ITERATION, self.context, iteration.key, iteration.number, self.counts, small
        )
        # An iteration of run.range is mostly one step, and no save comes inside it.
        self._has_variables = False
        if iteration.is_epoch or loop.nests or not iteration.number or self.catching_up:
            self.pass_by(self.context, ITERATION, self.entry)
        if iteration.is_answered and self.decides_again and not self._has_variables:
            self.observer.put_back(None)
        self.draws.seed(seeds.named(self.seed, self.context))

    def _leave(self, iteration: Iteration, loop: Loop, outer: str) -> None:
        """By `break`, `return` or an exception."""
        self.note_leaving()
        is_as_before = self.is_past_the_break and not self.failed
        if (
            iteration.is_answered
            and not is_as_before
            and (iteration.number < loop.done or not iteration.is_repeat)
        ):
            self.fault = self.fault or self._departure(iteration.context[:-1])
        elif is_as_before or not self.catching_up:
            iteration.was_left = self.record.full_since is None and not self.failed
            # One that is too long to run again counts as finished if it ended on an evaluation.
            loop.stopped = iteration.was_left or (self.just_evaluated and not self.failed)
        if iteration.is_answered and not any(each.is_answered for each in self.open[:-1]):
            self.leave_repeat()
            target = self.target and (self.target.kind, self.target.name)
            if is_as_before or target == ("loop", iteration.key):
                self._catch_up()
            if is_as_before:
                self.observer.say(f"the loop {iteration.name!r} is already finished: it was left.")
        iteration.has_changed_form = self.observer.form() != iteration.form
        self.left.append(iteration)
        self._end(iteration.key, outer, left=True)

    def _finish(self, iteration: Iteration, loop: Loop) -> None:
        key, context = iteration.key, iteration.context
        if self.fault:
            raise self.fault
        if self.is_past_the_break and not iteration.is_repeat:
            self.go_past_the_break()
        if self.target and (self.target.context + self.target.name).startswith(context):
            if self.catching_up and self.target.kind == "evaluate":
                raise self._departure(context[:-1])
            if self.catching_up:  # the script has changed, and no longer comes to its point
                self._catch_up()
            self.target = None
        self.left = []
        self.ended = [each for each in self.ended if not each.startswith(context)]
        inner = [each for each in self.loops if each.startswith(context)]
        if self.observer.form() != iteration.form:
            self.record.repeat(iteration.tick)
            self.mention_form(context[:-1])
            for each in inner:
                self.loops[each].sealed = True
        else:
            self.iterators.drop(iteration.tick)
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
                ""
                if is_last or not self.observer.saves
                else self.iterators.doubt_after_body(upcoming)
            )
            # What follows the last iteration may edit the weights, so it is saved as it ends.
            self.observer.save_point(Point("loop", key), iteration.is_epoch or is_last, doubt)

    def _end(self, key: str, outer: str, left: bool) -> None:
        self.ended.append(key)
        if not self.catching_up:
            self.loops[key].counts_after = self.counts
        self.saves = 0
        self.pass_by(outer, key, self._entries.get(key))
        if left:
            self.observer.left("loop", self._entries.get(key))
        self.draws.seed(seeds.named(self.seed, key))
