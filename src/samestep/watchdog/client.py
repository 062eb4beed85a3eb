"""A process's side of the watchdog: it starts the daemon, and tells it what goes on."""

import atexit
import contextlib
import functools
import json
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from samestep.base import patches, statuses
from samestep.base.errors import (
    BackendError,
    PeerError,
    exit_at_once,
    notice,
)
from samestep.comm.clock import RunningClock
from samestep.comm.communicator import Communicator
from samestep.comm.group import cut_connections
from samestep.watchdog import activity, reports
from samestep.watchdog.daemon import EXIT_S, Link
from samestep.watchdog.wiring import connect

_START = (
    "import sys; sys.path.append(sys.argv[1]); from samestep.watchdog.daemon import main; main()"
)
# A process that isn't the guilty one may be about to raise the same error, and clean up.
_GRACE_S = 1.5
# It wakes the main thread from a sleep or a lock. Its default is to do nothing, and few use it.
_WAKE = signal.SIGURG


class RunEnded(BaseException):
    """Unwinds a script whose run has ended in another process. `except Exception` lets it pass."""


# A process has one at most. It may be that of a run which ended in an error that was caught.
_open: list["Watchdog"] = []


@functools.cache
def _handle_forks() -> None:
    """Once, since such a registration can't be undone."""
    os.register_at_fork(after_in_child=lambda: _open[0].disown() if _open else None)


