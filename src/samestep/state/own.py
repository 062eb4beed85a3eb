"""What each lane has written otherwise than lane 0. It stays the lane's, as it would a rank's.

The modules hold lane 0's values. Another lane's are put in their places while it runs.
"""

import copy
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, count
from operator import is_not
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from samestep.base import codec, compat, generators, patches, records
from samestep.base.errors import SamestepError
from samestep.lanes.lane import current
from samestep.state import edits, names
from samestep.state.attributes import (
    MOST_ITEMS,
    Attributes,
    Change,
    Path,
    Reached,
    Variable,
    container_of,
    fill,
    follow,
)
from samestep.state.edits import Edit, NotData
from samestep.state.frames import UNBOUND
from samestep.state.kinds import PLAIN
from samestep.state.lost import Lost
from samestep.state.signs import SMALL_BYTES
from samestep.state.tensors import Tensors, Writes, as_tensor, same_bits

Place = tuple[nn.Module, Path]
Values = dict[Place, Any]
_SEQUENCES = list, deque, set
_DEEPEST = 5
_LOST = "lost"  # checkpoints store it, beside the kinds of edit


class InPlace(NamedTuple):
    """New values for the tensor that is there."""

    values: torch.Tensor


def is_own(path: Path) -> bool:
    """Buffers follow lane 0, as under DDP. So do parameters, layers, hooks and the mode."""
    return compat.MODULE_ATTRIBUTES.isdisjoint(key for key in path if type(key) is str)


def at(place: Place) -> Any:
    try:
        return follow(*place)
    except (LookupError, TypeError):
        return UNBOUND


def copied(value: Any, known: Any = ()) -> Any:
    """As a checkpoint would give it back. Items that begin `known` too are taken as they are."""
    if type(value) in PLAIN or value is UNBOUND:
        return value
    if type(value) in _SEQUENCES[:2]:
        items, known = [*value], known if isinstance(known, _SEQUENCES[:2]) else ()
        same = next(compress(count(), map(is_not, items, known)), min(len(items), len(known)))
        fill(new := copy.copy(value), [*items[:same], *map(copied, items[same:])])
        return new
    try:
        data, tensors = edits.encoded(value.values if type(value) is InPlace else value)
    except NotData:
        return value
    device = next((e.device for e in tensors.values() if not e.is_cpu), torch.device("cpu"))
    new = codec.decode(data, tensors.__getitem__, device)
    return InPlace(new) if type(value) is InPlace else new


def equal(first: Any, second: Any, may_wait: bool = True) -> bool:
    """To compare tensors on a GPU the host has to wait."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) in _SEQUENCES[:2]:
        pairs = zip(reversed(first), reversed(second), strict=False)
        return len(first) == len(second) and all(equal(*each, may_wait) for each in pairs)
    try:
        (data, ours), (other, theirs) = edits.encoded(first), edits.encoded(second)
    except NotData:
        return False
    if repr(data) != repr(other) or not (may_wait or all(each.is_cpu for each in ours.values())):
        return False
    return all(same_bits(ours[key], theirs[key]) for key in ours)


def _checksum(value: Any) -> int | None:
    try:
        return edits.checksum(None if value is UNBOUND else [value])
    except NotData:
        return None


def _is_blank(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return not value.any()
    if isinstance(value, int | float | np.number):
        return not value or math.isinf(value)
    return not isinstance(value, _SEQUENCES) or not value


def _is_empty(value: Any) -> bool:
    is_known = isinstance(value, (int, float, np.number, np.ndarray, torch.Tensor, *_SEQUENCES))
    return value is None or (is_known and _is_blank(value))


def _writes_to(value: Any) -> float:
    is_counted = isinstance(value, torch.Tensor) and not value.is_inference()
    return compat.version(value) if is_counted else math.nan


class _Shared:
    """Lane 0's value at a place, when the last call ended. It shows what the script does to it."""

    def __init__(self, place: Place, first: int | None) -> None:
        self.holder, self.value = at((place[0], place[1][:-1])), at(place)
        # Checksums: of the value before the lanes parted, and of this one if it is a checkpoint's.
        self.first, self.saved = first, UNBOUND
        value, self._version = self.value, None
        if isinstance(value, torch.Tensor) and (value.nbytes > SMALL_BYTES or not value.is_cpu):
            self._version = value.is_inference() or compat.version(value)
        else:
            self.value = copied(value, known=value)
        # To see a reset that changes nothing here: a tensor's version, and the holder's class.
        self.writes, self.watched = _writes_to(value), None
        if self._version is None and not isinstance(self.holder, dict | list | tuple | Variable):
            may_hide_one = _is_empty(value) or (type(value) in PLAIN and _first(value) == first)
            self.watched = type(self.holder) if may_hide_one else None

    def _is_intact(self) -> bool:
        if self._version in (None, True):
            return True
        return bool(self._version == compat.version(self.value))

    def is_still(self, now: Any) -> bool:
        if self.saved is not UNBOUND:
            return bool(self.saved == _checksum(now))
        return self._is_intact() and equal(now, self.value)

    def checksum(self) -> Any:
        if self.saved is not UNBOUND:
            return self.saved
        return _checksum(self.value) if self._is_intact() else -1


