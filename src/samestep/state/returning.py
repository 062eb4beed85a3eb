"""Puts saved `Changes` back into the objects that a resumed script has made again."""

import functools
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep.base import generators, records
from samestep.base.errors import SamestepError
from samestep.comm.membership import Membership
from samestep.data.batch import split
from samestep.state import changes, frames, kinds, names
from samestep.state.changes import Baseline, LoopEntry
from samestep.state.frames import UNBOUND
from samestep.state.kinds import FIELDS, PLAIN
from samestep.state.tensors import overwrite
from samestep.state.walk import Node, Walk

_CONTAINERS = defaultdict, OrderedDict, dict, list, deque, set, tuple, frozenset


class Return:
    """It makes the script's state the baseline's plus the entries. `missing` names what is gone.

    Args:
        named: What the run keeps, by name.
        start: What a framework's first hooks have left.
    """

    def __init__(
        self,
        entries: list[list[Any]],
        now: Walk,
        baseline: Baseline,
        named: dict[str, Any],
        packages: frozenset[str],
        membership: Membership,
        start: LoopEntry,
    ) -> None:
        self._start = start
        self._entries, self._now, self._baseline, self._named = entries, now, baseline, named
        self._packages, self._membership = packages, membership
        self._match = baseline.match(now)
        self._made: dict[int, Any] = {}
        self._filled: set[int] = set()
        self._children: dict[Node, dict[Any, Any]] = {}
        self._classes: dict[str, type | None] = {}
        self.missing: list[str] = []
        edits = [(self._holder_at(e[1]), e) for e in entries if e[0] == changes.EDIT]
        self._undo({id(holder): entry for holder, entry in edits})
        for holder, entry in edits:
            if holder is not UNBOUND:
                self._edit(holder, entry)
            elif len(entry[1]) == 2:
                self.missing.append(entry[1][1])

    def _holder_at(self, path: list[Any]) -> Any:
        if path[0] == kinds.NAMED:
            return self._named.get(path[1], UNBOUND)
        # A frame is another object in each call.
        node: Any = self._now.nodes[0] if len(path) == 1 else self._baseline.top
        for key in path:
            if node not in self._children:
                pairs = enumerate(node.items())
                self._children[node] = {k if type(k) in PLAIN else at: v for at, (k, v) in pairs}
            if type(node := self._children[node].get(key)) is not Node:
                return UNBOUND
        return _live(node)

    def _undo(self, edits: dict[int, list[Any]]) -> None:
        """What the script has changed on its way here, and the saved run had as it was."""
        for node, before in self._match.items():
            entry, holder = edits.get(id(node.value)), node.value
            if not node.holder or node.kind != before.kind:
                continue
            if before in self._baseline.states:
                if not entry and self._now.sign_of(node, False) != before.sign:
                    _load(holder, self._baseline.states[before])
            elif (not before.values and not node.values) or changes.is_unchanged(
                node, before, self._match
            ):
                continue
            elif node.kind in (kinds.SEQUENCE, kinds.MAPPING):
                values = [*map(_live, before.values)]
                if not entry and all(each is not UNBOUND for each in values):
                    _refill(holder, before.keys, values)
            else:
                old, saved = dict(before.items()), entry[2] if entry else ()
                for key, _ in changes.differing(node, before, self._match):
                    if key in old and key not in saved and _live(old[key]) is not UNBOUND:
                        assign(holder, key, _live(old[key]))

    def _edit(self, holder: Any, entry: list[Any]) -> None:
        *_, keys, values, extra = entry
        if isinstance(extra, dict) and "gone" in extra:
            self._assign_all(holder, keys, values, extra)
            for key in extra["gone"]:
                _remove(holder, key)
        elif extra is not None:
            _load(holder, extra)
        elif isinstance(holder, _CONTAINERS):
            _refill(holder, *self._items(entry, holder))

    def _assign_all(self, holder: Any, keys: Any, values: Any, notes: dict[str, Any]) -> None:
        is_scope = isinstance(holder, FrameType | dict | ModuleType | type)
        held = kinds.variables_of(holder) if is_scope else kinds.fields_of(holder)
        for key, value in zip(keys, values, strict=True):
            current, is_steady = held.get(key, UNBOUND), key in notes["steady"]
            if key in notes["clocks"] and self._baseline.is_reading_of_a_clock(current):
                continue
            if is_steady and type(value) is not list and self._stands(holder, key, current):
                continue
            if (
                new := self._value(value, current, is_steady)
            ) is not UNBOUND and new is not current:
                assign(holder, key, new)

    def _stands(self, scope: Any, key: str, current: Any) -> bool:
        """The script has set it on its way, perhaps by the process's rank or an edited setting.

        Only a float that it has computed may come from weights that are later than they were.
        """
        if current is UNBOUND or kinds.kind_of(type(current), self._packages) != kinds.ATOM:
            return False
        if current is self._first_value(scope, key) or (type(current) is int and key in self._ones):
            return False
        if self._start.variables.get((id(scope), key), [current])[0] is not current:
            return False  # a later hook, which a resume repeats in the middle of an epoch
        return not isinstance(current, float | np.floating) or id(current) in self._written

    def _first_value(self, scope: Any, key: str) -> Any:
        node = self._now.by_id.get(id(scope))
        before = self._match.get(node) if node else None
        return dict(before.items()).get(key, UNBOUND) if before else UNBOUND

    @functools.cached_property
    def _ones(self) -> set[str]:
        """The script's counters, as of a `while` loop, which it begins again on its way."""
        codes = (each.f_code for each in frames.of_script(self._packages))
        return {name for code in codes for name in names.of(code).ones}

    @functools.cached_property
    def _written(self) -> set[int]:
        """The ids of the floats in the script's code, and of those that it had above the loop."""
        codes = [frame.f_code for frame in frames.of_script(self._packages)]
        tables = [*(each.co_consts for each in codes), *(e.values for e in self._baseline.nodes)]
        return {id(each) for table in tables for each in table if type(each) is float}

    def _items(self, entry: list[Any], current: Any) -> tuple[Any, list[Any]]:
        """A container's keys and values. `current` is the one that the script has there."""
        keys, values = entry[2] and [self._value(each) for each in entry[2]], entry[3]
        if PLAIN.issuperset(map(type, values)):
            return keys, values
        node = self._now.by_id.get(id(current))
        held = {key: _live(each) for key, each in node.items()} if node else {}
        places = keys or range(len(values))
        found = [self._value(v, held.get(k, UNBOUND)) for k, v in zip(places, values, strict=True)]
        return keys, [None if each is UNBOUND else each for each in found]

    def _value(self, value: Any, current: Any = UNBOUND, is_steady: bool = False) -> Any:
        """What is to stand where the script has `current`; or UNBOUND, if it can't be had."""
        if type(value) is not list:
            is_gpu = isinstance(value, torch.device) and value.type != "cpu"
            return self._membership.device if is_gpu else value
        if not value:
            return current
        if value[0] not in self._made:
            made = self._make(value[0], current, is_steady)
            if made is UNBOUND:
                return current
            self._made[value[0]] = made
        return self._made[value[0]]

    def _make(self, number: int, current: Any, is_steady: bool) -> Any:
        kind, origin, keys, values, extra = entry = self._entries[number]
        if kind == changes.KNOWN:
            return self._holder_at(origin)
        if kind == kinds.NAMED:
            found = self._named.get(origin, UNBOUND)
            return found.detach() if extra and getattr(found, "requires_grad", False) else found
        if kind == changes.CODE:
            function = vars(changes.LIBRARIES.get(origin, object)).get(extra)
            return function if changes.library_of(function) else UNBOUND
        node = self._now.by_id.get(id(current))
        is_alike = records.name_of(type(current)) == origin and id(current) not in self._filled
        is_own = is_alike and not (node and (node in self._match or node.kind != kind))
        # A tensor or a list may be a part of something else, as a slice of the data is.
        is_part = kind in (kinds.TENSOR, kinds.SEQUENCE, kinds.MAPPING) and not is_steady
        is_part &= not isinstance(current, nn.Parameter)
        own = current if is_own and not is_part else UNBOUND
        if kind == kinds.CALLABLE:
            return self._callable(number, own)
        if kind == kinds.BATCH:
            return split(self._value(values[0]), self._membership, None)
        self._filled.add(id(own))
        if kind in (kinds.TENSOR, kinds.RANDOM, kinds.STATEFUL):
            return _with_state(own, kind, origin, extra)
        made = type(current) if is_alike else self._class(origin)
        if made is None or kinds.kind_of(made, self._packages) != kind:
            return UNBOUND
        if kind == kinds.MEMBER:
            return made.__members__.get(extra, UNBOUND)  # type: ignore[attr-defined]
        if kind != kinds.OBJECT:
            return self._container(number, made, own, current)
        if own is UNBOUND:
            if not kinds.may_be_built(made, self._packages):
                return UNBOUND
            own = (SimpleNamespace if issubclass(made, SimpleNamespace) else object).__new__(made)
        self._made[number] = own
        self._assign_all(own, keys, values, entry[4])
        return own

    def _class(self, name: str) -> type | None:
        if name not in self._classes:
            self._classes[name] = records.any_class_named(name)
        return self._classes[name]

    def _container(self, number: int, kind: type, own: Any, current: Any) -> Any:
        entry = self._entries[number]
        base: Any = next(each for each in _CONTAINERS if issubclass(kind, each))
        if base in (tuple, frozenset):
            keys, values = self._items(entry, current)
            return base.__new__(kind, values[:-1] if keys else values)
        if own is UNBOUND:
            own = base.__new__(kind)
            if base is deque:
                deque.__init__(own, maxlen=entry[4])
            elif base is defaultdict:
                own.default_factory = None if (f := self._value(entry[4])) is UNBOUND else f
        self._made[number] = own
        _refill(own, *self._items(entry, current))
        return own

    def _callable(self, number: int, own: Any) -> Any:
        _, _, keys, values, signature = self._entries[number]
        saved = dict(zip(keys, values, strict=True))
        if "__wrapped__" in saved:  # a library's decorator, which only the script can apply
            self._made[number] = own
            self._value(saved["__wrapped__"], getattr(own, "__wrapped__", UNBOUND))
            return own
        if signature is None:
            parts = {
                key: self._value(each, getattr(own, key, UNBOUND)) for key, each in saved.items()
            }
            if any(each is UNBOUND for each in parts.values()):
                return UNBOUND
            if "func" in parts:
                return functools.partial(parts["func"], *parts["args"], **parts["keywords"])
            return MethodType(parts["__func__"], parts["__self__"])
        if own is UNBOUND or changes.signature_of(own.__code__)[1:] != signature[1:]:
            own = self._function(signature)
        if own is not UNBOUND:
            self._made[number] = own
            for name, cell in zip(own.__code__.co_freevars, own.__closure__ or (), strict=True):
                self._value(saved.get(name), cell)
            for name in ("__defaults__", "__kwdefaults__"):
                setattr(own, name, self._value(saved[name], getattr(own, name)))
        return own

    def _function(self, signature: list[Any]) -> Any:
        """A new one, from the script's own code. An edit may have moved its line."""
        functions = (e.value for e in self._now.nodes if e.type is FunctionType and e.keys)
        outer = [(each.__code__, each.__globals__) for each in functions]
        outer += [(each.f_code, each.f_globals) for each in frames.of_script(self._packages)]
        scopes = {code: scope for each, scope in outer for code in frames.codes_in(each)}
        alike = [e for e in scopes if changes.signature_of(e)[1:] == signature[1:]]
        code = min(alike, key=lambda each: abs(each.co_firstlineno - signature[0]), default=None)
        return FunctionType(code, scopes[code]) if code and not code.co_freevars else UNBOUND


