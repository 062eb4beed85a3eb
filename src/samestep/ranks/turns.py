"""Lets a few of a host's ranks compute at a time. Turns decide the speed, and never a result.

A rank gives its turn up when it waits in a call. The supervisor takes it from a rank that waits
for anything else, and that rank goes on without one until its next call.
"""

import multiprocessing
import time
from collections.abc import Sequence
from dataclasses import dataclass

from samestep.base.partition import share
from samestep.watchdog.daemon import Process

# A rank waits if it is asleep, and has used less than this share of a core since the last look.
_IDLE_SHARE = 0.5
# A loop that polls without sleeping looks like work, so a turn has an end.
LONGEST_TURN_S = 10.0


class Turn:
    """One rank's claim on the turns of its `pool`. Both are semaphores, shared through the fork."""

    def __init__(self, pool: "multiprocessing.synchronize.Semaphore") -> None:
        self._pool, self._held = pool, multiprocessing.get_context("fork").Semaphore(0)
        self.is_queued = False

    @property
    def is_held(self) -> bool:
        return self._held.get_value() > 0

    def take(self) -> None:
        if not self.is_held:
            self.is_queued = True
            try:
                self._pool.acquire()
                self._held.release()
            finally:
                self.is_queued = False

    def give(self) -> None:
        """The rank or the supervisor may call it. Only one of them finds the turn held."""
        if self._held.acquire(block=False):
            self._pool.release()

    def add_to_pool(self) -> None:
        self._pool.release()


def deal(ranks: int, at_once: int, devices: int) -> list[Turn]:
    """One for each rank, or none if all may compute at once. Each device has turns of its own."""
    if at_once >= ranks:
        return []
    pools = max(1, devices)
    semaphore = multiprocessing.get_context("fork").Semaphore
    made = [semaphore(len(share(at_once, pools, index))) for index in range(pools)]
    return [Turn(made[rank % pools]) for rank in range(ranks)]


@dataclass
class _Look:
    calls: int
    since: float
    at: float
    used_s: float


class Keeper:
    """The supervisor's side."""

    def __init__(self, turns: Sequence[Turn]) -> None:
        self._turns = turns
        self._looks: dict[int, _Look] = {}

    @property
    def is_rationing(self) -> bool:
        return bool(self._turns)

    def look(self, index: int, process: Process, calls: int, now: float) -> None:
        """At a live rank, which has made so many `calls`."""
        before = self._looks.pop(index, None)
        if not self._turns or not (turn := self._turns[index]).is_held:
            return
        look = self._looks[index] = _Look(calls, now, time.monotonic(), process.used_s())
        if before and before.calls == calls:
            look.since = before.since
            is_idle = look.used_s - before.used_s < _IDLE_SHARE * (look.at - before.at)
            if (is_idle and not process.is_running()) or now - look.since > LONGEST_TURN_S:
                turn.give()

    def release(self, index: int) -> None:
        """For a rank that has ended."""
        if self._turns:
            self._turns[index].give()

    def open_all(self) -> None:
        """From now on no rank waits for a turn: the run is ending, and has little time for it."""
        for turn in self._turns:
            turn.add_to_pool()
        self._turns = []
