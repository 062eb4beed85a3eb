"""The gradient of the whole batch: every lane's, summed in one tree, each process doing a share."""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from samestep.base import compat, scalars
from samestep.base.scalars import Scalar
from samestep.comm.communicator import Communicator
from samestep.comm.membership import Membership
from samestep.comm.wire import Message
from samestep.parallel import flat, layout
from samestep.parallel.accumulator import Accumulator
from samestep.parallel.exchange import Exchange
from samestep.parallel.flat import wide
from samestep.trace import hashes

Gradients = list[torch.Tensor | None]

# Small gradients are added together in one launch, once they come to this size.
_CPU_HELD_BYTES, _GPU_HELD_BYTES = 1 << 19, 4 << 20


class GradientReport(NamedTuple):
    """What the others must know of a process's gradients. Parameters go by their position."""

    # No hosted lane had a dense gradient for these; and some lane had more than one for these.
    unused: list[int]
    repeated: list[int]
    has_sparse: bool
    # In the first step: the buckets in the order in which they became complete.
    bucket_order: list[int] | None


def signature(parameters: Sequence[torch.Tensor]) -> list[Any]:
    """What a reducer relies on. It has to be made anew when this changes."""
    return [(id(p), p.shape, p.stride(), p.dtype, p.device) for p in parameters]


class ReducerBase(ABC):
    """A step is `begin`, each lane's `add` and `end_lane`, `flush`, an all-gather and `finish`."""

    # After `finish`: the parameters that have no dense gradient, and whether any has a sparse one.
    unused: set[int]
    has_sparse: bool
    # If it `is_hashed`, `finish` leaves a hash of the whole sum too.
    is_hashed = False
    hash: Scalar = 0

    def __init__(
        self,
        parameters: list[torch.Tensor],
        membership: Membership,
        comm: Communicator,
        compresses: bool,
    ) -> None:
        """If it `compresses`, each lane's gradient and each node of the tree is rounded to bf16."""
        self.parameters, self.comm, self.lanes = parameters, comm, (lanes := membership.lanes)
        # As it is now: optimizer state that was cut by it must be found after it is replaced.
        self.membership = copy.copy(membership)
        self.compresses = compresses and lanes > 1
        self.signature = signature(parameters)
        self.name = f"{zlib.crc32(repr([each[1:4] for each in self.signature]).encode()):08x}"
        self.positions = {id(parameter): index for index, parameter in enumerate(parameters)}
        self.spans_devices = any(each.device != comm.device for each in parameters)
        # With one lane nothing is summed, and a wider buffer would only cost memory.
        self.items = [
            layout.Item(
                p.numel(), p.dtype, flat.sum_dtype(p.dtype, compresses) if lanes > 1 else p.dtype
            )
            for p in parameters
        ]
        self._on_cpu = comm.device.type == "cpu"
        self._offsets, self.buckets = layout.plan(self.items, lanes, comm.size, self._on_cpu)

    @abstractmethod
    def owned(self, bucket: layout.Bucket, rank: int) -> range:
        """The positions of the slices that process `rank` sums and updates."""

    def pieces(self, bucket: layout.Bucket, rank: int | None) -> list[layout.Piece]:
        """Those of process `rank`, or all."""
        positions = range(len(bucket.slices)) if rank is None else self.owned(bucket, rank)
        return [each for position in positions for each in bucket.slices[position].pieces]

    def pieces_of(self, rank: int | None) -> list[layout.Piece]:
        return [each for bucket in self.buckets for each in self.pieces(bucket, rank)]

    def _measure(self, slices: list[torch.Tensor]) -> Any:
        """The squared norms of some of this process's slices, which are hashed while in cache."""
        squares = squares_of(slices, self.comm.device)
        if self.is_hashed:
            self._words += hashes.word_sums(slices)
        return squares

    def _total_of(self, squares: Any, is_spread: bool = True) -> Scalar:
        """Every process calls this with its own slices' squared norms."""
        if self._on_cpu:
            mine = Message("", (squares, sum(self._words)), ())
        else:
            words = [torch.stack(self._words).sum()] if self._words else []
            mine = Message("", None, [squares, *words])
        messages = self.comm.all_gather("the gradient's norm", *mine[1:]) if is_spread else [mine]
        if self._on_cpu:
            self.hash = sum(each.payload[1] for each in messages)
            return scalars.sorted_sum([e for each in messages for e in each.payload[0]])
        if self.is_hashed:
            self.hash = torch.stack([e for each in messages for e in each.tensors[1:]]).sum()
        return scalars.sorted_sum(torch.cat([each.tensors[0] for each in messages]))

    def begin(self) -> None:
        self._words: list[Any] = []
        # By lane and parameter, the sum of all gradients after the first.
        self._repeats: dict[tuple[int, int], torch.Tensor] = {}

    def _add_repeat(self, lane: int, index: int, gradient: torch.Tensor) -> None:
        earlier = self._repeats.get((lane, index))
        self._repeats[lane, index] = gradient if earlier is None else flat.wide(earlier) + gradient

    @abstractmethod
    def add(self, lane: int, index: int, gradient: torch.Tensor) -> None: ...

    @abstractmethod
    def end_lane(self, lane: int) -> None: ...

    @abstractmethod
    def flush(self) -> GradientReport: ...

    @abstractmethod
    def abandon(self) -> None:
        """After an error."""

    @abstractmethod
    def finish(self, reports: Sequence[GradientReport]) -> Scalar:
        """Every process calls this. It returns the squared norm of the whole sum."""

    @abstractmethod
    def gradients(self, factor: Scalar) -> Gradients:
        """Every process calls this after `finish`, and gets the whole sum times `factor`."""


