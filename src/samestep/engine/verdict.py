"""What all processes conclude from a step's reports. On a GPU it is decided there."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from samestep.base.errors import SamestepError
from samestep.base.scalars import Scalar, is_finite, negate, sqrt, where
from samestep.engine.losses import SUMMED
from samestep.engine.passes import LaneReport
from samestep.engine.precision import LossScale, Precision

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
    kinds = {report.kind: report.lane for _, report in lanes if report.kind}
    if (is_sum := SUMMED in kinds) and len(kinds) > 1:
        listing = " and ".join(f"{kind} in lane {lane}" for kind, lane in kinds.items())
        raise SamestepError(f"fn returned {listing}. Return a Sum in every lane, or in none.")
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
