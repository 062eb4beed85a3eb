"""One walk over all that the script's variables reach. It copies nothing, and runs no user code."""

import collections
import functools
from collections.abc import Container, Iterable, Iterator
from itertools import count, islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from samestep.base import compat, generators
from samestep.data.batch import is_from_split, whole_of
from samestep.state import meters
from samestep.state.frames import UNBOUND
from samestep.state.framework import Framework
from samestep.state.kinds import (
    ATOM,
    BATCH,
    CALLABLE,
    FIELDS,
    FREE,
    ITERATOR,
    MAPPING,
    NAMED,
    NAMESPACES,
    OBJECT,
    OPAQUE,
    PLAIN,
    RANDOM,
    SAMPLES,
    SCOPE,
    SEQUENCE,
    SEQUENCES,
    STATEFUL,
    TENSOR,
    fields_of,
    is_defined_by_script,
    is_plain,
    is_storable,
    kind_of,
    may_be_built,
    place_of,
    variables_of,
)
from samestep.state.signs import (
    FEW_SAMPLES,
    SMALL_BYTES,
    draws_on_the_run,
    sign_of_data,
    sign_of_state,
    sign_of_tensor,
    sign_of_watched,
)

GLOBALS = "__globals__"
_DEEPEST_IN_A_LIBRARY = 3


class Node:
    """An object as it was at one walk. `values` has atoms and other nodes."""

    __slots__ = "foreign", "holder", "key", "keys", "kind", "sign", "type", "value", "values"

    def __init__(self, value: Any, kind: str, holder: "Node | None", key: Any) -> None:
        self.value, self.type, self.kind = value, type(value), kind
        self.holder, self.key = holder, key
        self.keys: list[Any] | None = None
        self.values: list[Any] = []
        self.sign: Any = None
        # How deep it lies in libraries' objects. There, what can't be kept is taken for a cache.
        self.foreign: int = holder.foreign if holder else 0

    def items(self) -> Iterable[tuple[Any, Any]]:
        return zip(count() if self.keys is None else self.keys, self.values, strict=False)

    def path(self) -> list[Any]:
        node, keys = self, []
        while node.holder:
            keys.append(node.key)
            node = node.holder
        return keys[::-1]

    def name(self, key: Any = UNBOUND) -> str:
        """As the script would write it."""
        if key is UNBOUND:
            return self.holder.name(self.key) if self.holder else ""
        if self.kind == SCOPE or self.type is FunctionType:
            return str(key)
        if self.type is CellType or key in compat.MODULE_TABLES:
            return self.name()
        is_attribute = self.kind == OBJECT or self.key in compat.MODULE_TABLES
        return self.name() + (f".{key}" if is_attribute else f"[{key!r}]")


