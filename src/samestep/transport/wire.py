"""A message as bytes: two lengths, a JSON header, then each tensor at a multiple of 64 bytes.

Nothing is pickled.
"""

import json
import math
import mmap
import struct

import torch

from samestep.transport.base import Message

Buffer = mmap.mmap | bytearray

_LENGTHS = struct.Struct("<QQ")
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


def aligned(size: int) -> int:
    return (size + 63) & ~63


class Parcel:
    """A message that is ready to be written into `size` bytes."""

    def __init__(self, message: Message) -> None:
        self._tensors = message.tensors
        shapes = [(str(tensor.dtype), tensor.shape) for tensor in message.tensors]
        self._header = _encode((message.topic, message.note, shapes)).encode()
        self._start = self.size = aligned(_LENGTHS.size + len(self._header))
        for tensor in message.tensors:
            self.size += aligned(tensor.nbytes)

    def write(self, buffer: Buffer) -> None:
        head = _LENGTHS.pack(self.size, len(self._header)) + self._header
        buffer[: len(head)] = head
        offset = self._start
        for tensor in self._tensors:
            _view(buffer, offset, tensor.dtype, tensor.shape).copy_(tensor.detach())
            offset += aligned(tensor.nbytes)


def size_of(buffer: Buffer) -> int:
    """The length of the message that begins in `buffer`."""
    size: int = _LENGTHS.unpack_from(buffer)[0]
    return size


def read(buffer: Buffer) -> Message:
    """The message in `buffer`. Its tensors are views."""
    stop = _LENGTHS.size + _LENGTHS.unpack_from(buffer)[1]
    topic, note, shapes = _decode(buffer[_LENGTHS.size : stop].decode())[0]
    tensors = []
    offset = aligned(stop)
    for dtype, shape in shapes:
        tensors.append(_view(buffer, offset, _DTYPES[dtype], shape))
        offset += aligned(tensors[-1].nbytes)
    return Message(topic, note, tensors)


def _view(buffer: Buffer, offset: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    count = math.prod(shape)
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset)
    return flat if len(shape) == 1 else flat.view(shape)
