"""Notices what the script's own code has changed in the tracked objects."""

import json
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.base import compat
from samestep.base.codec import Encoder
from samestep.base.digests import word_sums
from samestep.base.seeds import CPU
from samestep.checkpoint import entries, snapshot
from samestep.parallel.optimizer import StepListener
from samestep.parallel.sharded.shards import shard_of, shards_of
from samestep.parallel.state import unread_state
from samestep.position.loader import Loader
from samestep.state.tracked import Tracked


def fingerprint(value: Any, name: str) -> str:
    """A text that changes when `value` does."""
    encoder = Encoder()
    text = json.dumps(encoder.encode(value, name))
    tensors = [each for each in encoder.tensors.values() if not each.is_meta]
    return text + repr([[each.shape for each in tensors], word_sums(tensors, CPU).tolist()])


def of_groups(optimizer: Optimizer) -> str:
    return fingerprint([{**each, "params": None} for each in optimizer.param_groups], "groups")


def of_object(name: str, tracked: Tracked) -> str | None:
    """Its fingerprint. None for a loader, and for state that is spread over the processes."""
    value = tracked.objects[name]
    if isinstance(value, Loader) or snapshot.is_sharded(value) or hasattr(value, "gather_state"):
        return None
    if unread_state(value):
        return of_groups(value)
    edits = [each.edits for each in shards_of(value)] if isinstance(value, nn.Module) else []
    return fingerprint(entries.capture(value, tracked), name) + repr(edits)


class Updates:
    """Watches the updates of the weights: by `run.step`, and by any optimizer's own `step`."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self.close = StepListener(self._on_step).remove
        self._signs: list[Any] | None = None
        self._values: list[torch.Tensor] = []
        self._count, self._sampled = 0, set[int]()

    def _on_step(self, optimizer: Optimizer) -> None:
        self.note()

    def _look(self) -> tuple[list[Any], list[torch.Tensor]]:
        """Addresses and versions miss a write through `.data`, so a few values are kept too."""
        groups = [g for each in self._tracked.optimizers().values() for g in each.param_groups]
        weights = [p for g in groups for p in g["params"] if p.layout is torch.strided]
        signs = list(map(compat.version, weights))
        weights = [each for each in weights if not shard_of(each)]
        signs += map(compat.data_address, weights)
        if len(weights) != self._count:
            dense = [i for i, p in enumerate(weights) if p.requires_grad and p.is_contiguous()]
            largest = max(dense, key=lambda i: weights[i].numel(), default=0)
            self._count, self._sampled = len(weights), {*dense[-1:], largest} if dense else set()
        sampled = [weights[i].detach() for i in self._sampled]
        return signs, [each.as_strided((min(each.numel(), 64),), (1,)) for each in sampled]

    def note(self) -> None:
        self._signs, values = self._look()
        self._values = [each.clone() for each in values]

    def weights_were_edited(self) -> bool:
        """Since their last update, as when a moving average is swapped in for an evaluation."""
        signs, values = self._look()
        is_noted = self._signs is not None
        return is_noted and (
            signs != self._signs or not all(map(torch.equal, values, self._values))
        )