def _noting(kind: type, wanted: set[Any], assigned: set[tuple[int, Any]]) -> Callable[..., None]:
    plain: Any = kind.__setattr__

    def __setattr__(holder: Any, name: str, value: Any) -> None:
        is_wanted = name in wanted and type(holder) is kind and not current.running
        if is_wanted and not names.reads_to_store(sys._getframe(1), name):
            assigned.add((id(holder), name))
        plain(holder, name, value)

    return __setattr__


class OwnValues:
    """It has those of the hosted lanes, or of all where they are mirrored.

    A call is `review`; for each lane but lane 0, `put_in` and `take_out`; `rebase`; and `commit`.
    """

    def __init__(self) -> None:
        self.by_lane: dict[int, Values] = {}
        # As of the last call: the lanes that keep something of which no mirror can be made.
        self.unmirrored: set[int] = set()
        self._shared: dict[Place, _Shared] = {}
        # By lane that has run in this call, all in which it differs from the call's first state.
        self._left: dict[int, Values] = {}
        self._next: dict[int, Values] | None = None
        self._firsts: dict[Place, int | None] = {}
        # Between calls: the patches of `_watch`, and the ids and names that they have seen.
        self._patches: list[patches.Applied] = []
        self._assigned: set[tuple[int, Any]] = set()
        self._compared: set[tuple[int, int, Path]] = set()

    @staticmethod
    def is_present(place: Place) -> bool:
        """Another function's objects may be out of this call's reach."""
        module, path = place
        return not isinstance(module, Reached) or path[1] in module.values

    def review(self, name: Callable[[Place], str] | None) -> None:
        """What the script has done since the last call, it has done in every lane.

        Without `name` it refuses nothing, and leaves that to the next call.
        """
        if not self._shared:
            return
        if name:
            self.stop_watching()
        for place in [each for each in self._shared if self.is_present(each)]:
            shared, now = self._shared[place], at(place)
            holder = at((place[0], place[1][:-1]))
            is_same_holder = shared.saved is not UNBOUND or holder is shared.holder
            is_still = holder is not UNBOUND and is_same_holder and shared.is_still(now)
            is_touched = shared.watched and (id(holder), place[1][-1]) in self._assigned
            is_touched = is_touched or (_writes_to(now) > shared.writes and _is_empty(now))
            if is_still and not is_touched:
                if shared.saved is not UNBOUND:
                    self._shared[place] = _Shared(place, shared.first)
                continue
            is_reset = not is_same_holder or _is_blank(now) or generators.is_own(holder)
            if is_reset or _checksum(now) == shared.first:
                del self._shared[place]
                for values in self.by_lane.values():
                    values.pop(place, None)
            elif shared.saved is UNBOUND and (
                shared.value is UNBOUND or self._follow_list(place, shared.value, now)
            ):
                self._shared[place] = _Shared(place, shared.first)
            elif name:
                self._lose(place, name(place))
                self._shared[place] = _Shared(place, shared.first)
        if not name:
            self._watch()  # the script goes on, and some of the records are new

    def _lose(self, place: Place, name: str) -> None:
        """A lane may replace its value unread, as a layer does that keeps its last output."""
        why = (
            f"Each lane has its own {name}, and the script has changed lane 0's between two "
            "steps, which doesn't show what the others' should become. There, only reset it to its "
            "first value, to None or to zeros. A script that is written for ranks runs unedited "
            "with `samestep run --ranks`."
        )
        for values in (each for each in self.by_lane.values() if place in each):
            if values[place] is UNBOUND or type(values[place]) in (InPlace, bool, type(None)):
                raise SamestepError(why)
            values[place] = Lost(why)

    def _watch(self) -> None:
        """Nothing but the assignment itself shows `self.count = 0`, where lane 0's is 0."""
        self.stop_watching()
        watched = {place: each.watched for place, each in self._shared.items() if each.watched}
        if all(map(self.is_present, watched)):
            self._assigned.clear()
        wanted = {path[-1] for _, path in watched}
        for kind in set(watched.values()):
            with suppress(TypeError):  # it is built in
                replacement = {"__setattr__": _noting(kind, wanted, self._assigned)}
                self._patches.append(patches.Applied(kind, replacement, gives_way=True))

    def stop_watching(self) -> None:
        while self._patches:
            self._patches.pop().undo()

    def _follow_list(self, place: Place, old: Any, now: Any) -> bool:
        """Whether the script has only added items at the end, or dropped the first ones."""
        if type(old) is not type(now) or type(now) not in _SEQUENCES[:2]:
            return False
        is_full = len(now) == getattr(now, "maxlen", None)
        old, now = [*old], [*now]
        cuts = range(len(old) + 1) if is_full else (max(0, len(old) - len(now)),)
        if (cut := next((k for k in cuts if equal(old[k:], now[: len(old) - k])), None)) is None:
            return False
        for values in self.by_lane.values():
            if isinstance(own := values.get(place), _SEQUENCES[:2]):
                fill(own, [*[*own][0 if is_full else cut :], *now[len(old) - cut :]])
        return True

    def put_in(self, lane: int, attributes: Attributes, tensors: Tensors) -> None:
        self._left[lane] = absent = {}
        if not (values := self.by_lane.get(lane)):
            return
        positions = {each: at for at, each in enumerate(attributes.modules)}
        for place, value in values.items():
            if place[0] not in positions or not self.is_present(place):
                absent[place] = value
                continue
            attributes.suspects.add(positions[place[0]])
            if type(value) is not InPlace:
                _put(place, value)
            elif each := tensors.by_id.get(id(at(place))):
                tensors.write(each, value.values)
            else:
                _put(place, value.values)

    def take_out(
        self, lane: int, modules: list[nn.Module], changes: list[Change], writes: Writes
    ) -> None:
        """It copies what the lane has left, which the caller then undoes."""
        left, known = self._left[lane], self.by_lane.get(lane, {})
        for each in {**writes.values, **writes.moved}:
            if is_own(each.path) and not each.is_parameter:
                left[modules[each.position], each.path] = copied(InPlace(each.tensor))
        for change in (each for each in changes if is_own(each.path)):
            for position, path, kind, value in edits.edits_of(change):
                place = modules[position], path
                if kind == edits.TAIL:
                    left[place] = copied(change.container, known.get(place, change.before))
                elif is_own(path) and (not edits.is_set_up(value) or edits.holds_values(value)):
                    is_gone = kind == edits.DELETE
                    left[place] = UNBOUND if is_gone else copied(value, known.get(place))

    def left(self, modules: list[nn.Module]) -> list[Any]:
        """By lane, what `take_out` has found, for `mirror` on the other processes."""
        if not any(self._left.values()) and not any(self.by_lane.values()):
            return []
        positions = {each: at for at, each in enumerate(modules)}
        found = []
        for lane, values in self._left.items():
            here = (e for e in values.items() if e[0][0] in positions and self.is_present(e[0]))
            stored = [(positions[module], path, *_stored(value)) for (module, path), value in here]
            found.append((lane, [each for each in stored if edits.is_data(each)]))
        return found

    def with_objects(self) -> list[int]:
        """The lanes that have, or have just left, what is no data, such as an iterator."""
        return [
            lane
            for lane, values in (*self.by_lane.items(), *self._left.items())
            if not all(
                isinstance(e, torch.Tensor | InPlace) or edits.is_data(_stored(e))
                for e in values.values()
            )
        ]

    def mirror(self, modules: list[nn.Module], left: list[Any]) -> None:
        """As if those lanes had run here."""
        for lane, stored in left:
            known = self.by_lane.get(lane, {}).items()
            self._left[lane] = {
                k: v for k, v in known if k[0] not in modules or not self.is_present(k)
            }
            self._left[lane] |= {
                (modules[at], path): _restored(*rest) for at, path, *rest in stored
            }

    def rebase(
        self,
        hosted: Sequence[int],
        modules: list[nn.Module],
        of_lane_0: list[Edit],
        apply: Callable[[Edit], None],
    ) -> None:
        """It gives the modules lane 0's edits, and finds in what the other lanes then differ."""
        if not (of_lane_0 or self.by_lane or any(self._left.values())):
            return
        # A lane without samples hasn't run.
        left = {e: self._left.get(e, self.by_lane.get(e, {})) for e in hosted if e}
        old: Values = {}
        self._firsts = {}
        for position, path, kind, _ in (e for e in of_lane_0 if left and is_own(e.path)):
            value = at(place := (modules[position], path))
            if any(not _is_covered(place, each) for each in left.values()):
                tensor = as_tensor(value) if kind == edits.VALUES else None
                old[place] = copied(value, value) if tensor is None else InPlace(tensor.clone())
            if place not in self._shared:
                self._firsts[place] = _first(value)
        for edit in of_lane_0:
            apply(edit)
        if old or any(left.values()) or self._shared:
            self._next = {}
            for lane, values in left.items():
                values = {k: v for k, v in old.items() if not _is_covered(k, values)} | values
                found: Values = {}
                for place in sorted(values, key=lambda each: len(each[1])):
                    found.pop(place, None)
                    found.update(self._differences(lane, place, values[place]))
                self._next[lane] = {k: v for k, v in found.items() if v is not _SAME}

    def _differences(self, lane: int, place: Place, value: Any) -> Iterator[tuple[Place, Any]]:
        """Dicts are shared, and only their entries differ."""
        (module, path), shared = place, at(place)
        is_table = isinstance(value, dict) and type(value) is type(shared)
        is_table = is_table and not generators.is_own(at((module, path[:-1])))
        if is_table and len(path) < _DEEPEST and len(value) + len(shared) <= MOST_ITEMS:
            for key in shared | value:
                yield from self._differences(lane, (module, (*path, key)), value.get(key, UNBOUND))
            return
        # On a GPU each is compared once, which is enough for a cache.
        may_wait = (mark := (lane, id(module), path)) not in self._compared
        pair = (value.values, as_tensor(shared)) if type(value) is InPlace else (value, shared)
        if any(torch.is_tensor(each) and not each.is_cpu for each in pair):
            self._compared.add(mark)
        is_same = self.is_present(place) and equal(pair[0], pair[1], may_wait)
        yield place, _SAME if is_same else value

    @property
    def is_pending(self) -> bool:
        return self._next is not None

    def commit(self, undo: bool) -> None:
        """After the modules have got their state for the next call."""
        if self._next is not None and not undo:
            self.by_lane, known = self._next, self._shared
            self._shared = {}
            for place in {each: None for values in self.by_lane.values() for each in values}:
                if not self.is_present(place):
                    self._shared[place] = known[place]
                    continue
                first = known[place].first if place in known else self._firsts.get(place, UNBOUND)
                first = _first(at(place)) if first is UNBOUND else first
                self._shared[place] = _Shared(place, first)
        self._next, self._firsts, self._left = None, {}, {}
        if self._shared or self._patches:
            self._watch()

    def saved(self, labels: dict[nn.Module, str]) -> list[list[Any]]:
        """What isn't data, such as a cache's plan, each lane makes again."""
        self.review(None)
        found = []
        for lane, values in self.by_lane.items():
            for place, value in values.items():
                kind, data = _stored(value)
                shared = self._shared[place]
                if place[0] in labels and _checksum((place[1], data)) is not None:
                    watched = shared.watched and records.name_of(shared.watched)
                    sums = shared.checksum(), shared.first, watched
                    found.append([lane, labels[place[0]], place[1], kind, data, *sums])
        return found

    def load(self, modules: dict[str, nn.Module], saved: list[Any], hosted: Sequence[int]) -> None:
        self.by_lane, self._shared = {}, {}
        for lane, name, path, kind, data, checksum, first, watched in saved:
            if lane in hosted and name in modules:
                place = modules[name], path
                self.by_lane.setdefault(lane, {})[place] = _restored(kind, data)
                self._shared[place] = shared = _Shared(place, first)
                shared.saved = checksum
                shared.watched = watched and records.any_class_named(watched)
        self._watch()


