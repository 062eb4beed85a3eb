"""Moves tensors between whole and spread. Every process makes the same moves, inside a job."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch

from samestep.base import compat, partition
from samestep.comm.communicator import Communicator

# By rank, the *runs* of a tensor's elements, in memory order, that each process holds.
Cut = list[list[range]]
Tensors = list[torch.Tensor]

_ALIGNMENT = 16


def even(numel: int, processes: int) -> Cut:
    spans = (partition.share(-(-numel // _ALIGNMENT), processes, r) for r in range(processes))
    runs = (range(each.start * _ALIGNMENT, min(numel, each.stop * _ALIGNMENT)) for each in spans)
    return [[run] if run else [] for run in runs]


def whole_on(owner: int, numel: int, processes: int) -> Cut:
    return [[range(numel)] if rank == owner else [] for rank in range(processes)]


def views(flat: torch.Tensor, runs: Sequence[range]) -> Tensors:
    return [flat[run.start : run.stop] for run in runs]


def span(runs: Sequence[range], held: Tensors, start: int, stop: int) -> torch.Tensor:
    """Elements `start` to `stop`, which lie within one of the `runs` that are `held`."""
    run, values = next(pair for pair in zip(runs, held, strict=True) if start in pair[0])
    return values[start - run.start : stop - run.start]


def submit(comm: Communicator, job: Callable[[], None]) -> None:
    if comm.links:
        comm.links.transfers.submit(job)
    else:
        job()


def join(comm: Communicator) -> None:
    if comm.links:
        comm.links.transfers.join()


class Runs(NamedTuple):
    """A tensor's cut and this process's runs; and its flat whole, if this process takes that."""

    cut: Cut
    mine: Tensors
    whole: torch.Tensor | None


def gather(comm: Communicator, tensors: Sequence[Runs], takers: Container[int]) -> None:
    """Each of the `takers` gets all runs in its wholes, in one all-to-all."""
    mine, ranks = [run for each in tensors for run in each.mine], range(comm.size)
    outputs = [_runs_of(rank, [(each.cut, each.whole) for each in tensors]) for rank in ranks]
    _swap(comm, outputs, [mine if rank in takers else [] for rank in ranks])


class Given(NamedTuple):
    """A tensor that each of the `givers` has, and this process's flat one if it is among them."""

    cut: Cut
    whole: torch.Tensor | None
    givers: Container[int]
    dtype: torch.dtype


def scatter(comm: Communicator, tensors: Sequence[Given]) -> list[dict[int, Tensors]]:
    """For each tensor and by giver, this process's runs of that one's whole, in one all-to-all."""
    ranks = range(comm.size)
    found = [
        {
            rank: [torch.empty(len(run), dtype=dtype, device=comm.device) for run in cut[comm.rank]]
            for rank in ranks
            if rank in givers
        }
        for cut, _, givers, dtype in tensors
    ]
    outputs = [[run for each in found for run in each.get(rank, ())] for rank in ranks]
    _swap(comm, outputs, [_runs_of(rank, [each[:2] for each in tensors]) for rank in ranks])
    return found


def _runs_of(rank: int, wholes: Sequence[tuple[Cut, torch.Tensor | None]]) -> Tensors:
    return [run for cut, whole in wholes if whole is not None for run in views(whole, cut[rank])]


def _swap(comm: Communicator, outputs: list[Tensors], sources: list[Tensors]) -> None:
    compat.foreach_copy_(outputs[comm.rank], sources[comm.rank])
    if comm.links:
        comm.links.transfers.all_to_all_lists(outputs, sources)
