"""Nests: tensors inside lists, tuples, named tuples, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def leaves(nest: Any, is_leaf: Callable[[Any], bool] = is_tensor) -> list[Any]:
    """In the order of `map_leaves`. It builds no container, and so takes any."""
    if is_leaf(nest):
        return [nest]
    items: Iterable[Any] = ()
    if isinstance(nest, list | tuple):
        items = nest
    elif isinstance(nest, Mapping):
        items = (item for _, item in nest.items())
    elif dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        items = (getattr(nest, field.name, None) for field in dataclasses.fields(nest))
    return [leaf for item in items for leaf in leaves(item, is_leaf)]


def map_leaves(
    change: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool] = is_tensor
) -> Any:
    """A nest of the same types with each leaf changed. Other values are passed on as they are."""
    if is_leaf(nest):
        return change(nest)
    # No closure that calls itself: its cycle would keep tensors alive until the collector comes.
    visit = partial(map_leaves, change, is_leaf=is_leaf)
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        return type(nest)(*map(visit, nest))
    if isinstance(nest, list | tuple):
        return type(nest)([visit(item) for item in nest])
    if isinstance(nest, Mapping):
        rebuilt = copy.copy(nest) if isinstance(nest, MutableMapping) else {}
        for key, item in nest.items():
            rebuilt[key] = visit(item)
        return rebuilt
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        twin = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(twin, field.name, visit(getattr(nest, field.name)))
        return twin
    return nest
