"""Catches what the loop's own code has done to a tracked module on some processes only."""

import zlib
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from samestep.base import compat
from samestep.base.digests import bytes_of
from samestep.base.errors import Repeat, SamestepError
from samestep.comm import values
from samestep.state.attributes import Change, Path, follow
from samestep.state.edits import SET, VALUES, Edit, apply
from samestep.state.modules import ModuleState
from samestep.state.signs import sum_of
from samestep.state.tensors import Watched, as_tensor

Place = tuple[int, Path]

_TABLES = (compat.BUFFERS,), (compat.PARAMETERS,)
_OPERATION = "a comparison of the modules"
_ABSENT = "absent"


def edited_places(
    changes: Sequence[Change], edited: Sequence[Watched], trained: Container[int]
) -> dict[Place, Any]:
    """The modules' own numbers and tensors that the loop has edited, the numbers with values."""
    found: dict[Place, Any] = {}
    for each in edited:
        is_own = len(each.path) == 1 or each.path[:-1] in _TABLES
        if is_own and id(each.source) not in trained:
            found[each.position, each.path] = None
    for position, path, _, before, after in changes:
        for key, value in after.items() if not path or path == _TABLES[0] else ():
            is_edited = before.get(key, None if path else value) is not value and key != "training"
            if is_edited and isinstance(value, int | float | torch.Tensor):
                found[position, (*path, key)] = None if torch.is_tensor(value) else value
    return found


def require_same_draws(state: ModuleState, why: str) -> None:
    """Every process calls this. Tracked weights are process 0's, but no other drawn value is."""
    mine: dict[str, Any] = {
        state.name(each.position, each.path): sum_of(each.home)
        for each in state.tensors.by_id.values()
        if not (each.is_flat or each.path[:-1] in _TABLES)
    }
    mine |= {name: repr(each) for name, each in state.reach.variables() if type(each) is float}
    for name, _, first, other in values.differences(state.comm, _OPERATION, mine):
        if None not in (first, other):
            raise SamestepError(f"`{name}` differs between the processes. {why}")


class ModuleComparison:
    """Every process makes this before `state.keep`, if their edits, heads or layouts differ."""

    def __init__(self, state: ModuleState, places: Sequence[Place]) -> None:
        self._state = state
        heads = values.gather(state.comm, state.heads_by_place(), _OPERATION)
        places = [*places, *(each[:2] for each in set.union(*heads) - set.intersection(*heads))]
        # Batch norm writes its statistics without a trace, so all of an edited module is compared.
        edited = {position for position, _ in places}
        buffers = [
            (each.position, each.path)
            for each in state.tensors.by_id.values()
            if each.is_flat or (each.position in edited and each.path[:-1] == _TABLES[0])
        ]
        everyone = values.gather(state.comm, [*places, *buffers], _OPERATION)
        self._places: list[Place] = sorted(set().union(*everyone))
        state.start_lane()  # the flat buffers as the step found them
        self._before = [self._sign(each) for each in self._places]

    def _value(self, place: Place) -> Any:
        try:
            return follow(self._state.attributes.modules[place[0]], place[1])
        except LookupError:
            return None

    def _sign(self, place: Place) -> list[Any]:
        """Its form and its value."""
        value = self._value(place)
        if (tensor := as_tensor(value)) is not None:
            return [f"{list(tensor.shape)} {tensor.dtype}", zlib.crc32(bytes_of(tensor))]
        return ["number", repr(value)] if isinstance(value, int | float) else [_ABSENT, None]

    def settle(self, has_run: bool, where: str, may_repeat: bool) -> None:
        """After `state.keep`. All get process 0's values, or an error if lanes have used others.

        What the model itself writes, as in a forward pass on one process, is no mistake. For that
        the call is undone, and it raises `Repeat`.
        """
        state, modules = self._state, self._state.attributes.modules
        written = [state.written.has(modules[position], path) for position, path in self._places]
        written = values.broadcast(state.comm, written, _OPERATION)
        after = [self._sign(each) for each in self._places]
        first_after = values.broadcast(state.comm, after, _OPERATION)
        differing, own, is_stale = {}, set(), False
        for index, rank, first, other in self._differences(self._before):
            differing[place := self._places[index]] = first, rank, other
            if written[index] or first_after[index] != first or first[0] != other[0]:
                own.add(place[0])
        for (position, path), (first, rank, other) in differing.items() if has_run else ():
            module, name = modules[position], state.name(position, path)
            if isinstance(module, compat.BatchNorm) and module.training and len(path) == 2:
                continue  # it doesn't read its statistics
            text = f"{name} differs between processes 0 and {rank}"
            text += f" ({first[1]} and {other[1]})" * (first[0] == other[0] == "number")
            if position not in own:
                raise SamestepError(f"{text}. Make the same edit on every process.{where}")
            if not may_repeat or first[0] == _ABSENT:
                raise SamestepError(f"{text}. Run each forward pass on every process.{where}")
            is_stale = True
        if is_stale:
            state.end(undo=True)
            self._adopt([*differing], lambda edit: apply(modules[edit.position], edit))
            raise Repeat
        self._adopt([self._places[index] for index, *_ in self._differences(after)], state.apply)

    def _differences(self, signs: list[list[Any]]) -> list[tuple[int, int, Any, Any]]:
        table = {str(index): sign for index, sign in enumerate(signs)}
        found = values.differences(self._state.comm, _OPERATION, table)
        return [(int(index), rank, first, other) for index, rank, first, other in found]

    def _adopt(self, places: list[Place], put: Callable[[Edit], None]) -> None:
        first = values.broadcast(self._state.comm, list(map(self._value, places)), _OPERATION)
        for place, value in zip(places, first, strict=True) if self._state.comm.rank else ():
            in_place = as_tensor(value) is not None and as_tensor(self._value(place)) is not None
            if value is not None:
                put(Edit(*place, VALUES if in_place else SET, value))
