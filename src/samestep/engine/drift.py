"""Catches an edit of the weights on one process, before a sharded update half keeps it."""

import ctypes
import zlib
from collections.abc import Sequence
from typing import Any

import torch

_SAMPLED_BYTES = 64


def sign(parameters: Sequence[torch.Tensor], edited: bool) -> list[Any]:
    """What the processes compare in each step.

    Version counters tell of most edits, but not of those through `.data`. On a CPU a checksum
    of each parameter's first bytes finds those that touch the whole tensor.
    """
    heads = [
        ctypes.string_at(each.data_ptr(), min(each.nbytes, _SAMPLED_BYTES))
        for each in parameters
        if each.is_cpu and each.is_contiguous()
    ]
    return [edited, zlib.crc32(b"".join(heads))]


def is_possible(signs: Sequence[Sequence[Any]]) -> bool:
    return any(edited or checksum != signs[0][1] for edited, checksum in signs)
