"""Looks after a run's folder. It hears of the script's progress, and leads it to its checkpoint.

`checkpointer.py` has what a checkpoint holds, and `schedule.py` decides when one is due.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from samestep.base.codec import Encoder
from samestep.base.errors import cleaning_up_after
from samestep.checkpoint import snapshot
from samestep.checkpoint.checkpointer import Checkpointer, EngineParts, Policy
from samestep.checkpoint.directory import RunDirectory
from samestep.checkpoint.restoring import Restorer
from samestep.checkpoint.schedule import SaveSchedule
from samestep.checkpoint.small_state import SmallState
from samestep.position import points
from samestep.position.loops import Observer, Point
from samestep.position.state import TrainState
from samestep.state.account import NO_ENTRY, Account


class CheckpointManager(Observer):
    """It owns the run's `position`."""

    saves = True

    def __init__(
        self, directory: RunDirectory, policy: Policy, engine: EngineParts, account: Account
    ) -> None:
        self._directory, self._policy, self._engine = directory, policy, engine
        self._account, self._best, self._trace = account, policy.best, policy.trace
        self._tracked, self._state, self._signals = engine.tracked, engine.state, engine.signals
        self.position = TrainState(policy.conditions["seed"], engine.draws, engine.stopwatch, self)
        self._checkpointer = parts = Checkpointer(directory, policy, engine, account, self.position)
        self.prelude, self.datasets, self.heir = parts.prelude, parts.datasets, parts.heir
        self._form, self._variables, self._files = parts.form, parts.variables, parts.files
        self._hyperparameters, self._rows = parts.hyperparameters, parts.rows
        self.schedule = SaveSchedule(parts, policy, engine)
        self._small_state = SmallState(engine.tracked, engine.state)
        self._counters: dict[Any, Any] = {}
        self._rows_below_the_pass = 0
        signals, comm = engine.signals, engine.tracked.comm
        directory.outage.is_stopping = lambda: bool(signals.received or signals.agreed)
        directory.outage.loss = parts.what_is_unsaved
        signals.install(parts.is_main, policy.options.timeout_s, lambda: comm.calls)
        self._files.watch()

    @property
    def saved_steps(self) -> int:
        return self._checkpointer.saved_steps

    @property
    def _restorer(self) -> Restorer | None:
        return self._checkpointer.restorer

    # What the position asks, and tells.

    def say(self, text: str) -> None:
        self._checkpointer.say(text)

    def form(self) -> int:
        return self._form()

    def small_state(self, any_length: bool) -> Any:
        return {**self._small_state.take(any_length), "counters": self._variables.counters()}

    def rewind(self, small_state: Any) -> None:
        self._small_state.rewind(small_state)
        if small_state and self._restorer and self.position.decides_again:
            with self._form.ignoring_changes():
                self._restorer.put_back_models()
        if small_state:
            self._counters = small_state.get("counters", {})
            self._variables.set_counters(self._counters)

    def enter(self, is_outermost: bool) -> Any:
        with self.prelude.paused():
            if is_outermost:
                self.schedule.look_early()
                self._begin_account()
                self.datasets.look_at(self._account.loaders)
            return self._account.entry()

    def _begin_account(self) -> None:
        anew = not self._variables.are_in_use
        if anew:
            self._files.adopt(self._account.find(io.IOBase))
        self._account.begin(is_resume=self._restorer is not None, anew=anew)

    def variables(self, entry: Any) -> Any:
        self._variables.are_in_use = True
        return self._variables.look(entry or NO_ENTRY, is_thorough=False).entries

    def put_back(self, variables: Any, small_state: Any = None) -> None:
        if variables is None:
            self._variables.arrive()
            self._variables.set_counters(small_state["counters"] if small_state else self._counters)
        else:
            self._variables.put_back(variables)
        if small_state:
            self._small_state.put(small_state)

    def has_begun_again(self) -> bool:
        return self._variables.have_begun_again()

    def busy(self, is_busy: bool) -> None:
        if is_busy and self.position.has_looped:
            self._begin_training()
        if is_busy and not self._signals.is_busy:
            self._tracked.written.begin_loop(self._engine.note_edits)
        if is_busy and not self._account.has_begun:
            self.enter(is_outermost=True)
        self._signals.is_busy = is_busy
        if not is_busy:
            self._signals.obey()

    def left(self, kind: str, entry: Any) -> None:
        self._checkpointer.left_with = self._variables.look(entry or NO_ENTRY, is_thorough=True)
        self.schedule.left(kind)
        self._files.left()

    def save_point(self, point: Point, due: bool, doubt: str = "") -> None:
        self.schedule.save_point(point, due, doubt)

    def take_back_save(self) -> None:
        if self._checkpointer.is_main and self._checkpointer.saver.sure and not self._restorer:
            self._checkpointer.set_aside_sure()
        self._directory.has_newer = True

    # On the way to the checkpoint.

    def on_track(self, names: list[str]) -> None:
        for name in names:
            value = self._tracked.objects[name]
            if not snapshot.is_sharded(value):
                snapshot.encode(name, value, self._tracked, Encoder())  # to refuse it now
            self._hyperparameters.on_track(name)
        Encoder().encode(self._state, "run.state")
        scope = self.position.scope
        self._form.on_track(names, in_first_iteration=bool(scope) and scope[0][1] == 0)
        self.prelude.on_track(names)
        if self._restorer:
            self._directory.mend_constants(self._tracked.parameters())
            with self._form.ignoring_changes():
                self._restorer.on_track(names, self.position.catching_up)

    def _begin_training(self, may_only_look: bool = False) -> None:
        """The script has come to a loop or a step. Nothing in the folder has been touched yet."""
        self.prelude.end(self._hyperparameters.of_optimizers)
        if not may_only_look:
            self._policy.manual_seed.require_used()
            if self._restorer:
                self._restorer.require_unedited()
            self.datasets.require_same()

    def set_up(self, holds_the_point: bool = True) -> None:
        # A script that evaluates calls `run.split` too.
        self._begin_training(may_only_look=self.position.target == Point("split"))
        if self._restorer and holds_the_point:
            self._trace.allows_other_settings |= self._restorer.keep_settings()

    def caught_up(self, skipped_loops: bool, with_variables: bool = True) -> None:
        # The file has them from the first time, but it is cut where a pass was left.
        del self._rows.held[: len(self._rows.held) - self._rows_below_the_pass]
        self._best.forget_unsaved()
        self._files.arrive()
        if self._restorer:
            with self._form.ignoring_changes():
                self._restorer.put_back(self._state, self.position.context, skipped_loops)
                if with_variables:
                    self._variables.arrive()
        self.schedule.updates.note()

    def first_step(self) -> None:
        self._begin_training()
        self._trace.begin(self.position.steps + 1)
        if self.position.catching_up:
            self._files.arrive()
        self._signals.training = True
        self.busy(True)
        if self._restorer:
            if not self._directory.named:
                self._restorer.require_as_the_loop_left()
            with self._form.ignoring_changes():
                self._restorer.finish()
            self._restorer.close()
            self._checkpointer.restorer = None
        with self._form.ignoring_changes():
            self._variables.first_step()
        self._checkpointer.awaits_match = self._trace.is_ahead
        if not self._checkpointer.awaits_match:
            self._checkpointer.claim_folder()

    def after_failure(self) -> None:
        """On its way back to an evaluation, a script may lack a variable of the epoch."""
        state, target = self.position, self.position.target
        is_on_its_way = state.catching_up and state.has_repeated and not self._directory.named
        if (
            self._checkpointer.is_main
            and self._checkpointer.saver.sure
            and is_on_its_way
            and target
            and target.kind == "evaluate"
        ):
            self.say(
                f"the script failed on its way back to {target.describe()}, where the run was "
                "stopped. The same command now goes on from the checkpoint before."
            )
            self._checkpointer.set_aside_sure()
            self._directory.has_newer = True

    # What the run calls.

    @contextmanager
    def training_call(self) -> Iterator[None]:
        """Around step and backward."""
        self.busy(True)
        self._hyperparameters.note_rates()
        self.schedule.before_training()
        with self._form.ignoring_changes():
            yield
            self.schedule.updates.note()
        if self._checkpointer.awaits_match:
            self._engine.settle()
            self._checkpointer.awaits_match = False
            self._checkpointer.claim_folder()
        if self.heir and not self.heir.has_met:
            self._checkpointer.meet_heirs()

    def log(self, row: dict[str, Any] | None) -> None:
        """An heir only takes note, and has None for a row that it can't make."""
        self._best.observe(row or {}, self.position.calls, is_logged=True)
        if self.heir:
            self.heir.note(row)
        if row is None or not self._checkpointer.is_main:
            return
        is_repeat = bool(self._restorer and self._restorer.awaits_save)
        if not (self._restorer or self._directory.has_newer or self._checkpointer.awaits_match):
            self._checkpointer.claim_folder()
        self._rows.add(row, may_be_known=self.position.catching_up or is_repeat)
        if self.position.is_past_the_break and (self.position.target or Point("")).kind == "pass":
            self._rows_below_the_pass += 1

    def save(self) -> None:
        """`run.save`. Every process calls this."""
        if self._signals.has_stopped:
            return  # from a `finally`
        (point, doubt), target = points.of_call(self.position), self.position.target
        if target == Point("none"):  # any other checkpoint has more than this one would
            self.prelude.give_all()
        if self._restorer and target and point.saves and point[:3] == target[:3]:
            if point.saves == target.saves:  # the call that wrote the checkpoint, once more
                self.caught_up(skipped_loops=True, with_variables=bool(self.position.context))
                self._restorer.awaits_save, self._restorer.edited_after_loop = False, []
            if point.saves <= target.saves:
                return
        if self._restorer and self._restorer.waiting and not self.position.catching_up:
            lacking = ", ".join(map(repr, sorted(self._restorer.waiting)))
            self.say(f"run.save() wrote nothing, since the checkpoint's {lacking} would be lost.")
        if self._directory.has_newer:
            self.say("run.save() wrote nothing, since only training replaces newer checkpoints.")
        if doubt:
            self.say(f"a resume will pass over this run.save(), since {doubt}.")
        self.schedule.save_now(point, doubt)

    def finish(self) -> None:
        """Every process calls this when the script has ended without an uncaught error."""
        state = self.position
        self.prelude.stop_watching()
        self._trace.require_no_refusal()
        if state.fault and (state.catching_up or not state.was_left):
            self.after_failure()
            raise state.fault
        if state.failed:
            self.after_failure()
        elif self._restorer:
            self.prelude.finish()
            self._restorer.require_whole()
            if state.has_looped:
                self._restorer.require_no_second_edit()
        if not (state.failed or state.has_looped):
            self._files.write_through()
        self.say(self._best.absence() if state.has_trained else "")
        self.schedule.finish()
        if self._checkpointer.is_main and not (self._directory.has_newer or state.failed):
            self._rows.append_held(state.steps)

    def close(self, error: BaseException | None) -> None:
        self.position.detach()
        self.prelude.close()
        self.schedule.updates.close()
        self._files.close()
        try:
            with cleaning_up_after(error), self._signals.saving():
                self._checkpointer.saver.close(is_stop=self._signals.has_stopped)
            with suppress(OSError):  # it is said if the script comes to need the state
                self._checkpointer.unread.read()
        finally:
            self._signals.restore()
            self._rows.close()
            self._trace.close()
            if self._restorer:
                self._restorer.close()
            self._checkpointer.restorer = None
