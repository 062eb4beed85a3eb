"""The rows of metrics.jsonl: those of `run.log`, and the mean loss that `log_every` writes."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from samestep.errors import SamestepError
from samestep.logs.events import EventFile


def plain(value: Any) -> Any:
    """`value` as JSON data. JSON has no NaN or infinity, so those become null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "__float__"):
        return float(value) if math.isfinite(value) else None
    raise SamestepError(
        f"run.log can't write a {type(value).__name__}. Log numbers, text, tensors or lists."
    )


def line(row: dict[str, Any]) -> str:
    def short(value: Any) -> str:
        if isinstance(value, list) and len(value) > 10:
            return f"[{len(value)} values]"
        if isinstance(value, list):
            return f"[{', '.join(map(short, value))}]"
        return (
            "nan" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
        )

    return "  ".join(f"{name} {short(value)}" for name, value in row.items())


def _stepless(text: str) -> str:
    """A row that is logged above the loop has another step after a resume, and is the same row."""
    return text.partition(", ")[2]


class MetricsLogger:
    """The file of rows. A resume cuts it back to the length that it had at the checkpoint."""

    def __init__(self, path: Path, size: int, tensorboard: bool) -> None:
        self.path, self._tensorboard = path, tensorboard
        self.size = min(size, path.stat().st_size) if path.exists() else 0
        self._descriptor: int | None = None
        # Rows of a resumed script that may be logging for the second time.
        self.held: list[dict[str, Any]] = []
        self._copy: EventFile | None = None

    def open(self, step: int) -> None:
        """Cuts the file back, and adds the held rows that it doesn't have."""
        with self._explained():
            if self._descriptor is None:
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                self._descriptor = os.open(self.path, flags, 0o666)
                os.ftruncate(self._descriptor, self.size)
                self._copy = EventFile(self.path, step) if self._tensorboard else None
            if self.held:
                held, self.held = self.held, []
                known = set(map(_stepless, self.path.read_text(errors="replace").splitlines()))
                for row in held:
                    if _stepless(json.dumps(row)) not in known:
                        self.write(row)

    def write(self, row: dict[str, Any]) -> None:
        assert self._descriptor is not None
        data = (json.dumps(row) + "\n").encode()
        with self._explained():
            while data:
                written = os.write(self._descriptor, data)
                self.size, data = self.size + written, data[written:]
            if self._copy:
                self._copy.write(row)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SamestepError(
                f"Can't write {error.filename or self.path}: {error.strerror}. Free some space or "
                "fix the folder's permissions, then run the same command again."
            ) from None

    def sync(self) -> None:
        if self._descriptor is not None:
            os.fsync(self._descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        if self._copy:
            with self._explained():
                self._copy.close()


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
