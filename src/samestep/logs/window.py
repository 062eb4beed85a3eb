"""The mean loss of the last steps, which `log_every` writes to metrics.jsonl."""

from collections.abc import Mapping
from typing import Any, Protocol


class Figures(Protocol):
    """A step's result. From a GPU, only that of the step before can be read without a wait."""

    @property
    def loss(self) -> float: ...
    @property
    def skipped(self) -> bool: ...
    @property
    def metrics(self) -> Mapping[str, Any]: ...


class LossWindow:
    """It is saved with the run, so that a resume in its middle gives the same row."""

    def __init__(self) -> None:
        self._sum, self._calls = 0.0, 0
        self._unread: Figures | None = None

    def add(self, result: Figures | None) -> None:
        last, self._unread = self._unread, result
        if last is not None and not last.skipped:
            self._sum += last.loss
            self._calls += 1

    def take_mean(self) -> float | None:
        self.add(None)
        mean = self._sum / self._calls if self._calls else None
        self._sum, self._calls = 0.0, 0
        return mean

    def saved(self) -> dict[str, Any]:
        """The checkpoint's key, which an empty window leaves out."""
        self.add(None)
        return {"loss_window": [self._sum, self._calls]} if self._calls else {}

    def restore(self, saved: dict[str, Any]) -> None:
        self._sum, self._calls = saved.get("loss_window", (0.0, 0))
