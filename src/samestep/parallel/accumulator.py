"""Sums the gradients of one process's lanes, block by block, as they arrive."""

from collections.abc import Sequence

import torch

from samestep.parallel import flat

Gradients = Sequence[torch.Tensor | None]


class Accumulator:
    """Works like a binary counter, so a block of n lanes needs log2(n) rows."""

    def __init__(
        self,
        parameters: list[torch.Tensor],
        offsets: list[int],
        blocks: list[range],
        rows: list[torch.Tensor],
    ) -> None:
        def views(row: torch.Tensor) -> list[torch.Tensor]:
            return flat.shaped_views(row, offsets, parameters)

        depth = (max(map(len, blocks)) - 1).bit_length()
        spare = [views(torch.zeros_like(rows[0])) for _ in range(depth - 1)]
        self._count = len(parameters)
        self._device = rows[0].device
        self._spans = any(each.device != self._device for each in parameters)
        self._hosted = range(blocks[0].start, blocks[-1].stop)
        self._homes = {
            lane: (block, stack)
            for block, row in zip(blocks, rows, strict=True)
            for stack in [[views(row), *spare]]
            for lane in block
        }
        self.begin()

    def begin(self) -> None:
        self._next = self._hosted.start
        self._early: dict[int, Gradients | None] = {}
        # Parameters for which no hosted lane has had a dense gradient; None before any lane.
        self._unused: set[int] | None = None
        self._placed: set[int] = set()
        self.sparse: list[tuple[int, torch.Tensor]] = []

    def awaits_only(self, lane: int) -> bool:
        return lane == self._next == self._hosted.stop - 1

    def place(self, index: int, gradient: torch.Tensor) -> None:
        """Takes one gradient of the only awaited lane ahead of `add`, and finishes its sum."""
        block, stack = self._homes[self._next]
        offset = self._next - block.start
        top = (offset >> 1).bit_count()
        (stack[top][index].add_ if offset % 2 else stack[top][index].copy_)(gradient)
        for level in range(top, 0, -1):
            stack[level - 1][index].add_(stack[level][index])
        self._placed.add(index)

    def add(self, lane: int, gradients: Gradients | None) -> None:
        """Lanes may come in any order, as they do when they meet in collectives."""
        self._early[lane] = gradients
        while self._next in self._early:
            self._fold(self._next, self._early.pop(self._next))
            self._next += 1

    def finish(self) -> list[int]:
        """Fills in for the empty lanes, and returns the parameters that got no dense gradient."""
        while self._next < self._hosted.stop:
            self.add(self._next, None)
        return sorted(self._unused or ())

    def _fold(self, lane: int, gradients: Gradients | None) -> None:
        block, stack = self._homes[lane]
        offset = lane - block.start
        top = (offset >> 1).bit_count()
        targets, sources, absent = self._pair(stack[top], gradients or [None] * self._count)
        if offset % 2 == 0:
            flat.copy_all(targets, sources)
            for index in absent:
                # x + -0.0 is x for every x, which isn't true of 0.0. So an absent gradient gives
                # the same bits whether it is skipped here or added by another process.
                view = stack[top][index]
                (torch.view_as_real(view) if view.is_complex() else view).fill_(-0.0)
        elif targets:
            torch._foreach_add_(targets, sources)
        self._unused = set(absent) if self._unused is None else self._unused.intersection(absent)

        finished = top if lane + 1 == block.stop else (~offset & (offset + 1)).bit_length() - 2
        for level in range(top, top - finished, -1):
            if lower := self._unplaced(stack[level - 1]):
                torch._foreach_add_(lower, self._unplaced(stack[level]))

    def _unplaced(self, views: list[torch.Tensor]) -> list[torch.Tensor]:
        if not self._placed:
            return views
        return [view for index, view in enumerate(views) if index not in self._placed]

    def _pair(
        self, views: list[torch.Tensor], gradients: Gradients
    ) -> tuple[list[torch.Tensor], list[torch.Tensor], list[int]]:
        targets, sources, absent = [], [], []
        for index, gradient in enumerate(gradients):
            if gradient is None or gradient.is_sparse:
                absent.append(index)
                if gradient is not None:
                    self.sparse.append((index, gradient))
            elif index not in self._placed:
                targets.append(views[index])
                sources.append(gradient.to(self._device) if self._spans else gradient)
        return targets, sources, absent
