"""Builds the parts of a run in order, and takes them down again."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from samestep import config as settings
from samestep import seeds
from samestep.checkpoint import restoring
from samestep.checkpoint.best import Best
from samestep.checkpoint.directory import RunDirectory
from samestep.checkpoint.manager import CheckpointManager, Policy
from samestep.checkpoint.storage import require_shared
from samestep.checkpoint.tracked import Tracked
from samestep.comm import END, connect, devices, placement
from samestep.comm.group import Group
from samestep.comm.parent import die_with_launcher, mark_finished
from samestep.data.batch import Batch, LaneAssignment, split
from samestep.data.indexed import Indexed
from samestep.data.iterable import Streamed, StreamedLoader
from samestep.data.stream import Stream
from samestep.errors import SamestepError, notice, require_count
from samestep.logs.capture import Log
from samestep.logs.monitor import Layout
from samestep.logs.output import Output, Wanted
from samestep.loop import TrainState
from samestep.loop.loader import Loader
from samestep.partition import share
from samestep.step import evaluation, trace
from samestep.step.calls import Caller
from samestep.step.carry import Carry
from samestep.step.precision import Precision
from samestep.step.training import Trainer
from samestep.watchdog.client import Watchdog


@dataclass(frozen=True)
class Options:
    """`Run`'s arguments that need no agreement with a checkpoint."""

    folder: Path | None
    resume: Path | None
    keep: int | str
    best: tuple[str, str] | None
    device: str
    transport: str
    precision: str
    skip_nonfinite: bool
    timeout_s: float
    deterministic: bool
    output: Wanted

    def check(self, save_every: int | None) -> None:
        if not self.timeout_s > 0:
            raise SamestepError(f"timeout_s must be above 0, not {self.timeout_s}.")
        if self.keep != "all":
            require_count("keep, if not 'all',", self.keep)
        if not self.folder and (save_every or self.resume or self.best):
            raise SamestepError(
                "save_every, best and resume need a folder, as in samestep.Run('runs/name', ...)."
            )
        if not self.folder and self.output.tensorboard:
            raise SamestepError("tensorboard needs a folder, as in samestep.Run('runs/name', ...).")
        self.output.check()


