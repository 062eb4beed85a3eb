"""What the script has changed since a `Baseline`, as plain data for the codec.

The data is a list of entries, each `[kind, origin, keys, values, extra]`. A value is an atom,
`[number]` for the entry of that number, or `[]` for what a resumed script makes by itself. The
origin of an object that the baseline has is its path there, and that of a new one names its class.
"""

import builtins
import datetime
import itertools
import math
import re
import time
import weakref
from collections.abc import Iterator
from operator import is_
from types import BuiltinFunctionType, CellType, FunctionType, GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from samestep.base import generators, records
from samestep.state import kinds, signs
from samestep.state.frames import UNBOUND
from samestep.state.kinds import PLAIN
from samestep.state.walk import Node, Walk

# More kinds of entry: an object as the baseline has it; an edit of one; a library's function.
KNOWN, EDIT, CODE = "known", "edit", "code"
# A checkpoint can name the functions of these alone, and of torch only its operators.
LIBRARIES = {each.__name__: each for each in (F, torch, math, builtins)}
_WATCHED = kinds.ITERATOR, kinds.OPAQUE
_YEAR_S = 365 * 24 * 3600
# Not `page_token` or `eos_token`, which a resume needs.
_CREDENTIAL = re.compile(
    r"(passw(or)?d|secret|credentials?|authorization|(api|access|secret|private)[_-]?key"
    r"|(^|auth|access|refresh|api|bearer|session|hf|hub)[_-]?token)$",
    re.IGNORECASE,
)
_LONGEST_WORD = 15


class Baseline:
    """The variables when the first loop began. It keeps no object alive, unless it `holds`."""

    def __init__(self, found: Walk, began: float, is_thorough: bool, holds: bool) -> None:
        self.top, self.nodes, self.began = found.nodes[0], found.nodes, began
        self._ids = {node: id(node.value) for node in found.nodes}
        self._references: dict[Node, Any] = {}
        self.states: dict[Node, Any] = {}
        for node in found.nodes:
            node.sign = found.sign_of(node, is_thorough)
            if holds and (node.kind == kinds.RANDOM or is_small_tensor(node)):
                self.states[node] = state_of(node)
            if node.type.__weakrefoffset__ or isinstance(node.value, np.ndarray):
                self._references[node] = weakref.ref(node.value)
            # To hold an iterator of the run would keep it open after the script has dropped it.
            node.value = node.value if holds and node.type is not GeneratorType else None

    def let_go(self) -> None:
        self.states = {}
        for node in self.nodes:
            node.value = None

    def match(self, now: Walk) -> dict[Node, Node]:
        """For each present node that the baseline has, the baseline's."""
        found, present = {now.nodes[0]: self.top}, {self.top: now.nodes[0]}
        scopes = dict(now.nodes[0].items())
        for node in self.nodes[1:]:
            other = scopes.get(node.key) if node.holder is self.top else None
            if not (other and node.kind == other.kind == kinds.SCOPE):
                other = now.by_id.get(self._ids[node])
                if not (other and other.type is node.type and self._is_still(node, other, present)):
                    continue
            found[other], present[node] = node, other
        return found

    def _is_still(self, node: Node, other: Node, present: dict[Node, Node]) -> bool:
        """An address may have been used again. A list has no weak reference, but it has a place."""
        if node.value is not None or node in self._references:
            return other.value is (self._references[node]() if node.value is None else node.value)
        holder = present.get(node.holder) if node.holder else None
        return bool(holder and (other.holder is holder or any(e is other for e in holder.values)))

    def is_reading_of_a_clock(self, value: Any) -> bool:
        if type(value) is not float:
            return isinstance(value, datetime.datetime)
        return abs(value - time.time()) < _YEAR_S or self.began < value <= time.monotonic()


