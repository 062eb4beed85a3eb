"""Catches an edit of the weights on one process, before a sharded update half keeps it."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from samestep.base import compat
from samestep.base.digests import Heads
from samestep.base.scalars import Scalar
from samestep.parallel.sharded.shards import shard_of, signs_of


class Sign(NamedTuple):
    """What the processes compare in each step."""

    # The parameters that were written since the last update, by their version counters.
    edited: list[int]
    # On a CPU, that of the parameters' `Heads`.
    checksum: int
    # On a GPU, where the checksums of the edited parameters are among the step's tensors.
    position: int | None


class DesyncCheck:
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._versions = [-1] * len(parameters)
        self._heads, self._whole = Heads(), [each for each in parameters if not shard_of(each)]

    def note_update(self) -> None:
        self._versions = list(map(compat.version, self._parameters))

    def sign(self, tensors: list[torch.Tensor], device: torch.device) -> Sign:
        before, now = self._versions, list(map(compat.version, self._parameters))
        edited = [] if before == now else [i for i, each in enumerate(now) if each != before[i]]
        if device.type != "cpu":
            if edited:
                tensors.append(signs_of([self._parameters[each] for each in edited], device))
            return Sign(edited, 0, len(tensors) - 1 if edited else None)
        return Sign(edited, zlib.crc32(b"".join(self._heads.read(self._whole))), None)


def differs(signs: Sequence[Sign], sent: Sequence[Sequence[torch.Tensor]]) -> Scalar:
    """Whether the weights differ, on the device; or else whether the host must look."""
    edited, checksums, positions = zip(*signs, strict=True)
    if positions[0] is None or edited.count(edited[0]) < len(signs):
        return any(edited) or len(set(checksums)) > 1
    return tensors_differ(positions, sent)


def tensors_differ(positions: Sequence[int], sent: Sequence[Sequence[torch.Tensor]]) -> Scalar:
    sums = torch.stack([theirs[at] for at, theirs in zip(positions, sent, strict=True)])
    return (sums != sums[0]).any()
