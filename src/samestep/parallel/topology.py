"""Who adds which partial sums, given who hosts which lanes. Pure functions.

A bucket is summed in up to two *levels*, within a host and then between hosts. In each, the members
divide what they hold, and each adds all members' terms for its share.
"""

from collections.abc import Sequence
from typing import NamedTuple

from samestep.base import partition


class Level(NamedTuple):
    members: Sequence[int]
    within_host: bool
    # How many terms each member brings; and each party, which is a process or a whole host.
    member_terms: list[int]
    party_terms: list[int]
    # Each pair means `terms[left] += terms[right]`. That leaves the sums in the terms `heads`.
    merges: list[tuple[int, int]]
    heads: list[int]


def _join(cover: list[range], lanes: int) -> tuple[list[tuple[int, int]], list[int]]:
    """The merges and heads that turn the sums of consecutive blocks into the fewest."""
    position = {block.start: index for index, block in enumerate(cover)}
    merges, heads = [], []
    for block in partition.blocks(range(cover[0].start, cover[-1].stop), lanes):
        heads.append(head := position[block.start])
        # A block is a whole subtree, so it is summed as if its lanes were the only ones.
        inside = [each for each in cover if each.start in block]
        shifted = [range(each.start - block.start, each.stop - block.start) for each in inside]
        merges += [(head + left, head + right) for left, right in partition.merges(shifted)]
    return merges, heads


class Topology:
    """With `mirrored`, each process sums everything."""

    def __init__(self, lanes: int, hosts: list[range], rank: int, mirrored: bool) -> None:
        self._hosts, self._mirrored, self._size = hosts, mirrored, hosts[-1].stop
        self._host_of = [index for index, host in enumerate(hosts) for _ in host]
        rails = partition.rails(hosts)
        self._has_rails = len({len(host) for host in hosts}) == 1
        hosted = [partition.share(lanes, self._size, each) for each in range(self._size)]
        self.blocks = [partition.blocks(each, lanes) for each in hosted]
        self.levels: list[Level] = []
        if len(host := hosts[self._host_of[rank]]) > 1:
            terms = [len(self.blocks[each]) for each in host]
            cover = [block for each in host for block in self.blocks[each]]
            self.levels.append(Level(host, True, terms, terms, *_join(cover, lanes)))
        if len(hosts) > 1:
            spans = [range(hosted[each[0]].start, hosted[each[-1]].stop) for each in hosts]
            joined = [partition.blocks(span, lanes) for span in spans]
            members = next(rail for rail in rails if rank in rail)
            terms = [len(joined[self._host_of[each]]) for each in members]
            cover = [block for each in joined for block in each]
            by_host = list(map(len, joined))
            self.levels.append(Level(members, False, terms, by_host, *_join(cover, lanes)))

    def column(self, rank: int, count: int) -> range:
        """Which of a bucket's `count` slices a process sums for its host."""
        host = self._hosts[self._host_of[rank]]
        return partition.share(count, *((1, 0) if self._mirrored else (len(host), rank - host[0])))

    def owned(self, rank: int, count: int) -> range:
        """Which of them it sums for all, and updates."""
        if self._mirrored:
            return range(count)
        if not self._has_rails:
            return partition.share(count, self._size, rank)
        column = self.column(rank, count)
        part = partition.share(len(column), len(self._hosts), self._host_of[rank])
        return column[part.start : part.stop]
