"""Who adds which partial sums, given who hosts which lanes. Pure functions.

A bucket is summed in up to two *levels*, within a host and then between hosts. In each, the members
divide what they hold, and each adds all members' terms for its share.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from samestep.base import partition
from samestep.comm.membership import Membership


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
