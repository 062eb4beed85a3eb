"""The daemon process. Its settings come as JSON on standard input.

It prints one empty line when it has hold of its process, which waits for that.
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

from samestep.errors import notice
from samestep.watchdog.detector import NOTICE_AFTER_S, FailureDetector

_PULSE_S = 0.5
# After the report, a process gets this long to end by itself.
_GRACE_S = 3.0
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
        """The lines that are complete, or None once the other end is gone or sends nonsense."""
        try:
            data = self.connection.recv(1 << 16)
            *lines, self._unread = (self._unread + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except TimeoutError:
            return []
        except (OSError, ValueError):
            return None
        sound = all(isinstance(each, dict) for each in messages)
        return messages if data and sound and len(self._unread) < _LONGEST_LINE else None


class Process:
    """What Linux says of a process that isn't our child. Elsewhere the answers are "unknown"."""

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
        self._hub: Link | None = None
        self._detector: FailureDetector | None = None
        self._listener: socket.socket | None = None
        self._members: dict[Link, int | None] = {}
        if rank == 0:
            self._detector = FailureDetector(settings["hosts"], settings["timeout_s"])
            self._listener = socket.socket(fileno=settings["listener"])
        else:
            self._hub = Link(socket.create_connection(tuple(settings["hub"]), timeout=30))
            self._hub.send(kind="hello", rank=rank, token=settings["token"])

    def run(self) -> None:
        last, pulsed_at = time.monotonic(), -_PULSE_S
        while self._detector is None or not self._detector.all_done:
            sources = [s for s in (self._own, self._hub, self._listener, *self._members) if s]
            with _Selector() as selector:
                for each in sources:
                    selector.register(each, selectors.EVENT_READ)
                ready = [key.fileobj for key, _ in selector.select(0.1)]
            # Time in which this process didn't run (a suspended job, a laptop's lid) doesn't count.
            self._now, last = self._now + min(time.monotonic() - last, 1.0), time.monotonic()
            for source in ready:
                if self._read(source):
                    return
            if self._now - pulsed_at >= _PULSE_S:
                pulsed_at = self._now
                self._pulse()
            if self._decide():
                return

    def _tell(self, news: dict[str, Any]) -> None:
        self._finished |= news["kind"] in ("done", "gone")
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
            self._tell(
                {"kind": "pulse", "step": self._step(), "stopped": self._process.is_stopped()}
            )
        for link in self._members:
            link.send(kind="pulse")

    def _lose_own(self) -> None:
        self._own = None
        status = None if self._finished else self._process.exit_status()
        self._tell({"kind": "gone", "step": self._step(), "status": status})

    def _read(self, source: Any) -> bool:
        """Returns whether this daemon's work is over."""
        if isinstance(source, socket.socket):
            self._members[Link(source.accept()[0])] = None
            return False
        messages = source.receive()
        if source is self._own:
            for news in messages or ():
                self._tell(news)
            if messages is None:
                self._lose_own()
            return self._finished and not self._detector
        if source is self._hub:
            self._heard_at = self._now
            if any(news["kind"] == "end" for news in messages or ()):
                self._end()
                return True
            return messages is None
        self._read_member(source, messages)
        return False

    def _read_member(self, link: Link, messages: list[dict[str, Any]] | None) -> None:
        assert self._detector
        for news in messages or ():
            if (rank := self._members[link]) is not None:
                self._detector.hear(rank, news, self._now)
            elif news.get("token") == self._settings["token"]:
                self._members[link] = news["rank"]
            else:
                messages = None
                break
        if messages is None:
            if (rank := self._members.pop(link)) is not None:
                self._detector.hear(rank, {"kind": "gone"}, self._now)
            link.connection.close()

    def _decide(self) -> bool:
        if self._detector is None:
            return self._hub_is_silent()
        if text := self._detector.notice(self._now):
            notice(text)
        if report := self._detector.verdict(self._now):
            self._report(report)
            for link in self._members:
                link.send(kind="end")
            self._end()
        return bool(report)

    def _hub_is_silent(self) -> bool:
        silent_s, limit_s = self._now - self._heard_at, self._settings["timeout_s"]
        text = f"process 0 on {self._settings['hosts'][0]} has been silent for {silent_s:.0f} s"
        speaks = self._settings["first_on_host"]
        if silent_s >= NOTICE_AFTER_S and not self._warned and speaks:
            notice(f"{text}: that host or this one is cut off. The run ends after {limit_s:.0f} s.")
        self._warned = silent_s >= NOTICE_AFTER_S
        if silent_s < limit_s:
            return False
        if speaks:
            self._report(f"{text}, so the run ends. Check both hosts and their network.")
        self._end()
        return True

    def _report(self, report: str) -> None:
        folder = self._settings.get("logs")
        pointer = f"\nEach process's full log is in {folder}." if folder and "\n" in report else ""
        with contextlib.suppress(OSError):
            notice(report + pointer)
        # `samestep run` looks for the second file, and adds no report of its own if it is there.
        for path in (folder and f"{folder}/failure.txt", os.environ.get("SAMESTEP_REPORTED")):
            with contextlib.suppress(OSError):
                if path:
                    Path(path).write_text(report + "\n", errors="backslashreplace")

    def _end(self) -> None:
        if not self._own:
            return
        self._own.send(kind="end")
        deadline = time.monotonic() + _GRACE_S
        while os.getppid() == self._pid:
            if time.monotonic() > deadline or self._process.is_stopped():
                os.kill(self._pid, signal.SIGKILL)
                return
            time.sleep(0.02)


def main() -> None:
    # A scheduler signals every process of a job, and the daemon must see how its own one ends.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    settings = json.load(sys.stdin)
    try:
        daemon = Daemon(Link(socket.socket(fileno=settings["own"])), settings)
    except OSError as error:
        notice(f"process {settings['rank']}'s daemon can't reach that of process 0 ({error}).")
    else:
        daemon.run()
