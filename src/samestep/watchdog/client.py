"""A process's side of the watchdog: it starts the daemon, and tells it what goes on."""

import atexit
import contextlib
import json
import mmap
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

from samestep import sites, statuses
from samestep.comm.communicator import Communicator
from samestep.comm.connect import host_name
from samestep.errors import BackendError, PeerError
from samestep.watchdog import probe, reports
from samestep.watchdog.daemon import Link

_PACKAGE = Path(__file__).parents[1]
_WAITS = {
    str(_PACKAGE / "comm" / f"{name}.py")
    for name in ("communicator", "transfers", "shared", "fetch")
}
_START = (
    "import sys; sys.path.append(sys.argv[1]); from samestep.watchdog.daemon import main; main()"
)
# A process that isn't the guilty one may be about to raise the same error, and clean up.
_GRACE_S = 1.5


class Watchdog:
    """Every process makes one. It takes over `sys.excepthook`, so that only the hub speaks."""

    def __init__(self, comm: Communicator, address: str, timeout_s: float) -> None:
        self._comm = comm
        self._log: Path | None = None
        self._main = threading.get_ident()
        self._ended, self._closed = threading.Event(), False
        self._guilty = False
        self._sending = threading.Lock()
        if isinstance(earlier := getattr(sys.excepthook, "__self__", None), Watchdog):
            earlier.close(None)  # its run ended in an exception that the script has caught
        settings, listener = _agree(comm, address)
        ours, theirs = socket.socketpair()
        self._link = Link(ours)
        # The daemon reads the step from here, so it is exact even after SIGKILL.
        cell = tempfile.TemporaryFile()  # noqa: SIM115
        cell.truncate(8)
        self._steps = memoryview(mmap.mmap(cell.fileno(), 8)).cast("q")
        passed: list[Any] = [theirs, cell, listener] if listener else [theirs, cell]
        settings |= {
            "pid": os.getpid(),
            "rank": comm.rank,
            "timeout_s": timeout_s,
            "steps": cell.fileno(),
            "own": theirs.fileno(),
            "listener": listener and listener.fileno(),
        }
        self._daemon = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, str(_PACKAGE.parent)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[each.fileno() for each in passed],
            start_new_session=True,
        )
        assert self._daemon.stdin and self._daemon.stdout
        with self._daemon.stdin as pipe:
            pipe.write(json.dumps(settings).encode())
        for each in passed:
            each.close()
        # Until the daemon has hold of this process, a death would leave no exit status to report.
        with self._daemon.stdout as pipe:
            pipe.readline()
        self._probe = None if comm.device.type == "cpu" else probe.Probe(comm)
        os.register_at_fork(after_in_child=ours.close)
        self._earlier_hook, sys.excepthook = sys.excepthook, self._on_uncaught
        threading.Thread(target=self._serve, name="samestep status", daemon=True).start()

    def count(self, steps: int) -> None:
        self._steps[0] = steps

    def log_to(self, path: Path) -> None:
        self._log = path
        self._send(kind="logs", logs=str(path.parent))

    def _send(self, **news: Any) -> None:
        with self._sending:
            self._link.send(**news)

    def _serve(self) -> None:
        while not self._closed:
            waiting, site = self._activity()
            stalled = self._probe is not None and self._probe.stalled_s > 1.0
            # It changes as long as this process gets anywhere.
            progress = [
                self._comm.calls,
                self._comm.links and self._comm.links.transfers.done,
                self._probe.marks if self._probe and stalled else None,
            ]
            self._send(
                kind="status", progress=progress, waiting=waiting, stalled=stalled, site=site
            )
            messages = self._link.receive()
            if messages is None:
                break
            if messages:
                self._ended.set()
                time.sleep(_GRACE_S)
                if not self._guilty:
                    _leave_at_once()
                return
        self._link.connection.close()
        self._daemon.wait()

    def _activity(self) -> tuple[bool, str]:
        """Whether this process waits for the others, and at which of the user's lines it is."""
        frames = probe.stacks()
        lanes = [t.ident for t in threading.enumerate() if t.name.startswith("samestep lane")]
        stacks = [frames[ident] for ident in (self._main, *lanes) if ident in frames]
        # A thread whose lane doesn't have the turn is idle in scheduler.py.
        frame: FrameType | None = next(
            (each for each in stacks if not each.f_code.co_filename.endswith("scheduler.py")), None
        )
        if frame is None:
            return False, "a collective"
        return not _WAITS.isdisjoint(probe.files_of(frame)), sites.describe(sites.find(frame))

    def _blame(self, kind: str, error: BaseException) -> None:
        report = reports.describe(error, self._comm.rank, self._steps[0])
        guilt = 1 if isinstance(error, BackendError) else 0 if isinstance(error, PeerError) else 2
        self._send(kind=kind, report=report, guilt=guilt)

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._guilty = True
        if self._log:
            with (
                contextlib.suppress(OSError),
                self._log.open("a", errors="backslashreplace") as log,
            ):
                traceback.print_exception(kind, error, trace, file=log)
        self._blame("failed", error)
        deadline = time.monotonic() + 4.0
        while not self._ended.wait(0.05):
            if self._daemon.poll() is not None or time.monotonic() > deadline:
                if not self._ended.wait(0.1):  # no report is coming, so give the usual one
                    self._earlier_hook(kind, error, trace)
                return

    def close(self, error: BaseException | None) -> None:
        """After an error the watchdog stays, since that error may yet end the script."""
        if self._probe:
            self._probe.close()
        if error is not None:
            self._blame("left", error)
            vars(error)["samestep_watched"] = True
            atexit.register(self._send, kind="done")
            return
        self._send(kind="done")
        self._closed = True
        if sys.excepthook == self._on_uncaught:
            sys.excepthook = self._earlier_hook


def _leave_at_once() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(statuses.FAILED)


def _agree(comm: Communicator, address: str) -> tuple[dict[str, Any], socket.socket | None]:
    """Opens the hub's port on process 0, and tells every process where it is."""
    places = comm.payloads("Run()", host_name())
    hosts = comm.payloads("Run()", socket.gethostname())
    listener, payload = None, None
    if comm.rank == 0:
        one_host = all(place == places[0] for place in places)
        listener = socket.create_server(("127.0.0.1" if one_host else address, 0), backlog=1024)
        payload = {"hub": list(listener.getsockname()), "token": secrets.token_hex(16)}
    settings = dict(comm.payloads("Run()", payload)[0])
    if settings["hub"][0] == "0.0.0.0":
        settings["hub"] = [os.environ.get("MASTER_ADDR") or hosts[0], settings["hub"][1]]
    settings["hosts"] = hosts
    settings["first_on_host"] = places.index(places[comm.rank]) == comm.rank
    return settings, listener