class Watchdog:
    """Every process makes one. It takes over `sys.excepthook`, so that only the hub speaks."""

    def __init__(
        self,
        comm: Communicator,
        address: str,
        timeout_s: float,
        outlives: bool = False,
        names: list[int] | None = None,
    ) -> None:
        """If the run `outlives` a loss, `on_loss` hears of it. `names` are ranks at the start."""
        for earlier in list(_open):
            earlier.leave()
        self._comm, self._timeout_s = comm, timeout_s
        self._names = (names or list(range(comm.size))) if outlives else None
        self._place = {"rank": comm.rank, "first_host": len(comm.hosts[0]), "names": self._names}
        # Until these are set, a loss ends the run.
        self.on_loss: Callable[[dict[str, Any]], None] | None = None
        self.on_error: Callable[[BaseException], None] | None = None
        self._log: Path | None = None
        self._main = threading.get_ident()
        self._ended, self._status = threading.Event(), statuses.FAILED
        self._is_exiting = self._was_woken = False
        self._sending = threading.RLock()
        # A thread that is inside torch while Python shuts down aborts the process.
        self._cutting = threading.Lock()
        self._wiring = connect(comm, address)
        # The daemon reads the step from here, so it is exact even after SIGKILL.
        self._cell = tempfile.TemporaryFile()  # noqa: SIM115
        self._cell.truncate(8)
        self._steps = memoryview(mmap.mmap(self._cell.fileno(), 8)).cast("q")
        self._start_daemon(is_replacement=False)
        self._probe = None if comm.device.type == "cpu" else activity.Probe(comm)
        self._waits = activity.WaitCounter()
        self._earlier_hook = sys.excepthook
        self._hook = patches.EXCEPTHOOK.apply(self._on_uncaught)
        if _on_main_thread() and signal.getsignal(_WAKE) == signal.SIG_DFL:
            signal.signal(_WAKE, self._on_wake)
        _handle_forks()
        _open.append(self)
        self._thread = threading.Thread(target=self._serve, name="samestep status", daemon=True)
        self._thread.start()

    def _start_daemon(self, is_replacement: bool) -> bool:
        """Returns whether it came up."""
        ours, theirs = socket.socketpair()
        self._link = Link(ours)
        connections = [each.fileno() for each in self._wiring.connections]
        settings = {
            "pid": os.getpid(),
            **self._place,
            "hosts": self._wiring.hosts,
            "speaks": self._wiring.speaks,
            "timeout_s": self._timeout_s,
            "logs": self._log and str(self._log.parent),
            "is_replacement": is_replacement,
            "steps": self._cell.fileno(),
            "own": theirs.fileno(),
            "connections": connections,
        }
        with theirs:
            self._daemon = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, str(Path(__file__).parents[2])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[self._cell.fileno(), theirs.fileno(), *connections],
                start_new_session=True,
            )
        assert self._daemon.stdin and self._daemon.stdout
        with contextlib.suppress(BrokenPipeError), self._daemon.stdin as pipe:
            pipe.write(json.dumps(settings).encode() + b"\n")
        # Until the daemon has hold of this process, a death would leave no exit status to report.
        with self._daemon.stdout as pipe:
            return bool(pipe.readline())

    def successor(self, comm: Communicator, address: str, names: list[int]) -> "Watchdog":
        """Every process that is left after a loss calls this."""
        new = Watchdog(comm, address, self._timeout_s, True, names)
        new.count(self._steps[0])
        if self._log:
            new.log_to(self._log)
        return new

    def follow(self, comm: Communicator) -> None:
        """It has taken the place of the one that this watchdog was made with."""
        self._comm = comm
        if self._probe:
            self._probe.comm = comm

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def count(self, steps: int) -> None:
        self._steps[0] = steps

    def log_to(self, path: Path) -> None:
        self._log = path
        self._send(kind="logs", logs=str(path.parent))

    def _send(self, **news: Any) -> None:
        with self._sending:
            self._link.send(**news)

    def _serve(self) -> None:
        while self in _open:
            self._send_status()
            for news in (messages := self._link.receive()) or ():
                if news["kind"] == "end":
                    self._end_process(news["status"])
                self._hear_of_loss(news)
            if messages is None and not self._replace_daemon():
                break
        self._close_connections()
        self._daemon.wait()

    def _hear_of_loss(self, news: dict[str, Any]) -> None:
        clock = RunningClock()
        while not self.on_loss and self in _open and clock.now() < _GRACE_S:
            time.sleep(0.01)  # the run may be about to listen
        if self.on_loss:
            self.on_loss(news)
        elif self in _open:
            notice(f"{news['report']} while the run was starting or ending.")
            self._end_process(statuses.FAILED)

    def _send_status(self) -> None:
        comm = self._comm
        stalled = self._probe is not None and self._probe.stalled_s > 1.0
        # It changes as long as this process gets anywhere.
        progress = [
            comm.calls,
            comm.links and comm.links.transfers.done,
            self._probe.marks if self._probe and stalled else None,
        ]
        site, waiting, call = activity.look(self._main)
        # samestep's own waits poll, and would count for ever.
        progress.append(self._waits.count if call else None)
        self._send(
            kind="status", progress=progress, waiting=waiting, stalled=stalled, site=site, call=call
        )

    def _replace_daemon(self) -> bool:
        """For when it has closed its link. Returns whether there is a new one."""
        if self not in _open or not (status := self._daemon.wait()):
            return False
        how = f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
        is_replaced = False
        with self._sending, contextlib.suppress(OSError):
            if self not in _open:
                return False
            self._link.connection.close()
            is_replaced = status < 0 and self._start_daemon(is_replacement=True)
        notice(
            f"the watchdog daemon of process {self._comm.rank} {how}"
            + (". Another takes its place." if is_replaced else ", so the run ends.")
        )
        if not is_replaced:
            self._end_process(statuses.FAILED)
        return is_replaced

    def _end_process(self, status: int) -> NoReturn:
        """Lets the script unwind and its exit handlers run, and cuts it short only if it won't."""
        self._status, clock = status, RunningClock()
        self._send(kind="exiting")
        self._ended.set()
        time.sleep(_GRACE_S)
        with self._cutting:
            if activity.look(self._main).waiting:
                cut_connections()
        while clock.now() < (EXIT_S if self._was_woken or self._is_on_its_way() else 2 * _GRACE_S):
            if not self._is_on_its_way() and signal.getsignal(_WAKE) == self._on_wake:
                signal.pthread_kill(self._main, _WAKE)
            time.sleep(0.1)
        exit_at_once(status)

    def _is_on_its_way(self) -> bool:
        # Python marks its main thread as ended before it runs the exit handlers.
        return self._is_exiting or not threading.main_thread().is_alive()

    def _on_wake(self, *_: object) -> None:
        self._was_woken = self._ended.is_set()
        # While an exception is being handled, the script is cleaning up already.
        if self._was_woken and not self._is_on_its_way() and sys.exc_info()[1] is None:
            raise RunEnded

    def _blame(self, kind: str, error: BaseException) -> None:
        report = reports.describe(error, self._comm.rank, self._steps[0])
        guilt = 1 if isinstance(error, BackendError) else 0 if isinstance(error, PeerError) else 2
        self._send(kind=kind, report=report, guilt=guilt)

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._is_exiting = True
        if self not in _open and not self._ended.is_set():  # another hook has wrapped this one
            self._earlier_hook(kind, error, trace)
            return
        if self.on_error:
            self.on_error(error)
        if self._log:
            with (
                contextlib.suppress(OSError),
                self._log.open("a", errors="backslashreplace") as log,
            ):
                traceback.print_exception(kind, error, trace, file=log)
        self._blame("failed", error)
        clock = RunningClock()
        while not self._ended.wait(0.05):
            if not self._thread.is_alive() or clock.now() > 4.0:
                self._earlier_hook(kind, error, trace)  # no report is coming
                return
        if self._status != statuses.FAILED:
            if not threading.main_thread().is_alive():  # an exit handler can't set the status
                exit_at_once(self._status)
            raise SystemExit(self._status)

    def close(self, error: BaseException | None) -> None:
        """After an error the watchdog stays, since that error may yet end the script."""
        if self not in _open:
            return
        if self._cutting.acquire(timeout=_GRACE_S):
            self._cutting.release()
        if self._probe:
            self._probe.close()
        if error is None or (isinstance(error, SystemExit) and error.code == statuses.STOPPED):
            # Only a stop on a signal leaves the closing all-gather out.
            self._leave("done" if self._comm.is_at_end else "stopped")
            return
        self._blame("left", error)
        vars(error)["samestep_watched"] = True
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        self._send(kind="done")

    def leave(self) -> None:
        """For one that another replaces."""
        if self._probe:
            self._probe.close()
        if self in _open:
            self._leave("done")

    def _leave(self, kind: str) -> None:
        if self._ended.is_set():
            return  # it must see the process out
        with self._sending:
            self._put_back()
            self._link.send(kind=kind, step=self._steps[0])
            with contextlib.suppress(OSError):
                self._link.connection.shutdown(socket.SHUT_RDWR)
        # The hub stays until all processes are done, and the thread collects it then.
        self._thread.join(1.0)

    def disown(self) -> None:
        """In a forked child, which must neither speak for its parent nor keep its links open."""
        self._sending, self._ended = threading.RLock(), threading.Event()
        self._put_back()
        self._close_connections()

    def _put_back(self) -> None:
        _open.remove(self)
        self._waits.close()
        atexit.unregister(self._at_exit)
        self._hook.undo()
        if _on_main_thread() and signal.getsignal(_WAKE) == self._on_wake:
            signal.signal(_WAKE, signal.SIG_DFL)

    def _close_connections(self) -> None:
        with self._sending:
            for each in (self._link.connection, *self._wiring.connections):
                each.close()
            self._cell.close()
            # The mapping has a descriptor of its own, which goes with it.
            self._steps = memoryview(bytearray(self._steps)).cast("q")


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
