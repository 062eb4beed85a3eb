"""Adds up the gradients of one process's lanes, in the tree's order, as they arrive."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from samestep import _torch
from samestep.parallel.flat import as_real

Views = list[torch.Tensor]
# By the parameter's position. None stands for a gradient that the lane doesn't have.
Gradients = dict[int, torch.Tensor | None]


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
        # For each parameter, the lane whose turn it is. By lane, the gradients that await theirs.
        self._next = [self.hosted.start] * self._count
        self._waiting: dict[int, Gradients] = {lane: {} for lane in self.hosted}

    def add(self, first: int, gradients: Gradients) -> list[int]:
        """Returns the parameters whose sums are now complete. Lanes may come in any order."""
        self._waiting[first].update(gradients)
        ready = list(gradients)
        for lane in range(first, self.hosted.stop):
            waiting, (target, is_first, carries) = self._waiting[lane], self._turns[lane]
            ready = [index for index in ready if index in waiting and self._next[index] == lane]
            targets, sources = [], []
            for index in ready:
                self._next[index] += 1
                if (gradient := waiting.pop(index)) is not None:
                    targets.append(target[index])
                    # A compressed term is rounded before it is added, as on another process.
                    rounds = not is_first and target[index].dtype is torch.bfloat16
                    sources.append(gradient.bfloat16() if rounds else gradient)
                elif is_first:
                    # x + -0.0 is x for every x, which isn't true of 0.0. So an absent gradient
                    # gives the same bits whether it is skipped here or added by another process.
                    as_real(target[index]).fill_(-0.0)
            if not ready:
                break
            if targets:
                (_torch.foreach_copy_ if is_first else _torch.foreach_add_)(targets, sources)
            for total, subtree in carries:
                _torch.foreach_add_([total[i] for i in ready], [subtree[i] for i in ready])
        return ready
