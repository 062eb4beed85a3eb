"""`samestep replay`: runs the script in this process, from a checkpoint to one step."""

import copy
import os
import pdb
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import IO, Any, NoReturn

from torch import nn

import samestep
from samestep.base import sites, statuses
from samestep.base.errors import SamestepError, notice
from samestep.check.diff import TraceReader
from samestep.checkpoint import file_writes, files, folder, reading, stores
from samestep.engine.passes import Request
from samestep.engine.step import Step
from samestep.lanes.lane import current
from samestep.ranks import script
from samestep.run import Run
from samestep.trace import rows
from samestep.trace.file import Trace
from samestep.trace.rows import Row


class StepReplay:
    """What is asked for, and what has been found."""

    def __init__(self, run: Path, reader: TraceReader, step: int, lane: int | None) -> None:
        self.run, self.step, self.lane = run, step, lane
        with stores.explained(run):
            earlier = [each for each in folder.listed(run) if folder.order(each)[0] < step]
            self.start = folder.newest_sure(earlier, files.damage, lambda path: path.open("rb"))
        self._first = folder.order(self.start)[0] + 1 if self.start else 1
        self.old: dict[int, Row] = {}
        for row in reader:
            if row.step == step:
                self.conditions = reader.conditions
            if self._first <= row.step <= step + 1:
                self.old[row.call] = row
        if not any(each.step == step and each.kind != rows.END for each in self.old.values()):
            raise SamestepError(
                f"The trace of {reader.name} has no step {step}. Its last is {reader.last_step}."
            )
        self.scratch = Path(tempfile.mkdtemp(prefix="samestep-replay-"))
        self._comparison = rows.Comparison()
        self._parting: rows.Parting | None = None
        self._reached = 0

    def compare(self, row: Row, has_ended: bool) -> None:
        """The newest weights are hashed when a loop has ended, and as the next call begins."""
        old = self.old.get(row.call)
        if row.kind != rows.END:
            self._reached = row.step
        if not old or (old.kind == rows.END) != has_ended:
            return
        # The next call's row takes the place of an end's.
        comparison = copy.copy(self._comparison) if has_ended else self._comparison
        self._parting = self._parting or comparison.add(old, row)
        if has_ended and self._reached >= self.step:
            self.end()

    def end(self) -> NoReturn:
        """At once, so that the code below the loop doesn't run."""
        if parting := self._parting:
            print(f"The replay parts from the run {parting}.\n{parting.hint}")
        elif self._reached < self.step:
            print(f"The script ended before step {self.step}. Give it the run's own arguments.")
        else:
            since = f", and so does each from step {self._first} on" * (self._first < self.step)
            print(f"Step {self.step} matches the run{since}.")
        shutil.rmtree(self.scratch, ignore_errors=True)
        sys.stdout.flush()
        os._exit(statuses.FAILED if parting or self._reached < self.step else 0)

    # The script's own writes. Those to the run's folder, or over any file, go nowhere.

    def is_on_the_way(self) -> bool:
        return True

    def guards(self, path: str) -> bool:
        return f"{os.path.realpath(path)}{os.sep}".startswith(f"{self.run.resolve()}{os.sep}")

    def refuse_removal(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook, for what works on whole folders."""
        if event in ("shutil.rmtree", "os.rename") and not isinstance(arguments[0], int):
            path = os.path.realpath(os.fsdecode(arguments[0]))
            if self.guards(path) or str(self.run.resolve()).startswith(f"{path}{os.sep}"):
                raise SamestepError(
                    f"The script would remove or move {path}, and a replay leaves the run as it "
                    "is. Leave out the flag that makes it start afresh."
                )

    def destination(self, path: Path, appends: bool) -> Path:
        is_ours = path.is_relative_to(self.scratch.resolve())
        is_spared = path.exists() or self.guards(str(path))
        return self.scratch / f"spared {rows.short(path)}" if is_spared and not is_ours else path

    def removed(self, path: Path) -> Path:
        return self.destination(path, appends=False)

    def hold(self, handle: IO[Any], path: Path) -> None:
        pass


class _Compared(Trace):
    replay: StepReplay
    # Whether the next call has begun, whose weights are the last that count.
    is_over = False

    def add(self, row: Row, settings: Callable[[], dict[str, Any]]) -> None:
        self.replay.compare(row, has_ended=row.kind == rows.END and not self.is_over)


class ReplayRun(Run):
    replay: StepReplay

    def __init__(self, dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        replay = self.replay
        for name in ("lanes", "threads"):
            if options.get(name) in (None, "auto"):
                options[name] = replay.conditions.get(name)
        origin = options.get("resume")
        is_outside = origin and not _is_in(origin, replay.run)
        options["resume"] = replay.start or (origin if is_outside else None)
        options["progress"] = False
        super().__init__(replay.scratch / "run", **options)
        if replay.start:
            self._best.restore(files.state_of(replay.start)["best"])
        if replay.lane is not None and replay.lane >= self.lanes:
            raise SamestepError(f"The run has lanes 0 to {self.lanes - 1}, not {replay.lane}.")

    def new_trace(self, path: Path | None) -> Trace:
        self._trace = _Compared(Path(os.devnull), self._comm, self.conditions, None)
        self._trace.replay, self.engine.trace = self.replay, self._trace
        return self._trace

    def load(self, model: nn.Module, *, best: bool = False, name: str | None = None) -> int:
        """What the run had saved before the replay's start is in the run's own folder."""
        assert self._checkpoints and self.dir
        self._checkpoints.schedule.flush()
        record, start = self._best.record, self.replay.start
        wanted = start and start.with_name(record["name"]) if best and record else start
        own = [each.name for each in folder.listed(self.dir)]
        if not wanted or (wanted.name in own if best else own):
            return super().load(model, best=best, name=name)
        objects = self.engine.tracked.objects
        name = name or next((key for key, each in objects.items() if each is model), None)
        with self._aside():
            return reading.load(wanted, model, name=name)

    def hand_over(self, lanes: int | None) -> NoReturn:
        raise SamestepError(
            "samestep replay serves scripts with a samestep.Run. With Trainer or Lightning, resume "
            "from an earlier checkpoint into another folder, which compares each step too."
        )

    @contextmanager
    def _begin(self, request: Request) -> Iterator[Step]:
        position, replay = self.position, self.replay
        number = position.step_of(request.batch)
        if number == replay.step and replay.lane is not None:
            request = request._replace(observe=partial(_debugging, replay.lane))
        with super()._begin(request) as step:
            if number > replay.step:
                self.engine.settle()
                self._trace.is_over = True
                self.engine.trace_weights(position.calls, position.steps)
                replay.end()
            yield step


def _is_in(checkpoint: Any, run: Path) -> bool:
    return str(stores.place(checkpoint).resolve()).startswith(str(run.resolve()))


class _Debugger(pdb.Pdb):
    """Its first stop is in the script's code."""

    _has_stopped = False

    def stop_here(self, frame: FrameType) -> bool:
        name = frame.f_code.co_filename
        self._has_stopped |= sites.is_users(name) and name != "<string>"
        return self._has_stopped and super().stop_here(frame)


@contextmanager
def _debugging(lane: int, part: Any) -> Iterator[None]:
    assert current.running
    if current.running.lane.index != lane:
        yield
        return
    notice(f"stopping in lane {lane}. Type `c` to go on.")
    _Debugger().set_trace()
    try:
        yield
    finally:
        sys.settrace(None)


def replay(asked: StepReplay, arguments: list[str]) -> NoReturn:
    ReplayRun.replay = asked
    vars(samestep)["Run"] = ReplayRun
    os.environ["SAMESTEP_REPLAY"] = str(os.getpid())
    sys.addaudithook(asked.refuse_removal)
    sys.path.pop(0)  # the script's folder takes its place
    try:
        with file_writes.reported_to(asked):
            script.run(arguments, speaks=True)
    except SystemExit:
        pass
    except Exception as error:  # a NaN is often what is looked for
        sys.excepthook(type(error), error, error.__traceback__)
    asked.end()
