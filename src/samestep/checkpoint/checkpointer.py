"""What a checkpoint holds of a run: a resume hands it to the parts, and a save collects it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from samestep.base.errors import SamestepError, notice
from samestep.base.stopwatch import SAVING, Stopwatch
from samestep.checkpoint import changes, contents, folder, format1, restoring, stores
from samestep.checkpoint.best import Best
from samestep.checkpoint.datasets import Datasets
from samestep.checkpoint.directory import RunDirectory, is_in
from samestep.checkpoint.form import Form
from samestep.checkpoint.heir import Heir
from samestep.checkpoint.hyperparameters import Hyperparameters
from samestep.checkpoint.prelude import Prelude
from samestep.checkpoint.saver import Saver
from samestep.checkpoint.script_files import ScriptFiles
from samestep.checkpoint.variables import Variables
from samestep.comm.communicator import Communicator
from samestep.config import Options
from samestep.logs.rows import LossWindow, MetricsLogger
from samestep.position import clock
from samestep.position.loops import Point
from samestep.position.state import TrainState
from samestep.state.account import NO_ENTRY, Account, Look
from samestep.state.draws import Draws
from samestep.state.manual_seed import ManualSeed
from samestep.state.tracked import Tracked
from samestep.trace import rows as trace_rows
from samestep.trace.file import Trace
from samestep.watchdog.signals import Signals


@dataclass(frozen=True)
class Policy:
    options: Options
    best: Best
    window: LossWindow
    # All that the bits depend on, besides the script.
    conditions: dict[str, Any]
    manual_seed: ManualSeed
    trace: Trace
    # Whether any process may be lost, so that each stands by to take the main one's place.
    outlives_losses: bool


@dataclass(frozen=True)
class EngineParts:
    """What checkpoints need of the engine, which they don't import."""

    tracked: Tracked
    state: dict[str, Any]
    signals: Signals
    draws: Draws
    stopwatch: Stopwatch
    # It waits for the last step, and may raise its error.
    settle: Callable[[], None]
    # It looks for what the script has stored in the modules since the last step.
    note_edits: Callable[[], None]
    # It is given the calls and the steps so far.
    trace_weights: Callable[[int, int], None]


