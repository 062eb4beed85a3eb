"""What `fn` may return, and how the lanes' values become one for the whole batch or set."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep import scalars
from samestep.errors import SamestepError
from samestep.scalars import Scalar


@dataclass(frozen=True)
class Mean:
    """`value` is a mean over `count` things: tokens, unmasked targets, or their total weight.

    A count of 0 adds nothing, even if the value is NaN.
    """

    value: Any
    count: Any


@dataclass(frozen=True)
class _Reduction:
    value: Any
    dim: int | None = None


class Sum(_Reduction):
    """The sum of all elements. With `dim`, the sum over that dimension and over the lanes."""


class Max(_Reduction):
    """The largest element. With `dim`, the largest over that dimension and over the lanes."""


class Min(_Reduction):
    """The smallest element. With `dim`, the smallest over that dimension and over the lanes."""


@dataclass(frozen=True)
class Cat:
    """All lanes' tensors (on dimension 0), or lists of numbers or text, in the loader's order."""

    value: Any


class Entry(NamedTuple):
    """One lane's value of one metric, as JSON data. That of a Mean is multiplied by its count.

    Where `count` is None, `value` is a position in a list of tensors that travels beside it.
    """

    kind: str
    value: Any
    count: float | None  # type: ignore[assignment]

    def read(self, name: str, tensors: Sequence[torch.Tensor]) -> "Entry":
        if self.count is not None:
            return self
        if self.kind != "Mean":
            return Entry(self.kind, tensors[self.value].to("cpu", copy=True), None)
        value, count = tensors[self.value].tolist()
        return Entry("Mean", value, _checked(name, count))


Packed = dict[str, Entry]

_REDUCE: dict[str, Callable[..., torch.Tensor]] = {
    "Sum": torch.sum,
    "Max": torch.amax,
    "Min": torch.amin,
}
_JOIN: dict[str, Callable[..., torch.Tensor]] = {
    "Sum": torch.add,
    "Max": torch.maximum,
    "Min": torch.minimum,
}


def pack(values: Mapping[str, Any], samples: int, tensors: list[torch.Tensor]) -> Packed:
    """One lane's metrics. It appends to `tensors`, and reads no tensor that is on a GPU."""
    packed: Packed = {}
    for name, value in values.items():
        if not isinstance(name, str):
            raise SamestepError(f"A metric's name must be text, not {name!r}.")
        if value is not None:
            packed[name] = _entry(name, value, samples, tensors)
    return packed


def _checked(name: str, count: float) -> float:
    if not 0 <= count < math.inf:
        raise SamestepError(f"The count of {name!r} is {count}. It must be 0 or more.")
    return count


def count_of(name: str, mean: Mean) -> Scalar:
    if isinstance(mean.count, int):
        return _checked(name, float(mean.count))
    count = _tensor(name, mean.count)
    if count.numel() != 1:
        raise SamestepError(
            f"The count of {name!r} has shape {tuple(count.shape)}. It must be one number, as in "
            "Mean(value, mask.sum())."
        )
    return _checked(name, float(count)) if count.is_cpu else count.double().view(())


def mean(
    value: torch.Tensor | None, count: Scalar, tensors: list[torch.Tensor], is_sum: bool = False
) -> Entry:
    """The entry for a mean over `count` things, or for their sum."""
    if value is None or (not isinstance(count, torch.Tensor) and not count):
        return Entry("Mean", 0.0, 0.0)
    if value.is_cpu:
        count = float(count)
        return Entry("Mean", value.item() * (1 if is_sum else count) if count else 0.0, count)
    total = value.double().view(())
    total = total if is_sum else total * scalars.on(total, count)
    if isinstance(count, torch.Tensor):
        total = total.masked_fill(scalars.on(total, count) == 0, 0.0)
    tensors.append(torch.stack([total, scalars.like(total, count)]))
    return Entry("Mean", len(tensors) - 1, None)


