"""The account of the script's state: what its loops have changed, in any variable or object.

It begins with the first loop. `walk.py` finds the objects, `changes.py` compares them with those
of then, and `returning.py` puts saved changes back.
"""

import gc
import sys
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.base import compat
from samestep.comm.membership import Membership
from samestep.state import frames, kinds, signs, walk
from samestep.state.changes import EDIT, Baseline, Changes, LoopEntry
from samestep.state.frames import UNBOUND
from samestep.state.framework import NO_FRAMEWORK, Framework
from samestep.state.reach import Bounds
from samestep.state.returning import Return, assign
from samestep.state.tracked import Tracked
from samestep.state.walk import Walk

Numbers = dict[tuple[Any, ...], Any]
NO_ENTRY = LoopEntry({}, frozenset())


class Look(NamedTuple):
    """The script's changes at one moment. Small tensors are copies, and large ones aren't."""

    entries: list[list[Any]]
    stateful: list[tuple[list[Any], Any]]
    numbers: Numbers
    # Those that aren't tracked.
    optimizers: list[Optimizer]
    refusal: str

    def changes(self) -> list[list[Any]]:
        for entry, value in self.stateful:
            entry[4] = value.state_dict()
        return self.entries

    def outline(self) -> int:
        """A checksum of what has changed, without the values, of which many are times."""
        edited = [(each[1], each[2]) for each in self.entries if each[0] == EDIT]
        return zlib.crc32(ascii(edited).encode())


