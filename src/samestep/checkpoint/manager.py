"""Looks after a run's folder: resumes from it, decides when to save, and stops on a signal."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from samestep import statuses
from samestep.checkpoint import changes, files, folder, restoring, snapshot
from samestep.checkpoint.best import Best
from samestep.checkpoint.directory import RunDirectory, is_in
from samestep.checkpoint.signals import Signals
from samestep.checkpoint.tensors import Image
from samestep.checkpoint.tracked import Tracked
from samestep.checkpoint.writer import Writer
from samestep.codec import Encoder
from samestep.errors import notice
from samestep.logs.rows import MetricsLogger
from samestep.logs.window import LossWindow
from samestep.loop import Listener, Point, TrainState
from samestep.step.calls import Caller
from samestep.stopwatch import SAVING


@dataclass(frozen=True)
class Policy:
    save_every: int | None
    keep: int | None
    best: Best
    window: LossWindow
    conditions: dict[str, Any]


class CheckpointManager(Listener):
    def __init__(
        self,
        directory: RunDirectory,
        policy: Policy,
        train_state: TrainState,
        tracked: Tracked,
        caller: Caller,
    ) -> None:
        self._path, self._origin, self._named = directory.path, directory.origin, directory.named
        self._policy, self._train_state, self._tracked, self._caller = (
            policy,
            train_state,
            tracked,
            caller,
        )
        self._is_main = caller.transport.rank == 0
        self._image = Image() if self._is_main else None
        self._writer = Writer(directory.path)
        self._restorer: restoring.Restorer | None = None
        self._started_from: Path | None = None
        self._departures: dict[str, changes.Departure] = {}
        self._said: set[str] = set()
        self.state: dict[str, Any] = {}
        self.stopped = False
        self._kept_bytes = 0
        if directory.checkpoint:
            self._resume(directory.checkpoint, caller.assignment.device)
            directory.checkpoint = None
        self.journal = MetricsLogger(directory.path / "metrics.jsonl", self._kept_bytes)
        self._note_saved()
        self._signals = Signals(
            lambda number: setattr(caller, "signal_here", number), self._is_main
        )
        train_state.listener = self

    def _say(self, text: str) -> None:
        if self._is_main and text not in self._said:
            self._said.add(text)
            notice(text)

    def _resume(self, checkpoint: files.Checkpoint, device: torch.device) -> None:
        saved, train_state = checkpoint.state, self._train_state
        restoring.compare(saved["settings"], self._policy.conditions, self._is_main)
        train_state.load_state_dict(saved["clock"])
        self._policy.window.restore(saved)
        self._restorer = restoring.Restorer(checkpoint, self._tracked, device, self._is_main)
        self._restorer.restore_state(self.state)
        if is_in(checkpoint.folder, self._path):
            self._started_from = checkpoint.folder
            self._kept_bytes = saved["metrics_bytes"]
            self._policy.best.record = saved["best"]
        in_pass = train_state.target is not None and train_state.target.kind == "pass"
        hint = " That is in mid-pass, where enumerate and islice count from 0 again."
        self._say(
            f"resuming from {checkpoint.folder}, after step {train_state.steps}.{hint * in_pass}"
        )

    def on_track(self, names: list[str]) -> None:
        for name in names:
            value = self._tracked.objects[name]
            if not snapshot.is_sharded(value):
                snapshot.encode(name, value, self._tracked, Encoder())  # to refuse it now
        Encoder().encode(self.state, "run.state")
        if self._restorer:
            self._restorer.on_track(names, self._train_state.catching_up)

    def log(self, row: dict[str, Any]) -> None:
        if self._train_state.replaying or (self._restorer and self._restorer.awaits_save):
            self.journal.held.append(row)
        else:
            self._take_over()
            self.journal.write(row)

    def set_up(self) -> None:
        if self._restorer:
            self._restorer.keep_settings()

    def caught_up(self, skipped_loops: bool) -> None:
        self.journal.held.clear()  # the file has them from the first time
        self._policy.best.forget_unsaved()
        if self._restorer:
            self._restorer.put_back(self.state, self._train_state.context, expected=skipped_loops)

    def first_step(self) -> None:
        self._signals.training = True
        if self._restorer:
            self._restorer.finish()
            self._restorer = None
        self._take_over()

    def _take_over(self) -> None:
        """Clears away what is newer than the checkpoint, once the resume has been accepted."""
        if self._is_main:
            if self._started_from:
                folder.set_aside_after(self._path, self._started_from)
                self._started_from = None
            self.journal.open()

    def left(self, kind: str) -> None:
        calls, size = self._train_state.calls, self.journal.size
        self._departures[kind] = changes.Departure(self._tracked, calls, size)

    def saved_too_early(self) -> None:
        self._say(
            "run.save() counted this step or epoch as done, but more training follows in it, which "
            "a resume from that checkpoint would leave out. Call it last in the loop's body."
        )

    def resumed_inexactly(self) -> None:
        self._say(
            "this script draws random numbers between steps outside any loop of the run, so the "
            "bits may differ from those of an unbroken run. Loop with run.range."
        )

    def nothing_left(self, name: str, done: int, stopped: bool) -> None:
        how = "it was left early" if stopped else f"all {done} are done"
        self._say(f"the loop {name!r} is already finished: {how}. Ask for more to extend it.")

    def save_point(self, point: Point, due: bool) -> None:
        if self._writer.error:
            self._writer.wait()
        every, steps = self._policy.save_every, self._train_state.steps
        if self._caller.signal_agreed:
            self._stop(point, self._caller.signal_agreed)
        elif (
            due
            or (every and steps // every > self._saved_steps // every)
            or self._policy.best.is_due(self._train_state.calls)
        ):
            self._save(point, wait=False)

    def _stop(self, point: Point, number: int) -> None:
        self._save(point, wait=True)
        self.stopped = True
        self._say(
            f"stopped by {signal.Signals(number).name} after step {self._train_state.steps}, and saved "
            f"in {self._path}. Run the same command to go on, on any number of processes up to "
            f"{self._caller.assignment.lanes}."
        )
        raise SystemExit(statuses.STOPPED)

    def save(self) -> None:
        """`run.save`. Every process calls this."""
        point, target = self._train_state.point_of_call(), self._train_state.target
        if self._restorer and target and point.saves and point[:3] == target[:3]:
            if point.saves == target.saves:  # the call that wrote the checkpoint, once more
                self.caught_up(skipped_loops=True)
                self._restorer.awaits_save, self._restorer.edited_after_loop = False, []
            if point.saves <= target.saves:
                return
        if self._restorer and self._restorer.waiting and not self._train_state.catching_up:
            lacking = ", ".join(map(repr, sorted(self._restorer.waiting)))
            self._say(f"run.save() wrote nothing, since the checkpoint's {lacking} would be lost.")
        departure = (
            self._departure(point) if point.saves and not self._train_state.context else None
        )
        self._save(point, wait=True, edited=departure.edited() if departure else [])
        if departure:
            departure.metrics_bytes = self.journal.size

    def _departure(self, point: Point) -> changes.Departure | None:
        found = self._departures.get(point.kind)
        return found if found and found.calls == self._train_state.calls else None

    def _save(
        self, point: Point, wait: bool, metrics_bytes: int | None = None, edited: Sequence[str] = ()
    ) -> None:
        """Every process calls this. With `wait`, all return only when the disk has it.

        The rows after `metrics_bytes` are those that a resumed script will log again.
        """
        train_state = self._train_state
        on_its_way = train_state.catching_up and train_state.target != Point("none")
        if self._restorer and (self._restorer.waiting or on_its_way):
            return  # the checkpoint that is being restored has more than this one would
        with train_state.stopwatch.timing(SAVING):
            self._start_writing(point, wait, metrics_bytes, edited)
            if wait:
                self._caller.transport.all_gather("save")

    def _start_writing(
        self, point: Point, wait: bool, metrics_bytes: int | None, edited: Sequence[str]
    ) -> None:
        train_state, best = self._train_state, self._policy.best
        self._writer.wait()
        self._tracked.require_equal("save")
        data = snapshot.take(self._tracked, self.state, self._image)
        self._note_saved()
        self._take_over()
        name = folder.next_name(self._path, train_state.steps) if self._is_main else ""
        best.saved(name, train_state.calls)
        if self._image:
            data |= {
                "saved_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                "settings": self._policy.conditions,
                "clock": train_state.state_dict(point),
                "tracked_at": dict(self._tracked.marks),
                "edited_after_loop": list(edited),
                "metrics_bytes": self.journal.size if metrics_bytes is None else metrics_bytes,
                "best": best.record,
                "origin": self._origin,
                **self._policy.window.saved(),
            }
            tensors = self._image.data()
            self._writer.start(lambda: self._write(name, data, tensors), background=not wait)

    def _note_saved(self) -> None:
        self._saved_steps, self._saved_calls = self._train_state.steps, self._train_state.calls
        self._saved_state = changes.fingerprint(self.state, "run.state")

    def _write(self, name: str, data: dict[str, Any], tensors: memoryview) -> None:
        self.journal.sync()
        folder.add(self._path, name, data, tensors)
        if self._policy.keep:
            spared = {self._named, data["best"] and data["best"]["name"]}
            folder.prune(self._path, self._policy.keep, spared)

    def finish(self) -> None:
        """Every process calls this when the script has ended well."""
        train_state = self._train_state
        if self.journal.held:
            self._take_over()
        due = (
            train_state.calls != self._saved_calls
            or changes.fingerprint(self.state, "run.state") != self._saved_state
            or train_state.was_left
            or self._policy.best.is_due(train_state.calls)
        )
        if self._caller.transport.all_gather("the end of the script", due)[0].payload:
            point = train_state.point_of_end()
            if departure := self._departure(point):
                with departure.modes():
                    self._save(point, True, departure.metrics_bytes, departure.edited())
            else:
                self._save(point, wait=True)
        with train_state.stopwatch.timing(SAVING):
            self._writer.wait()

    def close(self) -> None:
        self._train_state.listener = Listener()
        self._signals.restore()
        try:
            self._writer.wait()
        finally:
            self.journal.close()
            self._image = None
