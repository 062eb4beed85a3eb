"""The daemon process. Its settings come as JSON on standard input.

It prints one empty line when it has hold of its process, which waits for that. The process keeps a
copy of each connection between the daemons. So a connection closes only when both are gone, and a
daemon that is killed can be replaced without the others noticing.
"""

import contextlib
import fcntl
import json
import os
import selectors
import signal
import socket
import struct
import sys
import time
from pathlib import Path
from typing import Any

from samestep.base import statuses
from samestep.base.errors import notice
from samestep.comm.clock import RunningClock
from samestep.watchdog.detector import NOTICE_AFTER_S, Diagnosis, FailureDetector, LostProcesses

PULSE_S = 0.5
# After the report, a process gets this long to answer, and then this long for its exit handlers.
_GRACE_S = 3.0
EXIT_S = 30.0
# select() fails on descriptors past 1023, and some builds for macOS have no poll().
_Selector = getattr(selectors, "PollSelector", selectors.DefaultSelector)
_LONGEST_LINE = 1 << 20
# PIDFD_GET_INFO with a 64-byte pidfd_info, whose last field is the exit status (Linux 6.15).
_GET_INFO, _INFO_EXIT = 0xC040FF0B, 8
_INFO = struct.Struct("Q52xi")


class Link:
    """Lines of JSON over a socket."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(1.0)
        self.connection = connection
        self._unread = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, **fields: Any) -> None:
        # A broken link shows at the reading end, where it is dealt with.
        with contextlib.suppress(OSError):
            self.connection.sendall(json.dumps(fields).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]] | None:
        """The lines that are complete, or None once the other end is gone."""
        try:
            data = self.connection.recv(1 << 16)
        except TimeoutError:
            return []
        except OSError:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        messages = []
        for line in lines:
            with contextlib.suppress(ValueError):  # a daemon was killed in the middle of it
                messages.append(json.loads(line))
        return messages if data and len(self._unread) < _LONGEST_LINE else None


class Process:
    """What Linux says of another process. Elsewhere the answers are "unknown"."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._handle = None
        with contextlib.suppress(AttributeError, OSError):
            self._handle = os.pidfd_open(pid)

    def _stat(self) -> list[bytes]:
        """The fields of /proc/PID/stat, from the state on."""
        try:
            return Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return []

    def is_stopped(self) -> bool:
        return self._stat()[:1] == [b"T"]

    def is_running(self) -> bool:
        """Whether its main thread has a core, or waits for one."""
        return self._stat()[:1] == [b"R"]

    def used_s(self) -> float:
        """The time that all its threads have had a core, as clock_getcpuclockid's clock has it."""
        try:
            return time.clock_gettime(~self.pid << 3 | 2)
        except OSError:
            return 0.0

    def exit_status(self) -> int | None:
        """For a process that is ending. It is negative for a signal."""
        deadline = time.monotonic() + 1.0
        # /proc has it until the launcher collects the process, and only newer kernels after that.
        while (fields := self._stat()) and time.monotonic() < deadline:
            if fields[0] == b"Z" or int(fields[49]):
                return os.waitstatus_to_exitcode(int(fields[49]))
            time.sleep(0.001)
        with contextlib.suppress(OSError):
            if self._handle is not None:
                reply = fcntl.ioctl(self._handle, _GET_INFO, _INFO.pack(_INFO_EXIT, 0))
                known, status = _INFO.unpack(reply)
                return os.waitstatus_to_exitcode(status) if known & _INFO_EXIT else None
        return None