class Reducer(ReducerBase):
    """Each process adds up its own lanes in flat buffers, which then leave bucket by bucket."""

    def __init__(
        self,
        parameters: list[torch.Tensor],
        membership: Membership,
        comm: Communicator,
        compresses: bool = False,
    ) -> None:
        super().__init__(parameters, membership, comm, compresses)
        self._most_held_bytes = _CPU_HELD_BYTES if self._on_cpu else _GPU_HELD_BYTES
        self.exchange = exchange = Exchange(comm, self.membership, self.buckets, self.compresses)

        def views(buffer: torch.Tensor) -> list[torch.Tensor]:
            return flat.shaped_views(buffer, self._offsets, parameters, self.items)

        self._accumulator = Accumulator(exchange.blocks, exchange.buffers, views)
        self._results = views(exchange.result)
        self._buckets_of: list[list[int]] = [[] for _ in parameters]
        self._sizes: list[int] = []
        # For each bucket, the sums of this process's slices, as real numbers.
        self._slices: list[list[torch.Tensor]] = []
        for number, bucket in enumerate(self.buckets):
            inside = {piece.parameter for each in bucket.slices for piece in each.pieces}
            self._sizes.append(len(inside))
            for index in inside:
                self._buckets_of[index].append(number)
            owned = [bucket.slices[each] for each in exchange.owned(bucket, comm.rank)]
            data = [exchange.result[each.start : each.stop] for each in owned]
            self._slices.append([each.view(bucket.sum_dtype.to_real()) for each in data])
        # Backward mostly reaches the last parameters first. The first step shows the true order.
        self._order, self._knows_order = list(reversed(range(len(self.buckets)))), False
        self._second: Reducer | None = None
        self._abandoned = False

    def owned(self, bucket: layout.Bucket, rank: int) -> range:
        return self.exchange.owned(bucket, rank)

    def begin(self) -> None:
        if self._abandoned:
            self.exchange.join()
            self.comm.all_gather("a step")  # a slower process may still write to shared buffers
            self._abandoned = False
        super().begin()
        self._accumulator.begin()
        self._missing, self._started = list(self._sizes), 0
        self._complete: list[int] = []
        hosted, everything = self._accumulator.hosted, range(len(self.parameters))
        # By lane: the parameters that have had no gradient, and the gradients not yet added.
        self._absent = {lane: set(everything) for lane in hosted}
        self._held: dict[int, dict[int, torch.Tensor | None]] = {lane: {} for lane in hosted}
        self._held_bytes = 0
        self._sparse: list[SparseTerm] = []
        self._whole: Gradients | None = None

    def add(self, lane: int, index: int, gradient: torch.Tensor) -> None:
        if gradient.is_sparse:
            self._sparse.append(SparseTerm(lane, index, gradient))
        elif index in self._absent[lane]:
            self._absent[lane].remove(index)
            moved = gradient.to(self.comm.device) if self.spans_devices else gradient
            self._held[lane][index] = moved
            self._held_bytes += gradient.nbytes
            if self._held_bytes >= self._most_held_bytes:
                self._accumulate(lane)
        else:
            self._add_repeat(lane, index, gradient)

    def _accumulate(self, lane: int) -> None:
        complete = self._accumulator.add(lane, self._held[lane])
        self._held[lane], self._held_bytes = {}, 0
        if self.exchange.sends:
            for bucket in (bucket for index in complete for bucket in self._buckets_of[index]):
                self._missing[bucket] -= 1
                if not self._missing[bucket]:
                    self._complete.append(bucket)
            self._start_complete_buckets()

    def _start_complete_buckets(self) -> None:
        while self._started < len(self._order) and not self._missing[self._order[self._started]]:
            self.exchange.start(self._order[self._started])
            self._started += 1

    def end_lane(self, lane: int) -> None:
        self._held[lane].update(dict.fromkeys(self._absent[lane]))
        self._accumulate(lane)
        del self._held[lane]

    def flush(self) -> GradientReport:
        """Fills in for the lanes that had no samples. After this, every bucket is on its way."""
        for lane in list(self._held):
            self.end_lane(lane)
        return GradientReport(
            sorted(set.intersection(*self._absent.values())),
            sorted({index for _, index in self._repeats}),
            bool(self._sparse),
            self._complete if self.exchange.sends and not self._knows_order else None,
        )

    def abandon(self) -> None:
        """The other processes may have started any bucket, so all are started."""
        if self.exchange.sends and not self._abandoned:
            self._abandoned, self._missing = True, [0] * len(self.buckets)
            self.comm.abandoned_steps += 1
            self._start_complete_buckets()

    def finish(self, reports: Sequence[GradientReport]) -> Scalar:
        unused, repeats, has_sparse, orders = zip(*reports, strict=True)
        self.unused, self.has_sparse = set(unused[0]).intersection(*unused), any(has_sparse)
        if orders[0] is not None:
            self._order, self._knows_order = orders[0], True
        repeated = sorted(set().union(*repeats))
        self.exchange.join()
        squares: Any = []
        for number, slices in enumerate(self._slices):
            self.exchange.finish(number)
            if self._on_cpu and not (repeated or self.has_sparse):
                squares += self._measure(slices)
        self.exchange.summed()
        if repeated:
            self._sum_repeats(repeated)
        if self.has_sparse:
            self._whole = add_sparse(self._sums(), self._sparse, self.parameters, self.comm)
            if self.is_hashed:
                self.hash = hashes.of_nest(self._whole).wait()
            return squared_norm(self._whole, self.comm.device)
        if repeated or not self._on_cpu:
            squares = self._measure([*chain(*self._slices)])
        total = self._total_of(squares, self.exchange.is_sharded)
        if self.membership.is_mirrored:  # after the commit, no process may need another
            self.exchange.all_gather_sums()
        return total

    def _sum_repeats(self, indices: list[int]) -> None:
        """A reentrant function may give a parameter more gradient after its bucket has left.

        That is summed by a second reducer, which is the same on any number of processes.
        """
        parameters = [self.parameters[index] for index in indices]
        if self._second is None or self._second.signature != signature(parameters):
            self._second = Reducer(parameters, self.membership, self.comm, self.compresses)
        second = self._second
        second.begin()
        while self._repeats:
            (lane, index), gradient = self._repeats.popitem()
            second.add(lane, second.positions[id(self.parameters[index])], gradient)
        second.finish(self.comm.payloads("repeated gradients", second.flush()))
        sums = dict(zip(indices, second._sums(), strict=True))
        for piece in self.pieces_of(self.comm.rank):
            if (total := sums.get(piece.parameter)) is not None:
                self.result_of(piece).add_(flat.piece_of(total, piece).to(self.comm.device))

    def result_of(self, piece: layout.Piece) -> torch.Tensor:
        return flat.piece_of(self._results[piece.parameter], piece)

    def gradients(self, factor: Scalar) -> Gradients:
        if self._whole is None:
            return self._assemble(factor, [each.dtype for each in self.parameters])
        whole, self._whole = self._whole, None
        return [
            None if each is None else each.mul_(scalars.on(each, factor)).to(parameter.dtype)
            for each, parameter in zip(whole, self.parameters, strict=True)
        ]

    def _sums(self) -> Gradients:
        return self._assemble(1.0, [flat.sum_dtype(each.dtype) for each in self.parameters])

    def _assemble(self, factor: Scalar, dtypes: list[torch.dtype]) -> Gradients:
        self.exchange.all_gather_sums()
        gradients: Gradients = [None] * len(self.parameters)
        for index, parameter in enumerate(self.parameters):
            if index not in self.unused:
                total = self._results[index]
                scaled = torch.empty_like(parameter, dtype=dtypes[index], device=total.device)
                flat.scale(total, factor, scaled)
                gradients[index] = scaled.to(parameter.device)
        self.exchange.release()
        return gradients


