"""Nests: tensors inside lists, tuples, named tuples, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def map_leaves(
    change: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool] = is_tensor
) -> Any:
    """A nest of the same types with each leaf changed. Other values are passed on as they are."""

    def visit(value: Any) -> Any:
        if is_leaf(value):
            return change(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(visit, value))
        if isinstance(value, list | tuple):
            return type(value)([visit(item) for item in value])
        if isinstance(value, Mapping):
            rebuilt = copy.copy(value) if isinstance(value, MutableMapping) else {}
            for key, item in value.items():
                rebuilt[key] = visit(item)
            return rebuilt
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            twin = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(twin, field.name, visit(getattr(value, field.name)))
            return twin
        return value

    return visit(nest)
