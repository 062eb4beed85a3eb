"""Finds what the modules hold, and which of their dicts, lists and sets have been changed.

A module's attributes, buffers and hooks are all entries of dicts, so one mechanism serves them.
"""

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from samestep.base import compat, generators, sites
from samestep.state import meters

# The keys that lead from a module to a value.
Path = tuple[Any, ...]

# A longer container is taken to be unchanged while its length is, and isn't searched.
_MOST_ITEMS = 4096
_DEEPEST = 6
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES = (list, deque, set)


class _Foreign:
    """Shows as a dict a generator's state, or the tensors that TorchScript keeps in C++."""

    def __init__(self, source: Any) -> None:
        self._source, self._is_generator = source, generators.is_own(source)

    def items(self) -> Any:
        if self._is_generator:
            return [("state", generators.get_state(self._source))]
        return self._source.items()

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self.items())

    def __len__(self) -> int:
        return 1 if self._is_generator else len(self._source)

    def __getitem__(self, key: Any) -> Any:
        return dict(self.items())[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._is_generator:
            generators.set_state(self._source, value)
        else:
            self._source[key] = value


@functools.cache
def _is_helper(kind: Any, owner: Any) -> bool:
    """Whether objects of `kind` are part of a model, as a meter is and a logger isn't."""
    package = kind.__module__.partition(".")[0]
    if issubclass(kind, type | nn.Module) or package in ("torch", "samestep", "builtins"):
        return False
    is_from_same_package = package == owner.__module__.partition(".")[0]
    return kind is SimpleNamespace or is_from_same_package or sites.is_user_defined(kind)


def container_of(value: Any, module: nn.Module) -> Any:
    """What holds the contents of `value`, if a lane can change them."""
    if isinstance(value, (dict, *_SEQUENCES)):
        return value
    if generators.is_own(value) or compat.is_script_table(value):
        return _Foreign(value)
    if value is module or _is_helper(type(value), type(module)):  # type: ignore[arg-type]
        return getattr(value, "__dict__", None)
    return None


def follow(module: nn.Module, path: Path) -> Any:
    """It raises a LookupError if there is nothing at `path`."""
    value: Any = module
    for key in path:
        container = value if isinstance(value, tuple) else container_of(value, module)
        if container is None or (isinstance(container, dict) and key not in container):
            raise KeyError(key)
        value = container[key]
    return value


def contents_of(container: Any) -> Any:
    return list(container) if isinstance(container, _SEQUENCES) else dict(container.items())


def fill(container: Any, contents: Any) -> None:
    if isinstance(container, _SEQUENCES):
        container.clear()
        container.update(contents) if isinstance(container, set) else container.extend(contents)
        return
    if isinstance(container, dict) and list(container) != list(contents):
        container.clear()
    for key, value in contents.items():
        container[key] = value


class _Snapshot:
    """Tells whether containers still hold the same objects, without a loop in Python."""

    def __init__(self, views: Iterable[Any]) -> None:
        views = list(views)
        self._empty = [each for each in views if not each]
        self._filled = [each for each in views if each]
        self._lengths = list(map(len, self._filled))
        self._short = [each for each in self._filled if len(each) <= _MOST_ITEMS]
        self._items = list(chain.from_iterable(self._short))

    def holds(self) -> bool:
        return (
            not any(self._empty)
            and list(map(len, self._filled)) == self._lengths
            and all(map(is_, chain.from_iterable(self._short), self._items))
        )


class Change(NamedTuple):
    """A container of the module at `position`, with its contents at two moments."""

    position: int
    path: Path
    container: Any
    before: Any
    after: Any


class _Holdings:
    """One module's containers and tensors, less those of its children."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.containers: dict[int, tuple[Path, Any, Any]] = {}
        self.tensors: list[tuple[Path, Any]] = []
        self.views: list[Any] = []
        if not (meters.is_meter(module) or meters.is_collection(module)):
            self._visit(module, ())
        self.snapshot = _Snapshot(self.views)

    def _visit(self, value: Any, path: Path) -> None:
        items: Iterable[tuple[Any, Any]]
        if isinstance(value, torch.Tensor | np.ndarray):
            self.tensors.append((path, value))
            return
        if isinstance(value, tuple):
            items = enumerate(value)
        elif id(value) in self.containers or (held := container_of(value, self.module)) is None:
            return
        else:
            contents, value = self._add(id(value), path, held), held
            items = contents.items() if isinstance(contents, dict) else enumerate(contents)
        if 0 < len(value) <= _MOST_ITEMS and len(path) < _DEEPEST and not isinstance(value, set):
            for key, item in items:
                if type(item) not in _PLAIN:
                    self._visit(item, (*path, key))

    def _add(self, key: int, path: Path, container: Any) -> Any:
        self.containers[key] = path, container, (contents := contents_of(container))
        self.views.append(container)
        if contents and isinstance(container, dict):
            self.views[-1:] = [container.values(), *[container] * bool(path)]
        return contents


def _is_same(before: Any, after: Any) -> bool:
    if isinstance(before, dict):
        return _is_same([*before, *before.values()], [*after, *after.values()])
    return len(before) == len(after) and all(map(is_, before, after))


class Attributes:
    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self._holdings: list[_Holdings] = []
        self._snapshot = _Snapshot([])

    def record(self, modules: Sequence[nn.Module]) -> list[Change] | None:
        """Takes the present as the start. Gives the changes since the last, or else None."""
        if _is_same(self.modules, modules) and self._snapshot.holds():
            return None
        known, self.modules = {id(each.module): each for each in self._holdings}, list(modules)
        self._holdings = [known.get(id(each)) or _Holdings(each) for each in modules]
        stale = self._stale()
        changes = self._changes(stale)
        for position in stale:
            self._holdings[position] = _Holdings(modules[position])
        self._snapshot = _Snapshot(chain.from_iterable(each.views for each in self._holdings))
        return changes

    def tensors(self) -> Iterator[tuple[int, Path, Any]]:
        for position, holdings in enumerate(self._holdings):
            for path, tensor in holdings.tensors:
                yield position, path, tensor

    def changes(self) -> list[Change]:
        return [] if self._snapshot.holds() else self._changes(self._stale())

    def _stale(self) -> list[int]:
        return [i for i, each in enumerate(self._holdings) if not each.snapshot.holds()]

    def _changes(self, positions: list[int]) -> list[Change]:
        found: dict[int, Change] = {}
        for position in positions:
            for key, (path, container, before) in self._holdings[position].containers.items():
                if key in found or len(container) == len(before) > _MOST_ITEMS:
                    continue
                if (before or container) and not _is_same(before, now := contents_of(container)):
                    found[key] = Change(position, path, container, before, now)
        return list(found.values())
