"""Decides from the daemons' news what is wrong, and who is to blame. It does no I/O."""

import signal
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from samestep.base import statuses
from samestep.base.errors import numbered

NOTICE_AFTER_S = 10.0
# The first news of a failure is often a bystander's, so the verdict waits for the rest.
_GATHER_S = 0.3
_STALE_S = 3.0
# A wait that has lasted this long after another process has stopped is a wait for that one.
_IN_VAIN_S = 1.0


class Words(NamedTuple):
    """Those of a report that depend on the way in which the script runs."""

    noun: str
    # What a process counts, and what shows that it gets on.
    unit: str
    progress: str
    # What to do to wait longer.
    longer: str
    # By the signal that has killed a process.
    advice: dict[int, str]


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # Python names only the first and the last of the real-time signals
        return f"signal {number}"


def _is_a_loss(status: int | None) -> bool:
    """Any other status is the script's own."""
    return status is None or status < 0 or status in (statuses.RESTART, statuses.GIVEN_UP)


class Diagnosis(NamedTuple):
    """How the run ends: what is printed, and the processes' exit status."""

    report: str
    status: int = statuses.FAILED


class LostProcesses(NamedTuple):
    """Processes that the run goes on without. The dead ones can't answer any more."""

    dead: list[int]
    silent: list[int]
    report: str
    silent_s: float = 0.0


@dataclass
class _Process:
    host: str
    step: int = 0
    site: str = "its start"
    progress: object = None
    moved_at: float = 0.0  # when it last got further, or waited for others
    call: str | None = None  # the script's own torch.distributed call, if it waits in one
    stalled: bool = False  # its device
    waiting_since: float | None = None
    spoke_at: float = 0.0  # the process itself, which needs the GIL for that
    alive_at: float = 0.0  # its daemon, on seeing it run
    stopped: bool = False
    left: bool = False  # its `with` block, through an exception that it may yet catch
    done: bool = False

    def where(self, unit: str) -> str:
        return f"had done {self.step} {unit}(s), and was last seen at {self.site}"

    def state(self, unit: str, now: float) -> str:
        if self.call:
            doing = f"waiting in torch.distributed's {self.call}"
        elif self.stalled:
            doing = "the device finishes nothing"
        elif now - self.spoke_at > _STALE_S:
            doing = "in a long call, last seen"
        else:
            doing = "busy" if self.waiting_since is None else "waiting"
        return f"{doing}, after {unit} {self.step}, at {self.site}"


