"""Which process hosts which lanes, and which one owns which slices of the gradient."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from samestep.base.errors import SamestepError
from samestep.base.partition import share

T = TypeVar("T")


class Membership:
    """A run has one, and every part asks it. No answer of it changes a bit.

    It may be replaced between steps. What is derived from it, such as a plan or a batch, notes the
    `generation` that it was made in.
    """

    def __init__(self, lanes: int, hosts: Sequence[range], rank: int, device: torch.device) -> None:
        """`hosts` are the runs of consecutive ranks that are on one host."""
        self.lanes, self.hosts, self.rank, self.device = lanes, hosts, rank, device
        self.processes, self.generation = hosts[-1].stop, -1
        self.replace([share(lanes, self.processes, each) for each in range(self.processes)])

    def replace(self, lanes_by_rank: Sequence[range], in_turns: bool = False) -> None:
        """Every process calls this. Unless `in_turns`, the ranks host consecutive lanes."""
        self.lanes_by_rank, self.in_turns = lanes_by_rank, in_turns
        self.hosted = lanes_by_rank[self.rank]
        self.generation += 1

    def deal_in_turns(self) -> None:
        """For sharding. The processes then run neighbouring lanes, whose gradients can be added."""
        if not self.in_turns:
            ranks = range(self.processes)
            self.replace([range(rank, self.lanes, self.processes) for rank in ranks], True)

    def require_generation(self, generation: int) -> None:
        if generation != self.generation:
            raise SamestepError(
                "This batch, or the pass that it comes from, was begun before run.shard, which "
                "deals the lanes out anew. Call run.shard first."
            )

    # Lanes.

    @property
    def is_shared(self) -> bool:
        """Whether there are other processes."""
        return self.processes > 1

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
