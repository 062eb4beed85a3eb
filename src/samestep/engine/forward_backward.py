"""Each lane's forward and backward pass."""

# Or the annotations of the inner functions would be evaluated in every step.
from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from samestep import metrics
from samestep.base import compat, scalars
from samestep.base.errors import SamestepError, notice_once
from samestep.base.scalars import Scalar
from samestep.data.batch import Batch, filled_in
from samestep.engine import body, losses, untracked
from samestep.engine.hooks import Hooks, hand_over
from samestep.engine.losses import Loss, read_loss
from samestep.engine.precision import Precision
from samestep.engine.runner import Call, Runner
from samestep.lanes.lane import Running
from samestep.lanes.scheduler import Yielding
from samestep.parallel import flat
from samestep.parallel.reducer import ReducerBase
from samestep.state.modules import written_parameter
from samestep.state.tracked import Tracked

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
    # A loss with one cross entropy in it counts by that one's targets, and not by its samples.
    counts_targets: bool = False
    # What the code has multiplied its losses by; and whether a NaN is the caller's to deal with.
    loss_scale: torch.Tensor | None = None
    keeps_nonfinite: bool = False
    # It gets each parameter with its gradient, which is then not added to `.grad`.
    take: Callable[[Gradients], None] | None = None
    # The caller knows that a sharded parameter's gradient is only on its owner.
    takes_owned: bool = False
    # For `samestep check`: it is given a lane's part, and entered around the script's code.
    observe: Callable[[Any], AbstractContextManager[None]] | None = None


class Task(NamedTuple):
    """A request, with what the run has for it."""

    request: Request
    modules: list[nn.Module]
    reducer: ReducerBase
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

    @classmethod
    def of(cls, lane: int, loss: Sequence[Any], *others: Any) -> LaneReport:
        """From the fields as they arrive, in lists."""
        return cls(lane, metrics.Entry(*loss), *others)


class Sink(Protocol):
    """Where the gradients go. Parameters go by their position in the task's reducer."""

    def add(self, lane: int, index: int, gradient: torch.Tensor) -> None: ...
    def end_lane(self, lane: int) -> None: ...


