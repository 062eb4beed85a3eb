"""Sparse gradients travel lane by lane, and every process adds them in lane order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from samestep.comm.communicator import Communicator
from samestep.parallel.flat import wide


class SparseTerm(NamedTuple):
    lane: int
    parameter: int
    gradient: torch.Tensor


def add_sparse(
    gradients: list[torch.Tensor | None],
    hosted: list[SparseTerm],
    parameters: Sequence[torch.Tensor],
    comm: Communicator,
) -> list[torch.Tensor | None]:
    """Every process calls this with the dense sums, and its own lanes' sparse gradients."""
    hosted = sorted(hosted, key=lambda term: term.lane)
    mine = [wide(term.gradient).coalesce() for term in hosted]
    tensors = [part for each in mine for part in (each.indices(), each.values())]
    found: dict[int, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for message in comm.all_gather("sparse gradients", [t.parameter for t in hosted], tensors):
        arrived = iter(message.tensors)
        for index in message.payload:
            for parts in found.setdefault(index, ([], [])):
                parts.append(next(arrived).to(parameters[index].device))
    for index, (indices, values) in found.items():
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), parameters[index].shape, check_invariants=True
        ).coalesce()
        dense = gradients[index]
        gradients[index] = total if dense is None else dense.add_(total)
    return gradients
