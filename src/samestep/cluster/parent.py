"""This process's ties to its launcher."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def mark_finished() -> None:
    """Tells `samestep run` not to interrupt what follows for the sake of a host that joins."""
    if folder := os.environ.get("SAMESTEP_ENDED"):
        with contextlib.suppress(OSError):
            Path(folder, "finished").touch()


def die_with_launcher() -> None:
    """Even if that is killed."""
    if sys.platform != "linux" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    launcher = os.environ.get("SAMESTEP_LAUNCHER")
    if launcher and os.getppid() != int(launcher):
        # Either a wrapper stands between us, or the launcher died while this process started.
        try:
            with open(f"/proc/{int(launcher)}/stat", "rb") as file:
                alive = file.read().rpartition(b")")[2].split()[0] != b"Z"
        except OSError:
            alive = False
        if not alive:
            os.kill(os.getpid(), signal.SIGKILL)
