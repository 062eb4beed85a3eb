"""One run at a time in a folder. The kernel holds the lock, so a crash can't leave it stuck."""

import contextlib
import errno
import fcntl
import os
import socket
import time
import weakref
from pathlib import Path

from samestep.errors import SamestepError, notice

# A run that was just killed may need a moment to die.
_PATIENCE_S = 1.0


class Lock:
    def __init__(self, run: Path) -> None:
        try:
            run.mkdir(parents=True, exist_ok=True)
            self._file = (run / ".lock").open("a+b", buffering=0)
        except OSError as error:
            raise SamestepError(
                f"Can't write to the run's folder {run}: {error.strerror}. Fix that, or copy the "
                "folder to a place that can be written and use that one."
            ) from None
        self._acquire(run)
        with contextlib.suppress(OSError):  # only for the message below, and the disk may be full
            self._file.truncate(0)
            self._file.write(f"pid {os.getpid()} on {socket.gethostname()}".encode())
        # A forked loader worker would keep the lock alive after its parent.
        release = weakref.WeakMethod(self.release)
        os.register_at_fork(after_in_child=lambda: (release() or int)())

    def _acquire(self, run: Path) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    notice(f"{run} can't be locked ({error.strerror}); start only one run in it.")
                    return
            if time.monotonic() > deadline:
                self._file.seek(0)
                holder = self._file.read(200).decode(errors="replace")
                self.release()
                raise SamestepError(
                    f"Another run ({holder}) is using the folder {run}. Wait for it, stop it, or "
                    "use another folder."
                )
            time.sleep(0.05)

    def release(self) -> None:
        self._file.close()
