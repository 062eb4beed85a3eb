"""Looks after a run's folder: resumes from it, decides when to save, and stops on a signal."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from samestep import statuses
from samestep.checkpoint import changes, files, folder, restoring, snapshot
from samestep.checkpoint.best import Best
from samestep.checkpoint.directory import RunDirectory, is_in
from samestep.checkpoint.folder import Writer
from samestep.checkpoint.signals import Signals
from samestep.checkpoint.snapshot import Image
from samestep.checkpoint.tracked import Tracked
from samestep.codec import Encoder
from samestep.config import Options
from samestep.errors import notice
from samestep.logs.rows import LossWindow, MetricsLogger
from samestep.loop.draws import Draws
from samestep.loop.loops import Observer, Point
from samestep.loop.state import TrainState
from samestep.stopwatch import SAVING, Stopwatch


@dataclass(frozen=True)
class Policy:
    options: Options
    best: Best
    window: LossWindow
    # All that the bits depend on, besides the script.
    conditions: dict[str, Any]


class CheckpointManager(Observer):
    """It owns the run's `train_state`. `settle` raises what the last step has yet to raise."""

    def __init__(
        self,
        directory: RunDirectory,
        policy: Policy,
        tracked: Tracked,
        state: dict[str, Any],
        signals: Signals,
        draws: Draws,
        stopwatch: Stopwatch,
        settle: Callable[[], None],
    ) -> None:
        self._path, self._origin, self._named = directory.path, directory.origin, directory.named
        self._policy, self._tracked, self._comm = policy, tracked, tracked.comm
        self._state, self._signals, self._settle = state, signals, settle
        self.train_state = TrainState(policy.conditions["seed"], draws, stopwatch, self)
        self._is_main = self._comm.rank == 0
        self._image = Image() if self._is_main else None
        self._writer = Writer(directory.path)
        self._restorer: restoring.Restorer | None = None
        self._started_from: Path | None = None
        self._departures: dict[str, changes.Departure] = {}
        self._said: set[str] = set()
        self.stopped = False
        self._kept_bytes = 0
        if directory.checkpoint:
            self._resume(directory.checkpoint, self._comm.device)
            directory.checkpoint = None
        rows = directory.path / "metrics.jsonl"
        self._rows = MetricsLogger(rows, self._kept_bytes, policy.options.tensorboard)
        self._note_saved()
        signals.install(speak=self._is_main)

    def _say(self, text: str) -> None:
        if self._is_main and text not in self._said:
            self._said.add(text)
            notice(text)

    def _resume(self, checkpoint: files.Checkpoint, device: torch.device) -> None:
        saved, train_state = checkpoint.state, self.train_state
        restoring.compare(saved["settings"], self._policy.conditions, self._is_main)
        train_state.load_state_dict(saved["clock"])
        self._policy.window.restore(saved)
        self._restorer = restoring.Restorer(checkpoint, self._tracked, device, self._is_main)
        self._restorer.restore_state(self._state)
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
        Encoder().encode(self._state, "run.state")
        if self._restorer:
            self._restorer.on_track(names, self.train_state.catching_up)

    def log(self, row: dict[str, Any]) -> None:
        if self.train_state.replaying or (self._restorer and self._restorer.awaits_save):
            self._rows.held.append(row)
        else:
            self._take_over()
            self._rows.write(row)

    def set_up(self) -> None:
        if self._restorer:
            self._restorer.keep_settings()

    def caught_up(self, skipped_loops: bool) -> None:
        self._rows.held.clear()  # the file has them from the first time
        self._policy.best.forget_unsaved()
        if self._restorer:
            self._restorer.put_back(self._state, self.train_state.context, expected=skipped_loops)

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
            self._rows.open(self.train_state.steps)

    def left(self, kind: str) -> None:
        calls, size = self.train_state.calls, self._rows.size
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
        every, steps = self._policy.options.save_every, self.train_state.steps
        if self._signals.agreed:
            self._stop(point, self._signals.agreed)
        elif (
            due
            or (every and steps // every > self._saved_steps // every)
            or self._policy.best.is_due(self.train_state.calls)
        ):
            self._save(point, wait=False)

    def _stop(self, point: Point, number: int) -> None:
        self._save(point, wait=True)
        self.stopped = True
        self._say(
            f"stopped by {signal.Signals(number).name} after step {self.train_state.steps}, "
            f"and saved in {self._path}. Run the same command to go on, on any number of "
            f"processes up to {self._policy.conditions['lanes']}."
        )
        raise SystemExit(statuses.STOPPED)

    def save(self) -> None:
        """`run.save`. Every process calls this."""
        point, target = self.train_state.point_of_call(), self.train_state.target
        if self._restorer and target and point.saves and point[:3] == target[:3]:
            if point.saves == target.saves:  # the call that wrote the checkpoint, once more
                self.caught_up(skipped_loops=True)
                self._restorer.awaits_save, self._restorer.edited_after_loop = False, []
            if point.saves <= target.saves:
                return
        if self._restorer and self._restorer.waiting and not self.train_state.catching_up:
            lacking = ", ".join(map(repr, sorted(self._restorer.waiting)))
            self._say(f"run.save() wrote nothing, since the checkpoint's {lacking} would be lost.")
        departure = self._departure(point) if point.saves and not self.train_state.context else None
        self._save(point, wait=True, edited=departure.edited() if departure else [])
        if departure:
            departure.metrics_bytes = self._rows.size

    def _departure(self, point: Point) -> changes.Departure | None:
        found = self._departures.get(point.kind)
        return found if found and found.calls == self.train_state.calls else None

    def _save(
        self, point: Point, wait: bool, metrics_bytes: int | None = None, edited: Sequence[str] = ()
    ) -> None:
        """Every process calls this. With `wait`, all return only when the disk has it.

        The rows after `metrics_bytes` are those that a resumed script will log again.
        """
        train_state = self.train_state
        on_its_way = train_state.catching_up and train_state.target != Point("none")
        if self._restorer and (self._restorer.waiting or on_its_way):
            return  # the checkpoint that is being restored has more than this one would
        with train_state.stopwatch.timing(SAVING):
            self._start_writing(point, wait, metrics_bytes, edited)
            if wait:
                self._comm.all_gather("save")

    def _start_writing(
        self, point: Point, wait: bool, metrics_bytes: int | None, edited: Sequence[str]
    ) -> None:
        train_state, best = self.train_state, self._policy.best
        self._settle()
        self._writer.wait()
        self._tracked.require_equal("save", train_state.steps)
        data = snapshot.take(self._tracked, self._state, self._image)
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
                "metrics_bytes": self._rows.size if metrics_bytes is None else metrics_bytes,
                "best": best.record,
                "origin": self._origin,
                **self._policy.window.saved(),
            }
            tensors = self._image.data()
            self._writer.start(lambda: self._write(name, data, tensors), background=not wait)

    def _note_saved(self) -> None:
        self._saved_steps, self._saved_calls = self.train_state.steps, self.train_state.calls
        self._saved_state = changes.fingerprint(self._state, "run.state")

    def _write(self, name: str, data: dict[str, Any], tensors: memoryview) -> None:
        self._rows.sync()
        folder.add(self._path, name, data, tensors)
        if (keep := self._policy.options.keep) != "all":
            spared = {self._named, data["best"] and data["best"]["name"]}
            folder.prune(self._path, int(keep), spared)

    def finish(self) -> None:
        """Every process calls this when the script has ended well."""
        train_state = self.train_state
        if self._rows.held:
            self._take_over()
        due = (
            train_state.calls != self._saved_calls
            or changes.fingerprint(self._state, "run.state") != self._saved_state
            or train_state.was_left
            or self._policy.best.is_due(train_state.calls)
        )
        if self._comm.payloads("the end of the script", due)[0]:
            point = train_state.point_of_end()
            if departure := self._departure(point):
                with departure.modes():
                    self._save(point, True, departure.metrics_bytes, departure.edited())
            else:
                self._save(point, wait=True)
        with train_state.stopwatch.timing(SAVING):
            self._writer.wait()

    def close(self) -> None:
        self.train_state.detach()
        self._signals.restore()
        try:
            self._writer.wait()
        finally:
            self._rows.close()
            self._image = None
