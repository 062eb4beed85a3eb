"""The transport over torch.distributed, with shared memory within each host where there is some.

It uses only send and receive, because the sums of gloo and NCCL depend on the process count.
"""

import struct
from collections.abc import Sequence
from typing import Any

import torch

from samestep.comm import wire
from samestep.comm.base import END, Channel, Communicator, Message, Route
from samestep.comm.exchange import Exchange
from samestep.comm.group import Group
from samestep.comm.peers import Peers, Transfer
from samestep.comm.shared import Shared

# A message up to this size takes one trip in each round, and a longer one two.
_FIRST_BYTES = 512
_LENGTH = struct.Struct("<Q")


class Network(Communicator):
    name = "network"

    def __init__(self, group: Group) -> None:
        super().__init__(group.placement.rank, group.placement.size)
        self.peers = Peers(group)
        self._local: Shared | None = None

    def share_memory(self, hosts: list[range], local: Shared | None) -> None:
        self.hosts, self._local, self.name = hosts, local, "shared+network"

    def use_backend_sums(self) -> None:
        self.all_reduce, self.name = self.peers.all_reduce, "backend"

    def all_gather(
        self, operation: str, payload: Any = None, tensors: Sequence[torch.Tensor] = ()
    ) -> list[Message]:
        # Processes that have caught different errors use different tags, and would wait for ever.
        if self.peers.abandons and operation != END:
            operation += f" after {self.peers.abandons} caught error(s)"
        return super().all_gather(operation, payload, tensors)

    def _exchange(self, message: Message) -> list[Message]:
        """Bruck's all-gather: in round k a process passes all that it has to the one 2**k back."""
        if self._local:
            self._local.barrier.wait()  # orders the shared rows, which the network doesn't promise
        parcel = wire.Parcel(message)
        held = [bytearray(parcel.size)]
        parcel.write(held[0])
        while len(held) < self.size:
            held += self._swap(held[: self.size - len(held)], len(held))
        messages = [message, *map(wire.read, held[1:])]
        return messages[-self.rank :] + messages[: -self.rank]

    def _swap(self, parcels: list[bytearray], distance: int) -> list[bytearray]:
        target, source = (self.rank - distance) % self.size, (self.rank + distance) % self.size
        first = _FIRST_BYTES * len(parcels)
        size = _LENGTH.size + sum(map(len, parcels))
        mine = bytearray().join([_LENGTH.pack(size), *parcels, bytes(max(0, first - size))])
        theirs = bytearray(first)

        def swap(part: slice) -> None:
            sent, received = (torch.frombuffer(b, dtype=torch.uint8)[part] for b in (mine, theirs))
            self.peers.transfer([Transfer(target, sent)], [Transfer(source, received)])

        swap(slice(first))
        theirs = theirs + bytes(max(0, _LENGTH.unpack_from(theirs)[0] - first))
        if len(mine) > first or len(theirs) > first:
            swap(slice(first, None))
        arrived, start = [], _LENGTH.size
        for _ in parcels:
            stop = start + wire.size_of(theirs[start : start + 64])
            arrived.append(theirs[start:stop])
            start = stop
        return arrived

    def channel(self, route: Route, device: torch.device) -> Channel:
        if device.type == "cuda":
            # NCCL's first call must come from every process, also one that owns no bytes.
            self.peers.all_reduce(torch.zeros(1, device=device))
        here = next(host for host in self.hosts if self.rank in host)
        count = sum(route.rows[here.start : here.stop])
        if self._local:
            table, free_with = self._local.table(count, route.row_bytes)
            channel = Exchange(self.peers, self.hosts, table, self._local.barrier.wait, route)
            free_with(channel)
            return channel
        table = [
            torch.zeros(route.row_bytes, dtype=torch.uint8, device=device) for _ in range(count)
        ]
        return Exchange(self.peers, self.hosts, table, lambda: None, route)

    def close(self) -> None:
        if self._local:
            self._local.close()
