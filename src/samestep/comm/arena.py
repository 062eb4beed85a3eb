"""One anonymous, sparse file that the processes of a host map.

A memfd has no name in any folder, so only this user can reach it (through /proc), the size of
/dev/shm doesn't limit it, and the kernel frees it with its last process however that one ends.
"""

import ctypes
import mmap
import os
import secrets
import weakref
from typing import Any

# Only pages that are written take memory, so regions can lie far apart and grow in place.
_FILE_BYTES = 1 << 56
REGION_BYTES = 1 << 36
_CLOSE_ON_EXEC = 1


def _memfd_create(name: str) -> int:
    # Through libc, because conda builds Python without os.memfd_create.
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "memfd_create"):
        raise OSError("this system has no memfd_create")
    descriptor: int = libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Arena:
    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor = descriptor
        self._next_offset = 0
        self.address = [os.getpid(), descriptor, name]
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def create(cls) -> "Arena":
        name = f"samestep-{secrets.token_hex(16)}"
        descriptor = _memfd_create(name)
        arena = cls(descriptor, name)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, _FILE_BYTES)
        return arena

    @classmethod
    def attach(cls, address: list[Any]) -> "Arena":
        pid, descriptor, name = address
        path = f"/proc/{int(pid)}/fd/{int(descriptor)}"
        # On another host or in another container, that path is somebody else's file.
        if not os.readlink(path).startswith(f"/memfd:{name}"):
            raise OSError("the processes don't see each other in /proc")
        return cls(os.open(path, os.O_RDWR), name)

    def reserve(self, size: int) -> int:
        """The offset of a new region. Processes that reserve the same sizes get the same ones."""
        offset = self._next_offset
        self._next_offset += -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        return offset

    def map(self, offset: int, size: int) -> mmap.mmap:
        return mmap.mmap(self._descriptor, size, offset=offset)


def free_together(owner: object, region: mmap.mmap) -> None:
    """Gives the region's pages back, for all processes, once `owner` is garbage."""
    pid = os.getpid()

    def free() -> None:
        # A forked loader worker has a copy of `owner`, and must not wipe its parent's memory.
        if os.getpid() == pid:
            region.madvise(mmap.MADV_REMOVE)

    weakref.finalize(owner, free).atexit = False