_SAME = object()


def _stored(value: Any) -> tuple[str, Any]:
    if type(value) is InPlace:
        return edits.VALUES, value.values
    if type(value) is Lost:
        return _LOST, value.why
    return (edits.DELETE, None) if value is UNBOUND else (edits.SET, value)


def _restored(kind: str, data: Any) -> Any:
    if kind == edits.VALUES:
        return InPlace(data)
    return UNBOUND if kind == edits.DELETE else Lost(data) if kind == _LOST else data


def _first(value: Any) -> int | None:
    """A number's or a small tensor's checksum, by which a reset to it is known."""
    is_small = isinstance(value, torch.Tensor) and value.is_cpu and value.nbytes <= SMALL_BYTES
    return _checksum(value) if is_small or type(value) in PLAIN else 0


def _is_covered(place: Place, values: Values) -> bool:
    module, path = place
    return any((module, path[:end]) in values for end in range(len(path), 0, -1))


def _put(place: Place, value: Any) -> None:
    """Anything but new values for a tensor. The lane may edit what it gets."""
    (module, path), held = place, at(place)
    if isinstance(value, _SEQUENCES) and type(held) is type(value):
        fill(held, [*value])
    elif (container := container_of(at((module, path[:-1])), module)) is None:
        return
    elif value is UNBOUND and hasattr(container, "pop") and not isinstance(container, _SEQUENCES):
        container.pop(path[-1], None)
    else:
        container[path[-1]] = copied(value, known=value)
