"""A message as bytes: lengths, operation, payload, a listing, then tensors at multiples of 64.

The payload and the listing of the tensors are JSON, and nothing is pickled. Steps repeat the same
collectives, so what is derived from those is cached.
"""

import functools
import json
import math
import mmap
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from samestep.base.digests import flat_bytes

Buffer = mmap.mmap | bytearray
# The views of one buffer, by where its tensors start and by their listing.
Views = dict[tuple[int, bytes], list[torch.Tensor]]

_LENGTHS = struct.Struct("<QQQQ?")
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


class Message(NamedTuple):
    """What one process gives to an all-gather: JSON data, and tensors."""

    operation: str
    payload: Any
    tensors: Sequence[torch.Tensor]


class Repeated(tuple[Any, ...]):
    """A payload of nested tuples that comes again and again. Its readers must not change it."""


def aligned(size: int) -> int:
    return (size + 63) & ~63


class _Place(NamedTuple):
    """Where a tensor lies, counted from the first one."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    elements: int


@functools.lru_cache(maxsize=1024)
def _places(listing: bytes) -> tuple[list[_Place], int]:
    """Each listed tensor's place, and the bytes that they take together."""
    places, size = [], 0
    for name, shape in json.loads(listing):
        places.append(_Place(size, _DTYPES[name], tuple(shape), math.prod(shape)))
        size += aligned(places[-1].elements * _DTYPES[name].itemsize)
    return places, size


@functools.lru_cache(maxsize=1024)
def _listing(*tensors: tuple[torch.dtype, torch.Size]) -> bytes:
    return _encode([(str(dtype), shape) for dtype, shape in tensors]).encode()


@functools.lru_cache(maxsize=1024)
def _repeated_text(payload: Repeated) -> bytes:
    return _encode(payload).encode()


@functools.lru_cache(maxsize=1024)
def _repeated_payload(text: bytes) -> object:
    return json.loads(text)


def pack(tensors: Sequence[torch.Tensor], device: torch.device) -> tuple[str, torch.Tensor]:
    """A listing of tensors, and their bytes on `device`, joined by one kernel."""
    parts = [_padding(device)[:0]]
    for tensor in tensors:
        parts += flat_bytes(tensor.to(device)), _padding(device)[: -tensor.nbytes % 64]
    return _listing(*[(t.dtype, t.shape) for t in tensors]).decode(), torch.cat(parts)


def packed_bytes(listing: str) -> int:
    return _places(listing.encode())[1]


def unpack(listing: str, data: torch.Tensor) -> list[torch.Tensor]:
    return [
        data[offset : offset + elements * dtype.itemsize].view(dtype).view(shape)
        for offset, dtype, shape, elements in _places(listing.encode())[0]
    ]


@functools.cache
def _padding(device: torch.device) -> torch.Tensor:
    return torch.zeros(64, dtype=torch.uint8, device=device)


class Encoded:
    """A message that is ready to be written into `size` bytes."""

    def __init__(self, message: Message) -> None:
        operation, payload, self._tensors = message
        repeated = type(payload) is Repeated
        name = operation.encode(errors="surrogatepass")
        text = _repeated_text(payload) if repeated else _encode(payload).encode()
        self._listing = listing = b""
        if self._tensors:
            self._listing = listing = _listing(*[(t.dtype, t.shape) for t in self._tensors])
        body = name + text + listing
        self.size = self._start = aligned(_LENGTHS.size + len(body))
        if listing:
            self.size += _places(listing)[1]
        self._head = _LENGTHS.pack(self.size, len(name), len(text), len(listing), repeated) + body

    def write(self, buffer: Buffer, known: Views | None = None) -> None:
        buffer[: len(self._head)] = self._head
        if not self._tensors:
            return
        views = _views(buffer, self._start, self._listing, known)
        for tensor, view in zip(self._tensors, views, strict=True):
            view.copy_(tensor.detach() if tensor.requires_grad else tensor)


def size_of(buffer: Buffer) -> int:
    """The length of the message that begins in `buffer`."""
    size: int = _LENGTHS.unpack_from(buffer)[0]
    return size


def read(buffer: Buffer, known: Views | None = None) -> Message:
    """The message in `buffer`. Its tensors are views."""
    _, name, text, listing, repeated = _LENGTHS.unpack_from(buffer)
    stop = _LENGTHS.size + name + text + listing
    body = bytes(buffer[_LENGTHS.size : stop])
    data = body[name : name + text]
    payload = _repeated_payload(data) if repeated else _decode(data.decode())[0]
    tensors = _views(buffer, aligned(stop), body[name + text :], known) if listing else ()
    return Message(body[:name].decode(errors="surrogatepass"), payload, tensors)


def _views(buffer: Buffer, start: int, listing: bytes, known: Views | None) -> list[torch.Tensor]:
    views = known.get((start, listing)) if known else None
    if views is None:
        views = [_view(buffer, start, place) for place in _places(listing)[0]]
        # A view that is made in inference mode can't be written outside it.
        if known is not None and not torch.is_inference_mode_enabled():
            if len(known) >= 256:
                known.clear()
            known[start, listing] = views
    return views


def _view(buffer: Buffer, start: int, place: _Place) -> torch.Tensor:
    offset, dtype, shape, elements = place
    if not elements:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(buffer, dtype=dtype, count=elements, offset=start + offset)
    if len(shape) == 1:
        return flat
    return flat.view(*shape) if shape else flat[0]
