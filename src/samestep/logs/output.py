"""What the main process writes for people: rows, pictures, progress and the last line."""

import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from samestep.checkpoint.manager import CheckpointManager
from samestep.errors import require_count
from samestep.logs import events, forecast, pictures
from samestep.logs import rows as journal
from samestep.logs.capture import Log
from samestep.logs.monitor import Layout, Monitor
from samestep.logs.progress import Progress
from samestep.logs.window import LossWindow
from samestep.loop import TrainState
from samestep.loop.loader import Loader
from samestep.step.training import Result, Trainer


class Wanted(NamedTuple):
    progress: bool
    log_every: int | None
    tensorboard: bool

    def check(self) -> None:
        if self.log_every is not None:
            require_count("log_every, if not None,", self.log_every)
        if self.tensorboard:
            events.require_tensorboard()


class Output:
    """Until `attach`, and so on other processes and without a folder, it stores nothing."""

    def __init__(self, wanted: Wanted, train_state: TrainState) -> None:
        self.window = LossWindow()
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._wanted, self._train_state = wanted, train_state
        self._folder: Path | None = None
        self._keeper: CheckpointManager | None = None
        self._monitor: Monitor | None = None

    def attach(
        self,
        checkpoints: CheckpointManager,
        trainer: Trainer,
        log: Log,
        layout: Layout,
        stack: ExitStack,
    ) -> None:
        self._keeper, self._folder = checkpoints, checkpoints.journal.path.parent
        if self._wanted.tensorboard:
            checkpoints.journal.open_copy = lambda path: events.EventFile(
                path, self._train_state.steps
            )
        if self._wanted.log_every:
            trainer.after_call.append(partial(self._log_loss, self._wanted.log_every))
        progress = Progress(log.stderr) if self._wanted.progress else None
        if progress:
            log.before_write = progress.give_way
        last_step = partial(forecast.last_step, self._train_state, self._loaders)
        self._monitor = monitor = Monitor(
            self._folder, self._train_state, layout, progress, last_step
        )
        trainer.after_call.append(monitor.after_call)
        stack.push(lambda kind, error, trace: monitor.close(checkpoints.stopped, error))

    def know(self, loader: Loader) -> Loader:
        """Its length may tell how many steps are to come."""
        self._loaders.add(loader)
        return loader

    def _log_loss(self, every: int, result: Result, new_samples: int) -> None:
        if not result.skipped:
            self.window.add(result.loss)
        if new_samples and self._train_state.steps % every == 0:
            self.log({"loss/mean": self.window.take_mean()})

    def log(self, values: Mapping[str, Any]) -> dict[str, Any]:
        epoch = {} if self._train_state.epoch is None else {"epoch": self._train_state.epoch}
        row: dict[str, Any] = journal.plain({"step": self._train_state.steps, **epoch, **values})
        if self._keeper:
            self._keeper.log(row)
        return row

    def log_file(self, name: str, kind: str, data: bytes, suffix: str) -> Path | None:
        if self._folder is None:
            return None
        file = pictures.store(self._folder, data, suffix)
        self.log({name: {kind: file}})
        return self._folder / file

    def set_progress(self, total: int | None, unit: str | None) -> None:
        if total is not None:
            require_count("The total of run.set_progress", total, minimum=0)
        if self._monitor:
            self._monitor.total, self._monitor.unit = total and int(total), unit