def _entry(name: str, value: Any, samples: int, tensors: list[torch.Tensor]) -> Entry:
    if isinstance(value, Mean):
        count = count_of(name, value)
        if value.value is None or (isinstance(count, float) and not count):
            return mean(None, 0, tensors)
        return mean(_tensor(name, value.value).double().mean(), count, tensors)
    if isinstance(value, Cat):
        items = value.value
        if isinstance(items, list | tuple) and all(isinstance(i, str | int | float) for i in items):
            return Entry("Cat", list(items), len(items))
        tensors.append(torch.atleast_1d(_tensor(name, items)).clone())
        return Entry("Cat", len(tensors) - 1, None)
    if isinstance(value, _Reduction):
        kind, tensor = type(value).__name__, _tensor(name, value.value)
        if kind != "Sum" and not tensor.numel():
            return Entry(kind, None, 0)
        wide = tensor.double() if tensor.is_floating_point() else tensor.long()
        tensors.append(_REDUCE[kind](wide, dim=() if value.dim is None else value.dim))
        return Entry(kind, len(tensors) - 1, None)
    tensor = _tensor(name, value)
    if tensor.dim() == 0:
        return mean(tensor, samples, tensors)
    return mean(tensor.sum(dtype=torch.float64), tensor.numel(), tensors, is_sum=True)


def _tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, list | tuple) and value and all(map(torch.is_tensor, value)):
        if len({item.shape for item in value}) > 1:
            raise SamestepError(
                f"The metric {name!r} is a list of tensors whose shapes differ. Join them with "
                "torch.cat, or pad them to a fixed size."
            )
        return torch.stack(value).detach()
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        raise SamestepError(
            f"The metric {name!r} is a {type(value).__name__}. Return a number or a tensor, "
            "or samestep.Cat(list) to collect numbers or text."
        ) from None


class Tally:
    """Adds up packed metrics. Given them in the same order, it gives the same bits."""

    def __init__(self) -> None:
        self._totals: Packed = {}

    def add(self, packed: Packed, tensors: Sequence[torch.Tensor]) -> None:
        for name, entry in packed.items():
            kind, value, count = Entry(*entry).read(name, tensors)
            total = self._totals.setdefault(name, Entry(kind, [] if kind == "Cat" else None, 0))
            if total.kind != kind:
                raise SamestepError(
                    f"The metric {name!r} is a {total.kind} in one lane and a {kind} in another. "
                    "Return the same kind everywhere."
                )
            if kind == "Cat":
                total.value.append(value)
            elif kind == "Mean" and count:
                self._totals[name] = Entry(
                    kind, (total.value or 0.0) + value, (total.count or 0) + count
                )
            elif count is None:
                joined = value if total.value is None else _join(name, kind, total.value, value)
                self._totals[name] = Entry(kind, joined, None)

    def result(self) -> dict[str, Any]:
        return {name: _finish(name, *total) for name, total in self._totals.items()}


def _join(name: str, kind: str, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if left.shape != right.shape:
        raise SamestepError(
            f"The {kind} {name!r} has shape {tuple(left.shape)} in one lane and "
            f"{tuple(right.shape)} in another. Only the dimension `dim` may differ."
        )
    return _JOIN[kind](left, right)


def _finish(name: str, kind: str, value: Any, count: float | None) -> Any:
    if value is None:
        return math.nan
    if kind == "Mean":
        return value / count
    if kind != "Cat":
        return value if value.dim() else value.item()
    if all(isinstance(part, list) for part in value):
        return [item for part in value for item in part]
    try:
        # An empty list doesn't say what it would have held.
        parts: list[Any] = [part for part in value if not isinstance(part, list) or part]
        return torch.cat(parts)
    except (RuntimeError, TypeError) as error:
        raise SamestepError(
            f"The parts of the Cat {name!r} don't fit together. Only dimension 0 may differ, so "
            f"pad the others to a fixed size. ({error})"
        ) from None
