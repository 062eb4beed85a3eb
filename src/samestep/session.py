"""Builds the parts of a run in order, and takes them down again."""

import math
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from samestep import config
from samestep.base import compat, records, seeds
from samestep.base.errors import SamestepError, forget_notices
from samestep.base.partition import share
from samestep.base.stopwatch import Stopwatch
from samestep.checkpoint import pretrained, restoring
from samestep.checkpoint.best import Best
from samestep.checkpoint.directory import RunDirectory, require_shared
from samestep.checkpoint.manager import CheckpointManager, Policy
from samestep.checkpoint.stores import is_remote
from samestep.comm import devices, placement
from samestep.comm.communicator import END
from samestep.comm.connect import connect
from samestep.comm.placement import mark_finished
from samestep.config import Options
from samestep.data.batch import Batch, LaneAssignment, is_from_split, whole_checksum
from samestep.data.by_lanes import ByLanes
from samestep.data.indexed import Indexed
from samestep.data.iterable import Streamed
from samestep.data.stream import Stream
from samestep.data.workers import end_workers
from samestep.engine import evaluation, parts
from samestep.engine.agreement import Agreement
from samestep.engine.backlog import Backlog
from samestep.engine.carry import Carry, forget_evaluation
from samestep.engine.forward_backward import ForwardBackward, Request
from samestep.engine.parts import Recorded
from samestep.engine.precision import Precision
from samestep.engine.result import Result
from samestep.engine.runner import Runner
from samestep.engine.stock import StockLoops
from samestep.engine.training import Stepper
from samestep.lanes import world
from samestep.lanes.scheduler import Yielding
from samestep.logs import events
from samestep.logs.capture import Log
from samestep.logs.monitor import Layout
from samestep.logs.output import Output, Recording
from samestep.logs.progress import Progress
from samestep.logs.rows import LossWindow
from samestep.metrics import Totals
from samestep.parallel.optimizer import StepListener
from samestep.parallel.sharded import model as sharded
from samestep.position.guards import is_failing
from samestep.position.loader import ByLanesLoader, Loader, StreamedLoader
from samestep.position.loops import Observer
from samestep.position.record import EVALUATE, TRAIN
from samestep.position.state import TrainState
from samestep.state.draws import Draws
from samestep.state.tracked import Tracked
from samestep.watchdog.alone import LoneWatchdog
from samestep.watchdog.client import Watchdog
from samestep.watchdog.signals import Signals


