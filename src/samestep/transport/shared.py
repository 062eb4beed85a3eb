"""The transport through shared memory, for processes on one host."""

import mmap
import os
from pathlib import Path

import torch

from samestep.cluster.devices import usable_cores
from samestep.cluster.group import WAIT_LIMIT_S
from samestep.errors import PeerError, SamestepError
from samestep.transport import wire
from samestep.transport.arena import REGION_BYTES, Arena, free_with
from samestep.transport.barrier import Barrier
from samestep.transport.base import Channel, Message, Transport, cut


class _Slot:
    """Where one process leaves its message. It grows to the largest message so far."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._offset = arena.reserve(REGION_BYTES)
        self.memory = arena.map(self._offset, 1 << 16)

    def holding(self, size: int) -> mmap.mmap:
        if size > len(self.memory):
            self.memory = self._arena.map(self._offset, 1 << size.bit_length())
        return self.memory


class Shared(Transport):
    """No process may use this until all have built theirs."""

    name = "shared"

    def __init__(self, arena: Arena, rank: int, pids: list[int]) -> None:
        super().__init__(rank, len(pids))
        self._arena = arena
        self._pids = pids
        self._left = arena.map(arena.reserve(self.size), self.size)
        size = Barrier.bytes_for(self.size)
        self._barrier = Barrier(arena.map(arena.reserve(size), size), rank, self.size, self._check)
        # Meetings use two sets of slots in turn, so a quick process can write its next message
        # while a slow one still reads the last.
        self._slots, self._other_slots = ([_Slot(arena) for _ in pids] for _ in range(2))

    def allow_spinning(self, threads: int) -> None:
        self._barrier.spin = self.size * threads <= usable_cores()

    def _exchange(self, message: Message) -> list[Message]:
        slots = self._slots
        self._slots, self._other_slots = self._other_slots, slots
        parcel = wire.Parcel(message)
        mine = slots[self.rank]
        parcel.write(mine.holding(parcel.size))
        self._barrier.wait()
        return [
            message if slot is mine else wire.read(slot.holding(wire.size_of(slot.memory)))
            for slot in slots
        ]

    def channel(self, slices: list[range], rows: list[int], device: torch.device) -> Channel:
        row_bytes = slices[-1].stop
        size = max(row_bytes * sum(rows), 1)
        memory = self._arena.map(self._arena.reserve(size), size)
        table = torch.frombuffer(memory, dtype=torch.uint8)
        every = [table[i * row_bytes : (i + 1) * row_bytes] for i in range(sum(rows))]
        first = [sum(rows[:rank]) for rank in range(self.size)]
        channel = _SharedChannel(
            every[first[self.rank] : first[self.rank] + rows[self.rank]],
            [cut(row, slices[self.rank]) for row in every],
            # A result replaces bytes that its owner has just read and its neighbour wrote, so
            # two processes touch no further pages for it.
            [cut(every[first[rank - 1]], part) for rank, part in enumerate(slices)],
        )
        channel.barrier = self._barrier
        free_with(channel, memory)
        return channel

    def close(self) -> None:
        self._left[self.rank] = 1

    def _check(self, waited_s: float) -> None:
        for rank, pid in enumerate(self._pids):
            # A process that has passed the last barrier may leave before a slower one is through.
            if (self._left[rank] or not _is_running(pid)) and waited_s > 0.5:
                raise PeerError(f"Process {rank} ended while the others still needed it.")
        if waited_s > WAIT_LIMIT_S:
            raise SamestepError(f"Process {self.rank} waited {waited_s:.0f} s for the others.")


class _SharedChannel(Channel):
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


def over(network: Transport) -> Shared | str:
    """Every process calls this, and all get the transport or all get the reason for having none."""
    made: Shared | str = ""
    arena = None
    if network.rank == 0:
        try:
            arena = Arena.create()
        except OSError as error:
            made = str(error)
    notes = [m.note for m in network.meet("Run()", [os.getpid(), arena and arena.address])]
    if notes[0][1]:
        try:
            made = Shared(arena or Arena.attach(notes[0][1]), network.rank, [n[0] for n in notes])
        except OSError as error:
            made = str(error)
    reasons = network.meet("Run()", made if isinstance(made, str) else "")
    return next((f"process {r}: {m.note}" for r, m in enumerate(reasons) if m.note), made)
