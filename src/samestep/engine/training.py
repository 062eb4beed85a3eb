"""`run.step`, `run.backward` and `run.parts`. The step is `Stepper._train`."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from samestep.base import compat, seeds
from samestep.base.errors import SamestepError
from samestep.base.stopwatch import EXCHANGE, OTHER, UPDATE
from samestep.config import Options
from samestep.data.batch import Batch, is_from_split, mark_trained
from samestep.engine import allocator, desync
from samestep.engine.backlog import Backlog
from samestep.engine.carry import keep_carried
from samestep.engine.forward_backward import (
    ForwardBackward,
    Gradients,
    LaneReport,
    Request,
    Task,
    unit_of,
)
from samestep.engine.result import Figures, Result, Unread, read_lanes
from samestep.engine.verdict import decide, total_of
from samestep.lanes.scheduler import Yielding
from samestep.parallel.optimizer import (
    FlatUpdater,
    Updater,
    is_observed,
    require_no_gradients,
    update_each,
)
from samestep.parallel.reducer import GradientReport, Reducer, ReducerBase, signature
from samestep.parallel.sharded import updates
from samestep.parallel.sharded.reducer import ShardedReducer
from samestep.parallel.sharded.shards import shard_of
from samestep.parallel.state import unshard
from samestep.position.record import TRAIN
from samestep.position.state import TrainState

# The first calls allocate what stays, such as the optimizer's state, and free what won't recur.
_SETTLED_AFTER = 3


class StepReport(NamedTuple):
    """What each process tells the others, in the one all-gather that a step has."""

    lanes: list[LaneReport]
    gradients: GradientReport
    weights: desync.Sign | None
    # Where the checksums of a split batch that lies on a GPU are among the tensors.
    batch_sums: int | None
    optimizer_is_observed: bool


class Stepper:
    def __init__(
        self, passes: ForwardBackward, backlog: Backlog, train_state: TrainState, options: Options
    ) -> None:
        self._passes, self._backlog, self._train_state = passes, backlog, train_state
        self._runner, self._tracked, self._options = passes.runner, passes.tracked, options
        self._key = seeds.named(train_state.seed, "train")
        self._calls_here = 0
        # Where the last call failed, and the seed that followed it.
        self._failure = "", 0
        self._updaters: weakref.WeakKeyDictionary[Optimizer, Updater[Any]]
        self._updaters = weakref.WeakKeyDictionary()
        self._checks: weakref.WeakKeyDictionary[ReducerBase, desync.DesyncCheck]
        self._checks = weakref.WeakKeyDictionary()
        # Those of run.backward. Two, for a loop that freezes one model while it trains another.
        self._reducers: list[ReducerBase] = []

    def _train(self, task: Task) -> Yielding[Result]:
        """Every process calls this. Without an optimizer it adds the gradient to `.grad`."""
        request, (what, _, batch, optimizers, clip, *_) = task.request, task.request
        runner, reducer, backlog = self._runner, task.reducer, self._backlog
        device, stopwatch, check = runner.comm.device, runner.stopwatch, self._checks[reducer]
        tensors: list[torch.Tensor] = []
        if not optimizers:
            check.note_update()  # the script's own update is an edit that hides no difference
        sign = check.sign(tensors, device) if runner.comm.size > 1 else None
        sums_at = runner.agreement.note_step(batch, optimizers, clip, tensors)

        # Each lane's gradients go to the reducer as they appear, and full buckets leave at once.
        reducer.begin()
        try:
            call = yield from self._passes.run(task, reducer, tensors)
            observed = any(map(is_observed, optimizers))
            mine = StepReport(call.reports, reducer.flush(), sign, sums_at, observed)
            reports, sent = runner.all_gather(call, mine, tensors)
            by_rank, gradients, signs, batch_sums, observers = zip(*reports, strict=True)
            lanes = [(r, LaneReport.of(*e)) for r, e in runner.assignment.in_lane_order(by_rank)]
            # These may raise, so they come before the sum: a process that left in the middle of
            # that would fill its buffers again while a slower one still reads them.
            total = total_of(lanes, sent, device)
            lane_figures = read_lanes(lanes, sent) if device.type == "cpu" else None
        except BaseException:
            reducer.abandon()
            raise

        # From here on every process has the same figures, and so takes the same decisions.
        stopwatch.switch(EXCHANGE)
        squared_norm = reducer.finish(gradients)
        differs = desync.differs(signs, sent) if sign else False
        if differs is True:
            self._tracked.require_equal(what, task.step - 1)
            differs = False
        if sums_at is not None:
            differs = differs | desync.tensors_differ(batch_sums, sent)
        halted, tolerates = backlog.halted | differs, self._options.skip_nonfinite
        unit = unit_of(batch, total.count, total.is_sum)
        precision, keeps = self._passes.precision, request.keeps_nonfinite
        verdict = decide(total, unit, squared_norm, clip, precision, tolerates, halted, keeps)

        runner.modules.end(undo=verdict.nonfinite | halted)  # or statistics would keep the NaN

        stopwatch.switch(UPDATE)
        if len(optimizers) == 1:
            updater = self._updaters[optimizers[0]]
            updater.update(optimizers[0], verdict.factor, verdict.skipped, any(observers))
            stopwatch.switch(EXCHANGE)
            updater.all_gather_parameters()
        elif not verdict.skipped and optimizers and isinstance(reducer, ShardedReducer):
            updates.update_on_owners(optimizers, reducer, verdict.factor, any(observers))
        elif not verdict.skipped and optimizers:
            update_each(optimizers, reducer, verdict.factor, any(observers))
        elif not verdict.skipped:
            pairs = zip(reducer.parameters, reducer.gradients(verdict.factor), strict=True)
            (request.take or add_to_grad)([(p, new) for p, new in pairs if new is not None])
        if optimizers:
            check.note_update()
        stopwatch.switch(OTHER)

        figures: Figures | Unread
        if lane_figures:
            backlog.conclude(task, figures := Figures(verdict, False, lane_figures))
        else:
            backlog.defer(
                task, figures := Unread(verdict, differs, lanes, sent), verdict.fails | differs
            )
            if not optimizers:
                backlog.settle()  # before the script's own update
        keep_carried(call.lanes, unless=tolerates and verdict.bad_loss)
        result = figures.result()
        if request.fn is None:  # `run.figures` adds up the batches, and needs their counts
            read = figures if isinstance(figures, Figures) else figures.figures
            result = replace(result, metrics=dict(read.lanes.totals))
        return self._count(batch, result)

    def _count(self, batch: Batch, result: Result) -> Result:
        state = self._train_state
        from_loader = not is_from_split(batch)
        state.trained(mark_trained(batch, state.iterations), result, from_loader)
        return result

    def repeat(self, request: Request) -> Yielding[Result]:
        """In a body that a resume runs again, a call trains nothing and gives what it gave then."""
        fields = self._train_state.answer(TRAIN)
        if request.fn is None:  # the code below the loop may use the body's variables
            self._train_state.draws.close()
            yield from self._passes.run(self._task(request), _Nowhere(), [])
            self._runner.modules.end(undo=True)
            self._runner.agreement.forget()
        return self._count(request.batch, Result(*fields))

    def train(self, request: Request) -> Yielding[Result]:
        self._begin()
        state, task = self._train_state, self._task(request)
        try:
            return (yield from self._train(task))
        except (Exception, GeneratorExit):
            # Or a script that goes on would draw from the generators of whichever lane ran last.
            # Each error in a row gets a new seed, so that a retry doesn't draw the same batch.
            place = f"after an error in {state.context} call {state.calls}"
            last_place, key = self._failure
            key = seeds.named(key if place == last_place else state.seed, place)
            self._failure = place, key
            self._runner.modules.end(undo=True)
            state.draws.seed(key)
            state.record.leave_out()
            raise

    def _task(self, request: Request) -> Task:
        state, modules, optimizers = self._train_state, self._tracked.modules(), request.optimizers
        is_sharded = self._runner.gatherer.is_in_use
        for each in optimizers if is_sharded else ():
            updates.require_supported(each)
        if len(optimizers) == 1:
            if (updater := self._updaters.get(optimizers[0])) is None:
                kind = updates.ShardedUpdater if is_sharded else FlatUpdater
                updater = self._updaters[optimizers[0]] = kind(optimizers[0])
            reducer = updater.prepare(optimizers[0], self._new_reducer)
        elif optimizers:
            listed = [p for each in optimizers for g in each.param_groups for p in g["params"]]
            reducer = self._reducer_of(list({id(p): p for p in listed if p.requires_grad}.values()))
        else:
            reducer = self._reducer_of(compat.trainable(modules))
            if is_sharded and not request.takes_owned:
                _refuse_sharded(request.what, reducer.parameters)
            self._backlog.guard.review(reducer.parameters)
        if optimizers:
            require_no_gradients(reducer.parameters)
        if self._options.folder and not all(map(self._is_tracked, optimizers)):
            self._train_state.observer.say(
                "this optimizer isn't tracked, so a resume would lose its state. Pass it to "
                "run.track."
            )
        key = seeds.derive(self._key, state.calls)
        return Task(request, modules, reducer, key, state.calls + 1, state.steps + 1)

    def _reducer_of(self, parameters: list[torch.Tensor]) -> ReducerBase:
        wanted = signature(parameters)
        reducer = next((each for each in self._reducers if each.signature == wanted), None)
        if reducer is None:
            reducer = self._new_reducer(parameters)
            self._reducers = [reducer, *self._reducers[:1]]
        return reducer

    @property
    def has_begun(self) -> bool:
        return self._calls_here > 0

    def _begin(self) -> None:
        self._train_state.before_training()
        self._train_state.draws.close()
        self._calls_here += 1
        if self._calls_here == _SETTLED_AFTER and self._runner.comm.device.type == "cpu":
            allocator.keep_freed_memory()

    def _is_tracked(self, optimizer: Optimizer) -> bool:
        return any(optimizer is each for each in self._tracked.objects.values())

    def unshard_all(self) -> None:
        for optimizer in filter(self._is_tracked, list(self._updaters)):
            if not updates.shards_in(optimizer):  # that state may not fit
                unshard(optimizer)

    def _new_reducer(self, parameters: list[torch.Tensor]) -> ReducerBase:
        names, assignment = self._tracked.names(), self._runner.assignment
        lanes, device = assignment.lanes, assignment.device
        if not parameters:
            raise SamestepError(
                "There is no parameter to train. Call run.track(model=model) first, and check "
                "that some of its parameters have requires_grad."
            )
        for parameter in parameters:
            if id(parameter) not in names:
                raise SamestepError(
                    f"The optimizer holds a parameter of shape {list(parameter.shape)} that is in "
                    "no tracked model, so it would be neither kept equal nor saved. Call "
                    "run.track(model=model, optimizer=optimizer) with every model that is trained."
                )
            if parameter.device.type != device.type:
                raise SamestepError(
                    f"{names[id(parameter)]} is on {parameter.device}, but this process trains on "
                    f"{device}. Call model.to(run.device) before you make the optimizer."
                )
        compresses = self._options.compress is not None
        reducer = (
            ShardedReducer(parameters, lanes, self._runner.gatherer, compresses)
            if self._runner.gatherer.is_in_use
            else Reducer(parameters, lanes, self._runner.comm, compresses)
        )
        self._checks[reducer] = desync.DesyncCheck(parameters)
        return reducer


def _refuse_sharded(what: str, parameters: list[torch.Tensor]) -> None:
    if shard := next(filter(None, map(shard_of, parameters)), None):
        raise SamestepError(
            f"run.{what} leaves the whole gradient in .grad, and {shard.name} is sharded. Use "
            "run.step(fn, batch, optimizer, clip=...), with more lanes in place of accumulation."
        )


def checked(optimizer: Any, clip: float | None) -> tuple[Sequence[Optimizer], float | None]:
    """The arguments of `run.step`."""
    optimizers = optimizer if isinstance(optimizer, list | tuple) and optimizer else (optimizer,)
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise SamestepError(
                "run.step(fn, batch, optimizer) needs a torch optimizer or a list of them, not a "
                f"{type(each).__name__}. For anything else, use run.backward and step it yourself."
            )
        if isinstance(each, torch.optim.LBFGS):
            raise SamestepError(
                "LBFGS needs a closure, so run.step can't drive it. Call optimizer.step(closure) "
                "yourself, with run.backward(fn, batch) in the closure."
            )
    if clip is not None and not clip >= 0:
        raise SamestepError(f"clip is the largest gradient norm, or 0 or None for none: {clip}.")
    return optimizers, clip or None


class _Nowhere:
    def add(self, lane: int, index: int, gradient: torch.Tensor) -> None:
        pass

    def end_lane(self, lane: int) -> None:
        pass


def add_to_grad(gradients: Gradients) -> None:
    for parameter, new in gradients:
        if (held := parameter.grad) is None:
            parameter.grad = new
        elif held.is_sparse:
            parameter.grad = (held + new).coalesce() if new.is_sparse else new + held
        else:
            held.add_(new)
