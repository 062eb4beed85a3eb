"""Moves one tensor between whole and spread. Every process makes the same moves, inside a job."""

from collections.abc import Callable, Container, Sequence

import torch

from samestep import partition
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


def gather(
    comm: Communicator,
    cut: Cut,
    mine: Tensors,
    whole: torch.Tensor | None,
    takers: Container[int],
    nothing: torch.Tensor,
) -> None:
    """Each of the `takers` gets all runs in its flat `whole`. `nothing` is an empty tensor."""
    arriving = [[] if whole is None else views(whole, runs) for runs in cut]
    for target, values in zip(arriving[comm.rank], mine, strict=False):
        target.copy_(values)
    _swap(comm, cut, arriving, [mine * (rank in takers) for rank in range(comm.size)], nothing)


def scatter(
    comm: Communicator,
    cut: Cut,
    whole: torch.Tensor | None,
    givers: Container[int],
    nothing: torch.Tensor,
) -> list[Tensors]:
    """By rank, this process's runs of the flat `whole` that each of the `givers` has."""
    leaving = [[] if whole is None else views(whole, runs) for runs in cut]
    arriving = [
        [nothing.new_empty(len(run)) for run in cut[comm.rank] if rank in givers]
        for rank in range(comm.size)
    ]
    for target, values in zip(arriving[comm.rank], leaving[comm.rank], strict=True):
        target.copy_(values)
    _swap(comm, cut, arriving, leaving, nothing)
    return arriving


def _swap(
    comm: Communicator,
    cut: Cut,
    arriving: list[Tensors],
    leaving: list[Tensors],
    nothing: torch.Tensor,
) -> None:
    """An all-to-all for each process's first run, then for its second, so that none is packed."""
    for turn in range(max(map(len, cut))):
        outputs, sources = (
            [runs[turn] if turn < len(runs) else nothing for runs in way]
            for way in (arriving, leaving)
        )
        if comm.links:
            comm.links.transfers.all_to_all(range(comm.size), outputs, sources)
