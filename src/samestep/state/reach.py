"""What a lane's code can reach besides the tracked modules: variables, helpers, other modules.

It is the account's walk, but it follows only the names that the code has. All that it finds lies
in one `Reached`, which is then watched as a tracked module is.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import is_
from types import BuiltinMethodType, CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import Dataset

from samestep.base import compat, sites
from samestep.base.errors import SamestepError
from samestep.state import frames, kinds, meters, names
from samestep.state.attributes import MOST_ITEMS, Attributes, Reached, Variable
from samestep.state.frames import UNBOUND
from samestep.state.framework import NO_FRAMEWORK, Framework
from samestep.state.kinds import PLAIN
from samestep.state.walk import Node, Walk

_WATCHED = kinds.SEQUENCE, kinds.MAPPING, kinds.TENSOR, kinds.RANDOM
# Lane code that stands for a loop on one device; and how it gets a figure for the whole batch.
A_LOOP, A_SCORE, A_STEP = "a run.parts loop", "the function given to run.evaluate", "a step"
_FIXES = {
    A_LOOP: "Call run.record(name=value) there, and read run.figures()['name'] below that loop",
    A_SCORE: "Return it as a metric, as in {'name': samestep.Sum(n)}",
    A_STEP: "Use self.log(..., reduce_fx='sum') or torchmetrics, or append to a list",
}


class Bounds(NamedTuple):
    """What counts as the script: see `Walk`. A framework's front adds what it holds for it."""

    packages: frozenset[str] = frozenset()
    ignored: Mapping[Any, Any] = {}
    framework: Framework = NO_FRAMEWORK
    held: Callable[[], dict[str, Any]] = dict


class _Search(Walk):
    def __init__(self, roots: dict[str, Any], tracked: set[int], bounds: Bounds) -> None:
        self.counts, self.ones, self.fills = set[str](), set[str](), False
        self.asks_for_lane = False
        # The variables that were followed, with their values; and those that the code assigns.
        self.followed: list[tuple[Variable, Any]] = []
        self.assigned: dict[tuple[int, str], tuple[str, Variable]] = {}
        named = dict.fromkeys(tracked, "tracked")
        super().__init__(roots, (), bounds.packages, named, bounds.ignored, bounds.framework)

    def _open(self, node: Node) -> None:
        value = node.value
        is_long = node.kind in _WATCHED[:2] and len(value) > MOST_ITEMS
        if isinstance(value, Dataset | ModuleType):
            node.kind = kinds.FREE
        elif isinstance(value, type):
            self._open_class(node)
        elif isinstance(value, FunctionType) and self._is_script(value):
            self._open_function(node)
        elif isinstance(value, FunctionType | BuiltinMethodType):
            # A library's decorator, such as torch.compile; or a method such as `history.append`.
            inner = getattr(value, "__wrapped__", None) or getattr(value, "__self__", None)
            node.kind = kinds.CALLABLE
            super()._fill_fields(node, {"__self__": inner})
        elif not (is_long or node.kind in (kinds.NAMED, kinds.BATCH) or meters.is_meter(value)):
            super()._open(node)

    def _is_script(self, code: Any) -> bool:
        return kinds.is_defined_by_script(code, self._packages)

    def _fill_fields(self, node: Node, fields: dict[str, Any]) -> None:
        if node.kind == kinds.OBJECT and node.foreign > 1 and not isinstance(node.value, nn.Module):
            node.kind = kinds.FREE  # a library's own business
            return
        has_code = node.kind == kinds.OBJECT and self._is_script(node.type)
        super()._fill_fields(node, fields | {"__class__": node.type} if has_code else fields)
        if node.foreign and not isinstance(node.value, nn.Module):  # such as a library's meter
            for function in filter(_is_function, vars(node.type).values()):
                self.note(names.of(function.__code__))

    def note(self, found: names.Names) -> None:
        self.counts |= found.counts
        self.ones |= found.ones
        self.asks_for_lane |= {"lane", "index"} <= found.used
        self.fills |= names.AN_ITEM in found.stored

    def _open_class(self, node: Node) -> None:
        fields = {}
        for kind in filter(self._is_script, node.value.__mro__[::-1]):
            for name, value in vars(kind).items():
                label = f"{kind.__name__}.{name}"
                if isinstance(value, staticmethod | classmethod | property):
                    fields[label] = value.fget if isinstance(value, property) else value.__func__
                elif _is_function(value):
                    fields |= {label: value} if name != "__init__" else {}
                elif not name.startswith(("__", "_abc_")) and name not in self._ignored:
                    fields[label] = self._follow(label, Variable(kind, name), True)
        super()._fill_fields(node, fields)

    def _open_function(self, node: Node) -> None:
        function, code = node.value, node.value.__code__
        scope = dict.fromkeys(code.co_names, function.__globals__)
        scope |= dict.fromkeys(_inner_names(code), function.__globals__)
        scope |= dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        fields = self.variables(names.of(code), scope)
        own = function.__defaults__, function.__kwdefaults__, vars(function)
        fields |= {f"{code.co_name} {at}": each for at, each in enumerate(own) if each}
        super()._fill_fields(node, fields)

    def variables(self, found: names.Names, scope: dict[str, Any]) -> dict[str, Any]:
        """`scope` has each name's cell or globals."""
        self.note(found)
        fields = {}
        for name, holder in scope.items():
            is_there = isinstance(holder, CellType) or name in holder
            if name in self._ignored or name.startswith("__") or not is_there:
                continue
            value = fields[name] = self._follow(name, Variable(holder, name), name in found.stored)
            if isinstance(value, ModuleType) and self._is_script(value):
                for key in sorted(found.used.intersection(vars(value))):
                    label, variable = f"{name}.{key}", Variable(vars(value), key)
                    fields[label] = self._follow(label, variable, key in found.stored)
        return fields

    def _follow(self, label: str, variable: Variable, is_assigned: bool) -> Any:
        if is_assigned:
            self.assigned.setdefault(variable.identity, (label, variable))
        self.followed.append((variable, value := variable.get()))
        return None if value is UNBOUND else value


