"""The detector for `samestep run --ranks`, where each rank says whom it waits for."""

import signal
from typing import Any, ClassVar

from samestep.base import statuses
from samestep.base.errors import numbered
from samestep.watchdog.daemon import EXIT_S
from samestep.watchdog.detector import (
    NOTICE_AFTER_S,
    Diagnosis,
    FailureDetector,
    Words,
    signal_name,
)

SHARING_ADVICE = (
    "Under --ranks each rank holds a model of its own, with its gradients and optimizer state. Use "
    "fewer ranks or more hosts, or lanes (samestep.Run), which hold one model a process."
)
_SAME_CALLS = (
    "\nEvery rank must make the same calls. Look for an exit or a break on some ranks alone, or "
    "for unequal numbers of batches."
)
# A rank's last letters may still be on their way when it has ended.
_IN_VAIN_S = 1.5


class RankDetector(FailureDetector):
    words: ClassVar[Words] = Words(
        noun="rank",
        unit="collective",
        progress="collective",
        longer="pass --timeout",
        advice={signal.SIGKILL: f"If nobody killed it, it ran out of memory. {SHARING_ADVICE}"},
    )

    def __init__(self, hosts: list[str], timeout_s: float) -> None:
        super().__init__(hosts, timeout_s)
        self._statuses: dict[int, dict[str, Any]] = {}
        self.gists: dict[str, str] = {}
        self._changed_at: dict[int, float] = {}
        # For each rank that has ended, in that order: its exit status, and when.
        self._exits: dict[int, tuple[int, float]] = {}
        self._is_stopping = self._was_interrupted = False

    @property
    def status(self) -> int:
        """That of the first rank to end with one, as a shell would give it."""
        first = next((status for status, _ in self._exits.values() if status), 0)
        return 128 - first if first < 0 else first

    def hear(self, rank: int, news: dict[str, Any], now: float) -> None:
        kind, status = news["kind"], news.get("status")
        if kind == "signal":
            self._is_stopping = True
        elif kind == "exiting":
            self._processes[rank].waiting_since = None
        elif kind == "failed":
            self._was_interrupted |= news["interrupted"]
            self.gists[news["report"]] = news["gist"]
        elif kind == "status":
            if news["progress"] != self._processes[rank].progress:
                self._changed_at[rank] = now
            self._statuses[rank] = news
        elif kind == "gone" and status is not None:
            self._exits[rank] = status, now
            # An exit is the script's own decision. The others go on, until they need that rank.
            if status >= 0 or (self._is_stopping and -status in (signal.SIGINT, signal.SIGTERM)):
                news = {**news, "kind": "done"}
        super().hear(rank, news, now)
        if news.get("queued"):  # to wait while others take their turns is no sign of anything
            for each in self._processes:
                each.waiting_since, each.moved_at = None, now

    def verdict(self, now: float) -> Diagnosis | None:
        found = super().verdict(now)
        otherwise = statuses.INTERRUPTED if self._was_interrupted else statuses.FAILED
        return found and Diagnosis(found.report, self.status or otherwise)

    def farewell(self) -> str | None:
        """Once all have ended: what to say if they haven't finished."""
        ended = [rank for rank, (status, _) in self._exits.items() if status]
        if self._is_stopping and any(status < 0 for status, _ in self._exits.values()):
            return f"stopped by {signal_name(-min(status for status, _ in self._exits.values()))}."
        return f"{self._exit_of(ended[0])}." if ended else None

    def _exit_of(self, rank: int) -> str:
        status, process = self._exits[rank][0], self._processes[rank]
        how = f"exited with status {status}" if status >= 0 else f"ended on {signal_name(-status)}"
        return f"rank {rank} {how} after {process.step} collective(s), at {process.site}"

    def _stuck(self, now: float) -> Diagnosis | None:
        return self._absent(now) or self._deadlocked(now) or self._left_behind(now)

    def _absent(self, now: float) -> Diagnosis | None:
        for rank, process in self._active().items():
            if self._is_stopping and process.waiting_since is None:
                continue  # its handler may be saving
            for other, call, site in self._statuses.get(rank, {}).get("needs", ()):
                if other not in self._exits:
                    continue
                since = max(self._exits[other][1], self._changed_at[rank])
                if process.spoke_at - since >= _IN_VAIN_S:
                    return Diagnosis(
                        f"{self._exit_of(other)}, and rank {rank} still needs it in {call}, at "
                        f"{site}.{'' if self._is_stopping else _SAME_CALLS}"
                    )
        return None

    def _deadlocked(self, now: float) -> Diagnosis | None:
        waits, news = self._waits(now), [self._statuses.get(rank, {}) for rank in self._active()]
        # Another thread of the script might yet make the call that is missing.
        has_threads = any(each.get("threads") for each in news)
        if any(each.get("stalled") for each in news):
            return self._stalled(now) if len(waits) == len(news) else None
        limit_s = self._timeout_s if has_threads else min(NOTICE_AFTER_S, self._timeout_s)
        if not waits or len(waits) < len(news) or min(waits.values()) < limit_s:
            return None
        broken = dict.fromkeys(line for each in news for line in each["broken"])
        advice = (
            f"Connections have failed ({'; '.join(list(broken)[:4])}). Let the hosts reach each "
            "other on any port."
            if broken
            else "The members of a group must make the same calls, and a send needs its receive."
        )
        return Diagnosis(f"the ranks wait for each other:{self._table(now)}\n{advice}")

    def _stalled(self, now: float) -> Diagnosis | None:
        if (waited_s := min(self._waits(now).values())) < self._timeout_s:
            return None
        ranks = [rank for rank, each in self._active().items() if each.stalled]
        return Diagnosis(
            f"a kernel of {numbered('rank', ranks[:8])} has been stuck for {waited_s:.0f} s:"
            f"{self._table(now)}\nCheck the device. To wait longer, {self.words.longer}."
        )

    def _left_behind(self, now: float) -> Diagnosis | None:
        """After a signal the script's handlers get all the time that they take."""
        for rank, (status, when) in self._exits.items():
            if status and not self._is_stopping and self._active() and now - when > EXIT_S:
                return Diagnosis(f"{self._exit_of(rank)}, so the others are ended too.")
        return None
