"""What a lane did to a module, as data: for the other processes, and for a checkpoint."""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from numbers import Number
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from samestep.base import compat
from samestep.base.codec import Encoder
from samestep.base.digests import digest
from samestep.base.errors import SamestepError
from samestep.state.attributes import Change, Path, container_of, fill, follow
from samestep.state.tensors import as_tensor, overwrite

# An entry is new, is replaced or is gone; a list keeps its first `value[0]` items and gets those of
# `value[1]`; a tensor gets new values. Checkpoints store these words.
ADD, SET, DELETE, TAIL, VALUES = "add", "set", "delete", "tail", "values"


_NO_STATE = (nn.Module, nn.Parameter, torch.device, torch.distributed.ProcessGroup)
_NO_STATE += (torch.utils.hooks.RemovableHandle,)  # type: ignore[assignment]


def is_set_up(value: Any) -> bool:
    """Whether it is code, or a part of the process. Each process makes its own."""
    return callable(value) or isinstance(value, _NO_STATE)


def holds_values(value: Any) -> bool:
    """Whether it is a function that was made with numbers, which may be one lane's."""
    if isinstance(value, partial):
        held = [*value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType):
        held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                held.append(cell.cell_contents)
    else:
        return False
    numbers = (each for each in held if isinstance(each, Number | torch.Tensor | np.ndarray))
    return any(not isinstance(each, bool | nn.Parameter) for each in numbers)


class Edit(NamedTuple):
    position: int
    path: Path
    kind: str
    value: Any


def edits_of(change: Change) -> Iterator[Edit]:
    position, path, container, before, after = change
    if isinstance(after, list):
        pairs = () if isinstance(container, set) else zip(before, after, strict=False)
        kept = sum(1 for _ in takewhile(lambda pair: pair[0] is pair[1], pairs))
        yield Edit(position, path, TAIL, (kept, after[kept:]))
        return
    for key in [key for key in before if key not in after]:
        yield Edit(position, (*path, key), DELETE, before[key])
    for key, value in after.items():
        if key not in before or before[key] is not value:
            yield Edit(position, (*path, key), SET if key in before else ADD, value)


class NotData(SamestepError):
    """Its argument is a value that has a meaning in one process only."""


class _Strict(Encoder):
    def encode(self, value: Any, path: str) -> Any:
        is_leaf = isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
        is_gpu = isinstance(value, torch.device) and value.type != "cpu"
        if is_leaf or is_gpu or isinstance(value, nn.Parameter):
            raise NotData(value)
        try:
            return super().encode(value, path)
        except NotData:
            raise
        except RuntimeError:
            raise NotData(value) from None


def encoded(value: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """It raises `NotData`."""
    encoder = _Strict()
    return encoder.encode(value, ""), encoder.tensors


def is_data(value: Any) -> bool:
    try:
        return bool(encoded(value))
    except NotData:
        return False


def checksum(value: Any, kind: type[Encoder] = _Strict) -> int:
    encoder = kind()
    return zlib.crc32((json.dumps(encoder.encode(value, "")) + digest(encoder.tensors)).encode())


def as_data(edit: Edit) -> Edit:
    """It raises `NotData`."""
    value = edit.value
    if edit.path[0] == compat.PARAMETERS and value is not None and not value.requires_grad:
        value = value.detach()
    encoded((edit.path, value))
    return edit._replace(value=None if edit.kind == DELETE else value)


def apply(module: nn.Module, edit: Edit) -> None:
    """What only some processes hold, the others can do without."""
    _, path, kind, value = edit
    try:
        target = follow(module, path if kind in (TAIL, VALUES) else path[:-1])
    except LookupError:
        return
    if kind == VALUES:
        if (tensor := as_tensor(target)) is not None:
            overwrite(tensor, value)
    elif (container := container_of(target, module)) is None:
        return
    elif kind == TAIL:
        fill(container, list(container)[: value[0]] + value[1])
    elif kind == DELETE:
        container.pop(path[-1], None)
    elif path[0] == compat.PARAMETERS and type(value) is torch.Tensor:
        container[path[-1]] = nn.Parameter(value, requires_grad=False)
    else:
        container[path[-1]] = value


def describe(module_name: str, path: Path) -> str:
    keys = path[1:] if path[0] in (compat.BUFFERS, compat.PARAMETERS) else path
    return ".".join([module_name, *map(str, keys)])