def squares_of(tensors: list[torch.Tensor], device: torch.device) -> list[float] | torch.Tensor:
    """Each flat tensor's squared norm. On a GPU they stay there."""
    if device.type == "cpu":
        return [torch.dot(each, each).item() for each in map(flat.wide, tensors)]
    if not tensors:
        return torch.zeros(0, dtype=torch.double, device=device)
    return torch.stack(compat.foreach_norm(list(map(flat.wide, tensors)))).double().square()


def squared_norm(gradients: Gradients, device: torch.device) -> Scalar:
    present = [each for each in gradients if each is not None]
    dense = [each.coalesce().values() if each.is_sparse else each for each in present]
    flats = [flat.as_real(each).reshape(-1).to(device) for each in dense]
    return scalars.sorted_sum(squares_of(flats, device))


# Sparse gradients travel lane by lane, and every process adds them in lane order.


class SparseTerm(NamedTuple):
    lane: int
    parameter: int
    gradient: torch.Tensor


def add_sparse(
    gradients: list[torch.Tensor | None],
    hosted: list[SparseTerm],
    parameters: Sequence[torch.Tensor],
    comm: Communicator,
) -> list[torch.Tensor | None]:
    """Every process calls this with the dense sums, and its own lanes' sparse gradients."""
    hosted = sorted(hosted, key=lambda term: term.lane)
    mine = [wide(term.gradient).coalesce() for term in hosted]
    tensors = [part for each in mine for part in (each.indices(), each.values())]
    found: dict[int, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for message in comm.all_gather("sparse gradients", [t.parameter for t in hosted], tensors):
        arrived = iter(message.tensors)
        for index in message.payload:
            for parts in found.setdefault(index, ([], [])):
                parts.append(next(arrived).to(parameters[index].device))
    for index, (indices, values) in found.items():
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), parameters[index].shape, check_invariants=True
        ).coalesce()
        dense = gradients[index]
        gradients[index] = total if dense is None else dense.add_(total)
    return gradients
