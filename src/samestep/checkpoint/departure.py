"""How things stood when the script left a loop or a pass. A longer run goes on from there."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from samestep.base import compat
from samestep.base.errors import SamestepError
from samestep.checkpoint.changes import of_object
from samestep.checkpoint.small_state import SmallState
from samestep.parallel.sharded.shards import shard_of
from samestep.state import kinds
from samestep.state.tensors import overwrite
from samestep.state.tracked import Tracked

# Every process copies the weights into the host's memory, up to this size.
_MOST_BYTES = 1 << 30


class Departure:
    """If it `keeps` the weights, it can undo what the code below the loop does to them."""

    def __init__(
        self,
        tracked: Tracked,
        note_edits: Callable[[], None],
        state: dict[str, Any],
        calls: int,
        metrics_bytes: int,
        keeps: bool,
    ) -> None:
        self.state = copy.deepcopy(state)
        self.calls, self.metrics_bytes = calls, metrics_bytes
        self._tracked, self._note_edits = tracked, note_edits
        self._modes = [(module, module.training) for module in tracked.modules()]
        self._before = self._fingerprints()
        self._small = SmallState(tracked, state)
        self._small_then = self._small.take(any_length=True) if keeps else None
        self._weights = _copies(self._tensors()) if keeps else []

    def _tensors(self) -> list[torch.Tensor]:
        tables = [t(m) for m, _ in self._modes for t in (compat.parameters_of, compat.buffers_of)]
        found = {id(each): each for table in tables for each in table.values() if each is not None}
        plain = [each for each in found.values() if kinds.is_plain(each) and not shard_of(each)]
        return plain if sum(each.nbytes for each in plain) <= _MOST_BYTES else []

    def _fingerprints(self) -> dict[str, str]:
        found = {}
        self._note_edits()
        for name in self._tracked.objects:
            # This runs while a generator is closed, where an error is lost. A save raises it.
            with suppress(SamestepError):
                found[name] = of_object(name, self._tracked)
        return {name: each for name, each in found.items() if each}

    def edited(self) -> list[str]:
        now = self._fingerprints()
        return [name for name, each in self._before.items() if now.get(name, each) != each]

    @contextmanager
    def undone(self) -> Iterator[None]:
        """As far as the copies reach. `edited` says what they don't."""
        alike = [(t, c) for t, c in self._weights if (t.shape, t.dtype) == (c.shape, c.dtype)]
        now = _copies([each for each, _ in alike])
        _write(alike)
        self._small.rewind(self._small_then)
        try:
            yield
        finally:
            self._small.rewind(None)
            _write(now)

    @contextmanager
    def modes(self) -> Iterator[None]:
        """Hides a `model.eval()` below the loop from the last checkpoint."""
        now = [(module, module.training) for module, _ in self._modes]
        for module, mode in self._modes:
            module.training = mode
        try:
            yield
        finally:
            for module, mode in now:
                module.training = mode


def _copies(tensors: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(each, each.detach().to("cpu", copy=True)) for each in tensors]


def _write(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for tensor, value in pairs:
        with torch.inference_mode(tensor.is_inference()):
            overwrite(tensor, value)
