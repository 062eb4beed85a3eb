"""Which rows are added where, given who hosts which lanes. Pure functions."""

from typing import NamedTuple

from samestep import partition


class Plan(NamedTuple):
    # Each process's blocks of lanes; it has one row for each.
    blocks: list[list[range]]
    # For each host, the rows of its table in which its sums end up.
    heads: list[list[int]]
    # What turns this host's table into those sums.
    host_merges: list[tuple[int, int]]
    # What turns this host's rows and the other hosts' sums into the total.
    merges: list[tuple[int, int]]


def plan(lanes: int, hosts: list[range], rank: int) -> Plan:
    processes = hosts[-1].stop
    hosted = [partition.share(lanes, processes, each) for each in range(processes)]
    blocks = [partition.blocks(each, lanes) for each in hosted]
    heads, host_merges, cover = [], [], []
    for host in hosts:
        table = [block for each in host for block in blocks[each]]
        joined = partition.blocks(range(table[0].start, table[-1].stop), lanes)
        row = {block.start: index for index, block in enumerate(table)}
        heads.append([row[block.start] for block in joined])
        cover += table if rank in host else joined
        for block, head in zip(joined, heads[-1], strict=True) if rank in host else ():
            # A block is a whole subtree, so it is summed as if its lanes were the only ones.
            inside = [each for each in table if each.start in block]
            shifted = [range(b.start - block.start, b.stop - block.start) for b in inside]
            host_merges += [
                (head + left, head + right) for left, right in partition.merges(shifted)
            ]
    return Plan(blocks, heads, host_merges, partition.merges(cover))
