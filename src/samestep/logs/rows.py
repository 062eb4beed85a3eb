"""The rows of metrics.jsonl: those of `run.log`, and the mean loss that `log_every` writes."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from samestep.base import limits
from samestep.base.errors import SamestepError, notice
from samestep.logs.event_file import EventFile


def plain(value: Any, depth: int = 0) -> Any:
    """`value` as JSON data. JSON has no NaN or infinity, so those become null."""
    if depth >= limits.NESTING:
        raise SamestepError(f"{limits.too_deep('The row for run.log')}. Log a flat dict.")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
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
    """The file of rows. A resume that trains cuts it back to its length at the checkpoint."""

    def __init__(self, path: Path, size: int, tensorboard: bool) -> None:
        self.path, self._tensorboard = path, tensorboard
        self._expected = size
        self.size = min(size, path.stat().st_size) if path.exists() else 0
        self._descriptor: int | None = None
        # The rows of a resumed script that has yet to train, each with whether it may be logged
        # for the second time.
        self.held: list[tuple[dict[str, Any], bool]] = []
        self._copy: EventFile | None = None

    def add(self, row: dict[str, Any], may_be_known: bool) -> None:
        if self._descriptor is None or may_be_known:
            self.held.append((row, may_be_known))
        else:
            self.open(row["step"])
            self.write(row)

    def open(self, step: int, cut: bool = True) -> None:
        """Cuts the file back, and adds the held rows that it doesn't have."""
        with self._explained():
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
                self._cut(self._descriptor, self.size if cut else self.path.stat().st_size, step)
                self._copy = EventFile(self.path, step) if self._tensorboard else None
            if self.held:
                held, self.held = self.held, []
                known, later = (
                    Counter(
                        _stepless(e.decode(errors="replace").strip()) for e in self._lines(start)
                    )
                    for start in (0, self._expected)
                )
                for row, may_be_known in held:
                    later[text := _stepless(json.dumps(row))] -= 1
                    if not known[text] if may_be_known else cut or later[text] < 0:
                        self.write(row)

    def _lines(self, start: int) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(start)
            yield from limits.lines(file, self.path)

    def _cut(self, descriptor: int, size: int, step: int) -> None:
        if size and os.pread(descriptor, 1, size - 1) != b"\n":
            start = max(0, size - limits.FILE_BYTES)
            size = start + os.pread(descriptor, size - start, start).rfind(b"\n") + 1
        if size < self._expected:
            notice(
                f"{self.path} has {size:,} bytes of whole rows, and had {self._expected:,} at the "
                "checkpoint. The rows in between are lost, and new ones follow the last whole one."
            )
        self._keep_scores(size, step)
        os.ftruncate(descriptor, size)
        self.size = size

    def _keep_scores(self, size: int, step: int) -> None:
        """Training will write its own rows again, but not those of a script that only scored."""
        rows = []
        with suppress(limits.LimitError):  # what is past the limit is no row
            for row in self._lines(size):
                if not row.startswith(b'{"step": %d,' % step):
                    return
                rows.append(row)
        if step and rows:
            (aside := self.path.parent / "set-aside").mkdir(exist_ok=True)
            with (aside / self.path.name).open("ab") as file:
                file.writelines(rows)

    def inherit(self, size: int, rows: list[dict[str, Any]], step: int) -> None:
        """This process takes the place of the main one, which has written `size` bytes."""
        self.size = self._expected = size
        self.open(step)
        for row in rows:
            self.write(row)

    def append_held(self, step: int) -> None:
        """For a script that has ended without training. No row is cut."""
        if self.held:
            self.open(step, cut=False)

    def write(self, row: dict[str, Any]) -> None:
        assert self._descriptor is not None
        data = (json.dumps(row) + "\n").encode()
        if len(data) > limits.FILE_BYTES:
            raise SamestepError(
                f"The row for run.log has {len(data):,} bytes, and the limit is "
                f"{limits.FILE_BYTES:,}. Save large arrays in files of your own."
            )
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
        except limits.LimitError as error:
            raise SamestepError(f"{error}. Remove that, then run the same command again.") from None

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


class Loggable(Protocol):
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
        self._unread: Loggable | None = None

    def add(self, result: Loggable | None) -> None:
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
