"""Who gets what, and the order of every sum. Pure functions.

Gradients are summed in one binary tree over lane numbers: (0 + 1) + (2 + 3), and so on. Where the
lane count is not a power of two, the missing leaves are left out. A *block* is the run of lanes
under one node of that tree.
"""

from collections.abc import Sequence


def share(total: int, parts: int, index: int) -> range:
    """Part `index` of `total` consecutive items, sized as `tensor_split` sizes it.

    It gives a lane's samples, and a process's lanes.
    """
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def owners(costs: Sequence[int], processes: int) -> list[int]:
    """A process for each item. The costliest go first, each to the least loaded."""
    loads, found = [0] * processes, [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        found[index] = owner = loads.index(min(loads))
        loads[owner] += costs[index]
    return found


def blocks(hosted: range, lanes: int) -> list[range]:
    """The fewest blocks that cover the consecutive lanes `hosted`."""
    found = []
    start = hosted.start
    while start < hosted.stop:
        width = 1
        while start % (2 * width) == 0 and start + width < lanes:
            if min(start + 2 * width, lanes) > hosted.stop:
                break
            width *= 2
        found.append(range(start, min(start + width, lanes)))
        start += width
    return found


def merges(cover: Sequence[range]) -> list[tuple[int, int]]:
    """How to finish the tree from the sums of the blocks `cover`, which tile all lanes.

    Each pair means `sums[left] += sums[right]`, and the total ends up in `sums[0]`.
    """

    def height(right: int) -> int:
        # The node that joins a block to its left neighbour is as high as the lowest set bit.
        return cover[right].start & -cover[right].start

    index = {block.start: position for position, block in enumerate(cover)}
    rights = sorted(range(1, len(cover)), key=height)
    return [(index[cover[right].start - height(right)], right) for right in rights]


def rails(hosts: Sequence[range]) -> list[Sequence[int]]:
    """The ranks that exchange between hosts: those of one local rank, or all if hosts differ."""
    if len({len(host) for host in hosts}) > 1:
        return [range(hosts[-1].stop)]
    return list(zip(*hosts, strict=True))
