"""What a step returns. From a GPU its figures come when they are read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import torch

from samestep import metrics
from samestep.comm.fetch import Fetch
from samestep.errors import SamestepError
from samestep.scalars import Scalar, is_finite
from samestep.step.verdict import Lanes, Verdict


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
    metrics: dict[str, Any]
    # The lanes whose loss isn't finite.
    bad_lanes: list[int]


def read_lanes(lanes: Lanes) -> LaneFigures:
    """Every process gets the same figures, or the same error."""
    tally, bad_lanes = metrics.Tally(), []
    for report, tensors in lanes:
        tally.add(report.metrics, tensors)
        if not is_finite(metrics.Entry(*report.loss).read("loss", tensors).value):
            bad_lanes.append(report.lane)
    return LaneFigures(tally.result(), bad_lanes)


class Figures(NamedTuple):
    """A step's figures on the host."""

    verdict: Verdict
    weights_differ: bool
    lanes: LaneFigures

    def result(self) -> Result:
        verdict = self.verdict
        return Result(verdict.loss, self.lanes.metrics, verdict.grad_norm, bool(verdict.skipped))


class Unread:
    """A step's figures on their way from the device."""

    def __init__(self, verdict: Verdict, differs: Scalar, lanes: Lanes) -> None:
        self._lanes, self._figures = lanes, [*verdict, differs]
        lists = {id(tensors): tensors for _, tensors in lanes}
        self._lengths = {key: len(tensors) for key, tensors in lists.items()}
        mine = [each for each in self._figures if isinstance(each, torch.Tensor)]
        theirs = [tensor for tensors in lists.values() for tensor in tensors]
        self._fetch = Fetch([*mine, *theirs], verdict.loss.device)

    def result(self) -> Result:
        result = object.__new__(Result)
        vars(result)["_unread"] = self
        return result

    @cached_property
    def figures(self) -> Figures:
        arrived = iter(self._fetch.wait())
        *verdict, differs = [
            next(arrived).item() if isinstance(each, torch.Tensor) else each
            for each in self._figures
        ]
        lists = {key: [next(arrived) for _ in range(n)] for key, n in self._lengths.items()}
        lanes = read_lanes([(report, lists[id(tensors)]) for report, tensors in self._lanes])
        return Figures(Verdict(*verdict), bool(differs), lanes)