class FailureDetector:
    words: ClassVar[Words] = Words(
        noun="process",
        unit="step",
        progress="step or other call to samestep",
        longer="pass timeout_s to Run",
        advice={
            signal.SIGKILL: "If nobody killed it, it ran out of memory: use more lanes, a smaller "
            "batch or fewer processes.",
            signal.SIGTERM: "A run that has a folder saves before it stops on this signal.",
        },
    )

    def __init__(self, hosts: list[str], timeout_s: float, names: list[int] | None = None) -> None:
        """With `names`, which are ranks at the start, a death or a freeze is only a `loss`."""
        self._names, self._losses = names, list[LostProcesses]()
        self._processes = [_Process(host) for host in hosts]
        self._timeout_s = timeout_s
        # A cause weighs 0 for a bystander's error, 1 for NCCL's and 2 for any other. The first of
        # the heaviest is reported.
        self._causes: list[tuple[int, str]] = []
        self._failed_at: float | None = None
        self._noticed: set[object] = set()
        # The first process that has stopped on a signal.
        self._stop: int | None = None

    @property
    def all_done(self) -> bool:
        return all(each.done for each in self._processes) and self._failed_at is None

    def hear(self, rank: int, news: dict[str, Any], now: float) -> None:
        process, kind = self._processes[rank], news["kind"]
        process.step = news.get("step", process.step)
        process.site = news.get("site") or process.site
        if kind == "status":
            waits, was_away = news["waiting"] or news["stalled"], now - process.spoke_at > _STALE_S
            if not waits or was_away or news["progress"] != process.progress:
                process.waiting_since = None
            if waits and process.waiting_since is None:
                process.waiting_since = now
            if waits or news["progress"] != process.progress:
                process.moved_at = now
            process.stalled, process.call = news["stalled"], news.get("call")
            process.progress, process.spoke_at = news["progress"], now
        elif kind == "pulse":
            process.stopped = news["stopped"]
            if process.stopped:
                process.moved_at, process.waiting_since = now, None
            else:
                process.alive_at = now
        elif kind == "stopped" or (kind == "gone" and news.get("status") == statuses.STOPPED):
            self._stop = rank if self._stop is None else self._stop
            self._note_done(process, now)
        elif kind in ("failed", "left"):
            self._causes.append((news["guilt"], news["report"]))
            process.left = True
            if kind == "failed" and self._failed_at is None:
                self._failed_at = now
        elif kind == "done":
            self._note_done(process, now)
        elif kind == "gone" and not process.done:
            self._note_done(process, now)
            if self._names and not process.left and _is_a_loss(news.get("status")):
                status = news.get("status") or 0
                how = f"was killed by {signal_name(-status)}" if status < 0 else "died"
                self._losses.append(LostProcesses([rank], [], f"{self._named([rank])} {how}"))
            elif not process.left:
                self._causes.append((2, self._death(rank, news.get("status"))))
                self._failed_at = now if self._failed_at is None else self._failed_at

    def _note_done(self, process: _Process, now: float) -> None:
        """The others' news may be older than its last call, so their waits count anew."""
        process.done = True
        for each in self._processes:
            each.waiting_since, each.moved_at = None, now

    def _death(self, rank: int, status: int | None) -> str:
        process, words = self._processes[rank], self.words
        if status is None:
            how, advice = "died", "If it was killed or ran out of memory, the system's log says so."
        elif status >= 0:
            how, advice = f"exited with status {status}", "Let every process run to the end."
        else:
            how = f"was killed by {signal_name(-status)}"
            otherwise = "Native code crashed, or the signal came from outside."
            advice = words.advice.get(-status, otherwise)
        who = f"{words.noun} {rank} on {process.host}"
        return f"{who} {how}.\nIt {process.where(words.unit)}.\n{advice}"

    def _named(self, ranks: list[int]) -> str:
        names = [(self._names or ranks)[rank] for rank in ranks[:8]]
        return f"{numbered('process', names)} on {self._processes[ranks[0]].host}"

    def loss(self, now: float) -> LostProcesses | None:
        """Each is given once, and its processes are done from then on."""
        if not self._names or self._failed_at is not None or self._stop is not None:
            return None
        if frozen := self._frozen(now, self._timeout_s):
            first = self._processes[frozen[0]]
            stopped = [rank for rank in frozen if self._processes[rank].stopped]
            state, silent_s = "frozen" if first.stopped else "cut off", now - first.alive_at
            report = f"{self._named(frozen)} had been {state} for {silent_s:.0f} s"
            self._losses.append(LostProcesses(stopped, frozen, report, silent_s))
            for rank in frozen:
                self._note_done(self._processes[rank], now)
        return self._losses.pop(0) if self._losses else None

    def verdict(self, now: float) -> Diagnosis | None:
        """How the run must end, if it must."""
        if self._failed_at is not None:
            weight, report = max(self._causes, key=lambda cause: cause[0])
            if now - self._failed_at < (_GATHER_S if weight == 2 else 4 * _GATHER_S):
                return None
            if self._stop is None or weight == 2:
                return Diagnosis(report)
            return self._stopped(self._stop)
        if self._stop is not None and any(
            each.waiting_since is not None and each.spoke_at - each.waiting_since >= _IN_VAIN_S
            for each in self._active().values()
        ):
            return self._stopped(self._stop)
        if frozen := self._frozen(now, self._timeout_s):
            return Diagnosis(
                f"{self._describe(frozen, now)}.\nThe run ends. Check that host and its "
                f"network, then run the same command again. To wait longer, {self.words.longer}."
            )
        return self._stuck(now)

    def _stopped(self, rank: int) -> Diagnosis:
        return Diagnosis(
            f"process {rank} stopped on a signal after step {self._processes[rank].step}, so the "
            "others stop too. Run the same command to go on.",
            statuses.STOPPED,
        )

    def _active(self) -> dict[int, _Process]:
        return {rank: each for rank, each in enumerate(self._processes) if not each.done}

    def _table(self, now: float) -> str:
        states: dict[str, list[int]] = {}
        for rank, each in self._active().items():
            states.setdefault(each.state(self.words.unit, now), []).append(rank)
        noun = self.words.noun
        rows = [f"\n  {numbered(noun, ranks[:8])}: {state}" for state, ranks in states.items()]
        return "".join(rows[:32])

    def _waits(self, now: float) -> dict[int, float]:
        """By rank, how long a process has waited for the others or for its device."""
        return {
            rank: now - each.waiting_since
            for rank, each in self._active().items()
            if each.waiting_since is not None and now - each.spoke_at < _STALE_S
        }

    def _stuck(self, now: float) -> Diagnosis | None:
        """Where all wait, nobody is merely slow."""
        waits, active = self._waits(now), self._active().values()
        if not waits or len(waits) < len(active) or min(waits.values()) < self._timeout_s:
            return None
        facts = f"no process has got further for {min(waits.values()):.0f} s.{self._table(now)}"
        calls = {each.call for each in active}
        if any(calls) and len(calls) > 1:
            return Diagnosis(
                f"the processes wait in different calls: {facts}\nThe run ends. Every process "
                "must make the same torch.distributed calls, also those inside a library, such as "
                "a metric's compute(). Move the call out of any `if run.is_main`."
            )
        what = "kernel or transfer" if any(each.stalled for each in active) else "transfer"
        advice = "that the calls match, and " if any(calls) else ""
        return Diagnosis(
            f"a {what} is stuck: {facts}\nThe run ends. Check {advice}the devices and the network "
            "(NCCL_DEBUG=INFO shows more), then run the same command again. To wait longer, pass "
            "timeout_s to Run."
        )

    def notice(self, now: float) -> str | None:
        """Something that the user should know while the run goes on. Each is given once."""
        if frozen := self._frozen(now, NOTICE_AFTER_S):
            then = "The others take over" if self._names else "The run ends"
            text = f"{self._describe(frozen, now)}. {then} after {self._timeout_s:.0f} s."
            return self._once(("frozen", frozen[0], self._processes[frozen[0]].alive_at), text)
        if self._frozen(now, _STALE_S) or self._failed_at is not None:
            return None
        waits = self._waits(now)
        return self._some_are_slow(waits, now) if waits else self._all_are_slow(now)

    def _some_are_slow(self, waits: dict[int, float], now: float) -> str | None:
        slow = {rank: each for rank, each in self._active().items() if rank not in waits}
        limit_s, longest = min(NOTICE_AFTER_S, self._timeout_s), max(waits, key=waits.__getitem__)
        if not slow or waits[longest] < limit_s or any(each.stopped for each in slow.values()):
            return None
        first, waiter = slow[min(slow)], self._processes[longest]
        busy = "in a long call, last seen" if now - first.spoke_at > _STALE_S else "busy"
        call = f" in torch.distributed's {waiter.call}" if waiter.call else ""
        noun = self.words.noun
        text = (
            f"waiting for {numbered(noun, list(slow)[:8])}, alive and {busy} at {first.site}. "
            f"{noun.capitalize()} {longest} has waited {limit_s:.0f} s{call} at {waiter.site}; "
            "the run goes on."
        )
        differ = any(each.site != first.site for each in slow.values())
        return self._once((min(slow), waiter.site), text + self._table(now) * differ)

    def _all_are_slow(self, now: float) -> str | None:
        """A deadlock in the script's own code can't be told from long work, so it ends nothing."""
        active = [each for each in self._active().values() if not each.left]
        moved_at = max((each.moved_at for each in active if each.progress is not None), default=now)
        if now - moved_at < self._timeout_s or not self._once(("still", moved_at), "seen"):
            return None
        text = (
            f"no {self.words.progress} for {now - moved_at:.0f} s; the run goes on."
            f"{self._table(now)}"
        )
        return self._once(tuple(each.site for each in active), text)

    def _once(self, key: object, text: str) -> str | None:
        if key in self._noticed:
            return None
        self._noticed.add(key)
        return text

    def _frozen(self, now: float, limit_s: float) -> list[int]:
        active = self._active().items()
        if all(each.stopped for _, each in active):
            for _, each in active:  # the whole job is suspended, which is no failure
                each.alive_at = now
        return [rank for rank, each in active if now - each.alive_at >= limit_s]

    def _describe(self, frozen: list[int], now: float) -> str:
        first = self._processes[frozen[0]]
        state = (
            "frozen (stopped by a signal)"
            if first.stopped
            else "silent (its host is cut off or frozen, or its watchdog daemon was killed)"
        )
        return (
            f"{numbered(self.words.noun, frozen[:8])} on {first.host}: {state} for "
            f"{now - first.alive_at:.0f} s. It {first.where(self.words.unit)}"
        )
