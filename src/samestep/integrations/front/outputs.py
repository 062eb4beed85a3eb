"""What the lanes' steps have returned, as one step on the whole batch would have returned it."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samestep.base import records
from samestep.base.nests import map_leaves
from samestep.metrics import padded


def joined(values: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Rows and per-sample lists are put together, counts added, and other numbers averaged."""
    pairs = [(value, size) for value, size in zip(values, sizes, strict=True) if value is not None]
    if len(pairs) < 2:
        return pairs[0][0] if pairs else None
    values, sizes = zip(*pairs, strict=True)
    first: Any = values[0]
    whole: Any
    if isinstance(first, torch.Tensor) and first.dim():
        return padded("output", list(values), None)
    if isinstance(first, torch.Tensor | int | float):
        is_count = not torch.as_tensor(first).is_floating_point() and type(first) is not bool
        is_constant = all(each == first for each in values)
        if is_count and (torch.is_tensor(first) or not is_constant or values == sizes):
            return sum(values)
        if is_constant:
            return first
        return sum(value * (size / sum(sizes)) for value, size in pairs)
    if isinstance(first, Mapping):
        keys, whole = dict.fromkeys(key for each in values for key in each), copy.copy(first)
        for key in keys:
            whole[key] = joined([each.get(key) for each in values], sizes)
        return whole
    if dataclasses.is_dataclass(first):
        whole = copy.copy(first)
        for name in records.fields_of(first):
            object.__setattr__(whole, name, joined([getattr(v, name) for v in values], sizes))
        return whole
    if isinstance(first, list | tuple):
        is_by_sample = all(
            len(value) == size and not _has_rows(value, size) for value, size in pairs
        )
        if is_by_sample or len(set(map(len, values))) > 1:
            return [item for each in values for item in each]
        items = [joined(column, sizes) for column in zip(*values, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if hasattr(first, "__array__"):
        return joined([torch.as_tensor(each) for each in values], sizes).numpy()
    return first


def rows_of(batch: Any) -> int:
    """A ready batch's samples, by its first tensor."""
    found: list[torch.Tensor] = []
    map_leaves(found.append, batch)
    return next((len(each) for each in found if each.dim()), 1)


def _has_rows(items: Sequence[Any], size: int) -> bool:
    """`(logits, labels)` has two items also when the lane has two samples."""
    return all(isinstance(each, torch.Tensor) and each.shape[:1] == (size,) for each in items)
