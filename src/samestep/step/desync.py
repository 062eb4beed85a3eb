"""Catches an edit of the weights on one process, before a sharded update half keeps it."""

import ctypes
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from samestep.parallel.flat import is_dense

_SAMPLED_BYTES = 64


class Signer:
    """What the processes compare in each step, for one list of parameters.

    Version counters tell of most edits, but not of those through `.data`. On a CPU a checksum
    of each parameter's first bytes finds those that touch the whole tensor.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._addresses: list[int] = []
        self._heads: list[Any] = []

    def sign(self, edited: bool) -> list[Any]:
        addresses = list(map(torch.Tensor.data_ptr, self._parameters))
        if addresses != self._addresses:
            self._addresses = addresses
            self._heads = [
                (ctypes.c_char * min(each.nbytes, _SAMPLED_BYTES)).from_address(address)
                for each, address in zip(self._parameters, addresses, strict=True)
                # A subclass that wraps other tensors has a size, and no address.
                if address and each.is_cpu and is_dense(each)
            ]
        return [edited, zlib.crc32(b"".join(self._heads))]


def is_possible(signs: Sequence[Sequence[Any]]) -> bool:
    return any(edited or checksum != signs[0][1] for edited, checksum in signs)
