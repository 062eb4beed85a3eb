"""Each lane's forward and backward pass."""

# Or the annotations of the inner functions would be evaluated in every step.
from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from samestep import metrics
from samestep.base import compat, scalars
from samestep.base.scalars import Scalar
from samestep.base.stopwatch import NO_BLOCK
from samestep.data.batch import Batch, filled_in, is_stacked
from samestep.engine import body, losses
from samestep.engine.call import Call, HostedLane, Runner
from samestep.engine.hooks import GradientHooks, hand_over
from samestep.engine.lane_sums import Accumulation
from samestep.engine.losses import LaneLoss, read_loss
from samestep.engine.plan import Plan
from samestep.lanes.lane import Running
from samestep.parallel import flat
from samestep.state.modules import written_parameter

_LARGEST_HALF_SEED = 2.0**15


Tensors = Sequence[torch.Tensor]
Gradients = list[tuple[torch.Tensor, torch.Tensor]]


class Request(NamedTuple):
    """What the script asks for, with `run.step`, `run.backward` or `run.parts`; or a framework."""

    what: str
    # Without one, the parts are yielded to the script's loop.
    fn: Callable[[Any], Any] | None
    batch: Batch
    optimizers: Sequence[Optimizer] = ()
    clip: float | None = None
    # The code calls `backward` itself. Then `fn` returns metrics alone.
    calls_backward: bool = False
    # A framework's part may be a ready batch, whose samples the run doesn't know.
    is_framework: bool = False
    # What the code has multiplied its losses by; and whether a NaN is the caller's to deal with.
    loss_scale: torch.Tensor | None = None
    keeps_nonfinite: bool = False
    # It gets each parameter with its gradient, which is then not added to `.grad`.
    take: Callable[[Gradients], None] | None = None
    # The caller knows that a sharded parameter's gradient is only on its owner.
    takes_owned: bool = False
    # With it each lane keeps its own sum, until the update's last batch.
    accumulation: Accumulation | None = None
    # The step's number, if a framework counts otherwise than by batches.
    step: int | None = None
    # The run has saved for a stop. The step only leaves its row in the trace, and this ends it.
    stop: Callable[[], NoReturn] | None = None
    # For `check` and `replay`: it is given a lane's part, and entered around the script's code.
    observe: Callable[[Any], AbstractContextManager[None]] | None = None


class Task(NamedTuple):
    """A request, with what the engine has for it."""

    request: Request
    modules: list[nn.Module]
    plan: Plan
    key: int
    # These count from 1.
    call: int
    step: int


class LaneReport(NamedTuple):
    lane: int
    loss: metrics.Entry
    has_graph: bool
    metrics: metrics.Packed
    kind: str
    denominators: list[Any] | None
    width: float | None

    @classmethod
    def of(cls, lane: int, loss: Sequence[Any], *others: Any) -> LaneReport:
        """From the fields as they arrive, in lists."""
        return cls(lane, metrics.Entry(*loss), *others)


class Sink(Protocol):
    """Where the gradients go. Parameters go by their position in the task's reducer."""

    def add(self, lane: int, index: int, gradient: torch.Tensor) -> None: ...
    def end_lane(self, lane: int) -> None: ...


