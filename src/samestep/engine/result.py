"""What all processes conclude from a step's reports, and what the step returns.

On a GPU the verdict is reached there, and the figures come when they are read.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import torch

from samestep import metrics
from samestep.base.errors import SamestepError
from samestep.base.scalars import Scalar, is_finite, negate, sqrt, where
from samestep.comm.transfers import Fetch
from samestep.engine import losses
from samestep.engine.evidence import Evidence, StepSettings
from samestep.engine.losses import SUMMED
from samestep.engine.passes import LaneReport
from samestep.engine.precision import LossScale, Precision
from samestep.trace.rows import Row

# Each lane's report with its process's rank; and by rank, the tensors that the reports refer to.
Lanes = Sequence[tuple[int, LaneReport]]
Sent = Sequence[Sequence[torch.Tensor]]


class Total(NamedTuple):
    """The lanes' losses, each times its count; and the counts."""

    weighted: Scalar
    count: Scalar
    is_sum: bool


class Verdict(NamedTuple):
    loss: Scalar
    grad_norm: Scalar
    # What turns the summed gradient into the one that is applied.
    factor: Scalar
    # No weight changes; a loss isn't finite; that or the gradient isn't; and so the run must raise.
    skipped: Scalar
    bad_loss: Scalar
    nonfinite: Scalar
    fails: Scalar


def total_of(lanes: Lanes, sent: Sent, device: torch.device) -> Total:
    weighted, count, has_graph, on_device = 0.0, 0.0, False, []
    for rank, report in lanes:
        has_graph |= report.has_graph
        if report.loss.count is None:
            on_device.append(sent[rank][report.loss.value])
        else:
            weighted, count = weighted + report.loss.value, count + report.loss.count
    if (count or on_device) and not has_graph:
        raise SamestepError(
            "The loss doesn't depend on any parameter that requires a gradient. Check for "
            ".detach(), torch.no_grad() and frozen layers."
        )
    losses.require_one_width({report.width: report.lane for _, report in lanes})
    kinds = {report.kind: report.lane for _, report in lanes if report.kind}
    losses.require_one_unit(kinds)
    is_sum = SUMMED in kinds
    if device.type == "cpu":
        return Total(weighted, 1.0 if is_sum else count, is_sum)
    pairs = on_device or [torch.zeros(2, dtype=torch.double, device=device)]
    total, counted = torch.stack(pairs).sum(0).unbind()
    return Total(total, counted.sign() if is_sum else counted, is_sum)


def decide(
    total: Total,
    unit: Scalar,
    squared_norm: Scalar,
    clip: float | None,
    precision: Precision,
    tolerates: bool,
    halted: Scalar,
    keeps_nonfinite: bool,
) -> tuple[Verdict, LossScale]:
    """The sum weights a lane by its count over `unit`. A `halted` step does nothing at all."""
    has_loss, bad_loss = total.count > 0, negate(is_finite(total.weighted))
    count = where(has_loss, total.count, float("nan"))
    applies = has_loss & negate(bad_loss | halted)
    factor = unit / count / precision.scale
    norm = where(applies, factor * sqrt(squared_norm), 0.0)
    overflowed = negate(is_finite(norm))
    nonfinite = bad_loss | overflowed
    absorbed, scale = precision.after(applies, overflowed)
    if clip is not None:
        ratio = clip / (norm + 1e-6)
        factor = factor * where(ratio < 1.0, ratio, 1.0)
    skipped = negate(has_loss) | halted if keeps_nonfinite else overflowed | negate(applies)
    fails = False if tolerates or keeps_nonfinite else nonfinite & negate(absorbed)
    loss = total.weighted / count
    factor = where(skipped, 0.0, factor)
    return Verdict(loss, norm, factor, skipped, bad_loss, nonfinite, fails), scale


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
    # Why the lanes' losses don't add up to the whole batch's, if `samestep check` has seen that.
    remark: str | None


def read_lanes(lanes: Lanes, sent: Sent) -> LaneFigures:
    """Every process gets the same figures, or the same error."""
    tally, bad_lanes, inspected = metrics.Tally(), [], []
    for rank, (lane, loss, _, packed, kind, counts, _) in lanes:
        if counts and kind == losses.BY_SAMPLES:
            inspected.append((lane, counts))
        if packed:
            tally.add(packed, sent[rank])
        if not math.isfinite(loss.read("loss", sent[rank]).value):
            bad_lanes.append(lane)
    remark = losses.remark_on(inspected) if inspected else None
    return LaneFigures(tally.totals(), tally.result(), bad_lanes, remark)


def row_of(evidence: Evidence, lanes: Lanes, sent: Sent, gradient: int, norm: float) -> Row:
    entries = (report.loss.read("loss", sent[rank]) for rank, report in lanes)
    pairs = [(float(each.value), float(each.count or 0)) for each in entries]
    return evidence.row(sent, pairs, gradient, norm)


class Figures(NamedTuple):
    """A step's figures on the host."""

    verdict: Verdict
    # In their weights, or in a split batch.
    processes_differ: bool
    lanes: LaneFigures
    row: tuple[Row, StepSettings] | None

    def result(self) -> Result:
        verdict = self.verdict
        return Result(verdict.loss, self.lanes.metrics, verdict.grad_norm, bool(verdict.skipped))


class Unread:
    """A step's figures on their way from the device."""

    def __init__(
        self,
        verdict: Verdict,
        differs: Scalar,
        lanes: Lanes,
        sent: Sent,
        hashed: tuple[Evidence, Scalar, Scalar] | None,
    ) -> None:
        """`hashed` has the evidence, the gradient's hash and its squared norm."""
        self._evidence, summed = hashed and hashed[0], hashed[1:] if hashed else (0, 0.0)
        self._lanes, self._figures = lanes, [*verdict, differs, *summed]
        mine = [each for each in self._figures if isinstance(each, torch.Tensor)]
        self._fetch = Fetch([mine, *sent], verdict.loss.device)

    def result(self) -> Result:
        result = object.__new__(Result)
        vars(result)["_unread"] = self
        return result

    @cached_property
    def figures(self) -> Figures:
        mine, *sent = self._fetch.wait()
        *verdict, differs, gradient, norm = [
            mine.pop(0).item() if isinstance(each, torch.Tensor) else each for each in self._figures
        ]
        row = None
        if evidence := self._evidence:
            row = row_of(evidence, self._lanes, sent, int(gradient), norm), evidence.settings
        return Figures(Verdict(*verdict), bool(differs), read_lanes(self._lanes, sent), row)
