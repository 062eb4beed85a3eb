"""What a dataset holds besides samples: generators of its own, and settings such as an epoch."""

import inspect
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from samestep.base import compat, generators, seeds, sites

_PLAIN = (type(None), bool, int, float, str, bytes)
_MOST_OBJECTS = 3000
# Of a list of samples, only the first few are looked at.
_FEW_ITEMS, _MANY_ITEMS = 16, 256


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return islice(value.values(), _MANY_ITEMS)
    if isinstance(value, list | tuple):
        are_parts = value and (callable(value[0]) or isinstance(value[0], Dataset))
        return value[: _MANY_ITEMS if are_parts else _FEW_ITEMS]
    if isinstance(value, MethodType | BuiltinMethodType):
        return value.__self__, getattr(value, "__func__", None)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        with suppress(ValueError):  # a variable that has no value yet
            nonlocals, named, *_ = inspect.getclosurevars(value)
            return [*nonlocals.values(), *named.values()] if sites.is_user_defined(value) else ()
    if isinstance(value, type):
        own = filter(sites.is_user_defined, value.__mro__)
        shared = [each for kind in value.__mro__ for each in vars(kind).values()]
        return [*filter(generators.is_own, shared), *(e for k in own for e in vars(k).values())]
    is_ours = type(value).__module__.startswith(("samestep.run", "samestep.position", "logging"))
    if is_ours or isinstance(value, ModuleType | torch.Tensor):
        return ()
    with suppress(AttributeError):
        return [*object.__getattribute__(value, "__dict__").values(), type(value)]
    return ()


def reachable(roots: Iterable[Any]) -> list[Any]:
    """Through attributes, containers and the script's own functions; the nearest first."""
    found: list[Any] = []
    todo, seen = deque(roots), set()
    while todo and len(found) < _MOST_OBJECTS:
        found.append(value := todo.popleft())
        if not isinstance(value, _PLAIN) and id(value) not in seen:
            seen.add(id(value))
            todo.extend(_children(value))
    return found


def signature(roots: Iterable[Any]) -> list[Any]:
    """It changes when the script sets an epoch, swaps a transform or shuffles an index."""
    return list(map(_sign, reachable(roots)))


def _sign(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return repr(value) if isinstance(value, float) else value
    if isinstance(value, torch.Tensor) and not value.is_inference():
        return id(value), compat.version(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return id(value), zlib.crc32(value.flat[:_MANY_ITEMS].tobytes())
    return id(value), len(value) if isinstance(value, dict | list | set) else None


class Seeder:
    """Seeds the generators of a dataset and its functions with the global ones, for each read.

    Left alone, each process and worker would draw the same numbers from its copy, in every pass.
    """

    def __init__(self, *roots: Any) -> None:
        self.roots = roots
        self._generators: list[Any] = []
        self._pass: int | None = None
        self._called: set[str] = set()

    def _search(self) -> bool:
        known = set(map(id, self._generators))
        found = {id(each): each for each in reachable(self.roots) if generators.is_own(each)}
        self._generators = list(found.values())
        return not known.issuperset(found)

    @contextmanager
    def reading(self, pass_key: int) -> Iterator[None]:
        """The script may use them too, so they end as they began."""
        if pass_key != self._pass:
            self._pass, self._called = pass_key, set()
            self._search()
        states = [(each, generators.get_state(each)) for each in self._generators]
        try:
            yield
        finally:
            for each, state in states:
                generators.set_state(each, state)

    def call(self, what: str, key: int, function: Callable[[Any], Any], argument: Any) -> Any:
        seeds.seed_all(key)
        if worker := torch.utils.data.get_worker_info():
            object.__setattr__(worker, "seed", key >> 2)
        for number, each in enumerate(self._generators):
            generators.seed(each, seeds.derive(key, number))
        result = function(argument)
        if what not in self._called:
            self._called.add(what)
            if self._search():  # it has made one on first use
                return self.call(what, key, function, argument)
        return result
