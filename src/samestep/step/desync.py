"""Catches an edit of the weights on one process, before a sharded update half keeps it."""

import ctypes
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from samestep import _torch
from samestep.digests import word_sums
from samestep.parallel.flat import is_dense
from samestep.scalars import Scalar

_SAMPLED_BYTES = 64


class Sign(NamedTuple):
    """What the processes compare in each step."""

    # The parameters that were written since the last update, by their version counters.
    edited: list[int]
    # Those miss an edit through `.data`. On a CPU, a checksum of each parameter's first bytes
    # finds one that touches the whole tensor.
    checksum: int
    # On a GPU, where the checksums of the edited parameters are among the step's tensors.
    position: int | None


class DesyncCheck:
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._versions = [-1] * len(parameters)
        self._addresses: list[int] = []
        self._heads: list[Any] = []

    def note_update(self) -> None:
        self._versions = list(map(_torch.version, self._parameters))

    def sign(self, tensors: list[torch.Tensor], device: torch.device) -> Sign:
        pairs = zip(self._versions, map(_torch.version, self._parameters), strict=True)
        edited = [index for index, (before, now) in enumerate(pairs) if before != now]
        if device.type != "cpu":
            if edited:
                tensors.append(word_sums([self._parameters[each] for each in edited], device))
            return Sign(edited, 0, len(tensors) - 1 if edited else None)
        addresses = list(map(torch.Tensor.data_ptr, self._parameters))
        if addresses != self._addresses:
            self._addresses = addresses
            self._heads = [
                (ctypes.c_char * min(each.nbytes, _SAMPLED_BYTES)).from_address(address)
                for each, address in zip(self._parameters, addresses, strict=True)
                # A subclass that wraps other tensors has a size, and no address.
                if address and is_dense(each)
            ]
        return Sign(edited, zlib.crc32(b"".join(self._heads)), None)


def differs(signs: Sequence[Sign], tensors: Sequence[Sequence[torch.Tensor]]) -> Scalar:
    """Whether the weights differ, on the device; or else whether the host must look."""
    first = signs[0]
    if first.position is None or any(each.edited != first.edited for each in signs):
        return any(each.edited or each.checksum != first.checksum for each in signs)
    pairs = zip(signs, tensors, strict=True)
    sums = torch.stack([theirs[sign.position or 0] for sign, theirs in pairs])
    return (sums != sums[0]).any()
