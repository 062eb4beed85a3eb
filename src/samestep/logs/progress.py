"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import contextlib
import math
import sys
from typing import NamedTuple, TextIO

from samestep.logs import wording
from samestep.logs.terminal import StatusLine, is_terminal

BAR_EVERY_S = 0.1
LINE_EVERY_S = 5.0
# The rate that is shown forgets with this time constant.
_RATE_MEMORY_S = 3.0


class Reading(NamedTuple):
    """Where training stands. `seconds` and the `amount` of samples count from the first call."""

    seconds: float
    step: int
    amount: float
    loss: float


class Progress:
    def __init__(self, stream: TextIO | None) -> None:
        """`stream` is stderr without the copy to the log file, which a bar would flood."""
        self._bar = StatusLine(stream) if stream and is_terminal(stream) else None
        self.due_s = 0.0 if self._bar else LINE_EVERY_S
        self.is_bar = self._bar is not None
        self._last = Reading(0.0, 0, 0.0, math.nan)
        self._amount = self._seconds = 0.0

    def show(self, first: Reading, now: Reading, total: int | None, unit: str) -> None:
        seconds = now.seconds - self._last.seconds
        kept = math.exp(-seconds / _RATE_MEMORY_S)
        self._amount = kept * self._amount + now.amount - self._last.amount
        self._seconds = kept * self._seconds + seconds
        self._last = now
        self.due_s = now.seconds + (BAR_EVERY_S if self._bar else LINE_EVERY_S)
        left_s = None
        # The first step may compile, so it says little about the rest.
        if total and now.step > first.step:
            left_s = (total - now.step) * (now.seconds - first.seconds) / (now.step - first.step)
        speed = wording.rate(self._amount / self._seconds, unit)
        text = wording.progress(now.step, total, now.loss, speed, left_s)
        with contextlib.suppress(OSError):  # a terminal that has hung up must not end the run
            if self._bar:
                self._bar.draw(text, now.step / total if total else None)
            else:
                print(text, file=sys.stderr, flush=True)

    def give_way(self, stream: TextIO, text: str) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.give_way(stream, text)

    def close(self) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.clear()
