"""A process's side of the watching: it starts the watcher, and tells it what goes on."""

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
from samestep.comm import Communicator
from samestep.errors import PeerError
from samestep.logs.capture import Log
from samestep.watchdog import reports
from samestep.watchdog.link import Link

_PACKAGE = Path(__file__).parents[1]
_TRANSPORT = str(_PACKAGE / "comm") + os.sep
_START = (
    "import sys; sys.path.append(sys.argv[1]); from samestep.watchdog.daemon import main; main()"
)
# A process that isn't the guilty one may be about to raise the same error, and clean up.
_GRACE_S = 1.5


class Watchdog:
    """Every process makes one. It takes over `sys.excepthook`, so that only the hub speaks."""

    def __init__(self, transport: Communicator, address: str, timeout_s: float) -> None:
        self._transport = transport
        self._log: Log | None = None
        self._main = threading.get_ident()
        self._ended, self._closed = threading.Event(), False
        self._guilty = False
        self._sending = threading.Lock()
        if isinstance(earlier := getattr(sys.excepthook, "__self__", None), Watchdog):
            earlier.close(None)  # its run ended in an exception that the script has caught
        settings, listener = _agree(transport, address)
        ours, theirs = socket.socketpair()
        self._link = Link(ours)
        # The watcher reads the step from here, so it is exact even after SIGKILL.
        cell = tempfile.TemporaryFile()  # noqa: SIM115
        cell.truncate(8)
        self._steps = memoryview(mmap.mmap(cell.fileno(), 8)).cast("q")
        passed: list[Any] = [theirs, cell, listener] if listener else [theirs, cell]
        settings |= {
            "pid": os.getpid(),
            "rank": transport.rank,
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
        # Until the watcher has hold of this process, a death would leave no exit status to report.
        with self._daemon.stdout as pipe:
            pipe.readline()
        os.register_at_fork(after_in_child=ours.close)
        self._earlier_hook, sys.excepthook = sys.excepthook, self._on_uncaught
        threading.Thread(target=self._serve, name="samestep status", daemon=True).start()

    def count(self, steps: int) -> None:
        self._steps[0] = steps

    def keep_log(self, log: Log) -> None:
        self._log = log
        self._send(kind="logs", logs=str(log.folder))

    def _send(self, **news: Any) -> None:
        with self._sending:
            self._link.send(**news)

    def _serve(self) -> None:
        while not self._closed:
            waiting, site = self._activity()
            self._send(kind="status", calls=self._transport.calls, waiting=waiting, site=site)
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
        frames = sys._current_frames()
        # Or this frame would refer to itself, and keep the others' tensors until a collection.
        del frames[threading.get_ident()]
        lanes = [t.ident for t in threading.enumerate() if t.name.startswith("samestep lane")]
        stacks = [frames[ident] for ident in (self._main, *lanes) if ident in frames]
        # A thread whose lane doesn't have the turn is idle in scheduler.py.
        frame: FrameType | None = next(
            (each for each in stacks if not each.f_code.co_filename.endswith("scheduler.py")), None
        )
        if frame is None:
            return False, "a collective"
        return frame.f_code.co_filename.startswith(_TRANSPORT), sites.describe(sites.find(frame))

    def _blame(self, kind: str, error: BaseException) -> None:
        report = reports.describe(error, self._transport.rank, self._steps[0])
        self._send(kind=kind, report=report, bystander=isinstance(error, PeerError))

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._guilty = True
        if self._log:
            self._log.write("".join(traceback.format_exception(kind, error, trace)))
        self._blame("failed", error)
        deadline = time.monotonic() + 4.0
        while not self._ended.wait(0.05):
            if self._daemon.poll() is not None or time.monotonic() > deadline:
                if not self._ended.wait(0.1):  # no report is coming, so give the usual one
                    self._earlier_hook(kind, error, trace)
                return

    def close(self, error: BaseException | None) -> None:
        """After an error the watch stays, since that error may yet end the script."""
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


def _agree(transport: Communicator, address: str) -> tuple[dict[str, Any], socket.socket | None]:
    """Opens the hub's port on process 0, and tells every process where it is."""
    network = os.path.realpath("/proc/self/ns/net").rpartition("/")[2]
    places = [m.payload for m in transport.all_gather("Run()", [socket.gethostname(), network])]
    listener, payload = None, None
    if transport.rank == 0:
        one_host = all(place == places[0] for place in places)
        listener = socket.create_server(("127.0.0.1" if one_host else address, 0), backlog=1024)
        payload = {"hub": list(listener.getsockname()), "token": secrets.token_hex(16)}
    settings = dict(transport.all_gather("Run()", payload)[0].payload)
    if settings["hub"][0] == "0.0.0.0":
        settings["hub"] = [os.environ.get("MASTER_ADDR") or places[0][0], settings["hub"][1]]
    settings["hosts"] = [place[0] for place in places]
    settings["first_on_host"] = places.index(places[transport.rank]) == transport.rank
    return settings, listener
