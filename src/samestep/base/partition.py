"""Who gets what, and the order of every sum. Pure functions.

Gradients are summed in one binary tree over lane numbers: (0 + 1) + (2 + 3), and so on. Where the
lane count is not a power of two, the missing leaves are left out. A *block* is the run of lanes
under one node of that tree.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Generic, TypeVar

T = TypeVar("T")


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


class TreeSum(Generic[T]):
    """The one definition of the tree. It takes the blocks' terms in any order.

    Two terms are joined as soon as both are there, so in lane order it holds log2(lanes) at most.
    The terms may be tensors, or stand for them, to plan a sum that is made later.
    """

    def __init__(self, lanes: int, join: Callable[[T, T], T]) -> None:
        """`join` gets the left term and the right one."""
        self._lanes, self._join = lanes, join
        # By first lane and width, the nodes that wait for their sibling; or the root.
        self._nodes: dict[tuple[int, int], T] = {}

    def add(self, block: range, term: T) -> None:
        start, width = block.start, 1 << (len(block) - 1).bit_length()
        while width < self._lanes:
            if (sibling := start ^ width) < self._lanes:
                if (sibling, width) not in self._nodes:
                    break
                other = self._nodes.pop((sibling, width))
                term = self._join(other, term) if sibling < start else self._join(term, other)
            start, width = start & ~width, 2 * width
        self._nodes[start, width] = term

    def sums(self) -> dict[range, T]:
        """Those of the fewest blocks that cover what was added, in lane order."""
        return {
            range(start, min(start + width, self._lanes)): self._nodes[start, width]
            for start, width in sorted(self._nodes)
        }


def blocks(hosted: range, lanes: int) -> list[range]:
    """The fewest blocks that cover the lanes `hosted`."""
    tree = TreeSum[None](lanes, lambda left, right: None)
    for lane in hosted:
        tree.add(range(lane, lane + 1), None)
    return list(tree.sums())


def merges(cover: Sequence[range], lanes: int) -> tuple[list[tuple[int, int]], list[int]]:
    """How to turn the sums of the blocks `cover` into the fewest, and where those then lie.

    Each pair means `sums[left] += sums[right]`.
    """
    pairs = []

    def join(left: int, right: int) -> int:
        pairs.append((left, right))
        return left

    tree = TreeSum(lanes, join)
    for position, block in enumerate(cover):
        tree.add(block, position)
    return pairs, list(tree.sums().values())


def runs(values: Iterable[object]) -> list[range]:
    """The positions of each run of equal values, such as the ranks of one host."""
    found: list[range] = []
    for _, run in groupby(values):
        start = found[-1].stop if found else 0
        found.append(range(start, start + len(list(run))))
    return found


def rails(hosts: Sequence[range]) -> list[Sequence[int]]:
    """The ranks that exchange between hosts: those of one local rank, or all if hosts differ."""
    if len({len(host) for host in hosts}) > 1:
        return [range(hosts[-1].stop)]
    return list(zip(*hosts, strict=True))
