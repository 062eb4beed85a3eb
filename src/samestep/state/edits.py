"""What a lane did to a module, as data: for the other processes, and for a checkpoint."""

import json
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep.base import compat
from samestep.base.codec import Encoder
from samestep.base.digests import digest
from samestep.base.errors import SamestepError, notice_once
from samestep.state.attributes import Change, Path, Reached, container_of, fill, follow
from samestep.state.tensors import as_tensor, overwrite

# An entry is new, is replaced or is gone; a list keeps its first `value[0]` items and gets those of
# `value[1]`; a tensor gets new values. Checkpoints store these words.
ADD, SET, DELETE, TAIL, VALUES = "add", "set", "delete", "tail", "values"


_NO_STATE = (nn.Module, nn.Parameter, torch.device, torch.distributed.ProcessGroup)
_NO_STATE += (torch.utils.hooks.RemovableHandle,)  # type: ignore[assignment]


def is_set_up(value: Any) -> bool:
    """Whether it is code, or a part of the process. Each process makes its own."""
    return callable(value) or isinstance(value, _NO_STATE)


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


class Written:
    """Where `fn` or the loop has left something that `state_dict` wouldn't bring back."""

    def __init__(self) -> None:
        self._kinds: weakref.WeakKeyDictionary[nn.Module, dict[Path, str]]
        self._kinds = weakref.WeakKeyDictionary()
        # These hold something that `fn` made and that can't be saved, such as a hook.
        self.set_up: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # By module, the last call that stored such a thing; and the places that the loop has set.
        self._stored_in: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._by_script: set[tuple[int, Path]] = set()
        self._above_loop: dict[tuple[int, Path], Any] | None = None
        self._is_above = False

    def note(self, module: nn.Module, edit: Edit) -> None:
        if edit.path == ("training",) or isinstance(module, Reached):  # the account keeps that
            return
        kinds = self._kinds.setdefault(module, {})
        if edit.kind == DELETE and kinds.get(edit.path) == ADD:
            del kinds[edit.path]
        elif edit.kind == VALUES or kinds.get(edit.path) == ADD:
            kinds.setdefault(edit.path, edit.kind)
        else:
            kinds[edit.path] = edit.kind

    def note_set_up(self, modules: Sequence[nn.Module], call: int) -> None:
        """What each call stores anew, such as a distribution, a resume needn't be made to make."""
        for module in modules:
            is_each_time = self._stored_in.get(module) == call - 1
            self.set_up.discard(module) if is_each_time else self.set_up.add(module)
            self._stored_in[module] = call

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
                self._by_script.add(key)

    def saved(self, modules: dict[str, nn.Module]) -> list[tuple[str, Path, str, Any]]:
        found = []
        for name, module in modules.items():
            for path, kind in self._kinds.get(module, {}).items():
                with suppress(LookupError, NotData):
                    edit = as_data(_as_it_is(module, path, kind))
                    if not self._belongs_to_set_up(module, name, edit):
                        found.append((name, *edit[1:]))
        return found

    def _belongs_to_set_up(self, module: nn.Module, name: str, edit: Edit) -> bool:
        """A saved flag that says "the hooks are in place" would keep a resume from placing them."""
        if not self.set_up or edit.kind in (TAIL, VALUES) or isinstance(edit.value, torch.Tensor):
            return False
        if not any(each in self.set_up for each in module.modules()):
            return False
        if (id(module), edit.path) in self._by_script:
            return False
        if not isinstance(edit.value, bool | None):
            notice_once(
                "an attribute that isn't saved",
                f"{describe(name or 'the model', edit.path)} isn't saved, since fn also stores "
                "hooks or objects in that module, which a resume must make again. If the result "
                "depends on it, make it a buffer.",
            )
        return True

    def load(self, modules: dict[str, nn.Module], saved: list[Any]) -> None:
        for name, path, kind, value in saved:
            if name in modules:
                apply(modules[name], edit := Edit(0, path, kind, value))
                self.note(modules[name], edit)
                self._by_script.add((id(modules[name]), path))


def _as_it_is(module: nn.Module, path: Path, kind: str) -> Edit:
    if kind == DELETE:
        with suppress(LookupError):
            return Edit(0, path, SET, follow(module, path))
        return Edit(0, path, kind, None)
    value = follow(module, path)
    if kind == TAIL:
        value = 0, sorted(value, key=repr) if isinstance(value, set) else list(value)
    return Edit(0, path, kind, as_tensor(value) if kind == VALUES else value)