def _is_function(value: Any) -> bool:
    return isinstance(value, FunctionType)


@functools.lru_cache(maxsize=1024)
def _inner_names(code: Any) -> list[str]:
    return [name for each in frames.codes_in(code) for name in each.co_names]


def _parts_of(fn: Any) -> Iterator[Any]:
    """What it is made of. A script may make its `fn` anew for each step."""
    if isinstance(fn, FunctionType):
        is_ours = fn.__code__.co_filename.startswith(sites.PACKAGE)  # a front's, new in each step
        yield from (
            () if is_ours else (fn.__code__, *(fn.__closure__ or ()), *(fn.__defaults__ or ()))
        )
    elif isinstance(fn, MethodType):
        yield from (fn.__func__, fn.__self__)
    elif isinstance(fn, functools.partial):
        yield from (*_parts_of(fn.func), *fn.args, *fn.keywords.values())
    else:
        yield fn


def _objects(values: Any) -> list[Any]:
    return [None if type(each) in PLAIN else each for each in values]


class LoopBody:
    """The body of the `for` statement that is asking for a lane's part."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, statement = frame, frames.asking_statement(frame)
        self.names = names.of(frame.f_code, statement.start, statement.end)
        # What the body assigns before it reads it, each lane makes for itself.
        wanted = self.names.used - (self.names.stored - self.names.carried)
        self._outer = _outer_names(frame.f_code, wanted)
        self.values = self._read()

    def _read(self) -> dict[str, Any]:
        frame = self._frame
        own = frames.variables(frame) if frames.is_function(frame) else frame.f_locals
        found = ((name, own.get(name, frame.f_globals.get(name, UNBOUND))) for name in self._outer)
        return {name: value for name, value in found if value is not UNBOUND}

    def refuse_carried(self, ignored: Mapping[Any, Any]) -> None:
        """After a lane."""
        if carried := [each for each in self.names.carried if each in self.values]:
            now = self._read()
            for name in sorted(carried):
                if now.get(name) is not self.values[name] and name not in ignored:
                    raise count_refused(name, A_LOOP)


@functools.lru_cache(maxsize=256)
def _outer_names(code: Any, wanted: frozenset[str]) -> list[str]:
    """Less those that are only ever attributes."""
    return sorted(wanted & frames.variable_names(code))


def count_refused(name: str, where: str) -> SamestepError:
    return SamestepError(
        f"`{name}` builds on its old value in {where}, which runs once for each lane, so it "
        f"wouldn't be the whole batch's figure. {_FIXES[where]}. State that is each lane's "
        "belongs in a layer of the model. A script that is written for ranks runs unedited with "
        "`samestep run --ranks`."
    )


class Reach:
    """It searches again only when the code, or an object that the code names, is another."""

    def __init__(self) -> None:
        self.bounds, self.root = Bounds(), Reached()
        # Of all that code: see `Names`. It `fills` if it assigns an item.
        self.counts, self.ones, self.fills = set[str](), set[str](), False
        self.asks_for_lane = False
        # torchmetrics objects, whose state is a sum over the lanes.
        self.meters: list[Any] = []
        self._given: list[Any] | None = None
        self._variables: list[Variable] = []
        self._values: list[Any] = []
        self._code: list[Any] | None = None

    def body(self) -> LoopBody | None:
        """While the script asks for a part."""
        packages = self.bounds.packages
        frame = next((each for each in frames.callers() if frames.is_script(each, packages)), None)
        return frame and LoopBody(frame)

    def forget(self) -> None:
        """The script has changed its modules or objects."""
        self._given = self._code = None

    def close(self) -> None:
        """The script's objects may hold the run."""
        self.forget()
        self._variables, self._values, self.meters, self.root.values = [], [], [], {}

    def variables(self) -> Iterator[tuple[str, Any]]:
        return ((each.name, each.get()) for each in self._variables)

    def state(self) -> Any:
        return dict(vars(self)), self.root.values, self.root.opened, self.root.skipped

    def go_back(self, state: Any) -> None:
        """If the script's objects have changed since, it only lets go."""
        fields, *held = state
        if self._code is None or self._code is not fields["_code"]:
            self.close()
            return
        vars(self).update(fields)
        self.root.values, self.root.opened, self.root.skipped = held

    def update(self, code: Any, attributes: Attributes) -> bool:
        """`code` is a function or a `LoopBody`. It says whether it has searched."""
        held = self.bounds.held()
        own = [code.names, *code.values.values()] if isinstance(code, LoopBody) else _parts_of(code)
        given = [*own, *held.values(), *self.bounds.ignored.values()]
        if self._given is not None and len(given) == len(self._given):
            now, before = [*given, *map(Variable.get, self._variables)], self._given + self._values
            if all(map(is_, now, before)) or all(map(is_, _objects(now), _objects(before))):
                return False
        self._given = given
        self._search(code, held, attributes)
        return True

    def _search(self, code: Any, held: dict[str, Any], attributes: Attributes) -> None:
        modules = [each for each in attributes.modules if each is not self.root]
        if self._code is None:
            self._code = self._code_in(modules)
            self._tracked = {*map(id, modules), *attributes.ids(but=self.root)}
        named = code.values if isinstance(code, LoopBody) else {"fn": code}
        named = {k: v for k, v in named.items() if k not in self.bounds.ignored}
        roots = {**named, **held, "code of the modules": self._code}
        found = _Search({key: (each,) for key, each in roots.items()}, self._tracked, self.bounds)
        if isinstance(code, LoopBody):
            found.note(code.names)
        self.counts, self.ones, self.fills = found.counts, found.ones, found.fills
        self.asks_for_lane = found.asks_for_lane
        self._variables = [variable for variable, _ in found.followed]
        self._values = [value for _, value in found.followed]
        self._gather(found)
        found.let_go()

    def _code_in(self, modules: Sequence[nn.Module]) -> list[Any]:
        """The classes, hooks and functions of the tracked modules."""
        found: dict[int, Any] = {}
        for module in modules:
            hooks = (hook for table in compat.tables_of(module)[3:] for hook in table.values())
            values = (each for each in vars(module).values() if callable(each))
            found.update((id(each), each) for each in (type(module), *hooks, *values))
        return list(found.values())

    def _gather(self, found: _Search) -> None:
        entries: dict[str, Any] = {}
        self.meters = []
        opened, skipped = set[int](), set(self.bounds.ignored)

        def add(name: str, value: Any) -> None:
            while name in entries:
                name += "'"
            entries[name] = value

        known = {e.identity: e for e in self.root.values.values() if isinstance(e, Variable)}
        for identity, (label, variable) in found.assigned.items():
            add(label, known.get(identity, variable))
        covered = {id(variable.get()) for _, variable in found.assigned.values()}
        top, framework = found.nodes[0], self.bounds.framework
        for node in (each for each in found.nodes[1:] if each.holder and each.holder is not top):
            value, holder = node.value, node.holder
            assert holder
            is_meter = meters.is_meter(value) or meters.is_collection(value)
            self.meters += [value] * is_meter
            is_object = node.kind == kinds.OBJECT and not is_meter
            if not (is_object or node.kind in _WATCHED):
                skipped.add(id(value))
                continue
            opened.update([id(value)] * is_object)
            if issubclass(node.type, framework.shared):
                theirs = framework.attributes_of(node.type) & vars(value).keys()
                skipped.update(id(vars(value)[key]) for key in theirs)
            is_inside = id(holder.value) in opened or (
                holder.kind in _WATCHED and holder.holder is not top
            )
            is_inside |= meters.is_collection(holder.value)
            if isinstance(value, nn.Module) or not (is_inside or id(value) in covered):
                add(_label(node, top), value)
        if entries.pop("code of the modules", None):
            skipped.add(id(self._code))
        self.root.hold(entries, opened, skipped)


def _label(node: Node, top: Node) -> str:
    """As the script would write it, from the nearest variable on."""
    holder = node.holder
    assert holder
    if holder.holder is top:
        return str(holder.key)
    if node.key != "__self__" and (holder.type is FunctionType or holder.kind == kinds.SCOPE):
        return str(node.key)
    if holder.kind == kinds.CALLABLE:
        return "self" if node.key == "__self__" else f"{_label(holder, top)}.{node.key}"
    is_table = node.key in compat.MODULE_TABLES
    return _label(holder, top) + f".{node.key}" * (not is_table)
