"""Copies of any size between processes, a few megabytes at a time."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from samestep.comm.base import Communicator

_ROUND_BYTES = 2 << 20


class Move(NamedTuple):
    """`size` bytes from process `source`, which has `read`, to each process that has `write`."""

    source: int
    size: int
    read: torch.Tensor | None
    write: torch.Tensor | None


def relay(transport: Communicator, operation: str, moves: Iterable[Move]) -> None:
    """Every process calls this, with the same sources and sizes."""
    pending: list[Move] = []
    size = 0
    for move in moves:
        pending.append(move)
        size += move.size
        if size >= _ROUND_BYTES:
            _round(transport, operation, pending)
            pending, size = [], 0
    if pending:
        _round(transport, operation, pending)


def _round(transport: Communicator, operation: str, moves: list[Move]) -> None:
    mine = [move.read for move in moves if move.read is not None]
    arrived = [iter(message.tensors) for message in transport.all_gather(operation, None, mine)]
    for move in moves:
        tensor = next(arrived[move.source])
        if move.write is not None:
            move.write.copy_(tensor)


def broadcast(transport: Communicator, operation: str, tensors: Sequence[torch.Tensor]) -> None:
    """Every process calls this. Process 0's values replace those of the others, in place."""
    if transport.size == 1:
        return
    sends = transport.rank == 0
    tensors = [tensor.detach() for tensor in tensors]
    packed = [tensor.contiguous() for tensor in tensors]
    parts = (
        part for tensor in packed for part in tensor.view(-1).split(_ROUND_BYTES // tensor.itemsize)
    )
    moves = (Move(0, p.nbytes, p if sends else None, None if sends else p) for p in parts)
    relay(transport, operation, moves)
    for tensor, values in zip(tensors, packed, strict=True):
        # A tensor whose elements overlap, as after expand, can't be written, and needn't be.
        if values is not tensor and not torch.equal(tensor, values):
            tensor.copy_(values)
