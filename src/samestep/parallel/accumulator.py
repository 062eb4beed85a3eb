"""Adds up the gradients of one process's lanes, in the tree's order, as they arrive."""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import torch

from samestep.base import compat
from samestep.base.partition import TreeSum
from samestep.parallel.flat import as_real, in_memory_order

Views = list[torch.Tensor]
# By the parameter's position. None stands for a gradient that the lane doesn't have.
Gradients = dict[int, torch.Tensor | None]

# On a CPU, a gradient of this size costs its trips through memory; and so much stays in cache.
_LARGE_BYTES, _CHUNK_BYTES = 1 << 21, 1 << 18


class _Turn(NamedTuple):
    """What is done with one lane's gradients. The lists have a view for each parameter."""

    target: Views
    is_first: bool
    # Whether a large gradient waits for the next lane's as it is, and isn't copied.
    parks: bool
    # Pairs of a sum and the complete subtree that is then added to it.
    carries: list[tuple[Views, Views]]


class Accumulator:
    """Works like a binary counter, so a block of n lanes needs log2(n) flat buffers.

    `views` cuts a flat buffer into the parameters' shapes. Each block's sum ends up in its buffer.
    """

    def __init__(
        self,
        blocks: list[range],
        buffers: list[torch.Tensor],
        views: Callable[[torch.Tensor], Views],
    ) -> None:
        self.hosted = range(blocks[0].start, blocks[-1].stop)
        planned = [_plan(len(block)) for block in blocks]
        depth = max(place for turns in planned for place, _, _ in turns)
        spare = [views(torch.empty_like(buffers[0])) for _ in range(depth)]
        self._turns: dict[int, _Turn] = {}
        for block, buffer, turns in zip(blocks, buffers, planned, strict=True):
            stack = [views(buffer), *spare]
            for lane, (place, is_first, carries) in zip(block, turns, strict=True):
                # That takes no memory but a spare buffer's, whose pages are then never touched.
                parks = buffer.is_cpu and len(block) > 2 and lane != block[-1]
                pairs = [(stack[total], stack[subtree]) for total, subtree in carries]
                self._turns[lane] = _Turn(stack[place], is_first, parks, pairs)
        self._count = len(stack[0])
        self.begin()

    def begin(self) -> None:
        # For each parameter, the lane whose turn it is. By lane, the gradients that await theirs.
        self._next = [self.hosted.start] * self._count
        self._waiting: dict[int, Gradients] = {lane: {} for lane in self.hosted}
        self._parked: dict[int, torch.Tensor] = {}

    def add(self, first: int, gradients: Gradients) -> list[int]:
        """Returns the parameters whose sums are now complete. Lanes may come in any order."""
        self._waiting[first].update(gradients)
        ready = list(gradients)
        for lane in range(first, self.hosted.stop):
            waiting, (target, is_first, parks, carries) = self._waiting[lane], self._turns[lane]
            ready = [index for index in ready if index in waiting and self._next[index] == lane]
            targets, sources, carried = [], [], []
            for index in ready:
                self._next[index] += 1
                gradient, place = waiting.pop(index), target[index]
                if (
                    gradient is not None
                    and place.dtype is torch.bfloat16
                    and (parks or not is_first)
                ):
                    gradient = gradient.bfloat16()  # before it is added, as on another process
                if (parked := self._parked.pop(index, None)) is not None:
                    if _is_like(gradient, place):
                        _add_pair(parked, gradient, place, [each[index] for each, _ in carries])
                        continue
                    place.copy_(parked)
                elif is_first and parks and _is_like(gradient, place) and compat.is_alone(gradient):
                    self._parked[index] = gradient
                    continue
                carried.append(index)
                if gradient is not None:
                    targets.append(place)
                    sources.append(gradient)
                elif is_first:
                    # x + -0.0 is x for every x, which isn't true of 0.0. So an absent gradient
                    # gives the same bits whether it is skipped here or added by another process.
                    as_real(place).fill_(-0.0)
            if not ready:
                break
            if targets:
                (compat.foreach_copy_ if is_first else compat.foreach_add_)(targets, sources)
            for total, subtree in carries if carried else ():
                compat.foreach_add_([total[i] for i in carried], [subtree[i] for i in carried])
        return ready


def _plan(lanes: int) -> list[tuple[int, bool, list[tuple[int, int]]]]:
    """The tree over one block, on a stack of buffers.

    For each lane: its buffer, whether it is the first there, and the buffers that are then added.
    """
    joins: list[tuple[int, int]] = []

    def join(left: int, right: int) -> int:
        joins.append((left, right))
        return left

    tree, turns = TreeSum(lanes, join), []
    for lane in range(lanes):
        top = len(tree.sums())
        tree.add(range(lane, lane + 1), top)
        # The second lane of a pair needs no buffer: it is added to the first's.
        turns.append((top - 1, False, joins[1:]) if lane % 2 else (top, True, joins[:]))
        joins.clear()
    return turns


def _is_like(gradient: torch.Tensor | None, place: torch.Tensor) -> TypeGuard[torch.Tensor]:
    """Whether it is large, and lies in memory as its place does."""
    if gradient is None or gradient.nbytes < _LARGE_BYTES:
        return False
    return (gradient.dtype, gradient.stride()) == (place.dtype, place.stride())


def _add_pair(
    first: torch.Tensor, second: torch.Tensor, place: torch.Tensor, totals: list[torch.Tensor]
) -> None:
    """Two lanes' sum goes into `place`; or through `totals` into the last, while it is in cache."""
    if not totals:
        torch.add(first, second, out=place)
        return
    length = _CHUNK_BYTES // first.itemsize
    chunks = (in_memory_order(each).split(length) for each in (first, second, *totals))
    scratch = first.new_empty(length)  # a script's hook may have kept either gradient
    for one, other, *sums in zip(*chunks, strict=True):
        pair = torch.add(one, other, out=scratch[: len(one)])
        for each in sums[:-1]:
            pair.add_(each)
        sums[-1].add_(pair)
