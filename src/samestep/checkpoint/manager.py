"""Looks after a run's folder: resumes from it, decides when to save, and stops on a signal."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from samestep.base.codec import Encoder
from samestep.base.errors import SamestepError, cleaning_up_after, notice
from samestep.base.stopwatch import SAVING, Stopwatch
from samestep.checkpoint import changes, contents, folder, format1, restoring, snapshot, stores
from samestep.checkpoint.best import Best
from samestep.checkpoint.changes import Form
from samestep.checkpoint.departure import Departure
from samestep.checkpoint.directory import RunDirectory, is_in
from samestep.checkpoint.heir import Heir
from samestep.checkpoint.hyperparameters import Hyperparameters
from samestep.checkpoint.prelude import Prelude
from samestep.checkpoint.saver import Saver
from samestep.checkpoint.script_files import ScriptFiles
from samestep.checkpoint.small_state import SmallState
from samestep.checkpoint.variables import Variables
from samestep.comm.communicator import Communicator
from samestep.config import Options
from samestep.data.recognizer import Recognizer
from samestep.logs.rows import LossWindow, MetricsLogger
from samestep.position import clock, points
from samestep.position.loader import source_of
from samestep.position.loops import Observer, Point
from samestep.position.state import TrainState
from samestep.state.account import NO_ENTRY, Account, Look
from samestep.state.draws import Draws
from samestep.state.manual_seed import ManualSeed
from samestep.state.tracked import Tracked
from samestep.trace import rows as trace_rows
from samestep.trace.file import Trace
from samestep.watchdog.signals import Signals

_FOR_BEST = "it was written in the middle of the loop's body, to keep the best weights"
_EDITED = "the script had changed it below the loop"


@dataclass(frozen=True)
class Policy:
    options: Options
    best: Best
    window: LossWindow
    # All that the bits depend on, besides the script.
    conditions: dict[str, Any]
    manual_seed: ManualSeed
    trace: Trace
    # It is given the calls and the steps so far.
    trace_weights: Callable[[int, int], None]


class CheckpointManager(Observer):
    """It owns the run's `position`. `settle` waits for the last step, and may raise its error.

    `note_edits` looks for what the script has stored in the modules since.
    """

    saves = True

    def __init__(
        self,
        directory: RunDirectory,
        policy: Policy,
        tracked: Tracked,
        state: dict[str, Any],
        account: Account,
        signals: Signals,
        draws: Draws,
        stopwatch: Stopwatch,
        settle: Callable[[], None],
        note_edits: Callable[[], None],
        is_mirrored: bool,
    ) -> None:
        self._directory, self._path, options = directory, directory.store, policy.options
        self._policy, self._best = policy, policy.best
        self._tracked, self._comm = tracked, tracked.comm
        self._state, self._signals = state, signals
        self._settle, self._note_edits = settle, note_edits
        self.position = TrainState(policy.conditions["seed"], draws, stopwatch, self)
        self._say = partial(_say_once, self._comm, set[str]())
        # Where any process may be lost, each stands by to take the main one's place.
        self._heir, self._draws = Heir(self._comm) if is_mirrored else None, draws
        # At the last save, a checksum of which variables had changed.
        self._changed = 0
        self._form, self._updates = Form(tracked), changes.Updates(tracked)
        self._saver = Saver(directory, options.keep, tracked, self._say)
        self._small_state = SmallState(tracked, state)
        self._account, self._variables = account, Variables(account, self._comm, self._say)
        # The variables when the script last left a loop or a pass, until its next step.
        self._left_with: Look | None = None
        self._looks_early, self._counters = 0, dict[Any, Any]()
        self._hyperparameters = Hyperparameters(tracked, state, options.hyperparameters, self._say)
        saved = directory.checkpoint.state if directory.checkpoint else {}
        self.prelude = Prelude(tracked, saved, self._release)
        self._restorer: restoring.Restorer | None = None
        self._unread = restoring.UnreadOptimizers()
        self._departures: dict[str, Departure] = {}
        self._rows_below_the_pass = 0
        # By loader; and what the checkpoint has for them, until the first loop.
        self._trace, self._datasets = policy.trace, dict[str, Recognizer]()
        self._saved_datasets: dict[str, Any] | None = {}
        # Whether the run has saved for a stop, and awaits one more step to try.
        self.is_stopping, self._stopped_at = False, ""
        self._awaits_match = False
        self._is_owed = False  # a save is waiting for a sure point
        self._files = ScriptFiles(directory.path, self._comm, self.position)
        kept_bytes = self._resume(directory.checkpoint) if directory.checkpoint else 0
        directory.checkpoint = None
        rows = directory.path / "metrics.jsonl"
        self._rows = MetricsLogger(rows, kept_bytes, options.tensorboard)
        self.saved_steps = 0
        self._note_saved()
        directory.outage.is_stopping = lambda: bool(signals.received or signals.agreed)
        directory.outage.loss = self._loss
        signals.install(self.is_main, options.timeout_s, lambda: self._comm.calls)
        self._files.watch()

    @property
    def is_main(self) -> bool:
        return self._comm.rank == 0

    # What the position asks, and tells.

    def say(self, text: str) -> None:
        self._say(text)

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
                self._looks_early = 2
                self._begin_account()
                self._look_at_datasets()
            return self._account.entry()

    def _look_at_datasets(self) -> None:
        saved, self._saved_datasets = self._saved_datasets, None
        if saved is not None and self._trace.compares and not self.position.has_trained:
            loaders = self._account.loaders.items()
            self._datasets = {k: Recognizer(source_of(v), saved.get(k)) for k, v in loaders}

    def require_same_data(self) -> None:
        self._trace.require_no_refusal()
        for name, each in self._datasets.items():
            if each.has_changed:
                each.has_changed = False
                self._trace.found_other_data(self.position.steps, name)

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
            self._tracked.written.begin_loop(self._note_edits)
        if is_busy and not self._account.has_begun:
            self.enter(is_outermost=True)
        self._signals.is_busy = is_busy
        if not is_busy:
            self._signals.obey()

    def left(self, kind: str, entry: Any) -> None:
        calls, size = self.position.calls, self._rows.size
        self._left_with = self._variables.look(entry or NO_ENTRY, is_thorough=True)
        # The end of a loop that has run out is saved already.
        keeps = kind == "pass" or bool(self.position.left)
        given = self._tracked, self._note_edits, self._state
        self._departures[kind] = Departure(*given, calls, size, keeps)
        self._files.left()

    # Resuming.

    def _resume(self, checkpoint: contents.Checkpoint) -> int:
        """It gives how many bytes of metrics.jsonl had been written at the checkpoint."""
        saved, position, kept_bytes = checkpoint.state, self.position, 0
        restoring.require_seed(saved["settings"], self._policy.conditions)
        if "places" in saved["clock"]:
            format1.load(saved["clock"], position)
            saved = format1.recipe_s_window(saved["state"]) | saved
        else:
            clock.load(position, checkpoint.decode(saved["clock"], self._comm.device))
        self._policy.window.restore(saved)
        self._form.renewed.update(saved.get("tracked_anew", ()))
        self._restorer = restoring.Restorer(
            checkpoint, self._tracked, self._hyperparameters, self.prelude, self._say
        )
        self._restorer.restore_state(self._state)
        self._variables.saved = checkpoint.decode(saved.get("variables"), self._comm.device)
        self._unread = self._restorer.unread
        if is_in(checkpoint.folder, self._path):
            self._saver.sure, kept_bytes = checkpoint.folder.name, saved["metrics_bytes"]
            self._saver.stored = self._saver.sure
            self._files.restore(saved.get("files", {}))
            self._best.restore(saved["best"])
            self._best.saved(self._saver.sure, position.calls)
        self._resume_trace(checkpoint)
        self.say(f"resuming from {checkpoint.folder}, after step {position.steps}.")
        if doubt := saved.get("doubt"):
            self.say(f"training from it may give other bits than an unbroken run: {doubt}.")
        return kept_bytes

    def _resume_trace(self, checkpoint: contents.Checkpoint) -> None:
        saved, directory, trace = checkpoint.state, self._directory, self._trace
        is_own = is_in(checkpoint.folder, self._path)
        source = None if is_own else checkpoint.folder.parent.parent / trace_rows.FILE
        source = None if source and stores.is_remote(source) else source
        if not is_own or (directory.named and directory.has_newer):
            trace.go_on_anyway()
        trace.allows_other_settings = self._policy.options.hyperparameters == "script"
        trace.resume(saved["settings"], saved.get("trace"), self.position.calls, source)
        self._saved_datasets = saved.get("datasets", {})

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

    def _release(self, names: set[str], is_at_loop: bool) -> None:
        if self._restorer:
            with self._form.ignoring_changes():
                self._restorer.release(names, is_at_loop)

    def _begin_training(self, may_only_look: bool = False) -> None:
        """The script has come to a loop or a step. Nothing in the folder has been touched yet."""
        self.prelude.end(self._hyperparameters.of_optimizers)
        if not may_only_look:
            self._policy.manual_seed.require_used()
            if self._restorer:
                self._restorer.require_unedited()
            self.require_same_data()

    def log(self, row: dict[str, Any] | None) -> None:
        """An heir only takes note, and has None for a row that it can't make."""
        self._best.observe(row or {}, self.position.calls, is_logged=True)
        if self._heir:
            self._heir.note(row)
        if row is None or not self.is_main:
            return
        is_repeat = bool(self._restorer and self._restorer.awaits_save)
        if not (self._restorer or self._directory.has_newer or self._awaits_match):
            self._take_over()
        self._rows.add(row, may_be_known=self.position.catching_up or is_repeat)
        if self.position.is_past_the_break and (self.position.target or Point("")).kind == "pass":
            self._rows_below_the_pass += 1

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
        self._updates.note()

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
            self._restorer = None
        with self._form.ignoring_changes():
            self._variables.first_step()
        self._awaits_match = self._trace.is_ahead
        if not self._awaits_match:
            self._take_over()

    def _take_over(self) -> None:
        """Sets aside what is newer than the checkpoint. Only a run that goes on may do this."""
        if self.is_main and self._directory.has_newer:
            self._directory.set_aside_after(self._saver.sure, self._rows.path)
        self._directory.has_newer = False
        if self.is_main:
            self._rows.open(self.position.steps)

    def after_failure(self) -> None:
        """On its way back to an evaluation, a script may lack a variable of the epoch."""
        state, target = self.position, self.position.target
        is_on_its_way = state.catching_up and state.has_repeated and not self._directory.named
        if (
            self.is_main
            and self._saver.sure
            and is_on_its_way
            and target
            and target.kind == "evaluate"
        ):
            self.say(
                f"the script failed on its way back to {target.describe()}, where the run was "
                "stopped. The same command now goes on from the checkpoint before."
            )
            self._directory.set_aside([self._path / "checkpoints" / self._saver.sure])
            self._directory.has_newer = True

    # After the loss of the main process.

    def _meet_heirs(self, heir: Heir) -> None:
        if self._account.has_begun and self.position.has_trained and not self._awaits_match:
            signs = [self._account.fingerprint(), self._files.names(), self._changed]
            heir.meet(lambda: self._rows.size, signs)
            self._draws.has_branched = False

    def shut_out_the_main_process(self) -> None:
        self._directory.shut_out([self._rows.path.name, self._trace.path.name])

    def inherit(self) -> str:
        """This process has become the main one. It says why, if it can't do all that one did."""
        assert self._heir
        if stores.is_remote(self._path):
            return "the main process held the store's lease"
        if not self._heir.has_met or self._trace.is_ahead:
            return "the main process was lost before another stood by for it"
        if self._tracked.written.needs_the_main_process or not self._heir.is_alike:
            return "the main process had variables or files of its own"
        self.shut_out_the_main_process()
        if not (left := self._heir.what_is_left(self._rows.path)) or not self._trace.inherit():
            return "the main process hadn't written all of its rows"
        self._directory.inherit(self.position.steps)
        self._rows.inherit(*left, self.position.steps)
        return ""

    # Saving.

    @contextmanager
    def training_call(self) -> Iterator[None]:
        """Around step and backward, where the weights that were last evaluated are about to go."""
        state, best = self.position, self._best
        self.busy(True)
        self._hyperparameters.note_rates()
        best.is_of_loaded_weights, self._left_with, self._departures = False, None, {}
        if best.is_pending and not self._updates.weights_were_edited():
            best.adopt_newest(state.calls)
        self._save_if_best()
        if best.has_evaluated:
            self.say(best.absence())
        with self._form.ignoring_changes():
            yield
            self._updates.note()
        if self._awaits_match:
            self._settle()
            self._awaits_match = False
            self._take_over()
        if self._heir and not self._heir.has_met:
            self._meet_heirs(self._heir)

    def _save_if_best(self) -> None:
        """Every process calls this before the present weights change."""
        if self._best.is_due(self.position.calls, self._comm) and self._make_way(is_best=True):
            self._save(points.in_body(self.position), wait=False, doubt=_FOR_BEST)

    def save_point(self, point: Point, due: bool, doubt: str = "") -> None:
        if self.is_stopping:
            if point.kind in ("loop", self._stopped_at):  # no step has come
                self.stop()
            return
        if self._saver.writer.error:
            self._saver.writer.wait()
        if not self._restorer:  # those that step in each iteration have read their pieces
            self._unread.read()
        state, signals = self.position, self._signals
        if self._looks_early and state.has_trained:  # so that a refusal doesn't come after hours
            self._looks_early -= 1
            if not state.context and point.kind != "loop":
                state.plain_loops.require_none(
                    "run.epochs" if point.kind == "pass" else "run.range"
                )
            self._variables.require_none_lost(self._look(is_thorough=False))
        every, is_best = self._policy.options.save_every, self._best.is_due(state.calls, self._comm)
        due |= bool(every and state.steps // every > self.saved_steps // every)
        if not (due or signals.agreed or self._is_owed or is_best):
            return
        # The checkpoint holds process 0's record, so it is that one's doubt that counts.
        numbers, doubts = zip(*self._comm.poll("save", (signals.received, doubt)), strict=True)
        signals.agreed = max(signals.agreed, *numbers)
        if doubts[0]:
            self._defer(point, due, doubts[0])
        elif signals.agreed and not state.is_between_phases:
            self._save(point, wait=True)
            self.is_stopping, self._stopped_at = self._may_try_a_step(point), point.kind
            if not self.is_stopping:
                self.stop()
        elif self._trace.is_unproven and not is_best:
            self._is_owed = True
        elif self._make_way(is_best):
            self._save(point, wait=False)

    def _may_try_a_step(self, point: Point) -> bool:
        """The script runs on until then, and a resume treats that as it would after a kill."""
        state, lead = self.position, self.position.iterators.lead()
        is_last = state.loops[point.name].over if point.kind == "loop" else False
        is_last |= point.kind == "pass" and bool(lead and lead.index == lead.length)
        return self._trace.wants_a_trial(state.has_trained and not is_last)

    def _look(self, is_thorough: bool) -> Look:
        return self._variables.look(self.position.entry or NO_ENTRY, is_thorough)

    def _make_way(self, is_best: bool) -> bool:
        """Whether a background save can be made now. While the store fails, it is put off.

        The best weights can't be, so they take the place of the save that is held up. With
        keep="all" each checkpoint is wanted, and training waits.
        """
        if self._policy.options.keep == "all" or not self._saver.is_held_up():
            return True
        self._is_owed = True
        if is_best:
            self._saver.abandon()
        return is_best

    def _loss(self) -> str:
        """What an end without another save would lose."""
        steps, stored = self.position.steps, self._saver.stored
        kept = folder.order(self._path / stored)[0] if stored else None
        if kept is None:
            return f"The store has no checkpoint, so all {steps:,} steps are lost. "
        lost = f"steps {kept + 1:,} to {steps:,} are" if steps > kept else "no step is"
        return f"The store's newest checkpoint is of step {kept:,}, so {lost} lost. "

    def _defer(self, point: Point, due: bool, doubt: str) -> None:
        """The save waits for a sure point. Outside the run's loops none may ever come."""
        is_wanted = due or self._signals.agreed
        if is_wanted and (self._is_owed or point.kind == "pass"):
            self.say(f"a save has to wait, since {doubt}.")
        if self._signals.agreed and not self.position.context and point.kind == "pass":
            self.say("stopped without a save. The same command goes on from the last checkpoint.")
            self._signals.stop()
        if due and point.kind == "loop" and self._make_way(is_best=False):
            self._save(point, wait=False, doubt=doubt)
        self._is_owed |= bool(is_wanted)

    def may_stop_evaluation(self) -> bool:
        """Every process calls this. A script may have swapped other weights in, to score them."""
        state = self.position
        can_return = points.of_evaluation(state) or (
            not state.context and (state.was_left or state.is_between_phases)
        )
        is_sure = can_return and not state.catching_up and not self._updates.weights_were_edited()
        is_sure = self.is_stopping or (is_sure and not state.failed)
        return bool(self._comm.poll("save", bool(is_sure))[0])

    def stop_evaluation(self) -> NoReturn:
        if self.is_stopping:
            pass
        elif point := points.of_evaluation(self.position):
            self._save(point, wait=True)
        elif self.position.was_left:
            self._save_the_end()
        self.stop()

    def stop(self) -> NoReturn:
        """Every process calls this, once the run is saved."""
        self.say(
            f"stopped by {self._signals.cause} after step "
            f"{self.position.steps}, and saved in {self._path}. Run the same command to go on, "
            f"on any number of processes up to {self._policy.conditions['lanes']}."
        )
        self._signals.stop()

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
        departure = self._departure(point) if point.saves and not self.position.context else None
        self._save(
            point, True, None, departure.edited() if departure else [], doubt, bool(departure)
        )
        if departure:
            departure.metrics_bytes = self._rows.size
        if not self._signals.is_busy:
            self._signals.obey()

    def take_back_save(self) -> None:
        if self.is_main and self._saver.sure and not self._restorer:
            self._directory.set_aside([self._path / "checkpoints" / self._saver.sure])
        self._directory.has_newer = True

    def flush(self) -> None:
        """Every process calls this before it loads weights. Then the disk has all, the best too."""
        state, best = self.position, self._best
        self.prelude.give_all()
        if not state.context and state.was_left and not best.is_of_loaded_weights:
            with points.tentatively(state):
                self._save_the_end(may_go_on=True)
        self._save_if_best()
        best.is_of_loaded_weights = True
        self._saver.writer.wait()
        self._comm.poll("save")

    def _departure(self, point: Point) -> Departure | None:
        found = self._departures.get(point.kind)
        return found if found and found.calls == self.position.calls else None

    def _save(
        self,
        point: Point,
        wait: bool,
        metrics_bytes: int | None = None,
        edited: Sequence[str] = (),
        doubt: str = "",
        is_below: bool = False,
    ) -> None:
        """Every process calls this. With `wait`, all return only when the disk has it.

        The rows after `metrics_bytes` are those that a resumed script will log again. If it
        `is_below` the loop, the variables are saved as the loop left them.
        """
        position = self.position
        on_its_way = position.catching_up and position.target != Point("none")
        if self._directory.has_newer or (self._restorer and (self._restorer.waiting or on_its_way)):
            return  # the checkpoint that is being restored has more than this one would
        wait |= self._heir is not None  # or a loss could undo a save that all count on
        write = partial(self._write, point, wait, metrics_bytes, edited, doubt, is_below)
        with position.stopwatch.timing(SAVING), self._signals.saving():
            self._settle()
            refusal = self._comm.attempts.repeat(write, self._as_it_is())
        if refusal:  # the weights are kept all the same
            raise SamestepError(refusal)
        if self._heir:
            self._meet_heirs(self._heir)

    def _as_it_is(self) -> Callable[[], None]:
        """What takes back a save that a loss has broken off."""
        best, saver = dict(vars(self._best)), self._saver
        before = saver.sure, saver.newest_is_doubted, self.saved_steps, self._is_owed

        def put_back() -> None:
            vars(self._best).update(best)
            saver.sure, saver.newest_is_doubted, self.saved_steps, self._is_owed = before

        return put_back

    def _write(
        self,
        point: Point,
        wait: bool,
        metrics_bytes: int | None,
        edited: Sequence[str],
        doubt: str,
        is_below: bool,
    ) -> str:
        """It gives the refusal, if a variable couldn't be saved."""
        position, best = self.position, self._best
        self._trace.require_no_refusal()
        self._note_edits()
        self._unread.read()
        look = self._left_with if is_below else None
        if self._account.has_begun and not look:
            look = self._look(is_thorough=True)
        self._changed = look.outline() if look and self._heir else 0
        refusal = self._variables.refusal(look)
        doubt = doubt or "a variable of the script couldn't be saved" * bool(refusal)
        own: dict[str, Any] = {"state": self._state, "clock": clock.saved(position, point)}
        own["variables"] = self._variables.to_save(look)
        data = self._saver.copy(own, position.steps, self._policy.conditions["lanes"])
        self._note_saved()
        is_end = is_below or (point.kind == "loop" and position.loops[point.name].over)
        if is_end := is_end and not position.context:
            self._policy.trace_weights(position.calls, position.steps)
        if metrics_bytes is None or not self._restorer:
            self._take_over()
        best.saved(name := self._saver.next_name(position.steps), position.calls)
        self._is_owed = self._is_owed if doubt else position.is_between_phases
        data |= {
            "settings": self._policy.conditions,
            "tracked_anew": sorted(self._form.renewed),
            **self._hyperparameters.saved(),
            "prelude": self.prelude.note,
            "takes_manual_seed": self._policy.manual_seed.counts,
            "edited_after_loop": list(edited),
            "metrics_bytes": self._rows.size if metrics_bytes is None else metrics_bytes,
            "files": self._files.saved(as_left=metrics_bytes is not None),
            "best": best.record,
            "doubt": doubt,
            "trace": self._trace.seal,
            "datasets": self._datasets_to_save(is_end),
            **self._policy.window.saved(),
        }
        self._saver.write(name, data, self._rows, wait or bool(refusal))
        if wait or refusal:
            self._comm.all_gather("save")
        return refusal

    def _datasets_to_save(self, is_end: bool) -> dict[str, Any]:
        places = self.position.iterators.places
        trained = (k for k in self._datasets if self.is_main and places[k].passes)
        return {name: self._datasets[name].saved(is_end) for name in trained}

    def _note_saved(self) -> None:
        self.saved_steps, self._saved_calls = self.position.steps, self.position.calls
        self._saved_state = changes.fingerprint(self._state, "run.state")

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
        due = (
            state.calls != self._saved_calls
            or changes.fingerprint(self._state, "run.state") != self._saved_state
            or state.was_left
            or state.paused_clock is not None
            or self._saver.newest_is_doubted
            or self._best.is_pending
        )
        # The last checkpoint keeps the last weights, and not those that run.load has put in.
        due &= not self._best.is_of_loaded_weights or state.calls != self._saved_calls
        if self._comm.poll("the end of the script", due)[0]:
            self._save_the_end()
        with state.stopwatch.timing(SAVING), self._signals.saving():
            self._saver.writer.wait()
        if self.is_main and not (self._directory.has_newer or state.failed):
            self._rows.append_held(state.steps)

    def _save_the_end(self, may_go_on: bool = False) -> None:
        state = self.position
        state.failed = any(self._comm.poll("the end of the script", state.failed))
        point, doubt = points.of_end(state)
        departure = self._departure(point)
        # After a signal the same command will come again, and run the code below the loop.
        signalled = self._comm.poll("save", self._signals.received)[0]
        state.has_left_for_now = bool(may_go_on or signalled or self._signals.agreed)
        if departure and state.has_left_for_now and not may_go_on:
            self._state.clear()
            self._state.update(departure.state)

        def save(doubt: str) -> None:
            rows = departure.metrics_bytes if departure else None
            self._save(point, True, rows, doubt=doubt, is_below=True)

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
            self.say(f"the same command will go on from an earlier checkpoint, since {doubt}.")

    def close(self, error: BaseException | None) -> None:
        self.position.detach()
        self.prelude.close()
        self._updates.close()
        self._files.close()
        try:
            with cleaning_up_after(error), self._signals.saving():
                self._saver.close(is_stop=self._signals.has_stopped)
            with suppress(OSError):  # it is said if the script comes to need the state
                self._unread.read()
        finally:
            self._signals.restore()
            self._rows.close()
            self._trace.close()
            if self._restorer:
                self._restorer.close()
            self._restorer = None


def _say_once(comm: Communicator, said: set[str], text: str) -> None:
    if text and text not in said:
        said.add(text)
        if comm.rank == 0:
            notice(text)
