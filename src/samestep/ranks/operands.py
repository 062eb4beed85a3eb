"""A call's tensors as bytes in host memory.

A dense CPU tensor is used where it lies. Any other is copied when the call's turn comes on its
channel, and copied back at the end. As in gloo and NCCL, no version counter moves.
"""

import contextlib
import ctypes
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from samestep.base import compat
from samestep.base.errors import SamestepError
from samestep.comm.post import Bytes
from samestep.ranks.calls import NOTHING

# Making a ctypes array type takes longer than a small call, so there is one for all sizes.
_MEMORY: Any = ctypes.c_uint8 * (1 << 46)


def _in_place(tensor: torch.Tensor) -> Bytes:
    """`numpy` would mark the tensor's memory for good as that of an array."""
    if not tensor.nbytes:
        return NOTHING
    memory: memoryview = _MEMORY.from_address(tensor.data_ptr())
    return np.frombuffer(memory, np.uint8, tensor.nbytes)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without autograd or a subclass. Call it on the script's thread."""
    if type(tensor) is not torch.Tensor:
        tensor = compat.awaited(tensor)
    if tensor.layout is not torch.strided or (
        type(tensor) is not torch.Tensor and not compat.is_plain(tensor)
    ):
        raise SamestepError(
            f"This call needs a dense tensor of its own memory, and not a {type(tensor).__name__} "
            f"with layout {tensor.layout}. Use to_dense(), or a DTensor's to_local()."
        )
    return tensor.data


@functools.cache
def _stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def make_stream_early() -> None:
    """A GPU's first stream waits for the kernels that run, and holds Python's lock meanwhile.

    If one of them is stuck, the rank can then tell nobody where it is.
    """
    if torch.cuda.is_initialized():
        _stream(torch.device("cuda", torch.cuda.current_device()))


class Operands:
    """It is made on the script's thread, and used on the one that carries out the calls."""

    def __init__(self, tensors: Sequence[torch.Tensor], keeps_checksum: bool) -> None:
        self._kept = list(tensors)
        # Of all that has been read.
        self.checksum = hashlib.sha256() if keeps_checksum else None
        self._ready = {
            device: torch.get_device_module(device).current_stream(device).record_event()
            for device in {each.device for each in tensors if not each.is_cpu}
        }
        self._write_backs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def read(self, tensor: torch.Tensor) -> Bytes:
        return self._bytes(tensor, is_read=True, is_written=False)

    def write(self, tensor: torch.Tensor) -> Bytes:
        return self._bytes(tensor, is_read=False, is_written=True)

    def update(self, tensor: torch.Tensor) -> Bytes:
        return self._bytes(tensor, is_read=True, is_written=True)

    def _bytes(self, tensor: torch.Tensor, is_read: bool, is_written: bool) -> Bytes:
        is_dense = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        if not (tensor.is_cpu and is_dense):
            tensor = self._staged(tensor, is_read, is_written)
        data = _in_place(tensor)
        if self.checksum and is_read:
            self.checksum.update(data.data)
        return data

    def _staged(self, tensor: torch.Tensor, is_read: bool, is_written: bool) -> torch.Tensor:
        self._kept.append(copy := torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
        if is_read:
            self._copy(copy, tensor)
        if is_written:
            # Of elements that overlap, as after expand, only one can be written.
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            self._write_backs.append((tensor[once], copy[once]))
        return copy

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        # A tensor that was made in inference mode can be written only there.
        with (
            self.beside_the_script((source if target.is_cpu else target).device),
            torch.inference_mode(),
        ):
            target.copy_(source)

    @contextlib.contextmanager
    def beside_the_script(self, device: torch.device) -> Iterator[None]:
        """The block sees what the script had computed when it called, and waits for no more."""
        with torch.no_grad():
            if device.type == "cpu":
                yield
                return
            with torch.get_device_module(device).stream(stream := _stream(device)):
                stream.wait_event(self._ready[device])
                yield
                stream.synchronize()

    def write_back(self) -> None:
        for target, source in self._write_backs:
            self._copy(target, source)
