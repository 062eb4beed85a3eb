"""The mean loss of the last steps, which `log_every` writes to metrics.jsonl."""

from typing import Any


class LossWindow:
    """It is saved with the run, so that a resume in its middle gives the same row."""

    def __init__(self) -> None:
        self._sum, self._calls = 0.0, 0

    def add(self, loss: float) -> None:
        self._sum += loss
        self._calls += 1

    def take_mean(self) -> float | None:
        mean = self._sum / self._calls if self._calls else None
        self._sum, self._calls = 0.0, 0
        return mean

    def saved(self) -> dict[str, Any]:
        """The checkpoint's key, which an empty window leaves out."""
        return {"loss_window": [self._sum, self._calls]} if self._calls else {}

    def restore(self, saved: dict[str, Any]) -> None:
        self._sum, self._calls = saved.get("loss_window", (0.0, 0))