class Checkpointer:
    """If the folder has a checkpoint, it begins by taking `position` there.

    `restorer` then has the rest of that checkpoint, until the first step.
    """

    def __init__(
        self,
        directory: RunDirectory,
        policy: Policy,
        engine: EngineParts,
        account: Account,
        position: TrainState,
    ) -> None:
        tracked, options = engine.tracked, policy.options
        self.directory, self.position = directory, position
        self._policy, self._best, self._trace = policy, policy.best, policy.trace
        self._engine, self._comm, self._account = engine, tracked.comm, account
        # Not a method: the parts keep it, and a cycle would keep the models after the run.
        self.say = partial(_say_once, self._comm, set[str]())
        self.form = Form(tracked)
        self.saver = Saver(directory, options.keep, tracked, self.say)
        self.variables = Variables(account, self._comm, self.say)
        self.hyperparameters = Hyperparameters(
            tracked, engine.state, options.hyperparameters, self.say
        )
        saved = directory.checkpoint.state if directory.checkpoint else {}
        self.prelude = Prelude(tracked, saved, self._release)
        self.datasets = Datasets(position, self._trace)
        # At a stop that gives the resume no step to match. It then compares the datasets.
        self.leaves_no_step = False
        self.files = ScriptFiles(directory.path, self._comm, position)
        self.restorer: restoring.Restorer | None = None
        self.unread = restoring.UnreadOptimizers()
        # The variables when the script last left a loop or a pass, until its next step.
        self.left_with: Look | None = None
        # At the last save, a checksum of which variables had changed.
        self._changed = 0
        self.awaits_match = False  # the first step has yet to be compared with the trace
        self.is_owed = False  # a save is waiting for a sure point
        self.saved_steps = self.saved_calls = 0
        kept_bytes = self._resume(directory.checkpoint) if directory.checkpoint else 0
        directory.checkpoint = None
        self.rows = MetricsLogger(directory.path / "metrics.jsonl", kept_bytes, options.tensorboard)
        self.heir: Heir | None = None
        if policy.outlives_losses:
            self.heir = Heir(tracked, directory, self.rows, self._trace)
        self._note_saved()

    @property
    def is_main(self) -> bool:
        return self._comm.rank == 0

    # Resuming.

    def _resume(self, checkpoint: contents.Checkpoint) -> int:
        """It gives how many bytes of metrics.jsonl had been written at the checkpoint."""
        saved, position, kept_bytes = checkpoint.state, self.position, 0
        restoring.require_seed(saved["settings"], self._policy.conditions)
        if "places" in saved["clock"]:
            format1.load(saved["clock"], position)
            saved = format1.loss_window(saved["state"]) | saved
        else:
            clock.load(position, checkpoint.decode(saved["clock"], self._comm.device))
        self._policy.window.restore(saved)
        self.form.renewed.update(saved.get("tracked_anew", ()))
        self.restorer = restoring.Restorer(
            checkpoint, self._engine.tracked, self.hyperparameters, self.prelude, self.say
        )
        self.restorer.restore_state(self._engine.state)
        self.variables.saved = checkpoint.decode(saved.get("variables"), self._comm.device)
        self.unread = self.restorer.unread
        if is_in(checkpoint.folder, self.directory.store):
            self.saver.sure, kept_bytes = checkpoint.folder.name, saved["metrics_bytes"]
            self.saver.stored = self.saver.sure
            self.files.restore(saved.get("files", {}))
            self._best.restore(saved["best"])
            self._best.saved(self.saver.sure, position.calls)
        self._resume_trace(checkpoint)
        self.say(f"resuming from {checkpoint.folder}, after step {position.steps}.")
        if doubt := saved.get("doubt"):
            self.say(f"training from it may give other bits than an unbroken run: {doubt}.")
        return kept_bytes

    def _resume_trace(self, checkpoint: contents.Checkpoint) -> None:
        saved, directory, trace = checkpoint.state, self.directory, self._trace
        is_own = is_in(checkpoint.folder, self.directory.store)
        source = None if is_own else checkpoint.folder.parent.parent / trace_rows.FILE
        source = None if source and stores.is_remote(source) else source
        if not is_own or (directory.named and directory.has_newer):
            trace.go_on_anyway()
        trace.allows_other_settings = self._policy.options.hyperparameters == "script"
        trace.resume(saved["settings"], saved.get("trace"), self.position.calls, source)
        self.datasets.restore(saved.get("datasets", {}))

    def _release(self, names: set[str], is_at_loop: bool) -> None:
        if self.restorer:
            with self.form.ignoring_changes():
                self.restorer.release(names, is_at_loop)

    def claim_folder(self) -> None:
        """Sets aside what is newer than the checkpoint. Only a run that goes on may do this."""
        if self.is_main and self.directory.has_newer:
            self.directory.set_aside_after(self.saver.sure, self.rows.path)
        self.directory.has_newer = False
        if self.is_main:
            self.rows.open(self.position.steps)

    def set_aside_sure(self) -> None:
        """The next start goes on from the checkpoint before the one that it would have taken."""
        assert self.saver.sure
        self.directory.set_aside([self.directory.store / "checkpoints" / self.saver.sure])

    # Saving.

    def look(self, is_thorough: bool) -> Look:
        return self.variables.look(self.position.entry or NO_ENTRY, is_thorough)

    def save(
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
        if self.directory.has_newer or (self.restorer and (self.restorer.waiting or on_its_way)):
            return  # the checkpoint that is being restored has more than this one would
        wait |= self.heir is not None  # or a loss could undo a save that all count on
        write = partial(self._write, point, wait, metrics_bytes, edited, doubt, is_below)
        with position.stopwatch.timing(SAVING), self._engine.signals.saving():
            self._engine.settle()
            refusal = self._comm.attempts.repeat(write, self._undo_of_save())
        if refusal:  # the weights are kept all the same
            raise SamestepError(refusal)
        self.meet_heirs()

    def _undo_of_save(self) -> Callable[[], None]:
        """What takes back a save that a loss has broken off."""
        best, saver = dict(vars(self._best)), self.saver
        before = saver.sure, saver.newest_is_doubted, self.saved_steps, self.is_owed

        def put_back() -> None:
            vars(self._best).update(best)
            saver.sure, saver.newest_is_doubted, self.saved_steps, self.is_owed = before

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
        self._engine.note_edits()
        self.unread.read()
        look = self.left_with if is_below else None
        if self._account.has_begun and not look:
            look = self.look(is_thorough=True)
        self._changed = look.outline() if look and self.heir else 0
        refusal = self.variables.refusal(look)
        doubt = doubt or "a variable of the script couldn't be saved" * bool(refusal)
        own: dict[str, Any] = {"state": self._engine.state, "clock": clock.saved(position, point)}
        own["variables"] = self.variables.to_save(look)
        data = self.saver.copy(own, position.steps, self._policy.conditions["lanes"])
        self._note_saved()
        is_end = is_below or (point.kind == "loop" and position.loops[point.name].over)
        if is_end := is_end and not position.context:
            self._engine.trace_weights(position.calls, position.steps)
        if metrics_bytes is None or not self.restorer:
            self.claim_folder()
        best.saved(name := self.saver.next_name(position.steps), position.calls)
        self.is_owed = self.is_owed if doubt else position.is_between_phases
        data |= {
            "settings": self._policy.conditions,
            "tracked_anew": sorted(self.form.renewed),
            **self.hyperparameters.saved(),
            "prelude": self.prelude.note,
            "takes_manual_seed": self._policy.manual_seed.counts,
            "edited_after_loop": list(edited),
            "metrics_bytes": self.rows.size if metrics_bytes is None else metrics_bytes,
            "files": self.files.saved(as_left=metrics_bytes is not None),
            "best": best.record,
            "doubt": doubt,
            "trace": self._trace.seal,
            "datasets": self.datasets.saved(is_end or self.leaves_no_step) if self.is_main else {},
            **self._policy.window.saved(),
        }
        self.saver.write(name, data, self.rows, wait or bool(refusal))
        if wait or refusal:
            self._comm.all_gather("save")
        return refusal

    def _note_saved(self) -> None:
        self.saved_steps, self.saved_calls = self.position.steps, self.position.calls
        self._saved_state = changes.fingerprint(self._engine.state, "run.state")

    def has_state_changed(self) -> bool:
        """Whether `run.state` differs from what was last saved."""
        return changes.fingerprint(self._engine.state, "run.state") != self._saved_state

    def meet_heirs(self) -> None:
        """Every process calls this."""
        has_trained = self._account.has_begun and self.position.has_trained
        if self.heir and has_trained and not self.awaits_match:
            self.heir.meet([self._account.fingerprint(), self.files.names(), self._changed])
            self._engine.draws.has_branched = False

    def what_is_unsaved(self) -> str:
        """What an end without another save would lose."""
        steps, stored = self.position.steps, self.saver.stored
        kept = folder.order(self.directory.store / stored)[0] if stored else None
        if kept is None:
            return f"The store has no checkpoint, so all {steps:,} steps are lost. "
        lost = f"steps {kept + 1:,} to {steps:,} are" if steps > kept else "no step is"
        return f"The store's newest checkpoint is of step {kept:,}, so {lost} lost. "


def _say_once(comm: Communicator, said: set[str], text: str) -> None:
    if text and text not in said:
        said.add(text)
        if comm.rank == 0:
            notice(text)
