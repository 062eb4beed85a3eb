"""Moves the buckets: their terms to the slices' owners, and the results back.

A bucket is summed in up to two *levels*, within a host and then between hosts. In each, the members
divide what they hold, and each adds all members' terms for its share.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch

from samestep.base import partition
from samestep.base.errors import PeerError
from samestep.comm.communicator import Communicator
from samestep.comm.membership import Membership
from samestep.parallel.layout import Bucket


class Level(NamedTuple):
    members: Sequence[int]
    within_host: bool
    # How many terms each member brings; and each party, which is a process or a whole host.
    member_terms: list[int]
    party_terms: list[int]
    # Each pair means `terms[left] += terms[right]`. That leaves the sums in the terms `heads`.
    merges: list[tuple[int, int]]
    heads: list[int]


def levels_of(membership: Membership) -> list[Level]:
    """Those in which this process takes part."""
    lanes, hosts, hosted = membership.lanes, membership.hosts, membership.lanes_by_rank
    levels = []
    if len(host := hosts[membership.host_of(membership.rank)]) > 1:
        blocks = [partition.blocks(hosted[rank], lanes) for rank in host]
        terms = list(map(len, blocks))
        levels.append(Level(host, True, terms, terms, *partition.merges([*chain(*blocks)], lanes)))
    if len(hosts) > 1:
        spans = [range(hosted[each[0]].start, hosted[each[-1]].stop) for each in hosts]
        blocks = [partition.blocks(span, lanes) for span in spans]
        members = next(rail for rail in partition.rails(hosts) if membership.rank in rail)
        terms = [len(blocks[membership.host_of(rank)]) for rank in members]
        by_host = list(map(len, blocks))
        levels.append(
            Level(members, False, terms, by_host, *partition.merges([*chain(*blocks)], lanes))
        )
    return levels


# Two processes send the same bytes whether they swap halves twice or wholes once. Up to this size
# the rounds saved are worth more than sharing the update.
_MIRROR_BYTES = {"network": 16 << 20, "shared": 1 << 19}


class _Hop(NamedTuple):
    """One bucket in one level, as ranges of its elements."""

    level: Level
    before: range
    after: range
    # By member: what it gets of `before`, and what it has of `after`.
    sends: list[range]
    receives: list[range]
    # Where shared memory takes the place of the all-to-all, all members' terms for `after`.
    shared_terms: list[torch.Tensor] | None


class Exchange:
    """A process fills its flat `buffers`, one for each of its `blocks` of lanes.

    `start` for each bucket and then `finish` leave its share of the sum in `result`. It may write
    other values there, and `start_all_gather` and `gathered` give every process all of them.
    """

    def __init__(
        self, comm: Communicator, membership: Membership, buckets: list[Bucket], compresses: bool
    ) -> None:
        self._comm, self._membership, self._buckets = comm, membership, buckets
        size = buckets[-1].slices[-1].stop if buckets else 0
        self._shared = shared = comm.links.shared if comm.links else None
        self._backend_sums = comm.transport == "backend"
        # Shared buffers have two readers, so there is no room in them for partial sums.
        blocks = [partition.blocks(each, membership.lanes) for each in membership.lanes_by_rank]
        has_room = not shared or list(map(len, blocks)) == [1, 1]
        is_small = size <= _MIRROR_BYTES.get(comm.transport, -1)
        mirrored = (
            comm.size == 2
            and has_room
            and (is_small or (compresses and comm.transport == "network"))
        )
        self.is_sharded = comm.size > 1 and not mirrored and not self._backend_sums
        # Compressed sums are half the size of the new weights, so all get them, and update all.
        # So it is where no process may hold any of the optimizer's state alone.
        self.shares_update = self.is_sharded and not compresses and not membership.is_mirrored
        self._has_all_sums = False
        # On one host with shared memory a gradient has arrived once it is written.
        self.sends = comm.transport not in ("alone", "shared")
        levels = levels_of(membership)
        self.blocks = [membership.hosted] if self._backend_sums else blocks[comm.rank]
        zeros = partial(torch.zeros, size, dtype=torch.uint8, device=comm.device)
        if shared:
            host = levels[0]
            table = shared.allocate(sum(host.member_terms), size, self)
            first = sum(host.member_terms[: host.members.index(comm.rank)])
            self.buffers = table[first : first + len(self.blocks)]
        else:
            table = self.buffers = [zeros() for _ in self.blocks]
        self.result = zeros() if shared and mirrored else table[0]

        self._terms = [[bucket.view(each) for each in self.buffers] for bucket in buckets]
        self.results = [bucket.view(self.result) for bucket in buckets]
        self._hops = [[self._hop(bucket, level, table) for level in levels] for bucket in buckets]
        # This process's share of each bucket's sum.
        self.sums = [
            _cut(result, bucket.elements(self.owned(bucket, comm.rank)))
            for bucket, result in zip(buckets, self.results, strict=True)
        ]

    def owned(self, bucket: Bucket, rank: int) -> range:
        """The positions of the slices that process `rank` sums and updates."""
        count = len(bucket.slices)
        return self._membership.owned(rank, count) if self.is_sharded else range(count)

    def _column(self, bucket: Bucket, rank: int) -> range:
        """The elements that process `rank` sums over its own host."""
        count = len(bucket.slices)
        slices = self._membership.summed_for_host(rank, count) if self.is_sharded else range(count)
        return bucket.elements(slices)

    def _hop(self, bucket: Bucket, level: Level, table: list[torch.Tensor]) -> _Hop:
        count, me = len(bucket.slices), level.members.index(self._comm.rank)
        columns = [self._column(bucket, each) for each in level.members]
        if level.within_host:
            before, after = [bucket.elements(range(count))] * len(columns), columns
        else:
            before, after = columns, [bucket.elements(self.owned(bucket, r)) for r in level.members]
        terms = None
        if self._shared and level.within_host:
            terms = [_cut(bucket.view(each), after[me]) for each in table]
        sends = [_overlap(before[me], each) for each in after]
        receives = [_overlap(each, after[me]) for each in before]
        return _Hop(level, before[me], after[me], sends, receives, terms)

    def start(self, bucket: int) -> None:
        """Every process starts the buckets in the same order. It doesn't block."""
        assert self._comm.links
        self._comm.links.transfers.submit_early(partial(self._reduce, bucket))

    def finish(self, bucket: int) -> None:
        """Call it after an all-gather that follows the last write to `buffers`, and `join`."""
        if not self.sends:
            self._reduce(bucket)

    def join(self) -> None:
        if self.sends and self._comm.links:
            self._comm.links.transfers.join()

    def _reduce(self, bucket: int) -> None:
        terms, hops = self._terms[bucket], self._hops[bucket]
        if self._backend_sums and self._comm.links:
            self._comm.links.transfers.all_reduce(terms[0])
            return
        for hop in hops:
            if hop.shared_terms and self._shared and self.sends:
                self._shared.bucket_barrier.wait()
            terms, merges = hop.shared_terms or self._scatter(hop, terms), hop.level.merges
            for merge in merges:
                left, right = terms[merge[0]], terms[merge[1]]
                is_total = hop is hops[-1] and merge is merges[-1]
                torch.add(left, right, out=self.sums[bucket] if is_total else left)
            terms = [terms[head] for head in hop.level.heads]

    def _scatter(self, hop: _Hop, terms: list[torch.Tensor]) -> list[torch.Tensor]:
        """All parties' terms for this process's share, in lane order."""
        assert self._comm.links
        level, length = hop.level, len(hop.after)
        me = level.members.index(self._comm.rank)
        by_party: list[list[torch.Tensor]] = [[] for _ in level.party_terms]
        for turn in range(max(level.party_terms)):
            pairs = zip(by_party, level.party_terms, strict=True)
            parties = [party for party, count in pairs if turn < count]
            # Where hosts differ, a host's term comes in parts from several of its processes.
            arrived = terms[0].new_empty(len(parties), length)
            sizes = [len(r) * (turn < level.member_terms[i]) for i, r in enumerate(hop.receives)]
            rows, outputs = list(arrived), list(arrived.view(-1).split(sizes))
            sources = [terms[0][:0]] * len(sizes)
            if turn < len(terms):
                sources = [_cut(terms[turn], each, hop.before.start) for each in hop.sends]
            if sizes[me] == length > 0:
                rows[sum(sizes[:me]) // length] = sources[me]
            else:
                outputs[me].copy_(sources[me])
            self._comm.links.transfers.all_to_all(level.members, outputs, sources)
            for party, term in zip(parties, rows, strict=True):
                party.append(term)
        return [term for party in by_party for term in party]

    def summed(self) -> None:
        """Says that this process has finished every bucket."""
        self._has_all_sums = False
        if self._shared and not self.is_sharded:
            self._shared.barrier.wait()  # or the next step would overwrite what the other reads

    def start_all_gather(self, bucket: int, dtype: torch.dtype) -> None:
        """Sends this process's share of the bucket's `result` to all, rounded to `dtype`."""
        if self.is_sharded and self.sends and self._comm.links:
            is_last = bucket + 1 == len(self._buckets)
            self._comm.links.transfers.submit(partial(self._all_gather, bucket, dtype), is_last)

    def _all_gather(self, bucket: int, dtype: torch.dtype) -> None:
        assert self._comm.links
        wide = self.results[bucket]
        flat, hops = wide.to(dtype), [hop for hop in self._hops[bucket] if not hop.shared_terms]
        for hop in reversed(hops):
            outputs, sources = ([_cut(flat, r) for r in way] for way in (hop.sends, hop.receives))
            self._comm.links.transfers.all_to_all(hop.level.members, outputs, sources)
        if flat is not wide:
            _cut(wide, hops[0].before).copy_(_cut(flat, hops[0].before))

    def all_gather_sums(self) -> None:
        """Once in a step."""
        if not self._has_all_sums:
            for number, bucket in enumerate(self._buckets if self.is_sharded else ()):
                self.start_all_gather(number, bucket.sum_dtype)
            self.gathered()
        self._has_all_sums = True

    def gathered(self) -> None:
        """After this, `result` is whole until `release`."""
        if self.is_sharded:
            self.join()
            if self._shared:
                self._shared.barrier.wait()

    def release(self) -> None:
        if self._shared and self.is_sharded:
            try:
                self._shared.barrier.wait()
            except PeerError:
                if not self._shared.is_cut:  # or else no step will write to these buffers again
                    raise


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _cut(tensor: torch.Tensor, part: range, first: int = 0) -> torch.Tensor:
    return tensor[part.start - first : part.stop - first] if part else tensor[:0]
