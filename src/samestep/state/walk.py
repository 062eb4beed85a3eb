"""One walk over all that the script's variables reach. It copies nothing, and runs no user code."""

import collections
import datetime
import enum
import functools
import gc
import operator
import sys
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from itertools import chain, count, cycle, islice
from pathlib import PurePath
from types import CellType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, IterableDataset, Sampler

from samestep.base import codec, compat, generators, records, sites
from samestep.base.digests import SHARD, condensed, flat_bytes
from samestep.data.batch import Batch, is_from_split, whole_of
from samestep.state import frames, meters
from samestep.state.frames import UNBOUND, package_of
from samestep.state.framework import Framework

# The kinds of node. Checkpoints store these words.
ATOM = "atom"  # a number or a text: it lies in its holder, and has no node
SEQUENCE, MAPPING, OBJECT, SCOPE = "sequence", "mapping", "object", "scope"
CALLABLE = "callable"  # a function, method or partial, with what it holds
TENSOR, RANDOM, STATEFUL, BATCH, MEMBER = "tensor", "random", "stateful", "batch", "member"
SAMPLES = "samples"  # a long container in a dataset, of which only the beginning is watched
NAMED = "named"  # the run keeps it, as it does all that is tracked
ITERATOR, OPAQUE = "iterator", "opaque"  # these are watched, and can't be kept
FREE = "free"  # a file, a logger, a bar, a clock: a resumed script goes on with its own

PLAIN = frozenset({type(None), bool, int, float, str, bytes, complex})
_SEQUENCES = list, tuple, set, frozenset, collections.deque
_ATOMS = PurePath, torch.dtype, torch.device, torch.Size, np.number, np.bool_, range, slice
_TIMES = datetime.datetime, datetime.date, datetime.timedelta
# A loader keeps what an iterable dataset and a sampler remember.
_FREE = BaseException, np.memmap, IterableDataset, Sampler, torch.utils.hooks.RemovableHandle
_FREE_PACKAGES = {"samestep", "logging", "matplotlib", "threading", "time", "weakref", "re"}
_SIGNS_OF_A_RESOURCE = "close", "flush", "__exit__", "__del__", "writerow"
_NAMESPACES = "SimpleNamespace", "Namespace", "UserDict", "UserList"
_FEW_SAMPLES = 64
# Up to this size, a copy is cheaper than finding out whether a tensor has changed.
SMALL_BYTES = 1 << 14
FIELDS, GLOBALS = "__dict__", "__globals__"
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
        elif kind == TENSOR and not _is_storable(value):
            node.kind = OPAQUE
        elif kind == ITERATOR and _draws_on_the_run(value, 5):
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
        kinds = {ATOM, RANDOM, TENSOR}
        if is_defined_by_script(node.type, self._packages):
            kinds |= {SEQUENCE, MAPPING}
        own = compat.own_attributes(node.value).items()
        self._fill_fields(node, {k: v for k, v in own if kind_of(type(v), self._packages) in kinds})

    def _open_object(self, node: Node) -> None:
        value = node.value
        if isinstance(value, Dataset) and id(value) not in self.samples:
            self.samples.update(map(id, _held_by(value)))
        if is_defined_by_script(node.type, self._packages) or node.type.__name__ in _NAMESPACES:
            node.foreign = 0
        elif node.type is not CellType:
            node.foreign = 1 if isinstance(value, nn.Module) else node.foreign + 1
        if node.foreign > _DEEPEST_IN_A_LIBRARY:
            node.kind = FREE
        else:
            self._fill_fields(node, fields_of(value))

    def _open_container(self, node: Node) -> None:
        value = node.value
        base: Any = next(each for each in (dict, *_SEQUENCES) if isinstance(value, each))
        base = collections.OrderedDict if isinstance(value, collections.OrderedDict) else base
        if id(value) in self.samples and base.__len__(value) > _FEW_SAMPLES:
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
            return _sign_of_tensor(value, is_sample=id(value) in self.samples)
        if kind == RANDOM:
            return _checksum(generators.get_state(value))
        if kind == STATEFUL:
            return _sign_of_state(value) if is_thorough else None
        if kind == SAMPLES:
            first = islice(value.values() if isinstance(value, dict) else value, _FEW_SAMPLES)
            return len(value), [each if type(each) in PLAIN else id(each) for each in first]
        return sign_of_watched(value, kind) if kind in (ITERATOR, OPAQUE) else node.sign


def sign_of_watched(value: Any, kind: str) -> Any:
    if kind == ITERATOR:
        return _place_of_iterator(value, 4)
    if isinstance(value, torch.Tensor):
        shard = getattr(value, SHARD, None)
        return shard.edits if shard else value.is_inference() or compat.version(value)
    with suppress(Exception):  # it is any library's, and may have no length
        return len(value)
    return None


