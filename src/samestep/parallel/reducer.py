"""The gradient of the whole batch: every lane's, summed in one tree, each process doing a share."""

import math
import time
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from samestep import partition
from samestep.comm import Communicator, Route
from samestep.comm.alone import Alone
from samestep.parallel import flat, layout, sparse
from samestep.parallel import topology as tree
from samestep.parallel.accumulator import Accumulator
from samestep.parallel.early import EarlySender, Trial
from samestep.stopwatch import Stopwatch

# On a CPU a segment stays in cache between its sum and its norm; on a GPU launches cost more.
_SEGMENT_BYTES = {"cpu": 1 << 19, "cuda": 1 << 26}
# Two processes send the same bytes whether they swap halves twice or wholes once. Up to this size
# the rounds saved are worth more than sharing the update.
_MIRROR_BYTES = {"network": 16 << 20, "shared": 1 << 19}


def signature(parameters: Sequence[torch.Tensor]) -> list[Any]:
    """What a `Total` relies on. The layout has to be made anew when this changes."""
    return [(id(p), p.shape, p.stride(), p.dtype) for p in parameters]


def _is_mirrored(transport: Communicator, lanes: int, size: int) -> bool:
    if transport.size != 2 or not 0 < size <= _MIRROR_BYTES.get(transport.name, 0):
        return False
    # Shared rows have two readers, so there is no room for partial sums.
    return transport.name == "network" or len(tree.plan(lanes, transport.hosts, 0).merges) == 1