class Walk:
    """`nodes` come nearest first. Those from which the walk began are in `nodes[0]`.

    Args:
        packages: Installed packages that count as the script.
        named: The names of what the run keeps, by id; and by `place_of`, for its tensors.
        ignored: The ids of objects, and the names of variables and attributes, to leave out.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        datasets: Iterable[Any],
        packages: frozenset[str],
        named: dict[Any, str],
        ignored: Container[Any],
        framework: Framework,
    ) -> None:
        self.framework = framework
        self._packages, self._named, self._ignored = packages, named, ignored
        self.samples = {id(each) for dataset in datasets for each in _held_by(dataset)}
        self.by_id: dict[int, Node] = {}
        self.nodes = [top := Node(roots, SCOPE, None, None)]
        self._fill(top, [*roots], [*roots.values()])
        for node in islice(self.nodes, 1, None):
            self._open(node)

    def let_go(self) -> None:
        """Nodes refer to each other, so they would keep the objects until the collector came."""
        for node in self.nodes:
            node.value = None

    def _fill(self, node: Node, keys: list[Any] | None, values: list[Any]) -> None:
        node.keys, node.values = keys, values
        if PLAIN.issuperset(map(type, values)):
            return
        for at, value in enumerate(values):
            if type(value) not in PLAIN:
                key = keys[at] if keys and type(keys[at]) in PLAIN else at
                values[at] = self._node(value, node, key)

    def _node(self, value: Any, holder: Node, key: Any) -> Any:
        if node := self.by_id.get(id(value)):
            return node
        kind = kind_of(type(value), self._packages)
        if kind == ATOM:
            return value
        name = self._named.get(id(value))
        if kind == TENSOR and not name and is_plain(value):
            name = self._named.get(place_of(value))
        if name or id(value) in self._ignored:
            kind = NAMED if name else FREE
        elif issubclass(type(value), self.framework.closed) or (
            kind == OBJECT and self.framework.owns(type(value), holder.type)
        ):
            kind = FREE
        elif issubclass(type(value), self.framework.shared):
            kind = OBJECT
        elif kind == MAPPING and (holder.holder is None or key == GLOBALS):
            kind = SCOPE
        self.by_id[id(value)] = node = Node(value, kind, holder, key)
        node.sign = name
        self.nodes.append(node)
        return node

    def node_of(self, value: Any, holder: Node) -> Any:
        """For what the walk passes by, such as a dict's key."""
        opened = len(self.nodes)
        found = value if type(value) in PLAIN else self._node(value, holder, None)
        for node in islice(self.nodes, opened, None):
            self._open(node)
        return found

    def can_be_made(self, node: Node) -> bool:
        """Whether a resume can make one like it without the script's help."""
        if node.type is FunctionType:
            return node.kind == CALLABLE and not node.value.__closure__
        if node.kind == OBJECT:
            return may_be_built(node.type, self._packages)
        has_no_whole = node.kind == BATCH and node.keys is None
        return not has_no_whole and node.kind not in (ITERATOR, OPAQUE, STATEFUL, SCOPE, SAMPLES)

    def _fill_fields(self, node: Node, fields: dict[str, Any]) -> None:
        is_shared = issubclass(node.type, self.framework.shared)
        theirs = self.framework.attributes_of(node.type) if is_shared else ()
        keys = [key for key in fields if key not in self._ignored and key not in theirs]
        self._fill(node, keys, [fields[key] for key in keys])

    def _open(self, node: Node) -> None:
        value, kind = node.value, node.kind
        if kind in (SEQUENCE, MAPPING):
            self._open_container(node)
        elif kind == OBJECT:
            self._open_object(node)
        elif kind == NAMED and isinstance(value, nn.Module):
            self._open_tracked(node)
        elif kind == NAMED and isinstance(value, Optimizer):
            self._open_optimizer(node)
        elif kind == SCOPE:
            is_code = isinstance(value, type | ModuleType)
            if is_code and not is_defined_by_script(value, self._packages):
                node.kind = OPAQUE if isinstance(value, type) else FREE
            else:
                node.foreign = 0
                self._fill_fields(node, variables_of(value))
        elif kind == CALLABLE:
            self._open_callable(node)
        elif kind == BATCH and is_from_split(value):
            self._fill(node, ["whole"], [whole_of(value)])
        elif kind == RANDOM and not generators.is_own(value):
            node.kind = FREE
        elif kind == TENSOR and not is_storable(value):
            node.kind = OPAQUE
        elif kind == ITERATOR and draws_on_the_run(value, 5):
            node.kind = FREE

    def _open_tracked(self, node: Node) -> None:
        """The run keeps what is assigned to a tracked module, if it is data.

        Under a framework the module is also where the script has its loop's state, so there the
        walk looks for edits in place too.
        """
        fields = vars(node.value)
        holds_state = bool(self.framework.packages) and not meters.is_meter(node.value)
        holds_state = holds_state and is_defined_by_script(node.type, self._packages)
        own = fields.keys() - compat.MODULE_ATTRIBUTES
        own -= self.framework.attributes_of(node.type) if holds_state else set()
        kept = (
            k for k in own if (type(fields[k]) not in PLAIN if holds_state else callable(fields[k]))
        )
        self._fill_fields(node, {key: fields[key] for key in sorted(kept)})

    def _open_optimizer(self, node: Node) -> None:
        """A state dict leaves out the attributes, such as a count of steps or a generator."""
        wanted = {ATOM, RANDOM, TENSOR}
        if is_defined_by_script(node.type, self._packages):
            wanted |= {SEQUENCE, MAPPING}
        own = compat.own_attributes(node.value).items()
        kept = {k: v for k, v in own if kind_of(type(v), self._packages) in wanted}
        self._fill_fields(node, kept)

    def _open_object(self, node: Node) -> None:
        value = node.value
        if isinstance(value, Dataset) and id(value) not in self.samples:
            self.samples.update(map(id, _held_by(value)))
        if is_defined_by_script(node.type, self._packages) or node.type.__name__ in NAMESPACES:
            node.foreign = 0
        elif node.type is not CellType:
            node.foreign = 1 if isinstance(value, nn.Module) else node.foreign + 1
        if node.foreign > _DEEPEST_IN_A_LIBRARY:
            node.kind = FREE
        else:
            self._fill_fields(node, fields_of(value))

    def _open_container(self, node: Node) -> None:
        value = node.value
        base: Any = next(each for each in (dict, *SEQUENCES) if isinstance(value, each))
        base = collections.OrderedDict if isinstance(value, collections.OrderedDict) else base
        if id(value) in self.samples and base.__len__(value) > FEW_SAMPLES:
            node.kind = SAMPLES
            return
        items = [*base.__iter__(value)]
        keys = items if node.kind == MAPPING else None
        values = items if keys is None else [*base.values(value)]
        fields = getattr(value, FIELDS, None) if node.type.__dictoffset__ else None
        if fields and fields is not value:  # a subclass's own attributes come last
            keys = [*(range(len(values)) if keys is None else keys), FIELDS]
            values = [*values, fields]
        self._fill(node, keys, values)

    def _open_callable(self, node: Node) -> None:
        value = node.value
        if isinstance(value, functools.partial):
            fields = {"func": value.func, "args": value.args, "keywords": value.keywords}
        elif isinstance(value, MethodType):
            fields = {"__func__": value.__func__, "__self__": value.__self__}
        elif is_defined_by_script(value, self._packages):
            fields = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            fields |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
            fields |= {FIELDS: vars(value)} if vars(value) else {}
            fields[GLOBALS] = value.__globals__
        elif _is_script_function(inner := vars(value).get("__wrapped__"), self._packages):
            fields = {"__wrapped__": inner}  # under a library's decorator, such as no_grad
        else:
            node.kind = OPAQUE
            return
        self._fill_fields(node, fields)

    def sign_of(self, node: Node, is_thorough: bool) -> Any:
        """It changes with what a node has besides `values`. A large one needs a thorough look."""
        value, kind = node.value, node.kind
        if kind == TENSOR:
            if value.nbytes > SMALL_BYTES and not is_thorough:
                return None
            return sign_of_tensor(value, is_sample=id(value) in self.samples)
        if kind == RANDOM:
            return sign_of_data(generators.get_state(value))
        if kind == STATEFUL:
            return sign_of_state(value) if is_thorough else None
        if kind == SAMPLES:
            first = islice(value.values() if isinstance(value, dict) else value, FEW_SAMPLES)
            return len(value), [each if type(each) in PLAIN else id(each) for each in first]
        return sign_of_watched(value, kind) if kind in (ITERATOR, OPAQUE) else node.sign


def _is_script_function(value: Any, packages: frozenset[str]) -> bool:
    return isinstance(value, FunctionType) and is_defined_by_script(value, packages)


def _held_by(dataset: Any) -> Iterator[Any]:
    """The dataset, its transforms and its samples. A long container isn't entered."""
    todo, seen = [dataset], set[int]()
    while todo:
        value = todo.pop()
        kind = ATOM if type(value) in PLAIN else kind_of(type(value), frozenset())
        if kind not in (SEQUENCE, MAPPING, OBJECT, TENSOR) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, nn.Module):
            continue
        yield value
        if kind == OBJECT:
            todo += fields_of(value).values()
        elif kind != TENSOR and len(value) <= FEW_SAMPLES:
            todo += value.values() if kind == MAPPING else value
