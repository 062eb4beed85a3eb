"""`run.evaluate`, and one batch of an evaluation whose loop is the caller's."""

# Or the annotations of the inner functions would be evaluated in every step.
from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from samestep import metrics
from samestep.base import seeds
from samestep.base.errors import Repeat, SamestepError
from samestep.base.targets import averaging, counting_targets
from samestep.comm.transfers import Fetch
from samestep.data.batch import Batch
from samestep.engine.body import Body
from samestep.engine.call import Call, HostedLane, Runner
from samestep.engine.carry import forget_evaluation
from samestep.engine.eval_mode import evaluating
from samestep.engine.losses import scores_of
from samestep.state.reach import A_SCORE

Score = Callable[[Any], Mapping[str, Any] | None]
_SHORT_S = 0.5


class Scoring:
    """One batch of an evaluation: `run_lanes` or `parts`, and then `add_to`.

    It leaves modes, autograd and the generators to its caller.
    """

    def __init__(self, runner: Runner, batch: Batch, key: int, modules: list[nn.Module]) -> None:
        self._runner, self._batch, self._key, self._modules = runner, batch, key, modules
        # By lane, its metrics, which refer to `_tensors` by position.
        self._reports: dict[int, metrics.Packed] = {}
        self._tensors: list[torch.Tensor] = []

    def run_lanes(self, fn: Score, collects: str = "") -> None:
        def run_lane(lane: HostedLane) -> None:
            with lane:
                with self._runner.precision.autocast(), averaging() as averaged:
                    values = fn(lane.part)
                self._report(lane, scores_of(values, averaged, lane.lane.size))

        try:
            with self._calling("evaluate", fn, collects) as call:
                call.run(run_lane)
        except Repeat:
            self.run_lanes(fn, collects)

    def parts(self) -> Iterator[Any]:
        try:
            yield from self._parts()
        except Repeat:
            yield from self._parts()

    def _parts(self) -> Iterator[Any]:
        with self._calling("parts (in an evaluation)", None) as call, call.one_by_one():
            for lane in call.lanes:
                with lane:
                    own = Body(lane, None, {})
                    with self._runner.precision.autocast(), own.running(), averaging() as averaged:
                        yield lane.part
                    self._report(lane, scores_of(own.recorded, averaged, lane.lane.size))

    def _report(self, lane: HostedLane, values: Any) -> None:
        if values is not None and not isinstance(values, Mapping):
            raise SamestepError(
                f"The function given to run.evaluate returned a {type(values).__name__}. Return a "
                "dict of metrics, as in {'accuracy': predictions == labels}."
            )
        self._reports[lane.lane.index] = metrics.pack(values or {}, lane.lane.size, self._tensors)

    @contextmanager
    def _calling(self, operation: str, fn: Score | None, collects: str = "") -> Iterator[Call]:
        runner, call = self._runner, Call(self._runner, operation, self._modules)
        try:
            with runner.comm.attempts.attempt():
                call.start(self._batch, self._key, None, fn, collects)
                with counting_targets():
                    yield call
                mine = [self._reports[lane] for lane in sorted(self._reports)]
                reports, sent = call.all_gather(mine, self._tensors)
                if runner.membership.is_mirrored:  # the commit is one more all-gather
                    sent = [[each.clone() for each in theirs] for theirs in sent]
        except BaseException:
            call.drop()
            self._reports, self._tensors = {}, []
            raise
        call.keep()
        call.keep_carried(training=False)
        self._lanes = runner.membership.in_lane_order(reports)
        self._fetch = Fetch(sent, runner.comm.device)

    def add_to(self, tally: metrics.Tally) -> metrics.Tally:
        """On a GPU it waits for the batch."""
        sent = self._fetch.wait()
        for rank, packed in self._lanes:
            tally.add(packed, sent[rank])
        return tally


def evaluate(
    runner: Runner, fn: Score, batches: Iterable[Batch], key: int, may_stop: Callable[[], bool]
) -> dict[str, Any] | None:
    """It gives None if it has broken off for a signal, which it does if `may_stop` agrees."""
    modules, device = runner.tracked.modules(), runner.comm.device
    # After a signal from before, a short evaluation ends: the next save point is a better one.
    stops_at = time.monotonic() + _SHORT_S * bool(runner.signals.agreed)
    tally, pending = metrics.Tally(), list[Scoring]()
    runner.comm.attempts.repeat(lambda: Call(runner, "evaluate", modules).align(fn))
    # A lane's own switch of their mode would be undone before the next lane.
    reached = [e for e in runner.modules.reach.root.values.values() if isinstance(e, nn.Module)]
    try:
        # How often a script evaluates must not change what it trains.
        with (
            evaluating([*modules, *reached]),
            torch.no_grad(),
            seeds.preserved(device),
        ):
            for number, batch in enumerate([batches] if isinstance(batches, Batch) else batches):
                pending.append(Scoring(runner, batch, seeds.derive(key, number), modules))
                pending[-1].run_lanes(fn, A_SCORE)
                # A GPU has the next batch to work on while the host waits for this one's metrics.
                if len(pending) > (device.type != "cpu"):
                    pending.pop(0).add_to(tally)
                is_asked = runner.signals.agreed and stops_at < math.inf
                if is_asked and runner.comm.poll("evaluate", time.monotonic() >= stops_at)[0]:
                    if may_stop():
                        return None
                    stops_at = math.inf
            for each in pending:
                each.add_to(tally)
    finally:
        forget_evaluation(runner.tracked.objects.values())
    return tally.result()
