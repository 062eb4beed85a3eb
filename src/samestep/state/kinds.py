"""What kind of thing a variable of the script holds, and what is in it. It runs no user code."""

import collections
import datetime
import enum
import functools
import sys
import weakref
from contextlib import suppress
from pathlib import PurePath
from types import CellType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, Sampler

from samestep.base import codec, compat, generators, records
from samestep.base.digests import SHARD
from samestep.data.batch import Batch
from samestep.state import frames
from samestep.state.frames import package_of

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
SEQUENCES = list, tuple, set, frozenset, collections.deque
_ATOMS = PurePath, torch.dtype, torch.device, torch.Size, np.number, np.bool_, range, slice
_TIMES = datetime.datetime, datetime.date, datetime.timedelta
# A loader keeps what an iterable dataset and a sampler remember.
_FREE = BaseException, np.memmap, IterableDataset, Sampler, torch.utils.hooks.RemovableHandle
_FREE_PACKAGES = {"samestep", "logging", "matplotlib", "threading", "time", "weakref", "re"}
_SIGNS_OF_A_RESOURCE = "close", "flush", "__exit__", "__del__", "writerow"
NAMESPACES = "SimpleNamespace", "Namespace", "UserDict", "UserList"
FIELDS = "__dict__"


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


def may_be_built(kind: type, packages: frozenset[str]) -> bool:
    """From its fields, and without its own code. A checkpoint can ask for no other class."""
    is_data = issubclass(kind, nn.Module) or records.is_record(kind) or kind.__name__ in NAMESPACES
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
        (SEQUENCES, SEQUENCE),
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
    is_namespace = kind.__name__ in NAMESPACES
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


def is_plain(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or getattr(value, SHARD, None):
        return False
    return not nn.parameter.is_lazy(value) and compat.is_plain(value)


def is_storable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative
    return is_plain(value) and (value.dtype in codec.DTYPES or value.is_complex())


def place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """It is the same for a tensor and its `detach()`."""
    address = compat.storage_id(tensor), tensor.storage_offset()
    return address, tensor.shape, tensor.stride(), tensor.dtype
