"""Moves tensors between whole and spread. Every process makes the same moves, inside a job.

Where hosts have several processes, a move has two levels, and a run crosses to a host only once.
"""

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
    comm.join()


class Runs(NamedTuple):
    """A tensor's cut and this process's runs; and its flat whole, if this process takes that."""

    cut: Cut
    mine: Tensors
    whole: torch.Tensor | None


def hosts_of(comm: Communicator) -> Sequence[range]:
    """With a process on each host there is one level, as if all were on one."""
    return comm.hosts if len(comm.hosts) < comm.size else [range(comm.size)]


def relay(members: Sequence[int], rank: int, hosts: Sequence[range]) -> int:
    """Which of one host's `members` stands in there for process `rank`."""
    return members[(rank - next(host for host in hosts if rank in host).start) % len(members)]


def gather(comm: Communicator, tensors: Sequence[Runs], takers: Container[int]) -> None:
    """Each of the `takers` gets all runs in its wholes, in one all-to-all for each level."""
    me, ranks, hosts = comm.rank, range(comm.size), hosts_of(comm)
    by_host = [[rank for rank in host if rank in takers] for host in hosts]
    here = next(host for host in hosts if me in host)
    near = by_host[hosts.index(here)]
    wholes = [(each.cut, each.whole) for each in tensors]
    outputs: list[Tensors] = [[] for _ in ranks]
    sources: list[Tensors] = [[] for _ in ranks]
    # By neighbour, the runs from other hosts that it passes on.
    relayed: list[Tensors] = [[] for _ in ranks]
    for rank in ranks if me in near else ():
        if rank in here or (via := relay(near, rank, hosts)) == me:
            outputs[rank] = _runs_of(rank, wholes)
        if rank not in here:
            relayed[via] += _runs_of(rank, wholes)
    mine = [run for each in tensors for run in each.mine]
    for members in filter(None, by_host):
        for rank in members if members is near else [relay(members, me, hosts)]:
            sources[rank] = mine
    swap(comm, outputs, sources)
    if comm.links and len(hosts) > 1 and max(map(len, by_host)) > 1:
        passed_on = [relayed[me] if rank in near else [] for rank in ranks]
        comm.links.transfers.all_to_all_lists(relayed, passed_on)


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
    swap(comm, outputs, [_runs_of(rank, [each[:2] for each in tensors]) for rank in ranks])
    return found


def _runs_of(rank: int, wholes: Sequence[tuple[Cut, torch.Tensor | None]]) -> Tensors:
    return [run for cut, whole in wholes if whole is not None for run in views(whole, cut[rank])]


def swap(comm: Communicator, outputs: list[Tensors], sources: list[Tensors]) -> None:
    """Both have a list of flat tensors for each process, this one included."""
    compat.foreach_copy_(outputs[comm.rank], sources[comm.rank])
    if comm.links:
        comm.links.transfers.all_to_all_lists(outputs, sources)
