"""Which process hosts which lanes, and which one owns which slices of the gradient."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from samestep.base.partition import share

T = TypeVar("T")


class Membership:
    """A run has one, and every part asks it. No answer of it changes a bit.

    It may be replaced between steps. What is derived from it, such as a plan or a batch, notes the
    `generation` that it was made in.
    """

    def __init__(self, lanes: int, hosts: Sequence[range], rank: int, device: torch.device) -> None:
        """`hosts` are the runs of consecutive ranks that are on one host."""
        self.lanes, self.device, self.generation, self.in_turns = lanes, device, -1, False
        # Whether no process may hold anything alone, so that any can be lost.
        self.is_mirrored = False
        self.regroup(hosts, rank)

    def regroup(self, hosts: Sequence[range], rank: int) -> None:
        """Every process calls this. Unless `in_turns`, the ranks host consecutive lanes."""
        self.hosts, self.rank, self.processes = hosts, rank, hosts[-1].stop
        lanes, count = self.lanes, self.processes
        self.lanes_by_rank: Sequence[range] = [
            range(each, lanes, count) if self.in_turns else share(lanes, count, each)
            for each in range(count)
        ]
        self.hosted = self.lanes_by_rank[rank]
        self.generation += 1

    def deal_in_turns(self) -> None:
        """For sharding. The processes then run neighbouring lanes, whose gradients can be added."""
        if not self.in_turns:
            self.in_turns = True
            self.regroup(self.hosts, self.rank)

    # Lanes.

    @property
    def is_shared(self) -> bool:
        """Whether there are other processes."""
        return self.processes > 1

    @property
    def held(self) -> range:
        """The lanes whose own state this process keeps."""
        return range(self.lanes) if self.is_mirrored else self.hosted

    def filled(self, size: int) -> range:
        """The hosted lanes that get samples from a batch of `size`."""
        return range(self.hosted.start, min(self.hosted.stop, size), self.hosted.step)

    def in_lane_order(self, by_rank: Sequence[Sequence[T]]) -> list[tuple[int, T]]:
        """Given an item for each process's lanes that have samples, each item with its rank."""
        if not self.in_turns:
            return [(rank, item) for rank, items in enumerate(by_rank) for item in items]
        items = [(turn, r, e) for r, each in enumerate(by_rank) for turn, e in enumerate(each)]
        return [item[1:] for item in sorted(items, key=lambda item: item[:2])]

    # Slices, as positions among the `count` of one bucket.

    def host_of(self, rank: int) -> int:
        return next(index for index, host in enumerate(self.hosts) if rank in host)

    def summed_for_host(self, rank: int, count: int) -> range:
        """The slices that a process sums over its own host."""
        host = self.hosts[self.host_of(rank)]
        return share(count, len(host), rank - host.start)

    def owned(self, rank: int, count: int) -> range:
        """The slices that it sums over all processes, and updates."""
        if self.in_turns or len({len(host) for host in self.hosts}) > 1:
            return share(count, self.processes, rank)
        column = self.summed_for_host(rank, count)
        part = share(len(column), len(self.hosts), self.host_of(rank))
        return column[part.start : part.stop]
