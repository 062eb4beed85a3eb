"""Counts the main process's steps, and now and then tells the terminal and timeline.jsonl.

That file has what depends on the wall clock, and so is kept out of metrics.jsonl. Each row has
`event`, `time` in Unix seconds, and `step`. A `start` follows each start's first step, and has the
step at which that began, `processes`, `lanes`, `transport` and `device`. A `sample` and an `end`
have the `count` of `unit`s and the `seconds` in each phase since then, the smoothed `loss`, and the
main process's `memory_bytes` and `gpu_bytes`. A `sample` adds the last step as `total`. An `end`
adds `how` (finished, stopped or failed), and `error` or `straggler`. A killed run has no `end`.
"""

import contextlib
import json
import math
import mmap
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

from samestep.base.errors import notice
from samestep.comm.membership import Membership
from samestep.logs import progress
from samestep.logs.progress import Progress, Reading
from samestep.logs.rows import Loggable
from samestep.position.state import TrainState

TIMELINE = "timeline.jsonl"
_LOSS_KEPT = 0.98
# A sample follows after a twentieth of the time so far, so that short runs have a curve too.
_SAMPLE_EVERY_S = 0.25, 10.0


class Layout(NamedTuple):
    membership: Membership
    transport: str


class Monitor:
    def __init__(
        self,
        folder: Path,
        position: TrainState,
        layout: Layout,
        progress: Progress | None,
        forecast: Callable[[], int | None],
    ) -> None:
        # What `run.set_progress` says: the last step, and the metric to count in place of samples.
        self.total: int | None = None
        self.unit: str | None = None
        self._path = folder / TIMELINE
        self._position, self._layout = position, layout
        self._progress, self._forecast = progress, forecast
        self._start_step = position.steps
        self._first: Reading | None = None
        self._amount = self._loss_sum = self._loss_weight = 0.0
        self._due = self._sample_due_s = 0.0
        self._bar_ends_at: int | None = None
        self._unread: Loggable | None = None

    def after_call(self, result: Loggable, samples: int) -> None:
        """This is on every step's path."""
        self._amount += samples if self.unit is None else 0
        self._take_in(result)
        if self._layout.membership.device.type == "cpu":
            self._take_in(None)
        if perf_counter() >= self._due or self._position.steps == self._bar_ends_at:
            self._tell()

    def _take_in(self, result: Loggable | None) -> None:
        last, self._unread = self._unread, result
        if last is not None and not last.skipped:
            self._loss_sum = _LOSS_KEPT * self._loss_sum + last.loss
            self._loss_weight = _LOSS_KEPT * self._loss_weight + 1
        if last is not None and self.unit is not None:
            self._amount += float(last.metrics.get(self.unit, 0))

    def _read(self) -> Reading:
        loss = self._loss_sum / self._loss_weight if self._loss_weight else math.nan
        seconds = perf_counter() - self._position.stopwatch.started
        return Reading(seconds, self._position.steps, self._amount, loss)

    def _tell(self) -> None:
        now, progress = self._read(), self._progress
        total = self._forecast() if self.total is None else max(self.total, now.step)
        if self._first is None:
            self._first = now
            membership, transport = self._layout
            facts = {
                "processes": membership.processes,
                "lanes": membership.lanes,
                "transport": transport,
                "device": membership.device.type,
            }
            append(self._path, "start", step=self._start_step, **facts)
        if now.seconds >= self._sample_due_s:
            self._record("sample", now, total=total)
            least, most = _SAMPLE_EVERY_S
            self._sample_due_s = now.seconds + min(max(least, now.seconds / 20), most)
        if progress and (now.seconds >= progress.due_s or now.step == self._bar_ends_at):
            progress.show(self._first, now, total, self.unit or "samples")
            self._bar_ends_at = total if progress.is_bar and total != now.step else None
        due_s = min(self._sample_due_s, progress.due_s if progress else math.inf)
        self._due = self._position.stopwatch.started + due_s

    def _record(self, event: str, now: Reading, **more: Any) -> None:
        seconds = self._position.stopwatch.seconds()
        append(
            self._path,
            event,
            step=now.step,
            **more,
            loss=now.loss if math.isfinite(now.loss) else None,
            count=now.amount if math.isfinite(now.amount) else None,
            unit=self.unit or "samples",
            seconds={phase: round(spent, 6) for phase, spent in seconds.items()},
            **_memory(self._layout.membership.device),
        )

    def close(self, stopped: bool, error: BaseException | None) -> None:
        if self._progress:
            self._progress.close()
        if self._first is None:
            return
        if error is None or stopped:
            self._take_in(None)
        now, stopwatch = self._read(), self._position.stopwatch
        if error is not None and not stopped:
            self._record("end", now, how="failed", error=type(error).__name__)
            return  # the failure's report has the last word
        slow = stopwatch.straggler()
        how = "stopped" if stopped else "finished"
        self._record("end", now, how=how, straggler=slow and slow._asdict())
        speed = progress.rate(now.amount / now.seconds, self.unit or "samples")
        text = progress.time_split(now.step - self._start_step, speed, stopwatch.seconds())
        if slow:
            text += " " + progress.blame(
                slow, list(map(len, self._layout.membership.lanes_by_rank))
            )
        with contextlib.suppress(OSError):  # the run is saved, whether or not anyone still reads
            notice(text)


def append(path: Path, event: str, **fields: Any) -> None:
    row = {"event": event, "time": round(time.time(), 3), **fields}
    # A full disk is reported by the next save.
    with contextlib.suppress(OSError), path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a kill has cut the last line short
                file.write(b"\n")
        file.write(json.dumps(row).encode() + b"\n")


def _memory(device: torch.device) -> dict[str, int]:
    try:
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:  # other systems tell only the peak
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        resident = peak if sys.platform == "darwin" else peak * 1024
    if device.type == "cpu":
        return {"memory_bytes": resident}
    reserved = torch.get_device_module(device).memory_reserved(device)
    return {"memory_bytes": resident, "gpu_bytes": reserved}
