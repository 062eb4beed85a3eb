"""Moves one tensor between whole and spread. Every process makes the same moves, inside a job."""

from collections.abc import Callable, Container, Iterator, Sequence

import torch

from samestep.base import partition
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
    for turn in range(max(map(len, cut))):
        outputs = _runs_in(turn, cut, whole, nothing)
        own = mine[turn] if turn < len(mine) else nothing
        _swap(comm, outputs, [own if rank in takers else nothing for rank in range(comm.size)])


def scatter(
    comm: Communicator,
    cut: Cut,
    whole: torch.Tensor | None,
    givers: Container[int],
    nothing: torch.Tensor,
) -> Iterator[Tensors]:
    """For each of this process's runs and by rank, that run of each giver's flat `whole`."""
    for turn in range(max(map(len, cut))):
        length = len(own[turn]) if turn < len(own := cut[comm.rank]) else 0
        outputs = [nothing.new_empty(length * (rank in givers)) for rank in range(comm.size)]
        _swap(comm, outputs, _runs_in(turn, cut, whole, nothing))
        if length:
            yield outputs


def _runs_in(turn: int, cut: Cut, whole: torch.Tensor | None, nothing: torch.Tensor) -> Tensors:
    """One all-to-all moves each process's first run, the next its second. So nothing is packed."""
    return [
        nothing if whole is None or turn >= len(runs) else whole[runs[turn].start : runs[turn].stop]
        for runs in cut
    ]


def _swap(comm: Communicator, outputs: Tensors, sources: Tensors) -> None:
    outputs[comm.rank].copy_(sources[comm.rank])
    if comm.links:
        comm.links.transfers.all_to_all(range(comm.size), outputs, sources)