class LoopEntry(NamedTuple):
    """What the frames held when a loop or a pass began: by scope and name, the id and a sign.

    A framework's has every object's attributes too, and goes by the holder's id.
    """

    variables: dict[tuple[Any, str], tuple[Any, Any]]
    # The ids of all objects when the outermost loop began. A resume makes those again.
    earlier: frozenset[int]


def is_small_tensor(node: Node) -> bool:
    return node.kind == kinds.TENSOR and node.value.nbytes <= signs.SMALL_BYTES


def state_of(node: Node) -> Any:
    """A small tensor is copied, and a large one isn't."""
    value = node.value
    if node.kind == kinds.RANDOM:
        return generators.get_state(value)
    if isinstance(value, np.ndarray):
        return value.copy() if is_small_tensor(node) else value
    gradient = value.grad if value.is_leaf else None
    tensors = [each if each is None else each.detach() for each in (value, gradient)]
    if is_small_tensor(node):
        tensors = [each if each is None else each.clone() for each in tensors]
    return [*tensors, value.requires_grad and value.is_leaf, isinstance(value, nn.Parameter)]


def differing(node: Node, before: Node, match: dict[Node, Node]) -> Iterator[tuple[Any, Any]]:
    """The items that are new or have been replaced."""
    old = dict(before.items())
    for key, value in node.items():
        was = old.get(key, UNBOUND)
        is_equal = type(was) is type(value) and type(value) in (int, str) and was == value
        if not is_equal and (match.get(value, value) if type(value) is Node else value) is not was:
            yield key, value


def is_unchanged(node: Node, before: Node, match: dict[Node, Node]) -> bool:
    if len(node.values) != len(before.values) or not all(
        map(is_, node.keys or (), before.keys or ())
    ):
        return False
    return all(map(is_, node.values, before.values)) or not any(differing(node, before, match))


