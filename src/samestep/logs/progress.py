"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import contextlib
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TextIO

from samestep.base.stopwatch import WAITING, Straggler

BAR_EVERY_S = 0.1
LINE_EVERY_S = 5.0
# The rate that is shown forgets with this time constant.
_RATE_MEMORY_S = 3.0
_BAR_COLUMNS = range(10, 41)


def is_terminal(stream: TextIO | None) -> bool:
    # A script's own stand-in for a stream may have only `write` and `flush`.
    whole = all(hasattr(stream, name) for name in ("isatty", "fileno", "encoding"))
    return stream is not None and whole and stream.isatty() and os.environ.get("TERM") != "dumb"


class StatusLine:
    """A terminal's last line, which gives way to all other output. It uses no escape code."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._pid = os.getpid()
        self._drawn = 0
        self._line_is_taken = False

    def draw(self, text: str, fraction: float | None) -> None:
        if self._line_is_taken:
            return
        columns = os.get_terminal_size(self._stream.fileno()).columns or 80
        room = min(columns - len(text) - 8, _BAR_COLUMNS[-1])
        if fraction is not None and room in _BAR_COLUMNS:
            full, empty = "█░" if "utf" in (self._stream.encoding or "").lower() else "#-"
            done = int(fraction * room)
            text = f"{int(fraction * 100):3}% {full * done}{empty * (room - done)}  {text}"
        # It fills the line, so that what another process prints begins on the next one.
        self._write(f"\r{text[:columns]:<{columns}}")
        self._drawn = columns

    def clear(self) -> None:
        if self._drawn and os.getpid() == self._pid:
            drawn, self._drawn = self._drawn, 0
            self._write(f"\r{' ' * drawn}\r")

    def give_way(self, stream: TextIO, text: str) -> None:
        """The script is about to write `text`. An unfinished line, such as its own bar, stays."""
        if text:
            self.clear()
            if is_terminal(stream):
                self._line_is_taken = not text.endswith(("\n", "\r"))

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()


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
        speed = rate(self._amount / self._seconds, unit)
        text = progress(now.step, total, now.loss, speed, left_s)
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


# The progress line and the run's last line, as pure functions.


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.{(seconds < 9.95) + (seconds < 0.095)}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def rate(per_s: float, unit: str) -> str:
    return f"{per_s:,.{0 if per_s >= 10 else 2}f} {unit}/s"


def progress(step: int, total: int | None, loss: float, speed: str, left_s: float | None) -> str:
    parts = [f"step {step}" + (f"/{total}" if total else ""), f"loss {loss:#.4g}", speed]
    return "  ".join([*parts, f"{duration(left_s)} left"] if left_s else parts)


def time_split(steps: int, speed: str, seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values())
    shares = [
        f"{'waiting for others' if phase == WAITING else phase} {spent / total:.0%}"
        for phase, spent in sorted(seconds.items(), key=lambda item: -item[1])
        if spent >= 0.005 * total
    ]
    counted = f"{steps:,} step{'s' * (steps != 1)}"
    return f"{counted} in {duration(total)}, {speed}: {', '.join(shares)}."


def blame(slow: Straggler, hosted: Sequence[int]) -> str:
    """`hosted` counts each process's lanes."""
    advice = "Look at its host's load and its lanes' samples."
    if hosted[slow.rank] > min(hosted):
        advice = (
            f"It hosts {hosted[slow.rank]} lanes and another hosts {min(hosted)}; use a process "
            f"count that divides {sum(hosted)}."
        )
    return (
        f"Process {slow.rank} was last in {slow.share_of_calls:.0%} of the calls, and the others "
        f"waited {duration(slow.waited_s)} for it. {advice}"
    )
