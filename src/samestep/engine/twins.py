"""Copies of a lane's part that behave as the part does, also on another process.

Strides can change a kernel's bits, and an edit in place reaches all views of the same memory.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from samestep.base import codec, compat
from samestep.base.nests import leaves


class PartLayout(NamedTuple):
    """A part, less its tensors' values, as JSON data."""

    packet: codec.Packet
    # For each tensor: the number of the memory that it lies in, its offset there, and its strides.
    places: list[tuple[int, int, list[int]]]
    requires_grad: list[bool]


def take_apart(part: Any, tensors: list[torch.Tensor]) -> PartLayout:
    """It appends copies of the part's tensors."""
    own: list[torch.Tensor] = []
    packet = codec.pack(part, "The part that an audit copies", own)._replace(first=len(tensors))
    tensors += (each.clone(memory_format=torch.contiguous_format) for each in own)
    sharers = defaultdict(list)
    for index, each in enumerate(own):
        sharers[compat.storage_id(each), each.dtype].append(index)
    places = [(index, 0, list(each.stride())) for index, each in enumerate(own)]
    for indices in sharers.values():
        end = -1
        for index in sorted(indices, key=lambda index: own[index].storage_offset()):
            offset = int((each := own[index]).storage_offset())
            if offset >= end:  # samples that are views of one dataset share nothing
                memory, start = index, offset
            places[index] = memory, offset - start, places[index][2]
            end = max(end, offset + _span(each.shape, each.stride()))
    return PartLayout(packet, places, [each.requires_grad for each in leaves(part)])


def put_together(form: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Any:
    (data, keys, first), places, requires_grad = form
    pairs = list(zip(places, tensors[first:], strict=False))
    sizes: dict[int, int] = defaultdict(int)
    for (memory, offset, strides), values in pairs:
        sizes[memory] = max(sizes[memory], offset + _span(values.shape, strides))
    memories = {index: pairs[index][1].new_empty(size) for index, size in sizes.items()}
    twins = {}
    for key, ((memory, offset, strides), values) in zip(keys, pairs, strict=True):
        twins[key] = memories[memory].as_strided(values.shape, strides, offset).detach()
        # Of elements that overlap, as after expand, only one can be written.
        once = tuple(slice(None if stride else 1) for stride in strides)
        twins[key][once].copy_(values[once])
    part = codec.decode(data, twins.__getitem__, None)
    for each, flag in zip(leaves(part), requires_grad, strict=True):
        each.requires_grad_(flag)
    return part


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    steps = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in steps)
