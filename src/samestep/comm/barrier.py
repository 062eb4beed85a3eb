"""Semaphores and a barrier in shared memory.

Python has no memory model, and on ARM a plain flag can become visible before the data that it
guards. POSIX requires semaphores to order memory, so what a process wrote before it posted is
seen by the one that takes the post, on any CPU.
"""

import ctypes
import functools
import mmap
import os
import time
from collections.abc import Callable

# A cache line for each semaphore; sem_t takes 32 bytes in glibc and up to 128 in musl.
_SEMAPHORE_BYTES = 128
_SPIN_S = 0.002
_SLEEP_S = 0.1


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


@functools.cache
def _libc(keeps_the_gil: bool) -> ctypes.CDLL:
    return (ctypes.PyDLL if keeps_the_gil else ctypes.CDLL)(None, use_errno=not keeps_the_gil)


class Semaphore:
    """The POSIX semaphore at place `index` of shared `memory`. One process must `create` it."""

    def __init__(self, memory: mmap.mmap, index: int = 0) -> None:
        self._memory = memory
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._address = ctypes.c_void_p(start + index * _SEMAPHORE_BYTES)
        self.post = functools.partial(_libc(True).sem_post, self._address)
        # Like the C function, it gives 0 if it has taken a post.
        self.try_wait = functools.partial(_libc(True).sem_trywait, self._address)

    def create(self) -> None:
        if _libc(False).sem_init(self._address, 1, 0):
            raise OSError(ctypes.get_errno(), "sem_init failed")

    def wait(self, limit_s: float) -> bool:
        """Returns whether it has taken a post."""
        until = _Timespec(*divmod(time.time_ns() + int(limit_s * 1e9), 10**9))
        return not _libc(False).sem_timedwait(self._address, ctypes.byref(until))


def _rounds(size: int) -> int:
    return (size - 1).bit_length()


class Barrier:
    """In round k a process signals the one 2**k ahead, and waits for the one 2**k behind.

    Each semaphore has one poster and one waiter, so successive barriers can't be confused.
    `check` is called with the seconds waited, ten times a second, and raises to give up.
    """

    @staticmethod
    def bytes_for(size: int) -> int:
        return max(1, size * _rounds(size)) * _SEMAPHORE_BYTES

    def __init__(
        self, memory: mmap.mmap, rank: int, size: int, check: Callable[[float], None]
    ) -> None:
        self.spin = False
        self._check = check

        def semaphore(owner: int, k: int) -> Semaphore:
            return Semaphore(memory, k * size + owner % size)

        self._pairs = [
            (semaphore(rank + (1 << k), k), semaphore(rank, k)) for k in range(_rounds(size))
        ]
        for _, mine in self._pairs:
            mine.create()

    def wait(self) -> None:
        for theirs, mine in self._pairs:
            theirs.post()
            if mine.try_wait():
                self._wait_for(mine)

    def _wait_for(self, semaphore: Semaphore) -> None:
        began = time.monotonic()
        while self.spin and time.monotonic() - began < _SPIN_S:
            for _ in range(40):
                if not semaphore.try_wait():
                    return
            # The awaited process may be queued on this very core.
            os.sched_yield()
        while not semaphore.wait(_SLEEP_S):
            try:
                self._check(time.monotonic() - began)
            except Exception:
                # A process that signalled and then left in good order is no failure.
                if not semaphore.try_wait():
                    return
                raise
