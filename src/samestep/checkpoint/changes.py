"""Notices what the script's own code has changed in the tracked objects."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from samestep.checkpoint import entries, snapshot
from samestep.checkpoint.tracked import Tracked
from samestep.codec import Encoder
from samestep.digests import word_sums
from samestep.errors import SamestepError
from samestep.loop.loader import Loader
from samestep.seeds import CPU


def fingerprint(value: Any, name: str) -> str:
    """A text that changes when `value` does."""
    encoder = Encoder()
    text = json.dumps(encoder.encode(value, name))
    tensors = list(encoder.tensors.values())
    return text + repr([[each.shape for each in tensors], word_sums(tensors, CPU).tolist()])


def of_object(name: str, tracked: Tracked) -> str | None:
    """None for what one process can't look at alone, and for a loader, which has its place."""
    value = tracked.objects[name]
    if isinstance(value, Loader) or snapshot.is_sharded(value) or hasattr(value, "gather_state"):
        return None
    return fingerprint(entries.capture(value, tracked), name)


class Departure:
    """How things stood when the script left a loop or a pass. A longer run goes on from there."""

    def __init__(self, tracked: Tracked, calls: int, metrics_bytes: int) -> None:
        self.calls, self.metrics_bytes = calls, metrics_bytes
        self._tracked = tracked
        self._modes = [(module, module.training) for module in tracked.modules()]
        self._before = self._fingerprints()

    def _fingerprints(self) -> dict[str, str]:
        found = {}
        for name in self._tracked.objects:
            # This runs while a generator is closed, where an error is lost. A save raises it.
            with suppress(SamestepError):
                found[name] = of_object(name, self._tracked)
        return {name: each for name, each in found.items() if each}

    def edited(self) -> list[str]:
        now = self._fingerprints()
        return [name for name, each in self._before.items() if now.get(name, each) != each]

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
