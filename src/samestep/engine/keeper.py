"""Looks after a run's folder: resumes from it, decides when to save, and stops on a signal."""

import json
import signal
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from samestep import statuses
from samestep.checkpoint import files, folder
from samestep.checkpoint.codec import Encoder
from samestep.checkpoint.lock import Lock
from samestep.checkpoint.tensors import Image
from samestep.clock import Clock, Listener
from samestep.digests import digest
from samestep.engine import restoring, snapshot
from samestep.engine.best import Best
from samestep.engine.calls import Caller
from samestep.engine.journal import Journal
from samestep.engine.signals import Signals
from samestep.engine.tracked import Tracked
from samestep.engine.values import from_main
from samestep.engine.writer import Writer
from samestep.errors import SamestepError, notice
from samestep.transport import Transport


@dataclass
class Folder:
    """A run's folder, which the main process has locked, and the checkpoint to start from."""

    path: Path
    lock: Lock | None = None
    checkpoint: files.Checkpoint | None = None
    origin: str | None = None

    def open(self, resume: Path | None, transport: Transport) -> None:
        """Every process calls this."""

        def choose() -> list[str | None]:
            self.lock = Lock(self.path)
            folder.sweep(self.path)
            start, origin = restoring.choose(self.path, resume)
            return [str(start) if start else None, origin]

        start, self.origin = from_main(transport, "Run()", choose)
        if start:
            try:
                self.checkpoint = files.Checkpoint(Path(start))
            except OSError as error:
                raise SamestepError(
                    f"Process {transport.rank} can't read {start} ({error.strerror}). To resume, "
                    "every host must see the run's folder under the same path."
                ) from None
            self.origin = self.origin or self.checkpoint.state["origin"]

    def close(self) -> None:
        if self.lock:
            self.lock.release()


@dataclass(frozen=True)
class Policy:
    save_every: int | None
    keep: int | None
    best: Best
    conditions: dict[str, Any]


