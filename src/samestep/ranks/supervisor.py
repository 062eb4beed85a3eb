"""The parent of a host's ranks: it keeps their turns, passes signals on, and sees how they end.

It is their watchdog daemon too. The first host's supervisor is the hub, to which the others pass
their ranks' news, and which alone decides.
"""

import contextlib
import os
import selectors
import signal
from collections import deque
from pathlib import Path
from typing import Any

from samestep.base import statuses
from samestep.base.errors import notice
from samestep.comm.clock import RunningClock
from samestep.ranks import arithmetic, strays, turns
from samestep.ranks.job import SAVE_S, Job
from samestep.ranks.seat import Seat
from samestep.watchdog.daemon import EXIT_S, PULSE_S, Link, Process
from samestep.watchdog.detector import Diagnosis
from samestep.watchdog.ranks import RankDetector

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_LOOK_EVERY_S = 0.02
# After the report, a rank has this long to end by itself before it gets SIGTERM.
_GRACE_S = 2.0
# How long a signal waits for the ranks to be level.
_LEVEL_S, _SETTLE_S = 3.0, 0.2
_MOST_REPORTS = 4


class Child:
    def __init__(self, seat: Seat, pid: int, link: Link) -> None:
        self.seat, self.pid, self.link = seat, pid, link
        self.process = Process(pid)
        self.status: int | None = None
        self.is_killed = False

    @property
    def calls(self) -> int:
        return self.seat.cells.calls[0]