def is_defined_by_script(code: Any, packages: frozenset[str]) -> bool:
    """For a class, a function or a module."""
    if isinstance(code, FunctionType):
        return frames.is_script_file(code.__code__.co_filename) or (
            package_of(code.__module__) in packages
        )
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    name = code.__name__ if isinstance(code, ModuleType) else code.__module__
    file = getattr(module, FIELDS, {}).get("__file__")
    is_beside = isinstance(file, str) and frames.is_script_file(file)
    was_sent = package_of(name) not in sys.modules  # by cloudpickle
    return name == "__main__" or package_of(name) in packages or is_beside or was_sent


def _is_script_function(value: Any, packages: frozenset[str]) -> bool:
    return isinstance(value, FunctionType) and is_defined_by_script(value, packages)


def may_be_built(kind: type, packages: frozenset[str]) -> bool:
    """From its fields, and without its own code. A checkpoint can ask for no other class."""
    is_data = issubclass(kind, nn.Module) or records.is_record(kind) or kind.__name__ in _NAMESPACES
    is_scheduler = issubclass(kind, torch.optim.lr_scheduler.LRScheduler)
    is_wanted = is_data or is_scheduler or is_defined_by_script(kind, packages)
    return is_wanted and kind_of(kind, packages) == OBJECT


_kinds: weakref.WeakKeyDictionary[type, dict[frozenset[str], str]] = weakref.WeakKeyDictionary()


def kind_of(kind: type, packages: frozenset[str]) -> str:
    known = _kinds.get(kind) or _kinds.setdefault(kind, {})
    return known.get(packages) or known.setdefault(packages, _kind_of(kind, packages))


def _kind_of(kind: type, packages: frozenset[str]) -> str:
    package = package_of(kind.__module__)
    is_result = kind.__module__ == "samestep.engine.result" and kind.__name__ == "Result"
    if is_result or kind in PLAIN or kind in _TIMES or issubclass(kind, _ATOMS):
        return ATOM
    for bases, found in (
        (_FREE, FREE),
        (Batch, BATCH),
        (enum.Enum, MEMBER),
        (torch.Tensor | np.ndarray, TENSOR),
        (generators.KINDS, RANDOM),
        (Optimizer | torch.amp.GradScaler | torch.jit.ScriptModule, STATEFUL),
        (FrameType | type | ModuleType, SCOPE),
        (FunctionType | MethodType | functools.partial, CALLABLE),
        (dict, MAPPING),
        (_SEQUENCES, SEQUENCE),
        (CellType | nn.Module, OBJECT),
        (GeneratorType, ITERATOR),
    ):
        if issubclass(kind, bases):
            return found
    has_fields = bool(kind.__dictoffset__ or hasattr(kind, "__slots__"))
    if is_defined_by_script(kind, packages):
        # What it has from a library's logger, bar or thread isn't the script's state.
        is_free = any(kind_of(each, packages) == FREE for each in kind.__bases__)
        return FREE if is_free else OBJECT if has_fields else OPAQUE
    is_resource = any(hasattr(kind, each) for each in _SIGNS_OF_A_RESOURCE)
    if hasattr(kind, "__next__") and not hasattr(kind, "close"):
        return ITERATOR
    if package in _FREE_PACKAGES or is_resource:
        return FREE
    is_namespace = kind.__name__ in _NAMESPACES
    is_closed = package in sys.stdlib_module_names or package in ("pandas", "numpy")
    return OBJECT if is_namespace or (has_fields and not is_closed) else OPAQUE


def variables_of(scope: Any) -> dict[str, Any]:
    """Of a frame, a module, a class, or the globals themselves."""
    if isinstance(scope, FrameType):
        return frames.variables(scope)
    found = scope if isinstance(scope, dict) else vars(scope)
    # A notebook keeps its history under such names, and abc its caches.
    hidden = ("_", "In", "Out") if "get_ipython" in found else ("__", "_abc_", "@")
    return {key: each for key, each in found.items() if not str(key).startswith(hidden)}


def fields_of(value: Any) -> dict[str, Any]:
    if isinstance(value, CellType):
        with suppress(ValueError):  # it has no value yet
            return {"cell_contents": value.cell_contents}
        return {}
    found = dict(object.__getattribute__(value, FIELDS)) if type(value).__dictoffset__ else {}
    for name in slots_of(type(value)):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


