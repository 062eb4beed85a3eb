"""The network's channel. A host's processes share their rows, and send each byte to a host once."""

from collections.abc import Callable
from typing import Any

import torch

from samestep.comm.base import Channel, Route, cut, terms
from samestep.comm.peers import Peers, Transfer


class Exchange(Channel):
    """`table` holds the rows of all processes of this host, and `barrier` waits for those.

    For each process elsewhere, one process here is the *carrier*: it sends the host's part of that
    process's buckets, and receives its result.
    """

    def __init__(
        self,
        peers: Peers,
        hosts: list[range],
        table: list[torch.Tensor],
        barrier: Callable[[], None],
        route: Route,
    ) -> None:
        rank = peers.rank
        here = next(index for index, host in enumerate(hosts) if rank in host)
        local, own, owners = hosts[here], route.buckets[rank], range(len(route.rows))
        first = sum(route.rows[local.start : rank])
        mine = table[first : first + route.rows[rank]]
        super().__init__(mine, [[] for _ in own], [table[0] for _ in owners])
        self._peers, self._barrier = peers, barrier
        self.sends_early = len(local) == 1 and table[0].is_cpu

        def carrier(host: range, owner: int) -> int:
            return host[owner % len(host)]

        carried = [o for o in owners if o not in local and carrier(local, o) == rank]
        self.carried = {owner: terms(table, route.buckets[owner]) for owner in carried}
        self._sends = {
            (owner, number): [
                Transfer(owner, cut(table[head], bucket), 1 + number) for head in route.heads[here]
            ]
            for owner in carried
            for number, bucket in enumerate(route.buckets[owner])
        }
        self._receives: list[Transfer] = []
        for host, heads in zip(hosts, route.heads, strict=True):
            for number, (bucket, inbox) in enumerate(zip(own, self.inbox, strict=True)):
                if host == local:
                    inbox += [cut(row, bucket) for row in table]
                    continue
                parts = [torch.zeros_like(cut(table[0], bucket)) for _ in heads]
                inbox += parts
                self._receives += [Transfer(carrier(host, rank), p, 1 + number) for p in parts]
        others = [carrier(host, rank) for host in hosts if host != local]
        self._outgoing = [
            [Transfer(peer, cut(table[0], bucket)) for peer in others] for bucket in own
        ]
        self._incoming = [
            Transfer(owner, cut(table[0], bucket))
            for owner in carried
            for bucket in route.buckets[owner]
        ]
        self._offered = 0
        self._unsent: dict[tuple[int, int], list[Transfer]] | None = None
        self._pending: list[Any] = []

    def send(self, owner: int, bucket: int) -> None:
        if self._unsent is None:
            self._unsent = dict(self._sends)
            self._pending = self._peers.start([], self._receives)
        self._pending += self._peers.start(self._unsent.pop((owner, bucket)), [])

    def collect(self) -> None:
        unsent, receives = self._unsent, []
        if unsent is None:
            unsent, receives = self._sends, self._receives
        sends = [transfer for transfers in unsent.values() for transfer in transfers]
        pending, self._pending, self._unsent = self._pending, [], None
        self._peers.wait(pending + self._peers.start(sends, receives))

    def abandon(self) -> None:
        self._peers.abandon(self._pending)
        self._pending, self._unsent = [], None

    def offer(self, buckets: int) -> None:
        # NCCL runs its calls in order, so receives that are posted ahead would block the sends.
        if self.results[0].is_cpu:
            self._start_results(buckets)

    def _start_results(self, buckets: int) -> None:
        sends = [each for bucket in self._outgoing[self._offered : buckets] for each in bucket]
        self._pending += self._peers.start(sends, [] if self._offered else self._incoming)
        self._offered = buckets

    def publish(self) -> None:
        self._start_results(len(self._outgoing))
        pending, self._pending, self._offered = self._pending, [], 0
        self._peers.wait(pending)
        self._barrier()

    def release(self) -> None:
        self._barrier()
