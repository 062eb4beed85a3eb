"""What a checkpoint needs of a module besides its `state_dict`.

What `fn` stores there may be no data: a hook, a `Normal`. A resume is then right if `fn` makes the
same again, or replaces it unread. Anything else is refused.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from samestep.base import compat, generators
from samestep.base.errors import SamestepError
from samestep.state import edits, kinds
from samestep.state.attributes import Change, Path, Reached, follow
from samestep.state.edits import (
    ADD,
    DELETE,
    SET,
    TAIL,
    VALUES,
    Edit,
    NotData,
    apply,
    as_data,
    describe,
    edits_of,
)
from samestep.state.frames import UNBOUND
from samestep.state.lost import Lost
from samestep.state.own import Place, at
from samestep.state.reach import Reach
from samestep.state.tensors import as_tensor

# Checkpoints store these too. An object that `fn` keeps replacing; one that it has made once, with
# its `_sign`; and a number that it has set along with that, which it must set again.
_REPLACED, _MADE, _BESIDE = "replaced", "made", "beside"
_FIX = (
    "Make objects and hooks in __init__, and let fn keep only tensors and numbers. If it is only a "
    "cache, call run.ignore({!r})."
)


class Written:
    """Where `fn` or the loop has left something that `state_dict` wouldn't bring back."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._kinds: weakref.WeakKeyDictionary[nn.Module, dict[Path, str]]
        self._kinds = weakref.WeakKeyDictionary()
        # These hold something that `fn` made and that can't be saved, such as a hook.
        self.set_up: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # By module, the last call that stored such a thing; and the places that no set-up has set.
        self._stored_in: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._lasting: set[tuple[int, Path]] = set()
        # By module and path: `_REPLACED` or `_MADE`; or None if only an evaluation has made it.
        self._unsaved = weakref.WeakKeyDictionary[nn.Module, dict[Path, str | None]]()
        # After a resume: the name, kind and value of what `fn` has yet to make; the loaded numbers.
        self._awaited: dict[Place, tuple[str, str, Any]] = {}
        self._loaded: set[tuple[int, Path]] = set()
        self._above_loop: dict[tuple[int, Path], Any] | None = None
        self._is_above = False

    def note(self, module: nn.Module, edit: Edit) -> None:
        if edit.path == ("training",) or isinstance(module, Reached):  # the account keeps that
            return
        by_path = self._kinds.setdefault(module, {})
        if edit.kind == DELETE and by_path.get(edit.path) == ADD:
            del by_path[edit.path]
        elif edit.kind == VALUES or by_path.get(edit.path) == ADD:
            by_path.setdefault(edit.path, edit.kind)
        else:
            by_path[edit.path] = edit.kind

    def note_call(
        self, modules: Sequence[nn.Module], data: list[Edit], set_up: list[int], call: int
    ) -> None:
        """Lane 0's edits, and the positions of the modules in which it has stored what is no data.

        What each call stores anew, such as a distribution, a resume needn't be made to make.
        """
        made = {modules[position] for position in set_up}
        for edit in (each for each in data if each.kind != VALUES):
            self.note(module := modules[edit.position], edit)
            is_beside = made and not made.isdisjoint(module.modules())
            (self._lasting.discard if is_beside else self._lasting.add)((id(module), edit.path))
        for module in made:
            is_each_time = self._stored_in.get(module) == call - 1
            self.set_up.discard(module) if is_each_time else self.set_up.add(module)
            self._stored_in[module] = call

    def note_unsaved(
        self, modules: Sequence[nn.Module], data: list[Edit], others: list[Edit], training: bool
    ) -> None:
        """On the main process, after `note_call`. `others` are the edits that are no data."""
        stored = set()
        for position, path, kind, value in others:
            if kind != DELETE and not isinstance(module := modules[position], Reached):
                is_hook = path[0] in compat.MODULE_ATTRIBUTES - {*compat.MODULE_TABLES}
                stored.add((module, path := path[:1] if is_hook else path))
                known, objects = self._unsaved.setdefault(module, {}), [*_objects_in(value)]
                is_passing = objects and (path in known or any(map(_is_passing, objects)))
                known[path] = _REPLACED if is_passing else _MADE if training else known.get(path)
        if self._awaited:
            self._compare({(modules[e.position], e.path) for e in data}, stored, training)

    def _compare(self, edited: set[Place], stored: set[Place], training: bool) -> None:
        # A saved count has moved, so the module has run and has had its chance.
        counting = [module for module, path in edited if (id(module), path) in self._loaded]
        have_run = {each for module in counting if training for each in module.modules()}
        for place, (name, kind, saved) in list(self._awaited.items()):
            module, path = place
            if kind == _BESIDE and place in edited:
                is_right = (id(module), path) not in self._lasting
                is_right &= type(saved) is not float or saved == at(place)
                self._awaited[place] = name, kind, None
            elif kind == _MADE and (place in stored or (len(path) == 1 and module in have_run)):
                is_right = saved == _sign(at(place))
                if is_right:
                    del self._awaited[place]
            else:
                continue
            if not (is_right or self._is_ignored(path)):
                raise SamestepError(
                    f"{name} isn't what it was before the resume. A checkpoint can't hold "
                    f"{'it' if kind == _MADE else 'the hook or object that fn made along with it'}"
                    f", so fn had to make the same again. {_FIX.format(_attribute(path))}"
                )

    def _is_ignored(self, path: Path) -> bool:
        return _attribute(path) in self._reach.bounds.ignored

    @property
    def needs_the_main_process(self) -> bool:
        """Only that one knows what `fn` has stored that is no data."""
        return bool(self._stored_in or self._awaited)

    def has(self, module: nn.Module, path: Path) -> bool:
        return path in self._kinds.get(module, ())

    def begin_loop(self, settle: Callable[[], None]) -> None:
        """What the script has set above its first loop, it sets again in a resume."""
        if self._above_loop is None:
            self._above_loop = {}
            self._is_above = True
            settle()
            self._is_above = False

    def note_from_script(self, changes: list[Change], modules: Sequence[nn.Module]) -> None:
        """The loop's own edits, such as a new `dropout.p`. Layers and hooks aren't data."""
        if self._above_loop is None:
            return
        changes = [each for each in changes if not isinstance(modules[each.position], Reached)]
        for edit in (edit for change in changes for edit in edits_of(change)):
            module = modules[edit.position]
            key = id(module), edit.path
            if self._is_above:
                self._above_loop[key] = edit.value
            is_new = key not in self._above_loop or self._above_loop[key] is not edit.value
            if is_new and edit.path[0] not in compat.MODULE_ATTRIBUTES:
                self.note(module, edit)
                self._lasting.add(key)

    def saved(self, modules: dict[str, nn.Module]) -> list[tuple[str, Path, str, Any]]:
        found = []
        for name, module in modules.items():
            for path, kind in self._kinds.get(module, {}).items():
                with suppress(LookupError, NotData):
                    edit = as_data(_as_it_is(module, path, kind))
                    is_beside = self._is_beside_set_up(module, edit)
                    found.append((name, path, _BESIDE if is_beside else edit.kind, edit.value))
            found += [(name, *each) for each in self._not_saved(module)]
        return found

    def _is_beside_set_up(self, module: nn.Module, edit: Edit) -> bool:
        """A saved flag that says "the hooks are in place" would keep a resume from placing them."""
        if not self.set_up or edit.kind in (TAIL, VALUES) or isinstance(edit.value, torch.Tensor):
            return False
        is_lasting = (id(module), edit.path) in self._lasting
        return not is_lasting and any(each in self.set_up for each in module.modules())

    def _not_saved(self, module: nn.Module) -> Iterator[tuple[Path, str, Any]]:
        bounds, known = self._reach.bounds, self._unsaved.get(module, {})
        is_in_a_front = known and bounds.framework.packages
        if is_in_a_front and kinds.is_defined_by_script(type(module), bounds.packages):
            return  # the account keeps it, or refuses
        for path, kind in known.items():
            value = at((module, path))
            if kind and edits.is_data(path) and value is not UNBOUND and not edits.is_data(value):
                yield path, kind, _sign(value) if kind == _MADE else None
        for (owner, path), (_, kind, saved) in self._awaited.items():
            if owner is module and path not in known and not self.has(module, path):
                yield path, kind, saved

    def load(self, modules: dict[str, nn.Module], saved: list[Any]) -> None:
        for name, path, kind, value in (each for each in saved if each[0] in modules):
            module, label = modules[name], describe(name or "the model", path)
            if kind in (_MADE, _BESIDE):
                self._awaited[module, path] = label, kind, value
            elif kind != _REPLACED:
                apply(module, edit := Edit(0, path, kind, value))
                self.note(module, edit)
                self._lasting.add((id(module), path))
                if isinstance(value, int | float):
                    self._loaded.add((id(module), path))
            elif not self._is_ignored(path):
                lost = Lost(
                    f"{label} is read after a resume, and no checkpoint can hold what fn had "
                    f"stored there. {_FIX.format(_attribute(path))}"
                )
                is_list = isinstance(at((module, path)), list | deque)  # it may be emptied first
                apply(module, Edit(0, path, *(TAIL, (0, [lost])) if is_list else (SET, lost)))
                self._unsaved.setdefault(module, {})[path] = kind


