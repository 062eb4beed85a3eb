"""Decides when to save: at save points, for the best weights, on a signal and at the end."""

from contextlib import nullcontext
from typing import NoReturn

from samestep.base.stopwatch import SAVING
from samestep.checkpoint import changes
from samestep.checkpoint.checkpointer import Checkpointer, EngineParts, Policy
from samestep.checkpoint.departure import Departure
from samestep.position import points
from samestep.position.loops import Point

_FOR_BEST = "it was written in the middle of the loop's body, to keep the best weights"
_EDITED = "the script had changed it below the loop"


class SaveSchedule:
    def __init__(self, checkpointer: Checkpointer, policy: Policy, engine: EngineParts) -> None:
        self._checkpointer, self._policy, self._engine = checkpointer, policy, engine
        self._position, self._saver = checkpointer.position, checkpointer.saver
        self._best, self._trace, self._say = policy.best, policy.trace, checkpointer.say
        self._comm, self._signals = engine.tracked.comm, engine.signals
        self.updates = changes.Updates(engine.tracked)
        self._departures: dict[str, Departure] = {}
        self._early_looks = 0
        # Whether the run has saved for a stop, and awaits one more step to try.
        self.is_stopping, self._stopped_at = False, ""

    def look_early(self) -> None:
        """The next save points check the variables, so that a refusal doesn't come after hours."""
        self._early_looks = 2

    def left(self, kind: str) -> None:
        """The script has left a "pass" or a "loop"."""
        engine, calls, size = self._engine, self._position.calls, self._checkpointer.rows.size
        # The end of a loop that has run out is saved already.
        keeps = kind == "pass" or bool(self._position.left)
        given = engine.tracked, engine.note_edits, engine.state
        self._departures[kind] = Departure(*given, calls, size, keeps)

    def before_training(self) -> None:
        """The weights that were last evaluated are about to go."""
        best = self._best
        best.is_of_loaded_weights, self._checkpointer.left_with, self._departures = False, None, {}
        if best.is_pending and not self.updates.weights_were_edited():
            best.adopt_newest(self._position.calls)
        self._save_if_best()
        if best.has_evaluated:
            self._say(best.absence())

    def _save_if_best(self) -> None:
        """Every process calls this before the present weights change."""
        if self._best.is_due(self._position.calls, self._comm) and self._make_way(is_best=True):
            self._checkpointer.save(points.in_body(self._position), wait=False, doubt=_FOR_BEST)

    def save_point(self, point: Point, due: bool, doubt: str = "") -> None:
        checkpointer, state, signals = self._checkpointer, self._position, self._signals
        if self.is_stopping:
            if point.kind in ("loop", self._stopped_at):  # no step has come
                self.stop()
            return
        if self._saver.writer.error:
            self._saver.writer.wait()
        if not checkpointer.restorer:  # those that step in each iteration have read their pieces
            checkpointer.unread.read()
        if self._early_looks and state.has_trained:
            self._early_looks -= 1
            if not state.context and point.kind != "loop":
                state.plain_loops.require_none(
                    "run.epochs" if point.kind == "pass" else "run.range"
                )
            checkpointer.variables.require_none_lost(checkpointer.look(is_thorough=False))
        every, is_best = self._policy.options.save_every, self._best.is_due(state.calls, self._comm)
        due |= bool(every and state.steps // every > checkpointer.saved_steps // every)
        if not (due or signals.agreed or checkpointer.is_owed or is_best):
            return
        # The checkpoint holds process 0's record, so it is that one's doubt that counts.
        numbers, doubts = zip(*self._comm.poll("save", (signals.received, doubt)), strict=True)
        signals.agreed = max(signals.agreed, *numbers)
        if doubts[0]:
            self._defer(point, due, doubts[0])
        elif signals.agreed and not state.is_between_phases:
            checkpointer.leaves_no_step = not self._may_try_a_step(point)
            checkpointer.save(point, wait=True)
            self.is_stopping, self._stopped_at = not checkpointer.leaves_no_step, point.kind
            if not self.is_stopping:
                self.stop()
        elif self._trace.is_unproven and not is_best:
            checkpointer.is_owed = True
        elif self._make_way(is_best):
            checkpointer.save(point, wait=False)

    def _may_try_a_step(self, point: Point) -> bool:
        """The script runs on until then, and a resume treats that as it would after a kill."""
        state, lead = self._position, self._position.iterators.lead()
        is_last = state.loops[point.name].over if point.kind == "loop" else False
        is_last |= point.kind == "pass" and bool(lead and lead.index == lead.length)
        return self._trace.wants_a_trial(state.has_trained and not is_last)

    def _make_way(self, is_best: bool) -> bool:
        """Whether a background save can be made now. While the store fails, it is put off.

        The best weights can't be, so they take the place of the save that is held up. With
        keep="all" each checkpoint is wanted, and training waits.
        """
        if self._policy.options.keep == "all" or not self._saver.is_held_up():
            return True
        self._checkpointer.is_owed = True
        if is_best:
            self._saver.abandon()
        return is_best

    def _defer(self, point: Point, due: bool, doubt: str) -> None:
        """The save waits for a sure point. Outside the run's loops none may ever come."""
        is_wanted = due or self._signals.agreed
        if is_wanted and (self._checkpointer.is_owed or point.kind == "pass"):
            self._say(f"a save has to wait, since {doubt}.")
        if self._signals.agreed and not self._position.context and point.kind == "pass":
            self._say("stopped without a save. The same command goes on from the last checkpoint.")
            self._signals.stop()
        if due and point.kind == "loop" and self._make_way(is_best=False):
            self._checkpointer.save(point, wait=False, doubt=doubt)
        self._checkpointer.is_owed |= bool(is_wanted)

    def may_stop_evaluation(self) -> bool:
        """Every process calls this. A script may have swapped other weights in, to score them."""
        state = self._position
        can_return = points.of_evaluation(state) or (
            not state.context and (state.was_left or state.is_between_phases)
        )
        is_sure = can_return and not state.catching_up and not self.updates.weights_were_edited()
        is_sure = self.is_stopping or (is_sure and not state.failed)
        return bool(self._comm.poll("save", bool(is_sure))[0])

    def stop_evaluation(self) -> NoReturn:
        if self.is_stopping:
            pass
        elif point := points.of_evaluation(self._position):
            self._checkpointer.leaves_no_step = True
            self._checkpointer.save(point, wait=True)
        elif self._position.was_left:
            self._save_the_end()
        self.stop()

    def stop(self) -> NoReturn:
        """Every process calls this, once the run is saved."""
        self._say(
            f"stopped by {self._signals.cause} after step {self._position.steps}, and saved in "
            f"{self._checkpointer.directory.store}. Run the same command to go on, "
            f"on any number of processes up to {self._policy.conditions['lanes']}."
        )
        self._signals.stop()

    def save_now(self, point: Point, doubt: str) -> None:
        """For `run.save`. Every process calls this."""
        departure = self._departure(point) if point.saves and not self._position.context else None
        self._checkpointer.save(
            point, True, None, departure.edited() if departure else [], doubt, bool(departure)
        )
        if departure:
            departure.metrics_bytes = self._checkpointer.rows.size
        if not self._signals.is_busy:
            self._signals.obey()

    def flush(self) -> None:
        """Every process calls this before it loads weights. Then the disk has all, the best too."""
        state, best = self._position, self._best
        self._checkpointer.prelude.give_all()
        if not state.context and state.was_left and not best.is_of_loaded_weights:
            with points.tentatively(state):
                self._save_the_end(may_go_on=True)
        self._save_if_best()
        best.is_of_loaded_weights = True
        self._saver.writer.wait()
        self._comm.poll("save")

    def _departure(self, point: Point) -> Departure | None:
        found = self._departures.get(point.kind)
        return found if found and found.calls == self._position.calls else None

    def finish(self) -> None:
        """Every process calls this when the script has ended. It saves if anything is new."""
        state, checkpointer = self._position, self._checkpointer
        has_trained = state.calls != checkpointer.saved_calls
        due = (
            has_trained
            or checkpointer.has_state_changed()
            or state.was_left
            or state.paused_clock is not None
            or self._saver.newest_is_doubted
            or self._best.is_pending
        )
        # The last checkpoint keeps the last weights, and not those that run.load has put in.
        due &= not self._best.is_of_loaded_weights or has_trained
        if self._comm.poll("the end of the script", due)[0]:
            self._save_the_end()
        with state.stopwatch.timing(SAVING), self._signals.saving():
            self._saver.writer.wait()

    def _save_the_end(self, may_go_on: bool = False) -> None:
        state = self._position
        state.failed = any(self._comm.poll("the end of the script", state.failed))
        point, doubt = points.of_end(state)
        departure = self._departure(point)
        # After a signal the same command will come again, and run the code below the loop.
        signalled = self._comm.poll("save", self._signals.received)[0]
        state.has_left_for_now = bool(may_go_on or signalled or self._signals.agreed)
        if departure and state.has_left_for_now and not may_go_on:
            self._engine.state.clear()
            self._engine.state.update(departure.state)

        def save(doubt: str) -> None:
            rows = departure.metrics_bytes if departure else None
            self._checkpointer.save(point, True, rows, doubt=doubt, is_below=True)

        def is_edited() -> bool:
            return any(self._comm.poll("save", bool(departure and departure.edited())))

        with departure.modes() if departure else nullcontext():
            if not doubt and is_edited():
                # A resume needs the objects as they were left, and `export` takes the last ones.
                with departure.undone() if departure else nullcontext():
                    if is_undone := not is_edited():
                        save("")
                if is_undone and state.has_left_for_now:
                    return
                save(_EDITED)
                doubt = _EDITED * (state.was_left and not is_undone)
            else:
                save(doubt)
        if doubt:
            self._say(f"the same command will go on from an earlier checkpoint, since {doubt}.")