class ForwardBackward:
    def __init__(self, runner: Runner, tracked: Tracked, precision: Precision) -> None:
        self.runner, self.tracked, self.precision = runner, tracked, precision
        self.hooks = Hooks()
        self._calls: Counter[object] = Counter()
        # The functions whose graph was found to end in tracked parameters alone.
        self._plain: set[object] = set()

    def run(self, task: Task, sink: Sink, tensors: list[torch.Tensor]) -> Yielding[Call]:
        """Its reports are `LaneReport`s, which refer to what it appends to `tensors`."""
        request, parameters = task.request, task.reducer.parameters
        versions = list(map(compat.version, parameters))
        lanes, device = self.runner.assignment.lanes, self.runner.comm.device
        is_inspected = lanes > 1 and losses.is_inspected(task.call)

        def forward_backward(running: Running, part: Any) -> Yielding[LaneReport]:
            index, _, _, size = running.lane
            counts, has_graph = None, False

            def differentiate(loss: Loss, retain_graph: bool, inputs: Tensors) -> None:
                nonlocal counts, has_graph
                self._refuse_writes(parameters, versions)
                if is_inspected and counts is None:
                    counts = losses.denominators(loss, running, tensors)
                has_graph |= self._backward(task, running, loss, sink, retain_graph, inputs)

            if request.calls_backward:
                loss = yield from self._body(task, running, part, differentiate)
                packed = metrics.pack(loss.metrics, size, tensors)
            else:
                assert request.fn
                with _observed(request, part), self.precision.autocast():
                    returned = request.fn(part)
                loss = read_loss(returned, size)
                packed = metrics.pack(loss.metrics, size, tensors)
                differentiate(loss, False, ())
            self._refuse_writes(parameters, versions)
            sink.end_lane(index)
            value = loss.value
            if request.observe:
                running.loss = loss
            if value is not None and device.type != "cpu":
                value = value.detach().to(device)
            entry = metrics.mean(value, loss.count, tensors)
            return LaneReport(index, entry, has_graph, packed, loss.kind, counts)

        fn, trained = request.fn, task.reducer.positions
        operation = f"{request.what} (call {task.call}, parameters {task.reducer.name})"
        self._calls[code := getattr(fn, "__code__", None)] += 1
        watching: AbstractContextManager[None] = nullcontext()
        if fn and not request.calls_backward and self._calls[code] <= untracked.CALLS:
            self.runner.adopt_meters(fn)
            watching = watching if self.runner.comm.rank else untracked.watching(fn, task.modules)
        self.hooks.attach(compat.trainable(task.modules))
        self.hooks.set_aside()
        try:
            with body.intercepting() if request.calls_backward else watching:
                work = task.key, task.modules, forward_backward, trained
                return (yield from self.runner.run(operation, request.batch, *work, fn is None))
        except BaseException:
            self.hooks.discard()
            raise
        finally:
            self.hooks.put_back()

    def _body(
        self, task: Task, running: Running, part: Any, differentiate: body.Differentiate
    ) -> Yielding[Loss]:
        """Runs code that calls `backward` itself. Its loss is the sum over those calls."""
        request, precision = task.request, self.precision

        def without_autocast(loss: Loss, retain_graph: bool, inputs: Tensors) -> None:
            with precision.autocast(enabled=False):
                differentiate(loss, retain_graph, inputs)

        own = body.Body(running, without_autocast, task.reducer.positions, request.counts_targets)
        with _observed(request, part), precision.autocast(), own.running():
            if request.fn:
                own.record(request.fn(part))
            else:
                yield part
        loss = own.loss
        if loss.value is None and running.has_own_gradients:
            loss = Loss(torch.zeros((), device=running.device), float(running.lane.size), {})
        if running.tokens or running.has_own_gradients:
            differentiate(loss, False, ())  # what no intercepted call has passed on
        if loss.value is not None and request.loss_scale is not None:
            loss = loss._replace(value=loss.value / request.loss_scale.to(loss.value.device))
        if loss.value is not None and not request.fn and "loss" not in own.recorded:
            times = running.filled if loss.kind == losses.SUMMED else 1
            own.recorded["loss"] = metrics.Mean(loss.value * times, loss.count)
        return loss._replace(metrics=own.recorded)

    def _backward(
        self,
        task: Task,
        running: Running,
        loss: Loss,
        sink: Sink,
        retain_graph: bool,
        inputs: Tensors,
    ) -> bool:
        """Also from the tokens, for what other lanes' losses send this way through collectives."""
        roots = list(running.tokens.values())
        seeds = [torch.empty_like(token) for token in roots]
        size = task.request.batch.size
        has_graph = loss.value is not None and loss.value.requires_grad
        count = float(loss.count) if roots else loss.count  # without a loss it passes on others'
        counts = loss.value is not None and (isinstance(count, torch.Tensor) or bool(count))
        if counts and loss.value is not None and (has_graph or running.has_own_gradients):
            seed, running.weight = self._weigh(size, running, loss._replace(count=count))
            if running.has_own_gradients:
                self.hooks.scale(seed)
            if has_graph:
                roots.append(loss.value)
                seeds.append(scalars.like(loss.value, seed))
        elif running.has_own_gradients:
            self.hooks.discard()
        if not roots and not running.has_own_gradients:
            return False
        lane, positions = running.lane.index, task.reducer.positions
        weight = running.weight
        is_weighted = isinstance(weight, torch.Tensor) or weight != 1
        is_empty = count == 0 if isinstance(count, torch.Tensor) else None

        def take(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
            nonlocal has_graph
            if (index := positions.get(id(parameter))) is not None:
                has_graph = True
                weighted = _weighted(gradient, weight, is_empty) if is_weighted else gradient
                sink.add(lane, index, weighted)

        running.take_gradient = take
        try:
            if roots:
                compat.backward(roots, seeds, inputs or self._inputs(task, roots), retain_graph)
            for parameter in self.hooks.parameters:
                # From `fn`'s own backward call; or torch.utils.swap_tensors has taken its hook.
                if parameter.grad is not None:
                    hand_over(parameter)
        finally:
            running.take_gradient, running.has_own_gradients = None, False
        return has_graph

    def _weigh(self, batch_size: int, running: Running, loss: Loss) -> tuple[Scalar, Scalar]:
        """The seed of the backward pass, and what its gradients are then multiplied by.

        Together they weight a lane by its count over `unit_of`. Equal lanes start from 1, as ranks
        do. Whether a Mean's are equal is known only later, so they always start from 1.
        """
        seed, weight, count = self.precision.scale, 1.0, loss.count
        if running.filled > 1 and loss.kind != losses.SUMMED:
            weight = count * running.filled / batch_size
            # torch.distributed may pass gradients between lanes, which must have their weight then.
            if running.uses_distributed or (
                isinstance(count, float) and count == running.lane.size
            ):
                seed, weight = seed * weight, 1.0
        if self.precision.scales and loss.value is not None and loss.value.dtype is torch.half:
            fitting = scalars.where(seed > _LARGEST_HALF_SEED, _LARGEST_HALF_SEED, seed)
            seed, weight = fitting, weight * seed / fitting
        return seed, weight

    def _inputs(self, task: Task, roots: list[torch.Tensor]) -> Tensors:
        """The leaves to which backward is confined, if the graph has others; it changes no bit.

        To search a graph is slow, so that is done once for a function that has shown none.
        """
        parameters = task.reducer.parameters
        key = getattr(task.request.fn, "__code__", None), task.reducer.name
        # A loop's body has no name by which to know it again.
        is_known = key in self._plain and bool(
            task.request.fn or not losses.is_inspected(task.call)
        )
        if is_known and len(self.hooks.parameters) == len(parameters):
            return ()
        leaves, may_reenter = compat.search_graph(roots)
        wanted = task.reducer.positions
        # Only parameters are left out: an input may need its gradient, for a hook or a `.grad`.
        others = [leaf for leaf in leaves if id(leaf) not in wanted]
        if others and not task.request.optimizers:
            self._mention_untracked(others, refuses=task.request.calls_backward)
        inputs = [leaf for leaf in others if not isinstance(leaf, nn.Parameter)]
        if len(inputs) == len(others):
            self._plain.add(key)
            return ()
        # A reentrant function hides its parameters from the search, so all of the graph must run.
        return () if may_reenter else [*parameters, *inputs]

    def _mention_untracked(self, leaves: list[torch.Tensor], refuses: bool) -> None:
        groups = [g for each in self.tracked.optimizers().values() for g in each.param_groups]
        held = {id(parameter) for group in groups for parameter in group["params"]}
        for leaf in (each for each in leaves if id(each) in held):
            text = (
                f"the optimizer holds a tensor of shape {list(leaf.shape)} that is in no tracked "
                "model, so it doesn't get the whole batch's gradient. Make it an nn.Parameter, and "
                "pass it or its module to run.track."
            )
            if refuses:
                raise SamestepError(text[0].upper() + text[1:])
            notice_once("an untracked parameter", text)

    def _refuse_writes(self, parameters: list[torch.Tensor], versions: list[int]) -> None:
        if versions != (now := list(map(compat.version, parameters))):
            changed = next(p for p, a, b in zip(parameters, versions, now, strict=True) if a != b)
            raise written_parameter(self.tracked.names()[id(changed)])


def _observed(request: Request, part: Any) -> AbstractContextManager[None]:
    return request.observe(part) if request.observe else nullcontext()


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
