"""Sends and receives through torch.distributed."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.comm.group import Group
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
        self.abandons = 0
        self.sent_bytes = self.sent_messages = 0

    def start(self, sends: list[Transfer], receives: list[Transfer]) -> list[Any]:
        sends = [each for each in sends if each.tensor.numel()]
        receives = [each for each in receives if each.tensor.numel()]
        self.sent_messages += len(sends)
        self.sent_bytes += sum(each.tensor.nbytes for each in sends)
        if any(each.tensor.is_cuda for each in sends + receives):
            batch = [dist.P2POp(dist.irecv, each.tensor, each.peer) for each in receives]
            batch += [dist.P2POp(dist.isend, each.tensor, each.peer) for each in sends]
            return [(None, work) for work in dist.batch_isend_irecv(batch)]
        gloo, pending = self._group.gloo, []
        shift = self.abandons % 1024 << 20
        for begin, transfers in ((gloo.recv, receives), (gloo.send, sends)):
            for peer, tensor, tag in transfers:
                try:
                    pending.append((peer, begin([tensor], peer, tag and tag + shift)))
                except RuntimeError as error:
                    raise _lost(peer) from error
        return pending

    def wait(self, pending: list[Any]) -> None:
        for peer, work in pending:
            try:
                work.wait()
            except RuntimeError as error:
                raise _lost(peer) from error

    def abandon(self, pending: list[Any]) -> None:
        """gloo can't cancel a transfer, so later buckets get new tags."""
        self._abandoned += pending
        self.abandons += 1

    def transfer(self, sends: list[Transfer], receives: list[Transfer]) -> None:
        self.wait(self.start(sends, receives))

    def all_reduce(self, tensor: torch.Tensor) -> None:
        try:
            dist.all_reduce(tensor, group=None if tensor.is_cuda else self._group.gloo)
        except RuntimeError as error:
            raise _lost(None) from error


def _lost(peer: int | None) -> PeerError:
    whom = "another process" if peer is None else f"process {peer}"
    return PeerError(f"The connection to {whom} was lost. See its output.")
