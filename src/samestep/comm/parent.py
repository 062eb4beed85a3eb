"""This process's ties to its launcher."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_LOOK_EVERY_S = 0.2


def mark_finished() -> None:
    """Tells `samestep run` not to interrupt what follows for the sake of a host that joins."""
    if folder := os.environ.get("SAMESTEP_ENDED"):
        with contextlib.suppress(OSError):
            Path(folder, "finished").touch()


def die_with_launcher() -> None:
    """Even if that is killed."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    launcher = os.environ.get("SAMESTEP_LAUNCHER")
    # Either a wrapper stands between us, or the launcher died while this process started.
    if launcher and os.getppid() != int(launcher) and not _is_alive(int(launcher)):
        os.kill(os.getpid(), signal.SIGKILL)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_LOOK_EVERY_S)
    os.kill(os.getpid(), signal.SIGKILL)


def _is_alive(pid: int) -> bool:
    # Only /proc tells a process that has ended and isn't yet collected from a live one.
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] != b"Z"
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