class Daemon:
    def __init__(self, own: Link, settings: dict[str, Any]) -> None:
        self._own: Link | None = own
        self._settings = settings
        self._pid, rank = settings["pid"], settings["rank"]
        self._process = Process(self._pid)
        with contextlib.suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), b"\n")
        self._now = self._heard_at = 0.0
        self._finished = self._warned = False
        self._site: str | None = None  # each pulse repeats it, for a hub that has been replaced
        self._hub: Link | None = None
        self._detector: FailureDetector | None = None
        self._members: dict[Link, int] = {}
        links = [Link(socket.socket(fileno=each)) for each in settings["connections"]]
        if rank == 0:
            self._detector = FailureDetector(
                *(settings[k] for k in ("hosts", "timeout_s", "names"))
            )
            self._members = {link: member for member, link in enumerate(links, 1)}
        else:
            [self._hub] = links
        # These may have told the hub before this one that they are done.
        self._unheard = set(self._members) if settings["is_replacement"] else set()

    def run(self) -> None:
        clock, pulsed_at = RunningClock(), -PULSE_S
        while self._detector is None or not self._detector.all_done:
            sources = [s for s in (self._own, self._hub, *self._members) if s]
            with _Selector() as selector:
                for each in sources:
                    selector.register(each, selectors.EVENT_READ)
                ready = [key.fileobj for key, _ in selector.select(0.1)]
            self._now = clock.now()
            for source in ready:
                if self._read(source):
                    return
            if self._now - pulsed_at >= PULSE_S:
                pulsed_at = self._now
                self._pulse()
            if self._decide():
                return

    def _tell(self, news: dict[str, Any]) -> None:
        self._finished |= news["kind"] in ("done", "stopped", "gone")
        self._site = news.get("site", self._site)
        self._settings["logs"] = news.get("logs", self._settings.get("logs"))
        if self._detector:
            self._detector.hear(0, news, self._now)
        elif self._hub:
            self._hub.send(**news)

    def _step(self) -> int:
        return int.from_bytes(os.pread(self._settings["steps"], 8, 0), sys.byteorder)

    def _pulse(self) -> None:
        if self._own and os.getppid() != self._pid:
            self._lose_own()
        if self._own:
            state = {"step": self._step(), "stopped": self._process.is_stopped()}
            self._tell({"kind": "pulse", "site": self._site, **state})
        for link in self._members:
            link.send(kind="pulse")

    def _lose_own(self) -> None:
        self._own = None
        status = None if self._finished else self._process.exit_status()
        self._tell({"kind": "gone", "step": self._step(), "status": status})

    def _read(self, source: Any) -> bool:
        """Returns whether this daemon's work is over."""
        messages = source.receive()
        if source is self._own:
            for news in messages or ():
                self._tell(news)
            if messages is None:
                self._lose_own()
            return self._finished and not self._detector
        if source is not self._hub:
            self._read_member(source, messages)
            return False
        self._heard_at = self._now
        if messages is None and self._settings["names"]:
            self._lose_hub([0], "died")
            return False
        if messages is None:
            self._end_without_hub(
                f"process 0 on {self._settings['hosts'][0]} died, and so did its watchdog daemon. "
                "If they were killed or ran out of memory, the system's log says so."
            )
            return True
        for news in messages:
            if news["kind"] == "end":
                self._end(news["status"])
                return True
            if news["kind"] == "lost":
                self._pass_on(LostProcesses(*news["loss"]))
        return False

    def _pass_on(self, loss: LostProcesses) -> None:
        """A frozen process is killed, so that it can't wake and write."""
        if self._settings["rank"] in loss.dead and os.getppid() == self._pid:
            os.kill(self._pid, signal.SIGKILL)
        elif self._own:
            self._own.send(kind="lost", **loss._asdict())

    def _lose_hub(self, dead: list[int], how: str, silent_s: float = 0.0) -> None:
        """Nobody watches its host now. The roll call shows whether anyone there still answers."""
        settings, self._hub = self._settings, None
        first_host = list(range(settings["first_host"]))
        report = f"process {settings['names'][0]} on {settings['hosts'][0]} {how}"
        self._pass_on(
            LostProcesses(
                dead, [0] if settings["rank"] in first_host else first_host, report, silent_s
            )
        )

    def _read_member(self, link: Link, messages: list[dict[str, Any]] | None) -> None:
        assert self._detector
        for news in messages or ():
            self._unheard.discard(link)
            self._detector.hear(self._members[link], news, self._now)
        if messages is None:
            kind = "done" if link in self._unheard else "gone"
            self._detector.hear(self._members.pop(link), {"kind": kind}, self._now)
            link.connection.close()

    def _decide(self) -> bool:
        if self._detector is None:
            return self._hub_is_silent() if self._hub else not self._own
        while loss := self._detector.loss(self._now):
            for link in self._members:
                link.send(kind="lost", loss=loss)
            self._pass_on(loss)
        if text := self._detector.notice(self._now):
            with contextlib.suppress(OSError):
                notice(text)
        if verdict := self._detector.verdict(self._now):
            self._report(verdict)
            for link in self._members:
                link.send(kind="end", status=verdict.status)
            self._end(verdict.status)
        return bool(verdict)

    def _hub_is_silent(self) -> bool:
        silent_s, limit_s = self._now - self._heard_at, self._settings["timeout_s"]
        text = f"process 0 on {self._settings['hosts'][0]} has been silent for {silent_s:.0f} s"
        why = "that host or this one is cut off, or its watchdog daemon was killed"
        if silent_s >= NOTICE_AFTER_S and not self._warned and self._settings["speaks"]:
            then = "A roll call follows" if self._settings["names"] else "The run ends"
            notice(f"{text}: {why}. {then} after {limit_s:.0f} s.")
        self._warned = silent_s >= NOTICE_AFTER_S
        if silent_s < limit_s:
            return False
        if self._settings["names"]:
            self._lose_hub([], f"had been cut off for {silent_s:.0f} s", silent_s)
            return False
        self._end_without_hub(f"{text}, so the run ends: {why}. Check the hosts and their network.")
        return True

    def _end_without_hub(self, report: str) -> None:
        if self._settings["speaks"]:
            self._report(Diagnosis(report))
        self._end(statuses.FAILED)

    def _report(self, verdict: Diagnosis) -> None:
        report, failed = verdict.report, verdict.status == statuses.FAILED
        folder = self._settings.get("logs") if failed else None
        pointer = f"\nEach process's full log is in {folder}." if folder and "\n" in report else ""
        with contextlib.suppress(OSError):
            notice(report + pointer)
        # `samestep run` looks for the second file, and adds no report of its own if it is there.
        for path in (folder and f"{folder}/failure.txt", os.environ.get("SAMESTEP_REPORTED")):
            with contextlib.suppress(OSError):
                if path:
                    Path(path).write_text(report + "\n", errors="backslashreplace")

    def _end(self, status: int) -> None:
        """Tells the process to end, and kills it if it doesn't."""
        if not self._own or os.getppid() != self._pid:
            return
        # `samestep run` leaves such a process its time, and gives this status if it is killed.
        with contextlib.suppress(KeyError, OSError):
            name = f"ending {os.getpgid(self._pid)}"
            Path(os.environ["SAMESTEP_ENDED"], name).write_text(str(status))
        self._own.send(kind="end", status=status)
        self._own.connection.settimeout(0.02)
        clock, limit_s = RunningClock(), 0.0 if self._process.is_stopped() else _GRACE_S
        while os.getppid() == self._pid:
            if clock.now() > limit_s:
                os.kill(self._pid, signal.SIGKILL)
                return
            if (messages := self._own.receive()) is None:
                time.sleep(0.02)
            if any(news["kind"] == "exiting" for news in messages or ()):
                limit_s = EXIT_S + _GRACE_S


def main() -> None:
    # A scheduler signals every process of a job, and the daemon must see how its own one ends.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    settings = json.loads(sys.stdin.readline())
    Daemon(Link(socket.socket(fileno=settings["own"])), settings).run()
