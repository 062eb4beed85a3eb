"""Where each parameter lies in a flat buffer of bytes. Pure functions.

The buffer is cut into *slices* that depend on the parameters and the lane count alone. Processes
own whole slices, so the same kernels run on the same *pieces* of parameters whatever the process
count. A *bucket* is a run of slices that travel together, and has no effect on the bits.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch

_ALIGNMENT = 64
# On a CPU a slice stays in cache between its sum and its norm, and a process's share of a bucket
# between its update and its copy. On a GPU launches cost more, and NCCL wants large messages.
_CPU_SLICE_BYTES, _CPU_SHARE_BYTES = 1 << 19, 2 << 20
_GPU_BUCKET_BYTES, _GPU_LEAST_SLICE_BYTES = 32 << 20, 1 << 18


class Item(NamedTuple):
    """A parameter, and the dtype in which its gradients are summed."""

    numel: int
    dtype: torch.dtype
    sum_dtype: torch.dtype


class Piece(NamedTuple):
    """Elements `start` to `stop` of a parameter, which lie at byte `offset` of the buffer."""

    parameter: int
    start: int
    stop: int
    offset: int


class Slice(NamedTuple):
    start: int
    stop: int
    pieces: list[Piece]


class Bucket(NamedTuple):
    slices: list[Slice]
    dtype: torch.dtype
    sum_dtype: torch.dtype

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.slices[0].start : self.slices[-1].stop].view(self.sum_dtype)

    def elements(self, positions: range) -> range:
        """Where these slices lie in the bucket's view."""
        if not positions:
            return range(0)
        edges = self.slices[positions[0]].start, self.slices[positions[-1]].stop
        return range(*((edge - self.slices[0].start) // self.sum_dtype.itemsize for edge in edges))


def _round_up(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def arrange(items: Sequence[Item], lanes: int, max_bytes: int) -> tuple[list[int], list[Slice]]:
    """Each parameter's offset, and the slices, which tile the buffer and have one dtype each."""
    total = sum(_round_up(item.numel * item.sum_dtype.itemsize) for item in items)
    count = lanes * max(1, -(-total // (lanes * max_bytes)))
    length = _round_up(-(-total // count))
    dtypes = list(dict.fromkeys(item.dtype for item in items))

    offsets = [0] * len(items)
    slices: list[Slice] = []
    offset, dtype = 0, None
    for index in sorted(range(len(items)), key=lambda index: dtypes.index(items[index].dtype)):
        item, start, itemsize = items[index], 0, items[index].sum_dtype.itemsize
        offsets[index] = offset
        while start < item.numel:
            if offset % length == 0 or item.dtype != dtype:
                slices.append(Slice(offset, offset, []))
                dtype = item.dtype
            stop = min(item.numel, start + (length - offset % length) // itemsize)
            slices[-1].pieces.append(Piece(index, start, stop, offset))
            offset += _round_up((stop - start) * itemsize)
            slices[-1] = slices[-1]._replace(stop=offset)
            start = stop
    return offsets, slices


def plan(
    items: Sequence[Item], lanes: int, processes: int, on_cpu: bool
) -> tuple[list[int], list[Bucket]]:
    """Each parameter's offset, and the buckets. A full one has as many slices for each process."""
    slice_bytes, share_bytes = _CPU_SLICE_BYTES, _CPU_SHARE_BYTES
    if not on_cpu:
        slice_bytes = max(_GPU_BUCKET_BYTES // lanes, _GPU_LEAST_SLICE_BYTES)
        # Alone there is nothing to overlap, and a large bucket is updated in few launches.
        share_bytes = _GPU_BUCKET_BYTES // processes if processes > 1 else 8 * _GPU_BUCKET_BYTES
    offsets, slices = arrange(items, lanes, slice_bytes)
    count = processes * max(1, share_bytes // slice_bytes)
    buckets = []
    for dtypes, members in groupby(slices, lambda each: items[each.pieces[0].parameter][1:]):
        alike = list(members)
        buckets += [Bucket(alike[i : i + count], *dtypes) for i in range(0, len(alike), count)]
    return offsets, buckets