def _live(value: Any) -> Any:
    if type(value) is not Node:
        return value
    return UNBOUND if value.value is None else value.value


def assign(holder: Any, key: str, value: Any) -> None:
    if isinstance(holder, FrameType):
        frames.assign(holder, key, value)
    elif isinstance(holder, dict):
        holder[key] = value
    elif isinstance(holder, type | CellType | FunctionType):
        setattr(holder, key, value)
    elif type(holder).__dictoffset__ and key not in kinds.slots_of(type(holder)):
        vars(holder)[key] = value
    else:
        object.__setattr__(holder, key, value)


def _remove(holder: Any, key: str) -> None:
    """A function's variable can't be unbound, and stays."""
    if isinstance(holder, dict):
        holder.pop(key, None)
    elif type(holder).__dictoffset__ and not isinstance(holder, type):
        vars(holder).pop(key, None)


def _refill(container: Any, keys: list[Any] | None, values: list[Any]) -> None:
    if keys and keys[-1] == FIELDS and type(container).__dictoffset__:
        if (fields := values[-1]) is not vars(container):
            vars(container).update(fields)
        keys, values = keys[:-1], values[:-1]
    base: Any = next(each for each in _CONTAINERS if isinstance(container, each))
    if base in (tuple, frozenset):
        return
    base.clear(container)
    if isinstance(container, dict):
        for key, value in zip(keys or (), values, strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, values)


