"""One run at a time in a folder. The kernel holds the lock, so a crash can't leave it stuck.

A file server keeps the lock of a dead host for a while. So the holder touches the file, and one on
another host that has stopped doing so is replaced.
"""

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
from pathlib import Path

from samestep.base.errors import SamestepError, notice
from samestep.checkpoint import files

# A run that was just killed may need a moment to die.
_PATIENCE_S = 1.0
_TOUCH_EVERY_S = 0.5


class Lock:
    def __init__(self, run: Path, timeout_s: float = 60.0) -> None:
        self._run, self._path, self._released = run, run / ".lock", threading.Event()
        self._open()
        self._acquire(timeout_s)
        while not self._is_in_place():  # the run that held it has removed it
            self._file.close()
            self._open()
            self._acquire(timeout_s)
        with contextlib.suppress(OSError):  # only for the messages here, and the disk may be full
            self._file.truncate(0)
            self._file.write(f"pid {os.getpid()} on {socket.gethostname()}".encode())
        self._thread = threading.Thread(target=self._touch, name="samestep lock", daemon=True)
        self._thread.start()

    def _open(self) -> None:
        try:
            self._run.mkdir(parents=True, exist_ok=True)
            # A forked loader worker would keep the lock alive after its parent.
            self._file = files.closed_in_children(self._path.open("a+b", buffering=0))
        except OSError as error:
            raise SamestepError(
                f"Can't write to the run's folder {self._run}: {error.strerror}. Fix that, or copy "
                "the folder to a place that can be written and use that one."
            ) from None

    def _is_taken(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return True
            notice(f"{self._run} can't be locked ({error.strerror}); start only one run in it.")
        return False

    def _holder(self) -> tuple[str, int]:
        """Its name, and when it last touched the file. A new open makes NFS look again."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            return file.read(200).decode(errors="replace"), os.fstat(file.fileno()).st_mtime_ns
        return "", 0

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except FileNotFoundError:
            return False

    def _acquire(self, timeout_s: float) -> None:
        began, first, has_said = time.monotonic(), None, False
        while self._is_taken():
            (holder, touched), waited_s = self._holder(), time.monotonic() - began
            first = first or touched
            is_elsewhere = " on " in holder and not holder.endswith(f" on {socket.gethostname()}")
            if waited_s > _PATIENCE_S and (touched != first or not is_elsewhere):
                self._file.close()
                raise SamestepError(
                    f"Another run ({holder}) is using the folder {self._run}. Wait for it, stop "
                    "it, or use another folder."
                )
            if waited_s > _PATIENCE_S and not has_said:
                has_said = True
                notice(f"{holder} has locked {self._run} and is silent; waiting {timeout_s:.0f} s.")
            if waited_s > max(timeout_s, 2 * _PATIENCE_S):
                notice(f"taking over {self._run}, since {holder} seems to be dead.")
                self._file.close()
                self._path.unlink()
                self._open()
                began, first = time.monotonic(), None
            time.sleep(0.05)

    def _touch(self) -> None:
        while not self._released.wait(_TOUCH_EVERY_S):
            with contextlib.suppress(OSError):
                os.utime(self._file.fileno())

    def require_held(self) -> None:
        """A host that was only suspended must not write beside the run that has replaced it."""
        with contextlib.suppress(OSError):
            if not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                raise SamestepError(
                    f"Another run ({self._holder()[0]}) has taken over the folder {self._run}, so "
                    "this one ends without a save."
                )

    def remove(self) -> None:
        """Just before `release`."""
        with contextlib.suppress(OSError):
            if self._is_in_place():
                self._path.unlink()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        self._file.close()
