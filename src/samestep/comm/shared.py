"""Shared memory, for the CPU processes of one host."""

import ctypes
import mmap
import os
import secrets
import weakref
from typing import Any, NamedTuple

import torch

from samestep.base.errors import PeerError, SamestepError
from samestep.comm import wire
from samestep.comm.barrier import Barrier
from samestep.comm.devices import usable_cores
from samestep.comm.group import WAIT_LIMIT_S
from samestep.comm.network import Network
from samestep.comm.placement import is_alive
from samestep.comm.wire import Message

# Only pages that are written take memory, so regions can lie far apart and grow in place.
_FILE_BYTES = 1 << 56
REGION_BYTES = 1 << 36
_CLOSE_ON_EXEC = 1
_MAP_FIXED = 0x10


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
    """One anonymous, sparse file that the processes of a host map.

    A memfd has no name in any folder, so only this user can reach it (through /proc), the size of
    /dev/shm doesn't limit it, and the kernel frees it with its last process however that one ends.
    """

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor = descriptor
        self._next_offset = 0
        self.address = [os.getpid(), descriptor, name]
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False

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
        """Python's own mapping of a file would hold a descriptor for as long as any view lives.

        So the file is laid over an anonymous mapping, which holds none.
        """
        memory, libc = mmap.mmap(-1, size), ctypes.CDLL(None, use_errno=True)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        libc.mmap.restype = ctypes.c_void_p
        libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if libc.mmap(start, size, access, flags, self._descriptor, offset) != start:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return memory

    def close(self) -> None:
        """What is mapped stays so."""
        self._descriptor = -1
        self._close()


def free_together(owner: object, region: mmap.mmap) -> None:
    """Gives the region's pages back, for all processes, once `owner` is garbage."""
    pid = os.getpid()

    def free() -> None:
        # A forked loader worker has a copy of `owner`, and must not wipe its parent's memory.
        if os.getpid() == pid:
            region.madvise(mmap.MADV_REMOVE)

    weakref.finalize(owner, free).atexit = False


class _Slot:
    """Where one process leaves its message. It grows to the largest message so far."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._offset = arena.reserve(REGION_BYTES)
        self.memory = arena.map(self._offset, 1 << 16)
        self.views: wire.Views = {}

    def holding(self, size: int) -> mmap.mmap:
        if size > len(self.memory):
            self.memory = self._arena.map(self._offset, 1 << size.bit_length())
            self.views.clear()
        return self.memory


class SharedMemory:
    """What the processes of one host share. None may use it until all have built theirs."""

    def __init__(self, arena: Arena, host: range, rank: int, pids: list[int]) -> None:
        self._arena, self._host, self._pids = arena, host, pids
        self._local_rank, size = rank - host.start, len(host)
        # Whether a process of the run has been lost.
        self.is_cut = False
        self._left = arena.map(arena.reserve(size), size)
        room = Barrier.bytes_for(size)
        # One for the main thread, and one for the thread that moves buckets during backward.
        self.barrier, self.bucket_barrier = (
            Barrier(arena.map(arena.reserve(room), room), self._local_rank, size, self._check)
            for _ in range(2)
        )
        # All-gathers use two sets of slots in turn, so a quick process can write its next message
        # while a slow one still reads the last.
        self._slots, self._other_slots = ([_Slot(arena) for _ in pids] for _ in range(2))

    def allow_spinning(self, threads: int) -> None:
        """Lets waits spin, if there are cores for `threads` threads in every process."""
        self.barrier.spin = len(self._host) * threads <= usable_cores()

    def exchange(self, message: Message) -> list[Message]:
        if not (slots := self._slots):
            raise SamestepError("The run has ended, so its processes can't exchange anything.")
        self._slots, self._other_slots = self._other_slots, slots
        parcel = wire.Encoded(message)
        mine = slots[self._local_rank]
        parcel.write(mine.holding(parcel.size), mine.views)
        self.barrier.wait()
        return [
            message
            if slot is mine
            else wire.read(slot.holding(wire.size_of(slot.memory)), slot.views)
            for slot in slots
        ]

    def allocate(self, count: int, size: int, owner: object) -> list[torch.Tensor]:
        """`count` buffers of `size` zero bytes that all processes see, until `owner` is garbage."""
        total = max(count * size, 1)
        memory = self._arena.map(self._arena.reserve(total), total)
        free_together(owner, memory)
        flat = torch.frombuffer(memory, dtype=torch.uint8)
        return [flat[i * size : (i + 1) * size] for i in range(count)]

    def close(self) -> None:
        self._left[self._local_rank] = 1
        self._arena.close()
        self._slots = self._other_slots = []  # now, and not when the collector comes

    def _check(self, waited_s: float) -> None:
        if self.is_cut:
            raise PeerError("A process was lost.")
        for rank, pid in enumerate(self._pids):
            # A process that has passed the last barrier may leave before a slower one is through.
            if (self._left[rank] or not is_alive(pid)) and waited_s > 0.5:
                raise PeerError(
                    f"Process {self._host[rank]} ended while the others still needed it."
                )
        if waited_s > WAIT_LIMIT_S:
            raise SamestepError(f"This process has waited {waited_s:.0f} s for the others.")


class _Invitation(NamedTuple):
    pid: int
    arena: list[Any] | None


def connect(network: Network, host: range) -> SharedMemory | str | None:
    """Every process calls this with its host. If one host has no shared memory, all get the reason.

    A process that is alone on its host needs none.
    """

    def all_gather(payload: Any) -> list[Any]:
        return [each.payload for each in network.exchange(Message("Run()", payload, ()))]

    made: SharedMemory | str | None = None
    arena = None
    if network.rank == host.start and len(host) > 1:
        try:
            arena = Arena.create()
        except OSError as error:
            made = str(error)
    offers = [
        _Invitation(*each)
        for each in all_gather(_Invitation(os.getpid(), arena.address if arena else None))
    ]
    if address := offers[host.start].arena:
        try:
            pids = [offers[rank].pid for rank in host]
            made = SharedMemory(arena or Arena.attach(address), host, network.rank, pids)
        except OSError as error:
            made = str(error)
    reasons = all_gather(made if isinstance(made, str) else "")
    return next((f"process {rank}: {why}" for rank, why in enumerate(reasons) if why), made)
