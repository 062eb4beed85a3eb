"""Notices what the script's own code has changed in the tracked objects."""

import copy
import json
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.optim import Optimizer

from samestep import _torch
from samestep.checkpoint import entries, snapshot
from samestep.checkpoint.tracked import Tracked
from samestep.codec import Encoder
from samestep.digests import word_sums
from samestep.errors import SamestepError
from samestep.loop.loader import Loader
from samestep.parallel.optimizer import StepListener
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


class Updates:
    """Watches the updates of the weights: by `run.step`, and by any optimizer's own `step`."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self.close = StepListener(self._on_step).remove
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._samples: list[torch.Tensor] = []
        self._calls = 0
        # The objects that `fn` changes, which then hold what their process's lanes have seen.
        self.by_lanes: set[str] = set()

    def _on_step(self, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)
        self.note()

    def _sample(self) -> list[torch.Tensor]:
        found = []
        for optimizer in self._tracked.optimizers().values():
            parameters = reversed(optimizer.param_groups[-1]["params"])
            last = next((each for each in parameters if each.requires_grad), None)
            if last is not None and last.layout is torch.strided and last.is_contiguous():
                found.append(last.detach().as_strided((min(last.numel(), 64),), (1,)))
        return found

    def note(self) -> None:
        self._samples = [each.clone() for each in self._sample()]

    def weights_were_edited(self) -> bool:
        """Since their last update, as when a moving average is swapped in for an evaluation."""
        pairs = zip(self._samples, self._sample(), strict=False)
        return any(old.dtype != new.dtype or not torch.equal(old, new) for old, new in pairs)

    @contextmanager
    def training_call(self) -> Iterator[None]:
        self._calls += 1
        names = snapshot.plain_objects(self._tracked) if self._calls <= 2 else []
        before = {name: of_object(name, self._tracked) for name in names}
        yield
        self.by_lanes.update(k for k in names if of_object(k, self._tracked) != before[k])
        self.note()

    def unsaved(self, saved: Iterable[torch.Tensor]) -> list[str]:
        """The optimizers that step and whose state isn't among `saved`, not even in another's."""
        storages = set(map(_torch.storage_id, saved)) if self._stepped else set()
        tracked = list(self._tracked.objects.values())
        return [
            type(optimizer).__name__
            for optimizer in self._stepped
            if not any(optimizer is each for each in tracked) and not snapshot.is_sharded(optimizer)
            if any(
                isinstance(value, torch.Tensor)
                and value.layout is torch.strided
                and _torch.storage_id(value) not in storages
                for state in optimizer.state.values()
                for value in state.values()
            )
        ]


class Departure:
    """How things stood when the script left a loop or a pass. A longer run goes on from there."""

    def __init__(
        self, tracked: Tracked, state: dict[str, Any], calls: int, metrics_bytes: int
    ) -> None:
        self.state = copy.deepcopy(state)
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
