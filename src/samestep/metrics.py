"""What `fn` may return, and how the lanes' values become one for the whole batch or set."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from samestep.errors import SamestepError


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


# An entry is [kind, value, count]. Where `count` is None, `value` is a position in a list of
# tensors that travels beside the entries.
Packed = dict[str, list[Any]]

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


def pack(
    values: Mapping[str, Any], samples: int, tensors: list[torch.Tensor], defer: bool = False
) -> Packed:
    """One lane's metrics as JSON data. It appends to `tensors`; with `defer`, also the means."""
    packed: Packed = {}
    for name, value in values.items():
        if not isinstance(name, str):
            raise SamestepError(f"A metric's name must be text, not {name!r}.")
        if value is not None:
            packed[name] = _entry(name, value, samples, tensors, defer)
    return packed


def count_of(name: str, mean: Mean) -> float:
    count = _tensor(name, mean.count).detach() if not isinstance(mean.count, int) else mean.count
    if isinstance(count, torch.Tensor) and count.numel() != 1:
        raise SamestepError(
            f"The count of {name!r} has shape {tuple(count.shape)}. It must be one number, as in "
            "Mean(value, mask.sum())."
        )
    if not 0 <= float(count) < math.inf:
        raise SamestepError(f"The count of {name!r} is {float(count)}. It must be 0 or more.")
    return float(count)


def _entry(
    name: str, value: Any, samples: int, tensors: list[torch.Tensor], defer: bool
) -> list[Any]:
    def mean(figure: torch.Tensor, factor: float, count: float) -> list[Any]:
        if not defer:
            return ["Mean", float(figure) * factor, count]
        total = figure.double() * factor
        tensors.append(torch.stack([total, torch.full_like(total, count)]))
        return ["Mean", len(tensors) - 1, None]

    if isinstance(value, Mean):
        count = count_of(name, value)
        if not count:
            return ["Mean", 0.0, 0.0]
        return mean(_tensor(name, value.value).double().mean(), count, count)
    if isinstance(value, Cat):
        items = value.value
        if isinstance(items, list | tuple) and all(isinstance(i, str | int | float) for i in items):
            return ["Cat", list(items), len(items)]
        tensors.append(torch.atleast_1d(_tensor(name, items)).clone())
        return ["Cat", len(tensors) - 1, None]
    if isinstance(value, _Reduction):
        kind, tensor = type(value).__name__, _tensor(name, value.value)
        if kind != "Sum" and not tensor.numel():
            return [kind, None, 0]
        wide = tensor.double() if tensor.is_floating_point() else tensor.long()
        tensors.append(_REDUCE[kind](wide, dim=() if value.dim is None else value.dim))
        return [kind, len(tensors) - 1, None]
    tensor = _tensor(name, value)
    if tensor.dim() == 0:
        return mean(tensor, samples, samples)
    return mean(tensor.sum(dtype=torch.float64), 1, tensor.numel())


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
        self._entries: dict[str, list[Any]] = {}

    def add(self, packed: Packed, tensors: Sequence[torch.Tensor]) -> None:
        for name, (kind, value, count) in packed.items():
            entry = self._entries.setdefault(name, [kind, [] if kind == "Cat" else None, 0])
            if entry[0] != kind:
                raise SamestepError(
                    f"The metric {name!r} is a {entry[0]} in one lane and a {kind} in another. "
                    "Return the same kind everywhere."
                )
            if count is None and kind == "Mean":
                value, count = tensors[value].tolist()
            elif count is None:
                value = tensors[value].to("cpu", copy=True)
            if kind == "Cat":
                entry[1].append(value)
            elif count == 0:
                continue
            elif kind == "Mean":
                entry[1:] = (entry[1] or 0.0) + value, entry[2] + count
            else:
                entry[1] = value if entry[1] is None else _join(name, kind, entry[1], value)

    def result(self) -> dict[str, Any]:
        return {name: _finish(name, *entry) for name, entry in self._entries.items()}


def _join(name: str, kind: str, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if left.shape != right.shape:
        raise SamestepError(
            f"The {kind} {name!r} has shape {tuple(left.shape)} in one lane and "
            f"{tuple(right.shape)} in another. Only the dimension `dim` may differ."
        )
    return _JOIN[kind](left, right)


def _finish(name: str, kind: str, value: Any, count: float) -> Any:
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
