"""What Linux says of a process that isn't our child. Elsewhere the answers are "unknown"."""

import contextlib
import fcntl
import os
import struct
import time
from pathlib import Path

# PIDFD_GET_INFO with a 64-byte pidfd_info, whose last field is the exit status (Linux 6.15).
_GET_INFO, _INFO_EXIT = 0xC040FF0B, 8
_INFO = struct.Struct("Q52xi")


class Process:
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
