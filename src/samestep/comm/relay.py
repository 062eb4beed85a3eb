"""Copies of any size between processes, a few megabytes at a time."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from samestep.comm.communicator import Communicator

_ROUND_BYTES = 2 << 20


class Move(NamedTuple):
    """`size` bytes from process `source`, which has `read`, to each process that has `write`."""

    source: int
    size: int
    read: torch.Tensor | None
    write: torch.Tensor | None


def relay(comm: Communicator, operation: str, moves: Iterable[Move]) -> None:
    """Every process calls this, with the same sources and sizes."""
    pending: list[Move] = []
    size = 0
    for move in moves:
        pending.append(move)
        size += move.size
        if size >= _ROUND_BYTES:
            _round(comm, operation, pending)
            pending, size = [], 0
    if pending:
        _round(comm, operation, pending)


def _round(comm: Communicator, operation: str, moves: list[Move]) -> None:
    mine = [move.read for move in moves if move.read is not None]
    arrived = [iter(message.tensors) for message in comm.all_gather(operation, None, mine)]
    for move in moves:
        tensor = next(arrived[move.source])
        if move.write is not None:
            move.write.copy_(tensor)
