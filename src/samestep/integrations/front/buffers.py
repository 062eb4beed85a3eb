"""Between the batches of one update each lane keeps its own buffers.

DDP gives all ranks rank 0's only after a pass that has summed the gradients, and a framework that
accumulates leaves that sum out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from samestep.base import compat
from samestep.lanes.lane import lane
from samestep.metrics import Each
from samestep.state.tensors import same_bits

# By a module's name and the buffer's.
Buffers = dict[tuple[str, str], torch.Tensor]
# Their buffers are constants, or statistics that training doesn't read.
_LIBRARIES = "torch.nn.modules.", "transformers.", "torchmetrics."
_LARGE_BYTES = 1 << 20
_MIRRORED = "the lane's buffers"


def _buffers(model: nn.Module) -> Buffers:
    return {
        (compat.plain_name(name), key): each
        for name, module in model.named_modules()
        if not type(module).__module__.startswith(_LIBRARIES)
        for key, each in compat.buffers_of(module).items()
        if each is not None and not each.is_inference()
    }


def _signs(buffers: Buffers) -> dict[Any, tuple[int, int]]:
    return {key: (id(each), compat.version(each)) for key, each in buffers.items()}


class OwnBuffers:
    def __init__(self) -> None:
        # Of the hosted lanes, or with mirrors of all, those that differ from lane 0's.
        self.by_lane: dict[int, Buffers] = {}
        self._signs: dict[Any, tuple[int, int]] = {}

    @contextmanager
    def step(self, model: nn.Module, accumulates: bool) -> Iterator[None]:
        self._model, self._left = model, dict[int, Buffers]()
        self._now = _buffers(model) if accumulates or self.by_lane else {}
        self._accumulates, signs = accumulates, _signs(self._now)
        # What a hook has written since, it has written on every rank.
        for key in [key for key, sign in self._signs.items() if signs.get(key, sign) != sign]:
            for own in self.by_lane.values():
                own.pop(key, None)
        yield
        shared = _buffers(model) if self._left else {}
        differing = {
            index: {k: v for k, v in own.items() if k in shared and not _is_same(v, shared[k])}
            for index, own in self._left.items()
        }
        self.by_lane = {index: own for index, own in differing.items() if own}
        self._signs = _signs(shared)

    @contextmanager
    def in_lane(self) -> Iterator[None]:
        index, before = lane().index, _signs(self._now)
        if own := self.by_lane.get(index):
            modules = {compat.plain_name(k): v for k, v in self._model.named_modules()}
            for (name, key), values in own.items():
                compat.buffers_of(modules[name])[key] = values.clone()
        yield
        if index and self._accumulates:
            signs = _signs(now := _buffers(self._model))
            # A write through `.data` leaves no sign. Only a large constant isn't worth a copy.
            self._left[index] = {
                key: each.detach().clone()
                for key, each in now.items()
                if each.nbytes <= _LARGE_BYTES or signs[key] != before.get(key)
            }

    def for_mirrors(self) -> dict[str, Each]:
        """After `in_lane`. As a metric, what the lane has left reaches all in the same commit."""
        index, has_any = lane().index, self._accumulates and _buffers(self._model)
        return {_MIRRORED: Each((index, self._left.get(index, {})))} if has_any else {}

    def mirror(self, metrics: dict[str, Any], device: torch.device) -> None:
        self._left.update(each.open(device) for each in metrics.pop(_MIRRORED, ()))


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype) and same_bits(first, second)
