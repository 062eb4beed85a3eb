"""What a step hashes for the trace. The hashes travel in the all-gather that ends the lanes."""

import bisect
import marshal
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from samestep.base import compat
from samestep.base.digests import is_dense
from samestep.comm.communicator import Communicator
from samestep.engine.agreement import plain_setting
from samestep.parallel.sharded.shards import shard_of
from samestep.trace import hashes, rows
from samestep.trace.rows import Row

# The weights are cut into blocks of so many elements. A call hashes about so many blocks and
# elements, from all over the model, and the next call others.
_BLOCK, _MOST_BLOCKS, _MOST_ELEMENTS = 1 << 14, 32, 1 << 17
Sent = Sequence[Sequence[torch.Tensor]]
_Span = tuple[torch.Tensor, int, int]


class WeightSample:
    """Each process hashes a share of the weights. The sum is the same however they are shared."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = [
            each
            for each in parameters
            if shard_of(each) or (compat.is_plain(each) and is_dense(each) and each.itemsize > 1)
        ]
        sizes = [each.numel() for each in self._parameters]
        self._firsts = [0, *accumulate(-(-size // _BLOCK) for size in sizes)]
        self._turns = math.ceil(max(self._firsts[-1] / _MOST_BLOCKS, sum(sizes) / _MOST_ELEMENTS))
        # Every call hashes the same memory of a small model, for as long as it stays in its place.
        self._repeats = self._turns == 1 and not any(map(shard_of, parameters))
        self._addresses: list[int] | None = None
        self._bits: list[Any] = []

    def share(self, call: int, comm: Communicator) -> hashes.Hash:
        addresses = [*map(compat.data_address, self._parameters)] if self._repeats else None
        if addresses is None or addresses != self._addresses:
            bits = [hashes.bits_of(*each) for each in self._spans(call, comm)]
            self._addresses, self._bits = addresses, bits if self._repeats else []
        return hashes.of_bits(self._bits if self._repeats else bits, comm.device)

    def _spans(self, call: int, comm: Communicator) -> Iterator[_Span]:
        turns = self._turns or 1
        for number, block in enumerate(range(call % turns, self._firsts[-1], turns)):
            index = bisect.bisect(self._firsts, block) - 1
            parameter, start = self._parameters[index], (block - self._firsts[index]) * _BLOCK
            if shard := shard_of(parameter):
                for run, values in zip(shard.cut[comm.rank], shard.runs, strict=True):
                    first, last = max(start, run.start), min(start + _BLOCK, run.stop)
                    if first < last:
                        yield values, first - run.start, last - run.start
            elif number % comm.size == comm.rank:
                yield parameter, start, min(start + _BLOCK, parameter.numel())


def weights_of(shares: Sequence[hashes.Entry], sent: Sent) -> str:
    return rows.short(sum(map(hashes.read, shares, sent)) % 2**64)


class StepSettings:
    """The hyper-parameters, as they are when a step begins."""

    def __init__(self, optimizers: Iterable[Optimizer], clip: float | None) -> None:
        groups = [group for each in optimizers for group in each.param_groups]
        self._clip = plain_setting(clip)
        self._groups = [{k: plain_setting(v) for k, v in sorted(each.items())} for each in groups]

    def hash(self) -> str:
        return f"{zlib.crc32(marshal.dumps((self._clip, self._groups), 2)):08x}"

    def by_name(self) -> dict[str, Any]:
        found = {"clip": self._clip}
        for index, group in enumerate(self._groups[:8]):
            where = f" of group {index}" * (len(self._groups) > 1)
            found |= {f"{key}{where}": value for key, value in group.items() if key != "params"}
        return found


class Evidence(NamedTuple):
    """It becomes a row once the tensors that it refers to are on the host."""

    call: int
    step: int
    settings: StepSettings
    # By rank; and in the lanes' order, each with its process's rank.
    weights: Sequence[hashes.Entry]
    data: Sequence[tuple[int, hashes.Entry]]

    def row(self, sent: Sent, losses: list[Any], gradient: int, norm: float) -> Row:
        data = [hashes.read(entry, sent[rank]) for rank, entry in self.data]
        # A NaN has many forms, and which one comes out may depend on the kernel's width.
        summed = rows.short(gradient % 2**64 if math.isfinite(norm) else None)
        hashed = weights_of(self.weights, sent), self.settings.hash()
        return Row(
            self.call, self.step, *hashed, rows.of_lanes(data), rows.of_lanes(losses), summed
        )
