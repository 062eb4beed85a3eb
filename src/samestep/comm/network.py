"""The hosts' all-gather over gloo."""

import struct

import torch

from samestep.comm import wire
from samestep.comm.group import WAIT_LIMIT, Groups, lost
from samestep.comm.wire import Message

# A message up to this size takes one trip in each round, and a longer one two.
_FIRST_BYTES = 512
_LENGTH = struct.Struct("<Q")


class Network:
    def __init__(self, groups: Groups, rank: int) -> None:
        self._groups, self.rank, self.size = groups, rank, len(groups.everyone)

    def exchange(self, message: Message) -> list[Message]:
        """Bruck's all-gather: in round k a process passes all that it has to the one 2**k back."""
        parcel = wire.Encoded(message)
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
            control, pending = self._groups.control, []
            directions = (source, control.recv, received), (target, control.send, sent)
            try:
                for peer, begin, data in directions:
                    if len(data):
                        pending.append((peer, begin([data], peer, 0)))
                for peer, work in pending:  # noqa: B007
                    work.wait(WAIT_LIMIT)
            except RuntimeError as error:
                raise lost(peer, error) from error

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