class Account:
    def __init__(
        self,
        tracked: Tracked,
        state: dict[str, Any],
        membership: Membership,
        framework: Framework = NO_FRAMEWORK,
    ) -> None:
        self._framework, self._start = framework, NO_ENTRY
        self._tracked, self._state, self._membership = tracked, state, membership
        # Code that makes a run is the script's, also if it has been installed.
        others = {*framework.packages, *sys.stdlib_module_names} if framework.packages else ()
        makers = (e for e in frames.callers() if _package_of_frame(e) not in others)
        maker = next(makers, None)
        is_installed = maker and "-packages" in maker.f_code.co_filename
        names = [_package_of_frame(maker)] if maker else []
        self.packages = frozenset(names if is_installed else ())
        self._began = time.monotonic()
        self._ignored: dict[Any, Any] = {}
        self.bounds = Bounds(self.packages, self._ignored, framework)
        # By name: the loaders, which hold the datasets.
        self.loaders: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        # What a framework holds, and no frame of the script need reach.
        self.roots: dict[str, Any] = {}
        self._baseline: Baseline | None = None
        # The script's modules, which still count when their frames have ended.
        self._globals: dict[str, Any] = {}
        self._first_scopes: frozenset[str] = frozenset()
        self._earlier: frozenset[int] = frozenset()

    def ignore(self, name_or_object: Any) -> None:
        is_name = isinstance(name_or_object, str)
        self._ignored[name_or_object if is_name else id(name_or_object)] = name_or_object

    @property
    def has_begun(self) -> bool:
        return self._baseline is not None

    def begin(self, is_resume: bool, anew: bool = False) -> None:
        """At the start of each outermost loop. `anew` if what came before was only a preview."""
        if anew:
            self.let_go()
            self._baseline, self._globals = None, {}
        if self._baseline:
            with self._walking() as now:
                self._earlier = frozenset(now.by_id)
            return
        self._globals = {k: v for k, v in self._scopes().items() if isinstance(v, dict)}
        self._first_scopes = frozenset(self._scopes())
        self._earlier = frozenset((now := self._walk(self._named())).by_id)
        self._baseline = Baseline(now, self._began, is_thorough=self.may_save, holds=is_resume)

    @property
    def may_save(self) -> bool:
        """Whether this is the main process, or may come to be."""
        return self._membership.rank == 0 or self._membership.is_mirrored

    def fingerprint(self) -> int:
        """The same on processes that hold the same. Floats are left out, since many are times."""
        total, exact = 0, (bool, int, str)
        with self._walking() as now:
            for node in (each for each in now.nodes if not each.foreign):
                values = [e if type(e) in exact else type(e).__name__ for e in node.values]
                keys = [each for each in node.keys or () if type(each) in exact]
                total = zlib.crc32(ascii((node.type.__name__, keys, values)).encode(), total)
        return total

    def note_start(self) -> None:
        """A framework's first hooks have run. They stand where a script has code between loops."""
        with self._walking() as now:
            found = {}
            for node in (each for each in now.nodes if each.kind in (kinds.OBJECT, kinds.SCOPE)):
                for key, each in node.items():
                    is_node = type(each) is walk.Node
                    is_watched = is_node and each.kind in (kinds.ITERATOR, kinds.OPAQUE)
                    sign = now.sign_of(each, False) if is_watched else None
                    found[id(node.value), key] = (id(each.value),) if is_node else each, sign
            self._start = LoopEntry(found, frozenset(now.by_id))

    def let_go(self) -> None:
        """A resumed script has arrived, so nothing will be put back any more."""
        if self._baseline:
            self._baseline.let_go()

    def entry(self) -> LoopEntry:
        """At the start of any loop or pass. It looks at the frames, and at nothing in them."""
        found = {}
        for scope, holder in self._scopes().items():
            for name, value in kinds.variables_of(holder).items():
                kind = kinds.kind_of(type(value), self.packages)
                is_watched = kind in (kinds.ITERATOR, kinds.OPAQUE)
                sign = signs.sign_of_watched(value, kind) if is_watched else None
                found[scope, name] = value if kind == kinds.ATOM else (id(value),), sign
        return LoopEntry(found, self._earlier)

    def look(self, entry: LoopEntry = NO_ENTRY, is_thorough: bool = True) -> Look:
        """`entry` is that of the innermost loop or pass."""
        assert self._baseline
        entry = self._start if entry is NO_ENTRY else entry
        with self._walking() as now:
            found = Changes(now, self._baseline, entry, is_thorough)
            stateful = (each.value for each in now.nodes if each.kind == kinds.STATEFUL)
            optimizers = [each for each in stateful if isinstance(each, Optimizer)]
        return Look(found.entries, found.stateful, found.numbers, optimizers, found.refusal)

    def find(self, kind: type) -> list[Any]:
        """The objects of a class that the script has, and that aren't tracked."""
        with self._walking() as now:
            found = (each for each in now.nodes if issubclass(each.type, kind))
            return [each.value for each in found if each.kind != kinds.NAMED]

    def put_back(self, entries: list[list[Any]]) -> list[str]:
        """It names the saved variables that the script no longer has."""
        assert self._baseline
        with self._walking(named := self._named()) as now:
            given = now, self._baseline, named, self.packages, self._membership, self._start
            return Return(entries, *given).missing

    def of_lanes(self) -> list[Any]:
        """What the hosted lanes have otherwise than lane 0."""
        own = self._tracked.own
        saved = own.saved(self._tracked.module_names()) if any(own.by_lane.values()) else []
        return [each for each in saved if each[0] in self._membership.hosted]

    def put_back_lanes(self, lanes: int, saved: list[Any]) -> None:
        modules = {name: each for each, name in self._tracked.module_names().items()}
        hosted = self._membership.held if lanes == self._membership.lanes else ()
        self._tracked.own.load(modules, saved, hosted)

    @property
    def lanes(self) -> int:
        return self._membership.lanes

    def numbers(self, paths: Iterable[tuple[Any, ...]]) -> Numbers:
        """The present values at some of the paths of `Changes.numbers`. It needs no walk."""
        scopes = self._scopes() | self.roots
        found = {path: _item(_holder_at(scopes, path), path[-1]) for path in paths}
        return {path: each for path, each in found.items() if type(each) in (bool, int, float)}

    def set_numbers(self, numbers: Numbers) -> None:
        scopes = self._scopes() | self.roots
        for path, value in numbers.items():
            if _item(holder := _holder_at(scopes, path), path[-1]) is not UNBOUND:
                assign(holder, path[-1], value)

    def _scopes(self) -> dict[str, Any]:
        """By names that are the same in each start."""
        found: dict[str, Any] = {**self._globals}
        calls: Counter[str] = Counter()
        for frame in frames.of_script(self.packages):
            module = str(frame.f_globals.get("__name__", "a script"))
            if not any(each is frame.f_globals for each in found.values()):
                # A launcher or a debugger is `__main__` too, and the script is the inner one.
                if module in found and not self._baseline:
                    found[f"{module} {len(found)}"] = found.pop(module)
                found.setdefault(module, frame.f_globals)
            if frames.is_function(frame) or frame.f_locals is not frame.f_globals:
                calls[name := f"{module}:{frame.f_code.co_name}"] += 1
                found[name + "'" * (calls[name] - 1)] = frame
        if self._framework.packages and self._baseline:  # a hook's frame is gone when it returns
            return {key: each for key, each in found.items() if key in self._first_scopes}
        return found

    def _named(self) -> dict[str, Any]:
        """All that the run keeps by itself."""
        found: dict[str, Any] = {"run.state": self._state}
        found |= {f"run.state[{key!r}]": each for key, each in self._state.items()}
        for name, value in self._tracked.objects.items():
            found[name] = value
            if isinstance(value, Optimizer):
                found[f"{name}.param_groups"] = value.param_groups
                found |= {f"{name}.group {i}": each for i, each in enumerate(value.param_groups)}
            for prefix, module in value.named_modules(prefix=name) if _is_module(value) else ():
                tables = compat.parameters_of(module), compat.buffers_of(module)
                found[compat.plain_name(prefix)] = module
                for key, each in (item for table in tables for item in table.items()):
                    found[compat.plain_name(f"{prefix}.{key}")] = each
        return found

    @contextmanager
    def _walking(self, named: dict[str, Any] | None = None) -> Iterator[Walk]:
        with ExitStack() as stack:
            # The collector would search all objects again and again, as the nodes are made.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            now = self._walk(named or self._named())
            stack.callback(now.let_go)
            yield now

    def _walk(self, named: dict[str, Any]) -> Walk:
        names: dict[Any, str] = {id(each): name for name, each in reversed(named.items())}
        for name, each in named.items():
            if isinstance(each, torch.Tensor) and kinds.is_plain(each):
                names.setdefault(kinds.place_of(each), name)
        datasets = {name: each.dataset for name, each in self.loaders.items()}
        # A model that makes functions for itself in `fn` makes them again after a resume.
        set_up = self._tracked.written.set_up
        modules = {k: v for k, v in named.items() if _is_module(v) and v not in set_up}
        modules |= self._tracked.optimizers()  # a framework may be all that holds them
        roots = self.roots | self._scopes() | {"run.loader": datasets, "run.track": modules}
        return Walk(roots, datasets.values(), self.packages, names, self._ignored, self._framework)


def _package_of_frame(frame: FrameType) -> str:
    return frames.package_of(frame.f_globals.get("__name__"))


def _is_module(value: Any) -> bool:
    return isinstance(value, nn.Module)


def _item(holder: Any, key: Any) -> Any:
    if isinstance(holder, FrameType):
        return frames.variables(holder).get(key, UNBOUND)
    with suppress(LookupError, TypeError):
        if isinstance(holder, dict):
            return holder.get(key, UNBOUND)
        return holder[key] if isinstance(holder, list | tuple) else vars(holder)[key]
    return UNBOUND


def _holder_at(scopes: dict[str, Any], path: tuple[Any, ...]) -> Any:
    holder: Any = scopes
    for key in path[:-1]:
        holder = _item(holder, key)
    return holder
