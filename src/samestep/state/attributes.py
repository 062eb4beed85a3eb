"""Finds what the modules hold, and which of their dicts, lists and sets have been changed.

A module's attributes, buffers and hooks are all entries of dicts, so one mechanism serves them.
"""

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import is_
from types import CellType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from samestep.base import compat, generators, sites
from samestep.state import kinds, meters
from samestep.state.frames import UNBOUND

# The keys that lead from a module to a value.
Path = tuple[Any, ...]

# A longer container is taken to be unchanged while its length is, and isn't searched.
MOST_ITEMS = 4096
_DEEPEST = 6
# Outside the tracked modules, more tensors than this in one container are taken for samples.
_FEW_TENSORS = 64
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


class _Slots:
    """Shows as a dict the attributes of an object with `__slots__`."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def items(self) -> Any:
        return kinds.fields_of(self._source).items()

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self.items())

    def __len__(self) -> int:
        return len(self.items())

    def __getitem__(self, key: str) -> Any:
        return kinds.fields_of(self._source)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        object.__setattr__(self._source, key, value)

    def pop(self, key: str, _: None) -> None:
        with suppress(AttributeError):
            object.__delattr__(self._source, key)

    def clear(self) -> None:
        for key, _ in self.items():
            self.pop(key, None)


class Variable:
    """Shows as a dict a variable in a cell, in a module's globals or in a class."""

    def __init__(self, holder: Any, name: str) -> None:
        self._holder, self.name, self.identity = holder, name, (id(holder), name)
        self._key = "cell_contents" if isinstance(holder, CellType) else name

    def get(self) -> Any:
        if isinstance(self._holder, dict):
            return self._holder.get(self._key, UNBOUND)
        try:
            return getattr(self._holder, self._key, UNBOUND)
        except ValueError:  # an empty cell
            return UNBOUND

    def items(self) -> Any:
        return [(self.name, self.get())]

    def __iter__(self) -> Iterator[Any]:
        yield self.get()

    def __len__(self) -> int:
        return 1

    def __getitem__(self, key: Any) -> Any:
        return self.get()

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(self._holder, dict):
            self._holder[self._key] = value
        elif value is UNBOUND:
            delattr(self._holder, self._key)
        else:
            setattr(self._holder, self._key, value)


class Reached(nn.Module):
    """Holds by name what `reach.py` has found, so that it is watched as a tracked module is."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {}
        # The ids of the objects to look into; and the ids and attributes' names to leave alone.
        self.opened: frozenset[int] = frozenset()
        self.skipped: frozenset[Any] = frozenset()

    def hold(self, values: dict[str, Any], opened: set[int], skipped: set[Any]) -> None:
        if not _is_same(self.values, values) or opened != self.opened:
            self.values, self.opened = values, frozenset(opened)
        if self.values and skipped != self.skipped:
            self.skipped = frozenset(skipped)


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
    if isinstance(value, Variable):
        return value
    is_open = value is module or (isinstance(module, Reached) and id(value) in module.opened)
    if not (is_open or _is_helper(type(value), type(module))):  # type: ignore[arg-type]
        return None
    has_slots = value is not module and kinds.slots_of(type(value))
    return _Slots(value) if has_slots else getattr(value, "__dict__", None)


def source_of(container: Any) -> Any:
    """The generator, or the object with slots, that a container only shows."""
    is_shown = isinstance(container, _Slots) or getattr(container, "_is_generator", False)
    return container._source if is_shown else None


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
    if isinstance(container, _Slots) or (
        isinstance(container, dict) and list(container) != list(contents)
    ):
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
        self._short = [each for each in self._filled if len(each) <= MOST_ITEMS]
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
        self._skipped = module.skipped if isinstance(module, Reached) else None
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
        if 0 < len(value) <= MOST_ITEMS and len(path) < _DEEPEST and not isinstance(value, set):
            for key, item in items:
                if type(item) not in kinds.PLAIN and not self._skips(key, item, path, len(value)):
                    self._visit(item, (*path, key))

    def _skips(self, key: Any, item: Any, path: Path, siblings: int) -> bool:
        if self._skipped is None or len(path) < 2:
            return False
        if isinstance(item, torch.Tensor | np.ndarray) and siblings > _FEW_TENSORS:
            return True
        # Each module has an entry of its own.
        is_skipped = id(item) in self._skipped or (type(key) is str and key in self._skipped)
        return is_skipped or isinstance(item, nn.Module)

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
        # The positions of the modules whose long containers are compared too.
        self.suspects: set[int] = set()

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

    def ids(self, but: nn.Module) -> Iterator[int]:
        """Of all containers, objects and tensors."""
        for holdings in (each for each in self._holdings if each.module is not but):
            yield from holdings.containers
            yield from (id(tensor) for _, tensor in holdings.tensors)

    def changes(self) -> list[Change]:
        stale = [] if self._snapshot.holds() else self._stale()
        return self._changes(sorted(self.suspects.union(stale))) if stale or self.suspects else []

    def _stale(self) -> list[int]:
        return [i for i, each in enumerate(self._holdings) if not each.snapshot.holds()]

    def _changes(self, positions: list[int]) -> list[Change]:
        found: dict[int, Change] = {}
        for position in positions:
            for key, (path, container, before) in self._holdings[position].containers.items():
                is_long = len(container) == len(before) > MOST_ITEMS
                if key in found or (is_long and position not in self.suspects):
                    continue
                if (before or container) and not _is_same(before, now := contents_of(container)):
                    found[key] = Change(position, path, container, before, now)
        return list(found.values())