class Session:
    def __init__(self, options: Options) -> None:
        self.options, self._best = options, Best(options.best)
        if options.tensorboard:
            events.require_tensorboard()
        place = _without_surplus(placement.detect(), options)
        with ExitStack() as stack:
            forget_notices()
            self._join(place, stack)
            stack.enter_context(world.redirecting())
            directory, progress = self._open_folder(place, stack)
            saved = directory.checkpoint.state if directory and directory.checkpoint else {}
            self._prepare_steps(saved.get("settings", {}), stack)
            self._prepare_records(directory, progress, stack)
            self.stepper = Stepper(self._passes, self._backlog, self.train_state, options)
            self.stock_loops = StockLoops(self.train_state, speaks=place.rank == 0)
            stack.callback(StepListener(self.stock_loops).remove)
            if self._precision.scales or "loss scale" in saved.get("objects", ()):
                self.track({"loss scale": self._precision})
            if place.rank == 0 and options.threads is None:
                config.mention_idle_cores(self.settings, place.local_size, self.comm.device)
            self.cleanup = stack.pop_all()

    def _join(self, place: placement.Placement, stack: ExitStack) -> None:
        options, self._watchdog = self.options, None
        placement.take_place()
        connection = connect(place, options.device, options.transport, options.timeout_s, stack)
        self.comm, self.devices = comm, _ = connection.comm, connection.devices
        if options.deterministic:
            devices.make_deterministic(comm.device, stack)
        if comm.size > 1:
            self._watchdog = watchdog = Watchdog(comm, connection.address, options.timeout_s)
            stack.push(lambda kind, error, trace: watchdog.close(error))
        else:
            stack.callback(LoneWatchdog(comm, options.timeout_s).close)
        stack.callback(end_workers)
        options.require_same(comm)

    def _open_folder(
        self, place: placement.Placement, stack: ExitStack
    ) -> tuple[RunDirectory | None, Progress | None]:
        if not self.options.folder:
            return None, None
        folder, store = self.options.folder, self.options.store or self.options.folder
        directory = RunDirectory(folder, store, self.comm, self.options.timeout_s)
        stack.push(lambda kind, error, trace: directory.close(error))
        directory.open(self.options.resume)
        if not place.one_host and not is_remote(directory.store):
            require_shared(directory.path, self.comm)
        progress = Progress(sys.stderr) if self.options.progress and place.rank == 0 else None
        log = Log(directory.path / "logs", place.rank, progress)
        stack.callback(log.close)
        if self._watchdog:
            self._watchdog.log_to(log.path)
        return directory, progress

    def _prepare_steps(self, saved_settings: dict[str, Any], stack: ExitStack) -> None:
        comm, device = self.comm, self.comm.device
        self.settings = settings = config.settle(self.options, saved_settings, comm)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(compat.allow_dynamic_shapes)
        torch.set_num_threads(settings.threads)
        if comm.links and comm.links.shared:
            comm.links.shared.allow_spinning(settings.threads)
        self.draws = Draws(settings.seed, comm)
        stack.callback(self.draws.detach)
        hosted = share(settings.lanes, comm.size, comm.rank)
        self.assignment = LaneAssignment(settings.lanes, hosted, device)
        self.signals, self.tracked = Signals(), Tracked(comm)
        self._state: dict[str, Any] = {}
        agreement = Agreement(self.tracked, self.draws, self.options.deterministic)
        self._runner = Runner(self.tracked, self.assignment, Stopwatch(), self.signals, agreement)
        stack.callback(self._runner.threads.close)
        stack.callback(self._runner.gatherer.close)
        self._precision = Precision(self.options.precision, device)
        self._passes = ForwardBackward(self._runner, self.tracked, self._precision)
        stack.callback(self._passes.hooks.attach, [])
        self._backlog, self.recorded = Backlog(self._passes, self._state), Recorded(self._state)
        self.module_state = self._runner.modules
        self.settle = partial(_settle, self._backlog, self._runner)
        stack.callback(self._backlog.guard.disarm)
        self._left_early: SamestepError | None = None
        self._models_sharded = 0

    def _prepare_records(
        self, directory: RunDirectory | None, progress: Progress | None, stack: ExitStack
    ) -> None:
        """The position, and what a run with a folder has: checkpoints, rows and progress."""
        options, settings, comm = self.options, self.settings, self.comm
        stopwatch, recording, self.checkpoints = self._runner.stopwatch, None, None
        if directory:
            conditions = restoring.conditions(
                settings, comm.device, options.precision, options.compress
            )
            policy = Policy(options, self._best, LossWindow(), conditions)
            saved = self.tracked, self._state
            self.checkpoints = manager = CheckpointManager(
                directory, policy, *saved, self.signals, self.draws, stopwatch, self.settle
            )
            stack.callback(manager.close)
            self.train_state = manager.train_state
            if comm.rank == 0:
                layout = Layout(comm.size, settings.lanes, comm.transport, comm.device)
                recording = Recording(directory.path, manager.log, policy.window, layout, progress)
        else:
            self.train_state = TrainState(settings.seed, self.draws, stopwatch, Observer())
        self.output = Output(self.train_state, options.log_every, options.loss_name, recording)
        stack.push(lambda kind, error, trace: self.output.close(self.stopped, error))
        self._count_steps()

    @property
    def stopped(self) -> bool:
        return self.signals.has_stopped

    def _count_steps(self) -> None:
        self._steps_seen = self.train_state.steps
        if self._watchdog:
            self._watchdog.count(self._steps_seen)

    def train(self, request: Request) -> Yielding[Result]:
        """A batch that it has seen before adds no samples."""
        batch = request.batch
        if self.checkpoints and isinstance(batch, Batch) and is_from_split(batch):
            self.train_state.train_on_split(partial(whole_checksum, batch))
        if self.train_state.has_answer(TRAIN):
            return (yield from self.stepper.repeat(request))
        with self.checkpoints.training_call() if self.checkpoints else nullcontext():
            result = yield from self.stepper.train(request)
        samples = batch.size * (self.train_state.steps > self._steps_seen)
        self._count_steps()
        self.output.after_call(result, samples)
        return result

    def parts(self, batch: Batch, train: Callable[[Request], Yielding[Result]]) -> Yielding[None]:
        """Without autograd it is one batch of an evaluation."""
        if fault := self._left_early:
            raise fault
        try:
            if torch.is_grad_enabled():
                yield from self._train_in_loop(batch, train)
            else:
                yield from self._evaluate_in_loop(batch)
        except GeneratorExit:
            if not is_failing():  # no error can be raised from here
                self._left_early = self.train_state.fault = parts.left_early()
                self._backlog.guard.arm(self._left_early, lambda _: False)
            raise

    def _train_in_loop(
        self, batch: Batch, train: Callable[[Request], Yielding[Result]]
    ) -> Yielding[None]:
        scaler, is_repeat = parts.scaler_of(self.tracked), self.train_state.has_answer(TRAIN)
        request = Request("parts", None, batch, calls_backward=True)
        if self.checkpoints and self.comm.rank == 0 and not self.train_state.has_trained:
            parts.mention_untracked_scaler(self.tracked)
        if scaler:  # this also starts it on a process whose lanes have no samples
            request = request._replace(
                loss_scale=scaler.scale(torch.ones((), device=self.comm.device))
            )
        skips = self._precision.scales or (self.options.skip_nonfinite and not scaler)
        with parts.refusing_loop_edits(self.tracked, self._state):
            result = yield from train(request._replace(keeps_nonfinite=not skips))
        self.recorded.add_training(result.metrics)
        if (
            result.skipped
            and not result.grad_norm
            and math.isnan(result.loss)
            and not (skips or is_repeat)
        ):
            parts.after_no_backward(self._backlog.guard, self.tracked, bool(result.metrics))
        if scaler and is_repeat:
            parts.overflow(self.tracked)

    def _evaluate_in_loop(self, batch: Batch) -> Yielding[None]:
        state, manager = self.train_state, self.checkpoints
        if not self.recorded.is_evaluating and not state.has_answer(EVALUATE):
            state.before_evaluation()
        key = seeds.derive(state.draws.next_evaluation(), state.calls)
        with state.paused():
            self.recorded.add_evaluation((yield from self.score(None, batch, key)))
        if manager and self.signals.agreed and manager.may_stop_evaluation():
            manager.stop_evaluation()

    def score(self, fn: evaluation.Score | None, batch: Batch, key: int) -> Yielding[Totals]:
        self._backlog.settle()
        return evaluation.one_batch(fn, batch, key, self._runner, self.tracked, self._precision)

    def figures(self) -> dict[str, Any]:
        if self._left_early:
            raise self._left_early
        is_evaluation, figures = self.recorded.has_scores, self.recorded.take()
        if not is_evaluation:
            return figures
        forget_evaluation(self.tracked.objects.values())
        return self._evaluated(dict(self.train_state.answer(EVALUATE) or figures))

    @property
    def state(self) -> dict[str, Any]:
        if self.options.skip_nonfinite or self._precision.scales:
            self._backlog.update_state()
        if not self.train_state.has_trained:
            records.defined(self._state)  # a checkpoint's, whose class comes below `Run`
        return self._state

    def track(self, objects: dict[str, Any]) -> None:
        self._runner.modules.note_script_edits()
        self.tracked.add(objects, self.train_state.context)
        if self.checkpoints:
            self.checkpoints.on_track(list(objects))
        self._runner.modules.look(self.tracked.modules())  # the loop's edits count from here
        self._runner.modules.tensors.note_versions()

    def shard(self, model: nn.Module, units: Any, weights: Any, spread: sharded.Spread) -> None:
        sharded.require_shardable(model)
        gatherer, tracked = self._runner.gatherer, self.tracked
        has_carry = any(isinstance(each, Carry) for each in tracked.objects.values())
        is_tracked = tracked.names().keys() & set(map(id, model.parameters()))
        if is_tracked or (not gatherer.is_in_use and (has_carry or self.stepper.has_begun)):
            raise SamestepError(
                "run.shard comes too late. Call it on the model before run.track, run.carry and "
                "the first step, and then make the optimizer."
            )
        tracked.require_alike("shard", dict((*model.named_parameters(), *model.named_buffers())))
        stored = None if weights is None else pretrained.open_weights(weights)
        key = seeds.derive(seeds.named(self.settings.seed, "shard"), self._models_sharded)
        self._models_sharded += 1
        spread(model, gatherer, units, stored, key)
        if gatherer.is_in_use:
            self.assignment.deal_in_turns(self.comm.rank, self.comm.size)

    def loader(self, dataset: Any, batch_size: int | None, options: dict[str, Any]) -> Loader:
        shared = dataset, self.train_state, self.assignment
        if (split := options.pop("split", None)) is not None:
            if split != "lanes" or not isinstance(dataset, IterableDataset):
                raise SamestepError(
                    f"split takes 'lanes', for an IterableDataset; not {split!r} for a "
                    f"{type(dataset).__name__}. One that is read by index needs no split."
                )
            by_lanes = ByLanes(dataset, self.assignment, self.comm, batch_size, **options)
            return self.output.know(ByLanesLoader(by_lanes, *shared))
        if isinstance(dataset, IterableDataset):
            streamed = Streamed(dataset, self.assignment, batch_size, **options)
            return self.output.know(StreamedLoader(streamed, *shared))
        source = Indexed(dataset, self.assignment, batch_size, **options)
        return self.output.know(Loader(source, *shared))

    def stream(self, tokens: Any, rows: int, block: int) -> Loader:
        source = Stream(tokens, self.assignment, rows, block)
        return self.output.know(Loader(source, source.tokens, self.train_state, self.assignment))

    def carry(self, name: str) -> Carry:
        if name in self.tracked.objects:
            raise SamestepError(f"{name!r} is tracked already. Give each carry its own name.")
        self.track({name: (carry := Carry(self.comm, self.assignment))})
        return carry

    def evaluate(self, fn: evaluation.Score, batches: Iterable[Batch]) -> dict[str, Any]:
        self._backlog.settle()
        manager, state = self.checkpoints, self.train_state
        may_stop = manager.may_stop_evaluation if manager else bool
        try:
            scores = evaluation.evaluate(
                fn, batches, self._runner, state, self.tracked, self._precision, may_stop
            )
        except Exception:
            state.evaluated(None)
            raise
        if scores is None:
            assert manager
            manager.stop_evaluation()
        return self._evaluated(scores)

    def _evaluated(self, scores: dict[str, Any]) -> dict[str, Any]:
        state = self.train_state
        state.evaluated(scores := state.as_recorded(scores))
        self._best.observe(scores, state.calls)
        return scores

    def close(self, error: BaseException | None, at_exit: bool) -> None:
        """`error` is what ends the script, if it doesn't end well."""
        if error is not None:
            if self.checkpoints and isinstance(error, Exception):
                self.checkpoints.after_failure()
            self.cleanup.__exit__(type(error), error, error.__traceback__)
            return
        with self.cleanup:
            if self._left_early:
                raise self._left_early
            if not self.stopped:
                self.comm.all_gather(END)
                self._backlog.settle()
                if self.checkpoints:
                    self.checkpoints.finish()
                if not at_exit:
                    self.stepper.unshard_all()
                mark_finished()
        if not at_exit and not self.stopped:
            self.signals.obey()


def _settle(backlog: Backlog, runner: Runner) -> None:
    backlog.settle()
    runner.modules.note_script_edits()


def _without_surplus(place: placement.Placement, options: Options) -> placement.Placement:
    """`-n auto` can't know the script's lanes, so processes that get none leave here."""
    flag = placement.number(os.environ, "SAMESTEP_LANES", 0)
    lanes = options.lanes or flag or options.default_lanes
    if not os.environ.get("SAMESTEP_AUTO") or not lanes or place.size <= lanes:
        return place
    if place.rank >= lanes:
        raise SystemExit(0)
    on_this_host = min(place.local_size, lanes - (place.rank - place.local_rank))
    return replace(place, size=lanes, local_size=on_this_host)
