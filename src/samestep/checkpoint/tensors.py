"""A safetensors file, built in memory.

The safetensors library reads these files. Its writer would make a second copy of the tensors and
hold the GIL meanwhile, so a background save would stall training.
"""

import contextlib
import json
import mmap
import struct
from collections.abc import Mapping

import torch

from samestep.codec import DTYPES


class Image:
    """The bytes of one file. The memory is kept for the next, since fresh pages are slow."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._size = 0

    def lay_out(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Makes room for `tensors`, and returns the views into which the caller copies them."""
        entries, size = {}, 0
        # The format allows no gaps, so wide types go first to keep every tensor aligned.
        for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
            start, size = size, size + tensor.nbytes
            entries[key] = (start, size)
        header = json.dumps(
            {
                key: {"dtype": DTYPES[t.dtype], "shape": t.shape, "data_offsets": entries[key]}
                for key, t in tensors.items()
            },
            separators=(",", ":"),
        ).encode()
        header += b" " * (-(len(header) + 8) % 64)
        head = struct.pack("<Q", len(header)) + header
        self._size = len(head) + size
        if self._size > len(self._memory):
            self._memory = _allocate(self._size + (1 << 16))
        self._memory[: len(head)] = torch.frombuffer(bytearray(head), dtype=torch.uint8)
        body = self._memory[len(head) :]
        return {
            key: body[slice(*entries[key])].view(tensor.dtype).view(tensor.shape)
            for key, tensor in tensors.items()
        }

    def data(self) -> memoryview:
        return self._memory[: self._size].numpy().data


def _allocate(size: int) -> torch.Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages make the first copy several times as fast, where the system has them.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
