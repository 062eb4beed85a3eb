"""A trainer's own attributes follow the rule for a model's.

Each lane starts from the step's values, and lane 0's stay. So `self.tokens += n` in `compute_loss`
counts as it does on rank 0, and a checkpoint has it.
"""

from collections import deque
from typing import Any

from torch import nn

from samestep.integrations.front import current


class Kept(nn.Module):
    """It is tracked, and so are the attributes that lie in it."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {}


class LaneAttributes:
    """Lists and dicts lie in `_kept` from the start, and anything else once a lane has set it."""

    _kept: Kept

    def __new__(cls, *_: Any, **__: Any) -> Any:
        self = super().__new__(cls)
        object.__setattr__(self, "_kept", Kept())
        return self

    def __getattribute__(self, name: str) -> Any:
        values = object.__getattribute__(self, "_kept").values
        return values[name] if name in values else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_container = isinstance(value, dict | list | deque) and not name.endswith("dataset")
        is_kept = current.running or is_container or name in self._kept.values
        if is_kept and not isinstance(getattr(type(self), name, None), property):
            self._kept.values[name] = value
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._kept.values.pop(name, self) is self or name in self.__dict__:
            super().__delattr__(name)
