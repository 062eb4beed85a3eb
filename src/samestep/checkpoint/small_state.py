"""`run.state`, the schedulers and the like, as they were when a body of the script began.

A body that a resume runs again starts from these, so that it counts and decides as it did. They are
copied for each step, so anything large is left out.
"""

import copy
import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from samestep.base import records
from samestep.position.loader import Loader
from samestep.state.tracked import Tracked

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, tuple})
_MOST_ELEMENTS, _MOST_ITEMS = 1024, 256


class _LargeError(Exception):
    pass


def _copied(value: Any, any_length: bool) -> Any:
    if type(value) in _ATOMS:
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        if math.prod(value.shape) > _MOST_ELEMENTS:
            raise _LargeError
        return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()
    if isinstance(value, list | dict) and len(value) > _MOST_ITEMS and not any_length:
        raise _LargeError
    new = copy.copy(value)
    for name, each in records.fields_of(value).items() if _has_fields(value) else ():
        object.__setattr__(new, name, _copied(each, any_length))
    if isinstance(value, list | dict):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if type(each) not in _ATOMS:
                new[key] = _copied(each, any_length)
    return new


def _has_fields(value: Any) -> bool:
    return records.is_record(type(value)) and not isinstance(
        value, tuple | dict | records.Undefined
    )


def refill(held: Any, value: Any) -> Any:
    """`value`, in the containers of `held`, since the script may hold on to those."""
    if type(held) is type(value) is list:
        held[:] = [*map(refill, held, value), *value[len(held) :]]
    elif type(held) is type(value) and isinstance(held, dict):
        items = [(key, refill(held.get(key), each)) for key, each in value.items()]
        held.clear()
        for key, each in items:
            held[key] = each
    elif type(held) is type(value) and _has_fields(held):
        for name, each in records.fields_of(value).items():
            object.__setattr__(held, name, refill(getattr(held, name, None), each))
    else:
        return value
    return held


class SmallState:
    def __init__(self, tracked: Tracked, state: dict[str, Any]) -> None:
        self._tracked, self._state = tracked, state
        self._large: set[str] = set()
        self._before_rewind: dict[str, Any] | None = None

    def take(self, any_length: bool) -> dict[str, Any]:
        """Long lists are copied only with `any_length`, which is for once an epoch."""
        state, objects = {}, {}
        for key, value in self._state.items():
            with suppress(_LargeError):
                state[key] = _copied(value, any_length)
        for name, value in self._tracked.objects.items():
            if isinstance(value, Optimizer):
                saved: Any = [{**group, "params": None} for group in value.param_groups]
            elif name in self._large or _is_left_out(value):
                continue
            else:
                saved = value.state_dict()
            try:
                objects[name] = [type(value).__name__, _copied(saved, any_length)]
            except _LargeError:
                self._large.add(name)
        return {"keys": [*self._state], "state": state, "objects": objects}

    def rewind(self, taken: dict[str, Any] | None) -> None:
        """Goes back to what `take` gave. None undoes that, however often it was done."""
        if taken:
            self._before_rewind = self._before_rewind or self.take(any_length=True)
            self.put(taken)
        elif self._before_rewind:
            self.put(self._before_rewind)
            self._before_rewind = None

    def put(self, taken: dict[str, Any]) -> None:
        taken = records.defined(copy.deepcopy(taken))
        for key in self._state.keys() - taken["keys"]:
            del self._state[key]
        for key, each in taken["state"].items():
            self._state[key] = refill(self._state.get(key), each)
        for name, (kind, saved) in taken["objects"].items():
            value: Any = self._tracked.objects.get(name)
            if type(value).__name__ != kind:
                continue
            if not isinstance(value, Optimizer):
                value.load_state_dict(saved)
                continue
            for group, values in zip(value.param_groups, saved, strict=False):
                group.update(values, params=group["params"])


def _is_left_out(value: Any) -> bool:
    return isinstance(value, nn.Module | Loader) or type(value).__module__.startswith("samestep.")
