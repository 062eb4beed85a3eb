"""Counts a cross entropy's targets where autograd's graph doesn't show them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from samestep.base import compat, patches


class Averaged(list[tuple[torch.Tensor, Callable[[], torch.Tensor]]]):
    """Each cross entropy that a lane has averaged, with a way to count its targets."""

    def __init__(self) -> None:
        self.has_sum = False  # whether it has also summed one
        self._values: list[torch.Tensor] = []

    def add(self, loss: torch.Tensor, target: torch.Tensor, options: dict[str, Any]) -> None:
        self.append((loss, partial(_count, target, options)))
        self._values.append(loss.detach().to(torch.double, copy=True))  # before any `loss += ...`

    def count_of(self, value: Any, otherwise: Any) -> Any:
        """The targets of the cross entropy that has this value. No GPU is waited for."""
        for loss, (_, count) in zip(self._values, self, strict=True):
            is_it = (loss == value) | (loss.isnan() & (value != value))
            otherwise = torch.where(is_it, count(), otherwise)
        return otherwise


class _Counted(threading.local):
    averaged: Averaged | None = None


_counted = _Counted()


@contextmanager
def averaging() -> Iterator[Averaged]:
    """In a lane."""
    _counted.averaged = found = Averaged()
    try:
        yield found
    finally:
        _counted.averaged = None


def _count(target: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    kept: torch.Tensor = target != options.get("ignore_index", -100)
    weight = options.get("weight")
    return (kept if weight is None else kept * weight[target * kept]).sum()


def _counting(plain: Callable[..., Any]) -> Callable[..., Any]:
    """For the kernels that torch's functions call, however the script has imported those."""

    def counting(input: Any, target: Any, *others: Any, **options: Any) -> Any:
        loss = plain(input, target, *others, **options)
        if not torch.compiler.is_compiling() and (found := _counted.averaged) is not None:
            given = dict(zip(("weight", "reduction", "ignore_index"), others, strict=False))
            given |= options
            reduction = given.get("reduction", compat.MEAN)
            if reduction == compat.MEAN and not target.is_floating_point():
                found.add(loss, target, given)
            found.has_sum |= reduction == compat.SUM
        return loss

    return counting


_COUNTING = [
    _counting(getattr(patches.CROSS_ENTROPY.owner, e)) for e in patches.CROSS_ENTROPY.names
]


def counting_targets() -> patches.Applied:
    """For `averaging`. An evaluation builds no graph in which to find what a loss is a mean of."""
    return patches.CROSS_ENTROPY.apply(*_COUNTING)