def _with_state(own: Any, kind: str, name: str, state: Any) -> Any:
    has_grown = isinstance(own, np.ndarray) and own.shape != state.shape
    if own is not UNBOUND and not has_grown:
        if state is not None:
            _load(own, state)
        return own
    if kind == kinds.STATEFUL:
        return UNBOUND
    if kind == kinds.RANDOM:
        _load(generator := _generator(name, state), state)
        return generator
    if isinstance(state, np.ndarray):
        return state
    tensor, gradient, requires_grad, is_parameter = state
    tensor = nn.Parameter(tensor, requires_grad) if is_parameter else tensor
    tensor.requires_grad_(requires_grad).grad = gradient
    return tensor


def _generator(name: str, state: Any) -> Any:
    if isinstance(state, torch.Tensor):  # a GPU's has only a seed and an offset
        return torch.Generator(
            "cpu" if len(state) > 16 else torch.accelerator.current_accelerator()
        )
    if isinstance(state, dict):
        sources: dict[str, Callable[[], Any]] = {
            each: getattr(np.random, each)
            for each in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
        }
        return np.random.Generator(sources[state["bit_generator"]]())
    return np.random.RandomState() if name.startswith("numpy") else random.Random()


def _load(target: Any, state: Any) -> None:
    if generators.is_own(target):
        generators.set_state(target, state)
    elif isinstance(target, np.ndarray):
        if target.shape != state.shape:
            raise SamestepError(
                f"An array of the script has the shape {target.shape}, and the saved one has "
                f"{state.shape}. Change it back to resume, or start a new run folder."
            )
        with suppress(ValueError):  # a view that is read-only
            target[...] = state
    elif isinstance(target, torch.Tensor):
        tensor, gradient, requires_grad, _ = state
        with torch.inference_mode(target.is_inference()):
            overwrite(target, tensor)
        if target.is_leaf:
            target.requires_grad_(requires_grad).grad = gradient
    else:
        target.load_state_dict(state)
