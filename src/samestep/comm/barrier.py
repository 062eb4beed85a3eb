"""A barrier between processes, made of POSIX semaphores in shared memory.

Python has no memory model, and on ARM a plain flag can become visible before the data that it
guards. POSIX requires semaphores to order memory, so what a process wrote before the barrier is
seen by all after it, on any CPU.
"""

import ctypes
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
        self._memory = memory
        self._check = check
        quick, blocking = ctypes.PyDLL(None), ctypes.CDLL(None, use_errno=True)
        self._post, self._try_wait = quick.sem_post, quick.sem_trywait
        self._timed_wait = blocking.sem_timedwait
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))

        def semaphore(owner: int, k: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(base + (k * size + owner % size) * _SEMAPHORE_BYTES)

        self._pairs = [
            (semaphore(rank + (1 << k), k), semaphore(rank, k)) for k in range(_rounds(size))
        ]
        for _, mine in self._pairs:
            if blocking.sem_init(mine, 1, 0):
                raise OSError(ctypes.get_errno(), "sem_init failed")

    def wait(self) -> None:
        for theirs, mine in self._pairs:
            self._post(theirs)
            if self._try_wait(mine):
                self._wait_for(mine)

    def _wait_for(self, semaphore: ctypes.c_void_p) -> None:
        began = time.monotonic()
        while self.spin and time.monotonic() - began < _SPIN_S:
            for _ in range(40):
                if not self._try_wait(semaphore):
                    return
            # The awaited process may be queued on this very core.
            os.sched_yield()
        while True:
            until = _Timespec(*divmod(time.time_ns() + int(_SLEEP_S * 1e9), 10**9))
            if not self._timed_wait(semaphore, ctypes.byref(until)):
                return
            try:
                self._check(time.monotonic() - began)
            except Exception:
                # A process that signalled and then left in good order is no failure.
                if not self._try_wait(semaphore):
                    return
                raise
