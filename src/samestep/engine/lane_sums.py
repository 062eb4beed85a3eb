"""What the lanes keep between the batches of an update, under a front's `no_sync`."""

from typing import NamedTuple

import torch

from samestep.comm import values
from samestep.engine.call import Runner

# A parameter's name, and whether the gradient is sparse: a tied embedding has both kinds.
SumKey = tuple[str, bool]
OfOneLane = dict[SumKey, torch.Tensor]


class LaneSums:
    """The hosted lanes' gradients so far in an update. The caller keeps it from batch to batch."""

    def __init__(self) -> None:
        self.by_lane: dict[int, OfOneLane] = {}
        # Whether any lane has a sum. All processes agree on that.
        self.has_begun = False

    def clear(self) -> None:
        self.by_lane, self.has_begun = {}, False

    def saved(self, runner: Runner) -> dict[int, OfOneLane]:
        """Every process calls this. Lanes come one by one, so a device needs room for one more."""
        found: dict[int, OfOneLane] = {}
        for lane in range(runner.membership.lanes if self.has_begun else 0):
            by_rank = values.gather(runner.comm, self.by_lane.get(lane, {}), "save")
            found[lane] = {key: each.cpu() for own in by_rank for key, each in own.items()}
        return found

    def load(self, saved: dict[int, OfOneLane], runner: Runner) -> None:
        self.by_lane, self.has_begun = {}, bool(saved)
        membership, names = runner.membership, runner.tracked.names()
        devices = {names[id(each)]: each.device for each in runner.tracked.parameters().values()}
        for number, theirs in saved.items():
            # The resume may have been told to go on with fewer lanes.
            if (lane := number % membership.lanes) in membership.lanes_by_rank[runner.comm.rank]:
                own = self.by_lane.setdefault(lane, {})
                for key, each in theirs.items():
                    own[key] = plus(each.to(devices[key[0]], copy=True), own.get(key))


class Accumulation(NamedTuple):
    """A batch's place in its update."""

    sums: LaneSums
    is_last: bool


def plus(new: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
    """It may write to `new`. A sparse sum is coalesced, so that a checkpoint changes no bit."""
    if new.is_sparse:
        return new.coalesce() if earlier is None else (new.coalesce() + earlier).coalesce()
    return new if earlier is None else new.add_(earlier)
