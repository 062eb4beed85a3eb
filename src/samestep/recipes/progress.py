"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
import time
from typing import Any

from tqdm import tqdm

from samestep import Run

_LINE_EVERY_S = 5.0


class Progress:
    """Shows the smoothed loss and the rate. Only the main process shows anything."""

    def __init__(self, run: Run, total_steps: int, unit: str = "samples") -> None:
        self._run, self._total, self._unit = run, total_steps, unit
        self._bar: tqdm[Any] | None = None
        if run.is_main and sys.stderr.isatty() and run.steps < total_steps:
            self._bar = tqdm(total=total_steps, initial=run.steps, unit="step", leave=False)
        self._loss: float | None = None
        self._count = 0
        self._since = time.perf_counter()

    def update(self, loss: float, count: int) -> None:
        self._loss = loss if self._loss is None else 0.98 * self._loss + 0.02 * loss
        self._count += count
        seconds = time.perf_counter() - self._since
        if (
            seconds < (_LINE_EVERY_S if self._bar is None else 0.2)
            and self._run.steps < self._total
        ):
            return
        text = f"loss {self._loss:.4f}  {self._count / seconds:,.0f} {self._unit}/s"
        self._count, self._since = 0, time.perf_counter()
        if self._bar is None:
            self._run.print(f"step {self._run.steps}/{self._total}  {text}")
        else:
            self._bar.update(self._run.steps - self._bar.n)
            self._bar.set_postfix_str(text)

    def log(self, values: dict[str, Any]) -> None:
        """`run.log`, above the bar."""
        if self._bar is not None:
            self._bar.clear()
        self._run.log(values)
        if self._bar is not None:
            self._bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