class Session:
    def __init__(self, asked: settings.Asked, options: Options) -> None:
        self._orders = trace.orders()
        if self._orders:
            asked, options = _for_check(asked, options, self._orders)
        asked.check()
        options.check(asked.save_every)
        self.folder = options.folder
        self.best = Best(options.best)
        self.checkpoints: CheckpointManager | None = None
        with ExitStack() as stack:
            self._open(asked, options, stack)
            self._cleanup = stack.pop_all()

    def _open(self, asked: settings.Asked, options: Options, stack: ExitStack) -> None:
        place = _without_surplus(placement.detect(), asked)
        watch = self._join(place, options, stack)
        transport, device = self.transport, self.devices[0]
        asked.require_same(transport)

        directory = options.folder and RunDirectory(options.folder)
        if directory:
            stack.callback(directory.close)
            directory.open(options.resume, transport)
            if not place.one_host:
                require_shared(directory.path, transport)
            log = Log(directory.path / "logs", place.rank)
            stack.callback(log.close)
            if watch:
                watch.keep_log(log)
        saved = directory.checkpoint.state if directory and directory.checkpoint else {}
        self.settings = chosen = settings.settle(asked, saved.get("settings", {}), transport)
        torch.set_num_threads(chosen.threads)
        transport.allow_spinning(chosen.threads)
        seeds.seed_all(seeds.named(chosen.seed, "start"), device)

        self.assignment = LaneAssignment(
            chosen.lanes, share(chosen.lanes, place.size, place.rank), device
        )
        self.train_state = TrainState(chosen.seed, device)
        self.tracked = Tracked(transport, self.train_state, device)
        self.caller = Caller(transport, self.assignment, self.train_state.stopwatch)
        stack.callback(self.caller.threads.close)
        self.precision = Precision(options.precision, device)
        self.trainer = Trainer(
            self.caller, self.tracked, self.train_state, self.precision, options.skip_nonfinite
        )
        self.output = Output(options.output, self.train_state)
        if directory:
            self._keep(directory, log, options, asked.save_every, stack)
        if watch:
            watch.count(self.train_state.steps)
            self.trainer.after_call.append(lambda *_: watch.count(self.train_state.steps))
        if self._orders:
            self._record(self._orders)
        if self.precision.scales or "loss scale" in saved.get("objects", ()):
            self.track({"loss scale": self.precision})
        if place.rank == 0 and asked.threads is None:
            settings.mention_idle_cores(chosen, place.local_size, device)

    def _join(
        self, place: placement.Placement, options: Options, stack: ExitStack
    ) -> Watchdog | None:
        """Takes a device and joins the other processes. A lone process needs no watch."""
        die_with_launcher()
        self.devices = devices.choose_devices(options.device, place, torch.cuda.device_count())
        device = self.devices[0]
        devices.activate(device, options.deterministic)
        group = Group(place, device, options.timeout_s) if place.size > 1 else None
        if group:
            stack.callback(group.close)
        self.transport = connect(options.transport, group, device)
        stack.callback(self.transport.close)
        if not group:
            return None
        watch = Watchdog(self.transport, group.address, options.timeout_s)
        stack.push(lambda kind, error, trace: watch.close(error))
        return watch

    def _keep(
        self,
        directory: RunDirectory,
        log: Log,
        options: Options,
        save_every: int | None,
        stack: ExitStack,
    ) -> None:
        """Adds what a run with a folder has: checkpoints, rows and progress."""
        transport, device = self.transport, self.assignment.device
        keep = None if options.keep == "all" else int(options.keep)
        conditions = {**restoring.conditions(self.settings, device), "precision": options.precision}
        policy = Policy(save_every, keep, self.best, self.output.window, conditions)
        self.checkpoints = CheckpointManager(
            directory, policy, self.train_state, self.tracked, self.caller
        )
        stack.callback(self.checkpoints.close)
        if transport.rank == 0:
            layout = Layout(transport.size, self.settings.lanes, transport.name, device)
            self.output.attach(self.checkpoints, self.trainer, log, layout, stack)
        self.trainer.on_new_optimizer = self._mention_if_untracked
        self.trainer.state = self.checkpoints.state

    def _record(self, orders: dict[str, Any]) -> None:
        def leave() -> None:
            self.transport.all_gather(END)
            self._cleanup.close()
            trace.leave()

        self.trainer.summer.trace = recorder = trace.Trace(
            orders, self.transport.rank, self.tracked
        )
        self.trainer.on_trace_over = leave
        recorder.write(kind="start", lanes=self.settings.lanes, has_folder=bool(self.checkpoints))

    def track(self, objects: dict[str, Any]) -> None:
        self.tracked.add(objects)
        if self.checkpoints:
            self.checkpoints.on_track(list(objects))

    def loader(self, dataset: Any, batch_size: int | None, options: dict[str, Any]) -> Loader:
        if isinstance(dataset, IterableDataset):
            streamed = Streamed(dataset, self.assignment, batch_size, **options)
            return self.output.know(
                StreamedLoader(streamed, dataset, self.train_state, self.assignment)
            )
        source = Indexed(dataset, self.assignment, batch_size, **options)
        return self.output.know(Loader(source, dataset, self.train_state, self.assignment))

    def stream(self, tokens: Any, rows: int, block: int) -> Loader:
        source = Stream(tokens, self.assignment, rows, block)
        return self.output.know(Loader(source, source.tokens, self.train_state, self.assignment))

    def carry(self, name: str) -> Carry:
        if name in self.tracked.objects:
            raise SamestepError(f"{name!r} is tracked already. Give each carry its own name.")
        self.track({name: (carry := Carry(self.caller))})
        return carry

    def split(self, batch: Any) -> Batch:
        self.train_state.request_split()
        return split(batch, self.assignment)

    def evaluate(self, fn: evaluation.Score, batches: Iterable[Batch]) -> dict[str, Any]:
        fn, modules = self.precision.wrap(fn), self.tracked.modules()
        try:
            scores = evaluation.evaluate(fn, batches, self.caller, self.train_state, modules)
        finally:
            for each in self.tracked.objects.values():
                if isinstance(each, Carry):
                    each.forget_evaluation()
        self.best.observe(scores, self.train_state.calls)
        return scores

    def _mention_if_untracked(self, optimizer: Optimizer) -> None:
        if self.transport.rank == 0 and optimizer not in self.tracked.objects.values():
            notice(
                "this optimizer isn't tracked, so a resume would lose its state. Pass it to "
                "run.track."
            )

    def close(self, error: BaseException | None, at_exit: bool) -> None:
        """`error` is what ends the script, if it doesn't end well."""
        if error is not None:
            self._cleanup.__exit__(type(error), error, error.__traceback__)
            return
        with self._cleanup:
            if not (self.checkpoints and self.checkpoints.stopped):
                self.transport.all_gather(END)
                if self.checkpoints:
                    self.checkpoints.finish()
                if not at_exit:
                    self.trainer.unshard_all()
                mark_finished()


def _for_check(
    asked: settings.Asked, options: Options, orders: dict[str, Any]
) -> tuple[settings.Asked, Options]:
    lanes, default = orders["lanes"] or asked.lanes, asked.default_lanes or orders["default_lanes"]
    folder = options.folder and Path(orders["folder"])
    return replace(asked, lanes=lanes, default_lanes=default), replace(
        options, folder=folder, resume=None
    )


def _without_surplus(place: placement.Placement, asked: settings.Asked) -> placement.Placement:
    """`-n auto` can't know the script's lanes, so processes that get none leave here."""
    lanes = asked.lanes or placement.number(os.environ, "SAMESTEP_LANES", 0) or asked.default_lanes
    if not os.environ.get("SAMESTEP_AUTO") or not lanes or place.size <= lanes:
        return place
    if place.rank >= lanes:
        raise SystemExit(0)
    on_this_host = min(place.local_size, lanes - (place.rank - place.local_rank))
    return replace(place, size=lanes, local_size=on_this_host)
