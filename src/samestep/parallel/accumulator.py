"""Adds up the gradients of one process's lanes, in the tree's order, as they arrive."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from samestep.parallel.flat import as_real

Views = list[torch.Tensor]


class _Turn(NamedTuple):
    """What is done with one lane's gradients. The lists have a view for each parameter."""

    target: Views
    is_first: bool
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
        depth = (max(map(len, blocks)) - 1).bit_length()
        spare = [views(torch.zeros_like(buffers[0])) for _ in range(depth - 1)]
        self._turns: dict[int, _Turn] = {}
        for block, buffer in zip(blocks, buffers, strict=True):
            stack = [views(buffer), *spare]
            for offset, lane in enumerate(block):
                top = (offset >> 1).bit_count()
                complete = top if lane == block[-1] else (~offset & (offset + 1)).bit_length() - 2
                carries = [(stack[k - 1], stack[k]) for k in range(top, top - complete, -1)]
                self._turns[lane] = _Turn(stack[top], offset % 2 == 0, carries)
        self._count = len(stack[0])
        self.begin()

    def begin(self) -> None:
        # For each parameter, the lane whose turn it is; and the gradients that are ahead of theirs.
        self._next = [self.hosted.start] * self._count
        self._ahead: dict[tuple[int, int], torch.Tensor | None] = {}

    def lacks(self, lane: int, index: int) -> bool:
        return self._next[index] <= lane and (lane, index) not in self._ahead

    def lacking(self, lane: int) -> list[int]:
        """The parameters for which `lane` has added nothing."""
        if min(self._next) > lane:
            return []
        return [index for index in range(self._count) if self.lacks(lane, index)]

    def add(self, lane: int, index: int, gradient: torch.Tensor | None) -> bool:
        """Returns whether the parameter's sums are complete. Lanes may come in any order."""
        if lane != self._next[index]:
            self._ahead[lane, index] = gradient
            return False
        while True:
            target, is_first, carries = self._turns[lane]
            view = target[index]
            if gradient is not None:
                (view.copy_ if is_first else view.add_)(gradient)
            elif is_first:
                # x + -0.0 is x for every x, which isn't true of 0.0. So an absent gradient gives
                # the same bits whether it is skipped here or added by another process.
                as_real(view).fill_(-0.0)
            for total, subtree in carries:
                total[index].add_(subtree[index])
            self._next[index] = lane = lane + 1
            if (lane, index) not in self._ahead:
                return lane == self.hosted.stop
            gradient = self._ahead.pop((lane, index))
