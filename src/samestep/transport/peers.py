"""Sends and receives through torch.distributed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.cluster.group import Group
from samestep.errors import PeerError


class Transfer(NamedTuple):
    """Between two processes, transfers of one tag match up in order."""

    peer: int
    tensor: torch.Tensor
    tag: int = 0


class Peers:
    def __init__(self, group: Group) -> None:
        self._group = group
        self.rank = group.placement.rank
        self._abandoned: list[Any] = []
        self._first_tag = 0
        self.sent_bytes = self.sent_messages = 0

    def start(self, sends: list[Transfer], receives: list[Transfer]) -> list[Any]:
        sends = [each for each in sends if each.tensor.numel()]
        receives = [each for each in receives if each.tensor.numel()]
        self.sent_messages += len(sends)
        self.sent_bytes += sum(each.tensor.nbytes for each in sends)
        with _blaming_the_peer():
            if any(each.tensor.is_cuda for each in sends + receives):
                batch = [dist.P2POp(dist.irecv, each.tensor, each.peer) for each in receives]
                batch += [dist.P2POp(dist.isend, each.tensor, each.peer) for each in sends]
                return list(dist.batch_isend_irecv(batch))
            gloo, first = self._group.gloo, self._first_tag
            pending = [gloo.recv([tensor], peer, first + tag) for peer, tensor, tag in receives]
            return pending + [gloo.send([tensor], peer, first + tag) for peer, tensor, tag in sends]

    def wait(self, pending: list[Any]) -> None:
        with _blaming_the_peer():
            for work in pending:
                work.wait()

    def abandon(self, pending: list[Any]) -> None:
        """Every process calls this. gloo can't cancel a transfer, so later ones get other tags."""
        self._abandoned += pending
        self._first_tag = (self._first_tag + (1 << 20)) % (1 << 31)

    def transfer(self, sends: list[Transfer], receives: list[Transfer]) -> None:
        self.wait(self.start(sends, receives))

    def all_reduce(self, tensor: torch.Tensor) -> None:
        with _blaming_the_peer():
            dist.all_reduce(tensor, group=None if tensor.is_cuda else self._group.gloo)


@contextmanager
def _blaming_the_peer() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerError("The connection to another process was lost. See its output.") from error
