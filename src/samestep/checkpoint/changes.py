"""Notices what the script's own code has changed in the tracked objects."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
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


# The form of the tracked objects: their types, layers, hooks and dtypes, and not their values.


_dtype = attrgetter("dtype")


class Form:
    """What only the script's own code can bring back. It is asked several times in each step."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        # Names that are tracked anew in each iteration of a loop.
        self.renewed: set[str] = set()
        self._tables: list[Any] = []
        self._members: list[Any] = []
        self._parameters: list[torch.Tensor] = []
        self._glance: object = None
        self._checksum = self._by_fn = 0

    def on_track(self, names: list[str], in_first_iteration: bool) -> None:
        self._glance = None
        if in_first_iteration:
            with self.ignoring_changes(before=self._checksum):
                self.renewed.update(names)

    def __call__(self) -> int:
        if self._look() != self._glance:
            self._describe()
        return self._checksum ^ self._by_fn

    @contextmanager
    def ignoring_changes(self, before: int | None = None) -> Iterator[None]:
        """Changes in this block leave the checksum as it is, since a resume restores them."""
        if before is None:
            self()
            before = self._checksum
        try:
            yield
        finally:
            self()
            self._by_fn ^= before ^ self._checksum

    def _look(self) -> object:
        members = list(map(id, chain.from_iterable(self._members)))
        return list(map(len, self._tables)), members, list(map(_dtype, self._parameters))

    def _describe(self) -> None:
        found: list[Any] = []
        self._tables, self._members, self._parameters = [], [], []
        for name, value in self._tracked.objects.items():
            if name in self.renewed:
                continue
            groups = getattr(value, "param_groups", [])
            found.append((name, type(value).__name__, [len(each["params"]) for each in groups[:1]]))
            for key, module in value.named_modules() if isinstance(value, nn.Module) else ():
                tables, parameters = compat.tables_of(module), compat.parameters_of(module)
                own = {k: p for k, p in parameters.items() if p is not None}
                shapes = [(k, p.shape, p.dtype) for k, p in own.items()]
                found.append((key, type(module).__name__, shapes, list(map(len, tables))))
                self._tables += tables
                self._parameters += own.values()
                if isinstance(parameters, dict):  # TorchScript's can't change
                    views = compat.children_of(module).values(), parameters.values()
                    self._members += filter(None, views)
        self._glance, self._checksum = self._look(), zlib.crc32(repr(found).encode())
