"""The gradient of a run with sharded weights. No process holds more than its own slices of it.

Each lane's gradient goes to the slices' owners, who add it to the tree. On its way to another host
it is first added to its neighbours'. The slices and the tree are those of `Reducer`, and so are
the bits.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from samestep.base.errors import SamestepError
from samestep.base.partition import TreeSum
from samestep.base.scalars import Scalar
from samestep.comm.membership import Membership
from samestep.parallel import flat, layout
from samestep.parallel.reducer import GradientReport, Gradients, ReducerBase
from samestep.parallel.sharded import mirrors, moves
from samestep.parallel.sharded.gatherer import Gatherer
from samestep.parallel.sharded.moves import Cut, Tensors
from samestep.parallel.sharded.shards import shard_of

# Gradients leave when the next unit is gathered, or once they come to this size.
_HELD_BYTES = 64 << 20


class _Offer(NamedTuple):
    parameter: int
    lane: int
    # The sum of the lane's gradients after its first, as from a reentrant function.
    is_repeat: bool
    # An offer of nothing lets the tree close over the lane.
    has_values: bool


# None stands for the lanes that have no gradient.
_Tree = TreeSum[torch.Tensor | None]


def _join(left: torch.Tensor | None, right: torch.Tensor | None) -> torch.Tensor | None:
    return right if left is None else left if right is None else left.add_(right)


def _by_block(
    offers: Iterable[tuple[_Offer, torch.Tensor | None]], lanes: int
) -> dict[tuple[bool, range], torch.Tensor | None]:
    """The terms, added as far as the tree allows; by `is_repeat` and block."""
    trees = {False: _Tree(lanes, _join), True: _Tree(lanes, _join)}
    for offer, term in offers:
        trees[offer.is_repeat].add(range(offer.lane, offer.lane + 1), term)
    return {(k, block): total for k, tree in trees.items() for block, total in tree.sums().items()}


def _total(tree: _Tree, lanes: int) -> torch.Tensor:
    """Some lane must have had a term."""
    for lane in sorted(set(range(lanes)).difference(*tree.sums())):
        tree.add(range(lane, lane + 1), None)
    (total,) = tree.sums().values()
    assert total is not None
    return total


class ShardedReducer(ReducerBase):
    """It also takes the run's ordinary parameters, since the lanes are dealt out in turns."""

    has_sparse = False

    def __init__(
        self,
        parameters: list[torch.Tensor],
        membership: Membership,
        gatherer: Gatherer,
        compresses: bool,
    ) -> None:
        super().__init__(parameters, membership, comm := gatherer.comm, compresses)
        self._gatherer, self.shards = gatherer, list(map(shard_of, parameters))
        self._likes = [torch.empty_like(each, device="meta") for each in parameters]
        self._nothing = [torch.empty(0, dtype=e.sum_dtype, device=comm.device) for e in self.items]
        self.cuts: list[Cut] = [[[] for _ in range(comm.size)] for _ in parameters]
        for rank in range(comm.size):
            for index, start, stop, _ in self.pieces_of(rank):
                runs = self.cuts[index][rank]
                runs.append(
                    range(runs.pop().start if runs and runs[-1].stop == start else start, stop)
                )
        # By parameter, this process's runs of the sum. One that no lane has used isn't here.
        self.sums: dict[int, Tensors] = {}
        # By rank, the others' pieces whose sums it gets too; and those that this process has got.
        self.mirrored: list[list[layout.Piece]] = [[] for _ in range(comm.size)]
        self._mirrored_sums: dict[layout.Piece, torch.Tensor] = {}
        if membership.is_mirrored:
            self._owned = [self.pieces_of(rank) for rank in range(comm.size)]
            self._find_mirrored()

    def _find_mirrored(self) -> None:
        """Every process updates all of a parameter that isn't sharded."""
        spread = [[e for e in some if self.shards[e.parameter]] for some in self._owned]
        whole = [[e for e in some if not self.shards[e.parameter]] for some in self._owned]
        self.mirrored = mirrors.mirrored(spread, self.comm.hosts)
        for rank, pieces in enumerate(self.mirrored):
            pieces += [e for owner, some in enumerate(whole) if owner != rank for e in some]

    def owned(self, bucket: layout.Bucket, rank: int) -> range:
        return self.membership.owned(rank, len(bucket.slices))

    def begin(self) -> None:
        super().begin()
        self._gatherer.join()
        self._gatherer.begin_step(len(self.membership.hosted))
        self._gatherer.offers, self._gatherer.add_up = self._offers, self._add_up
        # By parameter and `is_repeat`, a tree for each of this process's runs.
        self._trees: dict[tuple[int, bool], list[_Tree]] = {}
        self._used: set[int] = set()
        self._seen: dict[int, set[int]] = {}
        self._held: dict[_Offer, torch.Tensor | None] = {}
        self._held_bytes, self.sums = 0, {}

    def add(self, lane: int, index: int, gradient: torch.Tensor) -> None:
        if gradient.is_sparse:
            raise SamestepError(
                f"A parameter of shape {list(gradient.shape)} has a sparse gradient, which a run "
                "with run.shard can't sum. Build its layer with sparse=False."
            )
        if index not in (seen := self._seen.setdefault(lane, set())):
            seen.add(index)
            self._hold(_Offer(index, lane, False, True), gradient)
        else:
            self._add_repeat(lane, index, gradient)

    def _hold(self, offer: _Offer, gradient: torch.Tensor) -> None:
        summed = gradient.detach().to(self.comm.device, self.items[offer.parameter].sum_dtype)
        laid_out = flat.laid_out_like(summed.resolve_conj(), self._likes[offer.parameter])
        self._held[offer] = flat.in_memory_order(laid_out)
        self._held_bytes += summed.nbytes
        if self._held_bytes >= _HELD_BYTES:
            self._give()

    def _give(self) -> None:
        self._gatherer.join()  # or gradients could pile up behind a slow link
        self._gatherer.ask()

    def end_lane(self, lane: int) -> None:
        for key in [each for each in self._repeats if each[0] == lane]:
            self._hold(_Offer(key[1], lane, True, True), self._repeats.pop(key))
        absent = set(range(len(self.parameters))) - self._seen.pop(lane, set())
        self._held |= {_Offer(index, lane, False, False): None for index in sorted(absent)}
        self._gatherer.ask()

    def _offers(self) -> list[_Offer]:
        return list(self._held)

    def _add_up(self, by_rank: Sequence[Sequence[Sequence[int]]]) -> None:
        # One move takes an offer of the same parameter from each process that has one.
        moved: dict[tuple[int, int], dict[int, _Offer]] = {}
        for rank, offers in enumerate(by_rank):
            for offer in map(_Offer._make, offers):
                self._used.update([offer.parameter] * offer.has_values)
                turn = 0
                while rank in moved.setdefault((offer.parameter, turn), {}):
                    turn += 1
                moved[offer.parameter, turn][rank] = offer
        held: dict[_Offer, torch.Tensor | None] = {}
        if by_rank[self.comm.rank]:
            held, self._held, self._held_bytes = self._held, {}, 0
        self._gatherer.keep_until_joined(list(held.values()))
        if moved:
            moves.submit(self.comm, partial(self._sum, moved, held, self._trees))

    def _sum(
        self,
        moved: dict[tuple[int, int], dict[int, _Offer]],
        held: dict[_Offer, torch.Tensor | None],
        trees: dict[tuple[int, bool], list[_Tree]],
    ) -> None:
        comm, me, hosts = self.comm, self.comm.rank, moves.hosts_of(self.comm)
        here, ranks = next(host for host in hosts if me in host), range(comm.size)
        relays = [moves.relay(here, owner, hosts) for owner in ranks]

        def plant(index: int, run: int, key: tuple[bool, range], term: Any) -> None:
            if (index, key[0]) not in trees:
                trees[index, key[0]] = [_Tree(self.lanes, _join) for _ in self.cuts[index][me]]
            trees[index, key[0]][run].add(key[1], term)

        given = []
        for (index, _), offers in moved.items():
            cut: Cut = [[] for _ in ranks]
            for owner, runs in enumerate(self.cuts[index]):
                cut[relays[owner]] += runs
            givers = {rank for rank, offer in offers.items() if offer.has_values and rank in here}
            mine = held.pop(offers[me]) if me in offers else None
            given.append(moves.Given(cut, mine, givers, self.items[index].sum_dtype))
        outputs: list[Tensors] = [[] for _ in ranks]
        sources: list[Tensors] = [[] for _ in ranks]
        arriving = []
        for ((index, _), offers), terms in zip(
            moved.items(), moves.scatter(comm, given), strict=True
        ):
            cut, nothing = self.cuts[index], self._nothing[index]
            served = [(o, run) for o in ranks if relays[o] == me for run in range(len(cut[o]))]
            for at, (owner, run) in enumerate(served):
                near = (
                    (offers[r], terms[r][at] if r in terms else None) for r in here if r in offers
                )
                for key, total in _by_block(near, self.lanes).items():
                    if owner == me:
                        plant(index, run, key, total)
                    elif total is not None:
                        sources[owner].append(total)
            for host in (each for each in hosts if each != here):
                far = [
                    (offers[r], nothing if offers[r].has_values else None)
                    for r in host
                    if r in offers
                ]
                blocks = _by_block(far, self.lanes)
                for run, elements in enumerate(cut[me]):
                    for key, total in blocks.items():
                        if total is not None:
                            total = nothing.new_empty(len(elements))
                            outputs[moves.relay(host, me, hosts)].append(total)
                        arriving.append((index, run, key, total))
        if len(hosts) > 1:
            moves.swap(comm, outputs, sources)
        for each in arriving:
            plant(*each)

    def flush(self) -> GradientReport:
        """Every process has heard of every gradient, so there is nothing to report."""
        return GradientReport([], [], False, None)

    def abandon(self) -> None:
        # The others may be in an earlier round of this step, and must not take a retry for it.
        self.comm.abandoned_steps += 1
        self._held = {}

    def finish(self, reports: Sequence[GradientReport]) -> Scalar:
        self._gatherer.join()
        for index in self._used:
            trees = self._trees.get((index, False), ())
            self.sums[index] = [_total(each, self.lanes) for each in trees]
            repeats = self._trees.get((index, True), ())
            for total, tree in zip(self.sums[index], repeats, strict=False):
                total.add_(_total(tree, self.lanes))
        self._trees = {}
        self.unused = set(range(len(self.parameters))) - self.sums.keys()
        if self.membership.is_mirrored:
            self._send_to_mirrors()
        by_bucket: list[Any] = [self._measure(self._slices(each)) for each in self.buckets]
        if self.comm.device.type == "cpu":
            return self._total_of([square for each in by_bucket for square in each])
        return self._total_of(torch.cat(by_bucket))

    def _send_to_mirrors(self) -> None:
        me, sums = self.comm.rank, self.sums
        self._mirrored_sums = got = {
            each: self._nothing[each.parameter].new_empty(each.stop - each.start)
            for each in self.mirrored[me]
            if each.parameter in sums
        }
        mine = [each for each in self._owned[me] if each.parameter in sums]
        outputs = [[got[each] for each in some if each in got] for some in self._owned]
        sources = [
            [self.result_of(e) for e in mine if e in some] for some in map(set, self.mirrored)
        ]
        mirrors.swap(self.comm, outputs, sources)

    def release(self) -> None:
        self.sums, self._mirrored_sums = {}, {}

    def _slices(self, bucket: layout.Bucket) -> Tensors:
        """As they would lie in a flat buffer, since the norm is rounded slice by slice."""
        slices = []
        for start, stop, pieces in (bucket.slices[i] for i in self.owned(bucket, self.comm.rank)):
            data = torch.zeros(stop - start, dtype=torch.uint8, device=self.comm.device)
            for piece in pieces:
                size = (piece.stop - piece.start) * bucket.sum_dtype.itemsize
                place = data[piece.offset - start :][:size]
                if piece.parameter in self.sums:
                    place.copy_(self.result_of(piece).view(torch.uint8))
                else:
                    place.view(bucket.sum_dtype.to_real()).fill_(-0.0)
            slices.append(data.view(bucket.sum_dtype.to_real()))
        return slices

    def result_of(self, piece: layout.Piece) -> torch.Tensor:
        if piece in self._mirrored_sums:
            return self._mirrored_sums[piece]
        runs = self.cuts[piece.parameter][self.comm.rank]
        return moves.span(runs, self.sums[piece.parameter], piece.start, piece.stop)

    def gradients(self, factor: Scalar) -> Gradients:
        """A sharded parameter's goes to its owner alone, who then holds the whole weight too."""
        comm, gradients = self.comm, []
        for index, (parameter, shard) in enumerate(zip(self.parameters, self.shards, strict=True)):
            whole, nothing, numel = None, self._nothing[index], parameter.numel()
            if shard:
                shard.recut(moves.whole_on(shard.owner, numel, comm.size))
            if self.membership.is_mirrored and not shard and index in self.sums:
                pieces = (each for each in self.pieces_of(None) if each.parameter == index)
                whole = torch.cat([nothing, *map(self.result_of, pieces)])
            elif (mine := self.sums.pop(index, None)) is not None:
                takers = [shard.owner] if shard else range(comm.size)
                whole = nothing.new_empty(numel) if comm.rank in takers else None
                runs = moves.Runs(self.cuts[index], mine, whole)
                moves.submit(comm, partial(moves.gather, comm, [runs], takers))
                moves.join(comm)
            if whole is not None:
                like = self._likes[index]
                whole = flat.scaled(whole, factor, like.dtype).to(parameter.device)
                whole = whole.as_strided(like.shape, like.stride())
            gradients.append(whole)
        return gradients