class Changes:
    """`refusal` says what has changed and can't be kept, if there is such a thing.

    Unless it is thorough, it doesn't look into an optimizer, or into a large tensor that the
    baseline has.
    """

    def __init__(self, now: Walk, baseline: Baseline, entry: LoopEntry, is_thorough: bool) -> None:
        self._now, self._baseline, self._entry = now, baseline, entry
        self._match, self._is_thorough = baseline.match(now), is_thorough
        self.entries: list[list[Any]] = []
        self.refusal = ""
        # By path, the numbers in scopes and objects that have changed.
        self.numbers: dict[tuple[Any, ...], Any] = {}
        self._numbers: dict[Node, int] = {}
        self._new: list[Node] = []
        # These entries get their object's state dict when they are saved.
        self.stateful: list[tuple[list[Any], Any]] = []
        self._required: list[tuple[Node, Any, Node]] = []
        for node in now.nodes[1:]:
            if before := self._match.get(node):
                self._compare(node, before)
            elif node.kind == kinds.SCOPE and node.holder is now.nodes[0]:
                self._edit(node, None, [*node.items()], [])
        for node in self._new:
            self._describe(node)
        self._refuse_what_is_lost()

    def _compare(self, node: Node, before: Node) -> None:
        if node.kind != before.kind:
            return
        if node.kind in (kinds.TENSOR, kinds.RANDOM, kinds.STATEFUL, kinds.SAMPLES, *_WATCHED):
            sign = self._now.sign_of(node, self._is_thorough)
            if sign is not None and before.sign is not None and sign != before.sign:
                self._keep_state(node, before)
        elif node.kind != kinds.BATCH and not is_unchanged(node, before, self._match):
            if node.kind in (kinds.SEQUENCE, kinds.MAPPING):
                self._edit(node, before, [*node.items()], None)
            else:
                keys = {*(node.keys or ())}
                gone = [key for key in before.keys or () if key not in keys]
                self._edit(node, before, [*differing(node, before, self._match)], gone)

    def _keep_state(self, node: Node, before: Node) -> None:
        if node.kind in _WATCHED:
            self._refuse(node, node.name(), "has changed")
        elif node.kind == kinds.SAMPLES:
            # An order that is shuffled in place is kept. Anything else there is taken for a cache.
            if node.type is list and PLAIN.issuperset(map(type, node.value)):
                self.entries.append([EDIT, before.path(), None, [*node.value], None])
        else:
            self.entries.append(entry := [EDIT, before.path(), None, [], None])
            self._add_state(node, entry)

    def _add_state(self, node: Node, entry: list[Any]) -> None:
        if node.kind != kinds.STATEFUL:
            entry[4] = state_of(node)
        elif self._is_thorough:
            self.stateful.append((entry, node.value))

    def _edit(self, node: Node, before: Node | None, items: list[Any], gone: Any) -> None:
        """A container's edit has all its items. Another has those that differ, and what is gone."""
        origin = [kinds.NAMED, node.sign] if node.kind == kinds.NAMED else (before or node).path()
        entry: list[Any] = [EDIT, origin, None, [], None]
        self.entries.append(entry)
        self._fill(node, entry, items)
        if gone is not None:
            entry[4] = {"gone": gone, **self._notes(node, items)}
        is_variable = node.kind == kinds.SCOPE or node.type is CellType
        bound = {*(before.keys or ())} if before and is_variable else set()
        for key, value in items:
            if type(value) is not Node or (node.kind == kinds.NAMED and not callable(value.value)):
                continue  # a lane's own, such as a distribution, which the next step makes again
            if key in bound or not is_variable:
                self._required.append((node, key, value))

    def _notes(self, node: Node, items: list[Any]) -> dict[str, list[Any]]:
        """Which values are a clock's, and which variables the innermost loop hasn't assigned."""
        clocks = [key for key, each in items if self._baseline.is_reading_of_a_clock(each)]
        steady, path, then = [], (*node.path(),), self._entry.variables
        for key, value in items:
            if type(value) in (bool, int, float):
                self.numbers[(*path, key)] = value
            was, sign = then.get((node.key, key)) or then.get((id(node.value), key), (UNBOUND, 0))
            if type(value) is not Node:
                steady += [key] * (was is value)
            elif type(was) is tuple and was[0] == id(value.value):
                steady.append(key)
                if value.kind in _WATCHED and sign != self._now.sign_of(value, False):
                    self._refuse(value, node.name(key), "has changed")
        return {"clocks": clocks, "steady": steady}

    def _fill(self, node: Node, entry: list[Any], items: list[Any]) -> None:
        values = [each for _, each in items]
        entry[3] = values if PLAIN.issuperset(map(type, values)) else [*map(self._refer, values)]
        if node.keys is not None:
            entry[2] = [key if type(key) in PLAIN else self._key(node, key) for key, _ in items]
            for at in (at for at, item in enumerate(items) if _is_a_credential(*item)):
                entry[3][at] = []

    def _key(self, holder: Node, key: Any) -> Any:
        found = self._now.node_of(key, holder)
        if type(found) is Node:
            self._required.append((holder, UNBOUND, found))
        return self._refer(found)

    def _refer(self, node: Any) -> Any:
        if type(node) is not Node:
            return node
        if node not in self._numbers:
            before = self._match.get(node)
            entry: list[Any]
            if node.kind == kinds.NAMED:
                is_alias = isinstance(node.value, torch.Tensor) and not node.value.requires_grad
                entry = [kinds.NAMED, node.sign, None, [], is_alias]
            elif before:
                entry = [KNOWN, before.path(), None, [], None]
            elif library := library_of(node.value):
                entry = [CODE, library, None, [], node.value.__name__]
            elif (
                node.kind == kinds.FREE
                or id(node.value) in self._now.samples
                or node.kind in (*_WATCHED, kinds.SCOPE)
                or (node.kind, node.keys) == (kinds.BATCH, None)
            ):
                return []
            else:
                entry = [node.kind, records.name_of(node.type), None, [], None]
                self._new.append(node)
            self._numbers[node] = len(self.entries)
            self.entries.append(entry)
        return [self._numbers[node]]

    def _describe(self, node: Node) -> None:
        entry, value = self.entries[self._numbers[node]], node.value
        self._fill(node, entry, [*node.items()])
        if node.kind in (kinds.TENSOR, kinds.RANDOM, kinds.STATEFUL):
            self._add_state(node, entry)
        elif node.kind == kinds.MEMBER:
            entry[4] = value.name
        elif node.type is FunctionType:
            entry[4] = signature_of(value.__code__)
        elif node.kind == kinds.OBJECT:
            entry[4] = self._notes(node, [*node.items()])
        elif hasattr(node.type, "default_factory"):
            entry[4] = self._key(node, value.default_factory)
        elif hasattr(node.type, "maxlen"):
            entry[4] = value.maxlen

    # What can't be kept.

    def _refuse_what_is_lost(self) -> None:
        """A variable that the loop itself binds first is made again before it is read."""
        seen: set[Node] = set()
        todo = [each for each in self._required if not _is_a_place_for_a_batch(*each)]
        for holder, key, node in todo:
            if node in seen or node in self._match or id(node.value) in self._entry.earlier:
                continue
            seen.add(node)
            if node.kind in (kinds.NAMED, kinds.FREE) or library_of(node.value):
                continue
            if id(node.value) in self._now.samples or self._now.can_be_made(node):
                todo += [(node, k, v) for k, v in node.items() if type(v) is Node]
            elif not holder.foreign:
                return self._refuse(node, holder.name(key), "is new")
        return None

    def _refuse(self, node: Node, name: str, what: str) -> None:
        if self.refusal or (node.foreign and what != "is new"):
            return
        words = self._now.framework
        if node.type is itertools.count:
            fix = "Count in a variable, as in `n += 1`."
        elif node.kind == kinds.ITERATOR:
            fix = words.for_an_iterator
        elif node.kind == kinds.STATEFUL or isinstance(node.value, torch.Tensor):
            fix = f"Pass it to {words.owner}.track, or the module that has it."
        elif callable(node.value):
            fix = f"Define it {words.above}, and choose it here."
        else:
            fix = "Keep numbers, text, tensors and arrays, in lists, dicts or your own objects."
        self.refusal = (
            f"The script's `{name}` {what} since {words.loop} began, and a resume couldn't bring "
            f"it back: it is a {node.type.__name__}. {fix} If the result doesn't depend on it, "
            f"call {words.owner}.ignore({name.rpartition('.')[2].partition('[')[0]!r}) "
            f"{words.above}."
        )


