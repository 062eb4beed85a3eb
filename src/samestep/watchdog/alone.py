"""The watchdog of a lone process: a thread, since no other process depends on it."""

import contextlib
import os
import sys
import threading

from samestep.base import statuses
from samestep.base.errors import notice
from samestep.comm.clock import RunningClock
from samestep.comm.communicator import Communicator
from samestep.watchdog import activity
from samestep.watchdog.activity import Probe

_EVERY_S = 0.5


class LoneWatchdog:
    """It shows the line at which the script stands still, and ends a run whose device is stuck."""

    def __init__(self, comm: Communicator, timeout_s: float) -> None:
        self._comm, self._timeout_s = comm, timeout_s
        self._main, self._closed = threading.get_ident(), threading.Event()
        self._probe = None if comm.device.type == "cpu" else Probe(comm)
        self._shown: set[str] = set()
        self._thread = threading.Thread(target=self._serve, name="samestep status", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        clock, probe = RunningClock(), self._probe
        calls, called_at, is_shown = self._comm.calls, 0.0, False
        marks, marked_at = 0, 0.0
        while not self._closed.wait(_EVERY_S):
            now = clock.now()
            if probe and (not probe.stalled_s or probe.marks != marks):
                marks, marked_at = probe.marks, now
            elif probe and now - marked_at >= self._timeout_s:
                self._end(now - marked_at)
            if self._comm.calls != calls:
                calls, called_at, is_shown = self._comm.calls, now, False
            elif now - called_at >= self._timeout_s and not is_shown:
                is_shown = True
                self._show(now - called_at)

    def _show(self, still_s: float) -> None:
        site = activity.look(self._main).site
        # At a prompt or in a notebook, an open run is idle between commands.
        if site not in self._shown and not hasattr(sys, "ps1"):
            self._shown.add(site)
            with contextlib.suppress(OSError, ValueError):  # standard error has been closed
                notice(
                    f"no step or other call to samestep for {still_s:.0f} s; the run goes on. "
                    f"The script is at {site}."
                )

    def _end(self, stalled_s: float) -> None:
        notice(
            f"{self._comm.device} has finished nothing for {stalled_s:.0f} s, with the script at "
            f"{activity.look(self._main).site}: a kernel is stuck.\nThe run ends. Check the GPU, "
            "then run the same command again. To wait longer, pass timeout_s to Run."
        )
        os._exit(statuses.FAILED)

    def close(self) -> None:
        self._closed.set()
        if self._probe:
            self._probe.close()
        self._thread.join(1.0)
