"""Sends each segment as soon as its gradients exist, while the backward pass goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from samestep.comm import Channel
from samestep.parallel.accumulator import Accumulator
from samestep.parallel.layout import Segment

# Sending early disturbs the backward pass, so it is done only where a transfer takes this long,
# both in seconds and as a share of the lanes' time.
_WORTH_S, _WORTH_SHARE = 0.005, 0.15


class Trial:
    """Finds out whether sending early pays, by timing the second step without it.

    It changes no bit, and processes may decide differently.
    """

    def __init__(self) -> None:
        self._steps, self._pays = 0, True

    @property
    def says_early(self) -> bool:
        return self._pays and self._steps != 1

    def observe(self, lanes_s: float, transfer_s: float) -> None:
        if self._steps == 1:
            self._pays = transfer_s > max(_WORTH_S, _WORTH_SHARE * lanes_s)
        self._steps += 1


class EarlySender:
    """For a process's last lane, with each of whose gradients a sum becomes final."""

    def __init__(
        self,
        parameters: list[torch.Tensor],
        owned: dict[int, list[Segment]],
        local: Accumulator,
        channel: Channel,
    ) -> None:
        self._parameters, self._local, self._channel = parameters, local, channel
        self._pieces: dict[tuple[int, int], int] = {}
        self._buckets: dict[int, list[tuple[int, int]]] = {}
        for owner, segments in owned.items():
            for number, segment in enumerate(segments):
                self._pieces[owner, number] = len(segment.pieces)
                for piece in segment.pieces:
                    self._buckets.setdefault(piece.parameter, []).append((owner, number))

    @contextmanager
    def watching(self, roots: list[torch.Tensor]) -> Iterator[None]:
        missing = dict(self._pieces)
        outer: list[int] = []

        def began(_: object) -> None:
            outer.append(torch._C._current_graph_task_id())

        def arrived(index: int, gradient: torch.Tensor | None) -> None:
            # A custom backward may differentiate a parameter itself, which gives only a part.
            is_final = torch._C._current_graph_task_id() == outer[0]
            if is_final and gradient is not None and not gradient.is_sparse:
                self._local.place(index, gradient)
                for bucket in self._buckets[index]:
                    missing[bucket] -= 1
                    if not missing[bucket]:
                        self._channel.send(*bucket)

        # Registered in each step, so that they run after any hook of the user's. The roots come
        # first, since one may be a parameter.
        hooks = [root.register_hook(began) for root in roots]
        hooks += [self._parameters[i].register_hook(partial(arrived, i)) for i in self._buckets]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
