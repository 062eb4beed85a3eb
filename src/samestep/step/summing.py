"""Runs a loss function on every lane of a batch, and sums the gradients."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep import metrics, seeds
from samestep.checkpoint.tracked import Tracked, parameters_of
from samestep.comm import Message
from samestep.data.batch import Batch
from samestep.errors import SamestepError
from samestep.lanes.lane import Running
from samestep.lanes.rounds import Rounds
from samestep.loop import TrainState
from samestep.parallel.accumulator import Gradients
from samestep.parallel.early import EarlySender
from samestep.parallel.reducer import Total, norm_of
from samestep.step import desync as drift
from samestep.step import losses, reentrant
from samestep.step.calls import Caller
from samestep.step.precision import Precision
from samestep.step.trace import Trace
from samestep.stopwatch import EXCHANGE


class Task(NamedTuple):
    what: str
    fn: Callable[[Any], Any]
    batch: Batch
    total: Total
    modules: list[nn.Module]


class Record(NamedTuple):
    """What all processes learn of one lane."""

    lane: int
    # The loss; where the caller defers, its position among the message's tensors.
    value: float
    samples: float
    has_graph: bool
    metrics: metrics.Packed | None


class Summed(NamedTuple):
    loss: float
    metrics: dict[str, Any]
    # What the summed gradient must be multiplied by; 0 if there is nothing to apply.
    scale: float
    # The lanes whose loss isn't finite.
    bad_lanes: list[int]


class Summer:
    def __init__(
        self, caller: Caller, tracked: Tracked, train_state: TrainState, precision: Precision
    ) -> None:
        self._caller, self._tracked, self._train_state = caller, tracked, train_state
        self._precision = precision
        self._key = seeds.named(train_state.seed, "train")
        # Loss functions whose graph was found to have no reentrant checkpoint.
        self._plain_graphs: set[object] = set()
        self._signers: weakref.WeakKeyDictionary[Total, drift.Signer] = weakref.WeakKeyDictionary()
        self.trace: Trace | None = None

    def sum(self, task: Task, edited: bool) -> Summed:
        """Every process calls this. It leaves this process's share of the sum in `task.total`.

        `edited` says that the parameters have been written since the last update.
        """
        total, caller = task.total, self._caller
        sign = self._signer(total).sign(edited) if caller.transport.size > 1 else None

        def more(rounds: Rounds, records: list[Record], tensors: list[torch.Tensor]) -> Any:
            if not caller.defers:
                return [total.payload(), sign]
            # The sum is queued before any loss is read, so its norm is fetched along with them.
            mine = [total.payload(), any(record.has_graph for record in records)]
            notes = [message.payload for message in rounds.finish(mine, ())]
            self._exchange(
                total, [payload[0] for payload in notes], any(payload[1] for payload in notes)
            )
            tensors.append(total.squares())
            return [len(tensors) - 1, sign]

        early = total.begin()
        try:
            messages = self._run(task, total.local.add, more, early)
            # This may raise, so it comes before the sum: a process that left in the middle of that
            # would fill its rows again while a slower one still writes its result there.
            summed = self._figures(messages, task.batch.size)
        except BaseException:
            total.channel.abandon()
            raise

        notes = [message.payload[1][0] for message in messages]
        if caller.defers:
            total.take_squares([m.tensors[at] for m, at in zip(messages, notes, strict=True)])
        else:
            self._exchange(total, notes, bool(summed.scale))
        if sign and drift.is_possible([message.payload[1][1] for message in messages]):
            self._tracked.require_equal(task.what)
        return summed

    def _figures(self, messages: list[Message], batch_size: int) -> Summed:
        """Joins all lanes' records, so every process gets the same figures or the same error."""
        defers = self._caller.defers
        tally, weighted, count, has_graph, bad_lanes = metrics.Tally(), 0.0, 0.0, False, []
        for message in messages:
            for lane, value, lane_count, lane_has_graph, packed in message.payload[0]:
                if defers and lane_count:
                    value = message.tensors[value].item()
                weighted += value * lane_count
                count += lane_count
                has_graph |= lane_has_graph
                if not math.isfinite(value):
                    bad_lanes.append(lane)
                if packed:
                    tally.add(packed, message.tensors)
        if count and not has_graph:
            raise SamestepError(
                "The loss doesn't depend on any parameter that requires a gradient. Check for "
                ".detach(), torch.no_grad() and frozen layers."
            )
        scale = batch_size / count / self._precision.scale if count and not bad_lanes else 0.0
        return Summed(weighted / count if count else math.nan, tally.result(), scale, bad_lanes)

    def _signer(self, total: Total) -> drift.Signer:
        if (signer := self._signers.get(total)) is None:
            signer = self._signers[total] = drift.Signer(total.parameters)
        return signer

    def _exchange(self, total: Total, notes: list[Any], wanted: bool) -> None:
        self._train_state.stopwatch.switch(EXCHANGE)
        if wanted:
            total.sum(notes)
        else:
            total.drop()

    def lanes_with_bad_gradients(self, task: Task) -> dict[int, str]:
        """Every process calls this. It runs the lanes again, since the sum hides the guilty one."""
        names, found = self._tracked.names(), []

        def examine(lane: int, gradients: Gradients | None) -> None:
            for parameter, gradient in zip(task.total.parameters, gradients or (), strict=False):
                whole = (
                    gradient.coalesce() if gradient is not None and gradient.is_sparse else gradient
                )
                if not math.isfinite(norm_of([whole])):
                    found.append([lane, names[id(parameter)]])
                    return

        messages = self._run(task, examine, lambda *_: found)
        return dict(sorted(tuple(pair) for message in messages for pair in message.payload[1]))

    def _run(
        self,
        task: Task,
        take: Callable[[int, Gradients | None], None],
        more: Callable[[Rounds, list[Record], list[torch.Tensor]], Any],
        early: EarlySender | None = None,
    ) -> list[Message]:
        what, fn, batch, total, modules = task
        parameters, trace, defers = total.parameters, self.trace, self._caller.defers
        records: list[Record] = []
        tensors: list[torch.Tensor] = []
        wrapped = self._precision.wrap(fn)
        versions = [parameter._version for parameter in parameters]

        def work(running: Running, part: Any) -> None:
            index, _, _, size = running.lane
            if trace:
                trace.part(running, part)
            loss = losses.read(wrapped(part), size)
            if versions != [parameter._version for parameter in parameters]:
                self._refuse_write(parameters, versions)
            packed = metrics.pack(loss.metrics, size, tensors, defers) if loss.metrics else None
            # The true denominator is known only once all lanes have run. The batch's size stands
            # in for it, and is right unless a lane returns a Mean or None.
            weight = self._precision.scale * loss.count / batch.size
            sender = early if early and total.local.awaits_only(index) else None
            gradients = losses.differentiate(
                loss, weight, parameters, running, watch.is_reentrant, sender
            )
            value: float = 0.0
            if loss.value is not None and defers:
                value = len(tensors)
                tensors.append(loss.value.detach().clone())
            elif loss.value is not None:
                value = loss.value.item()
            if trace:
                shown = 0.0 if loss.value is None else loss.value.item()
                trace.lane(running, shown, loss.count, parameters, gradients)
            take(index, gradients)
            records.append(Record(index, value, loss.count, gradients is not None, packed))

        def outcome(rounds: Rounds) -> tuple[Any, list[torch.Tensor]]:
            return [sorted(records), more(rounds, records, tensors)], tensors

        key = seeds.derive(self._key, self._train_state.calls)
        operation = f"{what} (call {self._train_state.calls + 1}, parameters {total.name})"
        shape = getattr(fn, "__code__", None), total.name
        search = shape not in self._plain_graphs
        with reentrant.Watch(lambda: parameters_of(modules), search) as watch:
            messages = self._caller.call(operation, batch, key, modules, work, outcome)
        if search and not watch.found and any(record.has_graph for record in records):
            self._plain_graphs.add(shape)
        return messages

    def _refuse_write(self, parameters: list[torch.Tensor], versions: list[int]) -> None:
        changed = next(p for p, was in zip(parameters, versions, strict=True) if p._version != was)
        raise SamestepError(
            f"fn changed the parameter {self._tracked.names()[id(changed)]} in place, so each lane "
            "would see other weights. Edit parameters between steps, or make it a buffer."
        )