def slots_of(kind: type) -> list[str]:
    if not hasattr(kind, "__slots__"):
        return []
    own = (each for each in kind.__mro__ if "__slots__" in vars(each))
    members = (item for each in own for item in vars(each).items())
    return [name for name, each in members if type(each).__name__ == "member_descriptor"]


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
        elif kind != TENSOR and len(value) <= _FEW_SAMPLES:
            todo += value.values() if kind == MAPPING else value


def is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or getattr(value, SHARD, None):
        return False
    return not nn.parameter.is_lazy(value) and compat.is_plain(value)


def _is_storable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative
    return is_plain(value) and (value.dtype in codec.DTYPES or value.is_complex())


def place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """It is the same for a tensor and its `detach()`."""
    address = compat.storage_id(tensor), tensor.storage_offset()
    return address, tensor.shape, tensor.stride(), tensor.dtype


def _sign_of_tensor(value: Any, is_sample: bool) -> Any:
    """Version counters miss `.data` and NumPy, so all but a dataset's are also summed."""
    if isinstance(value, np.ndarray):
        if is_sample or not value.flags.writeable:
            return value.shape, zlib.crc32(value.flat[:_FEW_SAMPLES].tobytes())
        data = value.ravel("K").view(np.uint8)
        is_short = data.nbytes <= 1 << 24
        return value.shape, zlib.crc32(data.data) if is_short else sum_of(torch.from_numpy(data))
    version = value.is_inference() or compat.version(value)
    if is_sample:
        return value.shape, version
    gradient = value.grad if value.is_leaf and is_plain(value.grad) else None
    sums = [sum_of(each) for each in (value, gradient) if each is not None]
    return value.shape, value.dtype, value.requires_grad, version, sums


def sum_of(tensor: torch.Tensor) -> int:
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    data = condensed(flat_bytes(tensor.permute(order)))
    while len(data) > SMALL_BYTES:
        data = condensed(data)
    return zlib.crc32(data.cpu().numpy().data)


def _checksum(state: Any) -> Any:
    encoder = codec.Encoder()
    return repr(encoder.encode(state, "its state")), [*map(sum_of, encoder.tensors.values())]


def _sign_of_state(value: Any) -> Any:
    if isinstance(value, Optimizer):  # a look at its state may need every process
        return object()
    return _checksum(value.state_dict())


def _inside(iterator: Any) -> list[Any]:
    if isinstance(iterator, GeneratorType):
        return [*frames.variables(iterator.gi_frame).values()] if iterator.gi_frame else []
    if type(iterator).__dictoffset__:
        return [*fields_of(iterator).values()]
    held = gc.get_referents(iterator)
    return [*chain.from_iterable(each if type(each) is tuple else [each] for each in held)]


def wrapped_by(value: Any, depth: int) -> Iterator[Any]:
    """An iterator or a bar, and all that it draws on."""
    yield value
    kind = type(value)
    is_bar = hasattr(kind, "__iter__") and kind_of(kind, frozenset()) == FREE
    is_ours = package_of(kind.__module__) == "samestep" or _is_our_generator(value)
    if depth and (hasattr(kind, "__next__") or is_bar) and not is_ours:
        for each in _inside(value):
            yield from wrapped_by(each, depth - 1)


def _is_our_generator(value: Any) -> bool:
    return isinstance(value, GeneratorType) and value.gi_code.co_filename.startswith(sites.PACKAGE)


def _draws_on_the_run(iterator: Any, depth: int) -> bool:
    """Then the position has its place, unless it also counts or remembers by itself."""
    is_ours: Callable[[Any], bool] = lambda each: (  # noqa: E731
        _is_our_generator(each) or type(each).__module__.startswith("samestep.position")
    )
    found = list(wrapped_by(iterator, depth))
    if isinstance(iterator, GeneratorType) and (frame := iterator.gi_frame):
        found += [frame.f_globals.get(name) for name in frame.f_code.co_names]
    return any(map(is_ours, found)) and not isinstance(iterator, enumerate | cycle)


def _place_of_iterator(iterator: Any, depth: int) -> Any:
    """Not enough to put it back, but it shows that one with a place has been advanced."""
    found: list[Any] = []
    for each in wrapped_by(iterator, depth):
        if type(each) is int or type(each) is count:
            found.append(repr(each))
        elif isinstance(each, GeneratorType):
            found.append(each.gi_frame and bool(frames.open_statements(each.gi_frame)))
        elif type(each) is cycle:
            found.append([len(held) for held in _inside(each) if type(held) is list])
        elif type(each) is enumerate:
            found.append(each.__reduce__()[1][1])
        elif hasattr(type(each), "__next__") and not type(each).__dictoffset__:
            found.append(operator.length_hint(each))
    return found