def _is_a_credential(key: Any, value: Any) -> bool:
    """Checkpoints get passed around, and a resumed script has its own."""
    if type(value) is not str or type(key) is not str or not _CREDENTIAL.search(key):
        return False
    return key != "token" or len(value) > _LONGEST_WORD


def _is_a_place_for_a_batch(holder: Node, key: Any, node: Node) -> bool:
    """The position brings back one that was fetched ahead, but not a collection of them."""
    return node.kind == kinds.BATCH and holder.kind in (kinds.SCOPE, kinds.OBJECT)


def signature_of(code: Any) -> list[Any]:
    """Its line, and what tells it from the script's other functions wherever it stands."""
    constants = [each for each in code.co_consts if type(each) in PLAIN]
    return [code.co_firstlineno, code.co_name, repr((code.co_names, code.co_varnames, constants))]


def library_of(function: Any) -> str:
    """The module of LIBRARIES that has it, or ""."""
    if any(function is each for each in (int, float, list, dict, set)):  # a defaultdict's factory
        return "builtins"
    if isinstance(function, BuiltinFunctionType | FunctionType):
        for name, module in LIBRARIES.items():
            is_allowed = module is F or isinstance(function, BuiltinFunctionType)
            if (
                is_allowed
                and module is not builtins
                and vars(module).get(function.__name__) is function
            ):
                return name
    return ""
