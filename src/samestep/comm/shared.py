"""The transport through shared memory, for processes on one host."""

import mmap
import os
import socket
from collections.abc import Callable
from itertools import accumulate, groupby
from pathlib import Path

import torch

from samestep.comm import wire
from samestep.comm.arena import REGION_BYTES, Arena, free_together
from samestep.comm.barrier import Barrier
from samestep.comm.base import Channel, Communicator, Message, Route, terms
from samestep.comm.devices import usable_cores
from samestep.comm.group import WAIT_LIMIT_S
from samestep.errors import PeerError, SamestepError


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


class Shared(Communicator):
    """No process may use this until all have built theirs."""

    name = "shared"

    def __init__(self, arena: Arena, rank: int, pids: list[int], first_rank: int = 0) -> None:
        super().__init__(rank, len(pids))
        self._first_rank = first_rank
        self.hosts = [range(self.size)]
        self._arena = arena
        self._pids = pids
        self._left = arena.map(arena.reserve(self.size), self.size)
        size = Barrier.bytes_for(self.size)
        self.barrier = Barrier(arena.map(arena.reserve(size), size), rank, self.size, self._check)
        # Meetings use two sets of slots in turn, so a quick process can write its next message
        # while a slow one still reads the last.
        self._slots, self._other_slots = ([_Slot(arena) for _ in pids] for _ in range(2))

    def allow_spinning(self, threads: int) -> None:
        self.barrier.spin = self.size * threads <= usable_cores()

    def _exchange(self, message: Message) -> list[Message]:
        slots = self._slots
        self._slots, self._other_slots = self._other_slots, slots
        parcel = wire.Parcel(message)
        mine = slots[self.rank]
        parcel.write(mine.holding(parcel.size), mine.views)
        self.barrier.wait()
        return [
            message
            if slot is mine
            else wire.read(slot.holding(wire.size_of(slot.memory)), slot.views)
            for slot in slots
        ]

    def table(
        self, rows: int, row_bytes: int
    ) -> tuple[list[torch.Tensor], Callable[[object], None]]:
        """Rows that all processes see, and a function that ties their life to an object's."""
        size = max(row_bytes * rows, 1)
        memory = self._arena.map(self._arena.reserve(size), size)
        flat = torch.frombuffer(memory, dtype=torch.uint8)
        every = [flat[i * row_bytes : (i + 1) * row_bytes] for i in range(rows)]
        return every, lambda owner: free_together(owner, memory)

    def channel(self, route: Route, device: torch.device) -> Channel:
        every, free_with = self.table(sum(route.rows), route.row_bytes)
        first = [0, *accumulate(route.rows)]
        mine = every[first[self.rank] : first[self.rank + 1]]
        inbox = terms(every, route.buckets[self.rank])
        channel: _Sliced | _Mirrored
        if self.size == 2 and inbox and route.buckets[0] == route.buckets[1]:
            channel = _Mirrored(mine, inbox, [torch.zeros_like(every[0])])
        else:
            # A result replaces bytes that its owner has just read and its neighbour wrote, so
            # two processes touch no further pages for it.
            neighbours = ((rank - 1) % self.size for rank in range(self.size))
            channel = _Sliced(mine, inbox, [every[first[each]] for each in neighbours])
        channel.barrier = self.barrier
        free_with(channel)
        return channel

    def close(self) -> None:
        self._left[self.rank] = 1

    def _check(self, waited_s: float) -> None:
        for rank, pid in enumerate(self._pids):
            # A process that has passed the last barrier may leave before a slower one is through.
            if (self._left[rank] or not _is_running(pid)) and waited_s > 0.5:
                raise PeerError(
                    f"Process {self._first_rank + rank} ended while the others still needed it."
                )
        if waited_s > WAIT_LIMIT_S:
            raise SamestepError(f"Process {self.rank} waited {waited_s:.0f} s for the others.")


class _Mirrored(Channel):
    """Both processes read all rows, and keep the sum to themselves."""

    barrier: Barrier

    def summed(self) -> None:
        self.barrier.wait()


class _Sliced(Channel):
    barrier: Barrier

    def publish(self) -> None:
        self.barrier.wait()

    def release(self) -> None:
        self.barrier.wait()


def _is_running(pid: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b")")[2].split()[0] not in (b"Z", b"X")


def find_hosts(network: Communicator) -> list[range]:
    """Every process calls this, and gets the runs of consecutive processes on one host."""
    namespace = os.path.realpath("/proc/self/ns/net").rpartition("/")[2]
    mine = f"{socket.gethostname()} {namespace} {os.environ.get('GROUP_RANK')}"
    hosts, start = [], 0
    for _, members in groupby(message.payload for message in network.all_gather("Run()", mine)):
        hosts.append(range(start, start := start + len(list(members))))
    return hosts


def over(network: Communicator, host: range) -> Shared | str | None:
    """Every process calls this with its host. If one host has no shared memory, all get the reason.

    A process that is alone on its host needs none.
    """
    made: Shared | str | None = None
    arena = None
    if network.rank == host.start and len(host) > 1:
        try:
            arena = Arena.create()
        except OSError as error:
            made = str(error)
    messages = network.all_gather("Run()", [os.getpid(), arena and arena.address])
    pids, addresses = zip(*(messages[rank].payload for rank in host), strict=True)
    if addresses[0]:
        try:
            arena = arena or Arena.attach(addresses[0])
            made = Shared(arena, network.rank - host.start, list(pids), host.start)
        except OSError as error:
            made = str(error)
    reasons = network.all_gather("Run()", made if isinstance(made, str) else "")
    return next((f"process {r}: {m.payload}" for r, m in enumerate(reasons) if m.payload), made)