class Total:
    """A step is `begin`, `local`, `payload`, a meeting, `sum`, and `assemble` or a sharded update."""

    def __init__(
        self,
        parameters: list[torch.Tensor],
        lanes: int,
        transport: Communicator,
        device: torch.device,
        stopwatch: Stopwatch,
    ) -> None:
        self.stopwatch = stopwatch
        self.parameters = parameters
        self.signature = signature(parameters)
        self.name = f"{zlib.crc32(repr([each[1:] for each in self.signature]).encode()):08x}"
        self.device = device
        self.unused: set[int] = set()
        self.has_sparse = False
        self._everyone = transport
        items = [layout.Item(p.numel(), p.itemsize, p.dtype) for p in parameters]
        offsets, segments = layout.arrange(items, lanes, _SEGMENT_BYTES[device.type])
        size = segments[-1].stop if segments else 0
        pair = _is_mirrored(transport, lanes, size)
        # Where every process gets the whole sum, each goes on from there as if it were alone.
        self.transport = Alone() if pair or transport.all_reduce else transport
        owned = layout.deal(segments, self.transport.size)
        self.segments = owned[self.transport.rank]
        self.pieces = [[piece for each in mine for piece in each.pieces] for mine in owned]

        carrier = self.transport if transport.all_reduce else transport
        sent = owned * 2 if pair else owned
        self._plan = plan = tree.plan(lanes, carrier.hosts, carrier.rank)
        buckets = [[range(each.start, each.stop) for each in mine] for mine in sent]
        route = Route(size, list(map(len, plan.blocks)), buckets, plan.heads)
        self.channel = channel = carrier.channel(route, device)
        blocks = plan.blocks[carrier.rank]
        if transport.all_reduce:
            blocks = [partition.share(lanes, transport.size, transport.rank)]
        self.local = Accumulator(parameters, offsets, blocks, channel.rows)
        self._early, self._trial, self._began = None, Trial(), 0.0
        if channel.sends_early:
            elsewhere = {owner: sent[owner] for owner in channel.carried}
            self._early = EarlySender(parameters, elsewhere, self.local, channel)

        def numbers(data: torch.Tensor, segment: layout.Segment) -> torch.Tensor:
            return data.view(parameters[segment.pieces[0].parameter].dtype.to_real())

        def typed(inbox: list[list[torch.Tensor]], owner: int) -> list[list[torch.Tensor]]:
            pairs = zip(inbox, sent[owner], strict=True)
            return [[numbers(term, segment) for term in terms] for terms, segment in pairs]

        result = channel.results[self.transport.rank]
        self._terms = typed(channel.inbox, carrier.rank)
        self._sums = [numbers(result[each.start : each.stop], each) for each in self.segments]
        self._carried = [each for o, inbox in channel.carried.items() for each in typed(inbox, o)]
        runs = layout.runs(segments, items) if transport.all_reduce else []
        self._reduced = [numbers(channel.rows[0][run.start : run.stop], run) for run in runs]
        self._squares: list[torch.Tensor] = []
        self._norm: float | None = None
        self.results = [
            [flat.piece_view(row, piece, parameters[piece.parameter].dtype) for piece in pieces]
            for row, pieces in zip(channel.results, self.pieces, strict=False)
        ]

    def begin(self) -> EarlySender | None:
        """Starts a step, and returns what sends its gradients during the backward pass."""
        self.local.begin()
        if not self._early:
            return None
        self._began = time.perf_counter()
        return self._early if self._trial.says_early else None

    def payload(self) -> list[Any]:
        """What the others must know once this process's lanes are done."""
        return [self.local.finish(), bool(self.local.sparse)]

    def sum(self, notes: Sequence[Sequence[Any]]) -> None:
        """Sums this process's segments, given every process's note."""
        self.unused = set(notes[0][0]).intersection(*(payload[0] for payload in notes[1:]))
        self.has_sparse = any(payload[1] for payload in notes)
        for terms in self._carried:
            for left, right in self._plan.host_merges:
                terms[left].add_(terms[right])
        met = time.perf_counter()
        self.channel.collect()
        if self._early:
            self._trial.observe(met - self._began, time.perf_counter() - met)
        if all_reduce := self._everyone.all_reduce:
            for run in self._reduced:
                all_reduce(run)
        merges = self._plan.merges
        self._squares = []
        for terms, total in zip(self._terms, self._sums, strict=True):
            for left, right in merges[:-1]:
                terms[left].add_(terms[right])
            if merges:
                torch.add(terms[0], terms[merges[-1][1]], out=total)
            wide = total if total.itemsize >= 4 else total.float()
            self._squares.append(torch.dot(wide, wide))
        self.channel.summed()

    def drop(self) -> None:
        """Every process calls this in place of `sum`, since some may have begun to send."""
        self._squares = []
        self.channel.collect()

    def squares(self) -> torch.Tensor:
        """The squared norm of each segment that this process has summed."""
        each = [square.double() for square in self._squares]
        return torch.stack(each) if each else torch.zeros(0, dtype=torch.double, device="cpu")

    def take_squares(self, by_rank: list[torch.Tensor]) -> None:
        """Given every process's `squares`, `norm` needs no meeting and no wait for a GPU."""
        counted = by_rank if self.transport is self._everyone else by_rank[:1]
        self._norm = _root(square for each in counted for square in each.tolist())

    def norm(self, assembled: Sequence[torch.Tensor | None] | None = None) -> float:
        """Every process calls this after `sum`, with the gradients if it has assembled them."""
        if self._norm is not None and not self.has_sparse:
            return self._norm
        if assembled is not None:
            return norm_of(assembled)
        squares = [each.item() for each in self._squares]
        if self.transport.size > 1:
            messages = self.transport.all_gather("the gradient's norm", squares)
            squares = [square for message in messages for square in message.payload]
        return _root(squares)

    def scale(self, factor: float) -> None:
        if factor != 1.0 and self._sums:
            torch._foreach_mul_(self._sums, factor)

    def assemble(self) -> list[torch.Tensor | None]:
        """Every process calls this after `sum`, and gets new tensors with the whole gradient."""
        gradients = [
            None if index in self.unused else torch.empty_like(parameter)
            for index, parameter in enumerate(self.parameters)
        ]
        if self.transport.size > 1:
            self.channel.publish()
        for pieces, results in zip(self.pieces, self.results, strict=True):
            for piece, result in zip(pieces, results, strict=True):
                if (gradient := gradients[piece.parameter]) is not None:
                    flat.memory_of(gradient)[piece.start : piece.stop].copy_(result)
        self.channel.release()
        if self.has_sparse:
            sums = sparse.sums(self._everyone, self.parameters, self.local.sparse)
            for index, summed in sums.items():
                dense = gradients[index]
                gradients[index] = summed if dense is None else dense.add_(summed)
        return gradients


def _root(squares: Iterable[float]) -> float:
    # Sorted, since the order in which they arrive depends on who owns which segment.
    return math.sqrt(sum(sorted(squares)))


def norm_of(gradients: Sequence[torch.Tensor | None]) -> float:
    """The norm of assembled gradients."""
    dense = [each.values() if each.is_sparse else each for each in gradients if each is not None]
    wide = [each if each.itemsize >= 4 else each.float() for each in dense]
    if not wide:
        return 0.0
    return math.hypot(
        *torch.stack(
            [each.to(wide[0].device, torch.double) for each in torch._foreach_norm(wide)]
        ).tolist()
    )
