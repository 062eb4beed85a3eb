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
from samestep.base.errors import SamestepError
from samestep.comm.fetch import Fetch
from samestep.data.batch import Batch
from samestep.engine.body import Body
from samestep.engine.call import Call, HostedLane, Runner
from samestep.engine.carry import forget_evaluation, keep_carried
from samestep.engine.losses import counting_targets, scores_of
from samestep.engine.modes import evaluating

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

    def run_lanes(self, fn: Score) -> None:
        def run_lane(lane: HostedLane) -> None:
            with lane:
                with self._runner.precision.autocast():
                    values = scores_of(fn, lane.part)
                self._report(lane, values)

        with self._calling("evaluate", in_loop=False) as call:
            call.run(run_lane)

    def parts(self) -> Iterator[Any]:
        with self._calling("parts (in an evaluation)", in_loop=True) as call, call.one_by_one():
            for lane in call.lanes:
                with lane:
                    with self._runner.precision.autocast(), (own := Body(lane, None, {})).running():
                        yield lane.part
                    self._report(lane, own.recorded)

    def _report(self, lane: HostedLane, values: Any) -> None:
        if values is not None and not isinstance(values, Mapping):
            raise SamestepError(
                f"The function given to run.evaluate returned a {type(values).__name__}. Return a "
                "dict of metrics, as in {'accuracy': predictions == labels}."
            )
        self._reports[lane.lane.index] = metrics.pack(values or {}, lane.lane.size, self._tensors)

    @contextmanager
    def _calling(self, operation: str, in_loop: bool) -> Iterator[Call]:
        runner, call = self._runner, Call(self._runner, operation, self._modules)
        try:
            call.start(self._batch, self._key, None, in_loop)
            yield call
            mine = [self._reports[lane] for lane in sorted(self._reports)]
            reports, sent = call.all_gather(mine, self._tensors)
        except BaseException:
            call.drop()
            raise
        call.keep()
        keep_carried(call.lanes)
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
    runner.adopt_meters(fn)
    Call(runner, "evaluate", modules).align()
    try:
        # How often a script evaluates must not change what it trains.
        with evaluating(modules), counting_targets(), torch.no_grad(), seeds.preserved(device):
            for number, batch in enumerate([batches] if isinstance(batches, Batch) else batches):
                pending.append(Scoring(runner, batch, seeds.derive(key, number), modules))
                pending[-1].run_lanes(fn)
                # A GPU has the next batch to work on while the host waits for this one's metrics.
                if len(pending) > (device.type != "cpu"):
                    pending.pop(0).add_to(tally)
                is_asked = runner.signals.agreed and stops_at < math.inf
                if is_asked and runner.comm.payloads("evaluate", time.monotonic() >= stops_at)[0]:
                    if may_stop():
                        return None
                    stops_at = math.inf
            for each in pending:
                each.add_to(tally)
    finally:
        forget_evaluation(runner.tracked.objects.values())
    return tally.result()