class Keeper(Listener):
    def __init__(
        self, home: Folder, policy: Policy, clock: Clock, tracked: Tracked, caller: Caller
    ) -> None:
        self._path, self._origin = home.path, home.origin
        self._policy, self._clock, self._tracked, self._caller = policy, clock, tracked, caller
        self._is_main = caller.transport.rank == 0
        self._image = Image() if self._is_main else None
        self._writer = Writer(home.path)
        self._restorer: restoring.Restorer | None = None
        self._held_rows: list[dict[str, Any]] = []
        self._started_from: Path | None = None
        self.state: dict[str, Any] = {}
        self.stopped = False
        self._rows_at_last_move = 0
        if home.checkpoint:
            self._resume(home.checkpoint, caller.hosting.device)
            home.checkpoint = None
        self._journal = Journal(home.path / "metrics.jsonl", self._rows_at_last_move)
        self._saved_steps, self._saved_calls = clock.steps, clock.calls
        self._saved_state = self._fingerprint()
        self._signals = Signals(
            lambda number: setattr(caller, "signal_here", number), self._is_main
        )
        clock.listener = self

    def _resume(self, checkpoint: files.Checkpoint, device: torch.device) -> None:
        saved = checkpoint.state
        restoring.compare(saved["settings"], self._policy.conditions, self._is_main)
        self._clock.load_state_dict(saved["clock"])
        self._restorer = restoring.Restorer(checkpoint, self._tracked, device, self._is_main)
        self.state.update(self._restorer.state())
        if restoring.is_in(checkpoint.folder, self._path):
            self._started_from = checkpoint.folder
            self._rows_at_last_move = saved["metrics_bytes"]
            self._policy.best.record = saved["best"]
        if self._is_main:
            notice(f"resuming from {checkpoint.folder}, after step {self._clock.steps}.")

    def on_track(self, names: list[str]) -> None:
        for name in names:
            value = self._tracked.objects[name]
            if not snapshot.is_sharded(value):
                snapshot.encode(name, value, self._tracked, Encoder())  # to refuse it now
        Encoder().encode(self.state, "run.state")
        if self._restorer:
            self._restorer.on_track(names, self._clock.catching_up)

    def log(self, row: dict[str, Any]) -> None:
        if self._clock.catching_up:
            self._held_rows.append(row)
        else:
            self._journal.write(row)

    def caught_up(self, skipped_loops: bool) -> None:
        self._held_rows.clear()  # the file has them from the first time
        if self._restorer:
            self._restorer.on_caught_up(skipped_loops)
            if skipped_loops:
                self.state.update(self._restorer.state())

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
            self._journal.open()

    def moved(self) -> None:
        self._rows_at_last_move = self._journal.size

    def nothing_left(self, name: str, done: int, stopped: bool) -> None:
        if self._is_main:
            how = "it was left early" if stopped else f"all {done} are done"
            notice(f"the loop {name!r} is already finished: {how}. Ask for more to extend it.")

    def save_point(self, epoch_ended: bool) -> None:
        if self._writer.error:
            self._writer.wait()
        every, steps = self._policy.save_every, self._clock.steps
        if self._caller.signal_agreed:
            self._stop(self._caller.signal_agreed)
        elif (
            epoch_ended
            or (every and steps // every > self._saved_steps // every)
            or self._policy.best.is_due(self._clock.calls)
        ):
            self.save(at_save_point=True, wait=False)

    def _stop(self, number: int) -> None:
        self.save(at_save_point=True, wait=True)
        self.stopped = True
        if self._is_main:
            notice(
                f"stopped by {signal.Signals(number).name} after step {self._clock.steps}, and "
                f"saved in {self._path}. Run the same command to go on, on any number of "
                f"processes up to {self._caller.hosting.lanes}."
            )
        raise SystemExit(statuses.STOPPED)

    def save(self, at_save_point: bool, wait: bool, last: bool = False) -> None:
        """Every process calls this. With `wait`, all return only when the disk has it."""
        clock, best, transport = self._clock, self._policy.best, self._caller.transport
        if self._restorer and (self._restorer.waiting or clock.catching_up):
            return  # the checkpoint that is being restored has more than this one would
        self._writer.wait()
        self._tracked.require_equal("save")
        data = snapshot.take(self._tracked, self.state, self._image)
        self._saved_steps, self._saved_calls = clock.steps, clock.calls
        self._saved_state = self._fingerprint()
        self._take_over()
        name = folder.next_name(self._path, clock.steps) if self._is_main else ""
        best.saved(name, clock.calls)
        if self._image:
            # Outside any loop, what was logged since the last one will be logged again.
            rows_are_final = not last and (at_save_point or clock.in_loop)
            data |= {
                "saved_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                "settings": self._policy.conditions,
                "clock": clock.state_dict(at_save_point),
                "tracked_at": dict(self._tracked.marks),
                "metrics_bytes": self._journal.size if rows_are_final else self._rows_at_last_move,
                "best": best.record,
                "origin": self._origin,
            }
            tensors = self._image.data()
            self._writer.start(lambda: self._write(name, data, tensors), background=not wait)
        if wait:
            transport.meet("save")

    def _write(self, name: str, data: dict[str, Any], tensors: memoryview) -> None:
        self._journal.sync()
        folder.add(self._path, name, data, tensors)
        if self._policy.keep:
            folder.prune(self._path, self._policy.keep, data["best"] and data["best"]["name"])

    def _fingerprint(self) -> str:
        encoder = Encoder()
        return json.dumps(encoder.encode(self.state, "run.state")) + digest(encoder.tensors)

    def finish(self) -> None:
        """Every process calls this when the script has ended well."""
        clock = self._clock
        for row in self._held_rows:
            self._journal.write(row)
        changed = clock.calls != self._saved_calls or self._fingerprint() != self._saved_state
        due = changed or clock.was_left or self._policy.best.is_due(clock.calls)
        if self._caller.transport.meet("the end of the script", due)[0].note:
            clock.reopen()
            self.save(at_save_point=False, wait=True, last=True)
        self._writer.wait()

    def close(self) -> None:
        self._signals.restore()
        try:
            self._writer.wait()
        finally:
            self._journal.close()
            self._image = None
