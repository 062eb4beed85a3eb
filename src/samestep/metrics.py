"""What `fn` may return, and how the lanes' values become one for the whole batch or set."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.base import codec, scalars
from samestep.base.errors import SamestepError
from samestep.base.scalars import Scalar
from samestep.lanes.lane import current


@dataclass(frozen=True)
class Mean:
    """`value` is a mean over `count` things: tokens, unmasked targets, or their total weight.

    A count of 0 adds nothing, even if the value is NaN.
    """

    value: Any
    count: Any

    def backward(self, retain_graph: bool = False) -> None:
        """In a `run.parts` loop, the lane counts by `count`. Elsewhere it is `value.backward()`."""
        _backward(self, self.value, retain_graph)


def _backward(loss: Any, value: torch.Tensor, retain_graph: bool) -> None:
    if (running := current.running) is None:
        value.backward(retain_graph=retain_graph)
    elif running.body is None:
        raise SamestepError(f"In fn, return the {type(loss).__name__} and don't call backward.")
    else:
        running.body.backward(loss, retain_graph)


@dataclass(frozen=True)
class _Reduction:
    value: Any
    dim: int | None = None


class Sum(_Reduction):
    """The sum of all elements. With `dim`, the sum over that dimension and over the lanes."""

    def backward(self, retain_graph: bool = False) -> None:
        """In a `run.parts` loop, the lanes' losses are added and not averaged."""
        _backward(self, self.value.sum(), retain_graph)


class Max(_Reduction):
    """The largest element. With `dim`, the largest over that dimension and over the lanes."""


class Min(_Reduction):
    """The smallest element. With `dim`, the smallest over that dimension and over the lanes."""


@dataclass(frozen=True)
class Cat:
    """All lanes' tensors (on dimension 0), or lists of numbers or text, in the loader's order.

    Narrower tensors are filled up at their ends with `pad`: unless set, -100 for signed integers,
    as for Hugging Face's labels, and otherwise 0.
    """

    value: Any
    pad: float | None = None


@dataclass(frozen=True)
class Each:
    """For a framework: any value that `codec` takes. The result lists each lane's, as `Sealed`."""

    value: Any


class Sealed(NamedTuple):
    packet: codec.Packet
    tensors: list[torch.Tensor]

    def open(self, device: torch.device) -> Any:
        return codec.unpack(self.packet, self.tensors, device)


class Entry(NamedTuple):
    """One lane's value of one metric, as JSON data. That of a Mean is multiplied by its count.

    Where `count` is None, `value` is a position in a list of tensors that travels beside it.
    """

    kind: str
    value: Any
    count: float | None  # type: ignore[assignment]
    pad: float | None = None

    def read(self, name: str, tensors: Sequence[torch.Tensor]) -> "Entry":
        if self.kind == "Each":
            data, keys, first = self.value
            own = [each.clone() for each in tensors[first : first + len(keys)]]
            return self._replace(value=Sealed(codec.Packet(data, keys, 0), own))
        if self.count is not None:
            return self
        if self.kind != "Mean":
            return self._replace(value=tensors[self.value].to("cpu", copy=True))
        value, count = tensors[self.value].tolist()
        return Entry("Mean", value, _checked(name, count))


