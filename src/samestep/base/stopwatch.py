"""Where a process's time goes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple

import torch

from samestep.base import compat

# OTHER is the script's own code between calls, and samestep's bookkeeping.
PHASES = DATA, COMPUTE, WAITING, EXCHANGE, UPDATE, SAVING, OTHER = (
    "data",
    "compute",
    "waiting",
    "exchange",
    "update",
    "saving",
    "other",
)
NO_BLOCK = nullcontext()


class Straggler(NamedTuple):
    rank: int
    share_of_calls: float
    waited_s: float  # while every other process was ready


class Stopwatch:
    """Exactly one phase runs at any moment, so the phases add up to the time since `restart`."""

    def __init__(self) -> None:
        self._phase = OTHER
        self.restart()

    def restart(self) -> None:
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self.started = self._since = self._met = perf_counter()
        # By rank, the calls to which that process came last. All processes count the same.
        self.came_last: Counter[int] = Counter()
        self._late_us: Counter[int] = Counter()

    def switch(self, phase: str) -> str:
        """Returns the phase that has ended."""
        now, ended = perf_counter(), self._phase
        self._seconds[ended] += now - self._since
        self._phase, self._since = phase, now
        return ended

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        outer = self.switch(phase)
        try:
            yield
        finally:
            self.switch(outer)

    def seconds(self) -> dict[str, float]:
        self.switch(self._phase)
        return dict(self._seconds)

    def busy_us(self) -> int:
        """Since the last call's all-gather. Hosts share no clock, but all left that together."""
        return int((perf_counter() - self._met) * 1e6)

    def met(self, busy_us: Sequence[int]) -> None:
        """Takes each process's `busy_us` at the all-gather that ends a call."""
        self._met = perf_counter()
        if len(busy_us) > 1:
            second, longest = sorted(busy_us)[-2:]
            last = busy_us.index(longest)
            self.came_last[last] += 1
            self._late_us[last] += longest - second

    def straggler(self) -> Straggler | None:
        """The process that was last in four calls of five, if that cost a tenth of the time."""
        calls = self.came_last.total()
        if calls < 10:
            return None
        [(rank, times)] = self.came_last.most_common(1)
        found = Straggler(rank, times / calls, self._late_us[rank] / 1e6)
        costly = found.waited_s >= 0.1 * (self._met - self.started)
        return found if found.share_of_calls >= 0.8 and costly else None


def profiled(name: str) -> AbstractContextManager[Any]:
    """Names a block in `torch.profiler`, at almost no cost while none is running."""
    return torch.profiler.record_function(name) if compat.is_profiling() else NO_BLOCK
