"""The `Run` of the trials that compare bits. It records the trace, and what that leaves out."""

import hashlib
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samestep.base import sites
from samestep.base.digests import digest
from samestep.base.nests import leaves
from samestep.check.confined import ConfinedRun, read_orders
from samestep.check.gradients import GradientRun
from samestep.data.batch import Batch, index_of, pass_of
from samestep.engine.evaluation import Score
from samestep.engine.passes import Request
from samestep.engine.step import Step
from samestep.lanes.lane import current
from samestep.trace.file import Trace
from samestep.trace.rows import END, Row

# The first trial waits so long for an epoch's end and an evaluation, and then goes on a little.
_FEWEST_CALLS, _MOST_CALLS, _MOST_S, _CALLS_AFTER = 8, 200, 10.0, 3


def run_class() -> type[ConfinedRun]:
    return GradientRun if read_orders().for_objective else ObservedRun


class _RecordingTrace(Trace):
    """It compares nothing, since `check` compares whole trials."""

    record: Callable[[Row, dict[str, Any]], None]

    def add(self, row: Row, settings: Callable[[], dict[str, Any]]) -> None:
        if row.kind != END:
            self.record(row, settings())


class ObservedRun(ConfinedRun):
    def __init__(self, dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        super().__init__(dir, **options)
        self._evaluations: Counter[tuple[int, str]] = Counter()
        self._last_call = self._orders.calls
        self._began_s: float | None = None
        self._has_passes = self._epoch_has_ended = False
        self.cleanup.push(self._write_end)
        if not self.engine.trace:
            self.new_trace(None)

    def new_trace(self, path: Path | None) -> Trace:
        self.engine.trace = trace = _RecordingTrace(
            Path(os.devnull), self._comm, self.conditions, None
        )
        trace.record = self._write_row
        return trace

    def _write_row(self, row: Row, settings: dict[str, Any]) -> None:
        if self._is_main:
            call = self._first_call + row.call - 1
            self._write(kind="step", call=call, row=row, settings=settings)

    @property
    def rank(self) -> int:
        if current.running:
            self._write(kind="rank", line=sites.describe(sites.find()))
        return super().rank

    def log(self, values: Mapping[str, Any], *, show: bool = True) -> None:
        super().log(values, show=show)
        for name, value in values.items() if self._is_main else ():
            self._write(kind="logged", call=self._call, name=name, digest=_digest(value))

    def score(self, fn: Score, batch: Batch, key: int) -> dict[str, Any]:
        return self._write_scores(super().score(fn, batch, key))

    def _evaluated(self, scores: dict[str, Any]) -> dict[str, Any]:
        return self._write_scores(super()._evaluated(scores))

    def _write_scores(self, scores: dict[str, Any]) -> dict[str, Any]:
        self._evaluations[place := (self._call, self.position.context)] += 1
        self._write(
            kind="evaluation",
            call=self._call,
            step=self.position.steps,
            place=f"{place[1]} {self._evaluations[place]}",
            scores={name: _digest(value) for name, value in scores.items()},
        )
        return scores

    @contextmanager
    def _begin(self, request: Request) -> Iterator[Step]:
        self._begin_call(request.batch)
        with super()._begin(request) as step:
            yield step

    def _begin_call(self, batch: Batch) -> None:
        self.position.before_training()
        call = self._call
        self._write_state()
        if self._began_s is None:
            self._began_s = time.monotonic()
        if isinstance(batch, Batch) and pass_of(batch):
            self._epoch_has_ended |= self._has_passes and index_of(batch) == 0
            self._has_passes |= index_of(batch) > 0
        if self._last_call is None:
            self._last_call = self._far_enough(time.monotonic() - self._began_s)
        if self._last_call is not None and call >= self._last_call:
            self.engine.settle()
            self._write(kind="end", is_in_first_epoch=self._is_in_first_epoch())
            self._end_script()
        if call + 1 == self._orders.stop_at:
            self.engine.signals.received = signal.SIGUSR1.value

    def _is_in_first_epoch(self) -> bool:
        state = self.position
        has_epochs = self._has_passes or state.epoch is not None
        return has_epochs and not (state.epochs or self._epoch_has_ended)

    def _far_enough(self, elapsed_s: float) -> int | None:
        """The call at which to end, once that is known."""
        call = self._call
        has_evaluated = any(after > self._first_call for after, _ in self._evaluations)
        if has_evaluated and not self._is_in_first_epoch():
            return max(_FEWEST_CALLS, call + _CALLS_AFTER)
        if call >= _MOST_CALLS or elapsed_s > _MOST_S:
            return max(_FEWEST_CALLS, call)
        return None

    def _write_state(self) -> None:
        """The trace has neither buffers nor names, and of a large model only some weights."""
        weights = self._weights()
        if self.engine.comm.rank:
            # The call gives all processes the main one's batch statistics, and compares the rest.
            parameters = self.engine.tracked.parameters()
            weights = {name: value for name, value in weights.items() if name in parameters}
        self._write(kind="state", call=self._call, step=self.position.steps, weights=weights)

    def _write_end(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None and not self.engine.signals.has_stopped:
            self._write_state()


def _digest(nest: Any) -> str:
    total = hashlib.sha256()
    kinds = torch.Tensor, np.ndarray, str, int, float
    for leaf in leaves(nest, lambda each: isinstance(each, kinds)):
        if isinstance(leaf, np.ndarray):
            leaf = leaf.tolist()
        total.update(
            (digest({"": leaf}) if isinstance(leaf, torch.Tensor) else ascii(leaf)).encode()
        )
    return total.hexdigest()[:16]
