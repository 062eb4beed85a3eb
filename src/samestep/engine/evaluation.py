"""`run.evaluate`, and one batch of an evaluation whose loop is the caller's."""

# Or the annotations of the inner functions would be evaluated in every step.
from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from samestep import metrics
from samestep.base import seeds
from samestep.base.errors import SamestepError
from samestep.base.stopwatch import named
from samestep.comm.fetch import Fetch
from samestep.data.batch import Batch
from samestep.engine.body import Body
from samestep.engine.carry import forget_evaluation, keep_carried
from samestep.engine.losses import counting_targets, scores_of
from samestep.engine.modes import evaluating
from samestep.engine.precision import Precision
from samestep.engine.runner import Runner
from samestep.lanes.lane import Running
from samestep.lanes.scheduler import Yielding, finish
from samestep.position.loader import Loader, evaluation_pass
from samestep.position.record import EVALUATE
from samestep.position.state import TrainState
from samestep.state.tracked import Tracked

Score = Callable[[Any], Mapping[str, Any] | None]
_SHORT_S = 0.5


# One batch's metrics from every lane, with its process's rank; and their tensors, on the way here.
_Scores = tuple[Sequence[tuple[int, metrics.Packed]], Fetch]


@named("samestep.evaluate")
def evaluate(
    fn: Score,
    batches: Iterable[Batch],
    runner: Runner,
    train_state: TrainState,
    tracked: Tracked,
    precision: Precision,
    may_stop: Callable[[], bool],
) -> dict[str, Any] | None:
    """It gives None if it has broken off for a signal, which it does if `may_stop` agrees."""
    key = seeds.derive(train_state.draws.next_evaluation(), train_state.calls)
    if not train_state.has_answer(EVALUATE):
        train_state.before_evaluation()
    elif (recorded := train_state.answer(EVALUATE)) is not None:
        return dict(recorded)
    modules, device = tracked.modules(), runner.comm.device
    # After a signal from before, a short evaluation ends: the next save point is a better one.
    stops_at = time.monotonic() + _SHORT_S * bool(runner.signals.agreed)
    tally = metrics.Tally()
    pending: list[_Scores] = []
    if isinstance(batches, Loader):
        batches = evaluation_pass(batches, seeds.named(key, "data"))
    runner.adopt_meters(fn)
    runner.align("evaluate", modules)
    try:
        # How often a script evaluates must not change what it trains.
        with (
            evaluating(modules),
            counting_targets(),
            torch.no_grad(),
            seeds.preserved(device),
            train_state.paused(),
        ):
            for number, batch in enumerate([batches] if isinstance(batches, Batch) else batches):
                seed = seeds.derive(key, number)
                pending.append(finish(_score(fn, batch, seed, runner, modules, precision.autocast)))
                # A GPU has the next batch to work on while the host waits for this one's metrics.
                if len(pending) > (device.type != "cpu"):
                    _add(tally, *pending.pop(0))
                is_asked = runner.signals.agreed and stops_at < math.inf
                if is_asked and runner.comm.payloads("evaluate", time.monotonic() >= stops_at)[0]:
                    if may_stop():
                        return None
                    stops_at = math.inf
            for each in pending:
                _add(tally, *each)
    finally:
        forget_evaluation(tracked.objects.values())
    return tally.result()


def one_batch(
    fn: Score | None, batch: Batch, key: int, runner: Runner, tracked: Tracked, precision: Precision
) -> Yielding[metrics.Totals]:
    """For a loop of the script's own, or a framework's. It leaves modes and autograd to them."""
    with seeds.preserved(runner.comm.device):
        scores = yield from _score(fn, batch, key, runner, tracked.modules(), precision.autocast)
    _add(tally := metrics.Tally(), *scores)
    return tally.totals()


def _score(
    fn: Score | None,
    batch: Batch,
    key: int,
    runner: Runner,
    modules: list[nn.Module],
    autocast: Callable[[], AbstractContextManager[Any]],
) -> Yielding[_Scores]:
    tensors: list[torch.Tensor] = []

    def work(running: Running, part: Any) -> Yielding[metrics.Packed]:
        values: Any
        with autocast():
            if fn:
                values = scores_of(fn, part)
            else:
                with (body := Body(running, None, {})).running():
                    yield part
                values = body.recorded
        if values is not None and not isinstance(values, Mapping):
            raise SamestepError(
                f"The function given to run.evaluate returned a {type(values).__name__}. Return a "
                "dict of metrics, as in {'accuracy': predictions == labels}."
            )
        return metrics.pack(values or {}, running.lane.size, tensors)

    operation = "evaluate" if fn else "parts (in an evaluation)"
    call = yield from runner.run(operation, batch, key, modules, work, None, in_loop=not fn)
    reports, sent = runner.all_gather(call, call.reports, tensors)
    runner.modules.end()
    keep_carried(call.lanes)
    return runner.assignment.in_lane_order(reports), Fetch(sent, runner.comm.device)


def _add(tally: metrics.Tally, lanes: Sequence[tuple[int, metrics.Packed]], fetch: Fetch) -> None:
    sent = fetch.wait()
    for rank, packed in lanes:
        tally.add(packed, sent[rank])
