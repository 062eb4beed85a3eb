"""Python state as JSON data plus named tensors, and back. Nothing is pickled.

A value that JSON doesn't hold as it is becomes an object whose key "$" names its type.
"""

import base64
import datetime
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.base import compat, records
from samestep.base.errors import SamestepError

# The dtypes that can be stored, with their names in a safetensors file.
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_SEQUENCES: dict[str, Any] = {c.__name__: c for c in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {c.__name__: c for c in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES: dict[str, Any] = {c.__name__: c for c in (int, float, list, dict, set)}


class Encoder:
    """Collects the tensors of all that it encodes. Tied tensors are kept once."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._keys: dict[object, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        """`path` names the value, in errors and as the key of its tensor."""
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach(), path)
        if kind is list:
            return [self.encode(item, f"{path}.{i}") for i, item in enumerate(value)]
        if kind is dict and all(type(key) is str and key != "$" for key in value):
            return {key: self.encode(item, f"{path}.{key}") for key, item in value.items()}
        tag = {"$": kind.__name__}
        if kind in _MAPPINGS.values():
            return {**tag, **self._mapping(value, path)}
        if kind in _SEQUENCES.values():
            items = sorted(value, key=repr) if kind in (set, frozenset) else list(value)
            return {**tag, "items": self.encode(items, path)}
        if kind is deque:
            return {**tag, "items": self.encode(list(value), path), "maxlen": value.maxlen}
        if kind in (float, complex, torch.dtype, torch.device):
            return {**tag, "text": str(value)}
        if kind in (datetime.datetime, datetime.date):
            return {**tag, "text": value.isoformat()}
        if kind is datetime.timedelta:
            return {**tag, "items": [value.days, value.seconds, value.microseconds]}
        if kind in (range, slice):
            return {**tag, "items": self.encode([value.start, value.stop, value.step], path)}
        if kind is bytes:
            return {**tag, "text": base64.b64encode(value).decode()}
        if isinstance(value, PurePath):
            return {"$": "Path", "text": str(value)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
            return {
                "$": "ndarray" if kind is np.ndarray else "numpy scalar",
                "values": self._tensor(torch.from_numpy(np.array(value)), path),
            }
        if kind is MappingProxyType:
            return self.encode(dict(value), path)
        if records.is_record(kind):
            return {"$": "record", **self.encode(records.taken_apart(value), path)}
        raise _unstorable(path, f"a {kind.__name__}")

    def _mapping(self, value: Any, path: str) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "items": [
                [self.encode(key, f"a key of {path}"), self.encode(item, f"{path}.{key}")]
                for key, item in value.items()
            ]
        }
        if factory := getattr(value, "default_factory", None):
            if factory not in _FACTORIES.values():
                raise _unstorable(path, "a defaultdict with a factory of its own")
            fields["factory"] = factory.__name__
        if (versions := getattr(value, compat.STATE_DICT_METADATA, None)) is not None:
            fields["metadata"] = self.encode(dict(versions), path)
        return fields

    def _tensor(self, tensor: torch.Tensor, path: str) -> dict[str, Any]:
        if tensor.is_sparse:
            # Coalescing would add up repeated entries, and so change how later sums round.
            parts = [*compat.uncoalesced(tensor), [*tensor.shape], tensor.is_coalesced()]
            return {"$": "sparse tensor", "items": self.encode(parts, path)}
        if tensor.is_complex():
            real = torch.view_as_real(tensor.resolve_conj())
            return {"$": "complex tensor", "values": self._tensor(real, path)}
        if tensor.layout is not torch.strided or tensor.dtype not in DTYPES:
            raise _unstorable(path, f"a tensor of {tensor.dtype} with layout {tensor.layout}")
        identity = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        key = self._keys.get(identity) if tensor.data_ptr() else None
        if key is None:
            key = path.encode(errors="replace").decode()
            while key in self.tensors:
                key += "'"
            self.tensors[key], self._keys[identity] = tensor, key
        fields: dict[str, Any] = {"$": "tensor", "key": key}
        if not (tensor.is_cpu or tensor.is_meta):
            fields["gpu"] = True
        if not tensor.is_contiguous():
            # Kernels round by the order in memory, and fused ones need it to match the weights'.
            fields["strides"] = list(torch.empty_like(tensor, device="meta").stride())
        return fields


def _unstorable(path: str, what: str) -> SamestepError:
    return SamestepError(
        f"{path} is {what}, which samestep can't store or send. Use tensors, arrays, numbers, "
        "text, and lists, tuples, sets, mappings and dataclasses of those."
    )


class Packet(NamedTuple):
    """An encoded value whose tensors travel in a list, from the position `first` on."""

    data: Any
    keys: list[str]
    first: int


def pack(value: Any, name: str, tensors: list[torch.Tensor]) -> Packet:
    encoder, first = Encoder(), len(tensors)
    data = encoder.encode(value, name)
    tensors += encoder.tensors.values()
    return Packet(data, list(encoder.tensors), first)


def unpack(packet: Sequence[Any], tensors: Sequence[torch.Tensor], device: torch.device) -> Any:
    data, keys, first = packet
    return decode(data, dict(zip(keys, tensors[first:], strict=False)).__getitem__, device)


def decode(
    data: Any, get_tensor: Callable[[str], torch.Tensor], device: torch.device | None
) -> Any:
    """The value that `data` encodes, with new tensors. Those from a GPU go to `device`.

    Without a `device` it has the very tensors that it is given.
    """

    def visit(data: Any) -> Any:
        if isinstance(data, list):
            return [visit(item) for item in data]
        if not isinstance(data, dict):
            return data
        kind = data.get("$")
        if kind is None:
            return {key: visit(item) for key, item in data.items()}
        if kind == "tensor":
            tensor, where = get_tensor(data["key"]), device if data.get("gpu") else "cpu"
            if device is None:
                return tensor
            if "strides" not in data:
                return tensor.to(where, copy=True)
            strides = data["strides"]
            empty = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=where)
            return empty.copy_(tensor)
        fields = {key: visit(item) for key, item in data.items()}
        if kind in _MAPPINGS:
            return _mapping(fields)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](fields["items"])
        return _OTHERS[kind](fields)

    return visit(data)


def _mapping(fields: dict[str, Any]) -> Any:
    mapping = _MAPPINGS[fields["$"]]()
    for key, item in fields["items"]:
        mapping[key] = item
    if "factory" in fields:
        mapping.default_factory = _FACTORIES[fields["factory"]]
    if "metadata" in fields:
        setattr(mapping, compat.STATE_DICT_METADATA, OrderedDict(fields["metadata"]))
    return mapping


_OTHERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "record": records.put_together,
    "deque": lambda fields: deque(fields["items"], fields["maxlen"]),
    "float": lambda fields: float(fields["text"]),
    "complex": lambda fields: complex(fields["text"]),
    "dtype": lambda fields: vars(torch)[fields["text"].removeprefix("torch.")],
    "device": lambda fields: torch.device(fields["text"]),
    "datetime": lambda fields: datetime.datetime.fromisoformat(fields["text"]),
    "date": lambda fields: datetime.date.fromisoformat(fields["text"]),
    "timedelta": lambda fields: datetime.timedelta(*fields["items"]),
    "range": lambda fields: range(*fields["items"]),
    "slice": lambda fields: slice(*fields["items"]),
    "bytes": lambda fields: base64.b64decode(fields["text"]),
    "Path": lambda fields: Path(fields["text"]),
    "ndarray": lambda fields: fields["values"].numpy(),
    "numpy scalar": lambda fields: fields["values"].numpy()[()],
    "complex tensor": lambda fields: torch.view_as_complex(fields["values"]),
    "sparse tensor": lambda fields: torch.sparse_coo_tensor(
        *fields["items"][:3], is_coalesced=fields["items"][3], check_invariants=True
    ),
}