class Supervisor:
    def __init__(
        self,
        job: Job,
        children: list[Child],
        hosts: list[range],
        names: list[str],
        links: list[Link],
    ) -> None:
        """`names` has each rank's host. `links` lead to the other hosts, or to the first."""
        self._job, self._children, self._first_name = job, children, names[0]
        self._keeper = turns.Keeper([c.seat.turn for c in children if c.seat.turn])
        is_hub = children[0].seat.rank == 0
        self._detector = RankDetector(names, job.timeout_s) if is_hub else None
        self._hub = None if is_hub else links[0]
        self._members = dict(zip(links, hosts[1:], strict=True)) if is_hub else {}
        self._selector = selectors.DefaultSelector()
        for each in (*links, *(child.link for child in children)):
            self._selector.register(each, selectors.EVENT_READ)
        self._tallies: list[list[int]] = []
        self._clock = RunningClock()
        self._now = self._heard_at = self._pulsed_at = self._looked_at = 0.0
        # Signals that have come, and the one that waits for the ranks to be level, with its limit.
        self._signals: deque[int] = deque()
        self._held: tuple[int, float] | None = None
        self._gate, self._gate_moved_at = 0, 0.0
        # This host's reports of failures, by their gist. None once that has been told.
        self._reports: dict[str, str | None] = {}
        self._is_stopped_here = self._is_stopped_elsewhere = False
        # The exit status, once the run's end is decided, and when that was.
        self._status: int | None = None
        self._ended_at, self._has_terminated = 0.0, False
        for number in FORWARDED:
            signal.signal(number, lambda number, _: self._signals.append(number))

    @property
    def _alive(self) -> list[Child]:
        return [each for each in self._children if each.status is None]

    def run(self) -> int:
        while self._status is None or self._alive:
            for key, _ in self._selector.select(_LOOK_EVERY_S):
                self._read(key.fileobj)
            self._now = self._clock.now()
            while self._signals:
                self._pass_on(self._signals.popleft())
            self._release_signal()
            self._look_at_children()
            if self._status is None:
                self._pulse()
                self._decide()
            if self._status is not None:
                self._see_out()
        is_regrouping = Path(os.environ["SAMESTEP_ENDED"], "regrouping").exists()
        if is_regrouping or (self._is_stopped_elsewhere and not self._is_stopped_here):
            return statuses.STOPPED  # the script may have saved and exited with 0, unfinished
        return self._status

    # News.

    def _tell(self, rank: int, news: dict[str, Any]) -> None:
        if not self._detector:
            assert self._hub
            self._hub.send(rank=rank, **news)
            return
        self._detector.hear(rank, news, self._now)
        if "tally" in news:
            self._tallies.append(news["tally"])
        if news["kind"] == "signal":
            self._broadcast(kind="stop")
            self._stop_for_another_host()

    def _broadcast(self, **news: Any) -> None:
        for link in self._members:
            link.send(**news)

    def _read(self, link: Any) -> None:
        if (messages := link.receive()) is None:
            self._selector.unregister(link)
        if link is self._hub:
            self._hear_from_hub(messages)
        elif link in self._members:
            for news in messages or ():
                self._tell(news.pop("rank"), news)
            for rank in self._members.pop(link) if messages is None else ():
                self._tell(rank, {"kind": "gone"})
        else:
            [child] = (each for each in self._children if each.link is link)
            for news in messages or ():
                self._tell(child.seat.rank, news)
                # The script's own errors. Those of samestep's calls follow from the first.
                if news.get("guilt") == 2 and not news["interrupted"]:
                    self._reports.setdefault(news["gist"], news["report"])

    def _hear_from_hub(self, messages: list[dict[str, Any]] | None) -> None:
        self._heard_at = self._now
        for news in messages or ():
            if news["kind"] == "end":
                self._end(Diagnosis(news["report"], news["status"]), news["gist"])
            elif news["kind"] == "stop":
                self._stop_for_another_host()
        if messages is None:
            self._end(Diagnosis(f"the first host ({self._first_name}) is gone. See its output."))

    def _look_at_children(self) -> None:
        is_due = self._now - self._looked_at >= _LOOK_EVERY_S
        self._looked_at = self._now if is_due else self._looked_at
        for index, child in enumerate(self._children):
            if child.status is not None:
                continue
            pid, status = os.waitpid(child.pid, os.WNOHANG)
            if pid:
                child.status = os.waitstatus_to_exitcode(status)
                self._keeper.release(index)
                self._bury(child)
            elif is_due:
                self._keeper.look(index, child.process, child.calls, self._now)

    def _bury(self, child: Child) -> None:
        # Its last words come first. A child of its own may keep the link open.
        while child.link in (key.fileobj for key, _ in self._selector.select(0)):
            self._read(child.link)
        tally = child.seat.cells.tally.tolist()
        news = {"kind": "gone", "status": child.status, "step": child.calls, "tally": tally}
        self._tell(child.seat.rank, news)

    def _pulse(self) -> None:
        if self._now - self._pulsed_at >= PULSE_S:
            self._pulsed_at = self._now
            self._broadcast(kind="pulse")
            for child in self._alive:
                state = {"step": child.calls, "stopped": child.process.is_stopped()}
                self._tell(child.seat.rank, {"kind": "pulse", **state})
            # Once a rank has made a group itself, those of its children are their own affair.
            is_unused = not any(each.calls for each in self._children)
            if is_unused and (report := strays.report(self._job.ranks)):
                news = {"report": report, "gist": "stray", "guilt": 2, "interrupted": False}
                self._tell(self._children[0].seat.rank, {"kind": "failed", **news})

    # Signals.

    def _pass_on(self, number: int) -> None:
        if number == signal.SIGUSR1:
            self._signal(number)
            return
        # A scheduler signals every host, and a script may quit at once on a second signal.
        if self._is_stopped_here or not self._is_stopped_elsewhere:
            self._stop(number)
        self._is_stopped_here = True
        self._tell(self._children[0].seat.rank, {"kind": "signal"})

    def _stop_for_another_host(self) -> None:
        if not (self._is_stopped_here or self._is_stopped_elsewhere):
            self._is_stopped_elsewhere = True
            self._stop(signal.SIGTERM)

    def _stop(self, number: int) -> None:
        """A handler may make calls, as for a save. Turns keep the ranks at different ones."""
        self._release_signal(at_once=True)
        self._held = number, self._now + _LEVEL_S * self._keeper.is_rationing
        self._keeper.open_all()

    def _release_signal(self, at_once: bool = False) -> None:
        """No rank passes the one that is furthest ahead, until all have the signal."""
        if not self._held:
            return
        number, limit = self._held
        gate = max((each.calls for each in self._alive), default=0) + 1
        # A rank may have been on its way into a call as the gate shut.
        is_settled = gate == self._gate and self._now - self._gate_moved_at >= _SETTLE_S
        is_level = all(each.calls + 1 == gate for each in self._alive)
        if at_once or self._now >= limit or (is_settled and is_level):
            self._held = None
            self._signal(number)
            self._move_gate(0)
        elif gate != self._gate:
            self._move_gate(gate)

    def _move_gate(self, gate: int) -> None:
        self._gate, self._gate_moved_at = gate, self._now
        for child in self._children:
            child.seat.cells.gate[0] = gate

    def _signal(self, number: int) -> None:
        for child in self._alive:
            os.kill(child.pid, number)

    # The end.

    def _decide(self) -> None:
        if not self._detector:
            if (silent_s := self._now - self._heard_at) > self._job.timeout_s:
                text = f"the first host ({self._first_name}) has been silent for {silent_s:.0f} s"
                self._end(Diagnosis(f"{text}, so the run ends. Check the hosts' network."))
            return
        if remark := self._detector.notice(self._now):
            _say(remark)
        verdict = self._detector.verdict(self._now)
        if not verdict and self._detector.all_done:
            verdict = Diagnosis(self._last_line(), self._detector.status)
        if verdict:
            gist = self._detector.gists.get(verdict.report, "")
            self._broadcast(kind="end", report=verdict.report, status=verdict.status, gist=gist)
            self._end(verdict, gist)

    def _last_line(self) -> str:
        assert self._detector
        if farewell := self._detector.farewell():
            return farewell
        ranks = f"{self._job.ranks} rank{'s' * (self._job.ranks > 1)}"
        digest, values = arithmetic.digest(self._tallies)
        if not values:
            return f"{ranks} summed nothing in samestep's process group, so there is no digest."
        since = " since the last restart" * (os.environ["SAMESTEP_ROUND"] != "1")
        what = f"{values:,} value{'s' * (values > 1)}{since}"
        if not any(squares for squares, _ in self._tallies):  # as from a loss that is constant
            what += ", all of them zero"
        return f"{ranks} summed {what}, digest {digest}"

    def _end(self, verdict: Diagnosis, gist: str = "") -> None:
        if self._status is not None:
            return
        self._status, self._ended_at = verdict.status, self._now
        _say(verdict.report)
        self._reports[gist] = None
        self._keeper.open_all()
        for child in self._alive:
            child.link.send(kind="end")

    def _see_out(self) -> None:
        """Calls raise now. A rank that doesn't end then is treated as torchrun would treat it."""
        # Another error may matter as much, such as that of a save after Ctrl-C.
        for gist, report in list(self._reports.items())[:_MOST_REPORTS]:
            if report:
                _say(report)
                self._reports[gist] = None
        waited_s = self._now - self._ended_at
        was_signalled = self._is_stopped_here or self._is_stopped_elsewhere
        for child in self._alive:
            is_late = waited_s > (SAVE_S if was_signalled else EXIT_S)
            if (is_late or child.process.is_stopped()) and not child.is_killed:
                os.kill(child.pid, signal.SIGKILL)
                child.is_killed = True
                if is_late:
                    _say(f"rank {child.seat.rank} hasn't ended in {waited_s:.0f} s, and is killed.")
        if waited_s > _GRACE_S and not (self._has_terminated or was_signalled):
            self._has_terminated = True
            self._signal(signal.SIGTERM)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # nobody reads standard error any more
        notice(text)
