"""Gradient accumulation with one exchange an update, which is DDP's `no_sync`.

A process's own sum would depend on the lanes that it hosts, so each lane keeps one. A batch's
factor is known only when all lanes have run. Until then its gradients wait beside those sums.
"""

from collections.abc import Iterator, Sequence
from typing import cast

import torch

from samestep.base import scalars
from samestep.base.scalars import Scalar
from samestep.base.stopwatch import EXCHANGE, OTHER
from samestep.engine.backlog import Backlog
from samestep.engine.call import Runner
from samestep.engine.hooks import GradientHooks
from samestep.engine.lane_sums import LaneSums, OfOneLane, SumKey, plus
from samestep.engine.passes import Task
from samestep.engine.step import Step, add_to_grad
from samestep.parallel import flat
from samestep.parallel.reducer import Gradients, ReducerBase, squared_norm
from samestep.trace import hashes, rows


class _Unsent:
    """It stands in a `Step` for the reducer, and sends only each lane's norm and hash."""

    is_hashed, hash = False, 0

    def __init__(self, reducer: ReducerBase, names: dict[int, str], sums: LaneSums) -> None:
        self.parameters, self.positions = reducer.parameters, reducer.positions
        self.name, self._device, self._sums = reducer.name, reducer.comm.device, sums
        self.names = [names[id(each)] for each in self.parameters]

    def begin(self) -> None:
        self._batch: dict[int, OfOneLane] = {}

    def add(self, lane: int, index: int, gradient: torch.Tensor) -> None:
        own, key = self._batch.setdefault(lane, {}), (self.names[index], gradient.is_sparse)
        own[key] = flat.wide(own[key]) + gradient if key in own else gradient

    def end_lane(self, lane: int) -> None:
        pass

    def flush(self) -> list[tuple[float, int]]:
        lanes: list[Gradients] = [[own[key] for key in sorted(own)] for own in self._batch.values()]
        norms = [squared_norm(each, self._device) for each in lanes]
        hashed = [hashes.of_nest(each if self.is_hashed else []) for each in lanes]
        return [(float(norm), each.wait()) for norm, each in zip(norms, hashed, strict=True)]

    def abandon(self) -> None:
        self._batch = {}

    def finish(self, reports: Sequence[list[tuple[float, int]]]) -> Scalar:
        """Not the sum's squared norm, but it is finite if each lane's is. No front clips by it."""
        lanes = [each for report in reports for each in report]
        self.hash = sum(each for _, each in lanes)
        return scalars.sorted_sum([norm for norm, _ in lanes])

    def gradients(self, factor: Scalar) -> Gradients:
        """The commit's call. The batch goes into the lanes' sums, and nothing to `.grad`."""
        for lane in list(self._batch):
            own = self._sums.by_lane.setdefault(lane, {})
            for key, total in self.totals(lane, factor):
                own[key] = total
        self._sums.has_begun = True
        return [None] * len(self.parameters)

    def totals(self, lane: int, factor: Scalar) -> Iterator[tuple[SumKey, torch.Tensor]]:
        """The lane's sums with this batch, which is freed on the way. It edits no old sum."""
        earlier, new = self._sums.by_lane.get(lane, {}), self._batch.pop(lane, {})
        # As backward would give them, so that the reducer's buckets fill one after another.
        for key in [*new, *(key for key in earlier if key not in new)]:
            if key in new:
                gradient = flat.wide(new.pop(key))
                yield key, plus(gradient * scalars.on(gradient, factor), earlier.get(key))
            else:
                yield key, earlier[key]


class AccumulatingStep(Step):
    """A batch of an update without an optimizer. Only the commit changes the lanes' sums."""

    def __init__(self, runner: Runner, hooks: GradientHooks, backlog: Backlog, task: Task) -> None:
        assert task.request.accumulation and not task.request.optimizers
        (self._sums, self._is_last), self._reducer = task.request.accumulation, task.plan.reducer
        self._unsent = _Unsent(self._reducer, runner.tracked.names(), self._sums)
        plan = task.plan._replace(reducer=cast(ReducerBase, self._unsent))
        super().__init__(runner, hooks, backlog, task._replace(plan=plan))

    def reduce(self) -> None:
        super().reduce()
        if not self._is_last:
            return
        if self.verdict.skipped:  # the earlier batches still count
            self._unsent.abandon()
        norm = self._exchange()
        is_finite = scalars.is_finite(norm)
        if self.request.keeps_nonfinite:  # an earlier batch may have overflowed
            nonfinite = self.verdict.nonfinite | scalars.negate(is_finite)
            self.verdict = self.verdict._replace(nonfinite=nonfinite)
        if self._evidence:  # so that a resume's row also vouches for the sums that were saved
            self._summed = self._reducer.hash, norm
            if self._lane_figures:
                summed = rows.short(self._reducer.hash % 2**64 if is_finite else None)
                self._row = self._row._replace(gradient=summed)

    def _exchange(self) -> Scalar:
        """Sums the lanes' sums, and gives the squared norm."""
        reducer, comm, unsent = self._reducer, self.runner.comm, self._unsent
        positions = {name: index for index, name in enumerate(unsent.names)}
        reducer.is_hashed = unsent.is_hashed
        reducer.begin()
        try:
            for lane in self.runner.membership.lanes_by_rank[comm.rank]:
                for (name, _), total in unsent.totals(lane, self.verdict.factor):
                    if name in positions:  # or it has been frozen since
                        reducer.add(lane, positions[name], total)
                reducer.end_lane(lane)
            reports = comm.payloads("the lanes' sums", reducer.flush())
        except BaseException:
            reducer.abandon()
            raise
        return reducer.finish(reports)

    def commit(self) -> None:
        super().commit()
        if self._is_last:
            self._sums.clear()
            self.runner.stopwatch.switch(EXCHANGE)
            pairs = zip(self._reducer.parameters, self._reducer.gradients(1.0), strict=True)
            (self.request.take or add_to_grad)([(p, new) for p, new in pairs if new is not None])
            self.runner.stopwatch.switch(OTHER)