Packed = dict[str, Entry]
# What a `Tally` has added up so far, as a checkpoint can store it.
Totals = Mapping[str, Sequence[Any]]
_LISTED = ("Cat", "Each")
# Integers are summed. But one may be a placeholder among floats, so `pad` has what a Mean would.
_INTEGER = "integer"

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
        if isinstance(items, list | tuple) and all(
            isinstance(each, torch.Tensor | list) for each in items
        ):
            items = padded(name, [_tensor(name, each)[None] for each in items], value.pad)
        tensors.append(torch.atleast_1d(_tensor(name, items)).clone())
        return Entry("Cat", len(tensors) - 1, None, value.pad)
    if isinstance(value, Each):
        return Entry("Each", codec.pack(value.value, name, tensors), 1)
    if isinstance(value, _Reduction):
        kind, tensor = type(value).__name__, _tensor(name, value.value)
        if kind != "Sum" and not tensor.numel():
            return Entry(kind, None, 0)
        wide = tensor.double() if tensor.is_floating_point() else tensor.long()
        tensors.append(_REDUCE[kind](wide, dim=() if value.dim is None else value.dim))
        return Entry(kind, len(tensors) - 1, None)
    tensor = _tensor(name, value)
    if tensor.dim() == 0 and not (tensor.is_floating_point() or tensor.dtype is torch.bool):
        if not tensor.is_cpu:
            return _entry(name, Sum(tensor), samples, tensors)
        return Entry(_INTEGER, number := int(tensor), samples, float(number * samples))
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

    def __init__(self, totals: Totals | None = None) -> None:
        self._totals: Packed = {name: Entry(*each) for name, each in (totals or {}).items()}

    def add(self, packed: Packed, tensors: Sequence[torch.Tensor]) -> None:
        for name, fields in packed.items():
            entry = Entry(*fields).read(name, tensors)
            self._add(name, entry._replace(value=[entry.value]) if entry.kind in _LISTED else entry)

    def merge(self, totals: Totals) -> None:
        for name, fields in totals.items():
            self._add(name, Entry(*fields))

    def _add(self, name: str, entry: Entry) -> None:
        kind, value, count, pad = entry
        total = self._totals.setdefault(name, Entry(kind, [] if kind in _LISTED else None, 0, pad))
        if kind == total.kind == _INTEGER:
            sums: Any = ((a or 0) + (b or 0) for a, b in zip(total[1:], entry[1:], strict=True))
            self._totals[name] = Entry(kind, *sums) if total.value is not None else entry
            return
        if {kind, total.kind} == {_INTEGER, "Mean"}:
            self._totals[name] = _as_mean(total)
            self._add(name, _as_mean(entry))
            return
        if total.kind != kind:
            raise SamestepError(
                f"The metric {name!r} is a {total.kind} in one lane and a {kind} in another. "
                "Return the same kind everywhere."
            )
        if kind in _LISTED:
            total.value.extend(value)
            self._totals[name] = total if pad is None else total._replace(pad=pad)
        elif kind == "Mean" and count:
            self._totals[name] = Entry(
                kind, (total.value or 0.0) + value, (total.count or 0) + count
            )
        elif count is None:
            joined = value if total.value is None else _join(name, kind, total.value, value)
            self._totals[name] = Entry(kind, joined, None)

    def totals(self) -> Totals:
        return {name: list(total) for name, total in self._totals.items()}

    def result(self) -> dict[str, Any]:
        return {name: _finish(name, *total) for name, total in self._totals.items()}


def _as_mean(entry: Entry) -> Entry:
    return Entry("Mean", entry.pad, entry.count) if entry.kind == _INTEGER else entry


def _join(name: str, kind: str, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if left.shape != right.shape:
        raise SamestepError(
            f"The {kind} {name!r} has shape {tuple(left.shape)} in one lane and "
            f"{tuple(right.shape)} in another. Only the dimension `dim` may differ."
        )
    return _JOIN[kind](left, right)


def _finish(name: str, kind: str, value: Any, count: float | None, pad: float | None) -> Any:
    if value is None:
        return math.nan
    if kind == "Mean":
        return value / count
    if kind in ("Each", _INTEGER):
        return value
    if kind != "Cat":
        return value if value.dim() else value.item()
    if all(isinstance(part, list) for part in value):
        return [item for part in value for item in part]
    # An empty list doesn't say what it would have held.
    return padded(name, [part for part in value if not isinstance(part, list) or part], pad)


def padded(name: str, parts: list[Any], pad: float | None) -> torch.Tensor:
    if not all(map(torch.is_tensor, parts)) or len({each.dim() for each in parts}) > 1:
        raise SamestepError(
            f"The parts of the Cat {name!r} don't fit together. Give tensors with as many "
            "dimensions in every lane, or lists in every lane."
        )
    widths = [max(sizes) for sizes in zip(*(each.shape[1:] for each in parts), strict=True)]

    def filled(part: torch.Tensor) -> torch.Tensor:
        if list(part.shape[1:]) == widths:
            return part
        is_id = part.dtype.is_signed and not (part.is_floating_point() or part.is_complex())
        whole = part.new_full((len(part), *widths), -100 * is_id if pad is None else pad)
        whole[tuple(map(slice, part.shape))] = part
        return whole

    return torch.cat(list(map(filled, parts)))
