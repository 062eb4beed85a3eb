"""For lane code that stands for a loop on one device: what it collects is the whole batch's.

Each lane's additions to a list, a set or a dict are joined in lane order. A count can't be, since
nothing tells a sum over samples from a sum over batches, so it is refused.
"""

from collections import deque
from collections.abc import Container
from contextlib import suppress
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep.base import generators
from samestep.base.errors import SamestepError
from samestep.state import edits, own
from samestep.state.attributes import Change, Path, Reached, Variable, container_of, fill
from samestep.state.edits import ADD, NotData
from samestep.state.modules import ModuleState
from samestep.state.names import AN_ITEM
from samestep.state.reach import A_STEP, count_refused

_NUMBERS = int, float, np.number, np.ndarray, torch.Tensor


def take(
    state: ModuleState,
    where: str,
    training: bool,
    others: Container[int] = (),
    read: Container[str] = (),
) -> list[Any]:
    """Takes out the running lane's additions to the script's objects.

    `others` are the positions of the modules that count as such objects. A container whose name
    the code has `read` is a rank's queue or cache, and stays the lane's.
    """
    modules, taken = state.attributes.modules, []

    def belongs_to_script(position: int, path: Path) -> bool:
        if isinstance(root := modules[position], Reached):
            return len(path) > 1 and not isinstance(root.values.get(path[1]), nn.Module)
        return position in others

    def is_read(root: nn.Module, path: Path) -> bool:
        return any(
            str(key).rstrip("'") in read
            and isinstance(own.at((root, path[: end + 1])), dict | list | deque | Variable)
            for end, key in [*enumerate(path)][isinstance(root, Reached) :]
        )

    if not isinstance(modules[-1] if modules else None, Reached):  # there is only one lane
        return []
    found = _Counts(state, where, training)
    for change in state.attributes.changes():
        if read and is_read(modules[change.position], change.path):
            continue
        if belongs_to_script(change.position, change.path) and own.is_own(change.path):
            found.check(change)
            if new := _take(state, change):
                taken.append((change.position, change.path, new))
    if not state.tensors.are_untouched():
        writes = state.tensors.writes(copy=False, peeks=True)
        for each in {**writes.values, **writes.moved}:
            if belongs_to_script(each.position, each.path) and own.is_own(each.path):
                found.check_tensor(each.position, each.path)
    return taken


def take_by_lane(state: ModuleState, lane: int) -> list[Any]:
    """Takes out what it has put in `table[samestep.lane().index]`, which is for all to see."""
    modules, taken = state.attributes.modules, list[Any]()
    for change in state.attributes.changes():
        position, path, container, before, after = change
        if not isinstance(root := modules[position], Reached):
            continue
        with suppress(NotData):
            if isinstance(container, dict) and after.get(lane) is not before.get(lane):
                edits.encoded(after.get(lane))
                taken.append((position, path, (lane, container.pop(lane, None))))
                container.update({lane: before[lane]} if lane in before else {})
            elif isinstance(before, list) and type(path[-1]) is int and path[-1] == lane:
                is_in_table = isinstance(own.at((root, path[:-1])), dict | list)
                if is_in_table and (new := _appended(change)) and edits.encoded(new):
                    taken.append((position, path, new))
                    fill(container, before)
    return taken


def _appended(change: Change) -> list[Any] | None:
    _, _, container, before, after = change
    if isinstance(container, set):
        return sorted(container.difference(before), key=repr) if container >= {*before} else None
    is_full = len(after) == getattr(container, "maxlen", None)
    for cut in range(len(before) + 1 if is_full else 1):
        if len(after) >= len(before) and all(map(is_, before[cut:], after)):
            return list(after[len(before) - cut :])
    return None


def _take(state: ModuleState, change: Change) -> Any:
    position, path, container, before, _ = change
    if isinstance(before, list):
        if new := _appended(change):
            try:
                edits.encoded(new)
            except NotData as error:
                raise SamestepError(
                    f"A lane adds a {type(error.args[0]).__name__} to {state.name(position, path)}"
                    ", which can't be sent to the other processes. Collect tensors, numbers and "
                    "text, in lists, dicts or dataclasses."
                ) from None
            fill(container, before)
        return new
    holder = own.at((state.attributes.modules[position], path))
    added: dict[Any, Any] = {}
    for edit in edits.edits_of(change) if holder is container else ():
        try:
            added |= {edit.path[-1]: edits.as_data(edit).value} if edit.kind == ADD else {}
        except NotData:
            continue  # such as a cached function
    # Anything else may be a cache, which also stays the lane's own.
    for key in [key for key, each in added.items() if isinstance(each, list | dict)]:
        del container[key]
    return added


class _Counts:
    def __init__(self, state: ModuleState, where: str, training: bool) -> None:
        self._state, self._where, reach = state, where, state.reach
        # In training, `self.steps += 1` counts batches.
        self._names = reach.counts if training else reach.counts | reach.ones
        # Under DDP, a step may keep a queue for its rank.
        self._fills = AN_ITEM in self._names or (reach.fills and not (training and where == A_STEP))

    def _refuse(self, position: int, path: Path) -> None:
        modules = self._state.attributes.modules
        if position == 0 or isinstance(modules[position], Reached):
            raise count_refused(self._state.name(position, path), self._where)

    def check(self, change: Change) -> None:
        position, path, container, before, after = change
        holder = own.at((self._state.attributes.modules[position], path))
        if isinstance(before, list):
            is_filled = len(before) == len(after) and all(isinstance(e, _NUMBERS) for e in after)
            is_used_up = 0 < len(after) < len(before) and {*map(id, after)} <= {*map(id, before)}
            if _appended(change) is None and (is_used_up or (is_filled and AN_ITEM in self._names)):
                self._refuse(position, path)
        elif not generators.is_own(holder):
            for edit in edits.edits_of(change):
                name = (
                    AN_ITEM if holder is container and isinstance(holder, dict) else edit.path[-1]
                )
                if name in self._names and isinstance(edit.value, _NUMBERS):
                    self._refuse(position, edit.path)

    def check_tensor(self, position: int, path: Path) -> None:
        if self._fills or path[-1] in self._names:
            self._refuse(position, path)


def put(state: ModuleState, taken: list[Any]) -> None:
    """Every process calls this with each lane's, in order."""
    for position, path, new in taken:
        module = state.attributes.modules[position]
        if (held := container_of(own.at((module, path)), module)) is not None:
            _merge(held, new, state.name(position, path))


def _merge(held: Any, new: Any, name: str) -> None:
    if isinstance(new, tuple):
        held[new[0]] = new[1]
        return
    if isinstance(held, list | deque | set):
        held.update(new) if isinstance(held, set) else held.extend(new)
        return
    for key, value in new.items():
        if key in held and isinstance(value, list | dict) and type(held[key]) is type(value):
            _merge(held[key], value, name)
        elif key not in held:
            held[key] = value
        elif type(key) is int and not own.equal(held[key], value):
            raise SamestepError(
                f"Each lane has stored its own part's value in {name}[{key}], and only one can "
                "stay. Append to a list, which gets every lane's."
            )