def _attribute(path: Path) -> Any:
    return path[path[0] in compat.MODULE_TABLES and len(path) > 1]


def _objects_in(value: Any) -> Iterator[Any]:
    """Those that are neither data nor code."""
    if isinstance(value, dict | list | tuple | deque):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _objects_in(each)
    elif not (edits.is_set_up(value) or edits.is_data(value)):
        yield value


def _is_passing(value: Any) -> bool:
    """With a graph it is one step's. An iterator or a generator that is made again starts again."""
    if isinstance(value, Iterator) or generators.is_own(value):
        return True
    return any(torch.is_tensor(e) and e.grad_fn for e in kinds.fields_of(value).values())


def _sign(value: Any, depth: int = 4) -> int:
    """A checksum of the data in an object."""
    with suppress(NotData):
        return edits.checksum(value)
    inside: Any = ()
    if isinstance(value, dict | list | tuple | deque):
        inside = value.values() if isinstance(value, dict) else value
    elif not edits.is_set_up(value):
        inside = kinds.fields_of(value).values()
    return edits.checksum([type(value).__name__, *(_sign(e, depth - 1) for e in inside if depth)])


def _as_it_is(module: nn.Module, path: Path, kind: str) -> Edit:
    if kind == DELETE:
        with suppress(LookupError):
            return Edit(0, path, SET, follow(module, path))
        return Edit(0, path, kind, None)
    value = follow(module, path)
    if kind == TAIL:
        value = 0, sorted(value, key=repr) if isinstance(value, set) else list(value)
    return Edit(0, path, kind, as_tensor(value) if kind == VALUES else value)
