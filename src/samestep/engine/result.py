"""What a step returns. From a GPU its figures come when they are read."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import torch

from samestep import metrics
from samestep.base.errors import SamestepError
from samestep.base.scalars import Scalar
from samestep.comm.fetch import Fetch
from samestep.engine import losses
from samestep.engine.verdict import Lanes, Sent, Verdict


@dataclass(frozen=True)
class Result:
    """The figures of a whole batch, the same on every process. `float()` of it is the loss.

    `grad_norm` is taken before clipping. `skipped` says that the batch changed no weight. On a GPU,
    the first look at any of them waits for the step.
    """

    loss: float
    metrics: dict[str, Any]
    grad_norm: float
    skipped: bool

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dataclass_fields__ or "_unread" not in vars(self):
            raise AttributeError(f"'Result' object has no attribute {name!r}")
        vars(self).update(vars(vars(self)["_unread"].figures.result()))
        del vars(self)["_unread"]
        return vars(self)[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, (self.loss, self.metrics, self.grad_norm, self.skipped)

    def __float__(self) -> float:
        return self.loss

    def item(self) -> float:
        return self.loss

    def backward(self) -> NoReturn:
        raise SamestepError(
            "run.step and run.backward have differentiated the loss already. Remove .backward(): "
            "run.step(fn, batch, optimizer) is the whole step."
        )

    def __format__(self, spec: str) -> str:
        return format(self.loss, spec) if spec else repr(self)


class LaneFigures(NamedTuple):
    totals: metrics.Totals
    metrics: dict[str, Any]
    # The lanes whose loss isn't finite.
    bad_lanes: list[int]
    # Why the lanes' losses don't add up to the whole batch's, if that was seen.
    remark: str | None


def read_lanes(lanes: Lanes, sent: Sent) -> LaneFigures:
    """Every process gets the same figures, or the same error."""
    tally, bad_lanes, inspected = metrics.Tally(), [], []
    for rank, (lane, loss, _, packed, kind, counts) in lanes:
        if counts and kind == losses.BY_SAMPLES:
            read = [float(sent[rank][c[0]]) if isinstance(c, list) else c for c in counts]
            inspected.append((lane, read))
        if packed:
            tally.add(packed, sent[rank])
        if not math.isfinite(loss.read("loss", sent[rank]).value):
            bad_lanes.append(lane)
    remark = losses.remark_on(inspected) if inspected else None
    return LaneFigures(tally.totals(), tally.result(), bad_lanes, remark)


class Figures(NamedTuple):
    """A step's figures on the host."""

    verdict: Verdict
    # In their weights, or in a split batch.
    processes_differ: bool
    lanes: LaneFigures

    def result(self) -> Result:
        verdict = self.verdict
        return Result(verdict.loss, self.lanes.metrics, verdict.grad_norm, bool(verdict.skipped))


class Unread:
    """A step's figures on their way from the device."""

    def __init__(self, verdict: Verdict, differs: Scalar, lanes: Lanes, sent: Sent) -> None:
        self._lanes, self._figures = lanes, [*verdict, differs]
        mine = [each for each in self._figures if isinstance(each, torch.Tensor)]
        self._fetch = Fetch([mine, *sent], verdict.loss.device)

    def result(self) -> Result:
        result = object.__new__(Result)
        vars(result)["_unread"] = self
        return result

    @cached_property
    def figures(self) -> Figures:
        mine, *sent = self._fetch.wait()
        *verdict, differs = [
            mine.pop(0).item() if isinstance(each, torch.Tensor) else each for each in self._figures
        ]
        return Figures(Verdict(*verdict), bool(differs), read_lanes(self._lanes, sent))