class Passes:
    """The forward and backward passes of one batch. Each gradient goes to `sink` as it appears."""

    def __init__(self, runner: Runner, hooks: GradientHooks, task: Task, sink: Sink) -> None:
        self.runner, self.hooks, self.task, self.sink = runner, hooks, task, sink
        self.request, reducer = task.request, task.plan.reducer
        self._parameters, self._positions = reducer.parameters, reducer.positions
        operation = f"{self.request.what} (call {task.call}, parameters {reducer.name})"
        self.call = Call(runner, operation, task.modules)
        # By lane. They refer to `tensors` by position, and travel with them.
        self.reports: dict[int, LaneReport] = {}
        self.tensors: list[torch.Tensor] = []
        # By lane, what its loss is a mean over, for `samestep check`.
        self._denominators: dict[int, list[Any]] = {}
        self._with_graph: set[int] = set()

    def run_lanes(self) -> None:
        """Calls the request's `fn` on each hosted lane's part."""
        with self._collecting():
            self.call.run(self._run_lane)

    def _run_lane(self, lane: HostedLane) -> None:
        fn = self.request.fn
        assert fn
        with lane:
            if self.request.calls_backward:
                with self._as_body(lane) as own:
                    own.record(fn(lane.part))
                return
            with _observed(self.request, lane.part), self.runner.precision.autocast():
                returned = fn(lane.part)
            loss = read_loss(returned, lane.lane.size)
            loss = losses.counted(loss, lane, is_stacked(self.request.batch))
            packed = metrics.pack(loss.metrics, lane.lane.size, self.tensors)
            self._differentiate(lane, loss, False, ())
            self._end_lane(lane, loss, packed)

    def parts(self) -> Iterator[Any]:
        """In place of `run_lanes`, for a loop whose body stands for `fn`."""
        with self._collecting(), self.call.one_by_one():
            for lane in self.call.lanes:
                with lane, self._as_body(lane):
                    yield lane.part

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        """Around all lanes."""
        task, request, hooks, fn = self.task, self.request, self.hooks, self.request.fn
        self._versions = list(map(compat.version, self._parameters))
        guard = body.intercepting() if request.calls_backward else NO_BLOCK
        hooks.attach(compat.trainable(task.modules))
        hooks.set_aside()
        try:
            with guard:
                self.call.start(request.batch, task.key, self._positions, fn)
                self._before_lanes()
                yield
        except BaseException:
            hooks.discard()
            raise
        finally:
            hooks.put_back()

    def _before_lanes(self) -> None:
        """The lanes have their parts, and none has run."""

    @contextmanager
    def _as_body(self, lane: HostedLane) -> Iterator[body.Body]:
        """Around code that calls `backward` itself. Its loss is the sum over those calls."""
        request, precision = self.request, self.runner.precision

        def without_autocast(loss: LaneLoss, retain_graph: bool, inputs: Tensors) -> None:
            with precision.autocast(enabled=False):
                self._differentiate(lane, loss, retain_graph, inputs)

        stacked = None if request.is_framework else is_stacked(request.batch)
        own = body.Body(lane, without_autocast, self._positions, stacked)
        with _observed(request, lane.part), precision.autocast(), own.running():
            yield own
        loss = own.loss
        if loss.value is None and lane.has_own_gradients:
            loss = LaneLoss(torch.zeros((), device=lane.device), float(lane.lane.size), {})
        if lane.tokens or lane.has_own_gradients:
            self._differentiate(lane, loss, False, ())  # what no intercepted call has passed on
        if loss.value is not None and request.loss_scale is not None:
            loss = loss._replace(value=loss.value / request.loss_scale.to(loss.value.device))
        if loss.value is not None and not request.fn and "loss" not in own.recorded:
            times = lane.filled if loss.kind == losses.SUMMED else 1
            own.recorded["loss"] = metrics.Mean(loss.value * times, loss.count)
        self._end_lane(lane, loss, metrics.pack(own.recorded, lane.lane.size, self.tensors))

    def _differentiate(
        self, lane: HostedLane, loss: LaneLoss, retain_graph: bool, inputs: Tensors
    ) -> None:
        index, count, _, _ = lane.lane
        self._refuse_writes()
        if count > 1 and self.request.observe and index not in self._denominators:
            self._denominators[index] = losses.denominators(loss, lane)
        if self._backward(lane, loss, retain_graph, inputs):
            self._with_graph.add(index)

    def _end_lane(self, lane: HostedLane, loss: LaneLoss, packed: metrics.Packed) -> None:
        index, value = lane.lane.index, loss.value
        self._refuse_writes()
        self.sink.end_lane(index)
        if value is not None and lane.device.type != "cpu":
            value = value.detach().to(lane.device)
        entry, has_graph = metrics.mean(value, loss.count, self.tensors), index in self._with_graph
        self.reports[index] = LaneReport(
            index, entry, has_graph, packed, loss.kind, self._denominators.get(index), loss.width
        )

    def _backward(
        self, running: Running, loss: LaneLoss, retain_graph: bool, inputs: Tensors
    ) -> bool:
        """Also from the tokens, for what other lanes' losses send this way through collectives."""
        roots = list(running.tokens.values())
        seeds = [torch.empty_like(token) for token in roots]
        size = self.request.batch.size
        has_graph = loss.value is not None and loss.value.requires_grad
        # Without a loss it passes on others'.
        count = float(loss.count) if roots and loss.kind != losses.BY_SHARE else loss.count
        counts = loss.value is not None and (isinstance(count, torch.Tensor) or bool(count))
        if counts and loss.value is not None and (has_graph or running.has_own_gradients):
            seed, running.weight = self._weigh(size, running, loss, count)
            if running.has_own_gradients:
                self.hooks.scale(seed)
            if has_graph:
                roots.append(loss.value)
                seeds.append(scalars.like(loss.value, seed))
        elif running.has_own_gradients:
            self.hooks.discard()
        if not roots and not running.has_own_gradients:
            return False
        lane, positions = running.lane.index, self._positions
        weight = running.weight
        is_weighted = isinstance(weight, torch.Tensor) or weight != 1
        is_empty = count == 0 if isinstance(count, torch.Tensor) else None

        def take(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
            nonlocal has_graph
            if (index := positions.get(id(parameter))) is not None:
                has_graph = True
                weighted = _weighted(gradient, weight, is_empty) if is_weighted else gradient
                self.sink.add(lane, index, weighted)

        running.take_gradient = take
        try:
            if roots:
                compat.backward(roots, seeds, inputs or self._inputs(roots), retain_graph)
            for parameter in self.hooks.parameters:
                # From `fn`'s own backward call; or torch.utils.swap_tensors has taken its hook.
                if parameter.grad is not None:
                    hand_over(parameter)
        finally:
            running.take_gradient, running.has_own_gradients = None, False
        return has_graph

    def _weigh(
        self, batch_size: int, running: Running, loss: LaneLoss, count: Scalar
    ) -> tuple[Scalar, Scalar]:
        """The seed of the backward pass, and what its gradients are then multiplied by.

        Together they weight a lane by its count over `unit_of`. Equal lanes start from 1, as ranks
        do. Whether a Mean's are equal is known only later, so they always start from 1.
        """
        seed, weight = self.runner.precision.scale, 1.0
        if running.filled > 1 and loss.kind != losses.SUMMED:
            weight = count * running.filled / batch_size
            # torch.distributed may pass gradients between lanes, which must have their weight then.
            is_by_size = isinstance(count, float) and count == running.lane.size
            # On a GPU the host can't know that a share is whole, and a weight would cost kernels.
            is_by_size |= loss.kind == losses.BY_SHARE and isinstance(count, torch.Tensor)
            if running.uses_distributed or is_by_size:
                seed, weight = seed * weight, 1.0
        if (
            self.runner.precision.scales
            and loss.value is not None
            and loss.value.dtype is torch.half
        ):
            fitting = scalars.where(seed > _LARGEST_HALF_SEED, _LARGEST_HALF_SEED, seed)
            seed, weight = fitting, weight * seed / fitting
        return seed, weight

    def _inputs(self, roots: list[torch.Tensor]) -> Tensors:
        """The leaves to which backward is confined, if the graph has others; it changes no bit.

        To search a graph is slow, so that is done once for a function that has shown none.
        """
        task, parameters = self.task, self._parameters
        key = getattr(task.request.fn, "__code__", None), task.plan.reducer.name
        # A loop's body has no name by which to know it again.
        is_known = key in self.hooks.plain and bool(
            task.request.fn or (task.call > 16 and task.call % 64)
        )
        if is_known and len(self.hooks.parameters) == len(parameters):
            return ()
        leaves, may_reenter = compat.search_graph(roots)
        wanted = self._positions
        # Only parameters are left out: an input may need its gradient, for a hook or a `.grad`.
        others = [leaf for leaf in leaves if id(leaf) not in wanted]
        if others:
            self.runner.lost_gradients.note_left_out(others, self.hooks.parameters)
        inputs = [leaf for leaf in others if not isinstance(leaf, nn.Parameter)]
        if len(inputs) == len(others):
            self.hooks.plain.add(key)
            return ()
        # A reentrant function hides its parameters from the search, so all of the graph must run.
        return () if may_reenter else [*parameters, *inputs]

    def _refuse_writes(self) -> None:
        parameters, versions = self._parameters, self._versions
        if versions != (now := list(map(compat.version, parameters))):
            changed = next(p for p, a, b in zip(parameters, versions, now, strict=True) if a != b)
            raise written_parameter(self.runner.tracked.names()[id(changed)])


def _observed(request: Request, part: Any) -> AbstractContextManager[None]:
    return request.observe(part) if request.observe else NO_BLOCK


def unit_of(batch: Batch, count: Scalar, is_sum: bool) -> Scalar:
    """The count that has weight 1 in the sum: a lane's mean size, or the only lane's `count`."""
    filled = filled_in(batch)
    return batch.size / filled if filled > 1 and not is_sum else count


def _weighted(
    gradient: torch.Tensor, weight: Scalar, is_empty: torch.Tensor | None
) -> torch.Tensor:
    wide = flat.wide(gradient)
    product: torch.Tensor = wide * scalars.on(wide, weight)
    if is_empty is not None:
        # A mean over nothing may have NaN for its gradient.
        values = compat.uncoalesced(product)[1] if product.is_sparse else product
        values.masked_fill_(scalars.on(wide, is_empty), 0)
    return product
