"""safetensors files, laid out by hand.

The library's own writer would make a second copy of the tensors and hold the GIL meanwhile, so a
background save would stall training. It also needs all tensors at once.
"""

import contextlib
import json
import mmap
import struct
from collections.abc import Mapping

import torch

from samestep.base.codec import DTYPES

# By name, a tensor's first byte in the file and the one after its last.
Spans = dict[str, tuple[int, int]]


def header(tensors: Mapping[str, torch.Tensor], **metadata: str) -> tuple[bytes, Spans]:
    """The spans are in the order in which the tensors must follow."""
    offsets, size = {}, 0
    # The format allows no gaps, so wide types go first to keep every tensor aligned.
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        start, size = size, size + tensor.nbytes
        offsets[key] = start, size
    names = {**DTYPES, torch.complex64: "C64"}
    listing = {
        key: {"dtype": names[t.dtype], "shape": t.shape, "data_offsets": offsets[key]}
        for key, t in tensors.items()
    }
    text = json.dumps(
        {**listing, **({"__metadata__": metadata} if metadata else {})}, separators=(",", ":")
    ).encode()
    text += b" " * (-(len(text) + 8) % 64)
    head = struct.pack("<Q", len(text)) + text
    return head, {key: (len(head) + a, len(head) + b) for key, (a, b) in offsets.items()}


class Image:
    """A file in memory, which is kept for the next, since fresh pages are slow."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._size = 0
        self.spans: Spans = {}

    def lay_out(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Makes room for `tensors`, and returns the views into which the caller copies them."""
        head, self.spans = header(tensors)
        self._size = len(head) + sum(each.nbytes for each in tensors.values())
        if self._size > len(self._memory):
            self._memory = _allocate(self._size + (1 << 16))
        self._memory[: len(head)] = torch.frombuffer(bytearray(head), dtype=torch.uint8)
        return {
            key: self._memory[slice(*self.spans[key])].view(tensor.dtype).view(tensor.shape)
            for key, tensor in tensors.items()
        }

    def fill(self, tensors: Mapping[str, torch.Tensor]) -> "Image":
        for key, view in self.lay_out(tensors).items():
            view.copy_(tensors[key])
        return self

    def data(self) -> memoryview:
        return self._memory[: self._size].numpy().data


def _allocate(size: int) -> torch.Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages make the first copy several times as fast, where the system has them.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
