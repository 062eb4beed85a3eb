"""Decides from the daemons' news what is wrong, and who is to blame. It does no I/O."""

import signal
from dataclasses import dataclass
from typing import Any

from samestep.errors import numbered

NOTICE_AFTER_S = 10.0
# The first news of a failure is often a bystander's, so the verdict waits for the rest.
_GATHER_S = 0.3
_STALE_S = 3.0
_ADVICE: dict[int, str] = {
    signal.SIGKILL: "If nobody killed it, it ran out of memory: use more lanes, a smaller batch or "
    "fewer processes.",
    signal.SIGTERM: "A run that has a folder saves before it stops on this signal.",
}


@dataclass
class _Process:
    host: str
    step: int = 0
    site: str = "its start"
    progress: object = None
    stalled: bool = False  # its device
    waiting_since: float | None = None
    spoke_at: float = 0.0  # the process itself, which needs the GIL for that
    alive_at: float = 0.0  # its daemon, on seeing it run
    stopped: bool = False
    left: bool = False  # its `with` block, through an exception that it may yet catch
    done: bool = False

    @property
    def where(self) -> str:
        return f"had done {self.step} step(s), and was last seen at {self.site}"


class FailureDetector:
    def __init__(self, hosts: list[str], timeout_s: float) -> None:
        self._processes = [_Process(host) for host in hosts]
        self._timeout_s = timeout_s
        # A cause weighs 0 for a bystander's error, 1 for NCCL's and 2 for any other. The first of
        # the heaviest is reported.
        self._causes: list[tuple[int, str]] = []
        self._failed_at: float | None = None
        self._noticed: set[object] = set()

    @property
    def all_done(self) -> bool:
        return all(each.done for each in self._processes) and self._failed_at is None

    def hear(self, rank: int, news: dict[str, Any], now: float) -> None:
        process, kind = self._processes[rank], news["kind"]
        process.step = news.get("step", process.step)
        if kind == "status":
            waits, was_away = news["waiting"] or news["stalled"], now - process.spoke_at > _STALE_S
            if not waits or was_away or news["progress"] != process.progress:
                process.waiting_since = None
            if waits and process.waiting_since is None:
                process.waiting_since = now
            process.site, process.stalled = news["site"], news["stalled"]
            process.progress, process.spoke_at = news["progress"], now
        elif kind == "pulse":
            process.stopped = news["stopped"]
            process.alive_at = process.alive_at if process.stopped else now
        elif kind in ("failed", "left"):
            self._causes.append((news["guilt"], news["report"]))
            process.left = True
            if kind == "failed" and self._failed_at is None:
                self._failed_at = now
        elif kind == "done":
            process.done = True
        elif kind == "gone" and not process.done:
            process.done = True
            if not process.left:
                self._causes.append((2, self._death(rank, news.get("status"))))
                self._failed_at = now if self._failed_at is None else self._failed_at

    def _death(self, rank: int, status: int | None) -> str:
        process = self._processes[rank]
        if status is None:
            how, advice = "died", "If it was killed or ran out of memory, the system's log says so."
        elif status >= 0:
            how, advice = f"exited with status {status}", "Let every process run to the end."
        else:
            how = f"was killed by {signal.Signals(-status).name}"
            advice = _ADVICE.get(-status, "Native code crashed, or the signal came from outside.")
        return f"process {rank} on {process.host} {how}.\nIt {process.where}.\n{advice}"

    def verdict(self, now: float) -> str | None:
        """The report with which the run must end, if it must."""
        if self._failed_at is not None:
            weight, report = max(self._causes, key=lambda cause: cause[0])
            patience = _GATHER_S if weight == 2 else 4 * _GATHER_S
            return report if now - self._failed_at >= patience else None
        if frozen := self._frozen(now, self._timeout_s):
            return (
                f"{self._describe(frozen, now)}.\nThe run ends. Check that host and its "
                "network, then run the same command again. To wait longer, pass timeout_s to Run."
            )
        return self._stuck(now)

    def _waits(self, now: float) -> dict[int, float]:
        """By rank, how long a process has waited for the others or for its device."""
        return {
            rank: now - each.waiting_since
            for rank, each in enumerate(self._processes)
            if each.waiting_since is not None and now - each.spoke_at < _STALE_S and not each.done
        }

    def _stuck(self, now: float) -> str | None:
        """Where all wait, nobody is merely slow."""
        waits = self._waits(now)
        if len(waits) < len(self._processes) or min(waits.values()) < self._timeout_s:
            return None
        states: dict[str, list[int]] = {}
        for rank, each in enumerate(self._processes):
            state = "the device finishes nothing" if each.stalled else "waiting"
            states.setdefault(f"{state}, after step {each.step}, at {each.site}", []).append(rank)
        table = "".join(f"\n  {numbered('process', v[:8])}: {k}" for k, v in states.items())
        what = "kernel or transfer" if any(each.stalled for each in self._processes) else "transfer"
        return (
            f"a {what} is stuck: no process has got further for {min(waits.values()):.0f} s."
            f"{table}\nThe run ends. Check the devices and the network (NCCL_DEBUG=INFO shows "
            "more), then run the same command again. To wait longer, pass timeout_s to Run."
        )

    def notice(self, now: float) -> str | None:
        """Something that the user should know while the run goes on. Each is given once."""
        if frozen := self._frozen(now, NOTICE_AFTER_S):
            text = f"{self._describe(frozen, now)}. The run ends after {self._timeout_s:.0f} s."
            return self._once(("frozen", frozen[0], self._processes[frozen[0]].alive_at), text)
        waits = self._waits(now)
        slow = [r for r, each in enumerate(self._processes) if r not in waits and not each.done]
        if (
            not slow
            or max(waits.values(), default=0) < NOTICE_AFTER_S
            or self._frozen(now, _STALE_S)
        ):
            return None
        first, waiter = self._processes[slow[0]], self._processes[min(waits)]
        busy = "in a long call, last seen" if now - first.spoke_at > _STALE_S else "busy"
        text = (
            f"waiting for {numbered('process', slow[:8])}, alive and {busy} at {first.site}. "
            f"Process {min(waits)} has waited {NOTICE_AFTER_S:.0f} s at {waiter.site}; "
            "the run goes on."
        )
        return self._once((slow[0], waiter.site), text)

    def _once(self, key: object, text: str) -> str | None:
        if key in self._noticed:
            return None
        self._noticed.add(key)
        return text

    def _frozen(self, now: float, limit_s: float) -> list[int]:
        active = [(rank, each) for rank, each in enumerate(self._processes) if not each.done]
        if all(each.stopped for _, each in active):
            for _, each in active:  # the whole job is suspended, which is no failure
                each.alive_at = now
        return [rank for rank, each in active if now - each.alive_at >= limit_s]

    def _describe(self, frozen: list[int], now: float) -> str:
        first = self._processes[frozen[0]]
        state = (
            "frozen (stopped by a signal)"
            if first.stopped
            else "silent (its host is cut off or frozen)"
        )
        return (
            f"{numbered('process', frozen[:8])} on {first.host}: {state} for "
            f"{now - first.alive_at:.0f} s. It {first.where}"
        )
