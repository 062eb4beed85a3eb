"""A message as bytes: three lengths, two pieces of JSON, then each tensor at a multiple of 64.

Nothing is pickled. The second piece lists the tensors, and is cached, since steps repeat it.
"""

import functools
import json
import math
import mmap
import struct
from typing import NamedTuple

import torch

from samestep.transport.base import Message

Buffer = mmap.mmap | bytearray

_LENGTHS = struct.Struct("<QQQ")
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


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


class Parcel:
    """A message that is ready to be written into `size` bytes."""

    def __init__(self, message: Message) -> None:
        topic, note, self._tensors = message
        text = _encode((topic, note)).encode()
        listing = _listing(*[(tensor.dtype, tensor.shape) for tensor in self._tensors])
        self._places, tensor_bytes = _places(listing)
        self._start = aligned(_LENGTHS.size + len(text) + len(listing))
        self.size = self._start + tensor_bytes
        self._head = _LENGTHS.pack(self.size, len(text), len(listing)) + text + listing

    def write(self, buffer: Buffer) -> None:
        buffer[: len(self._head)] = self._head
        for tensor, place in zip(self._tensors, self._places, strict=True):
            view = _view(buffer, self._start, place)
            view.copy_(tensor.detach() if tensor.requires_grad else tensor)


def size_of(buffer: Buffer) -> int:
    """The length of the message that begins in `buffer`."""
    size: int = _LENGTHS.unpack_from(buffer)[0]
    return size


def read(buffer: Buffer) -> Message:
    """The message in `buffer`. Its tensors are views."""
    _, text_bytes, listing_bytes = _LENGTHS.unpack_from(buffer)
    middle = _LENGTHS.size + text_bytes
    topic, note = _decode(buffer[_LENGTHS.size : middle].decode())[0]
    places, _ = _places(bytes(buffer[middle : middle + listing_bytes]))
    start = aligned(middle + listing_bytes)
    return Message(topic, note, [_view(buffer, start, place) for place in places])


def _view(buffer: Buffer, start: int, place: _Place) -> torch.Tensor:
    offset, dtype, shape, elements = place
    if not elements:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(buffer, dtype=dtype, count=elements, offset=start + offset)
    if len(shape) == 1:
        return flat
    return flat.view(*shape) if shape else flat[0]
