"""What the main process writes for people: rows, pictures, progress and the last line."""

import io
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from samestep.base.errors import require_count
from samestep.logs import monitor, pictures, rows
from samestep.logs.monitor import Layout, Monitor
from samestep.logs.progress import Progress
from samestep.logs.rows import Loggable, LossWindow
from samestep.position.loader import Loader
from samestep.position.state import TrainState


class Recording(NamedTuple):
    """Where output goes in a run with a folder: on the main process, and on its possible heirs.

    A row of None is one that only the main process can make.
    """

    folder: Path
    write_row: Callable[[dict[str, Any] | None], None]
    window: LossWindow


class Output:
    def __init__(
        self,
        position: TrainState,
        log_every: int | None,
        loss_name: str,
        recording: Recording | None,
    ) -> None:
        self._position, self._recording = position, recording
        self._log_every, self._loss_name = log_every, loss_name
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._monitor: Monitor | None = None
        self._total: int | None = None
        self._unit: str | None = None
        self._missed_after, self._missed = -1, io.StringIO()

    def become_main(self, layout: Layout, progress: Progress | None) -> None:
        if self._recording and not self._monitor:
            forecast = partial(last_step, self._position, self._loaders)
            folder = self._recording.folder
            self._monitor = Monitor(folder, self._position, layout, progress, forecast)
            self.set_progress(self._total, self._unit)

    def stand_by(self, commits: int, values: tuple[object, ...], options: dict[str, Any]) -> None:
        """The main process may be lost before it has printed what follows the last commit."""
        if commits != self._missed_after:
            self._missed_after, self._missed = commits, io.StringIO()
        print(*values, **options, file=self._missed)

    def print_missed(self, commits: int) -> None:
        if commits == self._missed_after:
            print(self._missed.getvalue(), end="", flush=True)
        self._missed_after = -1

    def know(self, loader: Loader) -> Loader:
        """Its length may tell how many steps are to come."""
        self._loaders.add(loader)
        return loader

    def after_call(self, result: Loggable, new_samples: int) -> None:
        if self._recording and self._log_every:
            self._recording.window.add(result)
            if new_samples and self._position.steps % self._log_every == 0:
                self.log({self._loss_name: self._recording.window.take_mean()})
        if self._monitor:
            self._monitor.after_call(result, new_samples)

    def log(self, values: Mapping[str, Any]) -> dict[str, Any]:
        epoch = {} if self._position.epoch is None else {"epoch": self._position.epoch}
        row: dict[str, Any] = rows.plain({"step": self._position.steps, **epoch, **values})
        if self._recording:
            self._recording.write_row(row)
        return row

    def log_file(self, name: str, kind: str, make: Callable[[], bytes], suffix: str) -> Path | None:
        if self._recording is None:
            return None
        if self._monitor is None:
            self._recording.write_row(None)
            return None
        file = pictures.store(self._recording.folder, make(), suffix)
        self.log({name: {kind: file}})
        return self._recording.folder / file

    def note(self, event: str, **fields: Any) -> None:
        """For the timeline."""
        if self._recording:
            monitor.append(self._recording.folder / monitor.TIMELINE, event, **fields)

    def set_progress(self, total: int | None, unit: str | None) -> None:
        if total is not None:
            require_count("The total of run.set_progress", total, minimum=0)
        self._total, self._unit = total, unit
        if self._monitor:
            self._monitor.total, self._monitor.unit = total and int(total), unit

    def close(self, stopped: bool, error: BaseException | None) -> None:
        if self._monitor:
            self._monitor.close(stopped, error)


def last_step(position: TrainState, loaders: Iterable[Loader]) -> int | None:
    """Called right after a step. None where the loops and the loader's length don't tell it."""
    loops = position.open_loops()
    if not loops:
        return None
    left, length = 0, 1  # of the body of the loop at hand, from the inside out
    if loops[-1][1]:
        lead = position.iterators.lead()
        if lead is None or lead.cycles:
            return None
        loader = next((each for each in loaders if each.state_dict()["name"] == lead.loader), None)
        if loader is None:
            return None
        try:
            done = position.iterators.places[lead.loader].position
            left, length = max(0, len(loader) - done), len(loader)
        except TypeError:  # an iterable dataset that doesn't say
            return None
    for loop, _ in reversed(loops):
        left += (loop.total - loop.done - 1) * length
        length *= loop.total
    return position.steps + left
